//! The main comparison: turnlock and its peers on each backend, under each load.

use std::time::Duration;

use anyhow::Result;
use testbed::Ensemble;

use crate::Options;
use crate::contender::{Contender, Entrant, Load, Run};
use crate::report::{Report, figure, median, millis, spread};
use crate::sites::{Backend, Sites};

/// The first three have targets, and run on every backend.
const CELLS: [(&str, Load); 5] = [
    ("2x50", Load::of(2, 50)),
    ("64x1", Load::of(64, 1)),
    ("1x1", Load::of(1, 1)),
    ("work", Load { work: Duration::from_millis(1), ..Load::of(2, 50) }),
    ("names", Load { name_each: true, ..Load::of(2, 50) }),
];

/// How many times a peer's rate turnlock's should be.
fn rate_target(backend: Backend, peer: Entrant, cell: &str) -> Option<f64> {
    let targets: &[f64] = match (backend, peer) {
        (Backend::ZooKeeper, Entrant::Curator) => &[100.0, 1.5, 1.2],
        (Backend::MySql, Entrant::UniqueKey | Entrant::PrimaryKey) => &[100.0, 3.0, 0.7],
        (Backend::MySql, Entrant::GetLock) => &[3.0],
        (Backend::Redis, Entrant::RedisPy) => &[30.0, 1.0, 1.0],
        _ => &[],
    };
    CELLS.iter().zip(targets).find(|((name, _), _)| *name == cell).map(|(_, target)| *target)
}

/// The locks to run, turnlock first, and their cells.
fn field(backend: Backend) -> (&'static [Entrant], &'static [(&'static str, Load)]) {
    match backend {
        Backend::ZooKeeper => {
            (&[Entrant::Turnlock, Entrant::Strict, Entrant::Curator, Entrant::Kazoo], &CELLS)
        }
        Backend::Ensemble => (&[Entrant::Turnlock, Entrant::Curator], &CELLS[..3]),
        Backend::MySql => (
            &[Entrant::Turnlock, Entrant::Strict, Entrant::UniqueKey, Entrant::PrimaryKey, Entrant::GetLock],
            &CELLS,
        ),
        Backend::Redis => (&[Entrant::Turnlock, Entrant::Strict, Entrant::RedisPy], &CELLS),
        Backend::Local => (&[Entrant::Turnlock, Entrant::Flock], &CELLS[..3]),
    }
}

/// One lock's rounds in one cell.
#[derive(Debug)]
pub(crate) struct Standing {
    pub(crate) backend: Backend,
    pub(crate) cell: &'static str,
    pub(crate) lock: Entrant,
    runs: Vec<Run>,
}

impl Standing {
    pub(crate) fn rate(&self) -> f64 {
        median(self.runs.iter().map(|run| run.rate))
    }

    fn longest(&self) -> Duration {
        self.runs.iter().map(|run| run.longest).max().unwrap_or_default()
    }

    fn row(&self, turnlock: &Standing, report: &mut Report) -> Vec<String> {
        let name = format!("{}/{} against {}", self.backend.name(), self.cell, self.lock.title());
        let ratio = turnlock.rate() / self.rate();
        let mut verdicts = Vec::new();
        if let Some(target) = rate_target(self.backend, self.lock, self.cell) {
            verdicts.push(report.judge(&name, &format!("{target}×"), ratio >= target));
            if self.cell != "1x1" && self.lock != Entrant::GetLock {
                verdicts.push(report.judge(&name, "longest wait", turnlock.longest() <= self.longest()));
            }
        }
        vec![
            if self.lock == Entrant::Turnlock { self.cell.to_owned() } else { String::new() },
            self.lock.title().to_owned(),
            spread(&self.runs.iter().map(|run| run.rate).collect::<Vec<_>>()),
            figure(median(self.runs.iter().map(|run| run.p99.as_secs_f64() * 1e3))),
            millis(self.longest()),
            if matches!(self.lock, Entrant::Turnlock | Entrant::Strict) {
                String::new()
            } else {
                figure(ratio) + "×"
            },
            verdicts.join("; "),
        ]
    }
}

pub(crate) fn run(options: &Options, sites: &Sites, report: &mut Report) -> Result<Vec<Standing>> {
    let mut standings = Vec::new();
    for backend in [Backend::ZooKeeper, Backend::Ensemble, Backend::MySql, Backend::Redis, Backend::Local] {
        let (locks, cells) = field(backend);
        let cells: Vec<_> =
            cells.iter().filter(|(cell, _)| options.selects(&format!("{}/{cell}", backend.name()))).collect();
        if cells.is_empty() {
            continue;
        }
        let ensemble =
            (backend == Backend::Ensemble).then(|| Ensemble::builder().production_defaults().start());
        let url = ensemble.as_ref().map_or_else(|| sites.url(backend), Ensemble::url);
        let contenders =
            locks.iter().map(|&lock| Contender::start(lock, &url, sites)).collect::<Result<Vec<_>>>()?;
        if locks.contains(&Entrant::Curator) {
            warm_up(&contenders, options.warm_up)?;
        }

        let mut rows = Vec::new();
        for &(cell, load) in cells {
            eprintln!("{}/{cell}", backend.name());
            // With one task a client, or a name for each task, strict fairness changes nothing.
            let runners: Vec<_> =
                contenders.iter().filter(|it| it.lock != Entrant::Strict || cell == "2x50").collect();
            let runs = options.interleave(&runners, |it| it.run(load, options.span / 4, options.span))?;
            let results: Vec<_> = runners
                .iter()
                .zip(runs)
                .map(|(it, runs)| Standing { backend, cell, lock: it.lock, runs })
                .collect();
            rows.extend(results.iter().map(|standing| standing.row(&results[0], report)));
            standings.extend(results);
        }
        let header = ["Cell", "Lock", "Grants/s", "p99, ms", "Longest, ms", "turnlock ÷ peer", "Target"];
        report.table(backend.title(), &header, rows);
    }
    Ok(standings)
}

/// Has the JIT compile Curator's paths, free and contended, and the server's for both sides' requests.
fn warm_up(contenders: &[Contender], time: Duration) -> Result<()> {
    eprintln!("warming up");
    for contender in contenders {
        let share = match contender.lock {
            Entrant::Curator => 0.4,
            Entrant::Turnlock => 0.1,
            _ => continue,
        };
        // Independent names make the most calls a second.
        for load in [Load { name_each: true, ..Load::of(2, 50) }, Load::of(8, 1)] {
            contender.run(load, Duration::ZERO, time.mul_f64(share))?;
        }
    }
    Ok(())
}
