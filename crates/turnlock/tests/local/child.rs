//! A client in a process of its own: this test binary again, taking orders on its standard input.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;
use std::{env, mem, ptr};

use futures_util::future::try_join_all;
use rustix::process::{Resource, Rlimit, setrlimit};
use testbed::Process;
use turnlock::{Client, Error, Guard};

const MARK: &str = "TURNLOCK_TEST_CHILD";

pub(crate) struct Child(pub(crate) Process);

impl Child {
    /// Its environment is `variables` and nothing else.
    pub(crate) fn with_env(variables: &[(&str, &str)]) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "child::take_orders", "--ignored", "--nocapture"]);
        Self(Process::spawn(command.env_clear().env(MARK, "1").envs(variables.iter().copied())))
    }

    pub(crate) fn after(orders: &[&str]) -> Self {
        let child = Self::with_env(&[]);
        for order in orders {
            child.must(order);
        }
        child
    }

    pub(crate) fn answer(&self) -> String {
        loop {
            if let Some((_, answer)) = self.0.read_line().split_once("answer: ") {
                return answer.to_owned();
            }
        }
    }

    pub(crate) fn order(&self, order: &str) -> String {
        self.0.send_line(order);
        self.answer()
    }

    #[track_caller]
    pub(crate) fn must(&self, order: &str) {
        assert_eq!(self.order(order), "ok", "{order}");
    }
}

#[test]
#[ignore = "the entry point of the other tests' child processes"]
fn take_orders() {
    if env::var_os(MARK).is_none() {
        return;
    }
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (mut client, mut guards) = (None, Vec::new());
    for line in io::stdin().lines() {
        let line = line.unwrap();
        let (verb, object) = line.split_once(' ').unwrap_or((&line, ""));
        match runtime.block_on(obey(verb, object, &mut client, &mut guards)) {
            Ok(()) => println!("answer: ok"),
            Err(error) => println!("answer: {:?}: {error}", error.kind()),
        }
    }
}

async fn obey(
    verb: &str,
    object: &str,
    client: &mut Option<Client>,
    guards: &mut Vec<Guard>,
) -> Result<(), Error> {
    let number = || object.parse::<u32>().unwrap();
    match (verb, client.as_ref()) {
        ("umask", _) => _ = rustix::process::umask(u32::from_str_radix(object, 8).unwrap().into()),
        ("max-files", _) => {
            let limit = Some(number().into());
            setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        }
        ("become", _) => become_user(object),
        ("fork", _) => fork(object.is_empty()),
        ("connect", _) => *client = Some(turnlock::connect(object).await?),
        ("close", Some(client)) => client.close().await?,
        ("lock", Some(client)) => guards.push(client.lock(object).await?),
        ("try", Some(client)) => guards.push(client.lock(object).try_now().await?),
        ("lock-many", Some(client)) => {
            guards.extend(
                try_join_all((0..number()).map(|n| client.lock(format!("n{n}")).into_future())).await?,
            );
        }
        ("queue", Some(client)) => drop(tokio::spawn(client.lock(object).into_future())),
        ("churn", Some(client)) => {
            let (client, name) = (client.clone(), object.to_owned());
            tokio::spawn(async move {
                loop {
                    if let Ok(guard) = client.lock(&name).await {
                        let _ = guard.release().await;
                    }
                }
            });
        }
        ("outlast-ms", _) => tokio::time::sleep(Duration::from_millis(number().into())).await,
        ("check-held", _) => assert!(!guards.is_empty() && guards.iter().all(Guard::is_held)),
        ("check-lost", _) => assert!(!guards.is_empty() && !guards.iter().any(Guard::is_held)),
        ("release", _) => drop(try_join_all(guards.drain(..).map(Guard::release)).await?),
        _ => panic!("cannot {verb}"),
    }
    Ok(())
}

/// Takes "UID GID", where GID is a group besides the user's own.
fn become_user(ids: &str) {
    let (uid, gid) = ids.split_once(' ').unwrap();
    let (uid, groups) = (uid.parse().unwrap(), [gid.parse().unwrap()]);
    // SAFETY: the one pointer is valid for the length given.
    let results = unsafe { [libc::setgroups(1, groups.as_ptr()), libc::setgid(uid), libc::setuid(uid)] };
    assert_eq!(results, [0; 3]);
}

/// Forks a child that never execs, and that lives until the test closes our standard input.
fn fork(with_handlers: bool) {
    let (mut started, announcer) = io::pipe().unwrap();
    // SAFETY: the child makes only system calls, with valid arguments.
    unsafe {
        let pid = if with_handlers {
            libc::fork().into()
        } else {
            libc::syscall(libc::SYS_clone, libc::c_long::from(libc::SIGCHLD), ptr::null::<u8>(), 0, 0, 0)
        };
        assert!(pid >= 0);
        if pid == 0 {
            libc::close(announcer.as_raw_fd());
            let mut hangup = libc::pollfd { fd: 0, ..mem::zeroed() };
            libc::poll(&raw mut hangup, 1, -1);
            libc::_exit(0);
        }
    }
    drop(announcer);
    started.read_to_end(&mut Vec::new()).unwrap();
}
