//! The connections that do a session's work, opened only as its load needs them.
//!
//! An entry's bell is a user lock, which belongs to one connection. So this is not a pool of equals: each
//! lane has its own queue of calls, and a removal goes down the lane that its add took.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use mysql_async::Row;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, timeout};

use super::connection::{Answer, Connection};
use super::settings::{Patience, Settings};
use super::{fault, sql};
use crate::backend::{EntryId, Fault};
use crate::name::Name;

/// With the heartbeat's lane and the doorbell's three listeners, a session has eight connections at most.
const WORK_LANES: usize = 4;

/// A poll or a sweep may overlap with a request. That alone opens no further connection.
const CALLS_BEFORE_SPILLING: usize = 2;

/// MariaDB searches a connection's user locks one by one, at every statement. Later entries get no bell.
const BELLS_PER_LANE: usize = 256;

/// What a batch does about an entry's bell.
#[derive(Clone, Copy)]
pub(super) enum Bell {
    Untouched,
    /// Before the batch, so that whoever sees the entry finds its bell held.
    Hold(EntryId),
    /// After the batch, so that whoever wakes finds the entry gone.
    Ring(EntryId),
}

pub(super) struct Lanes {
    work: [Arc<Lane>; WORK_LANES],
    heartbeat: Arc<Lane>,
}

impl Lanes {
    pub(super) fn new(settings: &Arc<Settings>) -> Self {
        Self { work: std::array::from_fn(|_| Lane::new(settings)), heartbeat: Lane::new(settings) }
    }

    /// The lane that has an add of `name`, so that entries join in the order of asking, or else a removal of
    /// it. Failing that, the first with room, or else the least busy.
    pub(super) fn pick(&self, name: Option<&Name>) -> &Arc<Lane> {
        self.work.iter().min_by_key(|lane| lane.calls.lock().rank(name)).unwrap_or(&self.work[0])
    }

    pub(super) async fn run(&self, batch: String) -> Result<Vec<Row>, Fault> {
        Ok(self.pick(None).run(None, batch, Bell::Untouched).await?.rows)
    }

    /// Borrows the first lane if that is soon free and the heartbeat is `short`, to save a connection.
    pub(super) async fn run_heartbeat(&self, batch: String, short: bool) -> Result<Vec<Row>, Fault> {
        let (first, settings) = (&self.work[0], &self.heartbeat.settings);
        let borrowed = match short {
            true => timeout(settings.lease / 24, first.state.clone().lock_owned()).await.ok(),
            false => None,
        };
        let state = match borrowed {
            Some(state) => state,
            None => self.heartbeat.state.clone().lock_owned().await,
        };
        Ok(detach(state, batch, Bell::Untouched, settings.heartbeat_patience()).await?.rows)
    }

    /// Rings the bells of entries that are no longer `wanted`. Of the connections that were not used since
    /// the last call, pings those that hold bells and closes the others.
    pub(super) async fn tidy(&self, wanted: impl Fn(EntryId) -> bool) {
        for lane in self.all() {
            let Ok(mut state) = lane.state.clone().try_lock_owned() else { continue };
            let mut chores: Vec<_> = state.bells.extract_if(|&id| !wanted(id)).map(sql::ring_bell).collect();
            if !std::mem::take(&mut state.used) {
                if state.bells.is_empty() {
                    state.close().await;
                    continue;
                }
                chores.push(sql::PING.into());
            }
            if !chores.is_empty() {
                let patience = lane.settings.call_patience();
                // A failure closes the connection, which rings its bells just as well.
                let _ = detach(state, chores.join(";"), Bell::Untouched, patience).await;
            }
        }
    }

    /// Closes the connections that are not in use.
    pub(super) async fn close(&self) {
        for lane in self.all() {
            if let Ok(mut state) = lane.state.try_lock() {
                state.close().await;
            }
        }
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Lane>> {
        self.work.iter().chain([&self.heartbeat])
    }
}

pub(super) struct Lane {
    settings: Arc<Settings>,
    calls: parking_lot::Mutex<Calls>,
    state: Arc<Mutex<State>>,
}

impl Lane {
    fn new(settings: &Arc<Settings>) -> Arc<Self> {
        let state = State {
            settings: settings.clone(),
            connection: None,
            bells: HashSet::new(),
            used: false,
            outage: None,
        };
        Arc::new(Self {
            settings: settings.clone(),
            calls: Default::default(),
            state: Arc::new(state.into()),
        })
    }

