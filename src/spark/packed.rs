//! Matched operations, packed for the driver. Waits are followed in order of time across all communicators, so one
//! process needs every operation, but it needs neither their calls nor each row's copy of the names.

use super::restore::{Kinds, interval};
use crate::model::{
    CommIndex, Ending, Entry, Instance, Job, Kind, LocalTime, Nanos, Op, Pair, PollErrors, Rank, Series, State, intern,
};
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// Python passes each block on as one string, so a block has about so many entries.
const BLOCK_ENTRIES: usize = 1 << 13;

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
    duration: Option<Nanos>,
    state: State,
    ending: Ending,
    shared: bool,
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
    start: Option<Nanos>,
    #[serde(skip_serializing_if = "Option::is_none")]
    end: Option<Nanos>,
    #[serde(skip_serializing_if = "Option::is_none")]
    errors: Option<PollErrors>,
}

pub fn pack(job: &Job<LocalTime>) -> impl Iterator<Item = Block> {
    let series = job.instances.chunk_by(|a, b| a.series == b.series);
    series.flat_map(blocks).map(|instances| pack_block(job, instances))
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
            let key = (&entry.kind, entry.state, entry.ending, entry.shared);
            let shape = *known_shapes.entry(key).or_insert(block.shapes.len());
            if shape == block.shapes.len() {
                block.shapes.push(Shape::of(entry));
            }
            entries.push(PackedEntry {
                rank: entry.rank,
                shape,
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
            duration: entry.duration,
            state: entry.state,
            ending: entry.ending,
            shared: entry.shared,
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
            duration: self.duration,
            ..Kind::default()
        });
        Entry { state: self.state, ending: self.ending, shared: self.shared, ..Entry::new(Rank(0), None, kind) }
    }
}

/// Adds the blocks of all partitions to a job that has only its outline.
pub fn unpack(mut job: Job<LocalTime>, blocks: impl Iterator<Item = Result<Block>>) -> Result<Job<LocalTime>> {
    let mut kinds = Kinds::default();
    for block in blocks {
        unpack_block(&mut job, block?, &mut kinds)?;
    }
    // Operations that have one number come from one block, and keep its order. The entries stay where they are,
    // since moving them would take their memory twice.
    job.instances.sort_by_key(|instance| (instance.series, instance.seq));
    Ok(job)
}

fn unpack_block(job: &mut Job<LocalTime>, block: Block, kinds: &mut Kinds) -> Result<()> {
    const MISMATCH: &str = "the operations are of another job";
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
                gpu: interval(packed.start, packed.end),
                errors: packed.errors.unwrap_or_default(),
                ..templates.get(packed.shape).context(MISMATCH)?.clone()
            });
        }
        job.instances.push(Instance { series, seq, entries: first..job.entries.len() });
    }
    Ok(())
}
