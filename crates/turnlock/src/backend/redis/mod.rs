//! The redis backend.

use std::sync::Arc;

use super::{Backend, Fault};
use crate::config::Config;

pub(super) fn backend(_config: &Config) -> Result<Arc<dyn Backend>, Fault> {
    Err(Fault::Invalid("this backend is not built yet".into()))
}
