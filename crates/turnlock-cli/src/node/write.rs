//! `node create`, `node set` and `node rm`.

use std::process::ExitCode;

use futures_util::future::try_join_all;
use zookeeper_client::{CreateMode, Error};

use super::input::{self, Data};
use super::session::{PIPELINE, Session, explain, is_unanswered};
use crate::failure::{Failure, LOST, NO, UNAVAILABLE};
use crate::{events, output, text};

/// Create a node, and print its path
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  turnlock node create -p /app/config 'colour=blue'\n  \
                        turnlock node create -s /app/job- - < job.json\n  \
                        turnlock node create -e /app/online \"$(hostname)\"")]
pub(super) struct Create {
    /// Keep the node only until Ctrl-C or the end of input
    #[arg(short, long)]
    ephemeral: bool,
    /// Append a rising number to the path
    #[arg(short, long)]
    sequential: bool,
    /// Create missing parents too
    #[arg(short, long)]
    parents: bool,
    /// The node
    #[arg(value_parser = input::prefix)]
    path: String,
    /// Its data; - reads standard input
    #[arg(default_value = "", hide_default_value = true, allow_negative_numbers = true)]
    pub(super) data: Data,
}

impl Create {
    pub(super) async fn run(self, session: &Session, data: &[u8]) -> Result<ExitCode, Failure> {
        if !self.ephemeral {
            output::line(text::printable(&self.create(session, data).await?))?;
            return Ok(ExitCode::SUCCESS);
        }
        let interruption = events::interruption()?;
        let keep = async {
            let path = self.create(session, data).await?;
            output::line(text::printable(&path))?;
            tokio::select! {
                // Input that was the data has ended already, so only a signal ends that node.
                () = events::end_of_input(), if !self.data.is_input() => Ok(ExitCode::SUCCESS),
                cause = gone(session, &path) => Err(Failure::new(LOST, format_args!("{path} is gone: {cause}"))),
            }
        };
        tokio::select! {
            outcome = keep => outcome,
            code = interruption => Ok(code),
        }
    }

    async fn create(&self, session: &Session, data: &[u8]) -> Result<String, Failure> {
        let path = match self.path.trim_end_matches('/') {
            _ if self.sequential => &self.path,
            "" => return Err(explain("/", Error::NodeExists)),
            path => path,
        };
        let parent = path.rsplit_once('/').map_or("", |(parent, _)| parent);
        if self.parents && !parent.is_empty() {
            // Creating it would need a right to its own parent, even if it exists.
            let found = session.call(session.client.check_stat(parent)).await;
            if matches!(found, Ok(None)) {
                let options = CreateMode::Persistent.with_acls(session.acls);
                let made = session.call(session.client.mkdir(parent, &options)).await;
                made.map_err(|error| self.explain_create(parent, error, &[]))?;
            }
        }
        let mode = match (self.ephemeral, self.sequential) {
            (false, false) => CreateMode::Persistent,
            (false, true) => CreateMode::PersistentSequential,
            (true, false) => CreateMode::Ephemeral,
            (true, true) => CreateMode::EphemeralSequential,
        };
        match session.call(session.client.create(path, data, &mode.with_acls(session.acls))).await {
            Ok((_, number)) if self.sequential => Ok(format!("{path}{number}")),
            Ok(_) => Ok(path.to_owned()),
            Err(error) => Err(self.explain_create(path, error, data)),
        }
    }

    fn explain_create(&self, path: &str, error: Error, data: &[u8]) -> Failure {
        match error {
            Error::NoNode if self.parents || path.rfind('/') == Some(0) => Failure::new(
                NO,
                format_args!("cannot create {path}: its parent or the URL's chroot does not exist"),
            ),
            Error::NoNode => {
                Failure::new(NO, format_args!("the parent of {path} does not exist; add -p to create it"))
            }
            _ => explain_write(path, error, data),
        }
    }
}

