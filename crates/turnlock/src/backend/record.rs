//! The description of an entry that every backend stores: one line of JSON.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::mode::Mode;

/// Readers ignore fields that they do not know, so only a change of meaning needs a new version.
const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) mode: Mode,
    pub(crate) label: Arc<str>,
    pub(crate) host: Arc<str>,
    pub(crate) user: Arc<str>,
    pub(crate) pid: u32,
    /// How long a safe break must wait for this entry's owner.
    pub(crate) lease: Duration,
}

#[derive(Serialize, Deserialize)]
struct Json<'a> {
    v: u32,
    mode: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    permits: Option<u32>,
    label: Cow<'a, str>,
    host: Cow<'a, str>,
    user: Cow<'a, str>,
    pid: u32,
    lease_ms: u32,
}

impl Record {
    /// Describes an entry of this process.
    pub(crate) fn new(mode: Mode, label: Arc<str>, lease: Duration) -> Self {
        static HOST: LazyLock<Arc<str>> =
            LazyLock::new(|| whoami::fallible::hostname().unwrap_or_default().into());
        static USER: LazyLock<Arc<str>> =
            LazyLock::new(|| whoami::fallible::username().unwrap_or_default().into());
        Self { mode, label, host: HOST.clone(), user: USER.clone(), pid: std::process::id(), lease }
    }

    pub(crate) fn encode(&self) -> String {
        let json = Json {
            v: FORMAT,
            mode: self.mode.word().into(),
            permits: self.mode.permits(),
            label: Cow::Borrowed(&self.label),
            host: Cow::Borrowed(&self.host),
            user: Cow::Borrowed(&self.user),
            pid: self.pid,
            lease_ms: self.lease.as_millis().try_into().unwrap_or(u32::MAX),
        };
        serde_json::to_string(&json).expect("strings and numbers always serialize")
    }

    /// `None` if the bytes are corrupt or of another format.
    pub(crate) fn decode(stored: &[u8]) -> Option<Self> {
        let json: Json<'_> = serde_json::from_slice(stored).ok()?;
        let mode = match (json.v, &*json.mode, json.permits) {
            (FORMAT, "exclusive", None) => Mode::Exclusive,
            (FORMAT, "shared", None) => Mode::Shared,
            (FORMAT, "permit", Some(permits @ 1..)) => Mode::Permit(permits),
            _ => return None,
        };
        Some(Self {
            mode,
            label: json.label.into(),
            host: json.host.into(),
            user: json.user.into(),
            pid: json.pid,
            lease: Duration::from_millis(json.lease_ms.into()),
        })
    }
}
