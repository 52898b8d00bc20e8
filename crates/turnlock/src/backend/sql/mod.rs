//! What MySQL and PostgreSQL have in common: a queue is the rows of one name in `turnlock_entries`.
//!
//! Three rules make it safe, and each [`Dialect`] has the statements that keep them:
//!
//! - A ticket is taken and its row inserted under one lock, so a name's tickets commit in order.
//! - An entry is gone only once its row is deleted. An expired row still counts until a `DELETE` has
//!   checked its lease under the row's lock, so no heartbeat can bring back what somebody has passed.
//! - A transaction is one request, so a frozen client holds no lock that others need.
//!
//! | Column | Meaning |
//! | --- | --- |
//! | `name` | The lock's name, as UTF-8 bytes. The row with the empty name has the epoch. |
//! | `ticket` | The place in the queue. It keeps up with the server's microseconds, so it still rises after a restore. |
//! | `id` | A UUID that the client chose, which makes a repeated request harmless. |
//! | `created_at`, `expires_at` | By the server's clock, in UTC. Each heartbeat moves `expires_at` on. |
//! | `broken` | Set by a safe break. The holder sees it at its next heartbeat. |
//! | `record` | One line of JSON. |
//! | `sharing`, on PostgreSQL | 0 for exclusive, -1 for shared, or a semaphore's permits. Any other value is exclusive. |
//! | `channel`, on PostgreSQL | Where the owner listens, if it is to be notified. The payload is the entry's `id`. |
//!
//! An expired row is deleted by the next client that waits behind it. Clients also sweep the table when they connect, and
//! then once a lease.

mod batch;
mod connection;
mod entry_locks;
mod epoch;
mod failure;
mod jobs;
mod leases;
mod plan;
mod queue;
mod rows;
mod tables;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;

use self::batch::MOST_REREADS;
pub(super) use self::batch::{Outcome, Queues};
use self::connection::SqlConnection;
pub(super) use self::entry_locks::EntryLocks;
pub(super) use self::epoch::Epochs;
pub(super) use self::failure::{Class, Failure};
pub(super) use self::jobs::{JobWrite, JobWritten, Jobs};
pub(super) use self::leases::{Deleted, Leases, OwnRow};
pub(super) use self::plan::{Block, Break, EntryState, Plan, Read};
pub(super) use self::queue::{Entry, Seen, split_key};
pub(super) use self::rows::{Answer, Answers, Row, is_on};
pub(super) use self::tables::MissingTables;
use super::findings::{Check, Checks};
use super::{Attempt, Backend, Connection, Fault, Limits, Renewal, Room, Session, Terms, Waking};
use crate::config::Config;
use crate::sync::Mutex;

/// One connection to one kind of server.
#[async_trait]
pub(super) trait Dialect: Queues + Leases + Epochs + Jobs + Sized + 'static {
    /// For messages.
    const PRODUCT: &str;
    const LIMITS: Limits;

    /// What a client's connections have in common.
    type Shared: Send + Sync;

    /// Logs in, and checks that the server and the tables are fit. Any connection may reach another server than
    /// the last did, so each is checked.
    async fn connect(shared: &Arc<Self::Shared>, attempt: Attempt, address: &str) -> Result<Self, Failure>;

    fn renewal(_shared: &Self::Shared) -> Renewal {
        Renewal::Direct
    }

    /// How a waiter is woken, unless [`EntryState::is_notified`].
    fn waking(&self) -> Waking;

    async fn room(&mut self) -> Result<Room, Failure>;

    async fn examine(&mut self) -> Result<Checks, Failure>;

    /// Says goodbye, which spares the server's log a line about an aborted connection.
    async fn close(&mut self);
}

/// Warns, with `advice`, if few of the server's connections are left.
pub(super) fn check_connections(used: u64, most: u64, advice: &str) -> Check {
    if most.saturating_sub(used) < (most / 5).max(10) {
        Err(format!("{used} of {most} are in use; {advice}"))
    } else {
        Ok(format!("{used} of {most} are in use"))
    }
}

pub(super) fn backend<D: Dialect>(config: &Config, shared: D::Shared) -> Arc<dyn Backend> {
    let client = Client { config: config.clone(), last_sweep: Mutex::default() };
    Arc::new(Sql::<D> { client: client.into(), shared: shared.into() })
}

/// Also serves as every session. The server knows nothing of those: each row has its own lease.
struct Sql<D: Dialect> {
    client: Arc<Client>,
    shared: Arc<D::Shared>,
}

struct Client {
    config: Config,
    /// When the whole table was last cleared of expired rows.
    last_sweep: Mutex<Option<Instant>>,
}

#[async_trait]
impl<D: Dialect> Backend for Sql<D> {
    fn limits(&self) -> Limits {
        D::LIMITS
    }

    async fn open(&self, attempt: Attempt) -> Result<(Arc<dyn Session>, Arc<dyn Connection>), Fault> {
        let session = Self { client: self.client.clone(), shared: self.shared.clone() };
        Ok((Arc::new(session), self.connect(attempt).await?))
    }
}

#[async_trait]
impl<D: Dialect> Session for Sql<D> {
    fn terms(&self) -> Terms {
        Terms { lease: self.client.config.lease, renewal: D::renewal(&self.shared) }
    }

    async fn connect(&self, attempt: Attempt) -> Result<Arc<dyn Connection>, Fault> {
        Ok(Arc::new(SqlConnection::<D>::open(&self.client, &self.shared, attempt).await?))
    }
}
