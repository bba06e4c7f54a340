//! Replays the events of the host's threads.

use super::Replay;
use super::context::{Context, Cutoff};
use super::net::Extent;
use super::output::Output;
use super::stack::Stack;
use super::stock::{CallSpan, ChannelClock, ChannelTime};
use super::stream_spans::Place;
use crate::input::capture::clock;
use crate::input::capture::operations::CallSite;
use crate::model::{
    Category, CommChange, Evidence, Interval, Lane, LaneKind, LocalTime, RankInfo, Span, Tags, ThreadId, TimedBy,
    intern,
};
use cclscope_capture::hooked::{Outcome, Returned};
use cclscope_capture::stock::{ChannelEdge, Function, StockEvent, Task};
use cclscope_capture::{Call, End, ExtraEvent, HostEvent, HostNanos};

/// A larger error of a GPU's clock is damage, and sums with it could overflow.
const LARGEST_CLOCK_ERROR_NANOS: f64 = 1e18;

/// Where and when an event happened.
#[derive(Clone, Copy)]
struct Occasion {
    thread: u32,
    host_time: HostNanos,
    time: LocalTime,
}

fn new_stack<'a>(context: Context, thread: u32) -> Stack<'a> {
    let name = format!("CPU {thread} {}", context.process.thread_name(thread));
    Stack::new(Lane { rank: context.rank(), name, kind: LaneKind::Thread })
}

fn function_name(function: Function) -> &'static str {
    match function {
        Function::Init => "comm init",
        Function::Split => "comm split",
        Function::Shrink => "comm shrink",
        Function::Destroy => "comm destroy",
        Function::Abort => "comm abort",
        Function::GroupEnd => "group end",
    }
}

/// A call that the library has refused is drawn, and is no operation.
fn draw_refused(call: Span, stack: &mut Stack, output: &mut Output) {
    let name = &format!("{} (refused)", call.name);
    let lane = stack.lane(output);
    output.span(lane, &mut Span { name, category: Category::Library, operation: None, peer: None, ..call });
}

impl<'a> Replay<'a> {
    /// Notes what the process's threads are in at the end of its capture.
    pub(super) fn note_open_spans(&self, output: &mut Output) {
        let mut info = RankInfo::default();
        for open in self.threads.values().flat_map(Stack::open_spans) {
            info.open_spans.push(intern(open.name));
            if open.category != Category::Library {
                continue;
            }
            if [Function::Init, Function::Split, Function::Shrink].map(function_name).contains(&open.name) {
                info.comm_change = Some(CommChange::Making(self.drained_until - open.start));
            } else if open.name == function_name(Function::Destroy) {
                info.comm_change = Some(CommChange::Destroying);
            }
        }
        if !info.open_spans.is_empty() {
            let ranks = self.context.recording.ranks.all_of(self.context.index);
            output.tally.last_states.extend(ranks.map(|rank| (rank, info.clone())));
        }
    }

    /// Each event has the nanoseconds since the one before it.
    pub(super) fn thread_batch(&mut self, thread: u32, events: Vec<(i64, HostEvent)>, output: &mut Output) {
        // The stack is out of the map meanwhile, so that it is looked up once and the handlers can borrow the rest.
        let mut stack = self.threads.remove(&thread).unwrap_or_else(|| new_stack(self.context, thread));
        let mut host_time = HostNanos(0);
        for (elapsed, event) in events {
            host_time = HostNanos(host_time.0.wrapping_add(elapsed));
            let at = Occasion { thread, host_time, time: self.context.time(host_time) };
            // A step lasts until the last event that is drawn, and these aren't.
            if !matches!(event, HostEvent::Extra(ExtraEvent::Stream(_) | ExtraEvent::Unknown)) {
                self.latest.on_thread = self.latest.on_thread.max(at.time);
            }
            self.host_event(event, at, &mut stack, output);
        }
        self.threads.insert(thread, stack);
    }

