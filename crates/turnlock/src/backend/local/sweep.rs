//! Clearing away what dead sessions left, a little at a time, since one may have held any number of locks.

use tokio::task::coop::consume_budget;

use super::layout::QueueId;
use super::queue::Queue;
use super::sessions::DeadSession;
use super::store::Store;
use crate::backend::Fault;

/// Every client does one step as it connects, so a step must be short even on a busy disk.
const QUEUES_PER_STEP: usize = 256;

pub(super) struct Sweep {
    dead: Vec<DeadSession>,
    unvisited: Vec<QueueId>,
}

impl Sweep {
    /// `None` if no session is found dead.
    pub(super) fn begin(store: &Store) -> Option<Self> {
        let dead = store.sessions.find_dead().ok().filter(|dead| !dead.is_empty())?;
        let mut unvisited = store.queues().ok()?;
        // Clients that end after one step must not all spend it on the same live queues.
        fastrand::shuffle(&mut unvisited);
        Some(Self { dead, unvisited })
    }

    /// Gives what is still to do. After a failure, that is left to a later sweep.
    pub(super) async fn step(mut self, store: &Store) -> Option<Self> {
        let mut live = store.sessions.live();
        for id in self.unvisited.split_off(self.unvisited.len().saturating_sub(QUEUES_PER_STEP)) {
            let queue = Queue::open(&store.root, &id);
            match queue.and_then(|queue| queue.map_or(Ok(()), |queue| queue.reap(&mut live).map(drop))) {
                // One planted file must not hold up the other names.
                Ok(()) | Err(Fault::Refused(_)) => consume_budget().await,
                Err(_) => return None,
            }
        }
        if !self.unvisited.is_empty() {
            return Some(self);
        }
        // The dead sessions' files go last. If this sweep is cut short, another client finds them and sweeps again.
        self.dead.into_iter().for_each(|dead| store.sessions.remove_files(dead.id));
        None
    }
}
