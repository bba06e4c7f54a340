//! Turns one rank's entries of one process group into calls, and decides what came of each.

use super::fields::Record;
use super::status::Status;
use crate::model::{LocalTime, Nanos, Op, ThreadId, op};

/// A longer duration is damage, and could overflow a sum.
const LONGEST_MILLIS: f64 = 1e10;

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Completed,
    /// Gloo is done with it, and doesn't say whether it succeeded.
    Retired,
    /// It timed out, or an abort ended it.
    Failed,
    Started,
    /// It has not completed. In a group without timing it may have started.
    Scheduled,
    /// Other ranks' dumps show that the rank went on after it wrote this one.
    Outdated,
}

impl Outcome {
    pub fn is_pending(self) -> bool {
        matches!(self, Outcome::Failed | Outcome::Started | Outcome::Scheduled)
    }
}

/// An entry, with what the rest of its dump says about it.
pub struct Placed<'a> {
    pub record: &'a Record<'a>,
    pub op: Op,
    pub time: Option<LocalTime>,
    pub thread: Option<ThreadId>,
    pub called_from: Option<&'static str>,
    pub outcome: Outcome,
}

impl Placed<'_> {
    fn is_p2p(&self) -> bool {
        self.op.is_p2p() || self.record.is_p2p
    }

    fn p2p_number(&self) -> u64 {
        self.record.p2p_seq_id.unwrap_or(0)
    }

    fn collective_number(&self) -> u64 {
        self.record.collective_number().unwrap_or(0)
    }

    /// Whether the rank made no entry between the two.
    fn follows(&self, earlier: &Placed) -> bool {
        self.record.record_id.zip(earlier.record.record_id).is_some_and(|(own, other)| own.abs_diff(other) == 1)
    }

    /// The number by which `pg_status` knows it.
    fn own_number(&self) -> u64 {
        if self.is_p2p() { self.p2p_number() } else { self.collective_number() }
    }
}

/// A collective, a send or a receive.
pub struct Call {
    pub op: Op,
    /// At first this is the group's count of collectives, also for a send or a receive.
    pub seq: u64,
    pub number_is_guessed: bool,
    /// The other end of a send or a receive, as a rank in the group.
    pub peer: Option<u32>,
    pub outcome: Outcome,
    pub time: Option<LocalTime>,
    pub thread: Option<ThreadId>,
    pub called_from: Option<&'static str>,
    pub duration: Option<Nanos>,
    /// It was launched in a batch with other calls.
    pub is_shared: bool,
    pub bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub datatype: Option<&'static str>,
}

/// One rank's calls of one process group.
#[derive(Default)]
pub struct GroupCalls {
    pub collectives: Vec<Call>,
    pub transfers: Vec<Call>,
    /// The rank has sent or received in this group, so its `pg_status` may have the number of a transfer.
    pub has_p2p: bool,
    /// Its sends and receives raise the count of collectives, as batches did in early versions.
    pub p2p_counts_as_collective: bool,
    /// No entry before its last is missing.
    pub is_whole: bool,
}

/// What a dump says about one of its groups, apart from the entries.
pub struct GroupFacts {
    pub size: Option<usize>,
    pub status: Option<Status>,
    /// The dump has no completed entry, so it may have been written without those.
    pub may_be_only_active: bool,
    /// The ring has overwritten the dump's oldest entries.
    pub is_wrapped: bool,
}

/// The entries of one launch: one call, or a batch with the entry that closes it.
struct Launch<'a> {
    calls: &'a [Placed<'a>],
    closing: Option<&'a Placed<'a>>,
}

impl<'a> Launch<'a> {
    fn new(entries: &'a [Placed<'a>]) -> Launch<'a> {
        match entries {
            [calls @ .., last] if last.record.closes_batch() => Launch { calls, closing: Some(last) },
            calls => Launch { calls, closing: None },
        }
    }

    fn first(&self) -> &'a Placed<'a> {
        self.calls.first().or(self.closing).expect("a launch has an entry")
    }

    fn is_batch(&self) -> bool {
        self.closing.is_some() || self.calls.len() > 1
    }
}

