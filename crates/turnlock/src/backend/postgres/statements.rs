//! Every statement that reads or writes entries, and how values get into one.

use std::fmt::{Display, Write};
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::backend::Fault;
use crate::mode::Mode;

/// How long a statement waits for a lock: the `lock_timeout` below.
pub(super) const LOCK_WAIT: Duration = Duration::from_secs(1);

/// Names that one transaction locks. It is the default of `max_locks_per_transaction`.
pub(super) const MOST_NAMES: usize = 64;

/// What the statements rely on, whatever the server's or the role's defaults are.
const SETTINGS: &[(&str, &str)] = &[
    ("statement_timeout", "30s"),
    ("lock_timeout", "1s"),
    // So that no function or operator of another schema stands in for a built-in one.
    ("search_path", "pg_catalog, pg_temp"),
    // A policy that would hide rows is then an error.
    ("row_security", "off"),
    // For the warning that a commit has not reached the standby.
    ("client_min_messages", "warning"),
    // The statistics of a table that is nearly empty, but may be full of dead rows, mislead the planner.
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("jit", "off"),
];

/// One statement for all of [`SETTINGS`], which last for one transaction if `is_local`.
fn settings(is_local: bool) -> String {
    let calls = SETTINGS
        .iter()
        .map(|(name, value)| format!("pg_catalog.set_config('{name}', '{value}', {is_local})"));
    format!("SELECT {}", calls.collect::<Vec<_>>().join(", "))
}

/// At a stricter level, a transaction would not see what was committed while it waited for a name's lock.
const ISOLATION: &str = "TRANSACTION ISOLATION LEVEL READ COMMITTED";

/// Starts a transaction that cannot rely on the connection's settings.
pub(super) fn preamble() -> Vec<String> {
    vec![format!("SET {ISOLATION}"), settings(true)]
}

/// Spares a connection without a pooler every [`preamble`], and sets what only such a connection can.
pub(super) fn session_settings(lease: Duration) -> Vec<String> {
    let frozen_limit = lease.max(Duration::from_secs(10)).as_millis();
    vec![
        format!("SET SESSION CHARACTERISTICS AS {ISOLATION}"),
        settings(false),
        "SET plan_cache_mode = force_generic_plan".into(),
        // Ends a transaction whose long answer a frozen client does not read.
        format!("SELECT set_config('tcp_user_timeout', '{frozen_limit}', false)"),
        // Older servers lack these.
        "SELECT set_config(name, '0', false) FROM unnest('{idle_session_timeout,transaction_timeout}'::text[]) name \
         WHERE current_setting(name, true) IS NOT NULL"
            .into(),
    ]
}

pub(super) const UNLOCK_ALL: &str = "SELECT pg_advisory_unlock_all()";

pub(super) struct Statement {
    name: &'static str,
    /// With `$1` to `$9` for values, and `{entries}` and `{tickets}` for the table and the sequence.
    text: &'static str,
}

/// `$1` is `on` or `off`. It takes the locks `$2` in their order. Before or after those, it shares the lock `$5`, if any.
/// It tries the entry locks `$3`, and lists those that another connection has. It hands the entry locks `$4` over from the
/// session to the transaction, so that their waiters wake once its removals can be seen.
macro_rules! begin {
    () => {
        "SELECT current_setting('transaction_read_only') = 'on', pg_is_in_recovery(), \
           current_setting('synchronous_standby_names') <> '', set_config('synchronous_commit', $1::text, true), \
           concat(pg_advisory_xact_lock_shared($5::int8)) || \
           array_to_string(ARRAY(SELECT concat(pg_advisory_xact_lock(name), \
               CASE WHEN NOT pg_try_advisory_lock(taken) THEN taken END, \
               CASE WHEN NOT pg_try_advisory_xact_lock(released) THEN '' WHEN pg_advisory_unlock(released) THEN '' END) \
             FROM (SELECT unnest($2::int8[]) name, unnest($3::int8[]) taken, unnest($4::int8[]) released) keys), ' ')"
    };
}

pub(super) const BEGIN: Statement = Statement { name: "turnlock_begin", text: begin!() };

/// Also gives the time, whether commits are synced, and the epoch. The dot tells an empty epoch from none.
pub(super) const BEGIN_AND_SIGHT: Statement = Statement {
    name: "turnlock_begin_and_sight",
    text: concat!(
        begin!(),
        ", (date_part('epoch', statement_timestamp()) * 1e6)::int8, current_setting('fsync') = 'on', \
         (SELECT encode(record, 'hex') || '.' FROM {entries} WHERE name = '' ORDER BY ticket DESC LIMIT 1)"
    ),
};

