//! The users' side of a request: asking, checking, listening for a loss, and letting go.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};

use super::clock;
use super::hub::{Hub, Outcome, State};
use super::thread::Connection;
use crate::engine::{Ask, Failure, Fault, Health, RequestId, Standing, Time};
use crate::error::Error;
use crate::loss::{Loss, LossReason};
use crate::name::Name;
use crate::telemetry;

/// A request that the engine knows of. Dropping it cancels the wait, or releases the lock.
pub(crate) struct Claim {
    connection: Arc<Connection>,
    id: RequestId,
    left: bool,
}

impl Claim {
    /// Asks, and waits for the answer.
    pub(crate) async fn acquire(
        connection: &Arc<Connection>,
        ask: Ask,
    ) -> Result<(Self, crate::Token), Failure> {
        if connection.hub.is_inherited() {
            return Err(Failure::Closed);
        }
        let (sender, outcome) = oneshot::channel::<Outcome>();
        let id = connection.hub.input(|state, now| {
            let id = state.engine.ask(now, ask);
            state.waiting.insert(id, sender);
            id
        });
        let claim = Self { connection: connection.clone(), id, left: false };
        Ok((claim, outcome.await.unwrap_or(Err(Failure::Closed))?))
    }

    pub(crate) fn id(&self) -> RequestId {
        self.id
    }

    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// How long the lock is sure to be held, if that has a limit; or why it is not held.
    pub(crate) fn check(&self) -> Result<Option<Duration>, LossReason> {
        self.with_standing(|_, now, standing| standing.map(|until| until.map(|until| until.since(now))))
            .and_then(|standing| standing.map_err(|(reason, _)| reason))
    }

    pub(crate) fn lost(&self) -> impl Future<Output = Loss> + Send + 'static + use<> {
        let signal = self.with_standing(|state, _, standing| {
            standing.map(|_| {
                state.loss_signals.entry(self.id).or_insert_with(|| watch::Sender::new(None)).subscribe()
            })
        });
        async move {
            let news = match signal {
                Ok(Ok(mut signal)) => signal.wait_for(Option::is_some).await.ok().and_then(|news| *news),
                Ok(Err(news)) => Some(news),
                Err(reason) => Some((reason, clock::now())),
            };
            let (reason, until) = news.unwrap_or((LossReason::Released, clock::now()));
            Loss { reason, time_left: until.since(clock::now()) }
        }
    }

    /// Lets go at once. The future only waits for the server to know.
    pub(crate) fn release(mut self, name: Name) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let left = self.with_standing(|state, now, standing| {
            let senders = (state.waiting.remove(&self.id), state.loss_signals.remove(&self.id));
            let task = state.engine.leave(now, self.id).and_then(|slot| state.tasks.get_mut(&slot));
            let removal = task.map(|task| {
                let (sender, removal) = oneshot::channel();
                task.releaser = Some(sender);
                removal
            });
            (standing.map(|_| removal), senders)
        });
        self.left = true;
        let removal = left.and_then(|(removal, _senders)| removal.map_err(|(reason, _)| reason));
        async move {
            let Some(removal) = removal.map_err(Error::lost)? else { return Ok(()) };
            let server = || self.connection.config().address();
            let abandoned = |_| {
                Err(Fault::Unreachable(format!(
                    "{} did not confirm the release; it is free within a lease",
                    server()
                )))
            };
            match removal.await.unwrap_or_else(abandoned).map_err(Error::from_fault)? {
                Health::Gone => {
                    // The engine had let go by then, so it has reported nothing.
                    telemetry::lost(&name, LossReason::Removed);
                    Err(Error::lost(LossReason::Removed))
                }
                Health::Sound | Health::Broken => Ok(()),
            }
        }
    }

    /// Runs `then` under the lock, with whether the request holds at that very moment.
    fn with_standing<T>(
        &self,
        then: impl FnOnce(&mut State, Time, Result<Option<Time>, (LossReason, Time)>) -> T,
    ) -> Result<T, LossReason> {
        let hub = &self.connection.hub;
        if hub.is_inherited() {
            return Err(LossReason::Closed);
        }
        Ok(hub.input(|state, now| {
            let standing = standing(hub, state, now, self.id);
            then(state, now, standing)
        }))
    }
}

fn standing(
    hub: &Hub,
    state: &mut State,
    now: Time,
    id: RequestId,
) -> Result<Option<Time>, (LossReason, Time)> {
    let mut standing = state.engine.standing(now, id);
    if let Standing::Unknown(slot) = standing {
        let entry = state.engine.describe(slot);
        let health = entry.and_then(|(session, name, ..)| {
            Some(state.sessions.get(&session)?.look(&name, hub.entry_id(slot)))
        });
        state.engine.report(now, slot, health.unwrap_or(Health::Gone));
        standing = state.engine.standing(now, id);
    }
    match standing {
        Standing::Held(until) => Ok(until),
        Standing::Unknown(_) => Ok(None),
        Standing::Lost(reason, until) => Err((reason, until)),
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let hub = &self.connection.hub;
        if !self.left && !hub.is_inherited() {
            // The senders wake their listeners when dropped, so they leave the lock first.
            hub.input(|state, now| {
                state.engine.leave(now, self.id);
                (state.waiting.remove(&self.id), state.loss_signals.remove(&self.id))
            });
        }
    }
}
