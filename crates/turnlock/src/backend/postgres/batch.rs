//! A plan as one transaction: lock its names, remove, add, and then read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::errors::{CREATION, LOCKED};
use super::name_locks::NameLocks;
use super::queue::{self, Fronts, Reading};
use super::statements::{self, array, bytes, bytes_array};
use super::transaction::Transaction;
use super::{Postgres, storage, waking, wire};
use crate::backend::sql::{Answer, Break, Class, Failure, Outcome, Plan, Queues, Seen};
use crate::backend::{EntryId, Op, Sighting};

/// How long a restore may take between dropping the table and creating it.
const MISSING_BEFORE_CREATION: Duration = Duration::from_secs(5);

#[async_trait]
impl Queues for Postgres {
    fn fitting(&self, batch: &[Op]) -> usize {
        let (mut names, mut has_listing) = (HashSet::new(), false);
        let first_misfit = batch.iter().position(|op| {
            match op {
                // A break waits for its row's lock, and no other name must wait with it.
                Op::Mark { .. } | Op::Evict { .. } => return true,
                Op::Inspect { .. } | Op::Names { .. } => has_listing = true,
                Op::Add { own, .. } | Op::Remove { own } => drop(names.insert(&own.name)),
                Op::Read { own, .. } if self.has_standby => drop(names.insert(&own.name)),
                _ => {}
            }
            // A listing's answer may be long.
            names.len() > if has_listing { 0 } else { statements::MOST_NAMES }
        });
        first_misfit.map_or(batch.len(), |misfit| misfit.max(1))
    }

    async fn carry_out(&mut self, plan: &Plan<'_>) -> Result<Outcome, Failure> {
        self.find_schema().await?;
        // A primary that has been replaced may show a deletion that its standby never got, of an entry that
        // lives on there. So a read counts only once the standby has confirmed a write that follows it.
        let to_confirm = if self.has_standby { &plan.reads[..] } else { &[] };
        let channel = waking::channel(&self.shared, plan);
        let name_locks = NameLocks::for_plan(plan, to_confirm, channel.is_some());
        let reading = Reading::new(plan, !name_locks.exclusive.is_empty());
        let removals: Vec<_> = plan.removals.iter().map(|own| own.id).collect();

        let mut request: Vec<_> = plan.breaks.iter().flat_map(|it| self.breaking(it)).collect();
        let breaking = request.len();
        let has_permit = plan.removals.iter().any(|own| own.record.mode.permits().is_some());
        let remove = if has_permit { &statements::REMOVE_PERMITS } else { &statements::REMOVE };
        request.extend((!removals.is_empty()).then(|| self.call(remove, &[array(&removals)])));
        request.extend((!plan.adds.is_empty()).then(|| self.adding(&reading, channel)));
        request.extend(
            (!reading.others.is_empty())
                .then(|| self.call(&statements::READ, &reading.values(&reading.others, &self.fronts))),
        );
        let readers = [array(to_confirm.iter().map(|read| read.own.id))];
        request.extend((!to_confirm.is_empty()).then(|| self.call(&statements::TOUCH, &readers)));
        request.extend(plan.inspections.iter().map(|(name, limit)| {
            self.call(&statements::INSPECT, &[bytes(&***name), statements::most(*limit).to_string()])
        }));
        request.extend(plan.prefixes.iter().map(|prefix| self.call(&statements::NAMES, &[bytes(prefix)])));

        let takes = self.entry_locks.take(plan.adds.iter().map(|add| add.own));
        let transaction = Transaction {
            waiting: plan.block.iter().flat_map(|it| waking::await_removal(it.id, it.limit)).collect(),
            is_durable: !(plan.adds.is_empty() && plan.breaks.is_empty() && to_confirm.is_empty()),
            name_locks,
            takes: &takes,
            releases: &self.entry_locks.held_for(&plan.removals),
            statements: request,
        };
        let had_standby = self.has_standby;
        let (answers, sighting) = if plan.all_reads().next().is_some() {
            self.transact_and_sight(transaction).await.map(|(answers, sighting)| (answers, Some(sighting)))?
        } else {
            (self.transact(transaction).await?, None)
        };
        self.shared.missing_tables.forget();

        let answers = answers.into_iter().skip(breaking);
        let mut outcome = self.interpret(plan, &reading, answers, sighting, had_standby);
        let locked =
            self.find_skipped(&removals, &outcome.removed).await.map_err(Failure::ending_connection)?;
        outcome.failed.extend(wire::ids(&locked, 1).into_iter().map(locked_row));
        // An earlier commit of ours may have locked them, on a primary that has been replaced.
        if self.has_standby
            && !outcome.failed.is_empty()
            && outcome.removed.is_empty()
            && outcome.seen.is_empty()
        {
            return Err(Failure::new(Class::Disconnected, LOCKED));
        }
        Ok(outcome)
    }

