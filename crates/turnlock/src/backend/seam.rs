//! What the scheduler needs from a server: a queue of entries for each name.
//!
//! A backend translates. It turns a batch into the server's calls, and the server's errors and pushes into ours. It
//! never decides who is next, repeats a call whose outcome is unknown, replaces a connection, or limits a call's time:
//! the scheduler and the runtime do all that. To have a waiter poll, it says how long a view is good for. Every call
//!
//! - runs on the client's I/O thread, which it must not block;
//! - is safe to repeat after an unknown outcome;
//! - may be dropped at any await, and then its connection is dropped too.
//!
//! This much is left to backends:
//!
//! - Within a call, ZooKeeper and Redis send what the server has refused again in another form: by itself, with its
//!   parent nodes, with the script, or with more keys. They do so three times at most, with no pause.
//! - MySQL repeats a login that is denied, since its driver spoils one now and then.
//! - A step of connecting may end early, at [`Events::overdue`], in order to say what it was waiting for.
//! - A Redis connection has further sockets, to the sentinels or for a shard's messages, and opens those itself.
//! - The local backend is its own server. So it repeats a step that lost a race, and has a server's two timers: one
//!   notices that a blocker has died, and one removes spare files.
//!
//! Two hooks serve one backend each. Only a Redis Cluster has [`Backend::routes`], and only the local backend can
//! answer [`Session::look`], which must not wait.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;

use super::{Events, Op, Own, Reply, Sightings};
use crate::config::Host;
pub(crate) use crate::engine::{Depth, Fault, Health, Key, News, Peer, Renewal, Terms, View, Watch};
#[cfg(any(feature = "mysql", feature = "postgres", feature = "redis"))]
pub(crate) use crate::engine::{EpochWrite, Life, Sighting};
use crate::name::Name;

/// A configured server.
#[async_trait]
pub(crate) trait Backend: Send + Sync {
    fn limits(&self) -> Limits;

    /// `None` if one server has all names. That is known once a session has been opened.
    fn routes(&self) -> Option<Arc<dyn Routes>> {
        None
    }

    /// Makes one attempt at a new session and its first connection, and checks that the server is fit.
    async fn open(&self, attempt: Attempt) -> Result<(Arc<dyn Session>, Arc<dyn Connection>), Fault>;
}

/// How much the scheduler may ask of a server at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Connections of one session. With more than one, each carries one call at a time.
    pub(crate) connections: usize,
    /// Batches under way on one connection. A heartbeat comes on top.
    pub(crate) batches: usize,
    /// Operations in one batch.
    pub(crate) ops: usize,
    /// Entries in one call of [`Connection::renew`].
    pub(crate) renewals: usize,
    /// How long a healthy server may take to answer, such as when it waits for a row lock.
    pub(crate) slowest_answer: Duration,
    /// An attempt to reconnect is not abandoned sooner, for servers that punish unfinished handshakes.
    pub(crate) slowest_handshake: Duration,
}

/// One try at one address. A passing fault leads to another, and must name the host.
pub(crate) struct Attempt {
    /// The host from the URL and one of its addresses. `None` for a directory or a Unix socket.
    pub(crate) target: Option<(Host, SocketAddr)>,
    /// The route that the connection is for. For a shard, `target` is only the server to ask where that is.
    pub(crate) route: Route,
    /// Whether the client has never been connected, so that its rights are checked and its warnings given.
    pub(crate) is_first: bool,
    pub(crate) events: Events,
}

/// One way to a server. Each route has its own connections, so one's failure costs no other's locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Route(pub(crate) u32);

impl Route {
    /// The route of a session's first connection. Without [`Routes`], it is the only one.
    pub(crate) const MAIN: Self = Self(0);
}

/// How names are spread over several servers, as far as the backend knows now. No method waits or does I/O.
pub(crate) trait Routes: Send + Sync {
    fn of_name(&self, name: &Name) -> Route;

    /// Where the epoch with that [`Sighting::scope`](crate::engine::Sighting::scope) is stored.
    fn of_epoch(&self, scope: &str) -> Route;

    /// One for each server that has names. An idle connection on any other route is closed.
    fn all(&self) -> Vec<Route>;

    /// A few of the servers. Attempts to connect try those too, since the URL's may be gone.
    fn some_hosts(&self) -> Vec<Host>;
}

/// One lease, which outlives any connection. Once it and its connections are dropped, nothing may keep its
/// entries alive.
#[async_trait]
pub(crate) trait Session: Send + Sync {
    fn terms(&self) -> Terms;

    /// Makes one attempt at another connection.
    async fn connect(&self, attempt: Attempt) -> Result<Arc<dyn Connection>, Fault>;

