//! Every time limit and pause of the scheduler. Most follow from the lease.

use std::time::Duration;

use crate::backend::Limits;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// How long an address may take at first, unless the lease allows more.
pub(crate) const FIRST_ATTEMPT: Duration = Duration::from_secs(2);

/// Below this, a busy machine would pass for a silent server.
const LEAST_PATIENCE: Duration = Duration::from_millis(400);
const MOST_PATIENCE: Duration = Duration::from_secs(10);

const QUICKEST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(128);
/// A permit's waiter depends on several entries, and so always polls where the server cannot push.
const SLOWEST_PERMIT_POLL: Duration = Duration::from_millis(1024);

/// A blocked poll hears of a removal by the entry's owner, but not of a forced break.
const LONGEST_BLOCK: Duration = Duration::from_secs(1);

/// A call that takes longer is probably stuck behind a lock, so others stop waiting for its connection.
const STUCK: Duration = Duration::from_millis(100);

/// The pause after so many failures in a row. It stays short beside the lease, so that an outage costs little
/// more than its own length.
pub(crate) fn pause_after(failures: u32, lease: Duration) -> Duration {
    let Some(doublings) = failures.checked_sub(1) else { return Duration::ZERO };
    (FIRST_PAUSE * (1 << doublings.min(10))).min(lease / 24).min(LONGEST_PAUSE)
}

/// The pause before the next poll of a wait that has seen no change for `age`.
///
/// It is a power of two times the quickest, so that the polls of many waiters fall due together. A user who
/// chose a short lease wants a free lock noticed soon, so it is at most an eighth of that.
pub(super) fn poll_pause(age: Duration, blockers: usize, lease: Duration) -> Duration {
    let (wanted, slowest) = if blockers > 1 { (age, SLOWEST_PERMIT_POLL) } else { (age / 4, SLOWEST_POLL) };
    let multiple = wanted.min(slowest).min(lease / 8).div_duration_f32(QUICKEST_POLL) as u32;
    QUICKEST_POLL * (1 << multiple.max(1).ilog2())
}

/// A push comes when it is a waiter's turn, but not whenever its blockers change. Where nobody announces an expiry, it must
/// see the new blockers well before their leases can end.
pub(super) fn poll_pause_beside_pushes(lease: Duration) -> Duration {
    lease / 6
}

/// A server refuses a blocking poll if dozens wait ahead. The pause is short beside the time that those need, so that a
/// later try succeeds before the waiter's own turn comes.
pub(super) fn pause_after_refused_block(age: Duration, lease: Duration) -> Duration {
    poll_pause(age / 4, 1, lease).max(4 * QUICKEST_POLL)
}

#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub(crate) lease: Duration,
    pub(crate) connect_timeout: Duration,
    pub(super) limits: Limits,
    /// How long opening the session took, which tells how far away the server is.
    handshake: Duration,
}

impl Timing {
    pub(crate) fn new(
        limits: Limits,
        connect_timeout: Duration,
        lease: Duration,
        handshake: Duration,
    ) -> Self {
        Self { lease, connect_timeout, limits, handshake: handshake.min(MOST_PATIENCE) }
    }

    /// Whether a connection takes several calls at a time, so that a route needs only one.
    pub(super) fn is_pipelined(&self) -> bool {
        self.limits.connections == 1
    }

    fn patience(&self) -> Duration {
        let usual = (self.lease / 6).min(self.connect_timeout).clamp(LEAST_PATIENCE, MOST_PATIENCE);
        usual.max(self.handshake.min(self.lease / 3))
    }

    /// How long a connection may say nothing during a batch before it is dropped.
    pub(crate) fn batch_patience(&self) -> Duration {
        self.patience().max(self.limits.slowest_answer)
    }

    /// The same during a heartbeat, which must leave time for another on a new connection.
    pub(crate) fn heartbeat_patience(&self) -> Duration {
        self.patience().max(self.limits.slowest_answer.min(self.lease * 2 / 5))
    }

