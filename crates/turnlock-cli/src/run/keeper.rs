//! The process that holds the locks, from the wait to the release.

use std::future::{self, Future};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;
use std::{io, mem, panic, process};

use futures_util::FutureExt;
use humantime::format_duration;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use turnlock::Client;

use super::board::{self, Board};
use super::hold::{Hold, Lapse};
use super::job::Job;
use super::link::{Link, Message};
use super::nesting::Door;
use super::signals::{self, Caught, Signals};
use super::{Args, Setup, context, descriptors, os, progress, sweep};
use crate::failure::{self, Failure};
use crate::text;

/// Runs in the forked child.
pub(super) fn main(setup: &Setup<'_>, link: Link) -> ! {
    // Unwinding would release the locks under a running job. After an abort the front stops the job first.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
    let code = keep(setup, link).unwrap_or_else(Failure::print);
    setup.board.settle(code);
    process::exit(code.into())
}

fn keep(setup: &Setup<'_>, link: Link) -> Result<u8, Failure> {
    os::adopt_orphans()?;
    let job = Job::prepare(setup)?;
    // A mere process group would change whether the kernel counts the job's own as orphaned.
    rustix::process::setsid().map_err(context("cannot start a session"))?;
    let signals = Signals::catch()?;
    let thaw = os::Thaw::new();
    thaw.every(Duration::from_secs(1));
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut keeper = Keeper {
            args: setup.args,
            board: setup.board,
            job,
            link: watch(link)?,
            signals: watch(signals)?,
            interruption: None,
            front_is_dead: false,
            front_has_flushed: false,
        };
        let client = keeper.unless_called_off(async { Ok(setup.backend.builder().connect().await?) }).await?;
        // Only now, since the URL may name a certificate by its descriptor.
        setup.descriptors.close();
        // The grace is a sixth of the lease.
        keeper.board.set_notice(client.lease() / 12);
        thaw.every(keeper.board.notice());
        let outcome = keeper.serve(&client).await;
        briefly(client.close()).await;
        outcome
    })
}

fn watch<T: AsRawFd>(source: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: `Link` and `Signals` each own one socket, which they neither close nor replace.
    Ok(unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }?)
}

struct Keeper<'a> {
    args: &'a Args,
    board: &'static Board,
    job: Job,
    link: AsyncFd<Link>,
    signals: AsyncFd<Signals>,
    /// The last signal that asked the job to end.
    interruption: Option<Caught>,
    front_is_dead: bool,
    front_has_flushed: bool,
}

/// Why the job is over.
enum End {
    /// The command exited of its own accord. What it left running may stay.
    Finished,
    /// A signal ended the command, or asked it to end, or killed the front.
    Interrupted,
    Lost(Lapse),
}

