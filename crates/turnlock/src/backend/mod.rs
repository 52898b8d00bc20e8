//! The backends, the seam that they implement, and the choice among them by URL.

mod entry;
#[cfg_attr(
    not(all(feature = "zookeeper", feature = "mysql", feature = "postgres", feature = "redis")),
    allow(dead_code, reason = "no backend uses all of it")
)]
mod events;
mod figures;
#[cfg(any(feature = "zookeeper", feature = "mysql", feature = "postgres", feature = "redis"))]
#[cfg_attr(
    not(any(feature = "zookeeper", feature = "redis")),
    allow(dead_code, reason = "only those use all of it")
)]
mod findings;
mod local;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg_attr(
    not(all(feature = "zookeeper", feature = "mysql", feature = "postgres", feature = "redis")),
    allow(dead_code, reason = "no backend uses all of it")
)]
mod op;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod record;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "zookeeper", feature = "mysql", feature = "postgres", feature = "redis"))]
mod reply_size;
#[cfg_attr(
    not(all(feature = "zookeeper", feature = "mysql", feature = "postgres", feature = "redis")),
    allow(dead_code, reason = "no backend uses all of it")
)]
mod seam;
#[cfg(any(feature = "mysql", feature = "postgres"))]
#[cfg_attr(
    not(all(feature = "mysql", feature = "postgres")),
    allow(dead_code, unused_imports, reason = "neither dialect uses all of it")
)]
mod sql;
mod tails;
#[cfg(all(
    feature = "tls",
    any(feature = "zookeeper", feature = "mysql", feature = "postgres", feature = "redis")
))]
mod tls;
#[cfg(feature = "zookeeper")]
pub(crate) mod zookeeper;

use std::sync::Arc;

pub(crate) use entry::{Content, EntryId, Own, Position, Stored};
pub(crate) use events::{Event, Events};
pub(crate) use figures::{Figures, Update};
pub(crate) use local::fork;
pub(crate) use op::{Op, Reply, Sightings, Snapshot, StoredJob};
pub(crate) use record::Record;
pub(crate) use seam::*;

use crate::config::{Config, Scheme};
pub(crate) use crate::finding::{Finding, Verdict};
use crate::name::Name;

/// The backend that `config` names. Checks the configuration, but contacts no server.
pub(crate) fn select(config: &Config) -> Result<Arc<dyn Backend>, Fault> {
    match config.scheme {
        Scheme::Local => local::backend(config),
        #[cfg(feature = "zookeeper")]
        Scheme::ZooKeeper => zookeeper::backend(config),
        #[cfg(feature = "mysql")]
        Scheme::MySql => mysql::backend(config),
        #[cfg(feature = "postgres")]
        Scheme::Postgres => postgres::backend(config),
        #[cfg(feature = "redis")]
        Scheme::Redis => redis::backend(config),
        #[cfg(not(all(feature = "zookeeper", feature = "mysql", feature = "postgres", feature = "redis")))]
        disabled => Err(Fault::needs_feature(disabled.feature())),
    }
}

/// Checks a name, and gives its one spelling. On ZooKeeper, `/locks/a` is another for `a`.
#[cfg_attr(not(feature = "zookeeper"), allow(clippy::match_single_binding, reason = "only it has aliases"))]
pub(crate) fn name(scheme: Scheme, text: &str) -> Result<Name, String> {
    let name = Name::new(text)?;
    match scheme {
        #[cfg(feature = "zookeeper")]
        Scheme::ZooKeeper => zookeeper::alias(text).map_or(Ok(name), Name::new),
        _ => Ok(name),
    }
}
