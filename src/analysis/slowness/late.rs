//! Finds the ranks whose own work takes longer than their peers', beyond what chance explains.

use super::episode;
use super::excess::Excess;
use super::period::{Period, mean, median};
use crate::analysis::rules::Rules;
use crate::graph::{Change, Standing};
use crate::model::Job;
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct LateRank {
    /// An index into the graph's ranks.
    pub rank: usize,
    /// The positions among the period's steps in which the fault is at work, and how many of them are late.
    pub steps: Range<usize>,
    pub late_steps: usize,
    /// In a late step, in nanoseconds.
    pub excess: f64,
}

/// One rank in one step, in which its work stands out.
#[derive(Clone, Copy, Debug)]
pub struct Lapse {
    pub rank: usize,
    pub position: usize,
    pub excess: f64,
}

#[derive(Default)]
pub struct Lateness {
    pub ranks: Vec<LateRank>,
    /// Those of all other ranks, in order of rank.
    pub lapses: Vec<Lapse>,
    /// Those of ranks that are steadily late together, such as a slow host's, beyond what they have in common.
    pub further_lapses: Vec<Lapse>,
    /// Those of all ranks that aren't steadily late, whether or not they are in `ranks` for them.
    pub all_lapses: Vec<Lapse>,
}

pub fn find(job: &Job, period: &Period, excess: &Excess, rules: &Rules) -> Lateness {
    let mut lateness = Lateness::default();
    let least_excess = rules.least_excess * period.measured();
    // The largest of n normal values is about the root of 2 ln n.
    let trials = period.graph.ranks.len() as f64 / rules.lapse_rate;
    let lapse_deviations = rules.lapse_deviations.max((2.0 * trials.ln()).sqrt());
    let is_long = period.steps.len() >= rules.steps_for_checkpoint
        || period.graph.ranks[0].nodes.len() >= rules.operations_for_checkpoint;
    let savers = Vec::from_iter(excess.stages.iter().filter(|_| is_long).map(|ranks| ranks[0]));
    let least_lapse = |rank: usize| {
        let graph = &period.graph.ranks[rank];
        let ignored = rules.ignored_lapse.of(&job.ranks[&graph.rank].info) as f64;
        least_excess.max(lapse_deviations * excess.noise[graph.stage].quiet).max(ignored)
    };
    let mut with_peers = 0;
    for (rank, graph) in period.graph.ranks.iter().enumerate().filter(|(_, rank)| excess.stages[rank.stage].len() > 1) {
        with_peers += 1;
        let info = &job.ranks[&graph.rank].info;
        let noise = excess.noise[graph.stage];
        let series = Vec::from_iter(excess.series(rank));
        let least_steady = least_excess.max(rules.ignored_lateness.of(info) as f64);
        let steady = if series.len() < rules.least_steps {
            late_at_most_places(period, rank, &series, least_steady, rules)
        } else {
            let found = episode::find(&series, noise.overall, least_steady, rules);
            found.map(|found| LateRank {
                rank,
                late_steps: found.steps.len(),
                steps: found.steps,
                excess: found.excess,
            })
        };
        match steady {
            Some(late) => lateness.ranks.push(late),
            None => {
                let least = least_lapse(rank);
                let lapses = series.into_iter().enumerate().filter(|&(_, excess)| excess > least);
                lateness.lapses.extend(lapses.map(|(position, excess)| Lapse { rank, position, excess }));
            }
        }
    }
    let stage_of = |late: &LateRank| period.graph.ranks[late.rank].stage;
    for together in lateness.ranks.chunk_by(|a, b| stage_of(a) == stage_of(b)) {
        let beyond = excess_beyond_each_other(together, excess);
        lateness.further_lapses.extend(beyond.into_iter().filter(|lapse| lapse.excess > least_lapse(lapse.rank)));
    }
    lateness.all_lapses = lateness.lapses.clone();
    lateness.add_repeaters(Trials { ranks: with_peers, steps: period.steps.len() }, &savers, rules);
    lateness
}

/// For each of these ranks and each step, by how much it is later than the median of them, and than it usually is.
fn excess_beyond_each_other(ranks: &[LateRank], excess: &Excess) -> Vec<Lapse> {
    /// With fewer, the median may be the one that stands out.
    const LEAST_RANKS: usize = 3;
    if ranks.len() < LEAST_RANKS {
        return Vec::new();
    }
    let in_step = |position: usize| median(ranks.iter().map(|late| f64::from(excess.by_rank[late.rank][position])));
    let common = Vec::from_iter((0..excess.series(ranks[0].rank).len()).map(in_step));
    let mut all = Vec::new();
    for &LateRank { rank, .. } in ranks {
        let beyond = Vec::from_iter(excess.series(rank).zip(&common).map(|(own, common)| own - common));
        let usual = median(beyond.iter().copied()).max(0.0);
        all.extend(beyond.iter().enumerate().map(|(position, nanos)| Lapse { rank, position, excess: nanos - usual }));
    }
    all
}

