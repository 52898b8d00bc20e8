//! One open connection, and the calls that are under way on it.

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, poll};
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep_until, timeout};

use super::clock;
use crate::backend::{
    CallFault, Connection, Event, Events, Op, Own, Room, Routes, Session, Waking, WatchFuture,
};
use crate::engine::{Fault, SessionId, Time, Watch};
use crate::scheduler::{
    Answer, Call, CallId, Connected, ConnectionId, ConnectionReport, bad_answer, silence,
};

/// A session that is not closed expires, so its goodbye is worth only a short wait.
const GOODBYE: Duration = Duration::from_secs(1);

/// Dropping it ends the connection and its calls.
pub(super) struct OpenConnection {
    pub(super) id: ConnectionId,
    pub(super) session: Arc<dyn Session>,
    /// `None` until the engine has taken a new session on.
    pub(super) session_id: Option<SessionId>,
    pub(super) handshake: Duration,
    pub(super) lease_began: Time,
    connection: Arc<dyn Connection>,
    events: Events,
    calls: FuturesUnordered<BoxFuture<'static, (CallId, Result<Answer, CallFault>)>>,
}

impl OpenConnection {
    /// The attempt that has just opened it `began` then.
    pub(super) fn new(
        id: ConnectionId,
        session: Arc<dyn Session>,
        connection: Arc<dyn Connection>,
        events: Events,
        began: Time,
    ) -> Self {
        Self {
            id,
            session,
            session_id: None,
            handshake: clock::now().since(began),
            lease_began: began,
            connection,
            events,
            calls: FuturesUnordered::new(),
        }
    }

    /// What the scheduler needs to know of it.
    pub(super) fn describe(&self, routes: Option<Arc<dyn Routes>>) -> Connected {
        Connected {
            id: self.id,
            terms: self.session.terms(),
            routes,
            lease_began: self.lease_began,
            handshake: self.handshake,
        }
    }

    /// The call begins at the next [`OpenConnection::poll`], after those that were started before it.
    pub(super) fn start(&mut self, id: CallId, call: Call) {
        let connection = self.connection.clone();
        self.calls.push(Box::pin(async move {
            let mut call = pin!(carry_out(connection, call));
            // If tokio's budget for the task held a batch up before it was sent, a later one could overtake it.
            match poll!(unconstrained(&mut call)) {
                Poll::Ready(answer) => (id, answer),
                Poll::Pending => (id, call.await),
            }
        }));
    }

    /// Reports what has happened. Answers come before the end of the connection, which would fail their calls.
    pub(super) fn poll(&mut self, context: &mut Context<'_>, mut report: impl FnMut(ConnectionReport)) {
        while let Poll::Ready(Some((call, answer))) = self.calls.poll_next_unpin(context) {
            self.events.heard();
            report(ConnectionReport::Answered(call, answer));
        }
        if let Some(fault) = self.events.end() {
            report(ConnectionReport::Event(Event::Disconnected(fault)));
        }
    }

    /// Makes a call before the scheduler has the connection. It ends the connection if that fails, or if `server`
    /// says nothing for `patience`.
    pub(super) async fn call_now(&mut self, call: Call, patience: Duration, server: &str) -> Option<Answer> {
        let (mut call, mut quiet_since) = (pin!(carry_out(self.connection.clone(), call)), Instant::now());
        let answer = loop {
            tokio::select! {
                biased;
                answer = &mut call => break answer,
                _ = self.events.ended() => return None,
                () = sleep_until(quiet_since + patience) => {}
            }
            if self.events.last_heard() <= quiet_since {
                self.end(silence(server, patience));
                return None;
            }
            quiet_since = self.events.last_heard();
        };
        self.events.heard();
        if let Err(CallFault::Disconnected(fault)) = &answer {
            self.end(fault.clone());
        }
        answer.ok()
    }

    pub(super) fn watch(&self, own: &Arc<Own>, watch: &Watch) -> Option<WatchFuture> {
        self.connection.clone().watch(own, watch)
    }

    /// When the server last said anything.
    pub(super) fn last_heard(&self) -> Instant {
        self.events.last_heard()
    }

    /// Tells the backend's own tasks that the connection is over, unless they know.
    pub(super) fn end(&self, fault: Fault) {
        self.events.send(Event::Disconnected(fault));
    }

    /// Says goodbye. Calls go on meanwhile, since one that was dropped would leave the connection unfit to say it.
    pub(super) async fn close(mut self) {
        if self.events.end().is_some() {
            return;
        }
        let calls = async {
            while self.calls.next().await.is_some() {}
            pending().await
        };
        tokio::select! {
            biased;
            _ = timeout(GOODBYE, guarded(self.connection.close())) => {}
            () = calls => {}
        }
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.end(Fault::Expired);
    }
}

/// `None` if a driver has panicked, which must cost no more than its connection.
pub(super) fn guarded<T>(call: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
    AssertUnwindSafe(call).catch_unwind().map(Result::ok)
}

async fn carry_out(connection: Arc<dyn Connection>, call: Call) -> Result<Answer, CallFault> {
    let answer = guarded(translate(&*connection, call)).await;
    answer.unwrap_or_else(|| Err(CallFault::Disconnected(bad_answer())))
}

async fn translate(connection: &dyn Connection, call: Call) -> Result<Answer, CallFault> {
    match call {
        Call::Apply(batch) => {
            let replies = connection.apply(&batch).await?;
            let waking = |op: &Op| op.waiter().map_or(Waking::Poll, |own| connection.waking(own));
            Ok(Answer::Applied(replies, batch.iter().map(waking).collect()))
        }
        Call::Renew(entries) => connection.renew(&entries).await.map(Answer::Renewed),
        Call::Room(inspections) => {
            let (room, mut queues) = (connection.room().await?, Vec::new());
            for inspection in inspections.into_iter().filter(|_| !matches!(room, Room::Enough { .. })) {
                let reply = connection.apply(&[inspection]).await?.pop();
                queues.push(reply.and_then(|reply| reply.ok()?.entries()).unwrap_or_default());
            }
            Ok(Answer::Room(room, queues))
        }
    }
}
