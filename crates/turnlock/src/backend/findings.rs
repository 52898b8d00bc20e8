//! What the servers' reports for `turnlock check` have in common.

use super::{Finding, Reply, Verdict};
use crate::config::Verify;

/// What is well, or else a warning.
pub(super) type Check = Result<String, String>;

/// Each check, after the name of its subject.
pub(super) type Checks = Vec<(&'static str, Check)>;

pub(super) fn reply(checks: Checks) -> Reply {
    let finding = |(name, check)| match check {
        Ok(detail) => Finding { name, verdict: Verdict::Ok, detail },
        Err(detail) => Finding { name, verdict: Verdict::Warn, detail },
    };
    Reply::Findings(checks.into_iter().map(finding).collect())
}

/// For a connection that has TLS.
pub(super) fn check_verification(verify: Verify) -> Check {
    match verify {
        Verify::Full => Ok("on, and the server's authority and host name are checked".into()),
        Verify::Ca => Ok("on, and the server's authority is checked, but not its host name".into()),
        Verify::None => {
            Err("on, but anybody could pose as the server; use verify=full, or verify=ca with a ca file"
                .into())
        }
    }
}
