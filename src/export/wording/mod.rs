//! The words of every finding. Those of the summary are in `summary.rs`.

mod hangs;
mod slowness;

pub use slowness::stage_evidence;

use crate::analysis::diagnosis::Diagnosis;
use crate::model::{Job, Rank, rank_list};
use serde::Serialize;
use std::collections::BTreeSet;

/// This limit keeps a sentence readable for a job of any size. The tables have the rest.
const MOST_DESCRIBED_RANKS: usize = 8;

/// Something that is wrong with a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// `stalled`, `mismatch`, `hang`, `slow_stage`, `straggler`, `slow_link` or `slow_comm`. More may be added.
    pub kind: &'static str,
    /// The ranks to look at.
    pub ranks: Vec<u32>,
    /// What is wrong, in sentences that stand by themselves.
    pub text: String,
    /// The hosts of those ranks, as far as the input names them.
    pub hosts: Vec<String>,
    /// A short phrase from a fixed list, such as `skipped a call`.
    pub cause: String,
    /// What in the input shows it, in sentences.
    pub evidence: String,
    /// The percentage of the step's time that a fix would save, if that is known.
    pub gain_pct: Option<f64>,
    /// The next step to take, in sentences.
    pub advice: String,
}

impl Finding {
    /// A finding with its ranks and their hosts. The other fields are empty.
    fn new<'a>(job: &Job, kind: &'static str, ranks: impl IntoIterator<Item = &'a Rank>, text: String) -> Finding {
        let ranks = Vec::from_iter(ranks);
        let hosts = BTreeSet::from_iter(ranks.iter().filter_map(|rank| job.ranks.get(rank)?.info.host.as_deref()));
        Finding {
            kind,
            ranks: ranks.iter().map(|rank| rank.0).collect(),
            text,
            hosts: hosts.into_iter().map(str::to_owned).collect(),
            ..Finding::default()
        }
    }

    /// The evidence and the advice, if there are any, each with the label that a report puts before it.
    pub(crate) fn details(&self) -> impl Iterator<Item = (&'static str, &String)> {
        [("Evidence", &self.evidence), ("Try", &self.advice)].into_iter().filter(|(_, text)| !text.is_empty())
    }
}

pub fn finding(job: &Job, diagnosis: &Diagnosis) -> Finding {
    match diagnosis {
        Diagnosis::Hang(found) => hangs::finding(job, found),
        Diagnosis::SlowStage(found) => Finding::new(job, "slow_stage", &found.ranks, slowness::slow_stage(job, found)),
        Diagnosis::Straggler(found) => Finding::new(job, "straggler", [&found.rank], slowness::straggler(job, found)),
        Diagnosis::SlowLink(found) => {
            Finding::new(job, "slow_link", [&found.from, &found.to], slowness::slow_link(job, found))
        }
        Diagnosis::SlowComm(found) => {
            Finding::new(job, "slow_comm", &job.comm(found.comm).members, slowness::slow_comm(job, found))
        }
    }
}

/// Such as `0-3, 7`.
fn listed<'a>(ranks: impl IntoIterator<Item = &'a Rank>) -> String {
    rank_list(ranks.into_iter().copied())
}

/// Ranks with their hosts and GPUs.
fn described(job: &Job, ranks: &BTreeSet<Rank>) -> String {
    let first_few: Vec<_> = ranks.iter().take(MOST_DESCRIBED_RANKS).map(|&rank| job.describe(rank)).collect();
    if ranks.len() > MOST_DESCRIBED_RANKS {
        format!("rank {}, among them {}", listed(ranks), first_few.join(", "))
    } else {
        first_few.join(", ")
    }
}
