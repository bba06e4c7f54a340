//! NPKit's dumps of ring all-reduces, with the waits and copies of each channel, and the network's sends.

use crate::job::{Job, Operation, Shape, times_between, wall_clock_at_start};
use crate::noise::below;
use anyhow::Result;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

const CHANNELS: u32 = 4;
const GPU_KILOHERTZ: i64 = 1_410_000;

/// The ids of the events' entries. An exit has the next id.
const ALL_REDUCE: u8 = 0x01;
const WAIT: u8 = 0x23;
const COPY: u8 = 0x25;
const NET_SEND: u8 = 0x2f;
const SYNC_GPU: u8 = 0x33;
const SYNC_CPU: u8 = 0x34;

/// What NPKit's converter needs of `npkit_event.h`.
pub fn header() -> String {
    let mut text =
        format!("#define NPKIT_EVENT_TIME_SYNC_GPU {SYNC_GPU}\n#define NPKIT_EVENT_TIME_SYNC_CPU {SYNC_CPU}\n");
    for (name, entry) in [
        ("ALL_REDUCE_RING", ALL_REDUCE),
        ("PRIM_SIMPLE_WAIT_PEER", WAIT),
        ("PRIM_SIMPLE_REDUCE_OR_COPY_MULTI", COPY),
        ("NET_SEND", NET_SEND),
    ] {
        text += &format!("#define NPKIT_EVENT_{name}_ENTRY {entry}\n#define NPKIT_EVENT_{name}_EXIT {}\n", entry + 1);
    }
    text
}

/// How many times a channel waits and copies in a round. A thousand rounds fit into NPKit's buffer of 65,536 records.
fn slices(round: u32) -> u64 {
    5 + below(21, &[round.into(), 7])
}

/// How many spans the timeline has.
pub fn spans(shape: Shape) -> u64 {
    let of_rank = (0..shape.rounds).map(|round| 1 + u64::from(CHANNELS) * (1 + 2 * slices(round)));
    u64::from(shape.ranks) * of_rank.sum::<u64>()
}

/// The job has one communicator.
pub fn write(job: &Job, folder: &Path) -> Result<()> {
    for rank in 0..job.shape.ranks {
        fs::write(folder.join(format!("gpu_clock_rate_rank_{rank}")), GPU_KILOHERTZ.to_string())?;
        fs::write(folder.join(format!("cpu_clock_period_num_rank_{rank}")), "1")?;
        fs::write(folder.join(format!("cpu_clock_period_den_rank_{rank}")), "1000000000")?;
        let wall = wall_clock_at_start(rank);
        for channel in 0..CHANNELS {
            let mut buffer = Buffer(super::create(&folder.join(format!("gpu_events_rank_{rank}_buf_{channel}")))?);
            for operation in job.operations(rank) {
                buffer.all_reduce(&operation, channel, wall)?;
            }
            buffer.0.flush()?;
        }
        let mut buffer = Buffer(super::create(&folder.join(format!("cpu_events_rank_{rank}_channel_0")))?);
        for operation in job.operations(rank) {
            buffer.add(NET_SEND, operation.bytes, wall + operation.transfer_start)?;
            buffer.add(NET_SEND + 1, operation.bytes, wall + operation.end)?;
        }
        buffer.0.flush()?;
    }
    Ok(())
}

fn gpu_ticks(nanos: i64) -> i64 {
    nanos * (GPU_KILOHERTZ / 1000) / 1000
}

struct Buffer(BufWriter<File>);

impl Buffer {
    fn add(&mut self, id: u8, bytes: u64, ticks: i64) -> Result<()> {
        let record = u128::from(id) | u128::from(bytes) << 8 | (ticks as u128) << 64;
        Ok(self.0.write_all(&record.to_le_bytes())?)
    }

    fn all_reduce(&mut self, operation: &Operation, channel: u32, wall: i64) -> Result<()> {
        let start = operation.start + 137 * i64::from(channel);
        let slices = slices(operation.round);
        self.add(SYNC_CPU, 0, wall + start)?;
        self.add(SYNC_GPU, 0, gpu_ticks(start))?;
        self.add(ALL_REDUCE, operation.bytes, gpu_ticks(start))?;
        let ids = [WAIT, WAIT + 1, COPY, COPY + 1];
        for (index, time) in (0..).zip(times_between(start, operation.end, 4 * slices)) {
            let most = operation.bytes / slices;
            let bytes = most - below(most / 2, &[operation.round.into(), index / 4]);
            self.add(ids[index as usize % 4], bytes, gpu_ticks(time))?;
        }
        self.add(ALL_REDUCE + 1, operation.bytes, gpu_ticks(operation.end))
    }
}
