//! A database for each test, and the checks that several tests share.

use std::net::SocketAddr;
use std::time::Duration;

use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use testbed::{Kind, Server, eventually, unique};
use tokio::task::JoinHandle;
use turnlock::{Client, Error, ErrorKind, Guard};

/// An empty database, on the shared server unless a test needs its own.
pub(super) struct Database<'a> {
    pub(super) server: &'a Server,
    pub(super) name: String,
}

impl<'a> Database<'a> {
    pub(super) fn new() -> Self {
        Self::on(Server::shared(Kind::sql()))
    }

    pub(super) fn on(server: &'a Server) -> Self {
        let name = unique("db");
        server.sql(&format!("CREATE DATABASE {name}"));
        Self { server, name }
    }

    pub(super) fn url(&self) -> String {
        self.url_as("root", self.server.addr())
    }

    pub(super) fn url_as(&self, account: &str, addr: SocketAddr) -> String {
        format!("mysql://{account}@{addr}/{}", self.name)
    }

    pub(super) async fn client(&self) -> Client {
        connect(&self.url()).await
    }

    #[track_caller]
    pub(super) fn sql(&self, statements: &str) -> String {
        self.server.sql(&format!("USE {}; {statements}", self.name)).trim_end().to_owned()
    }

    /// A connection that has run `statements` in a transaction, and holds their row locks until it commits.
    pub(super) async fn begin(&self, statements: &str) -> Conn {
        let mut connection = Conn::from_url(self.url() + "?prefer_socket=false").await.unwrap();
        connection.query_drop("START TRANSACTION").await.unwrap();
        connection.query_drop(statements).await.unwrap();
        connection
    }

    #[track_caller]
    pub(super) fn await_entries(&self, count: usize) {
        let present = || self.sql("SELECT COUNT(*) FROM turnlock_entries") == count.to_string();
        eventually(&format!("{count} entries"), present);
    }

    /// Waits until the server is running a statement that starts with `start`.
    #[track_caller]
    pub(super) fn await_statement(&self, start: &str) {
        let query = format!(
            "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE '{start}%'"
        );
        eventually(start, || !self.sql(&query).is_empty());
    }
}

/// The SQL blocks of the manual's page, in order: the DDL, the operator's query and the grants.
pub(super) fn documented_sql() -> [&'static str; 3] {
    let blocks = include_str!("../../../../../docs/mysql.md").split("```sql\n").skip(1);
    blocks.map(|block| block.split_once("```").unwrap().0).collect::<Vec<_>>().try_into().unwrap()
}

pub(super) async fn connect(url: &str) -> Client {
    turnlock::connect(url).await.unwrap()
}

/// Why connecting is refused.
pub(super) async fn refusal(url: &str) -> String {
    let error = turnlock::connect(url).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    error.to_string()
}

#[track_caller]
pub(super) fn assert_mentions(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

pub(super) async fn assert_busy(client: &Client, name: &str) {
    let error = client.lock(name).try_now().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy, "{error}");
}

pub(super) async fn soon<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("a minute has passed")
}

pub(super) fn wait_for(client: &Client, name: &str) -> JoinHandle<Result<Guard, Error>> {
    tokio::spawn(client.lock(name).into_future())
}

/// Takes `name`, is refused it, waits for it, and gets it with a greater token.
pub(super) async fn hand_over(url: &str, name: &str) {
    let (first, second) = (connect(url).await, connect(url).await);
    let held = first.lock(name).label(name).await.unwrap();
    assert_busy(&second, name).await;
    let waiter = wait_for(&second, name);
    soon(async { while first.status(name).await.unwrap().waiters().is_empty() {} }).await;
    let listed = first.list(name).await.unwrap();
    assert_eq!(listed[0].holders()[0].label(), Some(name));

    let token = held.token();
    held.release().await.unwrap();
    let next = soon(waiter).await.unwrap().unwrap();
    assert!(next.token() > token);
    next.release().await.unwrap();
}
