//! A waiter's watches: on its own entry, and on those that it waits for.
//!
//! A server sends answers and notifications in the order of its own history. Our entry is watched first,
//! so when another is reported gone and ours is not, ours was still there: that alone may be the grant.

use std::collections::{HashMap, HashSet};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use zookeeper_client::{Error, EventType};

use super::connection::Connection;
use super::layout::child;
use crate::backend::{Fault, Key, News, Watch};

/// How often to look at an entry that we may not read, and so cannot watch.
const POLL: Duration = Duration::from_millis(200);

/// Valid on one connection, and until they report a fault or [`News::Evicted`]. Dropping a watch removes it
/// from the server.
pub(super) struct Watchers {
    connection: Arc<Connection>,
    own: BoxFuture<'static, Result<Sight, Fault>>,
    others: HashMap<Key, BoxFuture<'static, Result<Sight, Fault>>>,
}

#[derive(PartialEq)]
enum Sight {
    Gone,
    Marked,
    Hidden,
}

impl Watchers {
    pub(super) fn new(connection: Arc<Connection>, own_path: String) -> Self {
        let own = Box::pin(observe(connection.clone(), own_path, true));
        Self { connection, own, others: HashMap::new() }
    }

    pub(super) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// Whether our entry is known to be gone or marked. The first call sends its watch.
    pub(super) async fn evicted(&mut self) -> Result<bool, Fault> {
        poll_fn(|context| Poll::Ready(self.poll_own(context))).await
    }

    /// Waits for news of the queue at `path`. `None` asks for a listing.
    pub(super) async fn wait(&mut self, path: &str, watch: &Watch) -> Result<Option<News>, Fault> {
        let wanted: HashSet<_> = watch.blockers.iter().chain(&watch.lookahead).collect();
        self.others.retain(|key, _| wanted.contains(key));
        for key in wanted {
            let start = || Box::pin(observe(self.connection.clone(), child(path, key), false)) as _;
            self.others.entry(key.clone()).or_insert_with(start);
        }
        poll_fn(|context| self.poll(context)).await
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<News>, Fault>> {
        // The driver runs on this thread, so nothing arrives between this look and the next ones.
        if self.poll_own(context)? {
            return Poll::Ready(Ok(Some(News::Evicted)));
        }
        let mut sights = Vec::new();
        self.others.retain(|key, watcher| {
            watcher.as_mut().poll(context).map(|sight| sights.push((key.clone(), sight))).is_pending()
        });
        if sights.is_empty() {
            return Poll::Pending;
        }
        let mut left = Vec::new();
        for (key, sight) in sights {
            if sight? == Sight::Gone {
                left.push(key);
            }
        }
        Poll::Ready(Ok((!left.is_empty()).then_some(News::Left(left))))
    }

    fn poll_own(&mut self, context: &mut Context<'_>) -> Result<bool, Fault> {
        // The driver's watchers panic if polled after its task is dropped. That drop wakes us.
        if self.connection.is_lost() {
            return Err(self.connection.abandon());
        }
        Ok(self.own.as_mut().poll(context)?.is_ready())
    }
}

/// Watches with `get_data`, since `exists` would leave a watch behind on a missing node.
async fn observe(connection: Arc<Connection>, path: String, own: bool) -> Result<Sight, Fault> {
    loop {
        let watcher = match connection.client.get_and_watch_data(&path).await {
            Ok((_, stat, _)) if own && stat.version > 0 => return Ok(Sight::Marked),
            Ok((_, _, watcher)) => watcher,
            Err(Error::NoNode) => return Ok(Sight::Gone),
            Err(Error::NoAuth) if !own => {
                tokio::time::sleep(POLL).await;
                return Ok(Sight::Hidden);
            }
            Err(error) => return Err(connection.fault(error, "read", &path)),
        };
        match watcher.changed().await.event_type {
            EventType::NodeDeleted => return Ok(Sight::Gone),
            EventType::Session => return Err(connection.abandon()),
            _ if own => return Ok(Sight::Marked),
            _ => {}
        }
    }
}
