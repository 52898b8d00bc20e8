//! A cluster. Each primary is one [`Route`], with an ordinary connection. [`Route::MAIN`] is any node, and has no names.
//!
//! - `layout`: which route has which slots.
//! - `slots`: one primary's slots, and which of them has its epoch.
//! - `listener`: the messages that wake waiters.

mod layout;
mod listener;
mod slots;

use std::sync::Arc;

use async_trait::async_trait;
use redis::Value;

pub(super) use self::layout::Layout;
pub(super) use self::listener::Listeners;
pub(super) use self::slots::OwnSlots;
use super::connection::{Place, RedisConnection};
use super::replicas::Replicas;
use super::reply::{self, Answered};
use super::round_trip::Answer;
use super::server::{Address, Server};
use super::socket::Socket;
use super::{RedisSession, fault};
use crate::backend::{
    Attempt, CallFault, Connection, Events, Fault, Health, Op, Own, Renewed, Reply, Route, Routes, Waking,
};
use crate::config::Host;
use crate::name::Name;

impl Routes for Server {
    fn of_name(&self, name: &Name) -> Route {
        self.layout.owner(self.keys.slot(name))
    }

    fn of_epoch(&self, scope: &str) -> Route {
        self.layout.owner(scope.parse().unwrap_or(0))
    }

    fn all(&self) -> Vec<Route> {
        self.layout.routes()
    }

    fn some_hosts(&self) -> Vec<Host> {
        self.layout.some_nodes()
    }
}

/// If a shard has had a connection or an attempt before, its primary may have failed and been replaced. One that is cut
/// off does not know of that, so the attempt's target is asked first.
pub(super) async fn connect_to_shard(
    session: &RedisSession,
    attempt: Attempt,
) -> Result<RedisConnection, Fault> {
    let (server, Attempt { target, route, events, .. }) = (&session.server, attempt);
    if server.layout.note_attempt(route) {
        let address = Address::from(target);
        let reading = async {
            let socket = Socket::open(server, &address, &server.login, Events::new(drop), drop).await?;
            server.layout.read(&socket, &address).await
        };
        reading.await.map_err(|fault| fault::at(&server.describe(&address), fault))?;
    }
    let replaced = || trouble(server, "a shard has another primary now; wait a moment");
    let (host, known) = server.layout.primary(route).ok_or_else(replaced)?;
    let place = (Place::Shard, Replicas::of_shard(server.replicas, known));
    let mut connection =
        RedisConnection::open(session.clone(), Address::Found(host), place, events, false).await?;
    connection.route = route;
    Ok(connection)
}

fn trouble(server: &Server, cause: &str) -> Fault {
    fault::at(&server.config.address(), Fault::Unreachable(cause.into()))
}

impl RedisConnection {
    async fn read_layout(&self) -> Result<(), Fault> {
        self.session.server.layout.read(&self.socket, &self.address).await.map_err(|fault| self.locate(fault))
    }

    /// Whether a call for that slot is here because its owner answered `ASK`. The server takes such a call only if it
    /// has all the keys, so a wrong guess does no harm.
    pub(super) fn is_asked_for(&self, slot: u16) -> bool {
        self.place == Place::Shard && self.session.server.layout.owner(slot) != self.route
    }

    /// Reads the layout again if one of `answers` shows that it is out of date.
    pub(super) async fn note_moves(&self, answers: &[Answer]) -> Result<(), Fault> {
        let has_moved = answers.iter().flatten().any(|it| reply::error_code(&it.value) == Some("MOVED"));
        if has_moved { self.read_layout().await } else { Ok(()) }
    }

    /// Where a `MOVED` or an `ASK` points. `None` for any other answer.
    pub(super) fn redirection(&self, answer: &Answer) -> Option<Result<Route, Fault>> {
        let Ok(Answered { value: Value::ServerError(error), .. }) = answer else { return None };
        let server = &self.session.server;
        let route = error.details().and_then(|details| server.layout.follow(details, &self.address));
        Some(route.ok_or_else(|| trouble(server, MOVING)))
    }
}

pub(super) const MOVING: &str = "a lock's slot is moving between nodes; wait until it has moved";

/// The connection of [`Route::MAIN`]. A name comes here while its slot has no known primary, so each call reads the
/// layout again.
pub(super) struct AnyNode(RedisConnection);

impl AnyNode {
    pub(super) async fn new(node: RedisConnection) -> Result<Self, Fault> {
        node.read_layout().await.map(|()| Self(node))
    }

    fn route_of(&self, name: &Name) -> Result<Route, Fault> {
        let server = &self.0.session.server;
        let unowned =
            || trouble(server, "no node has a lock's slot; give every slot of the cluster a primary");
        Some(server.of_name(name)).filter(|route| *route != Route::MAIN).ok_or_else(unowned)
    }
}

#[async_trait]
impl Connection for AnyNode {
    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, Fault>>, CallFault> {
        if !matches!(batch, [Op::Tidy]) {
            self.0.read_layout().await.map_err(CallFault::Disconnected)?;
        }
        let reply = |op: &Op| op.name().map_or(Ok(Reply::Done), |name| self.route_of(name).map(Reply::Moved));
        Ok(batch.iter().map(reply).collect())
    }

    async fn renew(&self, entries: &[Arc<Own>]) -> Result<Renewed, CallFault> {
        self.0.read_layout().await.map_err(CallFault::Disconnected)?;
        let mut renewed = Renewed::from(vec![Health::Unrenewed; entries.len()]);
        for (at, own) in entries.iter().enumerate() {
            match self.route_of(&own.name) {
                Ok(route) => renewed.moved.push((at, route)),
                Err(fault) => renewed.trouble = Some(fault),
            }
        }
        Ok(renewed)
    }

    fn waking(&self, _own: &Own) -> Waking {
        Waking::Poll
    }

    async fn close(&self) {}
}
