//! The counters that holders increment: every accepted write adds one to the one before.

use std::collections::HashMap;

use super::index::Index;
use super::{Promise, Verdict, What};

pub(super) fn check(index: &Index, verdict: &mut Verdict) {
    let mut latest = HashMap::new();
    for (position, event) in index.events.iter().enumerate() {
        let What::Stored { request, name, value, accepted: true } = &event.what else { continue };
        let (old, written) = latest.insert(name, (*value, Some(position))).unwrap_or_default();
        if *value != old + 1 {
            let writer = event.client.and_then(|client| index.find(client, *request));
            let mut events = writer.map(|writer| index.requests[writer].events.clone()).unwrap_or_default();
            events.extend(written.into_iter().chain([position]));
            let summary = format!("the counter of {name:?} went from {old} to {value}");
            verdict.fail(Promise::NoLostUpdate, event.at, summary, events);
        }
    }
}
