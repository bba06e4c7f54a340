//! Where a replay's spans go, and what is counted on the way.

use super::polled::PollTally;
use super::scopes::Scopes;
use crate::model::{Category, Cut, Lane, LaneId, LaneKind, Rank, Sink, Span, Time};
use cclscope_capture::Detail;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Tally {
    pub spans: u64,
    pub lost_events: u64,
    /// Events that a later release wrote, and those after them that could not be found.
    pub unknown_events: u64,
    pub unfinished: u64,
    pub never_started: u64,
    /// Of a library without probes: calls with no GPU time, and those that its plugin never reported.
    pub untimed: u64,
    pub bypassed: u64,
    pub polled: PollTally,
    pub wrong_channel_times: u64,
    pub strange_proxy_operations: u64,
    pub details: BTreeMap<Detail, u64>,
    pub clock_errors: BTreeMap<Rank, Option<f64>>,
    pub damage: Vec<String>,
}

impl Tally {
    pub fn absorb(&mut self, other: Tally) {
        self.spans += other.spans;
        self.lost_events = self.lost_events.saturating_add(other.lost_events);
        self.unknown_events = self.unknown_events.saturating_add(other.unknown_events);
        self.unfinished += other.unfinished;
        self.never_started += other.never_started;
        self.untimed += other.untimed;
        self.bypassed += other.bypassed;
        self.polled.absorb(&other.polled);
        self.wrong_channel_times += other.wrong_channel_times;
        self.strange_proxy_operations += other.strange_proxy_operations;
        other.details.into_iter().for_each(|(detail, count)| *self.details.entry(detail).or_default() += count);
        other.clock_errors.into_iter().for_each(|(rank, error)| self.note_clock_error(rank, error));
        self.damage.extend(other.damage);
    }

    pub fn note_clock_error(&mut self, rank: Rank, error: Option<f64>) {
        let worst = self.clock_errors.entry(rank).or_insert(Some(0.0));
        *worst = worst.zip(error).map(|(worst, error)| worst.max(error));
    }
}

pub struct Output<'s> {
    pub sink: &'s mut dyn Sink,
    pub tally: Tally,
    lanes: usize,
    pub scopes: Scopes,
}

impl<'s> Output<'s> {
    pub fn new(sink: &'s mut dyn Sink) -> Output<'s> {
        Output { sink, tally: Tally::default(), lanes: 0, scopes: Scopes::default() }
    }

    pub fn lane(&mut self, rank: Rank, name: String, kind: LaneKind) -> LaneId {
        self.lanes += 1;
        self.sink.lane(LaneId(self.lanes - 1), &Lane { rank, name, kind });
        LaneId(self.lanes - 1)
    }

    pub fn span(&mut self, lane: LaneId, span: &mut Span) {
        self.tally.spans += 1;
        self.tally.unfinished += u64::from(span.cut == Some(Cut::Unfinished));
        let whole = span.operation.filter(|_| matches!(span.category, Category::Call | Category::Collective));
        span.within = whole.and_then(|operation| self.scopes.get(operation));
        self.sink.span(lane, span);
    }

    /// `count` events that belong between these times are missing.
    pub fn loss(&mut self, lane: LaneId, start: Time, end: Time, count: u64) {
        self.tally.lost_events = self.tally.lost_events.saturating_add(count);
        let name = format!("{count} events lost");
        self.span(
            lane,
            &mut Span {
                name: &name,
                category: Category::Loss,
                start,
                end,
                lost_events: Some(count),
                ..Span::default()
            },
        );
    }
}
