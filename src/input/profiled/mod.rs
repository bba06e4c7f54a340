//! What Nsight Systems and rocprofv3 have in common. Both record processes, with their kernels, their launches and their
//! calls of the communication library. This makes ranks and operations of those.

mod batches;
mod comms;
mod lanes;
mod launches;
mod numbering;
mod operations;
pub mod process;
mod repeats;

use super::parsed::{Parsed, Wanted};
use crate::model::{Rank, Shows};
use comms::NamedComms;
use lanes::ProcessRanks;
use launches::{HostCalls, KernelTable};
use numbering::Seat;
use process::{DeviceNumber, ProfiledProcess, WorkType};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::path::PathBuf;

pub const SHOWS: Shows = Shows { every_operation: true, ..Shows::LEAST };

/// How much a process looks like a rank. A job has other processes too: launchers, data loaders and front ends.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
enum Involvement {
    HostOnly,
    CallsLibrary,
    Computes,
    Communicates,
}

/// A process, with the GPUs on which it is a rank.
struct Participant {
    process: ProfiledProcess,
    involvement: Involvement,
    devices: BTreeSet<DeviceNumber>,
}

/// The GPUs on which a process runs kernels that communicate.
pub fn communicating_devices(process: &ProfiledProcess) -> BTreeSet<DeviceNumber> {
    let mut table = KernelTable::default();
    let mut devices = BTreeSet::new();
    for work in &process.work {
        if !devices.contains(&work.device) && table.communication(work).is_some() {
            devices.insert(work.device);
        }
    }
    devices
}

impl Participant {
    fn new(process: ProfiledProcess) -> Participant {
        let mut devices = communicating_devices(&process);
        let calls_library = !process.library_calls.is_empty();
        let communicates = calls_library || !devices.is_empty();
        if devices.is_empty() {
            let computing =
                process.work.iter().filter(|work| matches!(work.work_type, WorkType::Kernel | WorkType::Graph));
            devices.extend(computing.map(|work| work.device));
        }
        // The copy engines may run all of a process's operations.
        if devices.is_empty() && calls_library {
            devices.extend(process.work.iter().map(|work| work.device).min());
        }
        let involvement = match (devices.is_empty(), communicates) {
            (true, false) => Involvement::HostOnly,
            (true, true) => Involvement::CallsLibrary,
            (false, false) => Involvement::Computes,
            (false, true) => Involvement::Communicates,
        };
        Participant { process, involvement, devices }
    }

    fn seats(&self) -> Vec<Seat<'_>> {
        let process = &self.process;
        let is_alone_in_process = self.devices.len() <= 1;
        let devices =
            if self.devices.is_empty() { vec![None] } else { self.devices.iter().copied().map(Some).collect() };
        devices.into_iter().map(|device| Seat { process, device, is_alone_in_process }).collect()
    }
}

/// Where one process was recorded twice with as much detail, the earlier of `processes` counts.
pub fn add_processes(processes: Vec<ProfiledProcess>, wanted: Wanted, parsed: &mut Parsed) {
    let processes = repeats::remove(processes, &mut parsed.warnings);
    let participants = ranks_only(processes.into_iter().map(Participant::new).collect(), parsed);
    let seats = Vec::from_iter(participants.iter().flat_map(Participant::seats));
    let numbering = numbering::number(&seats);
    let comms = NamedComms::new(&seats, &numbering);
    if let Some(warning) = &numbering.warning {
        parsed.warnings.add(warning);
    }
    let mut executions = Vec::new();
    let mut later_ranks: &[Rank] = &numbering.ranks;
    for Participant { mut process, devices, .. } in participants {
        let (own, later) = later_ranks.split_at(devices.len().max(1));
        later_ranks = later;
        let ranks = ProcessRanks { by_device: devices.into_iter().zip(own.iter().copied()).collect(), first: own[0] };
        let calls = HostCalls::take_from(&mut process);
        let mut attribution = calls.attribute(&process.work, &ranks.by_device);
        executions.append(&mut attribution.executions);
        if ranks.by_device.is_empty() {
            executions.extend(calls.untimed(ranks.first));
            let cause = "it has no kernels, so the times of operations and of compute are unknown";
            parsed.warnings.add(format!("{}: {cause}", process.path.display()));
        }
        lanes::add(process, &attribution.work, &ranks, wanted, parsed);
    }
    operations::add(&executions, comms, &numbering, parsed);
}

/// Keeps the processes that are most involved, and any that has a file and a rank of its own.
fn ranks_only(mut participants: Vec<Participant>, parsed: &mut Parsed) -> Vec<Participant> {
    let most = participants.iter().map(|participant| participant.involvement).max();
    let mut in_file: FxHashMap<PathBuf, usize> = FxHashMap::default();
    for participant in &participants {
        *in_file.entry(participant.process.path.clone()).or_default() += 1;
    }
    participants.retain(|Participant { process, involvement, .. }| {
        let is_alone = in_file[&process.path] == 1;
        let is_rank = Some(*involvement) == most || (is_alone && process.launch.rank.is_some());
        if !is_rank && (is_alone || *involvement > Involvement::HostOnly) {
            let name = process.pid.map_or("its process".to_owned(), |pid| format!("process {pid}"));
            let cause = "is left out: it has no communication on a GPU, so it is not taken for a rank";
            parsed.warnings.add(format!("{}: {name} {cause}", process.path.display()));
        }
        is_rank
    });
    participants
}
