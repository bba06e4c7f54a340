//! Leaves out the further records of a process that several files have.

use super::process::{DeviceNumber, Fingerprint, ProfiledProcess, WorkType};
use crate::input::ranks::rank_in_path;
use crate::input::warnings::Warnings;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// Of two records with as much detail, the earlier of `processes` stays.
pub fn remove(processes: Vec<ProfiledProcess>, warnings: &mut Warnings) -> Vec<ProfiledProcess> {
    without_later_windows(without_other_formats(processes), warnings)
}

/// A process may have been written in several formats, or exported twice.
fn without_other_formats(mut processes: Vec<ProfiledProcess>) -> Vec<ProfiledProcess> {
    processes.sort_by_cached_key(|process| Reverse((process.calls_with_sizes(), process.library_calls.len())));
    let mut kept: Vec<ProfiledProcess> = Vec::new();
    let mut by_fingerprint: FxHashMap<Fingerprint, Vec<usize>> = FxHashMap::default();
    for process in processes {
        let alike = by_fingerprint.entry(process.fingerprint()).or_default();
        if !alike.iter().any(|&index| may_be_same(&kept[index], &process)) {
            alike.push(kept.len());
            kept.push(process);
        }
    }
    kept
}

fn may_be_same(a: &ProfiledProcess, b: &ProfiledProcess) -> bool {
    a.path != b.path
        && agree(a.pid, b.pid)
        && agree(a.host.as_ref(), b.host.as_ref())
        && agree(a.launch.rank, b.launch.rank)
        && agree(rank_in_path(&a.path), rank_in_path(&b.path))
}

/// Whether two values are equal, as far as they are known.
fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
    a.zip(b).is_none_or(|(a, b)| a == b)
}

fn first_device(process: &ProfiledProcess) -> Option<DeviceNumber> {
    process.work.iter().filter(|work| work.work_type == WorkType::Kernel).map(|work| work.device).min()
}

/// A process that was profiled several times has a file for each window, and must not count as several ranks.
fn without_later_windows(mut processes: Vec<ProfiledProcess>, warnings: &mut Warnings) -> Vec<ProfiledProcess> {
    processes.sort_by_key(|process| process.extent);
    let mut kept: Vec<ProfiledProcess> = Vec::new();
    let mut firsts = FxHashMap::default();
    for process in processes {
        let identity = (process.host.clone(), process.pid, process.launch.rank, first_device(&process));
        let first = kept.get(*firsts.entry(identity).or_insert(kept.len()));
        match first.filter(|first| is_later_window(first, &process)) {
            Some(first) => warnings.add(format!(
                "{}: left out, since it is a later window of the process in {}. To read it, name only that window's files",
                process.path.display(),
                first.path.display()
            )),
            None => kept.push(process),
        }
    }
    kept
}

/// Containers may give two processes the same host name and pid, but then those run at the same time.
fn is_later_window(first: &ProfiledProcess, other: &ProfiledProcess) -> bool {
    let are_apart = first.extent.zip(other.extent).is_some_and(|(first, other)| first.end <= other.start);
    are_apart && first.host.is_some() && first.pid.is_some()
}
