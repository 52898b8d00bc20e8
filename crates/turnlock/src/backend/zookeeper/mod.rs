//! Locks on ZooKeeper: a node for each name, and an ephemeral sequential child for each entry.
//!
//! - What is stored: `layout` (names to paths), `node` (entries' names), `parents`.
//! - Reaching a server: `dial`, `probe`, `connection`, `nodelay`, and `link`, which reconnects.
//! - The seam: `session`, `heartbeat`, `inspect`, `place`, `watchers`, over the reads in `queue`.

mod connection;
mod dial;
mod heartbeat;
mod inspect;
mod layout;
mod link;
mod node;
mod nodelay;
mod parents;
mod place;
mod probe;
mod queue;
mod session;
mod watchers;

use std::sync::Arc;

use async_trait::async_trait;
use zookeeper_client::Acls;

use self::connection::{Connection, Driver};
use self::dial::Dialer;
use self::layout::Layout;
use self::link::Link;
use self::session::ZkSession;
use super::{Backend, Fault, Session};
use crate::config::Config;
use crate::name::Name;

/// A server that has just given a session and then falters is likely to give another.
const PREPARE_TRIES: usize = 5;

pub(super) fn backend(config: &Config) -> Result<Arc<dyn Backend>, Fault> {
    Ok(Arc::new(ZooKeeper::new(config)?))
}

/// The rights on the nodes that a client creates.
pub(crate) fn acls(config: &Config) -> Acls<'static> {
    if config.password.is_some() { Acls::creator_all() } else { Acls::anyone_all() }
}

/// A client of the driver's own, which reconnects by itself, under the URL's chroot.
#[cfg(feature = "__cli")]
pub(crate) async fn plain_client(config: &Config) -> Result<zookeeper_client::Client, Fault> {
    let backend = ZooKeeper::new(config)?;
    let (connection, driver) = backend.connect().await?;
    drop(driver);
    let client = backend.dialer.hand_over(connection.client.session()).await?;
    client.chroot(backend.layout.chroot()).map_err(|_| layout::bad_chroot())
}

struct ZooKeeper {
    dialer: Arc<Dialer>,
    layout: Layout,
    acls: Acls<'static>,
}

impl ZooKeeper {
    fn new(config: &Config) -> Result<Self, Fault> {
        let layout = Layout::new(&config.path)?;
        Ok(Self { dialer: Arc::new(Dialer::new(config)?), layout, acls: acls(config) })
    }

    async fn connect(&self) -> Result<(Connection, Driver), Fault> {
        let mut tries = 1..PREPARE_TRIES;
        loop {
            let (connection, driver) = self.dialer.open().await?;
            match driver.alongside(self.prepare(&connection)).await {
                Err(Fault::Unreachable(_) | Fault::Expired) if tries.next().is_some() => {}
                outcome => return Ok((connection, outcome?)),
            }
        }
    }

    /// Checks that the server is new enough, and that the chroot exists.
    async fn prepare(&self, connection: &Connection) -> Result<(), Fault> {
        let recent_request = connection.client.list_ephemerals("/");
        let chroot = parents::ensure_chroot(connection, self.layout.chroot(), self.acls);
        let (recent_request, chroot) = tokio::join!(recent_request, chroot);
        recent_request.map_err(|error| connection.fault(error, "read", "/"))?;
        chroot
    }
}

#[async_trait]
impl Backend for ZooKeeper {
    fn resolve(&self, name: Name) -> Result<Name, Fault> {
        match layout::alias(&name) {
            Some(short) => Name::new(short).map_err(Fault::Invalid),
            None => Ok(name),
        }
    }

    async fn open(&self) -> Result<Arc<dyn Session>, Fault> {
        let (connection, driver) = self.connect().await?;
        let (asked, granted) = (self.dialer.lease(), connection.client.session_timeout());
        if granted > asked {
            // A server's least lease is two ticks by default, and a relayed heartbeat needs three.
            return Err(Fault::Refused(format!(
                "ZooKeeper raised the lease from {asked:?} to its minimum of {granted:?}; use a lease of \
                 at least {:?}, or lower the server's tickTime and minSessionTimeout",
                granted * 3 / 2
            )));
        }
        let link = Link::start(self.dialer.clone(), connection, driver);
        Ok(Arc::new(ZkSession::new(link, self.layout.clone(), self.acls)))
    }
}

/// What the public API cannot bring about.
#[cfg(test)]
mod tests {
    use std::time::Duration;

    use testbed::{Kind, PATIENCE, Server, unique};

    use super::*;
    use crate::backend::{Depth, EntryId, Health, Record};
    use crate::mode::Mode;

    fn backend() -> ZooKeeper {
        ZooKeeper::new(&Config::from_url(&Server::shared(Kind::ZooKeeper).url()).unwrap()).unwrap()
    }

    #[tokio::test]
    async fn a_heartbeat_removes_a_node_that_has_no_place() {
        let session = backend().open().await.unwrap();
        let name = Name::new(&unique("orphan")).unwrap();
        let ids = [(); 2].map(|()| EntryId(uuid::Uuid::new_v4()));
        let record = Record::new(Mode::Exclusive, "".into(), session.terms().lease);
        let [mut orphan, mut kept] = ids.map(|id| session.clone().place(name.clone(), id, record.clone()));
        orphan.add(Depth::All).await.unwrap();
        kept.add(Depth::All).await.unwrap();
        drop(orphan);

        let reports = session.heartbeat(&ids.map(|id| (name.clone(), id))).await.unwrap();
        assert_eq!(reports, [(ids[0], Health::Gone)]);
        let left = session.inspect(&name, None).await.unwrap();
        assert!(matches!(&left[..], [entry] if entry.key.contains(&ids[1].to_string())), "{left:?}");
    }

    #[tokio::test]
    async fn a_parent_whose_entry_never_came_is_reaped() {
        let (connection, mut driver) = backend().connect().await.unwrap();
        tokio::spawn(async move { driver.run().await });
        let (client, path) = (&connection.client, format!("/{}", unique("childless")));
        parents::create(client, &[&path], Acls::anyone_all()).await.unwrap();
        let reaped = async {
            while client.check_stat(&path).await.unwrap().is_some() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(PATIENCE, reaped).await.unwrap();
    }
}
