//! The words of the findings on slowness.

use super::{Finding, LINK_ADVICE, described, listed};
use crate::analysis::slowness::problems::{
    Exposed, ExposedBecause, Extent, Gain, Late, LateCause, Problem, Route, Slow, SlowChannels, SlowRoute, SlowStage,
    Spread, SpreadCause,
};
use crate::export::units::{self, percent, time};
use crate::model::{Job, Nanos, Rank, rank_list};
use std::collections::BTreeSet;

/// A slow communicator's ranks are described one by one if they are no more than this.
const MOST_DESCRIBED_MEMBERS: usize = 4;
const MOST_HOSTS: usize = 8;

struct Words {
    kind: &'static str,
    cause: &'static str,
    headline: String,
    evidence: String,
    advice: String,
}

pub fn finding(job: &Job, slow: &Slow) -> Finding {
    let ranks = slow.problem.ranks(job);
    let words = match &slow.problem {
        Problem::Late(found) => late(job, found, slow.extent),
        Problem::SlowStage(found) => slow_stage(job, found, slow.extent),
        Problem::Spread(found) => spread(found),
        Problem::SlowRoute(found) => slow_route(job, found, &ranks),
        Problem::SlowChannels(found) => slow_channels(job, found),
        Problem::Exposed(found) => exposed(job, found),
        &Problem::HostBound { share } => host_bound(share),
        &Problem::Briefest { rank, times, operations, mean } => briefest(job, rank, times, operations, mean),
    };
    Finding {
        cause: words.cause.to_owned(),
        evidence: words.evidence + &super::waits::chain(slow.chain.as_ref()),
        gain_pct: slow.gain.map(Gain::percent),
        advice: words.advice,
        first_step: slow.extent.first_step,
        last_step: slow.extent.last_step,
        ..Finding::new(job, words.kind, &ranks, words.headline + &gain(slow))
    }
}

/// Such as `from 1.20 s to 208.0 ms (83%)`.
pub fn change(gain: Gain) -> String {
    format!("from {} to {} ({})", time(gain.before as Nanos), time(gain.after as Nanos), percent(gain.share().abs()))
}

fn gain(slow: &Slow) -> String {
    let steps = if slow.extent == Extent::default() { "the step" } else { "those steps" };
    match (slow.gain, slow.with_others) {
        (Some(alone), Some(together)) => format!(
            " The other findings hide it, so fixing it alone would gain {}. Fixing all would cut {steps} {}.",
            percent(alone.share().max(0.0)),
            change(together)
        ),
        (Some(alone), None) => format!(" Fixing that would cut {steps} {}.", change(alone)),
        (None, _) => String::new(),
    }
}

fn during(extent: Extent) -> Option<String> {
    match (extent.first_step, extent.last_step) {
        (Some(first), Some(last)) => Some(format!("from step {first} to step {last}")),
        (Some(first), None) => Some(format!("since step {first}")),
        (None, Some(last)) => Some(format!("until step {last}")),
        (None, None) => None,
    }
}

fn hosts_of(job: &Job, ranks: &BTreeSet<Rank>) -> String {
    let hosts = BTreeSet::from_iter(ranks.iter().filter_map(|rank| job.ranks.get(rank)?.info.host.as_deref()));
    let more = if hosts.len() > MOST_HOSTS { " and more" } else { "" };
    Vec::from_iter(hosts.into_iter().take(MOST_HOSTS)).join(", ") + more
}

fn late(job: &Job, late: &Late, extent: Extent) -> Words {
    let who = if late.is_host {
        format!("host {} (rank {})", hosts_of(job, &late.ranks), listed(&late.ranks))
    } else {
        described(job, &late.ranks)
    };
    let when = match (during(extent), late.late_steps) {
        (Some(during), _) => format!("in each step {during}"),
        (None, count) if count == late.steps && count > 1 => "in every step".to_owned(),
        (None, count) => format!("in {count} of {} steps", late.steps),
    };
    let whose = if late.ranks.len() > 1 { "The work of each of these ranks" } else { "Its own work" };
    let mut evidence = format!(
        "{whose} took {} longer than a healthy peer's {}, mostly before {}. ",
        time(late.excess),
        time(late.usual),
        late.before
    );
    evidence += &match late.cause {
        _ if late.may_be_sent_more => {
            "Only the GPU counted the tokens that its experts were sent, so more tokens would look the same.".to_owned()
        }
        LateCause::SlowGpu => "The host had launched that work in time, so the GPU was slow.".to_owned(),
        LateCause::LateHost => "The host made its calls late.".to_owned(),
        LateCause::GpuOrHost => {
            "The input has neither calls nor kernels to tell a slow GPU from a late host.".to_owned()
        }
        LateCause::MoreWork { ratio } => {
            format!("Its operations around that work move {ratio:.1} times the peers' data.")
        }
    };
    if late.ranks.len() > 1 {
        evidence += " Fixing only one of them would gain little.";
    }
    let (kind, cause) = match late.cause {
        LateCause::SlowGpu if late.may_be_sent_more => ("straggler", "more tokens or slow GPU"),
        LateCause::GpuOrHost if late.may_be_sent_more => ("straggler", "more tokens, slow GPU or late host"),
        LateCause::SlowGpu => ("straggler", "slow GPU"),
        LateCause::LateHost => ("straggler", "late host"),
        LateCause::GpuOrHost => ("straggler", "slow GPU or late host"),
        LateCause::MoreWork { .. } => ("imbalance", "more work"),
    };
    let reason = if kind == "imbalance" { ", which is given more work," } else { "" };
    let headline = format!("The job is held up by {who}{reason} by {} {when}.", time(late.excess));
    Words { kind, cause, headline, evidence, advice: late_advice(job, late) }
}

