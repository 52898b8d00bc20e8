//! A run inside another one re-enters, but only while the outer one holds that very lock.

use rustix::process::Signal;
use testbed::eventually;

use super::on_zookeeper_and_local;
use super::scene::{Scene, is_running, signal};

on_zookeeper_and_local!(
    nested_runs_share_the_token,
    only_an_equal_or_weaker_mode_re_enters,
    another_backend_is_another_lock,
    a_stranger_with_the_same_environment_waits,
    a_daemon_left_behind_queues,
    the_outer_run_keeps_the_lock_for_a_nested_one_in_the_background,
    a_loss_stops_the_nested_command,
);

fn nested_runs_share_the_token(scene: Scene) {
    for inner in [
        "turnlock run -n $NAME",
        "turnlock run -n $NAME turnlock run -n $NAME",
        "turnlock run -n $NAME.other turnlock run -n $NAME",
        "turnlock run -n $NAME --also $NAME.other turnlock run -n $NAME --also $NAME.other",
        // A bare environment, and the same backend under another URL.
        "env -i HOME=$HOME PATH=$PATH turnlock --url ${TURNLOCK_URL%%[?]*} run -n $NAME",
    ] {
        let script = format!("turnlock run $NAME -c 'echo $TURNLOCK_TOKEN; {inner} printenv TURNLOCK_TOKEN'");
        let output = scene.sh(&script).quiet_success();
        let tokens: Vec<_> = output.lines().collect();
        assert!(tokens.len() == 2 && tokens[0] == tokens[1], "{inner}: {output}");
    }
    scene.sh("turnlock run $NAME --also $NAME.b turnlock run -n $NAME.b true").quiet_success();
    assert!(scene.is_free());

    let outer = scene.start(&[], "turnlock run $NAME true; echo $?; read _");
    assert_eq!(outer.read_line(), "0");
    assert_eq!(scene.status().holders().len(), 1, "the nested run's end releases nothing");
}

fn only_an_equal_or_weaker_mode_re_enters(scene: Scene) {
    let nest = |outer: &str, inner: &str| {
        scene.sh(&format!("turnlock run {outer} $NAME turnlock run -n {inner} $NAME true"))
    };
    for (outer, inner) in [("-x", "-s"), ("-x", "--permits 2"), ("-s", "-s"), ("--permits 1", "--permits 1")]
    {
        nest(outer, inner).quiet_success();
    }
    for (outer, inner) in [("-s", "-x"), ("--permits 2", "-x"), ("--permits 2", "--permits 3")] {
        nest(outer, inner).fails(64, "make the outer one exclusive");
    }
}

fn another_backend_is_another_lock(scene: Scene) {
    let elsewhere = Scene::local();
    let _held = elsewhere.client.lock(&scene.name).wait().unwrap();
    let script = format!("turnlock run $NAME turnlock --url '{}' run -n -E 9 $NAME true", elsewhere.url());
    scene.sh(&script).fails(9, &scene.name);
}

fn a_stranger_with_the_same_environment_waits(scene: Scene) {
    let outer = scene.start(&[], "export -p > exported; echo; read _");
    outer.read_line();
    scene.sh(". ./exported; test $TURNLOCK_TOKEN && turnlock run -n -E 9 $NAME true").fails(9, &scene.name);
}

fn a_daemon_left_behind_queues(scene: Scene) {
    let daemon = "(sh await go; turnlock run -n -E 9 $NAME true; echo $? > code) &";
    assert_eq!(scene.start(&[], daemon).wait().code(), Some(0));
    let _held = scene.client.lock(&scene.name).wait().unwrap();
    scene.touch("go");
    assert_eq!(scene.await_line("code"), "9");
}

const IN_THE_BACKGROUND: &str =
    "turnlock run $NAME -c 'echo $$ > inner; sh await go; echo done > log' & sh await inner; echo $$ > outer";

fn the_outer_run_keeps_the_lock_for_a_nested_one_in_the_background(scene: Scene) {
    let outer = scene.start(&[], IN_THE_BACKGROUND);
    let command = scene.await_pid("outer");
    eventually("the outer command to end", || !is_running(command));
    let next = scene.enqueue(&[], "cat log");
    scene.touch("go");
    assert_eq!(next.read_line(), "done");
    assert_eq!(outer.wait().code(), Some(0));
}

fn a_loss_stops_the_nested_command(scene: Scene) {
    let outer = scene.start(&[], "turnlock run $NAME -c '. ./family; . ./idle' & sh await started");
    scene.await_pid("started");
    let next = scene.enqueue(&[], "echo running: $(sh survivors)");
    let token = scene.status().holders()[0].token().unwrap();
    scene.client.break_lock(&scene.name, token).wait().unwrap();
    assert_eq!(next.read_line(), "running:");
    assert_eq!(outer.wait().code(), Some(75));
}

#[test]
fn a_nested_run_stops_its_command_if_the_outer_one_is_killed_whole() {
    let scene = Scene::local();
    let outer = scene.start(&[], "(turnlock run $NAME -c '. ./family; . ./idle'; echo $? > code) & . ./idle");
    scene.await_pid("started");
    outer.freeze();
    signal(scene.keeper(), Signal::KILL);
    outer.kill();
    assert_eq!(scene.await_line("code"), "75");
    assert_eq!(scene.survivors(), [""; 0]);
}

#[test]
fn a_nested_run_has_its_own_max_hold() {
    let scene = Scene::local();
    let script = "turnlock run $NAME -c 'turnlock run --max-hold 0.1 $NAME sh idle; echo $?'";
    assert_eq!(scene.sh(script).fails(0, "--max-hold").stdout, "75\n");
}
