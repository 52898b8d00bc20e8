//! What the tests share.

pub(crate) mod pages;
pub(crate) mod pty;
mod sandbox;

pub(crate) use sandbox::{Outcome, Sandbox};
