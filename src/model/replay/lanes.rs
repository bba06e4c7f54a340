//! The lanes of a process's communicators and their channels. Each is announced with its first span.

use super::{Context, Output};
use crate::model::{LaneId, LaneKind};
use rustc_hash::FxHashMap;

/// By the communicator's handle, and the channel.
#[derive(Default)]
pub struct CommLanes(FxHashMap<(u32, Option<u32>), LaneId>);

impl CommLanes {
    fn get(&mut self, context: Context, comm: u32, channel: Option<u32>, output: &mut Output) -> LaneId {
        *self.0.entry((comm, channel)).or_insert_with(|| {
            let rank = context.device_rank(context.process.comms.get(&comm).map_or(u32::MAX, |comm| comm.device));
            match channel {
                None => output.lane(rank, context.comm_name(comm), LaneKind::Comm { comm }),
                Some(channel) => output.lane(
                    rank,
                    format!("{} ch{channel}", context.comm_name(comm)),
                    LaneKind::Channel { comm, channel },
                ),
            }
        })
    }

    pub fn comm(&mut self, context: Context, comm: u32, output: &mut Output) -> LaneId {
        self.get(context, comm, None, output)
    }

    pub fn channel(&mut self, context: Context, comm: u32, channel: u32, output: &mut Output) -> LaneId {
        self.get(context, comm, Some(channel), output)
    }
}
