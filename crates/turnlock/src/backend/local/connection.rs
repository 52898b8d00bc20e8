//! The seam's session and connection: which call to the directory each operation is.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use tokio::net::unix::pipe::Receiver;
use tokio::task::JoinSet;

use super::batch::Batch;
use super::entry::with_files;
use super::examine::examine;
use super::faults::fault;
use super::layout::{Entry, QueueId};
use super::owner::Owner;
use super::store::Store;
use super::watch::{Watches, read_fifo};
use super::{ATTEMPTS, Local, jobs, queue};
use crate::backend::{
    Attempt, CallFault, Connection, Events, Fault, Health, Key, Op, Own, Renewal, Renewed, Reply, Session,
    Terms, Waking, Watch, WatchFuture,
};
use crate::name::Name;

#[derive(Clone)]
pub(super) struct LocalSession {
    local: Local,
    /// A client that creates nothing has none until its first add.
    owner: Arc<OnceLock<Arc<Owner>>>,
}

struct LocalConnection {
    session: LocalSession,
    events: Events,
    /// Set once the session has its file. Dropping the tasks ends them.
    started: OnceLock<(Watches, JoinSet<()>)>,
}

impl LocalSession {
    pub(super) fn open(local: Local) -> Result<Self, Fault> {
        let session = Self { local, owner: Arc::default() };
        if session.local.creates {
            session.owner()?;
        } else {
            Store::open(&session.local)?;
        }
        Ok(session)
    }

    fn owner(&self) -> Result<&Arc<Owner>, Fault> {
        if let Some(owner) = self.owner.get() {
            return Ok(owner);
        }
        let Local { path, creates, .. } = &self.local;
        let missing = || Fault::Refused(format!("there are no locks in {path:?} yet; take one to create it"));
        for _ in 0..ATTEMPTS {
            let store = if *creates {
                Store::make(&self.local)
            } else {
                Store::open(&self.local)?.ok_or_else(missing)
            };
            match store.and_then(Owner::begin) {
                // Deleted under our hands.
                Err(Fault::Expired) => {}
                owner => return owner.map(|owner| self.owner.get_or_init(|| Arc::new(owner))),
            }
        }
        Err(Fault::Refused(format!("cannot create {path:?}; use a directory on a local file system")))
    }

    fn verify(&self) -> Result<(), Fault> {
        self.owner.get().map_or(Ok(()), |owner| owner.session.verify())
    }
}

#[async_trait]
impl Session for LocalSession {
    fn terms(&self) -> Terms {
        Terms { lease: self.local.lease, renewal: Renewal::Unneeded }
    }

    async fn connect(&self, attempt: Attempt) -> Result<Arc<dyn Connection>, Fault> {
        self.verify()?;
        let connection =
            LocalConnection { session: self.clone(), events: attempt.events, started: OnceLock::new() };
        if self.owner.get().is_some() {
            connection.start()?;
        }
        Ok(Arc::new(connection))
    }

    fn look(&self, name: &Name, ticket: u64) -> Health {
        let Some(owner) = self.owner.get().filter(|owner| owner.session.verify().is_ok()) else {
            return Health::Gone;
        };
        let entry = Entry { ticket, session: owner.session.id };
        queue::health(&owner.store.root, &QueueId::of(name), entry).unwrap_or(Health::Gone)
    }
}

impl LocalConnection {
    /// Gives the session its file if it has none, and starts what entries need.
    fn start(&self) -> Result<&Arc<Owner>, Fault> {
        let owner = self.session.owner()?;
        if self.started.get().is_none() {
            let fifo = owner.fifo.try_clone().and_then(Receiver::from_file_unchecked);
            let fifo = fifo.map_err(|error| fault(&self.session.local.path, error))?;
            let mut tasks = JoinSet::new();
            tasks.spawn(read_fifo(fifo, owner.clone(), self.events.clone()));
            let keeper = owner.clone();
            tasks.spawn(async move { keeper.spares.expire(&keeper.store.root).await });
            let _ = self.started.set((Watches::new(owner.clone()), tasks));
        }
        Ok(owner)
    }

    fn apply_all_to_own(&self, ops: &[Op]) -> Vec<Option<Result<Reply, Fault>>> {
        let mut batch = Batch::default();
        let replies = ops.iter().map(|op| self.apply_to_own(op, &mut batch)).collect();
        if let Some(owner) = self.session.owner.get() {
            batch.finish(&owner.store);
        }
        replies
    }

    /// `None` unless the operation is on an entry of ours.
    fn apply_to_own(&self, op: &Op, batch: &mut Batch) -> Option<Result<Reply, Fault>> {
        Some(match op {
            Op::Add { own, depth, .. } => {
                self.start().and_then(|owner| with_files(own, owner, |files| files.add(owner, *depth, batch)))
            }
            Op::Poll { own, blockers, .. } => self
                .start()
                .and_then(|owner| with_files(own, owner, |files| files.poll(owner, &entries(blockers)))),
            Op::Read { own, depth } => self
                .start()
                .and_then(|owner| with_files(own, owner, |files| files.read(owner, *depth, batch))),
            Op::Remove { own } => {
                let owner = self.session.owner.get();
                owner
                    .map_or(Ok(Health::Gone), |owner| {
                        with_files(own, owner, |files| files.release(owner, batch))
                    })
                    .map(Reply::Removed)
            }
            _ => return None,
        })
    }

