//! Chooses a job's faults among those that its layout lets an analysis tell apart, and scales each to its cost.

use crate::faults::{Effect, Fault, FaultKind, Pause};
use crate::layout::{Layout, RANKS_PER_HOST, Role, count_hosts, host_of};
use crate::program::{Link, Program};
use crate::random::Random;
use crate::simulation::simulate;
use std::ops::Range;

/// The share of the step that a fault may cost.
const COSTS: Range<f64> = 0.03..0.8;
/// Each of two faults must leave room for the other's cost.
const COSTS_IN_PAIR: Range<f64> = 0.04..0.45;
/// With their weights. The kinds that few layouts allow weigh more, so that all are about as frequent.
const KINDS: [(FaultKind, usize); 10] = [
    (FaultKind::SlowGpu, 4),
    (FaultKind::DataLoading, 2),
    (FaultKind::GarbageCollection, 2),
    (FaultKind::LaunchOverhead, 2),
    (FaultKind::SlowHost, 4),
    (FaultKind::HeavyStage, 9),
    (FaultKind::HotExpert, 10),
    (FaultKind::Jitter, 3),
    (FaultKind::SlowComm, 4),
    (FaultKind::SlowLink, 5),
];
/// A stage or a link is slow only beside a majority of others like it.
const FEWEST_ALIKE: usize = 3;
/// A fault that comes and goes needs so many steady steps to be more than a single event.
const FEWEST_STEPS: usize = 3;
const MOST_TRIES: usize = 8;

pub struct Planted {
    pub fault: Fault,
    /// The share of the steady steps' time that removing this fault would save.
    pub cost: f64,
}

/// How the cost of each of two faults is found.
#[derive(Clone, Copy, PartialEq)]
pub enum Pairing {
    /// By removing it while the other stays.
    Adding,
    /// By removing it from a job without the other. One may then hide behind the other, as two slow GPUs do.
    Masking,
}

pub fn plant(program: &Program, pairing: Pairing, random: &mut Random) -> Vec<Planted> {
    let count = random.weighted(&[(0, 4), (1, 6), (2, 2)]);
    if count == 0 {
        return Vec::new();
    }
    let healthy = Baseline { program, faults: Vec::new(), step: simulate(program, &[]).step };
    let costs = if count == 1 && pairing == Pairing::Adding { COSTS } else { COSTS_IN_PAIR };
    let first = loop {
        if let Some(scaled) = healthy.scale(draw_fault(program, random), random.log_uniform(costs.clone())) {
            break scaled;
        }
    };
    if count == 2 || pairing == Pairing::Masking {
        for _ in 0..MOST_TRIES {
            if let Some(pair) = add_second(&healthy, &first, pairing, random) {
                return pair;
            }
        }
    }
    vec![first]
}

fn add_second(healthy: &Baseline, first: &Planted, pairing: Pairing, random: &mut Random) -> Option<Vec<Planted>> {
    let program = healthy.program;
    let fault = draw_fault(program, random);
    if !can_be_told_apart(&program.layout, &first.fault, &fault) {
        return None;
    }
    let target = random.log_uniform(COSTS_IN_PAIR);
    if pairing == Pairing::Masking {
        return Some(vec![Planted { fault: first.fault.clone(), ..*first }, healthy.scale(fault, target)?]);
    }
    let with_first = Baseline { program, faults: vec![first.fault.clone()], step: healthy.step / (1.0 - first.cost) };
    let second = with_first.scale(fault, target)?;
    let with_both = with_first.step / (1.0 - second.cost);
    let cost = 1.0 - simulate(program, std::slice::from_ref(&second.fault)).step / with_both;
    COSTS.contains(&cost).then(|| vec![Planted { fault: first.fault.clone(), cost }, second])
}

/// A job to which a fault is added.
struct Baseline<'a> {
    program: &'a Program,
    faults: Vec<Fault>,
    step: f64,
}

