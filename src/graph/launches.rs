//! Turns a job's entries into nodes: one for each launch, with the time that its transfer took.

use super::node::{Attendance, Length, Node, NodeId, RankGraph, Standing, Timing};
use crate::model::{Ending, Entry, Instance, Interval, Job, Nanos, Rank, State, Time, op};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// The calls of one group follow each other within this time.
const GROUP_GAP: Nanos = 200_000;
/// A launch is searched for a repeated send among so many of its entries. Only an all-to-all has more.
const SEARCHED_ENTRIES: usize = 16;
/// A polled time whose error is more than so many times the usual one comes from a poller that was held up.
const HELD_UP_POLLS: Nanos = 3;
/// NCCL buffers a send up to this size, so the sender need not wait for the receiver.
const BUFFERED_BYTES: u64 = 4 << 20;

/// What the graph knows about one of the job's instances.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meeting {
    /// How many nodes attend it.
    pub size: u32,
    /// All its members attend, so its transfer holds no wait for a rank that is out of sight.
    pub is_whole: bool,
    /// Its nodes have times from the GPU, and not from their calls.
    pub is_timed: bool,
    /// The node that came last, and the latest start.
    pub last: NodeId,
    pub last_start: Time,
    /// The node that was in it for the shortest time, and that time.
    briefest: NodeId,
    shortest: Nanos,
    /// Some node's clock can't be compared with the others.
    has_loose_clock: bool,
}

impl Meeting {
    /// One that is none of the job's instances.
    pub fn of_barrier(size: usize) -> Meeting {
        Meeting { size: size as u32, ..Meeting::default() }
    }
}

/// How well a job's polled times are known.
pub struct PollErrors {
    /// The median error of its polled starts, or 0 without any.
    pub usual: Nanos,
    is_mostly_polled: bool,
}

impl PollErrors {
    pub fn new(job: &Job) -> PollErrors {
        const SAMPLED_ENTRIES: usize = 1 << 14;
        /// Spreads the times' bits over the upper half of a word.
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        // The sample goes by the times, so that it is the same in whatever order the entries are, as it must be for Spark.
        let share = u64::MAX / job.entries.len().div_ceil(SAMPLED_ENTRIES).max(1) as u64;
        let is_sampled = |start: Time| (start.0 as u64).wrapping_mul(GOLDEN_RATIO) <= share;
        let sample = job.entries.par_iter().filter(|entry| entry.start().is_some_and(is_sampled));
        let mut errors: Vec<Nanos> = sample.map(|entry| entry.errors.start()).collect();
        errors.sort_unstable();
        let polled = &errors[errors.partition_point(|&error| error == 0)..];
        let usual = polled.get(polled.len() / 2).copied().unwrap_or(0);
        PollErrors { usual, is_mostly_polled: 2 * polled.len() > errors.len() }
    }

    pub fn of_most(&self) -> Nanos {
        if self.is_mostly_polled { self.usual } else { 0 }
    }
}

/// The nodes of each rank that has any, and a meeting for each instance. `is_set_up` is by instance.
pub fn find(job: &Job, is_set_up: &[bool], poll_error: Nanos) -> (Vec<RankGraph>, Vec<Meeting>) {
    let mut meetings: Vec<Meeting> = job.instances.par_iter().map(|instance| meeting(job, instance)).collect();
    let mut ranks = attendances(job, &meetings);
    ranks.par_iter_mut().for_each(|rank| make_nodes(job, rank, &meetings, is_set_up, poll_error));
    add_arrivals(job, &ranks, &mut meetings);
    ranks.par_iter_mut().for_each(|rank| measure_transfers(job, rank, &meetings, poll_error));
    (ranks, meetings)
}

fn meeting(job: &Job, instance: &Instance) -> Meeting {
    let entries = job.entries_of(instance);
    let comm = job.comm(instance.series.comm);
    let is_timed = 2 * entries.iter().filter(|entry| entry.gpu.is_some()).count() >= entries.len();
    let size = entries.iter().filter(|entry| interval(entry, is_timed).is_some()).count();
    let expected =
        if instance.series.pair.is_some() { 2 } else { comm.size.map_or(comm.members.len(), |n| n as usize) };
    // These launch no kernel, and wait for nobody.
    let is_empty = comm.size == Some(1) || entries.iter().all(|entry| entry.bytes == Some(0));
    Meeting {
        size: if is_empty || (!is_timed && comm.shows.instant_calls) { 0 } else { size as u32 },
        is_whole: size == expected.max(2),
        is_timed,
        ..Meeting::default()
    }
}

