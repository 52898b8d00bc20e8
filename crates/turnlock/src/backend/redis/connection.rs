//! A connection to one primary.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use redis::{PushInfo, PushKind, Value, cmd};
use tokio::time::Instant;

use super::cluster::{Listeners, MOVING, OwnSlots};
use super::keys::SLOTS;
use super::replicas::Replicas;
use super::reply::LATER;
use super::request::Request;
use super::round_trip::Answer;
use super::sentinel::Sentinels;
use super::server::Address;
use super::socket::Socket;
use super::survey::Survey;
use super::{RedisSession, examine, fault, handshake, reply};
use crate::backend::{
    CallFault, Connection, Events, Fault, Health, Op, Own, Renewed, Reply, Route, Snapshot, Update, Waking,
    Watch, WatchFuture, findings,
};
use crate::sync::Mutex;

/// How many of a cluster's slots one tidying picks at random. Each shard sweeps those that it has.
const SLOTS_PER_SWEEP: usize = 48;

/// How long a view is good for if it was read with no subscription.
const POLL: Duration = Duration::from_millis(128);

/// What kind of deployment a server is a part of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Alone,
    UnderSentinels,
    /// Any node of a cluster, which is only asked for the others.
    Seed,
    /// The primary of some of a cluster's slots.
    Shard,
}

pub(super) struct RedisConnection {
    pub(super) session: RedisSession,
    pub(super) socket: Socket,
    pub(super) address: Address,
    pub(super) place: Place,
    pub(super) route: Route,
    pub(super) replicas: Replicas,
    pub(super) opened: Instant,
    /// When the server's slots and settings were last read.
    refreshed: Mutex<Instant>,
    /// Why every add is refused. A client that only looks, as for `status`, may connect without the rights that a lock
    /// needs.
    pub(super) refusal_of_adds: Option<Fault>,
    /// The commands that a lock can do without, and that the account may not run.
    pub(super) barred: Vec<String>,
    pub(super) sentinels: Option<Sentinels>,
    pub(super) survey: Arc<Mutex<Arc<Survey>>>,
    /// The slot whose store has the epoch.
    home: Mutex<Option<u16>>,
    slots: Mutex<Arc<OwnSlots>>,
    is_subscribed: AtomicBool,
    /// Whether an entry has had to wait since the last removal, so that the next is likely to be a hand-off.
    pub(super) has_waited: AtomicBool,
    /// Only for a shard, which sends its messages over a second socket.
    pub(super) listeners: Listeners,
}

impl RedisConnection {
    /// A plain URL does not say whether it names a cluster, so the handshake may turn [`Place::Alone`] into
    /// [`Place::Seed`].
    pub(super) async fn open(
        session: RedisSession,
        address: Address,
        (place, replicas): (Place, Replicas),
        events: Events,
        is_first: bool,
    ) -> Result<Self, Fault> {
        let server = session.server.clone();
        let (listener, survey, database) =
            (events.clone(), Arc::<Mutex<Arc<Survey>>>::default(), server.database);
        let trusted = trusts_messages(place, &replicas).then(|| survey.clone());
        let on_push = move |push: PushInfo| {
            if let (PushKind::Message, [_channel, message]) = (push.kind, &push.data[..]) {
                let survey = trusted.as_ref().map(|survey| survey.lock().clone());
                reply::event(message, survey.as_deref(), database)
                    .into_iter()
                    .for_each(|event| listener.send(event));
            }
        };
        let locate = |fault| fault::at(&server.describe(&address), fault);
        let mut connection = Self {
            socket: Socket::open(&server, &address, &server.login, events, on_push).await.map_err(locate)?,
            session,
            address: address.clone(),
            place,
            route: Route::MAIN,
            replicas,
            opened: Instant::now(),
            refreshed: Mutex::new(Instant::now()),
            refusal_of_adds: None,
            barred: Vec::new(),
            sentinels: None,
            survey,
            home: Mutex::new((place != Place::Shard).then_some(0)),
            slots: Mutex::default(),
            is_subscribed: AtomicBool::new(false),
            has_waited: AtomicBool::new(false),
            listeners: Listeners::default(),
        };
        handshake::perform(&mut connection, is_first).await.map_err(locate)?;
        Ok(connection)
    }

    /// Redis 8 refuses this when it is out of memory. Waiters then poll, until a later try succeeds.
    pub(super) async fn subscribe(&self) -> Result<(), Fault> {
        if matches!(self.place, Place::Seed | Place::Shard) {
            return Ok(());
        }
        match self.socket.send([cmd("SUBSCRIBE").arg(&self.session.channel).take()]).await? {
            [Value::ServerError(error)] if error.code() == "OOM" => {}
            [reply] => {
                reply::parse::<Value>(reply)?;
                self.is_subscribed.store(true, Ordering::Relaxed);
            }
        }
        Ok(())
    }

