//! The library's example programs do what they say.

#![allow(dead_code, reason = "the tests take the place of each example's `main`")]

#[path = "../../../turnlock/examples/fenced_write.rs"]
mod fenced_write;
#[path = "../../../turnlock/examples/nested_transfer.rs"]
mod nested_transfer;
#[path = "../../../turnlock/examples/singleton_worker.rs"]
mod singleton_worker;

use std::time::Duration;

use testbed::{Kind, Server, unique};

use crate::scratch;

#[tokio::test]
async fn a_fenced_write_to_mysql_counts_unless_a_later_holder_has_stamped() {
    let (server, database) = (Server::shared(Kind::sql()), unique("bank"));
    server.sql(&format!("CREATE DATABASE {database}"));
    let url = format!("mysql://root@{}/{database}", server.addr());
    assert_eq!(fenced_write::run(&url).await.unwrap(), 10);
    assert_eq!(fenced_write::run(&url).await.unwrap(), 20);

    server.sql(&format!("UPDATE {database}.accounts SET fence = {}", i64::MAX));
    assert!(fenced_write::run(&url).await.unwrap_err().to_string().contains("a later holder"));
    assert_eq!(server.sql(&format!("SELECT balance FROM {database}.accounts")), "20");
}

#[tokio::test]
async fn the_singleton_worker_leads_again_after_a_loss() {
    let (_directory, url) = scratch();
    let client = turnlock::connect(&url).await.unwrap();
    let mut election = client.election("worker");
    let depose = async {
        let first = election.changed().await.unwrap().unwrap().token().unwrap();
        assert!(client.break_lock("worker", first).await.unwrap());
        while election.changed().await.unwrap().and_then(|leader| leader.token()) <= Some(first) {}
    };
    tokio::select! {
        Err(error) = singleton_worker::run(&url) => panic!("{error}"),
        outcome = tokio::time::timeout(Duration::from_secs(60), depose) => outcome.unwrap(),
    }
}

#[test]
fn nested_transfers_keep_the_books() {
    let (_directory, url) = scratch();
    assert_eq!(nested_transfer::run(&url).unwrap(), [60, 140]);
}
