//! The words of the findings on bandwidth, set-up and health.

use super::slowness::change;
use super::{Finding, described, listed};
use crate::analysis::bandwidth::Diagnosis;
use crate::analysis::bandwidth::differences::{Aspect, Difference, OddRanks};
use crate::analysis::bandwidth::health::Throttled;
use crate::analysis::bandwidth::pairs::SlowRuns;
use crate::analysis::bandwidth::shortfalls::SlowComms;
use crate::analysis::bandwidth::small_messages::SmallMessages;
use crate::analysis::bandwidth::transports::{Connected, Detour};
use crate::analysis::comparison::{Comparison, Source, Unjudged};
use crate::analysis::slowness::problems::Gain;
use crate::export::units::{self, decimal, percent};
use crate::model::{Job, Rank};
use std::collections::BTreeSet;

const MOST_LISTED: usize = 8;

pub fn finding(job: &Job, diagnosis: &Diagnosis) -> Finding {
    let mut finding = match diagnosis {
        Diagnosis::Slow(found) => slow_comms(job, found),
        Diagnosis::SmallMessages(found) => small_messages(job, found),
        Diagnosis::SlowRuns(found) => slow_runs(job, found),
        Diagnosis::SetupDiffers(found) => odd_ranks(job, found),
        Diagnosis::Throttled(found) => throttled(job, found),
    };
    finding.gain_pct = diagnosis.gain().map(Gain::percent);
    if let Some(gain) = diagnosis.gain() {
        let steps = if finding.first_step.or(finding.last_step).is_some() { "those steps" } else { "the step" };
        finding.text += &format!(" Fixing that would cut {steps} {}.", change(gain));
    }
    finding
}

fn some_of<T: AsRef<str>>(all: impl IntoIterator<Item = T>) -> String {
    let all = Vec::from_iter(all);
    let first = Vec::from_iter(all.iter().take(MOST_LISTED).map(AsRef::as_ref)).join(", ");
    if all.len() > MOST_LISTED { format!("{first} and {} more", all.len() - MOST_LISTED) } else { first }
}

pub fn comparison(comparison: &Comparison) -> String {
    let source = match comparison.expected.source {
        Source::Baseline => "of the baseline",
        Source::Peers => "of its peers",
        Source::Model => "that a model of this hardware gives",
    };
    format!(
        "The median {} has a bus bandwidth of {} GB/s, which is {} of the {} GB/s {source}.",
        units::workload(comparison.workload),
        decimal(comparison.bus_gbps),
        percent(comparison.share()),
        decimal(comparison.expected.bus_gbps)
    )
}

pub fn unjudged(unjudged: Unjudged) -> &'static str {
    match unjudged {
        Unjudged::Emulated => {
            "Bandwidth is not judged: the times of CPU threads and virtual GPUs say nothing of hardware."
        }
        Unjudged::UnknownHardware => {
            "The bandwidth of the costliest operations is not judged, since the speed of their links is unknown. So a \
             fault that slows all ranks alike would go unseen. Give --baseline a good run, such as the output of nccl-tests."
        }
        Unjudged::NoPureTransfers => {
            "Bandwidth is not judged: that takes several large all-reduces, all-gathers or reduce-scatters with the times \
             of all ranks."
        }
        Unjudged::BaselineUnused => {
            "The baseline is not used: it has no operation of the same kind and about the same size, on as many ranks and \
             hosts. A virtual GPU is never compared with a real one."
        }
    }
}

fn connections(connected: &Connected) -> Option<String> {
    let channels = connected.channels.map(|count| format!("has {count} channel{}", if count == 1 { "" } else { "s" }));
    let transports = (!connected.transports.is_empty()).then(|| format!("uses {}", some_of(&connected.transports)));
    let parts = Vec::from_iter(channels.into_iter().chain(transports));
    (!parts.is_empty()).then(|| format!("It {}.", parts.join(" and ")))
}

struct Cause {
    name: &'static str,
    headline: &'static str,
    advice: &'static str,
}

