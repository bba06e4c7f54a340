//! One process's stream, with its metadata in tables.

use crate::model::{Interval, LocalTime, Nanos, Operation, Selection, Tags};
use cclscope_capture::health::Health;
use cclscope_capture::read::{Chunk, Stream};
use cclscope_capture::setup::{Setup, Wiring};
use cclscope_capture::stock::Captured;
use cclscope_capture::{
    self as capture, Call, ClockSample, Comm, CommId, CommRank, Device, HostNanos, Meta, Op, Rings, Work,
};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

/// 36 years. A later time is damage, and sums with it could overflow.
const LONGEST_JOB: Nanos = 1 << 60;

/// Tells a process's calls apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId {
    /// The communicator's handle.
    pub comm: u32,
    /// Sends to each peer and receives from each peer are numbered apart. None for a collective.
    pub p2p: Option<P2p>,
    pub seq: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct P2p {
    op: Op,
    peer: CommRank,
}

impl CallId {
    pub fn of(call: &Call) -> CallId {
        let p2p = call.peer.filter(|_| call.op.is_p2p()).map(|peer| P2p { op: call.op, peer });
        CallId { comm: call.comm, p2p, seq: call.seq }
    }
}

/// A plain call, or one replay of a call in a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExecutionId {
    pub call: CallId,
    pub replay: Option<u32>,
}

impl ExecutionId {
    pub fn of(call: &Call, replay: Option<u32>) -> ExecutionId {
        ExecutionId { call: CallId::of(call), replay }
    }
}

/// The tag by which records name a work or a task. Each communicator gives out its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommTag {
    /// The communicator's handle.
    pub comm: u32,
    pub tag: u32,
}

impl CommTag {
    pub fn of_work(work: &Work) -> CommTag {
        CommTag { comm: work.call.comm, tag: work.tag }
    }
}

/// Leads from a host's monotonic clock to nanoseconds since 1970.
#[derive(Clone, Copy, Default)]
pub struct Timebase {
    /// The start of the attempt. An earlier time is moved here.
    pub origin: LocalTime,
    /// What the monotonic clock adds to count from `origin`.
    pub offset: Nanos,
}

impl Timebase {
    #[inline]
    pub fn time(self, host: HostNanos) -> LocalTime {
        self.origin + host.0.wrapping_add(self.offset).clamp(0, LONGEST_JOB)
    }

    /// The earliest host time that is at this time or later.
    pub fn host_time(self, time: LocalTime) -> HostNanos {
        if time <= self.origin {
            HostNanos(i64::MIN)
        } else {
            HostNanos((time - self.origin).wrapping_sub(self.offset))
        }
    }
}

/// The beginning of a training step, on the host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepMark {
    pub time: HostNanos,
    pub number: u64,
}

/// When a stream got to a step's mark.
#[derive(Clone, Copy)]
pub struct MarkReached {
    pub not_before: HostNanos,
    pub not_after: HostNanos,
}

#[derive(Default)]
pub struct Process {
    /// The id of its stream of chunks.
    pub stream: u64,
    pub info: capture::Process,
    /// It is set once the attempt is known.
    pub timebase: Timebase,
    pub devices: BTreeMap<u32, Device>,
    /// By their handles.
    pub comms: BTreeMap<u32, Comm>,
    /// The way back to the handles. Only a process with network transfers needs it.
    handles: OnceLock<FxHashMap<(CommId, CommRank), u32>>,
    /// By their first id.
    pub rings: BTreeMap<u32, Rings>,
    pub threads: BTreeMap<u32, String>,
    pub names: FxHashMap<u32, String>,
    pub graph_works: BTreeMap<CommTag, Work>,
    /// The calls of a library without probes that went into graphs.
    pub captured: BTreeMap<CallId, Captured>,
    /// The communicators whose library didn't tell their size. Their calls have the bytes of one rank.
    pub inferred_sizes: BTreeSet<u32>,
    /// For each communicator that has a role, the key of that role's name.
    pub roles: BTreeMap<u32, u32>,
    pub tags: Tags,
    /// In order of time.
    pub steps: Vec<StepMark>,
    /// By the time of the step's mark.
    pub steps_on_stream: BTreeMap<HostNanos, MarkReached>,
    /// When the recording was paused, in order.
    pauses: Vec<HostNanos>,
    pub samples: Vec<ClockSample>,
    /// By device.
    pub setups: BTreeMap<u32, Setup>,
    /// By the communicators' handles.
    pub wirings: BTreeMap<u32, Vec<Wiring>>,
    /// In order of time.
    pub health: Vec<Health>,
    pub warnings: BTreeSet<String>,
    /// The size cap has deleted its oldest events.
    pub capped: bool,
    /// The size of the largest communicator that it began to make, or 0.
    pub largest_joined: u32,
    /// Its older chunks were left out while reading.
    pub is_trimmed: bool,
    pub exited: bool,
    pub chunks: Vec<Chunk>,
}

