//! Holds the next batch back for a moment, after an answer that has woken many callers.
//!
//! Callers in a busy loop ask again within microseconds. A batch that left without them would split them into groups that
//! wait for each other's round trips. If they do not come back in time, later batches are seldom held.

use std::time::{Duration, Instant};

use super::spin::Odds;
use crate::scheduler::Callers;

/// The longest wait, in multiples of the setting `spin`.
const SPINS: u32 = 5;

pub(super) struct Linger {
    limit: Duration,
    last_batch: Instant,
    wait: Option<Wait>,
    odds: Odds,
}

struct Wait {
    until: Instant,
    woken: usize,
    returned: usize,
}

impl Wait {
    fn is_over(&self, now: Instant, asked: usize) -> bool {
        self.returned + asked >= self.woken || self.until <= now
    }
}

impl Linger {
    pub(super) fn new(spin: Duration, now: Instant) -> Self {
        Self { limit: spin * SPINS, last_batch: now, wait: None, odds: Odds::default() }
    }

    pub(super) fn note_batch(&mut self, now: Instant) {
        self.last_batch = now;
    }

    /// Takes how many operations have been `answered` since the last turn, and how many `asked` for.
    pub(super) fn callers(&mut self, now: Instant, answered: usize, asked: usize) -> Callers {
        if let Some(wait) = &mut self.wait {
            let is_over = wait.is_over(now, asked);
            wait.returned += asked;
            if is_over {
                let are_most_back = 4 * wait.returned >= 3 * wait.woken;
                self.odds.record(are_most_back);
                self.wait = None;
                return if are_most_back { Callers::Back } else { Callers::Unhurried };
            }
        } else if answered >= Callers::MANY && !self.limit.is_zero() && self.odds.take_chance() {
            // Waiting for longer would cost more than the round trip that it saves.
            let until = now + self.limit.min(now - self.last_batch);
            self.wait = Some(Wait { until, woken: answered, returned: 0 });
        }
        if self.wait.is_some() { Callers::Awaited } else { Callers::Unhurried }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.wait.is_some()
    }

    /// Whether a turn would end the wait, if it found so many operations `asked` for.
    pub(super) fn would_end(&self, now: Instant, asked: usize) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.is_over(now, asked))
    }
}

#[cfg(test)]
mod tests {
    use super::Callers::*;
    use super::*;

    /// Takes turns at those microseconds after a batch was sent, each with what was answered and asked.
    fn found(spin: u64, turns: &[(u64, usize, usize)]) -> Vec<Callers> {
        let start = Instant::now();
        let mut linger = Linger::new(Duration::from_micros(spin), start);
        let turn =
            |&(at, answered, asked): &_| linger.callers(start + Duration::from_micros(at), answered, asked);
        turns.iter().map(turn).collect()
    }

    #[test]
    fn a_batch_waits_until_the_callers_are_back_but_only_briefly() {
        assert_eq!(found(200, &[(800, 50, 0), (850, 0, 30), (900, 0, 20)]), [Awaited, Awaited, Back]);
        assert_eq!(found(200, &[(800, 50, 0), (1599, 0, 1), (1600, 0, 0)]), [Awaited, Awaited, Unhurried]);
        assert_eq!(found(200, &[(50_000, 50, 0), (51_000, 0, 0)]), [Awaited, Unhurried]);
    }

    #[test]
    fn no_batch_waits_for_few_callers_or_for_slow_ones_or_without_spinning() {
        assert_eq!(found(200, &[(800, Callers::MANY - 1, 0)]), [Unhurried]);
        assert_eq!(
            found(200, &[(800, 50, 0), (1600, 0, 10), (2000, 50, 0)]),
            [Awaited, Unhurried, Unhurried]
        );
        assert_eq!(found(0, &[(800, 50, 0)]), [Unhurried]);
    }
}
