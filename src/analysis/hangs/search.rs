//! Finds the operations that ranks wait in: for each rank, the first of each series.

use super::found::{Hang, Numbered};
use super::history::Lives;
use crate::analysis::figures::Sample;
use crate::analysis::rules::Rules;
use crate::model::{Comm, Ending, Entry, Instance, Job, Nanos, Rank, State, Time, op, rank_list};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// A hang says where the kernels of this many ranks stand.
const MOST_STUCK_KERNELS: usize = 4;
/// A series gets so many waits at most, beside its first hang. Each may list all members, so this bounds the work.
const MOST_WAITS: usize = 16;

/// How long ranks have waited in an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitLength {
    /// Usual for this series. It matters only if a hang leads to it.
    Usual,
    /// At least half of what makes a hang.
    Long,
    Hang,
}

/// An operation that some ranks have not ended.
pub struct Wait<'a> {
    pub hang: Hang,
    pub operation: Numbered,
    pub length: WaitLength,
    /// The entries of the waiting ranks.
    pub waiters: Vec<&'a Entry>,
    /// The entries of the ranks that made the call, and whose kernels never started.
    pub queued: Vec<&'a Entry>,
    /// How many members have completed it, if they could not have done so while a waiting rank held back. Otherwise 0.
    pub overtaken_by: usize,
    /// All members have come to the first operation of its kind, which makes connections and may take this long.
    pub is_connecting: bool,
}

/// In order of series and number. `timeout` replaces the rules' time after which a wait is a hang.
pub fn waits<'a>(job: &'a Job, lives: &Lives, timeout: Option<Nanos>, rules: &Rules) -> Vec<Wait<'a>> {
    let mut waits = Vec::new();
    for instances in job.instances.chunk_by(|a, b| a.series == b.series) {
        let comm = job.comm(instances[0].series.comm);
        if !comm.shows.pending_operations {
            continue;
        }
        let progress = progress(job, comm, instances);
        let open = open_positions(job, instances, &progress);
        if !open.is_empty() {
            let patience = Patience::new(job, instances, timeout, rules);
            waits.extend(Search { job, rules, lives, comm, instances, patience, progress }.waits(&open));
        }
    }
    waits
}

/// How far a rank has come in a series, in positions among the series' operations.
#[derive(Clone, Copy, Default)]
struct Positions {
    /// It has called so many. If it lacks one of those, it has only lost that record.
    called: usize,
    completed: usize,
}

fn progress(job: &Job, comm: &Comm, instances: &[Instance]) -> FxHashMap<Rank, Positions> {
    let mut progress: FxHashMap<Rank, Positions> = FxHashMap::default();
    for (position, instance) in instances.iter().enumerate() {
        for entry in job.entries_of(instance) {
            let own = progress.entry(entry.rank).or_default();
            own.called = position + 1;
            if entry.state == State::Done && entry.ending != Ending::Unsure {
                own.completed = position + 1;
            }
        }
    }
    if instances[0].series.pair.is_none() {
        let up_to = |seq: u64| instances.partition_point(|instance| instance.seq <= seq);
        for (&rank, reached) in &comm.reached {
            let own = progress.entry(rank).or_default();
            own.called = own.called.max(reached.called.map_or(0, up_to));
            own.completed = own.completed.max(up_to(reached.completed));
        }
    }
    progress
}

