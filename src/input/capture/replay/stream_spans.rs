//! Users' spans on streams, each between two stamps or two polled events.

use super::context::{Context, Cutoff};
use super::output::Output;
use super::polled::Bracket;
use super::stack::{Stack, TaggedSpan};
use crate::model::{Lane, LaneKind, LocalTime, Rank, TimedBy};
use cclscope_capture::polled::EdgeKind;
use cclscope_capture::{Record, abi};
use rustc_hash::FxHashMap;

/// The thread that gave a span's work to a stream, and that stream.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub thread: u32,
    pub stream: u64,
}

/// Polled spans have lanes of their own, since their times are too rough to nest with stamped ones.
#[derive(PartialEq, Eq, Hash)]
struct StreamLane {
    place: Place,
    is_polled: bool,
}

/// A span that the host has put on a stream.
struct Launched<'a> {
    place: Place,
    on_host: TaggedSpan<'a>,
    has_begun: bool,
}

/// A stream has reached a span's begin or end.
#[derive(Clone, Copy)]
struct Reached {
    rank: Rank,
    tag: u32,
    time: LocalTime,
    /// None if it was stamped.
    poll_error_us: Option<u32>,
}

pub struct StreamSpans<'a> {
    context: Context<'a>,
    /// By their tags.
    launched: FxHashMap<u32, Launched<'a>>,
    /// In order of their first span.
    stacks: Vec<Stack<'a>>,
    stack_indices: FxHashMap<StreamLane, usize>,
}

impl<'a> StreamSpans<'a> {
    pub fn new(context: Context<'a>) -> StreamSpans<'a> {
        StreamSpans { context, launched: FxHashMap::default(), stacks: Vec::new(), stack_indices: FxHashMap::default() }
    }

    pub fn launch(&mut self, tag: u32, place: Place, on_host: TaggedSpan<'a>) {
        self.launched.insert(tag, Launched { place, on_host, has_begun: false });
    }

    pub fn has(&self, tag: u32) -> bool {
        self.launched.contains_key(&tag)
    }

    /// A record from a ring of stamps, which may be about something else.
    pub fn stamp(&mut self, rank: Rank, time: LocalTime, record: Record, output: &mut Output) {
        let reached = Reached { rank, tag: record.payload, time, poll_error_us: None };
        match record.code {
            abi::CCLSCOPE_CODE_WORK_REPLAY => {}
            abi::CCLSCOPE_CODE_WORK_BEGIN => self.begin(reached),
            _ => self.end(reached, output),
        }
    }

    pub fn polled_edge(&mut self, rank: Rank, tag: u32, kind: EdgeKind, bracket: Bracket, output: &mut Output) {
        let reached = Reached { rank, tag, time: bracket.earliest, poll_error_us: Some(bracket.micros()) };
        match kind {
            EdgeKind::Begin => self.begin(reached),
            EdgeKind::End => self.end(reached, output),
            EdgeKind::Abandoned => self.abandon(tag, output),
        }
    }

    /// The span with this tag, if there is one, will get no end.
    pub fn abandon(&mut self, tag: u32, output: &mut Output) {
        if self.launched.remove(&tag).is_some_and(|launched| launched.has_begun) {
            self.cut(Cutoff::LOST, output);
        }
    }

    /// What was launched and never began stays off the timeline.
    pub fn cut(&mut self, cutoff: Cutoff, output: &mut Output) {
        for stack in &mut self.stacks {
            stack.cut(cutoff, output);
        }
        self.launched.retain(|_, launched| !launched.has_begun);
    }

    fn begin(&mut self, reached: Reached) {
        let Some(launched) = self.launched.get_mut(&reached.tag) else { return };
        launched.has_begun = true;
        let place = launched.place;
        let tags = launched.on_host.tags.take();
        let mut span = launched.on_host.span.clone();
        span.evidence.timed_by = reached.poll_error_us.map(|_| TimedBy::Polled);
        span.evidence.errors.start_us = reached.poll_error_us.unwrap_or(0);
        let stack = self.stack(place, reached);
        stack.begin(reached.time, span);
        if let Some(tags) = tags {
            stack.tag(tags);
        }
    }

    fn end(&mut self, reached: Reached, output: &mut Output) {
        let Some(Launched { place, has_begun: true, .. }) = self.launched.remove(&reached.tag) else { return };
        let stack = self.stack(place, reached);
        if let Some(span) = stack.innermost_mut() {
            span.evidence.errors.end_us = reached.poll_error_us.unwrap_or(0);
        }
        stack.end_user(reached.time, 0, output);
    }

    fn stack(&mut self, place: Place, reached: Reached) -> &mut Stack<'a> {
        let is_polled = reached.poll_error_us.is_some();
        let index = *self.stack_indices.entry(StreamLane { place, is_polled }).or_insert(self.stacks.len());
        if index == self.stacks.len() {
            let thread = self.context.process.thread_name(place.thread);
            let name = format!("GPU stream {:#x} of {thread}{}", place.stream, if is_polled { ", polled" } else { "" });
            let kind = LaneKind::Stream { number: index as u32 };
            self.stacks.push(Stack::new(Lane { rank: reached.rank, name, kind }));
        }
        &mut self.stacks[index]
    }
}
