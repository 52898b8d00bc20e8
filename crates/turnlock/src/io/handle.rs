//! Starts and ends a client's I/O thread.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::hub::{Hub, Message, State};
use super::process;
use super::runner::Runner;
use super::runtime::Threads;
use crate::backend::{self, Backend, Sightings};
use crate::config::Config;
use crate::engine::{Fault, Time};
use crate::error::{Error, ErrorKind};
use crate::loss::LossReason;
use crate::name::Name;
use crate::telemetry;

const FULL_POOL: &str = "Or the application may have filled the pooler's pool; give turnlock an account of its \
    own, which has its own pool";

/// The users' side of a client. Dropping it closes the client in the background.
pub(crate) struct ClientHandle {
    pub(super) hub: Arc<Hub>,
}

impl ClientHandle {
    pub(crate) async fn open(config: Config) -> Result<Self, Error> {
        process::install_hooks();
        let backend = backend::select(&config).map_err(Error::from_fault)?;
        let (ready, opened) = oneshot::channel();
        let threads = Threads::new(config.lease);
        threads.start(run(config, backend, threads.clone(), ready)).map_err(cannot_start)?;
        let (handle, sightings) =
            threads.wakers.relay(opened).await.unwrap_or_else(|_| Err(Error::closed()))?;
        handle.await_gate(sightings).await?;
        Ok(handle)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.hub.config
    }

    pub(crate) fn lease(&self) -> Duration {
        if self.hub.is_inherited() { self.hub.config.lease } else { self.hub.state.lock().lease }
    }

    pub(crate) fn valid_for(&self) -> Duration {
        if self.hub.is_inherited() {
            return Duration::ZERO;
        }
        self.hub.input(|state, now| {
            state.engine.advance(now);
            state.engine.vouched_until().map_or(Duration::ZERO, |until| until.since(now))
        })
    }

    pub(crate) fn losses(&self) -> u64 {
        if self.hub.is_inherited() {
            return 0;
        }
        // The count rises only once the input's effects are carried out.
        self.hub.input(|state, now| state.engine.advance(now));
        self.hub.state.lock().losses
    }

    /// What kept the lease from being renewed, if that was the `reason` and the server or the network said.
    pub(crate) fn cause_of(&self, reason: LossReason) -> Option<String> {
        let state = (reason == LossReason::Expired).then(|| self.hub.state.lock())?;
        let cause = state.cause_of_expiry.clone().filter(|cause| *cause != Fault::Expired)?;
        let cause = Error::from_fault(cause).to_string();
        // A pooler with no server connection free says nothing, as a server that is down does.
        let may_be_full = state.engine.is_pooled() && !cause.contains("pooler");
        Some(if may_be_full { format!("{cause}. {FULL_POOL}") } else { cause })
    }

    pub(crate) fn lost(&self, reason: LossReason) -> Error {
        Error::lost(reason).caused_by(self.cause_of(reason))
    }

    /// Checks a name, and gives its one spelling.
    pub(crate) fn name(&self, text: &str) -> Result<Name, Error> {
        backend::name(self.hub.config.scheme, text).map_err(|flaw| Error::invalid(flaw).about(text))
    }

    pub(crate) async fn close(&self) -> Result<(), Error> {
        self.end(Hub::close).await
    }

    pub(crate) async fn shut_down(&self, grace: Duration) -> Result<(), Error> {
        self.end(|hub| hub.shut_down(grace)).await
    }

    async fn end(&self, begin: impl FnOnce(&Arc<Hub>)) -> Result<(), Error> {
        if self.hub.is_inherited() {
            return Ok(());
        }
        begin(&self.hub);
        let mut finished = self.hub.finished.subscribe();
        self.hub.wakers.relay(async { _ = finished.wait_for(|finished| *finished).await }).await;
        if self.hub.state.lock().left_entries {
            let server = self.hub.config.address();
            let message = format!("could not remove all entries from {server}; they expire within a lease");
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        Ok(())
    }
}

impl Drop for ClientHandle {
    fn drop(&mut self) {
        if !self.hub.is_inherited() {
            self.hub.close();
        }
    }
}

impl Hub {
    pub(super) fn close(self: &Arc<Self>) {
        self.end(|state, now, patience| state.engine.close(now, patience));
    }

    pub(super) fn drain(self: &Arc<Self>) {
        self.end(|state, now, patience| state.engine.drain(now, patience));
    }

    fn shut_down(self: &Arc<Self>, grace: Duration) {
        self.end(|state, now, patience| state.engine.shut_down(now, patience, grace));
    }

    /// `begin` gets the time for which to try to remove the entries.
    fn end(self: &Arc<Self>, begin: impl FnOnce(&mut State, Time, Duration)) {
        self.input(|state, now| begin(state, now, self.config.connect_timeout.min(state.lease)));
        self.send(Message::Turn);
    }
}

fn cannot_start(error: std::io::Error) -> Error {
    let message = format!("cannot start the client's thread: {error}; check this process's limits");
    Error::new(ErrorKind::Refused, message)
}

async fn run(
    config: Config,
    backend: Arc<dyn Backend>,
    threads: Arc<Threads>,
    mut ready: oneshot::Sender<Result<(ClientHandle, Option<Sightings>), Error>>,
) {
    let (sender, messages) = mpsc::unbounded_channel();
    let hub = Hub::new(config, backend, sender, threads.wakers.clone());
    let opened = tokio::select! {
        opened = Runner::open(&hub, messages) => opened,
        () = ready.closed() => return,
    };
    let (runner, sightings) = match opened {
        Ok(opened) => opened,
        Err(fault) => return drop(ready.send(Err(Error::from_fault(fault)))),
    };
    process::drain_at_exit(&hub);
    let handle = ClientHandle { hub: hub.clone() };
    threads.set_lease(handle.lease());
    drop(ready.send(Ok((handle, sightings))));
    // Only a bug makes it fail. Holders are told and callers fail, rather than wait for good.
    if tokio::spawn(runner.run()).await.is_err() {
        hub.close();
        hub.input(|state, _| (state.left_entries = true, std::mem::take(&mut state.releasers)));
    }
    let (signal, flushed) = oneshot::channel::<()>();
    telemetry::flush(signal);
    let _ = tokio::time::timeout(telemetry::FLUSH_PATIENCE, flushed).await;
    hub.finished.send_replace(true);
}
