//! The events that cclscope's runtime and its hooks would record of a rank with a stock library.

use super::calls::{Direction, Message, messages};
use super::capture_file::{CaptureFile, DEVICE, Events, Loss, STAMP_RING, THREAD};
use super::clocks::{Clocks, Poller};
use super::{Marks, Method};
use crate::job::Job;
use crate::layout::{RANKS_PER_HOST, Role, Sharding, host_name, host_of};
use crate::program::{Action, COMPUTE_STREAM, Operation, Pattern, Phase};
use crate::random::Random;
use crate::simulation::{Outcome, Timing};
use anyhow::Result;
use cclscope_capture::polled::{Edge, EdgeKind};
use cclscope_capture::stock::{Function, Stamped, StockEvent};
use cclscope_capture::streams::{GpuEvent, GpuStream, StreamEvent};
use cclscope_capture::{Backend, Call, Comm, CommId, CommRank, Device, EventMask, HostEvent, HostNanos, Meta, Op};
use cclscope_capture::{Owner, Process, Record, Relative, Rings, Ticks, abi};
use std::collections::HashMap;
use std::path::Path;

const BFLOAT16: u8 = 9;
const PHASE_NAMES: [&str; 3] = ["forward-compute", "backward-compute", "optimizer"];
/// The names of roles have the keys from this one on, after those of the phases.
const FIRST_ROLE_KEY: u32 = 10;
/// The runtime repeats a call's stream after so many nanoseconds.
const STREAM_REPEAT: f64 = 1e9;
/// In a job that loses events, one rank in so many does.
const RANKS_PER_LOSS: usize = 8;

pub fn write_rank(job: &Job, outcome: &Outcome, rank: usize, folder: &Path) -> Result<()> {
    let clocks = Clocks::of_rank(job, rank);
    let mut random = Random::new(&[job.seed, 3, rank as u64]);
    let timings = &outcome.timings[rank];
    let end = timings[timings.len() - 1].returned;
    let mut recorder = Recorder {
        job,
        outcome,
        rank,
        clocks: &clocks,
        poller: Poller::new(job.depth.poll_nanos, &mut random),
        events: Events::default(),
        step: 0,
        last_tag: 0,
        open_span: None,
        message_counts: HashMap::new(),
        announced_streams: HashMap::new(),
    };
    for (index, &timing) in timings.iter().enumerate() {
        recorder.record(index, timing);
    }
    let loses = job.depth.loses_events && (rank + job.seed as usize).is_multiple_of(RANKS_PER_LOSS);
    let loss = loses.then(|| Loss::draw(timings[random.index(0..timings.len())].called, &mut random));
    let mut file = CaptureFile::new(1 + rank as u64, &clocks);
    file.describe(&describe_process(rank, &clocks));
    file.describe(&describe_groups(job, rank));
    let name = format!("{}.{}.ccls", host_name(host_of(rank)), pid_of(rank));
    Ok(std::fs::write(folder.join(name), file.finish(recorder.events, end, loss, &mut random))?)
}

fn pid_of(rank: usize) -> u32 {
    1000 + rank as u32
}

fn describe_process(rank: usize, clocks: &Clocks) -> [Meta; 4] {
    let host = host_name(host_of(rank));
    let pid = pid_of(rank);
    let launcher = Relative { pid: 900, started_tick: 1, forked: false };
    let process = Process {
        clock: host.clone(),
        host,
        pid,
        program: "python".to_owned(),
        started: HostNanos(clocks.monotonic.read(0.0)),
        started_wall: clocks.wall.read(0.0),
        rank: Some(rank as u32),
        events: EventMask::parse("all").unwrap_or_default(),
        lineage: vec![Relative { pid, started_tick: 2, forked: false }, launcher],
        ..Process::default()
    };
    let device = Device {
        id: DEVICE,
        backend: Backend::Cuda,
        ordinal: (rank % RANKS_PER_HOST) as u32,
        name: "simulated GPU".to_owned(),
        pci: format!("0000:{:02x}:00.0", 0x10 + rank % RANKS_PER_HOST),
        ticks_per_second: 1_000_000_000,
    };
    [
        Meta::Process(process),
        Meta::Thread { id: THREAD, name: "python".to_owned() },
        Meta::Device(device),
        Meta::Rings(Rings { first: STAMP_RING, count: 1, device: DEVICE, owner: Owner::Stamps }),
    ]
}

