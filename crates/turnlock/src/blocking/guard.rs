//! Blocking guards.

use std::collections::BTreeMap;
use std::time::Duration;

use pollster::block_on;

use crate::{Error, Loss, Token};

/// A held lock, released on drop; see [`crate::Guard`].
#[derive(Debug)]
#[must_use = "dropping a guard releases its lock"]
pub struct Guard(pub(super) crate::Guard);

impl Guard {
    /// The lock's name.
    #[must_use]
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The fencing token of this grant.
    #[must_use]
    pub fn token(&self) -> Token {
        self.0.token()
    }

    /// Whether the lock is held at this moment; see [`crate::Guard::is_held`].
    #[must_use]
    pub fn is_held(&self) -> bool {
        self.0.is_held()
    }

    /// How long the lock lasts without the server; see [`crate::Guard::valid_for`].
    #[must_use]
    pub fn valid_for(&self) -> Option<Duration> {
        self.0.valid_for()
    }

    /// Blocks until the lock is lost; see [`crate::Guard::lost`].
    #[must_use]
    pub fn lost(&self) -> Loss {
        block_on(self.0.lost())
    }

    /// Releases the lock; see [`crate::Guard::release`].
    pub fn release(self) -> Result<(), Error> {
        block_on(self.0.release())
    }
}

/// Several held locks, released on drop; see [`crate::Guards`].
#[derive(Debug)]
#[must_use = "dropping guards releases their locks"]
pub struct Guards(pub(super) crate::Guards);

impl Guards {
    /// The fencing token for one of the names, or `None` if it is not among them.
    #[must_use]
    pub fn token(&self, name: impl AsRef<str>) -> Option<Token> {
        self.0.token(name)
    }

    /// Every name, with its fencing token.
    #[must_use]
    pub fn tokens(&self) -> BTreeMap<String, Token> {
        self.0.tokens()
    }

    /// Whether all the locks are held.
    #[must_use]
    pub fn is_held(&self) -> bool {
        self.0.is_held()
    }

    /// How long all the locks last without the server.
    #[must_use]
    pub fn valid_for(&self) -> Option<Duration> {
        self.0.valid_for()
    }

    /// Blocks until the locks are lost.
    #[must_use]
    pub fn lost(&self) -> Loss {
        block_on(self.0.lost())
    }

    /// Releases all the locks.
    pub fn release(self) -> Result<(), Error> {
        block_on(self.0.release())
    }
}
