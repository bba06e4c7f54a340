//! A lane with one writer, whose spans nest: a thread, a block of a user's kernel, or a group of a channel.

use super::{Context, Output};
use crate::model::{Category, Cut, Lane, LaneId, Operation, Peer, Span, Time};
use cclscope_capture::{CommRank, Record, Work, abi};

/// Spans that are never ended must not take all memory.
const DEEPEST: usize = 4096;

pub struct Stack<'a> {
    /// A lane is announced with its first span.
    lane: Result<LaneId, Lane>,
    /// Outermost first.
    open: Vec<Open<'a>>,
    /// For those of them that are `Open::described`.
    described: Vec<Span<'a>>,
    /// Those of the open spans that have any, with their depths.
    tags: Vec<(usize, String)>,
    latest: Option<Time>,
    group: Group,
}

/// Most spans have no more than this, and a `Span` is large.
#[derive(Clone, Copy)]
struct Open<'a> {
    name: &'a str,
    category: Category,
    start: Time,
    bytes: Option<u64>,
    /// That of the primitive that it is, or is in.
    key: u32,
    described: bool,
}

/// What the group that is open has said about itself.
#[derive(Default)]
struct Group {
    operation: Option<Operation>,
    has_phases: bool,
    registered: bool,
    recv_peers: Vec<Peer>,
    send_peers: Vec<Peer>,
}

const BOTH_WAYS: u32 = abi::CCLSCOPE_NAME_RECEIVES | abi::CCLSCOPE_NAME_SENDS;

