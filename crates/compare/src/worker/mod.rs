//! A worker process: runs jobs on one of the locks that are driven from Rust.

mod job;
mod locks;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio::runtime::{self, Runtime};

pub(crate) use job::Job;
use job::Tally;
pub(crate) use locks::Driver;
use locks::Handle;

pub(crate) fn serve(lock: Driver, url: &str) -> Result<()> {
    let runtime = Runtime::new()?;
    let mut lines = io::stdin().lines();
    while let Some(line) = lines.next() {
        let job = Job::parse(&line?)?;
        let slots: Vec<_> = (0..job.clients * job.tasks).map(|task| job.first + task * job.step).collect();
        let names: Vec<_> = slots.iter().map(|slot| format!("{}-{slot}", job.prefix)).collect();
        let mut handles = Vec::new();
        for client in names.chunks(job.tasks) {
            handles.extend(runtime.block_on(lock.connect(url, client))?);
        }
        let counters = File::options().read(true).write(true).open(&job.counters)?;
        println!("ready");
        lines.next().transpose()?;

        let start = Instant::now() + job.lead;
        let race = Arc::new(Race { start, end: start + job.span, work: job.work, counters });
        let tasks = handles.into_iter().zip(names).zip(slots).map(|((handle, name), slot)| {
            let task = Arc::clone(&race).compete(handle, name, slot);
            match lock {
                // It blocks, so each task needs a thread.
                Driver::Flock => runtime.spawn_blocking(|| runtime::Handle::current().block_on(task)),
                _ => runtime.spawn(task),
            }
        });
        let mut total = Tally::default();
        for finished in runtime.block_on(try_join_all(tasks))? {
            let (handle, tally) = finished?;
            runtime.block_on(handle.close())?;
            total.add(tally);
        }
        println!("{total}");
    }
    Ok(())
}

struct Race {
    start: Instant,
    end: Instant,
    work: Duration,
    counters: File,
}

impl Race {
    async fn compete(
        self: Arc<Self>,
        mut handle: Handle,
        name: String,
        slot: usize,
    ) -> Result<(Handle, Tally)> {
        let mut tally = Tally::default();
        loop {
            let asked = Instant::now();
            if asked >= self.end {
                return Ok((handle, tally));
            }
            let granted = handle.with(&name, || self.increment(slot)).await??;
            tally.grants += 1;
            if granted >= self.start {
                tally.in_span += u64::from(granted < self.end);
                tally.waits.push(granted.min(self.end) - asked);
            }
        }
    }

    /// Returns when it began.
    fn increment(&self, slot: usize) -> io::Result<Instant> {
        let (began, offset, mut bytes) = (Instant::now(), 8 * slot as u64, [0; 8]);
        self.counters.read_exact_at(&mut bytes, offset)?;
        // Not tokio's timer, which rounds up to the next millisecond and the other workers' do not.
        thread::sleep(self.work);
        self.counters.write_all_at(&(u64::from_be_bytes(bytes) + 1).to_be_bytes(), offset)?;
        Ok(began)
    }
}
