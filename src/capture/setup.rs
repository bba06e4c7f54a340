//! What a process runs on, and with which settings. What is unknown is `None`.

use crate::CommRank;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// The communication library's name and version, such as `NCCL 2.27.7`.
    pub library: Option<String>,
    /// The kernel driver's version, such as `570.124.06`.
    pub driver: Option<String>,
    /// The newest CUDA or HIP that the driver supports, such as `CUDA 12.8`.
    pub driver_api: Option<String>,
    /// The runtime that the job uses, such as `CUDA 12.4`.
    pub runtime: Option<String>,
    /// Those of the [known settings](crate::known_settings) that are set.
    pub settings: BTreeMap<String, String>,
    /// A known setting that `settings` lacks was not set. A log names only those that the library has looked at.
    pub has_all_settings: bool,
    pub gpu: Gpu,
    /// Those of the host, whether the job uses them or not.
    pub network_cards: Option<Vec<NetworkCard>>,
    /// The CPUs on which the process may run, as Linux lists them: `0-23,48-71`.
    pub cpus: Option<String>,
    /// The NUMA nodes of those CPUs.
    pub numa_nodes: Option<BTreeSet<u32>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub model: Option<String>,
    /// As Linux spells it: `0000:1b:00.0`.
    pub bus_id: Option<String>,
    /// Such as 90 for 9.0.
    pub compute_capability: Option<u32>,
    pub numa_node: Option<u32>,
    /// How many NVLinks it has, up or down. A GPU whose bridges are not fitted has them all down.
    pub nvlinks: Option<u32>,
    pub nvlinks_up: Option<u32>,
    /// Of one link in one direction, in MB/s.
    pub nvlink_mbytes_per_second: Option<u32>,
    /// An idle GPU lowers its link's generation, but not its width.
    pub pcie: PcieLink,
    /// The most that the GPU and its slot allow.
    pub pcie_most: PcieLink,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PcieLink {
    pub generation: Option<u32>,
    /// In lanes.
    pub width: Option<u32>,
}

/// One port of a network card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkCard {
    /// Such as `mlx5_0:1` for a port of an RDMA device, or `eth0`.
    pub name: String,
    pub kind: Option<NetworkKind>,
    pub mbits_per_second: Option<u32>,
    pub is_up: Option<bool>,
    /// Whether it can reach a GPU's memory.
    pub gpu_direct: Option<bool>,
    pub bus_id: Option<String>,
    pub numa_node: Option<u32>,
    pub pcie: PcieLink,
    pub pcie_most: PcieLink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NetworkKind {
    Infiniband,
    Roce,
    /// Without RDMA.
    Ethernet,
    /// Such as AWS's EFA.
    #[serde(other)]
    OtherRdma,
}

impl NetworkKind {
    pub fn is_rdma(self) -> bool {
        self != NetworkKind::Ethernet
    }

    pub fn name(self) -> &'static str {
        match self {
            NetworkKind::Infiniband => "InfiniBand",
            NetworkKind::Roce => "RoCE",
            NetworkKind::Ethernet => "Ethernet",
            NetworkKind::OtherRdma => "RDMA",
        }
    }
}

/// A communicator's channels for collectives, and the connections that it has made since its last such entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wiring {
    /// Its handle.
    pub comm: u32,
    pub channels: u32,
    pub connections: Vec<Connections>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Connections {
    pub transport: String,
    pub gpu_direct: Option<bool>,
    /// Empty for a switch.
    pub peers: Vec<CommRank>,
}

fn fill<T>(known: &mut Option<T>, more: Option<T>) {
    if known.is_none() {
        *known = more;
    }
}

impl Setup {
    /// Takes from `more` what is unknown here.
    pub fn fill(&mut self, more: Setup) {
        fill(&mut self.library, more.library);
        fill(&mut self.driver, more.driver);
        fill(&mut self.driver_api, more.driver_api);
        fill(&mut self.runtime, more.runtime);
        for (name, value) in more.settings {
            self.settings.entry(name).or_insert(value);
        }
        self.has_all_settings |= more.has_all_settings;
        self.gpu.fill(more.gpu);
        fill(&mut self.network_cards, more.network_cards);
        fill(&mut self.cpus, more.cpus);
        fill(&mut self.numa_nodes, more.numa_nodes);
    }
}

impl Gpu {
    /// Takes from `more` what is unknown here.
    pub fn fill(&mut self, more: Gpu) {
        fill(&mut self.model, more.model);
        fill(&mut self.bus_id, more.bus_id);
        fill(&mut self.compute_capability, more.compute_capability);
        fill(&mut self.numa_node, more.numa_node);
        fill(&mut self.nvlinks, more.nvlinks);
        fill(&mut self.nvlinks_up, more.nvlinks_up);
        fill(&mut self.nvlink_mbytes_per_second, more.nvlink_mbytes_per_second);
        self.pcie.fill(more.pcie);
        self.pcie_most.fill(more.pcie_most);
    }
}

impl PcieLink {
    /// Takes from `more` what is unknown here.
    pub fn fill(&mut self, more: PcieLink) {
        fill(&mut self.generation, more.generation);
        fill(&mut self.width, more.width);
    }
}
