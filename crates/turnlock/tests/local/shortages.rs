//! A full disk, and a process with no descriptor to spare. Each test runs in a process of its own.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, iter};

use rustix::process::{Resource, Rlimit, setrlimit};
use turnlock::{Error, ErrorKind};

use crate::site::{Site, ask, digest, names_in, soon, until};

const MARK: &str = "TURNLOCK_TEST_ALONE";

/// Whether this is the test's own process. If not, it runs the test in one, after the shell command `setup`.
fn is_alone(test: &str, launcher: &[&str], setup: &str) -> bool {
    if env::var_os(MARK).is_some() {
        return true;
    }
    let temporary = tempfile::tempdir().unwrap();
    let output = Command::new("env")
        .args(launcher)
        .args(["sh", "-c", &format!(r#"{setup} && exec "$0" --exact shortages::{test}"#)])
        .arg(env::current_exe().unwrap())
        .env(MARK, "1")
        .env("TMPDIR", temporary.path())
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    false
}

/// Like [`is_alone`], with the process's temporary files on a file system of their own, which has these `limits`.
fn is_alone_on_tmpfs(test: &str, limits: &str) -> bool {
    let mount = format!(r#"mount -t tmpfs -o {limits} tmpfs "$TMPDIR""#);
    is_alone(test, &["unshare", "--map-root-user", "--mount"], &mount)
}

/// Uses up the blocks of the file system, and its inodes too if `inodes`. Returns what to delete.
fn fill(site: &Site, inodes: bool) -> PathBuf {
    let ballast = site.outside.path().join("ballast");
    fs::create_dir(&ballast).unwrap();
    let mut file = File::create(ballast.join("blocks")).unwrap();
    while file.write_all(&[0; 4096]).is_ok() {}
    let _ = (0..).take_while(|n| inodes && File::create(ballast.join(n.to_string())).is_ok()).count();
    ballast
}

#[track_caller]
fn assert_full(error: &Error) {
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("the disk is full"), "{error}");
}

#[tokio::test]
async fn a_full_disk_is_named_and_loses_nothing() {
    if !is_alone_on_tmpfs("a_full_disk_is_named_and_loses_nothing", "size=256k,nr_inodes=64") {
        return;
    }
    for inodes in [false, true] {
        let site = Site::new();
        let (holder, waiter) = (site.client().await, site.client().await);
        let first = holder.lock("a").await.unwrap();
        let quitting = ask(&holder, "a");
        site.until_waiting("a", 1).await;
        let waiting = ask(&waiter, "a");
        site.until_waiting("a", 2).await;

        let ballast = fill(&site, inodes);
        assert_full(&holder.lock("b").await.unwrap_err());
        assert_full(&holder.lock_shared("a").await.unwrap_err());
        if inodes {
            assert_full(&turnlock::connect(&site.url("")).await.unwrap_err());
        }
        // Two leases.
        tokio::time::sleep(Duration::from_millis(1200)).await;
        assert!(first.is_held() && !waiting.is_finished());
        assert_eq!(waiter.status("a").await.unwrap().waiters().len(), 2);

        quitting.abort();
        first.release().await.unwrap();
        waiting.await.unwrap().release().await.unwrap();
        fs::remove_dir_all(ballast).unwrap();
        holder.lock("b").await.unwrap().release().await.unwrap();
        until("the files to go", || site.is_idle(2)).await;
    }
}

#[tokio::test]
async fn a_waiter_with_no_room_for_its_note_keeps_its_place() {
    if !is_alone_on_tmpfs("a_waiter_with_no_room_for_its_note_keeps_its_place", "size=256k") {
        return;
    }
    let site = Site::new();
    // No heartbeat of the holder may use the one block for its figures.
    let (holder, waiter) = (turnlock::connect(&site.url("lease=1h")).await.unwrap(), site.client().await);
    let first = holder.lock("a").await.unwrap();
    let one_block = site.write("one-block", "x");
    fill(&site, false);
    fs::remove_file(one_block).unwrap();

    let waiting = ask(&waiter, "a");
    until("the waiter's entry", || site.entries("a").len() == 2).await;
    let entry = site.entries("a").remove(1);
    // Its answer comes after the attempt at a note.
    assert_full(&waiter.lock("b").await.unwrap_err());
    site.until_waiting("a", 0).await;
    first.release().await.unwrap();
    let _second = waiting.await.unwrap();
    assert_eq!(site.entries("a"), [entry]);
}

#[tokio::test]
async fn a_break_that_has_left_its_mark_can_be_finished_on_a_full_disk() {
    if !is_alone_on_tmpfs("a_break_that_has_left_its_mark_can_be_finished_on_a_full_disk", "size=256k") {
        return;
    }
    let (site, session) = (Site::new(), "0123456789abcdef");
    let (_frozen, client) = (site.session(session), site.client().await);
    let record = r#"{"v":1,"mode":"exclusive","label":"","host":"db1","user":"ops","pid":41,"lease_ms":600}"#;
    let entry = site.write(&format!("{}/5.{session}", digest("a")), format!("a\n{record}\n"));
    let token = client.status("a").await.unwrap().holders()[0].token().unwrap();

    fill(&site, false);
    assert_full(&client.break_lock("a", token).await.unwrap_err());
    assert_eq!(names_in(&site.queue("a")), [format!("5.{session}")]);
    File::create(entry.with_added_extension("broken")).unwrap();
    assert!(soon(client.break_lock("a", token)).await.unwrap());
    assert!(!site.queue("a").exists());
}

#[tokio::test]
async fn running_out_of_descriptors_passes() {
    if !is_alone("running_out_of_descriptors_passes", &[], "true") {
        return;
    }
    let site = Site::new();
    let client = turnlock::connect(&site.url("lease=3s")).await.unwrap();
    let (kept, released) = (client.lock("kept").await.unwrap(), client.lock("released").await.unwrap());
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let hoard: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();

    let (releasing, asking) = (tokio::spawn(released.release()), ask(&client, "new"));
    // Long enough for a heartbeat.
    let error = client.lock("brief").timeout(Duration::from_millis(1200)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains("ulimit -n"), "{error}");
    assert!(kept.is_held() && !asking.is_finished());

    drop(hoard);
    soon(releasing).await.unwrap().unwrap();
    asking.await.unwrap().release().await.unwrap();
    kept.release().await.unwrap();
    until("the files to go", || site.is_idle(1)).await;
}
