//! Processes that die, freeze, fork and exec.

use std::fs;
use std::process::Command;
use std::time::Duration;

use testbed::Process;

use crate::child::Child;
use crate::site::{Site, ask, assert_busy, names_in, soon, until};

fn connected(site: &Site, options: &str) -> Child {
    Child::after(&[&format!("connect {}", site.url(options))])
}

#[tokio::test]
async fn the_dead_free_their_lock_long_before_any_lease() {
    let site = Site::new();
    let doomed = connected(&site, "lease=24h&fairness=strict");
    doomed.must("lock a");
    doomed.must("lock b");
    for _ in 0..49 {
        doomed.must("queue a");
    }
    site.until_waiting("a", 49).await;
    let client = turnlock::connect(&site.url("lease=24h")).await.unwrap();
    let waiting = ask(&client, "a");
    site.until_waiting("a", 50).await;
    doomed.0.kill();
    waiting.await.unwrap().release().await.unwrap();

    // Nobody asks for the other name. The next client to come clears it away.
    let _next = turnlock::connect(&site.url("lease=24h")).await.unwrap();
    until("the sweep", || site.is_idle(2)).await;
}

#[tokio::test]
async fn a_late_heartbeat_is_no_loss() {
    let site = Site::new();
    let holder = connected(&site, "lease=300ms");
    holder.must("lock a");
    holder.0.freeze();
    tokio::time::sleep(Duration::from_millis(700)).await;
    assert_busy(&site.client().await, "a").await;
    holder.0.send_line("check-held");
    holder.0.thaw();
    assert_eq!(holder.answer(), "ok");
    holder.must("release");
}

#[tokio::test]
async fn a_frozen_holder_can_be_broken_and_knows_it_on_waking() {
    let site = Site::new();
    let holder = connected(&site, "lease=300ms");
    holder.must("lock a");
    holder.0.freeze();
    let client = site.client().await;
    let token = client.status("a").await.unwrap().holders()[0].token().unwrap();
    assert!(soon(client.break_lock("a", token)).await.unwrap());
    let _guard = client.lock("a").try_now().await.unwrap();
    holder.0.send_line("check-lost");
    holder.0.thaw();
    assert_eq!(holder.answer(), "ok");
}

#[tokio::test]
async fn a_process_stopped_at_any_point_holds_up_nobody() {
    let site = Site::new();
    let client = site.client().await;
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5 {
        let busy = connected(&site, "fairness=strict");
        busy.must("churn a");
        for _ in 0..30 {
            busy.0.thaw();
            std::thread::sleep(Duration::from_micros(rng.u64(100..2000)));
            busy.0.freeze();
            soon(client.lock("b").try_now()).await.unwrap().release().await.unwrap();
            while let [holder, ..] = soon(client.status("a")).await.unwrap().holders() {
                soon(client.break_lock("a", holder.token().unwrap()).force()).await.unwrap();
            }
            soon(client.lock("a").try_now()).await.unwrap().release().await.unwrap();
        }
        busy.0.thaw();
        busy.must("outlast-ms 2");
        busy.0.kill();
        soon(client.lock("a").try_now()).await.unwrap().release().await.unwrap();
    }
    until("the sweep", || site.is_idle(1)).await;
}

#[tokio::test]
async fn a_forked_child_keeps_no_released_lock() {
    let site = Site::new();
    let parent = connected(&site, "");
    parent.must("lock a");
    let sessions = site.root.join("sessions");
    let session = fs::File::open(sessions.join(&names_in(&sessions)[0])).unwrap();
    parent.must("fork without handlers");
    let client = site.client().await;
    assert_busy(&client, "a").await;
    parent.must("release");
    drop(client.lock("a").try_now().await.unwrap());
    parent.must("close");
    until("the session's lock to go", || session.try_lock_shared().is_ok()).await;
}

#[tokio::test]
async fn a_forked_child_keeps_no_lock_of_a_killed_parent() {
    let site = Site::new();
    let parent = connected(&site, "");
    parent.must("lock a");
    parent.must("fork");
    let client = site.client().await;
    assert_busy(&client, "a").await;
    // `kill` would close the standard input, and so end the forked child too.
    parent.0.signal(rustix::process::Signal::KILL);
    drop(soon(client.lock("a")).await.unwrap());
}

#[tokio::test]
async fn a_program_that_we_start_inherits_no_descriptor() {
    let site = Site::new();
    let client = site.client().await;
    let _guard = client.lock("a").await.unwrap();
    let _waiting = ask(&client, "a");
    site.until_waiting("a", 1).await;
    let program = Process::spawn(&mut Command::new("cat"));
    program.send_line("started");
    program.read_line();
    let open_here = |pid: u32| {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        descriptors
            .filter_map(|fd| fs::read_link(fd.path()).ok())
            .filter(|to| to.starts_with(&site.root))
            .count()
    };
    assert!(open_here(std::process::id()) >= 4);
    assert_eq!(open_here(program.pid()), 0);
}
