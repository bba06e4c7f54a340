//! Finds a rank that has turned slow. In a long job its delays are a small share of the whole time, so they are held
//! against the time since they began.

/// A shorter stretch may be a checkpoint or an evaluation, and fewer delays may be chance.
const LEAST_NANOS: i64 = 10_000_000_000;
const LEAST_DELAYS: usize = 5;
/// The ranks must wait this many times as much as before. Otherwise a job in which another rank is late each time has
/// only had a run of the same one.
const LEAST_RISE: f64 = 2.0;

/// A rank's own lateness to an operation, or anybody's.
#[derive(Clone, Copy)]
pub struct Delay {
    /// When the late rank arrived.
    pub time: i64,
    pub nanos: i64,
}

#[derive(Debug, PartialEq)]
pub struct Onset {
    /// The index of the first delay.
    pub first: usize,
    pub count: usize,
    pub nanos: i64,
}

fn sum(delays: &[Delay]) -> f64 {
    delays.iter().map(|delay| delay.nanos as f64).sum()
}

/// The stretch up to `end` in which the delays exceed their allowed share by most.
fn worst_stretch(own: &[Delay], end: i64, share: f64) -> Option<usize> {
    let mut worst: Option<(f64, usize)> = None;
    let mut total = 0.0;
    for (index, delay) in own.iter().enumerate().rev() {
        total += delay.nanos as f64;
        let excess = total - share * (end - delay.time + delay.nanos) as f64;
        if excess > worst.map_or(0.0, |(most, _)| most) {
            worst = Some((excess, index));
        }
    }
    worst.map(|(_, index)| index)
}

/// `own` are the rank's delays in a series of operations, and `all` everybody's, both in order of time. The delays must
/// take `share` of the time from the onset to the series' last operation.
pub fn find(own: &[Delay], all: &[Delay], share: f64) -> Option<Onset> {
    let end = all.last()?.time;
    let first = worst_stretch(own, end, share)?;
    let stretch = &own[first..];
    let start = stretch[0].time - stretch[0].nanos;
    let duration = (end - start) as f64;
    let (earlier_half, later_half) =
        stretch.split_at(stretch.partition_point(|delay| delay.time < start.midpoint(end)));
    let largest = stretch.iter().map(|delay| delay.nanos).max()? as f64;
    let is_steady = earlier_half.len() >= 2 && later_half.len() >= 2 && sum(stretch) - largest >= share * duration;

    let before = &all[..all.partition_point(|delay| delay.time <= start)];
    let rate_before = sum(before.get(1..)?) / (start - before.first()?.time).max(1) as f64;
    let has_risen = sum(stretch) / duration >= LEAST_RISE * rate_before;
    let is_enough = end - start >= LEAST_NANOS && stretch.len() >= LEAST_DELAYS;
    (is_enough && is_steady && has_risen).then(|| Onset { first, count: stretch.len(), nanos: sum(stretch) as i64 })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: i64 = 1_000_000;

    /// An operation each second for 1,000 s, with the lateness of the rank and of its peers in milliseconds.
    fn onset(own: impl Fn(i64) -> i64, peers: impl Fn(i64) -> i64) -> Option<Onset> {
        let delay = |second: i64, millis: i64| Delay { time: second * 1000 * MS, nanos: millis * MS };
        let all: Vec<_> = (0..1000).map(|second| delay(second, own(second).max(peers(second)))).collect();
        let own: Vec<_> = (0..1000).map(|second| delay(second, own(second))).filter(|delay| delay.nanos > 0).collect();
        find(&own, &all, 0.05)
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
