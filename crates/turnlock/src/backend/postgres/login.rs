//! From an address to a connection that is logged in: the socket, TLS and the password.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::net::{TcpStream, UnixStream};

use super::errors::{self, Report};
use super::wire::{self, Socket, Wire};
use crate::backend::sql::{Class, Failure};
use crate::backend::{Attempt, Fault};
use crate::config::{Config, Host, Secret, Verify};

pub(super) struct Login {
    /// For the startup message.
    parameters: Vec<(&'static str, String)>,
    user: String,
    password: Option<Secret>,
    socket: Option<PathBuf>,
    needs_channel_binding: bool,
    #[cfg(feature = "tls")]
    tls: Option<tls::Settings>,
}

pub(super) struct LoggedIn {
    pub(super) wire: Wire,
    /// The server process that the other end claims to be. A pooler makes one up.
    pub(super) process_id: i32,
    /// What TLS has checked, if it is on.
    pub(super) tls: Option<Verify>,
}

/// A socket on which the login can begin.
struct Opened {
    socket: Socket,
    tls: Option<Verify>,
    certificate_hash: Option<Vec<u8>>,
}

impl Opened {
    fn plain(socket: impl wire::Stream + 'static) -> Self {
        Self { socket: Box::new(socket), tls: None, certificate_hash: None }
    }
}

impl Login {
    pub(super) fn new(config: &Config) -> Result<Self, Fault> {
        let option = |name| config.own_options.get(name).map(String::as_str);
        let needs_channel_binding = match option("channel_binding") {
            None | Some("prefer" | "disable") => false,
            Some("require") => true,
            Some(_) => {
                return Err(Fault::Invalid(
                    "the URL option `channel_binding` is one of require, prefer, disable".into(),
                ));
            }
        };
        let user = config.user.clone().unwrap_or_else(|| whoami::fallible::username().unwrap_or_default());
        let mut parameters = vec![
            ("user", user.clone()),
            ("database", config.path.strip_prefix('/').unwrap_or(&user).into()),
            ("client_encoding", "UTF8".into()),
            ("application_name", option("application_name").unwrap_or("turnlock").into()),
        ];
        parameters.extend(option("options").map(|options| ("options", options.into())));
        let texts = parameters.iter().map(|(_, text)| text).chain(config.password.as_ref().map(|it| &it.0));
        if texts.into_iter().any(|text| text.contains('\0')) {
            return Err(Fault::Invalid("the URL has a %00, which PostgreSQL cannot take; remove it".into()));
        }
        Ok(Self {
            parameters,
            user,
            password: config.password.clone(),
            socket: config.socket.clone(),
            needs_channel_binding,
            #[cfg(feature = "tls")]
            tls: tls::Settings::new(config)?,
        })
    }

