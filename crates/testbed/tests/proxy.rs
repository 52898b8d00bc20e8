//! The fault proxy, seen from both ends of real connections.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use testbed::{Direction, PATIENCE, Port, Proxy, Traffic, eventually};

struct Rig {
    listener: TcpListener,
    proxy: Proxy,
}

impl Rig {
    fn new() -> Rig {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        Rig { proxy: Proxy::to(listener.local_addr().unwrap()), listener }
    }

    /// The client's end and the server's.
    fn connect(&self) -> (TcpStream, TcpStream) {
        (TcpStream::connect(self.proxy.addr()).unwrap(), self.listener.accept().unwrap().0)
    }
}

fn send(mut socket: &TcpStream, text: &str) {
    socket.write_all(text.as_bytes()).unwrap();
}

#[track_caller]
fn expect(mut socket: &TcpStream, text: &str) {
    let mut bytes = vec![0; text.len()];
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.read_exact(&mut bytes).unwrap();
    assert!(bytes == text.as_bytes(), "other bytes arrived");
}

#[track_caller]
fn pass(from: &TcpStream, to: &TcpStream, text: &str) {
    send(from, text);
    expect(to, text);
}

fn read_within(mut socket: &TcpStream, limit: Duration) -> Result<usize, ErrorKind> {
    socket.set_read_timeout(Some(limit)).unwrap();
    socket.read(&mut [0]).map_err(|error| error.kind())
}

#[track_caller]
fn expect_nothing(socket: &TcpStream) {
    assert_eq!(read_within(socket, Duration::from_millis(100)), Err(ErrorKind::WouldBlock));
}

#[track_caller]
fn expect_reset(socket: &TcpStream) {
    assert_eq!(read_within(socket, PATIENCE), Err(ErrorKind::ConnectionReset));
}

#[track_caller]
fn expect_refusal(proxy: &Proxy) {
    match TcpStream::connect(proxy.addr()) {
        Ok(client) => expect_reset(&client),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

#[test]
fn counts_and_records_what_it_relays() {
    let rig = Rig::new();
    rig.proxy.record();
    let (client, server) = rig.connect();
    pass(&server, &client, "hello");
    pass(&client, &server, "one ");
    pass(&client, &server, "flight");
    pass(&server, &client, "ok");
    pass(&client, &server, "!");
    assert_eq!(rig.proxy.traffic(), Traffic { to_server_bytes: 11, to_client_bytes: 7, flights: 2 });
    assert_eq!(rig.proxy.recorded(Direction::ToServer), b"one flight!");

    drop((rig.connect(), client, server));
    eventually("both connections close", || rig.proxy.connections() == 0);
    assert_eq!(rig.proxy.peak_connections(), 2);
}

#[test]
fn relays_more_than_the_sockets_can_buffer() {
    let rig = Rig::new();
    let (client, server) = rig.connect();
    pass(&client, &server, &"0123456".repeat(2_000_000));
}

#[test]
fn silence_holds_bytes_and_closes_one_way_until_restored() {
    let rig = Rig::new();
    rig.proxy.silence(Direction::ToServer);
    let (client, server) = rig.connect();
    send(&client, "held");
    pass(&server, &client, "passes");
    drop(client);
    expect_nothing(&server);
    rig.proxy.restore();
    expect(&server, "held");
    assert_eq!(read_within(&server, PATIENCE), Ok(0));
}

#[test]
fn refuse_discards_held_bytes_and_turns_newcomers_away() {
    let rig = Rig::new();
    let (client, server) = rig.connect();
    rig.proxy.silence(Direction::Both);
    send(&client, "never arrives");
    rig.proxy.refuse();
    expect_reset(&client);
    expect_reset(&server);
    expect_refusal(&rig.proxy);
    rig.proxy.restore();
    let (client, server) = rig.connect();
    pass(&client, &server, "back");
}

#[test]
fn delay_makes_bytes_late() {
    let rig = Rig::new();
    let (client, server) = rig.connect();
    let (start, delay) = (Instant::now(), Duration::from_millis(150));
    rig.proxy.delay(Direction::ToClient, delay);
    pass(&server, &client, "late");
    assert!(start.elapsed() >= delay);
}

#[test]
fn loses_one_reply_even_when_the_needle_is_split() {
    let rig = Rig::new();
    let trigger = rig.proxy.lose_reply_to(b"create");
    let (client, server) = rig.connect();
    pass(&client, &server, "cre");
    pass(&client, &server, "ate");
    assert!(!trigger.fired());
    send(&server, "done");
    expect_reset(&client);
    assert!(trigger.fired());

    let (client, server) = rig.connect();
    pass(&client, &server, "create");
    pass(&server, &client, "done");
}

#[test]
fn a_cut_request_never_arrives() {
    let rig = Rig::new();
    let trigger = rig.proxy.cut_before(b"delete");
    let (client, server) = rig.connect();
    pass(&client, &server, "create");
    send(&client, "delete");
    expect_reset(&server);
    assert!(trigger.fired());
    expect_refusal(&rig.proxy);
}

#[test]
fn a_server_that_is_down_resets_the_client() {
    let nobody = Port::reserve();
    expect_refusal(&Proxy::to(nobody.addr()));
}
