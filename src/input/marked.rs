//! Steps and named spans that a framework marked on a rank's GPU. They reach the analyses as a capture's own do.

use super::loose::{Nesting, SPANS_PER_CHECKPOINT, row_name};
use crate::model::{Category, Content, Interval, Lane, LaneId, LaneKind, LocalTime, Rank, Sink, Span, Step};
use std::cmp::Reverse;
use std::io;

pub struct MarkedSpan {
    pub name: &'static str,
    pub interval: Interval<LocalTime>,
    pub step: u64,
    /// A JSON object.
    pub tags: Option<String>,
}

/// The marks of one rank.
#[derive(Default)]
pub struct Marks {
    /// The steps to draw, in order of time. They must not overlap.
    pub steps: Vec<Step<LocalTime>>,
    pub on_stream: Vec<MarkedSpan>,
}

impl Marks {
    pub fn stream(mut self, rank: Rank, sink: &mut dyn Sink) -> io::Result<()> {
        if sink.wants(Content::DrawnSpans) && !self.steps.is_empty() {
            self.draw_steps(rank, sink);
        }
        if sink.wants(Content::DrawnSpans) || sink.wants(Content::MeasuredSpans) {
            self.on_stream.sort_by_key(|span| (span.interval.start, Reverse(span.interval.end)));
            self.stream_spans(rank, sink)?;
        }
        Ok(())
    }

    fn draw_steps(&self, rank: Rank, sink: &mut dyn Sink) {
        let lane = sink.lane(Lane { rank, name: "steps".to_owned(), kind: LaneKind::Steps });
        for step in &self.steps {
            let span = Span {
                name: &format!("step {}", step.number),
                category: Category::Step,
                start: step.interval.start,
                end: step.interval.end,
                step: Some(step.number),
                ..Span::default()
            };
            sink.span(lane, &span);
        }
    }

    fn stream_spans(&self, rank: Rank, sink: &mut dyn Sink) -> io::Result<()> {
        let mut nesting = Nesting::default();
        let mut rows: Vec<LaneId> = Vec::new();
        for batch in self.on_stream.chunks(SPANS_PER_CHECKPOINT) {
            for marked in batch {
                let row = nesting.place(marked.interval);
                if row == rows.len() {
                    let kind = LaneKind::Stream { number: row as u32 };
                    rows.push(sink.lane(Lane { rank, name: row_name("compute", row), kind }));
                }
                let span = Span {
                    name: marked.name,
                    category: Category::User,
                    start: marked.interval.start,
                    end: marked.interval.end,
                    step: Some(marked.step),
                    tags: marked.tags.as_deref(),
                    ..Span::default()
                };
                sink.span(rows[row], &span);
            }
            sink.checkpoint()?;
        }
        Ok(())
    }
}
