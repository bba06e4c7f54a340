//! A report with its sentences. Every format of the report is written from this.

use super::summary;
use super::wording::{self, Finding};
use crate::analysis::Report;
use crate::analysis::skews::SkewMap;
use crate::analysis::table::{Table, TypedRow};
use crate::model::{Job, Rank};

pub struct Worded {
    pub findings: Vec<Finding>,
    /// Where the time goes.
    pub summary: Vec<String>,
    pub warnings: Vec<String>,
    /// How to read the results.
    pub notes: Vec<String>,
    pub stalled_ranks: Vec<Rank>,
    pub lost_events: u64,
    pub tables: Vec<Table>,
    pub skews: SkewMap,
}

impl Worded {
    pub fn new(report: Report, job: &Job) -> Worded {
        Worded {
            findings: report.diagnoses.iter().map(|diagnosis| wording::finding(job, diagnosis)).collect(),
            summary: report.facts.iter().map(|fact| summary::sentence(job, fact)).collect(),
            warnings: job.warnings.clone(),
            notes: job.notes.iter().cloned().chain(report.caveats.iter().map(summary::note)).collect(),
            stalled_ranks: Vec::from_iter(report.stalled_ranks),
            lost_events: job.lost_events,
            tables: report.tables,
            skews: report.skews,
        }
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
