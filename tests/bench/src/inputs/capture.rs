//! Captures of a stock library, with a pair of stamps around each operation.

use crate::job::{Collective, Group, Job, Operation, RANKS_PER_HOST, ROUNDS_PER_STEP, Shape};
use crate::job::{host_name, times_between, wall_clock_at_start};
use anyhow::Result;
use cclscope_capture::stock::{Stamped, StockEvent};
use cclscope_capture::{Backend, Call, ChunkWriter, ClockSample, Comm, CommId, CommRank, DataChunk, Device};
use cclscope_capture::{HostEvent, HostNanos, Meta, Op, Owner, Process, Record, Relative, Rings, Ticks, Transfer, abi};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

const BFLOAT16: u8 = 9;
const SECOND: i64 = 1_000_000_000;
pub const THREAD: u32 = 1;
const STAMP_RING: u32 = 0;
/// The host makes a call so long before its kernel starts.
pub const LAUNCH_NANOS: i64 = 9000;

/// One process's file. Its host's monotonic clock and its GPU's clock both read the job's true time.
pub struct CaptureFile {
    out: BufWriter<File>,
    chunks: ChunkWriter,
    pub data: DataChunk,
    /// When the GPU's clock was last sampled. A process without a GPU has `None`.
    sampled: Option<i64>,
}

impl CaptureFile {
    fn create(folder: &Path, process: Process) -> Result<CaptureFile> {
        let mut file = CaptureFile {
            out: super::create(&folder.join(format!("{}-{}.ccls", process.host, process.pid)))?,
            chunks: ChunkWriter::new(process.pid.into(), process.started),
            data: DataChunk::default(),
            sampled: None,
        };
        file.describe(&[Meta::Process(process)])?;
        Ok(file)
    }

    pub fn of_rank(folder: &Path, rank: u32) -> Result<CaptureFile> {
        let mut file = CaptureFile::create(folder, process_of(rank))?;
        let device = Device {
            id: 0,
            backend: Backend::Cuda,
            ordinal: rank % RANKS_PER_HOST,
            name: "synthetic".to_owned(),
            pci: String::new(),
            ticks_per_second: SECOND as u64,
        };
        file.describe(&[Meta::Device(device)])?;
        file.sample_clock(1000)?;
        Ok(file)
    }

    pub fn describe(&mut self, meta: &[Meta]) -> Result<()> {
        Ok(self.out.write_all(&self.chunks.meta(meta))?)
    }

    fn sample_clock(&mut self, time: i64) -> Result<()> {
        self.sampled = Some(time);
        let ticks = Ticks(time as u64);
        let sample = ClockSample { device: 0, ticks, before: HostNanos(time - 500), after: HostNanos(time + 500) };
        self.describe(&[Meta::Clock(sample)])
    }

    /// Writes the events so far as a chunk.
    pub fn flush(&mut self, time: i64) -> Result<()> {
        if self.sampled.is_some_and(|sampled| time - sampled > SECOND) {
            self.sample_clock(time)?;
        }
        Ok(self.out.write_all(&self.chunks.data(&mut self.data, HostNanos(time)))?)
    }

    pub fn exit(mut self, time: i64) -> Result<()> {
        self.flush(time)?;
        if self.sampled.is_some() {
            self.sample_clock(time + 1000)?;
        }
        self.describe(&[Meta::Exit])?;
        Ok(self.out.flush()?)
    }
}

fn process_of(rank: u32) -> Process {
    let pid = rank + 2;
    let launcher = Relative { pid: 1, started_tick: 0, forked: false };
    Process {
        host: host_name(rank),
        clock: host_name(rank),
        pid,
        started_wall: wall_clock_at_start(rank),
        rank: Some(rank),
        lineage: vec![Relative { pid, started_tick: 1, forked: false }, launcher],
        ..Process::default()
    }
}

fn comm_id(group: Group) -> CommId {
    CommId(0x5eed_cafe_0000_0000 + group.id())
}

pub fn comm(group: Group, rank: u32) -> Comm {
    let rank = CommRank(group.place_of(rank));
    Comm { handle: group.slot + 1, id: comm_id(group), rank, size: group.size, ..Comm::default() }
}

pub fn call(operation: &Operation) -> Call {
    let op = match operation.collective {
        Collective::AllReduce => abi::CCLSCOPE_OP_ALL_REDUCE,
        Collective::AllGather => abi::CCLSCOPE_OP_ALL_GATHER,
        Collective::ReduceScatter => abi::CCLSCOPE_OP_REDUCE_SCATTER,
    };
    let comm = operation.group.slot + 1;
    Call { comm, op: Op(op as u8), datatype: BFLOAT16, seq: operation.seq, bytes: operation.bytes, peer: None }
}

pub fn record(time: i64, code: u32, payload: u32) -> Record {
    Record { time: Ticks(time as u64), code, payload }
}

/// The ranks that `write_with_faults` makes the cause of a finding.
pub struct Planted {
    pub straggler: u32,
    /// Its link to the next rank is slow.
    pub slow_sender: u32,
    /// It never calls the last collective.
    pub missing: u32,
}

impl Planted {
    pub fn of(shape: Shape) -> Planted {
        Planted { straggler: Job::straggler(shape), slow_sender: shape.ranks / 2, missing: shape.ranks - 3 }
    }
}

/// A rank's file, with the events that its next chunk will have.
struct StockRank {
    file: CaptureFile,
    events: Vec<(HostNanos, HostEvent)>,
    stamps: Vec<Record>,
}

