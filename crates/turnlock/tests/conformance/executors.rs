//! The library with no tokio around it: on another executor, and in blocking code.

use std::thread;
use std::time::Duration;

use turnlock::{Client, ErrorKind, LossReason, Owner, blocking};

use crate::fixture::{LONG_LEASE, Site, fails, soon};

/// Runs `work` with the site's URL, on a thread that knows of no runtime.
async fn outside_tokio(site: &Site, work: fn(&str)) {
    let (url, (done, finished)) = (site.url(LONG_LEASE), tokio::sync::oneshot::channel());
    thread::spawn(move || {
        work(&url);
        done.send(())
    });
    soon(finished).await.expect("the thread panicked");
}

async fn any_executor_will_do(site: &Site) {
    outside_tokio(site, |url| {
        pollster::block_on(async {
            let client = turnlock::connect(url).await.unwrap();
            let guard = client.lock("a").await.unwrap();
            fails(ErrorKind::Busy, client.lock("a").try_now().await);
            fails(ErrorKind::Timeout, client.lock_all(["a", "b"]).timeout(Duration::from_secs(1)).await);
            assert_eq!(client.list("").await.unwrap().len(), 1);

            let mut election = client.election("a");
            assert!(election.leader().await.unwrap().is_some());
            let (leader, broken) = futures_util::join!(election.changed(), async {
                futures_util::join!(client.break_lock("a", guard.token()).into_future(), guard.release()).0
            });
            assert!(leader.unwrap().is_none() && broken.is_ok());

            let brief = client.lock("b").max_hold(Duration::from_millis(20));
            fails::<()>(ErrorKind::Lost, brief.run(|_| std::future::pending()).await);
            client.close().await.unwrap();
        });
    })
    .await;
}

async fn blocking_code_waits_its_turn(site: &Site) {
    outside_tokio(site, |url| {
        let client = blocking::connect(url).unwrap();
        let other = Client::builder(url).connect_blocking().unwrap();
        let guard = client.lock("a").label("first").wait().unwrap();
        let token = guard.token();
        fails(ErrorKind::Busy, other.lock_shared("a").try_now());
        fails(ErrorKind::Timeout, other.semaphore("a", 2).timeout(Duration::from_secs(1)).wait());
        assert_eq!(other.status("a").unwrap().holders()[0].label(), Some("first"));

        let waiter = thread::spawn(move || other.lock("a").label("second").run(|token| token));
        testbed::eventually("the second to queue", || {
            client.status("a").unwrap().waiters().iter().any(|entry| entry.label() == Some("second"))
        });
        assert!(guard.is_held());
        guard.release().unwrap();
        assert!(waiter.join().unwrap().unwrap() > token);
        assert!(client.list("").unwrap().is_empty());
    })
    .await;
}

async fn blocking_code_has_every_kind_of_lock(site: &Site) {
    outside_tokio(site, |url| {
        let (client, owner) = (blocking::connect(url).unwrap(), Owner::new());
        let both = client.lock_all(["to", "from"]).owner(&owner).wait().unwrap();
        assert_eq!(client.lock("to").owner(&owner).run(Some).unwrap(), both.token("to"));
        both.release().unwrap();

        let mut election = client.election("e");
        let leader = election.campaign("me").wait().unwrap();
        assert_eq!(election.leader().unwrap().unwrap().label(), Some("me"));
        assert!(client.break_lock("e", leader.token()).force().wait().unwrap());
        assert!(election.changed().unwrap().is_none());

        let limit = Duration::from_millis(20);
        assert_eq!(client.lock("a").max_hold(limit).wait().unwrap().lost().reason(), LossReason::MaxHold);
        fails(ErrorKind::Lost, client.lock("a").max_hold(limit).run(|_| thread::sleep(2 * limit)));
        client.close().unwrap();
        fails(ErrorKind::Closed, client.lock("a").wait());
    })
    .await;
}

async fn blocking_calls_work_inside_a_runtime(site: &Site) {
    let guard = blocking::connect(site.url(LONG_LEASE)).unwrap().lock("a").wait().unwrap();
    assert_eq!(site.queue("a").await, (1, 0));
    drop(guard);
    site.until_queue("a", 0, 0).await;
}

on_every_backend! {
    Ordinary: blocking_code_has_every_kind_of_lock, blocking_calls_work_inside_a_runtime;
    Timed: any_executor_will_do, blocking_code_waits_its_turn;
}
