//! The words on what is slow inside operations, and on the waits that show it.

use super::{Finding, LINK_ADVICE, listed};
use crate::analysis::diagnosis::Chain;
use crate::analysis::waits::{Coverage, Culprit, Fault, Link, Stage};
use crate::export::units::{percent, time};
use crate::model::{Job, Rank, rank_list};

/// From this share of unknown origins on, a reader must be told.
const NOTABLE_UNKNOWN_SHARE: f64 = 0.1;
/// A culprit with less of the waiting holds the others up inside their copies, as it may with LL.
const NOTABLE_WAIT_SHARE: f64 = 0.01;

pub fn finding(job: &Job, culprit: &Culprit) -> Finding {
    let kind = match culprit.fault {
        Fault::Link(_) | Fault::ChannelOfLink(..) | Fault::Sender(_) | Fault::Receiver(_) | Fault::Adapter(_) => {
            "slow_link"
        }
        Fault::ChannelOfRank(..) | Fault::Channel(_) => "slow_channel",
        Fault::Proxy(_) => "slow_proxy",
        Fault::Rank(_) => "slow_rank",
        Fault::Late(_) => "straggler",
    };
    Finding {
        cause: culprit.fault.cause().to_owned(),
        evidence: evidence(culprit) + &doubt(culprit) + &chain(culprit.chain.as_ref()),
        advice: advice(job, culprit),
        ..Finding::new(job, kind, &culprit.ranks, headline(job, culprit))
    }
}

fn headline(job: &Job, culprit: &Culprit) -> String {
    let of_link = |Link { from, to }| format!("The link from {} to {}", job.describe(from), job.describe(to));
    // Channels are listed in the same way as ranks.
    let channels = rank_list(culprit.channels.iter().copied().map(Rank));
    let noun = if culprit.channels.len() == 1 { "channel" } else { "channels" };
    match culprit.fault {
        Fault::Link(link) => format!("{} is slow on {noun} {channels}.", of_link(link)),
        Fault::ChannelOfLink(link, _) => format!("{} is slow on channel {channels}, and on no other.", of_link(link)),
        Fault::Sender(rank) => format!("The sender {} is slow, to several peers.", job.describe(rank)),
        Fault::Receiver(rank) => format!("The receiver {} is slow to take its data.", job.describe(rank)),
        Fault::Adapter(rank) => format!("The transfers of {} are slow in both directions.", job.describe(rank)),
        Fault::Proxy(rank) => format!("The proxy thread of {} is slow.", job.describe(rank)),
        Fault::Rank(rank) => format!("The kernels of {} copy and reduce slowly.", job.describe(rank)),
        Fault::ChannelOfRank(rank, channel) => {
            format!("Channel {channels} of communicator {} is slow on {}.", channel.comm, job.describe(rank))
        }
        Fault::Channel(channel) => {
            format!("Channel {channels} of communicator {} is slow, on rank {}.", channel.comm, listed(&culprit.ranks))
        }
        Fault::Late(rank) => format!("The collectives wait for {} to arrive.", job.describe(rank)),
    }
}

fn evidence(culprit: &Culprit) -> String {
    let typical = time(culprit.typical);
    let measured = match culprit.stage {
        Stage::Arrival => format!("It typically arrives {typical} after the first rank"),
        Stage::Proxy => format!("It typically posts a transfer {typical} after it could"),
        Stage::Copy => format!("A slice typically takes {typical} to copy"),
        Stage::Delivery => format!("Its kernel typically sees a slice {typical} after the transfer has ended"),
        Stage::Signal => format!("The receiver typically sees a slice {typical} after it was written"),
        _ => format!("A transfer typically takes {typical}"),
    };
    let of_waiting = if culprit.wait_share < NOTABLE_WAIT_SHARE {
        String::new()
    } else {
        format!(", and the origin of {} of the waiting in kernels", percent(culprit.wait_share))
    };
    format!(
        "{measured} ({} times), against {} elsewhere. That is {} of the critical path of the operations that were \
         recorded in detail{of_waiting}.",
        culprit.count,
        time(culprit.usual),
        percent(culprit.path_share),
    )
}

