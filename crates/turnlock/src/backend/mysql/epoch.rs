//! Who the server is, and the statements for its epoch.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::driver::Driver;
use super::server::Variables;
use super::statements::{self, Literal, NOW, NOW_US};
use super::{MySql, errors};
use crate::backend::sql::{Answer, Epochs, Failure, Row};
use crate::backend::{EpochWrite, Life, Sighting};

/// What is asked once for each connection, since it can change only when the server stops or turns read-only.
///
/// The first statement works the start out from one reading of the clock, so that every client gets the same second.
pub(super) const SURVEY: [&str; 2] = [
    "SHOW GLOBAL STATUS WHERE IF(Variable_name = 'Uptime', @turnlock := UNIX_TIMESTAMP() - Value, Variable_name IN ( \
       'Rpl_status', 'Com_start_slave', 'Com_stop_slave', 'Com_start_all_slaves', 'Com_stop_all_slaves', \
       'Com_slave_start', 'Com_slave_stop', 'Com_replica_start', 'Com_replica_stop', 'Com_group_replication_start'))",
    "SELECT CAST(@turnlock AS UNSIGNED), UNIX_TIMESTAMP() <= @turnlock",
];

/// What a connection knows of its server.
pub(super) struct Identity {
    /// The columns that [`MySql::sighting_in`] takes.
    pub(super) columns: String,
    /// In Unix seconds.
    started: u64,
    /// How often replication has been started or stopped here since then.
    role_changes: u64,
}

impl Identity {
    /// Takes the answers to [`SURVEY`]. It must come before the connection's first write.
    pub(super) async fn learn(
        driver: &mut Driver,
        variables: &Variables,
        status: &Answer,
        start: &Answer,
    ) -> Result<Self, Failure> {
        let server = match (variables.get("server_uuid"), variables.get("server_uid")) {
            ("", "") => "CONCAT_WS('/', @@global.server_id, @@hostname, @@port)",
            ("", _) => "CONCAT_WS('/', @@global.server_id, @@server_uid)",
            _ => "@@server_uuid",
        };
        // MariaDB that starts as a semi-synchronous replica rolls its last commits back, synced or not.
        let may_roll_back = variables.is_mariadb()
            && (variables.is_on("rpl_semi_sync_slave_enabled")
                || Variables::new(&status.rows).get("Rpl_status") == "IDLE_SLAVE");
        // Every grant reads this, so it names only the settings that matter here and can change while the server runs.
        let keeps_commits = match (may_roll_back, variables.get("log_bin") != "OFF") {
            (true, _) => "FALSE",
            (false, false) => "@@innodb_flush_log_at_trx_commit IN (1, 3)",
            (false, true) => "@@innodb_flush_log_at_trx_commit IN (1, 3) AND @@sync_binlog = 1",
        };
        let columns = format!(
            "@@global.read_only o, {NOW_US} n, {server} s, {keeps_commits} k, \
             (SELECT CONCAT('=', record) FROM turnlock_entries WHERE name = '' ORDER BY ticket DESC LIMIT 1) e"
        );
        let start = start.rows.first().ok_or_else(errors::missing_answers)?;
        let (started, is_first_second) =
            (start.parse(0).ok_or_else(errors::missing_answers)?, start.is_true(1));
        // The start is known only to the second. Two runs that start in the same one look alike, and a table made in it
        // looks older than the run. So where a crash loses commits, nothing is written in that second.
        if is_first_second {
            driver.run(&[format!("DO IF({keeps_commits}, 0, SLEEP(1))")]).await?;
        }
        let counts = status.rows.iter().filter(|row| row.bytes(0).starts_with(b"Com_"));
        Ok(Self {
            columns,
            started,
            role_changes: counts.filter_map(|row| row.parse(1)).fold(0, u64::saturating_add),
        })
    }

    /// The statement that reads nothing but [`Identity::columns`].
    pub(super) fn sight(&self) -> String {
        format!("SELECT {}", self.columns)
    }
}

impl MySql {
    /// Takes the answer to [`Identity::sight`].
    pub(super) async fn sighting(&mut self, answer: Option<Answer>) -> Result<Arc<Sighting>, Failure> {
        let row = answer.and_then(|mut answer| answer.rows.pop()).ok_or_else(errors::missing_answers)?;
        self.sighting_in(&row).await
    }

    pub(super) async fn sighting_in(&mut self, row: &Row) -> Result<Arc<Sighting>, Failure> {
        // An administrator may write to a demoted primary, but that no longer excludes anybody.
        if row.is_true(0) {
            return Err(errors::read_only());
        }
        let (now_us, Identity { started, role_changes, .. }) =
            (row.parse(1).ok_or_else(errors::unexpected_row)?, &self.identity);
        let uptime =
            Duration::from_micros(now_us).saturating_sub(Duration::from_secs(started.saturating_add(1)));
        let (server, keeps_commits) = (row.text(2).into(), row.is_true(3));
        let life = Life {
            server,
            run: started.to_string(),
            role_changes: *role_changes,
            has_lookalike: false,
            keeps_commits,
        };
        let stored = row.bytes(4).strip_prefix(b"=").map(Vec::from);
        // A replica may have lagged since before the first use, and a crash may have followed that at once.
        let forgot_ago = match stored {
            None if life.role_changes > 0 => Some(Duration::ZERO),
            None if !keeps_commits && self.has_table_of_earlier_run().await? => Some(uptime),
            _ => None,
        };
        Ok(Sighting { scope: Arc::default(), life, uptime: Some(uptime), now_us, stored, forgot_ago }.into())
    }

    async fn has_table_of_earlier_run(&mut self) -> Result<bool, Failure> {
        let older_table = format!(
            "SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() \
              AND table_name = 'turnlock_entries' AND UNIX_TIMESTAMP(create_time) <= {}",
            self.identity.started
        );
        Ok(!self.driver.rows(&[older_table]).await?.is_empty())
    }
}

#[async_trait]
impl Epochs for MySql {
    async fn sight(&mut self) -> Result<Arc<Sighting>, Failure> {
        let answer = self.driver.run(&[self.identity.sight()]).await?.pop();
        self.sighting(answer).await
    }

    async fn store_epoch(&mut self, write: &EpochWrite) -> Result<(), Failure> {
        let (epoch, least_ticket) = (statements::text(&write.epoch), write.least_ticket);
        let raise = format!("UPDATE turnlock_counters SET ticket = GREATEST(ticket, {least_ticket})");
        let request = match write.replaces.as_deref().map(Literal) {
            Some(old) => {
                let replace = format!(
                    "UPDATE turnlock_entries SET record = {epoch} WHERE name = '' AND record = {old}"
                );
                (least_ticket > 0).then_some(raise).into_iter().chain([replace]).collect()
            }
            // Under the row locks of the counters.
            None => {
                let insert = format!(
                    "INSERT INTO turnlock_entries (name, ticket, id, created_at, expires_at, record) \
                     SELECT '', {NOW_US}, '{}', {NOW}, '9999-01-01', {epoch} FROM DUAL \
                     WHERE NOT EXISTS (SELECT 1 FROM turnlock_entries WHERE name = '')",
                    uuid::Uuid::new_v4(),
                );
                vec![statements::begin(&[]), raise, insert, statements::commit(self.shared.idle_limit(), &[])]
            }
        };
        match self.driver.run(&request).await {
            Ok(_) => Ok(()),
            Err(failure) => Err(self.roll_back(failure).await),
        }
    }
}
