//! Queries about a whole server, where several servers share the names: each route is asked, and the replies joined.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::hub::Hub;
use crate::backend::{Finding, Op, Reply, Route, Routes, Verdict};
use crate::engine::Fault;
use crate::scheduler::bad_answer;

/// How much longer than the quickest shard the others may take, before a client goes on without their epochs.
const STRAGGLING: Duration = Duration::from_millis(250);

impl Hub {
    /// Tries an operation once, wherever it belongs.
    pub(super) async fn query_once(&self, op: Op) -> Result<Reply, Fault> {
        match (self.backend.routes(), &op) {
            (Some(routes), Op::Names { .. }) => {
                let replies = self.ask_all(&*routes, &op).await?;
                Ok(Reply::Names(replies.into_iter().filter_map(Reply::names).flatten().collect()))
            }
            (Some(routes), Op::Examine) => {
                Ok(Reply::Findings(worst_findings(self.ask_all(&*routes, &op).await?)))
            }
            (Some(routes), Op::ReadEpochs) => self.read_epochs(&*routes).await,
            _ => self.query_on(None, op).await,
        }
    }

    /// The main route comes first, since the backend may learn of a new shard there.
    async fn ask_all(&self, routes: &dyn Routes, op: &Op) -> Result<Vec<Reply>, Fault> {
        let first = self.query_on(Some(Route::MAIN), op.clone()).await?;
        let shards = routes.all().into_iter().filter(|route| *route != Route::MAIN);
        let rest = try_join_all(shards.map(|route| self.query_on(Some(route), op.clone()))).await?;
        Ok([first].into_iter().chain(rest).collect())
    }

    /// The epochs of the shards that are up. It fails if none is, or if one is unfit.
    async fn read_epochs(&self, routes: &dyn Routes) -> Result<Reply, Fault> {
        let ask = |route| self.query_on(Some(route), Op::ReadEpochs);
        let (mut asked, began) =
            (routes.all().into_iter().map(ask).collect::<FuturesUnordered<_>>(), Instant::now());
        let (mut sightings, mut trouble, mut give_up) = (Vec::new(), None, None);
        loop {
            let next = match give_up {
                Some(give_up) => timeout_at(give_up, asked.next()).await.unwrap_or_default(),
                None => asked.next().await,
            };
            match next {
                Some(Ok(reply)) => {
                    sightings.extend(reply.epochs().ok_or_else(bad_answer)?);
                    give_up.get_or_insert_with(|| Instant::now() + began.elapsed() * 2 + STRAGGLING);
                }
                Some(Err(fault)) if fault.is_final() => return Err(fault),
                Some(Err(fault)) => trouble = Some(fault),
                None => {
                    return trouble.filter(|_| give_up.is_none()).map_or(Ok(Reply::Epochs(sightings)), Err);
                }
            }
        }
    }
}

/// For each subject, the first of the findings with the worst verdict.
fn worst_findings(replies: Vec<Reply>) -> Vec<Finding> {
    let severity = |finding: &Finding| match finding.verdict {
        Verdict::Ok => 0,
        Verdict::Warn => 1,
        Verdict::Fail => 2,
    };
    let mut worst = Vec::<Finding>::new();
    for reply in replies {
        let Reply::Findings(findings) = reply else { continue };
        for finding in findings {
            match worst.iter_mut().find(|earlier| earlier.name == finding.name) {
                Some(earlier) if severity(earlier) < severity(&finding) => *earlier = finding,
                Some(_) => {}
                None => worst.push(finding),
            }
        }
    }
    worst
}