    async fn apply_to_store(&self, op: &Op) -> Result<Reply, Fault> {
        let owner = self.session.owner.get();
        // With no session's file to verify, only opening the directory again shows that it has been replaced.
        let opened = if owner.is_none() { Store::open(&self.session.local)? } else { None };
        let store = owner.map(|owner| &owner.store).or(opened.as_ref());
        Ok(match (op, store) {
            (Op::Inspect { name, limit }, Some(store)) => Reply::Entries(store.inspect(name, *limit)?),
            (Op::Inspect { .. }, None) => Reply::Entries(Vec::new()),
            (Op::Names { prefix }, Some(store)) => Reply::Names(store.names(prefix).await?),
            (Op::Names { .. }, None) => Reply::Names(Vec::new()),
            (Op::Mark { name, key, record }, Some(store)) => {
                store.mark(name, key, record.as_deref().unwrap_or_default()).map(|()| Reply::Done)?
            }
            (Op::Evict { name, key, .. }, Some(store)) => store.evict(name, key).map(|()| Reply::Done)?,
            (Op::ReadJob { name, part }, store) => jobs::read(store, name, *part)?,
            (Op::WriteJob { name, part, holder, revision, record }, Some(store)) => {
                jobs::write(store, name, *part, holder.as_ref(), *revision, record.as_deref()).await?
            }
            (Op::WriteJob { .. }, None) => Reply::Evicted,
            (Op::Examine, _) => Reply::Findings(examine(&self.session.local.path, store.is_some())),
            (Op::Publish(updates), _) => {
                owner.map_or(Ok(()), |it| it.publish(updates)).map(|()| Reply::Done)?
            }
            (Op::Tidy, _) => match owner {
                Some(owner) if owner.tidy().await => Reply::Later,
                _ => Reply::Done,
            },
            _ => Reply::Done,
        })
    }
}

fn entries(keys: &[Key]) -> Vec<Entry> {
    keys.iter().filter_map(|key| Entry::parse(key)).collect()
}

#[async_trait]
impl Connection for LocalConnection {
    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, Fault>>, CallFault> {
        // Operations on our own entries come first. The others may yield, and a later batch's adds must not pass these.
        let to_own = self.apply_all_to_own(batch);
        let mut replies = Vec::with_capacity(batch.len());
        for (op, reply) in batch.iter().zip(to_own) {
            replies.push(match reply {
                Some(reply) => reply,
                None => self.apply_to_store(op).await,
            });
        }
        // If our session's file has gone, others take us for dead, and may have done so while these replies were made.
        if let Err(fault) = self.session.verify() {
            for reply in &mut replies {
                match reply {
                    Ok(Reply::Removed(health)) if fault == Fault::Expired => *health = Health::Gone,
                    Ok(Reply::Removed(_)) => {}
                    _ => *reply = Err(fault.clone()),
                }
            }
        }
        Ok(replies)
    }

    async fn renew(&self, entries: &[Arc<Own>]) -> Result<Renewed, CallFault> {
        let Some(owner) = self.session.owner.get() else {
            return Ok(vec![Health::Gone; entries.len()].into());
        };
        owner.remove_abandoned();
        let health = |own: &Arc<Own>| match with_files(own, owner, |files| files.health(owner)) {
            // One queue that cannot be read must not keep the news of the others back.
            Err(fault) if fault.is_final() => Ok(Health::Gone),
            health => health,
        };
        let healths = entries.iter().map(health).collect::<Result<Vec<_>, _>>();
        match owner.session.verify().and(healths) {
            // Holders hear that they were removed by hand. The next call ends the session.
            Err(Fault::Expired) if !entries.is_empty() => Ok(vec![Health::Gone; entries.len()].into()),
            Err(Fault::Expired) => Err(CallFault::Disconnected(Fault::Expired)),
            healths => healths.map(Renewed::from).map_err(CallFault::Rejected),
        }
    }

    fn waking(&self, _own: &Own) -> Waking {
        Waking::Push
    }

    fn watch(self: Arc<Self>, own: &Arc<Own>, watch: &Watch) -> Option<WatchFuture> {
        let own = own.clone();
        let blockers = entries(&watch.blockers);
        Some(Box::pin(async move {
            if let Some((watches, _)) = self.started.get() {
                watches.watch(&own, &blockers).await?;
            }
            Ok(None)
        }))
    }

    async fn close(&self) {
        if let Some(owner) = self.session.owner.get() {
            owner.end();
        }
    }
}