fn is_same_launch(earlier: &Placed, later: &Placed) -> bool {
    !earlier.record.closes_batch()
        && earlier.collective_number() == later.collective_number()
        && earlier.p2p_number() == later.p2p_number()
        && (later.record.closes_batch() || earlier.is_p2p() == later.is_p2p())
}

/// `entries` are in the order of the dump, and there is at least one.
pub fn read(entries: &[Placed], facts: &GroupFacts) -> GroupCalls {
    let launches = Vec::from_iter(entries.chunk_by(is_same_launch).map(Launch::new));
    let p2p_counts_as_collective = p2p_counts_as_collective(&launches);
    let mut calls = GroupCalls {
        has_p2p: entries.iter().any(|entry| entry.is_p2p() || entry.p2p_number() > 0),
        is_whole: is_whole(entries, p2p_counts_as_collective),
        p2p_counts_as_collective,
        ..GroupCalls::default()
    };
    let evidence = Evidence::new(&launches, facts, calls.has_p2p);
    let mut last_number = None;
    for (index, launch) in launches.iter().enumerate() {
        let number = launch.first().collective_number();
        if launch.calls.is_empty() {
            // Some versions record only the closing entry of coalesced collectives. If that has no new number, it
            // closes a batch of transfers which the ring has overwritten.
            let closing = launch.first();
            if closing.op != op::UNKNOWN || last_number.is_some_and(|last| number > last) {
                calls.collectives.push(Call { bytes: None, received_bytes: None, ..call(closing, facts) });
            }
        } else if launch.first().is_p2p() {
            // The calls of a batch get one time, which says that none of them is queued behind another.
            let time = launch.first().time;
            let transfers = calls_of(launch, &evidence).filter(|call| call.op.is_p2p());
            calls.transfers.extend(transfers.map(|call| Call { time, ..call }));
        } else if !(index == 0 && facts.is_wrapped && !facts.may_be_only_active && launch.is_batch()) {
            // The first batch of a wrapped ring may lack its first calls, and the rest would match the wrong ones.
            calls.collectives.extend(calls_of(launch, &evidence));
        }
        last_number = Some(number);
    }
    calls
}

/// That is so if a launch of transfers has not raised the count of transfers, or has raised that of collectives too.
fn p2p_counts_as_collective(launches: &[Launch]) -> bool {
    let mut previous: Option<&Placed> = None;
    for launch in launches {
        let first = launch.first();
        let keeps_own_count = first.p2p_number() == previous.map_or(0, Placed::p2p_number);
        let raises_other_count = previous.is_some_and(|previous| {
            first.follows(previous) && first.collective_number() > previous.collective_number()
        });
        if first.op.is_p2p() && (keeps_own_count || raises_other_count) {
            return true;
        }
        previous = launch.closing.or(launch.calls.last());
    }
    false
}

fn is_whole(entries: &[Placed], p2p_counts_as_collective: bool) -> bool {
    let first = &entries[0];
    let starts_with_first_transfer = first.p2p_number() <= u64::from(first.is_p2p());
    starts_with_first_transfer
        && has_no_gap(entries.iter().map(Placed::p2p_number))
        && (!p2p_counts_as_collective || has_no_gap(entries.iter().map(Placed::collective_number)))
}

/// Whether the numbers count up from 0 or 1.
fn has_no_gap(numbers: impl Iterator<Item = u64>) -> bool {
    let mut last = 0u64;
    for number in numbers {
        if number > last.saturating_add(1) {
            return false;
        }
        last = number;
    }
    true
}

