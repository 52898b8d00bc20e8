//! One entry of ours: adding it, reading what is ahead, waiting and leaving.
//!
//! A place keeps no descriptor between calls, so their number does not limit the number of locks.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::ATTEMPTS;
use super::counter::{Taken, last_ticket};
use super::layout::{self, Draft, Entry, Note, QueueId};
use super::queue::{self, Queue};
use super::session::LocalSession;
use crate::backend::{Depth, EntryId, Fault, Health, News, Peer, Place, Record, View, Watch};
use crate::mode::Mode;
use crate::name::Name;

/// How long a waiter goes at most without a look. It makes up for rings that never come: an entry was
/// deleted by hand, or its remover was frozen before it rang.
const SLOW_CHECK: Duration = Duration::from_secs(1);

pub(super) struct LocalPlace {
    session: Arc<LocalSession>,
    name: Name,
    queue: QueueId,
    id: EntryId,
    record: Record,
    /// The files of ours that may exist.
    draft: Option<Draft>,
    entry: Option<Entry>,
    note: Option<String>,
    /// Whether the entry has seen that nothing is ahead of it.
    is_first: bool,
}

impl LocalPlace {
    pub(super) fn new(session: Arc<LocalSession>, name: Name, id: EntryId, record: Record) -> Self {
        let queue = QueueId::of(&name);
        Self { session, name, queue, id, record, draft: None, entry: None, note: None, is_first: false }
    }

    /// Adds the entry with a ticket above `floor`, and looks ahead.
    fn append(&mut self, floor: &mut u64, depth: Depth) -> Result<Option<News>, Fault> {
        let session = &*self.session;
        let queue = Queue::make(&session.root, &self.queue)?;
        let draft = *self.draft.insert(session.next_draft());
        if queue.dir.create(&draft.to_string(), &layout::encode(&self.name, &self.record))?.is_none() {
            // The last one to leave has just removed the directory.
            return Ok(None);
        }
        let Taken { entry, previous } = session.counter.take(&session.root, &self.queue, draft, *floor)?;
        self.entry = Some(entry);
        session.remember(self.id, self.queue.clone(), entry);
        queue.publish(draft, entry)?;
        self.draft = None;

        // Any entry blocks an exclusive one, so the nearest is enough to know.
        if let Some(previous) = previous.filter(|_| self.record.mode == Mode::Exclusive)
            && let Some(mode) = session.mode(&queue, previous)?
            && queue.has(previous)?
            && session.life.is_alive(previous.session)?
        {
            let ahead = vec![Peer { key: previous.to_string().into(), mode }];
            return self.vouch(News::Queue(View { ticket: entry.ticket, ahead, truncated: true })).map(Some);
        }
        let entries = queue.list()?.entries;
        if let Some(overtaken) = self.overtaken(&entries, entry)? {
            *floor = overtaken;
            return Ok(None);
        }
        self.view(&queue, &entries, entry, depth).map(Some)
    }

    /// The ticket of an entry that came before ours and yet is behind it, because the counter and
    /// the clock were both set back.
    fn overtaken(&self, entries: &[Entry], ours: Entry) -> Result<Option<u64>, Fault> {
        let newest = entries.last().map_or(0, |last| last.ticket);
        Ok((newest > ours.ticket && last_ticket(&self.session.root)? < Some(newest)).then_some(newest))
    }

    fn survey(&self, depth: Depth) -> Result<News, Fault> {
        if let (Some(queue), Some(ours)) = (Queue::open(&self.session.root, &self.queue)?, self.entry) {
            let entries = queue.list()?.entries;
            if self.overtaken(&entries, ours)?.is_none() {
                return self.view(&queue, &entries, ours, depth);
            }
        }
        self.vouch(News::Evicted)
    }

    fn report(&mut self, news: News) -> News {
        self.is_first = matches!(&news, News::Queue(view) if view.ahead.is_empty() && !view.truncated);
        news
    }

    fn view(&self, queue: &Queue<'_>, entries: &[Entry], ours: Entry, depth: Depth) -> Result<News, Fault> {
        let mut census = self.session.life.census();
        let mut unseen = entries[..entries.partition_point(|&entry| entry < ours)].iter().rev();
        let mut ahead = Vec::new();
        while depth != Depth::Nearest(ahead.len())
            && let Some(&entry) = unseen.next()
        {
            if !census.is_alive(entry.session)? {
                queue.discard(entry);
            } else if let Some(mode) = self.session.mode(queue, entry)? {
                ahead.push(Peer { key: entry.to_string().into(), mode });
            }
        }
        ahead.reverse();
        self.vouch(News::Queue(View { ticket: ours.ticket, ahead, truncated: unseen.len() > 0 }))
    }

