//! Finds a rank that has turned slow. In a long job its delays are a small share of the whole time, so they are held
//! against the time since they began.

use super::rules::Rules;
use crate::model::{Nanos, Time};

/// A rank's own lateness to an operation, or anybody's.
#[derive(Clone, Copy)]
pub struct Delay {
    /// When the late rank arrived.
    pub time: Time,
    pub nanos: Nanos,
}

#[derive(Debug, PartialEq)]
pub struct Onset {
    /// The index of the first delay.
    pub first: usize,
    pub count: usize,
    pub nanos: Nanos,
}

fn sum(delays: &[Delay]) -> f64 {
    delays.iter().map(|delay| delay.nanos as f64).sum()
}

/// The index at which that stretch up to `end` begins in which the delays exceed their allowed share by most.
fn worst_stretch(own: &[Delay], end: Time, share: f64) -> Option<usize> {
    let mut worst = None;
    let mut worst_excess = 0.0;
    let mut total = 0.0;
    for (index, delay) in own.iter().enumerate().rev() {
        total += delay.nanos as f64;
        let excess = total - share * (end - delay.time + delay.nanos) as f64;
        if excess > worst_excess {
            worst = Some(index);
            worst_excess = excess;
        }
    }
    worst
}

/// Whether the delays are spread over the time from `start` to `end`, and take their share even without the largest.
fn is_steady(stretch: &[Delay], start: Time, end: Time, share: f64, rules: &Rules) -> bool {
    let middle = Time(start.0.midpoint(end.0));
    let in_earlier_half = stretch.partition_point(|delay| delay.time < middle);
    let in_later_half = stretch.len() - in_earlier_half;
    let largest = stretch.iter().map(|delay| delay.nanos).max().unwrap_or(0);
    in_earlier_half.min(in_later_half) >= rules.onset_delays_per_half
        && sum(stretch) - largest as f64 >= share * (end - start) as f64
}

/// The share of the time that anybody's delays took until `start`. None if too little came before to tell.
fn share_before(all: &[Delay], start: Time, rules: &Rules) -> Option<f64> {
    let before = &all[..all.partition_point(|delay| delay.time <= start)];
    let (first, later) = before.split_first()?;
    (before.len() >= rules.onset_operations_before).then(|| sum(later) / (start - first.time).max(1) as f64)
}

/// `own` are the rank's delays in a series of operations, and `all` everybody's, both in order of time. The delays must
/// take `share` of the time from the onset to the series' last operation.
pub fn find(own: &[Delay], all: &[Delay], share: f64, rules: &Rules) -> Option<Onset> {
    let end = all.last()?.time;
    let first = worst_stretch(own, end, share)?;
    let stretch = &own[first..];
    let start = stretch[0].time - stretch[0].nanos;
    let has_turned_slow = end - start >= rules.onset_duration
        && stretch.len() >= rules.onset_delays
        && is_steady(stretch, start, end, share, rules)
        && sum(stretch) / (end - start) as f64 >= rules.onset_rise * share_before(all, start, rules)?;
    has_turned_slow.then(|| Onset { first, count: stretch.len(), nanos: sum(stretch) as Nanos })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: i64 = 1_000_000;

    /// An operation each second for 1,000 s, with the lateness of the rank and of its peers in milliseconds.
    fn onset(own: impl Fn(i64) -> i64, peers: impl Fn(i64) -> i64) -> Option<Onset> {
        let delay = |second: i64, millis: i64| Delay { time: Time(second * 1000 * MS), nanos: millis * MS };
        let all: Vec<_> = (0..1000).map(|second| delay(second, own(second).max(peers(second)))).collect();
        let own: Vec<_> = (0..1000).map(|second| delay(second, own(second))).filter(|delay| delay.nanos > 0).collect();
        find(&own, &all, 0.05, &Rules::default())
    }

    #[test]
    fn a_rank_that_has_been_late_for_a_while_is_found_with_its_first_delay() {
        let found = onset(|second| if second >= 985 { 100 } else { second % 2 }, |_| 2);
        assert_eq!(found, Some(Onset { first: 492, count: 15, nanos: 1500 * MS }));
    }

    #[test]
    fn one_stall_a_short_burst_and_a_run_in_a_jittery_job_are_no_onset() {
        assert_eq!(onset(|second| if second == 985 { 900 } else { 1 }, |_| 2), None);
        assert_eq!(onset(|second| if second >= 994 { 100 } else { 0 }, |_| 2), None);
        assert_eq!(onset(|second| if second >= 985 { 100 } else { 0 }, |_| 100), None);
    }
}
