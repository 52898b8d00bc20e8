//! The lease clock: how long a session's guards may say that they hold.
//!
//! With a lease of T, counted from the sending of the last heartbeat that is known to have renewed it:
//!
//! | From | What happens |
//! | --- | --- |
//! | T/6 | The next heartbeat goes out, and again promptly if it fails. |
//! | 2T/3 | Guards are lost. Their grace begins. |
//! | 5T/6 | The grace is over, and their entries are removed. |
//! | T | The server may give the lock to somebody else. |

use std::time::Duration;

use super::{Renewal, Terms, Time};

const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct LeaseClock {
    terms: Terms,
    renewed: Time,
    /// When the last acknowledged heartbeat was sent.
    acknowledged: Time,
    heartbeat: Heartbeat,
    grace: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Heartbeat {
    Due(Time),
    Sent(Time),
}

impl LeaseClock {
    /// Opening the session counts as a heartbeat, sent at `began`.
    pub(super) fn new(terms: Terms, began: Time) -> Self {
        let sixth = terms.lease / 6;
        Self {
            terms,
            renewed: began,
            acknowledged: began,
            heartbeat: Heartbeat::Due(began + sixth),
            grace: sixth,
        }
    }

    /// Lets the model checker show that the grace is needed.
    #[cfg(test)]
    pub(super) fn drop_grace(&mut self) {
        self.grace = Duration::ZERO;
    }

    pub(super) fn interval(&self) -> Duration {
        self.terms.lease / 6
    }

    fn deadline(&self) -> Time {
        self.renewed + self.interval() * 4
    }

    /// When the session ends unless it is renewed, if it can end that way.
    pub(super) fn expiry(&self) -> Option<Time> {
        (self.terms.renewal != Renewal::Unneeded).then(|| self.deadline())
    }

    /// Whether the last heartbeat still vouches for the session's entries.
    pub(super) fn is_fresh(&self, now: Time) -> bool {
        now < self.deadline()
    }

    /// The end of the grace for a loss found at `now`. Time spent frozen comes out of the grace.
    pub(super) fn grace_end(&self, now: Time) -> Time {
        now.min(self.deadline()) + self.grace
    }

    pub(super) fn next_wake(&self) -> Option<Time> {
        match self.heartbeat {
            Heartbeat::Due(due) => Some(self.expiry().map_or(due, |expiry| expiry.min(due))),
            Heartbeat::Sent(_) => self.expiry(),
        }
    }

    /// Whether to send a heartbeat now. One is in flight at a time.
    pub(super) fn begin_heartbeat(&mut self, now: Time) -> bool {
        let due = matches!(self.heartbeat, Heartbeat::Due(due) if due <= now);
        if due {
            self.heartbeat = Heartbeat::Sent(now);
        }
        due
    }

    pub(super) fn heartbeat_failed(&mut self, now: Time) {
        self.heartbeat = Heartbeat::Due(now + (self.interval() / 10).min(LONGEST_RETRY_PAUSE));
    }

    pub(super) fn heartbeat_acknowledged(&mut self, now: Time) {
        let Heartbeat::Sent(sent) = self.heartbeat else { return };
        let (renewed, pause_from) = match self.terms.renewal {
            Renewal::Direct | Renewal::Unneeded => (sent, sent),
            // This answer proves only that the previous heartbeat had time to be relayed. The pause
            // counts from the answer, or a delayed heartbeat would be followed by its proof at once.
            Renewal::Relayed => (self.acknowledged + self.interval(), now),
        };
        self.renewed = renewed;
        self.acknowledged = sent;
        self.heartbeat = Heartbeat::Due(pause_from + self.interval());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Time {
        Time(Duration::from_secs(seconds))
    }

    /// The expiry after each heartbeat, given as the times of its sending and its answer. T is 30 s.
    fn expiries(renewal: Renewal, heartbeats: &[(u64, u64)]) -> Vec<u64> {
        let mut clock = LeaseClock::new(Terms { lease: Duration::from_secs(30), renewal }, at(0));
        let beat = |&(sent, answered): &(u64, u64)| {
            assert!(clock.begin_heartbeat(at(sent)), "no heartbeat is due at {sent}");
            assert!(clock.is_fresh(at(answered)), "lost before {answered}");
            clock.heartbeat_acknowledged(at(answered));
            clock.deadline().0.as_secs()
        };
        heartbeats.iter().map(beat).collect()
    }

    #[test]
    fn a_direct_renewal_counts_from_the_sending() {
        assert_eq!(expiries(Renewal::Direct, &[(5, 5), (10, 19), (19, 19)]), [25, 30, 39]);
    }

    #[test]
    fn a_relayed_renewal_waits_for_its_proof_and_still_rides_out_a_third_of_the_lease() {
        assert_eq!(expiries(Renewal::Relayed, &[(5, 5), (10, 10)]), [25, 30]);
        assert_eq!(expiries(Renewal::Relayed, &[(15, 15), (20, 20)]), [25, 40]);
        assert_eq!(expiries(Renewal::Relayed, &[(5, 15), (20, 20), (25, 25)]), [25, 30, 45]);
    }

    #[test]
    #[should_panic(expected = "no heartbeat is due at 15")]
    fn the_proof_of_a_delayed_heartbeat_does_not_follow_it_at_once() {
        expiries(Renewal::Relayed, &[(5, 15), (15, 15)]);
    }

    #[test]
    fn a_freeze_uses_up_the_grace() {
        let terms = Terms { lease: Duration::from_secs(30), renewal: Renewal::Direct };
        let clock = LeaseClock::new(terms, at(0));
        assert_eq!([3, 20, 60].map(|now| clock.grace_end(at(now))), [at(8), at(25), at(25)]);
    }
}
