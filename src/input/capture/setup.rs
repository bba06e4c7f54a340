//! Gives the set-up, the connections and the health samples of a capture to their ranks.

use super::process::Process;
use super::recording::Recording;
use crate::model::setup::{Connection, HealthSample, Wiring};
use crate::model::{CommInfo, Interval, LocalTime, Rank, RankInfo, Sink, intern};
use std::collections::{BTreeMap, BTreeSet};

pub fn add_to_ranks(recording: &Recording, infos: &mut BTreeMap<Rank, RankInfo>) {
    for (index, process) in recording.processes.iter().enumerate() {
        for (&device, setup) in &process.setups {
            if let Some(info) = recording.ranks.owner(index, process, device).and_then(|rank| infos.get_mut(&rank)) {
                info.setup.fill(setup.clone());
            }
        }
    }
}

/// That of the process's communicator with this handle.
pub fn wiring(process: &Process, comm: u32) -> Option<Wiring> {
    let entries = process.wirings.get(&comm)?;
    let mut connections = BTreeSet::new();
    for alike in entries.iter().flat_map(|entry| &entry.connections) {
        let to = |peer| Connection { peer, transport: intern(&alike.transport), gpu_direct: alike.gpu_direct };
        let to_switch = to(None);
        if alike.peers.is_empty() {
            connections.insert(to_switch);
        }
        connections.extend(alike.peers.iter().map(|&peer| Connection { peer: Some(peer), ..to_switch }));
    }
    // Receiving from a peer says nothing of GPUDirect, and adds nothing to sending to it.
    let of_sending = Vec::from_iter(connections.iter().copied().filter(|connection| connection.gpu_direct.is_some()));
    for connection in of_sending {
        connections.remove(&Connection { gpu_direct: None, ..connection });
    }
    Some(Wiring { channels: entries.last().map(|entry| entry.channels), connections })
}

/// Sets what the members' wiring says about the whole communicator.
pub fn sum_up(comm: &mut CommInfo) {
    comm.channels = comm.wiring.values().filter_map(|wiring| wiring.channels).min();
    let is_whole = comm.size == Some(comm.wiring.len() as u32);
    // A rank without any may have been killed before they were looked at again.
    if is_whole && comm.wiring.values().all(|wiring| !wiring.connections.is_empty()) {
        let connections = comm.wiring.values().flat_map(|wiring| &wiring.connections);
        comm.transports = Some(Vec::from_iter(BTreeSet::from_iter(connections.map(|each| each.transport))));
    }
}

pub fn stream_health(recording: &Recording, window: Interval<LocalTime>, sink: &mut dyn Sink) {
    for excerpt in recording.chosen() {
        let process = &recording.processes[excerpt.process];
        let owner = |&device: &u32| Some((device, recording.ranks.owner(excerpt.process, process, device)?));
        let owners = BTreeMap::from_iter(process.devices.keys().filter_map(owner));
        for health in &process.health {
            let time = process.time(health.time);
            if let Some(&rank) = owners.get(&health.device).filter(|_| (window.start..=window.end).contains(&time)) {
                sink.health(rank, HealthSample { time, gpu: health.gpu, ports: health.ports.clone() });
            }
        }
    }
}
