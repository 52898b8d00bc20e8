//! The names and contents of the files, in format 1.
//!
//! ```text
//! sessions/SESSION                       locked for as long as the session lives. It holds its entries' figures
//! sessions/SESSION.bell                  a FIFO that wakes its waiters, and that only it keeps open to read
//! counter/TICKET.QUEUE.SESSION.SERIAL    the last ticket, and the draft that took it
//! QUEUE/SESSION.SERIAL.draft             an entry that is not in the queue yet, or a file kept for reuse
//! QUEUE/TICKET.SESSION                   an entry: the lock's name and the record, a line each
//! QUEUE/TICKET.SESSION.broken            a note: it is marked as broken. It may hold a record with the reason
//! QUEUE/TICKET.SESSION.marking.NUMBER    a note: what is being written, to become `broken`. Earlier releases ignore it
//! QUEUE/TICKET.SESSION.waits.FROM.TO     a note: wake it when a ticket in this range goes
//! QUEUE/TICKET.SESSION.next              a note: it holds the name of the exclusive entry just behind
//! QUEUE/TICKET.SESSION.first             a note: nothing is ahead of it
//! jobs/QUEUE[.PART]/REVISION             a part of a job record
//! ```
//!
//! A FIFO carries the tickets of the waiters to wake, as eight big-endian bytes each. An entry whose first line is corrupt
//! shows only when its lock is asked for by name.
//!
//! Later formats may change an entry's second line, but none of these names. All are in lower case,
//! and a file with any other name is neither read nor removed.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::backend::{Content, Record};
use crate::name::Name;

pub(super) const SESSIONS: &str = "sessions";
pub(super) const JOBS: &str = "jobs";
pub(super) const COUNTER: &str = "counter";

/// A token has eight more bits, and stays below 2^63.
pub(super) const MAX_TICKET: u64 = (1 << 55) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct SessionId(u64);

/// The SHA-256 of a lock's name, which itself may be too long or differ from another only in case.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct QueueId(Arc<str>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Entry {
    pub(super) ticket: u64,
    pub(super) session: SessionId,
}

/// No two drafts ever have the same name, even if they are one file, and each takes one ticket at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Draft {
    pub(super) session: SessionId,
    pub(super) serial: u64,
}

/// A file that says something of an entry, which itself never changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Note {
    Broken,
    /// With a random number, since several may be breaking one entry.
    Marking(u64),
    Waits(RangeInclusive<u64>),
    Next,
    First,
}

/// A file in a queue's directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Item {
    Draft(Draft),
    Entry(Entry),
    Note(Entry, Note),
}

/// The counter's state. A new counter has given its ticket to no draft.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Count {
    pub(super) ticket: u64,
    pub(super) taker: Option<(QueueId, Draft)>,
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Takes only the spelling that we write, so that a parsed name leads back to its file.
fn number(text: &str) -> Option<u64> {
    text.parse().ok().filter(|&number| number <= MAX_TICKET && (text == "0" || !text.starts_with(['0', '+'])))
}

impl SessionId {
    pub(super) fn random() -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Self(high ^ low)
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().filter(|_| is_hex(text, 16)).map(Self)
    }

    pub(super) fn fifo(self) -> String {
        format!("{self}.bell")
    }
}

impl QueueId {
    pub(super) fn of(name: &str) -> Self {
        Self(format!("{:x}", Sha256::digest(name)).into())
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        is_hex(text, 64).then(|| Self(text.into()))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl Entry {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (ticket, session) = text.split_once('.')?;
        Self::from_parts(ticket, session)
    }

    fn from_parts(ticket: &str, session: &str) -> Option<Self> {
        Some(Self { ticket: number(ticket)?, session: SessionId::parse(session)? })
    }

    pub(super) fn note(self, note: Note) -> String {
        Item::Note(self, note).to_string()
    }
}

impl Draft {
    fn from_parts(session: &str, serial: &str) -> Option<Self> {
        Some(Self { session: SessionId::parse(session)?, serial: number(serial)? })
    }
}

impl Item {
    pub(super) fn parse(text: &str) -> Option<Self> {
        Some(match *text.split('.').collect::<Vec<_>>() {
            [session, serial, "draft"] => Self::Draft(Draft::from_parts(session, serial)?),
            [ticket, session] => Self::Entry(Entry::from_parts(ticket, session)?),
            [ticket, session, "broken"] => Self::Note(Entry::from_parts(ticket, session)?, Note::Broken),
            [ticket, session, "next"] => Self::Note(Entry::from_parts(ticket, session)?, Note::Next),
            [ticket, session, "first"] => Self::Note(Entry::from_parts(ticket, session)?, Note::First),
            [ticket, session, "marking", random] => {
                Self::Note(Entry::from_parts(ticket, session)?, Note::Marking(number(random)?))
            }
            [ticket, session, "waits", from, to] => {
                Self::Note(Entry::from_parts(ticket, session)?, Note::Waits(number(from)?..=number(to)?))
            }
            _ => return None,
        })
    }
}

impl Count {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (ticket, taker) = match *text.split('.').collect::<Vec<_>>() {
            [ticket] => (ticket, None),
            [ticket, queue, session, serial] => {
                (ticket, Some((QueueId::parse(queue)?, Draft::from_parts(session, serial)?)))
            }
            _ => return None,
        };
        Some(Self { ticket: number(ticket)?, taker })
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.ticket, self.session)
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.draft", self.session, self.serial)
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Draft(draft) => draft.fmt(f),
            Self::Entry(entry) => entry.fmt(f),
            Self::Note(entry, Note::Broken) => write!(f, "{entry}.broken"),
            Self::Note(entry, Note::Marking(random)) => write!(f, "{entry}.marking.{random}"),
            Self::Note(entry, Note::Next) => write!(f, "{entry}.next"),
            Self::Note(entry, Note::First) => write!(f, "{entry}.first"),
            Self::Note(entry, Note::Waits(range)) => {
                write!(f, "{entry}.waits.{}.{}", range.start(), range.end())
            }
        }
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.taker {
            None => write!(f, "{}", self.ticket),
            Some((queue, draft)) => {
                write!(f, "{}.{}.{}.{}", self.ticket, queue.0, draft.session, draft.serial)
            }
        }
    }
}

