//! Jobs whose truth is known, written as PyTorch traces or as captures.

use crate::harness::Job;
use crate::synthetic::{EPOCH, Writer};
use cclscope_capture::abi;
use serde_json::{Value, json};
use std::collections::HashMap;

pub const MS: i64 = 1_000_000;

#[derive(Clone)]
pub struct Kernel {
    pub name: String,
    pub start: i64,
    pub end: i64,
    pub args: Value,
}

/// Each step happens after those before it on its ranks. Rank `r` is GPU `r % per_host` of `node{r / per_host}`.
pub struct MadeUp {
    pub now: Vec<i64>,
    pub kernels: Vec<Vec<Kernel>>,
    pub per_host: usize,
    counts: HashMap<String, u64>,
    random: u64,
}

impl MadeUp {
    pub fn new(ranks: usize, per_host: usize, seed: u64) -> MadeUp {
        MadeUp {
            now: vec![MS; ranks],
            kernels: vec![Vec::new(); ranks],
            per_host,
            counts: HashMap::new(),
            random: seed,
        }
    }

    pub fn below(&mut self, limit: i64) -> i64 {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) as i64 % limit.max(1)
    }

    pub fn kernel(&mut self, rank: usize, name: &str, end: i64, args: Value) {
        self.kernels[rank].push(Kernel { name: name.to_owned(), start: self.now[rank], end, args });
        self.now[rank] = end + 1000;
    }

    /// It takes up to 3% longer.
    pub fn compute(&mut self, rank: usize, nanos: i64) {
        let end = self.now[rank] + nanos + self.below(nanos * 3 / 100);
        self.kernel(rank, "gemm", end, json!({}));
    }

    fn together(&mut self, comm: &str, group: &[usize], nanos: i64, parts: Vec<(usize, Value)>) {
        let seq = *self.counts.entry(comm.to_owned()).and_modify(|count| *count += 1).or_insert(1);
        let last = parts.iter().map(|part| self.now[part.0]).max().unwrap();
        for (rank, mut args) in parts {
            let common = json!({
                "Process Group Name": comm, "Process Group Ranks": format!("{group:?}"), "Group size": group.len(),
                "Seq": seq, "dtype": "Float",
            });
            args.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
            let end = last + nanos + self.below(3000);
            self.kernel(rank, "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)", end, args);
        }
    }

    /// `op` is PyTorch's name, and `count` the floats that each rank puts in.
    pub fn collective(&mut self, comm: &str, group: &[usize], op: &str, count: u64, nanos: i64) {
        let args = json!({"Collective name": op, "In msg nelems": count});
        self.together(comm, group, nanos, group.iter().map(|&rank| (rank, args.clone())).collect());
    }

    pub fn all_reduce(&mut self, comm: &str, group: &[usize], nanos: i64) {
        self.collective(comm, group, "allreduce", 1000, nanos);
    }

    pub fn transfer(&mut self, comm: &str, group: &[usize], from: usize, to: usize, nanos: i64) {
        let place = |rank| group.iter().position(|&member| member == rank);
        let send = json!({"Collective name": "send", "In msg nelems": 1000, "Dst Rank": place(to)});
        let receive = json!({"Collective name": "recv", "In msg nelems": 1000, "Src Rank": place(from)});
        self.together(comm, group, nanos, vec![(from, send), (to, receive)]);
    }

    /// `clock` gives what a host's clock reads at a true time.
    pub fn trace(&self, rank: usize, clock: &dyn Fn(usize, i64) -> i64) -> Value {
        let host = rank / self.per_host;
        let event = |(index, kernel): (usize, &Kernel)| {
            let (start, mut args) = (clock(host, kernel.start), kernel.args.clone());
            // Ranks disagree on these.
            args["correlation"] = json!(index + rank * 7);
            args["External id"] = json!(index * (rank + 1));
            args["device"] = json!(rank % self.per_host);
            let (ts, dur) = (start as f64 / 1e3, (clock(host, kernel.end) - start) as f64 / 1e3);
            json!({"ph": "X", "cat": "kernel", "name": kernel.name, "pid": 0, "tid": 7, "ts": ts, "dur": dur, "args": args})
        };
        json!({
            "schemaVersion": 1, "baseTimeNanoseconds": EPOCH, "host_name": format!("node{host}"),
            "distributedInfo": {"rank": rank, "world_size": self.now.len()},
            "deviceProperties": [{"id": rank % self.per_host, "name": "H100"}],
            "traceEvents": self.kernels[rank].iter().enumerate().map(event).collect::<Vec<_>>(),
        })
    }

    pub fn traces_with(&self, clock: &dyn Fn(usize, i64) -> i64) -> Job {
        let job = Job::new();
        (0..self.now.len())
            .for_each(|rank| job.put(&format!("{rank}.pt.trace.json"), self.trace(rank, clock).to_string()));
        job
    }

    pub fn traces(&self) -> Job {
        self.traces_with(&|_, time| time)
    }

    /// With a folder for each host. The job has one communicator of all ranks, and only all-reduces and transfers.
    pub fn captures_with(&self, clock: &dyn Fn(usize, i64) -> i64) -> Job {
        let job = Job::new();
        for (rank, kernels) in self.kernels.iter().enumerate() {
            let (host, comm) = (rank / self.per_host, Some((7, rank as u32, self.now.len() as u32)));
            let mut writer = Writer::new(&format!("node{host}"), clock(host, 0), Some(rank as u32), "", comm);
            let (since, mut counts) = (|time| clock(host, time) - clock(host, 0), HashMap::new());
            for (tag, Kernel { start, end, args, .. }) in (0..).zip(kernels).filter(|(_, kernel)| kernel.name != "gemm")
            {
                let (op, peer) = match args["Collective name"].as_str().unwrap() {
                    "send" => (abi::CCLSCOPE_OP_SEND, args["Dst Rank"].as_u64()),
                    "recv" => (abi::CCLSCOPE_OP_RECV, args["Src Rank"].as_u64()),
                    _ => (abi::CCLSCOPE_OP_ALL_REDUCE, None),
                };
                let seq = *counts.entry((op, peer)).and_modify(|count| *count += 1).or_insert(0);
                writer.plan_as(tag, op, seq, peer.map(|peer| peer as u32)).work(tag, since(*start), since(*end));
            }
            job.put(&format!("node{host}/{rank}.ccls"), &writer.flush(since(self.now[rank])).bytes);
        }
        job
    }
}