    pub(super) fn trusts_messages(&self) -> bool {
        trusts_messages(self.place, &self.replicas)
    }

    pub(super) fn is_barred(&self, command: &str) -> bool {
        self.barred.iter().any(|barred| barred == command)
    }

    pub(super) fn home(&self) -> Option<u16> {
        *self.home.lock()
    }

    /// A shard's primary lists its slots and its replicas itself, those that are down too.
    pub(super) async fn read_own_slots(&self) -> Result<Arc<OwnSlots>, Fault> {
        if self.place != Place::Shard {
            return Ok(Arc::default());
        }
        let nodes: String = self.socket.ask(cmd("CLUSTER").arg("NODES").take()).await?;
        self.replicas.note_listed(&nodes);
        let (slots, only_slot) = (Arc::new(OwnSlots::of(&nodes)), self.session.server.keys.only_slot());
        *self.home.lock() = only_slot.map_or_else(|| slots.home(), |only| slots.has(only).then_some(only));
        *self.slots.lock() = slots.clone();
        Ok(slots)
    }

    /// Raises the default number of replicas to those that are connected.
    pub(super) async fn count_replicas(&self) -> Result<(), Fault> {
        if self.replicas.is_counted() && !self.is_barred("role") {
            let role: Vec<Value> = self.socket.ask(cmd("ROLE")).await?;
            self.replicas.note_connected(role.get(2).and_then(Value::as_sequence).map_or(0, <[_]>::len));
        }
        Ok(())
    }

    /// `was_subscribed` is as of the sending of `op`.
    fn reply_to(&self, op: &Op, answer: Answer, was_subscribed: bool) -> Result<Reply, Fault> {
        if let Some(route) = self.redirection(&answer) {
            return route.map(Reply::Moved);
        }
        let mut reply = reply::to_op(op, answer?).map_err(|fault| self.locate(fault))?;
        // A waiter polls if it may miss a message, as when the server refuses the subscription.
        if let Reply::Queue(Snapshot { good_for: Some(time), .. }) | Reply::Unchanged { good_for: Some(time) } =
            &mut reply
            && !was_subscribed
            && !op.waiter().is_some_and(|own| self.is_listening(own))
        {
            *time = POLL.min(self.session.server.config.lease / 8).min(*time);
        }
        Ok(reply)
    }

    fn renewed(&self, answers: Vec<Answer>) -> Renewed {
        let mut renewed = Renewed::default();
        for (at, answer) in answers.into_iter().enumerate() {
            let redirection = self.redirection(&answer);
            renewed.moved.extend(redirection.iter().flatten().map(|&route| (at, route)));
            let moving = || self.locate(Fault::Unreachable(MOVING.into()));
            let answer = if redirection.is_some() { Err(moving()) } else { answer };
            let sighting = answer.as_ref().ok().and_then(|answered| answered.sighting.clone());
            let is_new =
                |sighting: &Arc<_>| !renewed.sightings.iter().any(|other| Arc::ptr_eq(other, sighting));
            let sighting = sighting.filter(is_new);
            renewed.sightings.extend(sighting);
            let health = answer.and_then(|answered| reply::health(&answered.value));
            renewed.healths.push(*health.as_ref().unwrap_or(&Health::Unrenewed));
            renewed.trouble = health.err().or(renewed.trouble);
        }
        renewed
    }

    async fn apply_without_script(&self, op: &Op) -> Result<Reply, Fault> {
        let reply = match op {
            Op::Names { prefix } => self.names(prefix).await.map(Reply::Names),
            Op::Examine => examine::checks(self).await.map(findings::reply),
            Op::Publish(updates) => return self.publish(updates).await,
            Op::Tidy => return self.tidy().await,
            // A client tidies when it connects, but on a cluster this is all that its shards are asked then.
            Op::ReadEpochs if self.place == Place::Shard => {
                let (_, sighting) = tokio::join!(self.sweep(), self.sight());
                return Ok(Reply::Epochs(sighting?.into_iter().collect()));
            }
            Op::ReadEpochs => return Ok(Reply::Epochs(self.sight().await?.into_iter().collect())),
            _ => Err(fault::foreign_key()),
        };
        reply.map_err(|fault| self.locate(fault))
    }

