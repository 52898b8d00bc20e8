//! Slots, shards and redirections.

use std::cell::RefCell;

use futures_util::future::try_join_all;
use rustix::process::Signal;
use testbed::{Kind, Proxy, Server, eventually};
use turnlock::{Client, ErrorKind, LossReason};

use super::support::*;

const KEY: &str = "turnlock:a";

fn other_primary<'a>(cluster: &'a Server, than: &Server) -> &'a Server {
    cluster.primaries().into_iter().find(|primary| primary.addr() != than.addr()).unwrap()
}

/// A name on each shard, in the order of the primaries.
fn name_on_each(cluster: &Server) -> Vec<String> {
    let has = |node: &Server, name: &String| node.redis(&["EXISTS", &format!("turnlock:{name}")]) == "0";
    let on = |node| (0..).map(|number: u32| number.to_string()).find(|name| has(node, name)).unwrap();
    cluster.primaries().into_iter().map(on).collect()
}

async fn until_subscribed(primary: &Server) {
    until(async || !primary.redis(&["PUBSUB", "SHARDCHANNELS"]).is_empty()).await;
}

#[tokio::test]
async fn names_with_braces_lock_wait_and_are_listed() {
    let cluster = Server::start(Kind::Cluster);
    for prefix in ["turnlock:", "{app}:", "open{", "{}", "}"] {
        let url = format!("{}?prefix={prefix}", cluster.url());
        let (holder, other) = (connect(&url, LONG).await, connect(&url, LONG).await);
        let mut names = ["a", "库存", "{x}", "a{x}b{y}", "{", "}", "{}", "{}{x}", "x}", "}{"];
        let guards = try_join_all(names.map(|name| holder.lock(name).into_future())).await.unwrap();
        names.sort_unstable();
        assert_eq!(other.list("").await.unwrap().iter().map(|it| it.name()).collect::<Vec<_>>(), names);
        for guard in guards {
            let waiter = Waiter::join(&other, guard.name(), other.lock(guard.name())).await;
            drop(guard);
            waiter.granted().await.release().await.unwrap();
        }
    }
    // Every call went to the right node at once.
    assert!(cluster.nodes().iter().all(|node| errors(node, "MOVED") <= 10));
}

