//! The statements that locking needs.
//!
//! Prepared statements cannot share a round trip, so values are written into the text, through [`Literal`].

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::backend::sql::{Block, Break, Read};
use crate::backend::{EntryId, Own, Update};
use crate::name::Name;

/// The size of one request, which stays under the smallest `max_allowed_packet` that we support.
pub(super) const MOST_BYTES: usize = 60_000;

/// How many ids one statement names.
pub(super) const MOST_IDS: usize = 500;

/// How long a statement waits for a row lock or a table lock. MySQL allows no less.
pub(super) const LOCK_WAIT: Duration = Duration::from_secs(1);

/// The time at which the statement began.
pub(super) const NOW: &str = "UTC_TIMESTAMP(6)";

/// The same in Unix microseconds.
pub(super) const NOW_US: &str = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))";

/// Servers that lack `SKIP LOCKED` read these as comments, and wait.
const UNLESS_LOCKED: &str = "FOR UPDATE /*!80001 SKIP LOCKED */ /*M!100600 SKIP LOCKED */";

/// Bytes that mean the same under every `sql_mode` and character set. Plain text stays legible in the
/// server's logs; anything else is hexadecimal.
pub(super) struct Literal<'a>(pub(super) &'a [u8]);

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

pub(super) fn text(text: &str) -> Literal<'_> {
    Literal(text.as_bytes())
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

fn id_list(items: impl IntoIterator<Item = impl Display>) -> String {
    list(items.into_iter().map(|item| text(&item.to_string()).to_string()))
}

fn limit(rows: Option<usize>) -> String {
    rows.map(|rows| format!(" LIMIT {rows}")).unwrap_or_default()
}

fn lease_end(lease: Duration) -> String {
    format!("{NOW} + INTERVAL {} MICROSECOND", lease.as_micros())
}

