//! Requests and their answers on a socket, in the simple query protocol.
//!
//! `postgres-protocol` makes and parses the messages. The client that is built on it, `tokio-postgres` 0.7, will not do:
//!
//! - It calls the program's `log` logger for every query and every poll of its socket, and no option turns that off.
//!   A logger that blocks on the I/O thread would cost every lease.
//! - It keeps the process id of the login to itself, and that is what tells a pooler from a server.
//! - It buffers a message of any length.

use std::collections::HashSet;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::{DataRowBody, Header, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::Postgres;
use super::errors::{self, Report};
use crate::backend::sql::{Answer, Answers, Dialect, Failure, Row};
use crate::backend::{EntryId, Event, Events};

/// Enough for the row of a queue with 200,000 entries. A longer message comes from another kind of server.
const LONGEST_MESSAGE: i32 = 16 << 20;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}
pub(super) type Socket = Box<dyn Stream>;

pub(super) fn ids(rows: &[Row], column: usize) -> HashSet<EntryId> {
    rows.iter().filter_map(|row| row.parse(column).map(EntryId)).collect()
}

/// For a column that is encoded as hexadecimal.
pub(super) fn from_hex(row: &Row, column: usize) -> Vec<u8> {
    let byte = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    row.bytes(column).chunks(2).map_while(byte).collect()
}

/// A connection that is logged in.
pub(super) struct Wire {
    writer: WriteHalf<Socket>,
    answers: mpsc::Receiver<Result<Vec<Answer>, Failure>>,
    /// The task that reads, which it must do between requests too, for notifications.
    reader: AbortHandle,
}

impl Wire {
    /// `buffer` has what was read past the login.
    pub(super) fn new(socket: Socket, mut buffer: BytesMut, events: Events, address: String) -> Self {
        let (mut socket, writer) = tokio::io::split(socket);
        let (sender, answers) = mpsc::channel(1);
        let reader = tokio::spawn(async move {
            let failure = loop {
                match read_answers(&mut socket, &mut buffer, &events).await {
                    Ok(answers) => drop(sender.send(answers).await),
                    Err(failure) => break failure,
                }
            };
            events.send(Event::Disconnected(failure.clone().into_fault(Postgres::PRODUCT, &address, false)));
            let _ = sender.send(Err(failure)).await;
        });
        Self { writer, answers, reader: reader.abort_handle() }
    }

    /// Sends statements in one round trip. The server runs them as one transaction, and undoes it if one fails.
    pub(super) async fn run(&mut self, statements: &[String]) -> Result<Vec<Answer>, Failure> {
        let mut request = BytesMut::new();
        frontend::query(&statements.join(";"), &mut request)?;
        send(&mut self.writer, &mut request).await?;
        let answers = self.answers.recv().await.unwrap_or_else(|| Err(errors::closed()))?;
        if answers.len() < statements.len() { Err(errors::unexpected()) } else { Ok(answers) }
    }

    pub(super) async fn close(&mut self) {
        let mut request = BytesMut::new();
        frontend::terminate(&mut request);
        let _ = send(&mut self.writer, &mut request).await;
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

/// Leaves `message` empty.
pub(super) async fn send(
    socket: &mut (impl AsyncWrite + Unpin),
    message: &mut BytesMut,
) -> Result<(), Failure> {
    socket.write_all_buf(message).await?;
    Ok(socket.flush().await?)
}

pub(super) async fn receive(
    socket: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
) -> Result<Message, Failure> {
    loop {
        let header = Header::parse(buffer).map_err(|_| errors::unexpected())?;
        if header.is_some_and(|header| header.len() > LONGEST_MESSAGE) {
            return Err(errors::unexpected());
        }
        if let Some(message) = Message::parse(buffer).map_err(|_| errors::unexpected())? {
            return Ok(message);
        }
        buffer.reserve(4096);
        if socket.read_buf(buffer).await? == 0 {
            return Err(errors::closed());
        }
    }
}

fn values(row: &DataRowBody) -> Option<Vec<Vec<u8>>> {
    let value =
        |range: Option<_>| range.and_then(|range| row.buffer().get(range)).map_or(Vec::new(), <[u8]>::to_vec);
    row.ranges().map(|range| Ok(value(range))).collect().ok()
}

/// Reads to the end of the next request's answers. The outer error is the end of the connection.
async fn read_answers(
    socket: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
    events: &Events,
) -> Result<Result<Vec<Answer>, Failure>, Failure> {
    let (mut answers, mut failure) = (Answers::default(), None);
    loop {
        match receive(socket, buffer).await? {
            Message::DataRow(row) => answers.add_row(values(&row).ok_or_else(errors::unexpected)?)?,
            Message::CommandComplete(done) => {
                // Such as `UPDATE 1`.
                let count = done.tag().ok().and_then(|tag| tag.rsplit(' ').next()?.parse().ok());
                answers.end_statement(count.unwrap_or(0))?;
            }
            Message::ErrorResponse(error) => match Report::new(error.fields()) {
                report if report.is_fatal => return Err(report.into()),
                report => failure = Some(report.into()),
            },
            // A commit that has given up its wait for the standby still succeeds, with only this warning.
            Message::NoticeResponse(notice) if Report::new(notice.fields()).file == "syncrep.c" => {
                return Err(errors::unreplicated());
            }
            Message::NotificationResponse(notification) => {
                let id = notification.message().ok().and_then(|id| id.parse().ok());
                id.into_iter().for_each(|id| events.send(Event::Changed(EntryId(id), None)));
            }
            Message::ReadyForQuery(_) => {
                events.heard();
                return Ok(failure.map_or(Ok(answers.finished), Err));
            }
            _ => {}
        }
    }
}
