//! Each operation across its ranks: how long it took, and who came when.

use super::SkewMap;
use super::table::{Sample, Table, micros, rounded, row};
use crate::model::job::{Entry, Interval, Job, UNKNOWN_OP};
use crate::model::matching::Instance;
use crate::model::{bus_factor, is_precise};
use cclscope_capture::{Op, abi};
use rustc_hash::FxHashMap;

const MAP_ROWS: usize = 64;
const MAP_COLUMNS: usize = 120;

pub struct Measured<'a> {
    pub instance: &'a Instance,
    /// A transfer is a send.
    pub op: Op,
    pub bytes: Option<u64>,
    pub size: Option<u32>,
    pub datatype: Option<&'a str>,
    pub algorithm: Option<&'a str>,
    pub protocol: Option<&'a str>,
    /// None also if it was polled, and is too short to be told from none.
    pub latency: Option<i64>,
    /// How far polling may have put the latency off. 0 if it wasn't polled.
    pub error: i64,
    /// It had its launch to itself.
    pub is_alone: bool,
    /// Some rank's times were polled.
    pub is_polled: bool,
    /// The first start, the last one, and whose that was. Polled ones are taken as close together as they may have been.
    pub arrivals: Option<(i64, i64, u32)>,
    /// No other of its operation, algorithm and protocol came before it, so it may have made connections.
    pub is_first: bool,
    pub is_warmup: bool,
}

impl Measured<'_> {
    pub fn entries<'j>(&self, job: &'j Job) -> impl Iterator<Item = &'j Entry> + Clone {
        self.instance.entries.iter().map(|&index| &job.entries[index])
    }

    pub fn name(&self) -> &'static str {
        if self.op.is_p2p() { "send_recv" } else { self.op.name() }
    }

    /// None if polling can't tell the ranks' starts apart.
    pub fn known_arrivals(&self) -> Option<(i64, i64, u32)> {
        self.arrivals.filter(|&(first, last, _)| !self.is_polled || last > first)
    }

    pub fn skew(&self) -> Option<i64> {
        self.known_arrivals().map(|(first, last, _)| last - first)
    }

    fn last_rank(&self) -> Option<u32> {
        self.known_arrivals().map(|(.., rank)| rank)
    }

    /// Good enough for a bandwidth.
    fn precise_latency(&self) -> Option<i64> {
        self.latency.filter(|&latency| is_precise(latency, self.error))
    }

    fn error_us(&self) -> Option<f64> {
        micros((self.error > 0).then_some(self.error))
    }

    /// The algorithm's and the bus's, if it took so long.
    pub fn bandwidths(&self, nanos: Option<i64>) -> [Option<f64>; 2] {
        let rate = self.bytes.zip(nanos).filter(|&(bytes, nanos)| bytes > 0 && nanos > 0 && self.is_alone);
        let rate = rate.map(|(bytes, nanos)| bytes as f64 / nanos as f64);
        let size = self.size.or(self.op.is_p2p().then_some(2)).filter(|_| self.op != UNKNOWN_OP);
        [rate, rate.zip(size).map(|(rate, size)| rate * bus_factor(self.op, size))]
    }
}

/// The latencies that may stand for a set of operations that are alike.
pub struct Latencies<'a> {
    pub counted: Vec<&'a Measured<'a>>,
    pub sample: Sample,
    /// The mean error.
    pub error: i64,
}

impl<'a> Latencies<'a> {
    fn of(counted: Vec<&'a Measured<'a>>) -> Latencies<'a> {
        let error = Sample::from_iter(counted.iter().map(|each| each.error)).mean().unwrap_or(0);
        Latencies { sample: counted.iter().filter_map(|each| each.latency).collect(), counted, error }
    }

    /// Of short operations, polling measures only the outliers, and those must not pass for the usual. So the polled
    /// latencies count only if nearly all are known, and beside exact ones only if they are precise too.
    pub fn new(operations: &[&'a Measured<'a>]) -> Latencies<'a> {
        let known = || operations.iter().copied().filter(|each| each.latency.is_some());
        let exact = Latencies::of(known().filter(|each| each.error == 0).collect());
        let polled = Latencies::of(known().filter(|each| each.error > 0).collect());
        let all_polled = operations.iter().filter(|each| each.error > 0).count();
        let is_representative = all_polled > 0 && 10 * polled.counted.len() >= 9 * all_polled;
        if is_representative && (exact.counted.is_empty() || polled.is_precise()) {
            Latencies::of(known().collect())
        } else {
            exact
        }
    }

    pub fn is_precise(&self) -> bool {
        self.sample.mean().is_none_or(|mean| is_precise(mean, self.error))
    }
}

/// A send ends once its data is buffered, so a transfer lasts from when both were there until the receive ends.
fn transfer_time(job: &Job, send: &Entry, receive: &Entry) -> Option<i64> {
    let (own, (_, end), start) = (receive.nanos()?, receive.gpu?, send.start()?);
    let error = job.clock_error_between(send.rank, receive.rank);
    let since_sent = error.filter(|&error| end - start > error.saturating_mul(10)).map(|_| end - start);
    Some(own.min(since_sent.or(send.nanos())?))
}

