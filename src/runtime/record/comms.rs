//! The process's communicators, whoever tells us of them: probes, interposers or the plugin.

use super::comm::Comm;
use super::device::Device;
use super::source::{SourceChange, Sources};
use crate::Result;
use crate::base::{Base, os};
use cclscope_capture::{self as capture, CommId, CommRank, abi};
use rustc_hash::FxHashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

/// Beyond so many at once, further communicators get no rings for detail.
const MOST_DETAILED: usize = 32;
/// An odd number with mixed bits, which is added to an id each time that it comes again.
const ID_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Default)]
pub struct Comms(Mutex<CommsState>);

#[derive(Default)]
struct CommsState {
    live: FxHashMap<u32, Arc<Comm>>,
    made: u32,
    /// How often each id was seen with each rank.
    seen: FxHashMap<(CommId, CommRank), u64>,
}

pub fn claim_handle() -> u32 {
    // The counter outlives a fork, so that a child never takes its parent's handle for one of its own.
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl CommsState {
    /// With `NCCL_COMM_ID` set, NCCL gives every communicator the same id. All ranks make the same new ids from it.
    fn unique_id(&mut self, id: CommId, rank: CommRank) -> CommId {
        let seen = self.seen.entry((id, rank)).or_default();
        let unique = CommId(id.0.wrapping_add(seen.wrapping_mul(ID_STEP)));
        *seen += 1;
        unique
    }

    fn is_crowded(&self) -> bool {
        self.live.values().filter(|comm| comm.is_detailed()).count() >= MOST_DETAILED
    }
}

impl Comms {
    /// Without `channels` it makes no call of the driver. The caller counts the communicator as a user of the device.
    pub fn open(
        &self,
        base: &Base,
        sources: &Sources,
        mut meta: capture::Comm,
        device: Arc<Device>,
        channels: &mut [abi::cclscope_channel],
    ) -> Result<Arc<Comm>> {
        let mut state = os::lock(&self.0);
        meta.id = state.unique_id(meta.id, meta.rank);
        meta.device = device.meta.id;
        let is_chosen = base.settings.comms.has(state.made);
        let is_crowded = !channels.is_empty() && state.is_crowded();
        state.made += 1;
        drop(state);
        if is_chosen && is_crowded {
            let text = format!(
                "only {MOST_DETAILED} communicators at a time are recorded in detail: choose them with CCLSCOPE_COMMS"
            );
            base.warn("comms", text);
        }
        base.control.saw_comm(meta.size);
        let comm = Arc::new(Comm::open(base, sources, meta, device, is_chosen && !is_crowded, channels)?);
        os::lock(&self.0).live.insert(comm.meta.handle, comm.clone());
        Ok(comm)
    }

    /// Returns the communicator, if it was open.
    pub fn close(&self, sources: &Sources, handle: u32) -> Option<Arc<Comm>> {
        let comm = os::lock(&self.0).live.remove(&handle)?;
        sources.send(SourceChange::Retire(handle));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_that_comes_again_changes_alike_on_all_ranks() {
        let mut state = CommsState::default();
        let ids = [0, 1, 1, 0].map(|rank| state.unique_id(CommId(7), CommRank(rank)));
        assert_eq!(ids, [CommId(7), CommId(7), ids[2], ids[2]]);
        assert_ne!(ids[2], CommId(7));
    }
}
