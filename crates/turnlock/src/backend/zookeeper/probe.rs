//! Finds out why a server gives no session, since the driver says only that it found none.

use std::io::{self, ErrorKind};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::config::Host;

/// Why a host gave no session, in words that follow its address.
#[derive(Clone)]
pub(super) enum Cause {
    /// It may give one in a moment.
    Passing(String),
    Down(String),
    /// It never will, with these settings.
    Unfit(String),
}

#[derive(Default)]
pub(super) struct Probe {
    #[cfg(feature = "tls")]
    pub(super) tls: Option<tokio_rustls::TlsConnector>,
}

impl Probe {
    /// Waits for as long as the host is silent.
    pub(super) async fn ask(&self, host: &Host) -> Cause {
        let stream = match TcpStream::connect((host.name.as_str(), host.port)).await {
            Ok(stream) => stream,
            Err(error) => {
                return Cause::Down(format!("{error}; check the address, and that the server runs"));
            }
        };
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return ask_securely(tls, host, stream).await;
        }
        judge(&status(stream).await.unwrap_or_default()).unwrap_or_else(|| {
            Cause::Down(
                "it closed the connection; check that it is ZooKeeper's client port, whether it needs \
                 zks://, and its maxClientCnxns"
                    .into(),
            )
        })
    }
}

#[cfg(feature = "tls")]
async fn ask_securely(tls: &tokio_rustls::TlsConnector, host: &Host, stream: TcpStream) -> Cause {
    let answer = async {
        let name =
            host.name.clone().try_into().map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        status(tls.connect(name, stream).await?).await
    };
    let advice = "check that it is ZooKeeper's secure port, the host name, and the options ca, cert and key";
    match answer.await {
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            Cause::Unfit(format!("TLS failed: {error}; {advice}"))
        }
        answer => judge(&answer.unwrap_or_default())
            .unwrap_or_else(|| Cause::Down(format!("it closed the TLS connection; {advice}"))),
    }
}

/// The start of the answer to `srvr`, the one four-letter word that servers allow by default.
async fn status(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<Vec<u8>> {
    // The line's end makes servers of other kinds answer too.
    stream.write_all(b"srvr\r\n").await?;
    stream.flush().await?;
    let mut answer = Vec::with_capacity(256);
    match stream.read_buf(&mut answer).await {
        Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(answer),
    }
}

/// `None` if the server hung up, with or without a TLS alert.
fn judge(answer: &[u8]) -> Option<Cause> {
    const TLS_ALERT: u8 = 21;
    if matches!(answer, [] | [TLS_ALERT, 3, ..]) {
        return None;
    }
    let text = String::from_utf8_lossy(answer);
    Some(if text.starts_with("This ZooKeeper instance is not") {
        Cause::Passing("it is not serving; check that its ensemble has a quorum".into())
    } else if text.contains("READ-ONLY mode") {
        Cause::Passing("it is read-only; check that its ensemble has a quorum".into())
    } else if text.starts_with("Zookeeper version") || text.starts_with("srvr is not") {
        Cause::Passing("it gave no session in time; check its load and its log".into())
    } else {
        Cause::Unfit("it does not answer like ZooKeeper; check the port and the URL's scheme".into())
    })
}
