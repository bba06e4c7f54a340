//! Estimates the work that an operation's wait hides, where work and operations run beside each other.

use super::blockers::{QUEUED_WITHIN, reduces_gradients};
use super::node::{Length, Node, RankGraph, Standing};
use super::peers::nth;
use super::places::Place;
use crate::model::{Job, Nanos, Time};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// A host that takes longer than this from one call to the next launches other work between them.
const LAUNCHES_BETWEEN: Nanos = 200_000;

/// The places must have their peers' work.
pub fn estimate(job: &Job, ranks: &mut [RankGraph], places: &mut [Place]) {
    if places.iter().any(|place| place.is_mostly_queued) {
        allow_for_slow_ranks(ranks, places);
    }
    ranks.par_iter_mut().for_each(|rank| cut_waits(job, rank, places));
    set_fresh_shares(ranks, places);
    estimate_hidden_work(job, ranks, places);
}

/// Where most ranks were queued, only the ranks that they waited for show the work. A healthy rank's is taken to be
/// shorter by as much as it is in the rest of that step.
fn allow_for_slow_ranks(ranks: &[RankGraph], places: &mut [Place]) {
    let mut healthy: FxHashMap<u32, Vec<Length>> = FxHashMap::default();
    for rank in ranks {
        let nodes = Vec::from_iter(rank.nodes.iter().filter(|node| node.standing == Standing::Comparable));
        let place_of = |node: &Node| &places[node.place as usize];
        for of_step in nodes.chunk_by(|a, b| place_of(a).step == place_of(b).step) {
            let (telling, compared): (Vec<&Node>, Vec<&Node>) =
                of_step.iter().partition(|node| place_of(node).is_mostly_queued);
            let own: Length = compared.iter().map(|node| node.work - node.host).sum();
            let usual: Length =
                compared.iter().map(|node| node.share * (place_of(node).usual - place_of(node).median_host)).sum();
            let factor = if own > usual && usual > 0.0 { usual / own } else { 1.0 };
            for node in telling.into_iter().filter(|node| node.share > 0.0) {
                healthy.entry(node.place).or_default().push(factor * (node.work - node.host) / node.share);
            }
        }
    }
    for (place, mut works) in healthy {
        let place = &mut places[place as usize];
        place.usual = nth(&mut works, 2);
        place.median = place.usual;
        place.mean = place.usual;
        place.median_host = 0.0;
    }
}

/// A node that was queued has a wait in its work, and so has one after an operation that was lost. They get their peers'.
fn cut_waits(job: &Job, rank: &mut RankGraph, places: &[Place]) {
    for node in &mut rank.nodes {
        let place = &places[node.place as usize];
        let follows_loss = node.standing == Standing::OutOfLine && job.lost_events > 0 && place.peers > 0;
        if node.standing == Standing::Queued || follows_loss && node.is_operation() {
            node.work = node.work.min(node.share * place.median);
            node.host = node.host.min(node.work);
        }
    }
}

/// Buckets of gradients that take longer than the work between them are always queued. The host's time between their calls
/// shows that there is work, and it is taken to be as much as before the previous bucket.
fn estimate_hidden_work(job: &Job, ranks: &[RankGraph], places: &mut [Place]) {
    for rank in ranks {
        for (index, pair) in rank.nodes.windows(2).enumerate().filter(|(_, pair)| pair.iter().all(Node::is_operation)) {
            let previous = &places[pair[0].place as usize];
            let place = &places[pair[1].place as usize];
            if previous.kind != place.kind || place.median > QUEUED_WITHIN as Length || place.hidden > 0.0 {
                continue;
            }
            let calls = rank.entry(index, job).call.zip(rank.called(index + 1, job));
            let has_work = calls.is_some_and(|(earlier, later)| later - earlier.end > LAUNCHES_BETWEEN);
            if has_work && reduces_gradients(rank.entry(index, job)) {
                let duration = (pair[0].end - pair[0].start) as Length;
                places[pair[1].place as usize].hidden = (previous.median + previous.hidden).min(duration);
            }
        }
    }
}

fn set_fresh_shares(ranks: &[RankGraph], places: &mut [Place]) {
    #[derive(Clone, Default)]
    struct Sums {
        work: f64,
        fresh: f64,
    }
    let mut sums = vec![Sums::default(); places.len()];
    for rank in ranks {
        let mut counted_until = Time(i64::MIN);
        for (index, node) in rank.nodes.iter().enumerate() {
            let from = rank.ready(index).unwrap_or(node.ready());
            let to = from + node.work as Nanos;
            let sum = &mut sums[node.place as usize];
            sum.work += f64::from(node.work.max(0.0));
            sum.fresh += (to - from.max(counted_until)).max(0) as f64;
            counted_until = counted_until.max(to);
        }
    }
    for (place, Sums { work, fresh }) in places.iter_mut().zip(sums) {
        place.fresh_share = if work > 0.0 { (fresh / work) as f32 } else { 1.0 };
    }
}