impl Baseline<'_> {
    fn cost_of(&self, fault: &Fault) -> f64 {
        let faults = [&self.faults, std::slice::from_ref(fault)].concat();
        1.0 - self.step / simulate(self.program, &faults).step
    }

    /// Looks for a strength at which the fault costs about `target`. None if it ends outside of `COSTS`.
    fn scale(&self, mut fault: Fault, target: f64) -> Option<Planted> {
        const TOLERANCE: f64 = 0.2;
        let strongest = greatest_strength(&self.program.layout, &fault.effect);
        let mut too_weak = 0.0;
        let mut too_strong = f64::INFINITY;
        fault.strength = added_time(target).min(strongest);
        let mut cost = self.cost_of(&fault);
        for _ in 0..MOST_TRIES {
            let is_near = (cost / target - 1.0).abs() < TOLERANCE && COSTS.contains(&cost);
            if is_near || (cost < target && fault.strength == strongest) {
                break;
            }
            if cost < target {
                too_weak = fault.strength;
            } else {
                too_strong = fault.strength;
            }
            let proportional = fault.strength * (added_time(target) / added_time(cost).max(1e-9)).min(8.0);
            let is_inside = too_weak < proportional && proportional < too_strong;
            fault.strength = if is_inside { proportional } else { f64::midpoint(too_weak, too_strong) }.min(strongest);
            cost = self.cost_of(&fault);
        }
        COSTS.contains(&cost).then_some(Planted { fault, cost })
    }
}

/// What a fault with this cost adds to the step, as a multiple of the step without it.
fn added_time(cost: f64) -> f64 {
    cost / (1.0 - cost)
}

fn greatest_strength(layout: &Layout, effect: &Effect) -> f64 {
    match effect {
        // The other experts keep a fifth of their tokens.
        Effect::Tokens => 0.8 * (layout.ep - 1) as f64,
        _ => 200.0,
    }
}

fn can_be_told_apart(layout: &Layout, one: &Fault, other: &Fault) -> bool {
    let is_repeatable = one.cause().is_some() && one.ranks.len() == 1;
    if (one.kind == other.kind && !is_repeatable) || one.ranks.iter().any(|rank| other.ranks.contains(rank)) {
        return false;
    }
    let stragglers = [one, other].into_iter().filter(|fault| fault.cause().is_some());
    leaves_peers(layout, &Vec::from_iter(stragglers.flat_map(|fault| fault.ranks.clone())))
}

/// Whether half of each stage is outside these ranks, to show what their work should take.
fn leaves_peers(layout: &Layout, ranks: &[usize]) -> bool {
    let mut in_stage = vec![0; layout.pp];
    for &rank in ranks {
        in_stage[layout.position(rank).pp] += 1;
    }
    in_stage.iter().all(|count| 2 * count <= layout.tp * layout.dp)
}

fn draw_fault(program: &Program, random: &mut Random) -> Fault {
    loop {
        if let Some(fault) = place_fault(program, random.weighted(&KINDS), random) {
            return fault;
        }
    }
}

/// None if the job has no place for a fault of this kind.
fn place_fault(program: &Program, kind: FaultKind, random: &mut Random) -> Option<Fault> {
    let layout = &program.layout;
    let rank = random.index(0..layout.ranks());
    let mut fault = Fault { kind, ranks: vec![rank], steps: 0..layout.steps, effect: Effect::Compute, strength: 0.0 };
    match kind {
        FaultKind::SlowGpu => {}
        FaultKind::DataLoading => fault.effect = Effect::Loading,
        FaultKind::LaunchOverhead => fault.effect = Effect::Launches,
        FaultKind::HotExpert if layout.ep > 1 => fault.effect = Effect::Tokens,
        FaultKind::HotExpert => return None,
        FaultKind::SlowHost => {
            fault.ranks = host_ranks(layout, host_of(rank))?;
            fault.effect = if random.chance(0.5) { Effect::Compute } else { Effect::Loading };
        }
        FaultKind::GarbageCollection => return Some(Fault { effect: collections(layout, rank, random), ..fault }),
        FaultKind::Jitter => return Some(Fault { ranks: Vec::new(), effect: jitter(layout, random), ..fault }),
        FaultKind::HeavyStage => return Some(Fault { ranks: heavy_stage(layout, random)?, ..fault }),
        FaultKind::SlowComm | FaultKind::SlowLink => {
            let link = random.pick(&comparable_links(program, kind))?;
            return Some(Fault { ranks: program.ranks_of(link).to_vec(), effect: Effect::Transfers(link), ..fault });
        }
    }
    if random.chance(0.25) {
        fault.steps = part_of_job(layout, random);
    }
    Some(fault)
}

