//! Users' spans on streams, each between two stamps or two polled events.

use super::polled::Bracket;
use super::stack::Stack;
use super::{Context, Output};
use crate::model::{Cut, Lane, LaneKind, Rank, Span, Time, TimedBy};
use cclscope_capture::polled::EdgeKind;
use cclscope_capture::{Record, abi};
use rustc_hash::FxHashMap;

/// The thread that gave a span's work to a stream, and that stream.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub thread: u32,
    pub stream: u64,
}

struct Launched<'a> {
    place: Place,
    span: Span<'a>,
    tags: Option<String>,
    has_begun: bool,
}

/// Polled spans have lanes of their own: their times are too rough to nest with stamped ones.
struct StreamLane<'a> {
    place: Place,
    is_polled: bool,
    stack: Stack<'a>,
}

/// A stream has reached a span's begin or end.
struct Reached {
    tag: u32,
    is_begin: bool,
    time: Time,
    /// If it was polled.
    error_us: Option<u32>,
}

#[derive(Default)]
pub struct Streams<'a> {
    /// By their tags.
    launched: FxHashMap<u32, Launched<'a>>,
    lanes: Vec<StreamLane<'a>>,
}

impl<'a> Streams<'a> {
    pub fn launch(&mut self, tag: u32, place: Place, (span, tags): (Span<'a>, Option<String>)) {
        self.launched.insert(tag, Launched { place, span, tags, has_begun: false });
    }

    fn stack(&mut self, context: Context, rank: Rank, place: Place, is_polled: bool) -> &mut Stack<'a> {
        let known = self.lanes.iter().position(|lane| lane.place == place && lane.is_polled == is_polled);
        let number = known.unwrap_or(self.lanes.len());
        if known.is_none() {
            let thread = context.process.threads.get(&place.thread).map_or("thread", String::as_str);
            let name = format!("GPU stream {:#x} of {thread}{}", place.stream, if is_polled { ", polled" } else { "" });
            let stack = Stack::new(Lane { rank, name, kind: LaneKind::Stream { number: number as u32 } });
            self.lanes.push(StreamLane { place, is_polled, stack });
        }
        &mut self.lanes[number].stack
    }

    fn reach(&mut self, context: Context, rank: Rank, reached: Reached, output: &mut Output) {
        let Some(mut launched) = self.launched.remove(&reached.tag) else { return };
        if !reached.is_begin && !launched.has_begun {
            return;
        }
        let stack = self.stack(context, rank, launched.place, reached.error_us.is_some());
        if !reached.is_begin {
            if let Some(span) = stack.innermost_mut() {
                span.evidence.errors.end_us = reached.error_us.unwrap_or(0);
            }
            return stack.end_user(reached.time, 0, output);
        }
        let mut span = launched.span.clone();
        span.evidence.timed_by = reached.error_us.map(|_| TimedBy::Polled);
        span.evidence.errors.start_us = reached.error_us.unwrap_or(0);
        stack.begin(reached.time, span);
        if let Some(tags) = launched.tags.take() {
            stack.tag(tags);
        }
        self.launched.insert(reached.tag, Launched { has_begun: true, ..launched });
    }

    pub fn stamp(&mut self, context: Context, rank: Rank, time: Time, record: Record, output: &mut Output) {
        let is_begin = record.code == abi::CCLSCOPE_CODE_WORK_BEGIN;
        self.reach(context, rank, Reached { tag: record.payload, is_begin, time, error_us: None }, output);
    }

    pub fn has(&self, tag: u32) -> bool {
        self.launched.contains_key(&tag)
    }

    pub fn edge(
        &mut self,
        context: Context,
        rank: Rank,
        tag: u32,
        kind: EdgeKind,
        bracket: Bracket,
        output: &mut Output,
    ) {
        if kind == EdgeKind::Abandoned {
            return self.abandon(tag, output);
        }
        let reached = Reached {
            tag,
            is_begin: kind == EdgeKind::Begin,
            time: bracket.earliest,
            error_us: Some(bracket.micros()),
        };
        self.reach(context, rank, reached, output);
    }

    /// The span with this tag, if there is one, will get no end.
    pub fn abandon(&mut self, tag: u32, output: &mut Output) {
        if self.launched.remove(&tag).is_some_and(|launched| launched.has_begun) {
            self.cut(Cut::Lost, Time(0), output);
        }
    }

    /// What was launched and never began stays off the timeline.
    pub fn cut(&mut self, cut: Cut, until: Time, output: &mut Output) {
        for lane in &mut self.lanes {
            lane.stack.cut(cut, until, output);
        }
        self.launched.retain(|_, launched| !launched.has_begun);
    }
}
