//! The dialect of MySQL and MariaDB.
//!
//! Tickets come from the rows of `turnlock_counters`, whose row locks keep them in order. If a transaction fails
//! halfway and the client does not roll it back, the server ends the connection within two seconds.
//!
//! The server cannot push, so waiters block on entry locks. Those are its user locks (`GET_LOCK`).
//!
//! A name's counter is the one whose `slot` is the first byte of the name's SHA-256. An entry lock is named `turnlock:ID`.
//! A waiter polls instead if it wants one of several permits, if its client has three waiters blocked already, or if the
//! entry ahead has no entry lock, because its client has reconnected or has too many. The server takes a chain of 32
//! blocked connections for a deadlock (`MAX_SEARCH_DEPTH` in `mdl.cc`), so it refuses every 32nd waiter, which tries again until
//! the queue ahead is shorter.

mod batch;
mod driver;
mod epoch;
mod errors;
mod jobs;
mod leases;
mod queue;
mod server;
mod statements;
mod tables;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use self::driver::Driver;
use self::epoch::Identity;
use self::server::Variables;
pub(crate) use self::tables::ddl;
use super::findings::Checks;
use super::sql::{self, Dialect, EntryLocks, Failure, MissingTables};
use super::{Attempt, Backend, Fault, Limits, Room, Waking};
use crate::config::Config;
use crate::sync::Mutex;

/// MariaDB searches a connection's user locks one by one, at every statement.
const MOST_ENTRY_LOCKS: usize = 1024;

pub(super) fn backend(config: &Config) -> Result<Arc<dyn Backend>, Fault> {
    let shared = Shared {
        config: config.clone(),
        driver: driver::options(config)?,
        missing_tables: MissingTables::default(),
        last_locked_row: Mutex::default(),
    };
    Ok(sql::backend::<MySql>(config, shared))
}

struct Shared {
    config: Config,
    driver: mysql_async::Opts,
    missing_tables: MissingTables<tables::Contents>,
    /// When a heartbeat last found that somebody had locked one of our rows, or got no answer.
    last_locked_row: Mutex<Option<Instant>>,
}

impl Shared {
    /// The server closes a connection that is quiet for this long, which frees a vanished client's entry locks.
    fn idle_limit(&self) -> Duration {
        self.config.lease.max(Duration::from_secs(3)) * 4
    }
}

struct MySql {
    shared: Arc<Shared>,
    driver: Driver,
    entry_locks: EntryLocks,
    identity: Identity,
    is_mariadb: bool,
    /// Whether the server's binary log holds statements, and not rows.
    logs_statements: bool,
}

#[async_trait]
impl Dialect for MySql {
    const PRODUCT: &str = "MySQL";
    const LIMITS: Limits = Limits {
        connections: 6,
        batches: 1,
        ops: statements::MOST_IDS,
        renewals: statements::MOST_IDS,
        slowest_answer: statements::LOCK_WAIT.saturating_mul(2),
        // After `max_connect_errors` abandoned handshakes, the server bans the whole host (error 1129).
        slowest_handshake: Duration::from_secs(40),
    };

    type Shared = Shared;

    async fn connect(shared: &Arc<Shared>, attempt: Attempt, _address: &str) -> Result<Self, Failure> {
        let is_first = attempt.is_first;
        let mut driver = Driver::connect(&shared.driver, shared.config.plaintext_fallback, attempt).await?;
        let [variables, isolation] = statements::set_up(shared.idle_limit());
        let [status, started] = epoch::SURVEY;
        let answers =
            driver.run(&[&variables, &isolation, server::VARIABLES, tables::SURVEY, status, started]).await?;
        let variables = Variables::new(&answers[2].rows);
        variables.check()?;
        let tables = tables::Survey::new(&answers[3].rows)?;
        let logs_statements = variables.is_on("log_bin") && variables.get("binlog_format") == "STATEMENT";
        if logs_statements {
            // InnoDB refuses to write at `READ COMMITTED` then. The stricter level only adds gap locks.
            driver.run(&["SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ"]).await?;
        }
        let identity = Identity::learn(&mut driver, &variables, &answers[4], &answers[5]).await?;
        if is_first
            && shared.config.creates
            && let Err(failure) = tables::prepare(&mut driver, shared, Some(tables)).await
        {
            driver.close().await;
            return Err(failure);
        }
        Ok(Self {
            shared: shared.clone(),
            driver,
            entry_locks: EntryLocks::new(MOST_ENTRY_LOCKS),
            identity,
            is_mariadb: variables.is_mariadb(),
            logs_statements,
        })
    }

    fn waking(&self) -> Waking {
        // MySQL's `GET_LOCK` counts in whole seconds.
        Waking::Block { step: Duration::from_millis(if self.is_mariadb { 1 } else { 1000 }) }
    }

    async fn room(&mut self) -> Result<Room, Failure> {
        server::room(&mut self.driver, &self.shared).await
    }

    async fn examine(&mut self) -> Result<Checks, Failure> {
        server::examine(&mut self.driver, &self.shared).await
    }

    async fn close(&mut self) {
        self.driver.close().await;
    }
}
