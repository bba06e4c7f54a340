//! A lane with one writer, whose spans nest: a thread, a stream, a block of a user's kernel, or a group of a channel.

mod records;

use super::context::Cutoff;
use super::output::Output;
use crate::model::{Category, Cut, Interval, Lane, LaneId, LocalTime, Operation, Peer, Span};

/// Spans that are never ended must not take all memory, so deeper ones are ignored.
const DEEPEST: usize = 4096;

pub struct Stack<'a> {
    lane: Lane,
    /// The sink is told of the lane with its first span.
    lane_id: Option<LaneId>,
    /// Outermost first.
    open: Vec<OpenSpan<'a>>,
    /// The rest of each open span that `has_details`, outermost first.
    details: Vec<Span<'a>>,
    /// Outermost first.
    tags: Vec<TagsAt>,
    latest: Option<LocalTime>,
    group: OpenGroup,
}

/// Most spans have no more than this, and a `Span` is large.
#[derive(Clone, Copy)]
pub struct OpenSpan<'a> {
    pub name: &'a str,
    pub category: Category,
    pub start: LocalTime,
    bytes: Option<u64>,
    directions: Directions,
    has_details: bool,
}

/// Which of its group's peers a span exchanges data with.
#[derive(Clone, Copy, Default)]
struct Directions {
    receives: bool,
    sends: bool,
}

/// The tags of the open span at this depth.
struct TagsAt {
    depth: usize,
    json: String,
}

/// What the open group has said about itself.
#[derive(Default)]
struct OpenGroup {
    operation: Option<Operation>,
    has_phases: bool,
    /// Its buffers are registered, so the sizes of its copies don't say what crossed a link.
    registered: bool,
    recv_peers: Vec<Peer>,
    send_peers: Vec<Peer>,
}

/// A copy of an open span.
pub struct TaggedSpan<'a> {
    pub span: Span<'a>,
    pub tags: Option<String>,
}

impl<'a> OpenSpan<'a> {
    #[inline(always)]
    fn new(name: &'a str, category: Category, start: LocalTime) -> OpenSpan<'a> {
        OpenSpan { name, category, start, bytes: None, directions: Directions::default(), has_details: false }
    }
}

impl<'a> Stack<'a> {
    pub fn new(lane: Lane) -> Stack<'a> {
        Stack {
            lane,
            lane_id: None,
            open: Vec::new(),
            details: Vec::new(),
            tags: Vec::new(),
            latest: None,
            group: OpenGroup::default(),
        }
    }

    #[inline(always)]
    pub fn lane(&mut self, output: &mut Output) -> LaneId {
        *self.lane_id.get_or_insert_with(|| output.sink.lane(self.lane.clone()))
    }

    /// Outermost first.
    pub fn open_spans(&self) -> &[OpenSpan<'a>] {
        &self.open
    }

    /// Returns the lane's time, which never runs backwards, whatever the clock did.
    #[inline(always)]
    pub fn advance(&mut self, time: LocalTime) -> LocalTime {
        *self.latest.insert(self.latest.map_or(time, |latest| latest.max(time)))
    }

    #[inline(always)]
    fn push(&mut self, span: OpenSpan<'a>) {
        let start = self.advance(span.start);
        if self.open.len() < DEEPEST {
            self.open.push(OpenSpan { start, ..span });
        }
    }

    fn push_with_details(&mut self, time: LocalTime, span: Span<'a>, directions: Directions) {
        let start = self.advance(time);
        if self.open.len() < DEEPEST {
            let Span { name, category, bytes, .. } = span;
            self.open.push(OpenSpan { name, category, start, bytes, directions, has_details: true });
            self.details.push(Span { start, ..span });
        }
    }

    /// Ends the open spans from `depth` inwards.
    fn close(&mut self, depth: usize, time: LocalTime, cut: Option<Cut>, output: &mut Output) {
        while self.open.len() > depth
            && let Some(open) = self.open.pop()
        {
            let lane = self.lane(output);
            let end = self.advance(time);
            let tags = self.tags.pop_if(|tags| tags.depth >= self.open.len());
            let OpenSpan { name, category, start, bytes, directions, has_details } = open;
            let mut span = Span { name, category, start, operation: self.group.operation, ..Span::default() };
            if has_details && let Some(details) = self.details.pop() {
                span = details;
            }
            span.end = end;
            span.cut = cut;
            span.bytes = bytes;
            span.tags = tags.as_ref().map(|tags| tags.json.as_str());
            span.recv_peers = if directions.receives { &self.group.recv_peers } else { &[] };
            span.send_peers = if directions.sends { &self.group.send_peers } else { &[] };
            span.starts_with_outer = self.open.last().is_some_and(|outer| outer.start == start);
            output.span(lane, &mut span);
        }
    }

    /// Ends the innermost open span of one of these categories, with all that is in it.
    #[inline(always)]
    fn close_innermost(&mut self, categories: &[Category], time: LocalTime, output: &mut Output) {
        if let Some(depth) = self.open.iter().rposition(|open| categories.contains(&open.category)) {
            self.close(depth, time, None, output);
        }
    }

    pub fn cut(&mut self, cutoff: Cutoff, output: &mut Output) {
        self.close(0, cutoff.until, Some(cutoff.cut), output);
        self.group = OpenGroup::default();
    }

    /// `count` records are missing before `resumed`. The ends that follow with no begin are ignored.
    pub fn lose(&mut self, count: u64, resumed: LocalTime, output: &mut Output) {
        self.cut(Cutoff::LOST, output);
        let lane = self.lane(output);
        let start = self.latest.unwrap_or(resumed);
        output.loss(lane, Interval::new(start, self.advance(resumed)), count);
    }

