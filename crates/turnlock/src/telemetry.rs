//! What the library reports: `tracing` events, and metrics behind their feature.
//!
//! Lock names are not metric labels, since there may be any number of them.

use std::time::Duration;

use crate::loss::LossReason;
use crate::mode::Mode;
use crate::token::Token;

pub(crate) fn waiting(name: &str, mode: Mode) {
    tracing::debug!(target: "turnlock", name, %mode, "wait");
}

pub(crate) fn granted(name: &str, token: Token, waited: Duration) {
    tracing::debug!(target: "turnlock", name, %token, ?waited, "grant");
    #[cfg(feature = "metrics")]
    {
        metrics::counter!("turnlock_grants_total").increment(1);
        metrics::histogram!("turnlock_wait_seconds").record(waited);
    }
}

pub(crate) fn timed_out(name: &str) {
    tracing::debug!(target: "turnlock", name, "timeout");
    #[cfg(feature = "metrics")]
    metrics::counter!("turnlock_timeouts_total").increment(1);
}

pub(crate) fn released(name: &str, token: Token, held: Duration) {
    tracing::debug!(target: "turnlock", name, %token, ?held, "release");
    #[cfg(feature = "metrics")]
    metrics::histogram!("turnlock_hold_seconds").record(held);
}

pub(crate) fn lost(name: &str, reason: LossReason) {
    tracing::warn!(target: "turnlock", name, %reason, "loss");
    #[cfg(feature = "metrics")]
    metrics::counter!("turnlock_losses_total").increment(1);
}
