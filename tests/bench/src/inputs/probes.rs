//! Captures of a library with probes, which records each primitive with its waits and copies.

use super::capture::{CaptureFile, LAUNCH_NANOS, THREAD, call, comm, record};
use crate::job::{Job, Operation, ROUNDS_PER_STEP, Shape, times_between};
use crate::noise::below;
use anyhow::Result;
use cclscope_capture::{Detail, EventMask, HostEvent, HostNanos, Meta, Owner, Record, Rings, Share, Work, abi};
use std::path::Path;

const PRIMITIVES: u64 = 19;
const SLICES: u64 = 2;
const CHANNEL_RING: u32 = 0;
const GROUP_RING: u32 = 1;
/// The keys of names.
const RECV_REDUCE_SEND: u32 = 7;
const WAIT: u32 = 16;
const COPY: u32 = 17;
/// The GPU's timer counts in steps of so many nanoseconds.
const TIMER_STEP: i64 = 32;

/// How many spans the timeline has: three for each operation, and each primitive with its phases.
pub fn spans(shape: Shape) -> u64 {
    u64::from(shape.ranks) * u64::from(shape.rounds) * (3 + PRIMITIVES * (1 + 2 * SLICES))
}

/// The job has one communicator.
pub fn write(job: &Job, folder: &Path) -> Result<()> {
    for rank in 0..job.shape.ranks {
        let mut file = CaptureFile::of_rank(folder, rank)?;
        file.describe(&[
            Meta::Comm(comm(job.group(rank, 0), rank)),
            Meta::Rings(Rings { first: CHANNEL_RING, count: 1, device: 0, owner: Owner::Channels { comm: 1 } }),
            Meta::Rings(Rings { first: GROUP_RING, count: 1, device: 0, owner: Owner::Groups { comm: 1, channel: 0 } }),
            Meta::Name { key: RECV_REDUCE_SEND, text: "recvReduceSend".to_owned() },
            Meta::Name { key: WAIT, text: "wait for peer".to_owned() },
            Meta::Name { key: COPY, text: "reduce-copy".to_owned() },
        ])?;
        let mut now = 0;
        for operation in job.operations(rank) {
            let planned = HostNanos(operation.start - LAUNCH_NANOS);
            file.data.add_host_events(THREAD, [(planned, HostEvent::Work(work(&operation)))]);
            let begin = record(operation.start, abi::CCLSCOPE_CODE_WORK_BEGIN, operation.round);
            let end = record(operation.end, abi::CCLSCOPE_CODE_WORK_END, operation.round);
            file.data.add_records(CHANNEL_RING, 0, &[begin, end]);
            file.data.add_records(GROUP_RING, 0, &group_records(&operation, rank));
            now = operation.end + 1000;
            if (operation.round + 1).is_multiple_of(ROUNDS_PER_STEP) {
                file.flush(now)?;
            }
        }
        file.exit(now)?;
    }
    Ok(())
}

fn work(operation: &Operation) -> Work {
    Work {
        call: call(operation),
        tag: operation.round,
        algorithm: 1,
        protocol: 2,
        peer: None,
        registered: false,
        events: EventMask(14),
        detail: Detail::Recorded,
        shares: vec![Share { first_channel: 0, channels: 1, bytes: Some(operation.bytes) }],
    }
}

fn group_records(operation: &Operation, rank: u32) -> Vec<Record> {
    let size = operation.group.size;
    let mut records = vec![
        record(0, abi::CCLSCOPE_CODE_GROUP_BEGIN, operation.round),
        record(0, abi::CCLSCOPE_CODE_RECV_PEER, (rank + size - 1) % size),
        record(0, abi::CCLSCOPE_CODE_SEND_PEER, (rank + 1) % size),
    ];
    for primitive in 0..PRIMITIVES {
        let most = operation.bytes / PRIMITIVES / SLICES;
        let slice_bytes = (most - below(most / 2, &[operation.round.into(), primitive])) as u32;
        records.push(record(0, abi::CCLSCOPE_CODE_PRIMITIVE | RECV_REDUCE_SEND, slice_bytes * SLICES as u32));
        for _ in 0..SLICES {
            records.push(record(0, abi::CCLSCOPE_CODE_PHASE | WAIT, slice_bytes));
            records.push(record(0, abi::CCLSCOPE_CODE_PHASE | COPY, slice_bytes));
        }
    }
    records.push(record(0, abi::CCLSCOPE_CODE_GROUP_END, 0));
    let times = times_between(operation.start + TIMER_STEP, operation.end, records.len() as u64);
    let timed = records.iter().zip(times);
    timed.map(|(untimed, time)| record(time - time % TIMER_STEP, untimed.code, untimed.payload)).collect()
}
