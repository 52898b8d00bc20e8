//! What passes through to the command and back, as if `turnlock` were not there.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::process::Signal;
use testbed::Process;

use super::scene::Scene;
use crate::support::{Outcome, Sandbox};

#[test]
fn streams_pass_through_and_success_is_silent() {
    let sandbox = Sandbox::local();
    assert_eq!(sandbox.sh("printf 'b\\na\\n' | turnlock run x -- sort | tr ab AB").quiet_success(), "A\nB\n");
    assert_eq!(sandbox.sh("turnlock run x -c 'echo oops >&2'").stderr, "oops\n");
    assert!(sandbox.path(".local/state/turnlock").is_dir());
}

#[test]
fn exit_codes_pass_through() {
    let sandbox = Sandbox::local();
    for (script, code) in
        [("exit 0", 0), ("exit 42", 42), ("exit 255", 255), ("kill $$", 143), ("kill -INT $$", 130)]
    {
        let outcome = Outcome::of(&mut sandbox.turnlock(["run", "x", "-c", script]));
        assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(code), ""), "{script}");
    }
}

#[test]
fn a_command_that_cannot_start_has_its_own_code() {
    let sandbox = Sandbox::local();
    sandbox.sh("turnlock run x -- no-such-program").fails(127, "not found: \"no-such-program\"");
    sandbox.sh("turnlock run x -- 'echo hello'").fails(127, "use -c");
    sandbox.sh("echo true > plain; turnlock run x -- ./plain").fails(126, "Permission denied");
    sandbox.sh("turnlock run -n x true").quiet_success();
}

#[test]
fn the_command_learns_its_name_and_token() {
    let scene = Scene::local();
    let run = scene.start(&[], "echo $TURNLOCK_NAME $TURNLOCK_TOKEN $TURNLOCK_TOKENS; read _");
    let line = run.read_line();
    let (name, token) = (&scene.name, scene.status().holders()[0].token().unwrap());
    assert_eq!(line, format!(r#"{name} {token} {{"{name}":"{token}"}}"#));
}

#[test]
fn arguments_are_bytes() {
    let sandbox = Sandbox::local();
    let mut command = sandbox.turnlock(["run", "x", "sh", "-c", "printf %s \"$0$V\" | od -An -tx1"]);
    command.arg(OsStr::from_bytes(b"\xff\xfe")).env("V", OsStr::from_bytes(b"\xfd"));
    assert_eq!(Outcome::of(&mut command).quiet_success().trim(), "ff fe fd");
}

#[test]
fn the_command_has_the_callers_descriptors_and_no_others() {
    let sandbox = Sandbox::local();
    let list = |wrapper: &str| sandbox.sh(&format!("{wrapper} ls /proc/self/fd 7> seven")).quiet_success();
    assert!(list("").contains("7\n"));
    assert_eq!(list("turnlock run x turnlock run x"), list(""));
    sandbox.sh("turnlock run x -c 'echo hello >&7' 7> seven").quiet_success();
    assert_eq!(sandbox.read("seven"), "hello\n");
}

#[test]
fn a_pipe_closes_when_the_command_closes_it() {
    let scene = Scene::local();
    // In each, the command ends only after the other end of the pipe has noticed.
    for script in [
        "turnlock run x -c 'exec >&-; sh await seen' | { cat; touch seen; }",
        "turnlock run x -c 'exec 7>&-; sh await seen' 7>&1 > /dev/null | { cat; touch seen; }",
        "{ yes; touch seen; } | turnlock run x -c 'exec <&-; sh await seen'",
    ] {
        scene.sh(&format!("rm -f seen; {script}")).quiet_success();
    }
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let sandbox = Sandbox::local();
    assert_eq!(sandbox.sh("{ turnlock run x yes; echo $? > code; } | head -1").quiet_success(), "y\n");
    assert_eq!(sandbox.read("code"), "141\n");
    // The reader is gone before anything is written.
    let script = "mkfifo pipe; exec 3<> pipe 4> pipe 3<&-
        turnlock --help >&4; echo $?; turnlock run --verbose x true 2>&4; echo $?";
    assert_eq!(sandbox.sh(script).quiet_success(), "0\n0\n");
}

#[test]
fn ignored_and_blocked_signals_pass_through() {
    let sandbox = Sandbox::local();
    let mut seen = Vec::new();
    for setup in ["env", "env --ignore-signal=HUP,PIPE,CHLD,INT", "env --block-signal=TERM,CHLD,ALRM"] {
        let show = |wrapper: &str| {
            sandbox.sh(&format!("{setup} {wrapper} grep -E 'Sig(Blk|Ign)' /proc/self/status")).quiet_success()
        };
        let direct = show("");
        assert_eq!(show("turnlock run x"), direct, "{setup}");
        assert!(!seen.contains(&direct));
        seen.push(direct);
    }
}

#[test]
fn under_nohup_a_hangup_changes_nothing() {
    let scene = Scene::local();
    let job = "trap 'exit 0' USR1; sh polite child > /dev/null & echo $! > started; . ./idle";
    let front = Process::spawn(scene.command("nohup").args(["turnlock", "run", "x", "-c", job]));
    scene.await_pid("pids");
    front.signal(Signal::HUP);
    front.signal(Signal::USR1);
    assert_eq!(front.wait().code(), Some(0));
    assert_eq!(scene.survivors().len(), 1, "neither signal is a reason to end the daemon");
}
