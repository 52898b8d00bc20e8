//! Hands the messages on a session's channel to the entries that they are for.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use redis::{PushInfo, PushKind, Value};
use tokio::sync::Notify;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use super::reply::Sighting;
use crate::backend::EntryId;

pub(super) enum Letter {
    /// The queue as it was when the entry's turn may have come.
    Seen(Sighting),
    ReadAgain,
}

/// Keeps a letter for one entry, and its ticket.
#[derive(Default)]
pub(super) struct Mailbox {
    letter: Mutex<Option<Letter>>,
    arrived: Notify,
    /// Known once an add has been answered.
    pub(super) ticket: Mutex<Option<u64>>,
}

impl Mailbox {
    fn put(&self, letter: Letter) {
        let mut unread = self.letter.lock();
        // Those that come with replies and those that are pushed may pass each other, so neither is the latest.
        *unread = Some(if unread.is_some() { Letter::ReadAgain } else { letter });
        drop(unread);
        self.arrived.notify_one();
    }

    pub(super) fn take(&self) -> Option<Letter> {
        self.letter.lock().take()
    }

    pub(super) async fn next(&self) -> Letter {
        loop {
            match self.take() {
                Some(letter) => return letter,
                None => self.arrived.notified().await,
            }
        }
    }
}

pub(super) struct Mailroom {
    pub(super) channel: String,
    mailboxes: Mutex<BTreeMap<EntryId, Arc<Mailbox>>>,
}

impl Mailroom {
    pub(super) fn new(channel: String) -> Self {
        Self { channel, mailboxes: Mutex::default() }
    }

    pub(super) fn register(&self, id: EntryId) -> Arc<Mailbox> {
        self.mailboxes.lock().entry(id).or_default().clone()
    }

    /// An entry's ticket as the script takes it: empty if it is not known.
    pub(super) fn ticket_argument(&self, id: EntryId) -> String {
        let ticket = self.mailboxes.lock().get(&id).and_then(|mailbox| *mailbox.ticket.lock());
        ticket.map(|ticket| ticket.to_string()).unwrap_or_default()
    }

    pub(super) fn unregister(&self, id: EntryId) {
        self.mailboxes.lock().remove(&id);
    }

    pub(super) fn receive(&self, push: &PushInfo) {
        if let (PushKind::Message, [_channel, Value::BulkString(message)]) = (&push.kind, &push.data[..]) {
            self.deliver(message);
        }
    }

    /// A message is an entry's id, and may go on with a reply to a read.
    pub(super) fn deliver(&self, message: &[u8]) {
        if let Some((id, rest)) = message.split_at_checked(Hyphenated::LENGTH)
            && let Ok(id) = Uuid::try_parse_ascii(id)
            && let Some(mailbox) = self.mailboxes.lock().get(&EntryId(id))
        {
            let reply = redis::parse_redis_value(rest).ok().and_then(|v| redis::from_redis_value(v).ok());
            mailbox.put(reply.and_then(Sighting::new).map_or(Letter::ReadAgain, Letter::Seen));
        }
    }

    pub(super) fn alert_all(&self) {
        for mailbox in self.mailboxes.lock().values() {
            mailbox.put(Letter::ReadAgain);
        }
    }
}
