//! Creates the nodes above an entry, in the same round trip as the entry.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use zookeeper_client::{Acls, Client, CreateMode, Error};

use super::connection::Connection;
use super::layout::child;
use crate::backend::Fault;

/// The server reaps empty containers once a minute, so one seen this recently is almost surely there.
const RECENT: Duration = Duration::from_millis(100);
const SLOTS: usize = 256;

/// How many of the nodes that it made a session leaves for the server to reap.
const LEFT_TO_THE_REAPER: usize = 256;

/// Guesses which parents exist. Creating one that does costs the server a write, and not creating one that
/// does not costs a round trip. The table's size is fixed, so idle names cost nothing.
pub(super) struct Parents {
    hasher: RandomState,
    seen: Mutex<[Option<(u64, Instant)>; SLOTS]>,
    retired: Mutex<VecDeque<String>>,
}

impl Parents {
    pub(super) fn new() -> Self {
        Self { hasher: RandomState::new(), seen: Mutex::new([None; SLOTS]), retired: Mutex::default() }
    }

    /// Notes that the entry for which we made `path` has gone.
    ///
    /// By default a server reaps only 167 containers a second, so a client that goes through many names
    /// deletes its own. It keeps the latest, since a busy name would only need its node again.
    pub(super) fn retire(&self, client: &Client, path: &str) {
        let mut retired = self.retired.lock();
        retired.push_back(path.to_owned());
        if retired.len() > LEFT_TO_THE_REAPER
            && let Some(oldest) = retired.pop_front()
        {
            self.seen.lock()[self.hasher.hash_one(&oldest) as usize % SLOTS] = None;
            // It goes out without being awaited, and fails harmlessly if the name is in use.
            drop(client.delete(&oldest, None));
        }
    }

    pub(super) fn saw(&self, path: &str) {
        let hash = self.hasher.hash_one(path);
        self.seen.lock()[hash as usize % SLOTS] = Some((hash, Instant::now()));
    }

    /// Those of `path` and its ancestors below `chroot` that may be missing, outermost first.
    pub(super) fn doubtful<'a>(&self, path: &'a str, chroot: &str) -> Vec<&'a str> {
        let recent = |path: &str| {
            let hash = self.hasher.hash_one(path);
            self.seen.lock()[hash as usize % SLOTS]
                .is_some_and(|(seen, at)| seen == hash && at.elapsed() < RECENT)
        };
        let mut doubtful: Vec<_> = lineage(path, chroot).take_while(|path| !recent(path)).collect();
        doubtful.reverse();
        doubtful
    }
}

/// `path` and its ancestors below `chroot`, innermost first.
pub(super) fn lineage<'a>(path: &'a str, chroot: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let top = chroot.len();
    let ancestors = path.rmatch_indices('/').map(|(slash, _)| &path[..slash]);
    [path].into_iter().chain(ancestors).take_while(move |path| path.len() > top)
}

/// Sends a request for each of `paths` before it returns. The future says whether the last one was made,
/// or gives the refusal that kept it from being made.
pub(super) fn create<'a>(
    client: &'a Client,
    paths: &[&'a str],
    acls: Acls<'static>,
) -> impl Future<Output = Result<bool, (Error, &'a str)>> + use<'a> {
    let send = |path: &str| {
        // The server never reaps a container that never had a child, and the entry may not follow.
        let (mut write, passing) = (client.new_multi_writer(), child(path, "%"));
        write.add_create(path, &[], &CreateMode::Container.with_acls(acls))?;
        write.add_create(&passing, &[], &CreateMode::Persistent.with_acls(acls))?;
        write.add_delete(&passing, None)?;
        Ok::<_, Error>(write.commit())
    };
    let sent = join_all(paths.iter().map(|&path| {
        let request = send(path);
        async move {
            match async { Ok(request?.await?) }.await {
                Ok(_) => Some(Ok(true)),
                Err(Error::NodeExists) => Some(Ok(false)),
                Err(Error::NoNode) => None,
                Err(error) => Some(Err((error, path))),
            }
        }
    }));
    // Only the deepest answer counts: a node that exists is refused to those who may not create it.
    async { sent.await.into_iter().flatten().next_back().unwrap_or(Ok(false)) }
}

/// Creates the chroot if it is missing. It is no container, so that it keeps its ACL while no lock is held.
pub(super) async fn ensure_chroot(
    connection: &Connection,
    chroot: &str,
    acls: Acls<'_>,
) -> Result<(), Fault> {
    let outcome = match connection.client.check_stat(chroot).await {
        Ok(Some(_)) | Err(Error::NoAuth) => Ok(()),
        Ok(None) => connection.client.mkdir(chroot, &CreateMode::Persistent.with_acls(acls)).await,
        Err(error) => Err(error),
    };
    outcome.map_err(|error| connection.fault(error, "create", chroot))
}
