//! A session. The server knows nothing of it: each row has its own lease, and outlives any connection.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::doorbell::Listeners;
use super::lanes::Lanes;
use super::lookout::Lookout;
use super::place::MySqlPlace;
use super::row::{self, Entry, Pulse, RowKey};
use super::settings::Settings;
use super::{fault, fitness, sql};
use crate::backend::{EntryId, Fault, Health, Key, Place, Record, Renewal, Session, Stored, Terms};
use crate::name::Name;

pub(super) struct MySqlSession {
    shared: Arc<Shared>,
    /// Aborted on drop.
    _background: JoinSet<()>,
}

/// What a session shares with its places and its background tasks.
pub(super) struct Shared {
    pub(super) settings: Arc<Settings>,
    pub(super) lanes: Lanes,
    pub(super) listeners: Arc<Listeners>,
    pub(super) lookout: Lookout,
    /// Every place, with its ticket once that is known.
    pub(super) places: Mutex<HashMap<EntryId, Option<u64>>>,
    /// How many heartbeats have begun.
    pub(super) heartbeats: AtomicU64,
}

impl MySqlSession {
    pub(super) async fn open(settings: Arc<Settings>) -> Result<Self, Fault> {
        let shared = Arc::new(Shared {
            lanes: Lanes::new(&settings),
            listeners: Listeners::new(&settings),
            lookout: Lookout::default(),
            places: Mutex::default(),
            heartbeats: 0.into(),
            settings,
        });
        // Now, or an account that may not delete would take locks that it cannot release. The sweep is here
        // for the sake of databases whose clients never live long enough for their upkeep.
        let expired = shared.lanes.run(format!("{};{}", sql::TRY_RIGHTS, sql::find_expired())).await?;
        shared.sweep(&row::parse(expired)?).await?;

        let mut background = JoinSet::new();
        let tasks = shared.clone();
        background.spawn(async move {
            tokio::join!(tasks.lookout.run(&tasks.lanes), tasks.keep_up());
        });
        Ok(Self { shared, _background: background })
    }
}

impl Shared {
    /// Takes what `read` answered. If that shows expired entries, deletes them and reads again.
    pub(super) async fn without_expired(
        &self,
        name: &Name,
        queue: Vec<Entry>,
        read: impl FnOnce() -> String,
    ) -> Result<Vec<Entry>, Fault> {
        if !queue.iter().any(Entry::has_expired) {
            return Ok(queue);
        }
        row::parse(self.lanes.run(format!("{};{}", sql::reap(name), read())).await?)
    }

    async fn keep_up(&self) {
        loop {
            tokio::time::sleep(self.settings.upkeep_period()).await;
            self.lanes.tidy(|id| self.places.lock().contains_key(&id)).await;
            self.listeners.close_idle().await;
            if let Err(fault) = self.sweep_all().await {
                tracing::debug!(target: "turnlock", ?fault, "could not sweep expired entries");
            }
        }
    }

    /// Deletes what dead clients left on names that nobody has asked for since.
    async fn sweep_all(&self) -> Result<(), Fault> {
        loop {
            let expired = row::parse(self.lanes.run(sql::find_expired()).await?)?;
            self.sweep(&expired).await?;
            if expired.len() < sql::CHUNK {
                return Ok(());
            }
        }
    }

    async fn sweep(&self, ids: &[String]) -> Result<(), Fault> {
        if !ids.is_empty() {
            self.lanes.run(sql::sweep(ids)).await?;
        }
        Ok(())
    }

    /// Renews `ids`, of which there may be none, and returns those that exist.
    async fn renew(&self, ids: &[EntryId], short: bool) -> Result<Vec<Pulse>, Fault> {
        let mut batch = vec![sql::IS_READ_ONLY.into()];
        if !ids.is_empty() {
            batch.extend([sql::renew(ids, self.settings.lease), sql::pulses(ids)]);
        }
        let mut rows = self.lanes.run_heartbeat(batch.join(";"), short).await?.into_iter();
        // A demoted primary still takes an administrator's writes, but they no longer exclude anybody.
        if row::parse::<String>(rows.next())?.iter().any(|value| fitness::is_on(value)) {
            self.close_connections().await;
            return Err(fault::read_only());
        }
        row::parse(rows)
    }

    async fn close_connections(&self) {
        self.lanes.close().await;
        self.listeners.close_idle().await;
    }
}

#[async_trait]
impl Session for MySqlSession {
    fn terms(&self) -> Terms {
        Terms { lease: self.shared.settings.lease, renewal: Renewal::Direct }
    }

    fn place(self: Arc<Self>, name: Name, id: EntryId, record: Record) -> Box<dyn Place> {
        Box::new(MySqlPlace::new(self.shared.clone(), name, id, record))
    }

    async fn heartbeat(&self, entries: &[(Name, EntryId)]) -> Result<Vec<(EntryId, Health)>, Fault> {
        self.shared.heartbeats.fetch_add(1, Ordering::Relaxed);
        let ids: Vec<_> = entries.iter().map(|&(_, id)| id).collect();
        let mut pulses = Vec::new();
        if ids.len() <= sql::CHUNK {
            pulses = self.shared.renew(&ids, true).await?;
        } else {
            for ids in ids.chunks(sql::CHUNK) {
                pulses.append(&mut self.shared.renew(ids, false).await?);
            }
        }
        let found: HashMap<_, _> = pulses.iter().map(|pulse| (&pulse.key.id, pulse)).collect();
        let places = self.shared.places.lock();
        let ailment = |id: EntryId| {
            let ticket = places.get(&id).copied().flatten();
            let is_ours = |pulse: &&&Pulse| ticket.is_none_or(|ticket| ticket == pulse.key.ticket);
            match found.get(&id.to_string()).filter(is_ours) {
                Some(pulse) => pulse.broken.then_some((id, Health::Broken)),
                None => Some((id, Health::Gone)),
            }
        };
        Ok(ids.into_iter().filter_map(ailment).collect())
    }

    async fn inspect(&self, name: &Name, limit: Option<usize>) -> Result<Vec<Stored>, Fault> {
        let read = || sql::queue(name, limit);
        let queue = row::parse(self.shared.lanes.run(read()).await?)?;
        Ok(self.shared.without_expired(name, queue, read).await?.iter().map(Entry::to_stored).collect())
    }

    async fn names(&self, prefix: &str) -> Result<Vec<Name>, Fault> {
        let names = row::parse::<Vec<u8>>(self.shared.lanes.run(sql::names(prefix)).await?)?;
        // A row under a name that no client can ask for blocks nobody.
        Ok(names.iter().filter_map(|name| Name::new(str::from_utf8(name).ok()?).ok()).collect())
    }

    async fn mark_broken(&self, name: &Name, key: &Key) -> Result<(), Fault> {
        self.shared.lanes.run(sql::mark_broken(name, RowKey::from_key(key)?.ticket)).await.map(drop)
    }

    /// Only its owner can ring an entry's bell, so a listener notices at the end of its round.
    async fn evict(&self, name: &Name, key: &Key) -> Result<(), Fault> {
        let key = RowKey::from_key(key)?;
        self.shared.lanes.run(sql::evict(name, key.ticket)).await?;
        self.shared.lookout.announce(&key);
        Ok(())
    }

    async fn close(&self) {
        self.shared.close_connections().await;
    }
}
