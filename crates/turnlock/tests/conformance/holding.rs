//! Limits on holding: `max_hold`, and work that `run` drops when the lock is lost.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use turnlock::{ErrorKind, LossReason};

use crate::fixture::{Site, Waiter, fails, soon};

async fn max_hold_frees_a_hung_holders_lock_after_the_grace(site: &Site) {
    let (lease, limit) = (2 * site.short_lease(), Duration::from_millis(500));
    let (client, other) = (site.client_with_lease(lease).await, site.client().await);
    let bystander = client.lock("b").await.unwrap();
    let start = Instant::now();
    let guard = client.lock("a").max_hold(limit).await.unwrap();
    let request = other.lock("a");
    let waiter = Waiter::spawn(async { Ok((request.await?, Instant::now())) });

    let loss = soon(guard.lost()).await;
    assert_eq!(loss.reason(), LossReason::MaxHold);
    assert!(start.elapsed() >= limit && !guard.is_held());
    assert!(!loss.time_left().is_zero());

    let (next, granted) = waiter.granted().await;
    assert!(granted >= start + limit + lease / 6, "the next was granted during the grace");
    fails(ErrorKind::Lost, guard.release().await);
    assert!(bystander.is_held());
    assert_eq!(site.status("a").await.holders()[0].token(), Some(next.token()));
}

async fn a_lost_guard_that_is_dropped_ends_its_grace(site: &Site) {
    let client = site.client().await;
    let guard = client.lock("a").max_hold(Duration::from_millis(50)).await.unwrap();
    let neighbour = Waiter::spawn(client.lock("a"));
    soon(guard.lost()).await;
    neighbour.still_waits().await;
    drop(guard);

    let next = neighbour.granted().await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert!(next.is_held(), "one guard's limit was passed on to the next");
}

async fn max_hold_counts_from_the_grant(site: &Site) {
    let ([holder, client], limit) = (site.clients().await, Duration::from_millis(300));
    let guard = holder.lock("a").await.unwrap();
    let waiter = site.enqueue("a", client.lock("a").max_hold(limit)).await;
    tokio::time::sleep(limit).await;
    let released = Instant::now();
    drop(guard);
    assert_eq!(soon(waiter.granted().await.lost()).await.reason(), LossReason::MaxHold);
    assert!(released.elapsed() >= limit);
}

async fn run_holds_the_lock_for_the_work(site: &Site) {
    let client = site.client().await;
    let work = |token| async move { (token, site.status("a").await.holders()[0].token()) };
    let (given, stored) = client.lock("a").run(work).await.unwrap();
    assert_eq!(Some(given), stored);
    assert_eq!(site.queue("a").await, (0, 0));

    let _guard = client.lock("a").await.unwrap();
    let never = client.lock("a").timeout(Duration::from_secs(1)).run(|_| async { unreachable!() });
    fails::<()>(ErrorKind::Timeout, never.await);
}

async fn run_drops_the_work_before_the_next_is_granted(site: &Site) {
    let [client, other] = site.clients().await;
    let work = Arc::new(());
    let (alive, mut successor) = (Arc::downgrade(&work), None);
    let running = client.lock("a").max_hold(Duration::from_millis(300)).run(|_| {
        let request = other.lock("a");
        successor = Some(Waiter::spawn(async move { request.await.map(|_guard| alive.strong_count()) }));
        async move {
            let _work = work;
            pending::<()>().await;
        }
    });
    assert_eq!(fails(ErrorKind::Lost, soon(running).await).name(), Some("a"));
    assert_eq!(successor.unwrap().granted().await, 0, "the work was still alive");
}

async fn run_reports_a_loss_that_the_work_never_yielded_to(site: &Site) {
    let limit = Duration::from_millis(50);
    let running =
        site.client().await.lock("a").max_hold(limit).run(|_| async { std::thread::sleep(2 * limit) });
    fails(ErrorKind::Lost, running.await);
}

on_every_backend! {
    Ordinary:
        a_lost_guard_that_is_dropped_ends_its_grace,
        max_hold_counts_from_the_grant,
        run_drops_the_work_before_the_next_is_granted,
        run_reports_a_loss_that_the_work_never_yielded_to;
    Timed: max_hold_frees_a_hung_holders_lock_after_the_grace, run_holds_the_lock_for_the_work;
}
