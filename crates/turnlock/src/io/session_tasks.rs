//! The tasks that open, renew and close sessions.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::calls::{guarded, pauses};
use super::clock;
use super::hub::Hub;
use crate::backend::Session;
use crate::engine::{Fault, SessionId, Slot};
use crate::name::Name;

/// A session that is not closed expires, so its goodbye is worth only a short wait.
const GOODBYE: Duration = Duration::from_secs(1);

pub(super) async fn open(hub: &Arc<Hub>) -> Result<(), Fault> {
    let (began, limit) = (clock::now(), hub.config.connect_timeout);
    let answer =
        timeout(limit, guarded(hub.backend.open())).await.unwrap_or_else(|_| Err(hub.silence(limit)));
    hub.note(&answer);
    hub.input(|state, now| {
        let session = answer.inspect_err(|fault| state.engine.open_failed(now, fault))?;
        state.lease = session.terms().lease;
        state.trouble = None;
        let id = state.engine.opened(now, began, session.terms());
        state.sessions.insert(id, session);
        Ok(())
    })
}

pub(super) async fn reopen(hub: Arc<Hub>) {
    for pause in pauses(&hub) {
        if hub.state.lock().engine.is_closed() {
            return;
        }
        if open(&hub).await.is_ok() {
            return tracing::info!(target: "turnlock", server = hub.config.address(), "reconnect");
        }
        sleep(pause).await;
    }
}

pub(super) async fn heartbeat(
    hub: Arc<Hub>,
    id: SessionId,
    session: Arc<dyn Session>,
    entries: Vec<(Name, Slot)>,
) {
    let entries: Vec<_> = entries.into_iter().map(|(name, slot)| (name, hub.entry_id(slot))).collect();
    let answer = guarded(session.heartbeat(&entries)).await;
    hub.note(&answer);
    let answer =
        answer.map(|reports| reports.into_iter().map(|(id, health)| (hub.slot(id), health)).collect());
    let recovered = hub.input(|state, now| {
        let recovered = answer.is_ok() && state.trouble.take().is_some();
        state.engine.heartbeat_answered(now, id, answer);
        recovered
    });
    if recovered {
        tracing::info!(target: "turnlock", server = hub.config.address(), "reconnect");
    }
}

pub(super) async fn close(hub: Arc<Hub>, session: Arc<dyn Session>) {
    let goodbye = async {
        session.close().await;
        Ok(())
    };
    let _ = timeout(GOODBYE, guarded(goodbye)).await;
    drop(session);
    hub.state.lock().closing -= 1;
    hub.rearm.notify_one();
}
