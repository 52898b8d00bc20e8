//! One entry of ours: adding it, reading what is ahead of it, waiting, and removing it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep_until};

use super::lanes::{Bell, Lane};
use super::lookout::Concern;
use super::row::{self, Entry, RowKey};
use super::session::Shared;
use super::sql;
use crate::backend::{Depth, EntryId, Fault, Health, News, Place, Record, View, Watch};
use crate::name::Name;

pub(super) struct MySqlPlace {
    shared: Arc<Shared>,
    name: Name,
    id: EntryId,
    record: Record,
    /// Known once an add has been answered.
    key: Option<RowKey>,
    /// Where the bell is held.
    lane: Option<Arc<Lane>>,
    /// When the entries ahead expire unless they are renewed, by ticket, as of the last read.
    expiries: HashMap<u64, Instant>,
}

/// Our own row, those asked for, and one more that tells whether they are all.
fn rows_for(depth: Depth) -> Option<usize> {
    match depth {
        Depth::Nearest(entries) => Some(entries.saturating_add(2)),
        Depth::All => None,
    }
}

impl MySqlPlace {
    pub(super) fn new(shared: Arc<Shared>, name: Name, id: EntryId, record: Record) -> Self {
        shared.places.lock().insert(id, None);
        Self { shared, name, id, record, key: None, lane: None, expiries: HashMap::new() }
    }

    fn read_statement(&self, own: &RowKey, depth: Depth) -> String {
        sql::queue_up_to(&self.name, own.ticket, rows_for(depth))
    }

    /// Turns what [`Self::read_statement`] answered into news.
    async fn digest(&mut self, own: &RowKey, queue: Vec<Entry>, depth: Depth) -> Result<News, Fault> {
        let queue =
            self.shared.without_expired(&self.name, queue, || self.read_statement(own, depth)).await?;
        let Some((_, ahead)) = queue.split_first().filter(|(first, _)| first.key == *own && !first.broken)
        else {
            self.expiries.clear();
            return Ok(News::Evicted);
        };
        let now = Instant::now();
        self.expiries = ahead.iter().map(|entry| (entry.key.ticket, now + entry.lease_left)).collect();
        Ok(News::Queue(View {
            ticket: own.ticket,
            ahead: ahead.iter().rev().map(Entry::to_peer).collect(),
            truncated: rows_for(depth) == Some(queue.len()),
        }))
    }

    /// Returns when something may have happened that the doorbell would not tell.
    async fn doubt(&self, concern: &Arc<Concern>, listening: bool) -> Result<(), Fault> {
        match &concern.blockers[..] {
            [blocker] if listening => {
                let soonest = Instant::now() + Duration::from_millis(5);
                sleep_until(self.expiries.get(&blocker.ticket).map_or(soonest, |&end| end.max(soonest)))
                    .await;
                Ok(())
            }
            _ => self.shared.lookout.watch(concern).await,
        }
    }
}

#[async_trait]
impl Place for MySqlPlace {
    async fn add(&mut self, depth: Depth) -> Result<News, Fault> {
        let lease = self.shared.settings.lease;
        let heartbeats = self.shared.heartbeats.load(Ordering::Relaxed);
        let batch =
            sql::add(&self.name, self.id, &self.record.encode(), &self.shared.settings, rows_for(depth));
        let lane = self.lane.insert(self.shared.lanes.pick(Some(&self.name)).clone());
        let mut queue =
            row::parse::<Entry>(lane.run(Some(&self.name), batch, Bell::Hold(self.id)).await?.rows)?;
        let own = queue.first().map(|first| first.key.clone()).filter(|key| key.id == self.id.to_string());
        let Some(own) = own else { return Ok(News::Evicted) };
        self.shared.places.lock().insert(self.id, Some(own.ticket));
        self.key = Some(own.clone());

        // A heartbeat that began meanwhile may have missed the row, while the insert sat waiting with its
        // lease already computed. The client counts from that heartbeat, so the row has to catch up.
        if self.shared.heartbeats.load(Ordering::Relaxed) != heartbeats {
            let batch = format!("{};{}", sql::renew(&[self.id], lease), self.read_statement(&own, depth));
            queue = row::parse(self.shared.lanes.run(batch).await?)?;
        }
        self.digest(&own, queue, depth).await
    }

    async fn read(&mut self, depth: Depth) -> Result<News, Fault> {
        let Some(own) = self.key.clone() else { return Ok(News::Evicted) };
        let queue = row::parse(self.shared.lanes.run(self.read_statement(&own, depth)).await?)?;
        self.digest(&own, queue, depth).await
    }

    async fn wait(&mut self, watch: &Watch, depth: Depth) -> Result<News, Fault> {
        let blockers = watch.blockers.iter().map(RowKey::from_key).collect::<Result<Vec<_>, _>>()?;
        // One listener hears one bell. Of several blockers, the oldest is the likeliest to go first.
        let (Some(own), Some(oldest)) = (self.key.clone(), blockers.iter().min_by_key(|key| key.ticket))
        else {
            return self.read(depth).await;
        };
        let mut doorbell = self.shared.listeners.listen(&oldest.id, &self.read_statement(&own, depth));
        let concern = Arc::new(Concern { own, blockers });
        loop {
            let listening = doorbell.is_listening();
            let news = tokio::select! {
                biased;
                heard = doorbell.next() => match heard {
                    Some(queue) => self.digest(&concern.own, queue, depth).await?,
                    None => continue,
                },
                doubt = self.doubt(&concern, listening) => {
                    doubt?;
                    self.read(depth).await?
                }
            };
            if !concern.blockers.iter().all(|blocker| self.expiries.contains_key(&blocker.ticket)) {
                return Ok(news);
            }
        }
    }

    async fn remove(&mut self) -> Result<Health, Fault> {
        let Some(lane) = &self.lane else { return Ok(Health::Gone) };
        let answer =
            lane.run(Some(&self.name), sql::remove(&self.name, self.id), Bell::Ring(self.id)).await?;
        if let Some(key) = &self.key {
            self.shared.lookout.announce(key);
        }
        Ok(if answer.changed_nothing { Health::Gone } else { Health::Sound })
    }
}

impl Drop for MySqlPlace {
    fn drop(&mut self) {
        self.shared.places.lock().remove(&self.id);
    }
}
