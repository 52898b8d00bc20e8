//! One connection, in a known state whatever the server's defaults are.

use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};
use tokio::time::timeout;

use super::settings::Settings;
use super::{fault, fitness, sql};
use crate::backend::Fault;

/// Drop it after any failure. An error in mid-batch skips the `COMMIT` and keeps the row locks, and after
/// a timeout the answer is still to come.
pub(super) struct Connection(Conn);

impl Connection {
    /// Any connection may reach another server than the last did, so each is checked.
    pub(super) async fn open(settings: &Settings, limit: Duration) -> Result<Self, Fault> {
        let opening = async {
            let mut connection = Self(Conn::new(settings.driver.clone()).await.map_err(fault::from_driver)?);
            let lock_wait = settings.call_patience().answer;
            let setup = sql::set_up_session(lock_wait, settings.upkeep_period() * 4);
            fitness::check(&mut connection, &setup, limit).await?;
            Ok(connection)
        };
        timeout(limit, opening).await.map_err(|_| fault::silence(limit))?
    }

    /// Sends statements in one round trip, and returns the rows of them all. They must be safe to repeat.
    pub(super) async fn run(&mut self, batch: &str, limit: Duration) -> Result<Vec<Row>, Fault> {
        let outlasting_deadlocks = async {
            loop {
                match self.exchange(batch).await {
                    Err(error) if fault::is_deadlock(&error) => {
                        tracing::trace!(target: "turnlock", "deadlock")
                    }
                    outcome => return outcome,
                }
            }
        };
        timeout(limit, outlasting_deadlocks)
            .await
            .map_err(|_| fault::silence(limit))?
            .map_err(fault::from_driver)
    }

    async fn exchange(&mut self, batch: &str) -> mysql_async::Result<Vec<Row>> {
        let mut results = self.0.query_iter(batch).await?;
        let mut rows = Vec::new();
        while results.columns().is_some() {
            rows.append(&mut results.collect().await?);
        }
        // An error in a later statement surfaces only here.
        results.drop_result().await?;
        Ok(rows)
    }

    /// Says goodbye, which spares the server's log a line about an aborted connection.
    pub(super) async fn close(self) {
        let _ = timeout(Duration::from_millis(100), self.0.disconnect()).await;
    }
}
