//! The ways to hold a lock.

use std::fmt;

/// How an entry holds its lock, or would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Alone.
    Exclusive,
    /// Beside any number of other shared holders.
    Shared,
    /// As one of at most this many holders, who all name the same number.
    Permit(u32),
}

impl Mode {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Exclusive => "exclusive",
            Self::Shared => "shared",
            Self::Permit(_) => "permit",
        }
    }

    pub(crate) fn permits(self) -> Option<u32> {
        match self {
            Self::Permit(permits) => Some(permits),
            Self::Exclusive | Self::Shared => None,
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Permit(permits) => f.pad(&format!("1 of {permits}")),
            Self::Exclusive | Self::Shared => f.pad(self.word()),
        }
    }
}
