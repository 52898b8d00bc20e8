//! A file that a forked child does not keep open.
//!
//! Close-on-exec does nothing for a child that never execs. Such a child would share the session's
//! file lock, and keep a killed parent's entries alive.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use crate::backend::Fault;

const FREE: i32 = -1;

/// The descriptors that a child closes. Atomics, since a child must not take a lock. Sessions beyond
/// this many are inherited, and still end when they are closed.
static SLOTS: [AtomicI32; 1024] = [const { AtomicI32::new(FREE) }; _];

static FORKS: Forks = Forks::new();

struct Forks {
    begun: AtomicUsize,
    ended: AtomicUsize,
}

pub(super) struct Unshared {
    file: ManuallyDrop<File>,
    slot: Option<&'static AtomicI32>,
    pid: u32,
}

impl Forks {
    const fn new() -> Self {
        Self { begun: AtomicUsize::new(0), ended: AtomicUsize::new(0) }
    }

    fn begin(&self) {
        self.begun.fetch_add(1, Ordering::SeqCst);
    }

    /// On musl this comes without [`Self::begin`] if the hooks are installed in the middle of a fork.
    fn end(&self) {
        let one_more = |ended| (ended < self.begun.load(Ordering::SeqCst)).then_some(ended + 1);
        let _ = self.ended.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more);
    }

    /// What `work` returns, unless a fork was under way during any part of it.
    fn unless_overlapping<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let ended = self.ended.load(Ordering::SeqCst);
        let result = work();
        (self.begun.load(Ordering::SeqCst) == ended).then_some(result)
    }
}

pub(crate) extern "C" fn before_fork() {
    FORKS.begin();
}

pub(crate) extern "C" fn after_fork_in_parent() {
    FORKS.end();
}

/// For the fork hook, so it does only what a signal handler may do.
pub(crate) fn close_in_child() {
    FORKS.ended.store(FORKS.begun.load(Ordering::SeqCst), Ordering::SeqCst);
    for fd in SLOTS.iter().map(|slot| slot.swap(FREE, Ordering::SeqCst)).filter(|&fd| fd != FREE) {
        // SAFETY: in a child, the `Unshared` that owns the descriptor neither lends nor closes it.
        unsafe { libc::close(fd) };
    }
}

impl Unshared {
    /// `None` if another thread forks meanwhile. Its child may have the file, from before it had a slot.
    pub(super) fn open(open: impl FnOnce() -> Result<File, Fault>) -> Result<Option<Self>, Fault> {
        FORKS.unless_overlapping(|| open().map(Self::new)).transpose()
    }

    fn new(file: File) -> Self {
        let fd = file.as_raw_fd();
        let slot = SLOTS
            .iter()
            .find(|slot| slot.compare_exchange(FREE, fd, Ordering::SeqCst, Ordering::SeqCst).is_ok());
        Self { file: ManuallyDrop::new(file), slot, pid: std::process::id() }
    }

    /// `None` in a forked child.
    pub(super) fn get(&self) -> Option<&File> {
        (self.pid == std::process::id()).then_some(&self.file)
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        if self.get().is_some() {
            if let Some(slot) = self.slot {
                slot.store(FREE, Ordering::SeqCst);
            }
            // SAFETY: the file is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_of_a_fork_is_noticed() {
        // Not the process's own count, or other tests could open no session meanwhile.
        let forks = Forks::new();
        let is_missed = |meanwhile: &[fn(&Forks)]| {
            forks.unless_overlapping(|| meanwhile.iter().for_each(|hook| hook(&forks))).is_some()
        };
        assert!(!is_missed(&[Forks::begin, Forks::end]));
        assert!(!is_missed(&[Forks::begin]));
        assert!(!is_missed(&[]));
        assert!(!is_missed(&[Forks::end]));
        // As on musl, for a fork that began before there were hooks.
        forks.end();
        assert!(is_missed(&[]));
    }
}
