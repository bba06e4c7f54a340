//! All inputs on one timeline: a capture's spans as they are replayed, and those of foreign inputs from the job.

use super::activity::Event;
use super::align::{Corrections, corrected};
use super::job::{Job, State};
use super::matching::Instance;
use super::offset::Correction;
use super::selection::{Level, Selection};
use super::{Category, Cut, Evidence, Join, Lane, LaneId, LaneKind, Method, Operation, Peer, Rank, Sink, Span, Time};
use cclscope_capture::{CommId, CommRank};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::io;

/// Passes spans on, at their corrected times since `origin`.
pub struct Drawing<'a> {
    sink: &'a mut dyn Sink,
    corrections: &'a Corrections,
    /// The wall clock's time at which the capture's times start, and that for the output's.
    capture_origin: i64,
    origin: i64,
    /// Each with whether it is shown.
    lanes: Vec<(Option<&'a Correction>, bool)>,
    filter: Filter,
}

/// A selection, in the terms of the output.
#[derive(Clone)]
pub struct Filter {
    pub selection: Selection,
    pub window: (i64, i64),
    /// None: all.
    pub comms: Option<FxHashSet<CommId>>,
}

impl Filter {
    #[inline(always)]
    fn shows(&self, span: &Span) -> bool {
        let is_of_comm =
            |comms: &FxHashSet<CommId>| span.operation.is_none_or(|operation| comms.contains(&operation.series.comm));
        let (from, to) = self.window;
        span.start.0 < to
            && (span.end.0 > from || span.start.0 == from)
            && self.selection.reaches(span)
            && self.comms.as_ref().is_none_or(is_of_comm)
    }
}

/// How a foreign communicator is known on the timeline.
pub fn comm_id(job: &Job, index: usize) -> CommId {
    CommId(u64::from_str_radix(job.comms[index].name.trim_start_matches("0x"), 16).unwrap_or(index as u64))
}

impl Sink for Drawing<'_> {
    fn lane(&mut self, id: LaneId, lane: &Lane) {
        self.lanes.push((self.corrections.get(&lane.rank.0), self.filter.selection.has_rank(lane.rank.0)));
        self.sink.lane(id, lane);
    }

    fn span(&mut self, lane: LaneId, span: &mut Span) {
        let interval = (self.capture_origin + span.start.0, self.capture_origin + span.end.0);
        self.draw(lane, self.corrected(lane, interval), span);
    }

    fn wants_groups(&self) -> bool {
        self.filter.selection.level >= Level::Primitives
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        self.sink.checkpoint()
    }
}

/// No time of the output is before this.
pub fn origin(job: &Job, capture_origin: Option<i64>, corrections: &Corrections) -> i64 {
    let back = corrections.values().flat_map(|correction| &correction.0).map(|knot| knot.1).min().unwrap_or(0).min(0);
    let first_start = |rank: u32| job.ranks[&rank].events.iter().map(|event| event.interval.0).min();
    let entries = job.entries.iter().flat_map(|entry| [entry.call, entry.gpu]).flatten().map(|interval| interval.0);
    job.ranks
        .keys()
        .filter_map(|&rank| first_start(rank))
        .chain(entries)
        .chain([capture_origin, job.earliest].into_iter().flatten().map(|origin| origin + back))
        .min()
        .unwrap_or(0)
}

