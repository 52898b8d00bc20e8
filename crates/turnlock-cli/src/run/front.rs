//! The process that the caller started: it passes signals on, and stands in for a keeper that fails.

use std::io;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, getsid, kill_process, wait};

use super::Setup;
use super::board::{self, Board};
use super::link::{Link, Message};
use super::os::Process;
use super::signals::{self, Signals};
use super::sweep::Tree;
use crate::failure::{self, Failure};

/// How long a silent keeper has to speak up once we have stopped its job.
const KEEPERS_RESPITE: Duration = Duration::from_secs(3);

pub(super) struct Front<'a> {
    name: &'a str,
    board: &'static Board,
    keeper: Pid,
    keeper_end: Option<WaitStatus>,
    strangers: Vec<Process>,
    link: Link,
    link_is_open: bool,
    signals: Signals,
    saw_ctrl_c: bool,
}

impl<'a> Front<'a> {
    pub(super) fn new(
        setup: &Setup<'a>,
        keeper: Pid,
        strangers: Vec<Process>,
        link: Link,
    ) -> io::Result<Self> {
        setup.descriptors.close();
        Ok(Self {
            name: &setup.args.name,
            board: setup.board,
            keeper,
            keeper_end: None,
            strangers,
            link,
            link_is_open: true,
            signals: Signals::catch()?,
            saw_ctrl_c: false,
        })
    }

    /// Returns the exit code once the keeper has released the locks and ended.
    pub(super) fn run(mut self) -> Result<u8, Failure> {
        let mut give_up_at = None;
        let end = loop {
            self.relay();
            self.reap();
            if let Some(end) = self.keeper_end {
                break end;
            }
            // In this order, so that a pause between the two makes no deadline look missed.
            let now = board::now();
            let deadline =
                give_up_at.or_else(|| self.step_in_at()).filter(|_| self.board.settled().is_none());
            if deadline.is_none_or(|deadline| now < deadline) {
                self.sleep(deadline.map(|deadline| deadline - now));
            } else if give_up_at.is_none() {
                self.stop_job();
                give_up_at = Some(board::now() + KEEPERS_RESPITE);
            } else {
                let _ = kill_process(self.keeper, Signal::KILL);
                return Err(self.lost("stopped answering"));
            }
        };
        let Some(settled) = self.board.settled() else {
            self.stop_job();
            return Err(self.lost("died"));
        };
        let code = end.exit_status().map_or(settled, |code| code as u8);
        // A shell ends its script or loop only if Ctrl-C killed its child. A session leader has no such
        // shell.
        if self.saw_ctrl_c && code == signals::exit_code(libc::SIGINT) && getsid(None) != Ok(getpid()) {
            signal_hook::low_level::emulate_default_handler(libc::SIGINT)?;
        }
        Ok(code)
    }

    /// When the keeper, which acts a little sooner, must have failed to.
    fn step_in_at(&self) -> Option<Duration> {
        let lead = if self.board.is_stopping() { Duration::ZERO } else { self.board.notice() * 3 / 4 };
        self.board.kill_at().map(|kill_at| kill_at.saturating_sub(lead))
    }

    fn relay(&mut self) {
        let mut flush = false;
        while self.link_is_open
            && let Some(message) = self.link.receive()
        {
            flush |= matches!(message, Message::Flush);
            self.link_is_open = !matches!(message, Message::Closed);
        }
        for caught in self.signals.pending() {
            self.saw_ctrl_c |= caught.from_keyboard && caught.signal == libc::SIGINT;
            self.link.send(Message::Signal(caught));
        }
        if flush {
            self.link.send(Message::Flush);
        }
    }

    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid == self.keeper {
                self.keeper_end.get_or_insert(status);
            }
        }
    }

    /// Until a signal, a message or the limit.
    fn sleep(&self, limit: Option<Duration>) {
        let mut sources = [PollFd::new(&self.signals, PollFlags::IN), PollFd::new(&self.link, PollFlags::IN)];
        let sources = &mut sources[..if self.link_is_open { 2 } else { 1 }];
        let _ = poll(sources, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
    }

    fn stop_job(&mut self) {
        let keeper = self.keeper_end.is_none().then_some(self.keeper);
        let tree = Tree::of_front(keeper, self.board.command(), self.strangers.clone());
        tree.stop(self.board, self.board.kill_within(self.board.notice()), || self.reap());
    }

    fn lost(&self, how: &str) -> Failure {
        let Self { name, keeper, .. } = self;
        let message =
            format!("lost lock {name:?}: its keeper process ({keeper}) {how}; the command is not running");
        Failure::new(failure::LOST, message)
    }
}
