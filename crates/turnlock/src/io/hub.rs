//! Joins the engine to the world: feeds it inputs under a lock, and carries out its effects.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};

use super::clock;
use super::connect::Connector;
use super::connection::OpenConnection;
use super::wakers::Wakers;
use crate::backend::{Backend, Event, Op, Reply, Route, Session};
use crate::config::Config;
use crate::engine::{Effect, Engine, EntryNumber, Failure, Fault, Health, RequestId, SessionId, Time};
use crate::loss::LossReason;
use crate::name::Name;
use crate::recovery::Recovery;
use crate::scheduler::{ConnectionId, Contact, Dial, QueryId, Scheduler, silence};
use crate::sync::Mutex;
use crate::token::Token;
use crate::{per_process, telemetry};

pub(super) type Outcome = Result<Token, Failure>;
pub(super) type Releaser = oneshot::Sender<Result<Health, Fault>>;
pub(super) type LossSignal = watch::Sender<Option<(LossReason, Time)>>;

/// What a client's handles and its I/O thread share.
pub(super) struct Hub {
    pub(super) config: Config,
    pub(super) backend: Arc<dyn Backend>,
    pub(super) runtime: Handle,
    pub(super) state: Mutex<State>,
    pub(super) runner: mpsc::UnboundedSender<Message>,
    pub(super) wakers: Arc<Wakers>,
    pub(super) last_query: AtomicU64,
    /// Becomes true when the I/O thread has done its last work.
    pub(super) finished: watch::Sender<bool>,
    generation: u64,
}

pub(super) struct State {
    pub(super) engine: Engine,
    pub(super) contact: Contact,
    /// When the runner takes its next turn at the latest.
    pub(super) next_turn: Time,
    /// These senders wake their users directly, so none is used or dropped under the mutex or inside the runtime.
    pub(super) waiting: BTreeMap<RequestId, oneshot::Sender<Outcome>>,
    pub(super) loss_signals: BTreeMap<RequestId, LossSignal>,
    /// Whoever awaits an entry's removal.
    pub(super) releasers: BTreeMap<EntryNumber, Releaser>,
    /// The effects that the scheduler has yet to obey, in order.
    orders: Vec<Effect>,
    sessions: BTreeMap<SessionId, Arc<dyn Session>>,
    /// The lease of the latest session.
    pub(super) lease: Duration,
    /// How many requests have lost their lock.
    pub(super) losses: u64,
    /// The latest failure when a lease last ran out under a holder.
    pub(super) cause_of_expiry: Option<Fault>,
    /// Whether an entry was left to expire after the client was closed.
    pub(super) left_entries: bool,
}

/// What other tasks and threads tell the runner.
pub(super) enum Message {
    /// The engine has orders, or a timer that is due before the next turn.
    Turn,
    Query(QueryId, Op, Option<Route>, oneshot::Sender<Result<Reply, Fault>>),
    Cancel(QueryId),
    Event(ConnectionId, Event),
    /// The end of an attempt to connect, which gives the connector back.
    Attempted(Box<(Box<Connector>, Dial, Result<OpenConnection, Fault>)>),
}

/// What is put off until the lock is released: a waker may run anything, even a call to this client.
enum Delivery {
    Outcome(oneshot::Sender<Outcome>, Outcome),
    Loss(Option<LossSignal>, Name, LossReason, Time),
    Removed(Option<Releaser>, Name, Result<Health, Fault>),
    Abandoned(Releaser),
    Recovering(Recovery),
}

impl Hub {
    pub(super) fn new(
        config: Config,
        backend: Arc<dyn Backend>,
        runner: mpsc::UnboundedSender<Message>,
        wakers: Arc<Wakers>,
    ) -> Arc<Self> {
        let state = State {
            engine: Engine::new(config.fairness, config.recovery),
            contact: Contact::default(),
            next_turn: clock::now(),
            waiting: BTreeMap::new(),
            loss_signals: BTreeMap::new(),
            releasers: BTreeMap::new(),
            orders: Vec::new(),
            sessions: BTreeMap::new(),
            lease: config.lease,
            losses: 0,
            cause_of_expiry: None,
            left_entries: false,
        };
        Arc::new(Self {
            config,
            backend,
            runtime: Handle::current(),
            state: Mutex::new(state),
            runner,
            wakers,
            last_query: AtomicU64::new(0),
            finished: watch::Sender::new(false),
            generation: per_process::generation(),
        })
    }

    /// In a forked child there is no I/O thread, and the mutex may be locked for good.
    pub(super) fn is_inherited(&self) -> bool {
        self.generation != per_process::generation()
    }

    pub(super) fn send(&self, message: Message) {
        let _ = self.runner.send(message);
    }

    pub(super) fn begin_session(&self, id: SessionId, session: Arc<dyn Session>) {
        let (lease, mut state) = (session.terms().lease, self.state.lock());
        state.lease = lease;
        state.sessions.insert(id, session);
    }

    pub(super) fn end_session(&self, id: SessionId) {
        let session = self.state.lock().sessions.remove(&id);
        // Not under the mutex, since it may close files.
        drop(session);
    }