#[tokio::test]
async fn a_wake_up_stays_within_its_shard() {
    let cluster = Server::start(Kind::Cluster);
    let (holder, other) = (connect(&cluster.url(), LONG).await, connect(&cluster.url(), LONG).await);
    let (guard, primary) = (holder.lock("a").await.unwrap(), cluster.primary_of(KEY));
    let waiter = Waiter::join(&other, "a", other.lock("a")).await;
    until_subscribed(primary).await;
    drop(guard);
    drop(waiter.granted().await);

    let has_heard =
        |node: &&Server| node.redis(&["CLUSTER", "INFO"]).lines().any(|it| it.contains("publish"));
    let replica = cluster.replicas_of(primary)[0];
    until(async || has_heard(&replica)).await;
    assert_eq!(cluster.nodes().iter().filter(has_heard).count(), 2);
    assert_eq!((calls(primary, "spublish"), calls(primary, "publish")), (1, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lock_its_waiters_and_its_counter_move_with_their_slot() {
    let cluster = Server::start(Kind::Cluster);
    let from = cluster.primary_of(KEY);
    let to = other_primary(&cluster, from);
    let [holder, other, latecomer] = [(); 3].map(|()| pollster::block_on(connect(&cluster.url(), LONG)));
    lock_and_release(&holder, "a").await;
    // Ahead of every clock, so that only the counter can keep the tokens rising.
    run(from, &["SET", &helper_key(from, "ticket"), "8000000000000000"]);
    let guard = holder.lock("a").await.unwrap();
    let waiter = Waiter::join(&other, "a", other.lock("a")).await;
    until_subscribed(from).await;

    let (steps, last) = (RefCell::new(0..), RefCell::new(None));
    cluster.move_slot(KEY, to, || match steps.borrow_mut().next() {
        Some(1) => {
            last.replace(Some(tokio::spawn(latecomer.lock("a").into_future())));
            eventually("a call that finds the keys apart", || errors(from, "TRYAGAIN") > 0);
        }
        Some(3) => {
            assert_eq!(pollster::block_on(holder.status("a")).unwrap().waiters().len(), 1);
            assert!(errors(from, "ASK") > 0);
        }
        _ => {}
    });
    assert_eq!(steps.into_inner().next(), Some(4));

    assert!(guard.is_held() && waiter.is_waiting());
    let mut tokens = vec![guard.token()];
    guard.release().await.unwrap();
    tokens.push(waiter.granted().await.token());
    tokens.push(soon(last.into_inner().unwrap()).await.unwrap().unwrap().token());
    tokens.push(soon(holder.lock("a")).await.unwrap().token());
    assert!(tokens.is_sorted_by(|earlier, later| earlier < later) && errors(from, "MOVED") > 0, "{tokens:?}");
}

#[tokio::test]
async fn heartbeats_follow_a_slot_to_and_fro() {
    let cluster = Server::start(Kind::Cluster);
    let guard = connect(&cluster.url(), 3 * SHORT).await.lock("a").await.unwrap();
    for _ in 0..3 {
        let to = other_primary(&cluster, cluster.primary_of(KEY));
        cluster.move_slot(KEY, to, || {});
        let renewals = calls(to, "zadd");
        until(async || calls(to, "zadd") > renewals).await;
    }
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_request_waits_while_the_cluster_is_down() {
    let cluster = Server::builder(Kind::Cluster).replicas(0).setting("appendfsync", "always").start();
    let (client, up) = (connect(&cluster.url(), LONG).await, cluster.primary_of(KEY));
    let down = other_primary(&cluster, up);
    down.kill();
    cluster.fail_over_quickly(true);
    until(async || up.redis(&["CLUSTER", "INFO"]).contains("cluster_state:fail")).await;
    let request = tokio::spawn(client.lock("a").into_future());
    until(async || errors(up, "CLUSTERDOWN") > 1).await;
    down.resume();
    assert!(soon(request).await.unwrap().unwrap().is_held());
}

#[tokio::test]
async fn a_try_for_any_name_is_not_busy_while_the_shard_of_one_recovers() {
    let cluster = Server::builder(Kind::Cluster).replicas(0).start();
    let (names, other) = (&name_on_each(&cluster)[..2], connect(&cluster.url(), LONG).await);
    let client = Client::builder(cluster.url()).lease(LONG).connect_timeout(SHORT).connect().await.unwrap();
    let _held = other.lock(&names[0]).await.unwrap();
    let released = other.lock(&names[1]).await.unwrap();
    assert_eq!(client.lock_any(names).try_now().await.unwrap_err().kind(), ErrorKind::Busy);

    released.release().await.unwrap();
    run(cluster.primaries()[1], &["FLUSHALL"]);
    let _at_the_gate = tokio::spawn(other.lock(&names[1]).into_future());
    until(async || client.status(&names[1]).await.unwrap().holders().len() == 1).await;
    let error = client.lock_any(names).try_now().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
}

/// As just after a failover, the other nodes still name a primary that knows that it has no slots.
#[tokio::test]
async fn a_list_fails_rather_than_leave_a_shard_out() {
    let cluster = Server::builder(Kind::Cluster).replicas(0).start();
    let (mut names, primaries) = (name_on_each(&cluster), cluster.primaries());
    let url = format!("redis://{}", primaries[0].addr());
    let client = Client::builder(url).lease(LONG).connect_timeout(SHORT).connect().await.unwrap();
    let _guard = client.lock_all(&names).await.unwrap();
    names.sort();
    assert_eq!(client.list("").await.unwrap().iter().map(|it| it.name()).collect::<Vec<_>>(), names);

    let nodes = primaries[1].redis(&["CLUSTER", "NODES"]);
    let own = nodes.lines().find(|line| line.contains("myself")).unwrap();
    let (first, last) = own.rsplit_once(' ').unwrap().1.split_once('-').unwrap();
    run(primaries[1], &["CLUSTER", "DELSLOTSRANGE", first, last]);
    let error = client.list("").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
}

/// Such as the command line's, which may never live until its first tidying.
#[tokio::test]
async fn a_client_that_only_connects_sweeps_the_shards() {
    let cluster = Server::builder(Kind::Cluster).replicas(0).start();
    let (url, head) = (format!("{}?prefix={{a}}", cluster.url()), "{a}idle\x1f");
    let _guard = connect(&url, LONG).await.lock("held").await.unwrap();
    let primary = cluster.primary_of("{a}");
    let store = primary.redis(&["KEYS", "*\x1flocks:*"]);
    let dead = format!("{head}1700000000000000 id listener {{}} -- 1700000000000");
    assert_eq!(primary.redis(&["ZADD", &store, "0", head, "0", &dead]), "2");

    connect(&url, LONG).await;
    assert_eq!(primary.redis(&["ZREM", &store, head, &dead]), "0");
}

async fn assert_only_its_locks_are_lost(fail: fn(&Server), recover: fn(&Server)) {
    let cluster = Server::start(Kind::Cluster);
    let (names, failing) = (name_on_each(&cluster), &cluster.nodes()[0]);
    // The only host of the URL is the one that fails.
    let proxy = Proxy::to(cluster.addr());
    let client = connect(&format!("redis://{}", proxy.addr()), 3 * SHORT).await;
    let mut guards = try_join_all(names.iter().map(|name| client.lock(name).into_future())).await.unwrap();
    fail(failing);

    let lost = guards.remove(0);
    assert_eq!(soon(lost.lost()).await.reason(), LossReason::Expired);
    let error = lost.release().await.unwrap_err().to_string();
    assert!(error.contains(&proxy.addr().to_string()), "{error}");
    // Longer than any lease that began before the failure.
    tokio::time::sleep(3 * SHORT / 2).await;
    for guard in guards {
        guard.release().await.unwrap();
    }
    proxy.reset();
    soon(client.lock(&names[1])).await.unwrap().release().await.unwrap();

    recover(failing);
    soon(client.lock(&names[0])).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_shard_that_dies_loses_only_its_own_locks() {
    assert_only_its_locks_are_lost(Server::kill, Server::resume).await;
}

#[tokio::test]
async fn a_shard_that_stalls_loses_only_its_own_locks() {
    assert_only_its_locks_are_lost(|node| node.signal(Signal::STOP), |node| node.signal(Signal::CONT)).await;
}

#[tokio::test]
async fn a_client_that_has_lost_every_node_comes_back_through_any() {
    let cluster = Server::start(Kind::Cluster);
    let (names, proxy) = (name_on_each(&cluster), Proxy::to(cluster.addr()));
    let builder = Client::builder(format!("redis://{}", proxy.addr())).connect_timeout(SHORT);
    let client = builder.connect().await.unwrap();
    proxy.refuse();
    client.lock(&names[1]).try_now().await.unwrap_err();
    cluster.nodes()[0].kill();
    proxy.restore();
    assert!(soon(client.lock(&names[1])).await.unwrap().is_held());
}

#[tokio::test]
async fn a_service_that_shards_behind_one_address_needs_a_hash_tag() {
    let node = cluster_node();
    run(&node, &["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    until(async || node.redis(&["CLUSTER", "INFO"]).contains("cluster_state:ok")).await;
    // Such a service does not call itself a cluster.
    let proxy = Proxy::to(node.addr());
    proxy.rewrite_replies("\r\ncluster\r\n", "\r\nproxied\r\n");
    let message = refusal(&node.url_via(&proxy)).await;
    assert!(message.contains("CROSSSLOT") && message.contains("prefix={turnlock}:"), "{message}");

    let client = connect(&format!("{}?prefix={{turnlock}}:", node.url_via(&proxy)), LONG).await;
    try_join_all((0..50).map(|number| client.lock(number.to_string()).into_future())).await.unwrap();
}
