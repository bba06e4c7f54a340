//! The process's communicators, whoever tells us of them: probes, interposers or the plugin.

use crate::comm::Comm;
use crate::device::Device;
use crate::drain::Command;
use crate::runtime::Runtime;
use crate::{Result, os};
use cclscope_capture::{self as capture, CommId, CommRank, abi};
use rustc_hash::FxHashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

/// Beyond so many at once, further communicators get no rings for detail.
const MOST_DETAILED: usize = 32;

#[derive(Default)]
pub struct Comms(Mutex<State>);

#[derive(Default)]
struct State {
    live: FxHashMap<u32, Arc<Comm>>,
    made: u32,
    /// How often each id was seen: with `NCCL_COMM_ID` set, NCCL gives every communicator the same.
    seen: FxHashMap<(CommId, CommRank), u64>,
}

pub fn claim_handle() -> u32 {
    // Not in the runtime, so that a child never takes its parent's handle for one of its own.
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Comms {
    /// Without `channels` it makes no call of the driver. The caller has told the runtime that it uses the device.
    pub fn open(
        &self,
        runtime: &Runtime,
        mut meta: capture::Comm,
        device: Arc<Device>,
        channels: &mut [abi::cclscope_channel],
    ) -> Result<Arc<Comm>> {
        let mut state = os::lock(&self.0);
        let seen = state.seen.entry((meta.id, meta.rank)).or_default();
        meta.id.0 = meta.id.0.wrapping_add(std::mem::replace(seen, *seen + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        meta.device = device.meta.id;
        let chosen = runtime.settings.comms.has(state.made);
        let crowded =
            !channels.is_empty() && state.live.values().filter(|comm| comm.is_detailed()).count() >= MOST_DETAILED;
        state.made += 1;
        drop(state);
        if chosen && crowded {
            let text = format!(
                "only {MOST_DETAILED} communicators at a time are recorded in detail: choose them with CCLSCOPE_COMMS"
            );
            runtime.warn("comms", text);
        }
        runtime.control.saw_comm(meta.size);
        let comm = Comm::open(runtime, meta, device, chosen && !crowded, channels)?;
        os::lock(&self.0).live.insert(comm.meta.handle, comm.clone());
        Ok(comm)
    }

    /// Returns it, if it was open.
    pub fn close(&self, runtime: &Runtime, handle: u32) -> Option<Arc<Comm>> {
        let comm = os::lock(&self.0).live.remove(&handle)?;
        runtime.command(Command::Retire(handle));
        Some(comm)
    }

    pub fn get(&self, handle: u32) -> Option<Arc<Comm>> {
        os::lock(&self.0).live.get(&handle).cloned()
    }

    /// How many ranks of a communicator this process has had so far.
    pub fn ranks_of(&self, id: CommId) -> u32 {
        os::lock(&self.0).seen.keys().filter(|(seen, _)| *seen == id).count() as u32
    }
}
