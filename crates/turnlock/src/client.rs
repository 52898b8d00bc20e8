//! The client: where every lock starts.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::backend::{Op, Reply, Stored};
use crate::breaking::Break;
use crate::builder::Builder;
use crate::deadlock;
use crate::election::Election;
use crate::error::Error;
use crate::guard::{Guard, Guards};
use crate::io::ClientHandle;
use crate::job::{History, Job};
use crate::loss::LossReason;
use crate::mode::Mode;
use crate::name::Name;
use crate::recovery::Recovery;
use crate::request::Request;
use crate::status::Status;
use crate::token::Token;

/// Enough to fill the batches that a distant server can take at a time.
const CONCURRENT_READS: usize = 8192;

/// Connects to the backend that `url` names.
///
/// | Backend | URL |
/// | --- | --- |
/// | ZooKeeper | `zk://[user:password@]host[:port][,host…][/chroot]` |
/// | PostgreSQL | `postgres://user:password@host[:port][,host…]/database` |
/// | MySQL, MariaDB | `mysql://user:password@host[:port]/database` |
/// | Redis, Valkey | `redis://[user:password@]host[:port][/db]`, or several nodes of a cluster |
/// | Redis under sentinels | `redis+sentinel://[user:password@]host[:port][,host…]/service[/db]` |
/// | One machine | `local:` or `local:///directory` |
///
/// For TLS the schemes are `zks`, `mysqls` and `rediss`, and PostgreSQL has `sslmode`.
/// Options follow as in `?lease=10s&fairness=strict`. The manual's `docs/backends.md` lists them.
///
/// # Errors
///
/// As for [`Builder::connect`].
pub async fn connect(url: impl AsRef<str>) -> Result<Client, Error> {
    Client::builder(url).connect().await
}

/// A connection to a backend, with one lease for all its locks. Clones are cheap and share both.
///
/// It reconnects by itself. It closes when the last clone, request and guard are dropped. In a forked child it
/// holds and releases nothing.
///
/// When the process exits, it waits a second at most to send the releases of dropped guards. A guard that is
/// still alive keeps its lock until the process is gone and its lease has run out.
///
/// # Names
///
/// A name is 1 to 255 bytes of UTF-8 without control characters. Case matters, and `a` has nothing to do
/// with `a/b`.
#[derive(Clone)]
pub struct Client {
    pub(crate) handle: Arc<ClientHandle>,
}

impl Client {
    /// Starts a client with settings beyond those of the URL, whose forms [`connect`] lists.
    pub fn builder(url: impl AsRef<str>) -> Builder {
        Builder::new(url.as_ref())
    }

    /// Asks for a lock that excludes everybody else, this client's other tasks included.
    pub fn lock(&self, name: impl AsRef<str>) -> Request<Guard> {
        Request::new(self, [name], Mode::Exclusive)
    }

    /// Asks for a lock that other shared holders may have too.
    ///
    /// It queues behind a waiting exclusive request, so writers never starve.
    pub fn lock_shared(&self, name: impl AsRef<str>) -> Request<Guard> {
        Request::new(self, [name], Mode::Shared)
    }

    /// Asks for one of `permits` permits, from 1 to 10,000.
    ///
    /// Requests that name different numbers exclude each other, so a change of the number is safe.
    pub fn semaphore(&self, name: impl AsRef<str>, permits: u32) -> Request<Guard> {
        Request::new(self, [name], Mode::Permit(permits))
    }

