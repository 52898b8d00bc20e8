//! What a worker's tasks ask for. Each keeps to its own names, so that one blocked name stops no other.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{FutureExt, LocalBoxFuture, TryFutureExt};
use testbed::history::{Mode, What};
use tokio::time::{sleep, timeout};
use turnlock::{Error, Guard, Owner, Request};

use super::Worker;
use super::holding::{Lock, hold};
use crate::wire::{self, ACCOUNTS, CATALOG, LEADER, LEDGER, POOL};

const PERMITS: u32 = 2;

#[derive(Clone, Copy)]
pub(super) enum Role {
    /// An exclusive lock that passes between a client's tasks.
    Ledger,
    /// Readers and writers.
    Catalog,
    /// A semaphore, taken whole now and then.
    Pool,
    /// Two names at once, or one with re-entry.
    Accounts,
    /// An election, with some terms longer than a lease.
    Leader,
    /// Names that are used once.
    Passing,
}

pub(super) const ALL: [Role; 7] =
    [Role::Ledger, Role::Ledger, Role::Catalog, Role::Pool, Role::Accounts, Role::Leader, Role::Passing];

#[derive(Clone, Copy, PartialEq)]
enum Patience {
    Endless,
    Try,
    Timeout(Duration),
    /// The future is dropped after this long.
    Cancel(Duration),
}

struct Plan {
    names: Vec<String>,
    mode: Mode,
    patience: Patience,
    batched: bool,
    campaign: bool,
    owner: Option<Owner>,
    max_hold: Option<Duration>,
    /// Most of a task's time goes into holding and waiting, which keeps queues full and processors idle.
    work: Duration,
    rest: Duration,
}

pub(super) async fn play(worker: &Worker, role: Role, mut rng: Rng) {
    while !worker.draining.get() {
        let request = worker.requests.replace(worker.requests.get() + 1);
        let plan = plan(worker, role, request, &mut rng);
        let (names, patient) = (plan.names.clone(), plan.patience == Patience::Endless);
        worker.log(What::Asked { request, names, mode: plan.mode, patient, batched: plan.batched });
        let asking = ask(worker, request, &plan).map_err(|error| error.to_string());
        let answer = match plan.patience {
            Patience::Cancel(after) => timeout(after, asking).await.unwrap_or(Err("cancelled".to_owned())),
            _ => asking.await,
        };
        match answer {
            Ok(lock) => hold(worker, request, lock, plan.owner, plan.work, &mut rng).await,
            Err(why) => worker.log(What::GaveUp { request, why }),
        }
        sleep(plan.rest).await;
    }
}

fn plan(worker: &Worker, role: Role, request: u32, rng: &mut Rng) -> Plan {
    let millis = |rng: &mut Rng, most| Duration::from_micros(rng.u64(..most * 1000_u64));
    let mut plan = Plan {
        names: Vec::new(),
        mode: Mode::Exclusive,
        patience: match rng.u32(..20) {
            0 => Patience::Try,
            1 => Patience::Timeout(millis(rng, 80)),
            2 => Patience::Cancel(millis(rng, 80)),
            3 => Patience::Cancel(millis(rng, 2)),
            _ => Patience::Endless,
        },
        batched: false,
        campaign: false,
        owner: None,
        max_hold: None,
        work: millis(rng, 24),
        rest: millis(rng, 10),
    };
    if rng.u32(..400) == 0 {
        (plan.max_hold, plan.work) = (Some(Duration::from_millis(5)), Duration::from_millis(50));
    }
    match role {
        Role::Ledger => {
            plan.names = vec![LEDGER.into()];
            plan.batched = plan.patience == Patience::Endless;
        }
        Role::Catalog => {
            plan.names = vec![CATALOG.into()];
            plan.mode = if rng.bool() { Mode::Shared } else { Mode::Exclusive };
        }
        Role::Pool => {
            plan.names = vec![POOL.into()];
            plan.mode = if rng.u32(..20) == 0 { Mode::Exclusive } else { Mode::Permit(PERMITS) };
            plan.work *= 2;
        }
        Role::Accounts => {
            let count = rng.usize(1..=2);
            plan.names = rng.choose_multiple(ACCOUNTS.map(String::from), count);
            plan.names.sort();
            plan.owner = (count == 1).then(Owner::new);
        }
        Role::Leader => {
            (plan.names, plan.campaign) = (vec![LEADER.into()], true);
            plan.work = if rng.u32(..40) == 0 { worker.client.lease() * 3 / 2 } else { millis(rng, 200) };
        }
        Role::Passing => {
            plan.names = vec![format!("once/{}/{request}", worker.id)];
            plan.rest = millis(rng, 2000);
        }
    }
    plan
}

fn ask<'a>(worker: &'a Worker, number: u32, plan: &'a Plan) -> LocalBoxFuture<'a, Result<Lock, Error>> {
    let (client, name) = (&worker.client, &plan.names[0]);
    let label = wire::label(worker.id, (!plan.batched).then_some(number));
    let only_try = plan.patience == Patience::Try;
    if plan.names.len() > 1 {
        let request = with_options(client.lock_all(plan.names.iter().rev()).label(label), plan);
        let guards = if only_try { request.try_now().boxed() } else { request.into_future() };
        return guards.map_ok(Lock::Several).boxed_local();
    }
    let request: Request<Guard> = match plan.mode {
        Mode::Exclusive if plan.campaign => client.election(name).campaign(label),
        Mode::Exclusive => client.lock(name).label(label),
        Mode::Shared => client.lock_shared(name).label(label),
        Mode::Permit(permits) => client.semaphore(name, permits).label(label),
    };
    let request = with_options(request, plan);
    let guard = if only_try { request.try_now().boxed() } else { request.into_future() };
    guard.map_ok(Lock::One).boxed_local()
}

fn with_options<G>(mut request: Request<G>, plan: &Plan) -> Request<G> {
    if let Patience::Timeout(limit) = plan.patience {
        request = request.timeout(limit);
    }
    if let Some(limit) = plan.max_hold {
        request = request.max_hold(limit);
    }
    match &plan.owner {
        Some(owner) => request.owner(owner),
        None => request,
    }
}
