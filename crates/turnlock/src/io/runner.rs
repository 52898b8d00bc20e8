//! The one task that talks to the server. It tells the scheduler what has happened, and does what that says.
//!
//! It decides nothing. It polls calls and watches itself, so that no other task stands between a request and the
//! backend. Only attempts to connect, goodbyes and purges are spawned.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, Sleep, sleep};
use uuid::Uuid;

use super::clock;
use super::connect::Connector;
use super::connection::OpenConnection;
use super::hub::{Hub, Message};
use super::linger::Linger;
use super::spin::{Spin, WorkSource};
use super::watches::Watches;
use crate::backend::{Event, Op, Record, Reply, Route, Sightings};
use crate::engine::{Fault, SessionId, Time};
use crate::mode::Mode;
use crate::scheduler::{
    Action, Answer, Call, ConnectionId, ConnectionReport, Dial, QueryId, Report, Scheduler, Settings,
};
use crate::telemetry;

/// tokio's timers stand still while the machine sleeps, so none is trusted for longer than this.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub(super) struct Runner {
    hub: Arc<Hub>,
    scheduler: Scheduler,
    messages: mpsc::UnboundedReceiver<Message>,
    /// What has happened since the last turn.
    reports: Vec<Report>,
    /// Whether somebody has asked for a turn, with nothing to report.
    is_turn_due: bool,
    timer: Pin<Box<Sleep>>,
    /// What the timer is set to. `None` once it has fired.
    armed: Option<Time>,
    connections: BTreeMap<ConnectionId, OpenConnection>,
    /// A route's connector is away while it makes an attempt.
    connectors: BTreeMap<Route, Box<Connector>>,
    watches: Watches,
    spin: Spin,
    linger: Linger,
    queries: HashMap<QueryId, oneshot::Sender<Result<Reply, Fault>>>,
    goodbyes: JoinSet<()>,
    purge: Option<AbortHandle>,
    has_ended: bool,
}

impl Runner {
    /// Opens the first session. Also gives the epochs, if connecting brought them.
    pub(super) async fn open(
        hub: &Arc<Hub>,
        messages: mpsc::UnboundedReceiver<Message>,
    ) -> Result<(Self, Option<Sightings>), Fault> {
        let (config, limits) = (&hub.config, hub.backend.limits());
        let scheduler = Scheduler::new(Settings {
            limits,
            connect_timeout: config.connect_timeout,
            server: config.address(),
            tidies: config.creates,
            publishes: true,
            // This looks the user's name up, which may be slow. No lease is running yet.
            record: Record::new(Mode::Exclusive, "".into(), config.lease),
            first_entry_id: Uuid::new_v4().as_u128(),
            without: None,
        });
        let mut connector = Box::new(Connector::new(config, limits));
        let (connection, sightings) = connector.open_first(hub).await?;
        let mut runner = Self {
            hub: hub.clone(),
            scheduler,
            messages,
            reports: Vec::new(),
            is_turn_due: false,
            timer: Box::pin(sleep(Duration::ZERO)),
            armed: None,
            connections: BTreeMap::new(),
            connectors: BTreeMap::from([(Route::MAIN, connector)]),
            watches: Watches::default(),
            spin: Spin::new(config.spin),
            linger: Linger::new(config.spin, Instant::now().into_std()),
            queries: HashMap::new(),
            goodbyes: JoinSet::new(),
            purge: None,
            has_ended: false,
        };
        runner.take_attempt(None, Route::MAIN, Ok(connection));
        runner.turn();
        Ok((runner, sightings))
    }

    /// Ends when the client is closed, and its sessions with it.
    pub(super) async fn run(mut self) {
        poll_fn(|context| self.poll(context)).await;
        let goodbyes = std::mem::take(&mut self.goodbyes);
        drop(self);
        goodbyes.join_all().await;
    }

