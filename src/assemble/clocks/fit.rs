//! What one clock must add to read as another, from the operations that ranks on both took part in.
//!
//! No rank ends such an operation before the others have started it, which bounds the offset at that time. The
//! offsets and drifts that keep all bounds are a convex polygon. The estimate inside it comes from the ranks' end
//! times, which agree far better than the bounds do.

use crate::model::{Correction, Knot, LocalTime, Nanos};
use serde::{Deserialize, Serialize};

/// No two clocks' rates are taken to differ by more than this.
const MOST_DRIFT: f64 = 500e-6;
/// End times agree so closely, and a smaller offset is no sign that the clocks don't.
const NOISE_NANOS: f64 = 10_000.0;
/// An offset counts only if it is so many times the end times' median scatter, beyond that noise.
const LEAST_SCATTERS: f64 = 6.0;
/// An arrow needs so long between its ends, with their rounding.
const ARROW_NANOS: Nanos = 8;
/// Further than any bound.
const FAR_NANOS: f64 = 1e13;
/// A line that misses a bound by less keeps it, once it is rounded.
const ROUNDING_NANOS: f64 = 0.5;
/// A drift takes two observations in each half.
const LEAST_FOR_DRIFT: usize = 4;
/// A shorter stretch is stray: the operation that a clock's step falls into agrees with no other.
const LEAST_IN_STRETCH: usize = 3;
/// If more than one observation in so many is stray, they contradict each other.
const ONE_STRAY_IN: usize = 4;
/// Enough to find a point between two lines to a nanosecond.
const BISECTIONS: usize = 48;

/// What one operation says about the offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Observation {
    /// On the clock that is to be corrected.
    pub time: LocalTime,
    pub at_least: Option<Nanos>,
    pub at_most: Option<Nanos>,
    /// The difference of the end times.
    pub guess: Nanos,
    /// How far the bounds may be off, by the GPUs' clocks.
    pub slack: Nanos,
}

impl Observation {
    /// Its time on the clock that stays as it is.
    pub fn reference_time(&self) -> LocalTime {
        self.time + self.guess
    }

    /// The same observation, with the clocks' parts exchanged.
    pub fn reversed(self) -> Observation {
        Observation {
            time: self.reference_time(),
            at_least: self.at_most.map(|bound| -bound),
            at_most: self.at_least.map(|bound| -bound),
            guess: -self.guess,
            slack: self.slack,
        }
    }
}

#[derive(Clone)]
pub struct Fit {
    pub correction: Correction,
    /// How far that may be from the truth, while the clocks met. None if they were bounded on one side only.
    pub error: Option<Nanos>,
}

/// An offset over time. It counts from a stretch's first observation and that one's guess, which keeps it small enough
/// for a double.
#[derive(Clone, Copy)]
struct Line {
    offset: f64,
    drift: f64,
}

impl Line {
    /// The line that is `share` of the way from this one to `other`.
    fn towards(self, other: Line, share: f64) -> Line {
        Line {
            offset: self.offset + (other.offset - self.offset) * share,
            drift: self.drift + (other.drift - self.drift) * share,
        }
    }
}

/// The part of a convex polygon where `excess` isn't positive.
fn clip(polygon: &[Line], excess: impl Fn(Line) -> f64) -> Vec<Line> {
    let mut kept = Vec::with_capacity(polygon.len() + 1);
    for (&corner, &next) in polygon.iter().zip(polygon.iter().cycle().skip(1)) {
        let at_corner = excess(corner);
        let at_next = excess(next);
        if at_corner <= 0.0 {
            kept.push(corner);
        }
        if at_corner * at_next < 0.0 {
            kept.push(corner.towards(next, at_corner / (at_corner - at_next)));
        }
    }
    kept
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// Observations that one line can serve. A clock that is stepped, or whose rate wanders, makes several stretches.
struct Stretch<'a> {
    observations: &'a [Observation],
    /// The lines that keep all of their bounds.
    polygon: Vec<Line>,
}

