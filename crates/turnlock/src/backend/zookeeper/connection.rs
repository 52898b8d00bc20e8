//! One connection to one server, and what its errors mean.
//!
//! Left to itself, the driver reconnects with ever longer pauses and cannot be stopped meanwhile. So
//! its background task is ours to run, and is dropped with the first connection that it loses.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use zookeeper_client::{Client, Connector, Error, StateWatcher};

use crate::backend::Fault;
use crate::config::Host;

/// What a server with `localSessionsEnabled` answers to an ephemeral create, unless it upgrades sessions.
const EPHEMERAL_ON_LOCAL_SESSION: i32 = -120;

/// How many adds and removals may be under way. Enough to fill the server's batches.
const WRITES: usize = 128;

/// How many waiters may be listing their queue. After a reconnect all of them want to.
const LISTINGS: usize = 16;

pub(super) struct Connection {
    pub(super) client: Client,
    pub(super) host: Host,
    writes: Semaphore,
    listings: Semaphore,
    end: Arc<End>,
}

/// The driver's background task, which moves a connection's bytes. Dropping it closes the socket and
/// fails every request, but leaves the session to the server.
pub(super) struct Driver {
    task: Pin<Box<dyn Future<Output = ()> + Send>>,
    states: StateWatcher,
    end: Arc<End>,
}

#[derive(Default)]
struct End {
    reached: AtomicBool,
    wanted: Notify,
}

/// Keeps the task that the driver spawns.
#[derive(Default)]
struct Catcher(Mutex<Option<spawns_core::Task>>);

impl spawns_core::Spawn for Catcher {
    fn spawn(&self, task: spawns_core::Task) {
        *self.0.lock() = Some(task);
    }
}

impl Connection {
    /// Tries `address`, the driver's name for `host`, once.
    pub(super) async fn open(
        connector: Connector,
        address: &str,
        host: &Host,
    ) -> Result<(Self, Driver), Error> {
        let catcher = Catcher::default();
        let mut connecting = pin!(connector.with_fail_eagerly().connect(address));
        let client = poll_fn(|context| {
            let _scope = spawns_core::enter(&catcher);
            connecting.as_mut().poll(context)
        })
        .await?;
        let task = catcher.0.lock().take().ok_or(Error::ClientClosed)?;
        let end = Arc::<End>::default();
        let driver = Driver { task: task.future.into(), states: client.state_watcher(), end: end.clone() };
        let (writes, listings) = (Semaphore::new(WRITES), Semaphore::new(LISTINGS));
        Ok((Self { client, host: host.clone(), writes, listings, end }, driver))
    }

    /// A server answers in order, so a heartbeat would wait behind a whole burst of adds or removals.
    pub(super) async fn turn_to_write(&self) -> Result<SemaphorePermit<'_>, Fault> {
        self.turn(&self.writes).await
    }

    pub(super) async fn turn_to_list(&self) -> Result<SemaphorePermit<'_>, Fault> {
        self.turn(&self.listings).await
    }

    async fn turn<'a>(&self, turns: &'a Semaphore) -> Result<SemaphorePermit<'a>, Fault> {
        let turn = turns.acquire().await.ok();
        turn.filter(|_| !self.is_lost()).ok_or_else(|| self.abandon())
    }

    pub(super) fn is_lost(&self) -> bool {
        self.end.reached.load(Ordering::Acquire)
    }

    /// Leaves this connection behind. Nothing sent on it lands after the next one's first write.
    pub(super) fn abandon(&self) -> Fault {
        self.end.reached.store(true, Ordering::Release);
        self.end.wanted.notify_one();
        Fault::Unreachable(format!("lost the connection to ZooKeeper at {}", self.host))
    }

    /// Returns once a quorum has committed a write that changes nothing. From then on this server has all
    /// that was committed before. `sync` would not do: a leader that is cut off still answers it.
    pub(super) async fn reach_quorum(&self) -> Result<(), Fault> {
        let mut write = self.client.new_multi_writer();
        write.add_check_version("/", -1).map_err(|error| self.fault(error, "read", "/"))?;
        match write.commit().await.map_err(Error::from) {
            // A refusal is committed like any other write.
            Ok(_) | Err(Error::NoAuth) => Ok(()),
            Err(error) => Err(self.fault(error, "read", "/")),
        }
    }

    /// The meaning of an `error` in an attempt to `act` on `path`.
    pub(super) fn fault(&self, error: Error, act: &str, path: &str) -> Fault {
        let refused = |why: &str| Fault::Refused(format!("ZooKeeper refused to {act} {path:?}: {why}"));
        match error {
            Error::SessionExpired => Fault::Expired,
            Error::NoAuth | Error::InvalidAcl => {
                refused("not authorized; check the user and password, and the ACLs on that path")
            }
            Error::AuthFailed => login_refused(),
            Error::QuotaExceeded => refused("a quota is used up; raise it with setquota"),
            Error::NoChildrenForEphemerals => refused("it lies under an ephemeral node; use another name"),
            Error::UnexpectedErrorCode(EPHEMERAL_ON_LOCAL_SESSION) => {
                refused("the session is local; set localSessionsUpgradingEnabled=true on the servers")
            }
            Error::Unimplemented => Fault::Refused("this ZooKeeper is too old; use 3.6 or later".into()),
            Error::BadArguments(why) => Fault::Invalid(format!("ZooKeeper cannot {act} {path:?}: {why}")),
            Error::Throttled => Fault::Unreachable(format!("ZooKeeper at {} is overloaded", self.host)),
            _ => self.abandon(),
        }
    }
}

pub(super) fn login_refused() -> Fault {
    Fault::Refused(
        "ZooKeeper refused the login; give a user and password, and check that the server allows the \
         digest scheme (SASL is not supported)"
            .into(),
    )
}

impl Driver {
    /// Serves the connection until it is lost or abandoned.
    pub(super) async fn run(&mut self) {
        tokio::select! {
            biased;
            () = self.end.wanted.notified() => {}
            _ = self.states.changed() => {}
            () = &mut self.task => self.task = Box::pin(async {}),
        }
    }

    /// Serves the connection while `work` uses it.
    pub(super) async fn alongside(
        mut self,
        work: impl Future<Output = Result<(), Fault>>,
    ) -> Result<Self, Fault> {
        let mut work = pin!(work);
        tokio::select! {
            biased;
            outcome = &mut work => return outcome.map(|()| self),
            () = self.run() => {}
        }
        drop(self);
        // The work has the better account of what went wrong.
        work.await.and(Err(Fault::Unreachable("lost the connection to ZooKeeper".into())))
    }

    /// Ends the session, as soon as the [`Connection`] has been dropped.
    pub(super) async fn close_session(mut self) {
        self.task.as_mut().await;
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.end.reached.store(true, Ordering::Release);
    }
}
