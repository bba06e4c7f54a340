//! Operations that never ended: who waits, who never came, and who is at the root.

use super::Finding;
use super::table::{Sample, Table, micros, row, time};
use crate::model::job::{Entry, Job, Source, State, UNKNOWN_OP, has_one_size, rank_list, waits_for_all};
use crate::model::matching::Instance;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};

/// A shorter wait is no hang, nor one that isn't twice as long as the job's own long ones.
const LEAST_WAIT_NANOS: i64 = 500_000_000;
/// So many hangs, and so many ranks of each, get words of their own. The table has all.
const MOST_TOLD: usize = 4;

pub struct Hangs {
    pub table: Table,
    pub mismatches: Table,
    pub stalled: Vec<u32>,
    pub findings: Vec<Finding>,
}

struct Hang<'a> {
    instance: &'a Instance,
    waiting: Vec<&'a Entry>,
    missing: BTreeSet<u32>,
    /// Members that aren't in the input.
    absent: BTreeSet<u32>,
    nanos: Option<i64>,
}

fn entries<'a>(job: &'a Job, instance: &'a Instance) -> impl Iterator<Item = &'a Entry> + Clone {
    instance.entries.iter().map(|&index| &job.entries[index])
}

fn last_heard(entry: &Entry) -> Option<i64> {
    entry
        .gpu
        .map(|(start, end)| if entry.state == State::Done { end } else { start })
        .max(entry.call.map(|call| call.0))
}

/// The first operation of a series that hangs. `active` says when each rank last began or ended anything.
fn first_hang<'a>(
    job: &'a Job,
    series: &'a [Instance],
    active: &FxHashMap<u32, i64>,
    timeout: Option<i64>,
) -> Option<Hang<'a>> {
    let source = job.comms[series[0].series.comm].source;
    let all = || series.iter().flat_map(|instance| entries(job, instance));
    if !matches!(source, Source::Capture | Source::FlightRecorder) {
        return None;
    }
    // A rank that has a later one has only lost this one's record.
    let mut latest: FxHashMap<u32, usize> = FxHashMap::default();
    series
        .iter()
        .enumerate()
        .for_each(|(position, instance)| latest.extend(entries(job, instance).map(|entry| (entry.rank, position))));
    let common = if latest.len() < series[0].members(job).len() {
        0
    } else {
        latest.values().min().map_or(0, |least| least + 1)
    };
    if common == series.len() && all().all(|entry| entry.state != State::Pending) {
        return None;
    }
    let patience = |times: Sample| {
        timeout.unwrap_or_else(|| {
            times
                .percentile(99)
                .filter(|_| times.count() >= 10)
                .map_or(0, |long| long.saturating_mul(2))
                .max(LEAST_WAIT_NANOS)
        })
    };
    let calls: Vec<i64> = series
        .iter()
        .filter_map(|instance| entries(job, instance).filter_map(|entry| entry.call).min())
        .map(|call| call.0)
        .collect();
    let aborted = FxHashSet::from_iter(latest.keys().filter(|rank| job.ranks[rank].aborted));
    let (for_kernel, for_call) = (
        patience(all().filter(|entry| !aborted.contains(&entry.rank)).filter_map(Entry::nanos).collect()),
        patience(calls.windows(2).map(|pair| pair[1] - pair[0]).collect()),
    );

    for (position, instance) in series.iter().enumerate() {
        let own = || entries(job, instance);
        if position < common && own().all(|entry| entry.state != State::Pending) {
            continue;
        }
        let (present, absent): (BTreeSet<u32>, BTreeSet<u32>) =
            instance.members(job).into_iter().partition(|rank| job.ranks.contains_key(rank));
        let is_watched = |rank: &u32| source != Source::Capture || job.ranks[rank].last_alive.is_some();
        let mut missing: BTreeSet<u32> = present
            .into_iter()
            .filter(|rank| is_watched(rank) && latest.get(rank).is_none_or(|&latest| latest < position))
            .collect();
        let is_timed = own().any(|entry| entry.gpu.is_some());
        // Their records go on without it, and have no gaps.
        let outlive = |entry: &Entry| {
            job.lost_events == 0
                && missing.iter().all(|rank| {
                    job.ranks[rank]
                        .last_alive
                        .zip(entry.start())
                        .is_some_and(|(alive, start)| alive - start > for_kernel / 2)
                })
        };
        let waited = |entry: &Entry| {
            let data = &job.ranks[&entry.rank];
            let needs_them = !missing.is_empty() && (waits_for_all(entry.op) || entry.op.is_p2p() && !entry.sends());
            match entry.state {
                State::Pending => Some((entry.gpu.or(entry.call).map(|(start, end)| end - start), for_kernel)),
                // An abort ends the kernel.
                State::Done if needs_them && (data.aborted || outlive(entry)) => {
                    Some((entry.gpu.map(|(start, end)| end - start), for_kernel / 2))
                }
                State::Called if !is_timed && !missing.is_empty() && (data.aborted || !data.exited) => {
                    Some((Some(data.last_alive? - active.get(&entry.rank)?), for_call))
                }
                _ => None,
            }
        };
        let waits: Vec<_> = own().filter_map(|entry| Some((entry, waited(entry)?))).collect();
        if !waits.iter().any(|(_, (nanos, least))| nanos.is_none_or(|nanos| nanos >= *least)) {
            continue;
        }
        // It has made the call, but its kernel is queued behind something else.
        let is_queued = |entry: &&Entry| is_timed && entry.state == State::Called && waits_for_all(entry.op);
        missing.extend(own().filter(is_queued).map(|entry| entry.rank));
        let nanos = waits.iter().filter_map(|(_, (nanos, _))| *nanos).max();
        return Some(Hang {
            instance,
            waiting: waits.into_iter().map(|(entry, _)| entry).collect(),
            missing,
            absent,
            nanos,
        });
    }
    None
}

