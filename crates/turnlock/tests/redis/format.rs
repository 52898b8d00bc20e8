//! What is stored: the format that must stay readable, and values that are not of it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use testbed::Server;
use turnlock::{Mode, Origin};

use super::support::*;

/// The commands that write a queue of format 1: a broken holder, a waiter, and a counter ahead of the clock.
fn fixture() -> Vec<Vec<&'static str>> {
    let commands: Vec<Vec<String>> = serde_json::from_str(include_str!("format-1.json")).unwrap();
    commands.into_iter().map(|words| words.into_iter().map(|word| &*word.leak()).collect()).collect()
}

fn with_fixture() -> Server {
    let server = builder().start();
    fixture().iter().for_each(|command| run(&server, command));
    server
}

fn ticket(token: turnlock::Token) -> i64 {
    i64::from(token) >> 8
}

#[tokio::test]
async fn format_1_is_read_whole_excludes_and_keeps_tokens_rising() {
    let server = with_fixture();
    let client = connect(&server.url(), LONG).await;
    let [status] = &client.list("").await.unwrap()[..] else { panic!("not one lock") };
    let ([holder], [waiter]) = (status.holders(), status.waiters()) else { panic!("{status:?}") };
    assert_eq!(status.name(), "fixture");
    for (entry, mode, number, label, host, user, pid, broken) in [
        (holder, Mode::Exclusive, 1_700_000_000_000_001, "nightly", "worker-1", "ops", 41, true),
        (waiter, Mode::Permit(3), 1_700_000_000_000_002, "report", "worker-2", "web", 42, false),
    ] {
        assert_eq!((entry.origin(), entry.mode(), entry.is_broken()), (Origin::Turnlock, mode, broken));
        assert_eq!((entry.label(), entry.host(), entry.user()), (Some(label), Some(host), Some(user)));
        assert_eq!((entry.token().map(ticket), entry.pid()), (Some(number), Some(pid)));
        assert!(entry.age().unwrap() > Duration::from_secs(365 * 24 * 3600));
    }

    let next = Waiter::join(&client, "fixture", client.semaphore("fixture", 3)).await;
    assert!(client.break_lock("fixture", holder.token().unwrap()).force().await.unwrap());
    assert_eq!(ticket(next.granted().await.token()), 4_102_444_800_000_006);
}

