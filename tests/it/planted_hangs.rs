//! Seeded jobs with tensor, data and pipeline parallelism, run until a planted fault stops them, and read from their dumps.

use crate::dumps::{Dump, Launch};
use crate::harness::Job;
use crate::made_up::MadeUp;
use serde_json::json;

const STEPS: usize = 6;
const TENSOR_RANKS: u32 = 3;
const DATA_RANKS: u32 = 3;
/// A ring holds so many entries, which is three steps or more.
const RING_SIZE: usize = 44;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    StopsCalling,
    WritesNoDump,
    /// Its peers complete a collective with it, and it never learns of that.
    LosesGpu,
    PassesAnotherSize,
    SkipsCall,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Collective { name: &'static str, floats: u64 },
    Transfer { from: u32, to: u32 },
}

#[derive(Clone, Copy, PartialEq)]
struct Call {
    group: usize,
    action: Action,
}

/// Each rank's calls, which run in order on one stream.
struct Training {
    groups: Vec<Vec<u32>>,
    calls: Vec<Vec<Call>>,
}

impl Training {
    fn new(stages: u32) -> Training {
        let rank = |tensor, data, stage| tensor + TENSOR_RANKS * (data + DATA_RANKS * stage);
        let size = rank(0, 0, stages);
        let mut job = Training { groups: Vec::new(), calls: vec![Vec::new(); size as usize] };
        for _ in 0..STEPS {
            for data in 0..DATA_RANKS {
                let route = Vec::from_iter((0..stages).chain((0..stages).rev()));
                for (index, &stage) in route.iter().enumerate() {
                    let tensor_group = Vec::from_iter((0..TENSOR_RANKS).map(|tensor| rank(tensor, data, stage)));
                    job.add(&tensor_group, Action::Collective { name: "_all_gather_base", floats: 64 });
                    job.add(&tensor_group, Action::Collective { name: "_reduce_scatter_base", floats: 64 });
                    let Some(&next) = route.get(index + 1).filter(|&&next| next != stage) else { continue };
                    for tensor in 0..TENSOR_RANKS {
                        let pipeline = Vec::from_iter((0..stages).map(|stage| rank(tensor, data, stage)));
                        job.add(
                            &pipeline,
                            Action::Transfer { from: pipeline[stage as usize], to: pipeline[next as usize] },
                        );
                    }
                }
            }
            for first in (0..size).filter(|first| first % (TENSOR_RANKS * DATA_RANKS) < TENSOR_RANKS) {
                let data_group = Vec::from_iter((0..DATA_RANKS).map(|data| first + data * TENSOR_RANKS));
                job.add(&data_group, Action::Collective { name: "all_reduce", floats: 4096 });
            }
            job.add(&Vec::from_iter(0..size), Action::Collective { name: "all_reduce", floats: 1 });
        }
        job
    }

    fn add(&mut self, members: &[u32], action: Action) {
        let group = self.groups.iter().position(|known| known == members).unwrap_or(self.groups.len());
        if group == self.groups.len() {
            self.groups.push(members.to_vec());
        }
        let call = Call { group, action };
        for rank in self.participants(call) {
            self.calls[rank].push(call);
        }
    }

    fn participants(&self, call: Call) -> Vec<usize> {
        match call.action {
            Action::Collective { .. } => self.groups[call.group].iter().map(|&rank| rank as usize).collect(),
            Action::Transfer { from, to } => vec![from as usize, to as usize],
        }
    }

    /// How many calls each rank completes, if the GPU of `culprit` runs only `limit` of them.
    fn run(&self, culprit: usize, limit: usize) -> Vec<usize> {
        let mut completed = vec![0; self.calls.len()];
        loop {
            let next = |rank: usize| {
                self.calls[rank].get(completed[rank]).filter(|_| rank != culprit || completed[rank] < limit)
            };
            let is_ready = |call: &&Call| self.participants(**call).into_iter().all(|rank| next(rank) == Some(call));
            let Some(&ready) = (0..self.calls.len()).filter_map(next).find(is_ready) else { return completed };
            for rank in self.participants(ready) {
                completed[rank] += 1;
            }
        }
    }

