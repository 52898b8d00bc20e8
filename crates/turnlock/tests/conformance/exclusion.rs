//! One holder at a time, under any name, with rising tokens.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use turnlock::{ErrorKind, LossReason};

use crate::fixture::{Site, Waiter, assert_mentions, fails, soon};

async fn a_second_client_waits_for_the_release(site: &Site) {
    let [first, second] = site.clients().await;
    let guard = first.lock("a").await.unwrap();
    let token = guard.token();
    assert!(guard.is_held());
    assert_eq!(guard.name(), "a");
    assert!(i64::from(token) > 0);

    let waiter = site.enqueue("a", second.lock("a")).await;
    waiter.still_waits().await;
    guard.release().await.unwrap();
    let next = waiter.granted().await;
    assert!(next.token() > token);

    next.release().await.unwrap();
    assert_eq!(site.queue("a").await, (0, 0));
}

async fn two_tasks_of_one_client_exclude_each_other(site: &Site) {
    let client = site.client().await;
    let guard = client.lock("a").await.unwrap();
    fails(ErrorKind::Busy, client.lock("a").try_now().await);
    let waiter = Waiter::spawn(client.clone().lock("a"));
    waiter.still_waits().await;
    let token = guard.token();
    drop(guard);
    assert!(waiter.granted().await.token() > token);
}

async fn contenders_take_turns_with_rising_tokens(site: &Site) {
    let tokens = Arc::new(Mutex::new(Vec::new()));
    let clients = site.clients::<4>().await;
    let tasks = clients.iter().cycle().take(8).map(|client| {
        let (client, tokens) = (client.clone(), tokens.clone());
        tokio::spawn(async move {
            for _ in 0..25 {
                let guard = client.lock("a").await.unwrap();
                let mut copy = tokens.lock().clone();
                tokio::time::sleep(Duration::from_micros(1)).await;
                copy.push(guard.token());
                *tokens.lock() = copy;
            }
        })
    });
    try_join_all(tasks).await.unwrap();
    let tokens = tokens.lock();
    assert_eq!(tokens.len(), 200, "an update was lost");
    assert!(tokens.is_sorted_by(|earlier, later| earlier < later), "{tokens:?}");
}

async fn one_of_twenty_simultaneous_tries_wins(site: &Site) {
    let clients = site.clients::<20>().await;
    for name in ["a", "b", "c/d/e"] {
        let outcomes = join_all(clients.iter().map(|client| client.lock(name).try_now())).await;
        let (won, lost): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
        assert_eq!(won.len(), 1);
        for outcome in lost {
            fails(ErrorKind::Busy, outcome);
        }
        site.until_queue(name, 1, 0).await;
    }
}

async fn a_try_succeeds_right_after_dropping_ones_own_guard(site: &Site) {
    let client = site.client().await;
    for _ in 0..30 {
        drop(client.lock("a").try_now().await.unwrap());
        drop(client.lock_shared("a").try_now().await.unwrap());
        drop(client.lock("a").label("other").try_now().await.unwrap());
    }
}

async fn refusals_name_the_lock_and_its_holder(site: &Site) {
    let [holder, other] = site.clients().await;
    let _guard = holder.lock("billing").label("nightly \u{1b}[31mrun").await.unwrap();
    let host = site.status("billing").await.holders()[0].host().unwrap().to_owned();

    let busy = fails(ErrorKind::Busy, other.lock("billing").try_now().await);
    let (limit, start) = (Duration::from_secs(2), Instant::now());
    let timeout = fails(ErrorKind::Timeout, soon(other.lock("billing").timeout(limit)).await);
    assert!(start.elapsed() >= limit);

    for error in [busy, timeout] {
        assert_eq!(error.name(), Some("billing"));
        assert_mentions(&error, &["billing", "nightly", &host, &std::process::id().to_string()]);
        assert!(!error.to_string().contains('\u{1b}'), "a label reaches the terminal unescaped");
    }
    site.until_queue("billing", 1, 0).await;
}

async fn a_zero_timeout_takes_a_free_lock_and_does_not_wait(site: &Site) {
    let [holder, other] = site.clients().await;
    let _guard = holder.lock("a").timeout(Duration::ZERO).await.unwrap();
    let error = soon(other.lock("a").timeout(Duration::ZERO)).await.unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Busy | ErrorKind::Timeout), "{error:?}");
}

