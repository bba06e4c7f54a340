//! Finds the communicator of each batch of connections, and so the transports that each communicator uses.
//!
//! From 2.22 NCCL connects at the first call that needs it, in a thread of its own, and doesn't print for which
//! communicator. A batch must fit the communicator's ranks and GPUs, and a communicator makes no connection twice.

use super::comms::{LoggedComms, Member};
use super::message::FarEnd;
use super::process::{ConnectionBatch, LoggedProcess, Membership};
use crate::model::setup::Connection;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// Each pass may settle batches by those that the pass before has settled. Longer chains are too rare to wait for.
const PASSES: usize = 4;

#[derive(Clone, Default)]
pub struct Transports {
    pub certain: BTreeSet<&'static str>,
    /// Those of batches that may be another communicator's.
    pub possible: BTreeSet<&'static str>,
    /// For each rank in the communicator, those that are certainly its own.
    pub connections: FxHashMap<u32, BTreeSet<Connection>>,
    /// One of its ranks has connected for a collective, and so all have.
    has_collectives: bool,
    /// Those that it has if all its ranks have connected.
    if_all_connected: BTreeSet<&'static str>,
}

/// For each communicator.
pub fn find(processes: &[LoggedProcess], chosen: &[usize], comms: &LoggedComms) -> Vec<Transports> {
    let mut by_rank = FxHashMap::default();
    for (&member, &comm) in &comms.by_member {
        let membership = member.of(processes);
        by_rank.extend(membership.rank.map(|rank| ((comm, rank), membership)));
    }
    let mut transports = vec![Transports::default(); comms.all.len()];
    for &index in chosen {
        let memberships = &processes[index].memberships;
        let own = (0..memberships.len()).map(|membership| Member { process: index, membership });
        let search = OwnerSearch {
            memberships,
            comms: own.map(|member| comms.by_member[&member]).collect(),
            by_rank: &by_rank,
            owned: vec![Vec::new(); memberships.len()],
        };
        search.run(&processes[index].batches, &mut transports);
    }
    for of_comm in transports.iter_mut().filter(|of_comm| of_comm.has_collectives) {
        of_comm.certain.append(&mut of_comm.if_all_connected);
    }
    transports
}

/// The search within one process.
struct OwnerSearch<'a> {
    memberships: &'a [Membership],
    /// Each membership's communicator.
    comms: Vec<usize>,
    by_rank: &'a FxHashMap<(usize, u32), &'a Membership>,
    /// Each membership's batches so far.
    owned: Vec<Vec<&'a ConnectionBatch>>,
}

impl<'a> OwnerSearch<'a> {
    fn run(mut self, batches: &'a [ConnectionBatch], transports: &mut [Transports]) {
        let mut open = Vec::from_iter(batches);
        for _ in 0..PASSES {
            open.retain(|batch| {
                let [owner] = self.candidates(batch)[..] else { return true };
                self.owned[owner].push(batch);
                transports[self.comms[owner]]
                    .connections
                    .entry(batch.context.rank)
                    .or_default()
                    .extend(&batch.connections);
                transports[self.comms[owner]].certain.extend(&batch.transports);
                transports[self.comms[owner]].has_collectives |= batch.is_for_collectives();
                false
            });
        }
        self.add_common_transports(&open, transports);
        let mut alike: FxHashMap<_, usize> = FxHashMap::default();
        for batch in open {
            let candidates = self.candidates(batch);
            // One torn line makes a batch fit nothing, and its transports are still in use.
            if candidates.is_empty() {
                let of_rank = |&index: &usize| self.memberships[index].rank == Some(batch.context.rank);
                for comm in (0..batch.context.memberships).filter(of_rank).map(|index| self.comms[index]) {
                    transports[comm].possible.extend(&batch.transports);
                }
            }
            *alike.entry((candidates, batch.far_ends[0], &batch.transports)).or_default() += 1;
        }
        for ((candidates, _, of_batch), count) in alike {
            for &candidate in &candidates {
                let Transports { certain, possible, .. } = &mut transports[self.comms[candidate]];
                // If there are as many such batches as candidates, each has one.
                if count >= candidates.len() { certain } else { possible }.extend(of_batch);
            }
        }
    }

    /// A membership without a batch has one of the open ones if it has connected, and so what all that fit have in common.
    fn add_common_transports(&self, open: &[&ConnectionBatch], transports: &mut [Transports]) {
        let mut common: FxHashMap<usize, Vec<&'static str>> = FxHashMap::default();
        for batch in open {
            for candidate in self.candidates(batch).into_iter().filter(|&candidate| self.owned[candidate].is_empty()) {
                let of_candidate = common.entry(candidate).or_insert_with(|| batch.transports.clone());
                of_candidate.retain(|transport| batch.transports.contains(transport));
            }
        }
        for (membership, of_membership) in common {
            transports[self.comms[membership]].if_all_connected.extend(of_membership);
        }
    }

    fn candidates(&self, batch: &ConnectionBatch) -> Vec<usize> {
        let context = batch.context;
        if let Some(owner) = context.owner.or(context.latest_called.filter(|&called| self.fits(called, batch))) {
            return vec![owner];
        }
        (0..context.memberships).filter(|&membership| self.fits(membership, batch)).collect()
    }

    fn fits(&self, index: usize, batch: &ConnectionBatch) -> bool {
        let membership = &self.memberships[index];
        membership.rank == Some(batch.context.rank)
            && membership.destroyed_at.is_none_or(|line| line > batch.line)
            && batch.far_ends.iter().all(|&(far_end, channels)| {
                self.has_far_end(index, far_end) && !self.owned[index].iter().any(|owned| owned.has(far_end, channels))
            })
    }

    fn has_far_end(&self, index: usize, far_end: FarEnd) -> bool {
        let Some(rank) = far_end.rank else { return true };
        match self.by_rank.get(&(self.comms[index], rank)).and_then(|peer| peer.init) {
            Some(peer) => {
                far_end.bus_id == Some(peer.bus_id) || far_end.gpu_number == peer.nvml_device.or(Some(peer.device))
            }
            None => rank < self.memberships[index].size,
        }
    }
}
