//! Gives each GPU of each process its global rank.

use super::family;
use super::process::Process;
use crate::input::ranks::VIRTUAL_GPU;
use crate::model::{Peer, Rank, RankInfo};
use cclscope_capture::{Backend, CommId, CommRank, Device};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// What gets a rank: one GPU of one process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Unit {
    process: usize,
    /// The GPU's ordinal. None for the host back end, and for a process without devices.
    gpu: Option<u32>,
}

type Units = BTreeMap<Unit, Rank>;

/// Communicators are numbered for people, in order of their first appearance.
type CommNumbers = FxHashMap<CommId, usize>;

pub struct Ranks {
    units: Units,
    members: FxHashMap<(CommId, CommRank), Rank>,
    comm_numbers: CommNumbers,
    pub from_launcher: bool,
}

fn ordinal(device: &Device) -> Option<u32> {
    (device.backend != Backend::Host).then_some(device.ordinal)
}

/// What runs on the host beside a GPU, as gloo does beside NCCL, counts as that GPU's.
fn gpu_of(process: &Process, device: u32) -> Option<u32> {
    if let Some(own) = process.devices.get(&device).and_then(ordinal) {
        return Some(own);
    }
    // Without a GPU there is no need to go through the communicators, which may be thousands.
    let any_gpu = process.devices.values().find_map(ordinal)?;
    let mut of_comms = process.comms.values().filter_map(|comm| process.devices.get(&comm.device));
    Some(of_comms.find_map(ordinal).unwrap_or(any_gpu))
}

fn first_gpu(process: &Process) -> Option<u32> {
    process.devices.keys().find_map(|&device| gpu_of(process, device))
}

fn ranks_of(units: &Units, process: usize) -> impl Iterator<Item = Rank> {
    let own = Unit { process, gpu: None }..Unit { process: process + 1, gpu: None };
    units.range(own).map(|(_, &rank)| rank)
}

fn number_comms(processes: &[Process]) -> CommNumbers {
    let mut numbers = CommNumbers::default();
    for comm in processes.iter().flat_map(|process| process.comms.values()) {
        let next = numbers.len();
        numbers.entry(comm.id).or_insert(next);
    }
    numbers
}

/// The launcher's ranks, if every process with communicators has one GPU for them and a rank of its own.
fn from_launcher(processes: &[Process]) -> Option<Units> {
    let mut units = Units::new();
    let mut taken = FxHashSet::default();
    for (index, process) in processes.iter().enumerate() {
        let mut gpus = process.comms.values().map(|comm| gpu_of(process, comm.device));
        let Some(gpu) = gpus.next() else { continue };
        let rank = process.info.rank?;
        if gpus.any(|other| other != gpu) || !taken.insert(rank) {
            return None;
        }
        units.insert(Unit { process: index, gpu }, Rank(rank));
    }
    Some(units)
}

/// A unit's place in a communicator. These are ordered with the largest communicator first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Membership {
    size: Reverse<u32>,
    comm_number: usize,
    rank: CommRank,
    unit: Unit,
}

/// Gives out the ranks that no launcher and no communicator has.
struct NewRanks {
    next: u32,
}

impl NewRanks {
    fn take(&mut self) -> Rank {
        self.next = self.next.saturating_add(1);
        Rank(self.next - 1)
    }
}

/// The ranks in the largest communicator. The members of the others follow, as far as they are new.
fn from_membership(processes: &[Process], comm_numbers: &CommNumbers) -> Units {
    let mut memberships = Vec::new();
    for (index, process) in processes.iter().enumerate() {
        for comm in process.comms.values() {
            memberships.push(Membership {
                size: Reverse(comm.size),
                comm_number: comm_numbers[&comm.id],
                rank: comm.rank,
                unit: Unit { process: index, gpu: gpu_of(process, comm.device) },
            });
        }
    }
    memberships.sort();
    let mut units = Units::new();
    let Some(largest) = memberships.first() else { return units };
    let mut new_ranks = NewRanks { next: largest.size.0 };
    for member in &memberships {
        let is_in_largest = member.comm_number == largest.comm_number;
        units.entry(member.unit).or_insert_with(|| if is_in_largest { Rank(member.rank.0) } else { new_ranks.take() });
    }
    units
}

impl Ranks {
    pub fn new(processes: &[Process]) -> Ranks {
        let comm_numbers = number_comms(processes);
        let launched = from_launcher(processes);
        let mut ranks = Ranks {
            from_launcher: launched.is_some(),
            units: launched.unwrap_or_else(|| from_membership(processes, &comm_numbers)),
            members: FxHashMap::default(),
            comm_numbers,
        };
        ranks.add_processes_without_comms(processes);
        for (index, process) in processes.iter().enumerate() {
            for comm in process.comms.values() {
                ranks.members.insert((comm.id, comm.rank), ranks.of_device(index, process, comm.device));
            }
        }
        ranks
    }

