//! Whether a server and its tables are fit for locks. Creates the tables if they are missing.

use std::collections::HashMap;
use std::time::Duration;

use super::connection::Connection;
use super::{fault, row, sql};
use crate::backend::Fault;

const TABLES: [&str; 2] = ["turnlock_entries", "turnlock_counters"];
const FORMAT: &str = "turnlock format 1";

/// Both answer with rows of a key and a value. `SHOW` passes over the variables that a server lacks.
const SURVEY: &str = "\
    SHOW VARIABLES WHERE Variable_name IN ('read_only', 'innodb_read_only', 'wsrep_on', 'wsrep_provider', \
      'group_replication_group_name', 'group_replication_single_primary_mode', 'log_bin', 'binlog_format');\
    SELECT table_name, CONCAT_WS(':', engine, table_comment) FROM information_schema.tables \
      WHERE table_schema = DATABASE() AND table_name IN ('turnlock_entries', 'turnlock_counters')";

/// Runs `setup` in the same round trip.
pub(super) async fn check(connection: &mut Connection, setup: &str, limit: Duration) -> Result<(), Fault> {
    let facts = connection.run(&format!("{setup};{SURVEY}"), limit).await?;
    let facts = Facts(row::parse(facts.rows)?.into_iter().collect());
    facts.check_server()?;
    facts.check_tables()?;
    if facts.is_on("log_bin") && facts.get("binlog_format") == "STATEMENT" {
        connection.run(sql::ALLOW_STATEMENT_LOG, limit).await?;
    }
    if !TABLES.iter().all(|table| facts.0.contains_key(*table)) {
        connection.run(include_str!("schema.sql").trim_end(), limit).await?;
    }
    Ok(())
}

/// Whether a value of `read_only` or the like is set. Servers spell it as a number or as a word.
pub(super) fn is_on(value: &str) -> bool {
    !matches!(value, "" | "0" | "OFF")
}

struct Facts(HashMap<String, String>);

impl Facts {
    fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    fn is_on(&self, variable: &str) -> bool {
        is_on(self.get(variable))
    }

    fn check_server(&self) -> Result<(), Fault> {
        // Asked and not tried, since an administrator's account may write to a replica all the same.
        if self.is_on("read_only") || self.is_on("innodb_read_only") {
            return Err(fault::read_only());
        }
        let cluster = if self.is_on("wsrep_on") && self.get("wsrep_provider") != "none" {
            "Galera"
        } else if !self.get("group_replication_group_name").is_empty()
            && !self.is_on("group_replication_single_primary_mode")
        {
            "group replication"
        } else {
            return Ok(());
        };
        Err(Fault::Refused(format!(
            "the server is part of a multi-primary cluster ({cluster}), where row locks hold on one node only \
             and reads may be stale; use a server with one writable primary"
        )))
    }

    fn check_tables(&self) -> Result<(), Fault> {
        for table in TABLES {
            let Some(found) = self.0.get(table) else { continue };
            let (engine, comment) = found.split_once(':').unwrap_or(("", found));
            if comment != FORMAT {
                return Err(Fault::Refused(format!(
                    "the table {table} is marked {comment:?}, and this version knows only {FORMAT:?}; \
                     upgrade turnlock, or use another database"
                )));
            }
            if engine != "InnoDB" {
                return Err(Fault::Refused(format!(
                    "the table {table} uses the engine {engine:?}, and locks need InnoDB's transactions; \
                     run ALTER TABLE {table} ENGINE = InnoDB"
                )));
            }
        }
        Ok(())
    }
}