impl<'a> Stretch<'a> {
    /// As many of `all` as agree, from the first on.
    fn longest(all: &'a [Observation]) -> Stretch<'a> {
        let polygon = vec![
            Line { offset: -FAR_NANOS, drift: -MOST_DRIFT },
            Line { offset: FAR_NANOS, drift: -MOST_DRIFT },
            Line { offset: FAR_NANOS, drift: MOST_DRIFT },
            Line { offset: -FAR_NANOS, drift: MOST_DRIFT },
        ];
        let mut stretch = Stretch { observations: &all[..1], polygon };
        for (index, observation) in all.iter().enumerate() {
            if stretch.polygon.iter().any(|&corner| stretch.excess(corner, observation) > 0.0) {
                let high_enough = clip(&stretch.polygon, |line| stretch.below(line, observation));
                let clipped = clip(&high_enough, |line| stretch.above(line, observation));
                if clipped.is_empty() {
                    break;
                }
                stretch.polygon = clipped;
            }
            stretch.observations = &all[..=index];
        }
        stretch
    }

    fn first(&self) -> &Observation {
        &self.observations[0]
    }

    fn first_and_last_time(&self) -> [LocalTime; 2] {
        [self.first().time, self.observations[self.observations.len() - 1].time]
    }

    fn elapsed(&self, time: LocalTime) -> f64 {
        (time - self.first().time) as f64
    }

    /// An offset, as lines count it.
    fn relative(&self, offset: Nanos) -> f64 {
        (offset - self.first().guess) as f64
    }

    fn value(&self, line: Line, time: LocalTime) -> f64 {
        line.offset + line.drift * self.elapsed(time)
    }

    /// By how much a line is below an observation's lower bound. It is negative if the line keeps the bound.
    fn below(&self, line: Line, observation: &Observation) -> f64 {
        let Some(least) = observation.at_least else { return -1.0 };
        self.relative(least) - self.value(line, observation.time) - observation.slack as f64
    }

    fn above(&self, line: Line, observation: &Observation) -> f64 {
        let Some(most) = observation.at_most else { return -1.0 };
        self.value(line, observation.time) - self.relative(most) - observation.slack as f64
    }

    fn excess(&self, line: Line, observation: &Observation) -> f64 {
        self.below(line, observation).max(self.above(line, observation))
    }

    fn allows(&self, line: Line) -> bool {
        self.observations.iter().all(|observation| self.excess(line, observation) <= ROUNDING_NANOS)
    }

    /// From the median of the first half's guesses to that of the second half's.
    fn drift_of_guesses(&self) -> f64 {
        if self.observations.len() < LEAST_FOR_DRIFT {
            return 0.0;
        }
        let (early, late) = self.observations.split_at(self.observations.len() / 2);
        let time = |half: &[Observation]| median(half.iter().map(|observation| self.elapsed(observation.time)));
        let guess = |half: &[Observation]| median(half.iter().map(|observation| self.relative(observation.guess)));
        let rise = guess(late) - guess(early);
        let run = time(late) - time(early);
        if rise.abs() > NOISE_NANOS / 2.0 && run > 0.0 { (rise / run).clamp(-MOST_DRIFT, MOST_DRIFT) } else { 0.0 }
    }

    /// Each guess, less what the drift accounts for.
    fn residuals(&self, drift: f64) -> impl Iterator<Item = f64> {
        self.observations.iter().map(move |each| self.relative(each.guess) - drift * self.elapsed(each.time))
    }

    /// A few end times that disagree among themselves, or a single one, say nothing about the clocks.
    fn is_clearly_off(&self, guessed: Line) -> bool {
        let scatter = median(self.residuals(guessed.drift).map(|residual| (residual - guessed.offset).abs()));
        let is_off =
            |time| (self.value(guessed, time) - self.relative(0)).abs() > NOISE_NANOS + LEAST_SCATTERS * scatter;
        self.observations.len() >= 2 && self.first_and_last_time().into_iter().any(is_off)
    }

    /// The first line that keeps the bounds, on the way from `line` to the middle of the polygon.
    fn pull_inside(&self, line: Line) -> Line {
        if self.allows(line) {
            return line;
        }
        let corners = self.polygon.len() as f64;
        let middle = Line {
            offset: self.polygon.iter().map(|corner| corner.offset / corners).sum(),
            drift: self.polygon.iter().map(|corner| corner.drift / corners).sum(),
        };
        let mut outside = 0.0;
        let mut inside = 1.0;
        for _ in 0..BISECTIONS {
            let share = f64::midpoint(outside, inside);
            if self.allows(line.towards(middle, share)) {
                inside = share;
            } else {
                outside = share;
            }
        }
        line.towards(middle, inside)
    }

    fn estimate(&self) -> Line {
        let drift = self.drift_of_guesses();
        let guessed = Line { offset: median(self.residuals(drift)), drift };
        let no_correction = Line { offset: self.relative(0), drift: 0.0 };
        if !self.is_clearly_off(guessed) && self.allows(no_correction) {
            return no_correction;
        }
        // At the edge of the slack, a receive would be drawn as ending before its send began.
        let without_slack =
            Vec::from_iter(self.observations.iter().map(|&each| Observation { slack: -ARROW_NANOS, ..each }));
        let strict = Stretch::longest(&without_slack);
        let is_possible = strict.observations.len() == self.observations.len() && strict.allows(strict.polygon[0]);
        if is_possible { strict.pull_inside(guessed) } else { self.pull_inside(guessed) }
    }

    /// How far the truth may be from a line at that time.
    fn error(&self, line: Line, time: LocalTime) -> f64 {
        let distances = self.polygon.iter().map(|&corner| (self.value(corner, time) - self.value(line, time)).abs());
        distances.fold(0.0, f64::max)
    }
}

/// None if the observations contradict each other. They are in order of time, and there is at least one.
pub fn fit(observations: &[Observation]) -> Option<Fit> {
    let mut stretches = Vec::new();
    let mut rest = observations;
    while !rest.is_empty() {
        let stretch = Stretch::longest(rest);
        rest = &rest[stretch.observations.len()..];
        stretches.push(stretch);
    }
    if stretches.len() > 1 {
        stretches.retain(|stretch| stretch.observations.len() >= LEAST_IN_STRETCH);
        let kept: usize = stretches.iter().map(|stretch| stretch.observations.len()).sum();
        if (observations.len() - kept) * ONE_STRAY_IN > observations.len() {
            return None;
        }
    }
    let mut knots = Vec::new();
    let mut error = 0.0;
    for stretch in &stretches {
        let line = stretch.estimate();
        for time in stretch.first_and_last_time() {
            knots.push(Knot { time, offset: stretch.first().guess + stretch.value(line, time).round() as Nanos });
            error = stretch.error(line, time).max(error);
        }
    }
    knots.dedup_by_key(|knot| knot.time);
    let is_bounded = error < FAR_NANOS / 2.0;
    Some(Fit { correction: Correction { knots }, error: is_bounded.then_some(error.ceil() as Nanos + 1) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Nanos = 1_000_000;
    const BOUND: Nanos = 100_000;

    /// A hundred operations, 10 ms apart, whose end times are up to a microsecond off.
    fn observed(true_offset: impl Fn(Nanos) -> Nanos) -> Vec<Observation> {
        let observation = |index: i64| {
            let offset = true_offset(index * 10 * MS);
            Observation {
                time: LocalTime(index * 10 * MS),
                at_least: Some(offset - BOUND),
                at_most: Some(offset + BOUND),
                guess: offset + (index * 7919) % 2001 - 1000,
                slack: 0,
            }
        };
        (0..100).map(observation).collect()
    }

    #[track_caller]
    fn assert_follows(true_offset: fn(Nanos) -> Nanos) {
        let observations = observed(true_offset);
        let found = fit(&observations).unwrap();
        for Observation { time, .. } in observations {
            let miss = (found.correction.offset_at(time) - true_offset(time.0)).abs();
            assert!(miss <= 1000 && miss <= found.error.unwrap(), "{miss} ns off at {time:?}");
        }
    }

    #[test]
    fn an_offset_a_drift_and_a_step_are_followed() {
        assert_follows(|_| -3_600_000 * MS);
        assert_follows(|time| 5 * MS + time / 10_000);
        assert_follows(|time| if time < 400 * MS { 2 * MS } else { 50 * MS });
    }

    #[test]
    fn clocks_that_agree_within_the_noise_are_left_alone() {
        assert!(!fit(&observed(|_| 3000)).unwrap().correction.changes_times());
    }

    #[test]
    fn bounds_on_one_side_give_no_error() {
        let one_sided = Vec::from_iter(observed(|_| MS).into_iter().map(|each| Observation { at_most: None, ..each }));
        assert_eq!(fit(&one_sided).unwrap().error, None);
    }

    #[test]
    fn observations_that_contradict_each_other_give_no_fit() {
        assert!(fit(&observed(|time| time / (10 * MS) % 2 * 5 * MS)).is_none());
    }
}
