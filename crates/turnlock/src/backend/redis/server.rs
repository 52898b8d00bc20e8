//! The configured server, and what a client has learnt of its nodes.

use std::net::SocketAddr;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use redis::{ProtocolVersion, RedisConnectionInfo};

use super::cluster::Layout;
use super::keys::Keyspace;
use crate::backend::Fault;
#[cfg(feature = "tls")]
use crate::backend::tls::Connector;
use crate::config::{Config, Host, Secret};

const DEFAULT_PREFIX: &str = "turnlock:";

const MOST_REPLICAS: usize = 100;

#[derive(Clone)]
pub(super) enum Address {
    /// The URL's Unix socket.
    Socket,
    /// One that the scheduler has chosen.
    Given(Host, SocketAddr),
    /// One that a sentinel or a node of a cluster has named.
    Found(Host),
}

impl From<Option<(Host, SocketAddr)>> for Address {
    fn from(target: Option<(Host, SocketAddr)>) -> Self {
        target.map_or(Self::Socket, |(host, address)| Self::Given(host, address))
    }
}

impl Address {
    pub(super) fn host(&self) -> Option<&Host> {
        match self {
            Self::Socket => None,
            Self::Given(host, _) | Self::Found(host) => Some(host),
        }
    }
}

/// `None` unless a server's word for a host can be a name or an address, and so is fit for messages.
pub(super) fn found_host(name: &str, port: u16) -> Option<Host> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:%".contains(c));
    (is_plain && !name.is_empty()).then(|| Host { name: name.into(), port })
}

pub(super) struct Server {
    pub(super) config: Config,
    pub(super) login: RedisConnectionInfo,
    pub(super) sentinel_login: RedisConnectionInfo,
    pub(super) database: u32,
    /// The URL's option.
    pub(super) replicas: Option<usize>,
    pub(super) layout: Layout,
    pub(super) warnings: Once,
    /// No ticket of ours may be below this, which is the highest that any shard's epoch has asked for. A single
    /// server's new epoch raises its counter instead, but a cluster has one in each slot.
    least_ticket: AtomicU64,
    pub(super) keys: Keyspace,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<Connector>,
}

impl Server {
    pub(super) fn new(config: &Config) -> Result<Self, Fault> {
        let database = config.path.strip_prefix('/').unwrap_or("0").parse().map_err(|_| {
            Fault::Invalid("the path of a Redis URL is a database number, as in redis://host/0".into())
        })?;
        let replicas = config.own_options.get("replicas").map(|text| {
            let wrong =
                || Fault::Invalid(format!("the URL option `replicas` is a number from 0 to {MOST_REPLICAS}"));
            text.trim().parse().ok().filter(|number| *number <= MOST_REPLICAS).ok_or_else(wrong)
        });
        let sentinels = config.sentinels.clone().unwrap_or_default();
        Ok(Self {
            config: config.clone(),
            login: login(config.user.as_ref(), config.password.as_ref()),
            sentinel_login: login(sentinels.user.as_ref(), sentinels.password.as_ref()),
            database,
            replicas: replicas.transpose()?,
            layout: Layout::default(),
            warnings: Once::new(),
            least_ticket: AtomicU64::new(0),
            keys: Keyspace::new(config.own_options.get("prefix").map_or(DEFAULT_PREFIX, String::as_str))?,
            #[cfg(feature = "tls")]
            tls: Connector::new(config)?,
        })
    }

    /// For messages.
    pub(super) fn describe(&self, address: &Address) -> String {
        match address {
            Address::Socket => self.config.address(),
            Address::Given(host, _) if self.config.hosts.contains(host) => host.to_string(),
            Address::Given(host, _) | Address::Found(host) => {
                format!("{host} (found at {})", self.config.address())
            }
        }
    }

    pub(super) fn least_ticket(&self) -> u64 {
        self.least_ticket.load(Ordering::Relaxed)
    }

    pub(super) fn note_least_ticket(&self, ticket: u64) {
        self.least_ticket.fetch_max(ticket, Ordering::Relaxed);
    }
}

fn login(user: Option<&String>, password: Option<&Secret>) -> RedisConnectionInfo {
    let mut login =
        RedisConnectionInfo::default().set_protocol(ProtocolVersion::RESP3).set_skip_set_lib_name();
    if let Some(user) = user {
        // Without a password the driver would not log in, and so act as the default user.
        login = login.set_username(user).set_password("");
    }
    if let Some(password) = password {
        login = login.set_password(&password.0);
    }
    login
}
