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

use self::dial::Dialer;
use self::layout::Layout;
use self::link::Link;
use self::session::ZkSession;
use super::{Backend, Fault, Session};
use crate::config::Config;
use crate::name::Name;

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
    let (connection, driver) = backend.dialer.open().await?;
    let driver = driver.alongside(backend.prepare(&connection)).await?;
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

    /// Checks that the server is new enough, and that the chroot exists.
    async fn prepare(&self, connection: &connection::Connection) -> Result<(), Fault> {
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
        let (connection, driver) = self.dialer.open().await?;
        let (asked, granted) = (self.dialer.lease(), connection.client.session_timeout());
        if granted > asked {
            // A server's least lease is two ticks by default, and a relayed heartbeat needs three.
            return Err(Fault::Refused(format!(
                "ZooKeeper raised the lease from {asked:?} to its minimum of {granted:?}; use a lease of \
                 at least {:?}, or lower the server's tickTime and minSessionTimeout",
                granted * 3 / 2
            )));
        }
        let driver = driver.alongside(self.prepare(&connection)).await?;
        let link = Link::start(self.dialer.clone(), connection, driver);
        Ok(Arc::new(ZkSession::new(link, self.layout.clone(), self.acls)))
    }
}
