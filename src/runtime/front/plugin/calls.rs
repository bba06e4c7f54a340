//! Ties the library's events about one communicator to its calls.
//!
//! Whoever sees a call first numbers it: the interposers, else the plugin's event for the call (from version 5), else
//! its task.

use super::abi::{self, ApiCall, Described};
use super::expectations::{Expectations, Expected, Signature};
use super::handle::{ContextId, Handle, TAG_BITS, Wish, stream_as_seq, stream_in_seq};
use super::switch::{Mask, Switch};
use crate::base::host_queue::CallEvent;
use crate::base::{Base, os};
use crate::record::Recording;
use crate::record::comm::{self, Comm, Numbered, element_size, rank_of};
use crate::record::timer::{Occasion, Timer};
use crate::record::waits;
use cclscope_capture::abi::{
    CCLSCOPE_EVENTS_CALL, CCLSCOPE_EVENTS_COLLECTIVE, CCLSCOPE_EVENTS_NET, CCLSCOPE_OP_ALL_GATHER,
    CCLSCOPE_OP_BROADCAST,
};
use cclscope_capture::stock::{Captured, Engine, Stamped, StockEvent, Task};
use cclscope_capture::{Call, CommRank, EventMask, Meta, Op};

/// A task has this tag if no events of its channels will come.
const NO_TAG: u32 = 0;

/// All that a callback about a communicator works with.
pub struct Callback<'a> {
    pub recording: &'a Recording,
    pub switch: &'a Switch,
    pub context: ContextId,
    pub mask: Mask,
    pub comm: &'a Comm,
    /// The interposers don't see the communicator's calls.
    pub is_alone: bool,
}

/// A call that went into a graph.
struct GraphCall {
    call: Call,
    /// How often its task has been reported.
    replays: u32,
}

/// The latest kernel's polled events. The thread that launched it reports its tasks next.
#[derive(Clone, Copy)]
struct PolledLaunch {
    tag: u32,
    thread: usize,
}

/// What a task is part of.
struct TaskOrigin {
    call: Call,
    wish: Wish,
    /// As in [`Task`].
    stands_for_call: bool,
    replay: Option<u32>,
    /// Known for a send or a receive that gets its number from this task.
    stream: Option<usize>,
}

#[derive(Default)]
pub struct Calls {
    /// From version 5: the interposers' call that the library is about to report, if it goes into a graph.
    current: Option<Expected>,
    expectations: Expectations,
    in_graphs: Vec<GraphCall>,
    latest_was_captured: bool,
    /// That of the latest broadcast in the thread's group.
    broadcast_root: Option<i32>,
    out_of_step: bool,
    last_tag: u32,
    /// Where the plugin is alone: the timer of the launch that is being made.
    launching: Option<Timer>,
    polled_launch: Option<PolledLaunch>,
}

impl Described {
    fn peer(&self) -> Option<CommRank> {
        rank_of(self.peer).filter(|_| self.op.has_peer())
    }

    /// In a task, an all-gather and a broadcast count bytes, whatever the call's type was.
    fn type_in_task(&self) -> u8 {
        if self.op.is(CCLSCOPE_OP_ALL_GATHER) || self.op.is(CCLSCOPE_OP_BROADCAST) { u8::MAX } else { self.datatype }
    }

    /// The size of a call of `op` that this is, or is a send or a receive of.
    fn bytes(&self, comm: &Comm, op: Op) -> u64 {
        comm.bytes(op, self.count, element_size(self.datatype.into()))
    }
}

impl Callback<'_> {
    fn base(&self) -> &Base {
        &self.recording.base
    }

    #[inline(always)]
    fn number(&self, what: Described, datatype: u8) -> Numbered {
        self.comm.number(self.base(), what.op, datatype, what.bytes(self.comm, what.op), what.peer())
    }
}

impl Calls {
    pub fn expect(&mut self, version: u8, expected: Expected, launch: u32) {
        if version >= abi::FIRST_WITH_CALLS {
            self.current = Some(expected);
        } else {
            self.expectations.add(expected, launch, os::thread_key());
        }
    }

    pub fn returned(&mut self, failed: Option<&Call>) {
        self.current = None;
        if let Some(call) = failed {
            self.expectations.withdraw(call);
        }
    }

    pub fn begin_group(&mut self) {
        self.broadcast_root = None;
    }

    /// The communicator's channel events are wrong from now on. See [`Switch`].
    fn leave_step(&mut self, callback: &Callback) {
        if !self.out_of_step && callback.mask.has_channels {
            let base = callback.base();
            let is_polled = callback.mask.version >= abi::FIRST_WITH_LAUNCHES && base.settings.timing.polling.is_on();
            callback.switch.out_of_step(base, is_polled);
        }
        self.out_of_step = true;
    }

