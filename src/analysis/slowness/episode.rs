//! Finds the run of steps in which something is steadily slow. That may be all of them.

use super::period::{median, quantile};
use crate::analysis::rules::Rules;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    /// Positions among the period's steps.
    pub steps: Range<usize>,
    /// The median excess in those steps, in nanoseconds.
    pub excess: f64,
}

/// `excess` is by step, `noise` is its standard deviation, and an excess under `least` doesn't count.
pub fn find(excess: &[f64], noise: f64, least: f64, rules: &Rules) -> Option<Episode> {
    let steady = |steps: Range<usize>, deviations: f64| {
        let values = &excess[steps.clone()];
        let typical = median(values.iter().copied());
        let is_steady = quantile(values.iter().copied(), rules.steady_exceptions) > typical / rules.steady_parts;
        let is_beyond_noise = typical >= least.max(deviations * noise / (values.len() as f64).sqrt());
        (values.len() >= rules.least_steps && is_steady && is_beyond_noise)
            .then_some(Episode { steps, excess: typical })
    };
    let part = highest_run(excess, rules.least_steps).and_then(|run| steady(run, rules.episode_deviations));
    let stands_out = |episode: &Episode| {
        let rest = excess[..episode.steps.start].iter().chain(&excess[episode.steps.end..]).copied();
        let others = excess.len() - episode.steps.len();
        let margin = rules.steady_deviations * noise / (others as f64).sqrt();
        others > 0 && median(rest) < (episode.excess / rules.steady_parts).min(episode.excess - margin)
    };
    part.filter(stands_out).or_else(|| steady(0..excess.len(), rules.steady_deviations))
}

/// The run in which the values are most above half their high level, by Kadane's algorithm. A lone outlier can't set that
/// level, nor make up for many low values.
fn highest_run(values: &[f64], least_length: usize) -> Option<Range<usize>> {
    let high = values.windows(least_length).map(|run| run.iter().copied().fold(f64::MAX, f64::min)).reduce(f64::max)?;
    let mut best = None;
    let mut best_sum = 0.0;
    let mut start = 0;
    let mut sum = 0.0;
    for (index, value) in values.iter().enumerate() {
        if sum <= 0.0 {
            start = index;
            sum = 0.0;
        }
        sum += value.min(high) - high / 2.0;
        if sum > best_sum {
            best_sum = sum;
            best = Some(start..index + 1);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(excess: &[f64]) -> Option<Range<usize>> {
        find(excess, 1.0, 2.0, &Rules::default()).map(|episode| episode.steps)
    }

    #[test]
    fn a_fault_may_last_begin_or_end() {
        assert_eq!(steps(&[9.0, 11.0, 10.0, 8.0, 12.0, 10.0]), Some(0..6));
        assert_eq!(steps(&[1.0, -1.0, 0.0, 10.0, 12.0, 10.0]), Some(3..6));
        assert_eq!(steps(&[0.0, 10.0, 11.0, 10.0, 1.0, 0.0, -1.0]), Some(1..4));
    }

    #[test]
    fn noise_and_single_outliers_are_no_episode() {
        assert_eq!(steps(&[1.0, 2.0, 1.5, -1.0, 0.0, 1.0]), None);
        assert_eq!(steps(&[0.0, 90.0, 0.0, 0.0, 90.0, 0.0, 0.0]), None);
    }
}
