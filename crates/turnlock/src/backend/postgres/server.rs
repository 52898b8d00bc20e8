//! Whether a server is fit for locks, and what an operator should know.

use std::time::Duration;

use super::storage::{PUBLIC, Survey};
use super::transaction::Transaction;
use super::{Postgres, errors};
use crate::backend::Room;
use crate::backend::findings::Checks;
use crate::backend::sql::{Class, Failure, Row, check_connections};
use crate::config::Verify;

/// Needs no right. A logical subscriber is among the replicas, but nobody fails over to one.
const EXAMINE: &str = "\
    SELECT current_setting('server_version'), current_setting('fsync') = 'on', \
      (SELECT count(*) FROM pg_stat_replication WHERE NOT EXISTS ( \
        SELECT FROM pg_replication_slots WHERE active_pid = pid AND slot_type = 'logical')), \
      (SELECT sum(numbackends) FROM pg_stat_database), current_setting('max_connections')";

/// Who has rights on the tables without being an account's own role: everybody, or a role that a gateway such as
/// PostgREST switches to for its visitors.
const STRANGERS: &str = "\
    SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END FROM pg_class, aclexplode(relacl) \
    WHERE relnamespace = to_regnamespace('\"{schema}\"') AND relname IN ('turnlock_entries', 'turnlock_jobs') \
      AND grantee <> relowner AND CASE grantee WHEN 0 THEN true ELSE EXISTS (SELECT FROM pg_roles gateway \
        WHERE rolcanlogin AND pg_has_role(gateway.oid, grantee, 'MEMBER') AND NOT pg_has_role(gateway.oid, grantee, 'USAGE')) END \
    ORDER BY 1";

/// The connections in use and their limit: the server's, the role's and the database's. No limit is -1.
///
/// `pg_stat_activity` would cost far more, as it searches all server processes for each of its rows.
const CONNECTIONS: &str = "\
    SELECT count(*), current_setting('max_connections')::int \
        - current_setting('superuser_reserved_connections')::int \
        - coalesce(current_setting('reserved_connections', true)::int, 0), \
      count(*) FILTER (WHERE pg_stat_get_backend_userid(id) = account.oid), max(rolconnlimit), \
      count(*) FILTER (WHERE pg_stat_get_backend_dbid(id) = db.oid), max(datconnlimit) \
    FROM pg_roles account, pg_database db, pg_stat_get_backend_idset() id \
    WHERE rolname = session_user AND datname = current_database() AND pg_stat_get_backend_dbid(id) <> 0";

/// Once a login has failed, a stock PgBouncer tries no other for 15 s. Those must fit between a heartbeat, a twelfth of
/// the lease after the last, and the loss at two thirds.
const LEASE_FOR_POOLER: Duration = Duration::from_secs(30);

/// A server that is fit for locks.
pub(super) struct Server {
    pub(super) process_id: Option<i32>,
    pub(super) has_standby: bool,
    /// Whether the account may run `DO`.
    pub(super) has_plpgsql: bool,
}

impl Server {
    pub(super) const SURVEY: &str = "\
        SELECT pg_backend_pid(), current_setting('server_version_num'), current_setting('transaction_read_only') = 'on', \
          pg_is_in_recovery(), current_setting('synchronous_standby_names') <> '', \
          (SELECT has_language_privilege(oid, 'USAGE') FROM pg_language WHERE lanname = 'plpgsql')";

    pub(super) fn new(survey: Option<Row>) -> Result<Self, Failure> {
        let row = survey.ok_or_else(errors::unexpected)?;
        if row.parse(1) < Some(130_000) {
            Err(Failure::new(Class::Lasting, "the server is too old; use PostgreSQL 13 or later"))
        } else if row.is_true(2) {
            Err(errors::read_only(row.is_true(3)))
        } else {
            Ok(Self { process_id: row.parse(0), has_standby: row.is_true(4), has_plpgsql: row.is_true(5) })
        }
    }
}

