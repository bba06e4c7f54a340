//! The tables that have a row for each operation.

use super::figures::{micros, rounded};
use super::operations::Measured;
use super::steps::StepFinder;
use super::table::table;
use crate::model::{Entry, Job, Rank, Time};
use rayon::prelude::*;

table! {
    /// Each row is one collective, summarised over its ranks.
    #[table(key = "collectives", title = "Each collective")]
    pub struct CollectiveRow {
        /// The communicator.
        pub comm: String,
        /// The collective's sequence number on its communicator.
        pub seq: u64,
        /// The kind of operation, such as `all_reduce`.
        pub op: &'static str,
        /// The operation's size, as nccl-tests defines it.
        pub bytes: Option<u64>,
        /// The data type.
        pub dtype: Option<&'static str>,
        /// The algorithm that the library chose.
        pub algorithm: Option<&'static str>,
        /// The protocol that the library chose.
        pub protocol: Option<&'static str>,
        /// The number of ranks that recorded the collective.
        pub ranks_seen: usize,
        /// The shortest duration among the ranks. That is normally the last rank's, so it leaves out the wait for that
        /// rank.
        pub latency_us: Option<f64>,
        /// The time from the first rank's start to the last rank's start.
        pub start_skew_us: Option<f64>,
        /// The rank that started last.
        pub last_rank: Option<Rank>,
        /// The algorithm bandwidth: the size divided by the latency. Null if the collective was launched together with
        /// other operations.
        pub algbw_gbps: Option<f64>,
        /// The bus bandwidth, as nccl-tests defines it. Null if the collective was launched together with other
        /// operations.
        pub busbw_gbps: Option<f64>,
        /// The latency's error bound, if it was polled.
        pub error_us: Option<f64>,
        /// When the first rank started on the GPU or, without GPU times, made its call. It is counted from the start of
        /// the input, like a timeline's `ts`. For a polled time, it is the earliest possible start. Null if the input
        /// has no timestamps that can be compared.
        pub start_us: Option<f64>,
        /// The training step in which the collective was called. Null if that is unknown, as for the replay of a graph,
        /// or if no majority of the ranks that know their step agree on it.
        pub step: Option<u64>,
    }
}

table! {
    /// Each row is a send together with its receive.
    #[table(key = "transfers", title = "Each send and its receive")]
    pub struct TransferRow {
        /// The communicator.
        pub comm: String,
        /// The transfer's sequence number between these two ranks.
        pub seq: u64,
        /// The sending rank.
        pub from: Option<Rank>,
        /// The receiving rank.
        pub to: Option<Rank>,
        /// The transfer's size.
        pub bytes: Option<u64>,
        /// How many of the two ranks recorded the transfer.
        pub ranks_seen: usize,
        /// The time from when both ranks had started until the receive ended.
        pub latency_us: Option<f64>,
        /// The time from the first rank's start to the other rank's start.
        pub start_skew_us: Option<f64>,
        /// The rank that started last.
        pub last_rank: Option<Rank>,
        /// The size divided by the latency. Null if the transfer was launched together with other operations.
        pub algbw_gbps: Option<f64>,
        /// The latency's error bound, if it was polled.
        pub error_us: Option<f64>,
    }
}

/// `origin` is that of the whole job, of which `job` may be a part.
pub fn rows(job: &Job, operations: &[Measured], origin: Time) -> Vec<CollectiveRow> {
    let steps = StepFinder::new(job);
    let collectives = operations.par_iter().filter(|operation| !operation.op.is_p2p());
    collectives.map(|collective| collective_row(job, collective, origin, &steps)).collect()
}

