//! Shows queues, and finds the names that have one.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zookeeper_client::{CreateMode, Error, MultiReadResult, MultiWriteResult};

use super::connection::Connection;
use super::layout::{self, child};
use super::node::Node;
use super::queue;
use super::session::ZkSession;
use crate::backend::{Content, Fault, Stored};
use crate::name::Name;

/// How long a reading of the server's clock is carried forward by ours.
const CLOCK_LIFE: Duration = Duration::from_secs(60);

/// The server's time of day, in milliseconds. ZooKeeper shows it only on what it has just written.
#[derive(Default)]
pub(super) struct ServerClock(Mutex<Option<(i64, Instant)>>);

impl ServerClock {
    pub(super) fn set(&self, now: i64) {
        *self.0.lock() = Some((now, Instant::now()));
    }

    fn now(&self) -> Option<i64> {
        let (then, at) = (*self.0.lock()).filter(|(_, at)| at.elapsed() < CLOCK_LIFE)?;
        then.checked_add(at.elapsed().as_millis() as i64)
    }
}

pub(super) async fn entries(
    session: &ZkSession,
    name: &Name,
    limit: Option<usize>,
) -> Result<Vec<Stored>, Fault> {
    let (connection, path) = (session.link.connection().await?, session.layout.path(name));
    let children = fresh_children(&connection, &path).await?;
    let mut nodes: Vec<_> = children.iter().filter_map(|name| Node::parse(name)).collect();
    nodes.sort_by_key(|node| node.sequence.unwrap_or(i32::MAX));
    let (listed, sequenced) = (nodes.len(), nodes.iter().all(|node| node.sequence.is_some()));
    if sequenced {
        nodes.truncate(limit.unwrap_or(listed));
    }
    let mut stored = describe(session, &connection, &path, &nodes).await?;
    // Some of the first few have left since the listing, so others are first now.
    if stored.len() < nodes.len() && nodes.len() < listed {
        return Box::pin(entries(session, name, None)).await;
    }
    if !sequenced {
        stored.sort_by_key(|entry| entry.ticket);
    }
    Ok(stored)
}

/// A follower may not yet have what another client has been told.
async fn fresh_children(connection: &Connection, path: &str) -> Result<Vec<String>, Fault> {
    drop(connection.client.sync("/"));
    queue::children(connection, path, connection.client.list_children(path).await)
}

/// Reads `nodes`, and leaves out those that have gone.
async fn describe(
    session: &ZkSession,
    connection: &Connection,
    path: &str,
    nodes: &[Node<'_>],
) -> Result<Vec<Stored>, Fault> {
    if !nodes.is_empty() && session.clock.now().is_none() {
        // An account that may only read sees no ages.
        let _ = read_clock(session, connection, path).await;
    }
    let paths: Vec<_> = nodes.iter().map(|node| child(path, node.name)).collect();
    let readings = queue::read_nodes(connection, &paths).await?;
    let now = session.clock.now();
    let mut stored = Vec::with_capacity(nodes.len());
    for (node, reading) in nodes.iter().zip(readings) {
        let (content, stat) = match reading {
            Ok((data, stat)) => (node.content(&data), Some(stat)),
            Err(Error::NoNode) => continue,
            Err(Error::NoAuth) => (Content::Unreadable, None),
            Err(error) => return Err(connection.fault(error, "read in", path)),
        };
        let age = now.zip(stat).map(|(now, stat)| now.saturating_sub(stat.ctime).max(0) as u64);
        stored.push(Stored {
            key: node.name.into(),
            mode: node.mode(),
            ticket: stat.map(|stat| stat.czxid as u64),
            age: age.map(Duration::from_millis),
            broken: matches!(content, Content::Record(_)) && stat.is_some_and(|stat| stat.version > 0),
            content,
        });
    }
    Ok(stored)
}

/// Creates, stamps and deletes a node in one transaction, so that nobody ever sees it.
async fn read_clock(session: &ZkSession, connection: &Connection, parent: &str) -> Result<(), Error> {
    let (mut write, path) = (connection.client.new_multi_writer(), child(parent, "_c_clock"));
    write.add_create(&path, &[], &CreateMode::Persistent.with_acls(session.acls))?;
    write.add_set_data(&path, &[], None)?;
    write.add_delete(&path, None)?;
    if let Some(MultiWriteResult::SetData { stat }) = write.commit().await?.get(1) {
        session.clock.set(stat.mtime);
    }
    Ok(())
}

/// Walks the tree a level at a time. Only a prefix with a leading slash looks beyond `/locks`.
pub(super) async fn names(session: &ZkSession, prefix: &str) -> Result<Vec<Name>, Fault> {
    let connection = session.link.connection().await?;
    let prefix = layout::resolve_prefix(prefix);
    let stem = &prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)];
    let nested = |stem: &str, children: &[String]| -> Vec<Name> {
        let components = children.iter().filter(|name| Node::parse(name).is_none());
        let names = components.map(|name| [stem, &layout::component(name)].concat());
        let wanted = names.filter(|name| name.starts_with(prefix) && layout::alias(name).is_none());
        wanted.filter_map(|name| Name::new(&name).ok()).collect()
    };

    let mut found = Vec::new();
    let mut level = nested(stem, &fresh_children(&connection, &session.layout.folder(stem)).await?);
    while !level.is_empty() {
        let paths: Vec<_> = level.iter().map(|name| session.layout.path(name)).collect();
        let answers =
            queue::read_many(&connection, &paths, |reader, path| reader.add_get_children(path)).await?;
        for (name, answer) in std::mem::take(&mut level).into_iter().zip(answers) {
            // Otherwise it was reaped, or is another account's.
            if let MultiReadResult::Children { children } = answer {
                level.extend(nested(&format!("{}/", &*name), &children));
                if children.iter().any(|name| Node::parse(name).is_some()) {
                    found.push(name);
                }
            }
        }
    }
    Ok(found)
}
