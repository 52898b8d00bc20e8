//! The dialect of PostgreSQL.
//!
//! - A transaction that adds or deletes a row first takes an advisory lock on its name, and reads the queue in
//!   a later statement. So tickets commit in order, and no removal overlooks a waiter that it should notify.
//! - Such a transaction has a short answer. The server sends that before it commits, and would wait for a frozen
//!   client to take a long one.
//! - Only an owner's removal commits without waiting for the disk and for any synchronous standby. If a crash
//!   undoes it, nobody renews the entry that comes back, and clients that know of it evict it.
//! - A pooler may send each transaction elsewhere. So only a direct connection keeps anything between two.

mod batch;
mod epoch;
mod errors;
mod jobs;
mod leases;
mod login;
mod name_locks;
mod queue;
mod server;
mod statements;
mod storage;
mod transaction;
mod waking;
mod wire;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;

use self::login::{LoggedIn, Login};
use self::queue::Fronts;
use self::statements::Schema;
use self::storage::Surveyed;
pub(crate) use self::storage::ddl;
use self::wire::Wire;
use super::findings::Checks;
use super::sql::{self, Dialect, EntryLocks, Failure, MissingTables, Row};
use super::{Attempt, Backend, Fault, Life, Limits, Renewal, Room, Waking};
use crate::config::{Config, Verify};

pub(super) fn backend(config: &Config) -> Result<Arc<dyn Backend>, Fault> {
    // Not the `search_path`'s, since two accounts must not end up with two sets of locks unawares.
    let named = config.own_options.get("schema").map(|name| Schema::new(name)).transpose()?;
    let shared = Shared {
        config: config.clone(),
        login: Login::new(config)?,
        schema: named.map_or_else(OnceLock::new, OnceLock::from),
        default_schema: Schema::new(storage::OWN)?,
        missing_tables: MissingTables::default(),
        channel: OnceLock::new(),
        entry_counter: Arc::default(),
    };
    Ok(sql::backend::<Postgres>(config, shared))
}

struct Shared {
    config: Config,
    login: Login,
    /// The one that the URL names, or else the first in which the client has found tables. It never changes.
    schema: OnceLock<Schema>,
    default_schema: Schema,
    missing_tables: MissingTables<()>,
    /// Where this client's waiters are notified. `None` if its first connection went through a pooler.
    channel: OnceLock<Option<String>>,
    /// Each of the client's entries on the server has a clone.
    entry_counter: Arc<()>,
}

impl Shared {
    fn schema(&self) -> &Schema {
        self.schema.get().unwrap_or(&self.default_schema)
    }

    fn names_schema(&self) -> bool {
        self.config.own_options.contains_key("schema")
    }
}

struct Postgres {
    shared: Arc<Shared>,
    wire: Wire,
    /// Whether one server process is ours alone, so that settings, prepared statements, entry locks and `LISTEN` last.
    is_direct: bool,
    waking: Waking,
    entry_locks: EntryLocks,
    /// Whether commits wait for a standby, as of the latest transaction.
    has_standby: bool,
    /// Whether the last heartbeat found every row locked.
    was_locked_out: bool,
    /// The latest answer to [`statements::IDENTIFY`].
    identity: Option<Row>,
    /// Who the server was in the latest transaction that asked.
    life: Option<Life>,
    surveyed: Surveyed,
    fronts: Fronts,
    tls: Option<Verify>,
    /// Whether it is a Unix socket or a loopback address.
    is_local: bool,
}

#[async_trait]
impl Dialect for Postgres {
    const PRODUCT: &str = "PostgreSQL";
    const LIMITS: Limits = Limits {
        connections: 4,
        batches: 1,
        ops: 2 * statements::MOST_NAMES,
        renewals: 1000,
        slowest_answer: statements::LOCK_WAIT.saturating_mul(2),
        // Each attempt costs the server a process.
        slowest_handshake: Duration::from_secs(2),
    };

    type Shared = Shared;

    async fn connect(shared: &Arc<Shared>, attempt: Attempt, address: &str) -> Result<Self, Failure> {
        let is_first = attempt.is_first;
        let is_local = attempt.target.as_ref().is_none_or(|(_, address)| address.ip().is_loopback());
        let LoggedIn { mut wire, process_id, tls } = shared.login.perform(attempt, address).await?;
        let survey = storage::prepare(&mut wire, shared, is_first).await?;

        let is_direct = survey.server.process_id == Some(process_id);
        let channel = shared.channel.get_or_init(|| is_direct.then(waking::new_channel));
        let channel = channel.as_deref().filter(|_| is_direct && survey.server.has_plpgsql);
        if is_direct {
            let mut request = statements::session_settings(shared.config.lease);
            request.extend(channel.into_iter().flat_map(waking::listen));
            request.extend(shared.schema().preparations().filter(|_| shared.config.creates));
            wire.run(&request).await?;
        }
        Ok(Self {
            shared: shared.clone(),
            wire,
            is_direct,
            waking: if channel.is_some() { waking::BLOCK } else { Waking::Poll },
            entry_locks: EntryLocks::new(if is_direct { waking::MOST_ENTRY_LOCKS } else { 0 }),
            has_standby: survey.server.has_standby,
            was_locked_out: false,
            identity: None,
            life: None,
            surveyed: Surveyed::new(&survey, shared),
            fronts: Fronts::default(),
            tls,
            is_local,
        })
    }

    fn renewal(shared: &Shared) -> Renewal {
        if shared.channel.get().is_some_and(Option::is_none) { Renewal::Pooled } else { Renewal::Direct }
    }

    fn waking(&self) -> Waking {
        self.waking
    }

    async fn room(&mut self) -> Result<Room, Failure> {
        server::room(self).await
    }

    async fn examine(&mut self) -> Result<Checks, Failure> {
        server::examine(self).await
    }

    async fn close(&mut self) {
        self.wire.close().await;
    }
}
