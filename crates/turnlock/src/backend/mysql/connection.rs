//! One connection, in a known state whatever the server's defaults are.

use std::time::Duration;

use futures_util::FutureExt;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Row};
use tokio::time::timeout;

use super::settings::Settings;
use super::{fault, fitness, sql};
use crate::backend::Fault;

/// Drop it after any failure. An error in mid-batch skips the `COMMIT` and keeps the row locks, and after
/// a timeout the answer is still to come.
pub(super) struct Connection(Option<Conn>);

/// What a batch answered.
pub(super) struct Answer {
    /// Those of all its statements.
    pub(super) rows: Vec<Row>,
    /// Whether it is sure that its first statement changed no row.
    pub(super) changed_nothing: bool,
}

impl Connection {
    /// Any connection may reach another server than the last did, so each is checked.
    pub(super) async fn open(settings: &Settings, limit: Duration) -> Result<Self, Fault> {
        let opening = async {
            let mut connection =
                Self(Some(Conn::new(settings.driver.clone()).await.map_err(fault::from_driver)?));
            let lock_wait = settings.call_patience().answer;
            let setup = sql::set_up_session(lock_wait, settings.idle_limit());
            fitness::check(&mut connection, &setup, limit).await?;
            Ok(connection)
        };
        timeout(limit, opening).await.map_err(|_| fault::silence(limit))?
    }

    /// Sends statements in one round trip. They must be safe to repeat.
    pub(super) async fn run(&mut self, batch: &str, limit: Duration) -> Result<Answer, Fault> {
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

    async fn exchange(&mut self, batch: &str) -> mysql_async::Result<Answer> {
        let mut results = self.0.as_mut().ok_or(DriverError::ConnectionClosed)?.query_iter(batch).await?;
        let changed_nothing = results.affected_rows() == 0;
        let mut rows = Vec::new();
        while results.columns().is_some() {
            rows.append(&mut results.collect().await?);
        }
        // An error in a later statement surfaces only here.
        results.drop_result().await?;
        Ok(Answer { rows, changed_nothing })
    }

    /// Says goodbye, which spares the server's log a line about an aborted connection.
    pub(super) async fn close(mut self) {
        if let Some(driver) = self.0.take() {
            let _ = timeout(Duration::from_millis(100), driver.disconnect()).await;
        }
    }
}

impl Drop for Connection {
    /// Left to itself, the driver would read the rest of an answer in a task with no timeout. Once a
    /// disconnect has begun, it just closes the socket.
    fn drop(&mut self) {
        let _ = self.0.take().and_then(|driver| driver.disconnect().now_or_never());
    }
}
