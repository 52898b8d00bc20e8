//! What clients must do when their process forks or exits.
//!
//! This is all that the library does to the process as a whole:
//!
//! | What | Where | From |
//! | --- | --- | --- |
//! | An exit hook, and the list of clients for it | here | the first connect or listener |
//! | Fork hooks that count forks, and close the local backend's locked files in the child | here | the first connect or listener |
//! | Counters, and the list of listeners | `telemetry/counts.rs`, `telemetry/listeners.rs` | the first use |
//! | A queue of events and metrics, with its thread | `telemetry/queue.rs` | the first report |
//! | A `tracing` subscriber, in force only on the clients' threads | `telemetry/forward.rs` | when the program has one |
//! | OpenSSL's own start-up | `backend/tls` | the first TLS client |

use std::sync::{Arc, Once, Weak, mpsc};
use std::time::{Duration, Instant};

use super::hub::Hub;
use crate::backend::fork;
use crate::per_process::{self, PerProcess};
use crate::sync::Mutex;
use crate::telemetry;

const EXIT_PATIENCE: Duration = Duration::from_secs(1);
const EXIT_POLL: Duration = Duration::from_micros(200);

static HUBS: PerProcess<Mutex<Vec<Weak<Hub>>>> = PerProcess::new();

pub(crate) fn install_hooks() {
    static HOOKS: Once = Once::new();
    // SAFETY: the hooks live as long as the program, and those for a fork only touch atomics and close descriptors.
    HOOKS.call_once(|| unsafe {
        libc::atexit(drain_all);
        libc::pthread_atfork(
            Some(fork::before_fork),
            Some(fork::after_fork_in_parent),
            Some(after_fork_in_child),
        );
    });
}

pub(super) fn drain_at_exit(hub: &Arc<Hub>) {
    let mut hubs = HUBS.get_or_init(Mutex::default).lock();
    hubs.retain(|hub| hub.strong_count() > 0);
    hubs.push(Arc::downgrade(hub));
}

extern "C" fn after_fork_in_child() {
    per_process::note_fork();
    fork::close_in_child();
}

/// Other threads run on after this, for as long as later exit hooks take. So a live guard keeps its lock, and
/// its client stays open: on ZooKeeper and locally, the end of a session would free all its entries.
pub(crate) extern "C" fn drain_all() {
    let deadline = Instant::now() + EXIT_PATIENCE;
    let Some(hubs) = HUBS.get() else { return };
    let ours: Vec<_> = hubs.lock().iter().filter_map(Weak::upgrade).collect();
    for hub in &ours {
        // This thread's locals are gone by now, and the client's own thread still has its.
        let draining = hub.clone();
        hub.runtime.spawn(async move { draining.drain() });
    }
    let is_done = |hub: &Arc<Hub>| *hub.finished.borrow() || hub.state.lock().engine.has_only_holders_left();
    while !ours.iter().all(is_done) && Instant::now() < deadline {
        std::thread::sleep(EXIT_POLL);
    }
    let (signal, flushed) = mpsc::channel::<()>();
    telemetry::flush(signal);
    let _ = flushed.recv_timeout(telemetry::FLUSH_PATIENCE);
}
