//! Who waits for what, and when a waiter should poll.
//!
//! Holders are always the first entries of a queue. So a waiter that our own earlier waiters would keep out
//! cannot be next, and needs no poll until they have gone. That keeps a hand-off cheap in a long queue.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::timing::{pause_after_refused_block, poll_pause, poll_pause_beside_pushes};
use crate::backend::{Op, Own, Position, Waking};
use crate::engine::{Depth, EntryNumber, Key, Time, rule};
use crate::mode::Mode;
use crate::name::Name;

/// Each entry, from its first wait until it holds or leaves.
#[derive(Clone)]
pub(super) struct Waiters {
    waits: BTreeMap<EntryNumber, Wait>,
    by_name: BTreeMap<Name, OfName>,
    /// Those that would rather block than poll, as soon as a connection can be spared.
    want_to_block: BTreeSet<EntryNumber>,
    /// The keys of our entries, where the server does not push. We know ourselves when those go.
    own_keys: BTreeSet<Key>,
    /// Polls fall due at multiples of their pause from here: together in one client, but not across clients.
    origin: Time,
    lease: Duration,
}

#[derive(Clone)]
struct Wait {
    own: Arc<Own>,
    ticket: u64,
    blockers: Arc<[Key]>,
    depth: Depth,
    /// Since when it has had these blockers.
    since: Time,
    /// When its last blocking poll should have ended. If that returned sooner and the blocker is still there,
    /// the blocker cannot be waited on, and another such poll would make a busy loop.
    blocked_until: Option<Time>,
    may_block: bool,
}

/// Our waiters for one name, in the order of their tickets.
#[derive(Clone, Default)]
struct OfName {
    all: VecDeque<(u64, EntryNumber, Mode)>,
    /// Those that do not poll, since earlier ones keep them out.
    kept_out: BTreeSet<(u64, EntryNumber)>,
}

impl OfName {
    fn index(&self, ticket: u64, number: EntryNumber) -> usize {
        self.all.partition_point(|&(other_ticket, other, _)| (other_ticket, other) < (ticket, number))
    }

    /// Looks only at the waiter just ahead. If that one could hold, so could all before it, together.
    fn keeps_out(&self, ticket: u64, number: EntryNumber) -> bool {
        let at = self.index(ticket, number);
        let Some(&(other_ticket, other, other_mode)) = at.checked_sub(1).map(|ahead| &self.all[ahead]) else {
            return false;
        };
        let mode = self.all[at].2;
        self.kept_out.contains(&(other_ticket, other))
            || rule::blockers(mode, [other_mode].into_iter()).is_some()
            || mode.permits().is_some_and(|permits| at >= permits as usize)
    }
}

impl Waiters {
    pub(super) fn new(lease: Duration, origin: Time) -> Self {
        let (waits, by_name, want_to_block, own_keys) = Default::default();
        Self { waits, by_name, want_to_block, own_keys, origin, lease }
    }

    pub(super) fn note_blockers(
        &mut self,
        number: EntryNumber,
        own: &Arc<Own>,
        ticket: u64,
        blockers: &[Key],
        depth: Depth,
        now: Time,
    ) {
        let ticket = match self.waits.get_mut(&number) {
            Some(wait) if *wait.blockers == *blockers => {
                wait.may_block &= wait.blocked_until.take().is_none_or(|until| until <= now);
                wait.depth = depth;
                return;
            }
            Some(wait) => wait.ticket,
            None => {
                let ours = self.by_name.entry(own.name.clone()).or_default();
                ours.all.insert(ours.index(ticket, number), (ticket, number, own.record.mode));
                ticket
            }
        };
        let (own, blockers) = (own.clone(), blockers.into());
        let wait = Wait { own, ticket, blockers, depth, since: now, blocked_until: None, may_block: true };
        self.waits.insert(number, wait);
    }

