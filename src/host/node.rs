//! This node's GPUs, network cards and settings, as `doctor` checks them.

use cclscope_capture::health::GpuHealth;
use cclscope_capture::setup::{Gpu, NetworkCard};
use cclscope_capture::{Backend, known_settings};
use cclscope_node::{Loading, ROOT_VARIABLE, Sysfs};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

pub struct Node {
    pub gpus: Vec<NodeGpu>,
    pub network_cards: Option<Vec<NetworkCard>>,
    pub settings: BTreeMap<&'static str, Setting>,
}

pub struct NodeGpu {
    pub backend: Backend,
    pub bus_id: String,
    pub gpu: Gpu,
    pub health: GpuHealth,
}

pub struct Setting {
    pub value: String,
    /// None for the environment.
    pub file: Option<PathBuf>,
}

fn gpus(backend: Backend, sysfs: &Sysfs) -> Vec<NodeGpu> {
    let manager = cclscope_node::manager(backend, Loading::IfNeeded);
    // In a container, the vendor's library has the container's GPUs and sysfs has all.
    let bus_ids = manager.as_ref().map(|manager| manager.bus_ids()).filter(|all| !all.is_empty());
    let describe = |bus_id: String| {
        let mut gpu = manager.as_ref().map(|manager| manager.gpu(&bus_id)).unwrap_or_default();
        let mut health = manager.as_ref().map(|manager| manager.health(&bus_id)).unwrap_or_default();
        sysfs.complete_gpu(&bus_id, &mut gpu);
        sysfs.complete_health(&bus_id, &mut health);
        NodeGpu { backend, bus_id, gpu, health }
    };
    BTreeSet::from_iter(bus_ids.unwrap_or_else(|| sysfs.bus_ids(backend))).into_iter().map(describe).collect()
}

/// As NCCL has them: the environment comes first, then the user's file, and then the system's.
fn settings() -> BTreeMap<&'static str, Setting> {
    let mut settings = BTreeMap::new();
    for name in known_settings::names() {
        if let Ok(value) = std::env::var(name) {
            settings.insert(name, Setting { value, file: None });
        }
    }
    let chosen = std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let of_user = chosen.or_else(|| Some(std::env::home_dir()?.join(".nccl.conf")));
    for file in of_user.into_iter().chain(["/etc/nccl.conf".into()]).filter(|file| file.is_file()) {
        let text = std::fs::read_to_string(&file).unwrap_or_default();
        for (name, value) in text.lines().filter_map(|line| line.split_once('=')) {
            if let Some(name) = known_settings::names().find(|&known| known == name) {
                settings.entry(name).or_insert_with(|| Setting { value: value.to_owned(), file: Some(file.clone()) });
            }
        }
    }
    settings
}

impl Node {
    pub fn survey() -> Node {
        let sysfs = Sysfs::new(std::env::var(ROOT_VARIABLE).ok().filter(|root| !root.is_empty()));
        Node {
            gpus: [Backend::Cuda, Backend::Hip].into_iter().flat_map(|backend| gpus(backend, &sysfs)).collect(),
            network_cards: sysfs.network_cards(),
            settings: settings(),
        }
    }
}
