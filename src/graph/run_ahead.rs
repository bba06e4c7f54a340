//! Finds the host's work that a wait hides.
//!
//! While a rank's GPU waits for a straggler, its host runs ahead: it loads the next batch, for example. That work then
//! seems to have vanished, and a rank that can't run ahead, because it logs the loss, seems to be late. The steps
//! without such a wait show how much work there is.

use super::node::{Length, RankGraph, Standing};
use super::peers::nth;
use super::places::{Place, by_position};
use crate::model::Nanos;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// The steps with the least waiting show the true work. They are one in so many, and at least so many.
const CALM_PARTS: usize = 8;
const LEAST_CALM_STEPS: usize = 3;
/// Work counts as hidden if it has shrunk by these shares of the host's time and of all work, and the wait has grown by more.
const LEAST_SHARE_OF_HOST: Length = 0.5;
const LEAST_SHARE_OF_WORK: Length = 0.03;

/// The work at a position in the step, where no wait hides any.
#[derive(Clone, Copy)]
struct Calm {
    work: Length,
    host: Length,
    wait: Length,
}

/// Gives such places the work of the calm steps, and keeps the ranks that ran ahead from being compared.
pub fn restore_hidden_work(ranks: &mut [RankGraph], places: &mut [Place], poll_error: Nanos) {
    let waits = median_waits(ranks, places);
    let wait_before = |place: &Place| {
        let stage = ranks[place.example.rank as usize].stage;
        let in_step = |step: Option<u32>| step.and_then(|step| waits.get(&(stage, step))).copied().unwrap_or(0.0);
        in_step(place.step).max(in_step(place.step.and_then(|step| step.checked_sub(1))))
    };
    let mut restored: FxHashMap<usize, Calm> = FxHashMap::default();
    for mut alike in by_position(places) {
        alike.retain(|&place| places[place].peers > 0 && places[place].step.is_some());
        alike.sort_by(|&a, &b| wait_before(&places[a]).total_cmp(&wait_before(&places[b])));
        let Some((calmest, others)) = alike.split_at_checked(LEAST_CALM_STEPS.max(alike.len() / CALM_PARTS)) else {
            continue;
        };
        let median_of = |value: &dyn Fn(&Place) -> Length| {
            nth(&mut Vec::from_iter(calmest.iter().map(|&place| value(&places[place]))), 2)
        };
        let calm = Calm {
            work: median_of(&|place| place.median),
            host: median_of(&|place| place.median_host),
            wait: median_of(&wait_before),
        };
        let least =
            (LEAST_SHARE_OF_HOST * calm.host).max(LEAST_SHARE_OF_WORK * calm.work).max(2.0 * poll_error as Length);
        for &index in others {
            let place = &places[index];
            let hidden = (calm.host - place.median_host).min(calm.work - place.median);
            if hidden > least && wait_before(place) - calm.wait > hidden {
                restored.insert(index, calm);
            }
        }
    }

    if restored.is_empty() {
        return;
    }
    for node in ranks.iter_mut().flat_map(|rank| &mut rank.nodes).filter(|node| node.standing == Standing::Comparable) {
        let Some(calm) = restored.get(&(node.place as usize)) else { continue };
        let halfway = (calm.work + places[node.place as usize].median) / 2.0;
        if node.work < node.share * halfway {
            node.standing = Standing::Queued;
        }
    }
    for (index, calm) in restored {
        let place = &mut places[index];
        place.usual = calm.work;
        place.median = calm.work;
        place.mean = place.mean.max(calm.work);
        place.median_host = calm.host;
    }
}

/// For each stage and step, how long its median rank waited for others.
fn median_waits(ranks: &[RankGraph], places: &[Place]) -> FxHashMap<(usize, u32), Length> {
    let by_rank: Vec<_> = ranks.par_iter().map(|rank| waits_by_step(rank, places)).collect();
    let mut all: FxHashMap<(usize, u32), Vec<Length>> = FxHashMap::default();
    for (rank, waits) in ranks.iter().zip(by_rank) {
        for (step, wait) in waits {
            all.entry((rank.stage, step)).or_default().push(wait);
        }
    }
    all.into_iter().map(|(key, mut waits)| (key, nth(&mut waits, 2))).collect()
}

fn waits_by_step(rank: &RankGraph, places: &[Place]) -> FxHashMap<u32, Length> {
    let mut waits = FxHashMap::default();
    for node in &rank.nodes {
        if let Some(step) = places[node.place as usize].step {
            *waits.entry(step).or_default() += node.wait();
        }
    }
    waits
}
