//! The plugin's state for one communicator, which ties the library's tasks to calls.
//!
//! Whoever sees a call first numbers it: the interposers, else the plugin's event for the call (from version 5), else
//! its task.

use super::abi::{self, Described};
use super::handle::{Handle, TAG_BITS, Wish};
use super::switch;
use crate::comm::{Comm, element_size};
use crate::device::Device;
use crate::library::Description;
use crate::runtime::Runtime;
use crate::timer::{Occasion, Timer};
use crate::{Result, host_queue, os};
use cclscope_capture::abi::{
    CCLSCOPE_EVENTS_CALL, CCLSCOPE_EVENTS_COLLECTIVE, CCLSCOPE_EVENTS_NET, CCLSCOPE_OP_ALL_GATHER,
    CCLSCOPE_OP_BROADCAST,
};
use cclscope_capture::stock::{Captured, Engine, Stamped, StockEvent, Task};
use cclscope_capture::{self as capture, Call, CommId, CommRank, EventMask, HostEvent, Meta, Op};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;

/// Calls that the library never reports would pile up.
const MOST_EXPECTED: usize = 1 << 14;

#[derive(Clone, Copy)]
pub struct Identity {
    pub hash: u64,
    pub rank: u32,
    /// 0 if the library doesn't say.
    pub size: u32,
}

/// Who records the communicator's calls.
#[derive(Default)]
pub enum Owner {
    #[default]
    Undecided,
    Probes,
    Interposers(Arc<Comm>),
    Plugin(Arc<Comm>),
}

/// A call that the interposers are making.
#[derive(Clone, Copy)]
pub struct Expected {
    pub call: Call,
    pub wish: Wish,
    pub buffers: [usize; 2],
}

pub struct Context {
    /// That of its communicator.
    pub handle: u32,
    pub version: u8,
    /// Where the library keeps it, which is inside the communicator.
    pub address: usize,
    pub mask: &'static AtomicI32,
    pub identity: Option<Identity>,
    pub has_channels: bool,
    pub library: Description,
    /// None without a driver.
    pub device: Option<Arc<Device>>,
    pub owner: Owner,
    pub calls: Calls,
}

#[derive(Default)]
pub struct Calls {
    /// From version 5: the one that the library is about to report, if it goes into a graph.
    current: Option<Expected>,
    /// Before: those whose tasks have yet to come, each with the number of its launch.
    expected: VecDeque<(Expected, u32)>,
    /// The latest launch, and the thread that makes it.
    latest: (u32, usize),
    /// Those that went into graphs, with how often they have been reported.
    captured: Vec<(Call, u32)>,
    latest_was_captured: bool,
    /// In the thread's group.
    broadcast_root: Option<i32>,
    out_of_step: bool,
    last_tag: u32,
    /// Where the plugin is alone: the timer of the launch that is being made.
    launching: Option<Timer>,
    /// The tag of the latest kernel's polled events, and the thread that launched it. That thread reports its tasks next.
    polled_launch: Option<(u32, usize)>,
}

impl Described {
    fn peer(&self) -> Option<CommRank> {
        u32::try_from(self.peer).ok().filter(|_| self.op.has_peer()).map(CommRank)
    }

    /// In a task, these count bytes, whatever the call's type was.
    fn type_in_task(&self) -> u8 {
        if self.op.is(CCLSCOPE_OP_ALL_GATHER) || self.op.is(CCLSCOPE_OP_BROADCAST) { u8::MAX } else { self.datatype }
    }

    /// The size of a call of `op` that this is, or is a send or a receive of.
    fn bytes(&self, comm: &Comm, op: Op) -> u64 {
        comm.bytes(op, self.count, element_size(self.datatype.into()))
    }
}

impl Calls {
    pub fn expect(&mut self, version: u8, expected: Expected, launch: u32) {
        if version >= 5 {
            self.current = Some(expected);
            return;
        }
        self.latest = (launch, os::thread_key());
        let Expected { call, wish, .. } = expected;
        // A task tells nothing more about a send or a receive, and a group may have thousands.
        if wish.recorded && (!call.op.is_p2p() || wish.channels || wish.net) {
            if self.expected.len() >= MOST_EXPECTED {
                self.expected.pop_front();
            }
            self.expected.push_back((expected, launch));
        }
    }

