//! The network cards in sysfs. Ethernet's pause frames are not there: only a socket gives them, and we open none.

use crate::sysfs::{Sysfs, entries, name_of, number, pcie, pcie_most, text};
use cclscope_capture::health::PortHealth;
use cclscope_capture::setup::{NetworkCard, NetworkKind};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

const RDMA_ACTIVE: u32 = 4;
const RDMA_ERRORS: [&str; 6] = [
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "counters/link_error_recovery",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
];
const ETHERNET_ERRORS: [&str; 2] = ["statistics/rx_errors", "statistics/tx_errors"];
/// Each lets RDMA cards reach GPUs.
const PEER_MEMORY_MODULES: [&str; 4] = [
    "module/nvidia_peermem",
    "kernel/mm/memory_peers/nv_mem",
    "kernel/mm/memory_peers/nv_mem_nc",
    "kernel/mm/memory_peers/amdkfd",
];

struct Port {
    name: String,
    kind: NetworkKind,
    folder: PathBuf,
    device: PathBuf,
}

/// Of those that the card has. None if one can't be read, since the next whole sum would look like new errors.
fn total(folder: &Path, counters: &[&str]) -> Option<u64> {
    let mut sum = None;
    for counter in counters {
        match std::fs::read_to_string(folder.join(counter)) {
            Ok(count) => sum = Some(count.trim().parse::<u64>().ok()?.saturating_add(sum.unwrap_or(0))),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(_) => return None,
        }
    }
    sum
}

impl Port {
    fn is_up(&self) -> Option<bool> {
        if self.kind.is_rdma() {
            let state = text(self.folder.join("state"))?;
            return Some(state.split(':').next()?.parse::<u32>().ok()? == RDMA_ACTIVE);
        }
        text(self.folder.join("operstate")).filter(|state| state != "unknown").map(|state| state == "up")
    }

    fn mbits_per_second(&self) -> Option<u32> {
        let speed = if self.kind.is_rdma() {
            number::<f64>(self.folder.join("rate")).map(|gbits| (gbits * 1000.0) as u32)
        } else {
            number(self.folder.join("speed"))
        };
        speed.filter(|&speed| speed > 0)
    }

    fn health(self) -> PortHealth {
        let (errors, link_downs) = match self.kind {
            NetworkKind::Ethernet => (&ETHERNET_ERRORS[..], "carrier_down_count"),
            _ => (&RDMA_ERRORS[..], "counters/link_downed"),
        };
        let pauses = match self.kind {
            NetworkKind::Infiniband => Some("counters/port_xmit_wait"),
            NetworkKind::Roce => Some("hw_counters/rp_cnp_handled"),
            _ => None,
        };
        PortHealth {
            is_up: self.is_up(),
            errors: total(&self.folder, errors),
            link_downs: number(self.folder.join(link_downs)),
            pauses: pauses.and_then(|counter| number(self.folder.join(counter))),
            name: self.name,
        }
    }
}

impl Sysfs {
    /// RDMA ports, and the interfaces of other cards. Loopback, bridges and the like have no device.
    fn ports(&self) -> Vec<Port> {
        let mut ports = Vec::new();
        for card in entries(self.root.join("class/infiniband")) {
            for folder in entries(card.join("ports")) {
                let kind = match text(folder.join("link_layer")).as_deref() {
                    Some("InfiniBand") => NetworkKind::Infiniband,
                    Some("Ethernet") => NetworkKind::Roce,
                    _ => NetworkKind::OtherRdma,
                };
                let name = format!("{}:{}", name_of(&card), name_of(&folder));
                ports.push(Port { name, kind, folder, device: card.join("device") });
            }
        }
        for folder in entries(self.root.join("class/net")) {
            let device = folder.join("device");
            if device.exists() && !device.join("infiniband").exists() {
                ports.push(Port { name: name_of(&folder), kind: NetworkKind::Ethernet, folder, device });
            }
        }
        ports
    }

    /// Without a module for it, GPUDirect may still work through DMA-BUF, which NVIDIA's proprietary driver lacks.
    fn gpu_direct(&self, kind: NetworkKind) -> Option<bool> {
        match kind {
            NetworkKind::Ethernet => Some(false),
            NetworkKind::OtherRdma => None,
            _ if PEER_MEMORY_MODULES.iter().any(|module| self.root.join(module).exists()) => Some(true),
            _ => text(self.root.join("module/nvidia/taint"))?.contains('P').then_some(false),
        }
    }

    fn card(&self, port: Port) -> NetworkCard {
        let is_up = port.is_up();
        NetworkCard {
            kind: Some(port.kind),
            // A port that is down gives the lowest rate.
            mbits_per_second: port.mbits_per_second().filter(|_| is_up != Some(false)),
            is_up,
            gpu_direct: self.gpu_direct(port.kind),
            bus_id: port.device.canonicalize().ok().and_then(|device| crate::bus_id(&name_of(&device))),
            numa_node: number(port.device.join("numa_node")),
            pcie: pcie(&port.device),
            pcie_most: pcie_most(&port.device),
            name: port.name,
        }
    }

    /// None if sysfs is hidden.
    pub fn network_cards(&self) -> Option<Vec<NetworkCard>> {
        let cards = Vec::from_iter(self.ports().into_iter().map(|port| self.card(port)));
        (!cards.is_empty() || self.root.join("class/net").is_dir()).then_some(cards)
    }

    pub fn port_health(&self) -> Vec<PortHealth> {
        self.ports().into_iter().map(Port::health).collect()
    }
}
