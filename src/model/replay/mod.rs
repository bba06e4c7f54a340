//! Turns one process's chunks into spans.

mod execution;
mod lanes;
mod net;
mod output;
mod pass;
mod polled;
mod proxy;
mod scopes;
mod stack;
mod steps;
mod stock;
mod streams;
mod works;

use super::clock::DeviceClock;
use super::numbering::Numbering;
use super::process::Process;
use super::ranks::Ranks;
use super::{
    Category, Cut, Evidence, Join, Lane, LaneId, LaneKind, Method, Operation, Rank, Span, Tags, Time, TimedBy,
};
use cclscope_capture::polled::{self as stored, Edges};
use cclscope_capture::read::Chunk;
use cclscope_capture::stock::{ChannelEdge, Function, StockEvent, Task};
use cclscope_capture::{Batch, Call, Contents, End, HostEvent, HostNanos, Owner, Records, abi};
use lanes::CommLanes;
use net::{Level, Net};
use output::Output;
pub use output::Tally;
pub use pass::Pass;
use polled::Bracket;
use proxy::Proxy;
use rustc_hash::FxHashMap;
use stack::Stack;
use std::collections::BTreeMap;
use stock::{Moment, Stock};
use streams::{Place, Streams};
use works::Works;

/// A process, and where it stands in the job.
#[derive(Clone, Copy)]
struct Context<'a> {
    index: usize,
    process: &'a Process,
    /// All of the attempt's.
    processes: &'a [Process],
    ranks: &'a Ranks,
    numbering: &'a Numbering,
    /// From its host's time to the timeline's.
    offset: i64,
}

impl<'a> Context<'a> {
    fn time(&self, host: HostNanos) -> Time {
        Time::of_host(host, self.offset)
    }

    fn device_rank(&self, device: u32) -> Rank {
        self.ranks.of_device(self.index, self.process, device)
    }

    /// How a communicator's lanes begin.
    fn comm_name(&self, handle: u32) -> String {
        let name = self
            .process
            .comms
            .get(&handle)
            .map_or_else(|| "unknown comm".to_owned(), |comm| self.ranks.comm_name(comm.id));
        self.process.role(handle).into_iter().fold(name, |name, role| format!("{name} {role}"))
    }

    /// All that a call says about the spans that are part of it.
    fn span_of(&self, call: &Call, replay: Option<u32>, algorithm_and_protocol: Option<(u8, u8)>) -> Span<'a> {
        let comm = self.process.comms.get(&call.comm);
        let lacks_ranks = |_: &_| call.op.counts_per_rank() && self.process.inferred_sizes.contains(&call.comm);
        Span {
            name: call.op.name(),
            bytes: Some(call.bytes.saturating_mul(comm.filter(lacks_ranks).map_or(1, |comm| comm.size.into()))),
            operation: self
                .process
                .operation(call)
                .and_then(|operation| self.numbering.apply(Operation { replay, ..operation })),
            method: comm.map(|comm| Method::new(comm.size, call.datatype, algorithm_and_protocol)),
            peer: comm.zip(call.peer).map(|(comm, peer)| self.ranks.peer(comm.id, peer)),
            ..Span::default()
        }
    }

    /// For the span of a whole operation.
    fn join(&self, call: &Call, span: &Span) -> Option<Join> {
        span.operation.zip(self.process.comms.get(&call.comm)).map(|(operation, comm)| Join {
            key: operation.key(),
            members: if call.op.is_p2p() { 2 } else { comm.size },
            is_sender: call.op.is(abi::CCLSCOPE_OP_SEND),
        })
    }
}

pub struct Replay<'a> {
    context: Context<'a>,
    /// Those that are yet to be replayed.
    chunks: &'a [Chunk],
    /// The events that the chunks so far account for, and when the last of them was drained.
    events: u64,
    drained_until: Time,
    clocks: BTreeMap<u32, DeviceClock>,
    threads: BTreeMap<u32, Stack<'a>>,
    rings: FxHashMap<u32, Stack<'a>>,
    works: Works<'a>,
    stock: Stock<'a>,
    proxy: Proxy<'a>,
    net: Net<'a>,
    streams: Streams<'a>,
    /// For libraries without kernels.
    hosted: CommLanes,
    /// The spans of another thread that a thread's next call is in.
    borrowed: FxHashMap<u32, Vec<u32>>,
    /// When the last span or call began, and when a thread was last heard of.
    last_begin: Time,
    last_event: Time,
    /// When a stream last reached a stamp or a polled event.
    last_on_stream: Time,
    gaps: Option<LaneId>,
}

