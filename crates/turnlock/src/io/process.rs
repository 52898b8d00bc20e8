//! What clients must do when their process forks or exits.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::hub::Hub;

const EXIT_PATIENCE: Duration = Duration::from_secs(1);

static HUBS: Mutex<Vec<Weak<Hub>>> = Mutex::new(Vec::new());
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Differs between a process and its forked child. Cheaper than asking for the pid.
pub(super) fn generation() -> u64 {
    FORKS.load(Ordering::Relaxed)
}

pub(super) fn close_at_exit(hub: &Arc<Hub>) {
    static HOOKS: Once = Once::new();
    // SAFETY: both hooks live as long as the program, and the one for the child only touches an atomic.
    HOOKS.call_once(|| unsafe {
        libc::atexit(close_all);
        libc::pthread_atfork(None, None, Some(count_fork));
    });
    let mut hubs = HUBS.lock();
    hubs.retain(|hub| hub.strong_count() > 0);
    hubs.push(Arc::downgrade(hub));
}

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

extern "C" fn close_all() {
    let deadline = Instant::now() + EXIT_PATIENCE;
    let Some(hubs) = HUBS.try_lock_until(deadline) else { return };
    let ours: Vec<_> = hubs.iter().filter_map(Weak::upgrade).filter(|hub| !hub.is_inherited()).collect();
    drop(hubs);
    for hub in &ours {
        // This thread's locals are gone by now, and users' wakers and subscribers may need theirs.
        let closing = hub.clone();
        hub.runtime.spawn(async move { closing.close() });
    }
    for hub in ours {
        hub.exiting.wait_while_until(&mut hub.state.lock(), |_| !*hub.finished.borrow(), deadline);
    }
}
