//! A client's stay in the directory, and the calls that concern more than one entry of its own.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::task::coop::consume_budget;

use super::ATTEMPTS;
use super::access::Access;
use super::bell::Bell;
use super::counter::Counter;
use super::dir::Dir;
use super::layout::{Draft, Entry, Note, QueueId, SESSIONS};
use super::life::Life;
use super::place::LocalPlace;
use super::queue::{self, Queue};
use crate::backend::{EntryId, Fault, Health, Key, Place, Record, Renewal, Session, Stored, Terms};
use crate::mode::Mode;
use crate::name::Name;

const MAX_MODES: usize = 1 << 14;

pub(super) struct LocalSession {
    pub(super) root: Dir,
    pub(super) life: Arc<Life>,
    pub(super) counter: Counter,
    pub(super) lease: Duration,
    /// Started by the first add.
    bell: OnceCell<Bell>,
    drafts: AtomicU64,
    entries: Mutex<HashMap<EntryId, (QueueId, Entry)>>,
    /// Entries never change, and without this n readers of one name would read n² files.
    modes: Mutex<HashMap<Entry, Mode>>,
}

impl LocalSession {
    pub(super) fn open(path: &Path, access: Access, lease: Duration) -> Result<Self, Fault> {
        for _ in 0..ATTEMPTS {
            match Dir::root(path, access, SESSIONS).and_then(|root| Ok((Life::begin(&root)?, root))) {
                // Deleted under our hands.
                Err(Fault::Expired) => {}
                Err(fault) => return Err(fault),
                Ok((life, root)) => {
                    return Ok(Self {
                        root,
                        life: Arc::new(life),
                        counter: Counter::default(),
                        lease,
                        bell: OnceCell::new(),
                        drafts: AtomicU64::new(0),
                        entries: Mutex::default(),
                        modes: Mutex::default(),
                    });
                }
            }
        }
        Err(Fault::Refused(format!("cannot create {path:?}; use a directory on a local file system")))
    }

    pub(super) async fn bell(&self) -> Result<&Bell, Fault> {
        self.bell.get_or_try_init(async || Bell::start(&self.life)).await
    }

    pub(super) fn next_draft(&self) -> Draft {
        Draft { session: self.life.id, serial: self.drafts.fetch_add(1, Ordering::Relaxed) }
    }

    pub(super) fn remember(&self, id: EntryId, queue: QueueId, entry: Entry) {
        self.entries.lock().insert(id, (queue, entry));
    }

    pub(super) fn forget(&self, id: EntryId) {
        let mut entries = self.entries.lock();
        entries.remove(&id);
        if entries.is_empty() {
            entries.shrink_to(16);
            *self.modes.lock() = HashMap::new();
        }
    }

    /// `None` if the entry turns out to be gone.
    pub(super) fn mode(&self, queue: &Queue<'_>, entry: Entry) -> Result<Option<Mode>, Fault> {
        let mut modes = self.modes.lock();
        if let Some(&mode) = modes.get(&entry) {
            return Ok(Some(mode));
        }
        let mode = queue.read(entry)?.map(|(content, _)| content.mode());
        if modes.len() >= MAX_MODES {
            modes.clear();
        }
        // Behind an exclusive entry nobody reads far, so those are not worth their room.
        modes.extend(mode.filter(|&mode| mode != Mode::Exclusive).map(|mode| (entry, mode)));
        Ok(mode)
    }

    fn health(&self, id: EntryId) -> Result<Health, Fault> {
        let known = self.entries.lock().get(&id).cloned();
        known.map_or(Ok(Health::Gone), |(queue, entry)| queue::health(&self.root, &queue, entry))
    }

    /// Clears away dead sessions. It is housekeeping, so what fails is left for the next sweep.
    pub(super) async fn sweep(&self) {
        let remains = self.life.find_remains().unwrap_or_default();
        // Their files go last, to lead another sweep here if this one is cut short.
        if !remains.is_empty() && self.reap_all(|_, _| Ok(())).await.is_ok() {
            remains.into_iter().for_each(|remains| self.life.bury(remains));
        }
    }

