//! The directory of one name, which exists only while something is in it.

use std::collections::BTreeSet;
use std::time::Duration;

use rustix::fs::FileType;

use super::counter::{micros, now};
use super::dir::Dir;
use super::layout::{self, Draft, Entry, Item, MAX_TICKET, Note, QueueId};
use super::sessions::{LiveSessions, Sessions};
use crate::backend::{Content, Fault, Health};
use crate::name::Name;

pub(super) struct Queue<'a> {
    pub(super) root: &'a Dir,
    pub(super) id: &'a QueueId,
    pub(super) dir: Dir,
}

#[derive(Default)]
pub(super) struct Listing {
    /// Oldest first, the dead among them.
    pub(super) entries: Vec<Entry>,
    notes: Vec<(Entry, Note)>,
    drafts: Vec<Draft>,
}

impl Listing {
    pub(super) fn has_note(&self, entry: Entry, note: &Note) -> bool {
        self.notes.iter().any(|noted| noted.0 == entry && noted.1 == *note)
    }
}

/// Opens nothing, so a process that has run out of descriptors still knows what it holds.
pub(super) fn health(root: &Dir, queue: &QueueId, entry: Entry) -> Result<Health, Fault> {
    let queue = queue.as_str();
    if root.kind(queue)? != Some(FileType::Directory) {
        return Ok(Health::Gone);
    }
    // In the order of `Queue::is_sound`.
    let broken = root.kind(&format!("{queue}/{}", entry.note(Note::Broken)))?.is_some();
    Ok(match root.kind(&format!("{queue}/{entry}"))? {
        None => Health::Gone,
        Some(_) if broken => Health::Broken,
        Some(_) => Health::Sound,
    })
}

impl<'a> Queue<'a> {
    pub(super) fn open(root: &'a Dir, id: &'a QueueId) -> Result<Option<Self>, Fault> {
        Ok(root.dir(id.as_str())?.map(|dir| Self { root, id, dir }))
    }

    pub(super) fn make(root: &'a Dir, id: &'a QueueId) -> Result<Self, Fault> {
        Ok(Self { root, id, dir: root.make_dir(id.as_str())? })
    }

    /// Puts a draft into the queue, unless that has been done or it has been withdrawn.
    pub(super) fn publish(&self, draft: Draft, entry: Entry) -> Result<(), Fault> {
        self.dir.rename(&draft.to_string(), &entry.to_string()).map(drop)
    }

    pub(super) fn list(&self) -> Result<Listing, Fault> {
        let mut listing = Listing::default();
        self.dir.list(|name| match Item::parse(name) {
            Some(Item::Entry(entry)) => listing.entries.push(entry),
            Some(Item::Note(entry, note)) => listing.notes.push((entry, note)),
            Some(Item::Draft(draft)) => listing.drafts.push(draft),
            None => {}
        })?;
        listing.entries.sort_unstable();
        listing.entries.dedup();
        Ok(listing)
    }

    pub(super) fn has(&self, entry: Entry) -> Result<bool, Fault> {
        Ok(self.dir.kind(&entry.to_string())?.is_some())
    }

    pub(super) fn has_note(&self, entry: Entry, note: Note) -> Result<bool, Fault> {
        Ok(self.dir.kind(&entry.note(note))?.is_some())
    }

    /// An eviction removes the entry and then its mark. So the mark is looked for first, or an entry that is evicted
    /// between the two looks would seem sound.
    pub(super) fn is_sound(&self, entry: Entry) -> Result<bool, Fault> {
        Ok(!self.has_note(entry, Note::Broken)? && self.has(entry)?)
    }

    /// The exclusive waiter that has named itself as the one just behind `entry`, if it is still there.
    pub(super) fn successor(&self, entry: Entry) -> Option<Entry> {
        let (content, _) = self.dir.read(&entry.note(Note::Next)).ok()??;
        Entry::parse(str::from_utf8(&content).ok()?).filter(|&successor| self.has(successor) == Ok(true))
    }

    /// An entry's content and age, or `None` if it is gone.
    pub(super) fn read(&self, entry: Entry) -> Result<Option<(Content, Option<Duration>)>, Fault> {
        match self.dir.read(&entry.to_string()) {
            Ok(Some((stored, stat))) => {
                let age = now().saturating_sub(micros(stat.st_mtime, stat.st_mtime_nsec));
                Ok(Some((layout::decode_content(&stored), Some(Duration::from_micros(age)))))
            }
            Ok(None) | Err(Fault::Refused(_)) => Ok(self.has(entry)?.then_some((Content::Unreadable, None))),
            Err(fault) => Err(fault),
        }
    }

