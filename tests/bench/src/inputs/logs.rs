//! What NCCL 2.27 prints with `NCCL_DEBUG=INFO`, as the one file that `srun -l` makes of all ranks' output.

use crate::job::{Collective, Job, Operation, RANKS_PER_HOST, host_name};
use crate::noise::below;
use anyhow::Result;
use std::io::Write;
use std::path::Path;

const CHANNELS: u32 = 4;
/// An `ncclDataType_t` of two bytes.
const BFLOAT16: u32 = 9;

/// With `NCCL_DEBUG_SUBSYS=INIT,COLL,TUNING`, from a job that prints nothing itself.
pub fn write(job: &Job, folder: &Path) -> Result<()> {
    write_with_other_lines(job, folder, 0)
}

/// Each call is followed by so many lines that hold no call: NCCL's other messages, and the job's own output.
pub fn write_with_other_lines(job: &Job, folder: &Path, other_lines: u32) -> Result<()> {
    let mut out = super::create(&folder.join("job.out"))?;
    let processes = Vec::from_iter((0..job.shape.ranks).map(Process::new));
    for process in &processes {
        process.start(job, &mut out)?;
    }
    let mut operations = Vec::from_iter(processes.iter().map(|process| job.operations(process.rank)));
    for _ in 0..job.shape.rounds {
        for (process, operation) in processes.iter().zip(operations.iter_mut().filter_map(Iterator::next)) {
            process.call(&operation, &mut out)?;
            for line in 0..other_lines {
                process.other_line(operation.round, line, &mut out)?;
            }
        }
    }
    Ok(out.flush()?)
}

struct Process {
    rank: u32,
    /// What stands before each of NCCL's messages.
    prefix: String,
}

impl Process {
    fn new(rank: u32) -> Process {
        let pid = 400_000 + rank;
        Process { rank, prefix: format!("{rank:4}: {}:{pid}:{pid} [{}] NCCL INFO", host_name(rank), gpu(rank)) }
    }

    fn pointer(&self, slot: u32) -> u64 {
        0x55d5_0000_0000 + (u64::from(self.rank) << 24) + (u64::from(slot) << 12)
    }

    fn start(&self, job: &Job, out: &mut impl Write) -> Result<()> {
        let prefix = &self.prefix;
        let device = gpu(self.rank);
        writeln!(out, "{prefix} cudaDriverVersion 12080\n{prefix} NCCL version 2.27.7+cuda12.8")?;
        for group in job.groups(self.rank) {
            let place = group.place_of(self.rank);
            let init = format!(
                "ncclCommInitRankConfig comm {:#x} rank {place} nranks {} cudaDev {device} nvmlDev {device} busId {device}b000 commId {:#x}",
                self.pointer(group.slot),
                group.size,
                0x7f_8c49_0000_0000 + group.id()
            );
            writeln!(out, "{prefix} {init} - Init START")?;
            writeln!(out, "{prefix} {CHANNELS} coll channels, 0 collnet channels, 0 nvls channels, 8 p2p channels")?;
            let next_place = (place + 1) % group.size;
            let next = group.member(next_place);
            let is_local = next / RANKS_PER_HOST == self.rank / RANKS_PER_HOST;
            let route = if is_local { "via P2P/CUMEM" } else { "[send] via NET/IB/0/GDRDMA" };
            for channel in 0..CHANNELS {
                writeln!(
                    out,
                    "{prefix} Channel {channel:02}/0 : {place}[{device}] -> {next_place}[{}] {route}",
                    gpu(next)
                )?;
            }
            writeln!(out, "{prefix} {init} - Init COMPLETE")?;
        }
        Ok(())
    }

    fn call(&self, operation: &Operation, out: &mut impl Write) -> Result<()> {
        let Operation { group, seq, round, .. } = operation;
        let prefix = &self.prefix;
        let name = match operation.collective {
            Collective::AllReduce => "AllReduce",
            Collective::AllGather => "AllGather",
            Collective::ReduceScatter => "ReduceScatter",
        };
        let count = operation.input_elements().min(operation.output_elements());
        let buffer = 0x7f40_0000_0000 + 512 * below(1 << 24, &[(*round).into(), self.rank.into()]);
        writeln!(
            out,
            "{prefix} {name}: opCount {seq:x} sendbuff {buffer:#x} recvbuff {buffer:#x} count {count} datatype {BFLOAT16} op 0 root 0 \
             comm {:#x} [nranks={}] stream 0x55b6a98daaf0",
            self.pointer(group.slot),
            group.size
        )?;
        if group.place_of(self.rank) == 0 {
            writeln!(out, "{prefix} {name}: {} Bytes -> Algo RING proto SIMPLE channel{{Lo..Hi}}={{0..3}}", 2 * count)?;
        }
        Ok(())
    }

    fn other_line(&self, round: u32, line: u32, out: &mut impl Write) -> Result<()> {
        let Process { rank, prefix } = self;
        let noise = below(1 << 32, &[round.into(), line.into(), (*rank).into()]);
        if line.is_multiple_of(2) {
            writeln!(
                out,
                "{rank:4}: [2026-01-02 03:04:05] iteration #{round} | lr 3.0E-04 | loss 2.{noise} | grad norm 1.02"
            )?;
        } else {
            writeln!(out, "{prefix} channel.cc:42 Cuda Alloc Size 1216 pointer 0x7f40{noise:08x}")?;
        }
        Ok(())
    }
}

fn gpu(rank: u32) -> u32 {
    rank % RANKS_PER_HOST
}
