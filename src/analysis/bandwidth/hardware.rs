//! A model of what healthy hardware gives. docs/bandwidth.md has its errors.
//!
//! The speeds are the vendors' own. The efficiencies and latencies were fitted to sweeps on A100s and H100s.

use super::shape::{members, ranks_by_host};
use crate::model::setup::Setup;
use crate::model::{Comm, Job, Op, op};
use std::collections::BTreeMap;

/// The GB/s of all NVLinks of a GPU on a board, in one direction.
const BOARD_GPUS: [(&str, f64); 11] = [
    ("V100", 150.0),
    ("A100", 300.0),
    ("A800", 200.0),
    ("H100", 450.0),
    ("H800", 200.0),
    ("H20", 450.0),
    ("H200", 450.0),
    ("B200", 900.0),
    ("B300", 900.0),
    ("GB200", 900.0),
    ("GB300", 900.0),
];
/// These also come as PCIe cards, so their names must show that they are on a board.
const OF_BOTH_FORMS: [&str; 4] = ["V100", "A100", "A800", "H100"];
const BOARD_MARKS: [&str; 3] = ["SXM", "HBM3", "PG509"];
/// From this speed on, the NVLink switch can reduce.
const LEAST_NVLS_GBPS: f64 = 450.0;
/// A board with more GPUs has a switch. One with so many may have direct links, of which a pair gets a third.
const MESH_GPUS: u32 = 4;
const BOARD_SIZE: u32 = 8;
/// NCCL's topology states so much of a link's speed.
const TOPOLOGY_SHARE: f64 = 0.8;

/// The shares of the links' speed that large operations reach. Two ranks spend more of their time on local copies.
const NVLINK_EFFICIENCY: f64 = 0.76;
const PAIR_REDUCE_EFFICIENCY: f64 = 0.7;
const PAIR_COPY_EFFICIENCY: f64 = 0.58;
const NVLS_EFFICIENCY: f64 = 0.95;
const NETWORK_EFFICIENCY: f64 = 0.96;
/// The GB/s that NCCL gets from one lane of PCIe 3. Each generation doubles it.
const PCIE_3_LANE_GBPS: f64 = 0.75;

/// A way to run an operation. Its times are in nanoseconds.
struct Protocol {
    start: f64,
    nvlink_step: f64,
    network_step: f64,
    bandwidth_share: f64,
}

const PROTOCOLS: [Protocol; 2] = [
    Protocol { start: 7e3, nvlink_step: 0.8e3, network_step: 2.7e3, bandwidth_share: 0.4 },
    Protocol { start: 25e3, nvlink_step: 3.4e3, network_step: 14e3, bandwidth_share: 1.0 },
];

/// What connects a communicator's ranks. Speeds are in GB/s in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    ranks: u32,
    hosts: u32,
    /// Of one GPU. None if each host has one rank.
    nvlink: Option<f64>,
    /// One rank's share of its host's cards. None on one host.
    network: Option<f64>,
    /// The share of the model's bandwidth that is left if the board turns out to have no switch.
    pub least_share: f64,
}

fn board_gbps(model: &str) -> Option<f64> {
    let model = model.to_ascii_uppercase();
    let words = Vec::from_iter(model.split(|c: char| !c.is_ascii_alphanumeric()));
    let &(name, gbps) = BOARD_GPUS.iter().find(|(name, _)| words.contains(name))?;
    let is_card = words.iter().any(|word| matches!(*word, "PCIE" | "NVL" | "MIG"));
    let is_on_board = !OF_BOTH_FORMS.contains(&name) || BOARD_MARKS.iter().any(|mark| model.contains(mark));
    (is_on_board && !is_card).then_some(gbps)
}

/// The speed of NVLink, if it is known to join all the members that share a host. `local` is how many do.
pub fn nvlink_gbps(job: &Job, comm: &Comm, local: u32) -> Option<f64> {
    let of_members: Option<Vec<f64>> = members(job, comm).map(|member| board_gbps(member.gpu_model()?)).collect();
    // Only some pairs of a board of V100s have links.
    let is_joined = |&gbps: &f64| gbps > BOARD_GPUS[0].1 || local >= BOARD_SIZE;
    let of_board = of_members.and_then(|all| all.into_iter().reduce(f64::min)).filter(is_joined);
    // A bridge joins two cards.
    of_board.or(comm.nvlink_gbps.filter(|_| local == 2).map(|gbps| gbps / TOPOLOGY_SHARE))
}

