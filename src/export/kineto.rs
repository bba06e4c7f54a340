//! Each rank's operations and kernels as PyTorch's profiler writes them, for HTA and TraceLens.

use super::file;
use crate::model::{Activity, Entry, Interval, Job, Rank, State, Task, Time, datatype, op};
use anyhow::{Result, ensure};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const START: &str = "{\"schemaVersion\": 1, \"exporter\": \"cclscope\",\n";
/// Each communicator gets a stream of its own, from this number on.
const FIRST_COMM_STREAM: u64 = 1000;
/// PyTorch's default stream has this number in its traces.
const DEFAULT_STREAM: u64 = 7;
/// Like PyTorch, a kernel lists the ranks of a communicator only up to so many, and otherwise its first ranks and its
/// last. The whole list in every kernel would grow with the square of the ranks.
const MOST_LISTED_RANKS: usize = 30;

/// An entry with its operation's number.
struct Numbered<'a> {
    entry: &'a Entry,
    seq: u64,
}

/// What every kernel says about its communicator.
struct Group {
    /// In order.
    members: Vec<Rank>,
    listed: String,
    /// Whether a reader needs the whole list, in the header, to tell which rank has a place in the group.
    needs_config: bool,
}

impl Group {
    fn new(members: Vec<Rank>) -> Group {
        let mut words = Vec::from_iter(members.iter().map(Rank::to_string));
        let is_cut = words.len() > MOST_LISTED_RANKS;
        if is_cut {
            words.splice(MOST_LISTED_RANKS - 1..words.len() - 1, ["...".to_owned()]);
        }
        let places_are_ranks = members.iter().zip(0..).all(|(rank, place)| rank.0 == place);
        Group { members, listed: format!("[{}]", words.join(", ")), needs_config: is_cut && !places_are_ranks }
    }

    fn place(&self, rank: Rank) -> Option<usize> {
        self.members.binary_search(&rank).ok()
    }
}

/// Writes a trace for each rank into the folder. Returns how many operations they have.
pub fn write_all(job: &Job, folder: &Path) -> Result<usize> {
    let has_kernels =
        job.entries.iter().any(|entry| entry.gpu.is_some()) || job.ranks.values().any(|data| !data.tasks.is_empty());
    ensure!(has_kernels, "the input has no kernel with a start and an end");
    let mut operations: BTreeMap<Rank, Vec<Numbered>> = BTreeMap::new();
    for &rank in job.ranks.keys() {
        let path = trace_path(folder, rank);
        ensure!(
            !path.exists() || is_ours(&path),
            "{} is there already, and is no export of cclscope's",
            path.display()
        );
        operations.insert(rank, Vec::new());
    }
    for instance in &job.instances {
        for entry in job.entries_of(instance).iter().filter(|entry| entry.state == State::Done) {
            operations.entry(entry.rank).or_default().push(Numbered { entry, seq: instance.seq });
        }
    }
    let groups = Vec::from_iter(job.comms.iter().map(|comm| Group::new(comm.members.iter().copied().collect())));
    file::make_folder(folder)?;
    let write_rank = |(&rank, operations): (&Rank, &Vec<Numbered>)| {
        file::write(&trace_path(folder, rank), |out| {
            Trace { job, groups: &groups, out, kernels: 0 }.write(rank, operations)
        })
    };
    operations.par_iter().map(write_rank).sum()
}

fn trace_path(folder: &Path, rank: Rank) -> PathBuf {
    folder.join(format!("rank{rank}_trace.json"))
}

fn is_ours(path: &Path) -> bool {
    let mut start = [0; START.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == START.as_bytes()
}

#[derive(Serialize)]
struct GroupConfig<'a> {
    pg_name: &'a str,
    ranks: &'a [Rank],
}

/// One span of a trace.
#[derive(Serialize)]
struct Event<'a> {
    args: EventArguments<'a>,
    cat: &'a str,
    dur: i64,
    name: &'a str,
    ph: &'static str,
    pid: u32,
    tid: u64,
    ts: i64,
}

