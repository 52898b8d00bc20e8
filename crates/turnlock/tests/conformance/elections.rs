//! Campaigning, resigning, and watching who leads.

use std::time::{Duration, Instant};

use turnlock::{Election, Entry, ErrorKind};

use crate::fixture::{Child, Site, Waiter, fails, soon};

fn value(leader: Option<Entry>) -> Option<String> {
    leader.map(|entry| entry.label().unwrap().to_owned())
}

/// Starts to wait for a change, and checks that none is reported before there is one.
async fn watch(mut election: Election) -> Waiter<(Option<String>, Election)> {
    let watcher = Waiter::spawn(async move { Ok((value(election.changed().await?), election)) });
    watcher.still_waits().await;
    watcher
}

async fn an_observer_follows_campaigns_and_resignations(site: &Site) {
    let [first, second, observer] = site.clients().await;
    let mut election = observer.election("e");
    assert!(election.leader().await.unwrap().is_none());

    let watcher = watch(election).await;
    let leader = first.election("e").campaign("10.0.0.1:80").await.unwrap();
    let (seen, mut election) = watcher.granted().await;
    assert_eq!(seen.as_deref(), Some("10.0.0.1:80"));
    assert_eq!(election.leader().await.unwrap().unwrap().token(), Some(leader.token()));

    let watcher = watch(election).await;
    let candidate = site.enqueue("e", second.election("e").campaign("10.0.0.2:80")).await;
    watcher.still_waits().await;
    leader.release().await.unwrap();
    let leader = candidate.granted().await;
    let (seen, election) = watcher.granted().await;
    assert_eq!(seen.as_deref(), Some("10.0.0.2:80"));

    let watcher = watch(election).await;
    drop(leader);
    let (seen, election) = watcher.granted().await;
    assert_eq!(seen, None);

    let watcher = watch(election).await;
    observer.close().await.unwrap();
    fails(ErrorKind::Closed, watcher.outcome().await);
}

async fn a_change_between_two_calls_is_not_missed(site: &Site) {
    let client = site.client().await;
    let mut election = client.election("e");
    let first = election.campaign("same").await.unwrap();
    let mut before = election.leader().await.unwrap().unwrap().token();
    first.release().await.unwrap();
    for _ in 0..2 {
        let term = election.campaign("same").await.unwrap();
        let after = soon(election.changed()).await.unwrap().unwrap().token();
        assert!(after > before);
        before = after;
        term.release().await.unwrap();
    }
}

async fn killing_the_leader_elects_one_successor(site: &Site) {
    let lease = site.short_lease();
    let leader = Child::start(&site.url(lease));
    leader.ask("campaign e old");
    let [first, second, observer] = site.clients().await;
    let successor = site.enqueue("e", first.election("e").campaign("new")).await;
    let runner_up = site.enqueue("e", second.election("e").campaign("spare")).await;
    let mut election = observer.election("e");
    assert_eq!(value(election.leader().await.unwrap()).as_deref(), Some("old"));
    let watcher = watch(election).await;

    leader.process.kill();
    let killed = Instant::now();
    let _guard = successor.granted().await;
    assert_eq!(watcher.granted().await.0.as_deref(), Some("new"));
    assert!(killed.elapsed() < 2 * lease + Duration::from_secs(5), "took {:?}", killed.elapsed());
    runner_up.still_waits().await;
}

on_every_backend! {
    Ordinary: an_observer_follows_campaigns_and_resignations, a_change_between_two_calls_is_not_missed;
    Timed: killing_the_leader_elects_one_successor;
}
