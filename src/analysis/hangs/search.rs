//! Finds the first operation of each series that hangs.

use super::found::Hang;
use crate::analysis::figures::Sample;
use crate::analysis::rules::Rules;
use crate::model::{Entry, Instance, Job, Nanos, Rank, Series, Shows, State, Time, op, rank_list};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// A hang says where the kernels of this many ranks stand.
const MOST_STUCK_KERNELS: usize = 4;

/// `timeout` replaces the rules' time after which a wait is a hang.
pub fn first_hangs(job: &Job, timeout: Option<Nanos>, rules: &Rules) -> BTreeMap<Series, Hang> {
    let mut last_active = None;
    let mut hangs = BTreeMap::new();
    for instances in job.instances.chunk_by(|a, b| a.series == b.series) {
        let series = instances[0].series;
        let shows = job.comm(series.comm).shows;
        if !shows.pending_operations {
            continue;
        }
        let reached = positions_reached(job, instances);
        let open = open_positions(job, instances, &reached);
        if open.is_empty() {
            continue;
        }
        let search = Search {
            job,
            rules,
            shows,
            last_active: last_active.get_or_insert_with(|| last_activity(job)),
            patience: Patience::new(job, instances, timeout, rules),
            reached,
        };
        if let Some(hang) = search.first_hang(instances, &open) {
            hangs.insert(series, hang);
        }
    }
    hangs
}

/// When each rank last began or ended anything.
fn last_activity(job: &Job) -> FxHashMap<Rank, Time> {
    let mut latest: FxHashMap<Rank, Time> = FxHashMap::default();
    for entry in &job.entries {
        let on_gpu = entry.gpu.map(|gpu| if entry.state == State::Done { gpu.end } else { gpu.start });
        if let Some(time) = on_gpu.max(entry.call.map(|call| call.start)) {
            let known = latest.entry(entry.rank).or_insert(time);
            *known = time.max(*known);
        }
    }
    latest
}

/// For each rank, how many of a series' operations there are up to its last. If it lacks one of those, it has only lost
/// that record.
fn positions_reached(job: &Job, instances: &[Instance]) -> FxHashMap<Rank, usize> {
    let mut reached = FxHashMap::default();
    for (position, instance) in instances.iter().enumerate() {
        for entry in job.entries_of(instance) {
            reached.insert(entry.rank, position + 1);
        }
    }
    reached
}

/// The positions of the operations that are pending, or that some member has not reached.
fn open_positions(job: &Job, instances: &[Instance], reached: &FxHashMap<Rank, usize>) -> Vec<usize> {
    let has_all_members = reached.len() >= job.members_of(&instances[0]).len();
    let reached_by_all = if has_all_members { reached.values().copied().min().unwrap_or(0) } else { 0 };
    let mut open = Vec::new();
    for (position, instance) in instances.iter().enumerate() {
        if position >= reached_by_all || job.entries_of(instance).iter().any(|entry| entry.state == State::Pending) {
            open.push(position);
        }
    }
    open
}

/// After how long a wait in a series is a hang.
struct Patience {
    /// For a kernel that has not ended.
    for_kernel: Nanos,
    /// For a rank that makes no further call, where kernels were not timed.
    for_call: Nanos,
}

impl Patience {
    fn new(job: &Job, instances: &[Instance], timeout: Option<Nanos>, rules: &Rules) -> Patience {
        if let Some(timeout) = timeout {
            return Patience { for_kernel: timeout, for_call: timeout };
        }
        let mut durations = Vec::new();
        let mut first_calls = Vec::new();
        for instance in instances {
            let entries = job.entries_of(instance);
            let not_aborted = entries.iter().filter(|entry| !job.ranks[&entry.rank].info.aborted);
            durations.extend(not_aborted.filter_map(Entry::nanos));
            first_calls.extend(entries.iter().filter_map(|entry| Some(entry.call?.start)).min());
        }
        Patience {
            for_kernel: too_long(Sample::from_iter(durations), rules),
            for_call: too_long(first_calls.windows(2).map(|pair| pair[1] - pair[0]).collect(), rules),
        }
    }
}

/// The time that is too long, given the job's own times.
fn too_long(usual: Sample, rules: &Rules) -> Nanos {
    let long = usual.percentile(rules.hang_percentile).filter(|_| usual.count() >= rules.hang_least_times);
    long.unwrap_or(0).saturating_mul(rules.hang_ratio).max(rules.hang_wait)
}

/// A member whose absence from an operation would show.
struct Watched {
    rank: Rank,
    reached: usize,
    /// Until when it and all the members before it in the list were alive. None if that is unknown for any of them.
    all_alive_until: Option<Time>,
}

/// A rank that is waiting in an operation.
struct Stuck<'a> {
    entry: &'a Entry,
    nanos: Option<Nanos>,
    /// From this length on, its wait is a hang.
    patience: Nanos,
}

struct Search<'a> {
    job: &'a Job,
    rules: &'a Rules,
    shows: Shows,
    last_active: &'a FxHashMap<Rank, Time>,
    patience: Patience,
    reached: FxHashMap<Rank, usize>,
}