    /// Takes one turn at most, so that sockets and users' wakers have theirs in between.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.spin.is_under_way() {
            let last_heard = self.connections.values().map(OpenConnection::last_heard).max();
            self.spin.pass_time(Instant::now().into_std(), last_heard.map(Instant::into_std));
        }
        let has_work = self.gather(context);
        if has_work {
            self.turn();
            // This also begins the calls that the turn has started.
            if self.gather(context) {
                context.waker().wake_by_ref();
            }
        }
        let (is_spinning, is_lingering) = (self.spin.is_under_way(), self.linger.is_waiting());
        // Other threads go first, unless a turn has just left a call to be written or a user to be woken.
        if is_lingering || (is_spinning && !has_work) {
            std::thread::yield_now();
        }
        // Both waits are too short for a timer. So have the runtime read its sockets, and poll this task again.
        if is_lingering || is_spinning {
            let _ = pin!(tokio::task::yield_now()).poll(context);
        }
        if self.has_ended { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// What comes in.
impl Runner {
    /// Collects what has happened. Returns whether a turn is due.
    fn gather(&mut self, context: &mut Context<'_>) -> bool {
        let mut answers = Vec::new();
        for (&id, connection) in &mut self.connections {
            connection.poll(context, |report| answers.push(Report::On(id, report)));
        }
        // Pushes are reported first. One that arrived before an answer would otherwise pass for the newer view.
        while let Some(message) = self.next_message(context) {
            self.take(message);
        }
        self.reports.append(&mut answers);
        self.watches.poll(context, &mut self.reports);
        // tokio reads its sockets before it fires a timer. So up to then, what has not been heard has not arrived.
        if let Some(as_of) = self.armed.take_if(|_| self.timer.as_mut().poll(context).is_ready()) {
            let now = clock::now();
            self.reports.extend(self.connections.iter().map(|(&id, connection)| {
                let last = Time(now.0.saturating_sub(connection.last_heard().elapsed()));
                Report::On(id, ConnectionReport::Heard { last, as_of })
            }));
        }
        // A turn takes all orders, and the next caller then sends another `Message::Turn`, which costs it a system call.
        // So awaited callers share one turn.
        let is_asked_for = if self.linger.is_waiting() {
            self.linger.would_end(Instant::now().into_std(), self.hub.count_orders())
        } else {
            self.is_turn_due
        };
        is_asked_for || self.armed.is_none() || !self.reports.is_empty()
    }

    /// Unlike `poll_recv` alone, it leaves none behind when the task has used up tokio's budget.
    fn next_message(&mut self, context: &mut Context<'_>) -> Option<Message> {
        self.messages.try_recv().ok().or_else(|| match self.messages.poll_recv(context) {
            Poll::Ready(message) => message,
            Poll::Pending => None,
        })
    }

    fn take(&mut self, message: Message) {
        match message {
            // Polling a connection finds its end, after the answers that came before that.
            Message::Turn | Message::Event(_, Event::Disconnected(_)) => self.is_turn_due = true,
            Message::Query(id, op, route, caller) => {
                self.queries.insert(id, caller);
                self.reports.push(Report::Query(id, op, route));
            }
            Message::Cancel(id) => self.reports.extend(self.queries.remove(&id).map(|_| Report::Cancel(id))),
            Message::Event(id, event) => self.reports.push(Report::On(id, ConnectionReport::Event(event))),
            Message::Attempted(attempted) => {
                let (connector, Dial { session, route, .. }, outcome) = *attempted;
                self.connectors.insert(route, connector);
                self.take_attempt(session.map(|(id, _)| id), route, outcome);
            }
        }
    }

    fn take_attempt(
        &mut self,
        session: Option<SessionId>,
        route: Route,
        outcome: Result<OpenConnection, Fault>,
    ) {
        let outcome = outcome.map(|mut connection| {
            connection.session_id = session;
            let connected = connection.describe(self.hub.backend.routes());
            self.connections.insert(connection.id, connection);
            connected
        });
        self.reports.push(Report::Attempted(session, route, outcome));
    }
}

/// What goes out.
impl Runner {
    fn turn(&mut self) {
        self.is_turn_due = false;
        let (began, answered) = (Instant::now().into_std(), self.reports.iter().map(answered_ops).sum());
        let (actions, sleep) = self.hub.turn(|state, now, orders| {
            self.scheduler.callers = self.linger.callers(began, answered, orders.len());
            let reports = self.reports.drain(..);
            let outcome = self.scheduler.turn(&mut state.engine, &mut state.contact, now, reports, &orders);
            self.has_ended = state.engine.is_closed() && !self.scheduler.has_sessions();
            let wakes = [state.engine.next_wake(), self.scheduler.next_wake()];
            let wake = wakes.into_iter().flatten().fold(now + LONGEST_SLEEP, Time::min);
            // Moving the timer later would cost more than a needless turn.
            let is_sooner = self.armed.is_none_or(|armed| wake < armed);
            state.next_turn = self.armed.map_or(wake, |armed| armed.min(wake));
            self.armed = Some(state.next_turn);
            ((outcome.actions, is_sooner.then(|| wake.since(now))), outcome.effects)
        });
        if let Some(sleep) = sleep {
            self.timer.as_mut().reset(Instant::now() + sleep);
        }
        // An answer shows that spinning has paid off, even if no work follows it.
        let source = actions.iter().rev().find_map(next_source);
        if source.is_some() || answered > 0 {
            self.spin.expect(source, Instant::now().into_std());
        }
        if actions.iter().any(|action| matches!(action, Action::Call(.., Call::Apply(_)))) {
            self.linger.note_batch(began);
        }
        for action in actions {
            self.carry_out(action);
        }
    }

    /// `None` if the action is about a connection or a query that is gone.
    fn carry_out(&mut self, action: Action) -> Option<()> {
        match action {
            Action::Call(connection, id, call) => self.connections.get_mut(&connection)?.start(id, call),
            Action::Watch(connection, number, own, watch) => {
                self.watches.start(number, self.connections.get(&connection)?.watch(&own, &watch)?);
            }
            Action::Unwatch(number) => self.watches.stop(number),
            Action::Connect(dial) => self.connect(dial),
            Action::Close(connection) => {
                let connection = self.connections.remove(&connection)?;
                self.close(connection);
            }
            Action::Disconnect(connection, fault) => self.connections.remove(&connection)?.end(fault),
            Action::BeginSession(id, connection) => {
                let connection = self.connections.get_mut(&connection)?;
                connection.session_id = Some(id);
                self.hub.begin_session(id, connection.session.clone());
            }
            Action::EndSession(id) => {
                self.hub.end_session(id);
                let ended = self.connections.extract_if(.., |_, it| it.session_id == Some(id));
                ended.collect::<Vec<_>>().into_iter().for_each(|(_, connection)| self.close(connection));
            }
            Action::Reply(id, reply) => drop(self.queries.remove(&id)?.send(reply)),
            Action::RemovalIsLate(number) => self.hub.report_late_removal(number),
            Action::Purge => {
                let purge = tokio::spawn(self.hub.clone().purge());
                self.purge.replace(purge.abort_handle())?.abort();
            }
            Action::Forget(own) => drop(own),
            Action::Resting => {}
            Action::Failed(fault) => telemetry::call_failed(&fault),
            Action::Reconnected => telemetry::reconnected(self.hub.config.address()),
        }
        Some(())
    }

    fn connect(&mut self, dial: Dial) {
        let hub = self.hub.clone();
        let new = || Box::new(Connector::new(&hub.config, hub.backend.limits()));
        let mut connector = self.connectors.remove(&dial.route).unwrap_or_else(new);
        let session = dial.session.and_then(|(id, _)| hub.session(id));
        tokio::spawn(async move {
            let outcome = connector.reconnect(&hub, session, &dial).await;
            hub.send(Message::Attempted(Box::new((connector, dial, outcome))));
        });
    }

    fn close(&mut self, connection: OpenConnection) {
        while self.goodbyes.try_join_next().is_some() {}
        self.goodbyes.spawn(connection.close());
    }
}

fn answered_ops(report: &Report) -> usize {
    match report {
        Report::On(_, ConnectionReport::Answered(_, Ok(Answer::Applied(replies, _)))) => replies.len(),
        _ => 0,
    }
}

/// What is likely to bring the next piece of work soon after `action`.
fn next_source(action: &Action) -> Option<WorkSource> {
    match action {
        Action::Call(.., Call::Apply(batch)) => match batch.last()? {
            Op::Add { .. } => Some(WorkSource::Add),
            Op::Read { .. } | Op::Remove { .. } => Some(WorkSource::OtherCall),
            _ => None,
        },
        Action::Resting | Action::Forget(_) => Some(WorkSource::Caller),
        _ => None,
    }
}
