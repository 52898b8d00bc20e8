//! Waiting on a condition.

use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before a test fails. Generous, since the machine may be overloaded.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds, and panics naming `what` if [`PATIENCE`] runs out first.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(holds_within(PATIENCE, condition), "gave up after {PATIENCE:?} waiting for: {what}");
}

pub(crate) fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
    true
}
