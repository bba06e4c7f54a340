//! Where a replay's spans go: to the sink, into operations, and into the tally.

use super::scopes::Scopes;
use super::tally::Tally;
use crate::input::capture::operations::{Folder, Operations};
use crate::model::{Category, Cut, Interval, Lane, LaneId, LaneKind, LocalTime, Rank, Sink, Span};

pub struct Output<'a> {
    pub sink: &'a mut dyn Sink,
    /// None if the sink wants no operations.
    pub folder: Option<Folder<'a>>,
    pub tally: Tally,
    pub scopes: Scopes,
}

/// What a replay has found beside its spans.
pub struct Replayed {
    pub tally: Tally,
    pub operations: Operations,
}

impl<'a> Output<'a> {
    pub fn new(sink: &'a mut dyn Sink, folder: Option<Folder<'a>>) -> Output<'a> {
        Output { sink, folder, tally: Tally::default(), scopes: Scopes::default() }
    }

    pub fn finish(self) -> Replayed {
        Replayed { tally: self.tally, operations: self.folder.map(Folder::finish).unwrap_or_default() }
    }

    pub fn lane(&mut self, rank: Rank, name: String, kind: LaneKind) -> LaneId {
        self.sink.lane(Lane { rank, name, kind })
    }

    /// It fills in `within`.
    #[inline]
    pub fn span(&mut self, lane: LaneId, span: &mut Span) {
        self.tally.spans += 1;
        self.tally.unfinished += u64::from(span.cut == Some(Cut::Unfinished));
        if matches!(span.category, Category::Call | Category::Collective) {
            span.within = span.operation.and_then(|operation| self.scopes.get(operation));
        }
        if let Some(folder) = &mut self.folder {
            folder.span(span);
        }
        self.sink.span(lane, span);
    }

    /// `count` events that belong in this interval are missing.
    pub fn loss(&mut self, lane: LaneId, interval: Interval<LocalTime>, count: u64) {
        self.tally.lost_events = self.tally.lost_events.saturating_add(count);
        let mut span = Span {
            name: &format!("{count} events lost"),
            category: Category::Loss,
            start: interval.start,
            end: interval.end,
            lost_events: Some(count),
            ..Span::default()
        };
        self.span(lane, &mut span);
    }
}
