//! The permanent ticket counter, which also puts entries into their queues in the order of their tickets.
//!
//! The counter is the name of one file, and a rename is its compare-and-swap. That name holds the last
//! ticket and the draft that took it. Whoever wants the next ticket first renames that draft to an
//! entry, in case its owner is frozen or dead and has not. So by the time that a ticket is given, every
//! earlier one is in its queue or never will be. Entries are never renamed, so a listing, although it is
//! no snapshot, misses none that is ahead and stays.

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use super::ATTEMPTS;
use super::dir::Dir;
use super::layout::{COUNTER, Count, Draft, Entry, MAX_TICKET, QueueId};
use super::queue::Queue;
use crate::backend::Fault;

#[derive(Default)]
pub(super) struct Counter {
    /// What we last made of it. If nobody has taken a ticket since, that saves a listing.
    guess: Mutex<Option<Count>>,
}

pub(super) struct Taken {
    pub(super) entry: Entry,
    /// The taker of the ticket before, if that was for the same queue. No entry is between the two.
    pub(super) previous: Option<Entry>,
}

impl Counter {
    /// Gives `draft` a ticket above `floor`. From then on anybody may publish it as the returned entry.
    pub(super) fn take(&self, root: &Dir, queue: &QueueId, draft: Draft, floor: u64) -> Result<Taken, Fault> {
        let mut guess = self.guess.lock().take();
        for _ in 0..ATTEMPTS {
            let Some(dir) = root.dir(COUNTER)? else {
                start(root)?;
                continue;
            };
            let Some(last) = guess.take().map_or_else(|| read(&dir), |guess| Ok(Some(guess)))? else {
                // Changes nothing if the listing only missed a rename.
                root.remove_dir(COUNTER);
                continue;
            };
            publish(root, &last)?;
            let ticket = (last.ticket.max(floor) + 1).max(now());
            if ticket > MAX_TICKET {
                break;
            }
            let next = Count { ticket, taker: Some((queue.clone(), draft)) };
            if dir.rename(&last.to_string(), &next.to_string())? {
                *self.guess.lock() = Some(next);
                let rival = last.taker.filter(|(theirs, _)| theirs == queue);
                return Ok(Taken {
                    entry: Entry { ticket, session: draft.session },
                    previous: rival.map(|(_, rival)| Entry { ticket: last.ticket, session: rival.session }),
                });
            }
        }
        match last_ticket(root)? {
            Some(ticket) if ticket.max(floor).max(now()) < MAX_TICKET => Err(root.contended(COUNTER)),
            _ => Err(Fault::Refused(format!(
                "the ticket counter {:?} is damaged or used up; check the clock, and delete it",
                root.path().join(COUNTER)
            ))),
        }
    }
}

pub(super) fn last_ticket(root: &Dir) -> Result<Option<u64>, Fault> {
    let Some(dir) = root.dir(COUNTER)? else { return Ok(None) };
    Ok(read(&dir)?.map(|count| count.ticket))
}

/// The machine's time of day, in microseconds.
pub(super) fn now() -> u64 {
    let now = clock_gettime(ClockId::Realtime);
    micros(now.tv_sec, now.tv_nsec)
}

pub(super) fn micros(seconds: impl Into<i128>, nanos: impl Into<i128>) -> u64 {
    u64::try_from(seconds.into() * 1_000_000 + nanos.into() / 1000).unwrap_or(0)
}

/// Makes a counter, unless another process is first. It starts at the newest entry of any queue, in case
/// the last one was deleted and the clock set back.
fn start(root: &Dir) -> Result<(), Fault> {
    let mut ids = Vec::new();
    root.list(|name| ids.extend(QueueId::parse(name)))?;
    let mut newest = 0;
    for id in &ids {
        let entries = match Queue::open(root, id) {
            Ok(Some(queue)) => queue.list()?.entries,
            Ok(None) | Err(Fault::Refused(_)) => continue,
            Err(fault) => return Err(fault),
        };
        // No ticket fits behind the greatest, which must not stop the other names.
        newest =
            entries.iter().map(|entry| entry.ticket).filter(|&it| it < MAX_TICKET).fold(newest, u64::max);
    }
    let count = Count { ticket: newest, taker: None }.to_string();
    root.install(COUNTER, &count, |new| new.create(&count, "").map(drop))
}

fn read(dir: &Dir) -> Result<Option<Count>, Fault> {
    let mut counts = Vec::new();
    dir.list(|name| counts.extend(Count::parse(name)))?;
    Ok(counts.into_iter().max_by_key(|count| count.ticket))
}

fn publish(root: &Dir, last: &Count) -> Result<(), Fault> {
    let Some((queue, draft)) = &last.taker else { return Ok(()) };
    match Queue::open(root, queue) {
        Ok(Some(queue)) => queue.publish(*draft, Entry { ticket: last.ticket, session: draft.session }),
        // Nobody can use a queue that has been tampered with, and it must not stop the other names.
        Ok(None) | Err(Fault::Refused(_)) => Ok(()),
        Err(fault) => Err(fault),
    }
}
