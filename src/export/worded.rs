//! A report with its sentences. Every format of the report is written from this.

use super::summary;
use super::wording::{self, Finding, Unchecked};
use crate::analysis::Report;
use crate::analysis::plots::Plots;
use crate::analysis::slowness::Replayed;
use crate::analysis::table::{Table, TypedRow};
use crate::analysis::waits::OpenedCollective;
use crate::graph::StepSource;
use crate::model::{Job, Rank};
use serde::Serialize;

/// What a report says of a job as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// Something is wrong with it.
    Findings,
    /// Every check could run, and none found anything.
    Healthy,
    /// Nothing was found, but some check could not run.
    Unknown,
}

impl Verdict {
    pub(crate) const ALL: [Verdict; 3] = [Verdict::Findings, Verdict::Healthy, Verdict::Unknown];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Verdict::Findings => "findings",
            Verdict::Healthy => "healthy",
            Verdict::Unknown => "unknown",
        }
    }
}

/// The mean step, as measured and as replayed. All are None for a job without times.
#[derive(Clone, Copy, Default, Serialize)]
pub struct ReplayFigures {
    pub measured_step_us: Option<f64>,
    pub replayed_step_us: Option<f64>,
    pub ideal_step_us: Option<f64>,
    pub error_pct: Option<f64>,
    pub steps: Option<usize>,
    pub steps_from: Option<&'static str>,
    pub step_stddev_us: Option<f64>,
    pub launches_per_step: Option<f64>,
}

impl ReplayFigures {
    /// How many steps were judged. None if slices of the job's time stood in for them.
    pub fn whole_steps(&self) -> Option<usize> {
        self.steps.filter(|_| self.steps_from != Some("slices"))
    }

    pub fn new(replayed: Option<Replayed>) -> ReplayFigures {
        let Some(Replayed { measured, replayed, ideal, steps, source, deviation, launches, .. }) = replayed else {
            return Default::default();
        };
        let micros = |nanos: f64| nanos.round() / 1e3;
        ReplayFigures {
            measured_step_us: Some(micros(measured)),
            replayed_step_us: Some(micros(replayed)),
            ideal_step_us: ideal.map(micros),
            error_pct: Some((1e5 * (replayed - measured).abs() / measured.max(1.0)).round() / 1e3),
            steps: Some(steps),
            steps_from: Some(match source {
                StepSource::Marks => "marks",
                StepSource::Repeats => "repeats",
                StepSource::Slices => "slices",
            }),
            step_stddev_us: deviation.map(micros),
            launches_per_step: Some((10.0 * launches).round() / 10.0),
        }
    }
}

pub struct Worded {
    pub findings: Vec<Finding>,
    pub unjudged: Vec<Unchecked>,
    pub replay: ReplayFigures,
    /// Where the time goes.
    pub summary: Vec<String>,
    pub warnings: Vec<String>,
    /// How to read the results.
    pub notes: Vec<String>,
    pub stalled_ranks: Vec<Rank>,
    pub lost_events: u64,
    pub tables: Vec<Table>,
    pub plots: Plots,
    /// What the user calls the inputs, for the title of a page.
    pub input_names: String,
    /// The longest collectives that were recorded in detail.
    #[allow(dead_code, reason = "the HTML page will draw them")]
    pub opened: Vec<OpenedCollective>,
}

impl Worded {
    pub fn new(report: Report, job: &Job) -> Worded {
        let of_hangs = report.unchecked_hangs.iter().map(wording::unjudged::hangs);
        let of_slowness = report.unjudged.iter().map(|each| wording::unjudged::slowness(job, each));
        Worded {
            findings: report.diagnoses.iter().map(|diagnosis| wording::finding(job, diagnosis)).collect(),
            unjudged: of_slowness.chain(of_hangs).collect(),
            replay: ReplayFigures::new(report.replayed),
            summary: report.facts.iter().map(summary::sentence).collect(),
            warnings: job.warnings.clone(),
            notes: job
                .notes
                .iter()
                .cloned()
                .chain(report.caveats.iter().map(summary::note))
                .chain(wording::waits::notes(report.wait_coverage))
                .collect(),
            stalled_ranks: Vec::from_iter(report.stalled_ranks),
            lost_events: job.lost_events,
            tables: report.tables,
            plots: report.plots,
            input_names: String::new(),
            opened: report.opened,
        }
    }

    pub fn verdict(&self) -> Verdict {
        match (self.findings.is_empty(), self.unjudged.is_empty()) {
            (false, _) => Verdict::Findings,
            (true, true) => Verdict::Healthy,
            (true, false) => Verdict::Unknown,
        }
    }

    /// A sentence or two for each check that could not run.
    pub fn unchecked(&self) -> impl Iterator<Item = String> {
        self.unjudged.iter().map(|each| format!("Not checked ({}): {}", each.check, each.reason))
    }

    /// `key` must be one of `analysis::TABLES`.
    pub fn table(&self, key: &str) -> &Table {
        self.tables.iter().find(|table| table.key() == key).expect("a report has all its tables")
    }

    /// The rows of the first table that has this type of row.
    pub fn rows<R: TypedRow>(&self) -> &[R] {
        self.tables.iter().find_map(Table::typed).expect("a report has all its tables")
    }

    /// A sentence, if any events were lost.
    pub fn losses(&self) -> Option<String> {
        (self.lost_events > 0).then(|| format!("{} events were lost.", self.lost_events))
    }
}
