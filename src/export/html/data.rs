//! The JSON that a report's page carries. web/types.d.ts describes it for the page's code.

use super::channels::{self, PageCollective};
use super::escape::embedded_json;
use super::path::PathSummary;
use super::tables::{self, PageTable};
use crate::analysis::plots::Plots;
use crate::export::worded::{ReplayFigures, Worded};
use serde::Serialize;

/// The page needs the findings only for its marks in the plots.
const MOST_FINDINGS: usize = 50;

/// What a served page knows of its server.
#[derive(Clone, Copy, Serialize)]
pub struct Live {
    /// It grows each time that the input is read again.
    pub version: u64,
}

#[derive(Serialize)]
struct ReportData<'a> {
    page: &'static str,
    live: Option<Live>,
    findings: Vec<FindingMarks>,
    /// Why the check for hangs could not run.
    unchecked_hangs: Vec<&'a str>,
    stalled_ranks: String,
    replay: ReplayFigures,
    path: PathSummary<'a>,
    #[serde(flatten)]
    plots: &'a Plots,
    opened: Vec<PageCollective<'a>>,
    tables: Vec<PageTable>,
}

#[derive(Serialize)]
struct FindingMarks {
    kind: &'static str,
    ranks: String,
    first_step: Option<u64>,
    last_step: Option<u64>,
}

pub fn of_report(report: &Worded, live: Option<Live>) -> String {
    let findings = report.findings.iter().take(MOST_FINDINGS).map(|finding| FindingMarks {
        kind: finding.kind,
        ranks: tables::runs(&finding.ranks),
        first_step: finding.first_step,
        last_step: finding.last_step,
    });
    let of_hangs = report.unjudged.iter().filter(|each| each.check == "hangs");
    embedded_json(&ReportData {
        page: "report",
        live,
        findings: findings.collect(),
        unchecked_hangs: of_hangs.map(|each| each.reason.as_str()).collect(),
        stalled_ranks: tables::runs(&Vec::from_iter(report.stalled_ranks.iter().map(|rank| rank.0))),
        replay: report.replay,
        path: PathSummary::new(report.rows()),
        plots: &report.plots,
        opened: channels::within_budget(&report.opened),
        tables: tables::within_budget(&report.tables, &tables::suspects(report)),
    })
}
