//! What the statements answer. Anybody can write to the tables, so nothing here trusts a value.

use std::time::Duration;

use mysql_async::prelude::FromRow;
use mysql_async::{FromRowError, Row};

use crate::backend::{Content, Fault, Key, Peer, Stored};

pub(super) fn parse<T: FromRow>(rows: impl IntoIterator<Item = Row>) -> Result<Vec<T>, Fault> {
    rows.into_iter().map(T::from_row_opt).collect::<Result<_, _>>().map_err(|_| {
        Fault::Refused(
            "a row has an unexpected form; compare the tables with the DDL in docs/mysql.md".into(),
        )
    })
}

/// Which row. The id alone would not do: an add that lands late can bring it back with another ticket.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct RowKey {
    pub(super) ticket: u64,
    pub(super) id: String,
}

impl RowKey {
    pub(super) fn from_key(key: &Key) -> Result<Self, Fault> {
        key.split_once(':')
            .and_then(|(ticket, id)| Some(Self { ticket: ticket.parse().ok()?, id: id.into() }))
            .ok_or_else(|| Fault::Invalid(format!("{key:?} is not the key of a MySQL entry")))
    }

    fn to_key(&self) -> Key {
        format!("{}:{}", self.ticket, self.id).into()
    }
}

/// A whole entry.
pub(super) struct Entry {
    pub(super) key: RowKey,
    pub(super) broken: bool,
    /// Zero once it has expired.
    pub(super) lease_left: Duration,
    age: Duration,
    record: Vec<u8>,
}

impl FromRow for Entry {
    fn from_row_opt(row: Row) -> Result<Self, FromRowError> {
        let (ticket, id, broken, lease_left, age, record): (_, _, i64, _, _, _) = FromRow::from_row_opt(row)?;
        let span = |micros: Option<i64>| Duration::from_micros(micros.unwrap_or(0).max(0).unsigned_abs());
        let key = RowKey { ticket, id };
        Ok(Self { key, broken: broken != 0, lease_left: span(lease_left), age: span(age), record })
    }
}

impl Entry {
    pub(super) fn has_expired(&self) -> bool {
        self.lease_left.is_zero()
    }

    pub(super) fn to_peer(&self) -> Peer {
        Peer { key: self.key.to_key(), mode: Content::decode(&self.record).mode() }
    }

    pub(super) fn to_stored(&self) -> Stored {
        let content = Content::decode(&self.record);
        Stored {
            key: self.key.to_key(),
            mode: content.mode(),
            ticket: Some(self.key.ticket),
            age: Some(self.age),
            broken: self.broken,
            content,
        }
    }
}

/// Only whether an entry is well.
pub(super) struct Pulse {
    pub(super) key: RowKey,
    pub(super) broken: bool,
    pub(super) expired: bool,
}

impl FromRow for Pulse {
    fn from_row_opt(row: Row) -> Result<Self, FromRowError> {
        let (ticket, id, broken, expired): (_, _, i64, _) = FromRow::from_row_opt(row)?;
        Ok(Self { key: RowKey { ticket, id }, broken: broken != 0, expired })
    }
}