/// Tells who the server is, which cannot change for as long as one server process of a primary lives.
///
/// The timeline is that of the log's current file, since the checkpoint's lags after a promotion. A standby has no
/// such file. Nor has Aurora, whose instances share their storage and lose no commit in a failover.
pub(super) const IDENTIFY: &str = "\
    SELECT (date_part('epoch', pg_postmaster_start_time()) * 1e6)::int8, (pg_control_system()).system_identifier, \
      CASE WHEN NOT pg_is_in_recovery() AND to_regproc('aurora_version') IS NULL \
        THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END, \
      current_setting('neon.timeline_id', true), \
      CASE WHEN to_regproc('aurora_version') IS NULL THEN pg_last_wal_replay_lsn() IS NOT NULL END";

/// Takes an epoch, under the empty name's lock.
pub(super) const INSERT_EPOCH: Statement = Statement {
    name: "turnlock_insert_epoch",
    text: "INSERT INTO {entries} (name, ticket, id, sharing, created_at, expires_at, record) \
           SELECT '', (date_part('epoch', now()) * 1e6)::int8, gen_random_uuid(), 0, now(), 'infinity', $1::bytea \
           WHERE NOT EXISTS (SELECT FROM {entries} WHERE name = '')",
};

/// Takes an epoch, and the one that it replaces.
pub(super) const REPLACE_EPOCH: Statement = Statement {
    name: "turnlock_replace_epoch",
    text: "UPDATE {entries} SET record = $1::bytea WHERE name = '' AND record = $2::bytea",
};

/// Takes a ticket, under the empty name's lock. It leaves a small gap alone, for the reason given at [`ADD`].
pub(super) const RAISE_TICKETS: Statement = Statement {
    name: "turnlock_raise_tickets",
    text: "SELECT CASE WHEN nextval('{tickets}') < $1::int8 - 100000 THEN setval('{tickets}', $1::int8) END",
};

/// The entries behind the deleted row `gone`.
macro_rules! behind {
    () => {
        "FROM {entries} WHERE name = gone.name AND ticket > gone.ticket"
    };
}

/// The waiters that `gone` may have kept out by its mode. The first one behind it sets how many: one if that is exclusive, any
/// number of readers, or a semaphore's permits and its first waiter, which is the one to notice when a holder expires. None lies
/// beyond the next entry that is exclusive or has `gone`'s own mode, since that keeps the rest out too.
macro_rules! kept_out {
    () => {
        concat!(
            "(SELECT channel, id ",
            behind!(),
            " AND (sharing = 0 OR sharing <> gone.sharing) AND ticket <= coalesce((SELECT ticket ",
            behind!(),
            " AND sharing IN (0, gone.sharing) ORDER BY ticket LIMIT 1), 9223372036854775807) ORDER BY ticket \
               LIMIT coalesce((SELECT CASE sharing WHEN -1 THEN 9223372036854775807 \
                 ELSE least(greatest(sharing, 0), 4294967295) + 1 END ",
            behind!(),
            " ORDER BY ticket LIMIT 1), 0))"
        )
    };
}

/// Notifies those of the `$waiters` that listen, and counts them.
macro_rules! notifying {
    ($waiters:expr) => {
        concat!(
            "cardinality(ARRAY(SELECT pg_notify(channel, id::text) IS NULL FROM (",
            $waiters,
            ") waiters WHERE octet_length(channel) BETWEEN 1 AND 63))"
        )
    };
}

/// Deletes rows, and notifies the waiters that they may have let in. `$answer` selects from each row's `id` and its count of
/// `notified`.
///
/// First come those that were kept out. Then, once for each semaphore, come as many of the entries beyond its permits as the
/// name has lost rows, and one more. That one is its first waiter now.
macro_rules! deleting {
    ($answer:literal, $condition:expr) => {
        concat!(
            "WITH gone AS (DELETE FROM {entries} WHERE ",
            $condition,
            " RETURNING name, ticket, id, sharing) SELECT ",
            $answer,
            " FROM (SELECT id, ",
            notifying!(concat!(
                kept_out!(),
                " UNION ALL SELECT channel, id FROM ( \
                   SELECT channel, id, ticket FROM {entries} WHERE name = gone.name AND NOT EXISTS ( \
                     SELECT FROM gone earlier \
                     WHERE earlier.name = gone.name AND earlier.sharing = gone.sharing AND earlier.ticket < gone.ticket) \
                   ORDER BY ticket OFFSET greatest(gone.sharing, 0) LIMIT CASE WHEN gone.sharing > 0 \
                     THEN (SELECT count(*) + 1 FROM gone other WHERE other.name = gone.name) ELSE 0 END) beyond \
                 WHERE ticket > gone.ticket"
            )),
            " notified FROM gone) deleted"
        )
    };
}

