//! Gives each GPU in the logs a rank in the job. A log knows only ranks within communicators.

use super::benchmark::TestedDevice;
use super::comms::{self, LoggedComm, Member};
use super::process::LoggedProcess;
use crate::input::ranks::{FreeRanks, VIRTUAL_GPU};
use crate::model::setup::{Gpu, Setup};
use crate::model::{Rank, RankInfo};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// One of a process's devices.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ProcessDevice {
    pub process: usize,
    pub device: u32,
}

impl ProcessDevice {
    pub fn of(processes: &[LoggedProcess], member: Member) -> ProcessDevice {
        ProcessDevice { process: member.process, device: member.of(processes).device }
    }
}

/// A GPU that nccl-tests has used. It has one rank in all runs.
#[derive(Clone, PartialEq, Eq, Hash)]
struct TestedGpu {
    host: String,
    /// Its bus id, or else its number. Slurm numbers a job's GPUs from 0, whichever they are.
    place: String,
    /// Containers may give several GPUs of a run the same names.
    namesakes_before: u32,
}

#[derive(Default)]
pub struct LogRanks {
    pub infos: BTreeMap<Rank, RankInfo>,
    by_device: FxHashMap<ProcessDevice, Rank>,
    by_tested_gpu: FxHashMap<TestedGpu, Rank>,
    /// The first tested GPU with a host and a number.
    by_number: FxHashMap<(String, u32), Rank>,
    free: FreeRanks,
    /// Some ranks are numbered by their hosts and GPUs, and may not be the job's own.
    pub are_guessed: bool,
}

impl LogRanks {
    pub fn of(&self, processes: &[LoggedProcess], member: Member) -> Rank {
        self.by_device[&ProcessDevice::of(processes, member)]
    }

    /// A rank of this process, if it has one.
    pub fn of_process(&self, processes: &[LoggedProcess], process: usize) -> Option<Rank> {
        comms::members(processes, [process].into_iter()).next().map(|member| self.of(processes, member))
    }

    pub fn set(&mut self, device: ProcessDevice, rank: Rank) {
        self.free.take(rank);
        self.by_device.insert(device, rank);
    }

    /// The ranks of a run of nccl-tests. A device without a host stands for one that the file doesn't list.
    pub fn add_tested(&mut self, devices: &[TestedDevice]) -> Vec<Rank> {
        let mut counts: FxHashMap<TestedGpu, u32> = FxHashMap::default();
        let mut ranks = Vec::new();
        for device in devices {
            let mut gpu = TestedGpu {
                host: device.host.clone(),
                place: device.bus.clone().unwrap_or_else(|| device.number.to_string()),
                namesakes_before: 0,
            };
            let count = counts.entry(gpu.clone()).or_default();
            gpu.namesakes_before = *count;
            *count += 1;
            let rank = *self.by_tested_gpu.entry(gpu).or_insert_with(|| self.free.take_from(Rank(0)));
            let first_with_number = *self.by_number.entry((device.host.clone(), device.number)).or_insert(rank);
            let info = self.infos.entry(rank).or_insert_with(|| tested_info(device, first_with_number != rank));
            // Each run has processes of its own.
            info.pid.take_if(|pid| device.pid != Some(*pid));
            ranks.push(rank);
        }
        ranks
    }

    /// Gives a rank to each device of these processes that has none. The widest communicator has the job's own ranks, if it
    /// has room for all devices.
    pub fn add_logged(&mut self, processes: &[LoggedProcess], chosen: &[usize], comms: &[&LoggedComm]) {
        let mut seen = FxHashSet::default();
        let mut firsts = Vec::from_iter(comms::members(processes, chosen.iter().copied()));
        firsts.retain(|&member| seen.insert(ProcessDevice::of(processes, member)));

        let widest = comms.iter().min_by_key(|comm| Reverse(comm.size));
        if let Some(world) = widest.filter(|comm| comm.size as usize >= firsts.len()) {
            for &member in &world.members {
                if let Some(rank) = member.of(processes).rank {
                    self.by_device
                        .entry(ProcessDevice::of(processes, member))
                        .or_insert_with(|| self.free.take_from(Rank(rank)));
                }
            }
        }
        firsts.sort_by_key(|&member| {
            let process = &processes[member.process];
            // The length puts node9 before node10.
            (process.host.len(), &process.host, gpu_number(processes, member), process.pid)
        });
        for member in firsts {
            let rank = *self.by_device.entry(ProcessDevice::of(processes, member)).or_insert_with(|| {
                self.are_guessed = true;
                self.free.take_from(Rank(0))
            });
            self.infos.entry(rank).or_insert_with(|| logged_info(processes, member));
        }
    }
}

fn gpu_number(processes: &[LoggedProcess], member: Member) -> u32 {
    let membership = member.of(processes);
    membership.init.and_then(|init| init.nvml_device).unwrap_or(membership.device)
}

fn logged_info(processes: &[LoggedProcess], member: Member) -> RankInfo {
    let process = &processes[member.process];
    RankInfo {
        host: Some(process.host.clone()),
        pid: Some(process.pid),
        device: Some(format!("GPU {}", gpu_number(processes, member))),
        has_gpu: true,
        ..RankInfo::default()
    }
}

/// `has_namesake` says that another GPU of its host has had its number.
fn tested_info(device: &TestedDevice, has_namesake: bool) -> RankInfo {
    if device.host.is_empty() {
        return RankInfo::default();
    }
    let bus = device.bus.as_ref().filter(|_| has_namesake).map_or(String::new(), |bus| format!(" [{bus}]"));
    let model = device.model.as_ref().map_or(String::new(), |model| format!(": {model}"));
    RankInfo {
        host: Some(device.host.clone()),
        pid: device.pid,
        device: Some(format!("GPU {}{bus}{model}", device.number)),
        is_emulated: model.contains(VIRTUAL_GPU),
        setup: Setup { gpu: Gpu { model: device.model.clone(), ..Gpu::default() }, ..Setup::default() },
        has_gpu: true,
        ..RankInfo::default()
    }
}
