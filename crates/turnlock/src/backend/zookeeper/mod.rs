//! Locks on ZooKeeper: a node for each name, and an ephemeral sequential child for each entry.
//!
//! - What is stored: `layout` (names to paths), `node` (entries' names), `parents`.
//! - The seam: `connection`, then `entries`, `queue`, `neighbours` and `watch` for ours, and `inspect`, `figures`,
//!   `examine` and `jobs`.
//! - The protocol: `server`, `login`, `socket`, `wire` and `errors`.
//!
//! The public module `zookeeper`, on which `turnlock node` is built, uses the same sessions and sockets.
//!
//! turnlock does not use the crate `zookeeper-client`, since it keeps its socket to itself. It leaves Nagle's algorithm
//! on, which costs a free lock a second round trip, and cannot verify a host's name at an address of our choice.

pub(crate) mod connection;
mod entries;
pub(crate) mod errors;
mod examine;
mod figures;
mod inspect;
mod jobs;
mod layout;
mod login;
mod neighbours;
mod node;
mod parents;
mod queue;
mod server;
pub(crate) mod socket;
mod watch;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use humantime::format_duration;
use tokio::sync::Semaphore;

use self::connection::ZkConnection;
pub(super) use self::layout::alias;
use self::layout::{Home, Layout};
use self::parents::Parents;
use self::server::{Server, Tls};
use self::wire::{Acl, Handshake};
use super::figures::Sheet;
use super::tails::Tails;
use super::{Attempt, Backend, Connection, Fault, Limits, Renewal, Session, Terms};
use crate::config::Config;
use crate::sync::Mutex;
use crate::telemetry;

pub(super) fn backend(config: &Config) -> Result<Arc<dyn Backend>, Fault> {
    Ok(Arc::new(ZooKeeper::new(config)?))
}

pub(crate) struct ZooKeeper {
    settings: Arc<Settings>,
    cut_lease_warning: Once,
}

pub(crate) struct Settings {
    pub(crate) config: Config,
    layout: Layout,
    pub(crate) acl: Acl,
    tls: Option<Tls>,
}

pub(crate) struct ZkSession {
    pub(crate) settings: Arc<Settings>,
    pub(crate) handshake: Handshake,
    parents: Parents,
    tails: Tails<neighbours::Place>,
    /// What is left of [`entries::PATH_BYTES`].
    path_bytes: Arc<Semaphore>,
    sheets: Mutex<BTreeMap<Home, Sheet>>,
    /// The server's time of day in milliseconds, and when it was read.
    clock: Mutex<Option<(i64, Instant)>>,
}

impl ZooKeeper {
    pub(crate) fn new(config: &Config) -> Result<Self, Fault> {
        login::account(config)?;
        let layout = Layout::new(&config.path)?;
        let acl = if config.password.is_some() { Acl::Creator } else { Acl::Anyone };
        #[cfg(feature = "tls")]
        let tls = Tls::new(config)?;
        #[cfg(not(feature = "tls"))]
        let tls = None;
        let settings = Arc::new(Settings { config: config.clone(), layout, acl, tls });
        Ok(Self { settings, cut_lease_warning: Once::new() })
    }

    pub(crate) async fn start_session(&self, attempt: Attempt) -> Result<ZkConnection, Fault> {
        let (server, asked) =
            (self.settings.server(&attempt)?, self.settings.config.lease.as_millis() as i32);
        let (stream, handshake) = server.shake_hands(&Handshake::new_session(asked), &attempt.events).await?;
        let session = Arc::new(ZkSession {
            settings: self.settings.clone(),
            handshake,
            parents: Parents::default(),
            tails: Tails::default(),
            path_bytes: Arc::new(Semaphore::new(entries::PATH_BYTES)),
            sheets: Mutex::default(),
            clock: Mutex::default(),
        });
        let connection = ZkConnection::log_in(session, server, stream, attempt.events).await?;
        connection.prepare().await?;
        Ok(connection)
    }
}

impl Settings {
    fn server(&self, attempt: &Attempt) -> Result<Server, Fault> {
        let no_host = || Fault::Invalid("ZooKeeper needs a host, as in zk://host:2181".into());
        let (host, address) = attempt.target.clone().ok_or_else(no_host)?;
        Ok(Server { host, address, tls: self.tls.clone(), is_first: attempt.is_first })
    }
}

impl ZkSession {
    pub(crate) fn lease(&self) -> Duration {
        Duration::from_millis(self.handshake.lease_ms as u64)
    }

    pub(crate) async fn resume(self: &Arc<Self>, attempt: Attempt) -> Result<ZkConnection, Fault> {
        let server = self.settings.server(&attempt)?;
        let (stream, granted) = server.shake_hands(&self.handshake, &attempt.events).await?;
        // A server with other limits changes the lease, and the lease clock would not know.
        if granted.lease_ms != self.handshake.lease_ms {
            return Err(Fault::Expired);
        }
        let connection = ZkConnection::log_in(self.clone(), server, stream, attempt.events).await?;
        // This server may lag behind the last one, and a request sent to that one may still be under way.
        connection.reach_quorum().await?;
        Ok(connection)
    }
}

#[async_trait]
impl Backend for ZooKeeper {
    fn limits(&self) -> Limits {
        Limits {
            connections: 1,
            // A server answers in order, so a heartbeat waits for all that is under way.
            batches: 4,
            ops: 256,
            renewals: usize::MAX,
            slowest_answer: Duration::ZERO,
            slowest_handshake: Duration::ZERO,
        }
    }

    async fn open(&self, attempt: Attempt) -> Result<(Arc<dyn Session>, Arc<dyn Connection>), Fault> {
        let connection = self.start_session(attempt).await?;
        let session = connection.session.clone();
        let (asked, granted) =
            (Duration::from_millis(self.settings.config.lease.as_millis() as u64), session.lease());
        if granted > asked {
            connection.close().await;
            // A server's least lease is two ticks by default, and three leave a relayed heartbeat its full margin.
            return Err(Fault::Refused(format!(
                "ZooKeeper raised the lease from {asked:?} to its minimum of {granted:?}; use a lease of \
                 at least {:?}, or lower the server's tickTime and minSessionTimeout",
                granted * 3 / 2
            )));
        }
        if granted < asked {
            let [asked, granted] = [asked, granted].map(format_duration);
            self.cut_lease_warning.call_once(|| {
                telemetry::warn(None, format!("ZooKeeper cut the lease from {asked} to {granted}; raise its maxSessionTimeout, or ask for less"));
            });
        }
        Ok((Arc::new(session), Arc::new(connection)))
    }
}

#[async_trait]
impl Session for Arc<ZkSession> {
    fn terms(&self) -> Terms {
        Terms { lease: self.lease(), renewal: Renewal::Relayed }
    }

    async fn connect(&self, attempt: Attempt) -> Result<Arc<dyn Connection>, Fault> {
        Ok(Arc::new(self.resume(attempt).await?))
    }
}