/// It waits for no row that is locked, since the other names of its transaction would wait too.
macro_rules! unlocked_ids {
    () => {
        "id = ANY(ARRAY(SELECT id FROM {entries} WHERE id = ANY($1::uuid[]) FOR UPDATE SKIP LOCKED))"
    };
}

/// Takes ids.
pub(super) const REMOVE_PERMITS: Statement =
    Statement { name: "turnlock_remove_permits", text: deleting!("id, notified", unlocked_ids!()) };

/// The same where none is a permit. The server spends time on each part of a statement, even on one that never runs.
pub(super) const REMOVE: Statement = Statement {
    name: "turnlock_remove",
    text: concat!(
        "DELETE FROM {entries} gone WHERE ",
        unlocked_ids!(),
        " RETURNING id, ",
        notifying!(kept_out!())
    ),
};

/// Takes a name, a ticket, and the text of a mark that the entry must bear, or `NULL`.
pub(super) const EVICT: Statement = Statement {
    name: "turnlock_evict",
    text: deleting!(
        "notified",
        "name = $1::bytea AND ticket = $2::int8 AND ($3::bytea IS NULL OR broken AND position($3::bytea IN record) > 0)"
    ),
};

/// Takes names, and counts the rows. It waits for no row that is locked.
pub(super) const DELETE_EXPIRED: Statement = Statement {
    name: "turnlock_delete_expired",
    text: deleting!(
        "count(*), sum(notified)",
        "id = ANY(ARRAY(SELECT id FROM {entries} WHERE name = ANY($1::bytea[]) \
           AND expires_at <= clock_timestamp() FOR UPDATE SKIP LOCKED))"
    ),
};

/// Takes a name, a ticket, and a new record or `NULL`. It tells the entry's owner if that waits.
pub(super) const MARK: Statement = Statement {
    name: "turnlock_mark",
    text: "UPDATE {entries} SET broken = true, record = coalesce($3::bytea, record) \
           WHERE name = $1::bytea AND ticket = $2::int8 \
           RETURNING CASE WHEN octet_length(channel) BETWEEN 1 AND 63 THEN pg_notify(channel, id::text) END",
};

/// The columns that an entry's row begins with. The time is clamped, since `infinity` cannot be subtracted.
macro_rules! entry {
    () => {
        "ticket, id, broken, \
         (date_part('epoch', least(greatest(expires_at, 'epoch'), '3000-01-01') - clock_timestamp()) * 1e6)::int8, sharing"
    };
}

/// The columns of the entry `own`, and then one text with the entries ahead of it: commas between entries, and spaces between
/// their columns. A join would give a row for each, but its plan takes the server longer to start.
///
/// For each of the ids `$1`, `$2` has the lowest ticket to read, and `$3` the most entries ahead. A lowest ticket above the
/// entry's own is from before a reset of the sequence, and does not count.
macro_rules! queue {
    () => {
        concat!(
            entry!(),
            ", array_to_string(ARRAY(SELECT concat_ws(' ', ",
            entry!(),
            ") FROM {entries} WHERE name = own.name AND ticket < own.ticket \
                 AND ticket >= CASE WHEN ($2::int8[])[array_position($1::uuid[], own.id)] <= own.ticket \
                   THEN ($2::int8[])[array_position($1::uuid[], own.id)] ELSE 0 END \
               ORDER BY ticket DESC LIMIT ($3::int8[])[array_position($1::uuid[], own.id)]), ',')"
        )
    };
}