/// A launch has only the ids, a kernel also its place, and an operation's kernel the rest.
#[derive(Default, Serialize)]
struct EventArguments<'a> {
    #[serde(rename = "Collective name", skip_serializing_if = "Option::is_none")]
    collective_name: Option<&'a str>,
    #[serde(rename = "Dst Rank", skip_serializing_if = "Option::is_none")]
    destination: Option<usize>,
    #[serde(rename = "External id")]
    external_id: u64,
    #[serde(rename = "Group size", skip_serializing_if = "Option::is_none")]
    group_size: Option<u32>,
    #[serde(rename = "In msg nelems", skip_serializing_if = "Option::is_none")]
    elements_in: Option<u64>,
    #[serde(rename = "In split size", skip_serializing_if = "Option::is_none")]
    splits_in: Option<&'a str>,
    #[serde(rename = "Out msg nelems", skip_serializing_if = "Option::is_none")]
    elements_out: Option<u64>,
    #[serde(rename = "Out split size", skip_serializing_if = "Option::is_none")]
    splits_out: Option<&'a str>,
    #[serde(rename = "Process Group Description", skip_serializing_if = "Option::is_none")]
    group_description: Option<&'a str>,
    #[serde(rename = "Process Group Name", skip_serializing_if = "Option::is_none")]
    group_name: Option<&'a str>,
    #[serde(rename = "Process Group Ranks", skip_serializing_if = "Option::is_none")]
    group_ranks: Option<&'a str>,
    #[serde(rename = "Rank", skip_serializing_if = "Option::is_none")]
    rank: Option<usize>,
    #[serde(rename = "Seq", skip_serializing_if = "Option::is_none")]
    seq: Option<u64>,
    #[serde(rename = "Src Rank", skip_serializing_if = "Option::is_none")]
    source: Option<usize>,
    correlation: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dtype: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stream: Option<u64>,
}

/// A kernel or a copy, which is written with a launch of its own.
struct Kernel<'a> {
    name: &'a str,
    category: &'a str,
    stream: u64,
    interval: Interval,
    call: Option<Interval>,
    arguments: EventArguments<'a>,
}

/// HTA rounds fractions inward, and then fails on what is shorter than a microsecond. So times are whole microseconds.
fn micros(time: Time) -> i64 {
    (time.0 + 500) / 1000
}

fn event<'a>(cat: &'a str, name: &'a str, interval: Interval, args: EventArguments<'a>) -> Event<'a> {
    let ts = micros(interval.start);
    Event { args, cat, dur: (micros(interval.end) - ts).max(1), name, ph: "X", pid: 0, tid: 0, ts }
}

struct Trace<'a, W> {
    job: &'a Job,
    groups: &'a [Group],
    out: W,
    /// How many have been written. That number ties a kernel to its launch.
    kernels: u64,
}