/// Gives each communicator whose library didn't tell its size that of its highest rank in the capture.
pub fn infer_sizes(processes: &mut [Process]) {
    let mut sizes = FxHashMap::default();
    for comm in processes.iter().flat_map(|process| process.comms.values()) {
        let size = sizes.entry(comm.id).or_insert(0);
        *size = comm.rank.0.saturating_add(1).max(*size);
    }
    for process in processes {
        for comm in process.comms.values_mut().filter(|comm| comm.size == 0) {
            comm.size = sizes[&comm.id];
            process.inferred_sizes.insert(comm.handle);
        }
    }
}

impl Process {
    /// An error is a sentence for the user.
    pub fn new(stream: Stream) -> Result<Process, String> {
        if !stream.meta.iter().any(|meta| matches!(meta, Meta::Process(_))) {
            return Err(format!("{}: left out, since it doesn't say which process wrote it", stream.path.display()));
        }
        let Stream { id, meta, chunks, is_trimmed, .. } = stream;
        let mut process = Process { stream: id, chunks, is_trimmed, ..Process::default() };
        for meta in meta {
            process.add(meta);
        }
        // A framework knows the rank even where no launcher has given one.
        let tagged_rank = process.tags.remove("rank").and_then(|rank| u32::try_from(rank.as_u64()?).ok());
        process.info.rank = tagged_rank.or(process.info.rank);
        process.health.sort_by_key(|health| (health.time, health.device));
        // The same file may have been copied twice.
        process.health.dedup();
        process.pauses.sort();
        process.steps.sort();
        // Two parts of a job may count the steps, and both mark the same one.
        process.steps.dedup_by_key(|step| step.number);
        Ok(process)
    }

    fn add(&mut self, meta: Meta) {
        match meta {
            Meta::Process(info) => self.info = info,
            Meta::Device(device) => _ = self.devices.insert(device.id, device),
            Meta::Comm(comm) => _ = self.comms.insert(comm.handle, comm),
            Meta::Rings(rings) => _ = self.rings.insert(rings.first, rings),
            Meta::Thread { id, name } => _ = self.threads.insert(id, name),
            Meta::Name { key, text } => self.add_name(key, text),
            Meta::GraphWork(work) => _ = self.graph_works.insert(CommTag::of_work(&work), work),
            Meta::Captured(captured) => self.add_captured(captured),
            Meta::Recording { on: false, time } => self.pauses.push(time),
            Meta::Clock(sample) => self.samples.push(sample),
            Meta::Step { number, time } => self.steps.push(StepMark { time, number }),
            Meta::StepOnStream { marked, not_before, not_after } => {
                self.steps_on_stream.insert(marked, MarkReached { not_before, not_after });
            }
            Meta::RankTags { tags } => self.tags.extend(serde_json::from_str::<Tags>(&tags).unwrap_or_default()),
            Meta::Role { comm, name } => _ = self.roles.insert(comm, name),
            Meta::Warning { text } => _ = self.warnings.insert(text),
            Meta::Joining { size } => self.largest_joined = self.largest_joined.max(size),
            Meta::Setup { device, setup } => self.setups.entry(device).or_default().fill(*setup),
            Meta::Wiring(wiring) => self.add_wiring(wiring),
            Meta::Health(health) => self.health.push(*health),
            Meta::Capped => self.capped = true,
            Meta::Exit => self.exited = true,
            Meta::Recording { on: true, .. } | Meta::Unknown => {}
        }
    }

    fn add_captured(&mut self, more: Captured) {
        let known = self.captured.entry(CallId::of(&more.call)).or_insert(more);
        known.stamps = known.stamps.or(more.stamps);
        known.engine = known.engine.or(more.engine);
    }

    fn add_wiring(&mut self, wiring: Wiring) {
        let known = self.wirings.entry(wiring.comm).or_default();
        // Each is written twice, and again in each segment.
        if !known.contains(&wiring) {
            known.push(wiring);
        }
    }

