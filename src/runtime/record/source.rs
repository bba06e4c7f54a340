//! The rings in one allocation of pinned memory, from their making until the drain is done with them.

use super::detail::Room;
use super::device::{Allocation, Device};
use super::ring::{Region, Ring};
use crate::Result;
use crate::base::{Base, os};
use cclscope_capture::{Meta, Owner, Record, Rings, abi};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

pub enum SourceChange {
    Add(Source),
    /// No kernel of the communicator with this handle runs any more.
    Retire(u32),
}

/// Makes sources, and hands them to the drain.
pub struct Sources {
    next_ring: AtomicU32,
    changes: Sender<SourceChange>,
}

impl Sources {
    pub fn new(changes: Sender<SourceChange>) -> Sources {
        Sources { next_ring: AtomicU32::new(0), changes }
    }

    /// Makes the source's next `count` rings, and returns their writing ends.
    pub fn add_rings(&self, base: &Base, source: &mut Source, owner: Owner, count: usize) -> Vec<abi::cclscope_ring> {
        let first = self.next_ring.fetch_add(count as u32, Ordering::Relaxed);
        base.describe(Meta::Rings(Rings { first, count: count as u32, device: source.device.meta.id, owner }));
        source.has_only_stamps &= owner == Owner::Stamps;
        let mut writers = Vec::with_capacity(count);
        for (piece, index) in source.unused.by_ref().take(count).zip(0..) {
            let (ring, writer) = Ring::new(piece);
            let channel = matches!(owner, Owner::Channels { .. }).then_some(index);
            source.rings.push(NamedRing { id: first + index, channel, owner, is_paused: false, ring });
            writers.push(writer);
        }
        writers
    }

    pub fn send(&self, change: SourceChange) {
        // Sending fails only when the recording has stopped.
        let _ = self.changes.send(change);
    }
}

/// The communicator whose rings a source has.
pub struct SourceComm {
    pub handle: u32,
    pub room: Arc<Mutex<Room>>,
}

struct NamedRing {
    id: u32,
    /// Set for a ring of a channel's works.
    channel: Option<u32>,
    owner: Owner,
    /// It is a team's, and its latest records were dropped.
    is_paused: bool,
    ring: Ring,
}

struct EndedWork {
    channel: u32,
    tag: u32,
}

/// Records that followed each other in a ring.
pub struct Run<'a> {
    pub device: &'a Device,
    pub ring: u32,
    /// How many were overwritten just before them.
    pub lost: u64,
    pub records: &'a [Record],
    /// Each record was written at the time that it gives. A team's spans are written after they have ended.
    pub is_prompt: bool,
}

pub struct Source {
    device: Arc<Device>,
    whole: Region,
    unused: std::vec::IntoIter<Region>,
    rings: Vec<NamedRing>,
    comm: Option<SourceComm>,
    /// The works that were seen to end in the last pass.
    ended: Vec<EndedWork>,
    /// Stamps come no faster than the host launches them, or than graphs run.
    pub has_only_stamps: bool,
}

impl Source {
    /// With the memory for rings of these sizes.
    pub fn new(device: Arc<Device>, sizes: &[usize], comm: Option<SourceComm>) -> Result<Source> {
        let Allocation { whole, pieces } = device.allocate(sizes)?;
        let unused = pieces.into_iter();
        Ok(Source { device, whole, unused, rings: Vec::new(), comm, ended: Vec::new(), has_only_stamps: true })
    }

    pub fn belongs_to(&self, handle: u32) -> bool {
        self.comm.as_ref().is_some_and(|comm| comm.handle == handle)
    }

    /// Passes on the new records of all its rings. `buffer` only saves allocations. A team's kernels don't learn of a
    /// pause, so their records are dropped here unless `is_on`.
    pub fn drain(&mut self, buffer: &mut Vec<Record>, is_on: bool, mut pass_on: impl FnMut(Run)) {
        // A work's last detail may arrive just after its end, so its room is given back a pass later.
        let ended_earlier = std::mem::take(&mut self.ended);
        for NamedRing { id, channel, owner, is_paused, ring } in &mut self.rings {
            let is_prompt = !matches!(owner, Owner::TeamBlocks { .. });
            let drops = !is_on && matches!(owner, Owner::TeamBlocks { .. } | Owner::TeamOperations { .. });
            ring.drain(buffer, |lost, records| {
                let run = Run { device: &self.device, ring: *id, lost, records, is_prompt };
                if !drops {
                    *is_paused = false;
                    pass_on(run);
                } else if let Some(&first) = records.first()
                    && !std::mem::replace(is_paused, true)
                {
                    pass_on(Run { lost: 0, records: &[Record { code: abi::CCLSCOPE_TEAM_PAUSED, ..first }], ..run });
                }
                if let Some(channel) = *channel {
                    let ends = records.iter().filter(|record| record.code == abi::CCLSCOPE_CODE_WORK_END);
                    self.ended.extend(ends.map(|record| EndedWork { channel, tag: record.payload }));
                }
            });
        }
        if let Some(comm) = &self.comm
            && !ended_earlier.is_empty()
        {
            let mut room = os::lock(&comm.room);
            for work in ended_earlier {
                room.release(work.channel, work.tag);
            }
        }
    }

    /// Gives its memory back to the device.
    pub fn release(self) {
        self.device.release(self.whole);
    }
}
