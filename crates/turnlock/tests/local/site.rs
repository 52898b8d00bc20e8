//! A directory for one test, and raw access to what is in it.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tempfile::TempDir;
use testbed::PATIENCE;
use turnlock::{Client, ErrorKind, Guard};

pub(crate) struct Site {
    pub(crate) outside: TempDir,
    /// Inside `outside`. The first client creates it.
    pub(crate) root: PathBuf,
}

impl Site {
    pub(crate) fn new() -> Self {
        let outside = TempDir::new().unwrap();
        chmod(outside.path(), 0o755);
        Self { root: outside.path().join("locks"), outside }
    }

    pub(crate) fn url(&self, options: &str) -> String {
        format!("local://{}?{options}", self.root.display())
    }

    pub(crate) async fn client(&self) -> Client {
        turnlock::connect(&self.url("lease=600ms&fairness=strict")).await.unwrap()
    }

    /// The message of the refusal that a client must meet.
    pub(crate) async fn refusal(&self, options: &str) -> String {
        let error = turnlock::connect(&self.url(options)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
        error.to_string()
    }

    pub(crate) fn queue(&self, name: &str) -> PathBuf {
        self.root.join(digest(name))
    }

    /// The files of the entries of `name`, oldest first.
    pub(crate) fn entries(&self, name: &str) -> Vec<PathBuf> {
        let entries = names_in(&self.queue(name)).into_iter().filter(|file| file.split('.').count() == 2);
        entries.map(|file| self.queue(name).join(file)).collect()
    }

    /// Writes a file raw, with the directories above it.
    pub(crate) fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        chmod(path.parent().unwrap(), 0o700);
        chmod(&self.root, 0o700);
        fs::write(&path, content).unwrap();
        path
    }

    /// A session that lives until the file is unlocked or closed.
    pub(crate) fn session(&self, id: &str) -> File {
        let file = File::open(self.write(&format!("sessions/{id}"), "")).unwrap();
        file.lock().unwrap();
        file
    }

    /// Whether nothing is left but the counter and the files of so many sessions.
    pub(crate) fn is_idle(&self, sessions: usize) -> bool {
        let files = names_in(&self.root.join("sessions"));
        let mut ids: Vec<_> = files.iter().map(|file| file.trim_end_matches(".bell")).collect();
        ids.dedup();
        ids.len() == sessions
            && names_in(&self.root) == ["counter", "sessions"]
            && names_in(&self.root.join("counter")).len() == 1
    }

    /// Waits until so many entries of `name` have asked to be woken.
    pub(crate) async fn until_waiting(&self, name: &str, waiters: usize) {
        let is_note = |file: &&String| file.contains(".waits.") || file.ends_with(".next");
        let notes = || names_in(&self.queue(name)).iter().filter(is_note).count();
        until("the waiters", || notes() == waiters).await;
    }
}

pub(crate) fn digest(name: &str) -> String {
    format!("{:x}", Sha256::digest(name))
}

pub(crate) fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// Sorted. Empty if the directory is missing.
pub(crate) fn names_in(dir: &Path) -> Vec<String> {
    let items = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = items.map(|item| item.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

pub(crate) fn ticket(token: turnlock::Token) -> i64 {
    i64::from(token) >> 8
}

pub(crate) async fn soon<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("gave up waiting")
}

pub(crate) async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, poll).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"));
}

/// Asks for `name` in the background.
pub(crate) fn ask(client: &Client, name: &str) -> tokio::task::JoinHandle<Guard> {
    let request = client.lock(name).timeout(PATIENCE);
    tokio::spawn(async move { request.await.unwrap() })
}

pub(crate) async fn assert_busy(client: &Client, name: &str) {
    assert_eq!(client.lock(name).try_now().await.unwrap_err().kind(), ErrorKind::Busy);
}