    /// Passes `news` on if our entry has outlasted it.
    fn vouch(&self, news: News) -> Result<News, Fault> {
        Ok(if self.health()? == Health::Sound { news } else { News::Evicted })
    }

    fn health(&self) -> Result<Health, Fault> {
        let Some(entry) = self.entry else { return Ok(Health::Gone) };
        let health = queue::health(&self.session.root, &self.queue, entry)?;
        self.session.life.verify()?;
        Ok(health)
    }

    /// The news, if there is any reason to stop waiting.
    fn check(&self, ours: Entry, blockers: &[Entry], depth: Depth) -> Result<Option<News>, Fault> {
        let Some(queue) = Queue::open(&self.session.root, &self.queue)? else {
            return self.vouch(News::Evicted).map(Some);
        };
        if queue.is_first(ours)? {
            let view = View { ticket: ours.ticket, ahead: Vec::new(), truncated: false };
            return self.vouch(News::Queue(view)).map(Some);
        }
        let mut census = self.session.life.census();
        for &blocker in blockers {
            if !queue.has(blocker)? || !census.is_alive(blocker.session)? {
                return self.survey(depth).map(Some);
            }
        }
        Ok((self.health()? != Health::Sound).then_some(News::Evicted))
    }

    /// Asks to be rung when an entry from `first` to `last` goes.
    fn leave_note(&mut self, ours: Entry, first: Entry, last: Entry) -> Result<(), Fault> {
        let (note, content) = match self.record.mode {
            Mode::Exclusive => (last.note(Note::Next), ours.to_string()),
            _ => (ours.note(Note::Waits(first.ticket..=last.ticket)), String::new()),
        };
        if self.note.as_ref() == Some(&note) {
            return Ok(());
        }
        let Some(queue) = Queue::open(&self.session.root, &self.queue)? else { return Ok(()) };
        if let Some(old) = self.note.take() {
            queue.dir.remove(&old)?;
        }
        self.note = queue.dir.create(&note, &content)?.map(|_| note);
        Ok(())
    }

    fn leave(&mut self) -> Result<(), Fault> {
        if self.draft.is_none() && self.entry.is_none() {
            return Ok(());
        }
        if let Some(queue) = Queue::open(&self.session.root, &self.queue)? {
            // The draft goes first, since anybody may still turn it into the entry.
            if let Some(draft) = self.draft {
                queue.dir.remove(&draft.to_string())?;
            }
            // So does the note, whose name the waiter behind us may need as soon as it is rung.
            if let Some(note) = &self.note {
                queue.dir.remove(note)?;
            }
            match self.entry {
                Some(entry) => queue.hand_on(entry, self.is_first, &self.session.life)?,
                None => drop(queue.remove_if_empty()),
            }
        }
        (self.draft, self.entry, self.note, self.is_first) = (None, None, None, false);
        self.session.forget(self.id);
        Ok(())
    }
}

#[async_trait]
impl Place for LocalPlace {
    async fn add(&mut self, depth: Depth) -> Result<News, Fault> {
        if self.draft.is_none() && self.health()? != Health::Gone {
            return self.read(depth).await;
        }
        // Those who queue behind the entry hear of our death through the bell.
        self.session.bell().await?;
        let mut floor = 0;
        for _ in 0..ATTEMPTS {
            self.leave()?;
            if let Some(news) = self.append(&mut floor, depth)? {
                return Ok(self.report(news));
            }
        }
        Err(self.session.root.contended(self.queue.as_str()))
    }

    async fn read(&mut self, depth: Depth) -> Result<News, Fault> {
        self.survey(depth).map(|news| self.report(news))
    }

    async fn wait(&mut self, watch: &Watch, depth: Depth) -> Result<News, Fault> {
        let blockers: Vec<_> = watch.blockers.iter().filter_map(|key| Entry::parse(key)).collect();
        let (Some(ours), Some(&first), Some(&last)) =
            (self.entry, blockers.iter().min(), blockers.iter().max())
        else {
            return Ok(News::Evicted);
        };
        let others = blockers.iter().map(|entry| entry.session).filter(|&session| session != ours.session);
        let mut listener = self.session.bell().await?.listen(ours.ticket, others.collect());
        self.leave_note(ours, first, last)?;
        loop {
            if let Some(news) = self.check(ours, &blockers, depth)? {
                return Ok(self.report(news));
            }
            let _ = tokio::time::timeout(SLOW_CHECK, listener.woken()).await;
        }
    }

    async fn remove(&mut self) -> Result<Health, Fault> {
        let health = self.health().unwrap_or(Health::Gone);
        self.leave().map(|()| health)
    }
}

impl Drop for LocalPlace {
    /// No lease would ever end an entry that the engine has given up on.
    fn drop(&mut self) {
        if !self.session.life.is_inherited() && self.leave().is_err() {
            self.session.forget(self.id);
        }
    }
}