    fn add_name(&mut self, key: u32, text: String) {
        let known = self.names.entry(key).or_insert_with(|| text.clone());
        if *known != text {
            self.warnings.insert(format!(
                "the events {known:?} and {text:?} have the same key and can't be told apart: rename one"
            ));
        }
    }

    #[inline]
    pub fn time(&self, host: HostNanos) -> LocalTime {
        self.timebase.time(host)
    }

    #[inline]
    pub fn name(&self, key: u32) -> &str {
        self.names.get(&key).map_or("unnamed", String::as_str)
    }

    pub fn thread_name(&self, thread: u32) -> &str {
        self.threads.get(&thread).map_or("thread", String::as_str)
    }

    pub fn role(&self, comm: u32) -> Option<&str> {
        self.roles.get(&comm).map(|&key| self.name(key))
    }

    pub fn handle_of(&self, comm: CommId, rank: CommRank) -> Option<u32> {
        // If a library has reused an id, the oldest communicator is the last to be inserted.
        let newest_first = self.comms.values().rev();
        let handles =
            self.handles.get_or_init(|| newest_first.map(|comm| ((comm.id, comm.rank), comm.handle)).collect());
        handles.get(&(comm, rank)).copied()
    }

    /// The rings that this id is one of.
    pub fn rings_with(&self, id: u32) -> Option<&Rings> {
        let (_, rings) = self.rings.range(..=id).next_back()?;
        (id - rings.first < rings.count).then_some(rings)
    }

    pub fn was_paused(&self) -> bool {
        !self.pauses.is_empty()
    }

    /// Whether a pause began in this interval.
    pub fn was_paused_in(&self, interval: Interval<LocalTime>) -> bool {
        let earlier = self.pauses.partition_point(|&pause| self.time(pause) < interval.start);
        self.pauses.get(earlier).is_some_and(|&pause| self.time(pause) <= interval.end)
    }

    pub fn step_at(&self, time: HostNanos) -> Option<u64> {
        let begun = self.steps.partition_point(|step| step.time <= time);
        self.steps[..begun].last().map(|step| step.number)
    }

    /// From the start of the first selected step to the end of the last.
    pub fn time_of_steps(&self, selection: &Selection) -> Option<Interval<LocalTime>> {
        let first = self.steps.iter().find(|step| selection.has_step(step.number))?;
        let last = self.steps.iter().rposition(|step| selection.has_step(step.number))?;
        let end = match self.steps.get(last + 1) {
            Some(next) => self.steps_on_stream.get(&next.time).map_or(next.time, |reached| reached.not_after),
            None => self.last_alive(),
        };
        Some(Interval::new(self.time(first.time), self.time(end)))
    }

    /// The operation of a call, with the call's own number.
    pub fn operation(&self, call: &Call) -> Option<Operation> {
        self.comms.get(&call.comm).map(|comm| Operation::new(comm.id, comm.rank, call.op, call.peer, call.seq))
    }

    /// The same for each call that went into a graph.
    pub fn captured_operations(&self) -> impl Iterator<Item = Operation> {
        let with_probes = self.graph_works.values().map(|work| &work.call);
        let without_probes = self.captured.values().map(|captured| &captured.call);
        with_probes.chain(without_probes).filter_map(|call| self.operation(call))
    }

    /// How many of its chunks were drained before this time.
    pub fn chunks_before(&self, time: LocalTime) -> usize {
        self.chunks.partition_point(|chunk| self.time(chunk.header.to) < time)
    }

    /// When its last event was drained.
    pub fn last_event(&self) -> Option<LocalTime> {
        self.chunks.iter().rfind(|chunk| chunk.header.events > 0).map(|chunk| self.time(chunk.header.to))
    }

    /// When it last wrote a chunk, be it an empty one.
    pub fn last_alive(&self) -> HostNanos {
        self.chunks.last().map_or(self.info.started, |chunk| chunk.header.to)
    }

    /// From its start until it was last alive, by the wall clock that it started with.
    pub fn lifetime(&self) -> Interval<LocalTime> {
        let started = self.info.started_wall;
        let lived = self.last_alive().0.saturating_sub(self.info.started.0);
        Interval::new(LocalTime(started), LocalTime(started.saturating_add(lived)))
    }

    /// For messages.
    pub fn label(&self) -> String {
        format!("process {} on {}", self.info.pid, self.info.host)
    }
}
