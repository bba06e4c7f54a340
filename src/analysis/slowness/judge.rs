//! Lets the replay decide which suspects matter.

use super::period::{Period, mean_over};
use super::problems::{Gain, LateCause, Problem, Slow, SpreadCause};
use super::shadows;
use super::suspect::Suspect;
use crate::analysis::rules::Rules;
use crate::graph::Change;
use crate::model::{Job, Rank};
use rayon::prelude::*;

/// A suspect that is a finding.
pub struct Convicted {
    pub slow: Slow,
    pub name: String,
    pub fix: Change,
    /// Over all the period's steps.
    pub overall: Gain,
}

/// A second fault can hide the gain of fixing the first. So a suspect matters if fixing it alone gains enough, or if it
/// would once all the others were fixed and there are enough steps to tell. Of suspects with one name, the first that matters counts.
pub fn judge(job: &Job, period: &Period, suspects: Vec<Suspect>, rules: &Rules) -> Vec<Convicted> {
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
        if matches!(suspect.problem, Problem::Spread(_)) && !recurs(period, &alone) {
            return None;
        }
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
        let is_rare = matches!(&suspect.problem, Problem::Late(late) if late.late_steps < rules.least_steps);
        // Behind a slow rank or communicator, operations queue up, and their order on the GPUs varies by chance.
        let may_be_queueing = matches!(&suspect.problem, Problem::Spread(spread) if spread.cause == SpreadCause::Gpus);
        let share = if is_rare
            || may_be_queueing
            || may_only_log(suspect, &suspects, rules)
            || period.steps.len() < rules.least_steps
        {
            gain.share()
        } else if suspect.hides_others() {
            gain.share().max(at_last.share() / rules.hidden_gain_ratio)
        } else {
            at_last.share()
        };
        (share >= suspect.least_gain).then(|| Convicted {
            slow: Slow {
                chain: None,
                problem: suspect.problem.clone(),
                gain: Some(gain),
                with_others,
                extent: suspect.extent(period),
            },
            name: suspect.name.clone(),
            fix: suspect.fix.clone(),
            overall: period.gain_in(&period.steps, &alone),
        })
    };
    let mut convicted: Vec<Convicted> = suspects.par_iter().filter_map(convict).collect();
    convicted.dedup_by(|later, first| later.name == first.name);
    convicted.sort_by(|a, b| share(b).total_cmp(&share(a)));
    let mut findings: Vec<Convicted> = Vec::new();
    for each in convicted {
        if !findings.iter().any(|costlier| shadows::is_of_route(job, &each.slow.problem, &costlier.slow.problem)) {
            findings.push(each);
        }
    }
    findings
}

/// Whether this may be the rank that logs the loss. It waits for its GPU, and so for a straggler, before it loads the next
/// batch, while its peers load theirs during that wait.
fn may_only_log(suspect: &Suspect, all: &[Suspect], rules: &Rules) -> bool {
    let Problem::Late(late) = &suspect.problem else { return false };
    let is_much_later = |other: &Suspect| matches!(&other.problem, Problem::Late(later) if later.excess as f64 >= rules.later_than_logger * late.excess as f64);
    late.cause == LateCause::LateHost && late.ranks.iter().eq([&Rank(0)]) && all.iter().any(is_much_later)
}

/// Whether a change gains in many steps. One or two long ones are neither jitter nor uneven work.
fn recurs(period: &Period, changed: &[f64]) -> bool {
    /// The two steps that gain the most have no more than this share of the gain, unless they are half of all.
    const MOST_OF_TWO: f64 = 0.8;
    let mut gains = Vec::from_iter(period.steps.iter().map(|&step| (period.unchanged[step] - changed[step]).max(0.0)));
    gains.sort_by(|a, b| b.total_cmp(a));
    gains.len() <= 4 || gains[0] + gains[1] <= MOST_OF_TWO * gains.iter().sum::<f64>()
}

fn share(convicted: &Convicted) -> f64 {
    convicted.slow.gain.map_or(0.0, Gain::share)
}
