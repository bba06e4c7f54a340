//! The plugin's callbacks. Those of the proxy thread need nothing but their handles; the others lock their own
//! communicator's context. They may run inside a CUDA host callback, so only those of a launch call the driver.

use super::abi::{self, Event};
use super::context::Context;
use super::handle::Handle;
use super::switch;
use crate::host_queue;
use crate::runtime::Runtime;
use cclscope_capture::stock::{ChannelEdge, ProxyOp, StepSizes, StockEvent};
use cclscope_capture::{CommRank, HostEvent, Op, Ticks};
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

/// Unique in the process until 2^32 were given out. Threads take them in blocks, so that they share no counter.
fn next_id() -> u32 {
    const BLOCK: u32 = 1 << 12;
    static NEXT_BLOCK: AtomicU32 = AtomicU32::new(0);
    thread_local!(static NEXT: Cell<u32> = const { Cell::new(0) });
    NEXT.with(|next| {
        let id = if next.get() % BLOCK == 0 { NEXT_BLOCK.fetch_add(BLOCK, Ordering::Relaxed) } else { next.get() };
        next.set(id.wrapping_add(1));
        id
    })
}

/// Apart, so that a callback that has nothing to record is a few instructions.
#[inline(never)]
fn record_step(runtime: &Runtime, id: u32, is_end: bool, bytes: u64) {
    host_queue::record_stock(runtime, StockEvent::ProxyStep { id, is_end, bytes });
}

#[inline(never)]
fn record_channel(runtime: &Runtime, (comm, channel, tag): (u32, u8, u32), is_end: bool, ticks: Option<u64>) {
    host_queue::record_stock(
        runtime,
        StockEvent::Channel(ChannelEdge { comm, tag, channel, is_end, ticks: ticks.map(Ticks) }),
    );
}

#[inline(never)]
fn start_proxy_op(runtime: &Runtime, version: u8, (comm, op, seq): (u32, Op, u32), proxy: abi::ProxyOp) -> Handle {
    let (id, is_send) = (next_id(), proxy.is_send != 0);
    let sizes = match version {
        1 => StepSizes::LateTotal,
        2 | 3 => StepSizes::Total,
        _ => StepSizes::Own,
    };
    let (pid, channel, peer, steps) = (proxy.pid, proxy.channel, CommRank(proxy.peer as u32), proxy.steps as u32);
    host_queue::record_stock(
        runtime,
        StockEvent::ProxyBegin(ProxyOp { id, pid, comm, op, seq, channel, peer, is_send, steps, sizes }),
    );
    Handle::ProxyOp { id, is_send }
}

#[inline(never)]
fn start_in_context<const VERSION: u8>(runtime: &Runtime, slot: u16, comm: u32, event: Event<VERSION>) -> u64 {
    // Each arm encodes its own handle, which then never has to be copied through memory.
    let start = |context: &mut Context| match event.kind() {
        abi::GROUP_API => context.begin_group(runtime, slot).encode(),
        abi::COLL_API | abi::P2P_API => context.call(runtime, event.call()).encode(),
        abi::KERNEL_LAUNCH => context.begin_launch(runtime, slot, event.stream()).encode(),
        _ => context.task(runtime, slot, &event.task(), Handle::decode(event.parent())).encode(),
    };
    runtime.plugin.with_context(slot, Some(comm), start).unwrap_or(0)
}

