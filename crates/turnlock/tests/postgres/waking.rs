//! How waiters on direct connections are woken, and what a lock costs in statements.

use std::fs;

use futures_util::future::try_join_all;
use testbed::{Direction, Process, eventually};

use crate::support::{
    ADVISORY_LOCKS, Database, Schema, ask, await_second_block, begin, connect, granted, still_waits,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_free_lock_and_its_release_are_one_round_trip_and_two_statements_each() {
    // In a database that others share, an add may wait for their advisory locks, and be sent again.
    let database = Database::new();
    let (proxy, client) = database.proxied_client("?lease=1h").await;
    proxy.record();
    let before = proxy.traffic();
    client.lock("a").await.unwrap().release().await.unwrap();
    assert_eq!((proxy.traffic() - before).flights, 2);
    let sent = String::from_utf8_lossy(&proxy.recorded(Direction::ToServer)).into_owned();
    assert_eq!((sent.matches("EXECUTE").count(), sent.matches(");").count()), (4, 2), "{sent}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_waiter_blocks_and_needs_no_notification_and_no_line_in_the_log() {
    let database = Database::new();
    let url = database.url() + "?lease=1h";
    let guard = connect(&url).await.lock("a").await.unwrap();
    let waiter = ask(&connect(&url).await, "a");
    await_second_block(|query| database.sql(query));
    assert_eq!(database.sql("SELECT count(channel) FROM turnlock.turnlock_entries"), "0");
    let log = fs::read_to_string(database.server.dir().join("server.log")).unwrap();
    let id = database
        .sql("SELECT id FROM turnlock.turnlock_entries WHERE name = 'a' ORDER BY ticket DESC LIMIT 1");
    assert!(!log.contains(&id), "{log}");

    guard.release().await.unwrap();
    granted(waiter).await.release().await.unwrap();
    assert_eq!(database.sql(&format!("SELECT count(*) {ADVISORY_LOCKS}")), "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_with_many_locks_takes_few_slots_of_the_lock_table() {
    let database = Database::new();
    let client = connect(&(database.url() + "?lease=1h")).await;
    let guards =
        try_join_all((0..200).map(|index| client.lock(index.to_string()).into_future())).await.unwrap();
    let most =
        format!("SELECT coalesce(max(count), 0) FROM (SELECT count(*) {ADVISORY_LOCKS} GROUP BY pid) each");
    assert_eq!(database.sql(&most), "16");
    try_join_all(guards.into_iter().map(|guard| guard.release())).await.unwrap();
    eventually("their release", || database.sql(&most) == "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_permit_and_the_waiter_of_a_busy_client_are_notified_and_send_nothing_meanwhile() {
    for is_permit in [true, false] {
        let schema = Schema::new();
        let guard = schema.client().await.lock("a").await.unwrap();
        let (proxy, client) = schema.proxied_client().await;
        let other = if is_permit { None } else { Some(client.lock("other").await.unwrap()) };
        let request = if is_permit { client.semaphore("a", 2) } else { client.lock("a") };
        let waiter = tokio::spawn(request.into_future());
        schema.await_entries(2 + other.iter().len());
        proxy.record();
        still_waits(&waiter).await;
        assert_eq!(proxy.recorded(Direction::ToServer), b"");
        guard.release().await.unwrap();
        drop(granted(waiter).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_is_woken_though_its_client_was_busy_only_at_its_first_try() {
    let schema = Schema::new();
    let (client, name) = (schema.client().await, &schema.name);
    let (guard, other) =
        (schema.client().await.lock(name).await.unwrap(), client.lock("other").await.unwrap());
    let key = format!("('x' || left(encode(sha256('turnlock:{name}'), 'hex'), 16))::bit(64)::int8");
    let session = schema.begin(&format!("SELECT pg_advisory_xact_lock({key})"));
    let waiter = ask(&client, name);
    let log = || fs::read_to_string(schema.server.dir().join("server.log")).unwrap();
    let failed_tries = || log().matches(&format!("{{\"{name}\"}}")).count();
    eventually("a try that fails", || failed_tries() > 0);
    other.release().await.unwrap();
    let earlier = failed_tries();
    eventually("the end of the try that was under way", || failed_tries() > earlier);
    drop(session);

    schema.await_entries(2);
    still_waits(&waiter).await;
    guard.release().await.unwrap();
    drop(granted(waiter).await);
}

/// Without it the next waiter polls, and hundreds that do leave the server no time for the holder.
#[tokio::test(flavor = "multi_thread")]
async fn an_add_that_had_to_be_repeated_has_its_entry_lock() {
    let database = Database::new();
    let (client, name) = (connect(&(database.url() + "?lease=1h")).await, &database.name);
    let key = format!("('x' || left(encode(sha256('turnlock:{name}'), 'hex'), 16))::bit(64)::int8");
    let session = begin(&database.url(), &format!("SELECT pg_advisory_xact_lock({key})"));
    let waiter = ask(&client, name);
    let log = || fs::read_to_string(database.server.dir().join("server.log")).unwrap();
    eventually("a try that fails", || log().contains(&format!("{{\"{name}\"}}")));
    drop(session);

    let guard = granted(waiter).await;
    let locks = || database.sql(&format!("SELECT count(*) {ADVISORY_LOCKS}"));
    assert_eq!(locks(), "1");
    guard.release().await.unwrap();
    eventually("its release", || locks() == "0");
}

/// Earlier releases take no entry lock, and have each waiter notified on a channel of its client's own.
#[tokio::test(flavor = "multi_thread")]
async fn a_client_of_an_earlier_release_is_notified_and_waited_for() {
    let schema = Schema::new();
    let client = schema.client().await;
    let guard = client.lock("a").await.unwrap();
    let earlier = schema.begin("LISTEN turnlock_earlier; COMMIT");
    let id = schema.sql(
        "INSERT INTO turnlock_entries SELECT name, ticket + 1, gen_random_uuid(), 0, 'turnlock_earlier', now(), \
         'infinity', false, record FROM turnlock_entries WHERE name = 'a' RETURNING id",
    );
    guard.release().await.unwrap();
    eventually("the notification", || notifications(&earlier).contains(&id));

    let waiter = ask(&client, "a");
    schema.await_entries(2);
    still_waits(&waiter).await;
    schema.sql(&format!("DELETE FROM turnlock_entries WHERE id = '{id}'"));
    drop(granted(waiter).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_release_notifies_those_that_it_may_let_in_and_not_the_whole_queue() {
    const EXCLUSIVE: i8 = 0;
    const SHARED: i8 = -1;
    const PERMIT: i8 = 2;
    // The holder, those behind it, and which of them are notified. A semaphore's first waiter is, so that it sees whose
    // leases it waits for.
    let cases: [(i8, &[i8], &[usize]); 9] = [
        (EXCLUSIVE, &[EXCLUSIVE, EXCLUSIVE], &[0]),
        (EXCLUSIVE, &[SHARED, SHARED], &[0, 1]),
        (EXCLUSIVE, &[SHARED, EXCLUSIVE, SHARED], &[0, 1]),
        (EXCLUSIVE, &[PERMIT, PERMIT, PERMIT, PERMIT], &[0, 1, 2]),
        (SHARED, &[PERMIT, PERMIT, PERMIT, PERMIT], &[0, 1, 2]),
        (SHARED, &[SHARED, EXCLUSIVE], &[]),
        (SHARED, &[EXCLUSIVE, SHARED], &[0]),
        (PERMIT, &[SHARED], &[0]),
        (PERMIT, &[PERMIT, PERMIT, PERMIT, PERMIT], &[1, 2]),
    ];
    let schema = Schema::new();
    let (client, channel) = (schema.client().await, &schema.name);
    let listener = schema.begin(&format!("LISTEN {channel}; COMMIT"));
    for (case, (holder, behind, expected)) in cases.into_iter().enumerate() {
        let name = format!("case-{case}");
        let request = match holder {
            EXCLUSIVE => client.lock(&name),
            SHARED => client.lock_shared(&name),
            permits => client.semaphore(&name, permits as u32),
        };
        let guard = request.await.unwrap();
        let add = |sharing| {
            schema.sql(&format!(
                "INSERT INTO turnlock_entries SELECT name, ticket + 1, gen_random_uuid(), {sharing}, '{channel}', now(), \
                 'infinity', false, record FROM turnlock_entries WHERE name = '{name}' ORDER BY ticket DESC LIMIT 1 RETURNING id"
            ))
        };
        let ids: Vec<_> = behind.iter().map(add).collect();
        guard.release().await.unwrap();

        // Notifications arrive in the order of their commits, so this one is the last.
        schema.sql(&format!("NOTIFY {channel}, '{name}'"));
        let mut heard = String::new();
        eventually("the last notification", || {
            heard += &notifications(&listener);
            heard.contains(&name)
        });
        let notified: Vec<_> = (0..ids.len()).filter(|&at| heard.contains(&ids[at])).collect();
        assert_eq!(notified, expected, "{holder} ahead of {behind:?}");
    }
}

/// Those that `psql` has got since it was last asked. It shows them after each statement.
fn notifications(psql: &Process) -> String {
    psql.send_line("SELECT; SELECT 'end';");
    std::iter::repeat_with(|| psql.read_line()).take_while(|line| line != "end").collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_account_that_may_not_use_plpgsql_polls() {
    let database = Database::new();
    let guard = connect(&database.url()).await.lock("a").await.unwrap();
    let url = database.add_account("USAGE ON SCHEMA turnlock");
    database.sql(&format!(
        "GRANT ALL ON turnlock.turnlock_entries, turnlock.turnlock_tickets TO {}",
        database.name
    ));
    database.sql("REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC");
    let waiter = ask(&connect(&url).await, "a");
    eventually("its entry", || {
        database.sql("SELECT count(*) FROM turnlock.turnlock_entries WHERE name = 'a'") == "2"
    });
    still_waits(&waiter).await;
    guard.release().await.unwrap();
    drop(granted(waiter).await);
}
