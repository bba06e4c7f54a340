//! The calls of a library that has no probes and doesn't call NCCL, as hooks around its Python classes tell of them. They
//! are numbered and timed as the interposers do it for NCCL.

use super::comm::{Comm, Numbered};
use super::recording::Recording;
use super::timer::{Occasion, Timer};
use super::waits;
use crate::Result;
use crate::base::Base;
use crate::base::host_queue::CallEvent;
use cclscope_capture::hooked::{Outcome, Returned, Tokens};
use cclscope_capture::stock::Captured;
use cclscope_capture::{self as capture, Backend, Call, EventMask, ExtraEvent, HostEvent, Meta, Op, abi};
use std::cell::Cell;
use std::sync::Arc;

/// What the hook knows before the call.
pub struct Request {
    pub op: Op,
    pub datatype: u8,
    pub bytes: u64,
    pub stream: usize,
    /// The call's kernels run on `stream`, or `stream` waits for them.
    pub is_timed: bool,
}

/// What it knows afterwards.
pub struct Reply {
    pub outcome: abi::cclscope_outcome,
    pub bytes: u64,
    pub tokens: Option<Tokens>,
}

struct OpenCall {
    pid: u32,
    comm: Arc<Comm>,
    call: Call,
    events: EventMask,
    is_captured: bool,
    timer: Option<Timer>,
}

thread_local! {
    static OPEN_CALL: Cell<Option<OpenCall>> = const { Cell::new(None) };
    static HAS_CALLED_ANOTHER: Cell<bool> = const { Cell::new(false) };
}

/// The thread calls a collective library that records its own operations on the GPU.
#[inline(always)]
pub fn note_other_call() {
    HAS_CALLED_ANOTHER.set(true);
}

/// Returns the communicator's handle. It is never closed, since its owner is finalised by the garbage collector, at any
/// moment and on any thread.
pub fn open(recording: &'static Recording, meta: capture::Comm, backend: Backend, ordinal: u32) -> Result<u32> {
    let base = &recording.base;
    let device = match recording.devices.optional(base, backend, Some(ordinal)) {
        Some(device) => device,
        None => recording.devices.absent(base, backend, ordinal)?,
    };
    recording.prepare_timers(&device)?;
    recording.start_using(&device);
    Ok(recording.open_comm(meta, device, &mut [])?.meta.handle)
}

pub fn begin(recording: &Recording, comm: Arc<Comm>, request: Request) {
    let base = &recording.base;
    let Request { op, datatype, bytes, stream, is_timed } = request;
    let Numbered { call, events } = comm.number(base, op, datatype, bytes, None);
    if events.has(abi::CCLSCOPE_EVENTS_CALL) {
        waits::record_call(base, CallEvent::Begin(call), is_timed.then(|| comm.device.stream(stream)));
    }
    let is_captured = comm.device.gpu.is_capturing(stream);
    let occasion = if is_captured {
        comm.times_graphs(base).then_some(Occasion::InGraph)
    } else {
        events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE).then(|| Occasion::outside_graphs(base.control.is_window_open()))
    };
    let mut timer = occasion.filter(|_| is_timed).and_then(|occasion| Timer::new(base, &comm.device, stream, occasion));
    if let Some(timer) = &mut timer {
        if !is_captured {
            timer.announce(base, call, false);
        }
        timer.begin(recording);
    }
    HAS_CALLED_ANOTHER.set(false);
    let open = OpenCall { pid: base.pid, comm, call, events, is_captured, timer };
    let _ = OPEN_CALL.try_with(|cell| cell.set(Some(open)));
}

pub fn end(recording: &Recording, reply: Reply) {
    let base = &recording.base;
    let Some(mut open) = OPEN_CALL.try_with(Cell::take).ok().flatten().filter(|open| open.pid == base.pid) else {
        return;
    };
    let outcome = if HAS_CALLED_ANOTHER.get() {
        Outcome::PassedOn
    } else if reply.outcome == abi::CCLSCOPE_OUTCOME_REFUSED {
        Outcome::Refused
    } else {
        Outcome::Launched
    };
    open.call.bytes = reply.bytes;
    let stamp_tag = open.timer.as_ref().and_then(Timer::stamp_tag);
    match open.timer.take() {
        Some(timer) if outcome != Outcome::Launched => timer.abandon(base),
        Some(timer) if reply.outcome != abi::CCLSCOPE_OUTCOME_TIMED_OUT => timer.end_later(recording),
        _ => {}
    }
    open.finish(base, stamp_tag, outcome, reply.tokens);
}

impl OpenCall {
    fn finish(self, base: &Base, stamp_tag: Option<u32>, outcome: Outcome, tokens: Option<Tokens>) {
        let OpenCall { comm, call, events, is_captured, .. } = self;
        if outcome != Outcome::Launched {
            comm.give_back(&call);
        } else if is_captured {
            let stamps = stamp_tag.map(|tag| (tag, false));
            base.describe(Meta::Captured(Captured { call, stamps, tasks: false, engine: None }));
        }
        if events.has(abi::CCLSCOPE_EVENTS_CALL | abi::CCLSCOPE_EVENTS_COLLECTIVE) {
            base.record(HostEvent::Extra(ExtraEvent::Returned(Returned { call, outcome, tokens })));
        }
    }
}