#[inline(always)]
pub fn start<const VERSION: u8>(runtime: &Runtime, slot: u16, comm: u32, event: Event<VERSION>) -> u64 {
    let (kind, parent) = (event.kind(), event.parent());
    let handle = if kind == abi::GROUP {
        // Up to version 3, no task is reported unless this has a handle.
        Handle::Group { slot, holds_switch: false, launch: next_id() }
    } else if !runtime.is_recording() || (kind == abi::GROUP_API && !switch::is_used(runtime)) {
        Handle::None
    } else if matches!(kind, abi::COLL_API | abi::P2P_API)
        && let Some(calling) = super::CALLING.get().filter(|calling| calling.comm == comm)
    {
        return calling.handle;
    } else if kind == abi::PROXY_STEP {
        match Handle::decode(parent) {
            Handle::ProxyOp { id, is_send } if VERSION >= 4 => Handle::ProxyStep { id, is_send },
            _ => Handle::None,
        }
    } else if kind == abi::PROXY_OP {
        match Handle::decode(parent) {
            Handle::Task { op: Some(op), seq, .. } => {
                start_proxy_op(runtime, VERSION, (comm, op, seq), event.proxy_op())
            }
            _ => Handle::None,
        }
    } else if kind == abi::KERNEL_CHANNEL && VERSION >= 3 {
        let Handle::Task { tag: tag @ 1.., .. } = Handle::decode(parent) else { return 0 };
        let (channel, ticks) = event.channel();
        record_channel(runtime, (comm, channel, tag), false, ticks);
        Handle::Channel { comm, channel, tag }
    } else if matches!(
        kind,
        abi::COLL
            | abi::P2P
            | abi::GROUP_API
            | abi::COLL_API
            | abi::P2P_API
            | abi::KERNEL_LAUNCH
            | abi::COPY_ENGINE_COLL
    ) {
        return start_in_context(runtime, slot, comm, event);
    } else {
        Handle::None
    };
    handle.encode()
}

#[inline(never)]
fn stop_recorded(runtime: &Runtime, version: u8, handle: u64) {
    match Handle::decode(handle) {
        Handle::Call { ends_span: true, .. } => host_queue::record(runtime, HostEvent::CallEnd),
        Handle::ProxyStep { id, is_send: true } => record_step(runtime, id, true, 0),
        Handle::ProxyOp { id, .. } => host_queue::record_stock(runtime, StockEvent::ProxyEnd { id }),
        Handle::Channel { comm, channel, tag } if version < 4 => {
            record_channel(runtime, (comm, channel, tag), true, None)
        }
        Handle::Launch { slot, comm } => {
            _ = runtime.plugin.with_context(slot, Some(comm), |context| context.end_launch(runtime))
        }
        _ => {}
    }
}

#[inline(always)]
pub fn stop(runtime: &Runtime, version: u8, handle: u64) {
    if let Handle::Group { slot, holds_switch, .. } = Handle::decode(handle) {
        if holds_switch {
            runtime.plugin.switch.release(runtime);
        }
        // From version 5 a launch's group may end in another thread. It is all that is left once recording has stopped.
        if version >= 3 && (holds_switch || version < 5 || !runtime.is_recording()) {
            runtime.plugin.between_groups(runtime, slot);
        }
    } else if !matches!(Handle::decode(handle), Handle::Task { .. }) && runtime.is_recording() {
        stop_recorded(runtime, version, handle);
    }
}

#[inline(always)]
pub fn state(runtime: &Runtime, version: u8, handle: u64, state: u32, value: impl FnOnce() -> u64) {
    if !runtime.is_recording() {
        return;
    }
    if version < 4 {
        let Handle::ProxyOp { id, .. } = Handle::decode(handle) else { return };
        if let abi::OP_SEND_POSTED..=abi::OP_RECV_DONE = state {
            record_step(runtime, id, matches!(state, abi::OP_SEND_DONE | abi::OP_RECV_DONE), value());
        } else if state == abi::OP_SEND_WAITING {
            host_queue::record_stock(runtime, StockEvent::ProxyTotal { id, bytes: value() });
        }
    } else if state == abi::KERNEL_CHANNEL_END {
        if let Handle::Channel { comm, channel, tag } = Handle::decode(handle) {
            record_channel(runtime, (comm, channel, tag), true, Some(value()));
        }
    } else if let (Handle::ProxyStep { id, .. }, abi::STEP_SEND_POSTED..=abi::STEP_RECV_DONE) =
        (Handle::decode(handle), state)
    {
        record_step(runtime, id, state == abi::STEP_RECV_DONE, value());
    }
}
