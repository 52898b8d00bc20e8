//! What a server answers, as text.

use std::str::FromStr;

use super::{Class, Failure};
use crate::backend::reply_size::ReplySize;

/// Anybody can write to the tables, so reading a value never fails. `NULL` is empty.
pub(crate) struct Row(Vec<Vec<u8>>);

impl Row {
    /// For a row that came inside one value, with spaces between its columns.
    #[cfg(feature = "postgres")]
    pub(crate) fn of_words(words: &str) -> Self {
        Self(words.split(' ').map(Vec::from).collect())
    }

    pub(crate) fn bytes(&self, column: usize) -> &[u8] {
        self.0.get(column).map_or(&[], Vec::as_slice)
    }

    /// Takes the columns from `column` on.
    #[cfg(feature = "mysql")]
    pub(crate) fn split_off(&mut self, column: usize) -> Self {
        Self(self.0.split_off(column.min(self.0.len())))
    }

    /// Empty unless it is UTF-8.
    pub(crate) fn text(&self, column: usize) -> &str {
        str::from_utf8(self.bytes(column)).unwrap_or_default()
    }

    /// The text, made fit for a message.
    pub(crate) fn printable(&self, column: usize) -> String {
        self.text(column).replace(char::is_control, " ")
    }

    pub(crate) fn parse<T: FromStr>(&self, column: usize) -> Option<T> {
        self.text(column).parse().ok()
    }

    pub(crate) fn is_true(&self, column: usize) -> bool {
        is_on(self.bytes(column))
    }
}

/// Whether a flag is set. Servers spell one as a number, a word or a letter.
pub(crate) fn is_on(value: impl AsRef<[u8]>) -> bool {
    !matches!(value.as_ref(), b"" | b"0" | b"OFF" | b"f")
}

/// What one statement answered.
#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) rows: Vec<Row>,
    /// How many rows it wrote or deleted.
    pub(crate) changed: u64,
}

/// Collects the answers to one request, up to the limit on their size.
#[derive(Default)]
pub(crate) struct Answers {
    pub(crate) finished: Vec<Answer>,
    rows: Vec<Row>,
    size: ReplySize,
}

impl Answers {
    pub(crate) fn add_row(&mut self, values: Vec<Vec<u8>>) -> Result<(), Failure> {
        self.count(values.iter().map(|value| size_of_val(value) + value.len()).sum())?;
        self.rows.push(Row(values));
        Ok(())
    }

    pub(crate) fn end_statement(&mut self, changed: u64) -> Result<(), Failure> {
        self.finished.push(Answer { rows: std::mem::take(&mut self.rows), changed });
        self.count(0)
    }

    fn count(&mut self, bytes: usize) -> Result<(), Failure> {
        self.size.add(bytes, 1).map_err(|error| Failure::new(Class::Abandoned, error.to_string()))
    }
}
