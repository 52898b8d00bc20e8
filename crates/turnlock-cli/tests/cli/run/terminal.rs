//! `turnlock run` under a person's hands.
//!
//! Typed keys show on the screen, so what a test expects is computed: `$((6*7))` is typed, and 42 is output.

use std::fs;

use rustix::process::Signal;
use testbed::eventually;

use super::on_zookeeper_and_local;
use super::scene::{Scene, is_running, state};
use crate::support::Sandbox;
use crate::support::pty::Terminal;

on_zookeeper_and_local!(
    ctrl_c_reaches_the_command_once,
    ctrl_z_keeps_the_lock_and_fg_resumes,
    a_wait_shows_the_holder_and_the_place_in_line,
);

fn interactive_shell(scene: &Scene) -> Terminal {
    let mut bash = scene.command("bash");
    let mut terminal =
        Terminal::start(bash.args(["--norc", "--noprofile", "--noediting"]).env("PS1", "prompt> "));
    terminal.expect("prompt> ");
    terminal
}

fn run_alone(scene: &Scene, script: &str) -> Terminal {
    Terminal::start(&mut scene.turnlock(["run", &scene.name, "-c", script]))
}

#[test]
fn a_command_can_prompt() {
    let scene = Scene::local();
    let mut terminal = interactive_shell(&scene);
    terminal.send("turnlock run x -c 'test -t 1 && echo $((6*7))? && read n < /dev/tty && echo $((n*2))'\n");
    terminal.expect("42?");
    terminal.send("111\n");
    terminal.expect("222");
}

#[test]
fn a_pager_further_down_the_pipeline_has_the_terminal() {
    let scene = Scene::local();
    let mut terminal = interactive_shell(&scene);
    terminal.send("turnlock run x -c 'echo $((6*7)); sh await go' | { head -1; read n < /dev/tty; ");
    terminal.send("echo $((n*2)); touch go; }; echo codes ${PIPESTATUS[*]}\n");
    terminal.expect("42");
    terminal.send("111\n");
    terminal.expect("222");
    terminal.expect("codes 0 0");
}

fn ctrl_c_reaches_the_command_once(scene: Scene) {
    let script =
        "trap 'n=$((n+1)); echo seen $n' INT; trap 'echo total $n.; exit' USR1; echo ready; . ./idle";
    let mut terminal = run_alone(&scene, script);
    terminal.expect("ready");
    // A copy from the front could otherwise merge with the terminal's.
    terminal.process.freeze();
    terminal.send("\x03");
    terminal.expect("seen 1");
    terminal.process.thaw();
    eventually("the front to handle its INT", || {
        let status = fs::read_to_string(format!("/proc/{}/status", terminal.process.pid())).unwrap();
        status.contains("ShdPnd:\t0000000000000000") && status.contains("State:\tS")
    });
    terminal.process.signal(Signal::USR1);
    terminal.expect("total 1.");
}

#[test]
fn ctrl_c_reaches_a_command_that_left_the_process_group() {
    let scene = Scene::local();
    let mut terminal = run_alone(&scene, "exec setsid sh -c 'echo ready; . ./idle'");
    terminal.expect("ready");
    terminal.send("\x03");
    assert_eq!(terminal.process.wait().code(), Some(130));
}

#[test]
fn remains_are_stopped_even_if_the_command_exits_on_ctrl_c_before_the_front_notices() {
    let scene = Scene::local();
    let mut terminal = run_alone(&scene, "trap 'exit 0' INT; . ./family; . ./idle");
    let command = scene.await_pid("started");
    terminal.process.freeze();
    terminal.send("\x03");
    eventually("the command to be reaped", || state(command).is_none());
    terminal.process.thaw();
    assert_eq!(terminal.process.wait().code(), Some(0));
    assert_eq!(scene.survivors(), [""; 0]);
}

#[test]
fn ctrl_c_ends_a_shells_loop() {
    let scene = Scene::local();
    let script = "for i in 1 2; do turnlock run x -c \"echo round $i; exec cat\"; done";
    let mut terminal = Terminal::start(scene.command("bash").args(["-c", script]));
    terminal.expect("round 1");
    terminal.send("\x03");
    assert!(!terminal.process.wait().success());
    assert!(!terminal.screen().contains("round 2"));
}

