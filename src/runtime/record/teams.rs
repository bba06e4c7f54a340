//! Teams: communicators whose kernels number their own operations. kernels/cclscope/team.h is their writing end.

use super::comm::Comm;
use super::device::Device;
use super::source::{Source, SourceChange, Sources};
use crate::Result;
use crate::base::Base;
use cclscope_capture::{Owner, abi};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

/// A graph may run a team's kernels at any later time, so its rings are never used again.
const MOST_TEAMS: usize = 32;
/// For 5,461 operations between two drains.
const OPERATIONS_RING_BYTES: usize = 256 << 10;
const MIN_RING_BYTES: usize = abi::CCLSCOPE_MIN_RING_BYTES as usize;
const MOST_BLOCKS: usize = 1024;
/// A team may have three keys. The directory has one more entry, which ends it.
const MOST_KEYS: usize = 3 * MOST_TEAMS;
/// A kernel counts 64 spans for each operation between two bursts, in 32 bits.
const LONGEST_PERIOD: u64 = 1 << 25;

#[derive(Default)]
pub struct Teams {
    opened: usize,
    /// By the device's id.
    directories: FxHashMap<u32, Directory>,
}

struct Directory {
    address: u64,
    keys: Vec<u64>,
}

/// `T` must have no padding.
unsafe fn bytes_of<T>(values: &[T]) -> &[u8] {
    // SAFETY: all its bytes are then initialised.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// The first block often speaks for its grid, and gets a quarter of the memory.
fn block_ring_sizes(detail_bytes: usize, blocks: usize) -> Vec<usize> {
    let rounded = |bytes: usize| 1 << bytes.max(MIN_RING_BYTES).ilog2();
    let first = rounded(detail_bytes / 4);
    let others = rounded(detail_bytes.saturating_sub(first) / blocks.max(1)).min(first);
    (0..blocks).map(|block| if block == 0 { first } else { others }).collect()
}

/// Returns the address of the team's state on the device.
fn make_rings(base: &Base, sources: &Sources, comm: &Comm, blocks: usize) -> Result<u64> {
    let settings = &base.settings;
    let events = comm.group_events();
    let blocks = if events == 0 { 0 } else { blocks.min(MOST_BLOCKS) };
    let mut sizes = block_ring_sizes(settings.detail_bytes, blocks);
    sizes.push(OPERATIONS_RING_BYTES);
    let mut source = Source::new(comm.device.clone(), &sizes, None)?;
    let handle = comm.meta.handle;
    // Rings are drained in this order, so a span's operation is in the same chunk or an earlier one.
    let block_rings = match blocks {
        0 => Vec::new(),
        _ => sources.add_rings(base, &mut source, Owner::TeamBlocks { comm: handle }, blocks),
    };
    let team = abi::cclscope_team {
        operations: sources.add_rings(base, &mut source, Owner::TeamOperations { comm: handle }, 1)[0],
        detail: if settings.burst > 0 { events } else { 0 },
        blocks: blocks as u32,
        rank: comm.meta.rank.0,
        events,
        burst: settings.burst.min(LONGEST_PERIOD) as u32,
        burst_every: settings.burst_every.min(LONGEST_PERIOD) as u32,
        ..Default::default()
    };
    let block_states =
        Vec::from_iter(block_rings.into_iter().map(|ring| abi::cclscope_team_block { ring, ..Default::default() }));
    // SAFETY: both are made of integers, with no padding.
    let state = unsafe { [bytes_of(&[team]), bytes_of(&block_states)].concat() };
    let address = comm.device.gpu.upload(&state)?;
    sources.send(SourceChange::Add(source));
    Ok(address)
}

impl Teams {
    /// Whether another team would be recorded.
    pub fn has_room(&self, base: &Base) -> bool {
        if self.opened == MOST_TEAMS {
            let text = format!("only a process's first {MOST_TEAMS} buffers or device communicators are recorded");
            base.warn("teams", text);
        }
        self.opened < MOST_TEAMS
    }

    /// Returns the address of the team's state on the device.
    pub fn open(&mut self, base: &Base, sources: &Sources, comm: &Comm, blocks: usize) -> Result<u64> {
        self.opened += 1;
        make_rings(base, sources, comm, blocks)
    }

    fn directory(&mut self, device: &Device) -> Result<&mut Directory> {
        match self.directories.entry(device.meta.id) {
            Entry::Occupied(known) => Ok(known.into_mut()),
            Entry::Vacant(place) => {
                let address = device.gpu.upload(&[0; (MOST_KEYS + 1) * size_of::<abi::cclscope_team_entry>()])?;
                Ok(place.insert(Directory { address, keys: Vec::new() }))
            }
        }
    }

    /// With `team` 0, kernels that look for the key record nothing.
    pub fn publish(&mut self, device: &Device, key: u64, team: u64) -> Result<()> {
        let directory = self.directory(device)?;
        let index = match directory.keys.iter().position(|&known| known == key) {
            Some(index) => index,
            None if team == 0 || key == 0 || directory.keys.len() == MOST_KEYS => return Ok(()),
            None => {
                directory.keys.push(key);
                directory.keys.len() - 1
            }
        };
        let entry = [abi::cclscope_team_entry { key, team }];
        // SAFETY: it is two integers.
        device.gpu.write(directory.address + (index * size_of_val(&entry)) as u64, unsafe { bytes_of(&entry) })
    }

    /// Writes the address of the device's directory to a place on it.
    pub fn anchor(&mut self, device: &Device, place: u64) -> Result<()> {
        let address = self.directory(device)?.address;
        device.gpu.write(place, &address.to_ne_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_blocks_rings_keep_to_the_budget_or_to_the_smallest_size() {
        for (mebibytes, blocks) in [(8, 1), (8, 36), (8, 256), (1, 36), (64, 256)] {
            let sizes = block_ring_sizes(mebibytes << 20, blocks);
            assert_eq!(sizes.len(), blocks);
            assert!(sizes.iter().all(|&size| size.is_power_of_two() && size >= MIN_RING_BYTES));
            assert!(sizes.iter().sum::<usize>() <= mebibytes << 20, "{mebibytes} MiB, {blocks} blocks");
        }
        assert_eq!(block_ring_sizes(1 << 20, 256)[1], MIN_RING_BYTES);
    }
}