    /// A helper joins the rank of the process that it helps. Any other process joins the rank that its launcher gave
    /// it, or gets a new one.
    fn add_processes_without_comms(&mut self, processes: &[Process]) {
        let heads = family::heads(processes);
        let without_comms = (0..processes.len()).filter(|&index| processes[index].comms.is_empty());
        let (alone, helpers): (Vec<usize>, Vec<usize>) = without_comms.partition(|&index| heads[index] == index);
        let given =
            Vec::from_iter(alone.iter().map(|&index| processes[index].info.rank.filter(|_| self.from_launcher)));
        let highest = self.units.values().map(|rank| rank.0).chain(given.iter().copied().flatten()).max();
        let mut new_ranks = NewRanks { next: highest.map_or(0, |highest| highest.saturating_add(1)) };
        for (index, given) in alone.into_iter().zip(given) {
            let rank = given.map_or_else(|| new_ranks.take(), Rank);
            self.units.insert(Unit { process: index, gpu: first_gpu(&processes[index]) }, rank);
        }
        for index in helpers {
            let rank = self.of_process(heads[index]);
            self.units.insert(Unit { process: index, gpu: first_gpu(&processes[index]) }, rank);
        }
    }

    /// The ranks of the process with this index.
    pub fn all_of(&self, index: usize) -> impl Iterator<Item = Rank> {
        ranks_of(&self.units, index)
    }

    /// The rank that a process's threads are shown under: its lowest.
    pub fn of_process(&self, index: usize) -> Rank {
        self.all_of(index).min().expect("every process has a unit")
    }

    /// The rank that has this GPU. None for a GPU that the process uses without a communicator.
    pub fn owner(&self, index: usize, process: &Process, device: u32) -> Option<Rank> {
        self.of_gpu(index, gpu_of(process, device))
    }

    /// The same, by the GPU's ordinal.
    pub fn of_gpu(&self, index: usize, gpu: Option<u32>) -> Option<Rank> {
        self.units.get(&Unit { process: index, gpu }).copied()
    }

    /// The rank that a device's lanes are shown under.
    pub fn of_device(&self, index: usize, process: &Process, device: u32) -> Rank {
        self.owner(index, process, device).unwrap_or_else(|| self.of_process(index))
    }

    #[inline]
    pub fn peer(&self, comm: CommId, rank: CommRank) -> Peer {
        self.members.get(&(comm, rank)).map_or(Peer::Absent(rank), |&rank| Peer::Global(rank))
    }

    /// What a communicator's lanes call it.
    pub fn comm_name(&self, comm: CommId) -> String {
        match self.comm_numbers.get(&comm) {
            Some(number) => format!("comm{number}"),
            None => format!("comm {comm}"),
        }
    }

    /// The gaps among the launcher's ranks. A process writes no file until it makes a communicator or records a span.
    /// If a communicator was made with a rank that has no file, then files were lost, and gaps say nothing.
    pub fn silent(&self, processes: &[Process]) -> BTreeSet<Rank> {
        let given = BTreeSet::from_iter(processes.iter().filter_map(|process| process.info.rank));
        let sizes = FxHashMap::from_iter(
            processes.iter().flat_map(|each| each.comms.values()).map(|comm| (comm.id, comm.size)),
        );
        let is_complete = sizes.values().map(|&size| size as usize).sum::<usize>() <= self.members.len();
        let by_ranks = given.last().map_or(0, |highest| highest.saturating_add(1));
        let job_size = processes.iter().map(|process| process.largest_joined).fold(by_ranks, u32::max);
        // If most ranks have no file, this is a part of the job's files.
        if !self.from_launcher || !is_complete || job_size as usize > 2 * given.len() {
            return BTreeSet::new();
        }
        (0..job_size).filter(|rank| !given.contains(rank)).map(Rank).collect()
    }

    pub fn describe(&self, processes: &[Process]) -> BTreeMap<Rank, RankInfo> {
        let mut infos = BTreeMap::new();
        for (unit, &rank) in &self.units {
            let process = &processes[unit.process];
            let info = infos.entry(rank).or_insert_with(|| RankInfo {
                host: Some(process.info.host.clone()),
                clock: Some(format!("{} {}", process.info.host, process.info.clock)),
                ..RankInfo::default()
            });
            info.tags.extend(process.tags.clone());
            // A rank's helpers, such as data loaders, don't show whether the rank is alive.
            let is_first_launched = info.pid.is_none() && self.from_launcher && process.info.rank == Some(rank.0);
            if !process.comms.is_empty() || is_first_launched {
                info.last_alive = (!process.was_paused()).then(|| process.time(process.last_alive()));
                info.exited = process.exited;
            }
            if !process.comms.is_empty() || info.pid.is_none() {
                info.pid = Some(process.info.pid);
            }
            if info.device.is_none()
                && let Some(device) = process.devices.values().find(|device| ordinal(device) == unit.gpu)
            {
                describe_device(info, device);
            }
        }
        infos
    }
}

fn describe_device(info: &mut RankInfo, device: &Device) {
    info.has_gpu = device.backend != Backend::Host;
    info.is_emulated = !info.has_gpu || device.name.contains(VIRTUAL_GPU);
    info.device = Some(match ordinal(device) {
        Some(ordinal) => format!("GPU {ordinal}: {}", device.name),
        None => "CPU threads, no GPU".to_owned(),
    });
}
