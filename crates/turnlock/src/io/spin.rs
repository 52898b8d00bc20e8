//! Keeps the I/O thread awake for a moment, while its next piece of work tends to come that soon.
//!
//! Waking a thread can cost more than a round trip to a server nearby. After a spin that found no work, some
//! are skipped. So a client with a distant server, long holds or little to do spends next to nothing here.

use std::time::{Duration, Instant};

/// After many spins that found no work, one in so many is still tried.
const RAREST: u32 = 256;

/// What brings the I/O thread its next piece of work. Each has its own [`Odds`].
#[derive(Clone, Copy)]
pub(super) enum WorkSource {
    Caller,
    /// The server's answer to an add, which may have to wait for a disk.
    Add,
    /// Its answer to a read or a removal.
    OtherCall,
}

pub(super) struct Spin {
    /// How long a spin goes on with no sign of life.
    limit: Duration,
    odds: [Odds; 3],
    /// What the spin that is under way expects, and since when.
    expected: Option<(WorkSource, Instant)>,
}

impl Spin {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, odds: Default::default(), expected: None }
    }

    /// Notes that there was work, and what will bring the `next`, if anything is likely to.
    pub(super) fn expect(&mut self, next: Option<WorkSource>, now: Instant) {
        if let Some((source, _)) = self.expected {
            self.odds[source as usize].record(true);
        }
        let is_worth_it =
            |&next: &WorkSource| !self.limit.is_zero() && self.odds[next as usize].take_chance();
        self.expected = next.filter(is_worth_it).map(|next| (next, now));
    }

    /// Ends a spin whose time is up. That time starts anew if the server is heard before then: MySQL answers a request
    /// statement by statement, and would otherwise have to wake this thread for each.
    pub(super) fn pass_time(&mut self, now: Instant, last_heard: Option<Instant>) {
        let Some((source, since)) = self.expected else { return };
        if now <= since + self.limit {
            self.expected = Some((source, last_heard.map_or(since, |heard| heard.max(since))));
        } else {
            self.odds[source as usize].record(false);
            self.expected = None;
        }
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.expected.is_some()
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

    const LIMIT: u64 = 200;

    /// Whether a spin is still under way after looks at those microseconds, each with when the server was last heard.
    fn lasts(looks: &[(u64, u64)]) -> bool {
        let (start, mut spin) = (Instant::now(), Spin::new(Duration::from_micros(LIMIT)));
        let at = |micros| start + Duration::from_micros(micros);
        spin.expect(Some(WorkSource::Add), start);
        looks.iter().for_each(|&(now, heard)| spin.pass_time(at(now), Some(at(heard))));
        spin.is_under_way()
    }

    #[test]
    fn a_spin_ends_at_its_limit_unless_the_server_was_heard_in_time() {
        assert!(lasts(&[(LIMIT, 0)]));
        assert!(!lasts(&[(LIMIT + 1, 0)]));
        assert!(lasts(&[(150, 140), (140 + LIMIT, 140)]));
        assert!(!lasts(&[(150, 140), (141 + LIMIT, 140)]));
        // As on a busy machine, where giving the core up has cost more than sleeping would have.
        assert!(!lasts(&[(3000, 2990)]));
    }

    #[test]
    fn a_spin_that_found_nothing_is_skipped_next_time_for_its_own_source_alone() {
        let (now, mut spin) = (Instant::now(), Spin::new(Duration::from_micros(LIMIT)));
        spin.expect(Some(WorkSource::Add), now);
        spin.pass_time(now + Duration::from_secs(1), None);
        let sources = [Some(WorkSource::Caller), Some(WorkSource::Add), Some(WorkSource::Add), None];
        let spins = sources.map(|next| {
            spin.expect(next, now);
            spin.is_under_way()
        });
        assert_eq!(spins, [true, false, true, false]);
    }

    #[test]
    fn a_limit_of_zero_means_no_spin() {
        let mut spin = Spin::new(Duration::ZERO);
        spin.expect(Some(WorkSource::Caller), Instant::now());
        assert!(!spin.is_under_way());
    }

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
