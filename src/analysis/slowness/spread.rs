//! Jitter and uneven work: no rank is slow, but in each step another one is late.

use super::causes::Examiner;
use super::excess::Excess;
use super::late::{Lapse, Lateness, without_lapses};
use super::period::mean;
use super::problems::{Problem, Spread, SpreadCause};
use super::suspect::Suspect;
use crate::graph::Level;
use crate::model::Nanos;
use std::collections::BTreeSet;

/// One is for lapses that stand out from the noise, and one for noise that is itself large. Work that
/// has moved to one rank from the others would pass for such noise.
pub fn suspects(excess: &Excess, lateness: &Lateness, examiner: &Examiner, has_moved_work: bool) -> Vec<Suspect> {
    let Examiner { job, period, rules, .. } = examiner;
    let graph = period.graph;
    let stragglers = BTreeSet::from_iter(lateness.ranks.iter().map(|late| late.rank));
    let with_peers = excess.stages.iter().filter(|ranks| ranks.len() > 1).flatten();
    let others = Vec::from_iter(with_peers.copied().filter(|rank| !stragglers.contains(rank)));
    let latest = Vec::from_iter((0..period.steps.len()).filter_map(|position| latest_in(excess, &others, position)));
    let latest_ranks = BTreeSet::from_iter(latest.iter().map(|lapse| lapse.rank)).len();
    if period.steps.len() < rules.least_steps || latest_ranks < 2 {
        return Vec::new();
    }
    let cause = examiner.spread_cause(&excess.stages, latest.iter().map(|lapse| (lapse.rank, lapse.position)));
    let worst_excess = mean(latest.iter().map(|lapse| lapse.excess)) as Nanos;
    let problem = Problem::Spread(Spread { worst_excess, latest_ranks, steps: period.steps.len(), cause });
    let is_uneven_work = matches!(cause, SpreadCause::Sizes(_) | SpreadCause::Passes(_));
    let info = &job.ranks[&graph.ranks[0].rank].info;
    let suspect = |fix, least_gain| {
        let name = if is_uneven_work { "imbalance" } else { "jitter" }.to_owned();
        Suspect { problem: problem.clone(), name, fix, steps: 0..period.steps.len(), least_gain }
    };

    let mut suspects = Vec::new();
    // Ranks that all take a healthy peer's time can gain no more than the latest one's excess.
    let judges_noise = !has_moved_work && worst_excess as f64 >= rules.least_gain.of(info) * period.measured();
    // Polling's own errors look like noise in the work, and a replay without them would seem to gain.
    let operations = graph.ranks[0].nodes.len() as f64 / graph.steps.len() as f64;
    let polling = graph.poll_error as f64 * operations / period.measured().max(1.0);
    if judges_noise && worst_excess > rules.ignored_lapse.of(info) {
        let mut fix = graph.no_change();
        for &rank in &others {
            fix.ranks[rank].level = if is_uneven_work { Level::Mean } else { Level::Median };
        }
        suspects.push(suspect(fix, rules.least_noise_gain.max(rules.least_gain.of(info)) + polling));
    }
    let mut lapses = lateness.lapses.clone();
    // If only the stragglers have lapses, those are a part of their own fault.
    if !has_moved_work && BTreeSet::from_iter(lapses.iter().map(|lapse| lapse.rank)).len() > 1 {
        lapses.extend(&lateness.further_lapses);
    }
    let late_steps = BTreeSet::from_iter(lapses.iter().map(|lapse| lapse.position)).len();
    let is_frequent =
        late_steps >= rules.least_steps && late_steps as f64 >= rules.frequent_steps * latest.len() as f64;
    if is_frequent && !is_uneven_work {
        suspects.push(suspect(without_lapses(period, &lapses), rules.least_gain.of(info)));
    }
    suspects
}

pub fn latest_in(excess: &Excess, ranks: &[usize], position: usize) -> Option<Lapse> {
    let lapses = ranks.iter().map(|&rank| Lapse { rank, position, excess: excess.by_rank[rank][position].into() });
    lapses.max_by(|a, b| a.excess.total_cmp(&b.excess))
}
