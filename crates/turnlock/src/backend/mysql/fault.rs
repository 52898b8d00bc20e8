//! Sorts the driver's errors into those that may pass and those that will not.

use std::io::ErrorKind;
use std::time::Duration;

use mysql_async::{DriverError, Error, IoError, ServerError};

use crate::backend::Fault;

const RIGHTS: &str = "the account needs SELECT, INSERT, UPDATE and DELETE on turnlock_entries and \
                      turnlock_counters, and CREATE unless the DDL in docs/mysql.md has been run";

pub(super) fn read_only() -> Fault {
    Fault::Refused("the server is read-only; connect to the writable primary".into())
}

pub(super) fn silence(limit: Duration) -> Fault {
    Fault::Unreachable(format!("the server did not answer within {limit:?}"))
}

/// Says which server is meant.
pub(super) fn at(address: &str, fault: Fault) -> Fault {
    match fault {
        Fault::Unreachable(cause) => Fault::Unreachable(format!(
            "cannot reach MySQL at {address}: {cause}; check the address, and that the server is up"
        )),
        Fault::Refused(cause) => Fault::Refused(format!("cannot use MySQL at {address}: {cause}")),
        other => other,
    }
}

/// After these two the server has rolled the whole transaction back, so the connection is clean.
pub(super) fn is_deadlock(error: &Error) -> bool {
    matches!(error, Error::Server(ServerError { code: 1213 | 1020, .. }))
}

pub(super) fn from_driver(error: Error) -> Fault {
    match error {
        Error::Server(error) => from_server(&error),
        // How rustls reports a certificate that it rejects, and the driver a greeting that it cannot parse.
        Error::Io(IoError::Io(error)) if error.kind() == ErrorKind::InvalidData => Fault::Refused(format!(
            "the handshake failed: {error}; check the host name, the port and, with TLS, the CA"
        )),
        Error::Io(IoError::Io(error)) => Fault::Unreachable(error.to_string()),
        Error::Driver(error @ (DriverError::ConnectionClosed | DriverError::PacketOutOfOrder)) => {
            Fault::Unreachable(error.to_string())
        }
        Error::Driver(DriverError::NoClientSslFlagFromServer) => {
            Fault::Refused("the server does not offer TLS; turn it on there, or use mysql://".into())
        }
        other => Fault::Refused(format!("cannot talk to the server: {other}")),
    }
}

fn from_server(error: &ServerError) -> Fault {
    let said = format!("{} (error {})", error.message.replace(char::is_control, " "), error.code);
    let advice = match error.code {
        1290 | 1792 | 1836 => "the server is read-only; connect to the writable primary",
        1044 | 1142 | 1143 => RIGHTS,
        1045 | 1698 => "check the user, the password and whether the account requires TLS",
        1049 => "create the database, or name another in the URL",
        3159 => "use a mysqls:// URL, for TLS",
        // A host or an account that is blocked, locked or expired, or a login method that we lack.
        1129 | 1130 | 1251 | 1820 | 1862 | 3118 | 4151 => "check the account on the server",
        1153 => "raise the server's max_allowed_packet to 64K or more",
        // Limits on connections, and a dropped table, which the next connection creates again.
        1203 | 1226 | 1146 => return Fault::Unreachable(said),
        // By SQLSTATE: bad data, a broken constraint, or a statement that does not fit the tables.
        code if code == 1364 || matches!(error.state.get(..2), Some("22" | "23" | "42")) => {
            "compare the tables with the DDL in docs/mysql.md"
        }
        _ => return Fault::Unreachable(said),
    };
    Fault::Refused(format!("{said}; {advice}"))
}