    /// The lock's name, from the first of `entries` that has it right.
    pub(super) fn name(&self, entries: &[Entry]) -> Result<Option<Name>, Fault> {
        for entry in entries {
            let name =
                self.dir.read(&entry.to_string())?.and_then(|(stored, _)| layout::decode_name(&stored));
            if name.as_ref().is_some_and(|name| QueueId::of(name) == *self.id) {
                return Ok(name);
            }
        }
        Ok(None)
    }

    /// Marks anybody's entry as broken, unless it is already. The note appears whole, so no reader misses its reason.
    pub(super) fn mark(&self, entry: Entry, record: &str) -> Result<(), Fault> {
        if self.has_note(entry, Note::Broken)? {
            return Ok(());
        }
        // It begins as another note, so that it goes with the entry if we die before we can remove it.
        let unfinished = Item::Note(entry, Note::Marking(fastrand::u64(..=MAX_TICKET)));
        self.dir.create(&unfinished.to_string(), record)?;
        let linked = self.dir.link(&unfinished.to_string(), &entry.note(Note::Broken));
        self.discard(unfinished);
        linked.map(drop)
    }

    /// Removes anybody's entry, and wakes those who wait for it.
    pub(super) fn remove(&self, entry: Entry, sessions: &Sessions) -> Result<(), Fault> {
        self.dir.remove(&entry.to_string())?;
        self.announce(&[entry], &self.list()?, sessions)
    }

    /// Wakes those who wait for the `removed` entries, given a listing from after their removal. A waiter leaves its
    /// note and then looks for its blockers, so one of us sees the other.
    pub(super) fn announce(
        &self,
        removed: &[Entry],
        listing: &Listing,
        sessions: &Sessions,
    ) -> Result<(), Fault> {
        // An exclusive waiter has no such note, and waits only for the entry just ahead.
        let behind =
            |entry: &Entry| listing.entries.get(listing.entries.partition_point(|other| other <= entry));
        let noted = listing.notes.iter().filter_map(|(waiter, note)| {
            let Note::Waits(tickets) = note else { return None };
            removed.iter().any(|entry| tickets.contains(&entry.ticket)).then_some(waiter)
        });
        let waiters: BTreeSet<_> = removed.iter().filter_map(behind).chain(noted).collect();
        waiters.into_iter().for_each(|waiter| sessions.notify(*waiter));
        self.tidy(listing)
    }

    /// Removes what dead sessions left, and returns the rest. Their waiters find out by themselves.
    pub(super) fn reap(&self, live: &mut LiveSessions<'_>) -> Result<Listing, Fault> {
        let mut listing = self.list()?;
        for draft in std::mem::take(&mut listing.drafts) {
            if live.is_alive(draft.session)? {
                listing.drafts.push(draft);
            } else {
                self.discard(Item::Draft(draft));
            }
        }
        for entry in std::mem::take(&mut listing.entries) {
            if live.is_alive(entry.session)? {
                listing.entries.push(entry);
            } else {
                self.discard(Item::Entry(entry));
            }
        }
        self.tidy(&listing)?;
        Ok(listing)
    }

    /// Removes a file that counts for nothing, so it does no harm if that fails.
    pub(super) fn discard(&self, item: Item) {
        let _ = self.dir.remove(&item.to_string());
    }

    /// Removes the notes of entries that are gone, and the directory if that was all.
    fn tidy(&self, listing: &Listing) -> Result<(), Fault> {
        for (entry, note) in &listing.notes {
            // The listing may have missed a new entry and yet seen its note.
            if listing.entries.binary_search(entry).is_err() && !self.has(*entry)? {
                self.discard(Item::Note(*entry, note.clone()));
            }
        }
        // If drafts are left, their owners remove the directory when they leave. But their tries may have failed
        // because of the notes that we have just removed, so then we try too.
        if listing.entries.is_empty() && (listing.drafts.is_empty() || !listing.notes.is_empty()) {
            self.remove_if_empty();
        }
        Ok(())
    }

    pub(super) fn remove_if_empty(&self) {
        self.root.remove_dir(self.id.as_str());
    }
}
