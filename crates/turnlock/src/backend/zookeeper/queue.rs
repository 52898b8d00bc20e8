//! Reads a queue, and puts it in order.
//!
//! Sequences give the order at no cost. Where one is missing, worn out or repeated, the order comes from
//! each entry's `czxid`, which takes a second read and agrees with the sequences wherever they hold.

use futures_util::future::try_join_all;
use zookeeper_client::{Error, MultiReadResult, MultiReader, Stat};

use super::connection::Connection;
use super::layout::child;
use super::node::Node;
use crate::backend::{Depth, Fault, News, Peer, View};

/// A request must stay under the server's `jute.maxbuffer`, which is 1 MB unless lowered.
const REQUEST_BYTES: usize = 48 * 1024;

/// A node's data and stat, or why it cannot be read.
pub(super) type Reading = Result<(Vec<u8>, Stat), Error>;

/// The children in the answer to a listing of `path`.
pub(super) fn children(
    connection: &Connection,
    path: &str,
    answer: Result<Vec<String>, Error>,
) -> Result<Vec<String>, Fault> {
    match answer {
        Err(Error::NoNode) => Ok(Vec::new()),
        answer => answer.map_err(|error| connection.fault(error, "read", path)),
    }
}

/// Applies `read` to each of `paths`, in order and in one round trip.
pub(super) async fn read_many(
    connection: &Connection,
    paths: &[String],
    read: fn(&mut MultiReader<'_>, &str) -> Result<(), Error>,
) -> Result<Vec<MultiReadResult>, Fault> {
    let Some(longest) = paths.iter().max_by_key(|path| path.len()) else { return Ok(Vec::new()) };
    let fault = |error| connection.fault(error, "read", longest);
    let mut requests = Vec::new();
    for chunk in paths.chunks((REQUEST_BYTES / (longest.len() + 16)).max(1)) {
        if !requests.is_empty() {
            // The driver shares this thread, and takes a long turn of ours for the server's silence.
            tokio::task::yield_now().await;
        }
        let mut reader = connection.client.new_multi_reader();
        chunk.iter().try_for_each(|path| read(&mut reader, path)).map_err(fault)?;
        requests.push(reader.commit());
    }
    let answers: Vec<_> = try_join_all(requests).await.map_err(fault)?.into_iter().flatten().collect();
    if answers.len() == paths.len() { Ok(answers) } else { Err(connection.abandon()) }
}

pub(super) async fn read_nodes(connection: &Connection, paths: &[String]) -> Result<Vec<Reading>, Fault> {
    let answers = read_many(connection, paths, |reader, path| reader.add_get_data(path)).await?;
    let readings = answers.into_iter().map(|answer| match answer {
        MultiReadResult::Data { data, stat } => Ok((data, stat)),
        MultiReadResult::Error { err } => Err(err),
        _ => Err(Error::MarshallingError),
    });
    Ok(readings.collect())
}

/// What a listing of `path` means for our entry, which is named `own` and has `ticket`.
pub(super) async fn view(
    connection: &Connection,
    path: &str,
    children: &[String],
    (own, ticket): (&str, u64),
    depth: Depth,
) -> Result<News, Fault> {
    if !children.iter().any(|name| name == own) {
        return Ok(News::Evicted);
    }
    let others = || children.iter().filter(|name| *name != own).filter_map(|name| Node::parse(name));
    let own_sequence = Node::parse(own).and_then(|node| node.sequence);
    let ahead = match ahead_by_sequence(own_sequence, others()) {
        Some(ahead) => ahead,
        None => {
            let others: Vec<_> = others().collect();
            // Ours comes last, so it was still there when any other was found gone.
            let paths: Vec<_> =
                others.iter().map(|node| node.name).chain([own]).map(|n| child(path, n)).collect();
            let mut readings = read_nodes(connection, &paths).await?;
            if matches!(readings.pop(), Some(Err(Error::NoNode))) {
                return Ok(News::Evicted);
            }
            ahead_by_creation(ticket, others, readings)
                .map_err(|error| connection.fault(error, "read in", path))?
        }
    };
    Ok(News::Queue(nearest(ahead, ticket, depth)))
}

/// The entries ahead, each with its rank. `None` if sequences cannot tell.
fn ahead_by_sequence<'a>(
    own: Option<i32>,
    others: impl Iterator<Item = Node<'a>>,
) -> Option<Vec<(u64, Node<'a>)>> {
    let mut ahead = Vec::new();
    for node in others {
        let (own, sequence) = (own?, node.sequence.filter(|&sequence| Some(sequence) != own)?);
        if sequence < own {
            ahead.push((sequence as u64, node));
        }
    }
    Some(ahead)
}

fn ahead_by_creation(
    ticket: u64,
    others: Vec<Node<'_>>,
    readings: Vec<Reading>,
) -> Result<Vec<(u64, Node<'_>)>, Error> {
    let mut ahead = Vec::new();
    for (node, reading) in others.into_iter().zip(readings) {
        match reading {
            Ok((_, stat)) if (stat.czxid as u64) < ticket => ahead.push((stat.czxid as u64, node)),
            Ok(_) | Err(Error::NoNode) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(ahead)
}

/// Sorts, and copies the names of, only as many entries as the engine asked for.
fn nearest(mut ahead: Vec<(u64, Node<'_>)>, ticket: u64, depth: Depth) -> View {
    let skipped = match depth {
        Depth::Nearest(count) => ahead.len().saturating_sub(count),
        Depth::All => 0,
    };
    if skipped > 0 {
        ahead.select_nth_unstable_by_key(skipped - 1, |(rank, _)| *rank);
    }
    let kept = &mut ahead[skipped..];
    kept.sort_unstable_by_key(|(rank, _)| *rank);
    let ahead = kept.iter().map(|(_, node)| Peer { key: node.name.into(), mode: node.mode() }).collect();
    View { ticket, ahead, truncated: skipped > 0 }
}
