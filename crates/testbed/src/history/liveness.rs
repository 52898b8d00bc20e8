//! No stuck lock, and nothing left behind.

use super::index::{Entry, Index, Request, Sighting};
use super::trouble::Whose;
use super::{Micros, Promise, Reason, Verdict, What};

pub(super) fn check(index: &Index, verdict: &mut Verdict) {
    for ((name, _), entry) in &index.entries {
        check_dead(index, name, entry, verdict);
        check_woken(index, name, entry, verdict);
        check_orphan(index, name, entry, verdict);
    }
    for request in &index.requests {
        check_progress(index, request, verdict);
        check_kept(index, request, verdict);
    }
    for (position, event) in index.events.iter().enumerate() {
        let (promise, summary) = match &event.what {
            What::Leftover { what } => (Promise::NothingLeftBehind, format!("the server still has {what:?}")),
            What::Crashed { status } => {
                (Promise::NoStuckLock, format!("a client ended unasked, with {status}"))
            }
            _ => continue,
        };
        verdict.fail(promise, event.at, summary, vec![position]);
    }
}

/// A lease, and room for ZooKeeper's ticks and for delays too short to be measured.
fn expiry(index: &Index) -> Micros {
    index.terms.lease * 5 / 4
}

/// How long something may take that needs only a few round trips.
fn promptly(index: &Index) -> Micros {
    index.terms.lease / 3
}

/// The entries of a client that the server does not hear from are gone within a lease.
fn check_dead(index: &Index, name: &str, entry: &Entry, verdict: &mut Verdict) {
    // One sighting proves no age: a reading that spans the end of a fault may show an add that landed then.
    let [Sighting { client, .. }, ref later @ ..] = entry.sightings[..] else { return };
    for absence in index.trouble.absences(client) {
        if let Some(seen) = later.iter().rfind(|seen| seen.from <= absence.until)
            && index.trouble.calm_for(expiry(index), Whose::Server, absence.from, seen.from)
        {
            let summary = format!("client {client}'s entry for {name:?} outlasted its lease");
            verdict.fail(Promise::NoStuckLock, seen.from, summary, vec![absence.event, seen.event]);
        }
    }
}

/// A waiter whose turn has come is granted.
fn check_woken(index: &Index, name: &str, entry: &Entry, verdict: &mut Verdict) {
    let Some(due) = entry.sightings.iter().find(|seen| seen.holds) else { return };
    let request = due.request.map(|request| &index.requests[request]);
    // A request for several names reports its grant only once it has them all.
    if request.is_some_and(|request| request.names.len() > 1) {
        return;
    }
    let served = entry.turns.first().map(|turn| turn.granted).or(request.and_then(|request| request.ended));
    let waiting = entry.sightings.iter().rfind(|seen| served.is_none_or(|served| seen.from < served));
    if let Some(waiting) = waiting
        && index.trouble.calm_for(promptly(index), Whose::Client(due.client), due.until, waiting.from)
        && !index.trouble.may_expire(due.client, due.from, waiting.from)
    {
        let summary = format!("it was client {}'s turn for {name:?}, but it was not granted", due.client);
        verdict.fail(Promise::NoStuckLock, waiting.from, summary, vec![due.event, waiting.event]);
    }
}

/// An entry goes with its last request: promptly, or after a fault within a lease.
fn check_orphan(index: &Index, name: &str, entry: &Entry, verdict: &mut Verdict) {
    let Some(seen) = entry.sightings.last() else { return };
    let last = seen.request.or(entry.turns.last().map(|turn| turn.request));
    let Some(request @ Request { ended: Some(ended), .. }) = last.map(|last| &index.requests[last]) else {
        return;
    };
    if seen.from <= ended + promptly(index) {
        return;
    }
    let whose = Whose::Client(seen.client);
    let troubled = index.trouble.any_fault(whose, request.asked.saturating_sub(index.terms.lease), seen.from)
        || index.trouble.may_expire(seen.client, request.asked, seen.from);
    let limit = if troubled { expiry(index) } else { promptly(index) };
    if index.trouble.calm_for(limit, whose, *ended, seen.from) {
        let summary = format!("{request} had ended, but its entry for {name:?} stayed");
        let events = [&request.events[..], &[seen.event]].concat();
        verdict.fail(Promise::NothingLeftBehind, seen.from, summary, events);
    }
}

/// While a request waits, somebody holds one of its names. This needs no word from the server.
fn check_progress(index: &Index, request: &Request, verdict: &mut Verdict) {
    let limit = 2 * index.terms.lease;
    let gone = request.granted.or(request.ended).or(index.trouble.killed(request.client));
    let until = gone.unwrap_or(index.end);
    if until <= request.asked + limit {
        return;
    }
    let holds = request.names.iter().filter_map(|name| index.holds.get(name.as_str())).flatten();
    let mut busy: Vec<_> = holds
        .map(|hold| (hold.granted, index.request(*hold).last_held.unwrap_or(hold.granted)))
        .filter(|(granted, held)| *granted < until && *held > request.asked)
        .collect();
    busy.sort_unstable();
    let mut idle_since = request.asked;
    for (granted, held) in busy.into_iter().chain([(until, until)]) {
        if index.trouble.calm_for(limit, Whose::Anyone, idle_since, granted) {
            let summary = format!("{request} waited for two leases while nobody held {:?}", request.names);
            return verdict.fail(Promise::NoStuckLock, granted, summary, request.events.clone());
        }
        idle_since = idle_since.max(held);
    }
}

/// A live holder keeps its lock, also through a reset or a short silence.
fn check_kept(index: &Index, request: &Request, verdict: &mut Verdict) {
    if let Some(told) = request.told
        && !matches!(told.reason, Reason::Broken | Reason::MaxHold)
        && !index.trouble.may_expire(request.client, told.at, told.at)
    {
        let summary = format!("{request} lost {:?} without cause", request.names);
        verdict.fail(Promise::NoStuckLock, told.at, summary, request.events.clone());
    }
}
