//! Many locks at once, and what the server is left with.

use std::time::Duration;

use testbed::{Kind, Server, unique};
use turnlock::ErrorKind;

use crate::support::*;

/// The heartbeat reads its entries in the same way.
#[tokio::test]
async fn a_read_of_many_entries_is_split_to_fit_the_server() {
    // The entries' paths come to 1.1 MB, and the server takes 1 MB at a time.
    let (root, raw) = (format!("/{}", unique(&"long".repeat(2500))), raw(shared()).await);
    let client = connect(&format!("{}{root}?lease=1h", shared().url())).await;
    raw.create(&format!("{root}/a"), &[], &PERSISTENT).await.unwrap();
    for _ in 0..110 {
        raw.create(&format!("{root}/a/__rlock__"), &[], &ENTRY).await.unwrap();
    }
    assert_eq!(client.status("/a").await.unwrap().holders().len(), 110);
}

#[tokio::test]
async fn waits_that_end_leave_no_watch_and_idle_names_no_node() {
    let server = Server::start(Kind::ZooKeeper);
    let (url, nodes) = (format!("{}?lease=10m", server.url()), metric(&server, "zk_znode_count"));
    let (holder, waiter) = (connect(&url).await, connect(&url).await);
    let names: Vec<_> = (0..100).map(|index| format!("stock/{index}")).collect();
    let guards = holder.lock_all(&names).await.unwrap();

    let waits: Vec<_> = names.iter().map(|name| tokio::spawn(waiter.lock(name).into_future())).collect();
    until("the watches", async || metric(&server, "zk_watch_count") == 2 * names.len() as u64).await;
    waits.iter().for_each(|wait| wait.abort());
    until("the watches to go", async || metric(&server, "zk_watch_count") == 0).await;

    // These end at every stage of setting a watch.
    for (index, name) in names.iter().enumerate() {
        let error =
            waiter.lock(name).timeout(Duration::from_micros(100 * (index as u64 + 1))).await.unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Unreachable), "{error}");
    }
    let entries = async || metric(&server, "zk_ephemerals_count") == names.len() as u64;
    until("the waiters to go", entries).await;
    until("the watches to go", async || metric(&server, "zk_watch_count") == 0).await;

    guards.release().await.unwrap();
    until("the nodes to go", async || metric(&server, "zk_znode_count") == nodes).await;
}
