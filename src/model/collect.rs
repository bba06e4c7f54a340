//! Gathers a capture's spans into a job.

use super::activity::OwnSpan;
use super::job::{Entry, Job, Kind, LinkId, RankData, Series, Source, State, word};
use super::{Category, Cut, Lane, LaneId, LaneKind, Operation, Peer, Progress, Sink, Span, Timeline};
use cclscope_capture::{CommId, abi};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Aligning clocks takes no more entries than this.
const MOST_FOR_CLOCKS: usize = 1 << 19;

/// How much of a capture is needed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// This takes no replay.
    Ranks,
    /// A sample of the operations, the same on all ranks.
    Clocks,
    Operations,
    Everything,
}

/// A wait (0) or a copy (1), and its nanoseconds.
type Phase = (usize, i64);

struct Collector<'a> {
    depth: Depth,
    timeline: &'a Timeline,
    /// One process's part.
    job: Job,
    comms: &'a FxHashMap<CommId, usize>,
    /// Each with its rank, its kind, and the phases of the primitive that is yet to be told of.
    lanes: Vec<(u32, LaneKind, Vec<Phase>)>,
    /// By series, rank, and whether it sends: its entries in order of `seq`.
    entries: FxHashMap<(Series, u32, bool), Vec<u32>>,
    kinds: FxHashSet<Arc<Kind>>,
    /// One operation in 2 to this power is kept.
    thinning: u32,
}

fn is_kept(seq: u64, thinning: u32) -> bool {
    seq.wrapping_mul(0x9e37_79b9_7f4a_7c15).leading_zeros() >= thinning
}

fn channel_of(kind: LaneKind) -> Option<u32> {
    match kind {
        LaneKind::Group { channel, .. } | LaneKind::Net { channel, .. } => Some(channel),
        _ => None,
    }
}

fn global(peer: &Peer) -> Option<u32> {
    match peer {
        Peer::Global(rank) => Some(rank.0),
        Peer::Absent(_) => None,
    }
}

