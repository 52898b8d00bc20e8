//! Finding every process of the job, and stopping them all.

use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, waitid};

use super::board::{self, Board};
use super::os::{self, Process};

/// Whether this process has any child, dead or alive. It costs one system call.
pub(super) fn has_children() -> bool {
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, look), Err(Errno::CHILD))
}

pub(super) fn own_children() -> Vec<Process> {
    if has_children() {
        os::children(getpid()).into_iter().filter_map(os::inspect).collect()
    } else {
        Vec::new()
    }
}

/// The descendants of this process that belong to the job.
#[derive(Debug, Default)]
pub(super) struct Tree {
    /// Children that we had before the job, such as the `tee` of `exec turnlock run … > >(tee log)`.
    strangers: Vec<Process>,
    /// No member itself, though its descendants are.
    keeper: Option<Pid>,
    /// Parents come before their children. Where orphans are not adopted, this is how we find them again.
    members: Vec<Process>,
    /// Children of ours that /proc hides, as it may those that changed their user.
    hidden: Vec<Pid>,
}

impl Tree {
    /// The job as the front sees it.
    pub(super) fn of_front(keeper: Option<Pid>, command: Option<Pid>, strangers: Vec<Process>) -> Self {
        let members = command.and_then(os::inspect).into_iter().collect();
        Self { strangers, keeper, members, hidden: Vec::new() }
    }

    /// Sends TERM, then KILL at `kill_at`, and returns once nothing is left, however long that takes. `reap`
    /// must collect this process's dead children.
    pub(super) fn stop(mut self, board: &Board, kill_at: Duration, mut reap: impl FnMut()) {
        self.survey();
        // With no time left, a job that is stopped must not wake at all.
        if board.begin_stopping() && board::now() < kill_at {
            self.signal(Signal::TERM);
            self.signal(Signal::CONT);
        }
        let started = board::now();
        loop {
            reap();
            let before = self.members.clone();
            self.survey();
            // A process may fork and die while we look, so its corpse alone proves nothing. Two equal looks
            // do.
            let all_dead = self.members.iter().all(|member| member.is_zombie) && self.hidden.is_empty();
            if all_dead && (self.members.is_empty() || self.members == before) {
                return;
            }
            let now = board::now();
            let pause = if now < kill_at {
                pause_after(now - started).min(kill_at - now)
            } else {
                self.kill();
                pause_after(now - kill_at.max(started))
            };
            thread::sleep(pause);
        }
    }

    /// Lets a stopped job run again.
    pub(super) fn wake(mut self) {
        self.survey();
        self.signal(Signal::CONT);
    }

    /// Parents stop first, so that none replaces a dead child or goes on to its next step. Children die
    /// first, so that a nested run's keeper outlives its job.
    fn kill(&self) {
        self.signal(Signal::STOP);
        self.members.iter().rev().for_each(|member| os::signal(member, Signal::KILL));
        self.signal_hidden(Signal::KILL);
    }

    fn signal(&self, signal: Signal) {
        self.members.iter().for_each(|member| os::signal(member, signal));
        self.signal_hidden(signal);
    }

    fn signal_hidden(&self, signal: Signal) {
        for &child in &self.hidden {
            // Its id cannot be reused before we reap it.
            let _ = kill_process(child, signal);
        }
    }

    fn survey(&mut self) {
        let me = getpid();
        let mut family = HashSet::from([me]);
        let mut found = Vec::new();
        let mut unvisited = vec![me];
        let mut earlier = std::mem::take(&mut self.members).into_iter();
        self.hidden.clear();
        loop {
            while let Some(parent) = unvisited.pop() {
                for pid in os::children(parent) {
                    let Some(child) = os::inspect(pid) else {
                        self.hidden.extend((parent == me).then_some(pid));
                        continue;
                    };
                    // The id may have passed to someone else since it was listed.
                    let is_ours = child.parent.is_some_and(|parent| family.contains(&parent));
                    if is_ours && !self.strangers.iter().any(|it| is_same(it, &child)) && family.insert(pid) {
                        found.push(child);
                        unvisited.push(pid);
                    }
                }
            }
            let Some(member) = earlier.find(|member| !family.contains(&member.pid)) else { break };
            if let Some(orphan) = os::inspect(member.pid).filter(|now| is_same(now, &member)) {
                family.insert(orphan.pid);
                found.push(orphan);
                unvisited.push(orphan.pid);
            }
        }
        found.retain(|member| Some(member.pid) != self.keeper);
        self.members = found;
    }
}

fn is_same(one: &Process, other: &Process) -> bool {
    (one.pid, one.birth) == (other.pid, other.birth)
}

/// Prompt at first, and cheap for a process that will not die.
fn pause_after(waited: Duration) -> Duration {
    (waited / 10).clamp(Duration::from_millis(1), Duration::from_millis(500))
}
