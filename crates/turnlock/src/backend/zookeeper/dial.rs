//! Opens a session on one of the configured hosts, or resumes one.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::pending;
use tokio::net::lookup_host;
use tokio::time::{sleep, timeout};
use zookeeper_client::{Client, Connector, Error, SessionInfo};

use super::connection::{Connection, Driver, login_refused};
use super::nodelay;
use super::probe::{Cause, Probe};
use crate::backend::Fault;
use crate::config::{Config, Host};

/// How long a host may take before it is also asked what it is.
const SUSPICION: Duration = Duration::from_millis(500);
/// How long that question may keep the next host waiting.
const ANSWER: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(50);

/// How long a server may say nothing before its connection is left behind.
pub(super) fn silence(lease: Duration) -> Duration {
    (lease / 6).min(Duration::from_secs(10))
}

pub(super) struct Dialer {
    hosts: Vec<Host>,
    /// Counts attempts from a random start, so that clients spread and each attempt tries the next host.
    turn: AtomicUsize,
    connector: Connector,
    protocol: &'static str,
    probe: Probe,
    lease: Duration,
    connect_timeout: Duration,
}

impl Dialer {
    pub(super) fn new(config: &Config) -> Result<Self, Fault> {
        let connector = match (&config.user, &config.password) {
            (None, None) => Client::connector(),
            (Some(user), Some(password)) if !user.contains(':') => {
                Client::connector().with_auth("digest", format!("{user}:{}", password.0).as_bytes())
            }
            _ => {
                return Err(Fault::Invalid(
                    "a ZooKeeper login needs both a user, without a colon, and a password, as in \
                     zk://user:password@host"
                        .into(),
                ));
            }
        };
        let (connector, probe) = secure(connector, config)?;
        Ok(Self {
            hosts: config.hosts.clone(),
            turn: AtomicUsize::new((RandomState::new().hash_one(()) as u16).into()),
            connector,
            protocol: if config.tls { "tcp+tls" } else { "tcp" },
            probe,
            lease: config.lease,
            connect_timeout: config.connect_timeout,
        })
    }

    /// The lease that a new session asks for.
    pub(super) fn lease(&self) -> Duration {
        self.lease
    }

    pub(super) fn hosts(&self) -> usize {
        self.hosts.len()
    }

    /// Opens a session. Fails as soon as no host is worth another try, with each host's cause.
    pub(super) async fn open(&self) -> Result<(Connection, Driver), Fault> {
        let silent = Cause::Passing("it did not answer; check the address and any firewall".into());
        let mut causes = vec![silent; self.hosts.len()];
        // A little less than the engine allows, so that the causes reach the user.
        let budget = self.connect_timeout.mul_f32(0.95);
        let rounds = async {
            loop {
                for _ in &self.hosts {
                    let index = self.next_index();
                    let share = budget / self.hosts.len() as u32;
                    if let Ok(outcome) = timeout(share, self.open_at(index, &mut causes[index])).await
                        && let Some(opened) = outcome?
                    {
                        return Ok::<_, Fault>(Some(opened));
                    }
                }
                if !causes.iter().any(|cause| matches!(cause, Cause::Passing(_))) {
                    return Ok(None);
                }
                sleep(PAUSE).await;
            }
        };
        timeout(budget, rounds).await.unwrap_or(Ok(None))?.ok_or_else(|| self.explain(&causes))
    }

    /// Tries the next host with an existing session.
    pub(super) async fn resume(
        &self,
        session: &SessionInfo,
        lease: Duration,
    ) -> Result<(Connection, Driver), Fault> {
        let host = &self.hosts[self.next_index()];
        let connector = self.connector_for(lease).with_session(session.clone());
        let (connection, driver) = self.connect(connector, host).await.map_err(|error| match error {
            Error::SessionExpired => Fault::Expired,
            Error::AuthFailed => login_refused(),
            _ => Fault::Unreachable(format!("cannot reconnect to ZooKeeper at {host}")),
        })?;
        // A server with other limits changes the lease, and the lease clock would not know.
        if connection.client.session_timeout() != lease {
            return Err(Fault::Expired);
        }
        // This server may lag behind the last one, and a request sent to that one may still be under way.
        let driver = driver.alongside(connection.reach_quorum()).await?;
        Ok((connection, driver))
    }

