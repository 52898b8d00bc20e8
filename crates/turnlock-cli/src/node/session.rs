//! A ZooKeeper session whose calls end in time, and whose errors say what to do next.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::timeout;
use zookeeper_client::{Acls, Client, Error};

use super::input;
use crate::backend::Backend;
use crate::failure::{Failure, NO, UNAVAILABLE, USAGE};

/// How many requests may be on their way at once.
pub(super) const PIPELINE: usize = 256;
const CLOSING_TIME: Duration = Duration::from_secs(3);

pub(super) struct Session {
    pub(super) client: Client,
    /// What the URL's account gives to new nodes.
    pub(super) acls: Acls<'static>,
}

impl Session {
    pub(super) async fn open(backend: &Backend) -> Result<Self, Failure> {
        let builder = backend.builder();
        let acls = turnlock::__cli::zookeeper_acls(&builder);
        Ok(Self { client: turnlock::__cli::zookeeper(builder).await?, acls })
    }

    /// Ends the session, and its ephemeral node with it, now rather than when it expires.
    pub(super) async fn close(self) {
        let mut states = self.client.state_watcher();
        drop(self);
        let closed = async {
            while !states.state().is_terminated() {
                states.changed().await;
            }
        };
        let _ = timeout(CLOSING_TIME, closed).await;
    }

    /// Gives `request` one session timeout, after which no answer can come.
    pub(super) async fn call<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        timeout(self.client.session_timeout(), request).await.unwrap_or(Err(Error::Timeout))
    }

    /// Makes later reads see what an earlier command wrote through another server of the ensemble.
    pub(super) async fn catch_up(&self, path: &str) -> Result<(), Failure> {
        self.call(self.client.sync(path)).await.map_err(|error| explain(path, error))
    }

    /// `root` and everything below it, parents first. Nodes that vanish meanwhile are no error.
    pub(super) async fn tree(&self, root: &str) -> Result<Vec<String>, Failure> {
        let mut paths = vec![root.to_owned()];
        let mut listed = 0;
        while listed < paths.len() {
            let batch = &paths[listed..paths.len().min(listed + PIPELINE)];
            listed += batch.len();
            let children =
                batch.iter().map(async |path| match self.call(self.client.list_children(path)).await {
                    Ok(names) => Ok(names.iter().map(|name| input::child(path, name)).collect()),
                    Err(Error::NoNode) if path != root => Ok(Vec::new()),
                    Err(error) => Err(explain(path, error)),
                });
            let children = try_join_all(children).await?;
            paths.extend(children.into_iter().flatten());
        }
        Ok(paths)
    }
}

/// Whether the server may have carried out the request all the same.
pub(super) fn is_unanswered(error: &Error) -> bool {
    // The driver reports some broken connections as `Custom`.
    matches!(error, Error::ConnectionLoss | Error::Timeout | Error::SessionExpired | Error::Custom(_))
}

pub(super) fn explain(path: &str, error: Error) -> Failure {
    let (code, message) = match error {
        Error::NoNode => (NO, format!("{path} does not exist")),
        Error::NodeExists => (NO, format!("{path} already exists; `turnlock node set` changes its data")),
        Error::NotEmpty => (NO, format!("{path} is not empty; add -r to remove its children too")),
        Error::BadVersion => {
            (NO, format!("{path} has another version; `turnlock node stat` shows its dataVersion"))
        }
        Error::NoChildrenForEphemerals => {
            (NO, format!("cannot create {path}: an ephemeral node has no children"))
        }
        Error::NoAuth => {
            (UNAVAILABLE, format!("no permission for {path}; use zk://USER@HOST and TURNLOCK_PASSWORD"))
        }
        Error::BadArguments(_) => (USAGE, format!("{path}: {error}")),
        _ if is_unanswered(&error) => (UNAVAILABLE, format!("{path}: no answer from ZooKeeper ({error})")),
        _ => (UNAVAILABLE, format!("{path}: ZooKeeper refused: {error}")),
    };
    Failure::new(code, message)
}
