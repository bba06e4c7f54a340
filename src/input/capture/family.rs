//! Finds the processes that only help another one, such as data-loader workers and the children of `multiprocessing`.

use super::process::Process;
use cclscope_capture::{Backend, Relative};
use rustc_hash::FxHashMap;

/// Tells a process from all others, also from those that had its pid before.
#[derive(PartialEq, Eq, Hash)]
struct ProcessKey<'a> {
    host: &'a str,
    clock: &'a str,
    pid: u32,
    started_tick: u64,
}

fn key<'a>(process: &'a Process, relative: &Relative) -> ProcessKey<'a> {
    ProcessKey {
        host: &process.info.host,
        clock: &process.info.clock,
        pid: relative.pid,
        started_tick: relative.started_tick,
    }
}

/// Whether a descendant that has no communicator is only a part of what its ancestor does.
fn helps(descendant: &Process, ancestor: &Process) -> bool {
    if descendant.info.attempt != ancestor.info.attempt {
        return false;
    }
    let has_gpu = descendant.devices.values().any(|device| device.backend != Backend::Host);
    let has_other_rank = descendant.info.rank.is_some_and(|rank| Some(rank) != ancestor.info.rank);
    // An ancestor without communicators may be a launcher, whose children are the ranks.
    !ancestor.comms.is_empty() || !(has_gpu || has_other_rank)
}

/// The process that a worker is a forked copy of, if nothing says that the worker is a rank.
fn forked_from(process: &Process) -> Option<ProcessKey<'_>> {
    let lineage = &process.info.lineage;
    let is_worker = lineage.first()?.forked && process.info.rank.is_none() && process.devices.is_empty();
    let original = lineage.iter().find(|relative| !relative.forked)?;
    is_worker.then(|| key(process, original))
}

/// For each process, the index of the one that heads its family: the process that it helps, or else itself.
pub fn heads(processes: &[Process]) -> Vec<usize> {
    let mut heads = Vec::from_iter(0..processes.len());
    // In order of their start, ancestors come before their descendants.
    let mut order = heads.clone();
    order.sort_by_key(|&index| processes[index].info.lineage.first().map(|own| (own.started_tick, own.pid)));
    let mut recorded: FxHashMap<ProcessKey, usize> = FxHashMap::default();
    // The workers of a process that has recorded nothing are headed by the first of them.
    let mut first_workers: FxHashMap<ProcessKey, usize> = FxHashMap::default();
    for index in order {
        let process = &processes[index];
        let Some((own, ancestors)) = process.info.lineage.split_first() else { continue };
        if process.comms.is_empty() {
            let nearest = ancestors.iter().find_map(|ancestor| recorded.get(&key(process, ancestor)));
            let candidate = match nearest {
                Some(&ancestor) => Some(heads[ancestor]),
                None => forked_from(process).map(|original| *first_workers.entry(original).or_insert(index)),
            };
            heads[index] = candidate.filter(|&head| helps(process, &processes[head])).unwrap_or(index);
        }
        recorded.insert(key(process, own), index);
    }
    heads
}
