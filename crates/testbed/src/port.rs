//! Loopback ports that stay ours while nothing listens on them.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

/// Below the ephemeral range, so the kernel never gives one to an outgoing connection.
const PORTS: Range<u16> = 12_000..32_000;

/// A free port, reserved against other test processes until dropped.
#[derive(Debug)]
pub struct Port {
    addr: SocketAddr,
    _lock: File,
}

impl Port {
    /// Reserves a port. Nothing listens on it yet.
    pub fn reserve() -> Port {
        // Not under target/, because other checkouts compete for the same ports.
        let locks =
            std::env::temp_dir().join(format!("turnlock-ports-{}", rustix::process::getuid().as_raw()));
        fs::create_dir_all(&locks).expect("create the folder of port locks");
        // A random start keeps a finished test's stray clients away from the next test's server.
        let start = fastrand::u16(PORTS);
        (start..PORTS.end)
            .chain(PORTS.start..start)
            .find_map(|port| {
                let lock = File::create(locks.join(port.to_string())).expect("create a port lock");
                let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
                (lock.try_lock().is_ok() && is_free(addr)).then_some(Port { addr, _lock: lock })
            })
            .expect("no loopback port is free")
    }

    /// The port on 127.0.0.1.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }
}

/// Binds without listening: a child forked meanwhile would keep a listener alive in the server's way.
fn is_free(addr: SocketAddr) -> bool {
    let probe = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)
        .expect("open a socket");
    sockopt::set_socket_reuseaddr(&probe, true).expect("set SO_REUSEADDR");
    bind(&probe, &addr).is_ok()
}