fn ctrl_z_keeps_the_lock_and_fg_resumes(scene: Scene) {
    let mut terminal = interactive_shell(&scene);
    terminal.send("turnlock run $NAME -c 'echo $$ > started; read n; echo $((n*2)); exit 7'\n");
    let command = scene.await_pid("started");
    terminal.send("\x1a");
    terminal.expect("Stopped");
    eventually("the command to stop", || state(command) == Some('T'));
    scene.sh("turnlock run -n $NAME true").fails(1, &scene.name);
    terminal.send("fg; echo code $?\n");
    eventually("the command to go on", || state(command) != Some('T'));
    terminal.send("111\n");
    terminal.expect("222");
    terminal.expect("code 7");
    assert!(scene.is_free());
}

#[test]
fn a_command_that_suspends_only_itself_returns_to_the_shell() {
    let scene = Scene::local();
    let mut terminal = interactive_shell(&scene);
    terminal.send("turnlock run $NAME -c 'kill -TSTP $$; exit 7'\n");
    terminal.expect("Stopped");
    terminal.send("fg; echo code $?\n");
    terminal.expect("code 7");
}

#[test]
fn a_suspended_waiter_starts_only_after_fg() {
    let scene = Scene::local();
    let held = scene.client.lock(&scene.name).wait().unwrap();
    let mut terminal = interactive_shell(&scene);
    terminal.send("turnlock run $NAME -c 'echo ran >> log'\n");
    terminal.expect("number 1 in line");
    terminal.send("\x1a");
    terminal.expect("Stopped");
    held.release().unwrap();
    scene.sh("turnlock run -w 0.3 $NAME true").fails(1, &scene.name);
    terminal.send("echo fg >> log; fg; echo code $?\n");
    terminal.expect("code 0");
    assert_eq!(scene.read("log"), "fg\nran\n");
}

fn a_wait_shows_the_holder_and_the_place_in_line(scene: Scene) {
    let _held = scene.client.lock(&scene.name).label("night\x1b[2J\u{202e}ly").wait().unwrap();
    let ahead = scene.enqueue(&[], "true");
    let mut terminal = run_alone(&scene, "true");
    terminal.expect("number 2 in line; held by");
    terminal.expect(&format!(r#"(pid {}) for "night\u{{1b}}[2J\u{{202e}}ly""#, std::process::id()));
    ahead.signal(Signal::TERM);
    terminal.expect("number 1 in line");
    terminal.send("\x03");
    assert_eq!(terminal.process.wait().code(), Some(130));
    assert!(scene.status().waiters().is_empty());
    assert!(!terminal.screen().contains(['\x1b', '\u{202e}']) && !terminal.screen().contains("this machine"));
}

#[test]
fn an_unset_url_shows_that_the_lock_covers_one_machine() {
    let sandbox = Sandbox::local();
    Terminal::start(&mut sandbox.turnlock(["run", "x", "true"])).expect("this machine only");
}

#[test]
fn closing_the_shell_hangs_up_on_the_job_and_frees_the_lock() {
    let scene = Scene::local();
    let mut terminal = interactive_shell(&scene);
    terminal.send("turnlock run $NAME -c '. ./family; . ./idle'\n");
    scene.await_pid("started");
    let keeper = scene.keeper();
    terminal.process.signal(Signal::HUP);
    eventually("the keeper to end", || !is_running(keeper));
    assert!(scene.is_free() && scene.survivors().is_empty());
}

#[test]
fn no_color_turns_colours_off() {
    let sandbox = Sandbox::local();
    for (no_color, coloured) in [("", true), ("1", false)] {
        let mut terminal = Terminal::start(sandbox.turnlock(["run", "--help"]).env("NO_COLOR", no_color));
        terminal.expect("Examples:");
        assert_eq!(terminal.screen().contains('\x1b'), coloured);
    }
}