/// The ranks by what they called, the fewest first, if they disagree.
fn mismatch(job: &Job, instance: &Instance) -> Option<Vec<(String, Vec<u32>)>> {
    let known = || entries(job, instance).filter(|entry| entry.op != UNKNOWN_OP);
    let has_sizes = known().all(|entry| entry.bytes.is_some() && has_one_size(entry.op));
    let call = |entry: &Entry| (Some(entry.op).filter(|op| !op.is_p2p()), entry.bytes.filter(|_| has_sizes));
    let first = call(known().next()?);
    // Without numbers, two that differ were never taken for one.
    if known().all(|entry| call(entry) == first) || job.comms[instance.series.comm].is_mixed {
        return None;
    }
    let mut calls: BTreeMap<String, Vec<u32>> = BTreeMap::new();
    for entry in known() {
        let size = call(entry).1.map_or(String::new(), |bytes| format!(" of {bytes} bytes"));
        calls.entry(format!("{}{size}", entry.op.name())).or_default().push(entry.rank);
    }
    let mut calls = Vec::from_iter(calls);
    calls.sort_by_key(|(_, ranks)| ranks.len());
    Some(calls)
}

/// The ranks that never came and wait for nothing. Where ranks wait for each other in a circle, the fewest that do.
fn roots(job: &Job, hangs: &[Hang]) -> BTreeSet<u32> {
    let waiters =
        |hangs: &[&Hang]| hangs.iter().flat_map(|hang| &hang.waiting).map(|entry| entry.rank).collect::<BTreeSet<_>>();
    let mut left: Vec<&Hang> = hangs.iter().collect();
    let waiting = waiters(&left);
    let mut roots: BTreeSet<u32> = hangs.iter().flat_map(|hang| hang.missing.difference(&waiting)).copied().collect();
    // All came, and one died.
    for hang in hangs.iter().filter(|hang| hang.missing.is_empty()) {
        let alive = || hang.waiting.iter().filter_map(|entry| Some((job.ranks[&entry.rank].last_alive?, entry.rank)));
        let first_gone = alive().min().map(|(time, _)| time + LEAST_WAIT_NANOS / 2);
        let gone: Vec<_> = alive().filter(|(time, _)| Some(*time) <= first_gone).map(|(_, rank)| rank).collect();
        roots.extend(gone.iter().filter(|_| gone.len() * 2 <= hang.waiting.len()));
    }
    while roots.is_empty() && !left.is_empty() {
        let (count, waiting, missing) =
            (left.len(), waiters(&left), left.iter().flat_map(|hang| &hang.missing).copied().collect::<BTreeSet<_>>());
        left.retain(|hang| {
            !hang.missing.is_disjoint(&waiting) && hang.waiting.iter().any(|entry| missing.contains(&entry.rank))
        });
        if left.len() == count {
            let fewest = left.iter().map(|hang| hang.missing.len()).min();
            roots.extend(left.iter().filter(|hang| Some(hang.missing.len()) == fewest).flat_map(|hang| &hang.missing));
        }
    }
    roots
}

