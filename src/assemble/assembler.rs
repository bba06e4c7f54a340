//! The sink that keeps what an input streams, as a part of a job.

use super::detail::{Collector, Store};
use super::in_kernels::{KernelLane, KernelTimes};
use crate::model::setup::HealthSample;
use crate::model::{
    Category, Comm, CommIndex, CommInfo, Content, Entry, Job, Kind, Lane, LaneId, LaneKind, LocalTime, Operators, Rank,
    RankData, RankInfo, Sink, Span, Step, StreamWait, Task, UserSpan, intern,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

#[derive(Clone, Copy)]
pub struct Wanted {
    pub content: &'static [Content],
    pub most_entries: Option<usize>,
}

pub struct Assembler<'a> {
    wanted: Wanted,
    job: Job<LocalTime>,
    /// How many communicators the earlier inputs have. This input's indices follow theirs.
    earlier_comms: usize,
    /// Their places in `job.comms`.
    comms_by_name: FxHashMap<String, usize>,
    lanes: Vec<KernelLane>,
    kernel_times: KernelTimes,
    detail: Option<Collector<'a>>,
    /// Entries share their kinds and tasks their names, which saves memory and keeps them in the cache.
    kinds: FxHashSet<Arc<Kind>>,
    task_names: FxHashSet<Arc<str>>,
    user_names: FxHashSet<&'static str>,
}

impl<'a> Assembler<'a> {
    pub fn new(wanted: Wanted, earlier_comms: usize, detail: Option<&'a Store>) -> Assembler<'a> {
        Assembler {
            wanted,
            job: Job::default(),
            earlier_comms,
            comms_by_name: FxHashMap::default(),
            lanes: Vec::new(),
            kernel_times: KernelTimes::default(),
            detail: detail.map(Collector::new),
            kinds: FxHashSet::default(),
            task_names: FxHashSet::default(),
            user_names: FxHashSet::default(),
        }
    }

    /// Its entries are not matched yet.
    pub fn finish(mut self) -> Job<LocalTime> {
        self.kernel_times.add_to(&self.lanes, &mut self.job);
        if let Some(detail) = self.detail {
            detail.finish();
        }
        self.job
    }

    fn rank_data(&mut self, rank: Rank) -> &mut RankData<LocalTime> {
        self.job.ranks.entry(rank).or_default()
    }

    fn task_name(&mut self, name: &str) -> Arc<str> {
        if let Some(known) = self.task_names.get(name) {
            return known.clone();
        }
        let new = Arc::<str>::from(name);
        self.task_names.insert(new.clone());
        new
    }

    /// `intern` takes a lock, which the assemblers on other cores would wait for.
    fn user_name(&mut self, name: &str) -> &'static str {
        if let Some(known) = self.user_names.get(name) {
            return known;
        }
        let new = intern(name);
        self.user_names.insert(new);
        new
    }

    fn add_user_span(&mut self, rank: Rank, on_stream: bool, span: &Span) {
        let name = self.user_name(span.name);
        let error = span.evidence.errors.duration();
        let user_span = UserSpan { name, interval: span.interval(), step: span.step, on_stream, error };
        self.rank_data(rank).user_spans.push(user_span);
    }
}

