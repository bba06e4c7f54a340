//! The words of every finding. Those of the summary are in `summary.rs`.

use super::units::{self, time};
use crate::analysis::diagnosis::{
    Diagnosis, Hang, LatePattern, Mismatch, OperationId, SlowComm, SlowLink, SlowStage, SlowestStage, Stalled,
    Straggler,
};
use crate::model::{Job, Nanos, Rank, rank_list};
use serde::Serialize;
use std::collections::BTreeSet;

/// These limits keep a sentence readable for a job of any size. The tables have the rest.
const MOST_DESCRIBED_RANKS: usize = 8;
const MOST_DESCRIBED_MEMBERS: usize = 4;
const MOST_CALLS: usize = 4;
/// The hosts of a slow communicator are those of so many of its ranks.
const MOST_RANKS_FOR_HOSTS: usize = 64;

/// Something that is wrong with a job.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// `stalled`, `mismatch`, `hang`, `slow_stage`, `straggler`, `slow_link` or `slow_comm`. More may be added.
    pub kind: &'static str,
    /// The ranks to look at.
    pub ranks: Vec<u32>,
    /// What is wrong, with the evidence, in sentences.
    pub text: String,
}

impl Finding {
    fn new<'a>(kind: &'static str, ranks: impl IntoIterator<Item = &'a Rank>, text: String) -> Finding {
        Finding { kind, ranks: ranks.into_iter().map(|rank| rank.0).collect(), text }
    }
}

pub fn finding(job: &Job, diagnosis: &Diagnosis) -> Finding {
    match diagnosis {
        Diagnosis::Stalled(found) => Finding::new("stalled", &found.ranks, stalled(job, found)),
        Diagnosis::Mismatch(found) => Finding::new("mismatch", &found.odd_ranks, mismatch(job, found)),
        Diagnosis::Hang(found) => Finding::new("hang", &found.missing, hang(job, found)),
        Diagnosis::SlowStage(found) => Finding::new("slow_stage", &found.ranks, slow_stage(job, found)),
        Diagnosis::Straggler(found) => Finding::new("straggler", [&found.rank], straggler(job, found)),
        Diagnosis::SlowLink(found) => Finding::new("slow_link", [&found.from, &found.to], slow_link(job, found)),
        Diagnosis::SlowComm(found) => Finding::new("slow_comm", &job.comm(found.comm).members, slow_comm(job, found)),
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

fn operation(job: &Job, id: OperationId) -> String {
    format!("{} {} of communicator {}", id.name, id.seq, job.comm(id.comm).name)
}

fn stalled(job: &Job, stalled: &Stalled) -> String {
    let count = if stalled.hangs > 1 { format!(" in {} operations", stalled.hangs) } else { String::new() };
    format!("The job hangs{count} because of {}.", described(job, &stalled.ranks))
}

fn mismatch(job: &Job, mismatch: &Mismatch) -> String {
    let mut calls = Vec::new();
    for callers in mismatch.calls.iter().take(MOST_CALLS) {
        calls.push(format!("rank {} called {}", listed(&callers.ranks), callers.call));
    }
    format!(
        "Ranks disagree about operation {} of communicator {}: {}. Look at {}.",
        mismatch.seq,
        job.comm(mismatch.comm).name,
        calls.join("; "),
        described(job, &mismatch.odd_ranks)
    )
}

fn hang(job: &Job, hang: &Hang) -> String {
    let how_long = hang.waited.map_or(String::new(), |nanos| format!(" for {}", time(nanos)));
    let others = if !hang.missing.is_empty() {
        format!("rank {} never came", listed(&hang.missing))
    } else if !hang.absent.is_empty() {
        format!("rank {} is not in the input", listed(&hang.absent))
    } else {
        "all ranks in the input came".to_owned()
    };
    let in_kernel = hang.stuck_in.as_ref().map_or(String::new(), |places| format!(" In the kernel, {places}."));
    format!(
        "A hang in {}: rank {} waited{how_long}, and {others}.{in_kernel}",
        operation(job, hang.operation),
        listed(&hang.waiting)
    )
}

/// The summary gives the same evidence.
pub fn stage_evidence(stage: SlowestStage) -> String {
    format!(
        "its forward and backward passes take {} a step, against {} on the others",
        time(stage.busy),
        time(stage.usual)
    )
}

fn slow_stage(job: &Job, slow: &SlowStage) -> String {
    format!(
        "Pipeline stage {} holds the others up: {}. It is rank {}, starting with {}.",
        slow.stage.number,
        stage_evidence(slow.stage),
        listed(&slow.ranks),
        job.describe(slow.ranks[0])
    )
}

fn straggler(job: &Job, straggler: &Straggler) -> String {
    let who = job.describe(straggler.rank);
    let evidence = match straggler.pattern {
        LatePattern::Often { times, collectives, mean, mostly_on } => format!(
            "The job is held up by {who}. By its own doing it came late to {times} of {collectives} collectives, by {} \
             on average, mostly on communicator {}.",
            time(mean),
            job.comm(mostly_on).name
        ),
        LatePattern::Lately { since, times, mean } => format!(
            "The job is held up by {who}, which has turned slow. Since {} it has come late {times} times by its own \
             doing, by {} on average.",
            operation(job, since),
            time(mean)
        ),
        LatePattern::Once { operation: late_to, by } => format!(
            "The job was held up by {who}. By its own doing it came {} late to {}.",
            time(by),
            operation(job, late_to)
        ),
    };
    let spread = match straggler.comms_reached {
        0 | 1 => String::new(),
        count => format!(", on {count} communicators"),
    };
    format!("{evidence} Other ranks waited {} in all for it{spread}.", time(straggler.caused_wait))
}

fn slow_link(job: &Job, link: &SlowLink) -> String {
    let channels = if link.channels.is_empty() {
        String::new()
    } else {
        // Channels are listed in the same way as ranks.
        format!(" on channel {}", rank_list(link.channels.iter().copied().map(Rank)))
    };
    format!(
        "The link from {} to {} is slow{channels}: {:.3} GB/s, against {:.3} on others like it. That added {}.",
        job.describe(link.from),
        job.describe(link.to),
        link.bytes / link.nanos,
        link.bytes / link.usual_nanos,
        time((link.nanos - link.usual_nanos) as Nanos)
    )
}

fn slow_comm(job: &Job, slow: &SlowComm) -> String {
    let comm = job.comm(slow.comm);
    let members = if comm.members.len() <= MOST_DESCRIBED_MEMBERS {
        described(job, &comm.members)
    } else {
        let hosts = comm.members.iter().filter_map(|rank| job.ranks[rank].info.host.as_deref());
        let hosts = BTreeSet::from_iter(hosts.take(MOST_RANKS_FOR_HOSTS));
        format!("rank {} ({})", listed(&comm.members), Vec::from_iter(hosts).join(", "))
    };
    format!(
        "Communicator {} is slow: once all are there, its {} takes {}, against {} on {} others like it. Look at the \
         links among {members}.",
        comm.name,
        units::workload(slow.workload),
        time(slow.latency),
        time(slow.usual),
        slow.others
    )
}
