//! One call of a collective, a send or a receive: its number, how it is timed, and what the plugin is to make of it.

use crate::base::Base;
use crate::base::host_queue::CallEvent;
use crate::front::plugin::{Expected, Link, Wish};
use crate::front::runtime::Runtime;
use crate::front::watchlist::{Status, Watched, has_failed};
use crate::record::comm::{Comm, Numbered, element_size, rank_of};
use crate::record::timer::{Occasion, Timer};
use crate::record::waits;
use cclscope_capture::stock::Captured;
use cclscope_capture::{Call, EventMask, Meta, Op, abi};
use std::sync::atomic::Ordering;

/// The first release that may run a group's broadcasts as one work.
const FIRST_WITH_FUSED_BROADCASTS: i32 = 22900;

/// The job's arguments.
pub struct Request {
    pub op: abi::cclscope_op,
    /// What it reads, and what it writes.
    pub buffers: [usize; 2],
    pub count: Count,
    pub datatype: u32,
    /// Or the root. Negative if there is neither.
    pub peer: i32,
    pub comm: usize,
    pub stream: usize,
}

pub enum Count {
    Same(usize),
    /// One for each rank.
    ToEach(*const usize),
}

/// The launch that a call will be part of.
#[derive(Clone, Copy)]
pub struct Circumstances {
    pub in_window: bool,
    pub in_group: bool,
}

/// A call that has been numbered.
#[derive(Clone, Copy)]
pub struct Admitted {
    pub call: Call,
    pub stream: usize,
    pub events: EventMask,
    /// None if it is not to be timed, or has its timer.
    occasion: Option<Occasion>,
    captured: bool,
    /// As [`Captured::stamps`].
    stamps: Option<(u32, bool)>,
}

impl Request {
    #[inline(always)]
    fn bytes(&self, comm: &Comm) -> u64 {
        let size = element_size(self.datatype);
        match self.count {
            Count::Same(count) => comm.bytes(Op(self.op as u8), count as u64, size),
            Count::ToEach(counts) if counts.is_null() => 0,
            Count::ToEach(counts) => {
                // SAFETY: the library is about to read as many.
                let counts = unsafe { std::slice::from_raw_parts(counts, comm.meta.size as usize) };
                counts.iter().map(|&count| (count as u64).saturating_mul(size.into())).fold(0, u64::saturating_add)
            }
        }
    }
}

