//! Passes the head of a queue on with no listing, so that a hand-off costs the same however many wait.
//!
//! An exclusive waiter names itself in a `next` note on the entry just ahead. Everybody further back
//! waits on that waiter or a later one, so nobody else needs a ring when the entry goes. If the entry
//! had nothing ahead of it, its owner turns the note into the waiter's `first`.
//!
//! Both notes only save a listing. Where one is missing or stale, the listing finds the same.

use super::layout::{Entry, Note};
use super::life::Life;
use super::queue::Queue;
use crate::backend::Fault;

impl Queue<'_> {
    /// Removes an entry of our own. `was_first` if it has seen that nothing is ahead of it.
    pub(super) fn hand_on(&self, entry: Entry, was_first: bool, life: &Life) -> Result<(), Fault> {
        self.dir.remove(&entry.to_string())?;
        let note = entry.note(Note::Next);
        // Looked for after the removal: whoever waits behind an heir that leaves later finds us gone.
        let Some(heir) = self.heir(&note) else { return self.announce(entry, life) };
        if was_first {
            self.dir.rename(&note, &heir.note(Note::First))?;
        } else {
            self.dir.remove(&note)?;
        }
        life.ring(heir.session, heir.ticket);
        self.dir.remove(&entry.note(Note::First))?;
        self.dir.remove(&entry.note(Note::Broken))
    }

    /// Whether the entry that was just ahead has left word that nothing else is.
    pub(super) fn is_first(&self, entry: Entry) -> Result<bool, Fault> {
        Ok(self.dir.kind(&entry.note(Note::First))?.is_some())
    }

    fn heir(&self, note: &str) -> Option<Entry> {
        let (content, _) = self.dir.read(note).ok()??;
        Entry::parse(str::from_utf8(&content).ok()?).filter(|&heir| self.has(heir) == Ok(true))
    }
}
