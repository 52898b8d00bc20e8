//! The proof of life: one locked file for each session, which its entries name, and a FIFO beside it.
//!
//! A session is dead once its file is unlocked or missing, and it never comes back. The lock is
//! `flock`'s, which belongs to the open file: a POSIX lock would be lost as soon as any code in the
//! process closed that file.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{FlockOperation, Stat, flock, fstat, lstat};
use rustix::io::Errno;

use super::ATTEMPTS;
use super::dir::Dir;
use super::faults::fault;
use super::fork::Unshared;
use super::layout::{Entry, SessionId};
use crate::backend::Fault;

/// How many sessions one sweep probes, so that its cost does not grow with the number of clients.
const SAMPLE: usize = 16;

/// The directory of everybody's sessions.
pub(super) struct Sessions {
    dir: Dir,
    own: Option<SessionId>,
}

/// Our own session's locked file.
pub(super) struct SessionFile {
    pub(super) id: SessionId,
    file: Unshared,
    stat: Stat,
    path: PathBuf,
}

/// The file of a dead session. While we hold it, nobody can be starting to use it.
pub(super) struct DeadSession {
    pub(super) id: SessionId,
    _file: File,
}

enum Probe {
    Alive,
    Dead(DeadSession),
    Missing,
}

impl Sessions {
    pub(super) fn new(dir: Dir) -> Result<Self, Fault> {
        Ok(Self { dir: dir.checked()?, own: None })
    }

    pub(super) fn begin(&mut self) -> Result<SessionFile, Fault> {
        for _ in 0..ATTEMPTS {
            let id = SessionId::random();
            let name = id.to_string();
            let Some(file) = Unshared::open(|| self.dir.create(&name, "")?.ok_or(Fault::Expired))? else {
                self.dir.remove(&name)?;
                continue;
            };
            let fd = file.get().ok_or(Fault::Expired)?;
            // Until it is locked a sweep may take it for dead, but no entry names it yet.
            match flock(fd, FlockOperation::NonBlockingLockExclusive).and_then(|()| fstat(fd)) {
                Ok(stat) if stat.st_nlink > 0 => {
                    self.own = Some(id);
                    return Ok(SessionFile { id, file, stat, path: self.dir.path().join(name) });
                }
                Ok(_) | Err(Errno::WOULDBLOCK) => {}
                Err(errno) => {
                    let _ = self.dir.remove(&name);
                    return Err(self.dir.fault(&name, errno));
                }
            }
        }
        Err(self.dir.contended(""))
    }

    pub(super) fn end(&self, own: &SessionFile) {
        if let Some(file) = own.file.get() {
            self.remove_files(own.id);
            // Closing would not do: a child may still share the open file, and so its lock.
            let _ = flock(file, FlockOperation::Unlock);
        }
    }

    fn probe(&self, id: SessionId) -> Result<Probe, Fault> {
        let name = id.to_string();
        let Some((file, _)) = self.dir.file(&name)? else {
            return Ok(Probe::Missing);
        };
        // Shared, so that one probe does not look like life to another.
        match flock(&file, FlockOperation::NonBlockingLockShared) {
            Ok(()) => Ok(Probe::Dead(DeadSession { id, _file: file })),
            Err(Errno::WOULDBLOCK) => Ok(Probe::Alive),
            Err(errno) => Err(self.dir.fault(&name, errno)),
        }
    }

    pub(super) fn is_alive(&self, id: SessionId) -> Result<bool, Fault> {
        Ok(Some(id) == self.own || matches!(self.probe(id)?, Probe::Alive))
    }

    /// What a session has written in its file. Empty if that cannot be read.
    pub(super) fn sheet(&self, id: SessionId) -> String {
        let content = self.dir.read(&id.to_string()).ok().flatten();
        content.and_then(|(bytes, _)| String::from_utf8(bytes).ok()).unwrap_or_default()
    }

    pub(super) fn live(&self) -> LiveSessions<'_> {
        LiveSessions { sessions: self, known: HashMap::new() }
    }

    /// The dead among a random sample of the sessions.
    pub(super) fn find_dead(&self) -> Result<Vec<DeadSession>, Fault> {
        let mut others = Vec::new();
        self.dir.list(|name| others.extend(SessionId::parse(name).filter(|&id| Some(id) != self.own)))?;
        fastrand::shuffle(&mut others);
        let dead = others.into_iter().take(SAMPLE).filter_map(|id| match self.probe(id) {
            Ok(Probe::Dead(dead)) => Some(dead),
            _ => None,
        });
        Ok(dead.collect())
    }

    pub(super) fn remove_files(&self, id: SessionId) {
        // The FIFO goes first, since only the other file leads a sweep to it.
        let _ = self.dir.remove(&id.fifo());
        let _ = self.dir.remove(&id.to_string());
    }

    pub(super) fn make_fifo(&self, own: &SessionFile) -> Result<File, Fault> {
        self.dir.make_fifo(&own.id.fifo())
    }

    /// An end of a session's FIFO that reports an error once the session's process has gone.
    pub(super) fn fifo_input(&self, id: SessionId) -> Option<File> {
        self.dir.fifo_input(&id.fifo()).ok()?
    }

    /// Wakes a waiter. If that fails, the waiter's own slow check makes up for it.
    pub(super) fn notify(&self, waiter: Entry) {
        if let Ok(Some(mut fifo)) = self.dir.fifo(&waiter.session.fifo()) {
            let _ = fifo.write(&waiter.ticket.to_be_bytes());
        }
    }
}

impl SessionFile {
    /// Fails if others would take us for dead. It goes by path, as they do, so a move counts too.
    pub(super) fn verify(&self) -> Result<(), Fault> {
        match lstat(&self.path) {
            _ if self.is_inherited() => Err(Fault::Expired),
            Ok(found) if (found.st_dev, found.st_ino) == (self.stat.st_dev, self.stat.st_ino) => Ok(()),
            Ok(_) | Err(Errno::NOTDIR) => Err(Fault::Expired),
            Err(errno) => Err(fault(&self.path, errno)),
        }
    }

    /// Replaces its content in place, since the lock belongs to this very file. A reader may see a line torn.
    pub(super) fn write(&self, text: &str) -> Result<(), Fault> {
        let file = self.file.get().ok_or(Fault::Expired)?;
        let written = file.write_all_at(text.as_bytes(), 0).and_then(|()| file.set_len(text.len() as u64));
        written.map_err(|error| fault(&self.path, error))
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.file.get().is_none()
    }
}

/// Probes each session once, for one pass over many entries.
pub(super) struct LiveSessions<'a> {
    sessions: &'a Sessions,
    known: HashMap<SessionId, bool>,
}

impl LiveSessions<'_> {
    pub(super) fn is_alive(&mut self, id: SessionId) -> Result<bool, Fault> {
        if let Some(&alive) = self.known.get(&id) {
            return Ok(alive);
        }
        let alive = self.sessions.is_alive(id)?;
        self.known.insert(id, alive);
        Ok(alive)
    }
}