impl<'a> Drawing<'a> {
    pub fn new(
        sink: &'a mut dyn Sink,
        corrections: &'a Corrections,
        capture_origin: i64,
        origin: i64,
        filter: Filter,
    ) -> Drawing<'a> {
        Drawing { sink, corrections, capture_origin, origin, lanes: Vec::new(), filter }
    }

    #[inline(always)]
    fn draw(&mut self, lane: LaneId, (start, end): (i64, i64), span: &mut Span) {
        let time = |wall: i64| Time((wall - self.origin).max(0));
        (span.start, span.end) = (time(start), time(end));
        if self.lanes[lane.0].1 && self.filter.shows(span) {
            self.sink.span(lane, span);
        }
    }

    #[inline(always)]
    fn corrected(&self, lane: LaneId, interval: (i64, i64)) -> (i64, i64) {
        self.lanes[lane.0].0.map_or(interval, |correction| corrected(correction, interval))
    }

    /// A span at its times on its rank's own clock.
    #[inline(always)]
    pub fn own(&mut self, lane: LaneId, interval: (i64, i64), mut span: Span) -> io::Result<()> {
        self.draw(lane, self.corrected(lane, interval), &mut span);
        self.sink.checkpoint()
    }

    pub fn new_lane(&mut self, rank: u32, name: String, kind: LaneKind) -> LaneId {
        let id = LaneId(self.lanes.len());
        self.lane(id, &Lane { rank: Rank(rank), name, kind });
        id
    }

    /// A viewer drops spans that overlap without nesting, so each goes to the first row in which it nests.
    fn events(&mut self, rank: u32, events: &[Event]) -> io::Result<()> {
        let mut sorted: Vec<&Event> = events.iter().collect();
        sorted.sort_by(|a, b| {
            (a.on_gpu, &a.lane, a.interval.0, b.interval.1).cmp(&(b.on_gpu, &b.lane, b.interval.0, a.interval.1))
        });
        for (number, of_lane) in (0..).zip(sorted.chunk_by(|a, b| a.lane == b.lane)) {
            // Each with the ends of its open spans.
            let mut rows: Vec<(LaneId, Vec<i64>)> = Vec::new();
            for event in of_lane {
                let (start, end) = event.interval;
                rows.iter_mut().for_each(|(_, open)| while open.pop_if(|open| *open <= start).is_some() {});
                let row = rows
                    .iter()
                    .position(|(_, open)| open.last().is_none_or(|&outer| end <= outer))
                    .unwrap_or(rows.len());
                if row == rows.len() {
                    let name = if row == 0 { event.lane.to_string() } else { format!("{} ({})", event.lane, row + 1) };
                    rows.push((self.new_lane(rank, name, LaneKind::Foreign { number }), Vec::new()));
                }
                rows[row].1.push(end);
                let category = if event.on_gpu { Category::Kernel } else { Category::Host };
                self.draw(
                    rows[row].0,
                    event.interval,
                    &mut Span { name: &event.name, category, arguments: event.arguments.as_deref(), ..Span::default() },
                );
                self.sink.checkpoint()?;
            }
        }
        Ok(())
    }

    /// After the capture's replay.
    pub fn foreign(&mut self, job: &Job, instances: &[Instance]) -> io::Result<()> {
        job.ranks.iter().try_for_each(|(&rank, data)| self.events(rank, &data.events))?;
        let mut lanes = BTreeMap::new();
        for instance in instances.iter().filter(|instance| job.comms[instance.series.comm].source.draws_operations()) {
            let (index, comm) = (instance.series.comm, &job.comms[instance.series.comm]);
            let id = comm_id(job, index);
            let drawn =
                instance.entries.iter().map(|&entry| &job.entries[entry]).filter_map(|entry| Some((entry, entry.gpu?)));
            for (entry, interval) in drawn.clone() {
                let lane = *lanes.entry((entry.rank, index)).or_insert_with(|| {
                    self.new_lane(
                        entry.rank,
                        format!("comm {}", comm.name),
                        LaneKind::Comm { comm: 1000 + index as u32 },
                    )
                });
                let operation =
                    Operation::new(id, CommRank(entry.rank), entry.op, entry.peer.map(CommRank), instance.seq);
                let mut span = Span {
                    name: entry.op.name(),
                    category: Category::Collective,
                    cut: (entry.state == State::Pending).then_some(Cut::Unfinished),
                    operation: Some(operation),
                    method: comm.size.map(|size| Method::new(size, u8::MAX, None)),
                    bytes: entry.bytes,
                    peer: entry.peer.map(|peer| Peer::Global(Rank(peer))),
                    join: Some(Join {
                        key: operation.key(),
                        members: drawn.clone().count() as u32,
                        is_sender: entry.sends(),
                    }),
                    evidence: Evidence {
                        shared: entry.shared,
                        end_is_lower_bound: entry.end_is_unsure,
                        ..Evidence::default()
                    },
                    ..Span::default()
                };
                self.draw(lane, interval, &mut span);
            }
            self.sink.checkpoint()?;
        }
        Ok(())
    }
}
