//! What `turnlock check` reports of a server.

use redis::cmd;

use super::connection::{Place, RedisConnection};
use super::handshake;
use super::survey::{Info, Survey};
use crate::backend::Fault;
use crate::backend::findings::{Check, Checks, check_verification};
use crate::config::Config;

pub(super) async fn checks(connection: &RedisConnection) -> Result<Checks, Fault> {
    let ([hello], survey) =
        tokio::try_join!(connection.socket.send([cmd("HELLO")]), connection.take_survey(false))?;
    let [product, version] = ["server", "version"].map(|name| handshake::field(&hello, name).escape_debug());
    let (is_shard, shards) =
        (connection.place == Place::Shard, connection.session.server.layout.routes().len());
    let cluster = if is_shard { format!(", a cluster of {shards} shards") } else { String::new() };
    let checks = [
        ("server", Ok(format!("{product} {version}{cluster}"))),
        ("tls", tls(&connection.session.server.config)),
        ("storage", Ok("one sorted set has the locks, and it is made when it is needed".into())),
        ("durability", durability(&survey)),
        ("eviction", eviction(&survey.info)),
        ("replication", replication(&survey, connection)),
        ("connections", connections(&survey.info)),
    ];
    let shard = connection.address.host().filter(|_| is_shard);
    let place = shard.map(|host| format!("on {host}: ")).unwrap_or_default();
    Ok(checks.map(|(name, check)| (name, check.map_err(|warning| format!("{place}{warning}")))).into())
}

fn tls(config: &Config) -> Check {
    let is_local =
        |name: &str| name == "localhost" || name.parse().is_ok_and(|ip| std::net::IpAddr::is_loopback(&ip));
    if config.tls {
        check_verification(config.verify)
    } else if config.hosts.iter().all(|host| is_local(&host.name)) {
        Ok("off, on this machine".into())
    } else {
        Err("off, so the network can read the password and change the locks; use rediss://".into())
    }
}

/// A field that is missing is no sign that all is well.
fn unknown(info: &Info, field: &str) -> String {
    if info.is_empty() {
        "cannot tell, since the account may not run INFO; grant +info to see it".into()
    } else {
        format!("cannot tell, since INFO has no {field}; see the settings of your service")
    }
}

fn number(info: &Info, field: &str) -> Result<u64, String> {
    info.number(field).ok_or_else(|| unknown(info, field))
}

fn durability(survey: &Survey) -> Check {
    let info = &survey.info;
    let has_failed = |status| info.get(status).is_some_and(|status| status != "ok");
    if has_failed("aof_last_write_status") || has_failed("rdb_last_bgsave_status") {
        return Err(
            "its last write to disk failed, so it may refuse locks; free some space and see its log".into()
        );
    }
    if !survey.tells_lives_apart() {
        let risk = "A restart from a snapshot would go unnoticed, and may give a lock two holders";
        return Err(format!("{}. {risk}", unknown(info, "run_id")));
    }
    let cause = match (number(info, "aof_enabled")?, survey.syncs_each_write) {
        (0, _) => "appendonly is off",
        (_, Some(true)) => return Ok("every lock is on disk before it is granted".into()),
        (_, Some(false)) => "appendfsync is not always",
        (_, None) => "appendonly is on, but it takes +config|get to see appendfsync",
    };
    Err(format!(
        "{cause}, so a restart stops grants for a lease, and may lose locks and job records; set appendonly yes and \
         appendfsync always to keep them"
    ))
}

fn eviction(info: &Info) -> Check {
    if let Some(policy) = info.policy_for_all_keys() {
        return Err(format!(
            "maxmemory-policy is {policy}, which may evict locks and job records, and then stops grants for a lease; \
             use noeviction or a volatile policy"
        ));
    }
    let policy = info.get("maxmemory_policy").ok_or_else(|| unknown(info, "maxmemory_policy"))?;
    let (used, limit) = (number(info, "used_memory")?, number(info, "maxmemory")?);
    match policy {
        _ if limit == 0 => Ok("no lock can be evicted".into()),
        "noeviction" if is_nearly_all(used, limit) => Err(format!(
            "{used} of {limit} bytes are in use, and a full server refuses new locks; free some, or raise maxmemory"
        )),
        "noeviction" => Ok("no lock can be evicted".into()),
        _ => Ok("no lock can be evicted, but the key by which it keeps other lock libraries out can".into()),
    }
}

fn replication(survey: &Survey, RedisConnection { replicas, place, session, .. }: &RedisConnection) -> Check {
    let (connected, required) = (number(&survey.info, "connected_slaves")? as usize, replicas.required());
    let all = connected.max(replicas.known());
    if connected < required {
        Err(format!(
            "{connected} of the {required} replicas that a grant needs are connected, so nothing is granted; bring \
             them back, or use replicas=0, which risks two holders in a failover"
        ))
    } else if all == 0 {
        Ok("a primary with no replica".into())
    } else if required >= all {
        Ok(format!("a grant waits for {required} of {all} replicas, so a failover keeps exclusion"))
    } else if !survey.tells_lives_apart() {
        Err(format!("{}. A failover would go unnoticed; use replicas={all}", unknown(&survey.info, "run_id")))
    } else if *place == Place::UnderSentinels && session.server.replicas.is_none() {
        Ok("a majority of the sentinels confirms each grant, so a failover keeps exclusion, and stops grants for a lease".into())
    } else {
        Err(format!(
            "a grant waits for {required} of {all} replicas, so a failover stops grants for a lease, and an old primary \
             that still takes writes may give a lock two holders; use replicas={all}, or fence the writes that must not \
             overlap"
        ))
    }
}

fn connections(info: &Info) -> Check {
    let (used, limit) = (number(info, "connected_clients")?, number(info, "maxclients")?);
    let usage = format!("{used} of {limit} in use, and each client takes one");
    if is_nearly_all(used, limit) {
        return Err(format!("{usage}. A holder that cannot reconnect loses its lock; raise maxclients"));
    }
    Ok(usage)
}

fn is_nearly_all(used: u64, limit: u64) -> bool {
    used >= limit - limit / 10
}