impl<'a> Stack<'a> {
    pub fn new(lane: Lane) -> Stack<'a> {
        Stack {
            lane: Err(lane),
            open: Vec::new(),
            described: Vec::new(),
            tags: Vec::new(),
            latest: None,
            group: Group::default(),
        }
    }

    #[inline(always)]
    pub fn lane(&mut self, output: &mut Output) -> LaneId {
        let lane = self
            .lane
            .as_mut()
            .map_or_else(|lane| output.lane(lane.rank, std::mem::take(&mut lane.name), lane.kind), |id| *id);
        self.lane = Ok(lane);
        lane
    }

    /// Time never runs backwards in a lane, whatever the clock did.
    pub fn advance(&mut self, time: Time) -> Time {
        *self.latest.insert(self.latest.map_or(time, |latest| latest.max(time)))
    }

    #[inline(always)]
    fn push(&mut self, time: Time, name: &'a str, category: Category, bytes: Option<u64>, key: u32) {
        let start = self.advance(time);
        if self.open.len() < DEEPEST {
            self.open.push(Open { name, category, start, bytes, key, described: false });
        }
    }

    fn push_described(&mut self, time: Time, span: Span<'a>, key: u32) {
        let depth = self.open.len();
        self.push(time, span.name, span.category, span.bytes, key);
        if let Some(open) = self.open.get_mut(depth) {
            open.described = true;
            self.described.push(Span { start: open.start, ..span });
        }
    }

    /// Ends the open spans from `depth` inwards.
    fn close(&mut self, depth: usize, time: Time, cut: Option<Cut>, output: &mut Output) {
        while self.open.len() > depth {
            let (lane, end) = (self.lane(output), self.advance(time));
            let Some(Open { name, category, start, bytes, key, described }) = self.open.pop() else { break };
            let tags = self.tags.pop_if(|(depth, _)| *depth >= self.open.len());
            let mut span = Span { name, category, start, operation: self.group.operation, ..Span::default() };
            if let Some(own) = self.described.pop_if(|_| described) {
                span = own;
            }
            (span.end, span.cut, span.bytes, span.tags) =
                (end, cut, bytes, tags.as_ref().map(|(_, tags)| tags.as_str()));
            span.recv_peers = if key & abi::CCLSCOPE_NAME_RECEIVES != 0 { &self.group.recv_peers } else { &[] };
            span.send_peers = if key & abi::CCLSCOPE_NAME_SENDS != 0 { &self.group.send_peers } else { &[] };
            span.starts_with_outer = self.open.last().is_some_and(|outer| outer.start == start);
            output.span(lane, &mut span);
        }
    }

    /// Ends the innermost open span of one of these categories, with all that is in it.
    #[inline(always)]
    fn close_innermost(&mut self, categories: &[Category], time: Time, output: &mut Output) {
        if let Some(depth) = self.open.iter().rposition(|open| categories.contains(&open.category)) {
            self.close(depth, time, None, output);
        }
    }

    pub fn cut(&mut self, cut: Cut, until: Time, output: &mut Output) {
        self.close(0, until, Some(cut), output);
        self.group = Group::default();
    }

    /// `count` records are missing before `resumed`. The ends that follow with no begin are ignored.
    pub fn lose(&mut self, count: u64, resumed: Time, output: &mut Output) {
        self.cut(Cut::Lost, Time(0), output);
        let (lane, start) = (self.lane(output), self.latest.unwrap_or(resumed));
        output.loss(lane, start, self.advance(resumed), count);
    }

    pub fn begin(&mut self, time: Time, span: Span<'a>) {
        self.push_described(time, span, 0);
    }

    pub fn end(&mut self, category: Category, time: Time, output: &mut Output) {
        self.close_innermost(&[category], time, output);
    }

    /// Ends the call that is open, and leaves its span to the caller.
    pub fn take_call(&mut self, time: Time, output: &mut Output) -> Option<(LaneId, Span<'a>)> {
        let depth = self.open.iter().rposition(|open| open.category == Category::Call)?;
        self.close(depth + 1, time, None, output);
        let span = self.open.pop().and_then(|_| self.described.pop())?;
        Some((self.lane(output), Span { end: self.advance(time), ..span }))
    }

    pub fn begin_user(&mut self, time: Time, name: &'a str) {
        self.push(time, name, Category::User, None, 0);
    }

    /// For the innermost span.
    pub fn tag(&mut self, tags: String) {
        if let Some(depth) = self.open.len().checked_sub(1) {
            self.tags.pop_if(|(known, _)| *known == depth);
            self.tags.push((depth, tags));
        }
    }

    /// With its tags.
    pub fn innermost(&self) -> Option<(Span<'a>, Option<String>)> {
        let tags = self.tags.last().filter(|(depth, _)| depth + 1 == self.open.len());
        let span = self.open.last().filter(|open| open.described).and(self.described.last())?;
        Some((span.clone(), tags.map(|(_, tags)| tags.clone())))
    }

    pub fn innermost_mut(&mut self) -> Option<&mut Span<'a>> {
        self.open.last().filter(|open| open.described).and(self.described.last_mut())
    }

    /// The names of the user's open spans.
    pub fn scope(&self) -> impl Iterator<Item = &'a str> {
        self.open.iter().filter(|open| open.category == Category::User).map(|open| open.name)
    }

    pub fn end_user(&mut self, time: Time, bytes: u64, output: &mut Output) {
        if let Some(open) = self.open.iter_mut().rfind(|open| open.category == Category::User) {
            open.bytes = (bytes > 0).then_some(bytes);
        }
        self.advance(time);
        self.close_innermost(&[Category::User], time, output);
    }

    pub fn mark(&mut self, time: Time, name: &'a str, output: &mut Output) {
        let depth = self.open.len();
        self.begin_user(time, name);
        self.close(depth, time, None, output);
    }

    /// A record from a ring. `work` is the one that a group's begin names.
    #[inline(always)]
    pub fn record(
        &mut self,
        context: Context<'a>,
        time: Time,
        record: Record,
        work: Option<&Work>,
        output: &mut Output,
    ) {
        let Record { code, payload, .. } = record;
        let key = code & 0xff;
        let peer = |group: &Group| {
            group.operation.map_or(Peer::Absent(CommRank(payload)), |operation| {
                context.ranks.peer(operation.series.comm, CommRank(payload))
            })
        };
        match (code, code - key) {
            (abi::CCLSCOPE_CODE_SPAN_END.., _) => {
                self.end_user(time, u64::from(code - abi::CCLSCOPE_CODE_SPAN_END) << 32 | u64::from(payload), output)
            }
            (abi::CCLSCOPE_CODE_SPAN_BEGIN, _) => self.begin_user(time, context.process.name(payload)),
            (abi::CCLSCOPE_CODE_MARK, _) => self.mark(time, context.process.name(payload), output),
            (abi::CCLSCOPE_CODE_GROUP_BEGIN, _) => self.begin_group(context, time, work, output),
            (abi::CCLSCOPE_CODE_GROUP_END, _) => self.close(0, time, None, output),
            (abi::CCLSCOPE_CODE_RECV_PEER, _) => self.group.recv_peers.push(peer(&self.group)),
            (abi::CCLSCOPE_CODE_SEND_PEER, _) => self.group.send_peers.push(peer(&self.group)),
            (_, kind @ (abi::CCLSCOPE_CODE_PRIMITIVE | abi::CCLSCOPE_CODE_WAITING_PRIMITIVE)) => {
                self.close_innermost(&[Category::Primitive], time, output);
                let bytes = (payload != u32::MAX).then_some(payload.into());
                self.push(time, context.process.name(key), Category::Primitive, bytes, key);
                if kind == abi::CCLSCOPE_CODE_WAITING_PRIMITIVE && self.group.has_phases {
                    self.begin_phase(context, time, abi::CCLSCOPE_NAME_WAIT, payload, output);
                }
            }
            (_, abi::CCLSCOPE_CODE_PHASE) => self.begin_phase(context, time, key, payload, output),
            _ => {}
        }
    }

    fn begin_group(&mut self, context: Context<'a>, time: Time, work: Option<&Work>, output: &mut Output) {
        self.cut(Cut::Lost, Time(0), output);
        let span = work.map_or(Span { name: "unknown", ..Span::default() }, |work| {
            let replay = context.process.graph_works.contains_key(&(work.call.comm, work.tag)).then_some(0);
            super::works::span_of(context, work, replay)
        });
        self.group.operation = span.operation;
        self.group.has_phases = work.is_some_and(|work| work.events.has(abi::CCLSCOPE_EVENTS_PHASE));
        self.group.registered = work.is_some_and(|work| work.registered);
        self.push_described(time, Span { category: Category::Group, bytes: None, ..span }, BOTH_WAYS);
    }

    #[inline(always)]
    fn begin_phase(&mut self, context: Context<'a>, time: Time, key: u32, bytes: u32, output: &mut Output) {
        self.close_innermost(&[Category::Wait, Category::Copy], time, output);
        // After a loss, a phase may come without its primitive. Nothing would end it.
        let Some(&primitive) = self.open.iter().rfind(|open| open.category == Category::Primitive) else {
            return;
        };
        let bytes = if bytes == u32::MAX { primitive.bytes } else { Some(bytes.into()) };
        let (category, bytes) = match key {
            abi::CCLSCOPE_NAME_WAIT => (Category::Wait, bytes),
            _ => (Category::Copy, bytes.filter(|_| !self.group.registered)),
        };
        self.push(time, context.process.name(key), category, bytes, primitive.key);
    }
}