impl Sink for Assembler<'_> {
    fn wants(&self, content: Content) -> bool {
        self.wanted.content.contains(&content)
    }

    fn most_entries(&self) -> Option<usize> {
        self.wanted.most_entries
    }

    fn rank(&mut self, rank: Rank, info: RankInfo) {
        add_rank_info(&mut self.rank_data(rank).info, info);
    }

    fn comm(&mut self, info: CommInfo) -> CommIndex {
        let place = match self.comms_by_name.get(&info.name) {
            Some(&place) => {
                add_comm_info(&mut self.job.comms[place].info, info);
                place
            }
            None => {
                self.comms_by_name.insert(info.name.clone(), self.job.comms.len());
                self.job.comms.push(Comm { info, ..Comm::default() });
                self.job.comms.len() - 1
            }
        };
        CommIndex(self.earlier_comms + place)
    }

    fn lane(&mut self, lane: Lane) -> LaneId {
        if let Some(detail) = &mut self.detail {
            detail.lane(&lane);
        }
        self.lanes.push(KernelLane::new(lane.rank, lane.kind));
        LaneId(self.lanes.len() - 1)
    }

    fn span(&mut self, lane: LaneId, span: &Span) {
        if let Some(detail) = &mut self.detail {
            detail.span(lane, span);
        }
        if !self.wants(Content::MeasuredSpans) {
            return;
        }
        let KernelLane { rank, kind, .. } = self.lanes[lane.0];
        let is_whole_user_span = span.category == Category::User && span.cut.is_none();
        match (span.activity, kind) {
            (Some(activity), _) => {
                let lane_id = if let LaneKind::Foreign { id, .. } = kind { id } else { None };
                let task = Task {
                    name: self.task_name(span.name),
                    activity,
                    interval: span.interval(),
                    lane_id,
                    launched_at: span.launched_at,
                };
                self.rank_data(rank).tasks.push(task);
            }
            (None, LaneKind::Thread) if is_whole_user_span => self.add_user_span(rank, false, span),
            (None, LaneKind::Stream { .. }) if is_whole_user_span => self.add_user_span(rank, true, span),
            (None, _) => self.kernel_times.add(&mut self.lanes[lane.0], span),
        }
    }

    fn operation(&mut self, mut entry: Entry<LocalTime>) {
        match self.kinds.get(&entry.kind) {
            // Other cores count references to the same kind, so that count is slow to change.
            Some(known) if Arc::ptr_eq(known, &entry.kind) => {}
            Some(known) => entry.kind = known.clone(),
            None => _ = self.kinds.insert(entry.kind.clone()),
        }
        self.job.entries.push(entry);
    }

    fn step(&mut self, rank: Rank, step: Step<LocalTime>) {
        self.rank_data(rank).steps.push(step);
    }

    fn stream_wait(&mut self, rank: Rank, wait: StreamWait<LocalTime>) {
        self.rank_data(rank).stream_waits.push(wait);
    }

    fn health(&mut self, rank: Rank, sample: HealthSample) {
        self.rank_data(rank).health.push(sample);
    }

    fn operators(&mut self, operators: Operators) {
        self.job.operators.absorb(operators);
    }
}

fn fill<T>(known: &mut Option<T>, more: Option<T>) {
    if known.is_none() {
        *known = more;
    }
}

pub fn add_rank_info(known: &mut RankInfo, more: RankInfo) {
    fill(&mut known.host, more.host);
    fill(&mut known.pid, more.pid);
    if known.device.is_none() {
        known.device = more.device;
        known.has_gpu |= more.has_gpu;
    }
    if known.clock.is_none() {
        known.clock = more.clock;
        known.gpu_error = known.gpu_error.max(more.gpu_error);
    }
    fill(&mut known.last_alive, more.last_alive);
    known.is_emulated |= more.is_emulated;
    known.exited |= more.exited;
    known.aborted |= more.aborted;
    known.open_spans.extend(more.open_spans);
    fill(&mut known.comm_change, more.comm_change);
    known.first_span = known.first_span.into_iter().chain(more.first_span).min();
    known.traced.extend(more.traced);
    known.setup.fill(more.setup);
    for (name, value) in more.tags {
        known.tags.entry(name).or_insert(value);
    }
}

fn add_comm_info(known: &mut CommInfo, more: CommInfo) {
    fill(&mut known.lane_name, more.lane_name);
    fill(&mut known.description, more.description);
    fill(&mut known.role, more.role);
    fill(&mut known.size, more.size);
    fill(&mut known.library, more.library);
    fill(&mut known.channels, more.channels);
    fill(&mut known.transports, more.transports);
    fill(&mut known.nvlink_gbps, more.nvlink_gbps);
    known.is_benchmark |= more.is_benchmark;
    for (rank, wiring) in more.wiring {
        let known = known.wiring.entry(rank).or_default();
        fill(&mut known.channels, wiring.channels);
        known.connections.extend(wiring.connections);
    }
    known.members.extend(more.members);
    known.reached.extend(more.reached);
    known.is_mixed |= more.is_mixed;
}
