//! Tells whether two tools' files can be read as one run.

use crate::model::{Interval, LocalTime, Nanos, Rank, RankInfo};
use rustc_hash::FxHashSet;

/// Hosts' wall clocks may be so far apart. Inputs with a longer pause between them were not recorded together.
const LEAST_PAUSE: Nanos = 60_000_000_000;

/// Where and when an input was recorded, as far as it says.
#[derive(Default)]
pub struct Footprint {
    /// Without their domains, since tools differ in whether they give those.
    hosts: FxHashSet<String>,
    pids: FxHashSet<u32>,
    /// The ranks whose compute kernels it has. A process can be under only one profiler of kernels at a time.
    pub profiled_ranks: FxHashSet<Rank>,
    /// From its first event to its last.
    pub time: Option<Interval<LocalTime>>,
    /// Its times count from a boot or from its own start, and not on the wall clock.
    pub has_own_clock: bool,
}

impl Footprint {
    pub fn of_ranks<'a>(ranks: impl Iterator<Item = &'a RankInfo>) -> Footprint {
        let mut footprint = Footprint::default();
        for rank in ranks {
            let host = rank.host.as_deref().and_then(|host| host.split('.').next());
            footprint.hosts.extend(host.map(str::to_lowercase));
            footprint.pids.extend(rank.pid);
        }
        footprint
    }

    /// Why the two can't be read together, if they can't. Neither processes nor times are proof by themselves: a container
    /// renames hosts and pids, and one run may be profiled at its start and dumped at its end.
    pub fn conflict_with(&self, other: &Footprint) -> Option<&'static str> {
        if self.has_own_clock || other.has_own_clock {
            return Some("the two have no clock in common");
        }
        if !self.profiled_ranks.is_disjoint(&other.profiled_ranks) {
            return Some("each has the kernels of the same rank");
        }
        let has_other_processes =
            have_none_in_common(&self.hosts, &other.hosts) || have_none_in_common(&self.pids, &other.pids);
        let (own, others) = self.time.zip(other.time)?;
        let pause = own.start.max(others.start).0.saturating_sub(own.end.min(others.end).0);
        (has_other_processes && pause > LEAST_PAUSE).then_some("they are of other processes, at another time")
    }
}

/// False if either is unknown.
fn have_none_in_common<T: Eq + std::hash::Hash>(a: &FxHashSet<T>, b: &FxHashSet<T>) -> bool {
    !a.is_empty() && !b.is_empty() && a.is_disjoint(b)
}
