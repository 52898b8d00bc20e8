//! Keeps the I/O thread awake for a moment, while its next piece of work tends to come that soon.
//!
//! Waking a thread can cost more than a round trip to a server nearby. After a spin that found no work, some
//! are skipped. So a client with a distant server, long holds or little to do spends next to nothing here.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::sync::Mutex;

/// After many spins that found no work, one in so many is still tried.
const RAREST: u32 = 256;

/// What brings the I/O thread its next piece of work. Each has its own [`Odds`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WorkSource {
    Caller,
    /// The server's answer to an add, which may have to wait for a disk.
    Add,
    /// Its answer to a read or a removal.
    OtherCall,
    /// Nothing is expected soon, as when an answer says to wait. It ends a spin, and has no odds.
    Nothing,
}

pub(super) struct Spin {
    /// How long a spin goes on with no sign of life.
    limit: Duration,
    /// Set by each piece of work, until it has been seen.
    next: Mutex<Option<WorkSource>>,
    moved: Notify,
    /// Set by any sign of life, such as a part of an answer, until it has been seen.
    is_stirring: AtomicBool,
}

impl Spin {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, next: Mutex::new(None), moved: Notify::new(), is_stirring: false.into() }
    }

    /// Notes that there was work, and what will bring the next.
    pub(super) fn expect(&self, next: WorkSource) {
        *self.next.lock() = Some(next);
        self.moved.notify_one();
    }

    /// Starts the time of a spin anew. MySQL answers a request statement by statement, and would otherwise have to wake
    /// this thread for each.
    pub(super) fn prolong(&self) {
        self.is_stirring.store(true, Ordering::Relaxed);
    }

    pub(super) async fn run(&self) {
        let mut odds = [Odds::default(); 3];
        while !self.limit.is_zero() {
            let next = self.next.lock().take();
            match next.filter(|&source| source != WorkSource::Nothing && odds[source as usize].take_chance())
            {
                Some(source) => odds[source as usize].record(self.poll_briefly().await),
                None => self.moved.notified().await,
            }
        }
    }

    /// Whether something happened in time.
    async fn poll_briefly(&self) -> bool {
        let mut start = Instant::now();
        loop {
            // The runtime's own work comes first: its tasks, its sockets, and the users that it has to wake.
            tokio::task::yield_now().await;
            if start.elapsed() > self.limit {
                return false;
            }
            if self.next.lock().is_some() {
                return true;
            }
            if self.is_stirring.swap(false, Ordering::Relaxed) {
                start = Instant::now();
            }
            std::thread::yield_now();
        }
    }
}

/// Whether staying awake has been paying off.
#[derive(Clone, Copy, Default)]
pub(super) struct Odds {
    /// Spins to skip. Grows when a spin finds no work, and halves when one does.
    pause: u32,
    left: u32,
}

impl Odds {
    pub(super) fn take_chance(&mut self) -> bool {
        let due = self.left == 0;
        self.left = self.left.saturating_sub(1);
        due
    }

    pub(super) fn record(&mut self, hit: bool) {
        self.pause = if hit { self.pause / 2 } else { (2 * self.pause + 1).min(RAREST - 1) };
        self.left = if hit { 0 } else { self.pause };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_make_tries_rare_and_a_hit_makes_them_usual_again() {
        let mut odds = Odds::default();
        let mut tries = |chances: u32, hit: bool| {
            (0..chances).filter(|_| odds.take_chance().then(|| odds.record(hit)).is_some()).count()
        };
        assert_eq!(tries(100, true), 100);
        assert!(tries(RAREST, false) < 10);
        assert_eq!(tries(10 * RAREST, false), 10);
        tries(RAREST, true);
        assert_eq!(tries(100, true), 100);
    }
}
