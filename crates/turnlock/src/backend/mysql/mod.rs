//! MySQL and MariaDB: a queue is the rows of one name in `turnlock_entries`.
//!
//! Three rules make it safe, and [`sql`] has the statements that keep them:
//!
//! - A ticket is taken and its row inserted under one row lock, so tickets commit in order.
//! - An entry is gone only once its row is deleted. An expired row still counts until a `DELETE` has
//!   checked its lease under the row's lock, so no heartbeat can bring back what somebody has passed.
//! - Every transaction travels as one batch, so a frozen client holds no row lock. If the batch fails
//!   halfway, the server ends the connection within two seconds.
//!
//! The server cannot push. A [`doorbell`] tells a waiter when to look, and the [`lookout`] polls for those
//! that have none. Neither is ever the truth.

mod connection;
mod doorbell;
mod fault;
mod fitness;
mod lanes;
mod lookout;
mod place;
mod row;
mod session;
mod settings;
mod sql;

use std::sync::Arc;

use async_trait::async_trait;

use self::session::MySqlSession;
use self::settings::Settings;
use super::{Backend, Fault, Session};
use crate::config::Config;

pub(super) fn backend(config: &Config) -> Result<Arc<dyn Backend>, Fault> {
    Ok(Arc::new(MySql(Arc::new(Settings::new(config)?))))
}

struct MySql(Arc<Settings>);

#[async_trait]
impl Backend for MySql {
    async fn open(&self) -> Result<Arc<dyn Session>, Fault> {
        Ok(Arc::new(MySqlSession::open(self.0.clone()).await?))
    }
}
