//! Re-entry: the guards of one owner on one name share a grant.

use turnlock::{ErrorKind, LossReason, Owner};

use crate::fixture::{Site, Waiter, assert_mentions, fails, soon};

async fn re_entry_skips_the_queue_and_the_last_guard_releases(site: &Site) {
    let ([client, other], owner) = (site.clients().await, Owner::new());
    let outer = client.lock("a").owner(&owner).await.unwrap();
    let waiter = site.enqueue("a", other.lock("a")).await;
    let inner = soon(client.lock("a").owner(&owner)).await.unwrap();
    let reader = client.clone().lock_shared("a").owner(&owner).try_now().await.unwrap();
    assert_eq!([inner.token(), reader.token()], [outer.token(); 2]);
    assert_eq!(site.queue("a").await, (1, 1));

    outer.release().await.unwrap();
    drop(reader);
    waiter.still_waits().await;
    assert!(inner.is_held());
    inner.release().await.unwrap();
    let _theirs = waiter.granted().await;
    fails(ErrorKind::Busy, client.lock("a").owner(&owner).try_now().await);
}

async fn only_the_same_owner_re_enters(site: &Site) {
    let ([client, other], owner) = (site.clients().await, Owner::new());
    let _guard = client.lock("a").owner(&owner).await.unwrap();
    fails(ErrorKind::Busy, client.lock("a").try_now().await);
    fails(ErrorKind::Busy, client.lock("a").owner(&Owner::new()).try_now().await);

    let _theirs = other.lock("b").await.unwrap();
    fails(ErrorKind::Busy, client.lock("b").owner(&owner).try_now().await);
}

async fn concurrent_requests_of_one_owner_share_the_grant(site: &Site) {
    let ([client, holder], owner) = (site.clients().await, Owner::new());
    let guard = holder.lock("a").await.unwrap();
    let quitter = site.enqueue("a", client.lock("a").owner(&owner)).await;
    let [first, second] = [(); 2].map(|()| Waiter::spawn(client.lock("a").owner(&owner)));
    second.still_waits().await;
    fails(ErrorKind::Busy, soon(client.lock("a").owner(&owner).try_now()).await);
    quitter.cancel().await;

    drop(guard);
    let (first, second) = (first.granted().await, second.granted().await);
    assert_eq!(first.token(), second.token());
    drop((first, second));
    site.until_queue("a", 0, 0).await;
}

async fn re_entry_after_a_loss_is_lost(site: &Site) {
    let (client, owner) = (site.client_with_lease(2 * site.short_lease()).await, Owner::new());
    let outer = client.lock("a").owner(&owner).await.unwrap();
    let inner = client.lock("a").owner(&owner).await.unwrap();
    let token = outer.token();
    assert!(site.client().await.break_lock("a", token).force().await.unwrap());
    assert_eq!(soon(inner.lost()).await.reason(), LossReason::Removed);
    assert!(!outer.is_held());
    fails(ErrorKind::Lost, client.lock("a").owner(&owner).await);

    fails(ErrorKind::Lost, inner.release().await);
    drop(outer);
    assert!(soon(client.lock("a").owner(&owner)).await.unwrap().token() > token);
}

async fn an_upgrade_is_invalid(site: &Site) {
    let (client, owner) = (site.client().await, Owner::new());
    let reader = client.lock_shared("a").owner(&owner).await.unwrap();
    let error = fails(ErrorKind::Invalid, soon(client.lock("a").owner(&owner)).await);
    assert_mentions(error, &["shared", "exclusive"]);
    assert!(reader.is_held());
    assert_eq!(site.queue("a").await, (1, 0));
}

async fn several_names_re_enter_one_by_one(site: &Site) {
    let (client, owner) = (site.client().await, Owner::new());
    let outer = client.lock("b").owner(&owner).await.unwrap();
    let both = soon(client.lock_all(["a", "b"]).owner(&owner)).await.unwrap();
    assert_eq!(both.token("b"), Some(outer.token()));
    both.release().await.unwrap();
    assert_eq!((site.queue("a").await, site.queue("b").await), ((0, 0), (1, 0)));
}

on_every_backend! {
    Ordinary:
        re_entry_skips_the_queue_and_the_last_guard_releases,
        only_the_same_owner_re_enters,
        concurrent_requests_of_one_owner_share_the_grant,
        an_upgrade_is_invalid,
        several_names_re_enter_one_by_one;
    Timed: re_entry_after_a_loss_is_lost;
}
