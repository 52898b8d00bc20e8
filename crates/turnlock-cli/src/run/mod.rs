//! `turnlock run`: runs a command while holding a lock.

use std::process::ExitCode;

use crate::backend::Backend;
use crate::failure::Failure;

/// Run a command while holding a lock
#[derive(Debug, clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: Args, _: &Backend) -> Result<ExitCode, Failure> {
    Err(Failure::usage("`run` is not available in this build"))
}
