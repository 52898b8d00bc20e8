//! The statements. Each function returns one batch that is safe to repeat.
//!
//! Prepared statements cannot be batched, so values are written into the text, always through [`Literal`].

use std::fmt::{self, Display};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::settings::Settings;
use crate::backend::EntryId;
use crate::name::Name;

/// How many ids one statement names. Keeps a batch under 64 KB, and its row locks brief.
pub(super) const CHUNK: usize = 500;

/// How many seconds the server waits for a client whose add has failed halfway, and so holds a row lock.
const STRANDED_SECONDS: u32 = 2;

/// The time at which the statement began.
const NOW: &str = "UTC_TIMESTAMP(6)";

/// What [`super::row::Entry`] reads.
const ENTRY: &str = "SELECT ticket, id, broken, TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), expires_at), \
                     TIMESTAMPDIFF(MICROSECOND, created_at, UTC_TIMESTAMP(6)), record \
                     FROM turnlock_entries FORCE INDEX (PRIMARY)";

/// InnoDB refuses to write at `READ COMMITTED` when the binary log holds statements. The stricter level only
/// adds gap locks: no transaction here reads a snapshot.
pub(super) const ALLOW_STATEMENT_LOG: &str = "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ";

/// Needs every right that locking does, and changes nothing.
pub(super) const TRY_RIGHTS: &str = "\
    INSERT INTO turnlock_counters SELECT * FROM turnlock_counters WHERE FALSE;\
    UPDATE turnlock_counters SET ticket = ticket WHERE FALSE;\
    INSERT INTO turnlock_entries SELECT * FROM turnlock_entries WHERE FALSE;\
    UPDATE turnlock_entries SET ticket = ticket WHERE FALSE;\
    DELETE FROM turnlock_entries WHERE FALSE";

pub(super) const PING: &str = "DO 0";

/// Bytes that mean the same under every `sql_mode` and character set. Plain text stays legible in the
/// server's logs; anything else is hexadecimal.
struct Literal<'a>(&'a [u8]);

impl Display for Literal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'\'' | b'\\');
        match str::from_utf8(self.0) {
            Ok(text) if text.bytes().all(is_plain) => write!(f, "'{text}'"),
            _ => {
                f.write_str("X'")?;
                self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))?;
                f.write_str("'")
            }
        }
    }
}

fn text(text: &str) -> Literal<'_> {
    Literal(text.as_bytes())
}

fn list(ids: &[impl Display]) -> String {
    ids.iter().map(|id| text(&id.to_string()).to_string()).collect::<Vec<_>>().join(",")
}

fn limit(rows: Option<usize>) -> String {
    rows.map(|rows| format!(" LIMIT {rows}")).unwrap_or_default()
}

fn lease_end(lease: Duration) -> String {
    format!("{NOW} + INTERVAL {} MICROSECOND", lease.as_micros())
}

/// The server ends a statement that waits `lock_wait` for a lock, so those that we gave up on do not pile up.
/// It closes a connection that is quiet for `idle`, which frees whatever a vanished client left there.
pub(super) fn set_up_session(lock_wait: Duration, idle: Duration) -> String {
    let (lock_wait, idle) = (lock_wait.as_secs() + 1, idle.as_secs());
    format!(
        "SET NAMES utf8mb4, sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 1, \
           completion_type = 0, unique_checks = 1, sql_safe_updates = 0, sql_big_selects = 1, \
           sql_select_limit = 18446744073709551615, wait_timeout = {idle}, \
           innodb_lock_wait_timeout = {lock_wait}, lock_wait_timeout = {lock_wait} \
           /*!50708 , max_execution_time = 0 */ /*M! , max_statement_time = 0 */;\
         SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"
    )
}

/// Adds an entry, or renews it if it exists, and then reads as [`queue_up_to`] does.
///
/// The counter's row stays locked until the commit, so every lower ticket of this name is visible to the
/// read. `LAST_INSERT_ID` carries the ticket along. The lease is set by the second insert, and so starts
/// after the wait for that lock.
///
/// Turning `autocommit` off begins the transaction and turning it on commits it. That way the short
/// `wait_timeout`, which stays only if an error skips the commit, costs no statement of its own.
pub(super) fn add(
    name: &Name,
    id: EntryId,
    record: &str,
    settings: &Settings,
    rows: Option<usize>,
) -> String {
    let slot = Sha256::digest(name.as_bytes())[0];
    let clock = format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {NOW})");
    let read = queue_up_to(name, "LAST_INSERT_ID()", rows);
    let (name, record, end) = (text(name), text(record), lease_end(settings.lease));
    let idle = settings.idle_limit().as_secs();
    format!(
        "SET autocommit = 0, wait_timeout = {STRANDED_SECONDS};\
         INSERT INTO turnlock_counters (slot, ticket) VALUES ({slot}, LAST_INSERT_ID({clock})) \
           ON DUPLICATE KEY UPDATE ticket = LAST_INSERT_ID(GREATEST(ticket + 1, {clock}));\
         INSERT INTO turnlock_entries (name, ticket, id, created_at, expires_at, record) \
           VALUES ({name}, LAST_INSERT_ID(), '{id}', {NOW}, {end}, {record}) \
           ON DUPLICATE KEY UPDATE ticket = LAST_INSERT_ID(ticket), expires_at = GREATEST(expires_at, {end});\
         SET autocommit = 1, wait_timeout = {idle};{read}"
    )
}