impl<'a, W: Write> Trace<'a, W> {
    /// Returns how many of the operations have a kernel.
    fn write(mut self, rank: Rank, operations: &[Numbered<'a>]) -> io::Result<usize> {
        self.header(rank, operations)?;
        let mut count = 0;
        for &Numbered { entry, seq } in operations {
            let Some(interval) = entry.gpu else { continue };
            self.kernel(Kernel {
                name: &format!("ncclDevKernel_{}", op::kernel_name(entry.op)),
                category: "kernel",
                stream: FIRST_COMM_STREAM + entry.series.comm.0 as u64,
                interval,
                call: entry.call,
                arguments: self.arguments(entry, seq),
            })?;
            count += 1;
        }
        for task in self.job.ranks[&rank].tasks.iter().filter(|task| task.activity != Activity::Operation) {
            self.task(task)?;
        }
        self.out.write_all(b"\n]}\n")?;
        Ok(count)
    }

    fn header(&mut self, rank: Rank, operations: &[Numbered]) -> io::Result<()> {
        let world = self.job.ranks.keys().next_back().map_or(0, |last| u64::from(last.0) + 1);
        // HTA finds the rank by a pattern that needs these spaces.
        write!(
            self.out,
            "{START}\"distributedInfo\": {{\"backend\": \"nccl\", \"rank\": {rank}, \"world_size\": {world}"
        )?;
        let mut configs = Vec::new();
        for comm in BTreeSet::from_iter(operations.iter().map(|operation| operation.entry.series.comm)) {
            let group = &self.groups[comm.0];
            if group.needs_config {
                configs.push(GroupConfig { pg_name: &self.job.comm(comm).name, ranks: &group.members });
            }
        }
        if !configs.is_empty() {
            write!(self.out, ", \"pg_config\": {}", serde_json::to_string(&configs)?)?;
        }
        writeln!(self.out, "}},")?;
        if let Some(host) = &self.job.ranks[&rank].info.host {
            writeln!(self.out, "\"host_name\": {},", json!(host))?;
        }
        let name = json!({"name": self.job.describe(rank)});
        let process = json!({"ph": "M", "name": "process_name", "pid": 0, "tid": 0, "ts": 0, "args": name});
        write!(self.out, "\"traceEvents\": [\n{process}")
    }

    fn arguments(&self, entry: &Entry, seq: u64) -> EventArguments<'a> {
        let comm = self.job.comm(entry.series.comm);
        let group = &self.groups[entry.series.comm.0];
        let datatype = entry.datatype.and_then(datatype::named);
        let whole = entry.bytes.map(|bytes| bytes / datatype.map_or(1, |datatype| datatype.bytes));
        let of_one_rank = whole.map(|whole| whole / u64::from(comm.size.unwrap_or(1).max(1)));
        let peer = entry.peer.and_then(|peer| group.place(peer));
        EventArguments {
            collective_name: Some(op::torch_name(entry.op)),
            dtype: Some(datatype.map_or("Byte", |datatype| datatype.torch_names[0])),
            elements_in: if matches!(entry.op, op::ALL_GATHER | op::GATHER) { of_one_rank } else { whole },
            elements_out: if matches!(entry.op, op::REDUCE_SCATTER | op::SCATTER) { of_one_rank } else { whole },
            splits_in: Some("[]"),
            splits_out: Some("[]"),
            seq: Some(seq),
            rank: group.place(entry.rank),
            destination: peer.filter(|_| entry.sends()),
            source: peer.filter(|_| !entry.sends()),
            group_size: comm.size,
            group_name: Some(&comm.name),
            group_description: Some(comm.description.as_deref().unwrap_or("undefined")),
            group_ranks: Some(&group.listed),
            ..EventArguments::default()
        }
    }

    fn task(&mut self, task: &Task) -> io::Result<()> {
        self.kernel(Kernel {
            name: &task.name,
            category: if task.activity == Activity::Memory || task.name.starts_with("Memcpy") {
                "gpu_memcpy"
            } else {
                "kernel"
            },
            stream: task.lane_id.unwrap_or(DEFAULT_STREAM),
            interval: task.interval,
            call: None,
            arguments: EventArguments::default(),
        })
    }

    fn kernel(&mut self, Kernel { name, category, stream, interval, call, arguments }: Kernel) -> io::Result<()> {
        self.kernels += 1;
        let id = self.kernels;
        let call = call.unwrap_or(Interval::new(interval.start, interval.start));
        let ids = EventArguments { correlation: id, external_id: id, ..EventArguments::default() };
        self.event(Event { pid: 1, tid: 1, ..event("cuda_runtime", "cudaLaunchKernel", call, ids) })?;
        let arguments =
            EventArguments { correlation: id, external_id: id, stream: Some(stream), device: Some(0), ..arguments };
        self.event(Event { tid: stream, ..event(category, name, interval, arguments) })
    }

    fn event(&mut self, event: Event) -> io::Result<()> {
        self.out.write_all(b",\n")?;
        Ok(serde_json::to_writer(&mut self.out, &event)?)
    }
}
