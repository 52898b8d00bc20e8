//! The directory of locks, and what a client can do there with no entry of its own.

use std::collections::HashMap;

use tokio::task::coop::consume_budget;

use super::Local;
use super::dir::Dir;
use super::layout::{Entry, Note, QueueId, SESSIONS};
use super::queue::Queue;
use super::sessions::Sessions;
use crate::backend::figures::Sheet;
use crate::backend::{Content, Fault, Key, Record, Stored};
use crate::name::Name;

pub(super) struct Store {
    pub(super) root: Dir,
    pub(super) sessions: Sessions,
}

impl Store {
    /// `None` if no client has used the directory yet.
    pub(super) fn open(local: &Local) -> Result<Option<Self>, Fault> {
        let Some(root) = Dir::root(&local.path, local.access)? else { return Ok(None) };
        let Some(sessions) = root.dir(SESSIONS)? else { return Ok(None) };
        Ok(Some(Self { root, sessions: Sessions::new(sessions)? }))
    }

    /// Opens the directory, which is created if need be.
    pub(super) fn make(local: &Local) -> Result<Self, Fault> {
        let mut root = Dir::root(&local.path, local.access)?;
        if root.is_none() {
            Dir::make_root(&local.path, local.access, SESSIONS)?;
            root = Dir::root(&local.path, local.access)?;
        }
        let root = root.ok_or(Fault::Expired)?;
        Ok(Self { sessions: Sessions::new(root.make_dir(SESSIONS)?)?, root })
    }

    pub(super) fn inspect(&self, name: &Name, limit: Option<usize>) -> Result<Vec<Stored>, Fault> {
        let id = QueueId::of(name);
        let Some(queue) = Queue::open(&self.root, &id)? else { return Ok(Vec::new()) };
        // A listing may miss a new entry and see a newer one. A second has no gaps up to the first's end.
        let last = queue.list()?.entries.pop();
        let listing = queue.reap(&mut self.sessions.live())?;
        let (mut found, mut sheets) = (Vec::new(), HashMap::new());
        for &entry in listing.entries.iter().take_while(|&&entry| Some(entry) <= last) {
            if limit.is_some_and(|limit| found.len() >= limit) {
                break;
            }
            let broken = listing.has_note(entry, &Note::Broken);
            let note = broken.then(|| queue.dir.read(&entry.note(Note::Broken)).ok()?).flatten();
            let with_reason = note.and_then(|(note, _)| Record::decode(&note)).map(Content::Record);
            let Some((content, age)) = queue.read(entry)? else { continue };
            let (mode, mut content) = (content.mode(), with_reason.unwrap_or(content));
            if limit.is_none() {
                let sheet = sheets.entry(entry.session).or_insert_with(|| self.sessions.sheet(entry.session));
                content.set_figures(Sheet::find(sheet, entry.ticket));
            }
            found.push(Stored {
                key: entry.to_string().into(),
                mode,
                ticket: Some(entry.ticket),
                age,
                expires_in: None,
                broken,
                content,
            });
        }
        Ok(found)
    }

    /// Leaves dead entries to the sweep, since removing them takes far longer than looking.
    pub(super) async fn names(&self, prefix: &str) -> Result<Vec<Name>, Fault> {
        let (mut names, mut live) = (Vec::new(), self.sessions.live());
        let mut name_in_use = |id: &QueueId| {
            let Some(queue) = Queue::open(&self.root, id)? else { return Ok(None) };
            let entries = queue.list()?.entries;
            for entry in &entries {
                if live.is_alive(entry.session)? {
                    return queue.name(&entries);
                }
            }
            Ok(None)
        };
        for id in self.queues()? {
            match name_in_use(&id) {
                Ok(name) => names.extend(name.filter(|name| name.starts_with(prefix))),
                // One planted file must not hide all other names.
                Err(Fault::Refused(_)) => {}
                Err(fault) => return Err(fault),
            }
            consume_budget().await;
        }
        Ok(names)
    }

    pub(super) fn mark(&self, name: &Name, key: &Key, record: &str) -> Result<(), Fault> {
        self.alter(name, key, |queue, entry| {
            let marked = queue.mark(entry, record);
            // If its owner has just left, the note or the directory would stay behind.
            if queue.has(entry)? { marked } else { queue.remove(entry, &self.sessions) }
        })
    }

    pub(super) fn evict(&self, name: &Name, key: &Key) -> Result<(), Fault> {
        self.alter(name, key, |queue, entry| queue.remove(entry, &self.sessions))
    }

    /// Changes anybody's entry, and tells its owner in case that is waiting.
    fn alter(
        &self,
        name: &Name,
        key: &Key,
        change: impl FnOnce(&Queue<'_>, Entry) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        if let (Some(queue), Some(entry)) = (Queue::open(&self.root, &QueueId::of(name))?, Entry::parse(key))
        {
            change(&queue, entry)?;
            self.sessions.notify(entry);
        }
        Ok(())
    }

    pub(super) fn queues(&self) -> Result<Vec<QueueId>, Fault> {
        let mut ids = Vec::new();
        self.root.list(|name| ids.extend(QueueId::parse(name)))?;
        Ok(ids)
    }
}