    fn host_event(&mut self, event: HostEvent, at: Occasion, stack: &mut Stack<'a>, output: &mut Output) {
        let process = self.context.process;
        match event {
            HostEvent::Lost(count) => {
                stack.lose(count, at.time, output);
                self.stock.cut_calls(at.thread, at.time);
                self.stock.cut_channels(Cutoff::LOST);
                self.cut_network(Cutoff::LOST, output);
                self.stream_order.lose(Interval::new(self.drained_until.min(at.time), at.time));
            }
            HostEvent::CallBegin(call) => {
                self.latest.begin = self.latest.begin.max(at.time);
                let span = self.note_call(&call, at, stack, output);
                stack.begin(at.time, Span { category: Category::Call, ..span });
                self.stock.begin_call(at.thread, &call, at.time);
            }
            HostEvent::CallEnd if self.stock.is_in_call(at.thread) => {
                let taken = stack.take_call(at.time, output);
                let call_span = taken.map(|span| CallSpan { lane: stack.lane(output), interval: span.interval() });
                self.stock.end_call(at.thread, call_span, at.time);
            }
            HostEvent::CallEnd => stack.end(Category::Call, at.time, output),
            HostEvent::Done { call, started, end } => self.host_operation(&call, started, end, at, output),
            HostEvent::Stock(event) => self.stock_event(event, at, stack, output),
            HostEvent::Work(work) => self.works.plan(work, at.time),
            HostEvent::Transfer(transfer) => self.net.transfer(Extent::Step, &transfer, at.time, output),
            HostEvent::SpanBegin { name } => {
                self.latest.begin = self.latest.begin.max(at.time);
                let step = process.step_at(at.host_time);
                stack.begin(at.time, Span { name: process.name(name), step, ..Span::default() });
            }
            HostEvent::SpanEnd { bytes } => stack.end_user(at.time, bytes, output),
            HostEvent::Mark { name } => stack.mark(at.time, process.name(name), output),
            // Tags go into a timeline's JSON as they are, so they must be valid.
            HostEvent::Tags(tags) if serde_json::from_str::<Tags>(&tags).is_ok() => stack.tag(tags),
            HostEvent::Tags(_) => {}
            HostEvent::OnStream { tag, stream } => {
                if let Some(span) = stack.copy_innermost() {
                    self.stream_spans.launch(tag, Place { thread: at.thread, stream }, span);
                }
            }
            HostEvent::Within(names) => _ = self.borrowed_scopes.insert(at.thread, names),
            HostEvent::Extra(ExtraEvent::Stream(event)) if output.folder.is_some() => {
                self.stream_order.event(event, at.thread, at.time);
            }
            HostEvent::Extra(ExtraEvent::Returned(returned)) => self.hooked_call_ends(returned, at, stack, output),
            HostEvent::Extra(_) => {}
        }
    }

