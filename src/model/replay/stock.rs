//! Gathers what the interposers, the stamps, the polled events and the plugin say about each call of a library without probes. These
//! come from several threads and a ring, so in any order.

use super::execution::{Execution, Interval, Part};
use super::lanes::CommLanes;
use super::polled::{PolledLaunches, Progress};
use super::works::QUIET_NANOS;
use super::{Context, Output};
use crate::model::process::{CallId, call_id};
use crate::model::{Cut, LaneId, Span, Time};
use cclscope_capture::stock::{Captured, ChannelEdge, Stamped, Task};
use cclscope_capture::{Call, Record, abi};
use rustc_hash::{FxHashMap, FxHashSet};

/// A call with no task after so long, and none of a later call's either, has bypassed the plugin.
const TASK_PATIENCE_NANOS: i64 = 50 * QUIET_NANOS;
/// What hasn't begun on the GPU after so long, with nothing else under way, never will.
const START_PATIENCE_NANOS: i64 = 3000 * QUIET_NANOS;

/// With the replay.
type ExecutionId = (CallId, Option<u32>);

/// A time on a channel, by the GPU's clock and with its bound if `gpu` is there.
pub struct Moment {
    pub time: Time,
    pub gpu: Option<Option<i64>>,
}

pub struct Stock<'a> {
    context: Context<'a>,
    executions: FxHashMap<ExecutionId, Execution<'a>>,
    /// The call that each thread is in.
    calls: FxHashMap<u32, CallId>,
    /// By the tag of their stamps: the calls of a graph, and the executions that are launched or under way.
    in_graphs: FxHashMap<u32, Vec<&'a Captured>>,
    stamped: FxHashMap<u32, Vec<ExecutionId>>,
    pub polled: PolledLaunches,
    /// For the stamp that comes next in each ring.
    replays: FxHashMap<u32, u32>,
    /// By communicator and the task's tag, with when the last of them was heard of.
    parts: FxHashMap<(u32, u32), (Vec<Part>, Time)>,
    /// For each communicator: its latest task's launch and execution.
    latest_tasks: FxHashMap<u32, (u32, ExecutionId)>,
    /// By communicator and channel: the launch that was closed last, its task's tag, and its start.
    latest_starts: FxHashMap<(u32, u8), (u32, u32, Option<Time>)>,
    /// The communicators for which the library reads the times of other launches.
    out_of_step: FxHashSet<u32>,
    /// Calls of the library that aren't operations. A group's end may be about to launch.
    pub open_functions: u32,
    lanes: CommLanes,
    last_settled: Time,
}

impl<'a> Stock<'a> {
    pub fn new(context: Context<'a>) -> Stock<'a> {
        let mut in_graphs: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for captured in context.process.captured.values() {
            captured.stamps.into_iter().for_each(|(tag, _)| in_graphs.entry(tag).or_default().push(captured));
        }
        let (executions, calls, stamped, replays, parts, latest_tasks, latest_starts, out_of_step, lanes) =
            Default::default();
        Stock {
            context,
            executions,
            calls,
            in_graphs,
            stamped,
            polled: PolledLaunches::default(),
            replays,
            parts,
            latest_tasks,
            latest_starts,
            out_of_step,
            open_functions: 0,
            lanes,
            last_settled: Time(0),
        }
    }

    fn execution(&mut self, call: &Call, replay: Option<u32>, time: Time) -> &mut Execution<'a> {
        let (id, captured) = (call_id(call), &self.context.process.captured);
        let new =
            || Execution { engine: captured.get(&id).and_then(|captured| captured.engine), ..Execution::new(*call) };
        let execution = self.executions.entry((id, replay)).or_insert_with(new);
        execution.last_heard = execution.last_heard.max(time);
        execution
    }

    pub fn begin_call(&mut self, thread: u32, call: &Call, time: Time) {
        if self.context.process.comms.get(&call.comm).is_some_and(|comm| comm.is_stock()) {
            let execution = self.execution(call, None, time);
            (execution.call, execution.in_call, execution.not_before) = (*call, true, Some(time));
            self.calls.insert(thread, call_id(call));
        }
    }