    pub(super) fn session(&self, id: SessionId) -> Option<Arc<dyn Session>> {
        self.state.lock().sessions.get(&id).cloned()
    }

    /// How many orders wait for the next turn.
    pub(super) fn count_orders(&self) -> usize {
        self.state.lock().orders.len()
    }

    /// How often the server has answered.
    pub(super) fn answers(&self) -> u64 {
        self.state.lock().contact.answers
    }

    pub(super) fn note_trouble(&self, fault: &Fault) {
        telemetry::call_failed(fault);
        self.state.lock().contact.trouble = Some(fault.clone());
    }

    /// Why nothing came back within `waited`.
    pub(super) fn silence(&self, waited: Duration) -> Fault {
        match &self.state.lock().contact.trouble {
            Some(fault @ (Fault::Unreachable(_) | Fault::Unfit(_))) => fault.clone(),
            _ => silence(&self.config.address(), waited),
        }
    }

    /// Ends the wait of whoever released the entry. The removal goes on.
    pub(super) fn report_late_removal(&self, number: EntryNumber) {
        let releaser = self.state.lock().releasers.remove(&number);
        if let Some(releaser) = releaser {
            let _ = releaser.send(Err(self.silence(self.config.connect_timeout)));
        }
    }

    /// Gives the engine an input. The clock is read under the lock, so the engine's time never goes back.
    pub(super) fn input<T>(&self, apply: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut state = self.state.lock();
        let result = apply(&mut state, clock::now());
        let (had_orders, mut deliveries) = (!state.orders.is_empty(), Vec::new());
        for effect in state.engine.take_effects() {
            if Scheduler::is_order(&effect) {
                state.orders.push(effect.clone());
            }
            deliveries.extend(state.carry_out(effect));
        }
        let sooner = state.engine.next_wake().filter(|wake| *wake < state.next_turn);
        state.next_turn = sooner.unwrap_or(state.next_turn);
        let needs_turn = !had_orders && (sooner.is_some() || !state.orders.is_empty());
        drop(state);
        if needs_turn {
            self.send(Message::Turn);
        }
        deliveries.into_iter().for_each(|delivery| delivery.deliver(&self.wakers));
        result
    }

    /// The same for a turn of the scheduler, which is given the orders that have gathered, and obeys new ones at once.
    pub(super) fn turn<T>(&self, take: impl FnOnce(&mut State, Time, Vec<Effect>) -> (T, Vec<Effect>)) -> T {
        let mut state = self.state.lock();
        let orders = std::mem::take(&mut state.orders);
        let (result, effects) = take(&mut state, clock::now(), orders);
        let deliveries: Vec<_> = effects.into_iter().filter_map(|effect| state.carry_out(effect)).collect();
        drop(state);
        deliveries.into_iter().for_each(|delivery| delivery.deliver(&self.wakers));
        result
    }
}

impl State {
    fn carry_out(&mut self, effect: Effect) -> Option<Delivery> {
        match effect {
            Effect::Grant(id, token) => Some(Delivery::Outcome(self.waiting.remove(&id)?, Ok(token))),
            Effect::Fail(id, why) => Some(Delivery::Outcome(self.waiting.remove(&id)?, Err(why))),
            Effect::Lose(id, name, reason, until) => {
                self.losses += 1;
                if reason == LossReason::Expired {
                    self.cause_of_expiry.clone_from(&self.contact.trouble);
                }
                Some(Delivery::Loss(self.loss_signals.remove(&id), name, reason, until))
            }
            Effect::Removed(number, name, outcome) => {
                Some(Delivery::Removed(self.releasers.remove(&number), name, outcome))
            }
            Effect::Abandon(number) => {
                self.left_entries |= self.engine.is_closed();
                self.releasers.remove(&number).map(Delivery::Abandoned)
            }
            Effect::Recovering(recovery) => Some(Delivery::Recovering(recovery)),
            Effect::WriteEpoch(_)
            | Effect::Purge
            | Effect::Start(_)
            | Effect::Nudge(_)
            | Effect::Heartbeat(..)
            | Effect::Open
            | Effect::Close(_) => None,
        }
    }
}

impl Delivery {
    fn deliver(self, wakers: &Wakers) {
        match self {
            // Nobody listens if the future was dropped, and that drop gives the grant back.
            Self::Outcome(sender, outcome) => wakers.queue(|| drop(sender.send(outcome))),
            Self::Loss(signal, name, reason, until) => {
                if let Some(signal) = signal {
                    signal.send_replace(Some((reason, until)));
                }
                telemetry::lost(&name, reason);
            }
            Self::Removed(releaser, name, outcome) => {
                if outcome == Ok(Health::Gone) {
                    telemetry::lost(&name, LossReason::Removed);
                }
                let _ = releaser.map(|releaser| releaser.send(outcome));
            }
            Self::Abandoned(releaser) => drop(releaser),
            Self::Recovering(recovery) => telemetry::recovering(recovery),
        }
    }
}
