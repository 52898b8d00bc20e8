//! Prompt wake-ups, through user locks.
//!
//! A client holds a user lock, the bell, for each of its entries, and releases it right after deleting the
//! row. A waiter's listener blocks on that lock with a read of the queue behind it in the same batch, so one
//! reply is both the wake-up and the proof. A bell also rings when its connection dies, and stays silent
//! when somebody else deletes the row: only the read counts.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::connection::Connection;
use super::row::{self, Entry};
use super::settings::Settings;
use super::sql;
use crate::backend::Fault;

/// Each listener takes up a connection.
const LISTENERS: usize = 3;

/// How long a listener blocks before it reads anyway. MySQL counts this in whole seconds.
const ROUND: Duration = Duration::from_secs(1);

pub(super) struct Listeners {
    settings: Arc<Settings>,
    turns: Arc<Semaphore>,
    idle: Mutex<Vec<Connection>>,
}

impl Listeners {
    pub(super) fn new(settings: &Arc<Settings>) -> Arc<Self> {
        let turns = Arc::new(Semaphore::new(LISTENERS));
        Arc::new(Self { settings: settings.clone(), turns, idle: Mutex::default() })
    }

    /// Listens for the bell of the entry `id` as soon as a listener is free, and runs `read` after each round.
    pub(super) fn listen(self: &Arc<Self>, id: &str, read: &str) -> Doorbell {
        let (sender, heard) = mpsc::channel(1);
        let turn = self.turns.clone().try_acquire_owned().ok();
        let listening = turn.is_some();
        let batch = format!("{};{read}", sql::await_bell(id, ROUND));
        // A round is never cut short. That would cost its connection, and leave a thread blocked on the server.
        tokio::spawn(self.clone().serve(turn, batch, sender));
        Doorbell { heard, listening, over: false }
    }

    /// Closes the connections on which nobody listens.
    pub(super) async fn close_idle(&self) {
        let idle = std::mem::take(&mut *self.idle.lock());
        for connection in idle {
            connection.close().await;
        }
    }

    async fn serve(
        self: Arc<Self>,
        turn: Option<OwnedSemaphorePermit>,
        batch: String,
        to: mpsc::Sender<Heard>,
    ) {
        let _turn = match turn {
            Some(turn) => turn,
            None => tokio::select! {
                Ok(turn) = self.turns.clone().acquire_owned() => {
                    let _ = to.send(Heard::Listening).await;
                    turn
                }
                () = to.closed() => return,
            },
        };
        while !to.is_closed() {
            // After a failure the waiter polls, and so learns whether the server itself is gone.
            let Ok((rang, queue)) = self.round(&batch).await else { return };
            if to.send(Heard::Queue(queue)).await.is_err() || rang {
                return;
            }
        }
    }

    async fn round(&self, batch: &str) -> Result<(bool, Vec<Entry>), Fault> {
        let patience = self.settings.call_patience();
        let idle = self.idle.lock().pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => Connection::open(&self.settings, patience.connect).await?,
        };
        let mut rows = connection.run(batch, ROUND + patience.answer).await?.rows.into_iter();
        self.idle.lock().push(connection);
        let timed_out = row::parse::<(Option<i64>, Option<i64>)>(rows.next())?;
        Ok((!matches!(timed_out[..], [(Some(0), _)]), row::parse(rows)?))
    }
}

enum Heard {
    Listening,
    Queue(Vec<Entry>),
}

/// One waiter's ear on one bell.
pub(super) struct Doorbell {
    heard: mpsc::Receiver<Heard>,
    listening: bool,
    over: bool,
}

impl Doorbell {
    /// False until a listener is free, and again once the bell has rung or the listener has failed.
    pub(super) fn is_listening(&self) -> bool {
        self.listening
    }

    /// The queue after the next round, or `None` when [`Self::is_listening`] changes.
    pub(super) async fn next(&mut self) -> Option<Vec<Entry>> {
        if self.over {
            return std::future::pending().await;
        }
        match self.heard.recv().await {
            Some(Heard::Queue(queue)) => return Some(queue),
            Some(Heard::Listening) => self.listening = true,
            None => (self.listening, self.over) = (false, true),
        }
        None
    }
}
