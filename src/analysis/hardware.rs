//! The tables of what the ranks run on, how they are connected, and how their hardware fared.

use super::table::{RankList, table};
use crate::model::setup::{GpuHealth, HealthSample, NetworkCard, PortHealth, Setup, Throttling};
use crate::model::{Job, Rank, RankData, Time, intern};
use std::collections::{BTreeMap, BTreeSet};

table! {
    /// Each row is a rank whose [set-up](hardware.md) is at least partly known from the input.
    #[table(key = "setup", title = "Set-up")]
    pub struct SetupRow {
        /// The rank.
        pub rank: Rank,
        /// The rank's host.
        pub host: Option<String>,
        /// The communication library, with its version.
        pub library: Option<String>,
        /// The version of the GPU's kernel driver.
        pub driver: Option<String>,
        /// The newest CUDA version that the driver supports.
        pub driver_api: Option<String>,
        /// The CUDA or HIP runtime that the process has loaded.
        pub runtime: Option<String>,
        /// The GPU's model.
        pub gpu: Option<String>,
        /// The GPU's PCI address.
        pub bus_id: Option<String>,
        /// The GPU's NUMA node.
        pub gpu_numa_node: Option<u32>,
        /// The number of the GPU's NVLinks, whether they are up or down.
        pub nvlinks: Option<u32>,
        /// The number of NVLinks that are up.
        pub nvlinks_up: Option<u32>,
        /// The bandwidth of one NVLink, in one direction.
        pub nvlink_gbps: Option<f64>,
        /// The generation of the GPU's PCIe link at the start of the job. An idle GPU lowers it.
        pub pcie_generation: Option<u32>,
        /// The highest PCIe generation that the GPU and its slot allow.
        pub pcie_most_generation: Option<u32>,
        /// The number of PCIe lanes at the start of the job.
        pub pcie_width: Option<u32>,
        /// The largest number of PCIe lanes that the GPU and its slot allow.
        pub pcie_most_width: Option<u32>,
        /// The host's network ports, whether the job uses them or not, such as `mlx5_0:1 InfiniBand 400 Gbit/s`.
        pub network_cards: Option<Vec<&'static str>>,
        /// The CPU affinity of the thread that created the first communicator.
        pub cpus: Option<String>,
        /// The NUMA nodes of those CPUs, separated by commas.
        pub numa_nodes: Option<String>,
        /// The libraries' known settings that have a value, as `NAME=value`.
        pub settings: Option<Vec<&'static str>>,
    }
}

table! {
    /// Each row covers the connections that one rank of a communicator has over one transport.
    #[table(key = "connections", title = "Connections")]
    pub struct ConnectionRow {
        /// The communicator.
        pub comm: String,
        /// The global rank.
        pub rank: Rank,
        /// The number of channels that the rank has for collectives.
        pub channels: Option<u32>,
        /// The transport, such as `P2P`, `SHM`, `NVLS`, `NET/IB` or `NET/Socket`.
        pub transport: &'static str,
        /// Whether the network card accesses the GPU's memory directly (GPUDirect RDMA).
        pub gpu_direct: Option<bool>,
        /// The connected peers, as ranks within the communicator. Empty for a connection to a switch.
        pub peers: RankList,
    }
}

table! {
    /// Each row summarises one rank's [hardware samples](hardware.md#health). A count of errors or events is the
    /// increase from the first sample to the last, and is null if there are fewer than two samples. The network ports
    /// belong to the host, so their counts include other processes' traffic.
    #[table(key = "health", title = "Health of the hardware")]
    pub struct HealthRow {
        /// The rank.
        pub rank: Rank,
        /// The rank's host.
        pub host: Option<String>,
        /// The number of samples.
        pub samples: usize,
        /// The lowest clock rate of the GPU's multiprocessors, ignoring samples in which the GPU was idle.
        pub least_clock_mhz: Option<u32>,
        /// The GPU's maximum clock rate.
        pub most_clock_mhz: Option<u32>,
        /// The GPU's highest temperature.
        pub most_celsius: Option<u32>,
        /// The share of the samples in which heat or the power supply throttled the GPU. Reaching the power cap is not
        /// counted.
        pub throttled_pct: Option<f64>,
        /// All the reasons for which the GPU was throttled.
        pub throttling: Option<Vec<&'static str>>,
        /// The highest generation that the GPU's PCIe link reached. An idle GPU lowers it.
        pub pcie_generation: Option<u32>,
        /// The smallest number of lanes that the PCIe link had.
        pub least_pcie_width: Option<u32>,
        /// The number of packets that were retransmitted on the PCIe link.
        pub pcie_replays: Option<u64>,
        /// The smallest number of NVLinks that were up.
        pub least_nvlinks_up: Option<u32>,
        /// The number of replays, recoveries and checksum failures on the NVLinks.
        pub nvlink_errors: Option<u64>,
        /// The number of damaged and discarded packets on the network ports.
        pub port_errors: Option<u64>,
        /// The number of times that a network port went down.
        pub port_downs: Option<u64>,
        /// InfiniBand's ticks spent waiting for credit, and RoCE's congestion notifications. A healthy network under
        /// load has some.
        pub port_pauses: Option<u64>,
        /// The network ports that had errors or went down.
        pub faulty_ports: Option<Vec<&'static str>>,
    }
}

