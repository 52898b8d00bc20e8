//! Redis and Valkey: each queue is a few keys, changed only by one script on the server's clock.
//!
//! A session has one RESP3 connection, which carries its calls and the messages on its own channel.

mod connection;
mod fault;
mod handshake;
mod keys;
mod mail;
mod place;
mod reply;
mod script;
mod server;
mod session;

use std::sync::Arc;

use async_trait::async_trait;

use super::{Backend, Fault, Session};
use crate::config::Config;
use server::Server;
use session::RedisSession;

struct Redis(Arc<Server>);

pub(super) fn backend(config: &Config) -> Result<Arc<dyn Backend>, Fault> {
    Ok(Arc::new(Redis(Arc::new(Server::new(config)?))))
}

#[async_trait]
impl Backend for Redis {
    async fn open(&self) -> Result<Arc<dyn Session>, Fault> {
        Ok(Arc::new(RedisSession::open(self.0.clone()).await?))
    }
}
