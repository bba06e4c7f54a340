//! One process's stream, with its metadata in tables.

use super::{Operation, Tags};
use cclscope_capture::read::{Chunk, Stream};
use cclscope_capture::stock::Captured;
use cclscope_capture::{self as capture, Call, ClockSample, Comm, CommRank, Device, HostNanos, Meta, Op, Rings, Work};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// A communicator's handle, what numbers the call (an operation and a peer, or collectives), and `seq`.
pub type CallId = (u32, Option<(Op, CommRank)>, u64);

pub fn call_id(call: &Call) -> CallId {
    (call.comm, call.peer.filter(|_| call.op.is_p2p()).map(|peer| (call.op, peer)), call.seq)
}

/// Gives each communicator whose library didn't tell its size that of its highest rank in the capture.
pub fn infer_sizes(processes: &mut [Process]) {
    let mut sizes = HashMap::new();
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

#[derive(Default)]
pub struct Process {
    pub info: capture::Process,
    pub devices: BTreeMap<u32, Device>,
    pub comms: BTreeMap<u32, Comm>,
    /// By their first id.
    pub rings: BTreeMap<u32, Rings>,
    pub threads: BTreeMap<u32, String>,
    pub names: FxHashMap<u32, String>,
    /// By communicator and tag.
    pub graph_works: BTreeMap<(u32, u32), Work>,
    /// The calls of a library without probes that went into graphs.
    pub captured: BTreeMap<CallId, Captured>,
    /// The communicators whose calls have the bytes of one rank.
    pub inferred_sizes: BTreeSet<u32>,
    /// The key of each communicator's role.
    pub roles: BTreeMap<u32, u32>,
    pub tags: Tags,
    /// When each began, in order.
    pub steps: Vec<(HostNanos, u64)>,
    /// By the time of a step's mark: the earliest and the latest time at which its stream got there.
    pub steps_on_stream: BTreeMap<HostNanos, (HostNanos, HostNanos)>,
    pub was_paused: bool,
    pub samples: Vec<ClockSample>,
    pub warnings: BTreeSet<String>,
    pub capped: bool,
    pub exited: bool,
    pub chunks: Vec<Chunk>,
}

impl Process {
    /// An error is a sentence for the user.
    pub fn new(stream: Stream) -> Result<Process, String> {
        let mut process = Process { chunks: stream.chunks, ..Process::default() };
        let mut info = None;
        for meta in stream.meta {
            match meta {
                Meta::Process(found) => info = Some(found),
                Meta::Device(device) => _ = process.devices.insert(device.id, device),
                Meta::Comm(comm) => _ = process.comms.insert(comm.handle, comm),
                Meta::Rings(rings) => _ = process.rings.insert(rings.first, rings),
                Meta::Thread { id, name } => _ = process.threads.insert(id, name),
                Meta::Name { key, text } => process.add_name(key, text),
                Meta::GraphWork(work) => _ = process.graph_works.insert((work.call.comm, work.tag), work),
                Meta::Captured(captured) => process.add_captured(captured),
                Meta::Recording { on, .. } => process.was_paused |= !on,
                Meta::Clock(sample) => process.samples.push(sample),
                Meta::Step { number, time } => process.steps.push((time, number)),
                Meta::StepOnStream { marked, not_before, not_after } => {
                    process.steps_on_stream.insert(marked, (not_before, not_after));
                }
                Meta::RankTags { tags } => process.tags.extend(serde_json::from_str::<Tags>(&tags).unwrap_or_default()),
                Meta::Role { comm, name } => _ = process.roles.insert(comm, name),
                Meta::Warning { text } => _ = process.warnings.insert(text),
                Meta::Capped => process.capped = true,
                Meta::Exit => process.exited = true,
                Meta::Unknown => {}
            }
        }
        process.info = info.ok_or_else(|| {
            format!("{}: left out, since it doesn't say which process wrote it", stream.path.display())
        })?;
        // A framework knows it even where no launcher has said.
        let rank = process.tags.remove("rank").and_then(|rank| u32::try_from(rank.as_u64()?).ok());
        process.info.rank = rank.or(process.info.rank);
        process.steps.sort();
        // Two who count the steps may both have begun this one.
        process.steps.dedup_by_key(|(_, number)| *number);
        Ok(process)
    }

    fn add_captured(&mut self, more: Captured) {
        let known = self.captured.entry(call_id(&more.call)).or_insert(more);
        (known.stamps, known.engine) = (known.stamps.or(more.stamps), known.engine.or(more.engine));
    }

    /// The calls that went into graphs.
    pub fn graph_calls(&self) -> impl Iterator<Item = &Call> {
        self.graph_works.values().map(|work| &work.call).chain(self.captured.values().map(|captured| &captured.call))
    }

    fn add_name(&mut self, key: u32, text: String) {
        let known = self.names.entry(key).or_insert_with(|| text.clone());
        if *known != text {
            self.warnings.insert(format!(
                "the events {known:?} and {text:?} have the same key and can't be told apart: rename one"
            ));
        }
    }

    pub fn name(&self, key: u32) -> &str {
        self.names.get(&key).map_or("unnamed", String::as_str)
    }

    pub fn role(&self, comm: u32) -> Option<&str> {
        self.roles.get(&comm).map(|&key| self.name(key))
    }

    pub fn step_at(&self, time: HostNanos) -> Option<u64> {
        self.steps.partition_point(|step| step.0 <= time).checked_sub(1).map(|index| self.steps[index].1)
    }

    /// With the call's own number.
    pub fn operation(&self, call: &Call) -> Option<Operation> {
        self.comms.get(&call.comm).map(|comm| Operation::new(comm.id, comm.rank, call.op, call.peer, call.seq))
    }

    /// The last that was heard of it.
    pub fn last_alive(&self) -> HostNanos {
        self.chunks.last().map_or(self.info.started, |chunk| chunk.header.to)
    }

    /// Its start and end, in nanoseconds since 1970.
    pub fn lifetime(&self) -> (i64, i64) {
        (
            self.info.started_wall,
            self.info.started_wall.saturating_add(self.last_alive().0.saturating_sub(self.info.started.0)),
        )
    }

    /// For messages.
    pub fn label(&self) -> String {
        format!("process {} on {}", self.info.pid, self.info.host)
    }
}
