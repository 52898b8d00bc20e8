//! What a worker is told and what it answers. The workers in `peers/` speak the same lines.
//!
//! A worker reads a job, connects, prints `ready`, reads `go`, runs, disconnects and prints its tally. It then
//! waits for the next job.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};

/// On one line in this order, with times in microseconds.
#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) clients: usize,
    pub(crate) tasks: usize,
    /// Task `i` of the worker has the slot `first + i * step`, and locks the name `PREFIX-SLOT`.
    pub(crate) first: usize,
    pub(crate) step: usize,
    pub(crate) lead: Duration,
    pub(crate) span: Duration,
    pub(crate) work: Duration,
    pub(crate) prefix: String,
    /// Eight big-endian bytes a slot. Each holder reads them, sleeps for `work` and writes one more.
    pub(crate) counters: PathBuf,
}

impl Job {
    pub(super) fn parse(line: &str) -> Result<Job> {
        let fields: Vec<_> = line.splitn(9, ' ').collect();
        let [clients, tasks, first, step, lead, span, work, prefix, counters] = fields[..] else {
            bail!("not a job: {line}");
        };
        let micros = |text: &str| text.parse().map(Duration::from_micros);
        Ok(Job {
            clients: clients.parse()?,
            tasks: tasks.parse()?,
            first: first.parse()?,
            step: step.parse()?,
            lead: micros(lead)?,
            span: micros(span)?,
            work: micros(work)?,
            prefix: prefix.to_owned(),
            counters: counters.into(),
        })
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Job { clients, tasks, first, step, prefix, counters, .. } = self;
        let [lead, span, work] = [self.lead, self.span, self.work].map(|time| time.as_micros());
        write!(f, "{clients} {tasks} {first} {step} {lead} {span} {work} {prefix} {}", counters.display())
    }
}

/// On one line in this order, with waits in nanoseconds.
#[derive(Debug, Default)]
pub(super) struct Tally {
    /// Also those before and after the span.
    pub(super) grants: u64,
    pub(super) in_span: u64,
    /// Those that ended after the lead. One that was open at the end of the span counts up to there.
    pub(super) waits: Vec<Duration>,
}

impl Tally {
    pub(super) fn add(&mut self, other: Tally) {
        self.grants += other.grants;
        self.in_span += other.in_span;
        self.waits.extend(other.waits);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.grants, self.in_span)?;
        self.waits.iter().try_for_each(|wait| write!(f, " {}", wait.as_nanos()))
    }
}
