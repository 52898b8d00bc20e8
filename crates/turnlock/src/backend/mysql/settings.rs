//! What a client's configuration means for the driver, and the times that follow from its lease.

use std::time::Duration;

use mysql_async::{Opts, OptsBuilder};

use crate::backend::Fault;
use crate::config::Config;

pub(super) struct Settings {
    pub(super) driver: Opts,
    pub(super) address: String,
    pub(super) lease: Duration,
    connect_timeout: Duration,
}

/// How long a server may say nothing.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub(super) connect: Duration,
    pub(super) answer: Duration,
}

impl Settings {
    pub(super) fn new(config: &Config) -> Result<Self, Fault> {
        let (Some(host), Some(database)) = (config.hosts.first(), config.path.strip_prefix('/')) else {
            return Err(Fault::Invalid(
                "the URL names no database; use mysql://USER:PASSWORD@HOST/DATABASE".into(),
            ));
        };
        let driver = OptsBuilder::default()
            .ip_or_hostname(&host.name)
            .tcp_port(host.port)
            .user(config.user.as_ref())
            .pass(config.password.as_ref().map(|secret| &secret.0))
            .db_name(Some(database))
            // Otherwise the driver moves to whatever local socket the server names.
            .prefer_socket(false)
            .tcp_keepalive(Some(Duration::from_secs(60)))
            // Given these two, the driver does not spend a round trip asking for them.
            .max_allowed_packet(Some(16 << 20))
            .wait_timeout(Some(0));
        let driver = with_tls(driver, config)?.into();
        Ok(Self {
            driver,
            address: config.address(),
            lease: config.lease,
            connect_timeout: config.connect_timeout,
        })
    }

    pub(super) fn call_patience(&self) -> Patience {
        let answer = (self.lease / 3).clamp(Duration::from_secs(2), Duration::from_secs(10));
        Patience { connect: self.connect_timeout, answer }
    }

    /// The floors keep a very short lease from giving up on a server that is merely busy.
    pub(super) fn heartbeat_patience(&self) -> Patience {
        let period = self.lease / 6;
        Patience {
            connect: period.max(Duration::from_secs(1)),
            answer: period.max(Duration::from_millis(400)),
        }
    }

    /// How long the server keeps a quiet connection.
    pub(super) fn idle_limit(&self) -> Duration {
        self.upkeep_period() * 4
    }

    /// How often dead rows are swept, and idle connections closed or kept alive.
    pub(super) fn upkeep_period(&self) -> Duration {
        self.lease.max(Duration::from_secs(3))
    }
}

#[cfg(feature = "tls")]
fn with_tls(driver: OptsBuilder, config: &Config) -> Result<OptsBuilder, Fault> {
    use mysql_async::{ClientIdentity, SslOpts};

    Ok(driver.ssl_opts(crate::backend::tls::Pem::load(config)?.map(|pem| {
        SslOpts::default()
            .with_disable_built_in_roots(true)
            .with_root_certs(vec![pem.roots.into()])
            .with_client_identity(
                pem.identity.map(|(cert, key)| ClientIdentity::new(cert.into(), key.into())),
            )
    })))
}

#[cfg(not(feature = "tls"))]
fn with_tls(driver: OptsBuilder, config: &Config) -> Result<OptsBuilder, Fault> {
    if config.tls { Err(Fault::needs_feature("tls")) } else { Ok(driver) }
}
