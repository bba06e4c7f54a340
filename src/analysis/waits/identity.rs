//! Finds an operation that was recorded in detail among the job's communicators and steps.

use crate::analysis::diagnosis::Identity;
use crate::analysis::steps::StepFinder;
use crate::model::{CommId, CommIndex, DetailedOperation, Job, Series};
use rustc_hash::FxHashMap;

pub struct Identities<'a> {
    job: &'a Job,
    comms: FxHashMap<&'a str, CommIndex>,
    steps: StepFinder,
}

impl<'a> Identities<'a> {
    pub fn new(job: &'a Job) -> Identities<'a> {
        let comms = job.comms.iter().enumerate().rev().map(|(index, comm)| (comm.name.as_str(), CommIndex(index)));
        Identities { job, comms: comms.collect(), steps: StepFinder::new(job) }
    }

    /// Whether a user's word for a communicator means this one: its id, the name of its lanes, or its role.
    pub fn is_called(&self, id: CommId, word: &str) -> bool {
        let name = id.to_string();
        let comm = self.comms.get(name.as_str()).map(|&index| self.job.comm(index));
        name == word
            || comm.is_some_and(|comm| [&comm.lane_name, &comm.role].iter().any(|it| it.as_deref() == Some(word)))
    }

    pub fn of(&self, operation: &DetailedOperation) -> Identity {
        let key = operation.key;
        let comm = key.counter.comm.to_string();
        let is_collective = key.counter.pair.is_none();
        let instance = self.comms.get(comm.as_str()).and_then(|&comm| {
            let wanted = (Series { comm, pair: key.counter.pair, op: None }, key.seq);
            self.job.instances.binary_search_by_key(&wanted, |instance| (instance.series, instance.seq)).ok()
        });
        Identity {
            comm,
            seq: key.seq,
            name: if is_collective { operation.tracks[0].op.name() } else { "send_recv" },
            is_collective,
            step: instance.and_then(|index| self.steps.step_of(self.job.entries_of(&self.job.instances[index]))),
        }
    }
}
