//! The Lua scripts.

use std::sync::LazyLock;

use redis::Script;

const QUEUE: &str = concat!(
    include_str!("lua/basics.lua"),
    include_str!("lua/post.lua"),
    include_str!("lua/shortcuts.lua"),
    include_str!("lua/queue.lua"),
    include_str!("lua/wake.lua"),
    include_str!("lua/upkeep.lua"),
    include_str!("lua/calls.lua"),
);

/// For adding an entry. A server that is out of memory refuses it before it starts.
pub(super) static GROW: LazyLock<Script> = LazyLock::new(|| Script::new(&format!("#!lua\n{QUEUE}")));

/// For every other call. On a full server, locks must still be renewed and released.
pub(super) static KEEP: LazyLock<Script> =
    LazyLock::new(|| Script::new(&format!("#!lua flags=allow-oom\n{QUEUE}")));

pub(super) static CHECK: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/check.lua")));
