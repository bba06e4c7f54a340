//! What accounts for a difference between two runs' steps.

use super::saved::{SavedFinding, SavedReport, SavedWhatIf};
use super::steps::StepDiff;
use crate::analysis::figures::{percent, rounded};
use crate::analysis::rules::Rules;
use crate::analysis::table::table;
use std::collections::BTreeMap;

table! {
    /// Each row is one part of the mean step's critical path, summed over all ranks, in the runs A and B. The largest
    /// change comes first.
    #[table(key = "phases", title = "The critical path of the mean step, in A and in B")]
    pub struct PhaseRow {
        /// `compute`, `host`, `transfer` or `waiting`, as in `critical_path`.
        pub kind: String,
        /// The kernel, span or operation.
        pub name: String,
        /// The time that this part takes in run A.
        pub time_a_us: f64,
        /// The time that this part takes in run B.
        pub time_b_us: f64,
        /// How much longer this part takes in B than in A.
        pub change_us: f64,
        /// This part's share of the change in step time. Null unless the step is `slower` or `faster`.
        pub share_pct: Option<f64>,
    }
}

/// Ranks are left out of the key, since the path of a healthy job runs through any of them by chance.
pub fn phases(a: &SavedReport, b: &SavedReport, step: &StepDiff) -> Vec<PhaseRow> {
    if a.critical_path.is_empty() || b.critical_path.is_empty() {
        return Vec::new();
    }
    let mut times: BTreeMap<(&String, &String), [f64; 2]> = BTreeMap::new();
    for (side, report) in [a, b].into_iter().enumerate() {
        for part in &report.critical_path {
            times.entry((&part.kind, &part.name)).or_default()[side] += part.time_us;
        }
    }
    let mut rows = Vec::new();
    for ((kind, name), [before, after]) in times {
        rows.push(PhaseRow {
            kind: kind.clone(),
            name: name.clone(),
            time_a_us: rounded(before).unwrap_or(before),
            time_b_us: rounded(after).unwrap_or(after),
            change_us: rounded(after - before).unwrap_or(after - before),
            share_pct: percent(after - before, step.micros()).filter(|_| step.has_changed()),
        });
    }
    rows.sort_by(|a, b| b.change_us.abs().total_cmp(&a.change_us.abs()));
    rows
}

/// A row of the slower run's `what_if`, whose fix would take back much of the difference.
pub struct Culprit {
    pub change: String,
    pub ranks: Vec<u32>,
    /// How much more it costs in the slower run's step than in the other's.
    pub micros: f64,
}

impl Culprit {
    pub fn is_among(&self, findings: &[SavedFinding]) -> bool {
        findings.iter().any(|each| each.kind == self.change || !self.ranks.is_empty() && each.ranks == self.ranks)
    }
}

/// The changes that a report has replayed.
struct Fixes<'a> {
    rows: &'a [SavedWhatIf],
    step_us: f64,
}

impl Fixes<'_> {
    /// None if the report has no estimates.
    fn of(report: &SavedReport) -> Option<Fixes<'_>> {
        let replay = report.replay.as_ref().filter(|replay| replay.ideal_step_us.is_some())?;
        Some(Fixes { rows: &report.what_if, step_us: replay.measured_step_us? })
    }

    /// What such a change, or one to only some of its ranks, saves here. A report lists those that save the most, so one
    /// that it lacks saves next to nothing.
    fn saving(&self, change: &SavedWhatIf) -> f64 {
        let is_route = |row: &SavedWhatIf| row.change.starts_with("comm=") || row.change.starts_with("link=");
        let is_within = |row: &&SavedWhatIf| {
            let has_its_ranks =
                !row.ranks.is_empty() && row.ranks.iter().all(|rank| change.ranks.binary_search(rank).is_ok());
            row.change == change.change || has_its_ranks && is_route(row) == is_route(change)
        };
        self.rows.iter().filter(is_within).map(|row| self.step_us - row.step_us).fold(0.0, f64::max)
    }
}

pub fn culprit(a: &SavedReport, b: &SavedReport, step: &StepDiff, rules: &Rules) -> Option<Culprit> {
    let (fast, slow) = if step.micros() > 0.0 { (a, b) } else { (b, a) };
    let findings = &slow.findings;
    let fast = Fixes::of(fast)?;
    let slow = Fixes::of(slow)?;
    let difference = step.micros().abs();
    let mut culprits = Vec::new();
    for row in slow.rows {
        let before = fast.saving(row);
        let micros = slow.step_us - row.step_us - before;
        // What slows everything alike also raises the cost of an old fault, in proportion.
        let proportional = difference * before / fast.step_us;
        if micros > proportional + rules.explained_share * (difference - proportional) {
            culprits.push(Culprit {
                change: row.change.clone(),
                ranks: row.ranks.clone(),
                micros: micros.min(difference),
            });
        }
    }
    // Fixing a slow rank's host or stage saves as much as fixing the rank.
    let most = culprits.iter().map(|culprit| culprit.micros).fold(0.0, f64::max);
    let as_costly = culprits.into_iter().filter(|culprit| culprit.micros >= rules.equally_late * most);
    as_costly.min_by_key(|culprit| (!culprit.is_among(findings), culprit.ranks.len()))
}
