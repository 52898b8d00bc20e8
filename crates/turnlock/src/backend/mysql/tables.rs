//! Checks the tables, and creates what is missing without getting in the way of a restore.
//!
//! A restore drops, creates and fills one table after the other, and fails if a client does one of those
//! first. So an add never inserts a counter: all 256 are made here, once nobody else seems to be at it.

use std::time::Duration;

use super::Shared;
use super::driver::Driver;
use crate::backend::sql::{Class, Failure, Row};

const TABLES: [&str; 2] = ["turnlock_entries", "turnlock_counters"];
const FORMAT: &str = "turnlock format 1";
const SLOTS: usize = 256;

/// How long a restore may take between two of its statements.
const LONG_GAP: Duration = Duration::from_secs(2);

/// How long a restore may take to fill the counters row by row.
const LONG_FILLING: Duration = LONG_GAP.saturating_mul(SLOTS as u32);

/// Outlasts the gap between those of a restore's statements that come at once.
const SHORT_GAP: &str = "DO SLEEP(0.1)";

pub(super) const SURVEY: &str = "\
    SELECT table_name, engine, table_comment, TIMESTAMPDIFF(SECOND, create_time, NOW()) \
     FROM information_schema.tables \
     WHERE table_schema = DATABASE() AND table_name IN ('turnlock_entries', 'turnlock_counters', 'turnlock_jobs')";

/// Needs every right that locking does, changes nothing, and counts the counters.
const TRY_RIGHTS: [&str; 6] = [
    "INSERT INTO turnlock_counters SELECT * FROM turnlock_counters WHERE FALSE",
    "UPDATE turnlock_counters SET ticket = ticket WHERE FALSE",
    "INSERT INTO turnlock_entries SELECT * FROM turnlock_entries WHERE FALSE",
    "UPDATE turnlock_entries SET ticket = ticket WHERE FALSE",
    "DELETE FROM turnlock_entries WHERE FALSE",
    "SELECT COUNT(*) FROM turnlock_counters",
];

pub(super) struct Survey {
    /// In the order of [`TABLES`].
    pub(super) exists: [bool; 2],
    counters_age: Duration,
}

impl Survey {
    /// Takes the answer to [`SURVEY`], and refuses tables that are unfit.
    pub(super) fn new(rows: &[Row]) -> Result<Self, Failure> {
        for row in rows {
            let [table, engine, comment] = [0, 1, 2].map(|column| row.text(column));
            // A dump with `--skip-opt` or `--skip-create-options` drops the comment. A table that was
            // dropped during the survey has no engine, and an error in place of its comment.
            let flaw = if engine.is_empty() {
                continue;
            } else if TABLES.contains(&table) && !comment.is_empty() && comment != FORMAT {
                format!(
                    "is marked {comment:?}, and this version knows only {FORMAT:?}; upgrade turnlock, or use \
                     another database"
                )
            } else if engine != "InnoDB" {
                format!(
                    "uses the engine {engine:?}, and turnlock needs InnoDB's transactions; run ALTER TABLE {table} \
                     ENGINE = InnoDB"
                )
            } else {
                continue;
            };
            return Err(Failure::new(Class::Lasting, format!("the table {table} {flaw}")));
        }
        let found = TABLES.map(|table| rows.iter().find(|row| row.bytes(0) == table.as_bytes()));
        let age = found[1].and_then(|row| row.parse::<u64>(3));
        // A table that is being created or dropped just now has no age.
        let counters_age = Duration::from_secs(age.unwrap_or(0));
        Ok(Self { exists: found.map(|row| row.is_some()), counters_age })
    }
}

/// Which of the [`TABLES`] exist, and how many counters there are.
pub(super) type Contents = ([bool; 2], usize);

/// Succeeds if an add can work now. `first` is the survey of a client's first connection.
pub(super) async fn prepare(
    driver: &mut Driver,
    shared: &Shared,
    first: Option<Survey>,
) -> Result<(), Failure> {
    let is_first = first.is_some();
    let survey = match first {
        Some(survey) => survey,
        None => Survey::new(&driver.rows(&[SURVEY]).await?)?,
    };
    if survey.exists != [true; 2] && !shared.config.creates {
        return Err(Failure::new(Class::Lasting, "the tables do not exist yet; taking a lock creates them"));
    }
    let before = contents(driver, &survey).await?;
    if before.1 == SLOTS {
        return Ok(());
    }
    let survey = Survey::new(&driver.rows(&[SHORT_GAP, SURVEY]).await?)?;
    let after = contents(driver, &survey).await?;
    let has_long_gap = shared.missing_tables.unchanged_for(after) >= LONG_GAP;
    let is_left_to_us = match after {
        (_, SLOTS) => return Ok(()),
        _ if after != before => false,
        // Only a survey from after a count can tell that the table which was counted is old.
        ([true, true], 0) => survey.counters_age > LONG_GAP || has_long_gap,
        ([true, true], _) => survey.counters_age > LONG_FILLING || has_long_gap,
        ([false, false], _) => is_first || has_long_gap,
        _ => has_long_gap,
    };
    if !is_left_to_us {
        return Err(Failure::new(Class::Missing, "the tables are being created or restored; try again"));
    }
    shared.missing_tables.forget();
    create(driver, survey.exists).await
}

async fn contents(driver: &mut Driver, survey: &Survey) -> Result<Contents, Failure> {
    let request = if survey.exists == [true; 2] { &TRY_RIGHTS[..] } else { &[] };
    Ok((survey.exists, driver.rows(request).await?.first().and_then(|row| row.parse(0)).unwrap_or(0)))
}

/// Fails, and passes, if somebody else has just created one of the tables.
async fn create(driver: &mut Driver, exists: [bool; 2]) -> Result<(), Failure> {
    let tables = include_str!("schema.sql").split(';').zip(exists);
    let mut statements: Vec<_> = tables.filter(|(_, exists)| !exists).map(|(ddl, _)| ddl.trim()).collect();
    let counters = fill_counters();
    statements.push(&counters);
    statements.extend(TRY_RIGHTS);
    driver.run(&statements).await.map(drop)
}

fn fill_counters() -> String {
    let rows: Vec<_> = (0..SLOTS).map(|slot| format!("({slot},0)")).collect();
    format!("INSERT IGNORE INTO turnlock_counters (slot, ticket) VALUES {}", rows.join(","))
}

/// The statements that [`create`] runs on an empty database, and the one that the first job does.
pub(crate) fn ddl() -> String {
    format!("{}\n{};\n\n{}", include_str!("schema.sql"), fill_counters(), super::jobs::DDL)
}
