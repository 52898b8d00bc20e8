//! Calls of the script, and the proof that they count: the server is the primary, its replicas have them or its
//! sentinels name it, and its epoch is read after them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use redis::{Cmd, Value, cmd};

use super::connection::{Place, RedisConnection};
use super::replicas::Replicas;
use super::reply::{Answered, NEEDS_WIDE};
use super::request::Request;
use super::script::{GROW, KEEP};
use super::{fault, reply};
use crate::backend::{Event, Fault, Sighting};

/// `WAIT` holds up all that follows it on the connection, releases too.
const LONGEST_WAIT: Duration = Duration::from_millis(300);

/// While replicas or sentinels are missing, a client looks for another primary at most so often.
const LONGEST_STAY: Duration = Duration::from_secs(2);

/// A request may be sent again with the scripts, by itself, and with format 1's keys.
const MOST_REPEATS: usize = 3;

/// The answer to one request. The only errors that are left as values are a cluster's redirections.
pub(super) type Answer = Result<Answered, Fault>;

struct Call {
    /// The indices of the requests that this call of the script carries out.
    chosen: Vec<usize>,
    is_wide: bool,
    /// Whether it follows an `ASK`.
    is_asking: bool,
}

impl Call {
    fn split(&self) -> impl Iterator<Item = Self> {
        self.chosen.iter().map(|&at| Self { chosen: vec![at], ..*self })
    }
}

/// One round trip. With no calls it only reads the epoch.
#[derive(Default)]
struct RoundTrip<'a> {
    requests: &'a [Request<'a>],
    calls: Vec<Call>,
    loads_scripts: bool,
}

struct Returned {
    /// One for each call.
    replies: Vec<Value>,
    /// Why the answers that need proof do not count.
    doubt: Option<Fault>,
    sighting: Option<Arc<Sighting>>,
}

