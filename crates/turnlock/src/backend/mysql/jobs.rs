//! The statements for job records.

use async_trait::async_trait;

use super::statements::{NOW_US, text};
use super::{MySql, errors};
use crate::backend::StoredJob;
use crate::backend::sql::{Failure, JobWrite, JobWritten, Jobs};

pub(super) const DDL: &str = include_str!("jobs.sql");

#[async_trait]
impl Jobs for MySql {
    async fn read_job(&mut self, row: Option<&str>) -> Result<StoredJob, Failure> {
        let read = |row| format!("SELECT revision, record FROM turnlock_jobs WHERE name = {}", text(row));
        let request: Vec<_> =
            [format!("SELECT {NOW_US} DIV 1000")].into_iter().chain(row.map(read)).collect();
        let answers = self.driver.run(&request).await?;
        let row = |at: usize| answers.get(at).and_then(|answer| answer.rows.first());
        let found = row(1).map(|row| (row.parse(0).unwrap_or(0), row.bytes(1).to_vec()));
        Ok(StoredJob { found, now_ms: row(0).and_then(|row| row.parse(0)) })
    }

    async fn write_job(&mut self, write: &JobWrite<'_>) -> Result<JobWritten, Failure> {
        let entry = write.holder.map_or("FROM DUAL".into(), |ticket| {
            format!("FROM turnlock_entries WHERE name = {} AND ticket = {ticket}", text(write.name))
        });
        let row = text(&write.row);
        let unchanged = write.revision.map(|it| format!(" AND revision = {it}")).unwrap_or_default();
        // The lock on the entry's row keeps it from being deleted before the write is committed.
        let ours = format!("name = {row}{unchanged} AND EXISTS (SELECT 1 {entry} LOCK IN SHARE MODE)");
        let change = match (write.record.map(text), write.revision) {
            (None, _) => format!("DELETE FROM turnlock_jobs WHERE {ours}"),
            (Some(record), Some(_)) => {
                format!("UPDATE turnlock_jobs SET revision = revision + 1, record = {record} WHERE {ours}")
            }
            (Some(record), None) => format!(
                "INSERT IGNORE INTO turnlock_jobs (name, revision, record) SELECT {row}, 1, {record} {entry} \
                 LOCK IN SHARE MODE"
            ),
        };
        let answers =
            self.driver.run(&[change, format!("SELECT COUNT(*), @@global.read_only {entry}")]).await?;
        match answers[1].rows.first().ok_or_else(errors::unexpected_row)? {
            // An administrator may write to a demoted primary, but the next holder does not read there.
            row if row.is_true(1) => Err(errors::read_only()),
            row => Ok(JobWritten { has_changed_row: answers[0].changed > 0, has_holder: row.is_true(0) }),
        }
    }

    async fn create_jobs(&mut self) -> Result<(), Failure> {
        self.driver.run(&[DDL.trim_end().trim_end_matches(';')]).await.map(drop)
    }
}