    pub fn returned(&mut self, failed: Option<&Call>) {
        self.current = None;
        self.expected.pop_back_if(|(expected, _)| Some(&expected.call) == failed);
    }

    /// Tasks come in order of their launches, but sorted within one, and with no link to their calls.
    fn find(&mut self, comm: &Comm, task: &abi::Task) -> Option<Expected> {
        let (op, (latest, launcher)) = (task.what.op, self.latest);
        // On the launching thread it is of the latest launch. On another it may also be a graph's replay.
        let is_prompt = launcher == os::thread_key();
        let (bytes, peer) = (task.what.bytes(comm, op), task.what.peer());
        let is_its = |(Expected { call, buffers, .. }, launch): &(Expected, u32)| {
            *buffers == task.buffers
                && (call.op, call.bytes, call.peer) == (op, bytes, peer)
                && (!is_prompt || *launch == latest)
        };
        let plain = self.expected.iter().position(|entry| is_its(entry) && !entry.0.wish.captured);
        let (found, launch) = self.expected.remove(plain.or_else(|| self.expected.iter().position(is_its))?)?;
        // A graph runs at any time. Otherwise earlier launches are over.
        while plain.is_some() && self.expected.pop_front_if(|(_, earlier)| *earlier != launch).is_some() {}
        Some(found)
    }

    fn leave_step(&mut self, runtime: &Runtime, has_channels: bool, version: u8) {
        if !std::mem::replace(&mut self.out_of_step, true) && has_channels {
            let is_polled = version >= super::FIRST_ABI_WITH_LAUNCHES && runtime.settings.timing.polling.is_on();
            runtime.plugin.switch.out_of_step(runtime, is_polled);
        }
    }
}

impl Context {
    /// An event has come, so if nobody has claimed the communicator by now, nobody will.
    #[cold]
    fn decide(&mut self, runtime: &Runtime, member: Option<(u64, u32)>) {
        if let Err(cause) = self.claim(runtime, member) {
            runtime.stop(cause);
        }
    }

    fn claim(&mut self, runtime: &Runtime, member: Option<(u64, u32)>) -> Result<()> {
        let named = member.map(|(hash, rank)| Identity { hash, rank, size: 0 });
        let Some(Identity { hash, rank, size }) = self.identity.or(named) else { return Ok(()) };
        let absent = || runtime.absent_device(self.library.backend, runtime.comms.ranks_of(CommId(hash)));
        let meta = capture::Comm {
            handle: self.handle,
            id: CommId(hash),
            rank: CommRank(rank),
            size,
            library: self.library.name.clone(),
            path: self.library.path.clone(),
            plugin: Some(self.version),
            ..Default::default()
        };
        let is_timed = self.has_channels || self.version >= super::FIRST_ABI_WITH_LAUNCHES;
        if !is_timed && self.device.is_some() && runtime.settings.events.has(CCLSCOPE_EVENTS_COLLECTIVE) {
            let text = "operations have no GPU times: before NCCL 2.28 those need cclscope to be preloaded, and the \
                        library to be linked dynamically";
            runtime.warn("plugin alone", text.to_owned());
        }
        self.owner =
            Owner::Plugin(runtime.comms.open(runtime, meta, self.device.clone().map_or_else(absent, Ok)?, &mut [])?);
        Ok(())
    }

    fn wish(&self, runtime: &Runtime, events: EventMask, captured: bool) -> Wish {
        let timed = events.has(CCLSCOPE_EVENTS_COLLECTIVE) && runtime.control.is_window_open();
        let channels =
            timed && switch::is_on(self.mask) && !self.calls.out_of_step && matches!(self.owner, Owner::Plugin(_));
        Wish { recorded: events.0 != 0, timed, channels, net: events.has(CCLSCOPE_EVENTS_NET) && !captured, captured }
    }

    pub fn begin_group(&mut self, runtime: &Runtime, slot: u16) -> Handle {
        if matches!(self.owner, Owner::Probes | Owner::Interposers(_)) {
            return Handle::None;
        }
        self.calls.broadcast_root = None;
        runtime.plugin.switch.hold(runtime);
        Handle::Group { slot, holds_switch: true, launch: 0 }
    }

