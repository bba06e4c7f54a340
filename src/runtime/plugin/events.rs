//! The plugin's callbacks. Those of the proxy thread need nothing but their handles; the others lock their own
//! communicator's context. They may run inside a CUDA host callback, so only a copy-engine collective's calls the driver.

use super::abi::{self, Event};
use super::handle::Handle;
use crate::runtime::Runtime;
use crate::{Result, host_queue};
use cclscope_capture::stock::{ChannelEdge, ProxyOp, StepSizes, StockEvent};
use cclscope_capture::{CommRank, HostEvent, Ticks};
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

fn record_channel(runtime: &Runtime, handle: Handle, is_end: bool, ticks: Option<u64>) {
    if let Handle::Channel { comm, channel, tag } = handle {
        host_queue::record_stock(runtime, StockEvent::Channel(ChannelEdge { comm, tag, channel, is_end, ticks: ticks.map(Ticks) }));
    }
}

#[inline(always)]
pub fn start(runtime: &Runtime, version: u8, (slot, comm): (u16, u32), event: Event, parent: Handle) -> Result<Handle> {
    let plugin = &runtime.plugin;
    if !runtime.is_recording() {
        // The channel events must not outlast the recording.
        if let Event::Launch = event {
            plugin.with_context(slot, Some(comm), |context| plugin.switch.follow_window(runtime, context.mask, version));
        }
        return Ok(Handle::None);
    }
    Ok(match (event, parent) {
        (Event::GroupCall, _) => plugin.with_context(slot, Some(comm), |context| context.begin_group(runtime, slot)).unwrap_or(Handle::None),
        // Up to version 3, no task is reported unless this has a handle.
        (Event::Launch, _) => Handle::Group { slot, holds_switch: false, launch: next_id() },
        (Event::Call { what, captured }, _) => {
            plugin.with_context(slot, Some(comm), |context| context.call(runtime, what, captured)).unwrap_or(Ok(Handle::None))?
        }
        (Event::Task(task), _) => {
            plugin.with_context(slot, Some(comm), |context| context.task(runtime, slot, &task, parent)).unwrap_or(Ok(Handle::None))?
        }
        (Event::Channel { channel, ticks }, Handle::Task { tag: tag @ 1.., .. }) => {
            let handle = Handle::Channel { comm, channel, tag };
            record_channel(runtime, handle, false, ticks);
            handle
        }
        (Event::ProxyOp(proxy), Handle::Task { op: Some(op), seq, .. }) => {
            let (id, is_send) = (next_id(), proxy.is_send != 0);
            let sizes = match version {
                1 => StepSizes::LateTotal,
                2 | 3 => StepSizes::Total,
                _ => StepSizes::Own,
            };
            let (pid, channel, peer, steps) = (proxy.pid, proxy.channel, CommRank(proxy.peer as u32), proxy.steps as u32);
            host_queue::record_stock(runtime, StockEvent::ProxyBegin(ProxyOp { id, pid, comm, op, seq, channel, peer, is_send, steps, sizes }));
            Handle::ProxyOp { id, is_send }
        }
        (Event::ProxyStep, Handle::ProxyOp { id, is_send }) => Handle::ProxyStep { id, is_send },
        _ => Handle::None,
    })
}

#[inline(always)]
pub fn stop(runtime: &Runtime, version: u8, handle: Handle) {
    let plugin = &runtime.plugin;
    match handle {
        Handle::Group { slot, holds_switch, .. } if holds_switch || version < 5 => {
            if holds_switch {
                plugin.switch.release();
            }
            plugin.with_context(slot, None, |context| context.end_group(runtime));
        }
        _ if !runtime.is_recording() => {}
        Handle::Call { ends_span: true, .. } => host_queue::record(runtime, HostEvent::CallEnd),
        Handle::CopyEngine { slot, comm } => _ = plugin.with_context(slot, Some(comm), |context| context.end_copies(runtime)),
        Handle::Channel { .. } if version < 4 => record_channel(runtime, handle, true, None),
        Handle::ProxyOp { id, .. } => host_queue::record_stock(runtime, StockEvent::ProxyEnd { id }),
        Handle::ProxyStep { id, is_send: true } => host_queue::record_stock(runtime, StockEvent::ProxyStep { id, is_end: true, bytes: 0 }),
        _ => {}
    }
}

#[inline(always)]
pub fn state(runtime: &Runtime, version: u8, handle: Handle, state: u32, value: impl FnOnce() -> u64) {
    let (id, is_end) = match (handle, state) {
        _ if !runtime.is_recording() => return,
        (Handle::Channel { .. }, abi::KERNEL_CHANNEL_END) if version >= 4 => return record_channel(runtime, handle, true, Some(value())),
        (Handle::ProxyOp { id, .. }, abi::OP_SEND_POSTED | abi::OP_RECV_POSTED) if version < 4 => (id, false),
        (Handle::ProxyOp { id, .. }, abi::OP_SEND_DONE | abi::OP_RECV_DONE) if version < 4 => (id, true),
        (Handle::ProxyStep { id, .. }, abi::STEP_SEND_POSTED | abi::STEP_RECV_POSTED) => (id, false),
        (Handle::ProxyStep { id, .. }, abi::STEP_RECV_DONE) => (id, true),
        _ => return,
    };
    host_queue::record_stock(runtime, StockEvent::ProxyStep { id, is_end, bytes: value() });
}