    pub(super) async fn run(&self, name: Option<&Name>, batch: String, bell: Bell) -> Result<Answer, Fault> {
        let _call = Call::count(&self.calls, name, bell);
        let queued = Instant::now();
        let state = self.state.clone().lock_owned().await;
        match &state.outage {
            // Otherwise each call in the queue would sit out a silent server in turn.
            Some((noticed, fault)) if *noticed > queued => Err(fault.clone()),
            _ => detach(state, batch, bell, self.settings.call_patience()).await,
        }
    }
}

/// Those that are running or queued in a lane, heartbeats aside.
#[derive(Default)]
struct Calls {
    total: usize,
    adds: HashMap<Name, usize>,
    removals: HashMap<Name, usize>,
}

impl Calls {
    /// The lane with the lowest rank gets the next call about `name`.
    fn rank(&self, name: Option<&Name>) -> impl Ord + use<> {
        let lacks = |calls: &HashMap<Name, usize>| !name.is_some_and(|name| calls.contains_key(name));
        (lacks(&self.adds), lacks(&self.removals), self.total.max(CALLS_BEFORE_SPILLING - 1))
    }

    fn by_name(&mut self, bell: Bell) -> &mut HashMap<Name, usize> {
        if matches!(bell, Bell::Hold(_)) { &mut self.adds } else { &mut self.removals }
    }
}

struct Call<'a> {
    calls: &'a parking_lot::Mutex<Calls>,
    name: Option<&'a Name>,
    bell: Bell,
}

impl<'a> Call<'a> {
    fn count(calls: &'a parking_lot::Mutex<Calls>, name: Option<&'a Name>, bell: Bell) -> Self {
        let mut counts = calls.lock();
        counts.total += 1;
        if let Some(name) = name {
            *counts.by_name(bell).entry(name.clone()).or_default() += 1;
        }
        Self { calls, name, bell }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let mut calls = self.calls.lock();
        calls.total -= 1;
        let by_name = calls.by_name(self.bell);
        if let Some(name) = self.name
            && let Some((name, count @ 2..)) = by_name.remove_entry(name)
        {
            by_name.insert(name, count - 1);
        }
    }
}

/// Runs in a task of its own, so that a caller that is dropped does not cost the connection and its bells.
async fn detach(
    mut state: OwnedMutexGuard<State>,
    batch: String,
    bell: Bell,
    patience: Patience,
) -> Result<Answer, Fault> {
    let task = tokio::spawn(async move { state.run(&batch, bell, patience).await });
    task.await.map_err(|error| Fault::Unreachable(format!("the MySQL driver stopped: {error}")))?
}

struct State {
    settings: Arc<Settings>,
    connection: Option<Connection>,
    /// Those that `connection` holds.
    bells: HashSet<EntryId>,
    used: bool,
    outage: Option<(Instant, Fault)>,
}

impl State {
    async fn run(&mut self, batch: &str, bell: Bell, patience: Patience) -> Result<Answer, Fault> {
        self.used = true;
        let (reused, started) = (self.connection.is_some(), Instant::now());
        let mut outcome = self.attempt(batch, bell, patience).await;
        // A connection that died while idle says nothing about the server.
        if reused && matches!(outcome, Err(Fault::Unreachable(_))) && started.elapsed() < patience.answer {
            // The first attempt may have taken effect, and only its answer been lost.
            outcome = self
                .attempt(batch, bell, patience)
                .await
                .map(|answer| Answer { changed_nothing: false, ..answer });
        }
        let outcome = outcome.map_err(|fault| fault::at(&self.settings.address, fault));
        if let Err(fault @ Fault::Unreachable(_)) = &outcome {
            self.outage = Some((Instant::now(), fault.clone()));
        }
        outcome
    }

    async fn attempt(&mut self, batch: &str, bell: Bell, patience: Patience) -> Result<Answer, Fault> {
        // Both come back only on success.
        let mut bells = std::mem::take(&mut self.bells);
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Connection::open(&self.settings, patience.connect).await?,
        };
        let batch = match bell {
            Bell::Hold(id) if bells.len() < BELLS_PER_LANE && bells.insert(id) => {
                &format!("{};{batch}", sql::hold_bell(id))
            }
            Bell::Ring(id) if bells.remove(&id) => &format!("{batch};{}", sql::ring_bell(id)),
            _ => batch,
        };
        let answer = connection.run(batch, patience.answer).await?;
        (self.connection, self.bells) = (Some(connection), bells);
        Ok(answer)
    }

    async fn close(&mut self) {
        self.bells.clear();
        if let Some(connection) = self.connection.take() {
            connection.close().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_add_follows_a_pending_add_before_a_pending_removal() {
        let (name, id) = (Name::new("a").unwrap(), EntryId(uuid::Uuid::nil()));
        let lanes: [parking_lot::Mutex<Calls>; 3] = Default::default();
        let picked = || (0..lanes.len()).min_by_key(|&lane| lanes[lane].lock().rank(Some(&name)));
        let removal = Call::count(&lanes[1], Some(&name), Bell::Ring(id));
        let adds = [(); 2].map(|()| Call::count(&lanes[2], Some(&name), Bell::Hold(id)));
        assert_eq!(picked(), Some(2));
        drop(adds);
        assert_eq!(picked(), Some(1));
        drop(removal);
        assert_eq!(picked(), Some(0));
    }
}