/// Takes and gives what [`READ`] does. Then it takes names, sharings and records, the channel, the lease, and the key of
/// the empty name's lock. If there is only one record, all entries get that.
///
/// First it moves the sequence up to the clock's microseconds, if that is 100 ms behind. So tickets rise after a restore,
/// by the clock, and after the clock steps back, by the sequence. `setval` could move it back. So one transaction at a
/// time may call it, under that lock, and only across a gap that the others cannot close meanwhile: they would see the
/// gap too, and wait here. The lock's `WHEN` is never true. It only makes the lock come before the second check.
///
/// A ticket exceeds those of its queue even if somebody has reset the sequence. A repeated add writes its row
/// again, so that its commit waits for the disk and the standby as the first one should have.
///
/// `ON CONFLICT` also makes it fail during a restore, while the table may still lack its holders' rows: the keys come last.
pub(super) const ADD: Statement = Statement {
    name: "turnlock_add",
    text: concat!(
        "INSERT INTO {entries} AS own (name, ticket, id, sharing, channel, created_at, expires_at, record) \
         SELECT name, coalesce((SELECT ticket + 1 FROM {entries} WHERE name = new.name AND ticket >= new.ticket \
             ORDER BY ticket DESC LIMIT 1), ticket), \
           id, sharing, $7::text, clock_timestamp(), clock_timestamp() + $8::interval, coalesce(record, ($6::bytea[])[1]) \
         FROM (SELECT unnest($1::uuid[]) id, unnest($4::bytea[]) name, unnest($5::int8[]) sharing, unnest($6::bytea[]) record, \
           CASE WHEN nextval('{tickets}') >= date_part('epoch', clock_timestamp()) * 1e6 - 1e5 THEN nextval('{tickets}') \
             WHEN pg_advisory_xact_lock($9::int8) IS NULL THEN NULL \
             WHEN nextval('{tickets}') >= date_part('epoch', statement_timestamp()) * 1e6 - 1e5 THEN nextval('{tickets}') \
             ELSE setval('{tickets}', (date_part('epoch', statement_timestamp()) * 1e6)::int8) END ticket) new \
         ON CONFLICT (id) DO UPDATE \
           SET expires_at = clock_timestamp() + $8::interval, channel = coalesce($7::text, own.channel) \
           WHERE own.expires_at > clock_timestamp() \
         RETURNING ",
        queue!()
    ),
};

/// Takes ids, and for each the lowest ticket and the most rows ahead.
pub(super) const READ: Statement = Statement {
    name: "turnlock_read",
    text: concat!("SELECT ", queue!(), " FROM {entries} own WHERE id = ANY($1::uuid[])"),
};

/// Takes ids. It is the least write that makes a commit wait for the standby, and it holds up no heartbeat. Gives those
/// that it did not touch, as their rows are gone or locked.
pub(super) const TOUCH: Statement = Statement {
    name: "turnlock_touch",
    text: "SELECT unnest($1::uuid[]) \
           EXCEPT SELECT id FROM (SELECT id FROM {entries} WHERE id = ANY($1::uuid[]) FOR KEY SHARE SKIP LOCKED) touched",
};

/// Takes ids and the lease. It waits for no row that is locked.
pub(super) const RENEW: Statement = Statement {
    name: "turnlock_renew",
    text: "UPDATE {entries} SET expires_at = clock_timestamp() + $2::interval \
           WHERE id = ANY(ARRAY(SELECT id FROM {entries} WHERE id = ANY($1::uuid[]) \
             AND expires_at > clock_timestamp() FOR NO KEY UPDATE SKIP LOCKED)) \
           RETURNING ticket, id, broken",
};

/// Takes ids, and a record for each. It waits for no row that is locked.
pub(super) const PUBLISH: Statement = Statement {
    name: "turnlock_publish",
    text: "UPDATE {entries} SET record = ($2::bytea[])[array_position($1::uuid[], id)] \
           WHERE id = ANY(ARRAY(SELECT id FROM {entries} WHERE id = ANY($1::uuid[]) \
             AND NOT broken FOR NO KEY UPDATE SKIP LOCKED))",
};

/// Takes ids. Gives the columns of [`RENEW`], and whether the entry is alive.
pub(super) const FIND: Statement = Statement {
    name: "turnlock_find",
    text: "SELECT ticket, id, broken, expires_at > clock_timestamp() FROM {entries} WHERE id = ANY($1::uuid[])",
};

/// Takes a name and the most rows. Gives each entry with its age and its record.
pub(super) const INSPECT: Statement = Statement {
    name: "turnlock_inspect",
    text: concat!(
        "SELECT ",
        entry!(),
        ", (date_part('epoch', clock_timestamp() - least(greatest(created_at, 'epoch'), now())) * 1e6)::int8, \
           encode(record, 'hex') \
         FROM {entries} WHERE name = $1::bytea AND expires_at > clock_timestamp() ORDER BY ticket LIMIT $2::int8"
    ),
};

/// Takes a prefix. No name has the byte 255, which is not UTF-8.
pub(super) const NAMES: Statement = Statement {
    name: "turnlock_names",
    text: "SELECT encode(name, 'hex') FROM {entries} \
           WHERE name >= $1::bytea AND name < $1::bytea || decode('ff', 'hex') GROUP BY name",
};

/// Takes the most names.
pub(super) const EXPIRED_NAMES: Statement = Statement {
    name: "turnlock_expired_names",
    text: "SELECT encode(name, 'hex') FROM {entries} WHERE expires_at <= clock_timestamp() \
           GROUP BY name LIMIT $1::int8",
};

