//! The page of two runs, side by side.

use super::escape::{embedded_json, escape, prose};
use super::limits::{Limits, counted};
use super::overview::{banner, figure, of_micros};
use super::tables::{self, PageTable};
use super::{Parts, document};
use crate::analysis::Table;
use crate::analysis::diff::saved::SavedReport;
use crate::analysis::diff::steps::StepTimes;
use crate::analysis::diff::{Change, Diff};
use crate::analysis::plots::precision::Precision;
use crate::export::diff::sentences;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// The run's own report has the others.
const MOST_FINDINGS: usize = 5;

/// One of the two runs.
pub struct Side {
    pub name: String,
    pub report: SavedReport,
    /// None for a report that was saved as JSON.
    pub precision: Option<Precision>,
}

#[derive(Serialize)]
struct DiffData<'a> {
    page: &'static str,
    /// For A and for B, the critical path's time by kind.
    paths: [BTreeMap<&'a str, f64>; 2],
    tables: Vec<PageTable>,
}

impl Side {
    fn limits(&self) -> Limits<'_> {
        Limits {
            lost_events: self.report.lost_events,
            precision: self.precision,
            unchecked: self.report.unjudged.iter().map(|each| each.reason.as_str()).collect(),
            warnings: &self.report.warnings,
            notes: &self.report.notes,
        }
    }

    fn path(&self) -> BTreeMap<&str, f64> {
        let mut kinds = BTreeMap::new();
        for part in &self.report.critical_path {
            *kinds.entry(part.kind.as_str()).or_default() += part.time_us;
        }
        kinds
    }

    fn card(&self, letter: char, steps: Option<StepTimes>) -> String {
        let findings = &self.report.findings;
        let verdict = match self.report.verdict.as_deref() {
            _ if !findings.is_empty() => counted(findings.len(), "finding"),
            Some("healthy") => "healthy".to_owned(),
            _ => "unknown".to_owned(),
        };
        let mut figures = figure(&verdict, "verdict");
        if let Some(steps) = steps {
            figures += &figure(&of_micros(steps.mean_us), &format!("mean of {}", counted(steps.count, "step")));
        }
        let texts = findings.iter().take(MOST_FINDINGS).map(|finding| format!("<li>{}</li>", prose(&finding.text)));
        format!(
            "<div class=\"card side\"><h3><span class=\"letter fill-{}\">{letter}</span>{}</h3>\
             <div class=\"figures\">{figures}</div><ul>{}</ul></div>",
            letter.to_ascii_lowercase(),
            escape(&self.name),
            String::from_iter(texts)
        )
    }
}

fn verdict(diff: &Diff) -> String {
    let threshold = format!("The threshold is {}%.", diff.threshold_percent);
    match diff.step.as_ref().map(|step| step.change) {
        _ if diff.has_new_hang => banner("findings", "B hangs, and A doesn't", ""),
        Ok(Change::Slower) => banner("findings", "B's step is slower than A's", &threshold),
        _ if diff.is_worse() => banner("findings", "Some operations are slower in B", &threshold),
        Ok(Change::Faster) => banner("healthy", "B's step is faster than A's", &threshold),
        Ok(Change::Same) => banner("healthy", "B is as fast as A", &threshold),
        _ => banner("unknown", "Unknown: the steps can't tell whether B is slower", &threshold),
    }
}

pub fn page(diff: &Diff, a: &Side, b: &Side) -> String {
    let step = diff.step.as_ref().ok();
    let items: String = sentences(diff).iter().map(|sentence| format!("<li>{}</li>", prose(sentence))).collect();
    let tables = [Table::new(diff.phases.clone()), Table::new(diff.operations.rows.clone())];
    document(&Parts {
        title: format!("{} against {}", a.name, b.name),
        badges: a.limits().badges("A: ") + &b.limits().badges("B: "),
        overview: format!(
            "{}<div class=\"card summary\"><ul>{items}</ul></div><div class=\"sides\">{}{}</div>",
            verdict(diff),
            a.card('A', step.map(|step| step.a)),
            b.card('B', step.map(|step| step.b))
        ),
        limits: format!("<h3>A</h3>{}<h3>B</h3>{}", a.limits().html(), b.limits().html()),
        data: embedded_json(&DiffData {
            page: "diff",
            paths: [a.path(), b.path()],
            tables: tables::within_budget(&tables, &BTreeSet::new()),
        }),
        is_served: false,
    })
}
