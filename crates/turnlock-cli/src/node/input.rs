//! Paths and data, as people type them.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;

use crate::failure::Failure;

/// Far above any server's limit. It stops an endless input from filling the memory.
const MAX_INPUT: u64 = 64 << 20;

/// An absolute path with single slashes, and none at its end.
pub(super) fn path(text: &str) -> Result<String, &'static str> {
    let parts: Vec<_> = text.split('/').filter(|part| !part.is_empty()).collect();
    let is_refused = |c: char| c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
    if !text.starts_with('/') {
        Err("a path starts with a slash, as in /app/config")
    } else if parts.iter().any(|part| matches!(*part, "." | "..")) {
        Err("ZooKeeper has no `.` or `..`; write the whole path")
    } else if text.contains(is_refused) {
        Err("ZooKeeper allows no control characters, private-use characters or emoji in a path")
    } else {
        Ok(format!("/{}", parts.join("/")))
    }
}

/// Like [`path`], but keeps a last slash, after which a sequential node's number is its whole name.
pub(super) fn prefix(text: &str) -> Result<String, &'static str> {
    path(text).map(|path| if text.ends_with('/') && path != "/" { path + "/" } else { path })
}

pub(super) fn child(parent: &str, name: &str) -> String {
    format!("{}/{name}", parent.trim_end_matches('/'))
}

/// An argument's bytes, or `-` for those of standard input.
#[derive(Clone, Debug)]
pub(super) struct Data(OsString);

impl From<OsString> for Data {
    fn from(argument: OsString) -> Self {
        Self(argument)
    }
}

impl Data {
    pub(super) fn is_input(&self) -> bool {
        self.0 == "-"
    }

    pub(super) fn read(&self) -> Result<Vec<u8>, Failure> {
        if !self.is_input() {
            return Ok(self.0.as_bytes().to_vec());
        }
        let mut data = Vec::new();
        if io::stdin().take(MAX_INPUT).read_to_end(&mut data)? as u64 == MAX_INPUT {
            return Err(Failure::usage(
                "the input has 64 MiB or more; by default a node holds just under 1 MiB",
            ));
        }
        Ok(data)
    }
}
