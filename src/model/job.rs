//! A job, as every analysis sees it, whatever it was read from.

use super::activity::{Operators, Step, StreamWait, Task, UserSpan};
use super::comm::{Comm, CommIndex};
use super::detail::Detail;
use super::entry::{Entry, Series};
use super::rank::{Rank, RankInfo};
use super::setup::HealthSample;
use super::time::{Correction, LocalTime, Nanos, Time};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// `assemble` builds it, and nothing changes it afterwards. A `Job<LocalTime>` has each rank's times on that rank's own
/// clock, and a `Job` has all times on one clock.
#[derive(Debug, Default)]
pub struct Job<T = Time> {
    pub ranks: BTreeMap<Rank, RankData<T>>,
    pub comms: Vec<Comm>,
    /// In the order of their instances.
    pub entries: Vec<Entry<T>>,
    /// In order of series and `seq`.
    pub instances: Vec<Instance>,
    pub in_kernels: InKernels,
    pub operators: Operators,
    /// No span of an input that says when it starts is before this, on any rank's clock.
    pub input_start: Option<LocalTime>,
    pub lost_events: u64,
    /// The ranks that belong to the job and left no file at all, not even a damaged one.
    pub silent_ranks: BTreeSet<Rank>,
    pub warnings: Vec<String>,
    /// How to read the results.
    pub notes: Vec<String>,
}

#[derive(Debug, Default)]
pub struct RankData<T = Time> {
    pub info: RankInfo<T>,
    /// What its clock adds to read as the job's.
    pub correction: Correction,
    /// How far its GPU's times may be from the other ranks', once aligned. None if nothing bounds that.
    pub clock_error: Option<Nanos>,
    pub steps: Vec<Step<T>>,
    /// In order of their start.
    pub tasks: Vec<Task<T>>,
    pub user_spans: Vec<UserSpan<T>>,
    pub stream_waits: Vec<StreamWait<T>>,
    /// In order of time.
    pub health: Vec<HealthSample<T>>,
    /// The time that its kernels' groups spent in each phase.
    pub phases: Option<PhaseTimes<Nanos>>,
}

/// One operation, across its ranks.
#[derive(Clone, Debug)]
pub struct Instance {
    pub series: Series,
    pub seq: u64,
    /// Its place among the job's entries, which are in order of rank there.
    pub entries: Range<usize>,
}

/// Something for each phase of a primitive: waiting for a peer, and moving data.
#[derive(Clone, Copy, Debug, Default)]
pub struct PhaseTimes<N> {
    pub wait: N,
    pub copy: N,
}

/// The durations of what happened inside kernels and on the network. All but a sample of the spans stay in
/// the input.
#[derive(Debug, Default)]
pub struct InKernels {
    pub phases: BTreeMap<PrimitiveId, PhaseTimes<Vec<Nanos>>>,
    pub links: BTreeMap<LinkId, Vec<Transferred>>,
    /// The user's spans, by name.
    pub user_spans: BTreeMap<String, Vec<Nanos>>,
    pub detail: Detail,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PrimitiveId {
    pub name: String,
    pub channel: u32,
}

/// What was timed on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LinkKind {
    /// A kernel's copies to its peer.
    Kernel,
    /// A proxy's sends.
    Network,
    /// Whole sends, with their receives.
    Transfer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId {
    pub kind: LinkKind,
    pub from: Rank,
    pub to: Rank,
    pub channel: Option<u32>,
}

/// One transfer over a link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transferred {
    pub bytes: u64,
    pub nanos: Nanos,
}

impl<T> Job<T> {
    pub fn comm(&self, index: CommIndex) -> &Comm {
        &self.comms[index.0]
    }

    pub fn entries_of(&self, instance: &Instance) -> &[Entry<T>] {
        &self.entries[instance.entries.clone()]
    }

    /// The ranks that take part in an operation, as far as they are known.
    pub fn members_of(&self, instance: &Instance) -> BTreeSet<Rank> {
        if instance.series.pair.is_none() {
            return self.comm(instance.series.comm).members.clone();
        }
        let mut ends = BTreeSet::new();
        for entry in self.entries_of(instance) {
            ends.insert(entry.rank);
            ends.extend(entry.peer);
        }
        ends
    }

    /// A rank with its place, as findings name it: `rank 2 (tp 0, node-a, GPU 2: H100)`.
    pub fn describe(&self, rank: Rank) -> String {
        let mut place = Vec::new();
        if let Some(RankData { info, .. }) = self.ranks.get(&rank) {
            place.extend(info.position());
            place.extend(info.host.clone());
            place.extend(info.device.clone());
        }
        if place.is_empty() { format!("rank {rank}") } else { format!("rank {rank} ({})", place.join(", ")) }
    }
}

impl Job {
    /// How far two ranks' times may be from each other's. None if nothing bounds that.
    pub fn clock_error_between(&self, a: Rank, b: Rank) -> Option<Nanos> {
        let a = &self.ranks[&a];
        let b = &self.ranks[&b];
        if a.info.clock == b.info.clock {
            Some(a.info.gpu_error + b.info.gpu_error)
        } else {
            Some(a.clock_error? + b.clock_error?)
        }
    }

    /// The time that timelines and tables count from. Nothing in the job is before it.
    pub fn origin(&self) -> Time {
        let knots = self.ranks.values().flat_map(|data| &data.correction.knots);
        let furthest_back = knots.map(|knot| knot.offset).min().unwrap_or(0).min(0);
        let input_start = self.input_start.map(|start| Time(start.0) + furthest_back);
        let first_spans = self.ranks.values().filter_map(|data| data.info.first_span);
        let intervals = self.entries.iter().flat_map(|entry| [entry.call, entry.gpu]).flatten();
        intervals.map(|interval| interval.start).chain(first_spans).chain(input_start).min().unwrap_or_default()
    }
}
