//! One client's lease: its heartbeat, its connection, and what it does to anybody's entries.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::{self, BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use redis::{FromRedisValue, Script, ScriptInvocation, cmd};

use super::connection::{Connection, FEW_RECORDS, Lane};
use super::handshake::Occasion;
use super::mail::Mailroom;
use super::place::RedisPlace;
use super::reply::{self, OBSTACLE};
use super::script::KEEP;
use super::server::Server;
use crate::backend::{EntryId, Fault, Health, Key, Place, Record, Renewal, Session, Stored, Terms};
use crate::name::Name;

/// A script stops the server, so a heartbeat renews only so many entries in each.
const HEARTBEAT_BATCH: usize = 100;
const HEARTBEAT_BATCHES_IN_FLIGHT: usize = 8;

const KEYS_PER_SCAN: usize = 1000;

/// Every caller waits for the same attempt, so that none waits for another's timeout.
type Attempt = Shared<BoxFuture<'static, Result<Arc<Connection>, Fault>>>;

pub(super) struct RedisSession {
    pub(super) server: Arc<Server>,
    pub(super) mailroom: Arc<Mailroom>,
    /// `None` once the session is closed.
    attempt: Mutex<Option<Attempt>>,
}

impl RedisSession {
    pub(super) async fn open(server: Arc<Server>) -> Result<Self, Fault> {
        let mailroom = Arc::new(Mailroom::new(server.keys.new_channel()));
        let attempt = Connection::open(server.clone(), mailroom.clone(), Occasion::First).boxed().shared();
        attempt.clone().await?;
        Ok(Self { server, mailroom, attempt: Mutex::new(Some(attempt)) })
    }

    fn connection(&self) -> impl Future<Output = Result<Arc<Connection>, Fault>> + use<> {
        let mut attempt = self.attempt.lock();
        let Some(attempt) = &mut *attempt else { return future::err(Fault::Expired).left_future() };
        if attempt.peek().is_some_and(|outcome| !outcome.as_ref().is_ok_and(|made| made.is_open())) {
            let reconnect = Connection::open(self.server.clone(), self.mailroom.clone(), Occasion::Reconnect);
            *attempt = reconnect.boxed().shared();
        }
        attempt.clone().right_future()
    }

    /// Whether a call in [`Lane::Bulk`] would go out at once.
    pub(super) fn has_room_for_bulk(&self) -> bool {
        let attempt = self.attempt.lock();
        matches!(attempt.as_ref().and_then(Shared::peek), Some(Ok(made)) if made.is_open() && made.has_room_for_bulk())
    }

    /// The start of a call in calls.lua.
    pub(super) fn request(&self, script: &'static Script, call: &str) -> ScriptInvocation<'static> {
        let mut request = script.arg(call);
        request.arg(self.server.lease.as_millis()).arg(&self.mailroom.channel);
        request
    }

    /// Goes on if its caller is dropped, since the answer may bring messages for other entries.
    pub(super) async fn run<T: FromRedisValue + Send + 'static>(
        &self,
        lane: Lane,
        request: ScriptInvocation<'static>,
    ) -> Result<T, Fault> {
        let connection = self.connection().await?;
        let call = tokio::spawn(async move { connection.run(lane, &request).await });
        call.await.map_err(|error| Fault::Unreachable(format!("the Redis driver stopped: {error}")))?
    }

    async fn run_on<T: FromRedisValue + Send + 'static>(
        &self,
        lane: Lane,
        name: &Name,
        call: &str,
        argument: &str,
    ) -> Result<T, Fault> {
        let mut request = self.request(&KEEP, call);
        request.key(&self.server.keys.lock(name)[..]).arg(argument);
        self.run(lane, request).await
    }

    async fn change(&self, name: &Name, call: &str, key: &Key) -> Result<(), Fault> {
        if &**key == OBSTACLE {
            return Err(Fault::Refused(
                "turnlock never removes a Redis key that is not its own; stop its holder, or DEL the key"
                    .into(),
            ));
        }
        self.run_on(Lane::Ordinary, name, call, key).await
    }

    async fn renew(&self, batch: &[(Name, EntryId)]) -> Result<Vec<(EntryId, Health)>, Fault> {
        let mut request = self.request(&KEEP, "heartbeat");
        for (name, id) in batch {
            request.key(&self.server.keys.lock(name)[..]).arg(id.to_string());
            request.arg(self.mailroom.ticket_argument(*id));
        }
        let unsound: Vec<(usize, Vec<u8>)> = self.run(Lane::Heartbeat, request).await?;
        let health = |flaw: &[u8]| if flaw == b"gone" { Health::Gone } else { Health::Broken };
        Ok(unsound.iter().filter_map(|(index, flaw)| Some((batch.get(*index)?.1, health(flaw)))).collect())
    }
}

#[async_trait]
impl Session for RedisSession {
    fn terms(&self) -> Terms {
        Terms { lease: self.server.lease, renewal: Renewal::Direct }
    }

    fn place(self: Arc<Self>, name: Name, id: EntryId, record: Record) -> Box<dyn Place> {
        let keys = self.server.keys.lock(&name);
        Box::new(RedisPlace::new(self, keys, id, record))
    }

    async fn heartbeat(&self, entries: &[(Name, EntryId)]) -> Result<Vec<(EntryId, Health)>, Fault> {
        if entries.is_empty() {
            // Still sent, to find a dead connection before a lock needs it.
            return self.renew(entries).await;
        }
        let batches: Vec<_> = entries.chunks(HEARTBEAT_BATCH).map(|batch| self.renew(batch)).collect();
        stream::iter(batches).buffer_unordered(HEARTBEAT_BATCHES_IN_FLIGHT).try_concat().await
    }

    async fn inspect(&self, name: &Name, limit: Option<usize>) -> Result<Vec<Stored>, Fault> {
        let last_rank = limit.and_then(|limit| i32::try_from(limit.saturating_sub(1)).ok()).unwrap_or(-1);
        let lane = if limit.is_some_and(|limit| limit <= FEW_RECORDS) { Lane::Ordinary } else { Lane::Bulk };
        Ok(reply::stored(self.run_on(lane, name, "inspect", &last_rank.to_string()).await?))
    }

    async fn names(&self, prefix: &str) -> Result<Vec<Name>, Fault> {
        // A cursor means nothing to a restarted server, so the whole scan uses one connection.
        let connection = self.connection().await?;
        let pattern = self.server.keys.pattern(prefix);
        let (mut names, mut cursor) = (BTreeSet::new(), 0);
        loop {
            let mut scan = cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(KEYS_PER_SCAN);
            let page =
                connection.call(Lane::Ordinary, |mut wire| async move { scan.query_async(&mut wire).await });
            let (next, keys): (u64, Vec<Vec<u8>>) = page.await?;
            let found = keys.iter().filter_map(|key| self.server.keys.name_in(key));
            names.extend(found.filter(|name| name.starts_with(prefix)));
            if next == 0 {
                return Ok(names.into_iter().collect());
            }
            cursor = next;
        }
    }

    async fn mark_broken(&self, name: &Name, key: &Key) -> Result<(), Fault> {
        self.change(name, "mark_broken", key).await
    }

    async fn evict(&self, name: &Name, key: &Key) -> Result<(), Fault> {
        self.change(name, "evict", key).await
    }

    async fn close(&self) {
        let attempt = self.attempt.lock().take();
        if let Some(Ok(connection)) = attempt.as_ref().and_then(Shared::peek) {
            connection.close();
        }
    }
}