pub(super) fn encode(name: &Name, record: &Record) -> String {
    format!("{}\n{}\n", &**name, record.encode())
}

pub(super) fn decode_name(stored: &[u8]) -> Option<Name> {
    Name::new(str::from_utf8(stored.split(|&byte| byte == b'\n').next()?).ok()?).ok()
}

pub(super) fn decode_content(stored: &[u8]) -> Content {
    stored.splitn(2, |&byte| byte == b'\n').nth(1).map_or(Content::Unreadable, Content::decode)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::mode::Mode;

    fn item() -> impl Strategy<Value = Item> {
        (0..=MAX_TICKET, any::<u64>(), 0..=MAX_TICKET, 0..7).prop_map(|(ticket, session, other, kind)| {
            let entry = Entry { ticket, session: SessionId(session) };
            match kind {
                0 => Item::Draft(Draft { session: entry.session, serial: other }),
                1 => Item::Entry(entry),
                2 => Item::Note(entry, Note::Broken),
                3 => Item::Note(entry, Note::Next),
                4 => Item::Note(entry, Note::First),
                5 => Item::Note(entry, Note::Marking(other)),
                _ => Item::Note(entry, Note::Waits(other..=ticket)),
            }
        })
    }

    fn count() -> impl Strategy<Value = Count> {
        let taker = (".*", any::<u64>(), 0..=MAX_TICKET).prop_map(|(name, session, serial)| {
            (QueueId::of(&name), Draft { session: SessionId(session), serial })
        });
        (0..=MAX_TICKET, prop::option::of(taker)).prop_map(|(ticket, taker)| Count { ticket, taker })
    }

    proptest! {
        #![proptest_config(crate::fuzz::config(1000))]

        #[test]
        fn what_is_written_is_read_back(item in item(), count in count()) {
            prop_assert_eq!(Item::parse(&item.to_string()), Some(item));
            prop_assert_eq!(Count::parse(&count.to_string()), Some(count));
        }

        #[test]
        fn a_damaged_name_is_refused_or_leads_back_to_its_file(
            mut text in prop_oneof![item().prop_map(|it| it.to_string()), count().prop_map(|it| it.to_string())],
            at in prop_oneof![0..1_usize, 0..120_usize],
            cut in 0..2_usize,
            damage in "[-+0A./é]{0,2}",
        ) {
            let at = at % text.len();
            text.replace_range(at..at + cut, &damage);
            prop_assert!(Item::parse(&text).is_none_or(|item| item.to_string() == text));
            prop_assert!(Entry::parse(&text).is_none_or(|entry| entry.to_string() == text));
            prop_assert!(Count::parse(&text).is_none_or(|count| count.to_string() == text));
        }

        #[test]
        fn an_entry_is_read_whole_or_excludes_everybody(
            name in "\\PC{1,60}",
            label in "(?s).{0,20}",
            cut in any::<prop::sample::Index>(),
            noise in any::<Vec<u8>>(),
        ) {
            let name = Name::new(&name).unwrap();
            let record = Record::new(Mode::Shared, label.into(), std::time::Duration::from_secs(1));
            let stored = encode(&name, &record).into_bytes();
            prop_assert_eq!(decode_name(&stored), Some(name));
            prop_assert!(matches!(decode_content(&stored), Content::Record(read) if read == record));
            prop_assert_eq!(decode_content(&stored[..cut.index(stored.len() - 1)]).mode(), Mode::Exclusive);
            prop_assert_eq!(decode_content(&noise).mode(), Mode::Exclusive);
            prop_assert!(decode_name(&noise).is_none_or(|name| noise.starts_with(name.as_bytes())));
        }
    }
}