    /// Looks at our entry with that ticket at once, on any thread. Asked only under [`Renewal::Unneeded`],
    /// when the heartbeat is late.
    fn look(&self, _name: &Name, _ticket: u64) -> Health {
        Health::Gone
    }
}

/// Dropping it closes its socket at once, and leaves the session as it is.
#[async_trait]
pub(crate) trait Connection: Send + Sync {
    /// Carries out a batch, and answers each operation in order.
    ///
    /// A batch has one operation at most for each entry, and one add at most for each name. A removal must
    /// take effect before a later add or read of its name. Adds take effect in the order of their batches.
    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, Fault>>, CallFault>;

    /// Renews exactly `entries` for a whole lease, and says how each one is. There may be none.
    ///
    /// - [`Health::Sound`] vouches for an entry as of some moment after the call.
    /// - It never revives an entry that anybody could have taken for gone.
    /// - An entry with another ticket than its [`Own::position`] is [`Health::Gone`]: an add that lands late can
    ///   bring an id back.
    /// - An entry with no position has an add whose answer is still to come or was lost. If it exists it must be
    ///   renewed. The engine does not take `Gone` for a loss of it.
    async fn renew(&self, entries: &[Arc<Own>]) -> Result<Renewed, CallFault>;

    /// How many more connections the server would give this account. Asked only where a session may have several.
    async fn room(&self) -> Result<Room, CallFault> {
        Ok(Room::UNKNOWN)
    }

    /// How `own` would hear of its turn. Asked after each answer to its add, read or poll.
    fn waking(&self, own: &Own) -> Waking;

    /// Under [`Waking::Push`], asks the server to tell when `own` could hold or is gone, even if that happened
    /// before this call. `None` if the server does so unasked, through [`Events`].
    ///
    /// The future gives any true news, or `None` to have the queue read. It is dropped once `own` stops waiting.
    fn watch(self: Arc<Self>, _own: &Arc<Own>, _watch: &Watch) -> Option<WatchFuture> {
        None
    }

    /// Says goodbye. If this is the session's only connection, that may end the session and its entries.
    async fn close(&self);
}

/// The answer to a heartbeat.
#[derive(Default)]
pub(crate) struct Renewed {
    pub(crate) healths: Vec<Health>,
    /// From a server that can forget, read in the same call.
    pub(crate) sightings: Sightings,
    /// The indices of the entries that are on another route, where the same heartbeat then renews them.
    pub(crate) moved: Vec<(usize, Route)>,
    /// Why an entry is [`Health::Unrenewed`]. `None` if somebody has locked it on the server.
    pub(crate) trouble: Option<Fault>,
}

impl From<Vec<Health>> for Renewed {
    fn from(healths: Vec<Health>) -> Self {
        Self { healths, ..Self::default() }
    }
}

pub(crate) type WatchFuture = BoxFuture<'static, Result<Option<News>, Fault>>;

/// How a waiter learns that its turn may have come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waking {
    /// The server tells it. After a lost connection, every waiter reads its queue. It still polls now and then, if its
    /// view is good only for a time.
    Push,
    /// An [`Op::Poll`] can block, for a multiple of `step`, until its one blocker is removed. It ends promptly
    /// only if that removal goes over the connection that made the add, so the scheduler sees to that.
    Block { step: Duration },
    /// It has to ask.
    Poll,
}

/// What is left of a server's connections, which its application needs too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Enough { free: u32 },
    Little,
    AlmostNone,
}

impl Room {
    pub(crate) const UNKNOWN: Self = Self::Enough { free: 0 };

    /// Takes each limit on connections, after the number in use under it.
    ///
    /// One of 0 or less is passed over. It means no limit, or no logins at all, and then a parked client could not return.
    pub(crate) fn under(limits: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let (mut share_in_use, mut free) = (0.0, f64::MAX);
        for (in_use, most) in limits.into_iter().filter(|&(_, most)| most > 0.0) {
            (share_in_use, free) = ((in_use / most).max(share_in_use), (most - in_use).min(free));
        }
        match share_in_use {
            0.9.. => Self::AlmostNone,
            0.7.. => Self::Little,
            _ => Self::Enough { free: free as u32 },
        }
    }
}

/// Why a whole call failed.
#[derive(Debug)]
pub(crate) enum CallFault {
    /// Nothing took effect, and the connection is still good. One operation may be to blame, so the scheduler
    /// sends each again by itself.
    Rejected(Fault),
    /// The outcome is unknown, or the server is no longer fit. The scheduler drops the connection.
    Disconnected(Fault),
}

impl CallFault {
    pub(crate) fn into_fault(self) -> Fault {
        let (Self::Rejected(fault) | Self::Disconnected(fault)) = self;
        fault
    }
}
