//! Puts all ranks on the clock of the first, by the job's own traffic.

use super::job::{Entry, Job, State, rank_list, synchronises};
use super::matching::Instance;
use super::offset::{self, Correction, Observation};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// Foreign traces round to microseconds, and the coarsest GPU's clock steps by one.
const ROUNDING_NANOS: i64 = 2000;

/// By rank, for those whose clock is off.
pub type Corrections = BTreeMap<u32, Correction>;

/// By two clocks: what the second must add to read as the first.
pub type Edges = BTreeMap<(usize, usize), Vec<Observation>>;

/// The latest start and the earliest end among an operation's ranks on one clock.
struct Side {
    start: Option<i64>,
    end: Option<i64>,
    last_end: i64,
    slack: i64,
}

fn observe(job: &Job, instances: &[Instance], clock_of: &FxHashMap<u32, usize>) -> Edges {
    let mut edges = Edges::new();
    let usable_ranks = job.ranks.iter().filter(|(_, data)| !data.aborted);
    let ranks = FxHashMap::from_iter(usable_ranks.map(|(&rank, data)| (rank, (clock_of[&rank], data.gpu_error))));
    for instance in instances {
        let mut sides: BTreeMap<usize, Side> = BTreeMap::new();
        let first = &job.entries[instance.entries[0]];
        let is_usable = |entry: &&Entry| {
            let agrees =
                entry.op.is_p2p() || (synchronises(entry.op) && (entry.op, entry.bytes) == (first.op, first.bytes));
            agrees && entry.state == State::Done && entry.bytes != Some(0)
        };
        for entry in instance.entries.iter().map(|&index| &job.entries[index]).filter(is_usable) {
            let Some(((seen, end), &(clock, gpu_error))) = entry.gpu.zip(ranks.get(&entry.rank)) else { continue };
            let start = seen - entry.errors.start();
            // A send may end before its receive begins, and a receive begin before its send.
            let (start, sure_end) = (
                Some(start).filter(|_| !entry.op.is_p2p() || entry.sends()),
                Some(end).filter(|_| !entry.sends() && (!entry.end_is_unsure || entry.end_is_late)),
            );
            let side = sides.entry(clock).or_insert(Side { start, end: sure_end, last_end: end, slack: 0 });
            (side.start, side.last_end) = (side.start.max(start), side.last_end.max(end));
            side.end = side.end.into_iter().chain(sure_end).min();
            side.slack = side.slack.max(gpu_error);
        }
        // Against the first clock alone, so that the work grows with the ranks and not with their pairs.
        let Some((anchor, a)) = sides.pop_first() else { continue };
        for (clock, b) in sides {
            let (at_least, at_most) = (
                a.start.zip(b.end).map(|(start, end)| start - end),
                a.end.zip(b.start).map(|(end, start)| end - start),
            );
            if at_least.is_some() || at_most.is_some() {
                // The clocks drift while it waits, and the bounds are taken at its end.
                let waited = [&a, &b].map(|side| side.start.map_or(0, |start| side.last_end - start));
                let slack = a.slack + b.slack + ROUNDING_NANOS + waited[0].max(waited[1]) / 2000;
                edges.entry((anchor, clock)).or_default().push(Observation {
                    time: b.last_end,
                    at_least,
                    at_most,
                    guess: a.last_end - b.last_end,
                    slack,
                });
            }
        }
    }
    edges
}