/// The entry with `ticket` and those ahead of it, nearest first.
pub(super) fn queue_up_to(name: &Name, ticket: impl Display, rows: Option<usize>) -> String {
    format!("{ENTRY} WHERE name = {} AND ticket <= {ticket} ORDER BY ticket DESC{}", text(name), limit(rows))
}

/// A queue from its head.
pub(super) fn queue(name: &Name, rows: Option<usize>) -> String {
    format!("{ENTRY} WHERE name = {} ORDER BY ticket{}", text(name), limit(rows))
}

/// No UTF-8 has the byte 0xFF, so that ends the range.
pub(super) fn names(prefix: &str) -> String {
    let end = [prefix.as_bytes(), &[0xFF]].concat();
    let (start, end) = (text(prefix), Literal(&end));
    format!("SELECT DISTINCT name FROM turnlock_entries WHERE name >= {start} AND name < {end}")
}

/// `GREATEST`, since a statement that we gave up on may run after a later one.
pub(super) fn renew(ids: &[EntryId], lease: Duration) -> String {
    let (end, ids) = (lease_end(lease), list(ids));
    format!(
        "UPDATE turnlock_entries FORCE INDEX (id) SET expires_at = GREATEST(expires_at, {end}) \
         WHERE id IN ({ids})"
    )
}

/// What [`super::row::Pulse`] reads.
pub(super) fn pulses(ids: &[impl Display]) -> String {
    let ids = list(ids);
    format!(
        "SELECT ticket, id, broken, expires_at <= {NOW} FROM turnlock_entries FORCE INDEX (id) \
         WHERE id IN ({ids})"
    )
}

pub(super) const IS_READ_ONLY: &str = "SELECT @@global.read_only";

/// By id, which is known even when the outcome of the add is not.
pub(super) fn remove(name: &Name, id: EntryId) -> String {
    format!("DELETE FROM turnlock_entries WHERE id = '{id}' AND name = {}", text(name))
}

pub(super) fn mark_broken(name: &Name, ticket: u64) -> String {
    format!("UPDATE turnlock_entries SET broken = TRUE WHERE name = {} AND ticket = {ticket}", text(name))
}

pub(super) fn evict(name: &Name, ticket: u64) -> String {
    format!("DELETE FROM turnlock_entries WHERE name = {} AND ticket = {ticket}", text(name))
}

/// Deletes all the expired entries of a name. It waits for a heartbeat that is under way, and sees its result.
pub(super) fn reap(name: &Name) -> String {
    format!("DELETE FROM turnlock_entries WHERE name = {} AND expires_at <= {NOW}", text(name))
}

/// Finds dead rows of any name without locking the table, as a `DELETE` that scanned it would.
pub(super) fn find_expired() -> String {
    format!("SELECT id FROM turnlock_entries WHERE expires_at <= {NOW} LIMIT {CHUNK}")
}

pub(super) fn sweep(ids: &[String]) -> String {
    let ids = list(ids);
    format!(
        "DELETE turnlock_entries FROM turnlock_entries FORCE INDEX (id) \
         WHERE id IN ({ids}) AND expires_at <= {NOW}"
    )
}

/// User locks are server-wide, but an id is unique across databases too.
fn bell(id: impl Display) -> String {
    text(&format!("turnlock:{id}")).to_string()
}

/// User locks count, so a batch that is repeated after a deadlock must not take it twice.
pub(super) fn hold_bell(id: EntryId) -> String {
    format!("DO IS_FREE_LOCK({0}) AND GET_LOCK({0}, 0)", bell(id))
}

pub(super) fn ring_bell(id: EntryId) -> String {
    format!("DO RELEASE_LOCK({})", bell(id))
}

/// One row: whether the bell rang in time. It is passed on at once, since others may listen to it too.
pub(super) fn await_bell(id: &str, limit: Duration) -> String {
    let bell = bell(id);
    format!("SELECT GET_LOCK({bell}, {}), RELEASE_LOCK({bell})", limit.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_literal_quotes_only_what_every_sql_mode_reads_alike() {
        for (given, written) in [
            ("stock/42 \"%_;", "'stock/42 \"%_;'"),
            ("a'", "X'6127'"),
            ("a\\", "X'615c'"),
            ("\n", "X'0a'"),
            ("é", "X'c3a9'"),
        ] {
            assert_eq!(text(given).to_string(), written);
        }
    }
}
