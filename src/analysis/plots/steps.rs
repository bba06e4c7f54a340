//! The duration of each step.

use crate::graph::Graph;
use serde::Serialize;

/// About two points for each pixel of a plot.
const MOST_POINTS: usize = 3000;

#[derive(Serialize)]
pub struct StepTimes {
    /// How many steps the job has.
    total: usize,
    /// Of each run of so many steps, `points` has the shortest and the longest.
    steps_per_run: usize,
    points: Vec<StepPoint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct StepPoint {
    step: u64,
    time: f64,
    /// Whether the verdict rests on it.
    judged: bool,
}

impl StepTimes {
    /// `judged` are indices into the graph's steps, in order.
    pub fn new(graph: &Graph, judged: &[usize]) -> StepTimes {
        let points = graph.steps.iter().enumerate().map(|(index, step)| StepPoint {
            step: step.number,
            time: step.measured.round() / 1e3,
            judged: judged.binary_search(&index).is_ok(),
        });
        StepTimes::thinned(points.collect())
    }

    fn thinned(all: Vec<StepPoint>) -> StepTimes {
        let total = all.len();
        if total <= MOST_POINTS {
            return StepTimes { total, steps_per_run: 1, points: all };
        }
        let steps_per_run = total.div_ceil(MOST_POINTS / 2);
        let mut points = Vec::new();
        for run in all.chunks(steps_per_run) {
            points.extend(run.iter().min_by(|a, b| a.time.total_cmp(&b.time)));
            points.extend(run.iter().max_by(|a, b| a.time.total_cmp(&b.time)));
        }
        points.sort_by_key(|point: &StepPoint| point.step);
        points.dedup();
        StepTimes { total, steps_per_run, points }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_job_keeps_its_slowest_and_its_fastest_step() {
        let mut all = Vec::from_iter((0..100_000).map(|step| StepPoint { step, time: 10.0, judged: true }));
        all[54_321].time = 11.0;
        all[54_322].time = 9.0;
        let thinned = StepTimes::thinned(all.clone());
        assert!(thinned.points.len() <= MOST_POINTS && thinned.total == all.len());
        assert!(thinned.points.contains(&all[54_321]) && thinned.points.contains(&all[54_322]));
    }
}