    fn dump(&self, rank: usize, completed: usize, called: usize, has_batches: bool) -> Dump {
        let mut dump = Dump::new(&self.groups);
        for (index, call) in self.calls[rank].iter().enumerate().take(called) {
            let launch = if index < completed { Launch::Completed } else { Launch::Pending };
            let place = |member| self.groups[call.group].iter().position(|&known| known == member).unwrap();
            let name = match call.action {
                Action::Collective { name, floats } => {
                    dump.collective(call.group, name, floats, launch);
                    continue;
                }
                Action::Transfer { from, to } if from as usize == rank => {
                    format!("send {}->{}", place(from), place(to))
                }
                Action::Transfer { from, to } => format!("recv {}<-{}", place(to), place(from)),
            };
            if has_batches {
                dump.batch(call.group, "p2p_seq_id", &[&name], launch);
            } else {
                dump.transfer(call.group, &name, launch);
            }
        }
        dump
    }
}

/// Writes the dumps of a job with this fault, and returns the rank that has it.
fn plant(fault: Fault, seed: u64, folder: &Job) -> usize {
    let mut random = MadeUp::new(0, 1, seed);
    let mut below = |limit: usize| random.below(limit as i64) as usize;
    let mut job = Training::new(1 + below(3) as u32);
    let culprit = below(job.calls.len());
    let step = job.calls[culprit].len() / STEPS;
    let mut place = 4 * step + below(step);
    if [Fault::LosesGpu, Fault::PassesAnotherSize, Fault::SkipsCall].contains(&fault) {
        let is_collective = |call: &Call| matches!(call.action, Action::Collective { .. });
        place += job.calls[culprit][place..].iter().position(is_collective).unwrap();
    }
    match (fault, &mut job.calls[culprit][place].action) {
        (Fault::PassesAnotherSize, Action::Collective { floats, .. }) => *floats += 1,
        (Fault::SkipsCall, _) => _ = job.calls[culprit].remove(place),
        _ => {}
    }
    let limit = match fault {
        Fault::StopsCalling | Fault::WritesNoDump => place,
        Fault::LosesGpu => place + 1,
        _ => usize::MAX,
    };
    let mut completed = job.run(culprit, limit);
    completed[culprit] -= usize::from(fault == Fault::LosesGpu);
    let host_lead = 1 + below(5);
    let has_batches = below(2) == 0;
    for (rank, &done) in completed.iter().enumerate() {
        let called = if rank == culprit && fault == Fault::StopsCalling { done } else { done + host_lead };
        let mut dump = job.dump(rank, done, called, has_batches);
        match seed % 3 {
            0 => dump.wrap(RING_SIZE),
            // Only the earlier calls tell a rank that skipped one from those that it holds up.
            1 if fault != Fault::SkipsCall => dump.drop_completed(),
            _ => {}
        }
        if rank != culprit || fault != Fault::WritesNoDump {
            folder.put(&format!("_dump_{rank}"), dump.pickle());
        }
    }
    culprit
}

#[test]
fn the_planted_rank_is_the_only_one_stalled() {
    for fault in [
        Fault::None,
        Fault::StopsCalling,
        Fault::WritesNoDump,
        Fault::LosesGpu,
        Fault::PassesAnotherSize,
        Fault::SkipsCall,
    ] {
        for seed in 1..=9 {
            let folder = Job::new();
            let culprit = plant(fault, seed, &folder);
            let report = folder.report();
            let expected = if fault == Fault::None { json!([]) } else { json!([culprit]) };
            assert_eq!(report["stalled_ranks"], expected, "{fault:?}, seed {seed}: {:#}", report["findings"]);
            assert_eq!(report.rows("findings").is_empty(), fault == Fault::None, "{fault:?}, seed {seed}");
        }
    }
}