fn doubt(culprit: &Culprit) -> String {
    let Some(rank) = culprit.lookalike else { return String::new() };
    format!(" No other copy of rank {rank} was seen to be quick, so a slow GPU there would look the same.")
}

/// Sentences to append to a finding's evidence, with a space before them.
pub fn chain(chain: Option<&Chain>) -> String {
    let Some(Chain { operation, waiter, peer, is_for_room, channel, primitive, nanos }) = chain else {
        return String::new();
    };
    let step = operation.step.map_or(String::new(), |step| format!("step {step}, "));
    let channel = channel.map_or(String::new(), |channel| format!(", channel {channel}"));
    let primitive = primitive.map_or(String::new(), |name| format!(" in {name}"));
    let what = if *is_for_room { "for room to send to" } else { "for" };
    let peer = peer.map_or(String::new(), |peer| format!(" {what} rank {peer}"));
    let mut text = format!(
        " The longest wait that it caused: {step}{} {}{channel}, where rank {waiter} waited {}{peer}{primitive}.",
        operation.name,
        operation.seq,
        time(*nanos)
    );
    if operation.is_collective {
        text += &format!(" `cclscope waits INPUT --path-of {}:{}` has its path.", operation.comm, operation.seq);
    }
    text
}

fn advice(job: &Job, culprit: &Culprit) -> String {
    let info = culprit.fault.rank().and_then(|rank| job.ranks.get(&rank)).map(|data| &data.info);
    let on_host = info.and_then(|info| info.host.as_ref()).map_or(String::new(), |host| format!(" on {host}"));
    let pid = info.and_then(|info| info.pid).map_or("PID".to_owned(), |pid| pid.to_string());
    match (culprit.fault, culprit.stage) {
        (Fault::Late(_), _) => {
            "`cclscope report` says whether that holds the job up, and why the rank is late.".to_owned()
        }
        (Fault::Proxy(_), _) => format!(
            "Check that the thread `NCCL Progress` has a core of its own{on_host}, near its adapter: top -H -p {pid}, and \
             taskset -acp {pid}"
        ),
        (Fault::Link(_) | Fault::ChannelOfLink(..), _) => LINK_ADVICE.to_owned(),
        (Fault::Channel(_) | Fault::ChannelOfRank(..), Stage::Copy) => {
            "Look for other kernels that share this channel's SM, and at the link that it uses (NCCL_DEBUG=INFO)."
                .to_owned()
        }
        (Fault::Channel(_) | Fault::ChannelOfRank(..), _) => {
            "Find this channel's adapters with NCCL_DEBUG=INFO, and check their rail: ibstat, perfquery.".to_owned()
        }
        (Fault::Rank(_), _) => format!(
            "Look for throttling, and for other work on this GPU{on_host}: nvidia-smi -q -d CLOCK,PERFORMANCE,PIDS. Its \
             links or its PCIe slot may also be slow: nvidia-smi nvlink -s"
        ),
        _ => format!(
            "Check this rank's adapter, its PCIe link and its NVLinks{on_host}: ibstat, perfquery, lspci -vv, nvidia-smi \
             nvlink -e"
        ),
    }
}

/// What a reader of the waits must know.
pub fn notes(coverage: Coverage) -> Vec<String> {
    let mut notes = Vec::new();
    if coverage.is_thinned {
        notes.push(format!(
            "The waits and paths are those of a random sample, with {} of the operations that were recorded in detail.",
            coverage.operations
        ));
    }
    if coverage.with_loose_clocks > 0 {
        notes.push(format!(
            "{} operations have no path, and their waits no origin, since the ranks' clocks are too far apart for them.",
            coverage.with_loose_clocks
        ));
    }
    if coverage.unknown_share >= NOTABLE_UNKNOWN_SHARE {
        notes.push(format!(
            "The origin of {} of the waiting in kernels is unknown. That takes probes that name their peers, and the \
             records of all ranks, with none lost or skipped.",
            percent(coverage.unknown_share)
        ));
    }
    notes
}
