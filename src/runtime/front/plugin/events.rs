//! The begins and the ends of the library's events. Those that are not the proxy's lock their own communicator's
//! context. They may run inside a CUDA host callback, so only those of a launch call the driver.

use super::abi::{self, Event};
use super::handle::{ChannelWork, ContextId, Handle};
use super::proxy::{self, Boundary};
use super::{CALLING, Plugin, switch};
use crate::record::Recording;
use cclscope_capture::HostEvent;
use cclscope_capture::stock::StockEvent;

impl Plugin {
    /// Returns the event's handle, encoded.
    #[inline(always)]
    pub fn start<const VERSION: u8>(
        &self,
        recording: &'static Recording,
        context: ContextId,
        event: Event<VERSION>,
    ) -> u64 {
        let base = &recording.base;
        let kind = event.kind();
        let handle = if kind == abi::GROUP {
            // Up to version 3, no task is reported unless this has a handle.
            Handle::Group { slot: context.slot, holds_switch: false, launch: proxy::next_id() }
        } else if !base.is_recording() || (kind == abi::GROUP_API && !switch::is_used(base)) {
            Handle::None
        } else if matches!(kind, abi::COLL_API | abi::P2P_API)
            && let Some(calling) = CALLING.get().filter(|calling| calling.comm == context.comm)
        {
            return calling.handle;
        } else if kind == abi::PROXY_STEP {
            match Handle::decode(event.parent()) {
                Handle::ProxyOp { id, is_send } if VERSION >= abi::FIRST_WITH_STEP_SIZES => {
                    Handle::ProxyStep { id, is_send }
                }
                _ => Handle::None,
            }
        } else if kind == abi::PROXY_OP {
            proxy::begin_operation(base, VERSION, context.comm, event.parent(), event.proxy_op())
        } else if kind == abi::KERNEL_CHANNEL && VERSION >= abi::FIRST_WITH_CHANNELS {
            let Handle::Task { tag: tag @ 1.., .. } = Handle::decode(event.parent()) else {
                return Handle::None.encode();
            };
            let work = ChannelWork { comm: context.comm, channel: event.channel(), tag };
            proxy::record_channel(base, work, Boundary::Begin, event.channel_time());
            Handle::Channel(work)
        } else if needs_context(kind) {
            return self.start_in_context(recording, context, event);
        } else {
            Handle::None
        };
        handle.encode()
    }

    #[inline(never)]
    fn start_in_context<const VERSION: u8>(
        &self,
        recording: &'static Recording,
        id: ContextId,
        event: Event<VERSION>,
    ) -> u64 {
        self.with_context(id, |context| context.start(recording, &self.switch, id, event))
            .unwrap_or(Handle::None.encode())
    }

    #[inline(always)]
    pub fn stop(&self, recording: &Recording, version: u8, handle: u64) {
        let base = &recording.base;
        if let Handle::Group { slot, holds_switch, .. } = Handle::decode(handle) {
            if holds_switch {
                self.switch.release(base);
            }
            // From version 5 a launch's group may end in another thread, so the job's own group is followed instead.
            // Once the recording has stopped, a launch's group is all that is left.
            let is_followed = holds_switch || version < abi::FIRST_WITH_CALLS || !base.is_recording();
            if version >= abi::FIRST_WITH_CHANNELS && is_followed {
                self.between_groups(base, slot);
            }
        } else if !matches!(Handle::decode(handle), Handle::Task { .. }) && base.is_recording() {
            self.stop_recorded(recording, version, handle);
        }
    }

    #[inline(never)]
    fn stop_recorded(&self, recording: &Recording, version: u8, handle: u64) {
        let base = &recording.base;
        match Handle::decode(handle) {
            Handle::Call { ends_span: true, .. } => base.record(HostEvent::CallEnd),
            Handle::ProxyStep { id, is_send: true } => proxy::record_step(base, id, Boundary::End, 0),
            Handle::ProxyOp { id, .. } => base.record_stock(StockEvent::ProxyEnd { id }),
            Handle::Channel(work) if version < abi::FIRST_WITH_CHANNEL_TIMES => {
                proxy::record_channel(base, work, Boundary::End, None)
            }
            Handle::Launch(id) => _ = self.with_context(id, |context| context.calls.end_launch(recording)),
            _ => {}
        }
    }
}

#[inline(always)]
fn needs_context(kind: u64) -> bool {
    let is_task = matches!(kind, abi::COLL | abi::P2P | abi::COPY_ENGINE_COLL);
    is_task || matches!(kind, abi::GROUP_API | abi::COLL_API | abi::P2P_API | abi::KERNEL_LAUNCH)
}
