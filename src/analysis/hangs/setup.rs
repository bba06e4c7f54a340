//! Ranks that wait in the making of a communicator. Its members are unknown until it is made.

use super::chains::Foremost;
use super::found::Hang;
use crate::model::{CommChange, Job, Rank};
use std::collections::BTreeSet;

pub fn is_making_comm(job: &Job, rank: Rank) -> bool {
    matches!(job.ranks[&rank].info.comm_change, Some(CommChange::Making(_)))
}

/// The ranks that are making a communicator, if any are. Nobody is missing yet.
pub fn wait(job: &Job) -> Option<Hang> {
    let mut hang = Hang::default();
    for (&rank, data) in &job.ranks {
        if let Some(CommChange::Making(nanos)) = data.info.comm_change {
            hang.waiting.insert(rank);
            hang.waited = hang.waited.max(Some(nanos));
        }
    }
    hang.waited.is_some().then_some(hang)
}

/// The ranks that neither make a communicator nor wait in an operation, and those that left no file. A rank whose
/// communicator lacks members has got through its making before the others.
pub fn not_joined(job: &Job, foremost: &Foremost) -> BTreeSet<Rank> {
    let is_idle = |rank: Rank| !is_making_comm(job, rank) && !foremost.is_waiting(rank);
    let recorded = job.ranks.iter().filter(|(_, data)| data.info.last_alive.is_some()).map(|(&rank, _)| rank);
    let mut ranks = BTreeSet::from_iter(recorded.filter(|&rank| is_idle(rank)));
    for comm in job.comms.iter().filter(|comm| comm.size.is_some_and(|size| size as usize > comm.members.len())) {
        for member in &comm.members {
            ranks.remove(member);
        }
    }
    ranks.extend(&job.silent_ranks);
    ranks
}
