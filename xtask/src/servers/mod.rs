//! `cargo xtask servers`: servers to try things on, kept by a supervisor in the background.

mod supervisor;

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::packages;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    action: Action,
    /// Three ZooKeeper nodes in place of one
    #[arg(long)]
    ensemble: bool,
    /// Be the background process
    #[arg(long, hide = true)]
    supervise: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Action {
    /// Start the servers on free ports and print their URLs
    Start,
    /// Stop them and remove their data
    Stop,
    /// Stop and start them, keeping their ports and data
    Restart,
    /// Print their URLs, or exit with 1 if any is not running
    Status,
}

pub(crate) fn run(Args { action, ensemble, supervise }: Args) -> Result<ExitCode> {
    if supervise {
        return supervisor::run(ensemble).map(|()| ExitCode::SUCCESS);
    }
    fs::create_dir_all(file(""))?;
    match (action, running_supervisor()?) {
        (Action::Stop | Action::Status, None) => {
            println!("No servers are running. `cargo xtask servers start` starts them.");
            return Ok(ExitCode::from(u8::from(matches!(action, Action::Status))));
        }
        (Action::Stop, Some(pid)) => {
            kill_process(pid, Signal::TERM)?;
            open_lock()?.lock()?;
            println!("Stopped the servers and removed their data.");
            return Ok(ExitCode::SUCCESS);
        }
        (Action::Start | Action::Restart, None) => start(ensemble)?,
        (_, Some(_)) if ensemble && !wait_for_report()?.contains(supervisor::ENSEMBLE) => {
            bail!("a single ZooKeeper is running: run `cargo xtask servers stop` first")
        }
        (Action::Restart, Some(pid)) => {
            wait_for_report()?;
            fs::remove_file(file("report"))?;
            kill_process(pid, Signal::USR1)?;
        }
        (Action::Start | Action::Status, Some(_)) => {}
    }
    let report = wait_for_report()?;
    print!("{report}");
    ensure!(!report.contains(supervisor::DOWN), "a server is down: run `cargo xtask servers restart`");
    Ok(ExitCode::SUCCESS)
}

fn file(name: &str) -> PathBuf {
    testbed::paths::target().join("servers").join(name)
}

fn open_lock() -> Result<File> {
    Ok(File::options().create(true).append(true).open(file("pid"))?)
}

/// The supervisor keeps its pid file locked, so a stale one is never believed.
fn running_supervisor() -> Result<Option<Pid>> {
    match open_lock()?.try_lock_shared() {
        Ok(()) => Ok(None),
        Err(TryLockError::WouldBlock) => {
            let pid = fs::read_to_string(file("pid"))?.parse().ok().and_then(Pid::from_raw);
            pid.context("another command is starting the servers: try again").map(Some)
        }
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

fn start(ensemble: bool) -> Result<()> {
    packages::install(packages::SERVERS)?;
    let lock = open_lock()?;
    lock.try_lock().context("another command is starting the servers: try again")?;
    lock.set_len(0)?;
    if file("report").exists() {
        fs::remove_file(file("report"))?;
    }
    let log = File::create(file("log"))?;
    let mut supervisor = Command::new(env::current_exe()?);
    supervisor.args(["servers", "start", "--supervise"]).args(ensemble.then_some("--ensemble"));
    // It inherits the lock as its standard input.
    let child = supervisor.stdin(lock).stdout(log.try_clone()?).stderr(log).spawn()?;
    Ok(fs::write(file("pid"), child.id().to_string())?)
}

/// The supervisor's table of servers, which is absent while they start.
fn wait_for_report() -> Result<String> {
    loop {
        if let Ok(report) = fs::read_to_string(file("report")) {
            return Ok(report);
        }
        if open_lock()?.try_lock_shared().is_ok() {
            bail!("the servers did not start:\n{}", fs::read_to_string(file("log"))?);
        }
        thread::sleep(Duration::from_millis(50));
    }
}
