//! How a nested run borrows a lock from a run around it.
//!
//! A keeper that holds locks listens on a socket named after its process. A nested run, the guest, knocks at
//! each of its ancestors. A keeper answers with its tokens, and then keeps its locks until the guest hangs
//! up. Since guests are descendants, a keeper that loses a lock stops them with the rest of its job.

use std::os::fd::{AsFd, BorrowedFd};
use std::{fs, future, io};

use rustix::process::{Pid, getpid};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use turnlock::{Entry, Token};

use super::os::{self, Process};

/// The keeper's side. Dropping it turns later guests away, and they queue like anyone else.
#[derive(Debug)]
pub(super) struct Door {
    listener: Option<UnixListener>,
    /// Our tokens, on one line.
    greeting: String,
    guests: JoinSet<io::Result<usize>>,
}

impl Door {
    pub(super) fn open(tokens: Vec<Token>) -> Self {
        // A sandbox may forbid listening, and most jobs never nest.
        let warn =
            |error: &io::Error| tracing::warn!(target: "turnlock", "nested runs cannot re-enter: {error}");
        let listener = if tokens.is_empty() { None } else { listen().inspect_err(warn).ok() };
        let greeting = tokens.iter().map(Token::to_string).collect::<Vec<_>>().join(" ") + "\n";
        Self { listener, greeting, guests: JoinSet::new() }
    }

    pub(super) fn has_guests(&self) -> bool {
        !self.guests.is_empty()
    }

    /// Waits until a guest comes or goes. Cancel safe.
    pub(super) async fn attend(&mut self) {
        let Some(listener) = &self.listener else { return future::pending().await };
        tokio::select! {
            Ok((mut guest, _)) = listener.accept() => {
                if peer(&guest).is_some_and(|pid| os::lineage(pid).any(|process| process.pid == getpid())) {
                    let greeting = self.greeting.clone();
                    self.guests.spawn(async move {
                        guest.write_all(greeting.as_bytes()).await?;
                        guest.read(&mut [0]).await
                    });
                }
            }
            Some(_) = self.guests.join_next() => {}
            // Out of descriptors, perhaps. The keeper calls again before long.
            else => future::pending().await,
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if let Some(address) = self.listener.as_ref().and_then(|listener| listener.local_addr().ok()) {
            address.as_pathname().map(fs::remove_file);
        }
    }
}

fn listen() -> io::Result<UnixListener> {
    let address = os::door_address(&os::inspect(getpid()).ok_or(io::ErrorKind::NotFound)?)?;
    // An earlier process with our id may have been killed.
    address.as_pathname().map(fs::remove_file);
    UnixListener::bind_addr(&address.into())
}

/// The guest's side: a keeper among our ancestors, which keeps its locks while this value lives.
#[derive(Debug)]
pub(super) struct Host {
    pid: Pid,
    tokens: Vec<Token>,
    socket: UnixStream,
}

impl Host {
    pub(super) async fn find_all() -> Vec<Self> {
        let mut hosts = Vec::new();
        // The first is our own front.
        for ancestor in rustix::process::getppid().into_iter().flat_map(os::lineage).skip(1) {
            hosts.extend(Self::knock(&ancestor).await);
        }
        hosts
    }

    async fn knock(ancestor: &Process) -> Option<Self> {
        let socket = UnixStream::connect_addr(&os::door_address(ancestor).ok()?.into()).await.ok()?;
        // Anyone may listen on any address.
        let mut socket = Some(socket).filter(|socket| peer(socket) == Some(ancestor.pid))?;
        let mut greeting = String::new();
        BufReader::new(&mut socket).read_line(&mut greeting).await.ok()?;
        let tokens = greeting.strip_suffix('\n')?.split(' ').filter_map(|token| token.parse().ok()).collect();
        Some(Self { pid: ancestor.pid, tokens, socket })
    }

    /// Whether `holder` is one of this keeper's entries, in good standing.
    pub(super) fn is(&self, holder: &Entry) -> bool {
        holder.pid() == u32::try_from(self.pid.as_raw_pid()).ok()
            && holder.token().is_some_and(|token| self.tokens.contains(&token))
            && !holder.is_broken()
    }

    /// Cancel safe.
    pub(super) async fn died(&self) {
        while self.socket.readable().await.is_ok()
            && self.socket.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        {
        }
    }
}

impl AsFd for Host {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Closing is not enough, since our front has a copy in case we are killed.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}

fn peer(socket: &UnixStream) -> Option<Pid> {
    Pid::from_raw(socket.peer_cred().ok()?.pid()?)
}
