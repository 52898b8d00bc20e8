//! `node watch`.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use serde_json::json;
use zookeeper_client::{AddWatchMode, EventType};

use super::input;
use super::session::{Session, explain};
use crate::failure::{Failure, UNAVAILABLE};
use crate::{events, output, text};

const EXAMPLES: &str = "\
The first line, Watching, says that the watch is set. Changes between Disconnected and SyncConnected are not \
reported: read the node again.

Examples:
  turnlock node watch /app/config
  turnlock node watch -R --json /locks";

/// Print a line for every change to a node, which need not exist yet, until Ctrl-C
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Watch {
    /// The node
    #[arg(value_parser = input::path)]
    path: String,
    /// Watch everything below it too
    #[arg(short = 'R', short_alias = 'r', long)]
    recursive: bool,
    /// Print a JSON object a line
    #[arg(long)]
    json: bool,
}

impl Watch {
    pub(super) async fn run(self, session: &Session) -> Result<ExitCode, Failure> {
        let interruption = events::interruption()?;
        tokio::select! {
            failed = self.follow(session) => failed,
            code = interruption => Ok(code),
            () = events::reader_gone() => Ok(ExitCode::SUCCESS),
        }
    }

    async fn follow(&self, session: &Session) -> Result<ExitCode, Failure> {
        let mode = if self.recursive { AddWatchMode::PersistentRecursive } else { AddWatchMode::Persistent };
        let set = session.call(session.client.watch(&self.path, mode)).await;
        let mut watcher = set.map_err(|error| explain(&self.path, error))?;
        self.print("Watching", &self.path)?;
        loop {
            let event = watcher.changed().await;
            match event.event_type {
                EventType::Session if event.session_state.is_terminated() => {
                    let message = format!("the session has ended, and the watch on {} with it", self.path);
                    return Err(Failure::new(UNAVAILABLE, message));
                }
                EventType::Session => self.print(event.session_state, &self.path)?,
                change => self.print(change, &event.path)?,
            }
        }
    }

    fn print(&self, event: impl Display, path: &str) -> io::Result<()> {
        if self.json {
            output::json(&json!({ "event": event.to_string(), "path": path }))
        } else {
            output::line(format!("{event} {}", text::printable(path)))
        }
    }
}
