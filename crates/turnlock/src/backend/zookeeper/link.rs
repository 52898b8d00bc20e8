//! Keeps a session connected, through one connection after another, until it ends or is dropped.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::connection::{Connection, Driver};
use super::dial::{Dialer, silence};
use crate::backend::Fault;

/// The connection, or why there is none. Any fault but [`Fault::Unreachable`] is final.
type State = Result<Arc<Connection>, Fault>;

pub(super) struct Link {
    state: watch::Receiver<State>,
    closing: Arc<Notify>,
    keeper: AbortHandle,
    lease: Duration,
}

struct Keeper {
    dialer: Arc<Dialer>,
    state: watch::Sender<State>,
    closing: Arc<Notify>,
    lease: Duration,
}

impl Link {
    pub(super) fn start(dialer: Arc<Dialer>, connection: Connection, driver: Driver) -> Self {
        let lease = connection.client.session_timeout();
        if silence(lease) < silence(dialer.lease()) / 2 {
            // The server cut the lease, so this connection would bear silence for too long.
            connection.abandon();
        }
        let connection = Arc::new(connection);
        let (sender, state) = watch::channel(Ok(connection.clone()));
        let closing = Arc::<Notify>::default();
        let keeper = Keeper { dialer, state: sender, closing: closing.clone(), lease };
        Self { state, closing, keeper: tokio::spawn(keeper.run(connection, driver)).abort_handle(), lease }
    }

    pub(super) fn lease(&self) -> Duration {
        self.lease
    }

    /// The current connection. Waits a little for one, so that callers go on as soon as it is back.
    pub(super) async fn connection(&self) -> State {
        let settled = |state: &State| match state {
            Ok(connection) => !connection.is_lost(),
            Err(fault) => !matches!(fault, Fault::Unreachable(_)),
        };
        if !settled(&self.state.borrow()) {
            let _ = timeout(silence(self.lease), self.state.clone().wait_for(settled)).await;
        }
        let connection = self.state.borrow().clone()?;
        if connection.is_lost() { Err(connection.abandon()) } else { Ok(connection) }
    }

    /// Ends the session on the server if that can be reached, and otherwise leaves it to expire.
    pub(super) async fn close(&self) {
        self.closing.notify_one();
        let mut state = self.state.clone();
        while state.changed().await.is_ok() {}
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.keeper.abort();
    }
}

impl Keeper {
    async fn run(self, mut connection: Arc<Connection>, mut driver: Driver) {
        let end = loop {
            let closing = tokio::select! {
                biased;
                () = driver.run() => false,
                () = self.closing.notified() => true,
            };
            if closing {
                drop((self.state.send_replace(Err(Fault::Expired)), connection));
                let _ = timeout(silence(self.lease), driver.close_session()).await;
                return;
            }
            drop((driver, self.state.send_replace(Err(connection.abandon()))));
            let resumed = tokio::select! {
                resumed = self.reconnect(&connection) => resumed,
                () = self.closing.notified() => Err(Fault::Expired),
            };
            match resumed {
                Ok(next) => (connection, driver) = (Arc::new(next.0), next.1),
                Err(fault) => break fault,
            }
            tracing::info!(target: "turnlock", server = %connection.host, "reconnect");
            drop(self.state.send_replace(Ok(connection.clone())));
        };
        drop(self.state.send_replace(Err(end)));
    }

    /// The pauses stay short beside the lease, so that an outage costs little more than its own length.
    async fn reconnect(&self, lost: &Connection) -> Result<(Connection, Driver), Fault> {
        let longest = silence(self.lease) / 10;
        let pauses = ExponentialBuilder::new().with_min_delay(longest / 16).with_max_delay(longest);
        let mut pauses = pauses.with_jitter().without_max_times().build();
        loop {
            for _ in 0..self.dialer.hosts() {
                match self.dialer.resume(lost.client.session(), self.lease).await {
                    Err(fault @ Fault::Unreachable(_)) => drop(self.state.send_replace(Err(fault))),
                    outcome => return outcome,
                }
            }
            sleep(pauses.next().unwrap_or(longest)).await;
        }
    }
}