impl Admitted {
    /// Numbers and records a call, and tells the plugin what to make of it.
    #[inline(always)]
    pub fn new(runtime: &Runtime, watched: &Watched, request: &Request, circumstances: Circumstances) -> Admitted {
        let base = runtime.base();
        let comm = &watched.comm;
        let Numbered { call, events } =
            comm.number(base, Op(request.op as u8), request.datatype as u8, request.bytes(comm), rank_of(request.peer));
        if events.has(abi::CCLSCOPE_EVENTS_CALL) {
            waits::record_call(base, CallEvent::Begin(call), Some(comm.device.stream(request.stream)));
        }
        let captured = comm.device.gpu.is_capturing(request.stream);
        let occasion = if captured {
            enter_graph(runtime, watched).then_some(Occasion::InGraph)
        } else {
            events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE).then_some(Occasion::outside_graphs(circumstances.in_window))
        };
        let admitted = Admitted { call, stream: request.stream, events, occasion, captured, stamps: None };
        if let Some(link) = &watched.plugin {
            let wish = admitted.steer_plugin(runtime, watched, link, circumstances);
            runtime.plugin.expect(link, Expected { call, wish, buffers: request.buffers });
        }
        admitted
    }

    /// Turns the channel events on or off for this call, and returns what the plugin is to record of it.
    #[inline(always)]
    fn steer_plugin(&self, runtime: &Runtime, watched: &Watched, link: &Link, circumstances: Circumstances) -> Wish {
        let Circumstances { in_window, in_group } = circumstances;
        let switch = &runtime.plugin.switch;
        let timed = self.occasion.is_some_and(|occasion| occasion != Occasion::BetweenWindows);
        // The halves of a send and a receive that run together must agree, so a group isn't sampled.
        let wanted = in_window
            && (timed || in_group)
            && watched.in_step.load(Ordering::Relaxed)
            && switch.is_safe(runtime.base(), in_group || self.is_to_itself(watched));
        let has_bit = switch.steer(link.mask, wanted);
        Wish {
            recorded: self.events.0 != 0,
            timed,
            channels: has_bit && wanted && timed,
            net: self.events.has(abi::CCLSCOPE_EVENTS_NET) && !self.captured,
            captured: self.captured,
        }
    }

    fn is_to_itself(&self, watched: &Watched) -> bool {
        match self.call.op.0.into() {
            abi::CCLSCOPE_OP_SEND => self.call.peer == Some(watched.comm.meta.rank),
            abi::CCLSCOPE_OP_GATHER | abi::CCLSCOPE_OP_SCATTER | abi::CCLSCOPE_OP_ALL_TO_ALL => true,
            _ => false,
        }
    }

    /// The library drops an empty collective, but an uneven all-to-all may still receive.
    pub fn launches_anything(&self) -> bool {
        let Call { op, bytes, .. } = self.call;
        bytes > 0 || op.is_p2p() || op.is(abi::CCLSCOPE_OP_ALL_TO_ALL) || self.captured
    }

    /// One rank's collective is a copy, which doesn't wait for the group's end.
    pub fn is_launched_alone(&self, watched: &Watched, in_group: bool) -> bool {
        !in_group || (watched.comm.meta.size == 1 && !self.call.op.is_p2p())
    }

    #[inline(always)]
    pub fn new_timer(&self, base: &Base, watched: &Watched) -> Option<Timer> {
        Timer::new(base, &watched.comm.device, self.stream, self.occasion?)
    }

    /// Puts the call into the launch that the timer is about to go around. `shared` if other calls are in it.
    #[inline(always)]
    pub fn join(&mut self, base: &Base, timer: &Timer, shared: bool) {
        match self.occasion.take() {
            Some(Occasion::InGraph) => self.stamps = timer.stamp_tag().map(|tag| (tag, shared)),
            Some(_) => timer.announce(base, self.call, shared),
            None => {}
        }
    }

    #[inline(always)]
    pub fn was_launched(&self, runtime: &Runtime, watched: &Watched, status: Status, broadcasts: &mut Broadcasts) {
        if self.captured && !has_failed(status) {
            let captured = Captured { call: self.call, stamps: self.stamps, tasks: false, engine: None };
            runtime.base().describe(Meta::Captured(captured));
        }
        if let Some(link) = &watched.plugin {
            if link.mask.has_channels
                && (self.is_to_itself(watched) || broadcasts.fuses(watched.library.description().version, &self.call))
            {
                leave_step(runtime, watched);
            }
            link.launched();
        }
    }
}

/// The first broadcast of each communicator in a group.
#[derive(Default)]
pub struct Broadcasts(Vec<Call>);

impl Broadcasts {
    /// Whether this release may run the call as one work with an earlier broadcast of its communicator.
    fn fuses(&mut self, version: i32, call: &Call) -> bool {
        if !call.op.is(abi::CCLSCOPE_OP_BROADCAST) || version < FIRST_WITH_FUSED_BROADCASTS {
            return false;
        }
        match self.0.iter().find(|first| first.comm == call.comm) {
            Some(first) => first.peer != call.peer,
            None => {
                self.0.push(*call);
                false
            }
        }
    }
}

/// The communicator's channel events are wrong from now on. See `plugin::Switch`.
fn leave_step(runtime: &Runtime, watched: &Watched) {
    let has_channels = watched.plugin.as_ref().is_some_and(|link| link.mask.has_channels);
    if has_channels && watched.in_step.swap(false, Ordering::Relaxed) {
        let has_other_times = runtime.base().settings.timing.polling.is_on() || watched.comm.device.kernels.stamps;
        runtime.plugin.switch.out_of_step(runtime.base(), has_other_times);
    }
}

/// Returns whether a call that goes into a graph is timed.
fn enter_graph(runtime: &Runtime, watched: &Watched) -> bool {
    leave_step(runtime, watched);
    watched.comm.times_graphs(runtime.base())
}

#[cfg(test)]
mod tests {
    use super::*;
    use cclscope_capture::CommRank;

    #[test]
    fn only_broadcasts_from_different_roots_on_one_communicator_are_fused() {
        let op = Op(abi::CCLSCOPE_OP_BROADCAST as u8);
        let calls = [(1, 0), (2, 1), (1, 0), (1, 1)].map(|(comm, root)| Call {
            comm,
            op,
            datatype: 0,
            seq: 0,
            bytes: 8,
            peer: Some(CommRank(root)),
        });
        let mut broadcasts = Broadcasts::default();
        assert_eq!(calls.map(|call| broadcasts.fuses(22900, &call)), [false, false, false, true]);
        assert!(!broadcasts.fuses(22809, &calls[3]));
    }
}