pub(super) async fn room(connection: &mut Postgres) -> Result<Room, Failure> {
    // A pooler does not tell how many more clients it admits. A stock PgBouncer has room for 100, and is cheap to join.
    if !connection.is_direct {
        return Ok(Room::Little);
    }
    let answers = connection.wire.run(&[CONNECTIONS.into()]).await?;
    let row = answers[0].rows.first().ok_or_else(errors::unexpected)?;
    Ok(Room::under([0, 2, 4].into_iter().filter_map(|column| row.parse(column).zip(row.parse(column + 1)))))
}

pub(super) async fn examine(connection: &mut Postgres) -> Result<Checks, Failure> {
    let place = Survey::take(&mut connection.wire, &connection.shared).await?.place;
    let statements = vec![EXAMINE.into(), STRANGERS.replace("{schema}", &place.schema.name)];
    let answers = connection.transact(Transaction::lazy(statements)).await?;
    let row = answers[0].rows.first().ok_or_else(errors::unexpected)?;
    let [replicas, used, most] = [2, 3, 4].map(|column| row.parse::<u64>(column).unwrap_or(0));

    let path = if connection.is_direct { "" } else { ", through a pooler, so waiters poll" };
    let server = Ok(format!("PostgreSQL {}{path}", row.printable(0)));
    let tls = match connection.tls {
        None if connection.is_local => Ok("off, on a connection that stays on this machine".into()),
        None => {
            Err("off, so whoever is on the network can read and change locks; use sslmode=verify-full".into())
        }
        Some(Verify::None) => {
            Err("on, but any server could pose as this one; use sslmode=verify-full".into())
        }
        Some(_) => Ok("on, and the server's certificate is checked".into()),
    };
    let entries = &place.schema.entries;
    let storage = if !place.is_whole {
        Err(format!(
            "the table is missing; the first lock creates {entries}, which needs CREATE, or run what `turnlock schema \
             postgres` prints"
        ))
    } else if place.schema.name == PUBLIC {
        Ok(format!("{entries} exists; keep migration tools away from it, as docs/postgres.md shows"))
    } else {
        Ok(format!("{entries} exists"))
    };
    let strangers: Vec<_> = answers[1].rows.iter().map(|row| row.printable(0)).collect();
    let access = (!strangers.is_empty()).then(|| {
        let strangers = strangers.join(", ");
        Err(format!(
            "turnlock's tables are open to {strangers}, so a visitor may be able to read or delete locks; REVOKE ALL on \
             them FROM {strangers}"
        ))
    });
    let enough = humantime::format_duration(LEASE_FOR_POOLER);
    let pooler = (!connection.is_direct).then(|| match connection.shared.config.lease >= LEASE_FOR_POOLER {
        true => Ok("the lease outlasts PgBouncer's stock server_login_retry. A pool that stays full still costs locks, \
                    so give turnlock an account of its own, which has its own pool"
            .into()),
        false => Err(format!(
            "after even a short restart of the server, a stock PgBouncer refuses clients for 15s, which costs locks at \
             this lease; use lease={enough} or more, or lower its server_login_retry"
        )),
    });
    let durability = if row.is_true(1) {
        Ok("every grant and renewal is synced".into())
    } else {
        Err("fsync is off, so nothing is granted for a lease after each restart, and a power cut may lose job records; turn it on"
            .into())
    };
    let replication = match replicas {
        0 if connection.has_standby => Ok("commits wait for a logical subscriber or for a standby that is down; there is no standby to fail over to".into()),
        _ if connection.has_standby => Ok("synchronous; if only a synchronous standby is ever promoted, recovery=0 spares the wait of a lease after a failover".into()),
        0 => Ok("no standby is connected, so there is none to fail over to".into()),
        _ => Ok("commits wait for no standby, so after a failover nothing is granted for a lease".into()),
    };
    let connections =
        check_connections(used, most, "each client takes 1 to 4; raise max_connections, or use a pooler");
    let findings = [
        ("server", server),
        ("tls", tls),
        ("storage", storage),
        ("durability", durability),
        ("replication", replication),
        ("connections", connections),
    ];
    let optional =
        [("access", access), ("pooler", pooler)].into_iter().filter_map(|(name, it)| Some((name, it?)));
    Ok(findings.into_iter().chain(optional).collect())
}
