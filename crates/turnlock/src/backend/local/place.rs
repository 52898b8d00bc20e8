//! One entry of ours: adding it, reading what is ahead, waiting and leaving.
//!
//! A place keeps no descriptor between calls, so their number does not limit the number of locks.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::ATTEMPTS;
use super::counter::last_ticket;
use super::layout::{self, Draft, Entry, Note, QueueId};
use super::queue::{self, Queue};
use super::session::LocalSession;
use crate::backend::{Depth, EntryId, Fault, Health, Key, News, Peer, Place, Record, View, Watch};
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
    waits: Option<RangeInclusive<u64>>,
}

impl LocalPlace {
    pub(super) fn new(session: Arc<LocalSession>, name: Name, id: EntryId, record: Record) -> Self {
        let queue = QueueId::of(&name);
        Self { session, name, queue, id, record, draft: None, entry: None, waits: None }
    }

    /// Adds the entry with a ticket above `floor`, and lists its queue.
    fn append(&mut self, floor: &mut u64, depth: Depth) -> Result<Option<News>, Fault> {
        let session = &*self.session;
        let queue = Queue::make(&session.root, &self.queue)?;
        let draft = *self.draft.insert(session.next_draft());
        if queue.dir.create(&draft.to_string(), &layout::encode(&self.name, &self.record))?.is_none() {
            // The last one to leave has just removed the directory.
            return Ok(None);
        }
        let entry = *self.entry.insert(session.counter.take(&session.root, &self.queue, draft, *floor)?);
        session.remember(self.id, self.queue.clone(), entry);
        queue.publish(draft, entry)?;
        self.draft = None;

        let entries = queue.list()?.entries;
        let newest = entries.last().map_or(0, |last| last.ticket);
        if newest > entry.ticket && last_ticket(&session.root)? < Some(newest) {
            // The counter was deleted and the clock set back, so that entry came before ours.
            *floor = newest;
            return Ok(None);
        }
        self.view(&queue, &entries, entry, depth).map(Some)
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
    fn check(&self, watch: &Watch) -> Result<Option<News>, Fault> {
        let Some(queue) = Queue::open(&self.session.root, &self.queue)? else {
            return self.vouch(News::Evicted).map(Some);
        };
        let mut census = self.session.life.census();
        let mut gone = |keys: &[Key]| {
            let mut gone = Vec::new();
            for (key, entry) in keys.iter().filter_map(|key| Some((key, Entry::parse(key)?))) {
                if !queue.has(entry)? {
                    gone.push(key.clone());
                } else if !census.is_alive(entry.session)? {
                    queue.discard(entry);
                    gone.push(key.clone());
                }
            }
            Ok::<_, Fault>(gone)
        };
        let mut left = gone(&watch.blockers)?;
        if left.is_empty() {
            return Ok((self.health()? != Health::Sound).then_some(News::Evicted));
        }
        left.extend(gone(watch.lookahead.as_slice())?);
        self.vouch(News::Left(left)).map(Some)
    }

    /// Asks to be rung when one of `tickets` goes.
    fn leave_note(&mut self, ours: Entry, tickets: RangeInclusive<u64>) -> Result<(), Fault> {
        if self.waits.as_ref() == Some(&tickets) {
            return Ok(());
        }
        let Some(queue) = Queue::open(&self.session.root, &self.queue)? else { return Ok(()) };
        let note = ours.note(Note::Waits(tickets.clone()));
        match self.waits.take().map(|old| ours.note(Note::Waits(old))) {
            Some(old) if queue.dir.rename(&old, &note)? => {}
            _ => drop(queue.dir.create(&note, "")?),
        }
        self.waits = Some(tickets);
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
            match self.entry {
                Some(entry) => queue.remove(entry, &self.session.life)?,
                None => drop(queue.remove_if_empty()),
            }
        }
        (self.draft, self.entry, self.waits) = (None, None, None);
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
        let mut floor = 0;
        for _ in 0..ATTEMPTS {
            self.leave()?;
            if let Some(news) = self.append(&mut floor, depth)? {
                return Ok(news);
            }
        }
        Err(self.session.root.contended(self.queue.as_str()))
    }

    async fn read(&mut self, depth: Depth) -> Result<News, Fault> {
        match (Queue::open(&self.session.root, &self.queue)?, self.entry) {
            (Some(queue), Some(ours)) => self.view(&queue, &queue.list()?.entries, ours, depth),
            _ => self.vouch(News::Evicted),
        }
    }

    async fn wait(&mut self, watch: &Watch, _depth: Depth) -> Result<News, Fault> {
        let blockers: Vec<_> = watch.blockers.iter().filter_map(|key| Entry::parse(key)).collect();
        let (Some(ours), Some(first), Some(last)) =
            (self.entry, blockers.iter().min(), blockers.iter().max())
        else {
            return Ok(News::Evicted);
        };
        let others = blockers.iter().map(|entry| entry.session).filter(|&session| session != ours.session);
        let listener = self.session.bell().await?.listen(ours.ticket, others.collect());
        self.leave_note(ours, first.ticket..=last.ticket)?;
        loop {
            if let Some(news) = self.check(watch)? {
                return Ok(news);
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