fn card_in_words(card: &NetworkCard) -> &'static str {
    let mut words = vec![card.name.clone()];
    words.extend(card.kind.map(|kind| kind.name().to_owned()));
    words.extend(card.mbits_per_second.map(|speed| format!("{} Gbit/s", f64::from(speed) / 1e3)));
    words.extend((card.is_up == Some(false)).then(|| "down".to_owned()));
    intern(&words.join(" "))
}

fn setup_row(rank: Rank, data: &RankData) -> SetupRow {
    let setup = &data.info.setup;
    let gpu = &setup.gpu;
    let settings = setup.settings.iter().map(|(name, value)| intern(&format!("{name}={value}")));
    SetupRow {
        rank,
        host: data.info.host.clone(),
        library: setup.library.clone(),
        driver: setup.driver.clone(),
        driver_api: setup.driver_api.clone(),
        runtime: setup.runtime.clone(),
        gpu: gpu.model.clone(),
        bus_id: gpu.bus_id.clone(),
        gpu_numa_node: gpu.numa_node,
        nvlinks: gpu.nvlinks,
        nvlinks_up: gpu.nvlinks_up,
        nvlink_gbps: gpu.nvlink_mbytes_per_second.map(|speed| f64::from(speed) / 1e3),
        pcie_generation: gpu.pcie.generation,
        pcie_most_generation: gpu.pcie_most.generation,
        pcie_width: gpu.pcie.width,
        pcie_most_width: gpu.pcie_most.width,
        network_cards: setup.network_cards.as_ref().map(|cards| cards.iter().map(card_in_words).collect()),
        cpus: setup.cpus.clone(),
        numa_nodes: setup.numa_nodes.as_ref().map(|nodes| Vec::from_iter(nodes.iter().map(u32::to_string)).join(",")),
        settings: (setup.has_all_settings || !setup.settings.is_empty()).then(|| settings.collect()),
    }
}

pub fn setup_rows(job: &Job) -> Vec<SetupRow> {
    let known = job.ranks.iter().filter(|(_, data)| data.info.setup != Setup::default());
    known.map(|(&rank, data)| setup_row(rank, data)).collect()
}

pub fn connection_rows(job: &Job) -> Vec<ConnectionRow> {
    // A log beside a capture tells of the same connections again.
    let recorded = job.comms.iter().filter(|comm| !comm.shows.comm_setup && !comm.wiring.is_empty());
    let recorded = BTreeSet::from_iter(recorded.map(|comm| &comm.members));
    let mut rows = Vec::new();
    for comm in job.comms.iter().filter(|comm| !comm.shows.comm_setup || !recorded.contains(&comm.members)) {
        for (&rank, wiring) in comm.wiring.iter().filter(|(rank, _)| job.ranks.contains_key(rank)) {
            let mut alike: BTreeMap<_, RankList> = BTreeMap::new();
            for connection in &wiring.connections {
                let peers = alike.entry((connection.transport, connection.gpu_direct)).or_default();
                peers.0.extend(connection.peer.map(|peer| peer.0));
            }
            for ((transport, gpu_direct), peers) in alike {
                let channels = wiring.channels;
                rows.push(ConnectionRow { comm: comm.name.clone(), rank, channels, transport, gpu_direct, peers });
            }
        }
    }
    rows
}