    pub(super) async fn perform(&self, attempt: Attempt, address: &str) -> Result<LoggedIn, Failure> {
        let Opened { mut socket, tls, certificate_hash } = self.open(attempt.target).await?;
        let (mut request, mut buffer) = (BytesMut::new(), BytesMut::new());
        frontend::startup_message(self.parameters.iter().map(|(key, value)| (*key, &**value)), &mut request)?;
        // `scram` is there from the exchange's start until the server has proved that it knows the password.
        let (mut scram, mut is_bound, mut process_id) = (None, false, 0);
        let refused = |text: &str| Failure::new(Class::Lasting, text);
        let unbound =
            || refused("the server did not use channel binding, which needs TLS and a SCRAM password");
        let disproved = |error| {
            refused(&format!(
                "cannot accept the server's SCRAM answer ({error}); check the host, and scram_iterations"
            ))
        };
        let password = || match &self.password {
            Some(password) => Ok(password.0.as_bytes()),
            None => {
                Err(refused("the server asks for a password; use postgres://USER:PASSWORD@HOST/DATABASE"))
            }
        };
        loop {
            wire::send(&mut socket, &mut request).await?;
            match (wire::receive(&mut socket, &mut buffer).await?, &mut scram) {
                (Message::ErrorResponse(error), _) => return Err(Report::new(error.fields()).into()),
                (Message::AuthenticationSasl(offer), None) => {
                    let has_plus = offer.mechanisms().any(|name| Ok(name == SCRAM_SHA_256_PLUS))?;
                    let (mechanism, binding) = match certificate_hash.clone().filter(|_| has_plus) {
                        _ if !self.needs_channel_binding => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                        Some(hash) => (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash)),
                        None => return Err(unbound()),
                    };
                    let scram = scram.insert(ScramSha256::new(password()?, binding));
                    frontend::sasl_initial_response(mechanism, scram.message(), &mut request)?;
                }
                (Message::AuthenticationSaslContinue(challenge), Some(scram)) => {
                    scram.update(challenge.data()).map_err(disproved)?;
                    frontend::sasl_response(scram.message(), &mut request)?;
                }
                (Message::AuthenticationSaslFinal(proof), Some(exchange)) => {
                    exchange.finish(proof.data()).map_err(disproved)?;
                    (scram, is_bound) = (None, self.needs_channel_binding);
                }
                (Message::NoticeResponse(_), _) => {}
                (_, Some(_)) => return Err(errors::unexpected()),
                _ if self.needs_channel_binding && !is_bound => return Err(unbound()),
                (Message::AuthenticationCleartextPassword, _) => {
                    frontend::password_message(password()?, &mut request)?;
                }
                (Message::AuthenticationMd5Password(challenge), _) => {
                    let hash = md5_hash(self.user.as_bytes(), password()?, challenge.salt());
                    frontend::password_message(hash.as_bytes(), &mut request)?;
                }
                (Message::AuthenticationOk | Message::ParameterStatus(_), _) => {}
                (Message::BackendKeyData(key), _) => process_id = key.process_id(),
                (Message::ReadyForQuery(_), _) => break,
                (Message::AuthenticationGss | Message::AuthenticationSspi, _) => {
                    return Err(refused(
                        "the account logs in by GSSAPI, which turnlock lacks; use a password",
                    ));
                }
                _ => return Err(errors::unexpected()),
            }
        }
        Ok(LoggedIn { wire: Wire::new(socket, buffer, attempt.events, address.into()), process_id, tls })
    }

    async fn open(&self, target: Option<(Host, SocketAddr)>) -> Result<Opened, Failure> {
        let Some(target) = target else {
            return Ok(Opened::plain(
                UnixStream::connect(self.socket.as_deref().unwrap_or(Path::new(""))).await?,
            ));
        };
        let socket = TcpStream::connect(target.1).await?;
        socket.set_nodelay(true)?;
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return tls.negotiate(socket, target.0).await;
        }
        Ok(Opened::plain(socket))
    }
}

#[cfg(feature = "tls")]
mod tls {
    use tokio::io::AsyncReadExt;

    use super::*;
    use crate::backend::tls::Connector;

    pub(super) struct Settings {
        connector: Connector,
        verify: Verify,
        is_optional: bool,
    }

    /// Where libpq looks for a file that the URL does not name.
    fn default_file(name: &str) -> Option<PathBuf> {
        Some(std::env::home_dir()?.join(".postgresql").join(name)).filter(|path| path.is_file())
    }

    impl Settings {
        pub(super) fn new(config: &Config) -> Result<Option<Self>, Fault> {
            let mut config = config.clone();
            let is_unnamed = config.ca.is_none() && !config.own_options.contains_key("sslrootcert");
            if let Some(ca) = default_file("root.crt").filter(|_| is_unnamed && !config.plaintext_fallback) {
                config.trust(ca);
            }
            if let Some(crl) = default_file("root.crl").filter(|_| config.ca.is_some()) {
                config.own_options.entry("sslcrl").or_insert(crl.to_string_lossy().into());
            }
            let (verify, is_optional) = (config.verify, config.plaintext_fallback);
            Ok(Connector::new(&config)?.map(|connector| Self { connector, verify, is_optional }))
        }

        pub(super) async fn negotiate(&self, mut socket: TcpStream, host: Host) -> Result<Opened, Failure> {
            let mut request = BytesMut::new();
            frontend::ssl_request(&mut request);
            wire::send(&mut socket, &mut request).await?;
            // One byte and no more, since what follows it must come through TLS.
            match socket.read_u8().await? {
                b'S' => {}
                b'N' if self.is_optional => return Ok(Opened::plain(socket)),
                b'N' => {
                    let text = "the server does not offer TLS; turn it on there, or use sslmode=prefer";
                    return Err(Failure::new(Class::Lasting, text));
                }
                // The server could not start a process for us.
                b'E' => return Err(errors::closed()),
                _ => return Err(errors::unexpected()),
            }
            let socket = self.connector.connect(&host.name, socket).await?;
            let certificate_hash = socket.certificate_hash();
            Ok(Opened { socket: Box::new(socket), tls: Some(self.verify), certificate_hash })
        }
    }
}