impl Search<'_> {
    fn first_hang(&self, instances: &[Instance], open: &[usize]) -> Option<Hang> {
        let mut watched = self.watched(&instances[0]);
        for &position in open {
            let instance = &instances[position];
            // Only its own entries name the ends of a transfer.
            if instance.series.pair.is_some() {
                watched = self.watched(instance);
            }
            let missing = &watched[..watched.partition_point(|member| member.reached <= position)];
            if let Some(hang) = self.hang(instance, missing) {
                return Some(hang);
            }
        }
        None
    }

    /// The members that got least far come first, so those that are missing from any operation are a prefix.
    fn watched(&self, instance: &Instance) -> Vec<Watched> {
        let mut watched = Vec::new();
        for rank in self.job.members_of(instance) {
            let Some(data) = self.job.ranks.get(&rank) else { continue };
            if !self.shows.lifetimes || data.info.last_alive.is_some() {
                let reached = self.reached.get(&rank).copied().unwrap_or(0);
                watched.push(Watched { rank, reached, all_alive_until: data.info.last_alive });
            }
        }
        watched.sort_by_key(|member| member.reached);
        for index in 1..watched.len() {
            watched[index].all_alive_until = watched[index].all_alive_until.min(watched[index - 1].all_alive_until);
        }
        watched
    }

    fn hang(&self, instance: &Instance, missing: &[Watched]) -> Option<Hang> {
        let entries = self.job.entries_of(instance);
        let is_timed = entries.iter().any(|entry| entry.gpu.is_some());
        let stuck: Vec<Stuck> = entries.iter().filter_map(|entry| self.stuck(entry, missing, is_timed)).collect();
        if !stuck.iter().any(|stuck| stuck.nanos.is_none_or(|nanos| nanos >= stuck.patience)) {
            return None;
        }
        let mut missing: BTreeSet<Rank> = missing.iter().map(|member| member.rank).collect();
        for entry in entries {
            // The rank has made the call, but its kernel is queued behind something else.
            if is_timed && entry.state == State::Called && op::waits_for_all(entry.op) {
                missing.insert(entry.rank);
            }
        }
        let mut absent = self.job.members_of(instance);
        absent.retain(|rank| !self.job.ranks.contains_key(rank));
        Some(Hang {
            comm: instance.series.comm,
            seq: instance.seq,
            op: stuck[0].entry.op,
            waiting: stuck.iter().map(|stuck| stuck.entry.rank).collect(),
            waited: stuck.iter().filter_map(|stuck| stuck.nanos).max(),
            stuck_in: kernel_places(&stuck, &missing),
            missing,
            absent,
        })
    }

    /// None if the rank is not waiting. `is_timed` says whether any rank has GPU times of the operation.
    fn stuck<'e>(&self, entry: &'e Entry, missing: &[Watched], is_timed: bool) -> Option<Stuck<'e>> {
        if entry.state == State::Pending {
            let nanos = entry.gpu.or(entry.call).map(|interval| interval.nanos());
            return Some(Stuck { entry, nanos, patience: self.patience.for_kernel });
        }
        let missing_alive_until = missing.last()?.all_alive_until;
        let info = &self.job.ranks[&entry.rank].info;
        if entry.state == State::Called {
            let nanos = info.last_alive? - *self.last_active.get(&entry.rank)?;
            let is_waiting = !is_timed && (info.aborted || !info.exited);
            return is_waiting.then_some(Stuck { entry, nanos: Some(nanos), patience: self.patience.for_call });
        }
        // The kernel has ended without ranks that it needs. Either it was aborted, or they have only lost their records
        // of it, which can't be if those go on without a gap.
        let patience = self.patience.for_kernel / self.rules.cut_wait_parts;
        let needs_them = op::waits_for_all(entry.op) || (entry.op.is_p2p() && !entry.sends());
        let they_outlive =
            missing_alive_until.zip(entry.start()).is_some_and(|(alive, start)| alive - start > patience);
        let was_cut = info.aborted || (they_outlive && self.job.lost_events == 0);
        (needs_them && was_cut).then(|| Stuck { entry, nanos: entry.gpu.map(|gpu| gpu.nanos()), patience })
    }
}

/// The `stuck_in` cell of a hang. The kernels that wait for a missing rank say most, so they come first.
fn kernel_places(stuck: &[Stuck], missing: &BTreeSet<Rank>) -> Option<String> {
    let mut kernels: Vec<_> =
        stuck.iter().filter_map(|stuck| Some((stuck.entry.rank, stuck.entry.stuck_in.as_deref()?))).collect();
    kernels.sort_by_key(|(_, place)| !place.peers.iter().any(|peer| missing.contains(peer)));
    let mut places = Vec::new();
    for (rank, place) in kernels.into_iter().take(MOST_STUCK_KERNELS) {
        let mut text = format!("rank {rank} waits in {}", place.primitive);
        if !place.peers.is_empty() {
            text += &format!(" for rank {}", rank_list(place.peers.iter().copied()));
        }
        places.push(text);
    }
    (!places.is_empty()).then(|| places.join(", "))
}
