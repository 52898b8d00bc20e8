//! One ZooKeeper session, as the engine sees it.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use zookeeper_client::{Acls, Error};

use super::connection::Connection;
use super::inspect::ServerClock;
use super::layout::{Layout, child};
use super::link::Link;
use super::parents::Parents;
use super::place::ZkPlace;
use super::{heartbeat, inspect};
use crate::backend::{EntryId, Fault, Health, Key, Place, Record, Renewal, Session, Stored, Terms};
use crate::name::Name;

/// The end of a session is one transaction that lists all its nodes. By default a server cannot read back a
/// transaction of over 2 MiB, and then the whole ensemble fails (ZOOKEEPER-4306).
const PATH_BYTES: usize = 1_900_000;

/// What that list spends on a node beside its parent and stem: a length, a slash and the sequence.
const PATH_OVERHEAD: usize = 4 + 1 + 11;

pub(super) struct ZkSession {
    pub(super) link: Link,
    pub(super) layout: Layout,
    pub(super) acls: Acls<'static>,
    pub(super) parents: Parents,
    pub(super) clock: ServerClock,
    /// The entries that have a place. Any other node of this session is an orphan.
    pub(super) placed: Mutex<HashSet<EntryId>>,
    path_bytes: Arc<Semaphore>,
}

impl ZkSession {
    pub(super) fn new(link: Link, layout: Layout, acls: Acls<'static>) -> Self {
        Self {
            link,
            layout,
            acls,
            parents: Parents::new(),
            clock: ServerClock::default(),
            placed: Mutex::default(),
            path_bytes: Arc::new(Semaphore::new(PATH_BYTES)),
        }
    }

    /// Room for one more node, for as long as the permit is kept.
    pub(super) fn reserve(&self, parent: &str, stem: &str) -> Result<OwnedSemaphorePermit, Fault> {
        let bytes = u32::try_from(parent.len() + stem.len() + PATH_OVERHEAD).unwrap_or(u32::MAX);
        self.path_bytes.clone().try_acquire_many_owned(bytes).map_err(|_| {
            Fault::Refused(format!(
                "this client's entries have {PATH_BYTES} bytes of paths, the most that ZooKeeper can clean up \
                 after one session; use shorter names, or more clients"
            ))
        })
    }

    pub(super) async fn delete(&self, connection: &Connection, path: &str) -> Result<Health, Fault> {
        match connection.client.delete(path, None).await {
            Ok(()) => Ok(Health::Sound),
            Err(Error::NoNode) => Ok(Health::Gone),
            Err(Error::NotEmpty) => Err(Fault::Refused(format!(
                "{path:?} looks like an entry, but has children; delete them first"
            ))),
            Err(error) => Err(connection.fault(error, "delete", path)),
        }
    }
}

#[async_trait]
impl Session for ZkSession {
    fn terms(&self) -> Terms {
        Terms { lease: self.link.lease(), renewal: Renewal::Relayed }
    }

    fn place(self: Arc<Self>, name: Name, id: EntryId, record: Record) -> Box<dyn Place> {
        let path = self.layout.path(&name);
        Box::new(ZkPlace::new(self, path, id, record))
    }

    async fn heartbeat(&self, entries: &[(Name, EntryId)]) -> Result<Vec<(EntryId, Health)>, Fault> {
        heartbeat::beat(self, entries).await
    }

    async fn inspect(&self, name: &Name, limit: Option<usize>) -> Result<Vec<Stored>, Fault> {
        inspect::entries(self, name, limit).await
    }

    async fn names(&self, prefix: &str) -> Result<Vec<Name>, Fault> {
        inspect::names(self, prefix).await
    }

    /// The mark is a data version above zero. The data stays as it was.
    async fn mark_broken(&self, name: &Name, key: &Key) -> Result<(), Fault> {
        let (connection, path) = (self.link.connection().await?, child(&self.layout.path(name), key));
        let mark = async {
            let (data, _) = connection.client.get_data(&path).await?;
            connection.client.set_data(&path, &data, Some(0)).await
        };
        match mark.await {
            Ok(_) | Err(Error::NoNode | Error::BadVersion) => Ok(()),
            Err(error) => Err(connection.fault(error, "mark", &path)),
        }
    }

    async fn evict(&self, name: &Name, key: &Key) -> Result<(), Fault> {
        let connection = self.link.connection().await?;
        self.delete(&connection, &child(&self.layout.path(name), key)).await.map(drop)
    }

    async fn close(&self) {
        self.link.close().await;
    }
}
