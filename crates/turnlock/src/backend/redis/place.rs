//! One entry of ours: adding it, waiting for its turn and removing it.
//!
//! A waiter registers no watch. The script that removes an entry tells the waiters that this may unblock,
//! and sends along their view of the queue. A departure that unblocks nobody is heard of only at the
//! next check, which comes when the first lease in the queue would run out.

use std::sync::Arc;

use async_trait::async_trait;
use redis::ScriptInvocation;
use tokio::time::{Instant, timeout_at};

use super::connection::{FEW_RECORDS, Lane};
use super::keys::LockKeys;
use super::mail::{Letter, Mailbox};
use super::reply::{Sighting, Standing, ViewReply};
use super::script::{GROW, KEEP};
use super::session::RedisSession;
use crate::backend::{Depth, EntryId, Fault, Health, News, Place, Record, Watch};

pub(super) struct RedisPlace {
    session: Arc<RedisSession>,
    keys: LockKeys,
    id: EntryId,
    record: Record,
    mailbox: Arc<Mailbox>,
    /// What the engine was last told, and when to check it. `None` if a letter may have been missed.
    known: Option<(Standing, Instant)>,
}

impl RedisPlace {
    pub(super) fn new(session: Arc<RedisSession>, keys: LockKeys, id: EntryId, record: Record) -> Self {
        Self { mailbox: session.mailroom.register(id), session, keys, id, record, known: None }
    }

    fn request(&self, script: &'static redis::Script, call: &str) -> ScriptInvocation<'static> {
        let mut request = self.session.request(script, call);
        request.key(&self.keys[..]).arg(self.id.to_string());
        request
    }

    fn read_request(&self, records: usize) -> ScriptInvocation<'static> {
        let mut request = self.request(&KEEP, "read");
        request.arg(records);
        request
    }

    /// The lane and the depth of a first look. Most queues are short, so it does not wait for a bulk turn.
    fn first_look(&self, depth: Depth) -> (Lane, usize) {
        match count(depth) {
            few @ ..=FEW_RECORDS => (Lane::Ordinary, few),
            many if self.session.has_room_for_bulk() => (Lane::Bulk, many),
            _ => (Lane::Ordinary, FEW_RECORDS),
        }
    }

    /// The answer makes up for every letter that came before the request.
    async fn look(
        &mut self,
        lane: Lane,
        request: ScriptInvocation<'static>,
    ) -> Result<Option<Sighting>, Fault> {
        self.known = None;
        self.mailbox.take();
        let reply: Option<ViewReply> = self.session.run(lane, request).await?;
        // An add that lands late can bring our id back with another ticket.
        let is_ours = |seen: &Sighting| {
            *self.mailbox.ticket.lock().get_or_insert(seen.standing.ticket) == seen.standing.ticket
        };
        Ok(reply.and_then(Sighting::new).filter(is_ours))
    }

    /// Fetches the rest if a first look fell short of `depth`.
    async fn complete(&mut self, first: Option<Sighting>, depth: Depth) -> Result<Option<Sighting>, Fault> {
        if first.as_ref().is_some_and(|first| first.view.truncated && first.view.ahead.len() < count(depth)) {
            return self.look(Lane::Bulk, self.read_request(count(depth))).await;
        }
        Ok(first)
    }

    async fn look_again(&mut self, depth: Depth) -> Result<Option<Sighting>, Fault> {
        let (lane, records) = self.first_look(depth);
        let first = self.look(lane, self.read_request(records)).await?;
        self.complete(first, depth).await
    }

    fn report(&mut self, sighting: Option<Sighting>) -> News {
        let Some(Sighting { view, standing, stale_at }) = sighting else { return News::Evicted };
        self.known = Some((standing, stale_at));
        News::Queue(view)
    }
}

#[async_trait]
impl Place for RedisPlace {
    async fn add(&mut self, depth: Depth) -> Result<News, Fault> {
        *self.mailbox.ticket.lock() = None;
        let (lane, records) = self.first_look(depth);
        let mut request = self.request(&GROW, "add");
        request.key(&self.session.server.keys.counter);
        request.arg(records).arg(self.record.encode());
        let first = self.look(lane, request).await?;
        let sighting = self.complete(first, depth).await?;
        Ok(self.report(sighting))
    }

    async fn read(&mut self, depth: Depth) -> Result<News, Fault> {
        let sighting = self.look_again(depth).await?;
        Ok(self.report(sighting))
    }

    async fn wait(&mut self, _watch: &Watch, depth: Depth) -> Result<News, Fault> {
        while let Some((standing, stale_at)) = self.known {
            match timeout_at(stale_at, self.mailbox.next()).await {
                // With another ticket, it is about an earlier entry that had this id.
                Ok(Letter::Seen(sighting)) if sighting.standing.ticket == standing.ticket => {
                    return Ok(self.report(Some(sighting)));
                }
                Ok(_) => break,
                // Most checks find no change, so they fetch no records.
                Err(_) => match self.look_again(Depth::Nearest(0)).await? {
                    Some(now) if now.standing == standing => self.known = Some((standing, now.stale_at)),
                    Some(now) if now.view.truncated => break,
                    whole => return Ok(self.report(whole)),
                },
            }
        }
        self.read(depth).await
    }

    async fn remove(&mut self) -> Result<Health, Fault> {
        let mut request = self.request(&KEEP, "remove");
        request.arg(self.session.mailroom.ticket_argument(self.id));
        // The driver repeats only a script that did not run, so the answer is that of the only try.
        let was_there: bool = self.session.run(Lane::Ordinary, request).await?;
        Ok(if was_there { Health::Sound } else { Health::Gone })
    }
}

impl Drop for RedisPlace {
    fn drop(&mut self) {
        self.session.mailroom.unregister(self.id);
    }
}

fn count(depth: Depth) -> usize {
    match depth {
        Depth::Nearest(count) => count,
        Depth::All => usize::MAX,
    }
}