    pub fn is_in_call(&self, thread: u32) -> bool {
        self.calls.contains_key(&thread)
    }

    /// Without a span, the call's end was lost.
    pub fn end_call(&mut self, thread: u32, span: Option<(LaneId, Span<'a>)>, time: Time) {
        if let Some(execution) = self.calls.remove(&thread).and_then(|id| self.executions.get_mut(&(id, None))) {
            (execution.in_call, execution.call_span, execution.last_heard) =
                (false, span, execution.last_heard.max(time));
        }
    }

    pub fn fail_call(&mut self, thread: u32) {
        self.calls.remove(&thread).into_iter().for_each(|id| _ = self.executions.remove(&(id, None)));
    }

    pub fn stamped(&mut self, Stamped { call, tag, shared }: Stamped, time: Time) {
        let execution = self.execution(&call, None, time);
        execution.is_stamped = true;
        execution.shared |= shared;
        self.stamped.entry(tag).or_default().push((call_id(&call), None));
    }

    pub fn add_to_polled_launch(&mut self, Stamped { call, tag, shared }: Stamped, time: Time) {
        let execution = self.execution(&call, None, time);
        execution.shared |= shared;
        // The plugin tells of it once for each send and receive of an all-to-all.
        if execution.polled_tags.last() != Some(&tag) {
            execution.polled_tags.push(tag);
            self.polled.claim(tag);
        }
    }

    fn polled_progress(&self, execution: &Execution) -> impl Iterator<Item = Progress> {
        execution.polled_tags.iter().filter_map(|&tag| self.polled.progress(tag))
    }

    fn for_stamp(&mut self, tag: u32, is_over: bool, mut change: impl FnMut(&mut Execution)) {
        for id in self.stamped.get(&tag).into_iter().flatten() {
            self.executions.get_mut(id).into_iter().for_each(&mut change);
        }
        if is_over {
            self.stamped.remove(&tag);
        }
    }

    pub fn drop_stamp(&mut self, tag: u32) {
        self.polled.forget(tag);
        self.for_stamp(tag, true, |execution| (execution.is_stamped, execution.stamps) = (false, None));
    }

    /// From a ring of stamps.
    pub fn record(&mut self, ring: u32, time: Time, Record { code, payload, .. }: Record) {
        let replay = self.replays.remove(&ring);
        match code {
            abi::CCLSCOPE_CODE_WORK_REPLAY => _ = self.replays.insert(ring, payload),
            abi::CCLSCOPE_CODE_WORK_BEGIN => {
                if let (Some(calls), Some(_)) = (self.in_graphs.get(&payload).cloned(), replay) {
                    for captured in &calls {
                        let execution = self.execution(&captured.call, replay, time);
                        (execution.is_stamped, execution.shared) =
                            (true, captured.stamps.is_some_and(|(_, shared)| shared));
                    }
                    self.stamped
                        .insert(payload, calls.iter().map(|captured| (call_id(&captured.call), replay)).collect());
                }
                self.for_stamp(payload, false, |execution| {
                    execution.stamps = Some(Interval { start: time, end: None, cut: None })
                });
            }
            abi::CCLSCOPE_CODE_WORK_END => self.for_stamp(payload, true, |execution| {
                // Without its begin, which was lost, it is still known to be over.
                let stamps = execution.stamps.get_or_insert(Interval { start: time, end: None, cut: Some(Cut::Lost) });
                (stamps.end, execution.last_heard) = (Some(time), execution.last_heard.max(time));
            }),
            _ => {}
        }
    }

    /// `lane` is the thread's, if the task is to be drawn on it as the call.
    pub fn task(&mut self, task: Task, lane: Option<LaneId>, time: Time) {
        let id = (call_id(&task.call), task.replay);
        let before = self.latest_tasks.insert(task.call.comm, (task.launch, id));
        let companion = before.filter(|&(launch, other)| launch == task.launch && other != id);
        if let Some(other) = companion.and_then(|(_, other)| self.executions.get_mut(&other)) {
            other.shared = true;
        }
        let execution = self.execution(&task.call, task.replay, time);
        execution.shared |= companion.is_some();
        execution.engine = Some(task.engine);
        execution.tasks.push(task);
        if let Some(lane) = lane {
            execution.call_span = Some((lane, Span { start: time, end: time, ..Span::default() }));
        }
        // A replay's kernel waits for the callback that reports it. A plain launch is reported afterwards.
        if task.replay.is_some() {
            execution.not_before.get_or_insert(time);
        }
    }

    /// `moment` is None if the library's time is zero.
    pub fn channel(&mut self, edge: ChannelEdge, moment: Option<Moment>, heard: Time) {
        let (parts, last_heard) = self.parts.entry((edge.comm, edge.tag)).or_default();
        *last_heard = heard;
        let is_blank = moment.is_none();
        let Moment { time, gpu } = moment.unwrap_or(Moment { time: heard, gpu: None });
        if !edge.is_end {
            let interval = Interval { start: time, end: None, cut: None };
            parts.push(Part {
                channel: edge.channel,
                interval,
                by_gpu: gpu.is_some(),
                clock_error: gpu.flatten(),
                is_blank,
            });
        } else if let Some(part) =
            parts.iter_mut().find(|part| part.channel == edge.channel && part.interval.end.is_none())
        {
            (part.interval.end, part.is_blank) = (Some(time), part.is_blank || is_blank);
        }
    }

    /// Ends what is under way: the stamps' intervals, the channels', or both.
    pub fn cut(&mut self, cut: Cut, until: Time, [stamps, channels]: [bool; 2]) {
        let stamps = self.executions.values_mut().filter(|_| stamps).filter_map(|execution| execution.stamps.as_mut());
        let parts =
            self.parts.values_mut().filter(|_| channels).flat_map(|(parts, _)| parts).map(|part| &mut part.interval);
        for interval in stamps.chain(parts).filter(|interval| interval.end.is_none()) {
            (interval.end, interval.cut) = (Some(until.max(interval.start)), Some(cut));
        }
        self.replays.clear();
    }

    /// Whether the plugin has yet to report a launch that it should.
    fn lacks_task(&self, id: &ExecutionId, execution: &Execution) -> bool {
        let (process, call) = (self.context.process, &execution.call);
        let has_plugin = process.comms.get(&call.comm).is_some_and(|comm| comm.plugin.is_some());
        // Sends and receives are reported only with their channels, and so is an all-to-all, which is made of them.
        let is_of_transfers = call.op.is_p2p()
            || matches!(
                call.op.0.into(),
                abi::CCLSCOPE_OP_ALL_TO_ALL | abi::CCLSCOPE_OP_GATHER | abi::CCLSCOPE_OP_SCATTER
            );
        has_plugin
            && execution.tasks.is_empty()
            && call.bytes > 0
            && !is_of_transfers
            && !process.captured.contains_key(&id.0)
    }

    fn is_overtaken(&self, execution: &Execution) -> bool {
        let later = self.latest_tasks.get(&execution.call.comm);
        later.is_some_and(|&(_, ((_, series, seq), replay))| {
            series.is_none() && replay.is_none() && seq > execution.call.seq
        })
    }

    fn is_over(&self, id: &ExecutionId, execution: &Execution, now: Time, is_idle: bool) -> bool {
        let (mut last_heard, mut is_running, mut has_all) =
            (execution.last_heard, execution.in_call, execution.is_stamped == execution.stamps.is_some());
        is_running |= execution.stamps.is_some_and(|stamps| stamps.end.is_none());
        for progress in self.polled_progress(execution) {
            match progress {
                Progress::Queued => has_all = false,
                Progress::RunningSince(_) => is_running = true,
                Progress::OverAt(end) => last_heard = last_heard.max(end),
            }
        }
        for task in execution.tasks.iter().filter(|task| task.tag != 0) {
            let (parts, heard) = self
                .parts
                .get(&(task.call.comm, task.tag))
                .map_or((&[][..], Time(0)), |(parts, heard)| (parts, *heard));
            is_running |= parts.iter().any(|part| part.interval.end.is_none());
            has_all &= parts.len() >= task.channels.max(1).into();
            last_heard = last_heard.max(heard);
        }
        let quiet = now.0 - last_heard.0;
        let waits_for_task = self.lacks_task(id, execution)
            && !self.is_overtaken(execution)
            && (quiet < TASK_PATIENCE_NANOS || self.open_functions > 0);
        !is_running
            && !waits_for_task
            && if has_all { quiet > QUIET_NANOS } else { quiet > START_PATIENCE_NANOS && is_idle }
    }

    /// Closes the executions that are over.
    pub fn settle(&mut self, now: Time, output: &mut Output) {
        if now.0 - self.last_settled.0 >= QUIET_NANOS {
            self.last_settled = now;
            // What is queued behind a hang may still run.
            let is_long_ago = |start: Time| now.0 - start.0 > START_PATIENCE_NANOS;
            let is_hung = |execution: &Execution| {
                execution.stamps.is_some_and(|stamps| stamps.end.is_none() && is_long_ago(stamps.start))
                    || self
                        .polled_progress(execution)
                        .any(|progress| matches!(progress, Progress::RunningSince(start) if is_long_ago(start)))
            };
            let is_idle = !self.executions.values().any(is_hung);
            let over = self.executions.iter().filter(|(id, execution)| self.is_over(id, execution, now, is_idle));
            self.close(over.map(|(id, _)| *id).collect(), false, output);
            self.polled.forget_unclaimed(now);
        }
    }

    /// Everything is cut by now.
    pub fn finish(&mut self, output: &mut Output) {
        self.close(self.executions.keys().copied().collect(), true, output);
    }

    /// The runtime can't always know when the library's proxy thread and its kernels lose step, after which they never
    /// find it again. It shows when two launches in a row get the same time, or none at all.
    fn check_step(&mut self, parts: &mut [(Task, Part)]) {
        let has_none = parts.iter().all(|(_, part)| part.is_blank);
        for (task, part) in parts.iter_mut().filter(|(_, part)| part.by_gpu || has_none) {
            let start = (!has_none).then_some(part.interval.start);
            let before = self.latest_starts.insert((task.call.comm, part.channel), (task.launch, task.tag, start));
            let before = before.filter(|&(launch, ..)| launch != task.launch);
            if before.is_some_and(|(.., earlier)| earlier == start) {
                self.out_of_step.insert(task.call.comm);
            }
            // The thread may also read a slot between the kernel's two stores, and get the time of its last use.
            let is_stale = before.is_some_and(|(_, tag, earlier)| tag < task.tag && start < earlier);
            part.is_blank |= is_stale || self.out_of_step.contains(&task.call.comm);
        }
    }

    fn close(&mut self, mut over: Vec<ExecutionId>, at_end: bool, output: &mut Output) {
        over.sort_by_key(|id| {
            let execution = &self.executions[id];
            (execution.stamps.map(|stamps| stamps.start).or(execution.not_before).unwrap_or(execution.last_heard), *id)
        });
        for id in over {
            let Some(mut execution) = self.executions.remove(&id) else { continue };
            execution.polled_tags.retain(|&tag| self.polled.progress(tag).is_some());
            execution.polled = self.polled.take(&execution.polled_tags);
            // A job that was killed or hangs may have yet to launch it.
            let has_run = execution.stamps.is_some_and(|stamps| stamps.cut.is_none())
                || execution.polled.is_some_and(|polled| polled.cut.is_none());
            let was_launched = !at_end || has_run || self.context.process.exited || self.is_overtaken(&execution);
            let bypassed = was_launched && self.lacks_task(&id, &execution);
            let is_plain = !self.context.process.captured.contains_key(&id.0) || id.1.is_some();
            output.tally.untimed += u64::from(is_plain && execution.call.bytes > 0 && !execution.is_timed());
            let mut parts = Vec::new();
            for &task in &execution.tasks {
                let (own, _) = self.parts.remove(&(task.call.comm, task.tag)).unwrap_or_default();
                parts.extend(own.into_iter().map(|part| (task, part)));
            }
            if !execution.is_stamped {
                self.check_step(&mut parts);
            }
            execution.emit(self.context, id.1, parts, bypassed, &mut self.lanes, output);
        }
    }
}