    async fn publish(&self, updates: &[Update]) -> Result<Reply, Fault> {
        for answer in self.run(&Vec::from_iter(updates.iter().map(Request::Publish))).await? {
            if self.redirection(&answer).is_some() {
                return Err(self.locate(Fault::Unreachable(MOVING.into())));
            }
            answer?;
        }
        Ok(Reply::Done)
    }

    /// Sweeps the store, and catches up with changes to the server's settings.
    async fn tidy(&self) -> Result<Reply, Fault> {
        if self.refusal_of_adds.is_none() && !self.is_subscribed.load(Ordering::Relaxed) {
            self.subscribe().await.map_err(|fault| self.locate(fault))?;
        }
        // Not just after connecting, when a client may be in a hurry, and not for each step of a long sweep.
        if self.refreshed.lock().elapsed() > Duration::from_secs(1) {
            *self.refreshed.lock() = Instant::now();
            self.sentinels.iter().for_each(Sentinels::refresh);
            self.listeners.close();
            tokio::try_join!(self.read_own_slots(), self.take_survey(false))
                .map_err(|fault| self.locate(fault))?;
        }
        let (has_more, sighting) = tokio::join!(self.sweep(), self.sight());
        Ok(if has_more? { Reply::Later } else { Reply::Epochs(sighting?.into_iter().collect()) })
    }

    /// Clears a part of the stores of what dead clients left. Returns whether there is more.
    async fn sweep(&self) -> Result<bool, Fault> {
        let (own, is_spread) = (self.slots.lock().clone(), self.session.server.keys.only_slot().is_none());
        let random = (0..SLOTS_PER_SWEEP).map(|_| fastrand::u16(..SLOTS));
        let mut slots: Vec<_> =
            random.filter(|slot| is_spread && own.has(*slot)).chain(self.home()).collect();
        slots.retain(|_| self.session.server.config.creates);
        let sweeps: Vec<_> = slots.into_iter().map(Request::Sweep).collect();
        Ok(self.run(&sweeps).await?.iter().flatten().any(|answered| answered.value == Value::Int(LATER)))
    }

    pub(super) fn locate(&self, fault: Fault) -> Fault {
        fault::at(&self.session.server.describe(&self.address), fault)
    }
}

/// Whether a view that comes in a message may be a grant. Not where replicas or sentinels must confirm each grant,
/// since nobody has asked them about that view.
fn trusts_messages(place: Place, replicas: &Replicas) -> bool {
    place == Place::Alone && replicas.required() == 0
}

#[async_trait]
impl Connection for RedisConnection {
    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, Fault>>, CallFault> {
        if self.place == Place::Shard {
            batch.iter().for_each(|op| self.note_listening(op));
        }
        let was_subscribed = self.is_subscribed.load(Ordering::Relaxed);
        let requests: Vec<_> = batch.iter().filter_map(Request::of).collect();
        let mut answers = self.run(&requests).await.map_err(CallFault::Disconnected)?.into_iter();
        let mut replies = Vec::with_capacity(batch.len());
        for op in batch {
            replies.push(match Request::of(op).and_then(|_| answers.next()) {
                Some(answer) => self.reply_to(op, answer, was_subscribed),
                None => self.apply_without_script(op).await,
            });
        }
        Ok(replies)
    }

    async fn renew(&self, entries: &[Arc<Own>]) -> Result<Renewed, CallFault> {
        // The replicas are counted in the same round trip. The heartbeat's own answer says if the connection is good.
        if entries.is_empty() {
            let (_, sighting) = tokio::join!(biased; self.count_replicas(), self.sight());
            let sightings = sighting.map_err(CallFault::Disconnected)?.into_iter().collect();
            return Ok(Renewed { sightings, ..Renewed::default() });
        }
        let requests: Vec<_> = entries.iter().map(|own| Request::Renew(own)).collect();
        let (_, answers) = tokio::join!(biased; self.count_replicas(), self.run(&requests));
        let answers = answers.map_err(CallFault::Disconnected)?;
        match answers.first() {
            // The server's trouble, and no one entry's. The scheduler then tries again soon.
            Some(Err(fault)) if !fault.is_final() && answers.iter().all(Result::is_err) => {
                Err(CallFault::Rejected(fault.clone()))
            }
            _ => Ok(self.renewed(answers)),
        }
    }

    fn waking(&self, _own: &Own) -> Waking {
        Waking::Push
    }

    fn watch(self: Arc<Self>, own: &Arc<Own>, _watch: &Watch) -> Option<WatchFuture> {
        self.has_waited.store(true, Ordering::Relaxed);
        (self.place == Place::Shard).then(|| self.listen(own))
    }

    async fn close(&self) {}
}