fn late_advice(job: &Job, late: &Late) -> String {
    let info = late.ranks.first().map(|rank| &job.ranks[rank].info);
    let on_host = info.and_then(|info| info.host.as_ref()).map_or(String::new(), |host| format!(" on {host}"));
    let pid = info.and_then(|info| info.pid).map_or("PID".to_owned(), |pid| pid.to_string());
    match late.cause {
        _ if late.may_be_sent_more => format!(
            "Compare the experts' loads first, with DeepEP's cumulative_local_expert_recv_stats or the server's own \
             statistics. If they are even, look for throttling{on_host}: nvidia-smi -q -d CLOCK,PERFORMANCE,ECC,PIDS"
        ),
        LateCause::SlowGpu => format!(
            "Look for throttling, errors and other processes{on_host}: nvidia-smi -q -d CLOCK,PERFORMANCE,ECC,PIDS, or \
             amd-smi metric. If the GPU is well, check that this rank gets no larger inputs."
        ),
        LateCause::LateHost if late.late_steps < late.steps / 2 => format!(
            "Look at this process's garbage collection, logging and file access{on_host}: py-spy record --pid {pid}"
        ),
        LateCause::LateHost => format!(
            "Look at this process's data loading, garbage collection and CPU affinity{on_host}, and at calls that wait \
             for the GPU: py-spy dump --pid {pid}"
        ),
        LateCause::GpuOrHost => "Record the job with `cclscope run`, whose calls tell the two apart. The replays of \
                                 CUDA graphs make no calls, so turn those off."
            .to_owned(),
        LateCause::MoreWork { .. } => "Spread the load: for a hot expert, raise the router's balancing loss, cap the \
                                       expert's capacity or replicate it. For long sequences, pack batches by length."
            .to_owned(),
    }
}

fn briefest(job: &Job, rank: Rank, times: usize, operations: usize, mean: Nanos) -> Words {
    Words {
        kind: "straggler",
        cause: "slow GPU or late host",
        headline: format!("The job is held up by {}.", job.describe(rank)),
        evidence: format!(
            "It was in {times} of {operations} collectives for the shortest time, by {} on average, so it came last. The \
             input has no start times that can be compared, so the gain is unknown.",
            time(mean)
        ),
        advice: "Record the job with `cclscope run`, for the cause and the gain.".to_owned(),
    }
}

fn slow_stage(job: &Job, slow: &SlowStage, extent: Extent) -> Words {
    let ranks =
        if slow.ranks.len() == 1 { described(job, &slow.ranks) } else { format!("rank {}", listed(&slow.ranks)) };
    let when = during(extent).map_or(String::new(), |during| format!(" {during}"));
    let rebalanced = slow.rebalanced.filter(|gain| gain.share() > 0.0);
    let even = rebalanced.map_or(String::new(), |gain| format!(" Even stages would take the step {}.", change(gain)));
    let hosts = hosts_of(job, &slow.ranks);
    let hardware = if hosts.is_empty() { "its GPUs".to_owned() } else { format!("its GPUs on {hosts}") };
    Words {
        kind: "slow_stage",
        cause: "heavy stage",
        headline: format!("Pipeline stage {}, which is {ranks}, holds the others up{when}.", slow.number),
        evidence: format!(
            "Its own work takes {} a step, against {} on the median other stage.",
            time(slow.work),
            time(slow.usual)
        ),
        advice: format!(
            "Move layers from it to other stages, in Megatron with --pipeline-model-parallel-layout.{even} If the stages \
             have the same work already, look at {hardware}."
        ),
    }
}

