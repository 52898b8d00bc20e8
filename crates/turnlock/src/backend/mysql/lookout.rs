//! Polls for all the waiters of a session that no doorbell covers, a few hundred entries to a statement.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::lanes::Lanes;
use super::row::{self, Pulse, RowKey};
use super::sql;
use crate::backend::Fault;

/// The pause between polls grows from one to the other as the newest wait grows old.
const QUICKEST: Duration = Duration::from_millis(2);
const SLOWEST: Duration = Duration::from_millis(50);

/// The rows that one waiter depends on.
pub(super) struct Concern {
    pub(super) own: RowKey,
    pub(super) blockers: Vec<RowKey>,
}

struct Wait {
    concern: Arc<Concern>,
    since: Instant,
    alarm: oneshot::Sender<Result<(), Fault>>,
}

#[derive(Default)]
pub(super) struct Lookout {
    waits: Mutex<Vec<Wait>>,
    arrival: Notify,
}

impl Lookout {
    /// Returns when it is worth reading the queue: a blocker has gone or expired, or the waiter is evicted.
    pub(super) async fn watch(&self, concern: &Arc<Concern>) -> Result<(), Fault> {
        let (alarm, raised) = oneshot::channel();
        self.waits.lock().push(Wait { concern: concern.clone(), since: Instant::now(), alarm });
        self.arrival.notify_one();
        raised.await.unwrap_or(Err(Fault::Expired))
    }

    /// This session has deleted a row itself, so those behind it need not wait for a poll.
    pub(super) fn announce(&self, gone: &RowKey) {
        for wait in self.waits.lock().extract_if(.., |wait| wait.concern.blockers.contains(gone)) {
            let _ = wait.alarm.send(Ok(()));
        }
    }

    pub(super) async fn run(&self, lanes: &Lanes) {
        loop {
            let newest = self.waits.lock().iter().map(|wait| wait.since).max();
            match newest {
                Some(since) => {
                    drop(timeout((since.elapsed() / 4).min(SLOWEST), self.arrival.notified()).await)
                }
                None => self.arrival.notified().await,
            }
            sleep(QUICKEST).await;
            let started = Instant::now();
            self.poll(lanes).await;
            // However many wait, polling keeps a connection busy for a quarter of the time at most.
            sleep((started.elapsed() * 3).min(Duration::from_secs(1))).await;
        }
    }

    async fn poll(&self, lanes: &Lanes) {
        let (asked, ids) = {
            let mut waits = self.waits.lock();
            waits.retain(|wait| !wait.alarm.is_closed());
            let keys = waits.iter().flat_map(|wait| wait.concern.blockers.iter().chain([&wait.concern.own]));
            let ids: HashSet<_> = keys.map(|key| &key.id).collect();
            (Instant::now(), ids.into_iter().cloned().collect::<Vec<_>>())
        };
        let found = take_pulses(lanes, &ids).await;
        let is_due = |wait: &mut Wait| {
            wait.since < asked && found.as_ref().map_or(true, |found| wait.concern.has_changed(found))
        };
        for wait in self.waits.lock().extract_if(.., is_due) {
            let _ = wait.alarm.send(found.as_ref().map(drop).map_err(Fault::clone));
        }
    }
}

impl Concern {
    fn has_changed(&self, found: &HashMap<RowKey, Pulse>) -> bool {
        found.get(&self.own).is_none_or(|own| own.broken)
            || self.blockers.iter().any(|key| found.get(key).is_none_or(|blocker| blocker.expired))
    }
}

async fn take_pulses(lanes: &Lanes, ids: &[String]) -> Result<HashMap<RowKey, Pulse>, Fault> {
    let mut found = HashMap::new();
    for ids in ids.chunks(sql::CHUNK) {
        let pulses = row::parse::<Pulse>(lanes.run(sql::pulses(ids)).await?)?;
        found.extend(pulses.into_iter().map(|pulse| (pulse.key.clone(), pulse)));
    }
    Ok(found)
}