/// The change that takes these lapses away.
pub fn without_lapses(period: &Period, lapses: &[Lapse]) -> Change {
    let mut change = period.graph.no_change();
    change.rank_steps = lapses.iter().map(|lapse| (lapse.rank as u32, period.steps[lapse.position] as u32)).collect();
    change
}

/// A trace of a step or two still has many operations.
fn late_at_most_places(period: &Period, rank: usize, series: &[f64], least: f64, rules: &Rules) -> Option<LateRank> {
    let graph = period.graph;
    let nodes =
        graph.ranks[rank].nodes.iter().filter(|node| node.standing == Standing::Comparable && node.is_operation());
    let counted = nodes.filter(|node| period.position_of(node).is_some() && node.share > 0.0);
    let is_late = Vec::from_iter(counted.map(|node| node.work / node.share > graph.place_of(node).median));
    let late = is_late.iter().filter(|&&is_late| is_late).count();
    let excess = mean(series.iter().copied());
    let is_steady = late >= rules.late_places && late as f64 >= rules.late_places_share * is_late.len() as f64;
    (is_steady && excess >= least).then_some(LateRank {
        rank,
        steps: 0..series.len(),
        late_steps: series.len(),
        excess,
    })
}

impl Lateness {
    /// Moves the lapses of the ranks that have more than their share to `ranks`. `savers` may write checkpoints.
    fn add_repeaters(&mut self, trials: Trials, savers: &[usize], rules: &Rules) {
        let steps = trials.steps;
        let of_ranks = || self.lapses.chunk_by(|a, b| a.rank == b.rank);
        // A few ranks that pause often must not excuse each other.
        let is_frequent = |own: &[Lapse]| own.len() >= rules.least_steps;
        let are_few =
            of_ranks().filter(|own| is_frequent(own)).count() as f64 <= rules.pausing_ranks * trials.ranks as f64;
        let is_rival = |own: &[Lapse]| !(are_few && is_frequent(own));
        let mut sizes = Vec::from_iter(of_ranks().filter(|own| is_rival(own)).flatten().map(|lapse| lapse.excess));
        sizes.sort_by(f64::total_cmp);
        let mut others = Vec::new();
        for own in of_ranks() {
            let mut own_sizes = Vec::from_iter(own.iter().map(|lapse| lapse.excess));
            own_sizes.sort_by(f64::total_cmp);
            // Its longest lapses may have a cause of their own, beside jitter that all ranks have. One or two of a stage's
            // first rank may be checkpoints.
            let fewest = if savers.contains(&own[0].rank) { rules.least_steps } else { 1 };
            let mut longest =
                (0..own_sizes.len()).map(|first| &own_sizes[first..]).filter(|sizes| sizes.len() >= fewest);
            let own_among_rivals = if is_rival(own) { &own_sizes[..] } else { &[] };
            match longest.find(|longest| stand_out(longest, own_among_rivals, &sizes, trials, rules)) {
                Some(longest) => self.ranks.push(LateRank {
                    rank: own[0].rank,
                    steps: 0..steps,
                    late_steps: longest.len(),
                    excess: median(longest.iter().copied()),
                }),
                None => others.extend(own),
            }
        }
        self.lapses = others;
    }
}

#[derive(Clone, Copy)]
struct Trials {
    ranks: usize,
    steps: usize,
}

/// Whether a rank's `longest` lapses are beyond chance. `all` are the lapses to compare with, and `own` are its own among them. Each list is in order.
fn stand_out(longest: &[f64], own: &[f64], all: &[f64], Trials { ranks, steps }: Trials, rules: &Rules) -> bool {
    let rivals = |parts: f64| {
        let at_least = |sizes: &[f64]| sizes.len() - sizes.partition_point(|&size| size < longest[0] / parts);
        at_least(all) - at_least(own)
    };
    // Half a lapse stands for none, since no rate is known to be 0.
    let rate = (rivals(rules.alike_lapse_parts) as f64 + 0.5) / ((ranks - 1) * steps) as f64;
    let is_beyond_chance = ranks as f64 * chance_of_at_least(longest.len(), steps, rate) < rules.lapse_chance;
    let is_lone_stall = rivals(rules.lone_lapse_parts) == 0 && longest.iter().sum::<f64>() >= rules.stall as f64;
    longest.len() >= rules.least_steps && is_beyond_chance || is_lone_stall
}

/// An upper bound for the chance of `count` or more hits in so many trials: the number of choices times their chance.
fn chance_of_at_least(count: usize, trials: usize, rate: f64) -> f64 {
    let logarithm: f64 = (0..count).map(|hit| (rate * (trials - hit) as f64 / (hit + 1) as f64).ln()).sum();
    logarithm.exp().min(1.0)
}
