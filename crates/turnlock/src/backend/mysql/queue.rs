//! Reading queues, with as few statements for as many as possible.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{errors, statements};
use crate::backend::sql::{Answer, Entry, Failure, Outcome, Plan, Read, Row, Seen, split_key};
use crate::backend::{Content, Sighting, Stored};

/// The columns of an entry's row that follow those of an [`Entry`].
const RECORD: usize = 4;
/// After the record comes either a sighting, or else the name, the read-only flag and the age.
pub(super) const SIGHTING: usize = 5;
const NAME: usize = 5;
const IS_READ_ONLY: usize = 6;
const AGE: usize = 7;

/// The plan's reads that may grant. A poll that has blocked is one, since its turn has most likely come.
pub(super) fn reads<'a>(plan: &'a Plan<'a>) -> impl Iterator<Item = &'a Read<'a>> {
    plan.adds.iter().chain(&plan.reads).chain(plan.polls.iter().filter(|_| plan.block.is_some()))
}

/// Whether the plan's one read is short enough for each of its rows to carry the sighting, which saves a statement.
pub(super) fn carries_sighting(plan: &Plan<'_>) -> bool {
    reads(plan).count() == 1 && reads(plan).all(|read| read.rows_ahead().is_some_and(|rows| rows <= 3))
}

fn has_plain_polls(plan: &Plan<'_>) -> bool {
    plan.block.is_none() && !plan.polls.is_empty()
}

fn share_a_statement(plan: &Plan<'_>) -> bool {
    reads(plan).count() > 3 && !plan.is_reread
}

/// The limit of a statement that serves all the plan's reads. Most queues are short, and a long one must not be read
/// whole for the sake of its last few entries.
fn shared_limit(plan: &Plan<'_>) -> Option<usize> {
    reads(plan).any(|read| read.rows_ahead().is_some()).then(|| reads(plan).count() * 4)
}

pub(super) fn statements(plan: &Plan<'_>, sighting_columns: Option<&str>) -> Vec<String> {
    let mut request = Vec::new();
    if share_a_statement(plan) {
        request.push(statements::queues(reads(plan).map(|read| &read.own.name), shared_limit(plan)));
    } else {
        let is_lone_add = matches!(plan.adds[..], [Read { is_repeat: false, .. }]);
        request.extend(reads(plan).enumerate().map(|(at, read)| {
            let ticket = match read.own.position() {
                _ if is_lone_add && at == 0 => statements::NEW_TICKET.into(),
                Some(position) if at >= plan.adds.len() => position.ticket.to_string(),
                _ => statements::ticket_of(read.own.id),
            };
            statements::queue_up_to(read, &ticket, sighting_columns)
        }));
    }
    if has_plain_polls(plan) {
        request.push(statements::ranges(plan.polls.iter().map(|poll| {
            let last = poll.own.position().map_or(0, |position| position.ticket);
            let first = poll.blockers.iter().map(|key| split_key(key).0).min().unwrap_or(last);
            (&poll.own.name, first..=last)
        })));
    }
    let whole: Vec<_> = plan.inspections.iter().filter(|(_, limit)| limit.is_none()).map(|it| it.0).collect();
    request.extend((!whole.is_empty()).then(|| statements::queues(whole, None)));
    request.extend(
        plan.inspections.iter().filter_map(|&(name, limit)| Some(statements::queue_head(name, limit?))),
    );
    request.extend(plan.prefixes.iter().map(|prefix| statements::names(prefix)));
    request
}

/// Takes the answers to [`statements`]. There is a `sighting` if the plan has reads that may grant.
pub(super) fn interpret(
    plan: &Plan<'_>,
    mut answers: impl Iterator<Item = Answer>,
    sighting: Option<Arc<Sighting>>,
) -> Result<Outcome, Failure> {
    let mut outcome = Outcome::default();
    let mut next = || answers.next().map(|answer| answer.rows).ok_or_else(errors::missing_answers);
    let of = |queues: &BTreeMap<_, Arc<_>>, read: &Read<'_>| {
        queues.get(read.own.name.as_bytes()).cloned().unwrap_or_default()
    };
    let seen = |queue| sighting.clone().map(|sighting| Seen::Queue(queue, sighting));
    if share_a_statement(plan) {
        let rows = next()?;
        let cut_at = rows
            .last()
            .filter(|_| Some(rows.len()) == shared_limit(plan))
            .map(|row| row.bytes(NAME).to_vec());
        let queues = entries_by_name(rows)?;
        for read in
            reads(plan).filter(|read| cut_at.as_deref().is_none_or(|at| read.own.name.as_bytes() < at))
        {
            outcome.seen.extend(seen(of(&queues, read)).map(|seen| (read.own.id, seen)));
        }
    } else {
        for read in reads(plan) {
            let rows = next()?;
            let queue = if carries_sighting(plan) {
                entries(in_order(rows)?)
            } else {
                of(&entries_by_name(rows)?, read)
            };
            outcome.seen.extend(seen(queue).map(|seen| (read.own.id, seen)));
        }
    }
    if has_plain_polls(plan) {
        let queues = entries_by_name(next()?)?;
        outcome.seen.extend(plan.polls.iter().map(|poll| (poll.own.id, Seen::Blockers(of(&queues, poll)))));
    }
    let has_whole = plan.inspections.iter().any(|(_, limit)| limit.is_none());
    let whole = by_name(if has_whole { next()? } else { Vec::new() })?;
    for (name, limit) in &plan.inspections {
        let head = limit.map(|_| by_name(next()?)).transpose()?;
        let rows = head.as_ref().unwrap_or(&whole).get(name.as_bytes());
        outcome.inspected.push(rows.into_iter().flatten().filter_map(stored).collect());
    }
    for _ in &plan.prefixes {
        outcome.names.push(next()?.iter().map(|row| row.bytes(0).into()).collect());
    }
    Ok(outcome)
}

/// Each name's rows, oldest first.
fn by_name(rows: Vec<Row>) -> Result<BTreeMap<Vec<u8>, Vec<Row>>, Failure> {
    let mut queues = BTreeMap::<_, Vec<_>>::new();
    for row in rows {
        // An administrator may write to a demoted primary, but that no longer excludes anybody.
        if row.is_true(IS_READ_ONLY) {
            return Err(errors::read_only());
        }
        queues.entry(row.bytes(NAME).to_vec()).or_default().push(row);
    }
    queues.into_iter().map(|(name, rows)| Ok((name, in_order(rows)?))).collect()
}

/// One name's rows, oldest first.
fn in_order(mut rows: Vec<Row>) -> Result<Vec<Row>, Failure> {
    rows.sort_by_cached_key(|row| row.parse::<u64>(0));
    // `None` sorts first, so only the first row needs checking.
    if rows.first().is_some_and(|row| row.parse::<u64>(0).is_none()) {
        return Err(errors::unexpected_row());
    }
    Ok(rows)
}

fn entries(rows: Vec<Row>) -> Arc<[Entry]> {
    rows.iter().map(|row| Entry::new(row, Content::decode(row.bytes(RECORD)).mode())).collect()
}

fn entries_by_name(rows: Vec<Row>) -> Result<BTreeMap<Vec<u8>, Arc<[Entry]>>, Failure> {
    Ok(by_name(rows)?.into_iter().map(|(name, rows)| (name, entries(rows))).collect())
}

/// `None` if it has expired.
fn stored(row: &Row) -> Option<Stored> {
    let content = Content::decode(row.bytes(RECORD));
    let entry = Entry::new(row, content.mode());
    (!entry.has_expired()).then(|| entry.into_stored(row.parse(AGE), content))
}