fn cause(detour: Option<Detour>) -> Cause {
    match detour {
        Some(Detour::Sockets) => Cause {
            name: "sockets",
            headline: "on TCP sockets, although the hosts have RDMA cards",
            advice: "Check that the job sees libibverbs and /dev/infiniband, with ibv_devinfo inside its container. \
                     NCCL_NET=IB makes NCCL fail with the reason instead of falling back.",
        },
        Some(Detour::NoGpuDirect) => Cause {
            name: "no GPUDirect",
            headline: "without GPUDirect RDMA, so data is copied through host memory",
            advice: "Load the driver's module with modprobe nvidia-peermem. If nvidia-smi topo -m shows the cards further \
                     from the GPUs than PXB, try NCCL_NET_GDR_LEVEL=SYS.",
        },
        Some(Detour::NoPeerToPeer) => Cause {
            name: "no P2P",
            headline: "going through host memory, although the GPUs have NVLink",
            advice: "Check nvidia-smi topo -p2p n and nvidia-smi nvlink -s, and let each process see all GPUs of its host.",
        },
        Some(Detour::FewChannels) => Cause {
            name: "few channels",
            headline: "on too few channels to fill the NVLinks",
            advice: "Check the job's max_ctas, and compare nvidia-smi topo -m with the topology that NCCL prints with \
                     NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,GRAPH.",
        },
        None => Cause {
            name: "low bandwidth",
            headline: "slower than expected",
            advice: "Run `cclscope doctor` on these hosts, and nccl-tests with NCCL_DEBUG=INFO on the same GPUs. If that \
                     is fast, the job's other traffic or kernels are in the way.",
        },
    }
}

fn slow_comms(job: &Job, slow: &SlowComms) -> Finding {
    let cause = cause(slow.connected.detour);
    let names = some_of(slow.comms.iter().map(|&comm| &job.comm(comm).name));
    let mut evidence = Vec::new();
    let subject = if slow.comms.len() > 1 {
        evidence.push(format!("The slowest is {}.", job.comm(slow.comms[0]).name));
        format!("Communicators {names} are")
    } else {
        format!("Communicator {names} is")
    };
    evidence.extend(connections(&slow.connected));
    evidence.push(slow.worst.as_ref().map_or("The input doesn't show what that costs.".to_owned(), comparison));
    let mut advice = cause.advice.to_owned();
    if !slow.connected.settings.is_empty() {
        advice = format!("Run without {}. {advice}", some_of(&slow.connected.settings));
    }
    let kind = if slow.connected.detour.is_some() { "slow_transport" } else { "below_expected" };
    let rates = slow.worst.map_or(String::new(), |worst| {
        format!(": {} GB/s instead of {}", decimal(worst.bus_gbps), decimal(worst.expected.bus_gbps))
    });
    Finding {
        cause: cause.name.to_owned(),
        evidence: evidence.join(" "),
        advice,
        ..Finding::new(job, kind, &slow.ranks, format!("{subject} {}{rates}.", cause.headline))
    }
}

fn small_messages(job: &Job, small: &SmallMessages) -> Finding {
    let enough = units::size(small.enough_bytes);
    let text =
        format!("The messages of communicator {} are too small to reach the bandwidth.", job.comm(small.comm).name);
    Finding {
        cause: "small messages".to_owned(),
        evidence: format!(
            "A step calls {} {:.0} times, at {} GB/s. On this hardware {enough} would reach {} GB/s. The gain is that of \
             joining a step's calls, up to that size.",
            units::workload(small.workload),
            small.per_step,
            decimal(small.bus_gbps),
            decimal(small.enough_gbps)
        ),
        advice: format!(
            "Join calls that don't depend on each other into messages of {enough}: raise DDP's bucket_cap_mb, wrap larger \
             FSDP units, or flatten the tensors. Otherwise use larger batches."
        ),
        ..Finding::new(job, "small_messages", &BTreeSet::new(), text)
    }
}

