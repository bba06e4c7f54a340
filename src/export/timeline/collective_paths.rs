//! Draws the critical paths through single collectives: a slice for each part on its rank, and a flow through them all.

use crate::analysis::waits::OpenedCollective;
use crate::model::{Category, Interval, Job, Join, Lane, LaneKind, LocalTime, Rank, Sink, Span, nearest};
use rustc_hash::FxHashMap;
use serde_json::json;
use std::io;

/// It keeps nothing of the job, and has its times on the ranks' own clocks, as an input's spans do.
#[derive(Default)]
pub struct DrawnCollectives(Vec<PartSlice>);

struct PartSlice {
    rank: Rank,
    kind: &'static str,
    interval: Interval<LocalTime>,
    join: Join,
    arguments: String,
}

impl DrawnCollectives {
    pub fn new(job: &Job, collectives: &[OpenedCollective]) -> DrawnCollectives {
        let mut in_order = Vec::from_iter(collectives);
        in_order.sort_by_key(|opened| opened.start);
        let mut slices = Vec::new();
        for OpenedCollective { key, start, shifts, path, parts, .. } in in_order {
            let join = Join { key: *key, members: parts.len() as u32, is_sender: false, is_path: true };
            for part in parts {
                let correction = &job.ranks[&part.rank].correction;
                let first = *start + nearest(part.start_us * 1e3) - shifts.of(part.rank);
                let interval =
                    Interval::new(correction.undo(first), correction.undo(first + nearest(part.time_us * 1e3)));
                let arguments = json!({
                    "comm": path.comm,
                    "seq": path.seq,
                    "op": path.op,
                    "kind": part.kind,
                    "peer": part.peer,
                    "channel": part.channel,
                    "primitive": part.primitive,
                });
                slices.push(PartSlice {
                    rank: part.rank,
                    kind: part.kind,
                    interval,
                    join,
                    arguments: arguments.to_string(),
                });
            }
        }
        DrawnCollectives(slices)
    }

    pub fn stream(&self, sink: &mut dyn Sink) -> io::Result<()> {
        let mut lanes = FxHashMap::default();
        for slice in &self.0 {
            let rank = slice.rank;
            let new_lane =
                || sink.lane(Lane { rank, name: "collective path".to_owned(), kind: LaneKind::CollectivePath });
            let lane = *lanes.entry(rank).or_insert_with(new_lane);
            let span = Span {
                name: slice.kind,
                category: Category::CollectivePath,
                start: slice.interval.start,
                end: slice.interval.end,
                join: Some(slice.join),
                arguments: Some(&slice.arguments),
                ..Span::default()
            };
            sink.span(lane, &span);
            sink.checkpoint()?;
        }
        Ok(())
    }
}
