//! The driver's options, and one of its connections.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Opts, OptsBuilder, Value};

use super::errors;
use crate::backend::sql::{Answer, Answers, Failure, Row};
use crate::backend::{Attempt, Events, Fault};
use crate::config::Config;

pub(super) fn options(config: &Config) -> Result<Opts, Fault> {
    let database = config.path.strip_prefix('/').ok_or_else(|| {
        Fault::Invalid("the URL names no database; use mysql://USER:PASSWORD@HOST/DATABASE".into())
    })?;
    let options = OptsBuilder::default()
        .socket(config.socket.as_ref().map(|path| path.to_string_lossy()))
        .user(config.user.as_ref())
        .pass(config.password.as_ref().map(|secret| &secret.0))
        .db_name(Some(database))
        // Otherwise the driver moves to whatever local socket the server names.
        .prefer_socket(false)
        .tcp_keepalive(Some(Duration::from_secs(60)))
        // Given these two, the driver does not spend a round trip asking for them.
        .max_allowed_packet(Some(16 << 20))
        .wait_timeout(Some(0));
    #[cfg(feature = "tls")]
    let options = tls::apply(options, config)?;
    Ok(options.into())
}

pub(super) struct Driver {
    connection: Option<Conn>,
    events: Events,
    /// Whether it is a Unix socket or a loopback address.
    pub(super) is_local: bool,
}

impl Driver {
    pub(super) async fn connect(
        options: &Opts,
        plaintext_fallback: bool,
        attempt: Attempt,
    ) -> Result<Self, Failure> {
        let mut options = OptsBuilder::from_opts(options.clone());
        let is_local = attempt.target.as_ref().is_none_or(|(_, address)| address.ip().is_loopback());
        if let Some((host, address)) = attempt.target {
            // The driver uses the name only for TLS, and no certificate has a name's last dot.
            let name = host.name.trim_end_matches('.');
            options =
                options.ip_or_hostname(name).resolved_ips(Some([address.ip()])).tcp_port(address.port());
        }
        // A first login may have a mistyped password, and a server may lock an account after a few denials.
        let retries = if attempt.is_first { 1 } else { 2 };
        let connection = match log_in(&options, retries).await {
            Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if plaintext_fallback => {
                log_in(&options.ssl_opts(None), retries).await
            }
            outcome => outcome,
        };
        Ok(Self { connection: Some(connection.map_err(failure)?), events: attempt.events, is_local })
    }

    /// Sends statements in one round trip. The server stops at the first that fails.
    pub(super) async fn run(&mut self, statements: &[impl AsRef<str>]) -> Result<Vec<Answer>, Failure> {
        let (answers, outcome) = self.run_partly(statements).await;
        outcome.map(|()| answers)
    }

    /// The rows of the last statement.
    pub(super) async fn rows(&mut self, statements: &[impl AsRef<str>]) -> Result<Vec<Row>, Failure> {
        Ok(self.run(statements).await?.pop().map(|answer| answer.rows).unwrap_or_default())
    }

    /// Also gives the answers that came before a failure.
    pub(super) async fn run_partly(
        &mut self,
        statements: &[impl AsRef<str>],
    ) -> (Vec<Answer>, Result<(), Failure>) {
        if statements.is_empty() {
            return (Vec::new(), Ok(()));
        }
        let mut text = statements.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(";");
        // Proxies commonly send a request to a replica if it starts with this word. Parentheses hide it.
        if text.starts_with("SELECT") {
            text.insert(statements[0].as_ref().len(), ')');
            text.insert(0, '(');
        }
        let mut answers = Answers::default();
        match self.exchange(text, &mut answers).await {
            Ok(()) if answers.finished.len() != statements.len() => {
                (answers.finished, Err(errors::missing_answers()))
            }
            outcome => (answers.finished, outcome),
        }
    }

    async fn exchange(&mut self, text: String, answers: &mut Answers) -> Result<(), Failure> {
        let connection =
            self.connection.as_mut().ok_or_else(|| failure(DriverError::ConnectionClosed.into()))?;
        let mut results = connection.query_iter(text).await.map_err(failure)?;
        let bytes = |value| if let Value::Bytes(bytes) = value { bytes } else { Vec::new() };
        while results.columns().is_some() {
            self.events.heard();
            let changed = results.affected_rows();
            while let Some(row) = results.next().await.map_err(failure)? {
                answers.add_row(row.unwrap().into_iter().map(bytes).collect())?;
            }
            answers.end_statement(changed)?;
        }
        // An error in a later statement surfaces only here.
        results.drop_result().await.map_err(failure)
    }