/// Those that take longer to plan than to run, and are run often.
const PREPARED: [&Statement; 8] =
    [&BEGIN, &BEGIN_AND_SIGHT, &REMOVE, &REMOVE_PERMITS, &ADD, &READ, &TOUCH, &RENEW];

/// Where the tables and the sequence are.
#[derive(Clone)]
pub(super) struct Schema {
    /// It has no character that would need escaping in quotes.
    pub(super) name: String,
    pub(super) entries: String,
    pub(super) tickets: String,
    pub(super) jobs: String,
}

impl Schema {
    pub(super) fn new(name: &str) -> Result<Self, Fault> {
        if !(1..=63).contains(&name.len()) || !name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) {
            return Err(Fault::Invalid(
                "name one schema, in at most 63 bytes of letters, digits, '_' and '-'".into(),
            ));
        }
        Ok(Self {
            name: name.into(),
            entries: format!("\"{name}\".turnlock_entries"),
            tickets: format!("\"{name}\".turnlock_tickets"),
            jobs: format!("\"{name}\".turnlock_jobs"),
        })
    }

    pub(super) fn qualify(&self, text: &str) -> String {
        text.replace("{entries}", &self.entries)
            .replace("{tickets}", &self.tickets)
            .replace("{jobs}", &self.jobs)
    }

    pub(super) fn preparations(&self) -> impl Iterator<Item = String> {
        PREPARED.iter().map(|it| format!("PREPARE {} AS {}", it.name, self.qualify(it.text)))
    }

    /// `values` are SQL. `has_prepared` if the connection has run [`Schema::preparations`].
    pub(super) fn call(&self, statement: &Statement, values: &[String], has_prepared: bool) -> String {
        if has_prepared && PREPARED.iter().any(|prepared| prepared.name == statement.name) {
            return format!("EXECUTE {}({})", statement.name, values.join(","));
        }
        let text = self.qualify(statement.text);
        let mut pieces = text.split('$');
        let start = pieces.next().unwrap_or_default().to_owned();
        pieces
            .fold(start, |call, piece| call + &values[usize::from(piece.as_bytes()[0] - b'1')] + &piece[1..])
    }
}

/// For what has only letters, digits and the like, such as numbers and ids.
pub(super) fn array<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut text = String::from("E'{");
    for (at, item) in items.into_iter().enumerate() {
        let _ = write!(text, "{}{item}", if at == 0 { "" } else { "," });
    }
    text + "}'"
}

/// `E'…'` means the same under every setting.
pub(super) fn bytes(value: impl AsRef<[u8]>) -> String {
    format!("E'{}'", encode(value.as_ref(), r"\\x"))
}

pub(super) fn bytes_array(values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    array(values.into_iter().map(|value| format!("\"{}\"", encode(value.as_ref(), r"\\\\x"))))
}

/// Users' text travels as hexadecimal after `start`, unless it is plain enough to be readable in the server's log.
fn encode(bytes: &[u8], start: &str) -> String {
    if bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/_-.".contains(byte)) {
        return String::from_utf8_lossy(bytes).into();
    }
    let digit = |value: u8| char::from(b"0123456789abcdef"[usize::from(value)]);
    start.chars().chain(bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)])).collect()
}

pub(super) fn interval(time: Duration) -> String {
    format!("'{}.{:06} seconds'", time.as_secs(), time.subsec_micros())
}

/// No row has the ticket 0.
pub(super) fn ticket(ticket: u64) -> String {
    format!("'{}'", i64::try_from(ticket).unwrap_or(0))
}

/// For `LIMIT`.
pub(super) fn most(rows: Option<usize>) -> i64 {
    rows.and_then(|rows| rows.try_into().ok()).unwrap_or(i64::MAX)
}

/// The key of a name's advisory lock. The empty name's guards the sequence, the epoch and the creation of the table.
pub(super) fn lock_key(name: &[u8]) -> i64 {
    let digest = Sha256::new().chain_update("turnlock:").chain_update(name).finalize();
    digest[..8].iter().fold(0, |key, &byte| key << 8 | i64::from(byte))
}

/// The column `sharing`.
pub(super) fn sharing(mode: Mode) -> i64 {
    if mode == Mode::Shared { -1 } else { mode.permits().map_or(0, i64::from) }
}

/// What cannot be understood excludes everybody.
pub(super) fn mode(sharing: Option<i64>) -> Mode {
    match sharing {
        Some(-1) => Mode::Shared,
        Some(permits @ 1..) => permits.try_into().map_or(Mode::Exclusive, Mode::Permit),
        _ => Mode::Exclusive,
    }
}
