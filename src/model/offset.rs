//! What one clock must add to read as another, from the operations that ranks on both took part in.
//!
//! No rank ends such an operation before the others have started it, which bounds the offset at that time. The
//! offsets and drifts that keep all bounds are a convex polygon. The estimate inside it comes from the ranks' end
//! times, which agree far better than the bounds do.

/// No two clocks' rates are taken to differ by more than this.
const MOST_DRIFT: f64 = 500e-6;
/// End times agree so closely, and a smaller offset is no sign that the clocks don't.
const NOISE_NANOS: f64 = 10_000.0;
/// An arrow needs so long between its ends, with their rounding.
const ARROW_NANOS: i64 = 8;
/// Further than any bound.
const FAR_NANOS: f64 = 1e13;

/// What one operation says. `time` is on the clock that is to be corrected.
#[derive(Clone, Copy, serde::Deserialize)]
pub struct Observation {
    pub time: i64,
    pub at_least: Option<i64>,
    pub at_most: Option<i64>,
    /// The difference of the end times.
    pub guess: i64,
    /// How far the bounds may be off, by the GPUs' clocks.
    pub slack: i64,
}

impl Observation {
    /// The same for the other clock.
    pub fn reversed(self) -> Observation {
        let negate = |bound: Option<i64>| bound.map(|bound| -bound);
        Observation {
            time: self.time + self.guess,
            at_least: negate(self.at_most),
            at_most: negate(self.at_least),
            guess: -self.guess,
            ..self
        }
    }
}

/// Times with their corrections, in order. It runs straight between them, and stays level beyond.
#[derive(Clone, Default)]
pub struct Correction(pub Vec<(i64, i64)>);

impl Correction {
    #[inline]
    pub fn at(&self, time: i64) -> i64 {
        let after = self.0.partition_point(|knot| knot.0 <= time);
        match (after.checked_sub(1).map(|index| self.0[index]), self.0.get(after)) {
            (Some((t0, c0)), Some(&(t1, c1))) => {
                c0 + if c0 == c1 { 0 } else { super::nearest((c1 - c0) as f64 * (time - t0) as f64 / (t1 - t0) as f64) }
            }
            (Some((_, only)), None) | (None, Some(&(_, only))) => only,
            (None, None) => 0,
        }
    }

    /// This, and then `next` on what it gives.
    pub fn then(&self, next: &Correction) -> Correction {
        let mut times: Vec<i64> = self
            .0
            .iter()
            .map(|knot| knot.0)
            .chain(next.0.iter().map(|knot| knot.0 - self.at(knot.0 - self.at(knot.0))))
            .collect();
        times.sort_unstable();
        times.dedup();
        Correction(times.into_iter().map(|time| (time, self.at(time) + next.at(time + self.at(time)))).collect())
    }
}

#[derive(Clone)]
pub struct Fit {
    pub correction: Correction,
    /// How far that may be from the truth, while the clocks met. None if they were bounded on one side only.
    pub error: Option<i64>,
}

/// An offset at a stretch's first observation, less that one's guess, and a drift.
type Line = (f64, f64);

/// The part of a polygon where `excess` isn't positive.
fn clip(polygon: &[Line], excess: impl Fn(Line) -> f64) -> Vec<Line> {
    let mut kept = Vec::with_capacity(polygon.len() + 1);
    for (&a, &b) in polygon.iter().zip(polygon.iter().cycle().skip(1)) {
        let (over_a, over_b) = (excess(a), excess(b));
        kept.extend((over_a <= 0.0).then_some(a));
        if over_a * over_b < 0.0 {
            let share = over_a / (over_a - over_b);
            kept.push((a.0 + (b.0 - a.0) * share, a.1 + (b.1 - a.1) * share));
        }
    }
    kept
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// Observations that one line can serve. A clock that is stepped, or whose rate wanders, makes several.
struct Stretch<'a> {
    observations: &'a [Observation],
    polygon: Vec<Line>,
}