/// A host's slower cards are taken to be for storage, and its ranks to share the others evenly.
fn network_gbps(setup: &Setup, ranks_of_host: u32) -> Option<f64> {
    let cards = setup.network_cards.iter().flatten();
    let usable = cards.filter(|card| card.kind.is_some_and(|kind| kind.is_rdma()) && card.is_up != Some(false));
    let speeds: Vec<u32> = usable.map(|card| card.mbits_per_second).collect::<Option<_>>()?;
    let fastest = speeds.iter().copied().max().filter(|&speed| speed > 0)?;
    let count = speeds.iter().filter(|&&speed| speed == fastest).count() as f64;
    let of_cards = f64::from(fastest) / 8e3 * (count / f64::from(ranks_of_host)).min(1.0);
    let slot = setup.gpu.pcie_most;
    let of_slot = slot.generation.zip(slot.width).map(|(generation, width)| {
        PCIE_3_LANE_GBPS * f64::from(width) * (f64::from(generation) - 3.0).exp2() / NETWORK_EFFICIENCY
    });
    Some(of_slot.map_or(of_cards, |of_slot| of_slot.min(of_cards)))
}

impl Hardware {
    /// None unless all that bounds the communicator's speed is known. `job_ranks` has the job's ranks on each host.
    pub fn of(job: &Job, comm: &Comm, job_ranks: &BTreeMap<&str, u32>) -> Option<Hardware> {
        let by_host = ranks_by_host(job, comm)?;
        let local = by_host.values().copied().min()?;
        let ranks = comm.size.filter(|&size| size > 1 && size == local * by_host.len() as u32)?;
        if members(job, comm).any(|member| member.is_emulated) {
            return None;
        }
        let nvlink = if local > 1 { Some(nvlink_gbps(job, comm, local)?) } else { None };
        let mut network = None;
        for member in members(job, comm).filter(|_| by_host.len() > 1) {
            let sharers = if comm.is_benchmark { local } else { *job_ranks.get(member.host.as_deref()?)? };
            let own = network_gbps(&member.setup, sharers)?;
            network = Some(network.map_or(own, |others: f64| others.min(own)));
        }
        let has_switch = by_host.keys().all(|host| job_ranks.get(host).is_some_and(|&gpus| gpus > MESH_GPUS));
        let stated = comm.nvlink_gbps.zip(nvlink).map_or(0.0, |(stated, all)| stated / TOPOLOGY_SHARE / all);
        let of_mesh = f64::from(local - 1) / f64::from(MESH_GPUS - 1);
        let least_share = if has_switch || local == 1 { 1.0 } else { of_mesh.max(stated).min(1.0) };
        Some(Hardware { ranks, hosts: by_host.len() as u32, nvlink, network, least_share })
    }

    fn nvlink_efficiency(&self, op: Op) -> f64 {
        let can_reduce = self.hosts == 1 && self.ranks >= BOARD_SIZE && self.nvlink >= Some(LEAST_NVLS_GBPS);
        match op {
            op::ALL_REDUCE if can_reduce => NVLS_EFFICIENCY,
            op::ALL_REDUCE if self.ranks == 2 => PAIR_REDUCE_EFFICIENCY,
            op::ALL_GATHER | op::REDUCE_SCATTER | op::ALL_TO_ALL if self.ranks == 2 => PAIR_COPY_EFFICIENCY,
            _ => NVLINK_EFFICIENCY,
        }
    }

    /// The bus bandwidth of the largest messages. None for an operation that the model doesn't have.
    pub fn peak_gbps(&self, op: Op) -> Option<f64> {
        let local = f64::from(self.ranks / self.hosts);
        let ranks = f64::from(self.ranks);
        let cards = match op {
            // Each of a host's cards carries a ring.
            op::ALL_REDUCE | op::ALL_GATHER | op::REDUCE_SCATTER | op::BROADCAST | op::REDUCE => local,
            op::ALL_TO_ALL => (ranks - 1.0) / (ranks - local).max(1.0),
            // NCCL gives a send too few channels to fill a card.
            op::SEND if self.hosts == 1 => 1.0,
            _ => return None,
        };
        let within = self.nvlink.map(|gbps| gbps * self.nvlink_efficiency(op));
        let between = self.network.map(|gbps| gbps * NETWORK_EFFICIENCY * cards);
        within.into_iter().chain(between).reduce(f64::min)
    }

    /// How long an operation takes with the best protocol.
    pub fn nanos(&self, op: Op, bytes: u64) -> Option<f64> {
        let on_wire = bytes as f64 * op::bus_factor(op, self.ranks) / self.peak_gbps(op)?;
        let all_steps = if op == op::SEND { 1 } else { self.ranks - 1 };
        let rounds = if op == op::ALL_REDUCE { 2.0 } else { 1.0 };
        let time = |protocol: &Protocol| {
            let steps = f64::from(all_steps) * protocol.nvlink_step + f64::from(self.hosts - 1) * protocol.network_step;
            protocol.start + rounds * steps + on_wire / protocol.bandwidth_share
        };
        PROTOCOLS.iter().map(time).reduce(f64::min)
    }

    /// The share of the peak that operations of this size reach.
    pub fn share_of_peak(&self, op: Op, bytes: u64) -> Option<f64> {
        Some(bytes as f64 * op::bus_factor(op, self.ranks) / self.nanos(op, bytes)? / self.peak_gbps(op)?)
    }
}
