//! What a child's name says: whether it is an entry, its mode, and its place.
//!
//! | Name, before the sequence | Made by | Mode |
//! | --- | --- | --- |
//! | `_c_<uuid>-lock-` | turnlock, Curator | exclusive |
//! | `_c_<uuid>-shared-lock-` | turnlock | shared |
//! | `_c_<uuid>-permit-<n>-lock-` | turnlock | one of n |
//! | `…lock-`, `…__lock__`, `…__WRIT__` | others | exclusive |
//! | `…__READ__`, `…__rlock__` | others | shared |
//! | any other `_c_…` | a newer format | exclusive |

use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::backend::{Content, EntryId, Record};
use crate::mode::Mode;

const ENTRY: &str = "_c_";
const MARKERS: [(&str, Mode); 5] = [
    ("lock-", Mode::Exclusive),
    ("__lock__", Mode::Exclusive),
    ("__WRIT__", Mode::Exclusive),
    ("__READ__", Mode::Shared),
    ("__rlock__", Mode::Shared),
];

/// An entry, as far as its name tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Node<'a> {
    pub(super) name: &'a str,
    /// `None` if it has none, or the parent's counter is worn out.
    pub(super) sequence: Option<i32>,
    /// What precedes the sequence. `None` without a marker that we know.
    stem: Option<&'a str>,
}

/// The name of a new entry, to which the server adds the sequence.
pub(super) fn stem(id: EntryId, mode: Mode) -> String {
    match mode {
        Mode::Exclusive => format!("{ENTRY}{id}-lock-"),
        Mode::Shared => format!("{ENTRY}{id}-shared-lock-"),
        Mode::Permit(permits) => format!("{ENTRY}{id}-permit-{permits}-lock-"),
    }
}

impl<'a> Node<'a> {
    /// `None` for a nested name. Runs on every child of every listing, so it does little.
    pub(super) fn parse(name: &'a str) -> Option<Self> {
        // The server writes `%010d`, and the sign of a ten-digit negative number makes eleven.
        let marked = [10, 11].into_iter().find_map(|width| {
            let (stem, digits) = name.split_at_checked(name.len().checked_sub(width)?)?;
            let number: i64 = digits.parse().ok()?;
            let marked = (width == 10 || number < 0) && MARKERS.iter().any(|(end, _)| stem.ends_with(end));
            marked.then_some((stem, number))
        });
        match marked {
            Some((stem, number)) => {
                let sequence = i32::try_from(number).ok().filter(|number| (0..i32::MAX).contains(number));
                Some(Self { name, sequence, stem: Some(stem) })
            }
            None => name.starts_with(ENTRY).then_some(Self { name, sequence: None, stem: None }),
        }
    }

    pub(super) fn mode(&self) -> Mode {
        let foreign = || MARKERS.iter().find(|(end, _)| self.stem.is_some_and(|stem| stem.ends_with(end)));
        self.ours().map(|(_, mode)| mode).or_else(|| Some(foreign()?.1)).unwrap_or(Mode::Exclusive)
    }

    /// The id and the mode, if the name has our form.
    pub(super) fn ours(&self) -> Option<(EntryId, Mode)> {
        let (id, kind) = self.stem?.strip_prefix(ENTRY)?.split_at_checked(Hyphenated::LENGTH)?;
        let mode = match kind.strip_suffix("-lock-")? {
            "" => Mode::Exclusive,
            "-shared" => Mode::Shared,
            other => Mode::Permit(other.strip_prefix("-permit-")?.parse().ok().filter(|&n| n > 0)?),
        };
        Some((EntryId(Uuid::try_parse(id).ok()?), mode))
    }

    /// Whose entry this is, given its data.
    pub(super) fn content(&self, data: &[u8]) -> Content {
        let mode = self.ours().map(|(_, mode)| mode);
        if let Some(record) = Record::decode(data).filter(|record| Some(record.mode) == mode) {
            return Content::Record(record);
        }
        // Curator's names can have our form, but its data is an address, or some such text.
        let plain =
            str::from_utf8(data).is_ok_and(|text| !text.starts_with('{') && !text.contains(char::is_control));
        match mode {
            None if !self.name.starts_with(ENTRY) => Content::Foreign,
            None | Some(Mode::Exclusive) if plain => Content::Foreign,
            _ => Content::Unreadable,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ID: &str = "_c_0a1b2c3d-0000-4000-8000-0123456789ab";

    #[test]
    fn names_give_mode_and_sequence() {
        for (name, expected) in [
            (format!("{ID}-lock-0000000007"), Some((Mode::Exclusive, Some(7)))),
            (format!("{ID}-shared-lock-0000000007"), Some((Mode::Shared, Some(7)))),
            (format!("{ID}-permit-3-lock-0000000007"), Some((Mode::Permit(3), Some(7)))),
            (format!("{ID}-permit-0-lock-0000000007"), Some((Mode::Exclusive, Some(7)))),
            (format!("{ID}-newer-shared-lock-0000000007"), Some((Mode::Exclusive, Some(7)))),
            (format!("{ID}-lease-0000000007"), Some((Mode::Exclusive, None))),
            (format!("{ID}-__READ__0000000007"), Some((Mode::Shared, Some(7)))),
            (format!("{ID}-__WRIT__0000000007"), Some((Mode::Exclusive, Some(7)))),
            (format!("{ID}-lock-2147483646"), Some((Mode::Exclusive, Some(2147483646)))),
            (format!("{ID}-lock-2147483647"), Some((Mode::Exclusive, None))),
            (format!("{ID}-shared-lock--2147483648"), Some((Mode::Shared, None))),
            ("9f__lock__-000000001".into(), Some((Mode::Exclusive, None))),
            ("9f__rlock__0000000002".into(), Some((Mode::Shared, Some(2)))),
            ("lock-0000000000".into(), Some((Mode::Exclusive, Some(0)))),
            ("lock-1".into(), None),
            ("order-0000000001".into(), None),
        ] {
            assert_eq!(Node::parse(&name).map(|node| (node.mode(), node.sequence)), expected, "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::fuzz::config(2000))]

        #[test]
        fn what_we_write_is_read_back(id: u128, permits in 1..=10_000u32, kind in 0..3usize, sequence: i32) {
            let (id, mode) = (EntryId(Uuid::from_u128(id)), [Mode::Exclusive, Mode::Shared, Mode::Permit(permits)][kind]);
            let name = format!("{}{sequence:010}", stem(id, mode));
            let node = Node::parse(&name).unwrap();
            prop_assert_eq!(node.ours(), Some((id, mode)));
            prop_assert_eq!(node.sequence, (0..i32::MAX).contains(&sequence).then_some(sequence));
        }

        #[test]
        fn arbitrary_text_never_loosens_a_lock(
            name in "(_c_)?(\\PC{0,40}|-|lock-|shared|permit|[0-9]{1,11}){0,5}",
            data: Vec<u8>,
        ) {
            let node = Node::parse(&name);
            prop_assert!(node.is_some() || !name.starts_with("_c_"));
            if let Some(node) = node {
                prop_assert_eq!(node.mode(), Mode::Exclusive);
                prop_assert!(!matches!(node.content(&data), Content::Record(_)));
            }
        }
    }
}
