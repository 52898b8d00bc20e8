//! Sorts the driver's errors into those worth repeating and those that need a person.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

use redis::{ErrorKind, RedisError};

use crate::backend::Fault;
use crate::config::Host;

pub(super) const TOO_OLD: &str = "turnlock needs Redis 7.0 or later, or Valkey; upgrade the server";

/// Says which server a fault is about.
pub(super) fn at(host: &Host, fault: Fault) -> Fault {
    match fault {
        Fault::Unreachable(cause) => Fault::Unreachable(format!("cannot use Redis at {host}: {cause}")),
        Fault::Refused(cause) => Fault::Refused(format!("cannot use Redis at {host}: {cause}")),
        other => other,
    }
}

pub(super) fn silence(patience: Duration) -> Fault {
    Fault::Unreachable(format!("no answer for {patience:.0?}"))
}

pub(super) fn classify(error: RedisError) -> Fault {
    match (error.kind(), error.code()) {
        (ErrorKind::RESP3NotSupported, _) => Fault::Refused(TOO_OLD.into()),
        (_, Some(code)) => from_server(code, error.detail().unwrap_or_default()),
        (ErrorKind::Io, _) if is_tls_failure(&error) => Fault::Refused(format!(
            "TLS failed: {error}; check the host name and the options ca, cert and key"
        )),
        (ErrorKind::Io, _) => Fault::Unreachable(error.to_string()),
        // These errors quote the answer, which may echo the password.
        _ => Fault::Refused(
            "it does not answer as Redis does; check the port, and whether it needs rediss://".into(),
        ),
    }
}

/// A server that wants TLS or a client certificate may just hang up.
pub(super) fn classify_login(error: RedisError) -> Fault {
    let hung_up = error.is_io_error();
    match classify(error) {
        Fault::Unreachable(cause) if hung_up => Fault::Unreachable(format!(
            "it hung up ({cause}); check the port, and whether it needs rediss:// or a client certificate"
        )),
        other => other,
    }
}

fn from_server(code: &str, detail: &str) -> Fault {
    // An unknown command is echoed with its arguments, and those of HELLO include the password.
    let detail = detail.split(", with args").next().unwrap_or_default();
    let said = format!("it said {code} {}", detail.replace(char::is_control, " ").trim_end_matches('.'));
    let step = match code {
        "LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "NOREPLICAS" | "NOSCRIPT" | "TRYAGAIN" => {
            return Fault::Unreachable(said);
        }
        "ERR" if detail.starts_with("max number of clients") => return Fault::Unreachable(said),
        "NOAUTH" => return Fault::Refused("it needs a password; use redis://:PASSWORD@host".into()),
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
