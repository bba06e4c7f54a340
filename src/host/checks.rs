//! The faults of a node that would slow every job on it.

use super::node::{Node, NodeGpu};
use cclscope_capture::Backend;
use cclscope_capture::health::Throttling;
use cclscope_capture::setup::{NetworkCard, PcieLink};

/// With so few channels NCCL can fill neither NVLink nor a fast network.
const FEW_CHANNELS: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    Fault,
    Unknown,
    Fine,
}

/// What one check says of one thing.
pub struct Outcome {
    pub check: &'static str,
    pub grade: Grade,
    /// Such as `GPU 0000:1b:00.0`. Empty if it is about the whole node.
    pub subject: String,
    pub text: String,
}

struct Answer(Grade, String);

fn fault(text: impl Into<String>) -> Answer {
    Answer(Grade::Fault, text.into())
}

fn unknown(text: impl Into<String>) -> Answer {
    Answer(Grade::Unknown, text.into())
}

fn fine(text: impl Into<String>) -> Answer {
    Answer(Grade::Fine, text.into())
}

fn pcie_width(link: PcieLink, most: PcieLink) -> Answer {
    match (link.width, most.width) {
        (Some(width), Some(most)) if width < most => {
            fault(format!("x{width} of x{most}. Reseat the card, or check its riser"))
        }
        (Some(width), Some(_)) => fine(format!("x{width}")),
        _ => unknown("the driver doesn't say"),
    }
}

fn pcie_speed(link: PcieLink, most: PcieLink, may_be_idle: bool) -> Answer {
    match (link.generation, most.generation) {
        (Some(generation), Some(most)) if generation >= most => fine(format!("generation {generation}")),
        (Some(generation), Some(most)) if may_be_idle => {
            unknown(format!("generation {generation} of {most}, as an idle GPU may have. Run this again under load"))
        }
        (Some(generation), Some(most)) => fault(format!(
            "generation {generation} of {most}. Check the slot's settings in the firmware, or reseat the card"
        )),
        _ => unknown("the driver doesn't say"),
    }
}

fn may_be_idle(gpu: &NodeGpu) -> bool {
    // A GPU lowers its link only together with its clocks, unless those are locked.
    let is_at_full_clock = gpu.health.clock_mhz.is_some() && gpu.health.clock_mhz == gpu.health.most_clock_mhz;
    let lowering = Throttling(Throttling::IDLE.0 | Throttling::CLOCK_SETTING.0);
    !is_at_full_clock || gpu.health.throttling.is_none_or(|reasons| reasons.has(lowering))
}

/// Some models have links that are never up, so only a GPU's peers of the same model show that one should be.
fn nvlinks(gpu: &NodeGpu, node: &Node) -> Answer {
    let (Some(links), Some(up)) = (gpu.gpu.nvlinks, gpu.gpu.nvlinks_up) else {
        return unknown("the driver names none, so there may be none");
    };
    let peers = node.gpus.iter().filter(|peer| peer.gpu.model == gpu.gpu.model);
    let best = peers.filter_map(|peer| peer.gpu.nvlinks_up).max().unwrap_or(up);
    match links {
        _ if up < best => fault(format!("{up} are up, and another GPU has {best}. See `nvidia-smi nvlink --status`")),
        0 => fine("it has none"),
        _ if up == links => fine(format!("all {links} are up")),
        _ => unknown(format!(
            "{up} of {links} are up, which is right only without bridges or for a model with fewer links"
        )),
    }
}

fn throttling(gpu: &NodeGpu) -> Answer {
    match gpu.health.throttling {
        Some(reasons) if reasons.has(Throttling::FAULTS) => {
            let names = Throttling(reasons.0 & Throttling::FAULTS.0).names().join(", ");
            fault(format!("its clocks are held down ({names}). Check its cooling and its power supply"))
        }
        Some(reasons) if reasons.has(Throttling::CLOCK_SETTING) => {
            unknown("its clocks are limited by a setting, which may be on purpose. See `nvidia-smi -q -d CLOCK`")
        }
        Some(_) => fine("none at this moment"),
        None => unknown("the driver doesn't say"),
    }
}

fn rdma_port(card: &NetworkCard, all: &[&NetworkCard]) -> Answer {
    let fastest = all.iter().filter(|other| other.kind == card.kind).filter_map(|other| other.mbits_per_second).max();
    let gbits = |mbits: u32| f64::from(mbits) / 1e3;
    match (card.is_up, card.mbits_per_second, fastest) {
        (None, ..) => unknown("the driver doesn't say"),
        (Some(false), ..) => fault("it is down. Unless it is spare, check its cable and the subnet manager"),
        (_, Some(speed), Some(fastest)) if speed < fastest => unknown(format!(
            "up at {} Gbit/s, and another port has {}. If NCCL_IB_HCA lets NCCL use it, it slows the job",
            gbits(speed),
            gbits(fastest)
        )),
        (_, Some(speed), _) => fine(format!("up at {} Gbit/s", gbits(speed))),
        _ => fine("up"),
    }
}

