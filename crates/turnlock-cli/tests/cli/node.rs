//! `turnlock node`.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};
use testbed::{Direction, Kind, Process, Proxy, Server};

use crate::support::pty::Terminal;
use crate::support::{Outcome, Sandbox};

/// Runs commands inside a chroot of their own.
struct Tree(Sandbox);

impl Tree {
    fn new() -> Self {
        Self::at(&Server::shared(Kind::ZooKeeper).url(), "")
    }

    fn at(url: &str, options: &str) -> Self {
        let outside = Sandbox::on(Kind::ZooKeeper);
        outside.sh("turnlock node create /$NAME").quiet_success();
        Self(Sandbox::at(format!("{url}/{}{options}", outside.name)))
    }

    fn node(&self, arguments: &str) -> Outcome {
        self.0.sh(&format!("turnlock node {arguments}"))
    }

    #[track_caller]
    fn ok(&self, arguments: &str) -> String {
        self.node(arguments).quiet_success()
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{arguments} --json"))).unwrap()
    }

    fn spawn(&self, arguments: &str) -> Process {
        Process::spawn(&mut self.0.shell(&format!("exec turnlock node {arguments} 2>errors")))
    }
}

#[test]
fn a_node_lives_through_create_set_and_rm() {
    let tree = Tree::new();
    assert_eq!(tree.ok("create -p /app/config/ blue"), "/app/config\n");
    assert_eq!(tree.ok("get //app//config/"), "blue");
    tree.ok("set -v 0 /app/config -5");
    tree.ok("set -v -1 /app/config -- --red");
    assert_eq!(tree.ok("get /app/config"), "--red");

    let text = tree.ok("stat /app/config");
    let names: Vec<_> = text.lines().map(|line| line.split_once(" = ").unwrap().0).collect();
    let expected = "cZxid ctime mZxid mtime pZxid cversion dataVersion aclVersion ephemeralOwner dataLength \
                    numChildren";
    assert_eq!(names.join(" "), expected);
    assert!(text.contains("dataVersion = 2\n") && text.contains("ephemeralOwner = 0x0\n"), "{text}");
    let stat = tree.json("stat /app/config");
    assert_eq!((&stat["dataVersion"], &stat["dataLength"]), (&json!(2), &json!(5)));
    assert!(humantime::parse_rfc3339(stat["mtime"].as_str().unwrap()).is_ok());

    tree.ok("delete -v 2 /app/config");
    tree.node("stat /app/config").fails(1, "/app/config does not exist");
}

#[test]
fn each_refusal_has_its_own_message_and_changes_nothing() {
    let tree = Tree::new();
    tree.ok("create -p /a/b kept");
    for (arguments, code, words) in [
        ("get /x", 1, "/x does not exist"),
        ("ls -R /x", 1, "/x does not exist"),
        ("set /x 1", 1, "/x does not exist"),
        ("rm -r /x", 1, "/x does not exist"),
        ("create /x/y", 1, "add -p"),
        ("create -p /a/b other", 1, "already exists"),
        ("create /", 1, "already exists"),
        ("rm /a", 1, "not empty"),
        ("set -v 7 /a/b other", 1, "another version"),
        ("rm -r -v 7 /a", 1, "another version"),
        ("rm -r //", 64, "root cannot be removed"),
        ("get a/b", 64, "starts with a slash"),
        ("rm -r /a/b/..", 64, "no `.` or `..`"),
        ("create /🔒", 64, "emoji"),
        ("set /a/b - </dev/zero", 64, "64 MiB"),
        ("get /a --url local:", 64, "zk://"),
    ] {
        tree.node(arguments).fails(code, words);
    }
    tree.0.sh("head -c 1100000 /dev/zero | turnlock node set /a/b -").fails(69, "jute.maxbuffer");
    assert_eq!(tree.ok("get /a/b"), "kept");
    Sandbox::local().sh("turnlock node ls /").fails(64, "needs ZooKeeper");
}

#[test]
fn lists_and_removes_a_tree() {
    let tree = Tree::new();
    tree.ok("create -p /t/a-z");
    assert_eq!(tree.ok("create -ps /t/a/"), "/t/a/0000000000\n");
    assert_eq!(tree.ok("create -s /t/a/job-"), "/t/a/job-0000000001\n");
    assert_eq!(tree.ok("ls /t/"), "a\na-z\n");
    assert_eq!(tree.ok("ls -R /t"), "/t\n/t/a\n/t/a/0000000000\n/t/a/job-0000000001\n/t/a-z\n");
    assert_eq!(tree.json("ls"), json!(["t"]));

    // More nodes than are sent at once.
    tree.ok(&format!("create -p /t{}", "/d".repeat(300)));
    tree.ok("rm -r /t");
    assert_eq!(tree.ok("ls -R /"), "/\n");
}

