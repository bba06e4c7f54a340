//! The events of the library's proxy thread: network operations, their steps, and the works of channels. Their
//! callbacks need nothing but their handles, and take no lock.
//!
//! What records is kept out of line, so that a callback that has nothing to record is a few instructions.

use super::abi;
use super::handle::{ChannelWork, Handle};
use crate::base::Base;
use cclscope_capture::stock::{ChannelEdge, ProxyOp, StepSizes, StockEvent};
use cclscope_capture::{CommRank, Ticks};
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

#[derive(Clone, Copy, PartialEq)]
pub enum Boundary {
    Begin,
    End,
}

/// Unique in the process until 2^32 were given out. Threads take them in blocks, so that they share no counter.
pub fn next_id() -> u32 {
    const BLOCK: u32 = 1 << 12;
    static NEXT_BLOCK: AtomicU32 = AtomicU32::new(0);
    thread_local!(static NEXT: Cell<u32> = const { Cell::new(0) });
    NEXT.with(|next| {
        let id = if next.get() % BLOCK == 0 { NEXT_BLOCK.fetch_add(BLOCK, Ordering::Relaxed) } else { next.get() };
        next.set(id.wrapping_add(1));
        id
    })
}

#[inline(never)]
pub fn record_step(base: &Base, id: u32, boundary: Boundary, bytes: u64) {
    base.record_stock(StockEvent::ProxyStep { id, is_end: boundary == Boundary::End, bytes });
}

#[inline(never)]
pub fn record_channel(base: &Base, work: ChannelWork, boundary: Boundary, ticks: Option<Ticks>) {
    let ChannelWork { comm, channel, tag } = work;
    base.record_stock(StockEvent::Channel(ChannelEdge {
        comm,
        tag,
        channel,
        is_end: boundary == Boundary::End,
        ticks,
    }));
}

/// `task` is the handle of its parent.
#[inline(never)]
pub fn begin_operation(base: &Base, version: u8, comm: u32, task: u64, proxy: abi::ProxyOp) -> Handle {
    let Handle::Task { op: Some(op), seq, .. } = Handle::decode(task) else { return Handle::None };
    let operation = ProxyOp {
        id: next_id(),
        pid: proxy.pid,
        comm,
        op,
        seq,
        channel: proxy.channel,
        peer: CommRank(proxy.peer as u32),
        is_send: proxy.is_send != 0,
        steps: proxy.steps as u32,
        sizes: match version {
            1 => StepSizes::LateTotal,
            2 | 3 => StepSizes::Total,
            _ => StepSizes::Own,
        },
    };
    base.record_stock(StockEvent::ProxyBegin(operation));
    Handle::ProxyOp { id: operation.id, is_send: operation.is_send }
}

/// An event has come to a new state. `value` gives the first of the state's arguments.
#[inline(always)]
pub fn change_state(base: &Base, version: u8, handle: u64, state: u32, value: impl FnOnce() -> u64) {
    if !base.is_recording() {
        return;
    }
    if version < abi::FIRST_WITH_STEP_SIZES {
        let Handle::ProxyOp { id, .. } = Handle::decode(handle) else { return };
        if let abi::OP_SEND_POSTED..=abi::OP_RECV_DONE = state {
            let is_done = matches!(state, abi::OP_SEND_DONE | abi::OP_RECV_DONE);
            record_step(base, id, if is_done { Boundary::End } else { Boundary::Begin }, value());
        } else if state == abi::OP_SEND_WAITING {
            base.record_stock(StockEvent::ProxyTotal { id, bytes: value() });
        }
    } else if state == abi::KERNEL_CHANNEL_END {
        if let Handle::Channel(work) = Handle::decode(handle) {
            record_channel(base, work, Boundary::End, Some(Ticks(value())));
        }
    } else if let Handle::ProxyStep { id, .. } = Handle::decode(handle)
        && let abi::STEP_SEND_POSTED..=abi::STEP_RECV_DONE = state
    {
        record_step(base, id, if state == abi::STEP_RECV_DONE { Boundary::End } else { Boundary::Begin }, value());
    }
}