    /// Asks for locks on several names, which are held and lost together. They are exclusive, unless
    /// [`Request::shared`] or [`Request::permits`] says otherwise.
    ///
    /// Duplicates are dropped, and the rest are taken in byte order, so two such requests cannot deadlock.
    ///
    /// ```
    /// # tokio::runtime::Runtime::new()?.block_on(async {
    /// # let directory = tempfile::tempdir()?;
    /// # let client = turnlock::connect(format!("local://{}/locks", directory.path().display())).await?;
    /// let accounts = client.lock_all(["account/9", "account/7"]).await?;
    /// assert!(accounts.token("account/7").is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(()) })?; Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn lock_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Request<Guards> {
        Request::new(self, names, Mode::Exclusive)
    }

    /// Asks for an exclusive lock on whichever of up to 1,000 names is free first. [`Guard::name`] says which.
    /// For another mode, convert the request: `Request::<Guards>::from(client.lock_any(names)).shared()`.
    ///
    /// If several are free, the earliest is taken. Otherwise it waits in all their queues, and leaves the others
    /// when one is granted.
    pub fn lock_any(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Request<Guard> {
        Request::for_any(self, names)
    }

    /// Prepares work under the lock `name` that is skipped once it has succeeded.
    pub fn job(&self, name: impl AsRef<str>) -> Job {
        Job::new(self, name.as_ref())
    }

    /// The latest runs of a [job](Client::job).
    ///
    /// # Errors
    ///
    /// As for [`Client::status`], and [`Refused`](crate::ErrorKind::Refused) if the record is damaged or of a newer
    /// format.
    pub async fn history(&self, name: impl AsRef<str>) -> Result<History, Error> {
        let name = self.handle.name(name.as_ref())?;
        History::read(self, &name).await.map_err(|error| error.about(&name))
    }

    /// Takes part in, or watches, the election of a leader.
    pub fn election(&self, name: impl AsRef<str>) -> Election {
        Election::new(self.clone(), name.as_ref())
    }

    /// Who holds a lock, and who waits for it.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a bad name, and
    /// [`Unreachable`](crate::ErrorKind::Unreachable) after the connect timeout.
    pub async fn status(&self, name: impl AsRef<str>) -> Result<Status, Error> {
        let (client, name) = (self.clone(), self.handle.name(name.as_ref())?);
        let status = async move {
            let mut lock = [client.read_status(name).await?];
            deadlock::mark(&client, &mut lock).await;
            let [lock] = lock;
            Ok(lock)
        };
        self.handle.on_io_thread(status).await
    }

    /// The status of every lock in use whose name starts with `prefix`, in order of name.
    ///
    /// The locks are read one by one, not at a single moment.
    ///
    /// # Errors
    ///
    /// [`Unreachable`](crate::ErrorKind::Unreachable) after the connect timeout, and
    /// [`Invalid`](crate::ErrorKind::Invalid) for a prefix that is longer than a name can be.
    pub async fn list(&self, prefix: impl AsRef<str>) -> Result<Vec<Status>, Error> {
        crate::name::check_prefix(prefix.as_ref()).map_err(Error::invalid)?;
        let (client, prefix) = (self.clone(), prefix.as_ref().to_owned());
        let list = async move {
            let mut names = client.handle.query(Op::Names { prefix }, Reply::names).await?;
            names.sort();
            // While a name moves, two servers may have it.
            names.dedup();
            let reads = stream::iter(names).map(|name| client.read_status(name)).buffered(CONCURRENT_READS);
            let mut all: Vec<_> = reads.try_collect().await?;
            all.retain(|status| !status.holders().is_empty());
            deadlock::mark(&client, &mut all).await;
            Ok(all)
        };
        self.handle.on_io_thread(list).await
    }

    /// Evicts the holder that has `token`, and keeps the queue behind it.
    pub fn break_lock(&self, name: impl AsRef<str>, token: Token) -> Break {
        Break::new(self.clone(), name.as_ref(), token)
    }

    /// The wait that is under way because the server may have forgotten held locks, if there is one.
    ///
    /// # Errors
    ///
    /// [`Unreachable`](crate::ErrorKind::Unreachable) after the connect timeout.
    pub async fn recovery(&self) -> Result<Option<Recovery>, Error> {
        self.handle.recovery().await
    }

    /// The lease in force. ZooKeeper may grant a shorter one than was asked for.
    #[must_use]
    pub fn lease(&self) -> Duration {
        self.handle.lease()
    }

    /// The time that a holder has to stop after a loss, before anybody else is granted: a sixth of the lease.
    #[must_use]
    pub fn grace(&self) -> Duration {
        crate::engine::grace(self.lease())
    }

    /// How many of this client's grants have been lost up to this moment. While it stays the same and
    /// [`valid_for`](Client::valid_for) is not zero, a watchdog of many guards need ask none of them.
    #[must_use]
    pub fn losses(&self) -> u64 {
        self.handle.losses()
    }

    /// How long this client's locks last if the server is never heard from again, whatever their `max_hold`. Zero while
    /// it has no lease.
    ///
    /// It suits a watchdog outside the process. So on the local backend it says how long a frozen client is safe
    /// from a [break](Client::break_lock).
    #[must_use]
    pub fn valid_for(&self) -> Duration {
        self.handle.valid_for()
    }

    /// What kept the lease from being renewed, if that is the `reason` for a loss, and the server or the network said.
    #[must_use]
    pub fn cause_of_loss(&self, reason: LossReason) -> Option<String> {
        self.handle.cause_of(reason)
    }

    /// Closes the client for all its clones: waiters fail, guards are lost, and their entries are removed.
    ///
    /// There is no grace: others may be granted while this client's holders still work. If any may, use
    /// [`Client::shutdown`].
    ///
    /// # Cancel safety
    ///
    /// Once polled, closing goes on in the background.
    ///
    /// # Errors
    ///
    /// [`Unreachable`](crate::ErrorKind::Unreachable) if entries had to be left to expire.
    pub async fn close(&self) -> Result<(), Error> {
        self.handle.close().await
    }

    /// Closes the client once its holders have stopped.
    ///
    /// Waiters and new requests fail at once, and guards are lost with [`LossReason::Closed`](crate::LossReason::Closed).
    /// Each lock stays taken, and is renewed, until its guard is dropped or `grace` has passed.
    ///
    /// [`Loss::time_left`](crate::Loss::time_left) is `grace`, or less if the lease would not last that long
    /// without the server. A holder that had lost its lock before keeps the time that it was given then.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the shutdown goes on in the background. [`Client::close`] cuts it short.
    ///
    /// # Errors
    ///
    /// As for [`Client::close`].
    pub async fn shutdown(&self, grace: Duration) -> Result<(), Error> {
        self.handle.shut_down(grace).await
    }

    /// Only for the I/O thread. It looks for no deadlock.
    pub(crate) async fn read_status(&self, name: Name) -> Result<Status, Error> {
        Ok(Status::new(&name, self.read_queue(&name, None).await?))
    }

    /// Only for the I/O thread.
    pub(crate) async fn read_queue(&self, name: &Name, limit: Option<usize>) -> Result<Vec<Stored>, Error> {
        let read = self.handle.query(Op::Inspect { name: name.clone(), limit }, Reply::entries);
        read.await.map_err(|error| error.about(name))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config = self.handle.config();
        f.debug_struct("Client").field("backend", &config.scheme).field("address", &config.address()).finish()
    }
}