    #[inline(always)]
    pub fn call(&mut self, runtime: &Runtime, (what, captured): (Option<Described>, bool)) -> Handle {
        if let Owner::Undecided = self.owner {
            self.decide(runtime, None);
        }
        let (Owner::Interposers(comm) | Owner::Plugin(comm)) = &self.owner else { return Handle::None };
        let (call, wish, ends_span) = match (self.calls.current, what) {
            (Some(expected), _) => (expected.call, expected.wish, false),
            (None, Some(what)) => {
                let (call, events) =
                    comm.number(runtime, what.op, what.datatype, what.bytes(comm, what.op), what.peer());
                if events.has(CCLSCOPE_EVENTS_CALL) {
                    host_queue::record(runtime, HostEvent::CallBegin(call));
                }
                let wish = self.wish(runtime, events, captured);
                if captured {
                    runtime.describe(Meta::Captured(Captured {
                        call,
                        stamps: None,
                        tasks: wish.channels,
                        engine: None,
                    }));
                }
                if self.version >= 6
                    && what.op.is(CCLSCOPE_OP_BROADCAST)
                    && self.calls.broadcast_root.replace(what.peer).is_some_and(|root| root != what.peer)
                {
                    self.calls.leave_step(runtime, self.has_channels, self.version);
                }
                self.saw_call(runtime, captured);
                (call, wish, events.has(CCLSCOPE_EVENTS_CALL))
            }
            (None, None) => {
                self.saw_call(runtime, captured);
                // Only with the bit does a graph report every replay, and no launch that never happened.
                let wish = Wish { recorded: !captured || switch::is_on(self.mask), captured, ..Wish::default() };
                return Handle::Call { op: None, seq: 0, wish, ends_span: false };
            }
        };
        if wish.captured {
            self.calls.captured.push((call, 0));
        }
        let seq = if wish.captured { self.calls.captured.len() as u64 - 1 } else { call.seq };
        Handle::Call { op: Some(call.op), seq, wish, ends_span }
    }

    /// One that the interposers have not.
    fn saw_call(&mut self, runtime: &Runtime, captured: bool) {
        self.calls.latest_was_captured = captured;
        if captured {
            runtime.plugin.switch.captured(switch::is_on(self.mask));
            if !self.has_channels {
                let text = "the replays of graphs are not recorded: that needs cclscope to be preloaded, and the library \
                            to be linked dynamically";
                runtime.warn("graph and plugin alone", text.to_owned());
            } else if !switch::is_on(self.mask) {
                runtime.warn_of_untimed_graph();
            }
        }
    }

