//! Places every clock against the first, through the pairs of clocks that have met.

use super::fit::{Fit, Observation, fit};
use super::observe::{ClockPair, Observations};
use crate::model::{Correction, Knot, LocalTime, Nanos};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Counts as the error of a clock that nothing bounds. It is three days, which is more than any real bound.
const UNBOUNDED: Nanos = 1 << 48;
/// Stands for a missing bound. Two of them can be added.
const NO_BOUND: Nanos = Nanos::MAX / 2;
/// Shifts that haven't settled after so many rounds are taken to contradict each other.
const MOST_ROUNDS: usize = 64;

/// Where one clock stands against the first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Placed {
    pub correction: Correction,
    /// None if nothing bounds it.
    pub error: Option<Nanos>,
    /// Its observations against some other clock disagree among themselves.
    pub is_contradicted: bool,
}

/// Another clock, and what it must add to read as this one.
#[derive(Clone)]
struct Neighbour {
    clock: usize,
    fit: Fit,
}

struct BothWays {
    to_reference: Fit,
    to_other: Fit,
}

fn fit_both_ways(observations: &[Observation]) -> Option<BothWays> {
    // In the order of the operations on the reference clock, which a step of the other clock doesn't disturb.
    // Operations that end together are ordered too, since Spark's partitions give theirs in any order.
    let mut forwards = observations.to_vec();
    forwards.sort_unstable_by_key(|&observation| (observation.reference_time(), observation));
    let backwards = Vec::from_iter(forwards.iter().map(|observation| observation.reversed()));
    Some(BothWays { to_reference: fit(&forwards)?, to_other: fit(&backwards)? })
}

/// `count` is the number of clocks.
pub fn place(observations: &Observations, count: usize) -> Vec<Placed> {
    let mut placed = vec![Placed::default(); count];
    let mut neighbours = vec![Vec::new(); count];
    let fits: Vec<_> = observations.par_iter().map(|(_, of_pair)| fit_both_ways(of_pair)).collect();
    for (pair, fits) in observations.keys().zip(fits) {
        match fits {
            Some(BothWays { to_reference, to_other }) => {
                neighbours[pair.reference].push(Neighbour { clock: pair.other, fit: to_reference });
                neighbours[pair.other].push(Neighbour { clock: pair.reference, fit: to_other });
            }
            None => placed[pair.other].is_contradicted = true,
        }
    }
    // The clocks that no path leads to from the first are aligned among themselves.
    for root in 0..count {
        follow_best_paths(root, &neighbours, &mut placed);
    }
    let is_any_off = placed.iter().any(|clock| clock.correction.changes_times());
    let shifts = is_any_off.then(|| shifts_that_keep_bounds(observations, &placed)).flatten();
    for (clock, shift) in placed.iter_mut().zip(shifts.unwrap_or_else(|| vec![0; count])) {
        let time = clock.correction.knots.first().map_or(LocalTime(0), |knot| knot.time);
        clock.correction = clock.correction.then(&Correction { knots: vec![Knot { time, offset: shift }] });
        clock.error = clock.error.filter(|&error| error < UNBOUNDED).map(|error| error + shift.abs());
    }
    placed
}

/// A way to reach a clock. Paths are ordered by their error.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Path {
    error: Nanos,
    clock: usize,
    last_hop: Option<Hop>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Hop {
    from: usize,
    /// An index into that clock's neighbours.
    neighbour: usize,
}

/// Gives each clock that has no error yet the correction along the path from `root` that has the least error.
fn follow_best_paths(root: usize, neighbours: &[Vec<Neighbour>], placed: &mut [Placed]) {
    let root_error = if root == 0 { 0 } else { UNBOUNDED };
    let mut paths = BinaryHeap::from([Reverse(Path { error: root_error, clock: root, last_hop: None })]);
    while let Some(Reverse(Path { error, clock, last_hop })) = paths.pop() {
        if placed[clock].error.is_some() {
            continue;
        }
        placed[clock].error = Some(error);
        if let Some(Hop { from, neighbour }) = last_hop {
            placed[clock].correction = neighbours[from][neighbour].fit.correction.then(&placed[from].correction);
        }
        for (neighbour, next) in neighbours[clock].iter().enumerate() {
            paths.push(Reverse(Path {
                error: error.saturating_add(next.fit.error.unwrap_or(UNBOUNDED)),
                clock: next.clock,
                last_hop: Some(Hop { from: clock, neighbour }),
            }));
        }
    }
}

/// By how much a pair's other clock may be shifted against its reference, with no operation ending before it starts.
struct Leeway {
    pair: ClockPair,
    least: Nanos,
    most: Nanos,
}

fn leeway(pair: ClockPair, observations: &[Observation], placed: &[Placed]) -> Option<Leeway> {
    let mut leeway = Leeway { pair, least: -NO_BOUND, most: NO_BOUND };
    for observation in observations {
        let applied = placed[pair.other].correction.offset_at(observation.time)
            - placed[pair.reference].correction.offset_at(observation.reference_time());
        if let Some(bound) = observation.at_least {
            leeway.least = leeway.least.max(bound - applied);
        }
        if let Some(bound) = observation.at_most {
            leeway.most = leeway.most.min(bound - applied);
        }
    }
    (leeway.least <= leeway.most).then_some(leeway)
}

/// A pair of clocks that is on no best path may still have an end before a start. These are the least shifts that mend
/// that, if there are any.
fn shifts_that_keep_bounds(observations: &Observations, placed: &[Placed]) -> Option<Vec<Nanos>> {
    let leeways = Vec::from_iter(observations.iter().filter_map(|(&pair, of_pair)| leeway(pair, of_pair, placed)));
    let mut shifts = vec![0; placed.len()];
    for _ in 0..=placed.len().min(MOST_ROUNDS) {
        let before = shifts.clone();
        for &Leeway { pair, least, most } in &leeways {
            shifts[pair.other] = shifts[pair.other].max(shifts[pair.reference] + least);
            shifts[pair.reference] = shifts[pair.reference].max(shifts[pair.other] - most);
        }
        if shifts == before {
            return Some(shifts.iter().map(|shift| shift - shifts[0]).collect());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Nanos = 1_000_000;

    /// Ten operations that each bound the offset to within 50 microseconds.
    fn met(offset: Nanos) -> Vec<Observation> {
        let observation = |index: i64| Observation {
            time: LocalTime(index * 10 * MS),
            at_least: Some(offset - 50_000),
            at_most: Some(offset + 50_000),
            guess: offset,
            slack: 0,
        };
        (0..10).map(observation).collect()
    }

    fn offsets(placed: &[Placed]) -> Vec<Nanos> {
        placed.iter().map(|clock| clock.correction.offset_at(LocalTime(0))).collect()
    }

    #[test]
    fn a_clock_that_never_met_the_first_is_placed_through_another() {
        let observations = Observations::from([
            (ClockPair { reference: 0, other: 2 }, met(3 * MS)),
            (ClockPair { reference: 1, other: 2 }, met(-2 * MS)),
        ]);
        let placed = place(&observations, 3);
        assert_eq!(offsets(&placed), [0, 5 * MS, 3 * MS]);
        assert!(placed[1].error > placed[2].error);
    }

    #[test]
    fn clocks_that_have_no_path_to_the_first_agree_among_themselves_and_have_no_bound() {
        let placed = place(&Observations::from([(ClockPair { reference: 1, other: 2 }, met(4 * MS))]), 3);
        assert_eq!(offsets(&placed), [0, 0, 4 * MS]);
        assert_eq!([placed[0].error, placed[1].error, placed[2].error], [Some(0), None, None]);
    }
}
