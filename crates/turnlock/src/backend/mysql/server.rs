//! Whether a server is fit for locks, and what an operator should know of it.

use std::collections::HashMap;

use super::driver::Driver;
use super::{Shared, errors, tables};
use crate::backend::Room;
use crate::backend::findings::{Check, Checks};
use crate::backend::sql::{Class, Failure, Row, check_connections, is_on};

/// `SHOW` passes over the variables that a server lacks.
pub(super) const VARIABLES: &str = "\
    SHOW VARIABLES WHERE Variable_name IN ('version', 'read_only', 'innodb_read_only', 'wsrep_on', \
      'wsrep_provider', 'group_replication_group_name', 'group_replication_single_primary_mode', 'log_bin', \
      'binlog_format', 'sync_binlog', 'innodb_flush_log_at_trx_commit', 'max_connections', 'max_user_connections', \
      'server_uuid', 'server_uid', 'rpl_semi_sync_slave_enabled')";

const STATUS: &str = "\
    SHOW STATUS WHERE Variable_name IN ('Ssl_version', 'Threads_connected')";

pub(super) struct Variables(HashMap<String, String>);

impl Variables {
    pub(super) fn new<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Self {
        Self(rows.into_iter().map(|row| (row.text(0).into(), row.printable(1))).collect())
    }

    pub(super) fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        is_on(self.get(name))
    }

    pub(super) fn is_mariadb(&self) -> bool {
        self.get("version").contains("MariaDB")
    }

    fn is_in_group(&self) -> bool {
        !self.get("group_replication_group_name").is_empty()
    }

    pub(super) fn check(&self) -> Result<(), Failure> {
        // Asked and not tried, since an administrator's account may write to a replica all the same.
        if self.is_on("read_only") || self.is_on("innodb_read_only") {
            return Err(errors::read_only());
        }
        let cluster = if self.is_on("wsrep_on") && self.get("wsrep_provider") != "none" {
            "Galera"
        } else if self.is_in_group() && !self.is_on("group_replication_single_primary_mode") {
            "group replication"
        } else {
            return Ok(());
        };
        let text = format!(
            "the server is part of a multi-primary cluster ({cluster}), where row locks hold on one node only \
             and reads may be stale; use a server with one writable primary"
        );
        Err(Failure::new(Class::Lasting, text))
    }
}

pub(super) async fn room(driver: &mut Driver, shared: &Shared) -> Result<Room, Failure> {
    // The session's `max_user_connections` is the account's own limit, if it has one.
    let limits = "SELECT @@max_connections, @@max_user_connections";
    let answers = driver.run(&["SHOW GLOBAL STATUS LIKE 'Threads_connected'", limits]).await?;
    let number = |answer: usize, column| answers[answer].rows.first()?.parse::<f64>(column);
    // A proxy may leave some out.
    let (Some(in_use), Some(most), Some(for_account)) = (number(0, 1), number(1, 0), number(1, 1)) else {
        return Ok(Room::UNKNOWN);
    };
    let mut by_account = 0;
    if for_account > 0.0 {
        let sessions = driver.rows(&["SHOW PROCESSLIST"]).await?;
        by_account = sessions.iter().filter(|row| Some(row.text(1)) == shared.driver.user()).count();
    }
    Ok(Room::under([(in_use, most), (by_account as f64, for_account)]))
}

/// None of these statements needs a right.
pub(super) async fn examine(driver: &mut Driver, shared: &Shared) -> Result<Checks, Failure> {
    let answers = driver.run(&[VARIABLES, STATUS, tables::SURVEY]).await?;
    let server = Variables::new(answers[0].rows.iter().chain(&answers[1].rows));
    let storage = match tables::Survey::new(&answers[2].rows)?.exists {
        [true, true] => Ok("the tables exist".into()),
        _ => Err(
            "the tables are missing, or hidden from this account; the first lock creates them, which needs \
                  CREATE, or run the DDL in docs/mysql.md"
                .into(),
        ),
    };
    let tls = match server.get("Ssl_version") {
        "" if driver.is_local => Ok("off, on a connection that stays on this machine".into()),
        "" => Err("off, so whoever is on the network can read and change locks; use a mysqls:// URL".into()),
        version if !shared.driver.ssl_opts().is_some_and(|tls| tls.accept_invalid_certs()) => {
            Ok(version.into())
        }
        version => {
            Err(format!("{version}, but any server could pose as this one; give ca, and verify=ca or full"))
        }
    };
    let product = if server.is_mariadb() { "MariaDB" } else { "MySQL" };
    Ok(vec![
        ("server", Ok(format!("{product} {}", server.get("version")))),
        ("tls", tls),
        ("storage", storage),
        ("durability", durability(&server)),
        ("replication", replication(&server)),
        ("connections", connections(&server)),
    ])
}

fn durability(server: &Variables) -> Check {
    let flush = server.get("innodb_flush_log_at_trx_commit");
    let setting = if !matches!(flush, "1" | "3") {
        "innodb_flush_log_at_trx_commit"
    } else if server.is_on("log_bin") && server.get("sync_binlog") != "1" {
        "sync_binlog"
    } else {
        return Ok("every commit is synced".into());
    };
    Err(format!(
        "{setting} is {}, so nothing is granted for a lease after each restart, and a crash may lose job records; \
         set it to 1",
        server.get(setting)
    ))
}

fn replication(server: &Variables) -> Check {
    if !server.is_on("log_bin") {
        Ok("the binary log is off, so there is no replica to fail over to".into())
    } else if server.is_in_group() {
        Ok("group replication with a single primary".into())
    } else {
        // Semi-synchronous replication stops waiting after a timeout, so it is no exception.
        Ok("a replica may lag, so after a failover nothing is granted for a lease".into())
    }
}

fn connections(server: &Variables) -> Check {
    let [used, most, for_account] = ["Threads_connected", "max_connections", "max_user_connections"]
        .map(|name| server.get(name).parse::<u64>().unwrap_or(0));
    let advice = "each client takes 1 to 6, and those that find none must wait; raise";
    let of_server = check_connections(used, most, &format!("{advice} max_connections"))?;
    if (1..10).contains(&for_account) {
        Err(format!("this account may have only {for_account}; {advice} max_user_connections"))
    } else {
        Ok(of_server)
    }
}