impl Keeper<'_> {
    async fn serve(&mut self, client: &Client) -> Result<u8, Failure> {
        let args = self.args;
        let asked = Instant::now();
        let hold = self.unless_called_off(acquire(client, args)).await?;
        let granted = Instant::now();
        if args.verbose {
            let waited = format_duration(Duration::from_millis((granted - asked).as_millis() as u64));
            text::say(format_args!("{} after {waited}", hold.describe()));
        }

        let mut door = Door::open(hold.own_tokens());
        self.start(&hold).inspect_err(|_| self.job.cancel())?;
        let mut end = self.supervise(&hold, &mut door, granted).await;
        let notice = match &end {
            End::Finished => None,
            End::Interrupted => Some(self.board.notice()),
            End::Lost(lapse) => Some(lapse.notice),
        };
        if let Some(notice) = notice {
            let kill_at = self.board.kill_within(notice);
            self.link.get_ref().send(Message::Look);
            self.job.stop(kill_at);
        }
        if matches!(end, End::Interrupted) && !hold.is_held() {
            end = End::Lost(hold.lost().await);
        }
        drop(door);

        if let End::Lost(Lapse { cause, .. }) = end {
            self.board.settle(failure::LOST);
            // The backend may be out of reach, and then the lease does this for us.
            briefly(hold.release()).await;
            // Reported last: a full pipe or a paused terminal must not delay the stop or the release.
            return Err(Failure::new(failure::LOST, format_args!("{cause}; stopped the command")));
        }

        let code = self.job.exit_code().unwrap_or(failure::LOST);
        self.board.settle(code);
        if matches!(end, End::Finished) {
            self.linger(&hold, granted).await;
        }
        // The job is over, and ran under the lock, so its exit code stands whatever happens now.
        match hold.release().await {
            Ok(()) if args.verbose => text::say("released"),
            Err(error) if args.is_watched() => text::say(format_args!("warning: {error}")),
            _ => {}
        }
        Ok(code)
    }

    /// Equips the front to stop the job in time without us, then starts it.
    fn start(&mut self, hold: &Hold) -> Result<(), Failure> {
        let link = self.link.get_ref();
        let deposit = |file: BorrowedFd<'_>| link.deposit(file);
        hold.hosts().try_for_each(deposit)?;
        // A lock without a lease lives as long as some file is open. If we are killed, the front's copy keeps
        // it.
        if hold.has_lock_without_lease() {
            descriptors::each_file(deposit)?;
        }
        self.publish_deadline(hold);
        link.send(Message::Look);
        // We may have been held up since the grant.
        if hold.is_held() && hold.lost().now_or_never().is_none() {
            self.job.start(&hold.environment());
        }
        Ok(())
    }

    /// Returns how soon to do so again.
    fn publish_deadline(&self, hold: &Hold) -> Duration {
        let (now, notice) = (board::now(), self.board.notice());
        let Some(valid_for) = hold.valid_for() else { return notice };
        // A lease that ran out while we were frozen earns no new notice.
        if !valid_for.is_zero() || self.board.kill_at().is_none() {
            self.board.set_kill_at(now + valid_for + notice);
        }
        (valid_for / 2).clamp(Duration::from_millis(1), notice)
    }

    async fn supervise(&mut self, hold: &Hold, door: &mut Door, granted: Instant) -> End {
        let (args, notice) = (self.args, self.board.notice());
        let mut flush_is_due = false;
        loop {
            if !hold.is_held() {
                return End::Lost(hold.lost().await);
            }
            if self.board.is_stopping() {
                let cause = format!("lost lock {:?}: its lease was not renewed in time", args.name);
                return End::Lost(Lapse { cause, notice });
            }
            if self.front_is_dead {
                return End::Interrupted;
            }
            if self.job.exit_code().is_some() {
                if self.interruption.is_some() || self.job.was_killed() {
                    return End::Interrupted;
                }
                if !door.has_guests() {
                    if self.front_has_flushed || !sweep::has_children() {
                        return End::Finished;
                    }
                    // The command may have exited on a Ctrl-C that the front has yet to tell us of.
                    if !mem::replace(&mut flush_is_due, true) {
                        self.link.get_ref().send(Message::Flush);
                    }
                }
            }
            let refresh = self.publish_deadline(hold);
            tokio::select! {
                biased;
                lapse = hold.lost() => return End::Lost(lapse),
                () = self.attend() => {}
                limit = after(granted, args.max_hold) => {
                    let cause = format!("held lock {:?} for {}, the --max-hold", args.name, format_duration(limit));
                    return End::Lost(Lapse { cause, notice });
                }
                () = door.attend() => {}
                () = sleep(refresh) => {}
            }
        }
    }

    /// Waits out `--min-hold`.
    async fn linger(&mut self, hold: &Hold, granted: Instant) {
        let Some(limit) = self.args.min_hold else { return };
        while self.interruption.is_none() && !self.front_is_dead {
            tokio::select! {
                _ = hold.lost() => break,
                () = sleep_until(granted + limit) => break,
                () = self.attend() => {}
            }
        }
    }

    /// Runs a step of the wait. If that fails, or a signal calls it off, the command never starts.
    async fn unless_called_off<T>(
        &mut self,
        step: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let called_off = async {
            loop {
                let signalled = self.interruption.map(|caught| signals::exit_code(caught.signal));
                match signalled.or(self.job.exit_code()).or(self.front_is_dead.then_some(failure::LOST)) {
                    Some(code) => return Failure::silent(code),
                    None => self.attend().await,
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            failure = called_off => Err(failure),
            outcome = step => outcome,
        };
        outcome.inspect_err(|_| self.job.cancel())
    }

    /// Waits for signals or messages, and deals with them. Cancel safe.
    async fn attend(&mut self) {
        let mut caught = Vec::new();
        tokio::select! {
            Ok(mut ready) = self.signals.readable_mut() => {
                ready.clear_ready();
                caught = ready.get_inner_mut().pending();
            }
            Ok(mut ready) = self.link.readable_mut(), if !self.front_is_dead => {
                ready.clear_ready();
                while !self.front_is_dead && let Some(message) = ready.get_inner_mut().receive() {
                    match message {
                        Message::Signal(signal) => caught.push(signal),
                        Message::Flush => self.front_has_flushed = true,
                        Message::Closed => self.front_is_dead = true,
                        Message::Look => {}
                    }
                }
            }
        }
        self.job.reap();
        for caught in caught {
            self.interruption = Some(caught).filter(|caught| caught.interrupts()).or(self.interruption);
            self.job.pass_on(caught);
        }
    }
}

/// Waits only so long for a last word to the backend.
async fn briefly(step: impl Future) {
    let _ = timeout(Duration::from_secs(2), step).await;
}

/// Takes the locks, and shows the wait to a person.
async fn acquire(client: &Client, args: &Args) -> Result<Hold, Failure> {
    tokio::select! {
        biased;
        hold = Hold::take(client, args) => hold,
        never = progress::show(client, args), if args.is_watched() => match never {},
    }
}

/// Resolves to `limit` once that long has passed since `start`.
async fn after(start: Instant, limit: Option<Duration>) -> Duration {
    let Some(limit) = limit else { return future::pending().await };
    sleep_until(start + limit).await;
    limit
}