    /// When the waiter should poll, if at all. Its view is good until `stale_at`.
    pub(super) fn plan_poll(
        &mut self,
        number: EntryNumber,
        waking: Waking,
        stale_at: Option<Time>,
        now: Time,
    ) -> Option<Time> {
        let wait = &self.waits[&number];
        let ours = self.by_name.get_mut(&wait.own.name)?;
        if ours.keeps_out(wait.ticket, number) {
            ours.kept_out.insert((wait.ticket, number));
            return None;
        }
        ours.kept_out.remove(&(wait.ticket, number));
        if let (Waking::Block { .. }, [blocker]) = (waking, &wait.blockers[..])
            && wait.may_block
            && !self.own_keys.contains(blocker)
        {
            self.want_to_block.insert(number);
        }
        let pause = match waking {
            Waking::Push => stale_at.map(|_| poll_pause_beside_pushes(self.lease)),
            _ => Some(poll_pause(now.since(wait.since), wait.blockers.len(), self.lease)),
        };
        let next_poll = pause.map(|pause| {
            let into_pause = now.since(self.origin).as_nanos() % pause.as_nanos();
            now + (pause - Duration::from_nanos(into_pause as u64))
        });
        next_poll.into_iter().chain(stale_at).min()
    }

    /// Returns the waiters that this one no longer keeps out.
    pub(super) fn remove(&mut self, number: EntryNumber, now: Time) -> Vec<EntryNumber> {
        let mut let_in = Vec::new();
        let Some(Wait { own, ticket, .. }) = self.waits.remove(&number) else { return let_in };
        self.want_to_block.remove(&number);
        let Some(ours) = self.by_name.get_mut(&own.name) else { return let_in };
        ours.all.remove(ours.index(ticket, number));
        ours.kept_out.remove(&(ticket, number));
        while let Some(&(_, next)) =
            ours.kept_out.first().filter(|&&(ticket, next)| !ours.keeps_out(ticket, next))
        {
            ours.kept_out.pop_first();
            self.waits.entry(next).and_modify(|wait| wait.since = now);
            let_in.push(next);
        }
        if ours.all.is_empty() {
            self.by_name.remove(&own.name);
        }
        let_in
    }

    pub(super) fn replace_own_key(&mut self, old: Option<&Position>, new: Option<&Position>) {
        if let Some(old) = old {
            self.own_keys.remove(&old.key);
        }
        self.own_keys.extend(new.map(|new| new.key.clone()));
    }

    /// Those who could be granted next and wait for our own entry with that `key`, if the server will not tell them.
    pub(super) fn blocked_by(&self, name: &Name, key: &Key) -> Vec<EntryNumber> {
        let Some(ours) = self.by_name.get(name).filter(|_| self.own_keys.contains(key)) else {
            return Vec::new();
        };
        let foremost =
            ours.all.iter().take_while(|&&(ticket, number, _)| !ours.kept_out.contains(&(ticket, number)));
        foremost
            .map(|&(_, number, _)| number)
            .filter(|number| self.waits[number].blockers.contains(key))
            .collect()
    }

    pub(super) fn read(&self, number: EntryNumber) -> Op {
        let wait = &self.waits[&number];
        Op::Read { own: wait.own.clone(), depth: wait.depth }
    }

    pub(super) fn poll(&mut self, number: EntryNumber, block: Option<Duration>, now: Time) -> Op {
        let wait = self.waits.get_mut(&number).expect("only a waiter polls");
        // Half, since the server's timer may run faster than ours.
        wait.blocked_until = block.map(|block| now + block / 2);
        Op::Poll { own: wait.own.clone(), depth: wait.depth, blockers: wait.blockers.clone(), block }
    }

    /// When a waiter whose block was refused should try again. `None` if the refusal was slow to come, and so has some
    /// other cause than a long queue.
    pub(super) fn plan_next_block(&mut self, number: EntryNumber, now: Time) -> Option<Time> {
        let wait = self.waits.get_mut(&number)?;
        wait.blocked_until.take().filter(|&until| now < until)?;
        Some(now + pause_after_refused_block(now.since(wait.since), self.lease))
    }

    /// Forgets those with no `step`, which are busy with something else by now. They ask again when they next wait.
    pub(super) fn next_to_block(
        &mut self,
        step: impl Fn(EntryNumber) -> Option<Duration>,
    ) -> Option<(EntryNumber, Duration)> {
        loop {
            let number = *self.want_to_block.first()?;
            if let Some(step) = step(number) {
                return Some((number, step));
            }
            self.want_to_block.pop_first();
        }
    }

    pub(super) fn stop_blocking(&mut self) {
        self.want_to_block.clear();
    }

    /// When a waiter last got new blockers.
    pub(super) fn latest_change(&self) -> Option<Time> {
        self.waits.values().map(|wait| wait.since).max()
    }
}
