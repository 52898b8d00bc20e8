//! The configured server, and the opening of a stream to it.

use std::io;
use std::time::Duration;

use redis::{ProtocolVersion, RedisConnectionInfo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::keys::Keyspace;
use crate::backend::Fault;
use crate::config::{Config, Host};

const DEFAULT_PREFIX: &str = "turnlock:";

/// Below this, a busy machine would pass for a silent server.
const LEAST_PATIENCE: Duration = Duration::from_millis(100);

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(super) struct Server {
    pub(super) host: Host,
    pub(super) login: RedisConnectionInfo,
    pub(super) database: u32,
    pub(super) keys: Keyspace,
    pub(super) lease: Duration,
    pub(super) connect_timeout: Duration,
    #[cfg(feature = "tls")]
    tls: Option<tokio_rustls::TlsConnector>,
}

impl Server {
    pub(super) fn new(config: &Config) -> Result<Self, Fault> {
        #[cfg(not(feature = "tls"))]
        if config.tls {
            return Err(Fault::needs_feature("tls"));
        }
        let database = config.path.strip_prefix('/').unwrap_or("0").parse().map_err(|_| {
            Fault::Invalid("the path of a Redis URL is a database number, as in redis://host/0".into())
        })?;
        let mut login =
            RedisConnectionInfo::default().set_protocol(ProtocolVersion::RESP3).set_skip_set_lib_name();
        if let Some(user) = &config.user {
            // Without a password the driver would not log in, and so act as the default user.
            login = login.set_username(user).set_password("");
        }
        if let Some(password) = &config.password {
            login = login.set_password(&password.0);
        }
        Ok(Self {
            host: config.hosts[0].clone(),
            login,
            database,
            keys: Keyspace::new(config.own_options.get("prefix").map_or(DEFAULT_PREFIX, String::as_str))?,
            lease: config.lease,
            connect_timeout: config.connect_timeout,
            #[cfg(feature = "tls")]
            tls: match crate::backend::tls::Pem::load(config)? {
                Some(pem) => Some(std::sync::Arc::new(pem.client_config()?).into()),
                None => None,
            },
        })
    }

    /// How long the server may say nothing before its connection is given up.
    pub(super) fn patience(&self) -> Duration {
        (self.lease / 6).min(self.connect_timeout).max(LEAST_PATIENCE)
    }

    pub(super) async fn dial(&self) -> io::Result<Box<dyn Stream>> {
        let tcp = TcpStream::connect((self.host.name.as_str(), self.host.port)).await?;
        tcp.set_nodelay(true)?;
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            let name = self.host.name.clone().try_into();
            let name = name.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
            return Ok(Box::new(tls.connect(name, tcp).await?));
        }
        Ok(Box::new(tcp))
    }
}