impl RedisConnection {
    /// Answers each request in order, and passes on the messages that come with the answers. An `Err` is the end
    /// of this connection.
    pub(super) async fn run(&self, requests: &[Request<'_>]) -> Result<Vec<Answer>, Fault> {
        let refusal = |request: &Request<'_>| self.refusal_of_adds.clone().filter(|_| request.is_add());
        let mut answers: Vec<_> =
            requests.iter().map(|it| refusal(it).map_or(Ok(Value::Nil.into()), Err)).collect();
        // The sentinels are asked before an epoch is written. Otherwise its wait could start while the old primary
        // still has their majority, and end before that primary's last lease does.
        if let [Request::WriteEpoch(_)] = requests
            && let Some(doubt) = self.doubt_of_sentinels().await
        {
            return Ok(vec![Err(doubt)]);
        }
        let calls = self.share_calls(requests, (0..requests.len()).filter(|&at| answers[at].is_ok()));
        let mut trip = RoundTrip { requests, calls, loads_scripts: false };
        let mut shortfall = None;

        for repeats in 0..=MOST_REPEATS {
            if trip.calls.is_empty() {
                break;
            }
            let may_repeat = repeats < MOST_REPEATS;
            let Returned { replies, doubt, sighting } =
                self.send(&trip).await.map_err(|it| self.locate(it))?;
            for (call, reply) in std::mem::take(&mut trip.calls).into_iter().zip(replies) {
                match (reply::error_code(&reply), call.chosen.len()) {
                    // A new connection may reach the new primary. A shard's that is cut off never hears of its successor.
                    (Some("READONLY" | "MASTERDOWN" | "REDIRECT" | "CLUSTERDOWN"), _) => {
                        return self.to_answer(reply, None).map(|_| answers);
                    }
                    (Some("NOSCRIPT"), _) if may_repeat => {
                        trip.loads_scripts = true;
                        trip.calls.push(call);
                    }
                    // The server refuses a whole call, before it starts, for the sake of one key or of its adds.
                    (Some("NOPERM" | "TRYAGAIN"), 2..) if may_repeat => trip.calls.extend(call.split()),
                    (Some("OOM"), _) if may_repeat => {
                        let (adds, chosen): (Vec<_>, Vec<_>) =
                            call.chosen.iter().partition(|&&at| requests[at].is_add());
                        adds.iter().for_each(|&at| answers[at] = self.to_answer(reply.clone(), None));
                        trip.calls.extend((!chosen.is_empty()).then_some(Call { chosen, ..call }));
                    }
                    (Some(_), _) => {
                        call.chosen.iter().for_each(|&at| answers[at] = self.to_answer(reply.clone(), None))
                    }
                    (None, count) => {
                        let mut chosen = Vec::new();
                        for (&at, answer) in call.chosen.iter().zip(self.unpack(reply, count)?) {
                            chosen.extend((answer == Value::Int(NEEDS_WIDE)).then_some(at));
                            let doubt = doubt.as_ref().filter(|_| requests[at].needs_proof());
                            shortfall = shortfall.or(doubt.filter(|_| self.replicas.required() > 0).cloned());
                            answers[at] =
                                doubt.cloned().map_or_else(|| self.to_answer(answer, sighting.clone()), Err);
                        }
                        trip.calls.extend((!chosen.is_empty()).then_some(Call {
                            chosen,
                            is_wide: true,
                            ..call
                        }));
                    }
                }
            }
        }
        // The replicas may be missing because one of them is the primary by now.
        if let Some(fault) = shortfall {
            self.end_unless_new(&fault);
        }
        self.note_moves(&answers).await?;
        Ok(answers)
    }

    /// Ends a connection whose answers do not count, since another may do better. One that has just been opened stays,
    /// so that releases get through.
    pub(super) fn end_unless_new(&self, doubt: &Fault) {
        let stay =
            if self.place == Place::Shard { Duration::ZERO } else { LONGEST_STAY.min(self.lease() / 12) };
        if self.opened.elapsed() >= stay {
            self.socket.events.send(Event::Disconnected(doubt.clone()));
        }
    }

    /// Reads the epoch. `None` for a shard with no slot to keep one in.
    pub(super) async fn sight(&self) -> Result<Option<Arc<Sighting>>, Fault> {
        Ok(self.send(&RoundTrip::default()).await.map_err(|fault| self.locate(fault))?.sighting)
    }

    /// In a cluster, a call names the keys of one slot.
    fn share_calls(&self, requests: &[Request<'_>], chosen: impl Iterator<Item = usize>) -> Vec<Call> {
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for at in chosen {
            let slot = (self.place == Place::Shard).then(|| requests[at].slot(&self.session.server.keys));
            calls.entry(slot).or_default().push(at);
        }
        let call = |(slot, mut chosen): (Option<u16>, Vec<usize>)| {
            // A call with no name has a single key, which the server would take even if it had yet to arrive.
            let is_asking =
                requests[chosen[0]].name().is_some() && slot.is_some_and(|it| self.is_asked_for(it));
            chosen.sort_by_key(|&at| requests[at].turn());
            Call { is_wide: chosen.iter().any(|&at| requests[at].starts_wide(self.place)), is_asking, chosen }
        };
        calls.into_iter().map(call).collect()
    }

    /// A demoted primary may go on taking writes, and a script cannot see that on every server. So a probe follows
    /// the calls, which count only if the server is still the primary after them. Removals go without, since one that
    /// the primary never sees only makes others wait.
    async fn send(&self, trip: &RoundTrip<'_>) -> Result<Returned, Fault> {
        let sent = || trip.calls.iter().flat_map(|call| &call.chosen).map(|&at| &trip.requests[at]);
        let (only_sights, needs_proof) = (trip.calls.is_empty(), sent().any(Request::needs_proof));
        let required_by_now = || match trip.requests {
            [Request::WriteJob(..)] => self.replicas.required_for_jobs(),
            _ if needs_proof => self.replicas.required(),
            _ => 0,
        };
        let required = required_by_now();
        // A slot may have arrived since the shard last listed its slots.
        if self.home().is_none() && sent().any(Request::needs_epoch) {
            self.read_own_slots().await?;
        }
        let home = self.home().filter(|_| only_sights || sent().any(Request::needs_epoch));
        let only_removes = !only_sights && sent().all(Request::is_removal);
        let survey = (!only_removes).then(|| self.survey());

        let mut commands: Vec<Cmd> =
            if trip.loads_scripts { vec![GROW.load(), KEEP.load()] } else { Vec::new() };
        // Redis writes to its clients in the reverse order of their first pending reply. So with any cheap command ahead of
        // the removal, the next holder hears of its turn before we get our answer.
        let is_hand_off = only_removes && self.has_waited.swap(false, Ordering::Relaxed);
        commands.extend(is_hand_off.then(|| cmd("TIME")));
        let mut places_of_calls = Vec::new();
        for call in &trip.calls {
            let requests: Vec<_> = call.chosen.iter().map(|&at| trip.requests[at]).collect();
            commands.extend(call.is_asking.then(|| cmd("ASKING")));
            places_of_calls.push(commands.len());
            commands.push(self.call(&requests, call.is_wide, required > 0));
        }
        let after_calls = commands.len();
        let wait = (self.lease() / 12).min(LONGEST_WAIT).as_millis();
        commands.extend(only_sights.then(|| cmd("TIME")));
        commands.extend((required > 0).then(|| cmd("WAIT").arg(required).arg(wait).take()));
        let read_epoch = |slot| {
            cmd("ZRANGE").arg(self.session.server.keys.store(slot)).arg(&["[\x1f", "( ", "BYLEX"]).take()
        };
        commands.extend(home.map(read_epoch));
        let before_probe = commands.len();
        commands.extend(survey.iter().flat_map(|survey| survey.probe()));

        let count = commands.len();
        let mut replies = self.socket.send_all(commands).await?;
        if replies.len() != count {
            return Err(fault::not_redis());
        }
        let probed = replies.split_off(before_probe);
        let survey = match survey {
            Some(survey) => Some(self.read_probe(survey, probed).await?),
            None => None,
        };
        let epoch = replies.pop_if(|_| home.is_some());
        let confirmed = replies.pop_if(|_| required > 0).map(reply::parse).transpose()?.unwrap_or(0);
        // The probe may have shown a new replica, which could be promoted without these calls.
        let required = required.max(required_by_now());
        let mut doubt = (confirmed < required).then(|| self.locate(Replicas::shortfall(confirmed, required)));
        let time = replies.split_off(after_calls).pop().map(reply::time).transpose()?;
        let replies: Vec<_> = places_of_calls.iter().map(|&at| std::mem::take(&mut replies[at])).collect();

        // Each call says when it ran. The epoch was read after all of them, so the earliest time is safe for it.
        let time_of = |(call, reply): (&Call, &Value)| match reply.as_sequence()?.get(call.chosen.len())? {
            Value::Int(micros @ 1..) => Some(micros.unsigned_abs()),
            _ => None,
        };
        let now_us = time.or_else(|| trip.calls.iter().zip(&replies).filter_map(time_of).min());
        let sighting = match (survey, home, now_us, epoch) {
            (Some(survey), Some(home), Some(now_us), Some(epoch)) => match reply::error_code(&epoch) {
                Some("MOVED" | "ASK" | "TRYAGAIN") if self.place == Place::Shard => {
                    self.read_own_slots().await.map(|_| None)?
                }
                Some("WRONGTYPE") => Some(self.sighting(&survey, home, now_us, Some(b"")).await?),
                _ => {
                    let members: Vec<Vec<u8>> = reply::parse(epoch)?;
                    Some(self.sighting(&survey, home, now_us, members.first().map(Vec::as_slice)).await?)
                }
            },
            _ => None,
        };
        if needs_proof && doubt.is_none() {
            doubt = self.doubt_of_sentinels().await;
        }
        Ok(Returned { replies, doubt, sighting })
    }

    /// The answers in the script's reply.
    fn unpack(&self, reply: Value, count: usize) -> Result<Vec<Value>, Fault> {
        match reply {
            Value::Array(mut answers) if answers.len() > count => {
                for message in answers.drain(count..).skip(1) {
                    let survey = self.trusts_messages().then(|| self.survey());
                    let event = reply::event(&message, survey.as_deref(), self.session.server.database);
                    event.into_iter().for_each(|event| self.socket.events.send(event));
                }
                Ok(answers)
            }
            _ => Err(self.locate(fault::not_redis())),
        }
    }

    fn to_answer(&self, value: Value, sighting: Option<Arc<Sighting>>) -> Answer {
        match reply::error_code(&value) {
            Some("MOVED" | "ASK") if self.place == Place::Shard => Ok(value.into()),
            Some(_) => reply::parse::<Value>(value).map(Answered::from).map_err(|fault| self.locate(fault)),
            None => Ok(Answered { value, sighting }),
        }
    }

    fn lease(&self) -> Duration {
        self.session.server.config.lease
    }
}