impl StockRank {
    fn create(job: &Job, folder: &Path, rank: u32) -> Result<StockRank> {
        let mut meta = vec![Meta::Rings(Rings { first: STAMP_RING, count: 1, device: 0, owner: Owner::Stamps })];
        meta.extend(job.groups(rank).map(|group| Meta::Comm(Comm { interposed: true, ..comm(group, rank) })));
        let mut file = CaptureFile::of_rank(folder, rank)?;
        file.describe(&meta)?;
        Ok(StockRank { file, events: Vec::new(), stamps: Vec::new() })
    }

    fn begin(&mut self, operation: &Operation) {
        let call = call(operation);
        let stamped = Stamped { call, tag: operation.round, shared: false };
        let called = operation.start - LAUNCH_NANOS;
        self.events.push((HostNanos(called), HostEvent::CallBegin(call)));
        self.events.push((HostNanos(called + 1000), HostEvent::Stock(StockEvent::Stamped(stamped))));
        for returned in times_between(called + 2000, operation.start, 1) {
            self.events.push((HostNanos(returned), HostEvent::CallEnd));
        }
        self.stamps.push(record(operation.start, abi::CCLSCOPE_CODE_WORK_BEGIN, operation.round));
    }

    /// A chunk ends with each step.
    fn end(&mut self, operation: &Operation) -> Result<()> {
        self.stamps.push(record(operation.end, abi::CCLSCOPE_CODE_WORK_END, operation.round));
        if (operation.round + 1).is_multiple_of(ROUNDS_PER_STEP) {
            self.flush(operation.end + 1000)?;
        }
        Ok(())
    }

    /// One step on the network, to the next rank.
    fn send(&mut self, operation: &Operation, rank: u32, nanos: i64) {
        let place = operation.group.place_of(rank);
        let begin = Transfer {
            comm: comm_id(operation.group),
            rank: CommRank(place),
            op: call(operation).op,
            seq: operation.seq,
            channel: 0,
            peer: CommRank((place + 1) % operation.group.size),
            step: 0,
            bytes: 1 << 22,
            is_send: true,
            is_end: false,
        };
        let end = Transfer { is_end: true, ..begin };
        self.events.push((HostNanos(operation.transfer_start), HostEvent::Transfer(begin)));
        self.events.push((HostNanos(operation.transfer_start + nanos), HostEvent::Transfer(end)));
    }

    fn flush(&mut self, time: i64) -> Result<()> {
        self.file.data.add_host_events(THREAD, self.events.drain(..));
        self.file.data.add_records(STAMP_RING, 0, &self.stamps);
        self.stamps.clear();
        self.file.flush(time)
    }
}

pub fn write(job: &Job, folder: &Path) -> Result<()> {
    for rank in 0..job.shape.ranks {
        let mut writer = StockRank::create(job, folder, rank)?;
        let mut now = 0;
        for operation in job.operations(rank) {
            if operation.round.is_multiple_of(ROUNDS_PER_STEP) {
                let number = (operation.round / ROUNDS_PER_STEP).into();
                writer.file.describe(&[Meta::Step { number, time: HostNanos(operation.compute_start + 2000) }])?;
            }
            writer.begin(&operation);
            writer.end(&operation)?;
            now = operation.end + 2000;
        }
        writer.flush(now)?;
        writer.file.exit(now)?;
        write_workers(job.shape, folder, rank, now)?;
    }
    Ok(())
}

/// The job also has a slow link, and its last collective hangs.
pub fn write_with_faults(job: &Job, folder: &Path) -> Result<()> {
    const SENDS: u32 = 10;
    let planted = Planted::of(job.shape);
    for rank in 0..job.shape.ranks {
        let mut writer = StockRank::create(job, folder, rank)?;
        for operation in job.operations(rank) {
            if operation.round + 1 == job.shape.rounds {
                if rank != planted.missing {
                    writer.begin(&operation);
                }
                writer.flush(operation.end)?;
                writer.flush(operation.end + 5 * SECOND)?;
                break;
            }
            writer.begin(&operation);
            if operation.round % (job.shape.rounds / SENDS) == 1 {
                writer.send(&operation, rank, if rank == planted.slow_sender { 750_000 } else { 150_000 });
            }
            writer.end(&operation)?;
        }
        writer.file.out.flush()?;
    }
    Ok(())
}

/// A rank's data-loader workers, which it forks one after another until `end`. Each records a few spans.
fn write_workers(shape: Shape, folder: &Path, rank: u32, end: i64) -> Result<()> {
    const NAME: u32 = 1;
    const LIFETIME: i64 = 50_000;
    let parent = process_of(rank);
    for (number, started) in (0..).zip(times_between(0, end - LIFETIME, shape.workers.into())) {
        let pid = shape.ranks + 2 + rank * shape.workers + number;
        let mut lineage = vec![Relative { pid, started_tick: 2 + u64::from(number), forked: true }];
        lineage.extend(&parent.lineage);
        let started_wall = parent.started_wall + started;
        let worker = Process { pid, started: HostNanos(started), started_wall, lineage, ..parent.clone() };
        let mut file = CaptureFile::create(folder, worker)?;
        file.describe(&[Meta::Name { key: NAME, text: "load batch".to_owned() }])?;
        let edges = [HostEvent::SpanBegin { name: NAME }, HostEvent::SpanEnd { bytes: 0 }];
        let times = times_between(started, started + LIFETIME, 8).map(HostNanos);
        file.data.add_host_events(THREAD, times.zip(edges.into_iter().cycle()));
        file.exit(started + LIFETIME)?;
    }
    Ok(())
}