/// Ranks count through TP, then DP, then PP. `work` gives a rank's time for a layer.
pub fn three_dimensions([tp, dp, pp]: [usize; 3], seed: u64, work: impl Fn(usize, usize) -> i64) -> MadeUp {
    let mut job = MadeUp::new(tp * dp * pp, 4, seed);
    let rank = |t: usize, d: usize, stage: usize| t + tp * (d + dp * stage);
    for _step in 0..6 {
        for (d, is_forward) in (0..dp).flat_map(|d| [(d, true), (d, false)]) {
            for position in (0..4 * pp).map(|index| index % pp) {
                let place = |position| if is_forward { position } else { pp - 1 - position };
                let (stage, group) =
                    (place(position), (0..tp).map(|t| rank(t, d, place(position))).collect::<Vec<_>>());
                group.iter().for_each(|&member| job.compute(member, work(member, stage)));
                if tp > 1 {
                    job.all_reduce(&format!("tp{d}.{stage}"), &group, 100_000);
                }
                for t in (0..tp).filter(|_| position + 1 < pp) {
                    let pipeline: Vec<_> = (0..pp).map(|stage| rank(t, d, stage)).collect();
                    job.transfer(
                        &format!("pp{t}.{d}"),
                        &pipeline,
                        pipeline[stage],
                        pipeline[place(position + 1)],
                        50_000,
                    );
                }
            }
        }
        for (t, stage) in (0..tp).flat_map(|t| (0..pp).map(move |stage| (t, stage))) {
            job.all_reduce(&format!("dp{t}.{stage}"), &(0..dp).map(|d| rank(t, d, stage)).collect::<Vec<_>>(), 2 * MS);
        }
        job.all_reduce("world", &(0..tp * dp * pp).collect::<Vec<_>>(), 30_000);
    }
    job
}

/// Compute and an all-reduce of all ranks, so many times.
pub fn data_parallel(ranks: usize, per_host: usize, steps: usize, work: impl Fn(usize, usize) -> i64) -> MadeUp {
    let mut job = MadeUp::new(ranks, per_host, 1);
    for step in 0..steps {
        (0..ranks).for_each(|rank| job.compute(rank, work(rank, step)));
        job.all_reduce("0", &(0..ranks).collect::<Vec<_>>(), 200_000);
    }
    job
}
