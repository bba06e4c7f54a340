//! Matched operations, packed for the driver. The job's graph spans all communicators, so one process needs every
//! operation, but not each row's copy of the names.

use super::restore::{Kinds, interval};
use crate::export::parquet::marks::MarkRow;
use crate::export::parquet::rows::StreamWaitRow;
use crate::model::{
    CommIndex, Ending, Entry, Instance, Job, Kind, LocalTime, Nanos, Op, Pair, PollErrors, Rank, Series, State,
    StreamId, StreamWait, ThreadId, intern,
};
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// Python passes each block on as one string, so a block has about so many entries.
const BLOCK_ENTRIES: usize = 1 << 13;

const MISMATCH: &str = "the operations are of another job";

/// A line of what the driver gets. The rows come straight from the export.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Packed {
    Operations(Block),
    Mark(MarkRow),
    StreamWait(StreamWaitRow),
}

/// Some operations of one series.
#[derive(Serialize, Deserialize)]
pub struct Block {
    comm: usize,
    pair: Option<Pair>,
    counted_op: Option<Op>,
    shapes: Vec<Shape>,
    operations: Vec<PackedOperation>,
}

/// What many entries have in common.
#[derive(Serialize, Deserialize)]
struct Shape {
    op: Op,
    bytes: Option<u64>,
    datatype: Option<String>,
    algorithm: Option<String>,
    protocol: Option<String>,
    peer: Option<Rank>,
    within: Option<String>,
    duration: Option<Nanos>,
    work_bytes: Option<u64>,
    hides_routing: bool,
    state: State,
    ending: Ending,
    shared: bool,
    stream: Option<u32>,
    thread: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct PackedOperation {
    seq: u64,
    entries: Vec<PackedEntry>,
}

#[derive(Serialize, Deserialize)]
struct PackedEntry {
    rank: Rank,
    /// An index into the block's shapes.
    shape: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    call_start: Option<Nanos>,
    #[serde(skip_serializing_if = "Option::is_none")]
    call_end: Option<Nanos>,
    #[serde(skip_serializing_if = "Option::is_none")]
    start: Option<Nanos>,
    #[serde(skip_serializing_if = "Option::is_none")]
    end: Option<Nanos>,
    #[serde(skip_serializing_if = "Option::is_none")]
    errors: Option<PollErrors>,
}

pub fn pack(job: &Job<LocalTime>) -> impl Iterator<Item = Packed> {
    let series = job.instances.chunk_by(|a, b| a.series == b.series);
    series.flat_map(blocks).map(|instances| Packed::Operations(pack_block(job, instances)))
}

/// Blocks reach the driver in any order, so the operations that have one number must stay in one block.
fn blocks(series: &[Instance]) -> impl Iterator<Item = &[Instance]> {
    let block_of = |instance: &Instance| instance.entries.start / BLOCK_ENTRIES;
    series.chunk_by(move |a, b| a.seq == b.seq || block_of(a) == block_of(b))
}

fn pack_block(job: &Job<LocalTime>, instances: &[Instance]) -> Block {
    let Series { comm, pair, op } = instances[0].series;
    let mut block = Block { comm: comm.0, pair, counted_op: op, shapes: Vec::new(), operations: Vec::new() };
    let mut known_shapes = FxHashMap::default();
    for instance in instances {
        let mut entries = Vec::new();
        for entry in job.entries_of(instance) {
            let key = (&entry.kind, entry.state, entry.ending, entry.shared, entry.stream, entry.thread);
            let shape = *known_shapes.entry(key).or_insert(block.shapes.len());
            if shape == block.shapes.len() {
                block.shapes.push(Shape::of(entry));
            }
            entries.push(PackedEntry {
                rank: entry.rank,
                shape,
                call_start: entry.call.map(|call| call.start.0),
                call_end: entry.call.map(|call| call.end.0),
                start: entry.gpu.map(|gpu| gpu.start.0),
                end: entry.gpu.map(|gpu| gpu.end.0),
                errors: entry.errors.any().then_some(entry.errors),
            });
        }
        block.operations.push(PackedOperation { seq: instance.seq, entries });
    }
    block
}

impl Shape {
    fn of(entry: &Entry<LocalTime>) -> Shape {
        Shape {
            op: entry.op,
            bytes: entry.bytes,
            datatype: entry.datatype.map(str::to_owned),
            algorithm: entry.algorithm.map(str::to_owned),
            protocol: entry.protocol.map(str::to_owned),
            peer: entry.peer,
            within: entry.within.map(str::to_owned),
            duration: entry.duration,
            work_bytes: entry.work_bytes,
            hides_routing: entry.hides_routing,
            state: entry.state,
            ending: entry.ending,
            shared: entry.shared,
            stream: entry.stream.map(StreamId::number),
            thread: entry.thread.map(ThreadId::number),
        }
    }

