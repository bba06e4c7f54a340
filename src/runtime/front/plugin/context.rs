//! The plugin's state for one communicator, and who records that communicator's calls.

use super::abi::{self, Event, Identity};
use super::calls::{Callback, Calls};
use super::handle::{ContextId, Handle};
use super::switch::{Mask, Switch};
use crate::Result;
use crate::front::description::Description;
use crate::record::Recording;
use crate::record::comm::Comm;
use crate::record::device::Device;
use cclscope_capture::abi::CCLSCOPE_EVENTS_COLLECTIVE;
use cclscope_capture::{self as capture, CommId, CommRank};
use std::sync::Arc;

/// Who records the communicator's calls.
pub enum CallSource {
    Undecided,
    Probes,
    Interposers(Arc<Comm>),
    Plugin(Arc<Comm>),
}

pub struct Context {
    /// That of its communicator.
    pub handle: u32,
    /// Where the library keeps the context, which is inside the communicator.
    pub address: usize,
    pub mask: Mask,
    pub identity: Option<Identity>,
    pub library: Description,
    /// None without a driver.
    pub device: Option<Arc<Device>>,
    pub source: CallSource,
    pub calls: Calls,
}

impl Context {
    /// Whether the probes or the interposers see the calls before the plugin does.
    pub fn is_claimed_by_others(&self) -> bool {
        matches!(self.source, CallSource::Probes | CallSource::Interposers(_))
    }

    /// An event of a group, a call, a launch or a task begins. Returns its handle, encoded.
    #[inline(always)]
    pub fn start<const VERSION: u8>(
        &mut self,
        recording: &'static Recording,
        switch: &Switch,
        context: ContextId,
        event: Event<VERSION>,
    ) -> u64 {
        let kind = event.kind();
        if kind == abi::GROUP_API {
            return self.begin_group(recording, switch, context.slot).encode();
        }
        // A call or a task has come, so if nobody has claimed the communicator by now, nobody will.
        if matches!(self.source, CallSource::Undecided)
            && kind != abi::KERNEL_LAUNCH
            && let Some(identity) = self.identity.or_else(|| event.identity())
            && let Err(cause) = self.claim(recording, identity)
        {
            recording.base.stop(cause);
        }
        let (CallSource::Interposers(comm) | CallSource::Plugin(comm)) = &self.source else {
            return Handle::None.encode();
        };
        let is_alone = matches!(self.source, CallSource::Plugin(_));
        let callback = Callback { recording, switch, context, mask: self.mask, comm, is_alone };
        // Each arm encodes its own handle, which then never has to be copied through memory.
        match kind {
            abi::COLL_API | abi::P2P_API => self.calls.call(&callback, event.call()).encode(),
            abi::KERNEL_LAUNCH => self.calls.begin_launch(&callback, event.stream()).encode(),
            _ => self.calls.task(&callback, &event.task(), Handle::decode(event.parent())).encode(),
        }
    }

    fn begin_group(&mut self, recording: &Recording, switch: &Switch, slot: u16) -> Handle {
        if self.is_claimed_by_others() {
            return Handle::None;
        }
        self.calls.begin_group();
        switch.hold(&recording.base);
        Handle::Group { slot, holds_switch: true, launch: 0 }
    }

    #[cold]
    fn claim(&mut self, recording: &'static Recording, identity: Identity) -> Result<()> {
        let base = &recording.base;
        let id = CommId(identity.hash);
        let is_timed = self.mask.has_channels || self.mask.version >= abi::FIRST_WITH_LAUNCHES;
        if !is_timed && self.device.is_some() && base.wants(CCLSCOPE_EVENTS_COLLECTIVE) {
            let text = "operations have no GPU times: before NCCL 2.28 those need cclscope to be preloaded, and the \
                        library to be linked dynamically";
            base.warn("plugin alone", text);
        }
        let device = match &self.device {
            Some(device) => device.clone(),
            None => recording.devices.absent(base, self.library.backend, recording.comms.ranks_of(id))?,
        };
        let meta = capture::Comm {
            handle: self.handle,
            id,
            rank: CommRank(identity.rank),
            size: identity.size,
            library: self.library.name.clone(),
            path: self.library.path.clone(),
            plugin: Some(self.mask.version),
            ..Default::default()
        };
        self.source = CallSource::Plugin(recording.open_comm(meta, device, &mut [])?);
        Ok(())
    }
}