fn interval(entry: &Entry, is_timed: bool) -> Option<Interval> {
    // An operation that has only a duration on its device doesn't end with its call.
    let is_usable = if is_timed { entry.ending != Ending::Unsure } else { entry.duration.is_none() };
    if is_timed { entry.gpu } else { entry.call }.filter(|_| entry.state != State::Pending && is_usable)
}

fn attendances(job: &Job, meetings: &[Meeting]) -> Vec<RankGraph> {
    let indices: FxHashMap<Rank, usize> = job.ranks.keys().copied().zip(0..).collect();
    let mut ranks = Vec::from_iter(job.ranks.keys().map(|&rank| RankGraph { rank, ..RankGraph::default() }));
    for (index, (instance, meeting)) in job.instances.iter().zip(meetings).enumerate() {
        for (place, entry) in instance.entries.clone().zip(job.entries_of(instance)) {
            if meeting.size > 0 && interval(entry, meeting.is_timed).is_some() {
                let attendance = Attendance { instance: index as u32, entry: place as u32, waits: true };
                ranks[indices[&entry.rank]].attendances.push(attendance);
            }
        }
    }
    ranks.retain(|rank| !rank.attendances.is_empty());
    ranks
}

/// An entry with the times that its node gets.
#[derive(Clone, Copy)]
struct Part<'a> {
    attendance: Attendance,
    entry: &'a Entry,
    interval: Interval,
    called: Option<Time>,
    timing: Timing,
}