fn gpu_direct(card: &NetworkCard) -> Answer {
    match card.gpu_direct {
        Some(true) => fine("the module for peer memory is loaded"),
        Some(false) => fault("this driver needs a module for it, which is not loaded. Try `modprobe nvidia_peermem`"),
        None => {
            unknown("no module for peer memory is loaded, but DMA-BUF may serve. A job's table `connections` tells")
        }
    }
}

/// What the setting does, if that is slow.
fn harm(name: &str, value: &str, has_rdma: bool) -> Option<&'static str> {
    let value = value.trim().to_ascii_uppercase();
    let number = value.parse::<u32>().ok();
    let is_on = number.is_some_and(|number| number > 0);
    let is_nowhere = value == "LOC" || number == Some(0);
    let is_few = number.is_some_and(|channels| (1..=FEW_CHANNELS).contains(&channels));
    Some(match name {
        "NCCL_P2P_DISABLE" if is_on => "keeps NCCL off NVLink and direct PCIe transfers",
        "NCCL_P2P_LEVEL" if is_nowhere => "keeps NCCL off NVLink and direct PCIe transfers",
        "NCCL_SHM_DISABLE" if is_on => "sends a host's traffic over the network where P2P is not possible",
        "NCCL_IB_DISABLE" if is_on && has_rdma => "turns NCCL's own use of this node's RDMA ports off",
        "NCCL_NET" if value == "SOCKET" && has_rdma => "uses sockets, though this node has RDMA ports",
        "NCCL_NET_GDR_LEVEL" if is_nowhere && has_rdma => "turns GPUDirect off",
        "NCCL_MAX_NCHANNELS" | "NCCL_MAX_NRINGS" | "NCCL_MAX_CTAS" if is_few => {
            "leaves too few channels for a fast link"
        }
        "NCCL_PROTO" if value == "LL" => "halves the bandwidth of large messages",
        "NCCL_DEBUG" if value == "TRACE" => "logs every call",
        "NCCL_CHECK_POINTERS" if is_on => "asks the driver about the buffers of every call",
        "CUDA_LAUNCH_BLOCKING" | "HIP_LAUNCH_BLOCKING" if is_on => "keeps communication from overlapping with compute",
        _ => return None,
    })
}

#[derive(Default)]
struct Outcomes(Vec<Outcome>);

impl Outcomes {
    fn add(&mut self, check: &'static str, subject: &str, answer: Answer) {
        self.0.push(Outcome { check, grade: answer.0, subject: subject.to_owned(), text: answer.1 });
    }

    fn check_gpus(&mut self, node: &Node) {
        if node.gpus.is_empty() {
            self.add("GPUs", "", unknown("neither NVML, ROCm SMI nor sysfs names any"));
        }
        for each in &node.gpus {
            let subject = &format!("GPU {}", each.bus_id);
            self.add("PCIe width", subject, pcie_width(each.gpu.pcie, each.gpu.pcie_most));
            self.add("PCIe speed", subject, pcie_speed(each.gpu.pcie, each.gpu.pcie_most, may_be_idle(each)));
            if each.backend == Backend::Cuda {
                self.add("NVLinks", subject, nvlinks(each, node));
            } else {
                self.add("xGMI links", subject, unknown("they are not checked"));
            }
            self.add("Throttling", subject, throttling(each));
        }
    }

    fn check_rdma(&mut self, cards: &[&NetworkCard]) {
        for card in cards {
            self.add("RDMA ports", &card.name, rdma_port(card, cards));
            if card.is_up != Some(false) {
                self.add("GPUDirect", &card.name, gpu_direct(card));
                self.add("PCIe width", &card.name, pcie_width(card.pcie, card.pcie_most));
                self.add("PCIe speed", &card.name, pcie_speed(card.pcie, card.pcie_most, false));
            }
        }
    }

    fn check_settings(&mut self, node: &Node, has_rdma: bool) {
        let before = self.0.len();
        for (name, setting) in &node.settings {
            if let Some(harm) = harm(name, &setting.value, has_rdma) {
                let place = setting.file.as_ref().map_or(String::new(), |file| format!(" in {}", file.display()));
                let subject = format!("{name}={}{place}", setting.value);
                self.add("Settings", &subject, fault(format!("it {harm}. Unset it unless that is meant")));
            }
        }
        if self.0.len() == before {
            self.add("Settings", "", fine("none is known to be harmful"));
        }
    }
}

pub fn check(node: &Node) -> Vec<Outcome> {
    let cards = node.network_cards.iter().flatten();
    let rdma = Vec::from_iter(cards.filter(|card| card.kind.is_some_and(|kind| kind.is_rdma())));
    let mut outcomes = Outcomes::default();
    outcomes.check_gpus(node);
    outcomes.check_rdma(&rdma);
    if rdma.is_empty() {
        outcomes.add("RDMA ports", "", unknown("sysfs shows none. Without any, NCCL reaches other hosts over sockets"));
    }
    outcomes.check_settings(node, rdma.iter().any(|card| card.is_up != Some(false)));
    outcomes.0
}
