//! Turns off Nagle's algorithm on the driver's socket.
//!
//! With it, the listing that follows a create stays in the kernel until the create is answered, and a
//! free lock takes two round trips. The driver neither turns it off nor shows its socket, so the socket
//! is found by its peer. Any other connection to the same server changes too, which does it no harm.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::net::{getpeername, sockopt};

/// Does its best: a failure costs only speed.
pub(super) fn set_for(server: &[SocketAddr]) {
    let Ok(open_files) = fs::read_dir("/dev/fd") else { return };
    for number in open_files.flatten().filter_map(|file| file.file_name().to_str()?.parse().ok()) {
        // SAFETY: the number is not -1. If its owner closes it meanwhile, the calls fail, or at worst set
        // this option on a new socket. Neither reads, writes or closes anything.
        let file = unsafe { BorrowedFd::borrow_raw(number) };
        let peer = getpeername(file).ok().flatten().and_then(|peer| SocketAddr::try_from(peer).ok());
        if peer.is_some_and(|peer| server.contains(&peer)) {
            let _ = sockopt::set_tcp_nodelay(file, true);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn only_connections_to_the_server_change() {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [server, other] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        let streams = [server, other].map(|address| TcpStream::connect(address).unwrap());
        super::set_for(&[server]);
        assert_eq!(streams.map(|stream| stream.nodelay().unwrap()), [true, false]);
    }
}
