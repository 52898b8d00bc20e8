//! One connection, from its opening until it fails or falls silent.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, FromRedisValue, RedisResult, ScriptInvocation};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout, timeout_at};

use super::fault::{self, classify, classify_login, silence};
use super::handshake::{self, Occasion};
use super::mail::Mailroom;
use super::server::Server;
use crate::backend::Fault;

/// The most ordinary calls that can be ahead of a heartbeat.
const IN_FLIGHT: usize = 256;

/// Redis disconnects a subscriber once 32 MB of replies wait for it, by default. So only a few calls at a
/// time may ask for more than [`FEW_RECORDS`].
const BULK_IN_FLIGHT: usize = 2;
pub(super) const FEW_RECORDS: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Lane {
    Ordinary,
    /// For a reply that grows with the queue.
    Bulk,
    Heartbeat,
}

pub(super) struct Connection {
    wire: MultiplexedConnection,
    /// The task that owns the socket.
    driver: AbortHandle,
    /// Closed along with the connection.
    turns: Arc<Semaphore>,
    bulk_turns: Semaphore,
    server: Arc<Server>,
    mailroom: Arc<Mailroom>,
    last_answer: Mutex<Instant>,
}

impl Connection {
    pub(super) async fn open(
        server: Arc<Server>,
        mailroom: Arc<Mailroom>,
        occasion: Occasion,
    ) -> Result<Arc<Self>, Fault> {
        let opened = Self::set_up(&server, mailroom, occasion).await;
        if opened.is_ok() && occasion == Occasion::Reconnect {
            tracing::info!(target: "turnlock", server = %server.host, "reconnect");
        }
        opened.map(Arc::new).map_err(|fault| fault::at(&server.host, fault))
    }

    async fn set_up(
        server: &Arc<Server>,
        mailroom: Arc<Mailroom>,
        occasion: Occasion,
    ) -> Result<Self, Fault> {
        let limit = if occasion == Occasion::First { server.connect_timeout } else { server.patience() };
        let silent = |_| silence(limit);

        let stream = timeout(limit, server.dial()).await.map_err(silent)?.map_err(|e| classify(e.into()))?;
        let receiver = mailroom.clone();
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_push_sender(move |push| {
            receiver.receive(&push);
            Ok::<_, Infallible>(())
        });
        let logged_in = MultiplexedConnection::new_with_config(&server.login, stream, config);
        let (wire, driver) = timeout(limit, logged_in).await.map_err(silent)?.map_err(classify_login)?;

        let turns = Arc::new(Semaphore::new(IN_FLIGHT));
        let ending = Ending { turns: turns.clone(), mailroom: mailroom.clone() };
        let driver = tokio::spawn(async move {
            let _ending = ending;
            driver.await;
        });
        let last_answer = Mutex::new(Instant::now());
        let connection = Self {
            wire,
            driver: driver.abort_handle(),
            turns,
            bulk_turns: Semaphore::new(BULK_IN_FLIGHT),
            server: server.clone(),
            mailroom: mailroom.clone(),
            last_answer,
        };
        let ready = handshake::perform(&connection.wire, server, &mailroom.channel, occasion);
        timeout(limit, ready).await.map_err(silent)??;
        Ok(connection)
    }

    pub(super) fn is_open(&self) -> bool {
        !self.turns.is_closed()
    }

    pub(super) fn has_room_for_bulk(&self) -> bool {
        self.bulk_turns.available_permits() > 0
    }

    /// Fails every call that is under way.
    pub(super) fn close(&self) {
        self.turns.close();
        self.driver.abort();
    }

    /// Runs a call in calls.lua, and delivers the messages that come with its answer. The driver loads the
    /// script again if the server has forgotten it.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        lane: Lane,
        request: &ScriptInvocation<'_>,
    ) -> Result<T, Fault> {
        let (answer, messages): (T, Vec<Vec<u8>>) =
            self.call(lane, |mut wire| async move { request.invoke_async(&mut wire).await }).await?;
        messages.iter().for_each(|message| self.mailroom.deliver(message));
        Ok(answer)
    }

    pub(super) async fn call<T, F>(
        &self,
        lane: Lane,
        request: impl FnOnce(MultiplexedConnection) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let _bulk_turn = match lane {
            Lane::Bulk => self.bulk_turns.acquire().await.ok(),
            Lane::Ordinary | Lane::Heartbeat => None,
        };
        // Without a turn the connection is closed, and the request fails by itself.
        let _turn = match lane {
            Lane::Ordinary | Lane::Bulk => self.turns.acquire().await.ok(),
            Lane::Heartbeat => None,
        };
        let mut answer = pin!(request(self.wire.clone()));
        let patience = self.server.patience();
        let mut quiet_since = Instant::now();
        let answer = loop {
            if let Ok(answer) = timeout_at(quiet_since + patience, &mut answer).await {
                break answer;
            }
            let last_answer = *self.last_answer.lock();
            if last_answer <= quiet_since {
                self.close();
                return Err(fault::at(&self.server.host, silence(patience)));
            }
            quiet_since = last_answer;
        };
        *self.last_answer.lock() = Instant::now();
        answer.map_err(|error| {
            // After a failover, a new connection may reach the new primary.
            if matches!(error.code(), None | Some("READONLY" | "MASTERDOWN")) {
                self.close();
            }
            fault::at(&self.server.host, classify(error))
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}

/// Dropped when the driver's task ends, however it does.
struct Ending {
    turns: Arc<Semaphore>,
    mailroom: Arc<Mailroom>,
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.turns.close();
        // Redis keeps no messages for a subscriber that is away.
        self.mailroom.alert_all();
    }
}
