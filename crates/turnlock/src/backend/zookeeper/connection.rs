//! One connection of a session, as the scheduler sees it.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::sync::{Mutex, watch};
use tokio::task::AbortHandle;

use super::errors::Code;
use super::layout::child;
use super::server::{KEEPER, Server};
use super::socket::{Socket, Stream};
use super::wire::Request;
use super::{ZkSession, entries, login};
use crate::backend::{
    CallFault, Connection, Events, Fault, Op, Own, Renewed, Reply, Waking, Watch, WatchFuture, findings,
};
use crate::name::Name;

pub(crate) struct ZkConnection {
    pub(crate) session: Arc<ZkSession>,
    pub(super) server: Server,
    pub(crate) socket: Arc<Socket>,
    /// The names whose writes may have to be sent again. A later batch with one of them waits for that.
    unsettled: watch::Sender<HashSet<Name>>,
    /// Held while a batch waits for `unsettled`, so that no later batch passes it.
    admission: Mutex<()>,
    task: AbortHandle,
}

impl ZkConnection {
    pub(super) async fn log_in(
        session: Arc<ZkSession>,
        server: Server,
        stream: Box<dyn Stream>,
        events: Events,
    ) -> Result<Self, Fault> {
        let (socket, work) = Socket::new(stream, server.host.clone(), events);
        let task = tokio::spawn(work).abort_handle();
        let (unsettled, admission) = Default::default();
        let connection = Self { session, server, socket, unsettled, admission, task };
        login::log_in(&connection.socket, &connection.session.settings.config).await?;
        Ok(connection)
    }

    /// Checks that the server has the newest request that we need, and creates the chroot.
    pub(super) async fn prepare(&self) -> Result<(), Fault> {
        let keeper = self.socket.send(&Request::exists("/keeper/api_version"));
        let ephemerals = self.socket.send(&Request::ephemerals());
        let chroot = if self.session.settings.config.creates { self.ensure_chroot().await } else { Ok(()) };
        let keeper = keeper.await;
        // No transaction has made a server's own nodes.
        if keeper.as_ref().is_ok_and(|answer| answer.stat.czxid == 0) {
            return Err(self.server.unfit(KEEPER));
        }
        // A server that wants a login says so to the first request, and hangs up.
        let refusal = keeper.err().filter(|code| ![Code::NO_NODE, Code::NO_AUTH].contains(code));
        match refusal.or(ephemerals.await.err()) {
            Some(Code::CONNECTION_LOSS) => Err(self.server.diagnose().await),
            Some(code) => Err(self.socket.fault(code, "read", "/")),
            None => chroot,
        }
    }

    /// Ends once a quorum has committed a write that changes nothing. From then on this server has all that was
    /// committed before. `sync` would not do: a leader that is cut off still answers it.
    pub(super) fn reach_quorum(&self) -> impl Future<Output = Result<(), Fault>> {
        let outcome = self.socket.send(&Request::empty_write());
        async {
            match outcome.await {
                // A refusal is committed like any other write.
                Ok(_) | Err(Code::NO_AUTH) => Ok(()),
                Err(code) => Err(self.socket.fault(code, "read", "/")),
            }
        }
    }

    pub(super) fn path(&self, name: &str) -> String {
        self.session.settings.layout.path(name)
    }

    async fn delete(&self, path: &str) -> Result<(), Fault> {
        match self.socket.send(&Request::delete(path)).await {
            Ok(_) | Err(Code::NO_NODE) => Ok(()),
            Err(code) => Err(self.socket.fault(code, "delete", path)),
        }
    }

    /// The mark is a data version above zero. Without a new `record`, the data stays as it was.
    async fn mark(&self, path: &str, record: Option<&str>) -> Result<(), Fault> {
        let mark = async {
            let data = self.socket.send(&Request::data(path)).await?.data;
            self.socket.send(&Request::set_data_once(path, record.map_or(&data, str::as_bytes))).await
        };
        match mark.await {
            Ok(_) | Err(Code::NO_NODE | Code::BAD_VERSION) => Ok(()),
            Err(code) => Err(self.socket.fault(code, "mark", path)),
        }
    }

