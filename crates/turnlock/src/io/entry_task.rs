//! The task that carries out one entry's steps, one call at a time, so that no removal overtakes its add.

use std::sync::Arc;

use tokio::sync::Notify;

use super::calls::{guarded, pauses};
use super::clock;
use super::hub::Hub;
use super::linger::Mover;
use crate::backend::{Place, Record};
use crate::engine::{Fault, Health, Renewal, Slot, Step, Terms};

pub(super) async fn run(hub: Arc<Hub>, slot: Slot, nudge: Arc<Notify>) {
    let outcome = match place(&hub, slot) {
        Some((mut place, renewal)) => serve(&hub, slot, &mut *place, renewal, &nudge).await,
        None => Ok(Health::Sound),
    };
    let task = hub.input(|state, now| {
        state.engine.removed(now, slot);
        state.tasks.remove(&slot)
    });
    hub.linger.expect(Mover::Caller);
    if let Some(releaser) = task.and_then(|task| task.releaser) {
        let _ = releaser.send(outcome);
    }
}

fn place(hub: &Hub, slot: Slot) -> Option<(Box<dyn Place>, Renewal)> {
    let state = hub.state.lock();
    let (session, name, mode, label) = state.engine.describe(slot)?;
    let session = state.sessions.get(&session)?.clone();
    drop(state);
    let Terms { lease, renewal } = session.terms();
    Some((session.place(name, hub.entry_id(slot), Record::new(mode, label, lease)), renewal))
}

async fn serve(
    hub: &Arc<Hub>,
    slot: Slot,
    place: &mut dyn Place,
    renewal: Renewal,
    nudge: &Notify,
) -> Result<Health, Fault> {
    // What only an outage needs is boxed, since every held lock keeps this future.
    let mut pauses_left = None;
    loop {
        let step = hub.input(|state, now| state.engine.step(now, slot));
        hub.linger.expect(match step {
            Step::Add(_) | Step::Read(_) | Step::Remove => Mover::Server,
            Step::Rest => Mover::Caller,
            Step::Wait(..) | Step::Done => Mover::Nobody,
        });
        let answer = match step {
            Step::Add(depth) => guarded(place.add(depth)).await,
            Step::Read(depth) => guarded(place.read(depth)).await,
            Step::Wait(watch, depth) => tokio::select! {
                biased;
                answer = guarded(place.wait(&watch, depth)) => answer,
                () = nudge.notified() => continue,
            },
            Step::Rest => {
                nudge.notified().await;
                continue;
            }
            Step::Remove => return Box::pin(remove(hub, slot, place, renewal)).await,
            Step::Done => return Ok(Health::Sound),
        };
        hub.note(&answer);
        let failed = answer.as_ref().is_err_and(|fault| !fault.is_final());
        hub.input(|state, now| state.engine.answered(now, slot, answer));
        if failed {
            let pause = pauses_left.get_or_insert_with(|| Box::new(pauses(hub))).next().unwrap_or_default();
            Box::pin(tokio::time::sleep(pause)).await;
        } else {
            pauses_left = None;
        }
    }
}

/// Tries for as long as the entry's session lasts, but keeps nobody waiting that long. Says whether the
/// entry was still there.
async fn remove(hub: &Hub, slot: Slot, place: &mut dyn Place, renewal: Renewal) -> Result<Health, Fault> {
    let patience = clock::now() + hub.config.connect_timeout;
    let mut pauses = pauses(hub);
    let mut is_repeat = false;
    loop {
        let answer = guarded(place.remove()).await;
        hub.note(&answer);
        let fault = match answer {
            // An earlier try may have removed it.
            Ok(_) if is_repeat => return Ok(Health::Sound),
            Ok(health) => return Ok(health),
            // The session ended, but perhaps only after the guard had.
            Err(Fault::Expired) => return Ok(Health::Sound),
            // Heartbeats no longer name the entry, so it expires.
            Err(fault) if fault.is_final() && renewal == Renewal::Direct => return Err(fault),
            Err(fault) => fault,
        };
        if fault.is_final() || patience <= clock::now() {
            let releaser = hub.state.lock().tasks.get_mut(&slot).and_then(|task| task.releaser.take());
            if let Some(releaser) = releaser {
                let _ = releaser.send(Err(fault));
            }
        }
        is_repeat = true;
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
    }
}