    /// Remembers a call's thread, its stream and the user's spans around it. Returns what the call says about its own span.
    fn note_call(&mut self, call: &Call, at: Occasion, stack: &Stack<'a>, output: &mut Output) -> Span<'a> {
        let span = self.context.span_of_call(call, None, None);
        let borrowed = self.borrowed_scopes.remove(&at.thread).unwrap_or_default();
        if let Some(operation) = span.operation {
            let borrowed = borrowed.into_iter().map(|key| self.context.process.name(key));
            output.scopes.add(operation, borrowed.chain(stack.scope()));
            if let Some(folder) = &mut output.folder {
                let stream = self.stream_order.stream_of_call(at.thread, call.comm);
                folder.call_begins(operation, CallSite { thread: ThreadId::new(at.thread), stream });
            }
        }
        span
    }

    /// Draws an operation of a library without kernels.
    fn host_operation(&mut self, call: &Call, started: HostNanos, end: End, at: Occasion, output: &mut Output) {
        let mut span = self.context.span_of_call(call, None, None);
        span.category = Category::Collective;
        span.start = self.context.time(started).min(at.time);
        span.end = if end == End::Unknown { span.start + 1 } else { at.time };
        span.join = self.context.join(call, &span);
        span.evidence = Evidence {
            timed_by: Some(TimedBy::Host),
            end_is_upper_bound: end == End::ByNow,
            end_is_lower_bound: end == End::Unknown,
            ..Evidence::default()
        };
        let lane = self.host_comm_lanes.comm(self.context, call.comm, output);
        output.span(lane, &mut span);
    }

    fn stock_event(&mut self, event: StockEvent, at: Occasion, stack: &mut Stack<'a>, output: &mut Output) {
        let time = at.time;
        match event {
            StockEvent::FunctionBegin(function) => {
                let name = function_name(function);
                stack.begin(time, Span { name, category: Category::Library, ..Span::default() });
                self.stock.open_functions += 1;
                if function == Function::Abort {
                    output.tally.aborted.insert(self.context.rank());
                    if let Some(folder) = &mut output.folder {
                        folder.abort(self.context.index, time);
                    }
                }
            }
            StockEvent::FunctionEnd => {
                stack.end(Category::Library, time, output);
                self.stock.open_functions = self.stock.open_functions.saturating_sub(1);
            }
            StockEvent::CallFailed => self.refused_call(at, stack, output),
            StockEvent::Stamped(launch) => self.stock.add_to_stamped_launch(launch, time),
            StockEvent::Polled(launch) => self.stock.add_to_polled_launch(launch, time),
            StockEvent::StampDropped(tag) => {
                self.stream_spans.abandon(tag, output);
                self.stock.drop_launch(tag);
            }
            StockEvent::Task(task) => self.task(task, at, stack, output),
            StockEvent::Channel(edge) => {
                let channel_time = self.channel_time(edge, at, output);
                self.stock.channel_edge(edge, channel_time, time);
            }
            StockEvent::ProxyBegin(proxy) => self.proxy.begin(proxy, time, &mut self.net, output),
            StockEvent::ProxyStep { id, is_end: false, bytes } => self.proxy.post_step(id, bytes, time),
            StockEvent::ProxyStep { id, is_end: true, bytes } => {
                self.proxy.end_step(id, bytes, time, &mut self.net, output);
            }
            StockEvent::ProxyTotal { id, bytes } => self.proxy.total(id, bytes),
            StockEvent::ProxyEnd { id } => self.proxy.end(id, time, &mut self.net, output),
        }
    }

    fn refused_call(&mut self, at: Occasion, stack: &mut Stack<'a>, output: &mut Output) {
        self.stock.fail_call(at.thread);
        if let Some(call) = stack.take_call(at.time, output) {
            draw_refused(call, stack, output);
        }
    }

    fn hooked_call_ends(&mut self, returned: Returned, at: Occasion, stack: &mut Stack<'a>, output: &mut Output) {
        let taken = if self.stock.is_in_hooked_call(at.thread) { stack.take_call(at.time, output) } else { None };
        let call_span = taken.as_ref().map(|span| CallSpan { lane: stack.lane(output), interval: span.interval() });
        self.stock.end_hooked_call(at.thread, returned, call_span, at.time);
        if let Some(call) = taken.filter(|_| returned.outcome == Outcome::Refused) {
            draw_refused(call, stack, output);
        }
    }

    fn task(&mut self, task: Task, at: Occasion, stack: &mut Stack<'a>, output: &mut Output) {
        self.latest.begin = self.latest.begin.max(at.time);
        if task.stands_for_call && task.replay.is_none() {
            self.note_call(&task.call, at, stack, output);
        }
        let call_lane = task.stands_for_call.then(|| stack.lane(output));
        self.stock.task(task, call_lane, at.time);
    }

    /// None if the library gave a time of zero.
    fn channel_time(&mut self, edge: ChannelEdge, at: Occasion, output: &mut Output) -> Option<ChannelTime> {
        let process = self.context.process;
        let device = process.comms.get(&edge.comm).and_then(|comm| process.devices.get(&comm.device));
        let Some((ticks, device)) = edge.ticks.zip(device.filter(|device| device.ticks_per_second > 0)) else {
            return Some(ChannelTime { time: at.time, clock: ChannelClock::Proxy });
        };
        let clock = self.clocks.get_mut(&device.id).filter(|_| ticks.0 != 0)?;
        clock.anchor(ticks, at.host_time);
        let ticks = clock::unwrap(ticks, clock.around(at.host_time));
        let error = clock.error(ticks);
        output.tally.note_clock_error(self.context.device_rank(device.id), error);
        Some(ChannelTime {
            time: self.context.time(clock.host_time(ticks)),
            clock: ChannelClock::Gpu { error: error.map(|error| error.min(LARGEST_CLOCK_ERROR_NANOS) as i64) },
        })
    }
}
