//! Draws a job's critical path. Each rank that it runs through gets a lane for its parts of it.

use crate::analysis::slowness::critical_path::PathKind;
use crate::graph::path::{self, PathPart, Stretch};
use crate::graph::{Graph, Standing};
use crate::model::{Category, Interval, Job, Lane, LaneKind, LocalTime, Nanos, Rank, Sink, Span, Time};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::io;

/// It keeps nothing of the job, and has its times on the ranks' own clocks, as an input's spans do.
#[derive(Default)]
pub struct DrawnPath(Vec<PathSlice>);

struct PathSlice {
    interval: Interval<LocalTime>,
    arguments: PathArguments,
}

#[derive(Clone, Copy, Serialize)]
struct PathArguments {
    rank: Rank,
    kind: &'static str,
    /// The operation that it is, or that it leads up to.
    operation: &'static str,
    /// Between traced kernels: how long the GPU waited for its host.
    #[serde(skip_serializing_if = "Option::is_none")]
    host_us: Option<f64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    inferred: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    set_up: bool,
}

impl DrawnPath {
    /// It is empty if no operation is known on two ranks.
    pub fn new(job: &Job, graph: &Graph) -> DrawnPath {
        let mut drawn = DrawnPath(Vec::new());
        if graph.meetings.iter().all(|meeting| meeting.size < 2) {
            return drawn;
        }
        // The clocks' errors may make a part begin before the previous one has ended.
        let mut reached = Time(i64::MIN);
        for mut part in path::find(graph) {
            part.interval.start = part.interval.start.max(reached);
            reached = reached.max(part.interval.end);
            if part.interval.nanos() > 0 {
                drawn.add(job, graph, part);
            }
        }
        drawn
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn add(&mut self, job: &Job, graph: &Graph, part: PathPart) {
        let rank = &graph.ranks[part.node.rank as usize];
        let node = graph.node(part.node);
        let next_operation = (part.node.node as usize..rank.nodes.len()).find(|&next| rank.nodes[next].is_operation());
        let mut arguments = PathArguments {
            rank: rank.rank,
            kind: "",
            operation: next_operation.map_or("", |next| graph.operation_of(job, rank, next).name()),
            host_us: None,
            inferred: part.is_inferred,
            set_up: node.standing == Standing::Opaque,
        };
        let Interval { start, end } = part.interval;
        let host = (node.host as Nanos).clamp(0, end - start);
        match part.stretch {
            Stretch::Transfer => self.push(job, PathKind::Transfer, part.interval, arguments),
            Stretch::Waiting => self.push(job, PathKind::Waiting, part.interval, arguments),
            // Kernels have idle time all among them, so their run is called after the larger part.
            Stretch::Work if graph.has_kernels => {
                arguments.host_us = Some(host as f64 / 1e3);
                let kind = if host > (end - start) / 2 { PathKind::Host } else { PathKind::Compute };
                self.push(job, kind, part.interval, arguments);
            }
            Stretch::Work => {
                self.push(job, PathKind::Host, Interval::new(start, start + host), arguments);
                self.push(job, PathKind::Compute, Interval::new(start + host, end), arguments);
            }
        }
    }

    fn push(&mut self, job: &Job, kind: PathKind, interval: Interval, arguments: PathArguments) {
        let correction = &job.ranks[&arguments.rank].correction;
        let interval = Interval::new(correction.undo(interval.start), correction.undo(interval.end));
        if interval.nanos() > 0 {
            self.0.push(PathSlice { interval, arguments: PathArguments { kind: kind.name(), ..arguments } });
        }
    }

    pub fn stream(&self, sink: &mut dyn Sink) -> io::Result<()> {
        let mut lanes = FxHashMap::default();
        for PathSlice { interval, arguments } in &self.0 {
            let rank = arguments.rank;
            let new_lane = || sink.lane(Lane { rank, name: "critical path".to_owned(), kind: LaneKind::CriticalPath });
            let lane = *lanes.entry(rank).or_insert_with(new_lane);
            let span = Span {
                name: &format!("rank {rank}: {}", arguments.kind),
                category: Category::CriticalPath,
                start: interval.start,
                end: interval.end,
                arguments: Some(&serde_json::to_string(arguments)?),
                ..Span::default()
            };
            sink.span(lane, &span);
            sink.checkpoint()?;
        }
        Ok(())
    }
}
