//! Deleting by hand is a forced break, from which clients recover.

use std::fs;

use futures_util::future::join_all;

use crate::site::{Site, ask, assert_busy, digest, names_in, soon, ticket, until};

async fn recovers_from(delete: impl Fn(&Site)) {
    let site = Site::new();
    let (holder, waiter) = (site.client().await, site.client().await);
    let first = holder.lock("a").await.unwrap();
    let waiting = ask(&waiter, "a");
    site.until_waiting("a", 1).await;

    delete(&site);
    soon(first.lost()).await;
    assert!(!first.is_held());
    let second = waiting.await.unwrap();
    assert!(second.token() > first.token());
    drop(first);

    // A client that recovers before the deletion has ended may lose its lock once more.
    drop(second);
    let third = soon(waiter.lock("a")).await.unwrap();
    assert_busy(&site.client().await, "a").await;
    third.release().await.unwrap();
    drop(soon(holder.lock("a")).await.unwrap());
}

#[tokio::test]
async fn the_directory_is_deleted() {
    recovers_from(|site| while fs::remove_dir_all(&site.root).is_err() {}).await;
}

#[tokio::test]
async fn the_directory_is_moved() {
    recovers_from(|site| fs::rename(&site.root, site.outside.path().join("old")).unwrap()).await;
}

#[tokio::test]
async fn the_sessions_are_deleted() {
    recovers_from(|site| while fs::remove_dir_all(site.root.join("sessions")).is_err() {}).await;
}

#[tokio::test]
async fn a_queue_is_deleted() {
    recovers_from(|site| fs::rename(site.queue("a"), site.outside.path().join("old")).unwrap()).await;
}

#[tokio::test]
async fn the_holders_entry_is_deleted() {
    recovers_from(|site| fs::remove_file(&site.entries("a")[0]).unwrap()).await;
}

#[tokio::test]
async fn a_waiter_whose_entry_is_deleted_rejoins() {
    let site = Site::new();
    let (holder, waiter) = (site.client().await, site.client().await);
    let guard = holder.lock("a").await.unwrap();
    let waiting = ask(&waiter, "a");
    site.until_waiting("a", 1).await;
    fs::remove_file(&site.entries("a")[1]).unwrap();
    until("the waiter to rejoin", || site.entries("a").len() == 2).await;
    assert!(guard.is_held() && !waiting.is_finished());
    guard.release().await.unwrap();
    waiting.await.unwrap().release().await.unwrap();
    until("the files to go", || site.is_idle(2)).await;
}

#[tokio::test]
async fn a_lost_counter_lets_nobody_jump_the_queue() {
    let site = Site::new();
    // As a clock leaves it that has since been set back.
    site.write("counter/9000000000000000", "");
    let client = site.client().await;
    let first = client.lock("a").await.unwrap();
    assert_eq!(ticket(first.token()), 9_000_000_000_000_001);
    fs::remove_dir_all(site.root.join("counter")).unwrap();
    assert!(client.lock("b").await.unwrap().token() > first.token());
    assert_busy(&client, "a").await;

    let counter = site.root.join("counter");
    fs::remove_file(counter.join(&names_in(&counter)[0])).unwrap();
    assert_busy(&client, "a").await;

    // As an old backup leaves it.
    fs::rename(counter.join(&names_in(&counter)[0]), counter.join("5")).unwrap();
    assert_busy(&client, "a").await;
    let token = first.token();
    first.release().await.unwrap();
    assert!(soon(client.lock("a")).await.unwrap().token() > token);
}

/// Whoever comes second must not take the first's word that the counter is right.
#[tokio::test]
async fn a_lost_counter_lets_nobody_in_a_crowd_jump_the_queue() {
    let site = Site::new();
    site.write("counter/9000000000000000", "");
    let clients = join_all((0..8).map(|_| site.client())).await;
    let held = clients[0].lock("a").await.unwrap();
    for _ in 0..100 {
        while fs::remove_dir_all(site.root.join("counter")).is_err() {}
        let waiting: Vec<_> = clients.iter().map(|client| ask(client, "a")).collect();
        until("the crowd", || site.entries("a").len() == 1 + clients.len()).await;
        let status = clients[0].status("a").await.unwrap();
        assert_eq!(status.holders()[0].token(), Some(held.token()));
        waiting.iter().for_each(|waiter| waiter.abort());
        until("the crowd to leave", || site.entries("a").len() == 1).await;
    }
}

#[tokio::test]
async fn a_damaged_counter_is_refused_by_name() {
    for count in ["nonsense", "36028797018963967"] {
        let site = Site::new();
        site.write(&format!("counter/{count}"), "");
        let error = soon(site.client().await.lock("a")).await.unwrap_err();
        assert!(error.to_string().contains("ticket counter"), "{error}");
        until("the draft to go", || !names_in(&site.root).contains(&digest("a"))).await;
    }
}