/// Puts a connection in a known state, whatever the server's defaults are.
pub(super) fn set_up(idle_limit: Duration) -> [String; 2] {
    let (lock_wait, idle) = (LOCK_WAIT.as_secs(), idle_limit.as_secs());
    let variables = format!(
        "SET NAMES utf8mb4, sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 1, \
           completion_type = 0, unique_checks = 1, sql_safe_updates = 0, sql_big_selects = 1, \
           sql_select_limit = 18446744073709551615, group_concat_max_len = 8192, wait_timeout = {idle}, \
           innodb_lock_wait_timeout = {lock_wait}, lock_wait_timeout = {lock_wait} \
           /*!50708 , max_execution_time = 0 */ /*M! , max_statement_time = 0 */"
    );
    [variables, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED".into()]
}

/// User locks are server-wide, but an id is unique across databases too.
fn user_lock(id: impl Display) -> String {
    text(&format!("turnlock:{id}")).to_string()
}

/// A clause for `SET` that makes these calls, and so saves them a statement of their own.
fn calling(calls: impl Iterator<Item = String>) -> String {
    let calls = list(calls);
    if calls.is_empty() { calls } else { format!(", @turnlock = CONCAT_WS('', {calls})") }
}

/// Begins a transaction. The short `wait_timeout` stays only if an error skips the commit. The user locks
/// come first, so that whoever sees an entry finds its user lock held.
pub(super) fn begin(user_locks: &[EntryId]) -> String {
    let calls = calling(user_locks.iter().map(|id| format!("GET_LOCK({}, 0)", user_lock(id))));
    format!("SET autocommit = 0, wait_timeout = 2, last_insert_id = 0{calls}")
}

/// Releases the user locks, and then commits.
pub(super) fn commit(idle_limit: Duration, user_locks: &[EntryId]) -> String {
    let calls = calling(user_locks.iter().map(|id| format!("RELEASE_LOCK({})", user_lock(id))));
    format!("SET autocommit = 1, wait_timeout = {}{calls}", idle_limit.as_secs())
}

/// The ticket that [`add`] gave to a lone entry.
pub(super) const NEW_TICKET: &str = "LAST_INSERT_ID()";

/// Adds entries of different names. Names that share a counter get the same ticket.
///
/// The counters stay locked until the commit, so every lower ticket of a name is visible to a later read. The
/// lease is set by the insert, and so starts after the wait for those locks. If a counter is missing, the
/// tickets are `NULL` and the insert fails.
pub(super) fn add(adds: &[Read<'_>], lease: Duration) -> Vec<String> {
    let slot = |own: &Own| Sha256::digest(own.name.as_bytes())[0];
    let slots: BTreeSet<_> = adds.iter().map(|add| slot(add.own)).collect();
    let (counters, chosen) = ("turnlock_counters FORCE INDEX (PRIMARY)", list(&slots));
    let next = format!("GREATEST(ticket + 1, {NOW_US})");
    let mut statements =
        vec![format!("UPDATE {counters} SET ticket = LAST_INSERT_ID({next}) WHERE slot IN ({chosen})")];
    if slots.len() > 1 {
        // One string of 20 digits for each ticket costs far less than a subquery for each entry.
        statements.push(format!(
            "SET @turnlock = IF(ROW_COUNT() = {}, (SELECT GROUP_CONCAT(LPAD(ticket, 20, '0') ORDER BY slot \
             SEPARATOR '') FROM {counters} WHERE slot IN ({chosen})), NULL)",
            slots.len()
        ));
    }
    let end = lease_end(lease);
    let rows = list(adds.iter().map(|Read { own, .. }| {
        let ticket = match slots.len() {
            1 => format!("NULLIF({NEW_TICKET}, 0)"),
            _ => format!("MID(@turnlock, {}, 20)", slots.range(..slot(own)).count() * 20 + 1),
        };
        format!("({}, {ticket}, '{}', {NOW}, {end}, {})", text(&own.name), own.id, text(&own.record.encode()))
    }));
    let mut insert = format!(
        "INSERT INTO turnlock_entries (name, ticket, id, created_at, expires_at, record) VALUES {rows}"
    );
    // Only when needed, since a binary log of statements warns of this clause.
    if adds.iter().any(|add| add.is_repeat) {
        insert += &format!(" ON DUPLICATE KEY UPDATE expires_at = GREATEST(expires_at, {end})");
    }
    statements.push(insert);
    statements
}

/// By id, which is known even when the outcome of the add is not.
///
/// A user lock that is released here wakes the next waiter before the commit. See [`await_removal`]. Its name is
/// taken from the row: given a constant, MySQL would release it before it has locked the row.
pub(super) fn remove_one(id: EntryId, releases_user_lock: bool) -> String {
    let release = releases_user_lock.then_some(" AND IFNULL(RELEASE_LOCK(CONCAT('turnlock:', id)), 0) >= 0");
    format!("DELETE FROM turnlock_entries WHERE id = '{id}'{}", release.unwrap_or_default())
}

/// Without the index the server may scan, and wait for other clients' rows.
fn by_ids(ids: impl IntoIterator<Item = impl Display>) -> String {
    format!("turnlock_entries FORCE INDEX (id) WHERE id IN ({})", id_list(ids))
}

/// The first statement gives the ids that exist.
pub(super) fn remove(ids: &[EntryId]) -> [String; 2] {
    [format!("SELECT id FROM {}", by_ids(ids)), delete(&ids.iter().map(EntryId::to_string).collect())]
}

/// A join, which looks each row up by itself. For a list of ids that names most of the table, a plain `DELETE` may scan
/// despite `FORCE INDEX`, and so wait for other clients' rows. The ids are in order, as a heartbeat locks them.
fn delete(ids: &BTreeSet<String>) -> String {
    let rows: Vec<_> = ids.iter().map(|id| format!("SELECT {} given", text(id))).collect();
    format!(
        "DELETE turnlock_entries FROM ({}) ids STRAIGHT_JOIN turnlock_entries FORCE INDEX (id) \
         ON id = CONVERT(given USING ascii) COLLATE ascii_bin",
        rows.join(" UNION ALL ")
    )
}

pub(super) fn mark_or_evict(it: &Break<'_>) -> String {
    let row = |name: &Name, ticket| format!("name = {} AND ticket = {ticket}", text(name));
    match *it {
        Break::Mark { name, ticket, record } => {
            let record = record.map(|it| format!(", record = {}", text(it))).unwrap_or_default();
            format!("UPDATE turnlock_entries SET broken = TRUE{record} WHERE {}", row(name, ticket))
        }
        Break::Evict { name, ticket, mark } => {
            let marked = mark.map(|it| format!(" AND broken AND INSTR(record, {}) > 0", text(it)));
            format!("DELETE FROM turnlock_entries WHERE {}{}", row(name, ticket), marked.unwrap_or_default())
        }
    }
}

/// Blocks on an entry's user lock, passes it on to any other waiter, and then waits for the row's lock.
/// InnoDB frees that once the removal is committed, which is before the log is synced.
pub(super) fn await_removal(Block { name, ticket, id, limit }: &Block<'_>) -> [String; 2] {
    let (lock, name) = (user_lock(id), text(name));
    [
        // Not `DO`, which on MariaDB turns a refusal into a warning.
        format!("SET @turnlock = GET_LOCK({lock}, {}) AND RELEASE_LOCK({lock})", limit.as_secs_f64()),
        format!(
            "SELECT 1 FROM turnlock_entries WHERE name = {name} AND ticket = {ticket} LOCK IN SHARE MODE"
        ),
    ]
}

/// The columns that follow the record, unless a sighting does.
const NAME_AND_MORE: &str =
    "name, @@global.read_only r, TIMESTAMPDIFF(MICROSECOND, created_at, UTC_TIMESTAMP(6)) a";

/// What [`super::queue`] reads.
fn entries(record: &str, last_columns: &str, rest: fmt::Arguments<'_>) -> String {
    format!(
        "SELECT ticket, id, broken, TIMESTAMPDIFF(MICROSECOND, {NOW}, expires_at) l, {record}, {last_columns} \
         FROM turnlock_entries FORCE INDEX (PRIMARY) WHERE {rest}"
    )
}

pub(super) fn ticket_of(id: EntryId) -> String {
    format!("(SELECT ticket FROM turnlock_entries WHERE id = '{id}')")
}

/// The reader's entry, whose `ticket` is SQL, and the nearest ones ahead of it. Each row ends with the `sighting`'s
/// columns, if any.
pub(super) fn queue_up_to(read: &Read<'_>, ticket: &str, sighting: Option<&str>) -> String {
    let (name, limit) = (text(&read.own.name), limit(read.rows_ahead().map(|rows| rows.saturating_add(1))));
    entries(
        "record",
        sighting.unwrap_or(NAME_AND_MORE),
        format_args!("name = {name} AND ticket <= {ticket} ORDER BY ticket DESC{limit}"),
    )
}

/// The first live entries of a queue.
pub(super) fn queue_head(name: &Name, rows: usize) -> String {
    entries(
        "record",
        NAME_AND_MORE,
        format_args!("name = {} AND expires_at > {NOW} ORDER BY ticket LIMIT {rows}", text(name)),
    )
}

/// Whole queues, except that the limit may cut one short and leave out those after it.
pub(super) fn queues<'a>(names: impl IntoIterator<Item = &'a Name>, rows: Option<usize>) -> String {
    let names = list(names.into_iter().map(|name| text(name)));
    entries("record", NAME_AND_MORE, format_args!("name IN ({names}) ORDER BY name, ticket{}", limit(rows)))
}

/// The entries of each name with those tickets, without their records.
pub(super) fn ranges<'a>(ranges: impl Iterator<Item = (&'a Name, RangeInclusive<u64>)>) -> String {
    let ranges = ranges.map(|(name, tickets)| {
        format!("name = {} AND ticket BETWEEN {} AND {}", text(name), tickets.start(), tickets.end())
    });
    entries("NULL", NAME_AND_MORE, format_args!("{}", ranges.collect::<Vec<_>>().join(" OR ")))
}