    /// How long a heartbeat waits for a route that is down. The other routes' locks have to outlast two such waits.
    pub(super) fn route_patience(&self) -> Duration {
        self.heartbeat_patience().min(self.lease / 6)
    }

    /// How long an attempt to connect to a healthy server may take.
    pub(crate) fn attempt_patience(&self) -> Duration {
        self.patience().max(2 * self.handshake)
    }

    /// When an attempt to reconnect is abandoned.
    pub(crate) fn attempt_limit(&self) -> Duration {
        self.attempt_patience().max(self.limits.slowest_handshake)
    }

    pub(crate) fn must_finish_handshakes(&self) -> bool {
        !self.limits.slowest_handshake.is_zero()
    }

    /// How long an attempt to reconnect may be silent before the next one starts. When an outage of a third of the
    /// lease ends, a sixth of it is left for a heartbeat, or a twelfth where renewals are relayed.
    pub(crate) fn stagger(&self, recent_handshake: Duration) -> Duration {
        let share = self.patience() / if self.must_finish_handshakes() { 2 } else { 4 };
        share.max(2 * self.handshake.max(recent_handshake)).min(self.attempt_patience())
    }

    /// How long a first attempt at the only address may be silent before another replaces it. A server that is
    /// starting may accept a connection, and then neither answer nor close it (ZOOKEEPER-5051).
    pub(crate) fn forgotten_after(&self) -> Duration {
        if self.must_finish_handshakes() {
            Duration::MAX
        } else {
            self.patience().min(self.connect_timeout / 2).max(FIRST_ATTEMPT)
        }
    }

    /// How long a server that refused a further connection is not asked for one.
    pub(super) fn pause_before_extra(&self) -> Duration {
        Duration::from_secs(2).min(self.lease / 12)
    }

    pub(super) fn stuck_after(&self) -> Duration {
        STUCK.max(self.handshake).min(self.lease / 12)
    }

    /// How long a heartbeat waits for a busy connection before another is opened.
    pub(super) fn heartbeat_wait(&self) -> Duration {
        self.lease / 10
    }

    /// How long a poll may block, in multiples of `step`, and yet end before a heartbeat has waited too long.
    pub(super) fn block(&self, since_heartbeat: Duration, step: Duration) -> Option<Duration> {
        let room = (self.lease / 6 + self.lease / 12).saturating_sub(since_heartbeat).min(LONGEST_BLOCK);
        Some(step * room.div_duration_f64(step) as u32).filter(|block| !block.is_zero())
    }

    /// How often the backend tidies up, and idle connections are closed.
    pub(super) fn tidy_period(&self) -> Duration {
        self.lease.max(Duration::from_secs(3))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_small_part_of_the_lease() {
        let millis = |failures, lease| pause_after(failures, Duration::from_millis(lease)).as_millis();
        assert_eq!(
            [0, 1, 2, 3, 8, u32::MAX].map(|failures| millis(failures, 30_000)),
            [0, 5, 10, 20, 500, 500]
        );
        assert_eq!(millis(u32::MAX, 2400), 100);
    }

    #[test]
    fn polls_slow_down_as_a_wait_grows_old() {
        let lease = Duration::from_secs(10);
        let millis = |age, blockers| poll_pause(Duration::from_millis(age), blockers, lease).as_millis();
        assert_eq!([0, 20, 100, 60_000].map(|age| millis(age, 1)), [2, 4, 16, 128]);
        assert_eq!([0, 20, 100, 60_000].map(|age| millis(age, 3)), [2, 16, 64, 1024]);
    }

    #[test]
    fn polls_stay_frequent_beside_a_short_lease() {
        let millis = |lease| poll_pause(Duration::from_secs(60), 3, Duration::from_millis(lease)).as_millis();
        assert_eq!([1, 500, 2000, 5000, 10_000].map(millis), [2, 32, 128, 512, 1024]);
    }
}
