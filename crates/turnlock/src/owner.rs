//! Identities for re-entry.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::engine::OwnerId;

/// An identity that may take a lock again while it holds it.
///
/// The guards of one owner on one name, from one client, share one grant and one token, and the last of
/// them releases it. A clone is the same owner. Requests of one owner do not exclude each other, so give
/// each unit of work its own.
///
/// ```
/// # tokio::runtime::Runtime::new()?.block_on(async {
/// # let directory = tempfile::tempdir()?;
/// # let client = turnlock::connect(format!("local://{}/locks", directory.path().display())).await?;
/// let owner = turnlock::Owner::new();
/// let outer = client.lock("account/7").owner(&owner).await?;
/// let inner = client.lock("account/7").owner(&owner).await?;
/// assert_eq!(inner.token(), outer.token());
/// # Ok::<(), Box<dyn std::error::Error>>(()) })?; Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner(pub(crate) OwnerId);

impl Owner {
    /// An owner that differs from every other.
    #[must_use]
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl Default for Owner {
    fn default() -> Self {
        Self::new()
    }
}