impl Hang<'_> {
    fn waiting_ranks(&self) -> BTreeSet<u32> {
        self.waiting.iter().map(|entry| entry.rank).collect()
    }

    fn stuck_in(&self) -> Option<String> {
        let place = |entry: &&Entry| {
            let (primitive, peers) = entry.stuck_in.as_deref()?;
            let peers = if peers.is_empty() {
                String::new()
            } else {
                format!(" for rank {}", rank_list(peers.iter().copied()))
            };
            Some(format!("rank {} waits in {primitive}{peers}", entry.rank))
        };
        // Those next to a rank that never came say most.
        let mut stuck: Vec<_> = self.waiting.iter().filter(|entry| entry.stuck_in.is_some()).collect();
        stuck.sort_by_key(|entry| {
            !entry.stuck_in.iter().flat_map(|stuck| &stuck.1).any(|peer| self.missing.contains(peer))
        });
        (!stuck.is_empty()).then(|| stuck.into_iter().take(MOST_TOLD).filter_map(place).collect::<Vec<_>>().join(", "))
    }

    fn sentence(&self, job: &Job) -> String {
        let (op, seq, comm) =
            (self.waiting[0].op.name(), self.instance.seq, &job.comms[self.instance.series.comm].name);
        let since = self.nanos.map_or(String::new(), |nanos| format!(" for {}", time(nanos)));
        let who = match (self.missing.is_empty(), self.absent.is_empty()) {
            (false, _) => format!("rank {} never came", rank_list(self.missing.iter().copied())),
            (true, false) => format!("rank {} is not in the input", rank_list(self.absent.iter().copied())),
            (true, true) => "all ranks in the input came".to_owned(),
        };
        let inside = self.stuck_in().map_or(String::new(), |places| format!(" In the kernel, {places}."));
        format!(
            "A hang in {op} {seq} of communicator {comm}: rank {} waited{since}, and {who}.{inside}",
            rank_list(self.waiting_ranks())
        )
    }
}

fn described(job: &Job, ranks: &BTreeSet<u32>) -> String {
    let some = ranks.iter().take(2 * MOST_TOLD).map(|&rank| job.describe(rank)).collect::<Vec<_>>().join(", ");
    if ranks.len() > 2 * MOST_TOLD {
        format!("rank {}, among them {some}", rank_list(ranks.iter().copied()))
    } else {
        some
    }
}

pub fn find(job: &Job, instances: &[Instance], timeout: Option<i64>) -> Hangs {
    let mut active: FxHashMap<u32, i64> = FxHashMap::default();
    for (rank, time) in job.entries.iter().filter_map(|entry| Some((entry.rank, last_heard(entry)?))) {
        active.entry(rank).and_modify(|latest| *latest = time.max(*latest)).or_insert(time);
    }
    let all_series = || instances.chunk_by(|a, b| a.series == b.series);
    let mut hangs: Vec<Hang> = all_series().filter_map(|series| first_hang(job, series, &active, timeout)).collect();
    let (mut stalled, mut findings) = (roots(job, &hangs), Vec::new());

    let mut mismatches = Table::new("mismatches", "Ranks that disagree about an operation", "comm seq call ranks");
    for (instance, calls) in
        all_series().filter_map(|series| series.iter().find_map(|instance| Some((instance, mismatch(job, instance)?))))
    {
        let comm = &job.comms[instance.series.comm].name;
        calls.iter().for_each(|(call, ranks)| row!(mismatches, comm, instance.seq, call, ranks));
        let (most, others) = calls.split_last().expect("a mismatch has two calls");
        let has_majority = others.iter().all(|(_, ranks)| ranks.len() < most.1.len());
        let odd: BTreeSet<u32> =
            if has_majority { others } else { &calls }.iter().flat_map(|(_, ranks)| ranks).copied().collect();
        if hangs.iter().any(|hang| hang.instance.series == instance.series && hang.missing.is_empty()) {
            stalled.extend(&odd);
        }
        let told = calls
            .iter()
            .take(MOST_TOLD)
            .map(|(call, ranks)| format!("rank {} called {call}", rank_list(ranks.iter().copied())));
        let text = format!(
            "Ranks disagree about operation {} of communicator {comm}: {}. Look at {}.",
            instance.seq,
            told.collect::<Vec<_>>().join("; "),
            described(job, &odd)
        );
        findings.push(Finding { kind: "mismatch", ranks: odd.into_iter().collect(), text });
    }

    hangs.sort_by_key(|hang| hang.missing.is_disjoint(&stalled));
    let mut table = Table::new(
        "hangs",
        "Operations that hang",
        "comm seq op waiting_ranks missing_ranks absent_ranks waited_us stuck_in",
    );
    for hang in &hangs {
        let comm = &job.comms[hang.instance.series.comm].name;
        row!(
            table,
            comm,
            hang.instance.seq,
            hang.waiting[0].op.name(),
            hang.waiting_ranks(),
            hang.missing,
            hang.absent,
            micros(hang.nanos),
            hang.stuck_in()
        );
    }
    let root = (!stalled.is_empty()).then(|| {
        let count = if hangs.len() > 1 { format!(" in {} operations", hangs.len()) } else { String::new() };
        Finding {
            kind: "stalled",
            ranks: stalled.iter().copied().collect(),
            text: format!("The job hangs{count} because of {}.", described(job, &stalled)),
        }
    });
    let told = hangs.iter().take(MOST_TOLD).map(|hang| Finding {
        kind: "hang",
        ranks: hang.missing.iter().copied().collect(),
        text: hang.sentence(job),
    });
    Hangs {
        findings: root.into_iter().chain(findings).chain(told).collect(),
        table,
        mismatches,
        stalled: stalled.into_iter().collect(),
    }
}
