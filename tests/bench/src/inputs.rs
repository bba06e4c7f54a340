//! The inputs. Each function returns how many spans a timeline of it has, or says what it has planted.

use anyhow::Result;
use cclscope_capture::stock::{Stamped, StockEvent};
use cclscope_capture::*;
use serde_json::json;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

const EPOCH: i64 = 1_790_000_000_000_000_000;
const ALL_REDUCE: Op = Op(abi::CCLSCOPE_OP_ALL_REDUCE as u8);

/// The same for the same arguments.
pub fn noise(a: u64, b: u64, below: u64) -> i64 {
    let mix = |word: u64| (word ^ word >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    ((mix(mix(a.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ b) ^ 1) >> 20) % below) as i64
}

/// Eight ranks with four buffers each, whose all-reduces have 30 copies.
pub fn npkit(folder: &Path, launches: u64) -> Result<u64> {
    for rank in 0..8 {
        for (name, text) in
            [("gpu_clock_rate", "1410000"), ("cpu_clock_period_num", "1"), ("cpu_clock_period_den", "1000000000")]
        {
            fs::write(folder.join(format!("{name}_rank_{rank}")), text)?;
        }
        fs::write(folder.join(format!("cpu_events_rank_{rank}_channel_0")), "")?;
        for buffer in 0..4 {
            let mut bytes = Vec::new();
            for launch in 0..launches {
                let mut add = |id: u128, size: u128, time: i64| {
                    bytes.extend((id | size << 8 | (time as u128) << 64).to_le_bytes())
                };
                let mut ticks = launch as i64 * 1_410_000;
                add(0x34, 0, EPOCH + launch as i64 * 1_000_000);
                add(0x33, 0, ticks);
                add(1, 1 << 24, ticks + 100);
                for edge in 0..60 {
                    ticks += 2000 + noise(launch * 64 + edge, rank * 4 + buffer, 9000);
                    add(0x25 + u128::from(edge % 2), 1 << 19, ticks);
                }
                add(2, 1 << 24, launch as i64 * 1_410_000 + 700_000);
            }
            fs::write(folder.join(format!("gpu_events_rank_{rank}_buf_{buffer}")), bytes)?;
        }
    }
    Ok(32 * 31 * launches)
}

/// One rank's capture. Eight share a host, whose wall clock is off by up to 2 ms.
struct Capture {
    out: BufWriter<File>,
    chunks: ChunkWriter,
    data: DataChunk,
}

impl Capture {
    fn new(folder: &Path, rank: u32, mut meta: Vec<Meta>) -> Result<Capture> {
        let (host, started_wall) = (format!("node{}", rank / 8), EPOCH + noise((rank / 8).into(), 0, 2_000_000));
        meta.push(Meta::Process(Process { host, pid: rank + 1, started_wall, rank: Some(rank), ..Process::default() }));
        let (name, pci) = ("made up".to_owned(), String::new());
        meta.push(Meta::Device(Device {
            id: 0,
            backend: Backend::Cuda,
            ordinal: rank % 8,
            name,
            pci,
            ticks_per_second: 1_000_000_000,
        }));
        let sample = |time: i64| {
            Meta::Clock(ClockSample {
                device: 0,
                ticks: Ticks(time as u64),
                before: HostNanos(time - 500),
                after: HostNanos(time + 500),
            })
        };
        meta.extend([1000, 1_000_000_000_000].map(sample));
        let (chunks, mut out) = (
            ChunkWriter::new(rank.into(), HostNanos(0)),
            BufWriter::new(File::create(folder.join(format!("{rank}.ccls")))?),
        );
        out.write_all(&chunks.meta(&meta))?;
        Ok(Capture { out, chunks, data: DataChunk::default() })
    }

    fn flush(&mut self, time: i64) -> Result<()> {
        Ok(self.out.write_all(&self.chunks.data(&mut self.data, HostNanos(time)))?)
    }
}

fn comm(handle: u32, id: u64, rank: u32, size: u32, interposed: bool) -> Meta {
    Meta::Comm(Comm { handle, id: CommId(id), rank: CommRank(rank), size, interposed, ..Comm::default() })
}

fn record(time: i64, code: u32, payload: u32) -> Record {
    Record { time: Ticks(time as u64), code, payload }
}

/// Sixteen ranks with probes, whose all-reduces of 100 records each have 19 primitives of two slices.
pub fn probes(folder: &Path, calls: u32) -> Result<u64> {
    for rank in 0..16 {
        let owners = [Owner::Channels { comm: 1 }, Owner::Groups { comm: 1, channel: 0 }];
        let mut meta: Vec<_> =
            (0..).zip(owners).map(|(first, owner)| Meta::Rings(Rings { first, count: 1, device: 0, owner })).collect();
        meta.extend(
            [(7, "recvReduceSend"), (16, "wait for peer"), (17, "reduce-copy")]
                .map(|(key, text)| Meta::Name { key, text: text.to_owned() }),
        );
        let mut capture = Capture::new(
            folder,
            rank,
            [meta, vec![comm(1, 0x5eed_cafe_f00d_1234, rank, 16, false), Meta::Exit]].concat(),
        )?;
        for seq in 0..calls {
            let (call, start) = (
                Call { comm: 1, op: ALL_REDUCE, datatype: 7, seq: seq.into(), bytes: 1 << 24, peer: None },
                1_000_000 * (i64::from(seq) + 1),
            );
            let shares = vec![Share { first_channel: 0, channels: 1, bytes: Some(1 << 24) }];
            let work = Work {
                call,
                tag: seq,
                algorithm: 1,
                protocol: 2,
                peer: None,
                registered: false,
                events: EventMask(14),
                detail: Detail::Recorded,
                shares,
            };
            capture.data.add_host_events(1, [(HostNanos(start - 9000), HostEvent::Work(work))]);
            let peers =
                [(abi::CCLSCOPE_CODE_RECV_PEER, (rank + 15) % 16), (abi::CCLSCOPE_CODE_SEND_PEER, (rank + 1) % 16)];
            let (wait, copy) = ((abi::CCLSCOPE_CODE_PHASE | 16, 1 << 18), (abi::CCLSCOPE_CODE_PHASE | 17, 1 << 18));
            let steps = [(abi::CCLSCOPE_CODE_PRIMITIVE | 7, 1 << 19), wait, copy, wait, copy].repeat(19);
            let (mut time, mut records) = (start, Vec::new());
            for (code, payload) in [(abi::CCLSCOPE_CODE_GROUP_BEGIN, seq)]
                .into_iter()
                .chain(peers)
                .chain(steps)
                .chain([(abi::CCLSCOPE_CODE_GROUP_END, 0)])
            {
                time += 32 * noise(time as u64, rank.into(), 200);
                records.push(record(time, code, payload));
            }
            capture.data.add_records(
                0,
                0,
                &[
                    record(start, abi::CCLSCOPE_CODE_WORK_BEGIN, seq),
                    record(start + 700_000, abi::CCLSCOPE_CODE_WORK_END, seq),
                ],
            );
            capture.data.add_records(1, 0, &records);
            if seq % 20 == 19 || seq + 1 == calls {
                capture.flush(start + 900_000)?;
            }
        }
    }
    Ok(16 * u64::from(calls) * (3 + 19 * 5))
}

pub struct Planted {
    pub straggler: u32,
    /// To the next rank.
    pub slow_sender: u32,
    pub missing: u32,
}

/// Stock ranks with a stamp pair for each operation. Each step is an all-reduce of them all, and ten of them have a network
/// step to the next rank. The last one hangs.
pub fn cluster(folder: &Path, ranks: u32, steps: u32) -> Result<Planted> {
    const STEP: i64 = 10_000_000;
    let planted = Planted { straggler: ranks / 3, slow_sender: ranks / 4 * 2, missing: ranks - 3 };
    for rank in 0..ranks {
        let rings = Meta::Rings(Rings { first: 0, count: 1, device: 0, owner: Owner::Stamps });
        let mut capture = Capture::new(folder, rank, vec![rings, comm(1, 1, rank, ranks, true)])?;
        let (mut events, mut records) = (Vec::new(), Vec::new());
        for step in 0..steps {
            let (base, is_last) = (STEP * (i64::from(step) + 1), step + 1 == steps);
            let mut add = |call: Call, tag, start: i64, end: Option<i64>| {
                let stamped = HostEvent::Stock(StockEvent::Stamped(Stamped { call, tag, shared: false }));
                events.extend(
                    [(9000, HostEvent::CallBegin(call)), (8000, stamped), (2000, HostEvent::CallEnd)]
                        .map(|(early, event)| (HostNanos(start - early), event)),
                );
                records.push(record(start, abi::CCLSCOPE_CODE_WORK_BEGIN, tag));
                records.extend(end.map(|end| record(end, abi::CCLSCOPE_CODE_WORK_END, tag)));
            };
            let late = if rank == planted.straggler { 2_000_000 } else { noise(step.into(), rank.into(), 100_000) };
            let call = Call { comm: 1, op: ALL_REDUCE, datatype: 9, seq: step.into(), bytes: 1 << 26, peer: None };
            if !is_last || rank != planted.missing {
                add(
                    call,
                    step,
                    base + late,
                    (!is_last).then_some(base + 4_000_000 + noise(rank.into(), step.into(), 3000)),
                );
            }
            if step % (steps / 10) == 1 {
                let (comm, peer, seq) = (CommId(1), CommRank((rank + 1) % ranks), step.into());
                let transfer = Transfer {
                    comm,
                    rank: CommRank(rank),
                    op: ALL_REDUCE,
                    seq,
                    channel: 0,
                    peer,
                    step: 0,
                    bytes: 1 << 22,
                    is_send: true,
                    is_end: false,
                };
                let nanos = if rank == planted.slow_sender { 1_500_000 } else { 300_000 };
                events.extend([(0, false), (nanos, true)].map(|(after, is_end)| {
                    (HostNanos(base + 2_100_000 + after), HostEvent::Transfer(Transfer { is_end, ..transfer }))
                }));
            }
            if step % 10 == 9 || is_last {
                capture.data.add_host_events(1, events.drain(..));
                capture.data.add_records(0, 0, &std::mem::take(&mut records));
                capture.flush(base + STEP - 20_000)?;
            }
        }
        capture.flush(STEP * i64::from(steps) + 5_000_000_000)?;
    }
    Ok(planted)
}

/// Four ranks' traces as PyTorch lays them out, with shapes. Returns how many collectives they have.
pub fn pytorch(folder: &Path, steps: u64) -> Result<u64> {
    for rank in 0..4 {
        let (mut out, mut id) = (BufWriter::new(File::create(folder.join(format!("rank{rank}_trace.json")))?), 0u64);
        write!(
            out,
            "{{\n  \"schemaVersion\": 1,\n  \"deviceProperties\": [],\n  \"distributedInfo\": {{\"backend\": \"nccl\", \"rank\": {rank}, \"world_size\": 4}},\n  \"traceEvents\": ["
        )?;
        let mut event = |category: &str, name: &str, thread: u32, time: u64, nanos: u64, args: serde_json::Value| {
            let args = args
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, value)| format!("\"{key}\": {value}"))
                .collect::<Vec<_>>()
                .join(", ");
            let (pid, ts, dur) =
                (if thread < 100 { 0 } else { thread }, 4_458_676_000_000.0 + time as f64 / 1e3, nanos as f64 / 1e3);
            write!(
                out,
                "\n  {{\n    \"ph\": \"X\", \"cat\": \"{category}\", \"name\": \"{name}\", \"pid\": {pid}, \"tid\": {thread},\n    \"ts\": {ts:.3}, \"dur\": {dur:.3},\n    \"args\": {{\n      {args}\n    }}\n  }},"
            )
        };
        for step in 0..steps {
            event(
                "user_annotation",
                &format!("ProfilerStep#{step}"),
                4242,
                step * 100_000_000,
                99_990_000,
                json!({"External id": 0}),
            )?;
            for index in 0..1000 {
                id += 1;
                let (time, width) = (step * 100_000_000 + index * 99_000 + 5000, 1024 << (index % 3));
                let shapes = json!({"External id": id, "Record function id": id, "Ev Idx": id, "Concrete Inputs": ["", ""], "Input type": ["c10::BFloat16", "c10::BFloat16"],
                                    "Input Strides": [[width, 1], [4096, 1]], "Input Dims": [[8192, width], [width, 4096]]});
                let mut args = json!({"External id": id, "queued": 0, "device": 0, "context": 1, "stream": 7, "correlation": id, "registers per thread": 168,
                                      "shared memory": 0, "blocks per SM": 1.0, "warps per SM": 12.0, "grid": [132, 1, 1], "block": [384, 1, 1]});
                let (name, kernel, stream) = match index % 50 {
                    49 => (
                        "record_param_comms",
                        "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
                        20,
                    ),
                    _ => (
                        "aten::mm",
                        "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_execute_segment_k_off_kernel",
                        7,
                    ),
                };
                let collective = json!({"Collective name": "allreduce", "In msg nelems": 1 << 20, "Out msg nelems": 1 << 20, "Group size": 4, "dtype": "Float", "stream": 20,
                                        "In split size": "[]", "Out split size": "[]", "Process Group Name": "0", "Process Group Ranks": "[0, 1, 2, 3]"});
                collective
                    .as_object()
                    .into_iter()
                    .flatten()
                    .filter(|_| stream == 20)
                    .for_each(|(key, value)| args[key] = value.clone());
                event("cpu_op", name, 4242, time, 30_000, shapes.clone())?;
                (1..4).try_for_each(|inner| {
                    event("cpu_op", "aten::as_strided", 4242, time + inner * 4000, 2500, shapes.clone())
                })?;
                event(
                    "cuda_runtime",
                    "cudaLaunchKernel",
                    4242,
                    time + 20_000,
                    6000,
                    json!({"External id": id, "cbid": 211, "correlation": id}),
                )?;
                let late = noise(id, rank, 20_000) as u64;
                event("kernel", kernel, stream, time + 30_000 + late, 80_000 - late, args)?;
            }
        }
        write!(
            out,
            "\n  {{\"ph\": \"i\", \"s\": \"g\", \"name\": \"Record Window End\", \"pid\": \"\", \"tid\": \"\", \"ts\": {}}}\n  ]\n}}",
            4_458_676_000_000 + steps * 100_000
        )?;
    }
    Ok(20 * steps)
}