    /// Gives `session` to a client that runs on the current runtime and knows all the hosts.
    #[cfg(feature = "__cli")]
    pub(super) async fn hand_over(&self, session: &SessionInfo) -> Result<Client, Fault> {
        let addresses: Vec<_> = self.hosts.iter().map(|host| self.address(host)).collect();
        let connector = self.connector_for(self.lease).with_session(session.clone());
        let outcome = timeout(self.connect_timeout, connector.connect(&addresses.join(","))).await;
        outcome.unwrap_or(Err(Error::Timeout)).map_err(|error| {
            Fault::Unreachable(format!("lost the connection to ZooKeeper, and cannot reconnect: {error}"))
        })
    }

    /// `None` if the host gave no session, and then `cause` says why.
    async fn open_at(&self, index: usize, cause: &mut Cause) -> Result<Option<(Connection, Driver)>, Fault> {
        let host = &self.hosts[index];
        let attempt = self.connect(self.connector_for(self.lease), host);
        // A server of another kind may wait for more of what it takes for a request.
        let exposed = async {
            sleep(SUSPICION.min(self.connect_timeout / 2)).await;
            match self.probe.ask(host).await {
                unfit @ Cause::Unfit(_) => unfit,
                _ => pending().await,
            }
        };
        *cause = tokio::select! {
            biased;
            outcome = attempt => match outcome {
                Ok(opened) => return Ok(Some(opened)),
                Err(Error::AuthFailed) => return Err(login_refused()),
                Err(_) => timeout(ANSWER, self.probe.ask(host)).await.unwrap_or_else(|_| cause.clone()),
            },
            unfit = exposed => unfit,
        };
        Ok(None)
    }

    async fn connect(&self, connector: Connector, host: &Host) -> Result<(Connection, Driver), Error> {
        let opened = Connection::open(connector, &self.address(host), host).await?;
        if let Ok(Ok(peers)) = timeout(SUSPICION, lookup_host((host.name.as_str(), host.port))).await {
            nodelay::set_for(&peers.collect::<Vec<_>>());
        }
        Ok(opened)
    }

    fn connector_for(&self, lease: Duration) -> Connector {
        self.connector.clone().with_session_timeout(lease).with_connection_timeout(silence(lease))
    }

    fn address(&self, host: &Host) -> String {
        format!("{}://{host}", self.protocol)
    }

    fn next_index(&self) -> usize {
        self.turn.fetch_add(1, Ordering::Relaxed) % self.hosts.len()
    }

    fn explain(&self, causes: &[Cause]) -> Fault {
        let lines = self.hosts.iter().zip(causes).map(|(host, cause)| {
            let (Cause::Passing(why) | Cause::Down(why) | Cause::Unfit(why)) = cause;
            format!("{host}: {why}")
        });
        let text = format!("cannot connect to ZooKeeper at {}", lines.collect::<Vec<_>>().join("; nor at "));
        if causes.iter().all(|cause| matches!(cause, Cause::Unfit(_))) {
            Fault::Refused(text)
        } else {
            Fault::Unreachable(text)
        }
    }
}

#[cfg(feature = "tls")]
fn secure(connector: Connector, config: &Config) -> Result<(Connector, Probe), Fault> {
    let Some(pem) = crate::backend::tls::Pem::load(config)? else {
        return Ok((connector, Probe::default()));
    };
    let text = String::from_utf8_lossy;
    let options = zookeeper_client::TlsOptions::new()
        .with_pem_ca(&text(&pem.roots))
        .and_then(|options| match &pem.identity {
            Some((cert, key)) => options.with_pem_identity(&text(cert), &text(key)),
            None => Ok(options),
        })
        .map_err(|_| {
            Fault::Invalid("a ca, cert or key file has a malformed PEM section; remove it".into())
        })?;
    let probe = Probe { tls: Some(std::sync::Arc::new(pem.client_config()?).into()) };
    Ok((connector.with_tls(options), probe))
}

#[cfg(not(feature = "tls"))]
fn secure(connector: Connector, config: &Config) -> Result<(Connector, Probe), Fault> {
    if config.tls { Err(Fault::needs_feature("tls")) } else { Ok((connector, Probe::default())) }
}
