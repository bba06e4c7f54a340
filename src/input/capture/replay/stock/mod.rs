//! Gathers what the interposers, the stamps, the polled events and the plugin say about each call of a library without
//! probes. These come from several threads and a ring, so in any order.

mod channels;
mod execution;
mod settle;
mod spans;
mod stamps;

pub use channels::{ChannelClock, ChannelTime};
pub use execution::CallSpan;

use super::context::{Context, Cutoff};
use super::lanes::CommLanes;
use super::polled::PolledLaunches;
use crate::input::capture::process::ExecutionId;
use crate::model::{Interval, LaneId, LocalTime};
use cclscope_capture::Call;
use cclscope_capture::hooked::{Outcome, Returned};
use cclscope_capture::stock::{Captured, ChannelEdge, Stamped, Task};
use channels::Channels;
use execution::Execution;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy)]
struct LatestTask {
    launch: u32,
    execution: ExecutionId,
}

pub struct Stock<'a> {
    context: Context<'a>,
    executions: FxHashMap<ExecutionId, Execution>,
    /// The call that each thread is in.
    calls: FxHashMap<u32, ExecutionId>,
    /// The same for hooked libraries, whose calls may have another library's inside them.
    hooked_calls: FxHashMap<u32, ExecutionId>,
    /// The calls in graphs, by the tag of their stamps.
    in_graphs: FxHashMap<u32, Vec<&'a Captured>>,
    /// The executions that are launched or under way, likewise.
    stamped: FxHashMap<u32, Vec<ExecutionId>>,
    /// For each ring of stamps, which replay of a graph its next stamp belongs to.
    replays: FxHashMap<u32, u32>,
    pub polled: PolledLaunches,
    channels: Channels,
    /// By the communicator's handle.
    latest_tasks: FxHashMap<u32, LatestTask>,
    /// How many calls of the library that are no operations are under way. A group's end may be about to launch.
    pub open_functions: u32,
    lanes: CommLanes,
    last_settled: LocalTime,
}

impl<'a> Stock<'a> {
    pub fn new(context: Context<'a>) -> Stock<'a> {
        let mut in_graphs: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for captured in context.process.captured.values() {
            if let Some((tag, _)) = captured.stamps {
                in_graphs.entry(tag).or_default().push(captured);
            }
        }
        Stock {
            context,
            executions: FxHashMap::default(),
            calls: FxHashMap::default(),
            hooked_calls: FxHashMap::default(),
            in_graphs,
            stamped: FxHashMap::default(),
            replays: FxHashMap::default(),
            polled: PolledLaunches::default(),
            channels: Channels::default(),
            latest_tasks: FxHashMap::default(),
            open_functions: 0,
            lanes: CommLanes::default(),
            last_settled: context.recording.origin,
        }
    }

    /// The execution that an event at this time is about. It is made if need be.
    fn execution(&mut self, call: &Call, replay: Option<u32>, time: LocalTime) -> &mut Execution {
        let id = ExecutionId::of(call, replay);
        let execution = self.executions.entry(id).or_insert_with(|| {
            let captured = self.context.process.captured.get(&id.call);
            Execution::new(*call, captured.and_then(|captured| captured.engine))
        });
        execution.heard_of(time);
        execution
    }

    /// It ignores the calls of a library with probes.
    pub fn begin_call(&mut self, thread: u32, call: &Call, time: LocalTime) {
        let Some(comm) = self.context.process.comms.get(&call.comm).filter(|comm| comm.is_stock() || comm.hooked)
        else {
            return;
        };
        let execution = self.execution(call, None, time);
        execution.call = *call;
        execution.in_call = true;
        execution.not_before = Some(time);
        let calls = if comm.hooked { &mut self.hooked_calls } else { &mut self.calls };
        calls.insert(thread, ExecutionId::of(call, None));
    }

    pub fn is_in_hooked_call(&self, thread: u32) -> bool {
        self.hooked_calls.contains_key(&thread)
    }

    /// `span` is None if the call's begin is not in the capture.
    pub fn end_hooked_call(&mut self, thread: u32, returned: Returned, span: Option<CallSpan>, time: LocalTime) {
        self.hooked_calls.remove(&thread);
        let id = ExecutionId::of(&returned.call, None);
        if returned.outcome != Outcome::Launched {
            self.executions.remove(&id);
        } else if let Some(execution) = self.executions.get_mut(&id) {
            execution.call = returned.call;
            execution.tokens = returned.tokens;
            execution.in_call = false;
            execution.call_span = span;
            execution.heard_of(time);
        }
    }

    /// The ends of the calls that the thread is in were lost.
    pub fn cut_calls(&mut self, thread: u32, time: LocalTime) {
        self.end_call(thread, None, time);
        if let Some(execution) = self.hooked_calls.remove(&thread).and_then(|id| self.executions.get_mut(&id)) {
            execution.in_call = false;
        }
    }

    pub fn is_in_call(&self, thread: u32) -> bool {
        self.calls.contains_key(&thread)
    }

    /// `span` is None if the call's end was lost.
    pub fn end_call(&mut self, thread: u32, span: Option<CallSpan>, time: LocalTime) {
        if let Some(execution) = self.calls.remove(&thread).and_then(|id| self.executions.get_mut(&id)) {
            execution.in_call = false;
            execution.call_span = span;
            execution.heard_of(time);
        }
    }

    pub fn fail_call(&mut self, thread: u32) {
        if let Some(id) = self.calls.remove(&thread) {
            self.executions.remove(&id);
        }
    }

    pub fn add_to_polled_launch(&mut self, launch: Stamped, time: LocalTime) {
        let execution = self.execution(&launch.call, None, time);
        execution.shared |= launch.shared;
        // The plugin reports the launch once for each send and receive of an all-to-all.
        if execution.polled_tags.last() != Some(&launch.tag) {
            execution.polled_tags.push(launch.tag);
            self.polled.claim(launch.tag);
        }
    }

    /// `call_lane` is the thread's lane, if the task is to be drawn there as the call.
    pub fn task(&mut self, task: Task, call_lane: Option<LaneId>, time: LocalTime) {
        let id = ExecutionId::of(&task.call, task.replay);
        let before = self.latest_tasks.insert(task.call.comm, LatestTask { launch: task.launch, execution: id });
        let companion = before.filter(|before| before.launch == task.launch && before.execution != id);
        if let Some(other) = companion.and_then(|companion| self.executions.get_mut(&companion.execution)) {
            other.shared = true;
        }
        let execution = self.execution(&task.call, task.replay, time);
        execution.shared |= companion.is_some();
        execution.engine = Some(task.engine);
        execution.tasks.push(task);
        if let Some(lane) = call_lane {
            execution.call_span = Some(CallSpan { lane, interval: Interval::new(time, time) });
        }
        // A replay's kernel waits for the callback that reports it. A plain launch is reported afterwards.
        if task.replay.is_some() {
            execution.not_before.get_or_insert(time);
        }
    }

    /// `time` is None if the library's time is zero. `heard` is when the plugin was told.
    pub fn channel_edge(&mut self, edge: ChannelEdge, time: Option<ChannelTime>, heard: LocalTime) {
        self.channels.edge(edge, time, heard);
    }

    pub fn cut_channels(&mut self, cutoff: Cutoff) {
        self.channels.cut(cutoff);
        self.replays.clear();
    }
}