/// The positions of the operations that are pending, or that some member has not reached.
fn open_positions(job: &Job, instances: &[Instance], progress: &FxHashMap<Rank, Positions>) -> Vec<usize> {
    let has_all_members = progress.len() >= job.members_of(&instances[0]).len();
    let called_by_all = if has_all_members { progress.values().map(|own| own.called).min().unwrap_or(0) } else { 0 };
    let mut open = Vec::new();
    for (position, instance) in instances.iter().enumerate() {
        if position >= called_by_all || job.entries_of(instance).iter().any(|entry| entry.state == State::Pending) {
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
    /// For the first operation of a kind, once all members have come.
    for_connections: Nanos,
    /// A shorter wait is only an operation under way.
    least_followed: Nanos,
}

impl Patience {
    fn new(job: &Job, instances: &[Instance], timeout: Option<Nanos>, rules: &Rules) -> Patience {
        let least_followed = rules.hang_wait.min(timeout.unwrap_or(Nanos::MAX)) / rules.cut_wait_parts;
        if let Some(timeout) = timeout {
            return Patience { for_kernel: timeout, for_call: timeout, for_connections: timeout, least_followed };
        }
        let mut durations = Vec::new();
        let mut first_calls = Vec::new();
        // The first operation makes connections, and says nothing about the others.
        for instance in &instances[1..] {
            let entries = job.entries_of(instance);
            durations.extend(entries.iter().filter_map(Entry::nanos));
            first_calls.extend(entries.iter().filter_map(|entry| Some(entry.call?.start)).min());
        }
        Patience {
            for_kernel: too_long(Sample::from_iter(durations), rules),
            for_call: too_long(first_calls.windows(2).map(|pair| pair[1] - pair[0]).collect(), rules),
            for_connections: rules.connecting_wait,
            least_followed,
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
    called: usize,
    /// Until when it and all the members before it in the list were alive. None if that is unknown for any of them.
    all_alive_until: Option<Time>,
}

/// A rank that is waiting in an operation.
struct Stuck<'a> {
    entry: &'a Entry,
    /// None if the input has no times. Such an input is written because the job hangs.
    nanos: Option<Nanos>,
    /// From this length on, its wait is a hang.
    patience: Nanos,
    /// The part of its wait that doesn't count.
    excused: Nanos,
}

impl<'a> Stuck<'a> {
    fn new(entry: &'a Entry, nanos: Option<Nanos>, patience: Nanos) -> Stuck<'a> {
        Stuck { entry, nanos, patience, excused: 0 }
    }

    fn length(&self) -> WaitLength {
        match self.nanos.map(|nanos| nanos - self.excused) {
            Some(nanos) if nanos < self.patience / 2 => WaitLength::Usual,
            Some(nanos) if nanos < self.patience => WaitLength::Long,
            _ => WaitLength::Hang,
        }
    }
}

/// One operation's members, by what they are doing.
struct Scene<'a, 'w> {
    position: usize,
    stuck: Vec<Stuck<'a>>,
    queued: Vec<&'a Entry>,
    /// Those that never called it.
    missing: &'w [Watched],
}

struct Search<'a, 's> {
    job: &'a Job,
    rules: &'s Rules,
    lives: &'s Lives<'s>,
    comm: &'a Comm,
    instances: &'a [Instance],
    patience: Patience,
    progress: FxHashMap<Rank, Positions>,
}

/// Whether the input shows what a member was doing at its end.
pub fn shows_last_state(job: &Job, comm: &Comm, rank: Rank) -> bool {
    job.ranks.contains_key(&rank) && (comm.reached.is_empty() || comm.reached.contains_key(&rank))
}

fn has_started(entry: &Entry) -> bool {
    entry.gpu.is_some() || entry.has_started
}

impl<'a> Search<'a, '_> {
    fn waits(&self, open: &[usize]) -> Vec<Wait<'a>> {
        let mut waits = Vec::new();
        let mut waiting = FxHashSet::default();
        let mut has_hang = false;
        let mut watched = self.watched(&self.instances[0]);
        let completed_by_any = self.progress.values().map(|own| own.completed).max().unwrap_or(0);
        for &position in open {
            let instance = &self.instances[position];
            // Only its own entries name the ends of a transfer.
            if instance.series.pair.is_some() {
                watched = self.watched(instance);
            }
            let missing = &watched[..watched.partition_point(|member| member.called <= position)];
            let Some(scene) = self.scene(position, missing) else { continue };
            let is_hang = scene.stuck.iter().any(|stuck| stuck.length() == WaitLength::Hang);
            let is_first_hang = !has_hang && is_hang && (position >= completed_by_any || !missing.is_empty());
            let has_new_waiter = scene.stuck.iter().any(|stuck| !waiting.contains(&stuck.entry.rank));
            if is_first_hang || (has_new_waiter && waits.len() < MOST_WAITS) {
                has_hang |= is_first_hang;
                waiting.extend(scene.stuck.iter().map(|stuck| stuck.entry.rank));
                waits.push(self.wait(scene));
            }
        }
        waits
    }

    /// The members that got least far come first, so those that are missing from any operation are a prefix.
    fn watched(&self, instance: &Instance) -> Vec<Watched> {
        let mut watched = Vec::new();
        for rank in
            self.job.members_of(instance).into_iter().filter(|&rank| shows_last_state(self.job, self.comm, rank))
        {
            let last_alive = self.job.ranks[&rank].info.last_alive;
            if !self.comm.shows.lifetimes || last_alive.is_some() {
                let called = self.progress.get(&rank).map_or(0, |own| own.called);
                watched.push(Watched { rank, called, all_alive_until: last_alive });
            }
        }
        watched.sort_by_key(|member| member.called);
        for index in 1..watched.len() {
            watched[index].all_alive_until = watched[index].all_alive_until.min(watched[index - 1].all_alive_until);
        }
        watched
    }

    /// None if no rank has waited in the operation for long enough to matter.
    fn scene<'w>(&self, position: usize, missing: &'w [Watched]) -> Option<Scene<'a, 'w>> {
        let entries = self.job.entries_of(&self.instances[position]);
        let is_timed = entries.iter().any(has_started);
        let mut scene = Scene { position, stuck: Vec::new(), queued: Vec::new(), missing };
        for entry in entries {
            if is_timed && self.is_queued(entry, position) {
                scene.queued.push(entry);
            } else {
                scene.stuck.extend(self.stuck(entry, missing, is_timed));
            }
        }
        if missing.is_empty() {
            allow_for_completion(entries, &mut scene.stuck);
        }
        let matters = |stuck: &Stuck| stuck.nanos.is_none_or(|nanos| nanos >= self.patience.least_followed);
        scene.stuck.iter().any(matters).then_some(scene)
    }

    /// Whether a rank has made the call, but its kernel is queued behind something else. Another rank's has started.
    fn is_queued(&self, entry: &Entry, position: usize) -> bool {
        if !self.comm.shows.lifetimes {
            return entry.state == State::Pending && !has_started(entry);
        }
        // Where ranks need not meet, they need not be timed alike, so the rank's previous operation must have been timed.
        let was_timed = || {
            let previous =
                position.checked_sub(1).map_or(&[][..], |before| self.job.entries_of(&self.instances[before]));
            let own = previous.binary_search_by_key(&entry.rank, |other| other.rank);
            own.is_ok_and(|index| has_started(&previous[index]))
        };
        entry.state == State::Called && (op::waits_for_all(entry.op) || was_timed())
    }

    /// None if the rank is not waiting. `is_timed` says whether any rank has GPU times of the operation.
    fn stuck(&self, entry: &'a Entry, missing: &[Watched], is_timed: bool) -> Option<Stuck<'a>> {
        let info = &self.job.ranks[&entry.rank].info;
        // An abort or a peer's exit cuts a wait short.
        let when_cut = self.patience.for_kernel / self.rules.cut_wait_parts;
        if entry.state == State::Pending {
            let nanos = entry.gpu.or(entry.call).filter(|_| self.comm.shows.lifetimes).map(|interval| interval.nanos());
            return Some(Stuck::new(entry, nanos, if info.aborted { when_cut } else { self.patience.for_kernel }));
        }
        let missing_alive_until = missing.last()?.all_alive_until;
        if entry.state == State::Called {
            let nanos = info.last_alive? - self.lives.last_active(entry.rank)?;
            let is_waiting = !is_timed && (info.aborted || !info.exited);
            return is_waiting.then_some(Stuck::new(entry, Some(nanos), self.patience.for_call));
        }
        // The operation has ended without ranks that it needs. Either it failed, or they have only lost their records
        // of it, which can't be if those go on without a gap.
        let needs_them = op::waits_for_all(entry.op) || (entry.op.is_p2p() && !entry.sends());
        let they_outlive =
            missing_alive_until.zip(entry.start()).is_some_and(|(alive, start)| alive - start > when_cut);
        let was_cut = info.aborted || (they_outlive && self.job.lost_events == 0);
        (needs_them && was_cut).then(|| Stuck::new(entry, entry.gpu.map(|gpu| gpu.nanos()), when_cut))
    }

    fn wait(&self, scene: Scene<'a, '_>) -> Wait<'a> {
        let Scene { position, stuck, queued, missing } = scene;
        let instance = &self.instances[position];
        let operation = Numbered::new(stuck[0].entry, instance.seq);
        let members = self.job.members_of(instance);
        let never_called = missing.iter().map(|member| member.rank);
        let missing = BTreeSet::from_iter(never_called.chain(queued.iter().map(|entry| entry.rank)));
        let hang = Hang {
            operation: Some(operation),
            waiting: stuck.iter().map(|stuck| stuck.entry.rank).collect(),
            absent: members.iter().copied().filter(|&rank| !shows_last_state(self.job, self.comm, rank)).collect(),
            waited: stuck.iter().filter_map(|stuck| stuck.nanos).max(),
            stuck_in: kernel_places(&stuck, &missing),
            missing,
            ..Hang::default()
        };
        let is_patient = hang.waited.is_some_and(|waited| waited < self.patience.for_connections);
        Wait {
            operation,
            length: stuck.iter().map(Stuck::length).max().unwrap_or(WaitLength::Usual),
            waiters: stuck.iter().map(|stuck| stuck.entry).collect(),
            queued,
            overtaken_by: self.overtaken_by(position, operation, &hang, &members),
            is_connecting: is_patient && hang.missing.is_empty() && self.is_first_of_its_kind(position, operation),
            hang,
        }
    }

    fn overtaken_by(&self, position: usize, operation: Numbered, hang: &Hang, members: &BTreeSet<Rank>) -> usize {
        let others = members.difference(&hang.waiting);
        let has_completed = |rank: &&Rank| self.progress.get(rank).is_some_and(|own| own.completed > position);
        let completed = others.clone().filter(has_completed).count();
        let none_needs_it = op::waits_for_all(operation.op) || completed == others.count();
        if hang.missing.is_empty() && none_needs_it { completed } else { 0 }
    }

    fn is_first_of_its_kind(&self, position: usize, operation: Numbered) -> bool {
        let is_alike = |instance: &Instance| {
            operation.op.is_p2p() || self.job.entries_of(instance).iter().any(|entry| entry.op == operation.op)
        };
        self.instances[0].seq == 0 && !self.instances[..position].iter().any(is_alike)
    }
}

/// Once a rank has completed an operation that needs all ranks, the others' waits so far had a cause that is gone. Their
/// records may just end a moment too early.
fn allow_for_completion(entries: &[Entry], all_stuck: &mut [Stuck]) {
    let completed = entries.iter().filter(|entry| op::waits_for_all(entry.op) && entry.nanos().is_some());
    let Some(first_end) = completed.filter_map(|entry| Some(entry.gpu?.end)).min() else { return };
    for stuck in all_stuck {
        if let Some(start) = stuck.entry.start() {
            stuck.excused = (first_end - start).max(0);
        }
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