impl Collector<'_> {
    fn thin_out(&mut self) {
        self.thinning += 1;
        self.job.entries.retain(|entry| is_kept(entry.seq.unwrap_or(0), self.thinning));
        self.job.entries.sort_by_key(|entry| entry.seq);
        self.entries.clear();
        for (index, entry) in (0..).zip(&self.job.entries) {
            self.entries.entry((entry.series, entry.rank, entry.sends())).or_default().push(index);
        }
        self.kinds.retain(|kind| Arc::strong_count(kind) > 1);
    }

    /// Changes the entry of a span's operation, which is made if need be.
    fn change(&mut self, span: &Span, change: impl FnOnce(&mut Kind)) -> Option<&mut Entry> {
        if self.depth == Depth::Clocks && self.job.entries.len() >= MOST_FOR_CLOCKS && self.thinning < 32 {
            self.thin_out();
        }
        let Operation { series, member, op, seq, .. } =
            span.operation.filter(|operation| is_kept(operation.seq, self.thinning))?;
        let (comm, rank) = (*self.comms.get(&series.comm)?, global(&self.timeline.peer(series.comm, member))?);
        let series = Series { comm, pair: series.pair.map(|(from, to)| (from.0, to.0)), op: None };
        // A rank that sends to itself is in that operation twice.
        let (entries, own) =
            (&mut self.job.entries, self.entries.entry((series, rank, op.is(abi::CCLSCOPE_OP_SEND))).or_default());
        let order = |&index: &u32| entries[index as usize].seq.cmp(&Some(seq));
        // It is nearly always one of the latest.
        let recent = own.len().saturating_sub(8);
        let from = if own.get(recent).is_some_and(|index| order(index).is_le()) { recent } else { 0 };
        let place = own[from..].binary_search_by(order).map(|at| own[from + at] as usize);
        let mut kind =
            place.map_or_else(|_| Kind { series, op, ..Kind::default() }, |index| Kind::clone(&entries[index].kind));
        change(&mut kind);
        let kind = self.kinds.get(&kind).cloned().unwrap_or_else(|| {
            let new = Arc::new(kind);
            self.kinds.insert(new.clone());
            new
        });
        match place {
            Ok(index) => entries[index].kind = kind,
            Err(at) => {
                own.insert(from + at, entries.len() as u32);
                entries.push(Entry { state: State::Called, ..Entry::new(rank, Some(seq), kind) });
            }
        }
        let last = entries.len() - 1;
        Some(&mut entries[place.unwrap_or(last)])
    }

    fn interval(&self, span: &Span) -> (i64, i64) {
        (self.timeline.origin() + span.start.0, self.timeline.origin() + span.end.0)
    }

    fn operation(&mut self, span: &Span) {
        let interval = self.interval(span);
        let describe = |kind: &mut Kind| {
            kind.bytes = span.bytes;
            kind.peer = span.peer.as_ref().and_then(global).filter(|_| kind.op.is_p2p());
            kind.within = kind.within.or_else(|| span.within.map(word));
            if let Some(method) = span.method {
                kind.datatype = kind.datatype.or(method.datatype);
                kind.algorithm = kind.algorithm.or(method.algorithm);
                kind.protocol = kind.protocol.or(method.protocol);
            }
        };
        let Some(entry) = self.change(span, describe) else { return };
        if span.category == Category::Call {
            // A graph's call was made long before its replay.
            entry.call = Some(interval).filter(|_| span.operation.is_some_and(|operation| operation.replay.is_none()));
            if span.cut == Some(Cut::Unfinished) {
                entry.state = State::Pending;
            }
            return;
        }
        entry.errors = span.evidence.errors;
        entry.gpu = Some(((interval.0 + entry.errors.start()).min(interval.1), interval.1));
        entry.shared = span.evidence.shared;
        entry.state = if span.cut == Some(Cut::Unfinished) { State::Pending } else { State::Done };
        (entry.end_is_unsure, entry.end_is_late) = (span.end_is_unsure(), span.evidence.end_is_upper_bound);
    }

    fn own_span(&mut self, lane: LaneId, span: &Span) {
        let ((rank, kind, _), interval) = (&self.lanes[lane.0], self.interval(span));
        match kind {
            LaneKind::Thread | LaneKind::Stream { .. } => {
                let own = OwnSpan {
                    name: word(span.name),
                    interval,
                    step: span.step,
                    on_stream: !matches!(kind, LaneKind::Thread),
                    error: span.evidence.errors.duration(),
                };
                self.job.ranks.entry(*rank).or_default().spans.push(own);
            }
            _ => match self.job.kernel_spans.get_mut(span.name) {
                Some(known) => known.push(interval.1 - interval.0),
                None => _ = self.job.kernel_spans.insert(span.name.to_owned(), vec![interval.1 - interval.0]),
            },
        }
    }

    fn link(&mut self, kind: &'static str, lane: LaneId, peers: &[Peer], span: &Span) {
        let (from, channel) = (self.lanes[lane.0].0, channel_of(self.lanes[lane.0].1));
        if let (Some(bytes @ 1..), None) = (span.bytes, span.cut) {
            for to in peers.iter().filter_map(global) {
                self.job
                    .links
                    .entry(LinkId { kind, from, to, channel })
                    .or_default()
                    .push((bytes, span.end.0 - span.start.0));
            }
        }
    }
}