    pub fn begin(&mut self, time: LocalTime, span: Span<'a>) {
        self.push_with_details(time, span, Directions::default());
    }

    pub fn end(&mut self, category: Category, time: LocalTime, output: &mut Output) {
        self.close_innermost(&[category], time, output);
    }

    /// Ends the call that is open, and leaves it to the caller to draw its span.
    pub fn take_call(&mut self, time: LocalTime, output: &mut Output) -> Option<Span<'a>> {
        let depth = self.open.iter().rposition(|open| open.category == Category::Call)?;
        self.close(depth + 1, time, None, output);
        self.open.pop();
        let span = self.details.pop()?;
        Some(Span { end: self.advance(time), ..span })
    }

    /// Ends the innermost of the user's spans. 0 bytes means that it has no size.
    pub fn end_user(&mut self, time: LocalTime, bytes: u64, output: &mut Output) {
        self.advance(time);
        if let Some(depth) = self.open.iter().rposition(|open| open.category == Category::User) {
            self.open[depth].bytes = (bytes > 0).then_some(bytes);
            self.close(depth, time, None, output);
        }
    }

    /// Draws a user's span that takes no time.
    pub fn mark(&mut self, time: LocalTime, name: &'a str, output: &mut Output) {
        let depth = self.open.len();
        self.push(OpenSpan::new(name, Category::User, time));
        self.close(depth, time, None, output);
    }

    /// Gives the innermost span these tags, in place of any that it had.
    pub fn tag(&mut self, json: String) {
        if let Some(depth) = self.open.len().checked_sub(1) {
            self.tags.pop_if(|tags| tags.depth == depth);
            self.tags.push(TagsAt { depth, json });
        }
    }

    /// None unless the innermost span came from [`Stack::begin`].
    pub fn innermost_mut(&mut self) -> Option<&mut Span<'a>> {
        self.open.last().filter(|open| open.has_details).and(self.details.last_mut())
    }

    pub fn copy_innermost(&mut self) -> Option<TaggedSpan<'a>> {
        let span = self.innermost_mut()?.clone();
        let tags = self.tags.last().filter(|tags| tags.depth + 1 == self.open.len());
        Some(TaggedSpan { span, tags: tags.map(|tags| tags.json.clone()) })
    }

    /// The names of the user's open spans, outermost first.
    pub fn scope(&self) -> impl Iterator<Item = &'a str> {
        self.open.iter().filter(|open| open.category == Category::User).map(|open| open.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Content, LaneKind, Rank, Sink};

    /// Has a line for each span.
    struct Lines(Vec<String>);

    impl Sink for Lines {
        fn wants(&self, _: Content) -> bool {
            true
        }

        fn lane(&mut self, _: Lane) -> LaneId {
            LaneId(0)
        }

        fn span(&mut self, _: LaneId, span: &Span) {
            let times = format!("{}-{}", span.start.0, span.end.0);
            let words = [Some(span.name), Some(&times), span.cut.map(Cut::name), span.tags];
            self.0.push(Vec::from_iter(words.into_iter().flatten()).join(" "));
        }
    }

    fn spans_of(events: impl FnOnce(&mut Stack<'static>, &mut Output)) -> Vec<String> {
        let mut lines = Lines(Vec::new());
        let mut stack = Stack::new(Lane { rank: Rank(0), name: String::new(), kind: LaneKind::Thread });
        events(&mut stack, &mut Output::new(&mut lines, None));
        lines.0
    }

    fn user(name: &str) -> Span<'_> {
        Span { name, ..Span::default() }
    }

    #[test]
    fn an_end_closes_what_is_open_inside_its_span_and_tags_stay_with_their_span() {
        let spans = spans_of(|stack, output| {
            stack.begin(LocalTime(10), user("forward"));
            stack.tag("{}".to_owned());
            stack.begin(LocalTime(20), Span { category: Category::Call, ..user("send") });
            stack.end_user(LocalTime(30), 0, output);
            stack.end(Category::Call, LocalTime(40), output);
        });
        assert_eq!(spans, ["send 20-30", "forward 10-30 {}"]);
    }

    #[test]
    fn a_loss_cuts_open_spans_at_the_last_record_and_their_late_ends_are_ignored() {
        let spans = spans_of(|stack, output| {
            stack.begin(LocalTime(10), user("forward"));
            stack.mark(LocalTime(20), "here", output);
            stack.lose(7, LocalTime(50), output);
            stack.end_user(LocalTime(60), 0, output);
            stack.begin(LocalTime(70), user("backward"));
            stack.cut(Cutoff { cut: Cut::Unfinished, until: LocalTime(99) }, output);
        });
        assert_eq!(
            spans,
            ["here 20-20", "forward 10-20 incomplete", "7 events lost 20-50", "backward 70-99 unfinished"]
        );
    }

    #[test]
    fn a_clock_that_steps_back_gives_no_negative_duration() {
        let spans = spans_of(|stack, output| {
            stack.begin(LocalTime(10), user("forward"));
            stack.end_user(LocalTime(5), 0, output);
        });
        assert_eq!(spans, ["forward 10-10"]);
    }

    #[test]
    fn spans_that_never_end_are_kept_only_to_a_depth() {
        let spans = spans_of(|stack, output| {
            for time in 0..2 * DEEPEST as i64 {
                stack.begin(LocalTime(time), user("open"));
            }
            stack.cut(Cutoff::LOST, output);
        });
        assert_eq!(spans.len(), DEEPEST);
    }
}
