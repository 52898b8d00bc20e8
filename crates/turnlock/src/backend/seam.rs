//! What the engine needs from a server: a queue of entries for each name.
//!
//! A backend stores, reads and watches queues. It never decides who is next, and never retries an
//! outage: the engine does both. Every call
//!
//! - runs on the client's I/O thread, which it must not block;
//! - is safe to repeat after an unknown outcome, and safe to drop;
//! - except [`Place::wait`], gives up by itself on a silent server, and leaves that connection behind.
//!   Time spent queueing behind other calls to a server that answers is not silence.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::Record;
pub(crate) use crate::engine::{Depth, Fault, Health, Key, News, Peer, Renewal, Terms, View, Watch};
use crate::mode::Mode;
use crate::name::Name;

/// A configured server.
#[async_trait]
pub(crate) trait Backend: Send + Sync {
    /// The one spelling of `name`, where a backend has aliases.
    fn resolve(&self, name: Name) -> Result<Name, Fault> {
        Ok(name)
    }

    /// Connects, and checks that the server is fit for locks. The engine allows it `connect_timeout`.
    async fn open(&self) -> Result<Arc<dyn Session>, Fault>;
}

/// One lease. It reconnects as needed, and outlives any connection.
#[async_trait]
pub(crate) trait Session: Send + Sync {
    fn terms(&self) -> Terms;

    /// A handle on an entry that does not exist yet. Does no I/O.
    fn place(self: Arc<Self>, name: Name, id: EntryId, record: Record) -> Box<dyn Place>;

    /// Renews exactly `entries` for a whole lease, and reports those that are not [`Health::Sound`].
    ///
    /// - Success vouches for every entry that it does not report, as of some moment after the call.
    /// - It never revives an entry that anybody could have taken for gone.
    /// - `entries` includes those whose add is still under way. If such an entry exists it must be
    ///   renewed and checked, unless the answer to that add is sure to be as fresh as this one. The
    ///   engine does not take `Gone` for a loss of it.
    /// - It never waits behind waiters, and gives up on a silent server after about a sixth of the lease.
    async fn heartbeat(&self, entries: &[(Name, EntryId)]) -> Result<Vec<(EntryId, Health)>, Fault>;

    /// Looks at an entry at once, on any thread. Asked only under [`Renewal::Unneeded`], when the
    /// heartbeat is late.
    fn look(&self, _name: &Name, _id: EntryId) -> Health {
        Health::Gone
    }

    /// The live entries of a queue, oldest first: all of them, or at least the first `limit`.
    async fn inspect(&self, name: &Name, limit: Option<usize>) -> Result<Vec<Stored>, Fault>;

    /// The names that start with `prefix` and may have entries, in any order.
    async fn names(&self, prefix: &str) -> Result<Vec<Name>, Fault>;

    /// Marks an entry so that its owner's heartbeats report [`Health::Broken`]. It may be gone already.
    async fn mark_broken(&self, name: &Name, key: &Key) -> Result<(), Fault>;

    /// Removes anybody's entry, and wakes those that watch it. It may be gone already.
    async fn evict(&self, name: &Name, key: &Key) -> Result<(), Fault>;

    /// Ends the session. The engine has tried to remove its entries, and has dropped their places.
    /// Once the session is dropped, nothing may keep those entries alive.
    async fn close(&self);
}

/// One entry of ours. Its calls come one at a time, and only `wait` is dropped while the session lasts.
#[async_trait]
pub(crate) trait Place: Send {
    /// Adds the entry at the back of its queue, with a whole lease, and reads the queue.
    ///
    /// A repeat finds the existing entry. If that is marked as broken, the news is [`News::Evicted`].
    /// Never answers [`News::Left`].
    async fn add(&mut self, depth: Depth) -> Result<News, Fault>;

    /// Reads the queue again. Never answers [`News::Left`].
    async fn read(&mut self, depth: Depth) -> Result<News, Fault>;

    /// Waits for news. It must return promptly once this entry could hold, which takes one of
    /// `watch.blockers` going, however it went and even if it went before the call; and soon after this
    /// entry is gone. It may return early with any true news, but not in a busy loop.
    /// After a reconnect it reads the queue again, or fails, which makes the engine do so.
    async fn wait(&mut self, watch: &Watch, depth: Depth) -> Result<News, Fault>;

    /// Removes the entry if it exists, also when the outcome of its add is unknown.
    ///
    /// Says [`Health::Gone`] if it is sure that the entry had gone before this call.
    async fn remove(&mut self) -> Result<Health, Fault>;
}

/// The id that the client gives an entry before it sends it. Shown as a hyphenated UUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct EntryId(pub(crate) uuid::Uuid);

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Anybody's entry, with all that is known of it.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub(crate) key: Key,
    /// What the grant rule sees: the same as in a [`View`].
    pub(crate) mode: Mode,
    pub(crate) ticket: Option<u64>,
    /// By the server's clock, not the client's.
    pub(crate) age: Option<Duration>,
    pub(crate) broken: bool,
    pub(crate) content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    Record(Record),
    /// Made by another lock library.
    #[cfg_attr(
        not(any(feature = "zookeeper", feature = "redis")),
        allow(dead_code, reason = "only those have any")
    )]
    Foreign,
    /// Corrupt, or of a newer format.
    Unreadable,
}

impl Content {
    pub(crate) fn decode(stored: &[u8]) -> Self {
        Record::decode(stored).map_or(Self::Unreadable, Self::Record)
    }

    /// What cannot be understood excludes everybody.
    pub(crate) fn mode(&self) -> Mode {
        match self {
            Self::Record(record) => record.mode,
            Self::Foreign | Self::Unreadable => Mode::Exclusive,
        }
    }
}