/// What shows that a call has completed, though its entry is still `scheduled`. A batch's calls stay so for ever, and a
/// dump of only the active entries lacks the closing entry of a batch that has completed.
struct Evidence<'a> {
    facts: &'a GroupFacts,
    /// The group launches its transfers in batches.
    has_batches: bool,
    /// The collectives up to this number have completed.
    completed_collectives: u64,
}

impl Evidence<'_> {
    fn new<'a>(launches: &[Launch], facts: &'a GroupFacts, has_p2p: bool) -> Evidence<'a> {
        let by_status = facts.status.map(|status| status.completed);
        let firsts = launches.iter().map(Launch::first);
        // Only a batch's call is left `scheduled` under the number that the watchdog saw complete last.
        let outlives_its_work = firsts.clone().any(|first| {
            first.is_p2p() && Some(first.p2p_number()) == by_status && Some(first.collective_number()) != by_status
        });
        let completed = firsts.filter(|first| !first.is_p2p() && first.outcome == Outcome::Completed);
        let by_entries = completed.filter(|first| !first.record.closes_batch()).map(Placed::collective_number).max();
        Evidence {
            facts,
            has_batches: outlives_its_work || launches.iter().any(Launch::is_batch),
            completed_collectives: by_entries.max(by_status.filter(|_| !has_p2p)).unwrap_or(0),
        }
    }

    fn has_completed(&self, launch: &Launch) -> bool {
        let first = launch.first();
        if !first.is_p2p() && first.collective_number() <= self.completed_collectives {
            return true;
        }
        let is_passed = |status: Status| first.own_number() <= status.completed || status.completed == status.enqueued;
        let was_lone_batch = first.is_p2p() && self.has_batches && self.facts.status.is_some_and(is_passed);
        self.facts.may_be_only_active && (launch.calls.len() > 1 || was_lone_batch)
    }
}

fn calls_of<'a>(launch: &'a Launch, evidence: &'a Evidence) -> impl Iterator<Item = Call> + 'a {
    launch.calls.iter().map(move |entry| {
        let mut call = call(entry, evidence.facts);
        call.is_shared = launch.calls.len() > 1;
        match launch.closing {
            Some(closing) if call.outcome == Outcome::Scheduled => {
                call.outcome = closing.outcome;
                call.duration = duration(closing);
            }
            None if call.outcome == Outcome::Scheduled && evidence.has_completed(launch) => {
                call.outcome = Outcome::Completed;
            }
            _ => {}
        }
        call
    })
}

fn call(entry: &Placed, facts: &GroupFacts) -> Call {
    let record = entry.record;
    Call {
        op: entry.op,
        seq: entry.collective_number(),
        number_is_guessed: false,
        peer: record.peer().filter(|_| entry.op.is_p2p()),
        outcome: entry.outcome,
        time: entry.time,
        thread: entry.thread,
        called_from: entry.called_from,
        duration: duration(entry),
        is_shared: false,
        bytes: bytes(entry, facts.size),
        received_bytes: if entry.op == op::ALL_TO_ALL { record.output_bytes() } else { None },
        datatype: record.datatype().map(|datatype| datatype.name),
    }
}

fn duration(entry: &Placed) -> Option<Nanos> {
    let millis = entry.record.duration_ms.filter(|millis| millis.is_finite() && entry.outcome == Outcome::Completed)?;
    Some((millis.clamp(0.0, LONGEST_MILLIS) * 1e6) as Nanos)
}

/// The size as nccl-tests counts it. Only the root of a gather or a scatter has all ranks' shares.
fn bytes(entry: &Placed, group_size: Option<usize>) -> Option<u64> {
    let record = entry.record;
    match entry.op {
        op::ALL_GATHER => record.output_bytes(),
        op::GATHER | op::SCATTER => {
            let share = record.share_bytes()?;
            let at_root = record.input_bytes().max(record.output_bytes()).filter(|&all| all > share);
            at_root.or_else(|| share.checked_mul(group_size? as u64))
        }
        _ => record.input_bytes(),
    }
}
