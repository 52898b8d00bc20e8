//! Sorts the driver's errors into those worth repeating and those that need a person.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

use redis::{ErrorKind, RedisError};

use crate::backend::Fault;

pub(super) const TOO_OLD: &str = "turnlock needs Redis 7.0 or later, or Valkey; upgrade the server";

pub(super) fn silence(patience: Duration) -> Fault {
    Fault::Unreachable(format!("Redis did not answer for {patience:.0?}"))
}

pub(super) fn classify(error: RedisError) -> Fault {
    match (error.kind(), error.code()) {
        (ErrorKind::RESP3NotSupported, _) => Fault::Refused(TOO_OLD.into()),
        (_, Some(code)) => from_server(code, error.detail().unwrap_or_default()),
        (ErrorKind::Io, _) if is_tls_failure(&error) => Fault::Refused(format!(
            "TLS with Redis failed: {error}; check the host name and the options ca, cert and key"
        )),
        (ErrorKind::Io, _) => Fault::Unreachable(format!("no connection to Redis: {error}")),
        // These errors quote the answer, which may echo the password.
        _ => Fault::Refused(
            "the server does not answer as Redis does; check the port, and whether it needs rediss://".into(),
        ),
    }
}

fn from_server(code: &str, detail: &str) -> Fault {
    // An unknown command is echoed with its arguments, and those of HELLO include the password.
    let detail = detail.split(", with args").next().unwrap_or_default();
    let said = format!("Redis said: {code} {}", detail.replace(char::is_control, " ").trim_end_matches('.'));
    let step = match code {
        "LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "NOREPLICAS" | "NOSCRIPT" | "TRYAGAIN" => {
            return Fault::Unreachable(said);
        }
        "ERR" if detail.starts_with("max number of clients") => return Fault::Unreachable(said),
        "NOAUTH" => return Fault::Refused("Redis needs a password; use redis://:PASSWORD@host".into()),
        "WRONGPASS" => "check the user and the password",
        "NOPERM" => "give the account that right, and every key and channel that starts with the prefix",
        "OOM" => "free some memory, or raise maxmemory",
        _ => "check the URL and the server's settings",
    };
    Fault::Refused(format!("{said}; {step}"))
}

/// rustls reports its errors as invalid data, which a socket never does.
fn is_tls_failure(error: &RedisError) -> bool {
    iter::successors(error.source(), |&cause| cause.source()).any(|cause| {
        // The driver hands out the `Arc` around the cause.
        let cause = cause.downcast_ref::<Arc<dyn Error + Send + Sync>>().map_or(cause, |shared| &**shared);
        cause.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == io::ErrorKind::InvalidData)
    })
}
