//! Builds small jobs for the analyses' tests.

use crate::model::{
    Comm, CommIndex, CommInfo, Entry, Instance, Interval, Job, Kind, Nanos, Rank, RankData, RankInfo, Series, Shows,
    State, Time, op,
};

pub const MS: Nanos = 1_000_000;

/// A job on one host, whose ranks call all_reduce on communicators that show all that a capture does.
#[derive(Default)]
pub struct SyntheticJob {
    pub job: Job,
    /// For each communicator, the entries of each of its operations.
    operations: Vec<Vec<Vec<Entry>>>,
}

impl SyntheticJob {
    pub fn new(ranks: u32) -> SyntheticJob {
        let mut synthetic = SyntheticJob::default();
        for rank in (0..ranks).map(Rank) {
            let info = RankInfo { clock: Some("host".to_owned()), ..RankInfo::default() };
            synthetic.job.ranks.insert(rank, RankData { info, ..RankData::default() });
        }
        synthetic
    }

    pub fn comm(&mut self, members: &[u32]) -> CommIndex {
        let index = CommIndex(self.job.comms.len());
        let info = CommInfo {
            name: index.0.to_string(),
            size: Some(members.len() as u32),
            members: members.iter().copied().map(Rank).collect(),
            ..CommInfo::default()
        };
        let members_in_input = info.members.iter().filter(|rank| self.job.ranks.contains_key(rank)).count();
        let shows = Shows { every_operation: true, pending_operations: true, lifetimes: true, ..Shows::LEAST };
        self.job.comms.push(Comm { info, shows, members_in_input });
        self.operations.push(Vec::new());
        index
    }

    /// The members start at these milliseconds, and all end a millisecond after the last has come.
    pub fn all_reduce(&mut self, comm: CommIndex, starts_ms: &[i64]) -> &mut [Entry] {
        let end = Time((starts_ms.iter().max().unwrap() + 1) * MS);
        let members = self.job.comm(comm).members.iter();
        let parts = members.zip(starts_ms).map(|(&rank, start)| (rank, Interval::new(Time(start * MS), end))).collect();
        self.add(comm, parts, State::Done)
    }

    /// Only these ranks come to an operation, and they are still in it when the input ends.
    pub fn pending(&mut self, comm: CommIndex, ranks: &[u32], from_ms: i64, until_ms: i64) -> &mut [Entry] {
        let gpu = Interval::new(Time(from_ms * MS), Time(until_ms * MS));
        self.add(comm, ranks.iter().map(|&rank| (Rank(rank), gpu)).collect(), State::Pending)
    }

    fn add(&mut self, comm: CommIndex, parts: Vec<(Rank, Interval)>, state: State) -> &mut [Entry] {
        let series = Series { comm, ..Series::default() };
        let kind = Kind { series, op: op::ALL_REDUCE, bytes: Some(1024), ..Kind::default() };
        let operations = &mut self.operations[comm.0];
        let seq = Some(operations.len() as u64);
        let mut entries = Vec::new();
        for (rank, gpu) in parts {
            entries.push(Entry { state, gpu: Some(gpu), ..Entry::new(rank, seq, kind.clone()) });
        }
        operations.push(entries);
        operations.last_mut().unwrap()
    }

    /// Every rank's record goes on until `end_ms`.
    pub fn finish(self, end_ms: i64) -> Job {
        let mut job = self.job;
        for data in job.ranks.values_mut() {
            data.info.last_alive = Some(Time(end_ms * MS));
        }
        for entries in self.operations.into_iter().flatten() {
            let place = job.entries.len()..job.entries.len() + entries.len();
            job.instances.push(Instance { series: entries[0].series, seq: entries[0].seq.unwrap(), entries: place });
            job.entries.extend(entries);
        }
        job
    }
}
