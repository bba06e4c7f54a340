//! Gathers the suspects of all kinds, and leaves out those that are only the shadow of another.

use super::causes::{Examiner, Loads};
use super::critical_path::CriticalPath;
use super::problems::{LateCause, Problem};
use super::suspect::Suspect;
use super::unjudged::{self, Unjudged};
use super::what_if::Changes;
use super::{exposure, late, shadows, spread, stragglers};
use crate::analysis::rules::Rules;
use crate::model::{Job, op};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Lineup {
    pub suspects: Vec<Suspect>,
    /// What keeps the job from being called healthy if no suspect matters.
    pub unexplained: Option<Unjudged>,
}

pub fn gather(job: &Job, changes: &mut Changes, path: &CriticalPath, rules: &Rules) -> Lineup {
    let Changes { period, excess, .. } = *changes;
    if period.steps.iter().any(|&step| period.graph.steps[step].is_set_up) {
        return Lineup::default();
    }
    let examiner = Examiner { job, period, loads: Loads::new(job, period, &excess.stages), rules };
    let mut lateness = late::find(job, period, excess, rules);
    let with_moved_work = stragglers::allow_for_moved_work(&mut lateness.ranks, excess, &examiner);

    let mut suspects = stragglers::suspects(&lateness.ranks, &examiner);
    let partners = shadows::of_later_ranks(job, period.graph, &suspects);
    suspects.retain(|suspect| !partners.contains(&suspect.name));
    let has_more_work =
        |problem: &&Problem| matches!(problem, Problem::Late(late) if matches!(late.cause, LateCause::MoreWork { .. }));
    let at_fault = suspects.iter().map(|suspect| &suspect.problem).filter(|problem| !has_more_work(problem));
    let at_fault = BTreeSet::from_iter(at_fault.flat_map(|problem| problem.ranks(job)));
    for &stage in &with_moved_work {
        changes.stages.share_out(stage, excess, &at_fault);
    }
    suspects.extend(changes.stages.suspects(job, rules));
    let late_ranks = BTreeSet::from_iter(suspects.iter().flat_map(|suspect| suspect.problem.ranks(job)));
    let overloaded = suspects.iter().map(|suspect| &suspect.problem).filter(has_more_work);
    let overloaded = BTreeSet::from_iter(overloaded.flat_map(|problem| problem.ranks(job)));
    // An all-to-all takes as long as its busiest rank needs.
    let is_explained = |suspect: &Suspect| {
        matches!(&suspect.problem, Problem::SlowRoute(slow) if slow.workload.name == op::ALL_TO_ALL.name())
            && !suspect.problem.ranks(job).is_disjoint(&overloaded)
    };

    let mut routes = changes.routes.suspects(&late_ranks, rules);
    routes.retain(|route| !is_explained(route));
    // The members of a slow communicator seem to have slow GPUs. If they seem to have late hosts, or are a whole host,
    // that may be true, so `judge` drops them only if the communicator costs more.
    let is_shadow = |suspect: &Suspect| {
        matches!(&suspect.problem, Problem::Late(late) if late.cause == LateCause::SlowGpu && !late.is_host
            && routes.iter().any(|route| shadows::is_of_route(job, &suspect.problem, &route.problem)))
    };
    suspects.retain(|suspect| !is_shadow(suspect));

    suspects.extend(routes);
    suspects.extend(spread::suspects(excess, &lateness, &examiner, !with_moved_work.is_empty()));
    suspects.extend(exposure::suspects(job, period, path, rules));
    let unexplained = unjudged::rare_lapses(period, &lateness.lapses, rules)
        .or_else(|| unjudged::lapses_in_long_steps(job, period, &lateness.all_lapses, rules));
    Lineup { suspects, unexplained }
}
