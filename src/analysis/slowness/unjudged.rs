//! What keeps a job without findings from being called healthy.

use super::checkpoints::{Chosen, LongStep};
use super::late::{Lapse, without_lapses};
use super::period::{Period, mean, median};
use crate::analysis::rules::Rules;
use crate::graph::{Graph, Node, Standing, StepSource, Timing};
use crate::model::{Job, Nanos, Rank};

#[derive(Clone, Debug, PartialEq)]
pub enum Unjudged {
    NoOperations,
    /// The operations have neither starts nor calls.
    NoTimes,
    /// No operation has a second rank.
    OneRank,
    MissingRanks {
        missing: usize,
        size: usize,
    },
    /// `latest` is the rank whose work was longest, and by how much, if that would matter.
    FewSteps {
        steps: usize,
        latest: Option<(Rank, Nanos)>,
    },
    Untimed {
        untimed: usize,
        operations: usize,
    },
    /// This share of the work couldn't be compared with a peer's.
    Incomparable {
        share: f64,
    },
    /// A delay of this share of a step could hide in the noise, or in the error of polling.
    Noisy {
        share: f64,
    },
    CoarsePolling {
        share: f64,
    },
    /// The steps that were judged are only this share of the time after start-up.
    PartlyJudged {
        share: f64,
    },
    LongStep(LongStep),
    /// Ranks were late in too few steps to tell why. It has the worst of them.
    RareLapses(LongStep),
    /// The replay is off by this share of the step.
    Replay {
        error: f64,
    },
}

/// The communicator that lacks the most ranks.
pub fn missing_ranks(job: &Job) -> Option<Unjudged> {
    let sizes = job.comms.iter().filter_map(|comm| Some((comm.size? as usize, comm.members_in_input)));
    let (missing, size) = sizes.map(|(size, present)| (size.saturating_sub(present), size)).max()?;
    (missing > 0).then_some(Unjudged::MissingRanks { missing, size })
}

/// Why a job has no graph.
pub fn without_graph(job: &Job) -> Unjudged {
    if job.entries.is_empty() {
        Unjudged::NoOperations
    } else if job.ranks.len() == 1 || job.comms.iter().all(|comm| comm.size == Some(1)) {
        missing_ranks(job).unwrap_or(Unjudged::OneRank)
    } else {
        Unjudged::NoTimes
    }
}

pub fn find(job: &Job, chosen: &Chosen, rules: &Rules) -> Vec<Unjudged> {
    let period = &chosen.period;
    let mut found = Vec::from_iter(missing_ranks(job));
    if period.graph.meetings.iter().all(|meeting| meeting.size < 2) {
        return if found.is_empty() { vec![Unjudged::OneRank] } else { found };
    }
    found.extend(coverage(period.graph, chosen, rules));
    let steps = period.steps.iter().filter(|&&step| !period.graph.steps[step].is_set_up).count();
    if steps < rules.least_steps {
        found.push(Unjudged::FewSteps { steps, latest: latest_rank(chosen, rules) });
    } else {
        found.extend(resolution(job, chosen, rules));
        found.extend(judged_share(period, rules));
    }
    found.extend(chosen.unexplained.map(Unjudged::LongStep));
    if period.replay_error() > rules.replay_error {
        found.push(Unjudged::Replay { error: period.replay_error() });
    }
    found
}

/// For lapses that cost too much to call the job healthy.
pub fn rare_lapses(period: &Period, lapses: &[Lapse], rules: &Rules) -> Option<Unjudged> {
    let worst = lapses.iter().max_by(|a, b| a.excess.total_cmp(&b.excess))?;
    let most_cost =
        lapses.iter().map(|lapse| lapse.excess).sum::<f64>() / (period.steps.len() as f64 * period.measured());
    let is_costly = most_cost > rules.costly && period.gain(&without_lapses(period, lapses)).share() > rules.costly;
    is_costly.then(|| with_worst(period, worst))
}

/// For lapses that make their steps much longer. It doesn't ask the replay, which takes a wait for a transfer if the late
/// rank's record of that operation was lost.
pub fn lapses_in_long_steps(job: &Job, period: &Period, lapses: &[Lapse], rules: &Rules) -> Option<Unjudged> {
    let worst = lapses.iter().filter(|_| job.lost_events > 0).max_by(|a, b| a.excess.total_cmp(&b.excess))?;
    let durations = Vec::from_iter(period.steps.iter().map(|&step| period.graph.steps[step].measured));
    let usual = median(durations.iter().copied());
    let mut delays = vec![0.0; durations.len()];
    for lapse in lapses {
        let delay = lapse.excess.min(durations[lapse.position] - usual);
        delays[lapse.position] = delay.max(delays[lapse.position]);
    }
    let least = rules.costly.max(rules.least_gain.of(&job.ranks[&period.graph.ranks[worst.rank].rank].info));
    (mean(delays.into_iter()) > least * period.measured()).then(|| with_worst(period, worst))
}