fn handle_of(role: Role) -> u32 {
    1 + role as u32
}

fn describe_groups(job: &Job, rank: usize) -> Vec<Meta> {
    let has_hooks = job.depth.marks == Marks::Everything;
    let mut entries = Vec::new();
    for (index, group) in job.program.groups_of(rank) {
        let handle = handle_of(group.role);
        entries.push(Meta::Comm(Comm {
            handle,
            id: CommId(Random::new(&[job.seed, 4, index as u64]).index(0..usize::MAX) as u64),
            rank: CommRank(group.place_of(rank) as u32),
            size: group.members.len() as u32,
            device: DEVICE,
            library: "NCCL 2.21.5".to_owned(),
            interposed: true,
            ..Comm::default()
        }));
        if has_hooks {
            entries.push(Meta::Name { key: FIRST_ROLE_KEY + handle, text: group.role.name().to_owned() });
            entries.push(Meta::Role { comm: handle, name: FIRST_ROLE_KEY + handle });
        }
    }
    if has_hooks {
        entries.extend((1..).zip(PHASE_NAMES).map(|(key, name)| Meta::Name { key, text: name.to_owned() }));
        entries.push(Meta::RankTags { tags: rank_tags(job, rank) });
    }
    entries
}

/// Only Megatron's hooks know a rank's position, and a job with FSDP is plain PyTorch.
fn rank_tags(job: &Job, rank: usize) -> String {
    let layout = &job.program.layout;
    if layout.sharding == Sharding::Full {
        return serde_json::json!({"rank": rank}).to_string();
    }
    let at = layout.position(rank);
    serde_json::json!({"rank": rank, "tp": at.tp, "pp": at.pp, "dp": at.dp, "cp": 0, "ep": at.ep}).to_string()
}

/// The calls that share a series of numbers.
#[derive(PartialEq, Eq, Hash)]
struct MessageSeries {
    comm: u32,
    direction: Direction,
    peer: usize,
}

#[derive(Clone, Copy)]
struct AnnouncedStream {
    stream: usize,
    time: f64,
}

struct Recorder<'a> {
    job: &'a Job,
    outcome: &'a Outcome,
    rank: usize,
    clocks: &'a Clocks,
    poller: Poller,
    events: Events,
    step: usize,
    last_tag: u32,
    /// The tag of the span that has begun.
    open_span: Option<u32>,
    message_counts: HashMap<MessageSeries, u64>,
    /// By communicator.
    announced_streams: HashMap<u32, AnnouncedStream>,
}

