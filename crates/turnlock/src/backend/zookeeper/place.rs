//! One entry of ours: adding it, waiting with it, and removing it.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::OwnedSemaphorePermit;
use zookeeper_client::{CreateMode, Error};

use super::connection::Connection;
use super::layout::child;
use super::session::ZkSession;
use super::watchers::Watchers;
use super::{node, parents, queue};
use crate::backend::{Depth, EntryId, Fault, Health, News, Place, Record, Watch};

/// Each try beyond the second needs the reaper to strike between two requests that travel together.
const CREATE_TRIES: usize = 5;

pub(super) struct ZkPlace {
    session: Arc<ZkSession>,
    id: EntryId,
    /// The parent of the queue's entries.
    path: String,
    /// Our entry's name without its sequence.
    stem: String,
    record: Record,
    state: State,
    watchers: Option<Watchers>,
    room: Option<OwnedSemaphorePermit>,
    made_parent: bool,
}

enum State {
    Absent,
    /// A create was sent, and its answer never came.
    Unknown,
    Created {
        name: String,
        ticket: u64,
    },
}

impl ZkPlace {
    pub(super) fn new(session: Arc<ZkSession>, path: String, id: EntryId, record: Record) -> Self {
        session.placed.lock().insert(id);
        let stem = node::stem(id, record.mode);
        Self {
            session,
            id,
            path,
            stem,
            record,
            state: State::Absent,
            watchers: None,
            room: None,
            made_parent: false,
        }
    }

    /// Sends the doubtful parents, the entry and a listing together.
    async fn create(&mut self, connection: &Connection, depth: Depth) -> Result<News, Fault> {
        let (client, session, path) = (&connection.client, &*self.session, &*self.path);
        let chroot = session.layout.chroot();
        let (stem, data) = (child(path, &self.stem), self.record.encode());
        let options = CreateMode::EphemeralSequential.with_acls(session.acls);
        if self.room.is_none() {
            self.room = Some(session.reserve(path, &self.stem)?);
        }
        let mut doubtful = session.parents.doubtful(path, chroot);
        for tries in 1..=CREATE_TRIES {
            self.state = State::Unknown;
            let ancestry = parents::create(client, &doubtful, session.acls);
            let created = client.create(&stem, data.as_bytes(), &options);
            let listing = client.list_children(path);
            let (error, at) = match created.await {
                Ok((stat, sequence)) => {
                    let (name, ticket) = (format!("{}{sequence}", self.stem), stat.czxid as u64);
                    self.state = State::Created { name: name.clone(), ticket };
                    session.clock.set(stat.ctime);
                    doubtful.iter().for_each(|path| session.parents.saw(path));
                    self.made_parent = ancestry.await == Ok(true);
                    let children = queue::children(connection, path, listing.await)?;
                    return queue::view(connection, path, &children, (&name, ticket), depth).await;
                }
                Err(Error::NoNode) => ancestry.await.err().unwrap_or((Error::NoNode, path)),
                Err(error) => (error, path),
            };
            if error != Error::NoNode {
                let fault = connection.fault(error, "queue at", at);
                if matches!(fault, Fault::Refused(_) | Fault::Invalid(_)) {
                    self.state = State::Absent;
                }
                return Err(fault);
            }
            self.state = State::Absent;
            if tries > 1 {
                parents::ensure_chroot(connection, chroot, session.acls).await?;
            }
            doubtful = parents::lineage(path, chroot).collect();
            doubtful.reverse();
        }
        Err(Fault::Unreachable(format!("{path:?} is deleted as fast as it is created")))
    }

    /// Finds out what became of a create. A new connection has settled all that the last one sent.
    async fn settle(&mut self, connection: &Connection) -> Result<(), Fault> {
        if !matches!(self.state, State::Unknown) {
            return Ok(());
        }
        let client = &connection.client;
        let children = queue::children(connection, &self.path, client.list_children(&self.path).await)?;
        let Some(name) = children.into_iter().find(|name| name.starts_with(&self.stem)) else {
            self.state = State::Absent;
            return Ok(());
        };
        let path = child(&self.path, &name);
        self.state = match client.check_stat(&path).await.map_err(|e| connection.fault(e, "read", &path))? {
            Some(stat) => State::Created { name, ticket: stat.czxid as u64 },
            None => State::Absent,
        };
        Ok(())
    }

    /// Waits if given a `watch`, and lists the queue unless the wait has told enough.
    async fn look(&mut self, watch: Option<&Watch>, depth: Depth) -> Result<News, Fault> {
        let State::Created { name, ticket } = &self.state else { return Ok(News::Evicted) };
        // Watches die with their connection. Those that replace them see whatever happened meanwhile.
        self.watchers.take_if(|watchers| watchers.connection().is_lost());
        let watchers = match &mut self.watchers {
            Some(watchers) => watchers,
            none => {
                none.insert(Watchers::new(self.session.link.connection().await?, child(&self.path, name)))
            }
        };
        let news = async {
            if let Some(watch) = watch
                && let Some(news) = watchers.wait(&self.path, watch).await?
            {
                return Ok(news);
            }
            if watchers.evicted().await? {
                return Ok(News::Evicted);
            }
            let connection = watchers.connection();
            let turn = connection.turn_to_list().await?;
            let listing = connection.client.list_children(&self.path).await;
            drop(turn);
            let children = queue::children(connection, &self.path, listing)?;
            let news = queue::view(connection, &self.path, &children, (name, *ticket), depth).await?;
            // A listing does not show a mark.
            Ok(if watchers.evicted().await? { News::Evicted } else { news })
        }
        .await;
        match news {
            Ok(News::Evicted) | Err(_) => self.watchers = None,
            Ok(_) => self.session.parents.saw(&self.path),
        }
        news
    }
}

#[async_trait]
impl Place for ZkPlace {
    async fn add(&mut self, depth: Depth) -> Result<News, Fault> {
        let connection = self.session.link.connection().await?;
        let _turn = connection.turn_to_write().await?;
        self.settle(&connection).await?;
        match self.state {
            State::Created { .. } => self.look(None, depth).await,
            _ => self.create(&connection, depth).await,
        }
    }

    async fn read(&mut self, depth: Depth) -> Result<News, Fault> {
        self.look(None, depth).await
    }

    async fn wait(&mut self, watch: &Watch, depth: Depth) -> Result<News, Fault> {
        self.look(Some(watch), depth).await
    }

    async fn remove(&mut self) -> Result<Health, Fault> {
        if matches!(self.state, State::Absent) {
            return Ok(Health::Gone);
        }
        let connection = self.session.link.connection().await?;
        let _turn = connection.turn_to_write().await?;
        self.settle(&connection).await?;
        let mut health = Health::Gone;
        if let State::Created { name, .. } = &self.state {
            health = self.session.delete(&connection, &child(&self.path, name)).await?;
            self.session.parents.saw(&self.path);
            if self.made_parent {
                self.session.parents.retire(&connection.client, &self.path);
            }
        }
        // The delete has used up the watch on our entry, which would otherwise take a request to remove.
        (self.state, self.watchers) = (State::Absent, None);
        Ok(health)
    }
}

impl Drop for ZkPlace {
    fn drop(&mut self) {
        self.session.placed.lock().remove(&self.id);
    }
}