#[tokio::test]
async fn what_we_write_has_format_1() {
    let (old, server) = (with_fixture(), builder().start());
    let client = connect(&server.url(), LONG).await;
    let guard = client.semaphore("fixture", 3).label("report").await.unwrap();
    let _breaking = tokio::spawn(client.break_lock("fixture", guard.token()).into_future());
    until(async || client.status("fixture").await.unwrap().holders()[0].is_broken()).await;

    assert_eq!(lock_keys(&server), lock_keys(&old));
    assert_eq!(ask::<String>(&server, &["GET", "turnlock:fixture"]), "turnlock:1");
    let number = ticket(guard.token());
    assert_eq!(ask::<String>(&server, &["GET", &helper_key(&old, "ticket")]), number.to_string());

    let scores =
        |role| ask::<(String, f64)>(&server, &["ZRANGE", &helper_key(&old, role), "0", "-1", "WITHSCORES"]);
    let (id, score) = scores("queue");
    assert_eq!(score, number as f64);
    assert_eq!(scores("leases"), (id.clone(), (number / 1000) as f64 + LONG.as_millis() as f64));

    let fields: BTreeMap<String, String> = ask(&server, &["HGETALL", &helper_key(&old, "entries")]);
    assert_eq!(fields.len(), 3);
    assert!(fields[&format!("{id}:channel")].starts_with("turnlock:\x1fwake:"));
    assert_eq!(fields[&format!("{id}:mark")], "broken");
    // The script picks whom to wake by how a record starts.
    assert!(fields[&id].starts_with(r#"{"v":1,"mode":"permit","permits":3,"#));
    let record: serde_json::Value = serde_json::from_str(&fields[&id]).unwrap();
    let (host, user) = (record["host"].as_str().unwrap(), record["user"].as_str().unwrap());
    let wanted = json!({"v": 1, "mode": "permit", "permits": 3, "label": "report", "host": host, "user": user,
        "pid": std::process::id(), "lease_ms": 3_600_000});
    assert_eq!(record, wanted);
}

#[tokio::test]
async fn a_corrupt_or_newer_entry_is_an_exclusive_holder() {
    let server = builder().start();
    let client = connect(&server.url(), LONG).await;
    let newer = r#"{"v":2,"mode":"shared","label":"","host":"","user":"","pid":1,"lease_ms":1000}"#;
    let spoil = "redis.call('HSET', KEYS[1], ARGV[1], ARGV[2] == 'binary' and '\\255\\0\\r\\n' or ARGV[2])";
    for record in [newer, r#"{"v":1,"mode":"shared""#, "", "binary"] {
        let guard = client.lock_shared("a").await.unwrap();
        let [id]: [String; 1] = ask(&server, &["ZRANGE", &helper_key(&server, "queue"), "0", "-1"]);
        run(&server, &["EVAL", spoil, "1", &helper_key(&server, "entries"), &id, record]);

        let status = client.status("a").await.unwrap();
        let holder = &status.holders()[0];
        assert_eq!((holder.origin(), holder.mode()), (Origin::Unreadable, Mode::Exclusive));
        assert_busy(client.lock_shared("a")).await;
        let waiter = Waiter::join(&client, "a", client.lock_shared("a")).await;
        assert!(client.break_lock("a", guard.token()).force().await.unwrap());
        waiter.granted().await.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_claim_of_a_newer_format_is_an_unreadable_holder() {
    let server = builder().start();
    let client = connect(&server.url(), LONG).await;
    run(&server, &["SET", "turnlock:a", "turnlock:2"]);
    assert_busy(client.lock_shared("a")).await;
    assert_eq!(holder_origins(&client, "a").await, [Origin::Unreadable]);
    assert_eq!(ask::<String>(&server, &["GET", "turnlock:a"]), "turnlock:2");
}

/// A word that starts with `$` is the helper key with that role, or the holder's id.
async fn damage_neither_grants_nor_wedges(damage: &[&str]) {
    let server = builder().start();
    let (first, second) = (connect(&server.url(), SHORT).await, connect(&server.url(), SHORT).await);
    let guard = first.lock("a").await.unwrap();
    let words = damage.iter().map(|word| match word.strip_prefix('$') {
        Some("id") => ask::<(String,)>(&server, &["ZRANGE", &helper_key(&server, "queue"), "0", "0"]).0,
        Some(role) => helper_key(&server, role),
        None => (*word).to_owned(),
    });
    run(&server, &words.collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>());

    match second.lock("a").try_now().await {
        Ok(_) => assert!(!guard.is_held(), "two holders after {damage:?}"),
        Err(error) => assert_eq!(error.kind(), turnlock::ErrorKind::Busy, "{damage:?}: {error}"),
    }
    let token = guard.token();
    let _ = guard.release().await;
    let next = soon(second.lock("a")).await.unwrap();
    assert!(next.token() > token, "{damage:?}");
    next.release().await.unwrap();
    until(async || lock_keys(&server).is_empty()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn damaged_keys_neither_grant_nor_wedge_the_name() {
    let damages: [&'static [&'static str]; 15] = [
        &["SET", "$queue", "junk"],
        &["SET", "$leases", "junk"],
        &["SET", "$entries", "junk"],
        &["DEL", "$queue"],
        &["DEL", "$leases"],
        &["DEL", "$entries"],
        &["ZADD", "$queue", "inf", "$id"],
        &["ZADD", "$queue", "-inf", "$id"],
        &["ZADD", "$queue", "0.5", "stray"],
        &["ZADD", "$leases", "inf", "$id"],
        &["ZADD", "$leases", "inf", "stray"],
        &["SET", "$ticket", "junk"],
        &["SET", "$ticket", "nan"],
        &["SET", "$ticket", "1e300"],
        &["COPY", "$queue", "$ticket", "REPLACE"],
    ];
    // Together, because some last until a lease has run out.
    let runs = damages.map(|damage| {
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || runtime.block_on(damage_neither_grants_nor_wedges(damage)))
    });
    for run in runs {
        run.await.unwrap();
    }
}