/// The pairs of clocks that weren't used to place them may still have an end before a start. This moves them by as
/// little as mends that, and returns by how much.
fn mend(edges: &Edges, corrections: &[Correction]) -> Vec<i64> {
    let allowed = |(&(a, b), observations): (&(usize, usize), &Vec<Observation>)| {
        let applied = |each: &Observation| corrections[b].at(each.time) - corrections[a].at(each.time + each.guess);
        let least =
            observations.iter().filter_map(|each| Some(each.at_least? - applied(each))).max().unwrap_or(i64::MIN / 2);
        let most =
            observations.iter().filter_map(|each| Some(each.at_most? - applied(each))).min().unwrap_or(i64::MAX / 2);
        (least <= most).then_some((a, b, least, most))
    };
    let allowed: Vec<_> = edges.iter().filter_map(allowed).collect();
    let mut shifts = vec![0; corrections.len()];
    for _ in 0..corrections.len().min(64) + 1 {
        let before = shifts.clone();
        for &(a, b, least, most) in &allowed {
            shifts[b] = shifts[b].max(shifts[a] + least);
            shifts[a] = shifts[a].max(shifts[b] - most);
        }
        if shifts == before {
            return shifts.iter().map(|shift| shift - shifts[0]).collect();
        }
    }
    vec![0; corrections.len()]
}

/// Where one clock stands against the first.
pub struct Placed {
    pub correction: Correction,
    /// None if nothing bounds it.
    pub error: Option<i64>,
    is_contradicted: bool,
}

fn is_off(correction: &Correction) -> bool {
    correction.0.iter().any(|knot| knot.1 != 0)
}

pub fn place(edges: &Edges, count: usize) -> Vec<Placed> {
    let (mut neighbours, mut contradicted) = (vec![Vec::new(); count], vec![false; count]);
    let fit_both_ways = |(&pair, observations): (&(usize, usize), &Vec<Observation>)| {
        // In the order of the operations on the first clock, which a step of the second doesn't disturb.
        let mut forwards = observations.clone();
        forwards.sort_by_key(|each| each.time + each.guess);
        let backwards: Vec<_> = forwards.iter().map(|each| each.reversed()).collect();
        (pair, offset::fit(&forwards).zip(offset::fit(&backwards)))
    };
    for ((a, b), fits) in edges.par_iter().map(fit_both_ways).collect::<Vec<_>>() {
        match fits {
            Some((to_a, to_b)) => {
                neighbours[a].push((b, to_a));
                neighbours[b].push((a, to_b));
            }
            None => contradicted[b] = true,
        }
    }

    // Each clock is reached from the first by the way with the least error. Those that no way leads to are aligned
    // among themselves.
    const UNBOUNDED: i64 = 1 << 48;
    let (mut corrections, mut errors) = (vec![Correction::default(); count], vec![None; count]);
    for root in 0..count {
        let mut queue = BinaryHeap::from([Reverse((if root == 0 { 0 } else { UNBOUNDED }, root, None))]);
        while let Some(Reverse((error, clock, way))) = queue.pop() {
            if errors[clock].is_some() {
                continue;
            }
            errors[clock] = Some(error);
            if let Some((from, index)) = way {
                let (_, fit): &(usize, offset::Fit) = &neighbours[from as usize][index as usize];
                corrections[clock] = fit.correction.then(&corrections[from as usize]);
            }
            for (index, (next, fit)) in neighbours[clock].iter().enumerate() {
                queue.push(Reverse((
                    error.saturating_add(fit.error.unwrap_or(UNBOUNDED)),
                    *next,
                    Some((clock as u32, index as u32)),
                )));
            }
        }
    }
    let shifts = if corrections.iter().any(is_off) { mend(edges, &corrections) } else { vec![0; count] };
    let placed = |clock: usize| {
        let shift = Correction(vec![(corrections[clock].0.first().map_or(0, |knot| knot.0), shifts[clock])]);
        let error = errors[clock].filter(|&error| error < UNBOUNDED).map(|error| error + shifts[clock].abs());
        Placed { correction: corrections[clock].then(&shift), error, is_contradicted: contradicted[clock] }
    };
    (0..count).map(placed).collect()
}

