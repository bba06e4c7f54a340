//! What Linux says about PCI devices and CPUs.

use cclscope_capture::Backend;
use cclscope_capture::health::GpuHealth;
use cclscope_capture::setup::{Gpu, PcieLink};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// Names the folder where sysfs is mounted, for a container that has the host's elsewhere.
pub const ROOT_VARIABLE: &str = "CCLSCOPE_SYSFS";
/// The gigatransfers a second of each generation of PCIe, from the first.
const GENERATIONS: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];
/// A larger width stands for an unknown one.
const MOST_LANES: u32 = 32;

pub struct Sysfs {
    pub(crate) root: PathBuf,
}

pub(crate) fn text(path: PathBuf) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The one that the file begins with.
pub(crate) fn number<T: FromStr>(path: PathBuf) -> Option<T> {
    text(path)?.split_whitespace().next()?.parse().ok()
}

/// In order of their names.
pub(crate) fn entries(folder: PathBuf) -> Vec<PathBuf> {
    let mut all = Vec::from_iter(std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()));
    all.sort();
    all
}

pub(crate) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// `which` is `current` or `max`.
fn link(device: &Path, which: &str) -> PcieLink {
    let speed = number::<f64>(device.join(format!("{which}_link_speed")));
    PcieLink {
        generation: GENERATIONS.iter().position(|&known| Some(known) == speed).map(|index| index as u32 + 1),
        width: number(device.join(format!("{which}_link_width"))).filter(|lanes| (1..=MOST_LANES).contains(lanes)),
    }
}

/// A card may have a switch of its own, as AMD's GPUs do. Its link to the host is then that of the switch.
fn edge_of_card(device: &Path) -> PathBuf {
    let mut edge = device.canonicalize().unwrap_or_else(|_| device.to_owned());
    let Some(vendor) = text(edge.join("vendor")) else { return edge };
    // A switch is two devices: the port that faces us, and above it the one that faces the host.
    while let Some(switch) = edge.ancestors().nth(2)
        && text(switch.join("vendor")).as_ref() == Some(&vendor)
    {
        edge = switch.to_owned();
    }
    edge
}

pub(crate) fn pcie(device: &Path) -> PcieLink {
    link(&edge_of_card(device), "current")
}

/// What both the card and its slot allow. A virtual machine's slot may claim less than the link has, and then doesn't count.
pub(crate) fn pcie_most(device: &Path) -> PcieLink {
    let card = edge_of_card(device);
    let current = link(&card, "current");
    let of_card = link(&card, "max");
    let of_slot = card.parent().map(|slot| link(slot, "max")).unwrap_or_default();
    let least = |field: fn(PcieLink) -> Option<u32>| {
        let slot = field(of_slot).filter(|&slot| Some(slot) >= field(current));
        field(of_card).map(|card| slot.map_or(card, |slot| slot.min(card)))
    };
    PcieLink { generation: least(|link| link.generation), width: least(|link| link.width) }
}

/// As Linux lists CPUs: `0-3,8`.
pub fn cpu_list(cpus: &[u32]) -> String {
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}

fn is_listed(cpu: u32, list: &str) -> bool {
    list.split(',').any(|run| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        first.parse().is_ok_and(|first: u32| first <= cpu) && last.parse().is_ok_and(|last: u32| cpu <= last)
    })
}

impl Sysfs {
    /// `root` is the value of [`ROOT_VARIABLE`].
    pub fn new(root: Option<String>) -> Sysfs {
        Sysfs { root: root.map_or_else(|| "/sys".into(), PathBuf::from) }
    }

    fn device(&self, bus_id: &str) -> PathBuf {
        self.root.join("bus/pci/devices").join(bus_id)
    }

    pub fn driver(&self, backend: Backend) -> Option<String> {
        text(self.root.join(if backend == Backend::Hip { "module/amdgpu/version" } else { "module/nvidia/version" }))
    }

    /// The GPUs that a vendor's driver has taken.
    pub fn bus_ids(&self, backend: Backend) -> Vec<String> {
        let driver = if backend == Backend::Hip { "bus/pci/drivers/amdgpu" } else { "bus/pci/drivers/nvidia" };
        entries(self.root.join(driver)).iter().filter_map(|entry| crate::bus_id(&name_of(entry))).collect()
    }

    /// Adds what the vendor's library has left unknown.
    pub fn complete_gpu(&self, bus_id: &str, gpu: &mut Gpu) {
        let device = self.device(bus_id);
        gpu.fill(Gpu {
            model: text(device.join("product_name")).filter(|name| !name.is_empty()),
            bus_id: Some(bus_id.to_owned()),
            numa_node: number(device.join("numa_node")),
            pcie: pcie(&device),
            pcie_most: pcie_most(&device),
            ..Gpu::default()
        });
    }

    /// Likewise. Only AMD's driver has its sensors here.
    pub fn complete_health(&self, bus_id: &str, health: &mut GpuHealth) {
        let device = self.device(bus_id);
        if health.pcie == PcieLink::default() {
            health.pcie = pcie(&device);
        }
        health.pcie_replays = health.pcie_replays.or_else(|| number(device.join("pcie_replay_count")));
        let Some(sensors) = entries(device.join("hwmon")).pop() else { return };
        let read = |file: &str, unit: u64| u32::try_from(number::<u64>(sensors.join(file))? / unit).ok();
        health.clock_mhz = health.clock_mhz.or_else(|| read("freq1_input", 1_000_000));
        health.memory_clock_mhz = health.memory_clock_mhz.or_else(|| read("freq2_input", 1_000_000));
        health.celsius = health.celsius.or_else(|| read("temp2_input", 1000));
    }

    pub fn numa_nodes(&self, cpus: &[u32]) -> Option<BTreeSet<u32>> {
        let with_any = |node: &PathBuf| {
            let list = text(node.join("cpulist")).unwrap_or_default();
            cpus.iter().any(|&cpu| is_listed(cpu, &list))
        };
        let nodes = entries(self.root.join("devices/system/node")).into_iter().filter(with_any);
        let numbers = BTreeSet::from_iter(nodes.filter_map(|node| name_of(&node).strip_prefix("node")?.parse().ok()));
        (!numbers.is_empty()).then_some(numbers)
    }
}