    pub(super) async fn close(&mut self) {
        if let Some(connection) = self.connection.take() {
            let _ = connection.disconnect().await;
        }
    }
}

/// Tries again if the login is denied, or the driver panics. One in 256 of MariaDB's logins by `ed25519` or `parsec` ends
/// so despite the right password: before 0.38, `mysql_common` drops the last byte of a challenge if that is zero.
async fn log_in(options: &OptsBuilder, retries: usize) -> mysql_async::Result<Conn> {
    for _ in 0..retries {
        if let Ok(outcome) = AssertUnwindSafe(Conn::new(options.clone())).catch_unwind().await
            && !outcome.as_ref().is_err_and(errors::is_denied)
        {
            return outcome;
        }
    }
    Conn::new(options.clone()).await
}

fn failure(error: mysql_async::Error) -> Failure {
    #[cfg(feature = "tls")]
    let error = tls::sort(error);
    error.into()
}

impl Drop for Driver {
    /// Left to itself, the driver would read the rest of an answer in a task with no timeout. Once a
    /// disconnect has begun, it just closes the socket.
    fn drop(&mut self) {
        let _ = self.connection.take().and_then(|connection| connection.disconnect().now_or_never());
    }
}

/// The driver makes the handshake itself, through `native-tls`, which is OpenSSL on Linux. This sets only its public
/// options. As of `mysql_async` 0.37 those take no stream or connector of ours, and a client's certificate only as a
/// PKCS #12 archive. Nor can they trust an authority that is not a root.
#[cfg(feature = "tls")]
mod tls {
    use std::io;

    use mysql_async::{ClientIdentity, Error, IoError, SslOpts};
    use openssl::error::ErrorStack;
    use openssl::pkcs12::Pkcs12;
    use openssl::stack::Stack;

    use super::*;
    use crate::backend::tls::{Credentials, rejection};
    use crate::config::Verify;

    /// Of an archive that never leaves the memory.
    const ARCHIVE_PASSWORD: &str = "turnlock";

    pub(super) fn apply(options: OptsBuilder, config: &Config) -> Result<OptsBuilder, Fault> {
        let tls = Credentials::load(config)?.map(translate).transpose();
        let unusable =
            |error| Fault::Invalid(format!("OpenSSL cannot use the ca, cert and key files: {error}"));
        Ok(options.ssl_opts(tls.map_err(unusable)?))
    }

    fn translate(Credentials { verify, authorities, identity }: Credentials) -> Result<SslOpts, ErrorStack> {
        let roots = authorities.iter().flatten().map(|root| root.to_der().map(Into::into));
        let tls = SslOpts::default()
            .with_root_certs(roots.collect::<Result<_, _>>()?)
            .with_disable_built_in_roots(authorities.is_some())
            .with_danger_accept_invalid_certs(verify == Verify::None)
            .with_danger_skip_domain_validation(verify != Verify::Full);
        let Some(identity) = identity else { return Ok(tls) };
        // `native-tls` sends the intermediates last first.
        let mut chain = Stack::new()?;
        identity.intermediates.into_iter().rev().try_for_each(|intermediate| chain.push(intermediate))?;
        let mut archive = Pkcs12::builder();
        archive.cert(&identity.certificate).pkey(&identity.key).ca(chain).key_iter(1).mac_iter(1);
        let identity = ClientIdentity::new(archive.build2(ARCHIVE_PASSWORD)?.to_der()?.into());
        Ok(tls.with_client_identity(Some(identity.with_password(ARCHIVE_PASSWORD))))
    }

    /// Tells a failure of TLS, which lasts, from a connection that broke while it used TLS.
    pub(super) fn sort(error: Error) -> Error {
        Error::Io(IoError::Io(match error {
            Error::Io(IoError::Io(error)) => rejection(&error).unwrap_or(error),
            Error::Io(IoError::Tls(error)) => rejection(&error).unwrap_or_else(|| io::Error::other(error)),
            other => return other,
        }))
    }
}
