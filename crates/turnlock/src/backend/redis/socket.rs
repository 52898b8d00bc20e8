//! A socket that is logged in, to any kind of node.

use std::convert::Infallible;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, PushInfo, RedisConnectionInfo, Value};
use tokio::task::AbortHandle;

use super::server::{Address, Server};
use super::{fault, reply};
use crate::backend::{Event, Events, Fault};

/// Dropping it closes it.
pub(super) struct Socket {
    driver: MultiplexedConnection,
    /// The task that owns the stream.
    task: AbortHandle,
    pub(super) events: Events,
}

impl Socket {
    /// Its faults do not say where they arose, except the one that tells `events` of its end.
    pub(super) async fn open(
        server: &Server,
        address: &Address,
        login: &RedisConnectionInfo,
        events: Events,
        on_push: impl Fn(PushInfo) + Send + Sync + 'static,
    ) -> Result<Self, Fault> {
        let stream = server.dial(address, &events).await.map_err(|error| fault::classify(&error.into()))?;
        let on_push = move |push| {
            on_push(push);
            Ok::<_, Infallible>(())
        };
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_push_sender(on_push);
        let logged_in = MultiplexedConnection::new_with_config(login, stream, config).await;
        let (driver, stream) = logged_in.map_err(|error| fault::classify_login(&error))?;
        events.heard();

        let closed =
            fault::at(&server.describe(address), Fault::Unreachable("the connection was closed".into()));
        let listener = events.clone();
        let task = tokio::spawn(async move {
            stream.await;
            listener.send(Event::Disconnected(closed));
        });
        Ok(Self { driver, task: task.abort_handle(), events })
    }

    /// Sends `commands` in one round trip. A command's own error is among the replies.
    pub(super) async fn send_all(
        &self,
        commands: impl IntoIterator<Item = Cmd>,
    ) -> Result<Vec<Value>, Fault> {
        let mut pipeline = Pipeline::with_capacity(3);
        commands.into_iter().for_each(|command| _ = pipeline.add_command(command));
        let replies = self.driver.clone().send_packed_commands(&pipeline, 0, pipeline.len()).await;
        self.events.heard();
        replies.map_err(|error| {
            self.events.end().filter(Fault::is_final).unwrap_or_else(|| fault::classify(&error))
        })
    }

    pub(super) async fn send<const N: usize>(&self, commands: [Cmd; N]) -> Result<[Value; N], Fault> {
        self.send_all(commands).await?.try_into().map_err(|_| fault::not_redis())
    }

    pub(super) async fn ask<T: FromRedisValue>(&self, command: Cmd) -> Result<T, Fault> {
        let [reply] = self.send([command]).await?;
        reply::parse(reply)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.task.abort();
    }
}
