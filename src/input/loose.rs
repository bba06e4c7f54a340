//! Spans as other tools write them: in any order, and overlapping in any way.

use crate::model::{Activity, Category, Content, Interval, Lane, LaneId, LaneKind, LocalTime, Rank, Sink, Span};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

pub const SPANS_PER_CHECKPOINT: usize = 1024;

pub struct LooseSpan {
    pub name: Arc<str>,
    pub interval: Interval<LocalTime>,
    /// For a kernel or a copy, in an input that has them all.
    pub activity: Option<Activity>,
    /// When the host made the call that launched that kernel or copy.
    pub launched_at: Option<LocalTime>,
    /// A JSON object.
    pub arguments: Option<Box<str>>,
}

/// A thread or a stream, by the name that a timeline shows. The host's lanes come first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum LooseLane {
    Host(String),
    Gpu(String),
}

impl LooseLane {
    fn name(&self) -> &str {
        let (LooseLane::Host(name) | LooseLane::Gpu(name)) = self;
        name
    }

    fn category(&self) -> Category {
        match self {
            LooseLane::Host(_) => Category::Host,
            LooseLane::Gpu(_) => Category::Kernel,
        }
    }

    /// The tool's own number for the lane, which is the last word of its name.
    fn id(&self) -> Option<u64> {
        self.name().rsplit(' ').next()?.parse().ok()
    }
}

/// The spans of one rank.
#[derive(Default)]
pub struct LooseSpans {
    pub lanes: BTreeMap<LooseLane, Vec<LooseSpan>>,
}

impl LooseSpans {
    pub fn add(&mut self, lane: LooseLane, span: LooseSpan) {
        self.lanes.entry(lane).or_default().push(span);
    }

    pub fn add_all(&mut self, lane: LooseLane, spans: Vec<LooseSpan>) {
        let known = self.lanes.entry(lane).or_default();
        if known.is_empty() {
            *known = spans;
        } else {
            known.extend(spans);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &LooseSpan> {
        self.lanes.values().flatten()
    }

    /// Gives the sink the spans that it wants, lane by lane. The lanes are numbered from `first_number`.
    pub fn stream(self, rank: Rank, first_number: u32, sink: &mut dyn Sink) -> io::Result<()> {
        let wants_all = sink.wants(Content::DrawnSpans);
        if !wants_all && !sink.wants(Content::MeasuredSpans) {
            return Ok(());
        }
        for (number, (lane, mut spans)) in (first_number..).zip(self.lanes) {
            spans.retain(|span| wants_all || span.activity.is_some());
            spans.sort_by_key(|span| (span.interval.start, Reverse(span.interval.end)));
            let first_row =
                Lane { rank, name: lane.name().to_owned(), kind: LaneKind::Foreign { number, id: lane.id() } };
            stream_lane(&first_row, lane.category(), &spans, sink)?;
        }
        Ok(())
    }
}

fn stream_lane(first_row: &Lane, category: Category, spans: &[LooseSpan], sink: &mut dyn Sink) -> io::Result<()> {
    let mut nesting = Nesting::default();
    let mut row_ids: Vec<LaneId> = Vec::new();
    for batch in spans.chunks(SPANS_PER_CHECKPOINT) {
        for loose in batch {
            let row = nesting.place(loose.interval);
            if row == row_ids.len() {
                row_ids.push(sink.lane(Lane { name: row_name(&first_row.name, row), ..*first_row }));
            }
            let span = Span {
                name: &loose.name,
                category,
                start: loose.interval.start,
                end: loose.interval.end,
                activity: loose.activity,
                launched_at: loose.launched_at,
                arguments: loose.arguments.as_deref(),
                ..Span::default()
            };
            sink.span(row_ids[row], &span);
        }
        sink.checkpoint()?;
    }
    Ok(())
}

/// `stream 7` for row 0, `stream 7 (2)` for row 1, and so on.
pub fn row_name(lane: &str, row: usize) -> String {
    if row == 0 { lane.to_owned() } else { format!("{lane} ({})", row + 1) }
}

/// A viewer drops spans that overlap without nesting, so each span goes to the first row in which it nests.
#[derive(Default)]
pub struct Nesting {
    /// For each row, the ends of its open spans, outermost first.
    open_ends: Vec<Vec<LocalTime>>,
}

impl Nesting {
    /// Returns the span's row. Spans must come in order of their start, the longest first.
    pub fn place(&mut self, span: Interval<LocalTime>) -> usize {
        for (row, ends) in self.open_ends.iter_mut().enumerate() {
            while ends.last().is_some_and(|&end| end <= span.start) {
                ends.pop();
            }
            if ends.last().is_none_or(|&outer_end| span.end <= outer_end) {
                ends.push(span.end);
                return row;
            }
        }
        self.open_ends.push(vec![span.end]);
        self.open_ends.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(spans: &[(i64, i64)]) -> Vec<usize> {
        let mut nesting = Nesting::default();
        spans.iter().map(|&(start, end)| nesting.place(Interval::new(LocalTime(start), LocalTime(end)))).collect()
    }

    #[test]
    fn spans_that_nest_or_touch_share_a_row() {
        assert_eq!(rows(&[(0, 10), (0, 4), (4, 10), (10, 10), (10, 20)]), [0; 5]);
    }

    #[test]
    fn a_span_that_outlasts_the_one_around_it_takes_the_first_row_that_fits() {
        assert_eq!(rows(&[(0, 10), (5, 15), (6, 12), (7, 20), (8, 9), (10, 30), (16, 40)]), [0, 1, 1, 2, 0, 0, 1]);
    }
}