fn slow_runs(job: &Job, slow: &SlowRuns) -> Finding {
    let mut seen = BTreeSet::new();
    let runs = Vec::from_iter(slow.runs.iter().filter(|run| seen.insert(&run.hosts)));
    let hosts_of = |hosts: &BTreeSet<String>| Vec::from_iter(hosts.iter().map(String::as_str)).join(" + ");
    let figures = runs.iter().map(|run| {
        let rates = format!("{} GB/s against {}", decimal(run.bus_gbps), decimal(run.usual_gbps));
        format!("{} ({rates} for {})", hosts_of(&run.hosts), units::workload(run.workload))
    });
    let is_blamed = |rank: &&Rank| {
        let host = job.ranks.get(rank).and_then(|data| data.info.host.as_ref());
        slow.common_hosts.is_empty() || host.is_some_and(|host| slow.common_hosts.contains(host))
    };
    let ranks = BTreeSet::from_iter(runs.iter().flat_map(|run| &job.comm(run.comm).members).filter(is_blamed));
    let mut finding = if slow.common_hosts.is_empty() {
        let pairs = some_of(runs.iter().map(|run| hosts_of(&run.hosts)));
        Finding {
            cause: "slow pair".to_owned(),
            advice:
                "Run them again, and each host with another partner. If only these stay slow, look at the switches \
                     and cables between them: ibdiagnet."
                    .to_owned(),
            ..Finding::new(
                job,
                "slow_link",
                ranks,
                format!("nccl-tests is slow on {pairs}, and no one host explains that."),
            )
        }
    } else {
        Finding {
            cause: "slow host".to_owned(),
            advice:
                "Run `cclscope doctor` there, and compare its ports' rates and errors with a healthy host's: ibstat, \
                     perfquery."
                    .to_owned(),
            ..Finding::new(
                job,
                "slow_link",
                ranks,
                format!("The slow runs of nccl-tests have {} in common.", some_of(&slow.common_hosts)),
            )
        }
    };
    finding.evidence =
        format!("Of {} sets of hosts, these are slower than the rest: {}.", slow.compared, some_of(figures));
    finding
}

fn difference(difference: &Difference) -> String {
    format!(
        "There, {} is {}, and on rank {} it is {}.",
        difference.name,
        difference.value.as_deref().unwrap_or("not set"),
        listed(&difference.peers),
        difference.usual.as_deref().unwrap_or("not set")
    )
}

fn odd_ranks(job: &Job, odd: &OddRanks) -> Finding {
    let (cause, advice) = match odd.differences[0].aspect {
        Aspect::Version => ("another version", "Give all hosts the same image and driver."),
        Aspect::Setting => (
            "another setting",
            "Give all ranks the same value: look at the launcher's environment, /etc/nccl.conf and ~/.nccl.conf. Ranks \
             that choose differently can also hang.",
        ),
        Aspect::Link => {
            ("narrower link", "Run `cclscope doctor` and nvidia-smi nvlink -s there, and have the GPU reseated.")
        }
    };
    let names = some_of(odd.differences.iter().map(|difference| &difference.name));
    let text = format!("The set-up of {} differs from the other ranks' in {names}.", described(job, &odd.ranks));
    Finding {
        cause: cause.to_owned(),
        evidence: Vec::from_iter(odd.differences.iter().map(difference)).join(" "),
        advice: advice.to_owned(),
        ..Finding::new(job, "setup_differs", &odd.ranks, text)
    }
}

fn throttled(job: &Job, found: &Throttled) -> Finding {
    let samples = found.samples;
    let mut evidence = Vec::new();
    if samples.throttled > 0 {
        evidence.push(format!("It was throttled in {} of {} samples of that time.", samples.throttled, samples.count));
    }
    if let Some((own, peers)) = samples.clock_mhz.zip(found.peers_clock_mhz) {
        evidence.push(format!("Its clock was {own} MHz, against {peers} MHz on its peers."));
    }
    if !samples.reasons.names().is_empty() {
        evidence.push(format!("The driver's reasons: {}.", samples.reasons.names().join(", ")));
    }
    let text = format!("The GPU of {} was throttled while that rank was late.", described(job, &found.ranks));
    Finding {
        cause: "throttled GPU".to_owned(),
        evidence: evidence.join(" "),
        advice:
            "Check its cooling, its power supply and its clock settings: nvidia-smi -q -d TEMPERATURE,POWER,CLOCK. \
                 Until then, run without this host."
                .to_owned(),
        first_step: found.extent.first_step,
        last_step: found.extent.last_step,
        ..Finding::new(job, "gpu_health", &found.ranks, text)
    }
}