#[test]
fn data_is_unharmed_in_a_pipe_and_harmless_on_a_terminal() {
    let tree = Tree::new();
    let bytes: Vec<u8> = (0..=255).cycle().take(500_000).collect();
    fs::write(tree.0.path("in"), &bytes).unwrap();
    tree.ok("create /blob - <in");
    tree.ok("get /blob | cat >out");
    assert!(fs::read(tree.0.path("out")).unwrap() == bytes);
    assert_eq!(tree.ok("get /blob | head -c 1"), "\0");

    tree.ok("create '/a\u{202e}b' \"$(printf '\\033[2J\\377\\t库存\\nend')\"");
    assert_eq!(tree.ok("ls /"), "a\u{202e}b\nblob\n");
    let mut terminal =
        Terminal::start(&mut tree.0.shell("turnlock node get /a\u{202e}b; turnlock node ls /"));
    terminal.expect("blob\r\n");
    assert_eq!(terminal.screen(), "\\u{1b}[2J\\xff\t库存\r\nend\r\na\\u{202e}b\r\nblob\r\n");
}

#[test]
fn an_ephemeral_node_lasts_until_the_end_of_input_or_ctrl_c() {
    let tree = Tree::new();
    let keeper = tree.spawn("create -e /here me");
    assert_eq!(keeper.read_line(), "/here");
    assert_ne!(tree.json("stat /here")["ephemeralOwner"], "0x0");
    tree.node("create /here/child").fails(1, "ephemeral node has no children");
    keeper.close_stdin();
    assert!(keeper.wait().success());
    tree.node("stat /here").fails(1, "does not exist");

    let mut terminal = Terminal::start(&mut tree.0.turnlock(["node", "create", "-es", "/here-"]));
    terminal.expect("/here-0000000001");
    terminal.send("\x03");
    assert_eq!(terminal.process.wait().code(), Some(130));
    assert_eq!(tree.ok("ls /"), "");
}

#[test]
fn an_ephemeral_node_outlasts_input_that_was_its_data_and_reports_its_removal() {
    let tree = Tree::new();
    let keeper = tree.spawn("create -e /here -");
    keeper.send_line("me");
    keeper.close_stdin();
    assert_eq!(keeper.read_line(), "/here");
    assert_eq!(tree.ok("get /here"), "me\n");
    tree.ok("rm /here");
    assert_eq!(keeper.wait().code(), Some(75));
    assert!(tree.0.read("errors").contains("someone removed it"));
}

#[test]
fn watch_reports_every_change() {
    let tree = Tree::new();
    let (plain, deep) = (tree.spawn("watch /w"), tree.spawn("watch -R --json /w"));
    let next_json = || serde_json::from_str::<Value>(&deep.read_line()).unwrap();
    assert_eq!(plain.read_line(), "Watching /w");
    assert_eq!(next_json()["event"], "Watching");
    for arguments in ["create /w", "set /w 1", "create /w/c", "rm -r /w"] {
        tree.ok(arguments);
    }
    for event in ["Created", "DataChanged", "ChildrenChanged", "ChildrenChanged", "Deleted"] {
        assert_eq!(plain.read_line(), format!("Node{event} /w"));
    }
    for (event, path) in [("Created", "/w"), ("DataChanged", "/w"), ("Created", "/w/c"), ("Deleted", "/w/c")]
    {
        assert_eq!(next_json(), json!({ "event": format!("Node{event}"), "path": path }));
    }
    plain.signal(Signal::TERM);
    assert_eq!(plain.wait().code(), Some(143));
    assert_eq!(tree.ok("watch /w | head -1"), "Watching /w\n");
}

#[test]
fn a_silent_server_ends_every_command() {
    let server = Server::shared(Kind::ZooKeeper);
    let proxy = Proxy::to(server.addr());
    let tree = Tree::at(&server.url_via(&proxy), "?lease=4s&connect_timeout=4s");
    let (watch, keeper) = (tree.spawn("watch /w"), tree.spawn("create -e /here"));
    assert_eq!((watch.read_line(), keeper.read_line()), ("Watching /w".into(), "/here".into()));
    proxy.lose_reply_to(b"unanswered");
    tree.node("create /unanswered").fails(69, "may have been made");

    proxy.silence(Direction::Both);
    tree.node("get /here").fails(69, &proxy.addr().to_string());
    assert_eq!(watch.read_line(), "Disconnected /w");
    assert_eq!((watch.wait().code(), keeper.wait().code()), (Some(69), Some(75)));
}

#[test]
fn the_password_can_come_from_the_environment() {
    let tree = Tree::at(&format!("zk://ada@{}", Server::shared(Kind::ZooKeeper).addr()), "");
    tree.0.sh("TURNLOCK_PASSWORD=right turnlock node create /private secret").quiet_success();
    assert_eq!(tree.0.sh("TURNLOCK_PASSWORD=right turnlock node get /private").quiet_success(), "secret");
    tree.0.sh("TURNLOCK_PASSWORD=wrong turnlock node set /private x").fails(69, "no permission");
}