async fn the_longest_durations_mean_no_limit(site: &Site) {
    let [holder, other] = site.clients().await;
    let guard = holder.lock("a").await.unwrap();
    let waiter = site.enqueue("a", other.lock("a").timeout(Duration::MAX).max_hold(Duration::MAX)).await;
    drop(guard);
    assert!(waiter.granted().await.is_held());
}

async fn every_name_is_its_own_lock(site: &Site) {
    let [holder, other] = site.clients().await;
    let long = ["x".repeat(255), "x".repeat(254) + "y", "🔒".repeat(63), "%".repeat(255), "a/".repeat(127)];
    let odd = [
        "a",
        "A",
        "a ",
        " a",
        "a/b",
        "a/",
        "a//b",
        "a/.",
        "a/..",
        ".",
        "..",
        "../a",
        "a/lock-0000000000",
        "a/_c_x",
        "库存",
        "🔒",
        "🔓",
        "é",
        "e\u{301}",
        "%",
        "%25",
        "%61",
        "_",
        "*",
        "'{x}",
        "{x}",
        "\"",
        "\\",
        "?",
        "a:b",
        "a;b",
        "zookeeper",
    ];
    let mut names: Vec<&str> = odd.into_iter().chain(long.iter().map(String::as_str)).collect();

    let mut guards = Vec::new();
    for name in &names {
        guards.push(holder.lock(name).try_now().await.unwrap());
        assert_eq!(guards.last().unwrap().name(), *name);
    }
    for name in &names {
        fails(ErrorKind::Busy, other.lock(name).try_now().await);
    }
    names.sort_unstable();
    let listed = other.list("").await.unwrap();
    assert_eq!(listed.iter().map(|status| status.name()).collect::<Vec<_>>(), names);

    // `a` goes first, so it must be free while the names under it are held.
    for guard in guards {
        let name = guard.name().to_owned();
        guard.release().await.unwrap();
        other.lock(name).try_now().await.unwrap().release().await.unwrap();
    }
}

async fn tokens_rise_across_idleness_and_clients(site: &Site) {
    let mut previous = None;
    for _ in 0..3 {
        let client = site.client().await;
        let token = Some(client.lock("a/b").await.unwrap().token());
        assert!(token > previous);
        previous = token;
        client.close().await.unwrap();
        // Long enough for ZooKeeper to reap the parents, which starts their sequence again.
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn close_ends_everything_for_every_clone(site: &Site) {
    let [client, other] = site.clients().await;
    let guard = client.lock("mine").await.unwrap();
    let _theirs = other.lock("theirs").await.unwrap();
    let own_waiter = site.enqueue("theirs", client.lock("theirs")).await;
    let in_memory = Waiter::spawn(client.lock("mine"));
    let successor = site.enqueue("mine", other.lock("mine")).await;

    client.clone().close().await.unwrap();
    assert!(!guard.is_held());
    assert_eq!(site.queue("theirs").await, (1, 0));
    assert_eq!(soon(guard.lost()).await.reason(), LossReason::Closed);
    fails(ErrorKind::Closed, own_waiter.outcome().await);
    fails(ErrorKind::Closed, in_memory.outcome().await);
    fails(ErrorKind::Closed, client.lock("new").await);
    fails(ErrorKind::Closed, client.status("new").await);
    let next = successor.granted().await;

    fails(ErrorKind::Lost, guard.release().await);
    client.close().await.unwrap();
    assert!(next.is_held());
}

async fn guards_and_requests_keep_their_client_alive(site: &Site) {
    let guard = site.client().await.lock("a").await.unwrap();
    let request = site.client().await.lock("a");
    let waiter = site.enqueue("a", request).await;
    waiter.still_waits().await;
    assert!(guard.is_held());

    let lost = guard.lost();
    drop(guard);
    assert_eq!(soon(lost).await.reason(), LossReason::Released);
    drop(waiter.granted().await);
    site.until_queue("a", 0, 0).await;
}

on_every_backend! {
    Ordinary:
        a_second_client_waits_for_the_release,
        two_tasks_of_one_client_exclude_each_other,
        contenders_take_turns_with_rising_tokens,
        one_of_twenty_simultaneous_tries_wins,
        a_try_succeeds_right_after_dropping_ones_own_guard,
        a_zero_timeout_takes_a_free_lock_and_does_not_wait,
        the_longest_durations_mean_no_limit,
        every_name_is_its_own_lock,
        tokens_rise_across_idleness_and_clients,
        close_ends_everything_for_every_clone,
        guards_and_requests_keep_their_client_alive;
    Timed: refusals_name_the_lock_and_its_holder;
}