/// Steps that begin or end in the middle of the job, with enough steady steps on either side.
fn part_of_job(layout: &Layout, random: &mut Random) -> Range<usize> {
    let steady = layout.steady_steps();
    let middle = steady[random.index(FEWEST_STEPS..steady.len() - FEWEST_STEPS + 1)];
    if random.chance(0.7) { middle..layout.steps } else { 0..middle }
}

fn host_ranks(layout: &Layout, host: usize) -> Option<Vec<usize>> {
    let ranks = Vec::from_iter(host * RANKS_PER_HOST..(host + 1) * RANKS_PER_HOST);
    leaves_peers(layout, &ranks).then_some(ranks)
}

/// A stage that is exactly one host could as well be a slow host.
fn heavy_stage(layout: &Layout, random: &mut Random) -> Option<Vec<usize>> {
    let ranks = layout.stage_ranks(random.index(0..layout.pp));
    let is_a_host = ranks.len() == RANKS_PER_HOST && count_hosts(&ranks) == 1;
    (layout.pp >= FEWEST_ALIKE && !is_a_host).then_some(ranks)
}

/// The rank pauses in some of the steps, anywhere in them.
fn collections(layout: &Layout, rank: usize, random: &mut Random) -> Effect {
    let mut steps = layout.steady_steps();
    random.shuffle(&mut steps);
    steps.truncate(FEWEST_STEPS.max((steps.len() as f64 * random.uniform(0.3..0.6)) as usize));
    let mut pauses = Vec::new();
    for step in steps {
        pauses.push(Pause { rank, step, place: random.uniform(0.0..1.0), length: random.uniform(0.8..1.2) });
    }
    Effect::Pauses(pauses)
}

/// The ranks take turns, in a random order, at beginning a step late.
fn jitter(layout: &Layout, random: &mut Random) -> Effect {
    let mut ranks = Vec::from_iter(0..layout.ranks());
    random.shuffle(&mut ranks);
    let mut pauses = Vec::new();
    for (step, &rank) in (0..layout.steps).zip(ranks.iter().cycle()) {
        pauses.push(Pause { rank, step, place: 0.0, length: random.uniform(0.7..1.3) });
    }
    Effect::Pauses(pauses)
}

/// The communicators, or the pairs of pipeline neighbours, that have enough others with their role and as many hosts.
fn comparable_links(program: &Program, kind: FaultKind) -> Vec<Link> {
    let mut links = Vec::new();
    for operation in program.operations.iter().filter(|operation| operation.seq == 0) {
        let role = program.groups[operation.link.group].role;
        if (role == Role::Pipeline) == (kind == FaultKind::SlowLink) {
            links.push(operation.link);
        }
    }
    let shape_of = |link: &Link| (program.groups[link.group].role as usize, count_hosts(program.ranks_of(*link)));
    links.sort_by_key(shape_of);
    let alike = links.chunk_by(|one, next| shape_of(one) == shape_of(next));
    alike.filter(|alike| alike.len() >= FEWEST_ALIKE).flatten().copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Job;

    #[test]
    fn each_cost_is_in_range_and_is_what_removing_the_fault_saves() {
        let mut checked = 0;
        for job in (0..40).filter_map(|seed| Job::draw(seed, 16, Pairing::Adding)) {
            let all = job.faults();
            for (index, planted) in job.planted.iter().enumerate() {
                let mut others = all.clone();
                others.remove(index);
                let saved = 1.0 - simulate(&job.program, &others).step / simulate(&job.program, &all).step;
                assert!(COSTS.contains(&saved) && (saved - planted.cost).abs() < 1e-9, "{job}");
                checked += 1;
            }
        }
        assert!(checked > 8);
    }

    #[test]
    fn a_slow_host_needs_peers_and_a_heavy_stage_must_not_be_a_host() {
        let stage_per_host = Layout::plain(8, 1, 4);
        assert_eq!(host_ranks(&stage_per_host, 1), None);
        assert_eq!(heavy_stage(&stage_per_host, &mut Random::new(&[0])), None);
        assert_eq!(heavy_stage(&Layout::plain(8, 2, 2), &mut Random::new(&[0])), None);
        assert_eq!(host_ranks(&Layout::plain(8, 2, 2), 1), Some(Vec::from_iter(8..16)));
    }
}
