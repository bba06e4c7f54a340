//! The lanes of a process's communicators and their channels. The sink is told of each with its first span.

use super::context::Context;
use super::output::Output;
use crate::model::{LaneId, LaneKind, Rank};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId {
    /// The communicator's handle.
    pub comm: u32,
    pub channel: u32,
}

#[derive(Default)]
pub struct CommLanes {
    /// By their handles.
    comms: FxHashMap<u32, LaneId>,
    channels: FxHashMap<ChannelId, LaneId>,
}

fn rank_of(context: Context, comm: u32) -> Rank {
    const NO_DEVICE: u32 = u32::MAX;
    context.device_rank(context.process.comms.get(&comm).map_or(NO_DEVICE, |comm| comm.device))
}

impl CommLanes {
    pub fn comm(&mut self, context: Context, comm: u32, output: &mut Output) -> LaneId {
        *self
            .comms
            .entry(comm)
            .or_insert_with(|| output.lane(rank_of(context, comm), context.comm_name(comm), LaneKind::Comm { comm }))
    }

    pub fn channel(&mut self, context: Context, id: ChannelId, output: &mut Output) -> LaneId {
        *self.channels.entry(id).or_insert_with(|| {
            let ChannelId { comm, channel } = id;
            let name = format!("{} ch{channel}", context.comm_name(comm));
            output.lane(rank_of(context, comm), name, LaneKind::Channel { comm, channel })
        })
    }
}