fn spread(spread: &Spread) -> Words {
    let latest = format!(
        "The latest rank's work was {} longer than its peers' in the mean step, and {} ranks took turns at that in {} steps.",
        time(spread.worst_excess),
        spread.latest_ranks,
        spread.steps
    );
    let uneven = |evidence: String| Words {
        kind: "imbalance",
        cause: "uneven work",
        headline: "The work is uneven: in each step other ranks are given more, and the rest wait. No rank is slow."
            .to_owned(),
        evidence: format!("{latest} {evidence}"),
        advice:
            "Give all ranks and microbatches the same cost. Pack sequences by the sum of their squared lengths, and \
                 balance the experts' tokens."
                .to_owned(),
    };
    let jitter = |cause, evidence: &str, advice: &str| Words {
        kind: "jitter",
        cause,
        headline: "The job has jitter: another rank is late each time, and all wait for it. No rank is slow."
            .to_owned(),
        evidence: format!("{latest}{evidence}"),
        advice: advice.to_owned(),
    };
    match spread.cause {
        SpreadCause::Sizes(correlation) => {
            uneven(format!("A rank's work goes with the size of its operations (correlation {correlation:.2})."))
        }
        SpreadCause::Passes(correlation) => uneven(format!(
            "Long forward passes have long backward passes (correlation {correlation:.2}), as uneven sequences do."
        )),
        SpreadCause::Hosts => jitter(
            "late host",
            " Their hosts made the calls late.",
            "Make all ranks collect garbage in the same step (gc.disable() and gc.collect(), or Megatron's --manual-gc), \
             and give the data loader more workers and prefetch.",
        ),
        SpreadCause::Gpus => jitter(
            "slow GPU",
            " The extra time was on their GPUs.",
            "Check whether the batches differ in length, and whether the GPUs are throttled: nvidia-smi -q -d PERFORMANCE",
        ),
        SpreadCause::Unknown => jitter(
            "slow GPU or late host",
            "",
            "Look at garbage collection, data loading and the batches' lengths. `cclscope run` tells hosts from GPUs.",
        ),
    }
}

fn slow_route(job: &Job, slow: &SlowRoute, ranks: &BTreeSet<Rank>) -> Words {
    let (kind, headline) = match slow.route {
        Route::Link(low, high) => {
            ("slow_link", format!("The link between {} and {} is slow.", job.describe(low), job.describe(high)))
        }
        Route::Comm(comm) => {
            let members = match hosts_of(job, ranks) {
                hosts if ranks.len() > MOST_DESCRIBED_MEMBERS && !hosts.is_empty() => {
                    format!("rank {} ({hosts})", listed(ranks))
                }
                _ => described(job, ranks),
            };
            ("slow_comm", format!("Communicator {} is slow. It is {members}.", job.comm(comm).name))
        }
    };
    let evidence = format!(
        "Once all ranks are there, its {} takes {}, against {} on {} others like it.",
        units::workload(slow.workload),
        time(slow.transfer),
        time(slow.usual),
        slow.others
    );
    Words { kind, cause: "slow link", headline, evidence, advice: LINK_ADVICE.to_owned() }
}

fn slow_channels(job: &Job, link: &SlowChannels) -> Words {
    // Channels are listed in the same way as ranks.
    let channels = rank_list(link.channels.iter().copied().map(Rank));
    let on_channels = if channels.is_empty() { channels } else { format!(" on channel {channels}") };
    Words {
        kind: "slow_link",
        cause: "slow link",
        headline: format!(
            "The link from {} to {} is slow{on_channels}.",
            job.describe(link.from),
            job.describe(link.to)
        ),
        evidence: format!(
            "It moves {:.3} GB/s, against {:.3} on others like it. That added {} to its transfers.",
            link.bytes / link.nanos,
            link.bytes / link.usual_nanos,
            time((link.nanos - link.usual_nanos) as Nanos)
        ),
        advice: LINK_ADVICE.to_owned(),
    }
}

fn exposed(job: &Job, exposed: &Exposed) -> Words {
    let comm = job.comm(exposed.comm);
    let (cause, evidence, advice) = match exposed.reason {
        ExposedBecause::OnComputeStream => (
            "on the compute stream",
            "It runs on the stream that computes, so nothing can run beside it.",
            "Call it with async_op=True or on another stream, and wait for it only where its result is needed.",
        ),
        ExposedBecause::NothingRunsBeside => (
            "no compute beside it",
            "It has a stream of its own, but the compute waits for it at once, or is over by then.",
            "Start it earlier or in parts. In Megatron: --overlap-grad-reduce, --overlap-param-gather and \
             --tp-comm-overlap. In DDP: a smaller bucket_cap_mb. In FSDP: prefetching.",
        ),
        ExposedBecause::OutlastsCompute => (
            "outlasts the compute",
            "Compute runs beside it, but ends sooner.",
            "Move less for each step's compute, with larger batches, gradient accumulation or a smaller data type, and \
             check the bus bandwidth.",
        ),
    };
    Words {
        kind: "exposed_comm",
        cause,
        headline: format!(
            "{} on communicator {} is not overlapped with compute.",
            exposed.operation,
            comm.role.as_ref().unwrap_or(&comm.name)
        ),
        evidence: format!("Its transfers are {} of the critical path. {evidence}", percent(exposed.share)),
        advice: advice.to_owned(),
    }
}

fn host_bound(share: f64) -> Words {
    Words {
        kind: "host_bound",
        cause: "late host",
        headline: "The job is bound by its hosts: the GPUs are idle while they wait for launches.".to_owned(),
        evidence: format!(
            "For {} of the critical path a GPU has neither a kernel nor an operation. The profiler's own overhead is part of that.",
            percent(share)
        ),
        advice:
            "Look at data loading and at calls that wait for the GPU, such as .item(). Launch less with CUDA graphs, \
                 torch.compile or larger batches."
                .to_owned(),
    }
}
