//! A dialect's connection, as the seam wants it.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::{Client, Dialect, EntryState, Failure, JobWrite, batch, epoch, jobs, leases};
use crate::backend::{
    Attempt, CallFault, Connection, Fault, Op, Own, Renewed, Reply, Room, Waking, findings,
};

pub(super) struct SqlConnection<D> {
    dialect: Mutex<D>,
    client: Arc<Client>,
    waking: Waking,
    address: String,
}

impl<D: Dialect> SqlConnection<D> {
    pub(super) async fn open(
        client: &Arc<Client>,
        shared: &Arc<D::Shared>,
        attempt: Attempt,
    ) -> Result<Self, Fault> {
        let address =
            attempt.target.as_ref().map_or_else(|| client.config.address(), |(host, _)| host.to_string());
        let is_only_choice = attempt.is_first && client.config.hosts.len() == 1;
        let connected = D::connect(shared, attempt, &address).await;
        let dialect =
            connected.map_err(|failure| failure.into_fault(D::PRODUCT, &address, is_only_choice))?;
        Ok(Self { waking: dialect.waking(), dialect: dialect.into(), client: client.clone(), address })
    }

    fn fault(&self, failure: Failure) -> Fault {
        failure.into_fault(D::PRODUCT, &self.address, false)
    }

    fn call_fault(&self, failure: Failure) -> CallFault {
        let kind = if failure.is_rejection() { CallFault::Rejected } else { CallFault::Disconnected };
        kind(self.fault(failure))
    }

    /// Answers as many of the batch's first operations as fit in one request.
    async fn answer(&self, batch: &[Op]) -> Result<Vec<Result<Reply, Failure>>, Failure> {
        let dialect = &mut *self.dialect.lock().await;
        let reply = match batch {
            [Op::Tidy] => leases::tidy(dialect, &self.client).await?,
            [Op::Publish(updates)] => dialect.publish(updates).await.map(|()| Reply::Done)?,
            [Op::ReadEpochs] => epoch::read(dialect).await?,
            [Op::WriteEpoch(write)] => epoch::write(dialect, write).await?,
            [Op::Examine] => findings::reply(dialect.examine().await?),
            [Op::ReadJob { name, part }] => jobs::read(dialect, name, *part).await?,
            [Op::WriteJob { name, part, holder, revision, record }] => {
                let write = JobWrite::new(name, *part, holder.as_ref(), *revision, record.as_deref());
                jobs::write(dialect, &write).await?
            }
            _ => return batch::apply(dialect, batch).await,
        };
        Ok(vec![Ok(reply)])
    }
}

#[async_trait]
impl<D: Dialect> Connection for SqlConnection<D> {
    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, Fault>>, CallFault> {
        let mut replies = self.answer(batch).await.map_err(|failure| self.call_fault(failure))?;
        replies.resize_with(batch.len(), || Ok(Reply::Later));
        Ok(replies.into_iter().map(|reply| reply.map_err(|failure| self.fault(failure))).collect())
    }

    async fn renew(&self, entries: &[Arc<Own>]) -> Result<Renewed, CallFault> {
        let dialect = &mut *self.dialect.lock().await;
        leases::renew(dialect, entries).await.map_err(|failure| self.call_fault(failure))
    }

    async fn room(&self) -> Result<Room, CallFault> {
        self.dialect.lock().await.room().await.map_err(|failure| self.call_fault(failure))
    }

    fn waking(&self, own: &Own) -> Waking {
        match self.waking {
            Waking::Block { .. } if own.state::<EntryState>().is_notified => Waking::Push,
            waking => waking,
        }
    }

    async fn close(&self) {
        if let Ok(mut dialect) = self.dialect.try_lock() {
            dialect.close().await;
        }
    }
}
