//! Blocking code in which a function that holds two locks calls others that take them again.
//!
//! `cargo run --example nested_transfer -- [URL]`

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::thread;

use turnlock::blocking::Client;
use turnlock::{Error, Owner};

struct Account {
    name: &'static str,
    balance: AtomicI64,
}

/// Safe to call by itself, and from inside a transfer.
fn add(locks: &Client, owner: &Owner, account: &Account, amount: i64) -> Result<(), Error> {
    let guard = locks.lock(account.name).owner(owner).wait()?;
    let balance = account.balance.load(Relaxed);
    thread::yield_now();
    account.balance.store(balance + amount, Relaxed);
    guard.release()
}

fn transfer(locks: &Client, from: &Account, to: &Account, amount: i64) -> Result<(), Error> {
    let owner = Owner::new();
    // `lock_all` takes names in one order, so opposite transfers cannot deadlock.
    let both = locks.lock_all([from.name, to.name]).owner(&owner).wait()?;
    add(locks, &owner, from, -amount)?;
    add(locks, &owner, to, amount)?;
    both.release()
}

pub(crate) fn run(url: &str) -> Result<[i64; 2], Error> {
    let locks = turnlock::blocking::connect(url)?;
    let [a, b] = ["account/a", "account/b"].map(|name| Account { name, balance: AtomicI64::new(100) });
    thread::scope(|scope| {
        let there = scope.spawn(|| (0..20).try_for_each(|_| transfer(&locks, &a, &b, 3)));
        (0..20).try_for_each(|_| transfer(&locks, &b, &a, 1))?;
        there.join().expect("the other thread does not panic")
    })?;
    Ok([a.balance.into_inner(), b.balance.into_inner()])
}

pub(crate) fn main() -> Result<(), Error> {
    println!("balances: {:?}", run(&std::env::args().nth(1).unwrap_or("local:".into()))?);
    Ok(())
}
