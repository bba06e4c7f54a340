//! Gives each GPU of each process its global rank.

use super::family;
use super::process::Process;
use super::{Peer, Rank, RankInfo, Tags, Time};
use cclscope_capture::{Backend, CommId, CommRank, Device, HostNanos};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// A process's index, and the ordinal of its GPU. None: the host back end, or no device at all.
type Unit = (usize, Option<u32>);

pub struct Ranks {
    units: BTreeMap<Unit, Rank>,
    members: FxHashMap<(CommId, CommRank), Rank>,
    /// Communicators are numbered for people, in order of their first appearance.
    comm_numbers: HashMap<CommId, usize>,
    pub from_launcher: bool,
}

/// What runs on the host beside a GPU, as gloo does beside NCCL, counts as that GPU's.
fn gpu_of(process: &Process, device: u32) -> Option<u32> {
    let ordinal =
        |id| process.devices.get(&id).filter(|device| device.backend != Backend::Host).map(|device| device.ordinal);
    ordinal(device).or_else(|| {
        process.comms.values().map(|comm| comm.device).chain(process.devices.keys().copied()).find_map(ordinal)
    })
}

fn first_gpu(process: &Process) -> Option<u32> {
    process.devices.keys().find_map(|&device| gpu_of(process, device))
}

fn ranks_of(units: &BTreeMap<Unit, Rank>, index: usize) -> impl Iterator<Item = Rank> {
    units.range((index, None)..(index + 1, None)).map(|(_, &rank)| rank)
}

/// The launcher's ranks, if every process with communicators has one GPU for them and a rank of its own.
fn from_launcher(processes: &[Process]) -> Option<BTreeMap<Unit, Rank>> {
    let (mut units, mut taken) = (BTreeMap::new(), BTreeSet::new());
    for (index, process) in processes.iter().enumerate().filter(|(_, process)| !process.comms.is_empty()) {
        let gpus: BTreeSet<_> = process.comms.values().map(|comm| gpu_of(process, comm.device)).collect();
        let rank = process.info.rank.filter(|&rank| gpus.len() == 1 && taken.insert(rank))?;
        units.extend(gpus.into_iter().map(|gpu| ((index, gpu), Rank(rank))));
    }
    Some(units)
}

/// The ranks in the largest communicator. The others' members follow, as far as they are new.
fn from_membership(processes: &[Process], comm_numbers: &HashMap<CommId, usize>) -> BTreeMap<Unit, Rank> {
    let mut members = Vec::new();
    for (index, process) in processes.iter().enumerate() {
        let member = |comm: &cclscope_capture::Comm| {
            (Reverse(comm.size), comm_numbers[&comm.id], comm.rank, (index, gpu_of(process, comm.device)))
        };
        members.extend(process.comms.values().map(member));
    }
    members.sort();
    let mut units = BTreeMap::new();
    let Some(&(Reverse(mut next), largest, ..)) = members.first() else { return units };
    for (_, comm, rank, unit) in members {
        units.entry(unit).or_insert_with(|| {
            next = next.saturating_add(u32::from(comm != largest));
            Rank(if comm == largest { rank.0 } else { next - 1 })
        });
    }
    units
}

impl Ranks {
    pub fn new(processes: &[Process]) -> Ranks {
        let mut comm_numbers = HashMap::new();
        for comm in processes.iter().flat_map(|process| process.comms.values()) {
            let next = comm_numbers.len();
            comm_numbers.entry(comm.id).or_insert(next);
        }
        let launched = from_launcher(processes);
        let from_launcher = launched.is_some();
        let mut units = launched.unwrap_or_else(|| from_membership(processes, &comm_numbers));

        // A process without communicators joins the rank that its launcher gave it, or gets a new one. A helper joins
        // the rank of the process that it helps.
        let heads = family::heads(processes);
        let (alone, helpers): (Vec<usize>, Vec<usize>) = (0..processes.len())
            .filter(|&index| processes[index].comms.is_empty())
            .partition(|&index| heads[index] == index);
        let given = |index: usize| processes[index].info.rank.filter(|_| from_launcher);
        let taken = units.values().map(|rank| rank.0).chain(alone.iter().filter_map(|&index| given(index)));
        let mut next = taken.max().map_or(0, |last| last.saturating_add(1));
        for index in alone {
            let rank = given(index).unwrap_or_else(|| {
                next = next.saturating_add(1);
                next - 1
            });
            units.insert((index, first_gpu(&processes[index])), Rank(rank));
        }
        for index in helpers {
            let rank = ranks_of(&units, heads[index]).min().expect("every head has a unit");
            units.insert((index, first_gpu(&processes[index])), rank);
        }
        let mut ranks = Ranks { units, members: FxHashMap::default(), comm_numbers, from_launcher };
        for (index, process) in processes.iter().enumerate() {
            for comm in process.comms.values() {
                ranks.members.insert((comm.id, comm.rank), ranks.of_device(index, process, comm.device));
            }
        }
        ranks
    }

    pub fn all_of(&self, index: usize) -> impl Iterator<Item = Rank> {
        ranks_of(&self.units, index)
    }

    /// The rank that a process's threads are shown under: its lowest.
    pub fn of_process(&self, index: usize) -> Rank {
        self.all_of(index).min().expect("every process has a unit")
    }

    /// The rank whose GPU this is, if it is one's.
    pub fn owner(&self, index: usize, process: &Process, device: u32) -> Option<Rank> {
        self.units.get(&(index, gpu_of(process, device))).copied()
    }

    pub fn of_device(&self, index: usize, process: &Process, device: u32) -> Rank {
        self.owner(index, process, device).unwrap_or_else(|| self.of_process(index))
    }

    pub fn peer(&self, comm: CommId, rank: CommRank) -> Peer {
        self.members.get(&(comm, rank)).map_or(Peer::Absent(rank), |&rank| Peer::Global(rank))
    }

    /// How lanes call a communicator.
    pub fn comm_name(&self, comm: CommId) -> String {
        self.comm_numbers.get(&comm).map_or_else(|| format!("comm {comm}"), |number| format!("comm{number}"))
    }

    /// `time` is a host's on the timeline.
    pub fn describe(&self, processes: &[Process], time: impl Fn(&Process, HostNanos) -> Time) -> Vec<RankInfo> {
        let words = |device: &Device| match device.backend {
            Backend::Host => "CPU threads, no GPU".to_owned(),
            _ => format!("GPU {}: {}", device.ordinal, device.name),
        };
        let mut infos: BTreeMap<Rank, RankInfo> = BTreeMap::new();
        for (&(index, gpu), &rank) in &self.units {
            let process = &processes[index];
            let is_it = |device: &&Device| (device.backend != Backend::Host).then_some(device.ordinal) == gpu;
            let device = process.devices.values().find(is_it).map(words);
            let (host, clock) = (process.info.host.clone(), format!("{} {}", process.info.host, process.info.clock));
            let info = infos.entry(rank).or_insert(RankInfo {
                rank,
                host,
                device: None,
                clock,
                last_alive: None,
                exited: false,
                tags: Tags::new(),
            });
            info.tags.extend(process.tags.clone());
            // A rank's helpers, such as data loaders, say nothing about it.
            if !process.comms.is_empty() {
                info.last_alive = (!process.was_paused).then(|| time(process, process.last_alive()));
                info.exited = process.exited;
            }
            info.device = info.device.take().or(device);
        }
        infos.into_values().collect()
    }
}
