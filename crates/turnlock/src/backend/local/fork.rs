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

static FORKS_BEGUN: AtomicUsize = AtomicUsize::new(0);
static FORKS_ENDED: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Unshared {
    file: ManuallyDrop<File>,
    slot: Option<&'static AtomicI32>,
    pid: u32,
}

pub(crate) extern "C" fn before_fork() {
    FORKS_BEGUN.fetch_add(1, Ordering::SeqCst);
}

/// musl runs this without [`before_fork`] if the hooks are installed in the middle of a fork.
pub(crate) extern "C" fn after_fork_in_parent() {
    let one_more = |ended| (ended < FORKS_BEGUN.load(Ordering::SeqCst)).then_some(ended + 1);
    let _ = FORKS_ENDED.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more);
}

/// For the fork hook, so it does only what a signal handler may do.
pub(crate) fn close_in_child() {
    FORKS_ENDED.store(FORKS_BEGUN.load(Ordering::SeqCst), Ordering::SeqCst);
    for fd in SLOTS.iter().map(|slot| slot.swap(FREE, Ordering::SeqCst)).filter(|&fd| fd != FREE) {
        // SAFETY: in a child, the `Unshared` that owns the descriptor neither lends nor closes it.
        unsafe { libc::close(fd) };
    }
}

impl Unshared {
    /// `None` if another thread forks meanwhile. Its child may have the file, from before it had a slot.
    pub(super) fn open(open: impl FnOnce() -> Result<File, Fault>) -> Result<Option<Self>, Fault> {
        let ended = FORKS_ENDED.load(Ordering::SeqCst);
        let file = open()?;
        let fd = file.as_raw_fd();
        let slot = SLOTS
            .iter()
            .find(|slot| slot.compare_exchange(FREE, fd, Ordering::SeqCst, Ordering::SeqCst).is_ok());
        let file = Self { file: ManuallyDrop::new(file), slot, pid: std::process::id() };
        Ok((FORKS_BEGUN.load(Ordering::SeqCst) == ended).then_some(file))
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
    fn a_file_is_given_up_if_any_part_of_a_fork_comes_while_it_is_opened() {
        let is_kept = |meanwhile: &[extern "C" fn()]| {
            let open = || {
                meanwhile.iter().for_each(|hook| hook());
                Ok(tempfile::tempfile().unwrap())
            };
            Unshared::open(open).unwrap().is_some()
        };
        assert!(!is_kept(&[before_fork, after_fork_in_parent]));
        assert!(!is_kept(&[before_fork]));
        assert!(!is_kept(&[]));
        assert!(!is_kept(&[after_fork_in_parent]));
        // As on musl, for a fork that began before there were hooks.
        after_fork_in_parent();
        // Another test's thread may fork too.
        testbed::eventually("a file that is kept", || is_kept(&[]));
    }
}