    fn wish(&self, callback: &Callback, events: EventMask, captured: bool) -> Wish {
        let timed = events.has(CCLSCOPE_EVENTS_COLLECTIVE) && callback.base().control.is_window_open();
        let channels = timed && callback.mask.is_on() && !self.out_of_step && callback.is_alone;
        Wish { recorded: events.0 != 0, timed, channels, net: events.has(CCLSCOPE_EVENTS_NET) && !captured, captured }
    }

    /// The library has been called.
    #[inline(always)]
    pub fn call(&mut self, callback: &Callback, api_call: ApiCall) -> Handle {
        if let Some(expected) = self.current {
            return self.handle_for(expected.call, expected.wish, false);
        }
        let captured = api_call.captured;
        let Some(what) = api_call.what else {
            self.saw_new_call(callback, captured);
            // Only with the bit does a graph report every replay, and no launch that never happened.
            let wish = Wish { recorded: !captured || callback.mask.is_on(), captured, ..Wish::default() };
            return Handle::Call { op: None, seq: stream_as_seq(api_call.stream), wish, ends_span: false };
        };
        let Numbered { call, events } = callback.number(what, what.datatype);
        let has_span = events.has(CCLSCOPE_EVENTS_CALL);
        if has_span {
            let stream = callback.comm.device.stream(api_call.stream);
            waits::record_call(callback.base(), CallEvent::Begin(call), Some(stream));
        }
        let wish = self.wish(callback, events, captured);
        if captured {
            callback.base().describe(Meta::Captured(Captured {
                call,
                stamps: None,
                tasks: wish.channels,
                engine: None,
            }));
        }
        if callback.mask.version >= abi::FIRST_WITH_FUSED_BROADCASTS
            && what.op.is(CCLSCOPE_OP_BROADCAST)
            && self.broadcast_root.replace(what.peer).is_some_and(|root| root != what.peer)
        {
            self.leave_step(callback);
        }
        self.saw_new_call(callback, captured);
        self.handle_for(call, wish, has_span)
    }

    #[inline(always)]
    fn handle_for(&mut self, call: Call, wish: Wish, ends_span: bool) -> Handle {
        let mut seq = call.seq;
        if wish.captured {
            seq = self.in_graphs.len() as u64;
            self.in_graphs.push(GraphCall { call, replays: 0 });
        }
        Handle::Call { op: Some(call.op), seq, wish, ends_span }
    }

    /// The interposers have not seen this call.
    fn saw_new_call(&mut self, callback: &Callback, captured: bool) {
        self.latest_was_captured = captured;
        if !captured {
            return;
        }
        callback.switch.captured(callback.mask);
        if !callback.mask.has_channels {
            let text = "the replays of graphs are not recorded: that needs cclscope to be preloaded, and the library \
                        to be linked dynamically";
            callback.base().warn("graph and plugin alone", text);
        } else if !callback.mask.is_on() {
            comm::warn_of_untimed_graph(callback.base());
        }
    }

    /// The library has launched a task, or a graph has replayed one.
    #[inline(always)]
    pub fn task(&mut self, callback: &Callback, task: &abi::Task, parent: Handle) -> Handle {
        let base = callback.base();
        // The library counts a work as if it were of the kind that was planned last.
        if callback.is_alone && matches!(parent, Handle::Call { wish, .. } if wish.captured != self.latest_was_captured)
        {
            self.leave_step(callback);
        }
        let Some(origin) = self.origin_of(callback, task, parent) else { return Handle::None };
        let TaskOrigin { call, wish, replay, .. } = origin;
        if replay == Some(0) {
            base.describe(Meta::Captured(Captured { call, stamps: None, tasks: false, engine: Some(task.engine) }));
        }
        // A transfer to the rank itself is no work of the proxy's count, and has no events of its channels.
        let is_to_itself = task.what.op.is_p2p() && task.what.peer() == Some(callback.comm.meta.rank);
        let has_channels = wish.channels && !self.out_of_step && !is_to_itself && task.engine != Engine::CopyEngine;
        let tag = self.record_task(callback, task, &origin, has_channels);
        if callback.is_alone && replay.is_none() && !wish.captured && callback.comm.is_timed(base, &call) {
            if task.engine == Engine::CopyEngine {
                return self.begin_copy(callback, &origin, task.stream);
            }
            // Once a communicator has a graph, another thread reports its tasks, and nothing says of which launch.
            if let Some(launch) = self.polled_launch.filter(|launch| launch.thread == os::thread_key()) {
                base.record_stock(StockEvent::Polled(Stamped { call, tag: launch.tag, shared: false }));
            }
        }
        if callback.is_alone && is_to_itself {
            self.leave_step(callback);
        }
        let op = Some(call.op).filter(|_| wish.net && call.seq <= u32::MAX.into());
        if op.is_none() && tag == NO_TAG { Handle::None } else { Handle::Task { op, seq: call.seq as u32, tag } }
    }

