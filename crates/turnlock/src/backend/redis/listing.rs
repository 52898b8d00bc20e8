//! Finds the names that have entries, in the store or in each of a shard's.

use std::collections::BTreeSet;

use redis::{Cmd, cmd};

use super::connection::{Place, RedisConnection};
use super::keys::SLOTS;
use super::reply;
use crate::backend::Fault;
use crate::name::Name;

/// A millisecond of the server's time, and few round trips for thousands of locks.
const MEMBERS_AT_ONCE: usize = 4000;

/// A heartbeat may wait behind so many reads. Most of a shard's stores are empty, and its first pages are short, so that
/// a reply stays small if they are not.
const SLOTS_AT_ONCE: usize = 2048;
const MEMBERS_OF_A_SLOT: usize = 16;

/// What is left to read of one store.
struct Page {
    slot: u16,
    from: Vec<u8>,
    size: usize,
    /// Whether the slot is still on its way to this shard.
    is_arriving: bool,
}

impl RedisConnection {
    pub(super) async fn names(&self, prefix: &str) -> Result<Vec<Name>, Fault> {
        let keys = &self.session.server.keys;
        let start = [b"[", keys.of(prefix).as_bytes()].concat();
        // No text has this byte.
        let end = [b"(", &start[1..], b"\xff"].concat();
        let page = |slot, size, is_arriving| Page { slot, from: start.clone(), size, is_arriving };
        let mut pages = vec![page(0, MEMBERS_AT_ONCE, false)];
        if self.place == Place::Shard {
            let slots = self.read_own_slots().await?;
            let is_used = |slot: &u16| keys.only_slot().is_none_or(|only| only == *slot);
            let all = (0..SLOTS).filter(|slot| slots.has(*slot)).chain(slots.arriving.iter().copied());
            pages = all.filter(is_used).map(|slot| page(slot, MEMBERS_OF_A_SLOT, !slots.has(slot))).collect();
        }

        let mut names = BTreeSet::new();
        while let Some(last) = pages.last() {
            let count = if last.size == MEMBERS_AT_ONCE { 1 } else { SLOTS_AT_ONCE };
            let read = pages.split_off(pages.len().saturating_sub(count));
            let commands = read.iter().flat_map(|page| self.commands_for(page, &end));
            let mut replies = self.socket.send_all(commands).await?.into_iter();
            for page in read {
                let members: Vec<Vec<u8>> = match replies.nth(page.is_arriving.into()) {
                    // Another shard has the slot's store, and lists it.
                    Some(reply) if matches!(reply::error_code(&reply), Some("ASK" | "MOVED")) => continue,
                    reply => reply::parse(reply.unwrap_or(redis::Value::Nil))?,
                };
                let known = names.len();
                names.extend(members.iter().filter_map(|member| keys.name_in(member)));
                // A server that keeps repeating itself must not keep the client reading.
                if let Some(last) =
                    members.last().filter(|_| members.len() == page.size && names.len() > known)
                {
                    let key = last.split(|&byte| byte == b'\x1f').next().unwrap_or_default();
                    pages.push(Page { from: [b"[", key, b" "].concat(), size: MEMBERS_AT_ONCE, ..page });
                }
            }
        }
        // Its successor has the names, but was not among the shards to ask.
        if self.place == Place::Shard && self.read_own_slots().await?.is_empty() {
            return Err(Fault::Unreachable("it has lost its slots, as in a failover; wait a moment".into()));
        }
        Ok(names.into_iter().collect())
    }

    fn commands_for(&self, page: &Page, end: &[u8]) -> impl Iterator<Item = Cmd> + use<> {
        let mut range = cmd("ZRANGE");
        range.arg(self.session.server.keys.store(page.slot)).arg(&page.from).arg(end);
        range.arg(&["BYLEX", "LIMIT", "0"]).arg(page.size);
        page.is_arriving.then(|| cmd("ASKING")).into_iter().chain([range])
    }
}
