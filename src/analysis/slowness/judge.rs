//! Lets the replay decide which suspects matter.

use super::period::{Period, mean_over};
use super::problems::{Gain, Slow};
use super::suspect::Suspect;
use crate::graph::Change;
use rayon::prelude::*;

/// A suspect that is a finding.
pub struct Convicted {
    pub slow: Slow,
    pub name: String,
    /// Over all the period's steps.
    pub overall: Gain,
}

/// A second fault can hide the gain of fixing the first. So a suspect matters if fixing it alone gains enough, or if it
/// would once all the others were fixed. Of suspects with one name, the first that matters counts.
pub fn judge(period: &Period, suspects: Vec<Suspect>) -> Vec<Convicted> {
    let graph = period.graph;
    let all_but = |name: Option<&str>| {
        let mut change: Change = graph.no_change();
        for other in suspects.iter().filter(|other| Some(other.name.as_str()) != name && other.hides_others()) {
            change.add(&other.fix);
        }
        change
    };
    let convict = |suspect: &Suspect| {
        let steps = &period.steps[suspect.steps.clone()];
        let alone = graph.replay(&suspect.fix);
        let gain = period.gain_in(steps, &alone);
        let mut at_last = gain;
        let mut with_others = None;
        if suspects.iter().any(|other| other.name != suspect.name && other.hides_others()) {
            let mut change = all_but(Some(&suspect.name));
            let before = graph.replay(&change);
            change.add(&suspect.fix);
            let after = graph.replay(&change);
            at_last = Gain { before: mean_over(&before, steps), after: mean_over(&after, steps) };
            with_others = (2.0 * gain.share() < at_last.share()).then(|| period.gain_in(steps, &after));
        }
        // What slows all ranks alike also shortens a slow rank's work, and must not take the credit for that.
        let share = if suspect.hides_others() { gain.share().max(at_last.share()) } else { at_last.share() };
        (share >= suspect.least_gain).then(|| Convicted {
            slow: Slow {
                problem: suspect.problem.clone(),
                gain: Some(gain),
                with_others,
                extent: suspect.extent(period),
            },
            name: suspect.name.clone(),
            overall: period.gain_in(&period.steps, &alone),
        })
    };
    let mut convicted: Vec<Convicted> = suspects.par_iter().filter_map(convict).collect();
    convicted.dedup_by(|later, first| later.name == first.name);
    convicted.sort_by(|a, b| share(b).total_cmp(&share(a)));
    convicted
}

fn share(convicted: &Convicted) -> f64 {
    convicted.slow.gain.map_or(0.0, Gain::share)
}