    /// None if the task's call is not recorded.
    #[inline(always)]
    fn origin_of(&mut self, callback: &Callback, task: &abi::Task, parent: Handle) -> Option<TaskOrigin> {
        let what = task.what;
        match parent {
            Handle::Call { op: Some(_), seq: index, wish, .. } if wish.captured => {
                let in_graph = self.in_graphs.get_mut(index as usize)?;
                let replay = Some(in_graph.replays);
                in_graph.replays = in_graph.replays.wrapping_add(1);
                Some(TaskOrigin { call: in_graph.call, wish, stands_for_call: self.out_of_step, replay, stream: None })
            }
            Handle::Call { op: Some(op), seq, wish, .. } => {
                let peer = what.peer().filter(|_| op == what.op);
                let bytes = what.bytes(callback.comm, op);
                let call = Call { comm: callback.context.comm, op, datatype: what.type_in_task(), seq, bytes, peer };
                Some(TaskOrigin { call, wish, stands_for_call: false, replay: None, stream: None })
            }
            Handle::Call { op: None, wish: Wish { recorded: false, .. }, .. } => None,
            _ if callback.is_alone || matches!(parent, Handle::Call { .. }) => {
                let Numbered { call, events } = callback.number(what, what.type_in_task());
                let wish = self.wish(callback, events, false);
                let stream = if let Handle::Call { seq, .. } = parent { stream_in_seq(seq) } else { None };
                Some(TaskOrigin { call, wish, stands_for_call: events.has(CCLSCOPE_EVENTS_CALL), replay: None, stream })
            }
            _ => {
                let bytes = what.bytes(callback.comm, what.op);
                let signature = Signature { op: what.op, bytes, peer: what.peer(), buffers: task.buffers };
                let Expected { call, wish, .. } = self.expectations.take(signature, os::thread_key())?;
                Some(TaskOrigin {
                    call,
                    wish,
                    stands_for_call: false,
                    replay: wish.captured.then_some(0),
                    stream: None,
                })
            }
        }
    }

    /// Records the task if it says anything new. Returns the tag for its channels' events.
    #[inline(always)]
    fn record_task(&mut self, callback: &Callback, task: &abi::Task, origin: &TaskOrigin, has_channels: bool) -> u32 {
        let TaskOrigin { call, wish, stands_for_call, replay, stream } = *origin;
        let is_p2p = task.what.op.is_p2p();
        let is_wanted = match replay {
            Some(_) => wish.channels && callback.base().control.is_on(),
            None => wish.recorded && (stands_for_call || has_channels || !is_p2p),
        };
        if !is_wanted {
            return NO_TAG;
        }
        let tag = if has_channels { self.next_tag() } else { NO_TAG };
        let launch = if let Handle::Group { launch, .. } = Handle::decode(task.group) { launch } else { tag };
        let peer = task.what.peer().filter(|_| is_p2p);
        let task =
            Task { call, stands_for_call, replay, engine: task.engine, peer, launch, tag, channels: task.channels };
        match stream.filter(|_| stands_for_call) {
            Some(stream) => {
                waits::record_call(callback.base(), CallEvent::Task(task), Some(callback.comm.device.stream(stream)))
            }
            None => callback.base().record_stock(StockEvent::Task(task)),
        }
        tag
    }

    fn next_tag(&mut self) -> u32 {
        self.last_tag = self.last_tag % ((1 << TAG_BITS) - 1) + 1;
        self.last_tag
    }

    /// A collective on the copy engines has no kernel, so its task is what gets timed.
    fn begin_copy(&mut self, callback: &Callback, origin: &TaskOrigin, stream: usize) -> Handle {
        let occasion = Occasion::outside_graphs(origin.wish.timed);
        self.launching = Timer::new(callback.base(), &callback.comm.device, stream, occasion);
        if let Some(timer) = &mut self.launching {
            timer.announce(callback.base(), origin.call, false);
            timer.begin(callback.recording);
        }
        Handle::Launch(callback.context)
    }

    /// The library is about to launch a kernel. It gets only polled events: stamps would have to be announced first,
    /// and its tasks aren't known yet.
    pub fn begin_launch(&mut self, callback: &Callback, stream: usize) -> Handle {
        self.polled_launch = None;
        let base = callback.base();
        let device = &callback.comm.device;
        let is_wanted = callback.is_alone && base.control.is_on() && base.wants(CCLSCOPE_EVENTS_COLLECTIVE);
        if !is_wanted || device.gpu.is_capturing(stream) {
            return Handle::None;
        }
        let Some(mut timer) = Timer::new(base, device, stream, Occasion::BetweenWindows) else { return Handle::None };
        timer.begin(callback.recording);
        self.polled_launch = timer.polled_tag().map(|tag| PolledLaunch { tag, thread: os::thread_key() });
        self.launching = Some(timer);
        Handle::Launch(callback.context)
    }

    pub fn end_launch(&mut self, recording: &Recording) {
        if let Some(timer) = self.launching.take() {
            timer.end(recording);
        }
    }
}
