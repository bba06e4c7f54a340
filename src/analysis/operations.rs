//! Measures each operation across its ranks: how long it took, and who came when.

use super::intervals::Cover;
use super::rules::Rules;
use super::steps;
use crate::model::{Entry, Instance, Interval, Job, Nanos, Op, Rank, Series, Time, is_precise, op};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;

/// One operation, with what its ranks' entries say together.
pub struct Measured<'a> {
    pub instance: &'a Instance,
    pub entries: &'a [Entry],
    /// A transfer is a send.
    pub op: Op,
    pub bytes: Option<u64>,
    pub comm_size: Option<u32>,
    pub datatype: Option<&'static str>,
    pub algorithm: Option<&'static str>,
    pub protocol: Option<&'static str>,
    /// None also if it was polled, and is too short to be told from none.
    pub latency: Option<Nanos>,
    /// How far polling may have put the latency off. 0 if it wasn't polled.
    pub error: Nanos,
    /// It had its launch to itself, and its size is what it moved. Otherwise it has no bandwidth.
    pub is_alone: bool,
    /// Some rank's times were polled.
    pub is_polled: bool,
    /// None unless two ranks have a start.
    pub arrivals: Option<Arrivals>,
    /// No other of its operation, algorithm and protocol came before it, so it may have made connections.
    pub is_first: bool,
    pub is_warmup: bool,
}

/// The first and the last start of an operation. Polled starts are taken as close together as they may have been.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrivals {
    pub first: Time,
    pub last: Time,
    pub last_rank: Rank,
}

impl Arrivals {
    pub fn skew(self) -> Nanos {
        self.last - self.first
    }
}

/// In 10⁹ bytes a second, as nccl-tests has them.
#[derive(Clone, Copy, Default)]
pub struct Bandwidths {
    pub algorithm: Option<f64>,
    pub bus: Option<f64>,
}

impl Measured<'_> {
    pub fn series(&self) -> Series {
        self.instance.series
    }

    pub fn name(&self) -> &'static str {
        if self.op.is_p2p() { "send_recv" } else { self.op.name() }
    }

    /// None also if polling can't tell the ranks' starts apart.
    pub fn known_arrivals(&self) -> Option<Arrivals> {
        self.arrivals.filter(|arrivals| !self.is_polled || arrivals.skew() > 0)
    }

    /// Its latency, if that is good enough for a bandwidth.
    pub fn precise_latency(&self) -> Option<Nanos> {
        self.latency.filter(|&latency| is_precise(latency, self.error))
    }

    /// Its bandwidths, if it took so long.
    pub fn bandwidths(&self, nanos: Option<Nanos>) -> Bandwidths {
        let (Some(bytes @ 1..), Some(nanos @ 1..), true) = (self.bytes, nanos, self.is_alone) else {
            return Bandwidths::default();
        };
        let rate = bytes as f64 / nanos as f64;
        let ranks = self.comm_size.or(self.op.is_p2p().then_some(2)).filter(|_| self.op != op::UNKNOWN);
        Bandwidths { algorithm: Some(rate), bus: ranks.map(|ranks| rate * op::bus_factor(self.op, ranks)) }
    }

    /// Of a transfer.
    pub fn sender(&self) -> Option<Rank> {
        self.entries.iter().find_map(|entry| if entry.sends() { Some(entry.rank) } else { entry.peer })
    }

    /// Of a transfer.
    pub fn receiver(&self) -> Option<Rank> {
        self.entries.iter().find_map(|entry| if entry.sends() { entry.peer } else { Some(entry.rank) })
    }
}

/// Measures all operations of a job, in the order of its instances. The first `warmup` of each kind and size are
/// warm-up, and so are those that our own profiling held up.
pub fn measure<'a>(job: &'a Job, warmup: usize, rules: &Rules) -> Vec<Measured<'a>> {
    measure_all(job, job.instances.iter().map(|instance| (instance, job.entries_of(instance))), warmup, rules)
}

