//! The words of the findings on slowness.

use super::{described, listed};
use crate::analysis::diagnosis::{LatePattern, OperationId, SlowComm, SlowLink, SlowStage, SlowestStage, Straggler};
use crate::export::units::{self, time};
use crate::model::{Job, Nanos, Rank, rank_list};
use std::collections::BTreeSet;

/// A slow communicator's ranks are described one by one if they are no more than this.
const MOST_DESCRIBED_MEMBERS: usize = 4;
/// The hosts of a slow communicator are those of so many of its ranks.
const MOST_RANKS_FOR_HOSTS: usize = 64;

fn operation(job: &Job, id: OperationId) -> String {
    format!("{} {} of communicator {}", id.name, id.seq, job.comm(id.comm).name)
}

/// The summary gives the same evidence.
pub fn stage_evidence(stage: SlowestStage) -> String {
    format!(
        "its forward and backward passes take {} a step, against {} on the others",
        time(stage.busy),
        time(stage.usual)
    )
}

pub fn slow_stage(job: &Job, slow: &SlowStage) -> String {
    format!(
        "Pipeline stage {} holds the others up: {}. It is rank {}, starting with {}.",
        slow.stage.number,
        stage_evidence(slow.stage),
        listed(&slow.ranks),
        job.describe(slow.ranks[0])
    )
}

pub fn straggler(job: &Job, straggler: &Straggler) -> String {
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

pub fn slow_link(job: &Job, link: &SlowLink) -> String {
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

pub fn slow_comm(job: &Job, slow: &SlowComm) -> String {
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