impl Sink for Collector<'_> {
    fn lane(&mut self, _: LaneId, lane: &Lane) {
        self.lanes.push((lane.rank.0, lane.kind, Vec::new()));
    }

    fn span(&mut self, lane: LaneId, span: &mut Span) {
        let (rank, channel) = (self.lanes[lane.0].0, channel_of(self.lanes[lane.0].1));
        match span.category {
            Category::Call | Category::Collective => self.operation(span),
            Category::Library if span.name == "comm abort" => self.job.ranks.entry(rank).or_default().aborted = true,
            _ if self.depth < Depth::Everything => {}
            Category::User if span.cut.is_none() => self.own_span(lane, span),
            Category::Step => {
                let step = (span.step.unwrap_or(0), self.interval(span));
                self.job.ranks.entry(rank).or_default().steps.push(step);
            }
            Category::Channel => _ = self.change(span, |kind| *kind.links.get_or_insert(0) += 1),
            // A send to a peer that isn't ready says nothing about the link.
            Category::Net
                if span.name == "net send" && !span.operation.is_some_and(|operation| operation.op.is_p2p()) =>
            {
                self.link("network", lane, span.peer.as_slice(), span)
            }
            Category::Wait | Category::Copy if span.cut.is_none() => {
                self.lanes[lane.0].2.push((usize::from(span.category == Category::Copy), span.end.0 - span.start.0));
                if span.category == Category::Copy {
                    self.link("kernel", lane, span.send_peers, span);
                }
            }
            Category::Primitive => {
                for (kind, nanos) in std::mem::take(&mut self.lanes[lane.0].2) {
                    self.job.phases.entry((span.name.to_owned(), channel.unwrap_or(0))).or_default()[kind].push(nanos);
                    self.job.ranks.entry(rank).or_default().phases.get_or_insert_default()[kind] += nanos;
                }
                if span.cut == Some(Cut::Unfinished) {
                    // One that receives is waiting for that, and one that only sends for room.
                    let peers = if span.recv_peers.is_empty() { span.send_peers } else { span.recv_peers };
                    let stuck_in = Box::new((span.name.to_owned(), Vec::from_iter(peers.iter().filter_map(global))));
                    self.change(span, |kind| _ = kind.stuck_in.get_or_insert(stuck_in));
                }
            }
            _ => {}
        }
    }

    fn wants_groups(&self) -> bool {
        self.depth > Depth::Clocks
    }

    fn checkpoint(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Ranks share their kinds, so that the analyses find those in the cache.
fn absorb(job: &mut Job, part: Job, kinds: &mut FxHashSet<Arc<Kind>>) {
    for entry in part.entries {
        let kind = kinds.get(&entry.kind).cloned().unwrap_or_else(|| {
            kinds.insert(entry.kind.clone());
            entry.kind.clone()
        });
        job.entries.push(Entry { kind, ..entry });
    }
    for (key, phases) in part.phases {
        job.phases.entry(key).or_default().iter_mut().zip(phases).for_each(|(all, own)| all.extend(own));
    }
    part.links.into_iter().for_each(|(id, link)| job.links.entry(id).or_default().extend(link));
    part.kernel_spans.into_iter().for_each(|(name, nanos)| job.kernel_spans.entry(name).or_default().extend(nanos));
    for (rank, own) in part.ranks {
        let data = job.ranks.entry(rank).or_default();
        data.aborted |= own.aborted;
        data.phases = data.phases.into_iter().chain(own.phases).reduce(|a, b| [a[0] + b[0], a[1] + b[1]]);
        data.steps.extend(own.steps);
        data.spans.extend(own.spans);
    }
}

pub fn collect(timeline: &Timeline, job: &mut Job, depth: Depth, has_rank: impl Fn(u32) -> bool, progress: Progress) {
    for info in timeline.ranks().into_iter().filter(|info| has_rank(info.rank.0)) {
        let on_cpu =
            info.device.as_ref().is_some_and(|device| device.contains("CPU threads") || device.contains("virtual GPU"));
        let last_alive = info.last_alive.map(|time| timeline.origin() + time.0);
        let data = RankData {
            host: Some(info.host),
            device: info.device,
            clock: info.clock,
            on_cpu,
            last_alive,
            exited: info.exited,
            tags: info.tags,
            ..RankData::default()
        };
        job.ranks.insert(info.rank.0, data);
    }
    if depth == Depth::Ranks {
        return;
    }
    let mut comms = FxHashMap::default();
    for comm in timeline.comms() {
        let index = *comms.entry(comm.id).or_insert_with(|| job.comm(Source::Capture, &comm.id.to_string()));
        job.comms[index].size = Some(comm.size);
        job.comms[index].members.extend(global(&timeline.peer(comm.id, comm.rank)));
    }
    timeline.roles().for_each(|(comm, role)| _ = job.comms[comms[&comm]].role.get_or_insert_with(|| role.to_owned()));
    let (thinning, mut known_kinds) = (AtomicU32::new(0), FxHashSet::default());
    let new = || {
        let (job, lanes, entries, kinds) = Default::default();
        Collector { depth, timeline, job, comms: &comms, lanes, entries, kinds, thinning: thinning.load(Relaxed) }
    };
    let absorb = |mut part: Collector| {
        let mut level = part.thinning.max(thinning.load(Relaxed));
        part.job.entries.retain(|entry| is_kept(entry.seq.unwrap_or(0), level));
        absorb(job, part.job, &mut known_kinds);
        level += u32::from(depth == Depth::Clocks && job.entries.len() >= MOST_FOR_CLOCKS && level < 32);
        if thinning.swap(level, Relaxed) < level {
            job.entries.retain(|entry| is_kept(entry.seq.unwrap_or(0), level));
        }
    };
    let summary = timeline.replay_apart(new, absorb, progress).expect("collecting can't fail");
    for (rank, error) in summary.clock_errors {
        // Without samples, a GPU's times are placed by when they were drained.
        job.ranks.entry(rank.0).or_default().gpu_error = error.map_or(25_000_000, |nanos| nanos.min(1e15) as i64);
    }
    job.entries.retain(|entry| has_rank(entry.rank));
    job.ranks.retain(|&rank, _| has_rank(rank));
    job.lost_events = summary.lost_events;
    // A timeline's own replay has seen more.
    if depth > Depth::Clocks {
        job.warnings.extend(summary.warnings);
        job.notes.extend(summary.notes);
    }
}