impl Recorder<'_> {
    fn record(&mut self, index: usize, timing: Timing) {
        let has_hooks = self.job.depth.marks == Marks::Everything;
        match self.job.program.instructions[self.rank][index].action {
            Action::BeginStep(step) => self.begin_step(step, timing),
            Action::BeginPhase(phase) if has_hooks => self.begin_span(phase, timing),
            Action::EndPhase if has_hooks => self.end_span(timing),
            Action::Communicate { operation, stream } => {
                let records_waits = stream != COMPUTE_STREAM && self.records_waits(operation);
                if records_waits {
                    self.record_event(timing.called, event_before(index), COMPUTE_STREAM);
                    self.wait_for_event(timing.called, event_before(index), stream);
                }
                self.communicate(&self.job.program.operations[operation], stream, timing);
                if records_waits {
                    self.record_event(timing.returned, event_after(index), stream);
                }
            }
            Action::Await(launch) => {
                if let Action::Communicate { operation, .. } = self.job.program.instructions[self.rank][launch].action
                    && self.records_waits(operation)
                {
                    self.wait_for_event(timing.called, event_after(launch), COMPUTE_STREAM);
                }
            }
            _ => {}
        }
    }

    fn is_in_window(&self) -> bool {
        match self.job.depth.method {
            Method::StampsThenPolled => self.step < self.job.program.layout.steps / 2,
            method => method == Method::Stamps,
        }
    }

    /// The hooks record waits only in windows, and never those of DDP's reducer, which is C++.
    fn records_waits(&self, operation: usize) -> bool {
        let operation = &self.job.program.operations[operation];
        let role = self.job.program.groups[operation.link.group].role;
        let is_of_reducer = role == Role::Data && operation.pattern == Pattern::AllReduce;
        self.job.depth.marks == Marks::Everything && self.is_in_window() && !is_of_reducer
    }

    fn begin_step(&mut self, step: usize, timing: Timing) {
        self.step = step;
        if self.job.depth.marks == Marks::Nothing {
            return;
        }
        let marked = self.host_time(timing.called);
        self.events.metadata.push(timing.called, Meta::Step { number: step as u64, time: marked });
        let bracket = self.poller.bracket(timing.called, timing.start);
        let not_before = self.host_time(bracket.not_before);
        let not_after = self.host_time(bracket.not_after);
        self.events.metadata.push(bracket.not_after, Meta::StepOnStream { marked, not_before, not_after });
    }

    fn begin_span(&mut self, phase: Phase, timing: Timing) {
        let name = match phase {
            Phase::Forward { .. } => 1,
            Phase::Backward { .. } => 2,
            Phase::Optimizer => 3,
        };
        self.host_event(timing.called, HostEvent::SpanBegin { name });
        if let Phase::Forward { microbatch } | Phase::Backward { microbatch } = phase {
            self.host_event(timing.called, HostEvent::Tags(format!(r#"{{"microbatch":{microbatch},"chunk":0}}"#)));
        }
        let tag = self.new_tag();
        self.open_span = Some(tag);
        self.host_event(timing.called, HostEvent::OnStream { tag, stream: self.gpu_stream(COMPUTE_STREAM).handle });
        self.time_on_stream(tag, EdgeKind::Begin, timing.called, timing.start);
    }

    fn end_span(&mut self, timing: Timing) {
        if let Some(tag) = self.open_span.take() {
            self.time_on_stream(tag, EdgeKind::End, timing.called, timing.start);
            self.host_event(timing.returned, HostEvent::SpanEnd { bytes: 0 });
        }
    }

    fn communicate(&mut self, operation: &Operation, stream: usize, timing: Timing) {
        let comm = handle_of(self.job.program.groups[operation.link.group].role);
        self.announce_stream(comm, stream, timing.called);
        let tag = self.new_tag();
        let messages = messages(self.job, self.outcome, operation, self.rank, self.step);
        // A call that makes connections returns long after its launch has reached the stream.
        let launching = timing.called.midpoint(timing.returned.min(timing.start));
        if messages.is_empty() {
            let call = collective_call(comm, operation);
            self.host_event(timing.called, HostEvent::CallBegin(call));
            self.announce_timer(launching, Stamped { call, tag, shared: false });
            self.host_event(timing.returned, HostEvent::CallEnd);
        } else {
            let calls = Vec::from_iter(messages.iter().map(|message| self.message_call(comm, message)));
            self.group(&calls, tag, Timing { start: launching, ..timing });
        }
        self.time_on_stream(tag, EdgeKind::Begin, launching, timing.start);
        self.time_on_stream(tag, EdgeKind::End, timing.returned, timing.end);
    }

    /// The calls return at once, and the group's end, which begins at `timing.start`, launches them together.
    fn group(&mut self, calls: &[Call], tag: u32, timing: Timing) {
        let each = (timing.start - timing.called) / calls.len() as f64;
        for (number, &call) in calls.iter().enumerate() {
            let called = timing.called + number as f64 * each;
            self.host_event(called, HostEvent::CallBegin(call));
            self.host_event(called + each / 2.0, HostEvent::CallEnd);
        }
        for &call in calls {
            self.announce_timer(timing.start, Stamped { call, tag, shared: calls.len() > 1 });
        }
        self.host_event(timing.start, HostEvent::Stock(StockEvent::FunctionBegin(Function::GroupEnd)));
        self.host_event(timing.returned, HostEvent::Stock(StockEvent::FunctionEnd));
    }

    fn message_call(&mut self, comm: u32, message: &Message) -> Call {
        let Message { direction, peer, bytes } = *message;
        let count = self.message_counts.entry(MessageSeries { comm, direction, peer }).or_default();
        *count += 1;
        let op = if direction == Direction::Send { abi::CCLSCOPE_OP_SEND } else { abi::CCLSCOPE_OP_RECV };
        Call { comm, op: Op(op as u8), datatype: BFLOAT16, seq: *count - 1, bytes, peer: Some(CommRank(peer as u32)) }
    }

    fn announce_stream(&mut self, comm: u32, stream: usize, time: f64) {
        let latest = self.announced_streams.get(&comm);
        if latest.is_none_or(|latest| latest.stream != stream || time - latest.time > STREAM_REPEAT) {
            self.announced_streams.insert(comm, AnnouncedStream { stream, time });
            self.host_event(time, StreamEvent::CallsOn { comm, stream: Some(self.gpu_stream(stream)) }.into());
        }
    }

    fn announce_timer(&mut self, time: f64, launch: Stamped) {
        let event = if self.is_in_window() { StockEvent::Stamped(launch) } else { StockEvent::Polled(launch) };
        self.host_event(time, HostEvent::Stock(event));
    }

    /// A stamp or a polled event, which the host queued at one time and its stream reached at another.
    fn time_on_stream(&mut self, tag: u32, kind: EdgeKind, queued: f64, reached: f64) {
        if self.is_in_window() {
            let code =
                if kind == EdgeKind::Begin { abi::CCLSCOPE_CODE_WORK_BEGIN } else { abi::CCLSCOPE_CODE_WORK_END };
            let time = Ticks(self.clocks.gpu.read(reached) as u64 % (1 << abi::CCLSCOPE_TIME_BITS));
            self.events.stamps.push(reached, Record { time, code, payload: tag });
        } else {
            let bracket = self.poller.bracket(queued, reached);
            let not_before = self.host_time(bracket.not_before);
            let not_after = self.host_time(bracket.not_after);
            self.events.edges.push(bracket.not_after, Edge { tag, kind, not_before, not_after });
        }
    }

    fn record_event(&mut self, time: f64, event: GpuEvent, stream: usize) {
        self.host_event(time, StreamEvent::Record { event, stream: self.gpu_stream(stream) }.into());
    }

    fn wait_for_event(&mut self, time: f64, event: GpuEvent, stream: usize) {
        self.host_event(time, StreamEvent::Wait { event, stream: self.gpu_stream(stream) }.into());
    }

    /// The compute stream is the default stream, whose handle is 0.
    fn gpu_stream(&self, stream: usize) -> GpuStream {
        GpuStream { ordinal: (self.rank % RANKS_PER_HOST) as u32, handle: stream as u64 * 0x5500_1000 }
    }

    fn new_tag(&mut self) -> u32 {
        self.last_tag += 1;
        self.last_tag
    }

    fn host_time(&self, time: f64) -> HostNanos {
        HostNanos(self.clocks.monotonic.read(time))
    }

    fn host_event(&mut self, time: f64, event: HostEvent) {
        self.events.host.push(time, (self.host_time(time), event));
    }
}

fn event_before(launch: usize) -> GpuEvent {
    GpuEvent(2 * launch as u64 + 1)
}

fn event_after(launch: usize) -> GpuEvent {
    GpuEvent(2 * launch as u64 + 2)
}

fn collective_call(comm: u32, operation: &Operation) -> Call {
    let op = match operation.pattern {
        Pattern::AllGather => abi::CCLSCOPE_OP_ALL_GATHER,
        Pattern::ReduceScatter => abi::CCLSCOPE_OP_REDUCE_SCATTER,
        _ => abi::CCLSCOPE_OP_ALL_REDUCE,
    };
    Call { comm, op: Op(op as u8), datatype: BFLOAT16, seq: operation.seq, bytes: operation.bytes, peer: None }
}