impl<'a> Stretch<'a> {
    /// As many of `all` as agree, from the first on.
    fn longest(all: &'a [Observation]) -> Stretch<'a> {
        let polygon = vec![
            (-FAR_NANOS, -MOST_DRIFT),
            (FAR_NANOS, -MOST_DRIFT),
            (FAR_NANOS, MOST_DRIFT),
            (-FAR_NANOS, MOST_DRIFT),
        ];
        let mut stretch = Stretch { observations: &all[..1], polygon };
        for (index, observation) in all.iter().enumerate() {
            if stretch
                .polygon
                .iter()
                .all(|&corner| stretch.excess(corner, observation).iter().all(|&excess| excess <= 0.0))
            {
                stretch.observations = &all[..=index];
                continue;
            }
            let clipped = clip(&clip(&stretch.polygon, |line| stretch.excess(line, observation)[0]), |line| {
                stretch.excess(line, observation)[1]
            });
            if clipped.is_empty() {
                break;
            }
            stretch = Stretch { observations: &all[..=index], polygon: clipped };
        }
        stretch
    }

    fn value(&self, line: Line, time: i64) -> f64 {
        line.0 + line.1 * (time - self.observations[0].time) as f64
    }

    /// By how much a line is below the lower bound, and above the upper one.
    fn excess(&self, line: Line, observation: &Observation) -> [f64; 2] {
        let (value, base, slack) =
            (self.value(line, observation.time), self.observations[0].guess, observation.slack as f64);
        [
            observation.at_least.map_or(-1.0, |least| (least - base) as f64 - value - slack),
            observation.at_most.map_or(-1.0, |most| value - (most - base) as f64 - slack),
        ]
    }

    fn holds(&self, line: Line) -> bool {
        self.observations.iter().all(|observation| self.excess(line, observation).iter().all(|&excess| excess <= 0.5))
    }

    fn ends(&self) -> [i64; 2] {
        [self.observations[0].time, self.observations[self.observations.len() - 1].time]
    }

    fn estimate(&self) -> Line {
        let first = self.observations[0];
        let point = |observation: &Observation| {
            ((observation.time - first.time) as f64, (observation.guess - first.guess) as f64)
        };
        let centre = |part: &[Observation]| {
            (median(part.iter().map(|each| point(each).0)), median(part.iter().map(|each| point(each).1)))
        };
        let count = self.observations.len();
        let mut drift = 0.0;
        if count >= 4 {
            let (early, late) = (centre(&self.observations[..count / 2]), centre(&self.observations[count / 2..]));
            if (late.1 - early.1).abs() > NOISE_NANOS / 2.0 && late.0 > early.0 {
                drift = ((late.1 - early.1) / (late.0 - early.0)).clamp(-MOST_DRIFT, MOST_DRIFT);
            }
        }
        let residuals = || self.observations.iter().map(point).map(|(time, guess)| guess - drift * time);
        let guessed = (median(residuals()), drift);
        let (none, scatter) =
            ((-first.guess as f64, 0.0), median(residuals().map(|residual| (residual - guessed.0).abs())));
        // A few end times that disagree among themselves, or a single one, say nothing about the clocks.
        let is_clear = count >= 2
            && self.ends().iter().any(|&time| (self.value(guessed, time) - none.0).abs() > NOISE_NANOS + 6.0 * scatter);
        if !is_clear && self.holds(none) {
            return none;
        }
        // At the edge of the slack, a receive would be drawn as ending before its send began.
        let without_slack =
            Vec::from_iter(self.observations.iter().map(|&each| Observation { slack: -ARROW_NANOS, ..each }));
        let strict = Stretch::longest(&without_slack);
        let bounds = if strict.observations.len() == count && strict.holds(strict.polygon[0]) { &strict } else { self };
        let corners = bounds.polygon.len() as f64;
        let middle = bounds
            .polygon
            .iter()
            .fold((0.0, 0.0), |sum, corner| (sum.0 + corner.0 / corners, sum.1 + corner.1 / corners));
        let towards =
            |share: f64| (guessed.0 + (middle.0 - guessed.0) * share, guessed.1 + (middle.1 - guessed.1) * share);
        let (mut outside, mut inside) = (0.0, if bounds.holds(guessed) { 0.0 } else { 1.0 });
        for _ in 0..if inside > 0.0 { 48 } else { 0 } {
            let share = f64::midpoint(outside, inside);
            *(if bounds.holds(towards(share)) { &mut inside } else { &mut outside }) = share;
        }
        towards(inside)
    }
}

/// None if the observations contradict each other. They are in order of time, and there is at least one.
pub fn fit(observations: &[Observation]) -> Option<Fit> {
    let (mut rest, mut stretches) = (observations, Vec::new());
    while !rest.is_empty() {
        let stretch = Stretch::longest(rest);
        rest = &rest[stretch.observations.len()..];
        stretches.push(stretch);
    }
    // The operation that a step falls into agrees with none.
    let stray = stretches.iter().map(|stretch| stretch.observations.len()).filter(|&count| count < 3).sum::<usize>();
    if stretches.len() > 1 && stray * 4 > observations.len() {
        return None;
    }
    let is_only = stretches.len() == 1;
    let (mut knots, mut error) = (Vec::new(), 0.0f64);
    for stretch in stretches.iter().filter(|stretch| is_only || stretch.observations.len() >= 3) {
        let line = stretch.estimate();
        for time in stretch.ends() {
            knots.push((time, stretch.observations[0].guess + stretch.value(line, time).round() as i64));
            error = stretch
                .polygon
                .iter()
                .map(|&corner| (stretch.value(corner, time) - stretch.value(line, time)).abs())
                .fold(error, f64::max);
        }
    }
    knots.dedup_by_key(|knot| knot.0);
    Some(Fit { correction: Correction(knots), error: (error < FAR_NANOS / 2.0).then_some(error.ceil() as i64 + 1) })
}
