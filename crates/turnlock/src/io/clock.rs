//! The clock that leases are counted on.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::engine::Time;

// `Instant` stands still while the machine sleeps, and the server's lease does not.
#[cfg(any(target_os = "linux", target_os = "android"))]
const COUNTS_SUSPEND: ClockId = ClockId::Boottime;
#[cfg(not(any(target_os = "linux", target_os = "android")))]
const COUNTS_SUSPEND: ClockId = ClockId::Monotonic;

pub(crate) fn now() -> Time {
    Time(Duration::try_from(clock_gettime(COUNTS_SUSPEND)).expect("a monotonic clock is never negative"))
}
