//! What other sessions do to the table: creating, locking, dumping, restoring and keeping snapshots.

use std::process::{Command, Stdio};
use std::time::Duration;

use futures_util::future::join_all;
use testbed::{Kind, PATIENCE, Server, eventually, postgres_program};
use turnlock::ErrorKind;

use crate::support::{Schema, ask, connect, granted, still_waits, works};

#[tokio::test(flavor = "multi_thread")]
async fn twenty_clients_find_an_empty_database() {
    let url = Schema::new().url();
    join_all((0..20).map(|_| works(&url))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_locked_row_costs_only_its_own_lock() {
    // A write that waits for the epoch's row holds up the adds of the whole database.
    let server = Server::start(Kind::Postgres);
    let schema = Schema::on(&server);
    let client = connect(&(schema.url_as("root") + "&lease=9s")).await;
    let [locked, leaving, other] =
        [client.lock("locked").await, client.lock("leaving").await, client.lock("other").await];
    let (locked, other) = (locked.unwrap(), other.unwrap());
    let session = schema.begin("SELECT FROM turnlock_entries WHERE name <> 'other' FOR UPDATE");
    drop(leaving);
    granted(ask(&client, "new")).await.release().await.unwrap();
    tokio::time::timeout(PATIENCE, locked.lost()).await.unwrap();

    // It has expired, but counts until it is deleted.
    let waiter = ask(&schema.client().await, "locked");
    let expired = "SELECT count(*) FROM turnlock_entries WHERE name = 'locked' AND expires_at < now()";
    eventually("the row to expire", || schema.sql(expired) == "1");
    still_waits(&waiter).await;
    assert!(other.is_held());
    drop(session);
    drop(granted(waiter).await);
    other.release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dump_works_under_a_lock_and_tokens_rise_after_its_restore() {
    let schema = Schema::new();
    let (client, url) = (schema.client().await, schema.server.url());
    let guard = client.lock("backup").await.unwrap();
    let dump = tempfile::NamedTempFile::new().unwrap();
    let mut dumping = Command::new(postgres_program("pg_dump"));
    dumping.args(["--clean", "--schema", &schema.name, &url]).stdout(dump.reopen().unwrap());
    assert!(dumping.status().unwrap().success());
    guard.release().await.unwrap();
    // The sequence must be seen to lag the clock.
    tokio::time::sleep(Duration::from_millis(200)).await;
    let before = client.lock("a").await.unwrap().token();
    schema.await_entries(0);

    let mut restoring = Command::new(postgres_program("psql"));
    restoring
        .args(["-Xq", "--set=ON_ERROR_STOP=1", &url])
        .stdin(dump.reopen().unwrap())
        .stdout(Stdio::null());
    assert!(restoring.status().unwrap().success());
    assert!(granted(ask(&client, "a")).await.token() > before);
}

/// A restore creates the table, then fills it, and adds its keys last.
#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_granted_from_a_table_that_is_half_restored() {
    let schema = Schema::new();
    let holder = connect(&(schema.url_as("root") + "&lease=1h")).await;
    let guard = holder.lock("a").await.unwrap();
    schema.sql(
        "CREATE TABLE dump AS SELECT * FROM turnlock_entries WHERE name <> ''; \
         DELETE FROM turnlock_entries WHERE name <> ''; \
         ALTER TABLE turnlock_entries DROP CONSTRAINT turnlock_entries_pkey, DROP CONSTRAINT turnlock_entries_id_key",
    );
    let waiter = ask(&schema.client().await, "a");
    still_waits(&waiter).await;

    schema.sql(
        "INSERT INTO turnlock_entries SELECT * FROM dump; \
         ALTER TABLE turnlock_entries ADD PRIMARY KEY (name, ticket), ADD UNIQUE (id)",
    );
    schema.await_entries(2);
    assert!(!waiter.is_finished());
    guard.release().await.unwrap();
    drop(granted(waiter).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_table_is_created_again() {
    let schema = Schema::new();
    let client = connect(&(schema.url_as("root") + "&lease=4s")).await;
    let guard = client.lock(&schema.name).await.unwrap();
    schema.sql("DROP TABLE turnlock_entries; DROP SEQUENCE turnlock_tickets");
    let token = guard.token();
    assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::Lost);
    assert!(granted(ask(&client, &schema.name)).await.token() > token);
}

/// A sequence that is ahead of the clock is what a step back leaves.
#[tokio::test(flavor = "multi_thread")]
async fn tokens_rise_after_the_clock_steps_back() {
    let schema = Schema::new();
    let client = schema.client().await;
    let ahead =
        schema.sql("SELECT setval('turnlock_tickets', (extract(epoch FROM now() + '1 day') * 1e6)::int8)");
    let first = client.lock("a").await.unwrap().token();
    assert!(first.to_string().parse::<u64>().unwrap() >> 8 > ahead.parse().unwrap());
    schema.await_entries(0);
    let guard = client.lock("a").await.unwrap();
    assert!(guard.token() > first);

    schema.sql("ALTER SEQUENCE turnlock_tickets RESTART");
    assert_eq!(schema.client().await.lock("a").try_now().await.unwrap_err().kind(), ErrorKind::Busy);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_is_seen_below_tickets_from_before_a_reset() {
    let schema = Schema::new();
    let (client, holder) = (schema.client().await, schema.client().await);
    schema.sql("SELECT setval('turnlock_tickets', (extract(epoch FROM now() + '1 day') * 1e6)::int8)");
    client.lock("a").await.unwrap().release().await.unwrap();
    schema.sql("ALTER SEQUENCE turnlock_tickets RESTART");
    let _held = holder.lock("a").await.unwrap();
    assert_eq!(client.lock("a").try_now().await.unwrap_err().kind(), ErrorKind::Busy);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_open_snapshot_does_not_make_each_grant_pass_all_earlier_rows() {
    const GRANTS: usize = 400;
    let schema = Schema::new();
    let client = schema.client().await;
    let _snapshot = schema.begin("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ");
    for _ in 0..GRANTS {
        client.lock("hot").await.unwrap().release().await.unwrap();
    }
    client.close().await.unwrap();
    eventually("the statistics", || schema.statistic("n_tup_del", "tables") == GRANTS);
    let read = schema.statistic("idx_tup_read", "indexes");
    assert!((GRANTS..20 * GRANTS).contains(&read), "{read} index entries were read");
}
