//! No starving: nobody passes an entry that was seen in the queue, and an entry's batch of turns is bounded.
//!
//! The times of asking prove no order, since either request may be slow to reach the server. A sighting does.

use super::index::{Entry, Hold, Index};
use super::{Micros, Promise, Verdict, What};

/// How long after its first grant an entry may still pass to another request of its client.
const BATCH: Micros = 25_000;

pub(super) fn check(index: &Index, verdict: &mut Verdict) {
    for (&(name, ticket), entry) in &index.entries {
        check_place(index, name, ticket, entry, verdict);
        check_batch(index, name, entry, verdict);
    }
    for request in index.requests.iter().filter(|request| request.patient) {
        if let Some(last) = request.events.last().map(|last| &index.events[*last])
            && let What::GaveUp { why, .. } = &last.what
        {
            let summary = format!("{request} had no timeout, but failed: {why}");
            verdict.fail(Promise::NoStarving, last.at, summary, request.events.clone());
        }
    }
}

fn check_place(index: &Index, name: &str, ticket: i64, entry: &Entry, verdict: &mut Verdict) {
    let (Some(seen), Some(holds)) = (entry.sightings.first(), index.holds.get(name)) else { return };
    // Others may leave the queue unserved. Batched requests are all patient, and for one name.
    let stays = |request: usize| index.requests[request].patient && index.requests[request].names.len() == 1;
    if !seen.request.is_none_or(stays) {
        return;
    }
    let served = entry.turns.first().map_or(Micros::MAX, |turn| turn.granted);
    let came_later = |hold: &&Hold| {
        let request = index.request(**hold);
        // A batched request may join an entry that is ahead. That entry's batch is bounded.
        let later = hold.ticket() > ticket || (!request.batched && request.asked > seen.until);
        later && request.mode.conflicts_with(seen.mode)
    };
    let since = &holds[holds.partition_point(|hold| hold.granted <= seen.until)..];
    if let Some(&other) = since.iter().take_while(|hold| hold.granted < served).find(came_later)
        && !index.trouble.may_expire(seen.client, seen.from, other.granted)
    {
        let summary = format!("{} overtook client {} for {name:?}", index.request(other), seen.client);
        let mut events = index.evidence(entry.turns.first().copied().into_iter().chain([other]));
        events.push(seen.event);
        verdict.fail(Promise::NoStarving, other.granted, summary, events);
    }
}

fn check_batch(index: &Index, name: &str, entry: &Entry, verdict: &mut Verdict) {
    let Some(&first) = entry.turns.first() else { return };
    let late = |pair: &&[Hold]| index.request(pair[0]).ended.is_some_and(|end| end > first.granted + BATCH);
    if let Some(&[before, next]) = entry.turns.windows(2).find(late) {
        let summary = format!("{} was handed {name:?} after its batch was over", index.request(next));
        verdict.fail(Promise::NoStarving, next.granted, summary, index.evidence([first, before, next]));
    }
}
