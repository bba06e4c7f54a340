//! Whether two runs' steps differ by more than the steps of each differ among themselves.

use super::Change;
use super::saved::{SavedReplay, SavedReport};
use crate::analysis::figures::standard_deviation;
use crate::analysis::rules::Rules;

/// Student's t for 95% confidence, from one degree of freedom on. The last holds for all further ones.
const STUDENTS_T: [f64; 12] = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Run {
    A,
    B,
}

/// Why two runs' steps can't be compared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Incomparable {
    /// It has no marks, and repeats nothing.
    NoSteps(Run),
    /// It was saved by a release that knew only marked steps, and one of the runs has none.
    OldReport(Run),
    /// Without marks, the sequences that the runs repeat need not be the same part of the job.
    OtherPeriods,
}

/// The steps of one run.
#[derive(Clone, Copy, Debug)]
pub struct StepTimes {
    pub mean_us: f64,
    pub count: usize,
    deviation_us: Option<f64>,
}

impl StepTimes {
    fn judged(replay: &SavedReplay) -> Option<StepTimes> {
        let mean_us = replay.measured_step_us.filter(|&micros| micros > 0.0)?;
        let times = StepTimes { mean_us, count: replay.steps?, deviation_us: replay.step_stddev_us };
        matches!(replay.steps_from.as_deref(), Some("marks" | "repeats")).then_some(times)
    }

    fn marked(report: &SavedReport) -> Option<StepTimes> {
        let typical = report.steps.iter().filter(|step| step.typical != Some(false));
        let all = Vec::from_iter(typical.filter_map(|step| step.mean_us));
        let mean_us = all.iter().sum::<f64>() / all.len() as f64;
        (mean_us > 0.0).then(|| StepTimes { mean_us, count: all.len(), deviation_us: standard_deviation(&all) })
    }

    fn variance_of_mean(self) -> Option<f64> {
        Some(self.deviation_us?.powi(2) / self.count as f64)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct StepDiff {
    pub a: StepTimes,
    pub b: StepTimes,
    /// How far the difference of the means may be off, at 95% confidence. None if a run has a single step.
    pub noise_us: Option<f64>,
    pub change: Change,
}

impl StepDiff {
    fn new(a: StepTimes, b: StepTimes, threshold_percent: f64) -> StepDiff {
        let noise_us = noise(a, b);
        let difference = (b.mean_us - a.mean_us).abs();
        let allowed = a.mean_us * threshold_percent / 100.0;
        let change = match noise_us {
            Some(noise) if difference <= allowed && noise <= allowed => Change::Same,
            Some(noise) if difference > allowed.max(noise) && b.mean_us > a.mean_us => Change::Slower,
            Some(noise) if difference > allowed.max(noise) => Change::Faster,
            _ => Change::Unknown,
        };
        StepDiff { a, b, noise_us, change }
    }

    /// By how much B's step is longer.
    pub fn micros(&self) -> f64 {
        self.b.mean_us - self.a.mean_us
    }

    pub fn percent(&self) -> f64 {
        100.0 * self.micros() / self.a.mean_us
    }

    pub fn has_changed(&self) -> bool {
        matches!(self.change, Change::Slower | Change::Faster)
    }
}

/// Welch's interval, with the degrees of freedom of the shorter run.
fn noise(a: StepTimes, b: StepTimes) -> Option<f64> {
    let freedom = a.count.min(b.count).saturating_sub(1).min(STUDENTS_T.len());
    Some(STUDENTS_T[freedom.checked_sub(1)?] * (a.variance_of_mean()? + b.variance_of_mean()?).sqrt())
}

pub fn compare(
    a: &SavedReport,
    b: &SavedReport,
    threshold_percent: f64,
    rules: &Rules,
) -> Result<StepDiff, Incomparable> {
    let judged = |report: &SavedReport| report.replay.as_ref().and_then(StepTimes::judged);
    if let (Some(before), Some(after)) = (judged(a), judged(b)) {
        let diff = StepDiff::new(before, after, threshold_percent);
        return have_one_period(a, b, rules).then_some(diff).ok_or(Incomparable::OtherPeriods);
    }
    if let (Some(before), Some(after)) = (StepTimes::marked(a), StepTimes::marked(b)) {
        return Ok(StepDiff::new(before, after, threshold_percent));
    }
    Err(match (&a.replay, &b.replay) {
        (None, _) => Incomparable::OldReport(Run::A),
        (_, None) => Incomparable::OldReport(Run::B),
        _ => Incomparable::NoSteps(if judged(a).is_none() { Run::A } else { Run::B }),
    })
}

fn have_one_period(a: &SavedReport, b: &SavedReport, rules: &Rules) -> bool {
    let (Some(before), Some(after)) = (&a.replay, &b.replay) else { return false };
    if [before, after].iter().all(|replay| replay.steps_from.as_deref() == Some("marks")) {
        return true;
    }
    let launches = before.launches_per_step.zip(after.launches_per_step);
    launches.is_some_and(|(before, after)| before.max(after) <= rules.same_period_ratio * before.min(after))
        && a.performance.iter().any(|own| b.performance.iter().any(|other| own.key == other.key))
}