    /// An entry of this shape that is yet to get its rank, its number and its times.
    fn template(&self, series: Series, kinds: &mut Kinds) -> Entry<LocalTime> {
        let kind = kinds.share(Kind {
            series,
            op: self.op,
            bytes: self.bytes,
            datatype: self.datatype.as_deref().map(intern),
            algorithm: self.algorithm.as_deref().map(intern),
            protocol: self.protocol.as_deref().map(intern),
            peer: self.peer,
            within: self.within.as_deref().map(intern),
            duration: self.duration,
            work_bytes: self.work_bytes,
            hides_routing: self.hides_routing,
            ..Kind::default()
        });
        Entry {
            state: self.state,
            ending: self.ending,
            shared: self.shared,
            stream: self.stream.map(StreamId::new),
            thread: self.thread.map(ThreadId::new),
            ..Entry::new(Rank(0), None, kind)
        }
    }
}

/// Adds the lines of all partitions to a job that has only its outline.
pub fn unpack(mut job: Job<LocalTime>, lines: impl Iterator<Item = Result<Packed>>) -> Result<Job<LocalTime>> {
    let mut kinds = Kinds::default();
    for line in lines {
        match line? {
            Packed::Operations(block) => unpack_block(&mut job, block, &mut kinds)?,
            Packed::Mark(row) => {
                let data = job.ranks.get_mut(&row.rank).context(MISMATCH)?;
                row.add_to(data);
            }
            Packed::StreamWait(row) => job.ranks.get_mut(&row.rank).context(MISMATCH)?.stream_waits.push(wait(&row)),
        }
    }
    // Spark gives the rows in any order.
    for data in job.ranks.values_mut() {
        data.steps.sort_by_key(|step| (step.on_host, step.number));
        data.user_spans.sort_by_key(|span| (span.interval, span.name, span.on_stream));
        data.stream_waits.sort_by_key(|wait| (wait.requested, wait.recorded, wait.waiting, wait.awaited));
        data.info.traced.sort_unstable();
    }
    // Operations that have one number come from one block, and keep its order. The entries stay where they are,
    // since moving them would take their memory twice.
    job.instances.sort_by_key(|instance| (instance.series, instance.seq));
    Ok(job)
}

fn wait(row: &StreamWaitRow) -> StreamWait<LocalTime> {
    StreamWait {
        waiting: StreamId::new(row.stream),
        awaited: StreamId::new(row.awaited_stream),
        recorded: LocalTime(row.recorded_ns),
        requested: LocalTime(row.requested_ns),
    }
}

fn unpack_block(job: &mut Job<LocalTime>, block: Block, kinds: &mut Kinds) -> Result<()> {
    ensure!(block.comm < job.comms.len(), MISMATCH);
    let series = Series { comm: CommIndex(block.comm), pair: block.pair, op: block.counted_op };
    let templates = Vec::from_iter(block.shapes.iter().map(|shape| shape.template(series, kinds)));
    for PackedOperation { seq, entries } in block.operations {
        let first = job.entries.len();
        for packed in entries {
            ensure!(job.ranks.contains_key(&packed.rank), MISMATCH);
            job.entries.push(Entry {
                rank: packed.rank,
                seq: Some(seq),
                call: interval(packed.call_start, packed.call_end),
                gpu: interval(packed.start, packed.end),
                errors: packed.errors.unwrap_or_default(),
                ..templates.get(packed.shape).context(MISMATCH)?.clone()
            });
        }
        job.instances.push(Instance { series, seq, entries: first..job.entries.len() });
    }
    Ok(())
}
