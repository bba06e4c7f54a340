//! The job's communicators, which the other tables name.

use super::table::{RankList, table};
use crate::model::{Comm, Job, Rank};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

table! {
    /// Each row is a communicator, or a process group.
    #[table(key = "communicators", title = "Communicators")]
    pub struct CommunicatorRow {
        /// The identifier that the other tables use: a hexadecimal id, or the name of a process group.
        pub comm: String,
        /// The description that the job gave the communicator, or else the name of its lanes on the timeline.
        pub name: Option<String>,
        /// The dimension of parallelism that the communicator serves, such as `tp`.
        pub role: Option<String>,
        /// The member ranks that the input names.
        pub ranks: RankList,
        /// The library that created the communicator, and its version.
        pub library: Option<String>,
        /// The number of channels that the library gave the communicator. If the input doesn't say, it is the largest
        /// number of channels or links that any of its operations used.
        pub channels: Option<u32>,
        /// The transports that the communicator has connected, such as `P2P`, `SHM`, `NVLS`, `NET/IB` or `NET/Socket`.
        /// They come from [a capture](hardware.md#connections) or from [NCCL's log](inputs.md#nccls-log).
        pub transports: Option<Vec<&'static str>>,
    }
}

/// What a communicator's operations say about it.
#[derive(Clone, Copy, Default)]
struct Usage {
    has_operations: bool,
    most_channels: Option<u32>,
}

pub fn rows(job: &Job) -> Vec<CommunicatorRow> {
    let mut usages = vec![Usage::default(); job.comms.len()];
    for entry in &job.entries {
        let usage = &mut usages[entry.series.comm.0];
        usage.has_operations = true;
        usage.most_channels = usage.most_channels.max(entry.links);
    }
    // An input that follows its processes saw each communicator being made. In any other, a communicator without
    // operations has lost them to an input that says more, and that input has the communicator too.
    let is_own = |comm: &Comm, usage: &Usage| usage.has_operations || comm.shows.lifetimes;
    let mut setups: FxHashMap<&BTreeSet<Rank>, Vec<&Comm>> = FxHashMap::default();
    let mut members_elsewhere = FxHashSet::default();
    for (comm, usage) in job.comms.iter().zip(&usages) {
        if comm.shows.comm_setup {
            setups.entry(&comm.members).or_default().push(comm);
        } else if is_own(comm, usage) {
            members_elsewhere.insert(&comm.members);
        }
    }

    let mut rows = Vec::new();
    for (comm, usage) in job.comms.iter().zip(&usages) {
        if comm.shows.comm_setup && !members_elsewhere.contains(&comm.members) {
            rows.push(row(comm, usage, &[comm]));
        } else if is_own(comm, usage) {
            rows.push(row(comm, usage, setups.get(&comm.members).map_or(&[], Vec::as_slice)));
        }
    }
    rows
}

/// `setups` are the communicators that it may be in an input that knows their setup. Inputs name communicators
/// differently, so those are all that have its members.
fn row(comm: &Comm, usage: &Usage, setups: &[&Comm]) -> CommunicatorRow {
    CommunicatorRow {
        comm: comm.name.clone(),
        name: comm.description.clone().or_else(|| comm.lane_name.clone()),
        role: comm.role.clone(),
        ranks: RankList::of(&comm.members),
        library: comm.library.clone().or_else(|| agreed(setups, |setup| &setup.library)),
        channels: comm.channels.or_else(|| agreed(setups, |setup| &setup.channels)).or(usage.most_channels),
        transports: comm.transports.clone().or_else(|| agreed(setups, |setup| &setup.transports)),
    }
}

/// A field's value, if all that know it agree.
fn agreed<T: Clone + PartialEq>(setups: &[&Comm], field: fn(&Comm) -> &Option<T>) -> Option<T> {
    let mut known = setups.iter().filter_map(|setup| field(setup).as_ref());
    let first = known.next()?;
    known.all(|other| other == first).then(|| first.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::synthetic::SyntheticJob;

    #[test]
    fn a_communicator_without_operations_is_listed_only_if_its_input_saw_it_being_made() {
        let mut synthetic = SyntheticJob::new(2);
        let [used, _idle, duplicate] = [(); 3].map(|()| synthetic.comm(&[0, 1]));
        synthetic.all_reduce(used, &[0, 0]);
        let mut job = synthetic.finish(10);
        job.comms[used.0].shows.lifetimes = false;
        job.comms[duplicate.0].shows.lifetimes = false;
        assert_eq!(Vec::from_iter(rows(&job).into_iter().map(|row| row.comm)), ["0", "1"]);
    }
}
