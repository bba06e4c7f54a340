//! Makes a job again from the rows of the Parquet export.

use crate::assemble::match_entries;
use crate::export::parquet::rows::{CommInfoRow, OperationRow, RankInfoRow, ending_of, state_of};
use crate::model::{
    Comm, CommIndex, CommInfo, Entry, Interval, Job, Kind, LocalTime, Nanos, Pair, PollErrors, Rank, RankInfo, Series,
    Shows, StreamId, ThreadId, intern, op,
};
use anyhow::{Context, Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;
use std::sync::Arc;

/// All that is known of a job beside its operations. Every stage gets the same, so that they number the communicators
/// and the clocks alike.
#[derive(Deserialize)]
pub struct Outline {
    ranks: Vec<RankInfoRow>,
    /// One for each communicator, with the members of all hosts.
    communicators: Vec<CommInfoRow>,
}

impl Outline {
    pub fn into_job(self) -> Job<LocalTime> {
        let input_start = self.ranks.iter().filter_map(|row| row.input_start_ns).min().map(LocalTime);
        let mut job = Job { input_start, ..Job::default() };
        for row in self.ranks {
            let data = job.ranks.entry(row.rank).or_default();
            data.info = rank_info(row);
        }
        job.comms = self.communicators.into_iter().map(|row| comm(&job, row)).collect();
        job
    }
}

fn rank_info(row: RankInfoRow) -> RankInfo {
    RankInfo {
        host: row.host,
        device: row.device,
        is_emulated: row.emulated != 0,
        clock: row.clock,
        gpu_error: row.gpu_error_ns,
        aborted: row.aborted != 0,
        first_span: row.first_span_ns.map(LocalTime),
        last_alive: row.last_alive_ns.map(LocalTime),
        exited: row.exited == Some(1),
        tags: row.tags.and_then(|tags| serde_json::from_str(&tags).ok()).unwrap_or_default(),
        ..RankInfo::default()
    }
}

fn comm(job: &Job<LocalTime>, row: CommInfoRow) -> Comm {
    let info = CommInfo {
        name: row.comm,
        role: row.role,
        size: row.comm_size,
        members: row.members.0.into_iter().map(Rank).collect(),
        is_mixed: row.mixed != 0,
        ..CommInfo::default()
    };
    Comm {
        members_in_input: info.members.iter().filter(|rank| job.ranks.contains_key(rank)).count(),
        shows: Shows {
            lifetimes: row.from_start != 0,
            mesh_axes: row.mesh_axis == Some(1),
            instant_calls: row.instant_calls == Some(1),
            ..Shows::LEAST
        },
        info,
    }
}

/// Lets entries share their kinds.
#[derive(Default)]
pub struct Kinds(FxHashSet<Arc<Kind>>);

impl Kinds {
    pub fn share(&mut self, kind: Kind) -> Arc<Kind> {
        if let Some(known) = self.0.get(&kind) {
            return known.clone();
        }
        let new = Arc::new(kind);
        self.0.insert(new.clone());
        new
    }
}

/// Adds the rows to a job that has only its outline, and matches them.
pub fn with_operations(
    mut job: Job<LocalTime>,
    rows: impl Iterator<Item = Result<OperationRow>>,
) -> Result<Job<LocalTime>> {
    let comms = job.comms.iter().enumerate().map(|(index, comm)| (comm.name.as_str(), CommIndex(index)));
    let comms = FxHashMap::from_iter(comms);
    let mut kinds = Kinds::default();
    for row in rows {
        let row = row?;
        let lacks = |table| format!("the table {table} lacks the file of rank {}: export its host again", row.rank);
        ensure!(job.ranks.contains_key(&row.rank), lacks("ranks"));
        let comm = *comms.get(row.comm.as_str()).with_context(|| lacks("communicators"))?;
        job.entries.push(entry(&row, kinds.share(kind(&row, comm)))?);
    }
    job.instances = match_entries(&mut job.entries);
    Ok(job)
}

fn kind(row: &OperationRow, comm: CommIndex) -> Kind {
    let pair = row.sender.zip(row.receiver).map(|(sender, receiver)| Pair { sender, receiver });
    Kind {
        series: Series { comm, pair, op: row.seq_counts.as_deref().map(op::named) },
        op: op::named(&row.op),
        bytes: row.bytes,
        datatype: row.dtype.as_deref().map(intern),
        algorithm: row.algorithm.as_deref().map(intern),
        protocol: row.protocol.as_deref().map(intern),
        peer: row.peer,
        within: row.within.as_deref().map(intern),
        duration: row.duration_ns,
        work_bytes: row.work_bytes,
        hides_routing: row.hides_routing == Some(1),
        ..Kind::default()
    }
}

fn entry(row: &OperationRow, kind: Arc<Kind>) -> Result<Entry<LocalTime>> {
    Ok(Entry {
        rank: row.rank,
        seq: (row.seq_is_inferred == 0).then_some(row.seq),
        state: state_of(&row.state).with_context(|| format!("an operation has the unknown state {:?}", row.state))?,
        call: interval(row.call_start_ns, row.call_end_ns),
        gpu: interval(row.start_ns, row.end_ns),
        errors: PollErrors { start_us: row.start_error_us.unwrap_or(0), end_us: row.end_error_us.unwrap_or(0) },
        ending: ending_of(row.ending),
        shared: row.shared != 0,
        stream: row.stream.map(StreamId::new),
        thread: row.thread.map(ThreadId::new),
        kind,
    })
}

pub fn interval(start: Option<Nanos>, end: Option<Nanos>) -> Option<Interval<LocalTime>> {
    Some(Interval::new(LocalTime(start?), LocalTime(end?)))
}
