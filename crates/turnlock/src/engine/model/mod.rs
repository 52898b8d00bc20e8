//! Checks every interleaving of three real engines on one name, with stateright.
//!
//! Time passes in ticks of a sixth of the lease. All requests are made in the first tick, in any order,
//! and any of them may be cancelled or released at any point.

mod client;
mod server;
mod world;

use std::time::Duration;

use stateright::{Checker, HasDiscoveries, Model};
use world::{Mishap, Scenario};

use super::{Fault, Renewal, Time};
use crate::mode::Mode::{Exclusive, Permit, Shared};

type Tick = u8;

const LEASE: Tick = 6;

fn time(tick: Tick) -> Time {
    Time(Duration::from_secs(tick.into()))
}

fn lost_reply() -> Fault {
    Fault::Unreachable(String::new())
}

const PLAIN: Scenario = Scenario {
    clients: [(Exclusive, 1); 3],
    renewal: Renewal::Direct,
    mishap: None,
    horizon: 0,
    has_slow_calls: true,
    has_grace: true,
    checks_own_entry: true,
};

const CUT_OFF: Scenario = Scenario { horizon: LEASE, ..PLAIN };
const BROKEN: Scenario = Scenario { mishap: Some(Mishap::Break), horizon: 2, ..PLAIN };
const DELETED: Scenario = Scenario { mishap: Some(Mishap::DeletedWaiter), ..PLAIN };

fn verify(scenario: Scenario) {
    let checker = scenario.checker().finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
    println!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

fn assert_breaks(scenario: Scenario, property: &'static str) {
    let checker = scenario.checker().finish_when(HasDiscoveries::AnyOf([property].into())).spawn_dfs().join();
    checker.assert_any_discovery(property);
}

#[test]
fn lost_messages_and_cancellations_break_nothing() {
    for clients in [
        [(Exclusive, 2), (Exclusive, 1), (Exclusive, 1)],
        [(Shared, 1), (Exclusive, 1), (Shared, 1)],
        [(Permit(2), 1); 3],
    ] {
        verify(Scenario { clients, mishap: Some(Mishap::LostMessage), ..PLAIN });
    }
}

#[test]
fn a_client_whose_messages_take_any_time_breaks_nothing() {
    verify(CUT_OFF);
}

#[test]
fn relayed_renewals_break_nothing() {
    verify(Scenario { renewal: Renewal::Relayed, has_slow_calls: false, ..CUT_OFF });
}

#[test]
fn a_safe_break_breaks_nothing_else() {
    verify(BROKEN);
}

#[test]
fn a_deleted_waiter_breaks_nothing() {
    verify(DELETED);
}

#[test]
fn without_the_grace_a_holder_has_no_time_to_stop() {
    assert_breaks(Scenario { has_grace: false, ..CUT_OFF }, "told first");
    assert_breaks(Scenario { has_grace: false, ..BROKEN }, "told first");
}

#[test]
fn without_the_check_of_its_own_entry_a_waiter_holds_beside_another() {
    assert_breaks(Scenario { checks_own_entry: false, ..DELETED }, "exclusion");
}