    async fn create_tables(&mut self) -> Result<(), Failure> {
        if !self.shared.config.creates {
            return Err(Failure::new(Class::Lasting, format!("the table is missing; {CREATION}")));
        }
        if self.shared.missing_tables.unchanged_for(()) >= MISSING_BEFORE_CREATION {
            storage::prepare(&mut self.wire, &self.shared, false).await?;
        }
        Ok(())
    }
}

fn locked_row(id: EntryId) -> (EntryId, Failure) {
    (id, Failure::new(Class::Contended, LOCKED))
}

impl Postgres {
    fn breaking(&self, it: &Break<'_>) -> Vec<String> {
        let (Break::Mark { name, ticket, record: text } | Break::Evict { name, ticket, mark: text }) = *it;
        let values = [bytes(&**name), statements::ticket(ticket), text.map_or("NULL".into(), bytes)];
        let steps: &[_] = match it {
            Break::Mark { .. } => &[statements::MARK],
            Break::Evict { mark: Some(_), .. } => &[statements::EVICT],
            // The mark tells a waiter that it is evicted.
            Break::Evict { mark: None, .. } => &[statements::MARK, statements::EVICT],
        };
        steps.iter().map(|statement| self.call(statement, &values)).collect()
    }

    fn adding(&self, reading: &Reading<'_>, channel: Option<&str>) -> String {
        let entries = || reading.adds.iter().map(|add| add.own);
        let are_alike = entries().all(|own| own.record == reading.adds[0].own.record);
        let records = entries().take(if are_alike { 1 } else { usize::MAX });
        let mut values = Vec::from(reading.values(reading.adds, &self.fronts));
        values.extend([
            bytes_array(entries().map(|own| &*own.name)),
            array(entries().map(|own| statements::sharing(own.record.mode))),
            bytes_array(records.map(|own| own.record.encode())),
            channel.map_or("NULL".into(), |channel| format!("'{channel}'")),
            statements::interval(self.shared.config.lease),
            format!("'{}'", statements::lock_key(b"")),
        ]);
        self.call(&statements::ADD, &values)
    }

    /// Takes the answers that follow those of the breaks.
    fn interpret(
        &mut self,
        plan: &Plan<'_>,
        reading: &Reading<'_>,
        mut answers: impl Iterator<Item = Answer>,
        sighting: Option<Arc<Sighting>>,
        had_standby: bool,
    ) -> Outcome {
        let mut rows_if =
            |was_sent: bool| was_sent.then(|| answers.next()).flatten().unwrap_or_default().rows;
        let removed = wire::ids(&rows_if(!plan.removals.is_empty()), 0);
        let mut queues: HashMap<_, _> = queue::by_id(&rows_if(!plan.adds.is_empty())).collect();
        queues.extend(queue::by_id(&rows_if(!reading.others.is_empty())));
        let untouched = wire::ids(&rows_if(had_standby && !plan.reads.is_empty()), 0);
        let mut outcome = Outcome { removed, ..Outcome::default() };
        for _ in &plan.inspections {
            outcome.inspected.push(rows_if(true).iter().map(queue::stored).collect());
        }
        for _ in &plan.prefixes {
            outcome.names.push(rows_if(true).iter().map(|row| wire::from_hex(row, 0)).collect());
        }

        let Some(sighting) = sighting else { return outcome };
        let has_new_standby = self.has_standby && !had_standby;
        if has_new_standby {
            self.fronts = Fronts::default();
        }
        for (at, read) in plan.all_reads().enumerate() {
            let (id, is_add) = (read.own.id, at < plan.adds.len());
            let queue = queues.remove(&id).unwrap_or_default();
            // No standby confirms a poll.
            if self.has_standby && !read.blockers.is_empty() {
                outcome.seen.insert(id, Seen::Blockers(queue));
            } else if untouched.contains(&id) && !queue.is_empty() {
                outcome.failed.extend([locked_row(id)]);
            } else if (is_add || !has_new_standby) && !reading.is_cut_short(read, &queue) {
                if reading.has_front(read, &queue) {
                    self.fronts.set(&read.own.name, queue[0].ticket);
                }
                outcome.seen.insert(id, Seen::Queue(queue, sighting.clone()));
            }
        }
        outcome
    }
}