impl<'a> Part<'a> {
    fn new(job: &'a Job, attendance: Attendance, meetings: &[Meeting]) -> Part<'a> {
        let entry = &job.entries[attendance.entry as usize];
        let is_timed = meetings[attendance.instance as usize].is_timed;
        let timing = match (is_timed, entry.errors.any()) {
            (false, _) => Timing::Calls,
            (true, true) => Timing::Polled,
            (true, false) => Timing::Gpu,
        };
        let interval = interval(entry, is_timed).unwrap_or_default();
        Part { attendance, entry, interval, called: entry.call.map(|call| call.start), timing }
    }

    /// Whether it was launched with those before it.
    fn joins(&self, launch: &[Part]) -> bool {
        let previous = &launch[launch.len() - 1];
        let are_transfers = self.entry.op.is_p2p() && previous.entry.op.is_p2p();
        let is_together = if self.timing != previous.timing {
            false
        } else if self.timing == Timing::Calls {
            are_transfers && self.interval.start - previous.interval.end <= GROUP_GAP
        } else if self.entry.shared && previous.entry.shared && self.entry.stream == previous.entry.stream {
            self.interval == previous.interval || launch.iter().rev().any(|part| part.interval.overlaps(self.interval))
        } else {
            are_transfers && self.interval == previous.interval
        };
        let repeats = |part: &Part| part.entry.series == self.entry.series && part.entry.op == self.entry.op;
        let is_exact = self.timing == Timing::Gpu;
        is_together && (is_exact || !launch.iter().take(SEARCHED_ENTRIES).any(repeats))
    }
}

/// The order of the calls is that of the program, and so the same on all ranks of a stage. Starts on several streams are
/// in no fixed order, so they decide only where calls are missing.
fn make_nodes(job: &Job, rank: &mut RankGraph, meetings: &[Meeting], is_set_up: &[bool], poll_error: Nanos) {
    let mut parts = Vec::from_iter(rank.attendances.iter().map(|&attendance| Part::new(job, attendance, meetings)));
    if parts.iter().all(|part| part.called.is_some()) {
        parts.sort_by_key(|part| (part.called, part.interval));
    } else {
        parts.sort_by_key(|part| (part.interval, part.called));
    }
    rank.attendances = parts.iter().map(|part| part.attendance).collect();
    rank.nodes.reserve_exact(parts.len());
    let mut first = 0;
    for next in 1..=parts.len() {
        let launch = &parts[first..next];
        if parts.get(next).is_some_and(|part| part.joins(launch)) {
            continue;
        }
        let whole = launch.iter().map(|part| part.interval).fold(launch[0].interval, Interval::hull);
        let mut node = Node { attendances_end: next as u32, ..Node::new(whole.start, whole.end, launch[0].timing) };
        let start_error = launch[0].entry.errors.start();
        if start_error > HELD_UP_POLLS * poll_error {
            // A poller that was held up must not make its rank look late.
            let previous_end = rank.nodes.last().map(|previous| previous.end).filter(|&end| end <= node.start);
            node.start = (node.start - start_error + poll_error).max(previous_end.unwrap_or(Time(i64::MIN)));
        }
        if launch.iter().any(|part| is_set_up[part.attendance.instance as usize]) {
            node.standing = Standing::Opaque;
        }
        rank.nodes.push(node);
        first = next;
    }
    rank.nodes.shrink_to_fit();
}

/// Call this again when the nodes have moved.
pub fn add_arrivals(job: &Job, ranks: &[RankGraph], meetings: &mut [Meeting]) {
    for meeting in meetings.iter_mut() {
        meeting.last_start = Time(i64::MIN);
        meeting.shortest = Nanos::MAX;
    }
    let first = ranks.first().map(|first| first.rank).unwrap_or_default();
    for (rank_index, rank) in (0..).zip(ranks) {
        let has_loose_clock = job.clock_error_between(first, rank.rank).is_none();
        for (index, node) in rank.nodes.iter().enumerate() {
            let id = NodeId { rank: rank_index, node: index as u32 };
            for attendance in rank.attendances_of(index) {
                let meeting = &mut meetings[attendance.instance as usize];
                meeting.has_loose_clock |= has_loose_clock;
                if node.start > meeting.last_start {
                    meeting.last_start = node.start;
                    meeting.last = id;
                }
                if node.end - node.start < meeting.shortest {
                    meeting.shortest = node.end - node.start;
                    meeting.briefest = id;
                }
            }
        }
    }
    // Where all ranks end together, the briefest came last, whatever the clocks say.
    for meeting in meetings.iter_mut().filter(|meeting| meeting.has_loose_clock && meeting.is_timed) {
        meeting.last = meeting.briefest;
    }
}

/// Whether a node can't end before the last member of a meeting has started.
fn waits(entry: &Entry, node: &Node, meeting: &Meeting, poll_error: Nanos) -> bool {
    if op::waits_for_all(entry.op) || entry.op == op::RECV {
        return true;
    }
    if node.timing == Timing::Calls {
        return !entry.sends();
    }
    // One rank's poller may see the end before another's sees the start. After a long time, that is no chance.
    let error = if node.timing == Timing::Polled { HELD_UP_POLLS * poll_error } else { 0 };
    let tolerance = if node.end - node.start > 2 * error { error } else { 0 };
    let is_through_before = node.end + tolerance < meeting.last_start;
    let may_be_buffered = entry.sends() && entry.bytes.is_some_and(|bytes| bytes <= BUFFERED_BYTES);
    !(is_through_before || may_be_buffered && node.start >= meeting.last_start)
}

fn measure_transfers(job: &Job, rank: &mut RankGraph, meetings: &[Meeting], poll_error: Nanos) {
    let mut first = 0;
    for node in &mut rank.nodes {
        let mut release = node.start;
        for attendance in &mut rank.attendances[first..node.attendances_end as usize] {
            let meeting = &meetings[attendance.instance as usize];
            attendance.waits = waits(&job.entries[attendance.entry as usize], node, meeting, poll_error);
            if attendance.waits {
                let goes_by_duration = meeting.has_loose_clock && meeting.is_timed;
                release = release.max(if goes_by_duration { node.end - meeting.shortest } else { meeting.last_start });
            }
        }
        if node.timing == Timing::Calls {
            node.end = node.end.max(release);
        }
        // One rank's poller may see the end before another's sees the start. Such errors cancel in a replay.
        let least = if node.timing == Timing::Polled { -HELD_UP_POLLS * poll_error } else { 0 };
        node.transfer = (node.end - release).max(least) as Length;
        first = node.attendances_end as usize;
    }
}
