//! The tables of nccl-tests, as a check of a cluster leaves them: a file for each host, with a run for each communicator.

use crate::job::{Job, Operation, RANKS_PER_HOST, host_name};
use anyhow::Result;
use std::io::Write;
use std::path::Path;

/// That of an all-reduce among a host's ranks.
const BUS_FACTOR: f64 = 2.0 * (RANKS_PER_HOST - 1) as f64 / RANKS_PER_HOST as f64;

pub fn write(job: &Job, folder: &Path) -> Result<()> {
    for first_rank in (0..job.shape.ranks).step_by(RANKS_PER_HOST as usize) {
        let mut out = super::create(&folder.join(format!("{}.log", host_name(first_rank))))?;
        let operations = Vec::from_iter(job.operations(first_rank));
        for (run, rows) in operations.chunks(job.shape.rounds.div_ceil(job.shape.comms) as usize).enumerate() {
            write_run(first_rank, run, rows, &mut out)?;
        }
        out.flush()?;
    }
    Ok(())
}

fn write_run(first_rank: u32, run: usize, rows: &[Operation], out: &mut impl Write) -> Result<()> {
    let host = host_name(first_rank);
    writeln!(out, "# Collective test starting: all_reduce_perf\n#\n# Using devices")?;
    for gpu in 0..RANKS_PER_HOST {
        let pid = 4000 + RANKS_PER_HOST * run as u32 + gpu;
        writeln!(out, "#  Rank {gpu:2} Group  0 Pid {pid:6} on {host} device {gpu:2} [0000:{gpu}b:00] NVIDIA H100")?;
    }
    let figures = "time   algbw   busbw  #wrong";
    writeln!(out, "#       size         count      type   redop    root     {figures}     {figures}")?;
    for row in rows {
        // A test's sizes all differ.
        let bytes = row.bytes + 2 * u64::from(row.round);
        let micros = (row.end - row.transfer_start) as f64 / 1e3;
        let algbw = bytes as f64 / micros / 1e3;
        let half = format!("{micros:7.2}  {algbw:6.2}  {:6.2}       0", algbw * BUS_FACTOR);
        writeln!(out, "{bytes:12}  {:12}      half     sum      -1  {half}  {half}", bytes / 2)?;
    }
    Ok(writeln!(out, "# Out of bounds values : 0 OK")?)
}