    #[inline(always)]
    pub fn task(&mut self, runtime: &Runtime, slot: u16, task: &abi::Task, parent: Handle) -> Handle {
        if let Owner::Undecided = self.owner {
            self.decide(runtime, task.member);
        }
        let (Owner::Interposers(comm) | Owner::Plugin(comm)) = &self.owner else { return Handle::None };
        let (what, is_own) = (task.what, matches!(self.owner, Owner::Plugin(_)));
        if let (Handle::Call { wish, .. }, true) = (parent, is_own) {
            // The library counts a work as if it were of the kind that was planned last.
            if wish.captured != self.calls.latest_was_captured {
                self.calls.leave_step(runtime, self.has_channels, self.version);
            }
        }
        let (mut stands_for_call, mut replay) = (false, None);
        let (call, wish) = match parent {
            Handle::Call { op: Some(_), seq, wish, .. } if wish.captured => {
                let Some((call, reports)) = self.calls.captured.get_mut(seq as usize) else { return Handle::None };
                replay = Some(std::mem::replace(reports, reports.wrapping_add(1)));
                stands_for_call = self.calls.out_of_step;
                (*call, wish)
            }
            Handle::Call { op: Some(op), seq, wish, .. } => {
                let peer = what.peer().filter(|_| op == what.op);
                (
                    Call {
                        comm: self.handle,
                        op,
                        datatype: what.type_in_task(),
                        seq,
                        bytes: what.bytes(comm, op),
                        peer,
                    },
                    wish,
                )
            }
            Handle::Call { op: None, wish: Wish { recorded: false, .. }, .. } => return Handle::None,
            _ if is_own || matches!(parent, Handle::Call { .. }) => {
                let (call, events) =
                    comm.number(runtime, what.op, what.type_in_task(), what.bytes(comm, what.op), what.peer());
                stands_for_call = events.has(CCLSCOPE_EVENTS_CALL);
                (call, self.wish(runtime, events, false))
            }
            _ => {
                let Some(Expected { call, wish, .. }) = self.calls.find(comm, task) else { return Handle::None };
                replay = wish.captured.then_some(0);
                (call, wish)
            }
        };
        if replay == Some(0) {
            runtime.describe(Meta::Captured(Captured { call, stamps: None, tasks: false, engine: Some(task.engine) }));
        }
        // It is no work of the proxy's count, and has no events of its channels.
        let is_to_itself = what.op.is_p2p() && what.peer() == Some(comm.meta.rank);
        let has_channels =
            wish.channels && !self.calls.out_of_step && !is_to_itself && task.engine != Engine::CopyEngine;
        let is_wanted = match replay {
            Some(_) => wish.channels && runtime.control.is_on(),
            None => wish.recorded && (stands_for_call || has_channels || !what.op.is_p2p()),
        };
        let mut tag = 0;
        if is_wanted {
            if has_channels {
                self.calls.last_tag = self.calls.last_tag % ((1 << TAG_BITS) - 1) + 1;
                tag = self.calls.last_tag;
            }
            let launch = if let Handle::Group { launch, .. } = Handle::decode(task.group) { launch } else { tag };
            let (engine, peer, channels) = (task.engine, what.peer().filter(|_| what.op.is_p2p()), task.channels);
            host_queue::record_stock(
                runtime,
                StockEvent::Task(Task { call, stands_for_call, replay, engine, peer, launch, tag, channels }),
            );
        }
        let is_sampled = is_own && replay.is_none() && !wish.captured && comm.is_timed(runtime, &call);
        if is_sampled && task.engine == Engine::CopyEngine {
            let occasion = if wish.timed { Occasion::InWindow } else { Occasion::BetweenWindows };
            self.calls.launching = Timer::new(runtime, &comm.device, task.stream, occasion);
            if let Some(timer) = &mut self.calls.launching {
                timer.announce(runtime, call, false);
                timer.begin(runtime);
            }
            return Handle::Launch { slot, comm: self.handle };
        }
        // Once a communicator has a graph, another thread reports its tasks, and nothing says of which launch.
        if let Some((tag, _)) = self.calls.polled_launch.filter(|&(_, thread)| is_sampled && thread == os::thread_key())
        {
            host_queue::record_stock(runtime, StockEvent::Polled(Stamped { call, tag, shared: false }));
        }
        if is_own && is_to_itself {
            self.calls.leave_step(runtime, self.has_channels, self.version);
        }
        let op = Some(call.op).filter(|_| wish.net && call.seq <= u32::MAX.into());
        if op.is_none() && tag == 0 { Handle::None } else { Handle::Task { op, seq: call.seq as u32, tag } }
    }

    /// The library is about to launch a kernel. Stamps would have to be announced first, and its tasks aren't known yet.
    pub fn begin_launch(&mut self, runtime: &Runtime, slot: u16, stream: usize) -> Handle {
        self.calls.polled_launch = None;
        let Owner::Plugin(comm) = &self.owner else { return Handle::None };
        let is_wanted = runtime.control.is_on() && runtime.settings.events.has(CCLSCOPE_EVENTS_COLLECTIVE);
        if !is_wanted || comm.device.gpu.is_capturing(stream) {
            return Handle::None;
        }
        let Some(mut timer) = Timer::new(runtime, &comm.device, stream, Occasion::BetweenWindows) else {
            return Handle::None;
        };
        timer.begin(runtime);
        self.calls.polled_launch = timer.polled_tag().map(|tag| (tag, os::thread_key()));
        self.calls.launching = Some(timer);
        Handle::Launch { slot, comm: self.handle }
    }

    pub fn end_launch(&mut self, runtime: &Runtime) {
        if let Some(timer) = self.calls.launching.take() {
            timer.end(runtime);
        }
    }
}
