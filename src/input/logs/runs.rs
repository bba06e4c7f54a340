//! Tells apart the runs in the logs. Processes that share a communicator are of one run, and a GPU serves one at a time.

use super::comms::{LoggedComms, Member};
use super::process::LoggedProcess;
use rustc_hash::FxHashSet;
use std::path::Path;

/// A GPU as far as a log tells it from the others of its host.
#[derive(PartialEq, Eq, Hash)]
enum GpuName {
    BusId(u64),
    Number(u32),
}

/// The processes of a run, or those that are known to be of one.
#[derive(Default)]
struct Cluster<'a> {
    processes: Vec<usize>,
    hosts: FxHashSet<&'a str>,
    gpus: FxHashSet<(&'a str, GpuName)>,
    widest_comm: u32,
}

impl<'a> Cluster<'a> {
    fn new(all: &'a [LoggedProcess], processes: Vec<usize>, numbers_tell: bool) -> Cluster<'a> {
        let mut cluster = Cluster::default();
        for process in processes.iter().map(|&index| &all[index]) {
            cluster.hosts.insert(&process.host);
            for membership in &process.memberships {
                cluster.widest_comm = cluster.widest_comm.max(membership.size);
                let by_number = numbers_tell.then_some(GpuName::Number(membership.device));
                let name = membership.init.map(|init| GpuName::BusId(init.bus_id)).or(by_number);
                cluster.gpus.extend(name.map(|name| (process.host.as_str(), name)));
            }
        }
        Cluster { processes, ..cluster }
    }

    fn absorb(&mut self, other: Cluster<'a>) {
        self.processes.extend(other.processes);
        self.hosts.extend(other.hosts);
        self.gpus.extend(other.gpus);
        self.widest_comm = self.widest_comm.max(other.widest_comm);
    }

    /// Whether the lines of one of its processes are mixed with those of `other`.
    fn interleaves(&self, all: &[LoggedProcess], other: &LoggedProcess) -> bool {
        let mut own = self.processes.iter().rev().map(|&index| &all[index]);
        own.any(|own| own.first_line < other.last_line && other.first_line < own.last_line)
    }

    fn has_room_for(&self, other: &Cluster) -> bool {
        self.processes.len() < self.widest_comm.max(other.widest_comm) as usize && self.gpus.is_disjoint(&other.gpus)
    }
}

/// The processes of each run, in order. The runs are in order of their first lines. `names` are those of the files.
pub fn split(all: &[LoggedProcess], comms: &LoggedComms, names: &[String]) -> Vec<Vec<usize>> {
    // With one visible device for each process, all call theirs 0.
    let numbers_tell = all.iter().flat_map(|process| &process.memberships).any(|membership| membership.device > 0);
    let mut runs: Vec<Cluster> = Vec::new();
    let mut is_placed = vec![false; all.len()];
    let folders = folders_of_own_files(all, names);

    for processes in connected_groups(all, comms) {
        for &index in &processes {
            is_placed[index] = true;
        }
        let first = &all[processes[0]];
        let folder = folders[processes[0]];
        let group = Cluster::new(all, processes, numbers_tell);
        // A job need not have a communicator that ties all its groups together.
        let run = runs.iter().rposition(|run| {
            let is_beside = folder.is_some() && folder == folders[run.processes[0]];
            run.gpus.is_disjoint(&group.gpus)
                && ((is_beside && !run.hosts.is_disjoint(&group.hosts)) || run.interleaves(all, first))
        });
        join_or_add(&mut runs, run, group);
    }

    for index in (0..all.len()).filter(|&index| !is_placed[index] && !all[index].memberships.is_empty()) {
        let single = Cluster::new(all, vec![index], numbers_tell);
        let run = runs.iter().rposition(|run| run.interleaves(all, &all[index]));
        let run = run.or_else(|| runs.iter().position(|run| run.has_room_for(&single)));
        join_or_add(&mut runs, run, single);
    }

    runs.sort_by_key(|run| run.processes.iter().min().copied());
    for index in (0..all.len()).filter(|&index| all[index].memberships.is_empty() && !all[index].warnings.is_empty()) {
        let run = runs.iter().rposition(|run| run.interleaves(all, &all[index]));
        let run =
            run.or_else(|| runs.iter().rposition(|run| run.processes[0] < index)).or((!runs.is_empty()).then_some(0));
        join_or_add(&mut runs, run, Cluster::new(all, vec![index], numbers_tell));
    }

    let mut runs = Vec::from_iter(runs.into_iter().map(|run| run.processes));
    for run in &mut runs {
        run.sort_unstable();
    }
    runs
}

/// For each process that has a file to itself, as with `NCCL_DEBUG_FILE`, that file's folder. Such files can't show which
/// processes ran at the same time.
fn folders_of_own_files<'a>(all: &[LoggedProcess], names: &'a [String]) -> Vec<Option<&'a Path>> {
    let mut counts = vec![0; names.len()];
    for process in all {
        counts[process.file] += 1;
    }
    all.iter().map(|process| Path::new(&names[process.file]).parent().filter(|_| counts[process.file] == 1)).collect()
}

fn join_or_add<'a>(runs: &mut Vec<Cluster<'a>>, run: Option<usize>, cluster: Cluster<'a>) {
    match run {
        Some(run) => runs[run].absorb(cluster),
        None => runs.push(cluster),
    }
}

/// The sets of processes that communicators tie together, each with its earliest process first.
fn connected_groups(all: &[LoggedProcess], comms: &LoggedComms) -> Vec<Vec<usize>> {
    let mut is_process_seen = vec![false; all.len()];
    let mut is_comm_seen = vec![false; comms.all.len()];
    let mut groups = Vec::new();
    for first in 0..all.len() {
        let mut group = Vec::new();
        let mut waiting = vec![first];
        while let Some(process) = waiting.pop() {
            if std::mem::replace(&mut is_process_seen[process], true) {
                continue;
            }
            let own = (0..all[process].memberships.len()).map(|membership| Member { process, membership });
            let own_comms = Vec::from_iter(own.filter_map(|member| comms.by_member.get(&member).copied()));
            if !own_comms.is_empty() {
                group.push(process);
            }
            for comm in own_comms {
                if !std::mem::replace(&mut is_comm_seen[comm], true) {
                    waiting.extend(comms.all[comm].members.iter().map(|member| member.process));
                }
            }
        }
        if !group.is_empty() {
            groups.push(group);
        }
    }
    groups
}
