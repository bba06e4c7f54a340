//! Gathers a capture's spans into a job.

use super::job::{Entry, Job, LinkId, RankData, Series, Source, State};
use super::operation::Key;
use super::{Category, Cut, Lane, LaneId, LaneKind, Peer, Sink, Span, TimedBy, Timeline};
use cclscope_capture::{CommId, CommRank};
use rustc_hash::FxHashMap;

/// How much of a capture is needed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// This takes no replay.
    Ranks,
    Operations,
    Everything,
}

/// A wait (0) or a copy (1), and its nanoseconds.
type Phase = (usize, i64);

struct Collector<'a> {
    depth: Depth,
    timeline: &'a Timeline,
    job: &'a mut Job,
    comms: FxHashMap<CommId, usize>,
    /// Each with its rank, its channel, and the phases of the primitive that is yet to be told of.
    lanes: Vec<(u32, Option<u32>, Vec<Phase>)>,
    entries: FxHashMap<(Key, CommRank, bool), usize>,
}

fn global(peer: &Peer) -> Option<u32> {
    match peer {
        Peer::Global(rank) => Some(rank.0),
        Peer::Absent(_) => None,
    }
}

impl Collector<'_> {
    fn entry(&mut self, span: &Span) -> Option<&mut Entry> {
        let operation = span.operation?;
        let (comm, rank) = (
            *self.comms.get(&operation.series.comm)?,
            global(&self.timeline.peer(operation.series.comm, operation.member))?,
        );
        let entries = &mut self.job.entries;
        // A rank that sends to itself is in that operation twice.
        let id = (operation.key(), operation.member, operation.op.is(cclscope_capture::abi::CCLSCOPE_OP_SEND));
        let index = *self.entries.entry(id).or_insert_with(|| {
            let series = Series { comm, pair: operation.series.pair.map(|(from, to)| (from.0, to.0)), op: None };
            entries.push(Entry {
                rank,
                series,
                seq: Some(operation.seq),
                op: operation.op,
                state: State::Called,
                ..Entry::default()
            });
            entries.len() - 1
        });
        Some(&mut entries[index])
    }

    fn operation(&mut self, span: &Span) {
        let interval = (self.timeline.origin() + span.start.0, self.timeline.origin() + span.end.0);
        let Some(entry) = self.entry(span) else { return };
        entry.bytes = span.bytes;
        entry.peer = span.peer.as_ref().and_then(global).filter(|_| entry.op.is_p2p());
        if let Some(method) = span.method {
            entry.datatype = entry.datatype.or(method.datatype);
            entry.algorithm = entry.algorithm.or(method.algorithm);
            entry.protocol = entry.protocol.or(method.protocol);
        }
        if span.category == Category::Call {
            // A graph's call was made long before its replay.
            entry.call = Some(interval).filter(|_| span.operation.is_some_and(|operation| operation.replay.is_none()));
            if span.cut == Some(Cut::Unfinished) {
                entry.state = State::Pending;
            }
            return;
        }
        (entry.gpu, entry.shared) = (Some(interval), span.evidence.shared);
        entry.state = if span.cut == Some(Cut::Unfinished) { State::Pending } else { State::Done };
        entry.end_is_lower_bound = span.evidence.end_is_lower_bound
            || span.cut == Some(Cut::Lost)
            || span.evidence.timed_by == Some(TimedBy::Proxy);
    }

    fn link(&mut self, kind: &'static str, lane: LaneId, peers: &[Peer], span: &Span) {
        let (from, channel, _) = self.lanes[lane.0];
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
        let channel = match lane.kind {
            LaneKind::Group { channel, .. } | LaneKind::Net { channel, .. } => Some(channel),
            _ => None,
        };
        self.lanes.push((lane.rank.0, channel, Vec::new()));
    }

    fn span(&mut self, lane: LaneId, span: &Span) {
        let (rank, channel, _) = self.lanes[lane.0];
        match span.category {
            Category::Call | Category::Collective => self.operation(span),
            Category::Library if span.name == "comm abort" => self.job.ranks.entry(rank).or_default().aborted = true,
            _ if self.depth < Depth::Everything => {}
            Category::Channel => self.entry(span).into_iter().for_each(|entry| *entry.links.get_or_insert(0) += 1),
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
                    self.entry(span).into_iter().for_each(|entry| _ = entry.stuck_in.get_or_insert(stuck_in.clone()));
                }
            }
            _ => {}
        }
    }

    fn checkpoint(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn collect(timeline: &Timeline, job: &mut Job, depth: Depth, progress: &dyn Fn(u64)) {
    for info in timeline.ranks() {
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
    let mut collector = Collector { depth, timeline, job, comms, lanes: Vec::new(), entries: FxHashMap::default() };
    let summary = timeline.replay(&mut collector, progress).expect("collecting can't fail");
    for (rank, error) in summary.clock_errors {
        // Without samples, a GPU's times are placed by when they were drained.
        job.ranks.entry(rank.0).or_default().gpu_error = error.map_or(25_000_000, |nanos| nanos.min(1e15) as i64);
    }
    job.lost_events = summary.lost_events;
    job.warnings.extend(summary.warnings);
    job.notes.extend(summary.notes);
}
