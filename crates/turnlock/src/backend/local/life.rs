//! The proof of life: one locked file for each session, which its entries name.
//!
//! A session is dead once its file is unlocked or missing, and it never comes back. The lock is
//! `flock`'s, which belongs to the open file: a POSIX lock would be lost as soon as any code in the
//! process closed that file.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use rustix::fs::{FlockOperation, flock, fstat, lstat};
use rustix::io::Errno;

use super::ATTEMPTS;
use super::dir::Dir;
use super::fork::Unshared;
use super::layout::{SESSIONS, SessionId};
use crate::backend::Fault;

/// How many sessions one sweep probes, so that its cost does not grow with the number of clients.
const SAMPLE: usize = 16;

/// Our own proof of life, and the means to check the others'.
pub(super) struct Life {
    pub(super) id: SessionId,
    sessions: Dir,
    file: Unshared,
    path: PathBuf,
}

/// The file of a dead session. While we hold it, nobody can be starting to use it.
pub(super) struct Remains {
    id: SessionId,
    _file: File,
}

enum Probe {
    Alive,
    Dead(Remains),
    Missing,
}

impl Life {
    pub(super) fn begin(root: &Dir) -> Result<Self, Fault> {
        let sessions = root.make_dir(SESSIONS)?.checked()?;
        for _ in 0..ATTEMPTS {
            let id = SessionId::random();
            let name = id.to_string();
            let file = Unshared::new(sessions.create(&name, "")?.ok_or(Fault::Expired)?);
            let fd = file.get().ok_or(Fault::Expired)?;
            // Until it is locked a sweep may take it for remains, but no entry names it yet.
            match flock(fd, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) if fstat(fd).is_ok_and(|stat| stat.st_nlink > 0) => {
                    let path = sessions.path().join(name);
                    return Ok(Self { id, sessions, file, path });
                }
                Ok(()) | Err(Errno::WOULDBLOCK) => {}
                Err(errno) => {
                    let _ = sessions.remove(&name);
                    return Err(sessions.fault(&name, errno));
                }
            }
        }
        Err(root.contended(SESSIONS))
    }

    /// Fails if others would take us for dead. It goes by path, as they do, so a move counts too.
    pub(super) fn verify(&self) -> Result<(), Fault> {
        let file = self.file.get().ok_or(Fault::Expired)?;
        let ours = fstat(file).map_err(|errno| self.sessions.fault("", errno))?;
        match lstat(&self.path) {
            Ok(theirs) if (theirs.st_dev, theirs.st_ino) == (ours.st_dev, ours.st_ino) => Ok(()),
            Ok(_) | Err(Errno::NOTDIR) => Err(Fault::Expired),
            Err(errno) => Err(self.sessions.fault("", errno)),
        }
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.file.get().is_none()
    }

    pub(super) fn end(&self) {
        if let Some(file) = self.file.get() {
            self.remove_files(self.id);
            // Closing would not do: a child may still share the open file, and so its lock.
            let _ = flock(file, FlockOperation::Unlock);
        }
    }

    fn probe(&self, id: SessionId) -> Result<Probe, Fault> {
        let name = id.to_string();
        let Some((file, _)) = self.sessions.file(&name)? else {
            return Ok(Probe::Missing);
        };
        // Shared, so that one probe does not look like life to another.
        match flock(&file, FlockOperation::NonBlockingLockShared) {
            Ok(()) => Ok(Probe::Dead(Remains { id, _file: file })),
            Err(Errno::WOULDBLOCK) => Ok(Probe::Alive),
            Err(errno) => Err(self.sessions.fault(&name, errno)),
        }
    }

    pub(super) fn is_alive(&self, id: SessionId) -> Result<bool, Fault> {
        Ok(id == self.id || matches!(self.probe(id)?, Probe::Alive))
    }

    pub(super) fn census(&self) -> Census<'_> {
        Census { life: self, known: HashMap::new() }
    }

    /// The dead among a random sample of the sessions.
    pub(super) fn find_remains(&self) -> Result<Vec<Remains>, Fault> {
        let mut others = Vec::new();
        self.sessions.list(|name| others.extend(SessionId::parse(name).filter(|&id| id != self.id)))?;
        if others.len() > SAMPLE {
            let start = SessionId::random();
            others.sort_unstable_by_key(|&id| (id < start, id));
        }
        let dead = others.into_iter().take(SAMPLE).filter_map(|id| match self.probe(id) {
            Ok(Probe::Dead(remains)) => Some(remains),
            _ => None,
        });
        Ok(dead.collect())
    }

    pub(super) fn bury(&self, remains: Remains) {
        self.remove_files(remains.id);
    }

    fn remove_files(&self, id: SessionId) {
        // The bell goes first, since only the other file leads a sweep to it.
        let _ = self.sessions.remove(&id.bell());
        let _ = self.sessions.remove(&id.to_string());
    }

    pub(super) fn make_bell(&self) -> Result<File, Fault> {
        self.sessions.make_fifo(&self.id.bell())
    }

    /// An end of a session's bell that reports an error once the session's process has gone.
    pub(super) fn bell_input(&self, session: SessionId) -> Option<File> {
        self.sessions.fifo_input(&session.bell()).ok()?
    }

    /// Wakes the waiter with `ticket`. A ring that fails is made up for by the waiter's own slow check.
    pub(super) fn ring(&self, session: SessionId, ticket: u64) {
        if let Ok(Some(mut bell)) = self.sessions.fifo(&session.bell()) {
            let _ = bell.write(&ticket.to_be_bytes());
        }
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        self.end();
    }
}

/// Probes each session once, for one pass over many entries.
pub(super) struct Census<'a> {
    life: &'a Life,
    known: HashMap<SessionId, bool>,
}

impl Census<'_> {
    pub(super) fn is_alive(&mut self, id: SessionId) -> Result<bool, Fault> {
        if let Some(&alive) = self.known.get(&id) {
            return Ok(alive);
        }
        let alive = self.life.is_alive(id)?;
        self.known.insert(id, alive);
        Ok(alive)
    }
}
