//! What locks cost in connections and round trips.

use futures_util::future::try_join_all;
use mysql_async::prelude::Queryable;
use testbed::{Direction, Proxy, eventually};
use turnlock::Client;

use super::support::*;

/// With a lease so long that no heartbeat is counted.
async fn proxied(database: &Database<'_>) -> (Proxy, Client) {
    let proxy = Proxy::to(database.server.addr());
    let client = connect(&(database.url_as("root", proxy.addr()) + "?lease=1h")).await;
    (proxy, client)
}

/// The name of the only entry's user lock, and a way to ask the server whether that is free.
fn holders_user_lock(database: &Database<'_>) -> (String, impl Fn() -> String) {
    let name = database.sql("SELECT CONCAT('turnlock:', id) FROM turnlock_entries WHERE name <> ''");
    let is_free = format!("SELECT IS_FREE_LOCK('{name}')");
    (name, move || database.sql(&is_free))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_free_lock_and_its_release_are_one_round_trip_each_on_one_connection() {
    let database = Database::new();
    let (proxy, client) = proxied(&database).await;
    for name in ["a", "a", "b"] {
        let before = proxy.traffic();
        let held = client.lock(name).await.unwrap();
        assert_eq!((proxy.traffic() - before).flights, 1);
        held.release().await.unwrap();
        assert_eq!((proxy.traffic() - before).flights, 2);
    }
    assert_eq!(proxy.peak_connections(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_blocks_on_the_holders_user_lock_and_does_not_poll() {
    let database = Database::new();
    let held = database.client().await.lock("a").await.unwrap();
    let (user_lock, is_free) = holders_user_lock(&database);
    let (proxy, client) = proxied(&database).await;
    proxy.record();
    let waiter = wait_for(&client, "a");
    database.await_statement(&format!("SET @turnlock = GET_LOCK(''{user_lock}"));
    assert_eq!(is_free(), "0");

    held.release().await.unwrap();
    let _next = soon(waiter).await.unwrap().unwrap();
    assert_eq!(is_free(), "1");
    assert!(!String::from_utf8_lossy(&proxy.recorded(Direction::ToServer)).contains("BETWEEN"));
    assert_eq!(proxy.peak_connections(), 1);
}

/// Otherwise the next waiter would wake too soon, find the row still there, and poll from then on.
#[tokio::test(flavor = "multi_thread")]
async fn a_release_keeps_its_user_lock_until_it_has_locked_its_row() {
    let database = Database::new();
    let (_proxy, client) = proxied(&database).await;
    let held = client.lock("a").await.unwrap();
    let (_, is_free) = holders_user_lock(&database);
    let mut rival = database.begin("SELECT * FROM turnlock_entries WHERE name = 'a' FOR UPDATE").await;
    let release = tokio::spawn(held.release());
    database.await_statement("DELETE FROM turnlock_entries");
    assert_eq!(is_free(), "0");

    rival.query_drop("COMMIT").await.unwrap();
    soon(release).await.unwrap().unwrap();
    assert_eq!(is_free(), "1");
}

#[tokio::test(flavor = "multi_thread")]
async fn holding_or_awaiting_a_thousand_names_takes_six_connections_at_most() {
    let database = Database::new();
    let proxies = [(); 2].map(|()| Proxy::to(database.server.addr()));
    let holder = connect(&database.url_as("root", proxies[0].addr())).await;
    let waiter = connect(&database.url_as("root", proxies[1].addr())).await;
    let names: Vec<_> = (0..1000).map(|index| index.to_string()).collect();

    let held = try_join_all(names.iter().map(|name| holder.lock(name).into_future())).await.unwrap();
    let waits: Vec<_> = names.iter().map(|name| wait_for(&waiter, name)).collect();
    database.await_entries(2000);
    let unrenewed =
        "SELECT COUNT(*) FROM turnlock_entries WHERE expires_at <= created_at + INTERVAL 30 SECOND";
    testbed::eventually("a heartbeat for every entry", || database.sql(unrenewed) == "0");
    assert!(waits.iter().all(|wait| !wait.is_finished()));

    try_join_all(held.into_iter().map(|guard| guard.release())).await.unwrap();
    for granted in soon(try_join_all(waits)).await.unwrap() {
        assert!(granted.unwrap().is_held());
    }
    database.await_entries(0);
    for proxy in proxies {
        assert!(proxy.peak_connections() <= 6, "{} connections", proxy.peak_connections());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_release_that_is_repeated_on_a_new_connection_is_no_loss() {
    let database = Database::new();
    let (proxy, client) = proxied(&database).await;
    let held = client.lock("a").await.unwrap();
    let lost = proxy.lose_reply_to(b"DELETE FROM turnlock_entries WHERE id");
    held.release().await.unwrap();
    assert!(lost.fired());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_add_that_fails_halfway_while_its_client_is_cut_off_frees_the_counter() {
    let database = Database::new();
    let ((proxy, client), other) = (proxied(&database).await, database.client().await);
    let mut rival = database.begin("SELECT * FROM turnlock_entries FOR UPDATE").await;
    let _waiter = wait_for(&client, "a");
    database.await_statement("INSERT INTO turnlock_entries");
    proxy.silence(Direction::Both);
    let insert = "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'INSERT%'";
    testbed::eventually("the end of its wait for the lock", || database.sql(insert).is_empty());
    rival.query_drop("COMMIT").await.unwrap();

    soon(other.lock("a")).await.unwrap().release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn no_request_starts_as_those_do_that_a_proxy_sends_to_a_replica() {
    let database = Database::new();
    let proxy = Proxy::to(database.server.addr());
    let client = connect(&(database.url_as("root", proxy.addr()) + "?lease=9s&fairness=strict")).await;
    proxy.record();
    plant(&database, "a", 1, -1);
    let held = client.lock("a").await.unwrap();
    let waiter = wait_for(&client, "a");
    database.await_entries(2);
    client.list("").await.unwrap();
    await_heartbeat(&held);
    held.release().await.unwrap();
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();

    // A request has the sequence number 0, and the command 3.
    let sent = String::from_utf8_lossy(&proxy.recorded(Direction::ToServer)).into_owned();
    assert!(sent.contains("\0\x03(SELECT") && !sent.contains("\0\x03SELECT"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_that_wakes_before_a_delete_is_committed_is_not_granted_on_it() {
    let database = Database::new();
    let (proxy, holder) = proxied(&database).await;
    let held = holder.lock("a").await.unwrap();
    let (waiters_proxy, client) = proxied(&database).await;
    let waiter = wait_for(&client, "a");
    database.await_statement("SET @turnlock = GET_LOCK");
    let ticket = i64::from(held.token()) >> 8;
    let mut rival =
        database.begin(&format!("DELETE FROM turnlock_entries WHERE name = 'a' AND ticket = {ticket}")).await;
    // This frees the holder's user lock.
    proxy.reset();
    database.await_statement("SELECT 1 FROM turnlock_entries");
    let before = waiters_proxy.traffic();
    testbed::eventually("its read", || (waiters_proxy.traffic() - before).flights >= 2);
    rival.query_drop("ROLLBACK").await.unwrap();

    assert_busy(&database.client().await, "a").await;
    assert!(!waiter.is_finished());
    held.release().await.unwrap();
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();
}

/// The server takes the wait of the 32nd in a chain for a deadlock.
#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_that_was_too_far_back_to_block_does_so_once_the_queue_has_moved() {
    let database = Database::new();
    let mut held = database.client().await.lock("a").await.unwrap();
    let mut waiters = Vec::new();
    for ahead in 1..=40 {
        let client = database.client().await;
        waiters.push(wait_for(&client, "a"));
        database.await_entries(ahead + 1);
    }
    for waiter in waiters.drain(..15) {
        held.release().await.unwrap();
        held = soon(waiter).await.unwrap().unwrap();
    }
    let blocked =
        "SELECT COUNT(*) FROM information_schema.processlist WHERE db = DATABASE() AND state = 'User lock'";
    eventually("all waiters to block", || database.sql(blocked) == waiters.len().to_string());
}
