//! Finds the ranks at the root of a job's hangs.

use super::found::Hang;
use crate::analysis::rules::Rules;
use crate::model::{Job, Rank};
use std::collections::BTreeSet;

/// The ranks that never came and wait for nothing, and those that died in an operation. If there are none, the ranks
/// wait for each other in a circle.
pub fn find(job: &Job, hangs: &[&Hang], rules: &Rules) -> BTreeSet<Rank> {
    let mut roots = &missing_ranks(hangs) - &waiting_ranks(hangs);
    for hang in hangs.iter().filter(|hang| hang.missing.is_empty()) {
        roots.extend(died_first(job, hang, rules));
    }
    if roots.is_empty() { fewest_in_circle(hangs.to_vec()) } else { roots }
}

fn waiting_ranks(hangs: &[&Hang]) -> BTreeSet<Rank> {
    hangs.iter().flat_map(|hang| &hang.waiting).copied().collect()
}

fn missing_ranks(hangs: &[&Hang]) -> BTreeSet<Rank> {
    hangs.iter().flat_map(|hang| &hang.missing).copied().collect()
}

/// The few ranks of a hang whose records end before the others'.
fn died_first(job: &Job, hang: &Hang, rules: &Rules) -> Vec<Rank> {
    let ends = hang.waiting.iter().filter_map(|&rank| Some((job.ranks[&rank].info.last_alive?, rank)));
    let Some((first_end, _)) = ends.clone().min() else { return Vec::new() };
    let died: Vec<Rank> =
        ends.filter(|&(end, _)| end - first_end <= rules.died_together).map(|(_, rank)| rank).collect();
    if 100 * died.len() <= rules.died_first_percent * hang.waiting.len() { died } else { Vec::new() }
}

/// Of the hangs that wait for each other in a circle, takes those that miss the fewest ranks, and gives these ranks.
fn fewest_in_circle(mut hangs: Vec<&Hang>) -> BTreeSet<Rank> {
    loop {
        let count = hangs.len();
        let waiting = waiting_ranks(&hangs);
        let missing = missing_ranks(&hangs);
        hangs.retain(|hang| !hang.missing.is_disjoint(&waiting) && !hang.waiting.is_disjoint(&missing));
        if hangs.len() == count {
            break;
        }
    }
    let fewest = hangs.iter().map(|hang| hang.missing.len()).min();
    hangs.retain(|hang| Some(hang.missing.len()) == fewest);
    missing_ranks(&hangs)
}
