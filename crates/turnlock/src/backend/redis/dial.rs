//! Opens a stream to a node: a Unix socket, or TCP with or without TLS.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::Instant;

use super::server::{Address, Server};
use crate::backend::reply_size::ReplySize;
use crate::backend::{Event, Events, Fault};
use crate::config::Family;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Server {
    pub(super) async fn dial(&self, address: &Address, events: &Events) -> io::Result<Box<dyn Stream>> {
        let tcp = match address {
            Address::Socket => {
                let path = self.config.socket.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
                return Ok(Limited::boxed(UnixStream::connect(path).await?, events));
            }
            Address::Given(_, address) => self.connect([*address]).await?,
            Address::Found(host) => self.connect(lookup_host((&*host.name, host.port)).await?).await?,
        };
        tcp.set_nodelay(true)?;
        #[cfg(feature = "tls")]
        if let (Some(tls), Some(host)) = (&self.tls, address.host()) {
            return Ok(Limited::boxed(tls.connect(&host.name, tcp).await?, events));
        }
        Ok(Limited::boxed(tcp, events))
    }

    async fn connect(&self, addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
        let is_wanted = |address: &SocketAddr| {
            self.config.family != if address.is_ipv4() { Family::V6 } else { Family::V4 }
        };
        match &addresses.into_iter().filter(is_wanted).collect::<Vec<_>>()[..] {
            [] => Err(io::Error::other("its address is not of the URL's `family`; use family=0")),
            wanted => TcpStream::connect(wanted).await,
        }
    }
}

/// Ends the connection once too much has come since the last whole answer. The driver has no such limit.
struct Limited<S> {
    stream: S,
    received: ReplySize,
    last_answer: Instant,
    /// Learns the cause, which the driver does not pass on.
    events: Events,
}

impl<S: Stream + 'static> Limited<S> {
    fn boxed(stream: S, events: &Events) -> Box<dyn Stream> {
        Box::new(Self {
            stream,
            received: ReplySize::default(),
            last_answer: events.last_heard(),
            events: events.clone(),
        })
    }
}

impl<S: Stream> AsyncRead for Limited<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let last_answer = self.events.last_heard();
        if last_answer != self.last_answer {
            (self.received, self.last_answer) = (ReplySize::default(), last_answer);
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let new = &buffer.filled()[before..];
        // A line may be a value, which the driver keeps as one row.
        let counted = self.received.add(new.len(), new.iter().filter(|&&byte| byte == b'\n').count());
        Poll::Ready(counted.map_err(|error| {
            self.events.send(Event::Disconnected(Fault::Refused(error.to_string())));
            io::ErrorKind::ConnectionAborted.into()
        }))
    }
}

impl<S: Stream> AsyncWrite for Limited<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