/// Resolves, with the cause, when this session's ephemeral node no longer exists.
async fn gone(session: &Session, path: &str) -> &'static str {
    let owner = session.client.session_id().0;
    loop {
        match session.client.check_and_watch_stat(path).await {
            Ok((Some(stat), watcher)) if stat.ephemeral_owner == owner => drop(watcher.changed().await),
            Ok(_) => return "someone removed it",
            Err(_) if session.client.state().is_terminated() => return "the session expired",
            Err(_) => tokio::time::sleep(session.client.session_timeout() / 10).await,
        }
    }
}

/// Replace a node's data
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  turnlock node set /app/config 'colour=red'\n  \
                        turnlock node set -v 3 /app/config - < config.txt")]
pub(super) struct Set {
    /// Only if the node's dataVersion is this
    #[arg(short, long, allow_negative_numbers = true)]
    version: Option<i32>,
    /// The node
    #[arg(value_parser = input::path)]
    path: String,
    /// The new data; - reads standard input
    #[arg(allow_negative_numbers = true)]
    pub(super) data: Data,
}

impl Set {
    pub(super) async fn run(self, session: &Session, data: &[u8]) -> Result<ExitCode, Failure> {
        let written = session.call(session.client.set_data(&self.path, data, self.version)).await;
        written.map_err(|error| explain_write(&self.path, error, data))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Remove a node
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  turnlock node rm -v 4 /app/config\n  turnlock node rm -r /app")]
pub(super) struct Rm {
    /// Remove everything below it too
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// Only if the node's dataVersion is this
    #[arg(short, long, allow_negative_numbers = true)]
    version: Option<i32>,
    /// The node
    #[arg(value_parser = input::path)]
    path: String,
}

impl Rm {
    pub(super) async fn run(self, session: &Session) -> Result<ExitCode, Failure> {
        if self.path == "/" {
            return Err(Failure::usage("the root cannot be removed; name the nodes below it"));
        }
        // The server checks the version before it looks for children, so a wrong one removes nothing.
        let remove = || session.call(session.client.delete(&self.path, self.version));
        let removed = match remove().await {
            Err(Error::NotEmpty) if self.recursive => {
                self.remove_descendants(session).await?;
                match remove().await {
                    Err(Error::NotEmpty) => return Err(refilled(&self.path)),
                    // A container goes with its last child.
                    removed => removed.or_else(ignore_missing),
                }
            }
            removed => removed,
        };
        removed.map_err(|error| explain_write(&self.path, error, &[]))?;
        Ok(ExitCode::SUCCESS)
    }

    async fn remove_descendants(&self, session: &Session) -> Result<(), Failure> {
        for batch in session.tree(&self.path).await?[1..].rchunks(PIPELINE) {
            // The driver sends each request as it is made, so children go before their parents.
            let removals = batch.iter().rev().map(|path| {
                let removal = session.client.delete(path, None);
                async move {
                    session.call(removal).await.or_else(ignore_missing).map_err(|error| match error {
                        Error::NotEmpty => refilled(path),
                        _ => explain_write(path, error, &[]),
                    })
                }
            });
            try_join_all(removals).await?;
        }
        Ok(())
    }
}

fn ignore_missing(error: Error) -> Result<(), Error> {
    if error == Error::NoNode { Ok(()) } else { Err(error) }
}

fn refilled(path: &str) -> Failure {
    Failure::new(NO, format_args!("{path} is not empty: it got new children meanwhile; try again"))
}

fn explain_write(path: &str, error: Error, data: &[u8]) -> Failure {
    if !is_unanswered(&error) {
        return explain(path, error);
    }
    // A server drops the connection when a request, with its path and header, is above its limit.
    let next = if data.len() > 1_000_000 {
        format!("{} bytes are probably above its jute.maxbuffer, by default just under 1 MiB", data.len())
    } else {
        "the change may have been made, so look before you repeat it".to_owned()
    };
    Failure::new(UNAVAILABLE, format_args!("{path}: no answer from ZooKeeper ({error})\n  {next}"))
}