fn one<'a>(job: &'a Job, instance: &'a Instance) -> Measured<'a> {
    let entries = || instance.entries.iter().map(|&index| &job.entries[index]);
    let op = entries().map(|entry| entry.op).find(|&op| op != UNKNOWN_OP).unwrap_or(UNKNOWN_OP);
    let starts = || entries().filter_map(|entry| Some((entry.earliest_start()?, entry.rank)));
    let last =
        starts().max_by_key(|&(start, rank)| (start, std::cmp::Reverse(rank))).filter(|_| starts().nth(1).is_some());
    let first = entries().filter_map(Entry::start).min();
    let ends = entries().find(|entry| entry.sends()).zip(entries().find(|entry| !entry.sends()));
    let transfer = ends.and_then(|(send, receive)| transfer_time(job, send, receive));
    let shortest = entries().filter(|entry| entry.nanos().is_some()).min_by_key(|entry| entry.longest());
    let worst_error = || entries().map(|entry| entry.errors.duration()).max().unwrap_or(0);
    let error = shortest.filter(|_| transfer.is_none()).map_or_else(worst_error, |entry| entry.errors.duration());
    let latency = transfer.or_else(|| shortest?.nanos());
    Measured {
        instance,
        op: if op.is_p2p() { Op(abi::CCLSCOPE_OP_SEND as u8) } else { op },
        bytes: entries().filter_map(|entry| entry.bytes).max(),
        size: job.comms[instance.series.comm].size,
        datatype: entries().find_map(|entry| entry.datatype),
        algorithm: entries().find_map(|entry| entry.algorithm),
        protocol: entries().find_map(|entry| entry.protocol),
        latency: latency.filter(|&latency| error == 0 || latency > error),
        error,
        is_alone: entries().all(|entry| !entry.shared),
        arrivals: first.zip(last).map(|(first, (last, rank))| (first, last.max(first), rank)),
        is_polled: entries().any(|entry| entry.errors.any()),
        is_first: false,
        is_warmup: false,
    }
}

/// What meets one of our own `pauses` counts as warm-up.
pub fn measure<'a>(job: &'a Job, instances: &'a [Instance], warmup: usize, pauses: &[Interval]) -> Vec<Measured<'a>> {
    let mut operations: Vec<_> = instances.iter().map(|instance| one(job, instance)).collect();
    for series in operations.chunk_by_mut(|a, b| a.instance.series == b.instance.series) {
        let (mut methods, mut sizes) = (FxHashMap::default(), FxHashMap::default());
        for each in series {
            each.is_first = methods.insert((each.op, each.algorithm, each.protocol), ()).is_none();
            let before: &mut usize = sizes.entry((each.op, each.bytes, each.datatype)).or_default();
            each.is_warmup = std::mem::replace(before, *before + 1) < warmup;
            each.is_warmup |= each
                .arrivals
                .is_some_and(|(first, last, _)| super::ranks::clipped([(first, last + 1)], pauses).next().is_some());
        }
    }
    operations
}

pub fn collectives(job: &Job, operations: &[Measured]) -> Table {
    let columns = "comm seq op bytes dtype algorithm protocol ranks_seen latency_us start_skew_us last_rank algbw_gbps busbw_gbps \
                   error_us";
    let mut table = Table::new("collectives", "Each collective", columns);
    for each in operations.iter().filter(|each| !each.op.is_p2p()) {
        let (Instance { series, seq, entries }, [algorithm, bus]) =
            (each.instance, each.bandwidths(each.precise_latency()).map(rounded));
        let (comm, last) = (&job.comms[series.comm].name, each.last_rank());
        row!(
            table,
            comm,
            seq,
            each.name(),
            each.bytes,
            each.datatype,
            each.algorithm,
            each.protocol,
            entries.len(),
            micros(each.latency),
            micros(each.skew()),
            last,
            algorithm,
            bus,
            each.error_us()
        );
    }
    table
}

/// The sender and the receiver.
pub fn ends(job: &Job, transfer: &Measured) -> [Option<u32>; 2] {
    let end = |sends: bool| {
        transfer.entries(job).find_map(|entry| if entry.sends() == sends { Some(entry.rank) } else { entry.peer })
    };
    [end(true), end(false)]
}

pub fn transfers(job: &Job, operations: &[Measured]) -> Table {
    let mut table = Table::new(
        "transfers",
        "Each send and its receive",
        "comm seq from to bytes ranks_seen latency_us start_skew_us last_rank algbw_gbps error_us",
    );
    for each in operations.iter().filter(|each| each.op.is_p2p()) {
        let (Instance { series, seq, entries }, [from, to], [rate, _]) =
            (each.instance, ends(job, each), each.bandwidths(each.precise_latency()));
        let (comm, last) = (&job.comms[series.comm].name, each.last_rank());
        row!(
            table,
            comm,
            seq,
            from,
            to,
            each.bytes,
            entries.len(),
            micros(each.latency),
            micros(each.skew()),
            last,
            rounded(rate),
            each.error_us()
        );
    }
    table
}

pub fn skews(job: &Job, operations: &[Measured]) -> SkewMap {
    let mut timed: Vec<_> =
        operations.iter().filter(|each| !each.op.is_p2p()).filter_map(|each| Some((each.arrivals?, each))).collect();
    timed.sort_by_key(|((_, last, _), _)| *last);
    let ranks: Vec<u32> = job.ranks.keys().copied().collect();
    let rows: Vec<_> =
        ranks.chunks(ranks.len().div_ceil(MAP_ROWS).max(1)).map(|row| (row[0], row[row.len() - 1])).collect();
    let columns = timed.len().min(MAP_COLUMNS);
    let mut cells = vec![vec![None; columns]; rows.len()];
    for (index, ((first, ..), each)) in timed.iter().enumerate() {
        for entry in each.entries(job) {
            let cell = &mut cells[rows.partition_point(|row| row.1 < entry.rank)][index * columns / timed.len()];
            *cell = entry.earliest_start().map(|start| (start - first).max(0)).max(*cell);
        }
    }
    SkewMap { rows, cells, collectives: timed.len() }
}
