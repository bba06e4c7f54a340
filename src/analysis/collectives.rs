//! The tables that have a row for each operation.

use super::figures::{micros, rounded};
use super::operations::Measured;
use super::table::table;
use crate::model::{Job, Rank};

table! {
    /// A row is one collective, across its ranks.
    #[table(key = "collectives", title = "Each collective")]
    pub struct CollectiveRow {
        /// The communicator.
        pub comm: String,
        /// Its number on that communicator.
        pub seq: u64,
        /// The operation, such as `all_reduce`.
        pub op: &'static str,
        /// Its size, as nccl-tests counts it.
        pub bytes: Option<u64>,
        /// The data type.
        pub dtype: Option<&'static str>,
        /// The library's algorithm.
        pub algorithm: Option<&'static str>,
        /// The library's protocol.
        pub protocol: Option<&'static str>,
        /// How many ranks have a record of it.
        pub ranks_seen: usize,
        /// The shortest duration among the ranks.
        pub latency_us: Option<f64>,
        /// From the first rank's start to the last rank's.
        pub start_skew_us: Option<f64>,
        /// The rank that started last.
        pub last_rank: Option<Rank>,
        /// The size over the latency. Null if it shared its launch with other operations.
        pub algbw_gbps: Option<f64>,
        /// The bus bandwidth, likewise.
        pub busbw_gbps: Option<f64>,
        /// How far the latency may be off, if it was polled.
        pub error_us: Option<f64>,
    }
}

table! {
    /// A row is a send and its receive.
    #[table(key = "transfers", title = "Each send and its receive")]
    pub struct TransferRow {
        /// The communicator.
        pub comm: String,
        /// Its number between these two ranks.
        pub seq: u64,
        /// The sender.
        pub from: Option<Rank>,
        /// The receiver.
        pub to: Option<Rank>,
        /// Its size.
        pub bytes: Option<u64>,
        /// How many of the two have a record of it.
        pub ranks_seen: usize,
        /// From when both ranks were there until the receive ended.
        pub latency_us: Option<f64>,
        /// From the first rank's start to the other's.
        pub start_skew_us: Option<f64>,
        /// The rank that started last.
        pub last_rank: Option<Rank>,
        /// The size over the latency. Null if it shared its launch with other operations.
        pub algbw_gbps: Option<f64>,
        /// How far the latency may be off, if it was polled.
        pub error_us: Option<f64>,
    }
}

pub fn rows(job: &Job, operations: &[Measured]) -> Vec<CollectiveRow> {
    let collectives = operations.iter().filter(|operation| !operation.op.is_p2p());
    collectives.map(|collective| collective_row(job, collective)).collect()
}

fn collective_row(job: &Job, collective: &Measured) -> CollectiveRow {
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
    }
}

pub fn transfer_rows(job: &Job, operations: &[Measured]) -> Vec<TransferRow> {
    let transfers = operations.iter().filter(|operation| operation.op.is_p2p());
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