/// Corrects the job's times, and gives each rank its bound.
pub fn align(job: &mut Job, instances: &[Instance]) -> Corrections {
    let mut names: BTreeMap<&str, usize> = BTreeMap::new();
    let number = |(&rank, data): (&u32, &'_ super::job::RankData)| (rank, data.clock.clone());
    let clocks: Vec<(u32, String)> = job.ranks.iter().map(number).collect();
    let mut clock_of = FxHashMap::default();
    for (rank, name) in &clocks {
        let next = names.len();
        clock_of.insert(*rank, *names.entry(name).or_insert(next));
    }
    let count = names.len();
    let edges = if count > 1 { observe(job, instances, &clock_of) } else { Edges::new() };
    let (placed, mut applied) = (place(&edges, count), Corrections::new());
    for (&rank, data) in &mut job.ranks {
        let Placed { correction, error, .. } = &placed[clock_of[&rank]];
        data.clock_error = error.filter(|_| !data.clock.is_empty()).map(|error| error + data.gpu_error);
        applied.extend(is_off(correction).then(|| (rank, correction.clone())));
    }
    apply(job, &applied);
    tell(job, count, &applied, |rank| placed[clock_of[&rank]].is_contradicted);
    applied
}

/// A stepped clock may put an end before its start.
#[inline]
pub fn corrected(correction: &Correction, (start, end): (i64, i64)) -> (i64, i64) {
    let start = start + correction.at(start);
    (start, (end + correction.at(end)).max(start))
}

fn apply(job: &mut Job, corrections: &Corrections) {
    let by_rank = FxHashMap::from_iter(corrections);
    job.entries.par_iter_mut().for_each(|entry| {
        let Some(correction) = by_rank.get(&entry.rank) else { return };
        [&mut entry.call, &mut entry.gpu]
            .into_iter()
            .flatten()
            .for_each(|interval| *interval = corrected(correction, *interval));
    });
    for (rank, correction) in corrections {
        let Some(data) = job.ranks.get_mut(rank) else { continue };
        data.last_alive = data.last_alive.map(|time| time + correction.at(time));
        let (events, spans) = (
            data.events.iter_mut().map(|event| &mut event.interval),
            data.spans.iter_mut().map(|span| &mut span.interval),
        );
        let others = data.steps.iter_mut().map(|step| &mut step.1).chain(&mut data.traced);
        events.chain(spans).chain(others).for_each(|interval| *interval = corrected(correction, *interval));
    }
}

fn tell(job: &mut Job, clocks: usize, applied: &Corrections, is_contradicted: impl Fn(u32) -> bool) {
    if clocks < 2 {
        return;
    }
    let worst = job.ranks.values().filter_map(|data| data.clock_error).max().unwrap_or(0) as f64 / 1e3;
    let unbounded = |contradicted| {
        rank_list(
            job.ranks
                .iter()
                .filter(|&(&rank, data)| data.clock_error.is_none() && is_contradicted(rank) == contradicted)
                .map(|(&rank, _)| rank),
        )
    };
    let (unbounded, contradicted) = (unbounded(false), unbounded(true));
    let largest = applied.values().flat_map(|correction| &correction.0).map(|knot| knot.1.abs()).max();
    if let Some(largest) = largest {
        let ranks = rank_list(applied.keys().copied());
        job.notes.push(format!("The clocks of rank {ranks} were corrected by up to {:.1} us, from the job's own traffic. They are now right to within {worst:.1} us.", largest as f64 / 1e3));
    } else if unbounded.is_empty() && contradicted.is_empty() {
        job.notes.push(format!(
            "The ranks' clocks agree, to within {worst:.1} us by the job's own traffic, and are left alone."
        ));
    }
    if !unbounded.is_empty() {
        job.notes.push(format!("No traffic bounds the clock of rank {unbounded} on both sides, so it may be as far off as its host's wall clock."));
    }
    if !contradicted.is_empty() {
        job.warn(format!("the operations of rank {contradicted} contradict each other about its clock, which is left as it is. Blame goes by durations there"));
    }
}
