//! The order of service, and the bounds on hand-off inside a client.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use turnlock::{Client, Fairness, Guard, Request, Token};

use crate::fixture::{LONG_LEASE, Site, Waiter, soon};

/// Queues `requests` one after the other behind a holder, and checks that they are served in that order.
async fn assert_served_in_order(site: &Site, requests: impl IntoIterator<Item = Request<Guard>>) {
    let mut guard = site.client().await.lock("a").await.unwrap();
    let mut waiters = Vec::new();
    for request in requests {
        waiters.push(site.enqueue("a", request).await);
    }
    // A waiter that was served early would keep its guard, and so block the one that is due.
    for waiter in waiters {
        let token = guard.token();
        drop(guard);
        guard = waiter.granted().await;
        assert!(guard.token() > token);
    }
}

async fn clients_are_served_in_the_order_they_asked(site: &Site) {
    assert_served_in_order(site, site.clients::<8>().await.map(|client| client.lock("a"))).await;
}

async fn strict_fairness_gives_each_request_its_own_place(site: &Site) {
    let url = site.url(LONG_LEASE);
    let by_url = turnlock::connect(&format!("{url}&fairness=strict")).await.unwrap();
    let by_builder = Client::builder(&url).fairness(Fairness::Strict).connect().await.unwrap();
    assert_served_in_order(site, [&by_url, &by_builder].repeat(4).iter().map(|client| client.lock("a")))
        .await;
}

async fn requests_with_different_labels_have_their_own_places(site: &Site) {
    let client = site.client().await;
    assert_served_in_order(site, ["x", "y", "z"].map(|label| client.lock("a").label(label))).await;
}

async fn a_holder_that_asks_again_goes_behind_the_waiters(site: &Site) {
    let [client, other] = site.clients().await;
    let guard = client.lock("a").await.unwrap();
    let waiter = site.enqueue("a", other.lock("a")).await;
    drop(guard);
    let again = Waiter::spawn(client.lock("a"));
    let theirs = waiter.granted().await;
    again.still_waits().await;
    drop(theirs);
    drop(again.granted().await);
}

/// What happened when many tasks of one client were in line ahead of another client.
struct Rush {
    /// The tokens of the tasks, in the order in which the tasks asked.
    tokens: Vec<Token>,
    served_before_the_other: usize,
}

async fn rush(site: &Site, tasks: usize, hold: Duration) -> Rush {
    let [holder, busy, other] = site.clients().await;
    let guard = holder.lock("a").await.unwrap();
    let served = Arc::new(Mutex::new(0_usize));
    let tasks: Vec<_> = (0..tasks)
        .map(|_| {
            let (mut request, served) = (Box::pin(busy.lock("a").into_future()), served.clone());
            assert!(request.as_mut().now_or_never().is_none());
            tokio::spawn(async move {
                let guard = request.await.unwrap();
                *served.lock() += 1;
                std::thread::sleep(hold);
                guard.token()
            })
        })
        .collect();
    site.until_queue("a", 1, 1).await;
    let request = other.lock("a");
    let waiter = site.enqueue("a", async move { request.await.map(|_guard| *served.lock()) });
    let waiter = waiter.await;
    drop(guard);
    Rush { served_before_the_other: waiter.granted().await, tokens: soon(try_join_all(tasks)).await.unwrap() }
}

async fn a_thousand_tasks_delay_another_client_by_one_batch(site: &Site) {
    let Rush { tokens, served_before_the_other } = rush(site, 1000, Duration::ZERO).await;
    assert!((1..=256).contains(&served_before_the_other), "{served_before_the_other} grants came first");
    assert!(tokens.is_sorted_by(|earlier, later| earlier < later), "the tasks were served out of order");
    let tickets: BTreeSet<_> = tokens.iter().map(|&token| i64::from(token) >> 8).collect();
    assert!(tickets.len() < tokens.len(), "every grant went through the server");
}

async fn a_batch_ends_after_25_milliseconds(site: &Site) {
    let served = rush(site, 10, Duration::from_millis(15)).await.served_before_the_other;
    assert!((1..=2).contains(&served), "{served} grants of 15 ms came first");
}

on_every_backend! {
    Ordinary:
        clients_are_served_in_the_order_they_asked,
        strict_fairness_gives_each_request_its_own_place,
        requests_with_different_labels_have_their_own_places,
        a_holder_that_asks_again_goes_behind_the_waiters,
        a_thousand_tasks_delay_another_client_by_one_batch,
        a_batch_ends_after_25_milliseconds;
}
