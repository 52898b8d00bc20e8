//! Reading queues: where a read starts, and how far it goes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{statements, wire};
use crate::backend::sql::{Entry, Plan, Read, Row};
use crate::backend::{Content, EntryId, Stored};
use crate::name::Name;

/// How many rows the reads of a transaction that locks names may have between them. At about 100 bytes each, they fit in
/// the socket's buffers, so the server commits without waiting for the client.
const MOST_ROWS_UNDER_LOCKS: usize = 200;

/// What the read of an exclusive entry needs, which every read may have.
const LEAST_ROWS: usize = 3;

const MOST_FRONTS: usize = 512;
const FRONT_LIFE: Duration = Duration::from_secs(5);

/// The ticket at the front of each queue that was read lately.
///
/// While any transaction keeps a snapshot open, deleted rows stay in the index, and a read from the start of a
/// name would pass them all. Nothing is ever added ahead of the front, so a read can start there. That could be
/// wrong only after the sequence was reset and the clock set back, which is why a front is soon forgotten.
#[derive(Default)]
pub(super) struct Fronts(HashMap<Name, (u64, Instant)>);

impl Fronts {
    fn get(&self, name: &Name) -> u64 {
        self.0.get(name).filter(|(_, seen)| seen.elapsed() < FRONT_LIFE).map_or(0, |(ticket, _)| *ticket)
    }

    pub(super) fn set(&mut self, name: &Name, ticket: u64) {
        if self.0.len() == MOST_FRONTS && !self.0.contains_key(name) {
            self.0.clear();
        }
        self.0.insert(name.clone(), (ticket, Instant::now()));
    }
}

/// A plan's reads, by the statement that makes them.
pub(super) struct Reading<'a> {
    pub(super) adds: &'a [Read<'a>],
    /// Reads, and then polls.
    pub(super) others: Vec<Read<'a>>,
    /// The most rows ahead of its own that each may have.
    allowance: usize,
}

impl<'a> Reading<'a> {
    pub(super) fn new(plan: &'a Plan<'a>, is_under_locks: bool) -> Self {
        let share = MOST_ROWS_UNDER_LOCKS / plan.all_reads().count().max(1);
        Self {
            adds: &plan.adds,
            others: [&plan.reads[..], &plan.polls].concat(),
            allowance: if is_under_locks { share.max(LEAST_ROWS) } else { usize::MAX },
        }
    }

    fn limit(&self, read: &Read<'_>) -> usize {
        read.rows_ahead().unwrap_or(usize::MAX).min(self.allowance)
    }

    /// The first values of [`statements::ADD`] and [`statements::READ`].
    pub(super) fn values(&self, reads: &[Read<'_>], fronts: &Fronts) -> [String; 3] {
        [
            statements::array(reads.iter().map(|read| read.own.id)),
            statements::array(reads.iter().map(|read| fronts.get(&read.own.name))),
            statements::array(reads.iter().map(|read| statements::most(Some(self.limit(read))))),
        ]
    }

    /// Whether `queue` goes all the way to the front.
    pub(super) fn has_front(&self, read: &Read<'_>, queue: &[Entry]) -> bool {
        (1..=self.limit(read)).contains(&queue.len())
    }

    /// Whether the allowance has kept rows out of `queue` that the read needs.
    pub(super) fn is_cut_short(&self, read: &Read<'_>, queue: &[Entry]) -> bool {
        queue.len() > self.allowance && read.rows_ahead().is_none_or(|rows| rows > self.allowance)
    }
}

/// Takes the rows of [`statements::ADD`] or [`statements::READ`]. Gives each entry's queue, which ends in that entry.
pub(super) fn by_id(rows: &[Row]) -> impl Iterator<Item = (EntryId, Arc<[Entry]>)> {
    rows.iter().filter_map(|row| {
        let ahead = row.text(5).split_terminator(',').map(|words| entry(&Row::of_words(words)));
        let mut queue: Vec<_> = ahead.chain([entry(row)]).collect();
        queue.sort_unstable_by_key(|entry| entry.ticket);
        Some((EntryId(row.parse(1)?), queue.into()))
    })
}

fn entry(row: &Row) -> Entry {
    Entry::new(row, statements::mode(row.parse(4)))
}

/// Takes a row of [`statements::INSPECT`].
pub(super) fn stored(row: &Row) -> Stored {
    entry(row).into_stored(row.parse(5), Content::decode(&wire::from_hex(row, 6)))
}