fn with_worst(period: &Period, worst: &Lapse) -> Unjudged {
    let rank = period.graph.ranks[worst.rank].rank;
    Unjudged::RareLapses(LongStep { number: period.number(worst.position), rank, delay: worst.excess as Nanos })
}

fn coverage(graph: &Graph, chosen: &Chosen, rules: &Rules) -> Option<Unjudged> {
    let nodes = || graph.ranks.iter().flat_map(|rank| &rank.nodes);
    let operations = nodes().filter(|node| node.is_operation()).count();
    let untimed = nodes().filter(|node| node.timing == Timing::Calls).count();
    if untimed as f64 > rules.unchecked_share * operations as f64 {
        return Some(Unjudged::Untimed { untimed, operations });
    }
    let mut all = 0.0;
    let mut incomparable = 0.0;
    let counts = |node: &&Node| node.standing != Standing::Opaque && chosen.period.position_of(node).is_some();
    for node in nodes().filter(counts) {
        let has_peers = graph.place_of(node).peers > 1 || graph.stages.len() > 1;
        all += f64::from(node.work);
        if node.standing == Standing::OutOfLine || node.standing == Standing::Comparable && !has_peers {
            incomparable += f64::from(node.work);
        }
    }
    (incomparable > rules.unchecked_share * all).then(|| Unjudged::Incomparable { share: incomparable / all })
}

/// In a short input without marks, the microbatches of one step may pass for steps.
fn judged_share(period: &Period, rules: &Rules) -> Option<Unjudged> {
    let graph = period.graph;
    let firsts = graph.ranks.iter().filter_map(|rank| rank.nodes.first());
    let lasts = graph.ranks.iter().filter_map(|rank| rank.nodes.last());
    let whole = lasts.map(|node| node.end).max()? - firsts.map(|node| node.start).max()?;
    let is_timed = graph.steps[period.steps[0]].is_timed;
    let others = graph.steps.iter().filter(|step| step.is_set_up || step.is_timed != is_timed);
    let after_set_up = whole as f64 - others.map(|step| step.measured).sum::<f64>();
    let judged = period.measured() * period.steps.len() as f64;
    let is_little = graph.step_source != StepSource::Marks && judged < rules.judged_share * after_set_up;
    is_little.then(|| Unjudged::PartlyJudged { share: judged / after_set_up })
}

fn latest_rank(chosen: &Chosen, rules: &Rules) -> Option<(Rank, Nanos)> {
    let ranks = &chosen.period.graph.ranks;
    let means = (0..ranks.len()).map(|rank| (ranks[rank].rank, mean(chosen.excess.series(rank)) as Nanos));
    means
        .max_by_key(|&(_, nanos)| nanos)
        .filter(|&(_, nanos)| nanos as f64 > rules.unseen_cost * chosen.period.measured())
}

/// Whether a rank that costs `unseen_cost` would have been found.
fn resolution(job: &Job, chosen: &Chosen, rules: &Rules) -> Option<Unjudged> {
    let period = &chosen.period;
    let graph = period.graph;
    let step = period.measured().max(1.0);
    let least_seen = rules.unseen_cost.max(rules.least_gain.of(&job.ranks[&graph.ranks[0].rank].info));
    // A delay that is shorter than the polling interval at each operation drowns in the errors of the peers' times.
    let polled = graph.ranks[0].nodes.iter().filter(|node| node.timing == Timing::Polled).count() as f64;
    let share = graph.poll_error as f64 / 4.0 * polled / graph.steps.len() as f64 / step;
    if share > least_seen {
        return Some(Unjudged::CoarsePolling { share: share.min(1.0) });
    }
    let noise = chosen.excess.noise.iter().map(|noise| noise.overall).fold(0.0, f64::max);
    let share = rules.steady_deviations * noise / (period.steps.len() as f64).sqrt() / step;
    (share > least_seen).then_some(Unjudged::Noisy { share: share.min(1.0) })
}
