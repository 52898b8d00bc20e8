//! Wakes a session's waiters: when another process rings its FIFO, or dies while they depend on it.
//!
//! A FIFO tells its writers when its last reader has gone, so another session's bell is a tripwire for its
//! death. Each takes a descriptor, so only a few waiters get one. A patrol probes the sessions of the
//! others, and of those whose wire has tripped: only the lock on a session's file says whether it lives.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::layout::SessionId;
use super::life::Life;
use crate::backend::Fault;

const PATROL: Duration = Duration::from_millis(20);
/// Slows a patrol of more than a hundred sessions, to keep it at a few percent of a core.
const PATROL_PER_SESSION: Duration = Duration::from_micros(200);

/// Only Linux is known to report a FIFO's last reader to a poll.
const TRIPWIRES: usize = if cfg!(target_os = "linux") { 8 } else { 0 };

pub(super) struct Bell {
    life: Arc<Life>,
    board: Arc<Board>,
    spare_tripwires: Arc<Semaphore>,
    /// Dropping it ends them.
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct Board {
    /// By ticket.
    waiters: Mutex<HashMap<u64, Arc<Notify>>>,
    /// The tickets that depend on each other session.
    dependants: Mutex<HashMap<SessionId, HashSet<u64>>>,
    patrol_needed: Notify,
}

/// A waiter's claim to be woken, until it is dropped.
pub(super) struct Listener {
    board: Arc<Board>,
    ticket: u64,
    sessions: HashSet<SessionId>,
    tripwire: Option<(Sender, OwnedSemaphorePermit)>,
    woken: Arc<Notify>,
}

impl Bell {
    pub(super) fn start(life: &Arc<Life>) -> Result<Self, Fault> {
        let fifo = Receiver::from_file_unchecked(life.make_bell()?)
            .map_err(|error| Fault::Unreachable(format!("cannot listen for wake-ups: {error}")))?;
        let board = Arc::new(Board::default());
        let mut tasks = JoinSet::new();
        tasks.spawn(board.clone().answer(fifo));
        tasks.spawn(board.clone().patrol(life.clone()));
        Ok(Self {
            life: life.clone(),
            board,
            spare_tripwires: Arc::new(Semaphore::new(TRIPWIRES)),
            _tasks: tasks,
        })
    }

    /// Listens for rings for `ticket`, and for the death of any of `sessions`.
    pub(super) fn listen(&self, ticket: u64, sessions: HashSet<SessionId>) -> Listener {
        let woken = Arc::new(Notify::new());
        self.board.waiters.lock().insert(ticket, woken.clone());
        let only = sessions.iter().next().filter(|_| sessions.len() == 1);
        let tripwire = only.and_then(|&session| self.tripwire(session));
        let listener = Listener { board: self.board.clone(), ticket, sessions, tripwire, woken };
        if listener.tripwire.is_none() {
            listener.call_patrol();
        }
        listener
    }

    fn tripwire(&self, session: SessionId) -> Option<(Sender, OwnedSemaphorePermit)> {
        let permit = self.spare_tripwires.clone().try_acquire_owned().ok()?;
        Some((Sender::from_file_unchecked(self.life.bell_input(session)?).ok()?, permit))
    }
}

impl Board {
    fn wake(&self, ticket: u64) {
        if let Some(waiter) = self.waiters.lock().get(&ticket) {
            waiter.notify_one();
        }
    }

    async fn answer(self: Arc<Self>, fifo: Receiver) {
        let mut rings = [0; 1024];
        while fifo.readable().await.is_ok() {
            // A ring is written in one piece, so a read never splits one.
            let length = fifo.try_read(&mut rings).unwrap_or(0);
            for &ticket in rings[..length].as_chunks().0 {
                self.wake(u64::from_be_bytes(ticket));
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn patrol(self: Arc<Self>, life: Arc<Life>) {
        loop {
            let watched = u32::try_from(self.dependants.lock().len()).unwrap_or(u32::MAX);
            if watched == 0 {
                self.patrol_needed.notified().await;
                continue;
            }
            tokio::time::sleep(PATROL.max(PATROL_PER_SESSION * watched)).await;
            for (&session, tickets) in &*self.dependants.lock() {
                if life.is_alive(session) == Ok(false) {
                    tickets.iter().for_each(|&ticket| self.wake(ticket));
                }
            }
        }
    }
}

impl Listener {
    /// Also returns for a wake-up that came since the last call.
    pub(super) async fn woken(&mut self) {
        let Some((wire, _)) = &self.tripwire else { return self.woken.notified().await };
        tokio::select! {
            () = self.woken.notified() => return,
            _ = wire.ready(Interest::ERROR) => {}
        }
        // A dying process may close its bell before it lets go of its lock.
        self.tripwire = None;
        self.call_patrol();
    }

    fn call_patrol(&self) {
        for &session in &self.sessions {
            self.board.dependants.lock().entry(session).or_default().insert(self.ticket);
            self.board.patrol_needed.notify_one();
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.board.waiters.lock().remove(&self.ticket);
        let mut dependants = self.board.dependants.lock();
        for session in &self.sessions {
            if let Some(tickets) = dependants.get_mut(session)
                && tickets.remove(&self.ticket)
                && tickets.is_empty()
            {
                dependants.remove(session);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::timeout;

    use super::super::access::Access;
    use super::super::dir::Dir;
    use super::super::layout::SESSIONS;
    use super::*;

    /// A waiter's slow check would hide a silent bell from any test of the whole backend.
    #[tokio::test]
    async fn a_ring_or_a_death_wakes_only_whom_it_concerns() {
        let outside = tempfile::tempdir().unwrap();
        let root = Dir::root(&outside.path().join("locks"), Access::Private, SESSIONS).unwrap();
        let (ours, theirs) = (Arc::new(Life::begin(&root).unwrap()), Life::begin(&root).unwrap());
        let bell = Bell::start(&ours).unwrap();
        let (mut rung, mut bereaved) = (bell.listen(1, HashSet::new()), bell.listen(2, [theirs.id].into()));

        theirs.ring(ours.id, 1);
        timeout(testbed::PATIENCE, rung.woken()).await.unwrap();
        assert!(bereaved.woken().now_or_never().is_none());

        drop(theirs);
        timeout(testbed::PATIENCE, bereaved.woken()).await.unwrap();
        assert!(rung.woken().now_or_never().is_none());

        drop((rung, bereaved));
        assert!(bell.board.waiters.lock().is_empty() && bell.board.dependants.lock().is_empty());
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn a_tripwire_needs_no_patrol_until_the_bell_closes() {
        let outside = tempfile::tempdir().unwrap();
        let root = Dir::root(&outside.path().join("locks"), Access::Private, SESSIONS).unwrap();
        let (ours, theirs) = (Arc::new(Life::begin(&root).unwrap()), Life::begin(&root).unwrap());
        let (bell, their_bell) = (Bell::start(&ours).unwrap(), theirs.make_bell().unwrap());
        let mut waiter = bell.listen(1, [theirs.id].into());
        assert!(bell.board.dependants.lock().is_empty());

        drop(their_bell);
        timeout(testbed::PATIENCE, waiter.woken()).await.unwrap();
        drop(theirs);
        timeout(testbed::PATIENCE, waiter.woken()).await.unwrap();
    }
}
