//! Whoever gives up, at whatever moment, leaves nothing behind.

use std::pin::pin;
use std::thread;
use std::time::Duration;

use futures_util::FutureExt;

use crate::fixture::{Site, Waiter, soon};

/// Polls `future` so many times, with pauses for the I/O thread to get ahead, and drops it.
fn abandon(future: impl IntoFuture, polls: u32, pause: Duration) {
    let mut future = pin!(future.into_future());
    for _ in 0..polls {
        if future.as_mut().now_or_never().is_some() {
            return;
        }
        thread::sleep(pause);
    }
}

/// From before the request is sent to after its answer has come.
fn moments() -> impl Iterator<Item = (u32, Duration)> {
    let pauses = [0, 20, 100, 300, 1000, 5000].map(Duration::from_micros);
    (0..4).flat_map(move |polls| pauses.map(|pause| (polls, pause)))
}

async fn a_request_for_a_free_lock_may_be_dropped_at_any_point(site: &Site) {
    let [client, next] = site.clients().await;
    for (polls, pause) in moments() {
        abandon(client.lock("a"), polls, pause);
        abandon(client.lock_shared("a").try_now(), polls, pause);
        abandon(client.lock_all(["a", "b"]), polls, pause);
        soon(next.lock_all(["a", "b"])).await.unwrap().release().await.unwrap();
    }
    site.until_queue("a", 0, 0).await;
    site.until_queue("b", 0, 0).await;
}

async fn a_waiting_request_may_be_dropped_at_any_point(site: &Site) {
    let [holder, client] = site.clients().await;
    for (polls, pause) in moments() {
        let guard = soon(holder.lock("a")).await.unwrap();
        abandon(client.lock("a"), polls, pause);

        // This one is dropped while its grant is on the way.
        let mut request = Box::pin(client.lock("a").into_future());
        assert!(request.as_mut().now_or_never().is_none());
        site.until_queue("a", 1, 1).await;
        drop(guard);
        thread::sleep(pause);
    }
    site.until_queue("a", 0, 0).await;
}

async fn a_release_may_be_dropped_at_any_point(site: &Site) {
    let [client, next] = site.clients().await;
    for (polls, pause) in moments() {
        let guard = soon(client.lock("a")).await.unwrap();
        let waiter = Waiter::spawn(next.lock("a"));
        abandon(guard.release(), polls, pause);
        drop(waiter.granted().await);
    }
    site.until_queue("a", 0, 0).await;
}

async fn a_panic_releases(site: &Site) {
    let [client, next] = site.clients().await;
    let guard = client.lock("a").await.unwrap();
    let waiter = site.enqueue("a", next.lock("a")).await;
    let panicked = thread::spawn(move || {
        let _guard = guard;
        std::panic::resume_unwind(Box::new("on purpose"));
    });
    assert!(panicked.join().is_err());
    drop(waiter.granted().await);
    soon(client.lock("a")).await.unwrap().release().await.unwrap();
    assert_eq!(site.queue("a").await, (0, 0));
}

async fn the_third_waits_for_the_first_when_the_second_gives_up(site: &Site) {
    let [first, second, third] = site.clients().await;
    let guard = first.lock("a").await.unwrap();
    let middle = site.enqueue("a", second.lock("a")).await;
    let last = site.enqueue("a", third.lock("a")).await;
    middle.cancel().await;
    site.until_queue("a", 1, 1).await;
    last.still_waits().await;
    drop(guard);
    drop(last.granted().await);
}

async fn a_task_keeps_the_place_that_its_neighbour_gave_up(site: &Site) {
    let [holder, client] = site.clients().await;
    let guard = holder.lock("a").await.unwrap();
    let first = site.enqueue("a", client.lock("a")).await;
    let mut second = Box::pin(client.lock("a").into_future());
    assert!(second.as_mut().now_or_never().is_none());
    first.cancel().await;
    let second = Waiter::spawn(second);
    second.still_waits().await;
    drop(guard);
    drop(second.granted().await);
    site.until_queue("a", 0, 0).await;
}

on_every_backend! {
    Ordinary:
        a_request_for_a_free_lock_may_be_dropped_at_any_point,
        a_waiting_request_may_be_dropped_at_any_point,
        a_release_may_be_dropped_at_any_point,
        a_panic_releases,
        the_third_waits_for_the_first_when_the_second_gives_up,
        a_task_keeps_the_place_that_its_neighbour_gave_up;
}