    /// Carries out the operations on our own entries, after all earlier ones on their names.
    async fn apply_in_order(&self, batch: &[Op]) -> Vec<Result<Reply, Fault>> {
        let ours: Vec<_> = batch.iter().filter_map(entries::Work::new).collect();
        let inspected =
            batch.iter().filter_map(|op| if let Op::Inspect { name, .. } = op { Some(name) } else { None });
        let names = ours.iter().map(|work| &work.own.name).chain(inspected);
        let admission = self.admission.lock().await;
        let is_clear = |unsettled: &HashSet<Name>| names.clone().all(|name| !unsettled.contains(name));
        drop(self.unsettled.subscribe().wait_for(is_clear).await);
        let unsettled = entries::unsettled_names(&ours);
        self.unsettled.send_modify(|all| all.extend(unsettled.iter().cloned()));
        drop(admission);

        let replies = self.apply_to_entries(ours).await;
        self.unsettled.send_modify(|all| all.retain(|name| !unsettled.contains(name)));
        replies
    }

    /// `None` for an operation that is carried out together with others of its kind.
    async fn apply_alone(&self, op: &Op) -> Option<Result<Reply, Fault>> {
        Some(match op {
            Op::Names { prefix } => self.names(prefix).await.map(Reply::Names),
            Op::Mark { name, key, record } => {
                self.mark(&child(&self.path(name), key), record.as_deref()).await.map(|()| Reply::Done)
            }
            Op::Evict { name, key, .. } => {
                self.delete(&child(&self.path(name), key)).await.map(|()| Reply::Done)
            }
            // The server clears away what a session leaves, and a live one repeats its removals until they work.
            Op::Tidy => {
                self.retire_sheets();
                Ok(Reply::Done)
            }
            Op::ReadEpochs | Op::WriteEpoch(_) => Ok(Reply::Done),
            Op::Publish(updates) => self.publish(updates).await.map(|()| Reply::Done),
            Op::Examine => self.examine().await.map(findings::reply),
            Op::ReadJob { name, part } => self.read_job(name, *part).await,
            Op::WriteJob { name, part, holder, revision, record } => {
                self.write_job(name, *part, holder.as_ref(), *revision, record.as_deref()).await
            }
            _ => return None,
        })
    }
}

#[async_trait]
impl Connection for ZkConnection {
    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, Fault>>, CallFault> {
        let mut ours = self.apply_in_order(batch).await.into_iter();
        if ours.len() == batch.len() {
            return Ok(ours.collect());
        }
        let inspections = batch.iter().filter_map(|op| match op {
            Op::Inspect { name, limit } => Some((name, *limit)),
            _ => None,
        });
        let mut queues = self.inspect(inspections.collect()).await.into_iter();
        let alone = join_all(batch.iter().map(|op| self.apply_alone(op))).await;
        let replies = batch.iter().zip(alone).filter_map(|(op, reply)| match op {
            Op::Inspect { .. } => queues.next().map(|queue| queue.map(Reply::Entries)),
            _ => reply.or_else(|| ours.next()),
        });
        Ok(replies.collect())
    }

    async fn renew(&self, entries: &[Arc<Own>]) -> Result<Renewed, CallFault> {
        // In this order, so that what is read is at least as new as the write.
        let committed = self.reach_quorum();
        let healths = self.healths(entries).await;
        committed.await.and(healths).map(Renewed::from).map_err(|fault| match self.socket.events.end() {
            Some(_) => CallFault::Disconnected(fault),
            None => CallFault::Rejected(fault),
        })
    }

    fn waking(&self, _own: &Own) -> Waking {
        Waking::Push
    }

    fn watch(self: Arc<Self>, own: &Arc<Own>, watch: &Watch) -> Option<WatchFuture> {
        Some(super::watch::wait(&self.socket, self.path(&own.name), own.clone(), watch))
    }

    async fn close(&self) {
        let _ = self.socket.send(&Request::close_session()).await;
    }
}

impl Drop for ZkConnection {
    fn drop(&mut self) {
        self.task.abort();
        self.socket.close();
    }
}
