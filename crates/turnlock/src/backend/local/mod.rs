//! The local backend: queues in a directory, with kernel file locks as the proof of life.
//!
//! There is no mutex, so a process that is frozen or killed at any instruction holds up nobody but
//! those who queue behind its entries. [`layout`] names the files, and [`counter`] explains why
//! nothing ever appears ahead of an entry.
//!
//! Calls to the file system are short and never wait for another process, so they run on the I/O
//! thread. Walks over many queues yield between them.

mod access;
mod batch;
mod connection;
mod counter;
mod dir;
mod entry;
mod examine;
mod faults;
mod file_system;
pub(crate) mod fork;
mod jobs;
mod layout;
mod neighbours;
mod owner;
mod queue;
mod sessions;
mod spares;
mod store;
mod sweep;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use self::access::Access;
use self::connection::LocalSession;
use super::{Attempt, Backend, Connection, Fault, Limits, Session};
use crate::config::Config;

/// How often a step is tried that fails only when another process got there first.
const ATTEMPTS: usize = 100;

#[derive(Clone)]
struct Local {
    path: PathBuf,
    /// Set if `path` is the default one, below this home directory.
    home: Option<PathBuf>,
    access: Access,
    lease: Duration,
    creates: bool,
}

pub(super) fn backend(config: &Config) -> Result<Arc<dyn Backend>, Fault> {
    let home = config.path.is_empty().then(home).transpose()?;
    // Ignores the XDG variables: cron does not set them, and its jobs must meet those of a shell.
    let path = home.as_ref().map_or(PathBuf::from(&config.path), |home| home.join(".local/state/turnlock"));
    // Drops a final "/.", which would lead through a symlink.
    let path = path.components().collect();
    let access = config.own_options.get("group").map_or(Ok(Access::Private), |group| Access::group(group))?;
    Ok(Arc::new(Local { path, home, access, lease: config.lease, creates: config.creates }))
}

fn home() -> Result<PathBuf, Fault> {
    std::env::home_dir().filter(|home| home.is_absolute()).ok_or_else(|| {
        Fault::Invalid("no home directory is known; set HOME to an absolute path, or use local:///DIR".into())
    })
}

#[async_trait]
impl Backend for Local {
    fn limits(&self) -> Limits {
        Limits {
            connections: 1,
            // A release must not wait for a walk over all queues.
            batches: 2,
            // A call keeps the I/O thread busy, so it is kept to a few milliseconds.
            ops: 64,
            renewals: 1024,
            slowest_answer: Duration::from_secs(10),
            slowest_handshake: Duration::ZERO,
        }
    }

    async fn open(&self, attempt: Attempt) -> Result<(Arc<dyn Session>, Arc<dyn Connection>), Fault> {
        if let Some(home) = &self.home {
            access::check_home(home, &self.path)?;
        }
        file_system::check(&self.path)?;
        let session = LocalSession::open(self.clone())?;
        let connection = session.connect(attempt).await?;
        Ok((Arc::new(session), connection))
    }
}
