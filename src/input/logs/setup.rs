//! What NCCL's messages say about a process's settings, its driver, its network cards and its topology.

use crate::model::setup::{NetworkCard, NetworkKind, Setup, known_settings};

/// No host has more ports, so a damaged log can't fill the memory with them.
const MOST_CARDS: usize = 256;

/// Takes what a message says, if anything.
pub fn add(setup: &mut Setup, text: &str) {
    if let Some(code) = text.strip_prefix("cudaDriverVersion ") {
        setup.driver_api = code.trim().parse().ok().filter(|&code| code >= 1000).map(cuda_version);
    } else if let Some(rest) = text.strip_prefix("NET/IB") {
        add_cards(setup, rest.trim_start_matches([' ', ':']));
    } else if text.starts_with("NCCL_") || text.starts_with("RCCL_") {
        add_setting(setup, text);
    }
}

fn cuda_version(code: u32) -> String {
    format!("CUDA {}.{}", code / 1000, code % 1000 / 10)
}

/// Such as `NCCL_BUFFSIZE set by environment to 1048576.`
fn add_setting(setup: &mut Setup, text: &str) {
    let Some((name, value)) = text.split_once(" set by environment to ").or_else(|| text.split_once(" set to ")) else {
        return;
    };
    if known_settings::scope(name).is_some() {
        setup.settings.insert(name.to_owned(), known_settings::kept_value(value.trim().trim_end_matches('.')));
    }
}

/// Either `Using [0]mlx5_0:1/RoCE [1]mlx5_1:1/RoCE [RO]; OOB ...` or `[0] mlx5_0:uverbs0:1/RoCE ... speed=100000`.
fn add_cards(setup: &mut Setup, text: &str) {
    if let Some(list) = text.strip_prefix("Using ") {
        for port in list.split([' ', ';']).filter_map(|word| Some(word.split_once(']')?.1)) {
            add_card(setup, port, None);
        }
    } else if let Some(port) = text.split(' ').nth(1).filter(|_| text.starts_with('[')) {
        add_card(setup, port, text.split(' ').find_map(|word| word.strip_prefix("speed=")?.parse().ok()));
    }
}

fn add_card(setup: &mut Setup, port: &str, mbits_per_second: Option<u32>) {
    let Some((place, link_layer)) = port.split_once('/') else { return };
    let (Some((device, _)), Some((_, number))) = (place.split_once(':'), place.rsplit_once(':')) else { return };
    let kind = match link_layer.split('/').next() {
        Some("IB") => NetworkKind::Infiniband,
        Some("RoCE") => NetworkKind::Roce,
        _ => return,
    };
    let name = format!("{device}:{number}");
    let cards = setup.network_cards.get_or_insert_default();
    // A name with a plus stands for several ports that NCCL has merged.
    if cards.len() < MOST_CARDS && !name.contains('+') && cards.iter().all(|card| card.name != name) {
        // NCCL lists only the ports that are active.
        cards.push(NetworkCard {
            name,
            kind: Some(kind),
            mbits_per_second,
            is_up: Some(true),
            ..NetworkCard::default()
        });
    }
}

/// The GB/s of an NVLink in a line of the topology, such as `+ NVL[240.0] - GPU/0-17000`.
pub fn nvlink_gbps(text: &str) -> Option<f64> {
    let (speed, _) = text.trim_start().strip_prefix("+ NVL[")?.split_once("] - ")?;
    speed.parse().ok().filter(|speed| (1.0..1e5).contains(speed))
}