    /// Reaps every queue, and shows `visit` its live entries.
    async fn reap_all(
        &self,
        mut visit: impl FnMut(&Queue<'_>, &[Entry]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut ids = Vec::new();
        self.root.list(|name| ids.extend(QueueId::parse(name)))?;
        let mut census = self.life.census();
        for id in &ids {
            let visited = Queue::open(&self.root, id).and_then(|queue| {
                queue.map_or(Ok(()), |queue| visit(&queue, &queue.reap(&mut census)?.entries))
            });
            match visited {
                // One planted file must not hide all other names.
                Ok(()) | Err(Fault::Refused(_)) => consume_budget().await,
                Err(fault) => return Err(fault),
            }
        }
        Ok(())
    }

    /// Changes anybody's entry, and tells its owner in case that is waiting.
    fn alter(
        &self,
        name: &Name,
        key: &Key,
        change: impl FnOnce(&Queue<'_>, Entry) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.life.verify()?;
        if let (Some(queue), Some(entry)) = (Queue::open(&self.root, &QueueId::of(name))?, Entry::parse(key))
        {
            change(&queue, entry)?;
            self.life.ring(entry.session, entry.ticket);
        }
        Ok(())
    }
}

#[async_trait]
impl Session for LocalSession {
    fn terms(&self) -> Terms {
        Terms { lease: self.lease, renewal: Renewal::Unneeded }
    }

    fn place(self: Arc<Self>, name: Name, id: EntryId, record: Record) -> Box<dyn Place> {
        Box::new(LocalPlace::new(self, name, id, record))
    }

    async fn heartbeat(&self, entries: &[(Name, EntryId)]) -> Result<Vec<(EntryId, Health)>, Fault> {
        let mut unsound = Vec::new();
        for &(_, id) in entries {
            // One queue that cannot be read must not keep the news of the others back.
            match self
                .health(id)
                .or_else(|fault| if fault.is_final() { Ok(Health::Gone) } else { Err(fault) })?
            {
                Health::Sound => {}
                health => unsound.push((id, health)),
            }
            consume_budget().await;
        }
        match self.life.verify() {
            // Holders hear that they were removed by hand. The next call ends the session.
            Err(Fault::Expired) if !entries.is_empty() => {
                return Ok(entries.iter().map(|&(_, id)| (id, Health::Gone)).collect());
            }
            verdict => verdict?,
        }
        // Bad news must not wait for housekeeping.
        if unsound.is_empty() {
            self.sweep().await;
        }
        Ok(unsound)
    }

    fn look(&self, _name: &Name, id: EntryId) -> Health {
        self.life.verify().and_then(|()| self.health(id)).unwrap_or(Health::Gone)
    }

    async fn inspect(&self, name: &Name, limit: Option<usize>) -> Result<Vec<Stored>, Fault> {
        self.life.verify()?;
        let id = QueueId::of(name);
        let Some(queue) = Queue::open(&self.root, &id)? else { return Ok(Vec::new()) };
        // A listing may miss a new entry and see a newer one. A second has no gaps up to the first's end.
        let last = queue.list()?.entries.pop();
        let listing = queue.reap(&mut self.life.census())?;
        let broken: Vec<_> = listing.notes.iter().filter(|(_, note)| *note == Note::Broken).collect();
        let mut found = Vec::new();
        for &entry in listing.entries.iter().take_while(|&&entry| Some(entry) <= last) {
            if limit.is_some_and(|limit| found.len() >= limit) {
                break;
            }
            found.extend(queue.read(entry)?.map(|(content, age)| Stored {
                key: entry.to_string().into(),
                mode: content.mode(),
                ticket: Some(entry.ticket),
                age,
                broken: broken.iter().any(|(marked, _)| *marked == entry),
                content,
            }));
        }
        Ok(found)
    }

    async fn names(&self, prefix: &str) -> Result<Vec<Name>, Fault> {
        self.life.verify()?;
        let mut names = Vec::new();
        self.reap_all(|queue, entries| {
            names.extend(queue.name(entries)?.filter(|name| name.starts_with(prefix)));
            Ok(())
        })
        .await?;
        Ok(names)
    }

    async fn mark_broken(&self, name: &Name, key: &Key) -> Result<(), Fault> {
        self.alter(name, key, |queue, entry| {
            queue.dir.create(&entry.note(Note::Broken), "")?;
            // If its owner has just left, the note would stay behind.
            if queue.has(entry)? { Ok(()) } else { queue.remove(entry, &self.life) }
        })
    }

    async fn evict(&self, name: &Name, key: &Key) -> Result<(), Fault> {
        self.alter(name, key, |queue, entry| queue.remove(entry, &self.life))
    }

    async fn close(&self) {
        self.life.end();
    }
}
