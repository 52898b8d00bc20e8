//! How waiters hear of their turn.

use super::*;
use crate::backend::EntryId;

const BLOCK: Waking = Waking::Block { step: Duration::from_millis(100) };

fn watched_entry(rig: &Rig) -> EntryId {
    let id = |action: &Action| if let Action::Watch(_, _, own, _) = action { Some(own.id) } else { None };
    rig.actions.iter().find_map(id).expect("nobody waits")
}

#[test]
fn a_pushed_view_is_the_grant() {
    let mut rig = Rig::new(PIPELINED, Waking::Push);
    let id = rig.enqueue("a", 1);
    rig.event(1, Event::Changed(watched_entry(&rig), Some(snapshot(10, 0))));
    assert!(rig.holds(id));
    assert_eq!(rig.calls(), NONE);
}

#[test]
fn a_push_during_a_read_leads_to_another_read() {
    let mut rig = Rig::new(PIPELINED, Waking::Push);
    rig.enqueue("a", 1);
    rig.event(1, Event::Changed(watched_entry(&rig), None));
    rig.event(1, Event::Changed(watched_entry(&rig), Some(snapshot(10, 0))));
    rig.reply("read a", [queue(10, 1)]);
    assert_eq!(rig.calls(), ["1: read a"]);
}

#[test]
fn a_waiter_that_gets_pushes_still_polls_with_each_heartbeat_where_nobody_announces_an_expiry() {
    for (good_for, expected) in [(Some(LEASE), &["1: poll a"][..]), (None, &NONE)] {
        let mut rig = Rig::new(PIPELINED, Waking::Push);
        rig.lock("a");
        rig.reply("add a", [Ok(Reply::Queue(Snapshot { good_for, ..snapshot(10, 1) }))]);
        rig.pass(999);
        assert_eq!(rig.calls(), NONE);
        rig.pass(1);
        rig.renew("renew a", &[Health::Sound]);
        assert_eq!(rig.calls(), expected);
    }
}

#[test]
fn a_view_with_another_ticket_is_not_of_our_entry() {
    let mut rig = Rig::new(PIPELINED, Waking::Push);
    let id = rig.enqueue("a", 1);
    rig.event(1, Event::Changed(watched_entry(&rig), None));
    rig.reply("read a", [queue(11, 0)]);
    assert!(!rig.holds(id));
    assert_eq!(rig.calls(), ["1: remove a, add a"]);
}

#[test]
fn of_many_waiters_for_one_name_only_those_that_could_be_next_poll() {
    for (mode, expected) in [(Mode::Exclusive, 1), (Mode::Permit(3), 3), (Mode::Shared, 50)] {
        let mut rig = Rig::new(Limits { batches: 100, ..PIPELINED }, Waking::Poll);
        let ids: Vec<_> = (0..50).map(|_| rig.ask("a", mode)).collect();
        (10..60).for_each(|ticket| rig.reply("add a", [queue(ticket, 1)]));
        let polls = |rig: &Rig| rig.calls().concat().matches("poll a").count();
        rig.pass(2);
        assert_eq!(polls(&rig), expected, "{mode:?}");
        rig.leave(ids[0]);
        rig.pass(2);
        assert_eq!(polls(&rig), (expected + 1).min(50), "{mode:?}, after the first has left");
    }
}

#[test]
fn our_own_removal_wakes_our_next_waiter_without_a_poll() {
    let mut rig = Rig::new(PIPELINED, Waking::Poll);
    let holder = rig.enqueue("a", 0);
    rig.lock("a");
    rig.reply("add a", [queue(11, 1)]);
    rig.leave(holder);
    rig.reply("remove a", [removed()]);
    assert_eq!(rig.calls(), ["1: read a"]);
}

#[test]
fn a_blocking_poll_that_ends_early_for_nothing_is_not_repeated() {
    let mut rig = Rig::new(POOLED, BLOCK);
    rig.enqueue("a", 1);
    rig.reply("1: block a", [Ok(Reply::Unchanged { good_for: None })]);
    rig.pass(2);
    assert_eq!(rig.calls(), ["1: poll a"]);
}

#[test]
fn a_block_that_is_refused_at_once_is_tried_again_until_the_view_is_stale() {
    let mut rig = Rig::new(POOLED, BLOCK);
    rig.lock("a");
    let good_for = Some(Duration::from_millis(20));
    rig.reply("add a", [Ok(Reply::Queue(Snapshot { good_for, ..snapshot(10, 1) }))]);
    for pause in [8, 8, 4] {
        rig.reply("1: block a", [Ok(Reply::BlockRefused)]);
        rig.pass(pause - 1);
        assert_eq!(rig.calls(), NONE);
        rig.pass(1);
    }
    rig.reply("1: block a", [Ok(Reply::BlockRefused)]);
    assert_eq!(rig.calls(), ["1: read a"]);
}

#[test]
fn a_waiter_that_gives_up_after_a_refused_block_leaves_at_once() {
    let mut rig = Rig::new(POOLED, BLOCK);
    let id = rig.enqueue("a", 1);
    rig.reply("1: block a", [Ok(Reply::BlockRefused)]);
    rig.leave(id);
    assert_eq!(rig.calls(), ["1: remove a"]);
}

#[test]
fn a_block_that_is_refused_late_leads_to_a_read() {
    let mut rig = Rig::new(POOLED, BLOCK);
    rig.enqueue("a", 1);
    rig.pass(600);
    rig.reply("1: block a", [Ok(Reply::BlockRefused)]);
    assert_eq!(rig.calls(), ["1: read a"]);
}

#[test]
fn a_release_that_another_client_may_block_on_does_not_wait_for_the_next_add() {
    for (ahead, expected) in [(0, "1: remove a, add a"), (1, "1: remove a")] {
        let mut rig = Rig::new(POOLED, BLOCK);
        let holder = rig.enqueue("a", ahead);
        if ahead > 0 {
            rig.reply("1: block a", [queue(10, 0)]);
        }
        rig.engine.leave(rig.now, holder);
        rig.lock("a");
        assert_eq!(rig.calls(), [expected]);
    }
}

#[test]
fn a_connection_that_has_added_a_holder_does_not_block() {
    let mut rig = Rig::new(POOLED, BLOCK);
    rig.enqueue("held", 0);
    rig.lock("a");
    rig.reply("add a", [queue(20, 1)]);
    assert_eq!(rig.calls(), NONE);
    rig.connect(Route::MAIN);
    assert_eq!(rig.calls(), ["2: block a"]);
}