/// The same for any instances with their entries, in order of series and number.
pub fn measure_all<'a>(
    job: &Job,
    instances: impl Iterator<Item = (&'a Instance, &'a [Entry])>,
    warmup: usize,
    rules: &Rules,
) -> Vec<Measured<'a>> {
    let mut operations =
        Vec::from_iter(instances.map(|(instance, entries)| measure_one(job, instance, entries, rules)));
    let pauses = steps::pauses(job);
    for series in operations.chunk_by_mut(|a, b| a.series() == b.series()) {
        mark_warmup(series, warmup, &pauses);
    }
    operations
}

fn measure_one<'a>(job: &Job, instance: &'a Instance, entries: &'a [Entry], rules: &Rules) -> Measured<'a> {
    let op = entries.iter().map(|entry| entry.op).find(|&op| op != op::UNKNOWN).unwrap_or(op::UNKNOWN);
    let Timing { latency, error } = timing(job, entries, rules);
    Measured {
        instance,
        entries,
        op: if op.is_p2p() { op::SEND } else { op },
        bytes: entries.iter().filter_map(|entry| entry.bytes).max(),
        comm_size: job.comm(instance.series.comm).size,
        datatype: entries.iter().find_map(|entry| entry.datatype),
        algorithm: entries.iter().find_map(|entry| entry.algorithm),
        protocol: entries.iter().find_map(|entry| entry.protocol),
        latency: latency.filter(|&latency| error == 0 || latency > error),
        error,
        is_alone: entries.iter().all(|entry| !entry.shared && !entry.hides_routing),
        is_polled: entries.iter().any(|entry| entry.errors.any()),
        arrivals: arrivals(entries),
        is_first: false,
        is_warmup: false,
    }
}

struct Timing {
    latency: Option<Nanos>,
    error: Nanos,
}

/// The rank that came last waited for nobody, so the shortest duration is the operation's own.
fn timing(job: &Job, entries: &[Entry], rules: &Rules) -> Timing {
    let transfer = transfer_time(job, entries, rules);
    let shortest = entries.iter().filter(|entry| entry.nanos().is_some()).min_by_key(|entry| entry.longest());
    if let (None, Some(shortest)) = (transfer, shortest) {
        return Timing { latency: shortest.nanos(), error: shortest.errors.duration() };
    }
    Timing { latency: transfer, error: entries.iter().map(|entry| entry.errors.duration()).max().unwrap_or(0) }
}

/// A send ends once its data is buffered, so a transfer lasts from when both ranks were there until the receive ends.
fn transfer_time(job: &Job, entries: &[Entry], rules: &Rules) -> Option<Nanos> {
    let send = entries.iter().find(|entry| entry.sends())?;
    let receive = entries.iter().find(|entry| !entry.sends())?;
    let since_sent = receive.gpu?.end - send.start()?;
    let clock_error = job.clock_error_between(send.rank, receive.rank);
    let clocks_agree = clock_error.is_some_and(|error| since_sent > error.saturating_mul(rules.transfer_clock_margin));
    let for_sender = if clocks_agree { since_sent } else { send.nanos()? };
    Some(receive.nanos()?.min(for_sender))
}

fn arrivals(entries: &[Entry]) -> Option<Arrivals> {
    let starts = entries.iter().filter_map(|entry| Some((entry.earliest_start()?, Reverse(entry.rank))));
    starts.clone().nth(1)?;
    let (last, Reverse(last_rank)) = starts.max()?;
    let first = entries.iter().filter_map(Entry::start).min()?;
    Some(Arrivals { first, last: last.max(first), last_rank })
}

fn mark_warmup(series: &mut [Measured], warmup: usize, pauses: &Cover) {
    let mut methods = FxHashSet::default();
    let mut counts: FxHashMap<_, usize> = FxHashMap::default();
    for operation in series {
        operation.is_first = methods.insert((operation.op, operation.algorithm, operation.protocol));
        let count = counts.entry((operation.op, operation.bytes, operation.datatype)).or_default();
        *count += 1;
        let arriving = operation.arrivals.map(|arrivals| Interval::new(arrivals.first, arrivals.last + 1));
        let meets_pause = arriving.is_some_and(|arriving| pauses.clip(arriving).next().is_some());
        operation.is_warmup = *count <= warmup || meets_pause;
    }
}