impl<'a> Replay<'a> {
    pub fn new(
        index: usize,
        processes: &'a [Process],
        ranks: &'a Ranks,
        numbering: &'a Numbering,
        offset: i64,
        chunks: &'a [Chunk],
    ) -> Replay<'a> {
        let process = &processes[index];
        let context = Context { index, process, processes, ranks, numbering, offset };
        let clock = |(&id, device)| {
            (id, DeviceClock::new(device, process.samples.iter().copied().filter(|sample| sample.device == id)))
        };
        // What the size cap deleted was given up, not lost, and so was what is not selected.
        let is_partial = process.capped || !std::ptr::eq(chunks.as_ptr(), process.chunks.as_ptr());
        let first = chunks.first().filter(|_| is_partial).map(|chunk| chunk.header);
        Replay {
            context,
            chunks,
            events: first.map_or(0, |header| header.events_before),
            drained_until: context.time(first.map_or(process.info.started, |header| header.from)),
            clocks: process.devices.iter().map(clock).collect(),
            threads: BTreeMap::new(),
            rings: FxHashMap::default(),
            works: Works::new(context),
            stock: Stock::new(context),
            proxy: Proxy::new(context),
            net: Net::new(context),
            streams: Streams::default(),
            hosted: CommLanes::default(),
            borrowed: FxHashMap::default(),
            last_begin: Time(0),
            last_event: Time(0),
            last_on_stream: Time(0),
            gaps: None,
        }
    }

    fn next_time(&self) -> Option<Time> {
        self.chunks.first().map(|chunk| self.context.time(chunk.header.to))
    }

    /// Replays the next chunk, and returns its size.
    fn step(&mut self, output: &mut Output) -> u64 {
        let Some(chunk) = self.chunks.split_off_first() else { return 0 };
        let (header, now) = (chunk.header, self.context.time(chunk.header.to));
        self.gap(header.events_before.saturating_sub(self.events), self.context.time(header.from), output);
        match chunk.payload() {
            Ok(payload) => self.replay_contents(chunk, Contents::decode(&payload, header.events), output),
            Err(damage) => {
                output.tally.damage.push(damage);
                self.gap(header.events, now, output);
            }
        }
        (self.events, self.drained_until) = (header.events_before.saturating_add(header.events), now);
        self.works.settle(now, output);
        self.stock.settle(now, output);
        header.payload_size.into()
    }

    fn replay_contents(&mut self, chunk: &Chunk, contents: Contents, output: &mut Output) {
        for batch in contents.batches {
            match batch {
                Batch::Ring { ring, lost, records } => self.ring(ring, lost, records, chunk.header.to, output),
                Batch::Host { thread, events } => self.host(thread, events, output),
                Batch::Extra { kind: stored::BATCH_KIND, bytes } => match Edges::decode(bytes) {
                    Ok(edges) => self.edges(&edges, output),
                    Err(_) => output.tally.damage.push(chunk.damage()),
                },
                Batch::Extra { .. } => {}
            }
        }
        output.tally.unknown_events = output.tally.unknown_events.saturating_add(contents.skipped);
        if let Some(unread) = contents.rest {
            if unread.is_damaged {
                output.tally.damage.push(chunk.damage());
            } else {
                output.tally.unknown_events = output.tally.unknown_events.saturating_add(unread.events);
            }
            self.gap(unread.events, self.context.time(chunk.header.to), output);
        }
    }

    /// Whole chunks are missing, so any lane may have lost something.
    fn gap(&mut self, events: u64, until: Time, output: &mut Output) {
        if events > 0 {
            self.cut_everything(Cut::Lost, output);
            let rank = self.context.ranks.of_process(self.context.index);
            let lane = *self.gaps.get_or_insert_with(|| output.lane(rank, "missing chunks".to_owned(), LaneKind::Gaps));
            output.loss(lane, self.drained_until, until.max(self.drained_until), events);
        }
    }

    fn cut_everything(&mut self, cut: Cut, output: &mut Output) {
        // A span whose end was lost is known to last only until its lane's last record.
        let until = if cut == Cut::Unfinished { self.drained_until } else { Time(0) };
        let mut rings: Vec<_> = self.rings.iter_mut().collect();
        rings.sort_by_key(|(id, _)| **id);
        rings.into_iter().chain(&mut self.threads).for_each(|(_, stack)| stack.cut(cut, until, output));
        self.streams.cut(cut, until, output);
        self.works.cut_channels(cut, until, output);
        self.threads.keys().for_each(|&thread| self.stock.end_call(thread, None, until));
        self.stock.cut(cut, until, [true, true]);
        self.stock.polled.cut(cut, until);
        self.proxy.cut(&mut self.net, output);
        self.net.cut(cut, until, output);
    }

    fn finish(mut self, output: &mut Output) {
        let is_at_end = self.drained_until >= self.context.time(self.context.process.last_alive());
        let (never_started, bypassed) = (output.tally.never_started, output.tally.bypassed);
        self.cut_everything(if is_at_end { Cut::Unfinished } else { Cut::Lost }, output);
        self.works.finish(self.drained_until, output);
        self.stock.finish(output);
        if !is_at_end {
            (output.tally.never_started, output.tally.bypassed) = (never_started, bypassed);
        }
        let follows_stream = !self.context.process.steps_on_stream.is_empty();
        let last_event = if follows_stream { self.last_event.max(self.last_on_stream) } else { self.last_event };
        steps::draw(self.context, self.last_begin, last_event, output);
    }

    fn host(&mut self, thread: u32, events: Vec<(i64, HostEvent)>, output: &mut Output) {
        let context = self.context;
        let mut host_time = 0i64;
        for (elapsed, event) in events {
            host_time = host_time.wrapping_add(elapsed);
            let time = context.time(HostNanos(host_time));
            let stack = self.threads.entry(thread).or_insert_with(|| {
                let name = context.process.threads.get(&thread).map_or("thread", String::as_str);
                Stack::new(Lane {
                    rank: context.ranks.of_process(context.index),
                    name: format!("CPU {thread} {name}"),
                    kind: LaneKind::Thread,
                })
            });
            self.last_event = self.last_event.max(time);
            if matches!(
                event,
                HostEvent::SpanBegin { .. } | HostEvent::CallBegin(_) | HostEvent::Stock(StockEvent::Task(_))
            ) {
                self.last_begin = self.last_begin.max(time);
            }
            if let HostEvent::CallBegin(call)
            | HostEvent::Stock(StockEvent::Task(Task { call, stands_for_call: true, replay: None, .. })) = &event
            {
                let borrowed = self.borrowed.remove(&thread).into_iter().flatten().map(|key| context.process.name(key));
                let mut names = borrowed.chain(stack.scope()).peekable();
                if names.peek().is_some() {
                    output.scopes.add(context.span_of(call, None, None).operation, names);
                }
            }
            match event {
                HostEvent::Lost(count) => {
                    stack.lose(count, time, output);
                    self.stock.end_call(thread, None, time);
                    self.stock.cut(Cut::Lost, Time(0), [false, true]);
                    self.proxy.cut(&mut self.net, output);
                    self.net.cut(Cut::Lost, Time(0), output);
                }
                HostEvent::CallBegin(call) => {
                    stack.begin(time, Span { category: Category::Call, ..context.span_of(&call, None, None) });
                    self.stock.begin_call(thread, &call, time);
                }
                HostEvent::CallEnd if self.stock.is_in_call(thread) => {
                    self.stock.end_call(thread, stack.take_call(time, output), time)
                }
                HostEvent::CallEnd => stack.end(Category::Call, time, output),
                HostEvent::Stock(event) => self.stock_event(thread, HostNanos(host_time), event, output),
                HostEvent::Work(work) => self.works.plan(work, time),
                HostEvent::Transfer(transfer) => self.net.transfer(Level::Step, &transfer, time, output),
                HostEvent::SpanBegin { name } => {
                    let (name, step) = (context.process.name(name), context.process.step_at(HostNanos(host_time)));
                    stack.begin(time, Span { name, step, ..Span::default() });
                }
                // They go into JSON as they are.
                HostEvent::Tags(tags) if serde_json::from_str::<Tags>(&tags).is_ok() => stack.tag(tags),
                HostEvent::Tags(_) | HostEvent::Extra(_) => {}
                HostEvent::OnStream { tag, stream } => {
                    if let Some(span) = stack.innermost() {
                        self.streams.launch(tag, Place { thread, stream }, span);
                    }
                }
                HostEvent::Within(names) => _ = self.borrowed.insert(thread, names),
                HostEvent::Done { call, started, end } => {
                    let (span, lane) =
                        (context.span_of(&call, None, None), self.hosted.comm(context, call.comm, output));
                    let (start, join) = (context.time(started).min(time), context.join(&call, &span));
                    let evidence = Evidence {
                        timed_by: Some(TimedBy::Host),
                        end_is_upper_bound: end == End::ByNow,
                        end_is_lower_bound: end == End::Unknown,
                        ..span.evidence
                    };
                    let end = if end == End::Unknown { Time(start.0 + 1) } else { time };
                    output.span(lane, &mut Span { category: Category::Collective, start, end, join, evidence, ..span });
                }
                HostEvent::SpanEnd { bytes } => stack.end_user(time, bytes, output),
                HostEvent::Mark { name } => stack.mark(time, context.process.name(name), output),
            }
        }
    }

    fn stock_event(&mut self, thread: u32, heard: HostNanos, event: StockEvent, output: &mut Output) {
        let (time, Some(stack)) = (self.context.time(heard), self.threads.get_mut(&thread)) else { return };
        match event {
            StockEvent::FunctionBegin(function) => {
                stack.begin(
                    time,
                    Span { name: function_name(function), category: Category::Library, ..Span::default() },
                );
                self.stock.open_functions += 1;
            }
            StockEvent::FunctionEnd => {
                stack.end(Category::Library, time, output);
                self.stock.open_functions = self.stock.open_functions.saturating_sub(1);
            }
            StockEvent::CallFailed => {
                self.stock.fail_call(thread);
                if let Some((lane, span)) = stack.take_call(time, output) {
                    let name = format!("{} (refused)", span.name);
                    output.span(
                        lane,
                        &mut Span { name: &name, category: Category::Library, operation: None, peer: None, ..span },
                    );
                }
            }
            StockEvent::Stamped(stamped) => self.stock.stamped(stamped, time),
            StockEvent::Polled(launch) => self.stock.add_to_polled_launch(launch, time),
            StockEvent::StampDropped(tag) => {
                self.streams.abandon(tag, output);
                self.stock.drop_stamp(tag);
            }
            StockEvent::Task(task) => self.stock.task(task, task.stands_for_call.then(|| stack.lane(output)), time),
            StockEvent::Channel(edge) => {
                let moment = self.moment(edge, heard, output);
                self.stock.channel(edge, moment, time);
            }
            StockEvent::ProxyBegin(proxy) => self.proxy.begin(proxy, time, &mut self.net, output),
            StockEvent::ProxyStep { id, is_end, bytes } => {
                self.proxy.step(id, is_end, bytes, time, &mut self.net, output)
            }
            StockEvent::ProxyTotal { id, bytes } => self.proxy.total(id, bytes),
            StockEvent::ProxyEnd { id } => self.proxy.end(id, time, &mut self.net, output),
        }
    }

    fn edges(&mut self, edges: &Edges, output: &mut Output) {
        let context = self.context;
        let rank = context.device_rank(edges.device);
        for edge in &edges.edges {
            let bracket = Bracket { earliest: context.time(edge.not_before), latest: context.time(edge.not_after) };
            self.last_on_stream = self.last_on_stream.max(bracket.earliest);
            if self.streams.has(edge.tag) {
                self.streams.edge(context, rank, edge.tag, edge.kind, bracket, output);
            } else {
                self.stock.polled.edge(edge.tag, edge.kind, bracket);
            }
        }
    }

    /// None if the library gave a time of zero.
    fn moment(&mut self, edge: ChannelEdge, heard: HostNanos, output: &mut Output) -> Option<Moment> {
        let context = self.context;
        let device = context.process.comms.get(&edge.comm).and_then(|comm| context.process.devices.get(&comm.device));
        let Some((ticks, device)) = edge.ticks.zip(device.filter(|device| device.ticks_per_second > 0)) else {
            return Some(Moment { time: context.time(heard), gpu: None });
        };
        let clock = self.clocks.get_mut(&device.id).filter(|_| ticks.0 != 0)?;
        clock.anchor(ticks, heard);
        let ticks = DeviceClock::unwrap(ticks, clock.around(heard));
        let error = clock.error(ticks);
        output.tally.note_clock_error(context.device_rank(device.id), error);
        Some(Moment {
            time: context.time(clock.host_time(ticks)),
            gpu: Some(error.map(|error| error.min(1e18) as i64)),
        })
    }

    fn ring(&mut self, id: u32, lost: u64, records: Records, drained: HostNanos, output: &mut Output) {
        let context = self.context;
        let rings = context
            .process
            .rings
            .range(..=id)
            .next_back()
            .map(|(_, rings)| rings)
            .filter(|rings| id - rings.first < rings.count);
        let Some((rings, clock)) = rings.and_then(|rings| Some((rings, self.clocks.get_mut(&rings.device)?))) else {
            // Both copies of its description are gone.
            return self.gap(lost.saturating_add(records.iter().count() as u64), context.time(drained), output);
        };
        let (index, rank) = (id - rings.first, context.device_rank(rings.device));
        let mut records = records.iter().peekable();
        let first = records.peek().map(|record| record.time);
        first.into_iter().for_each(|ticks| clock.anchor(ticks, drained));
        let around = first.map_or(0, |_| clock.around(drained));
        let time_of = |ticks| context.time(clock.host_time(DeviceClock::unwrap(ticks, around)));
        if let Some(first) =
            first.filter(|_| context.process.devices[&rings.device].backend != cclscope_capture::Backend::Host)
        {
            output.tally.note_clock_error(rank, clock.error(DeviceClock::unwrap(first, around)));
        }
        let resumed = first.map_or(context.time(drained), time_of);

        let comm = match rings.owner {
            Owner::Channels { comm } => {
                if lost > 0 {
                    self.works.lose((comm, index), lost, resumed, output);
                }
                return records
                    .for_each(|record| self.works.record((comm, index), time_of(record.time), record, output));
            }
            Owner::Groups { comm, .. } => Some(comm),
            Owner::Blocks { .. } | Owner::Stamps => None,
        };
        let stack = self.rings.entry(id).or_insert_with(|| Stack::new(ring_lane(context, rings, index)));
        if lost > 0 {
            stack.lose(lost, resumed, output);
        }
        if comm.is_some() && !output.sink.wants_groups() {
            return;
        }
        if rings.owner == Owner::Stamps {
            if lost > 0 {
                self.stock.cut(Cut::Lost, Time(0), [true, false]);
                self.streams.cut(Cut::Lost, Time(0), output);
            }
            for record in records {
                let time = time_of(record.time);
                stack.advance(time);
                self.last_on_stream = self.last_on_stream.max(time);
                self.stock.record(id, time, record);
                if record.code != abi::CCLSCOPE_CODE_WORK_REPLAY {
                    self.streams.stamp(context, rank, time, record, output);
                }
            }
            return;
        }
        for record in records {
            let time = time_of(record.time);
            let work = comm
                .filter(|_| record.code == abi::CCLSCOPE_CODE_GROUP_BEGIN)
                .and_then(|comm| self.works.get(comm, record.payload));
            stack.record(context, time, record, work, output);
        }
    }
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

fn ring_lane(context: Context, rings: &cclscope_capture::Rings, index: u32) -> Lane {
    let (name, kind) = match rings.owner {
        Owner::Channels { comm } => {
            (format!("{} ch{index}", context.comm_name(comm)), LaneKind::Channel { comm, channel: index })
        }
        Owner::Groups { comm, channel } => (
            format!("{} ch{channel} group{index}", context.comm_name(comm)),
            LaneKind::Group { comm, channel, group: index },
        ),
        // It shows only losses.
        Owner::Stamps => ("stamps".to_owned(), LaneKind::Gaps),
        Owner::Blocks { stream } => {
            let is_foreign = context.ranks.owner(context.index, context.process, rings.device).is_none();
            let device = if is_foreign {
                format!("GPU{} ", context.process.devices[&rings.device].ordinal)
            } else {
                String::new()
            };
            (format!("{device}stream{stream} block{index}"), LaneKind::Block { stream, block: index })
        }
    };
    Lane { rank: context.device_rank(rings.device), name, kind }
}