/// A counter that falls was reset, and what it counted in that interval is unknown.
fn growth(counts: impl Iterator<Item = u64>) -> Option<u64> {
    let counts = Vec::from_iter(counts);
    counts.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).reduce(u64::saturating_add)
}

/// A counter's growth, for each port that has it.
fn growth_by_port(samples: &[HealthSample<Time>], counter: fn(&PortHealth) -> Option<u64>) -> BTreeMap<&str, u64> {
    let mut counts: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
    for port in samples.iter().flat_map(|sample| &sample.ports) {
        counts.entry(&port.name).or_default().extend(counter(port));
    }
    counts.into_iter().filter_map(|(name, counts)| Some((name, growth(counts.into_iter())?))).collect()
}

fn total(by_port: &BTreeMap<&str, u64>) -> Option<u64> {
    by_port.values().copied().reduce(u64::saturating_add)
}

fn health_row(rank: Rank, data: &RankData) -> HealthRow {
    let gpus = || data.health.iter().map(|sample| &sample.gpu);
    let is_busy = |gpu: &&GpuHealth| !gpu.throttling.is_some_and(|reasons| reasons.has(Throttling::IDLE));
    let reasons = Vec::from_iter(gpus().filter_map(|gpu| gpu.throttling));
    let throttled = reasons.iter().filter(|reasons| reasons.has(Throttling::FAULTS)).count();
    let errors = growth_by_port(&data.health, |port| port.errors);
    let downs = growth_by_port(&data.health, |port| port.link_downs);
    let mut faulty =
        Vec::from_iter(errors.iter().chain(&downs).filter(|&(_, &count)| count > 0).map(|(name, _)| intern(name)));
    faulty.sort_unstable();
    faulty.dedup();
    HealthRow {
        rank,
        host: data.info.host.clone(),
        samples: data.health.len(),
        least_clock_mhz: gpus().filter(is_busy).filter_map(|gpu| gpu.clock_mhz).min(),
        most_clock_mhz: gpus().filter_map(|gpu| gpu.most_clock_mhz).max(),
        most_celsius: gpus().filter_map(|gpu| gpu.celsius).max(),
        throttled_pct: (!reasons.is_empty()).then(|| 100.0 * throttled as f64 / reasons.len() as f64),
        throttling: reasons.into_iter().reduce(|a, b| Throttling(a.0 | b.0)).map(Throttling::names),
        pcie_generation: gpus().filter_map(|gpu| gpu.pcie.generation).max(),
        least_pcie_width: gpus().filter_map(|gpu| gpu.pcie.width).min(),
        pcie_replays: growth(gpus().filter_map(|gpu| gpu.pcie_replays)),
        least_nvlinks_up: gpus().filter_map(|gpu| gpu.nvlinks_up).min(),
        nvlink_errors: growth(gpus().filter_map(|gpu| gpu.nvlink_errors)),
        port_errors: total(&errors),
        port_downs: total(&downs),
        port_pauses: total(&growth_by_port(&data.health, |port| port.pauses)),
        faulty_ports: (!errors.is_empty() || !downs.is_empty()).then_some(faulty),
    }
}

pub fn health_rows(job: &Job) -> Vec<HealthRow> {
    let sampled = job.ranks.iter().filter(|(_, data)| !data.health.is_empty());
    sampled.map(|(&rank, data)| health_row(rank, data)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_port_whose_counter_grew_is_faulty() {
        let port =
            |name: &str, errors| PortHealth { name: name.to_owned(), errors: Some(errors), ..Default::default() };
        let ports = [vec![port("old", 900), port("new", 0)], Vec::new(), vec![port("old", 900), port("new", 3)]];
        let health = ports.map(|ports| HealthSample { ports, ..Default::default() }).to_vec();
        let row = health_row(Rank(0), &RankData { health, ..Default::default() });
        assert_eq!((row.port_errors, row.port_downs, row.faulty_ports), (Some(3), None, Some(vec!["new"])));
    }

    #[test]
    fn a_counter_grows_only_between_samples_and_not_by_a_reset() {
        let grown = |counts: &[u64]| growth(counts.iter().copied());
        assert_eq!([grown(&[]), grown(&[7]), grown(&[7, 7]), grown(&[7, 9, 0, 4])], [None, None, Some(0), Some(6)]);
    }
}
