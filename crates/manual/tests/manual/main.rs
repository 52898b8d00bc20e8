//! Holds turnlock to what it has published.

mod examples;
mod links;
mod pages;
mod public_api;

use tempfile::TempDir;

/// A local URL that lasts as long as the directory.
fn scratch() -> (TempDir, String) {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("local://{}/locks?lease=3s", directory.path().display());
    (directory, url)
}
