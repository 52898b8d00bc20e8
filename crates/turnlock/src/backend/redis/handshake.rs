//! Readies a new connection, and checks that its server is fit for locks.

use std::collections::HashMap;

use redis::aio::MultiplexedConnection;
use redis::{InfoDict, Value, cmd};

use super::fault::{TOO_OLD, classify};
use super::script::{CHECK, GROW, KEEP};
use super::server::Server;
use crate::backend::Fault;

/// Which of a session's connections this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    First,
    Reconnect,
}

pub(super) async fn perform(
    wire: &MultiplexedConnection,
    server: &Server,
    channel: &str,
    occasion: Occasion,
) -> Result<(), Fault> {
    let select = async {
        match server.database {
            0 => Ok(()),
            database => cmd("SELECT").arg(database).exec_async(&mut wire.clone()).await,
        }
    };
    // All in one flight. A server of the wrong kind fails most of these, so HELLO's answer counts first.
    let (hello, selected, subscribed, loaded) = tokio::join!(
        async { cmd("HELLO").arg(3).query_async(&mut wire.clone()).await },
        select,
        async { wire.clone().subscribe(channel).await },
        futures_util::future::try_join_all(
            [&GROW, &KEEP].map(|script| async move { script.load_async(&mut wire.clone()).await })
        ),
    );
    check_kind(&hello.map_err(classify)?, occasion)?;
    selected.and(subscribed).and(loaded).map_err(classify)?;

    if occasion == Occasion::First {
        let checked = CHECK.key(&server.keys.counter).arg(channel).invoke_async(&mut wire.clone()).await;
        let (missing, memory): (Vec<String>, InfoDict) = checked.map_err(classify)?;
        if !missing.is_empty() {
            let missing = missing.join(" ");
            return Err(Fault::Refused(format!(
                "the account lacks rights; grant {missing} with ACL SETUSER"
            )));
        }
        warn_of_eviction(server, &memory);
    }
    Ok(())
}

/// `HELLO` needs no rights, unlike `INFO`, `ROLE` and `CLUSTER`.
fn check_kind(hello: &HashMap<String, Value>, occasion: Occasion) -> Result<(), Fault> {
    let field = |name: &str| {
        let text = hello.get(name).and_then(|value| redis::from_redis_value_ref::<String>(value).ok());
        text.unwrap_or_default()
    };
    let major = field("version").split('.').next().and_then(|major| major.parse::<u32>().ok());
    let reason = match (&*field("mode"), &*field("role")) {
        ("cluster", _) => "it is a node of a Redis Cluster, which is not supported; use a single primary",
        ("sentinel", _) => "it is a Redis Sentinel, which is not supported; use the primary's address",
        (_, "replica") => {
            let reason = "it is a replica; use the primary's address".into();
            // In a failover, the address may soon lead to the new primary.
            return Err(match occasion {
                Occasion::First => Fault::Refused(reason),
                Occasion::Reconnect => Fault::Unreachable(reason),
            });
        }
        _ if major.is_some_and(|major| major < 7) => TOO_OLD,
        _ => return Ok(()),
    };
    Err(Fault::Refused(reason.into()))
}

/// A lock's keys have an expiry, so the `volatile` policies reach them too.
fn warn_of_eviction(server: &Server, memory: &InfoDict) {
    let limited = memory.get::<u64>("maxmemory").is_some_and(|bytes| bytes > 0);
    if let Some(policy) = memory.get::<String>("maxmemory_policy").filter(|p| limited && p != "noeviction") {
        tracing::warn!(
            target: "turnlock",
            "Redis at {} may evict a held lock, because its maxmemory-policy is {}; set it to noeviction",
            server.host,
            policy.escape_debug(),
        );
    }
}
