//! The heartbeat: a write that a quorum must commit, then a look at every node of the session.

use std::collections::HashMap;

use futures_util::future::join;
use zookeeper_client::Error;

use super::node::Node;
use super::queue;
use super::session::ZkSession;
use crate::backend::{EntryId, Fault, Health};
use crate::name::Name;

pub(super) async fn beat(
    session: &ZkSession,
    entries: &[(Name, EntryId)],
) -> Result<Vec<(EntryId, Health)>, Fault> {
    let connection = session.link.connection().await?;
    let listing = async { connection.client.list_ephemerals("/").await };
    // In this order, so that the listing is at least as new as the write.
    let (committed, paths) = join(connection.reach_quorum(), listing).await;
    committed?;
    let paths = paths.map_err(|error| connection.fault(error, "read", "/"))?;

    let mut found = HashMap::with_capacity(paths.len());
    for (path, reading) in paths.iter().zip(queue::read_nodes(&connection, &paths).await?) {
        let name = path.rsplit('/').next().and_then(Node::parse);
        let Some((id, _)) = name.and_then(|node| node.ours()) else { continue };
        if !session.placed.lock().contains(&id) {
            // The session would keep it for good. The request goes out without being awaited, and the next
            // heartbeat makes up for a failure.
            drop(connection.client.delete(path, None));
            continue;
        }
        let health = match reading {
            Ok((_, stat)) if stat.version == 0 => Health::Sound,
            // Somebody who took away our right to read it has tampered with it just the same.
            Ok(_) | Err(Error::NoAuth) => Health::Broken,
            Err(Error::NoNode) => Health::Gone,
            Err(error) => return Err(connection.fault(error, "read", path)),
        };
        found.insert(id, health);
    }
    let healths = entries.iter().map(|(_, id)| (*id, found.get(id).copied().unwrap_or(Health::Gone)));
    Ok(healths.filter(|(_, health)| *health != Health::Sound).collect())
}
