//! Reads the script's replies. Scores and records may be corrupt, and still stand for an entry.

use std::time::Duration;

use tokio::time::Instant;

use crate::backend::{Content, Key, Peer, Stored, View};
use crate::mode::Mode;

/// The key of the entry that stands for a main key which is not ours. Any other entry's is its score.
pub(super) const OBSTACLE: &str = "obstacle";

/// How often the head of a queue looks whether another library has let go of the main key.
const OBSTACLE_POLL: Duration = Duration::from_millis(50);

/// A score counts exactly only below this.
const TICKET_LIMIT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// What `view` in queue.lua returns.
pub(super) type ViewReply = (f64, usize, u32, String, Vec<(f64, Vec<u8>)>);

/// What `inspect` in calls.lua returns.
pub(super) type InspectReply = (u64, String, Vec<(f64, Vec<u8>, bool)>);

/// Where an entry is. Nothing is put ahead of an entry, so equal standings have the same entries ahead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Standing {
    pub(super) ticket: u64,
    rank: usize,
    obstructed: bool,
}

/// One look at a queue that has our entry.
pub(super) struct Sighting {
    pub(super) view: View,
    pub(super) standing: Standing,
    /// From then on the queue may change with no message: an entry expires, or an obstacle goes.
    pub(super) stale_at: Instant,
}

impl Sighting {
    /// `None` if our own ticket is corrupt.
    pub(super) fn new((score, rank, safe_ms, obstacle, rows): ViewReply) -> Option<Self> {
        let standing = Standing { ticket: ticket(score)?, rank, obstructed: !obstacle.is_empty() };
        let truncated = rows.len() < rank;
        let obstacle =
            (standing.obstructed && !truncated).then(|| Peer { key: OBSTACLE.into(), mode: Mode::Exclusive });
        let entries = rows
            .iter()
            .map(|(score, record)| Peer { key: key(*score), mode: Content::decode(record).mode() });
        let ahead = obstacle.into_iter().chain(entries).collect();
        let polls = standing.obstructed && rank == 0;
        let pause = if polls { OBSTACLE_POLL } else { Duration::from_millis(safe_ms.into()) };
        let view = View { ticket: standing.ticket, ahead, truncated };
        Some(Self { view, standing, stale_at: Instant::now() + pause })
    }
}

pub(super) fn stored((now_micros, obstacle, rows): InspectReply) -> Vec<Stored> {
    let obstacle = (!obstacle.is_empty()).then(|| Stored {
        key: OBSTACLE.into(),
        mode: Mode::Exclusive,
        ticket: None,
        age: None,
        broken: false,
        content: if obstacle == "foreign" { Content::Foreign } else { Content::Unreadable },
    });
    let entries = rows.into_iter().map(|(score, record, broken)| {
        let (ticket, content) = (ticket(score), Content::decode(&record));
        // A ticket is the time of its add, unless the server's clock has gone back.
        let age = ticket.and_then(|ticket| now_micros.checked_sub(ticket)).map(Duration::from_micros);
        Stored { key: key(score), mode: content.mode(), ticket, age, broken, content }
    });
    obstacle.into_iter().chain(entries).collect()
}

fn ticket(score: f64) -> Option<u64> {
    ((0.0..TICKET_LIMIT).contains(&score) && score.fract() == 0.0).then_some(score as u64)
}

fn key(score: f64) -> Key {
    score.to_string().into()
}