fn collective_row(job: &Job, collective: &Measured, origin: Time, steps: &StepFinder) -> CollectiveRow {
    let bandwidths = collective.bandwidths(collective.precise_latency());
    let arrivals = collective.known_arrivals();
    CollectiveRow {
        comm: job.comm(collective.series().comm).name.clone(),
        seq: collective.instance.seq,
        op: collective.name(),
        bytes: collective.bytes,
        dtype: collective.datatype,
        algorithm: collective.algorithm,
        protocol: collective.protocol,
        ranks_seen: collective.entries.len(),
        latency_us: collective.latency.map(micros),
        start_skew_us: arrivals.map(|arrivals| micros(arrivals.skew())),
        last_rank: arrivals.map(|arrivals| arrivals.last_rank),
        algbw_gbps: bandwidths.algorithm.and_then(rounded),
        busbw_gbps: bandwidths.bus.and_then(rounded),
        error_us: (collective.error > 0).then(|| micros(collective.error)),
        start_us: first_start(job, collective.entries).map(|start| micros((start - origin).max(0))),
        step: steps.step_of(collective.entries),
    }
}

/// A polled start is the earliest possible one, which is where a timeline draws it.
fn first_start(job: &Job, entries: &[Entry]) -> Option<Time> {
    let comparable = entries.iter().filter(|entry| job.ranks[&entry.rank].info.clock.is_some());
    let on_gpu = comparable.clone().filter_map(Entry::earliest_start).min();
    on_gpu.or_else(|| comparable.filter_map(|entry| Some(entry.call?.start)).min())
}

pub fn transfer_rows(job: &Job, operations: &[Measured]) -> Vec<TransferRow> {
    let transfers = operations.par_iter().filter(|operation| operation.op.is_p2p());
    transfers.map(|transfer| transfer_row(job, transfer)).collect()
}

fn transfer_row(job: &Job, transfer: &Measured) -> TransferRow {
    let arrivals = transfer.known_arrivals();
    TransferRow {
        comm: job.comm(transfer.series().comm).name.clone(),
        seq: transfer.instance.seq,
        from: transfer.sender(),
        to: transfer.receiver(),
        bytes: transfer.bytes,
        ranks_seen: transfer.entries.len(),
        latency_us: transfer.latency.map(micros),
        start_skew_us: arrivals.map(|arrivals| micros(arrivals.skew())),
        last_rank: arrivals.map(|arrivals| arrivals.last_rank),
        algbw_gbps: transfer.bandwidths(transfer.precise_latency()).algorithm.and_then(rounded),
        error_us: (transfer.error > 0).then(|| micros(transfer.error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::synthetic::{MS, SyntheticJob};
    use crate::analysis::{Rules, operations};
    use crate::model::{Interval, Step};

    fn interval(start_ms: i64, end_ms: i64) -> Interval {
        Interval::new(Time(start_ms * MS), Time(end_ms * MS))
    }

    /// The ranks call one collective at these times. Their hosts run ahead of their GPUs.
    fn called_at(calls_ms: [i64; 3]) -> Job {
        let mut synthetic = SyntheticJob::new(3);
        let comm = synthetic.comm(&[0, 1, 2]);
        for (entry, call) in synthetic.all_reduce(comm, &[52, 50, 51]).iter_mut().zip(calls_ms) {
            entry.call = Some(interval(call, call + 1));
        }
        for data in synthetic.job.ranks.values_mut() {
            data.steps = vec![
                Step { number: 8, on_host: interval(20, 30), interval: interval(56, 60) },
                Step { number: 7, on_host: interval(10, 20), interval: interval(18, 56) },
            ];
        }
        synthetic.finish(60)
    }

    fn row(job: &Job) -> CollectiveRow {
        rows(job, &operations::measure(job, 0, &Rules::default()), Time(MS)).remove(0)
    }

    #[test]
    fn the_step_is_that_of_most_of_the_calls_that_have_one() {
        assert_eq!(row(&called_at([19, 20, 21])).step, Some(8));
        assert_eq!(row(&called_at([5, 15, 35])).step, Some(7));
        assert_eq!(row(&called_at([5, 15, 25])).step, None);
    }

    #[test]
    fn the_start_is_the_first_on_a_gpu_or_else_the_first_call() {
        let mut job = called_at([19, 20, 21]);
        assert_eq!(row(&job).start_us, Some(49_000.0));
        for entry in &mut job.entries {
            entry.gpu = None;
        }
        assert_eq!(row(&job).start_us, Some(18_000.0));
        for data in job.ranks.values_mut() {
            data.info.clock = None;
        }
        assert_eq!(row(&job).start_us, None);
    }
}
