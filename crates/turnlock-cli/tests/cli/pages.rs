//! The manual's shell examples work.

use crate::support::pages::run_examples;

#[test]
fn run() {
    run_examples("docs/run.md");
}

#[test]
fn cli() {
    run_examples("docs/cli.md");
}
