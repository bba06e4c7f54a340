//! The words of every finding. Those of the summary are in `summary.rs`.

pub mod bandwidth;
mod hangs;
mod slowness;
pub mod unjudged;
pub mod waits;

pub use unjudged::Unchecked;

use crate::analysis::Diagnosis;
use crate::model::{Job, Rank, rank_list};
use serde::Serialize;
use std::collections::BTreeSet;

/// This limit keeps a sentence readable for a job of any size. The tables have the rest.
const MOST_DESCRIBED_RANKS: usize = 8;

const LINK_ADVICE: &str = "Run nccl-tests between these ranks, and compare their transport (NCCL_DEBUG=INFO) and their \
                           error counters (nvidia-smi nvlink -e, perfquery) with a healthy pair's.";

/// Something that is wrong with a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// `stalled`, `mismatch`, `hang`, `straggler`, `imbalance`, `slow_stage`, `jitter`, `slow_link`, `slow_comm`,
    /// `slow_channel`, `slow_proxy`, `slow_rank`, `exposed_comm`, `host_bound`, `below_expected`, `slow_transport`,
    /// `small_messages`, `setup_differs` or `gpu_health`. More may be added.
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
    /// The step in which the fault begins, if that is in the middle of the input. The gain is that of its steps.
    pub first_step: Option<u64>,
    /// The last step with the fault, if it ends in the middle of the input.
    pub last_step: Option<u64>,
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
        Diagnosis::Slow(found) => slowness::finding(job, found),
        Diagnosis::InKernels(culprit) => waits::finding(job, culprit),
        Diagnosis::Bandwidth(found) => bandwidth::finding(job, found),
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
