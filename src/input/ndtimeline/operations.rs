//! ndtimeline's timers of communication as operations, with their communicators, peers and numbers.

use super::grid::{Among, Grid};
use super::records::Record;
use super::transfers::{self, Direction, WAYS};
use crate::input::parsed::Parsed;
use crate::input::words;
use crate::model::{CommIndex, Entry, Interval, Kind, LocalTime, Op, Pair, Rank, Series, StreamId, op};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy)]
struct Collective {
    op: Op,
    among: Among,
}

fn collective(timer: &str) -> Option<Collective> {
    // Clipping sums the gradients' norm over all ranks.
    if timer == "optimizer-clip-main-grad" {
        return Some(Collective { op: op::ALL_REDUCE, among: Among::World });
    }
    let among = match timer.split('-').next()? {
        "embedding" => Among::Embedding,
        "layernorm" | "tp" => Among::TensorParallel,
        "grad" | "grads" | "params" | "separate" => Among::DataParallel,
        _ => return None,
    };
    let op = words::op(timer);
    op::synchronises(op).then_some(Collective { op, among })
}

pub fn is_communication(timer: &str) -> bool {
    WAYS.iter().any(|way| way.is_in(timer)) || collective(timer).is_some()
}

/// What a step counts its operations by.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum CountedAs {
    Timer(&'static str),
    Transfer(Direction),
}

/// Equal on all the ranks that take part in an operation.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct OperationKey {
    series: Series,
    step: u64,
    counted_as: CountedAs,
    number: u64,
}

/// Gathers the entries, and numbers them once all are known.
struct Gatherer<'a> {
    grid: &'a Grid,
    parsed: &'a mut Parsed,
    comms: FxHashMap<(Rank, Among), CommIndex>,
    /// ndtimeline names no streams, so each kind of communication gets its own. Stream 0 is left for compute.
    streams: FxHashMap<&'static str, StreamId>,
    operations: FxHashMap<OperationKey, Vec<Entry<LocalTime>>>,
    empty_calls: usize,
}

/// `records` are in order of rank, step and start.
pub fn add(records: &[Record], grid: &Grid, parsed: &mut Parsed) {
    let mut gatherer = Gatherer {
        grid,
        parsed,
        comms: FxHashMap::default(),
        streams: FxHashMap::default(),
        operations: FxHashMap::default(),
        empty_calls: 0,
    };
    for of_step in records.chunk_by(|a, b| a.rank == b.rank && a.step == b.step) {
        gatherer.add_collectives(of_step);
        gatherer.add_transfers(of_step);
    }
    gatherer.finish();
}

impl Gatherer<'_> {
    fn comm(&mut self, rank: Rank, among: Among) -> CommIndex {
        *self.comms.entry((rank, among)).or_insert_with(|| self.grid.join(rank, among, &mut self.parsed.comms))
    }

    fn entry(&mut self, record: &Record, name: &'static str, kind: Kind) -> Entry<LocalTime> {
        let next = StreamId::new(self.streams.len() as u32 + 1);
        Entry {
            gpu: Some(record.interval),
            stream: Some(*self.streams.entry(name).or_insert(next)),
            ..Entry::new(record.rank, None, Kind { within: Some(name), ..kind })
        }
    }

    fn add_collectives(&mut self, records: &[Record]) {
        let mut counts: FxHashMap<&str, u64> = FxHashMap::default();
        for record in records {
            let Some(Collective { op, among }) = collective(record.name) else { continue };
            // Megatron runs this timer on every stage, and only the first and the last have embeddings.
            if among == Among::Embedding && record.stage != 0 && u64::from(record.stage) + 1 != self.grid.stages {
                self.empty_calls += 1;
                continue;
            }
            let count = counts.entry(record.name).or_default();
            let number = record.number.map_or(*count, u64::from);
            *count += 1;
            let series = Series { comm: self.comm(record.rank, among), ..Series::default() };
            let entry = self.entry(record, record.name, Kind { series, op, ..Kind::default() });
            let key = OperationKey { series, step: record.step, counted_as: CountedAs::Timer(record.name), number };
            self.operations.entry(key).or_default().push(entry);
        }
    }

    fn add_transfers(&mut self, records: &[Record]) {
        let of_ways = WAYS.map(|way| transfers::find(way, records, self.grid));
        // One call of Megatron may send and receive, and then both have the times of that call.
        let mut sharers: FxHashMap<Interval<LocalTime>, usize> = FxHashMap::default();
        for transfer in of_ways.iter().flatten() {
            *sharers.entry(transfer.record.interval).or_default() += 1;
        }
        for (way, transfers) in WAYS.into_iter().zip(of_ways) {
            self.empty_calls += records.iter().filter(|record| way.is_in(record.name)).count() - transfers.len();
            for transfer in transfers {
                let record = transfer.record;
                let peer = self.grid.rank_in_stage(record.rank, transfer.peer_stage);
                let pair = Pair::of(way.op, record.rank.0, peer.map_or(Pair::UNKNOWN_END, |peer| peer.0));
                let series = Series { comm: self.comm(record.rank, Among::Pipeline), pair: Some(pair), op: None };
                let mut entry = self.entry(record, way.name, Kind { series, op: way.op, peer, ..Kind::default() });
                entry.shared = sharers[&record.interval] > 1;
                let counted_as = CountedAs::Transfer(way.direction);
                let key = OperationKey { series, step: record.step, counted_as, number: transfer.number };
                self.operations.entry(key).or_default().push(entry);
            }
        }
    }

    /// Numbers the operations of each series in order of time.
    fn finish(self) {
        let mut operations = Vec::from_iter(self.operations);
        operations.sort_by_cached_key(|(key, entries)| (key.series, entries.iter().map(Entry::start).max(), *key));
        for of_series in operations.chunk_by_mut(|a, b| a.0.series == b.0.series) {
            for (seq, (_, entries)) in (0..).zip(of_series) {
                self.parsed.entries.extend(entries.drain(..).map(|entry| Entry { seq: Some(seq), ..entry }));
            }
        }
        if self.empty_calls > 0 {
            let count = self.empty_calls;
            self.parsed.notes.push(format!("{count} of the file's timed calls have no peer, and are left out."));
        }
    }
}
