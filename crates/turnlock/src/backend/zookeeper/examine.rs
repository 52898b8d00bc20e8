//! What `turnlock check` reports on a ZooKeeper server.

use std::time::Duration;

use humantime::format_duration;

use super::connection::ZkConnection;
use super::socket::Socket;
use super::wire::{Handshake, Request};
use crate::backend::findings::{Check, Checks, check_verification};
use crate::backend::{Events, Fault};

impl ZkConnection {
    pub(super) async fn examine(&self) -> Result<Checks, Fault> {
        let status = |word| self.server.status(word);
        let (srvr, conf, cons, least_lease, has_chroot) = tokio::join!(
            status("srvr"),
            status("conf"),
            status("cons"),
            self.least_lease(),
            self.has_chroot()
        );
        let chroot = self.session.settings.layout.chroot();
        let storage = match has_chroot? {
            true => Ok(format!("locks lie under {chroot:?}")),
            false => {
                Err(format!("the chroot {chroot:?} does not exist; create it, with the ACL of your account"))
            }
        };
        let (srvr, conf) = (srvr.unwrap_or_default(), conf.unwrap_or_default());
        let version =
            field(&srvr, "Zookeeper version: ").and_then(|version| version.split(['-', ',']).next());
        Ok(vec![
            ("server", version.map(|version| format!("ZooKeeper {version}")).ok_or_else(|| hidden("srvr"))),
            ("tls", self.check_tls()),
            ("storage", storage),
            ("replication", check_timing(self.session.lease(), least_lease?, &srvr, &conf)),
            ("connections", self.check_connections(&conf, cons)),
        ])
    }

    /// A server grants its `minSessionTimeout` to a session that asks for less.
    async fn least_lease(&self) -> Result<Duration, Fault> {
        let events = Events::new(drop);
        let (stream, granted) = self.server.shake_hands(&Handshake::new_session(1), &events).await?;
        let (socket, work) = Socket::new(stream, self.server.host.clone(), events);
        tokio::select! {
            _ = socket.send(&Request::close_session()) => {}
            () = work => {}
        }
        Ok(Duration::from_millis(granted.lease_ms as u64))
    }

    fn check_tls(&self) -> Check {
        let config = &self.session.settings.config;
        if config.tls {
            check_verification(config.verify)
        } else if config.password.is_some() && !self.server.address.ip().is_loopback() {
            Err("off, so the login can be read on the network; use zks://".into())
        } else {
            Ok("off".into())
        }
    }

    /// The limit is for each address of a client. A server lists ours with the id of our session.
    fn check_connections(&self, conf: &str, cons: Option<String>) -> Check {
        let limit: usize = number(conf, "maxClientCnxns=").ok_or_else(|| hidden("conf"))?;
        if limit == 0 {
            return Ok("not limited".into());
        }
        let (cons, id) = (cons.unwrap_or_default(), format!("sid={:#x},", self.session.handshake.id));
        let address = |line: &str| Some(line.split('(').next()?.rsplit_once(':')?.0.to_owned());
        let ours =
            cons.lines().find(|line| line.contains(&id)).and_then(address).ok_or_else(|| hidden("cons"))?;
        let used = cons
            .lines()
            .filter(|line| line.contains("sid=") && address(line).as_ref() == Some(&ours))
            .count();
        let detail = format!("this host uses {used} of {limit}");
        if used * 5 < limit * 4 {
            return Ok(detail);
        }
        Err(format!("{detail}, and each client or `turnlock run` needs one; raise maxClientCnxns"))
    }
}

fn check_timing(lease: Duration, least_lease: Duration, srvr: &str, conf: &str) -> Check {
    // The least lease is two ticks, unless it is configured.
    let tick = number(conf, "tickTime=").map_or(least_lease / 2, |ms: u32| Duration::from_millis(ms.into()));
    if lease < tick * 3 {
        return Err(format!(
            "the lease is under three ticks of {}, which leaves a follower little time to pass on its renewal; use \
             lease={} or more, or lower tickTime",
            format_duration(tick),
            format_duration(tick * 3)
        ));
    }
    let notice = tick.saturating_mul(number(conf, "syncLimit=").unwrap_or(0));
    match field(srvr, "Mode: ") {
        _ if notice > lease / 3 => Err(format!(
            "a silent leader is replaced only after {}, and holders may lose their locks meanwhile; lower syncLimit, \
             or use a lease of three times that",
            format_duration(notice)
        )),
        Some("standalone") => Ok("a single server, so locks are lost if it stays down".into()),
        Some(mode) => Ok(format!("this node is an ensemble's {mode}")),
        None => Err(hidden("srvr")),
    }
}

fn hidden(word: &str) -> String {
    format!("unknown, since the server does not answer `{word}`; add that to 4lw.commands.whitelist")
}

fn field<'a>(report: &'a str, label: &str) -> Option<&'a str> {
    report.lines().find_map(|line| line.strip_prefix(label))
}

fn number<T: std::str::FromStr>(report: &str, label: &str) -> Option<T> {
    field(report, label)?.parse().ok()
}
