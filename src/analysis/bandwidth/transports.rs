//! Finds what in a communicator's connections is slower than its hardware allows.

use super::hardware::nvlink_gbps;
use super::shape::{members, ranks_by_host};
use crate::model::setup::{Setup, Wiring};
use crate::model::{Comm, Job, Rank};
use std::collections::BTreeSet;

/// No channel moves more GB/s than this on NVLink.
const CHANNEL_GBPS: f64 = 45.0;
/// Channels are too few if they can't fill this share of the links.
const LEAST_FILLED: f64 = 0.5;
const SOCKETS: &str = "NET/Socket";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detour {
    Sockets,
    NoGpuDirect,
    NoPeerToPeer,
    FewChannels,
}

impl Detour {
    /// The settings that can bring it about.
    pub fn settings(self) -> &'static [&'static str] {
        match self {
            Detour::Sockets => &["NCCL_IB_DISABLE", "NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_IB_HCA"],
            Detour::NoGpuDirect => &["NCCL_NET_GDR_LEVEL", "NCCL_DMABUF_ENABLE", "NCCL_TOPO_FILE"],
            Detour::NoPeerToPeer => &["NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_TOPO_FILE"],
            Detour::FewChannels => {
                &["NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS", "NCCL_TOPO_FILE", "NCCL_GRAPH_FILE"]
            }
        }
    }
}

/// How a communicator is connected, by any input's account.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Connected {
    pub channels: Option<u32>,
    pub transports: BTreeSet<&'static str>,
    pub detour: Option<Detour>,
    /// The ranks that have the detour, if not all do.
    pub ranks: BTreeSet<Rank>,
    /// Those of the detour's settings that are set, as `NAME=value`.
    pub settings: BTreeSet<String>,
}

fn has_rdma(setup: &Setup) -> bool {
    let mut cards = setup.network_cards.iter().flatten();
    cards.any(|card| card.kind.is_some_and(|kind| kind.is_rdma()) && card.is_up == Some(true))
}

/// NCCL turns GPUDirect off for some sends by design, so one direct connection shows that it works.
fn lacks_gpu_direct(wiring: &Wiring) -> bool {
    let of_rdma = wiring.connections.iter().filter(|connection| connection.transport != SOCKETS);
    of_rdma.filter_map(|connection| connection.gpu_direct).max() == Some(false)
}

impl Connected {
    pub fn of(job: &Job, comm: &Comm) -> Connected {
        let mut transports = BTreeSet::from_iter(comm.transports.iter().flatten().copied());
        transports.extend(comm.wiring.values().flat_map(|wiring| &wiring.connections).map(|each| each.transport));
        let channels = comm.channels.or_else(|| comm.wiring.values().find_map(|wiring| wiring.channels));
        let mut connected = Connected { channels, transports, ..Connected::default() };
        connected.detour = connected.find_detour(job, comm);
        if connected.detour == Some(Detour::NoGpuDirect) {
            connected.ranks =
                comm.wiring.iter().filter(|(_, own)| lacks_gpu_direct(own)).map(|(&rank, _)| rank).collect();
        }
        for &name in connected.detour.map_or(&[][..], Detour::settings) {
            let values = members(job, comm).filter_map(|member| member.setup.settings.get(name));
            connected.settings.extend(values.map(|value| format!("{name}={value}")));
        }
        connected
    }

    fn find_detour(&self, job: &Job, comm: &Comm) -> Option<Detour> {
        let by_host = ranks_by_host(job, comm);
        let is_one_host = by_host.as_ref().is_some_and(|hosts| hosts.len() == 1);
        let local = by_host.and_then(|hosts| hosts.into_values().max()).filter(|&local| local > 1);
        let nvlink = local.and_then(|local| nvlink_gbps(job, comm, local));
        let uses_network = self.transports.iter().any(|transport| transport.starts_with("NET/"));
        let is_consumer_gpu =
            members(job, comm).filter_map(|member| member.gpu_model()).any(|gpu| gpu.contains("GeForce"));
        if nvlink.is_some() && (self.transports.contains("SHM") || is_one_host && uses_network) {
            return Some(Detour::NoPeerToPeer);
        }
        if self.transports.contains(SOCKETS) && members(job, comm).map(|member| has_rdma(&member.setup)).min()? {
            return Some(Detour::Sockets);
        }
        if !is_consumer_gpu && comm.wiring.values().any(lacks_gpu_direct) {
            return Some(Detour::NoGpuDirect);
        }
        let are_few = f64::from(self.channels?) * CHANNEL_GBPS < LEAST_FILLED * nvlink?;
        (are_few && is_one_host).then_some(Detour::FewChannels)
    }

    /// Whether it is a fault even where no time shows it. A job may limit its channels to leave room for compute.
    pub fn speaks_for_itself(&self) -> bool {
        self.detour.is_some_and(|detour| detour != Detour::FewChannels || !self.settings.is_empty())
    }
}
