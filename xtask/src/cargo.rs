//! Running cargo from inside `cargo xtask`.

use std::env;
use std::process::Command;

/// Cargo, at the root of the workspace.
pub(crate) fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(testbed::paths::workspace());
    // `cargo run` set these to describe xtask. A build script that watches one would run again.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}