/// No UTF-8 has the byte 0xFF, so that ends the range.
pub(super) fn names(prefix: &str) -> String {
    let end = [prefix.as_bytes(), &[0xFF]].concat();
    let (start, end) = (text(prefix), Literal(&end));
    format!("SELECT DISTINCT name FROM turnlock_entries WHERE name >= {start} AND name < {end}")
}

/// `GREATEST`, since a statement that we gave up on may run after a later one.
pub(super) fn renew(ids: &BTreeSet<String>, lease: Duration) -> String {
    let (end, ids) = (lease_end(lease), id_list(ids));
    format!(
        "UPDATE turnlock_entries FORCE INDEX (id) SET expires_at = GREATEST(expires_at, {end}) WHERE id IN ({ids})"
    )
}

pub(super) fn publish(updates: &[Update]) -> String {
    let case = |update: &Update| format!("WHEN '{}' THEN {}", update.own.id, text(&update.record()));
    let cases = updates.iter().map(case).collect::<Vec<_>>().join(" ");
    let ids = id_list(updates.iter().map(|update| update.own.id));
    format!(
        "UPDATE turnlock_entries FORCE INDEX (id) SET record = CASE id {cases} END WHERE id IN ({ids}) AND NOT broken"
    )
}

pub(super) fn health(ids: &[EntryId]) -> String {
    format!("SELECT ticket, id, broken FROM {}", by_ids(ids))
}

/// Those of `ids` whose rows nobody has locked. Reading `broken` takes it beyond the index, to the row.
pub(super) fn unlocked(ids: &[impl Display]) -> String {
    format!("SELECT id, broken FROM {} {UNLESS_LOCKED}", by_ids(ids))
}

pub(super) fn expired_names(most: usize) -> String {
    format!("SELECT DISTINCT name FROM turnlock_entries WHERE expires_at <= {NOW} LIMIT {most}")
}

/// Finds expired rows, without locking as a `DELETE` that scanned would.
pub(super) fn expired(names: &[&[u8]]) -> String {
    let names = list(names.iter().map(|name| Literal(name)));
    format!(
        "SELECT id FROM turnlock_entries WHERE name IN ({names}) AND expires_at <= {NOW} LIMIT {MOST_IDS}"
    )
}

pub(super) fn delete_expired(ids: &BTreeSet<String>) -> String {
    format!("{} WHERE expires_at <= {NOW}", delete(ids))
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
