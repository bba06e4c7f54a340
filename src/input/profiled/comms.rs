//! NCCL's communicators, from the calls that name them.

use super::numbering::{Numbering, Seat};
use crate::input::parsed::Comms;
use crate::model::{CommIndex, Rank};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
struct NamedComm {
    stated_size: Option<u32>,
    by_position: FxHashMap<u32, Rank>,
    members: BTreeSet<Rank>,
}

/// By their hashes. A profile that began after a communicator was made has neither its size nor its ranks' positions.
#[derive(Default)]
pub struct NamedComms {
    comms: BTreeMap<u64, NamedComm>,
    /// Some communicator's size is unknown.
    pub lacks_sizes: bool,
    /// Some communicator's positions are taken from the order of its ranks.
    pub has_assumed_order: bool,
}

impl NamedComms {
    pub fn new(seats: &[Seat], numbering: &Numbering) -> NamedComms {
        let mut named = NamedComms::default();
        for (seat, &rank) in seats.iter().zip(&numbering.ranks) {
            for member in &seat.process.memberships {
                named.comms.entry(member.comm).or_default().stated_size = Some(member.size);
            }
            for member in seat.memberships() {
                named.add_member(member.comm, rank);
                named.comms.entry(member.comm).or_default().by_position.extend(member.position.zip(Some(rank)));
            }
        }
        named
    }

    pub fn add_member(&mut self, hash: u64, rank: Rank) {
        self.comms.entry(hash).or_default().members.insert(rank);
    }

    /// Call this once all members are added. In a whole job, the ranks that use a communicator are all of its members,
    /// unless it serves only sends and receives, which some may have had no part in.
    pub fn complete(&mut self, is_whole_job: bool, has_collectives: impl Fn(u64) -> bool, job_size: usize) {
        for (&hash, comm) in &mut self.comms {
            let count = comm.members.len();
            if comm.stated_size.is_none() && is_whole_job && (has_collectives(hash) || count == job_size) {
                comm.stated_size = Some(count as u32);
            }
            self.lacks_sizes |= comm.stated_size.is_none();
            if comm.by_position.is_empty() && comm.stated_size == Some(count as u32) {
                comm.by_position = (0..).zip(comm.members.iter().copied()).collect();
                self.has_assumed_order = true;
            }
        }
    }

    pub fn size(&self, hash: Option<u64>) -> Option<u32> {
        self.comms.get(&hash?)?.stated_size
    }

    pub fn rank_at(&self, hash: Option<u64>, position: Option<u32>) -> Option<Rank> {
        self.comms.get(&hash?)?.by_position.get(&position?).copied()
    }

    /// Returns each communicator's index, by its hash.
    pub fn add_to(&self, all: &mut Comms) -> FxHashMap<u64, CommIndex> {
        let mut indices = FxHashMap::default();
        for (&hash, comm) in &self.comms {
            let index = all.named(&format!("{hash:016x}"));
            all[index].size = comm.stated_size;
            all[index].members = comm.members.clone();
            indices.insert(hash, index);
        }
        indices
    }
}
