//! What must hold for any input, tried on seeded random ones.

use crate::harness::{Job, cclscope, succeed};
use crate::import::dump;
use crate::made_up::{Kernel, MS, MadeUp};
use crate::npkit::records;
use crate::synthetic::{BLOCK, EPOCH, WORKS, device_with_rings};
use crate::timeline::{Slice, Timeline};
use cclscope_capture::{Call, ChunkWriter, Comm, CommId, CommRank, DataChunk, Detail, EventMask};
use cclscope_capture::{HostEvent, HostNanos, Meta, Op, Process, Record, Share, Ticks, Work, abi};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use std::fs;

const MICROSECOND: i64 = 1000;
const HOUR: i64 = 3_600_000 * MS;

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(12),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Default::default()
    }
}

/// All-reduces and transfers on one communicator, with irregular times and one slow rank.
fn random_job(hosts: usize, per_host: usize, seed: u64) -> MadeUp {
    let ranks = hosts * per_host;
    let all = Vec::from_iter(0..ranks);
    let mut job = MadeUp::new(ranks, per_host, seed);
    let slow = job.below(ranks as i64) as usize;
    for _ in 0..12 + job.below(12) {
        let common = MS + job.below(5 * MS);
        for rank in 0..ranks {
            job.compute(rank, if rank == slow { 2 * common } else { common });
        }
        if job.below(3) == 0 {
            let from = job.below(ranks as i64) as usize;
            job.transfer("0", &all, from, (from + 1) % ranks, 8 * MICROSECOND);
        }
        let nanos = 20 * MICROSECOND + job.below(MS);
        job.all_reduce("0", &all, nanos);
    }
    job
}

fn all_reduces(job: &MadeUp, rank: usize) -> impl Iterator<Item = &Kernel> {
    job.kernels[rank].iter().filter(|kernel| kernel.args["Collective name"] == "allreduce")
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Capture,
    PyTorch,
    Npkit,
    FlightRecorder,
    Inspector,
    TtMetal,
}

const FORMATS: [Format; 6] =
    [Format::Capture, Format::PyTorch, Format::Npkit, Format::FlightRecorder, Format::Inspector, Format::TtMetal];

#[derive(Clone)]
struct InputFile {
    format: Format,
    /// The part of its name that the format needs, which is nothing in most formats.
    name: String,
    content: Vec<u8>,
}

fn files_of(job: &MadeUp, format: Format) -> Vec<InputFile> {
    let file = |name: String, content: Vec<u8>| InputFile { format, name, content };
    let captures = job.captures_with(&skewed);
    let mut files = Vec::new();
    for rank in 0..job.now.len() {
        match format {
            Format::Capture => {
                let path = captures.capture().join(format!("node{}/{rank}.ccls", rank / job.per_host));
                files.push(file(".ccls".to_owned(), fs::read(path).unwrap()));
            }
            Format::PyTorch => files.push(file(".json".to_owned(), job.trace(rank, &skewed).to_string().into())),
            Format::FlightRecorder => files.push(file(format!("_rank_{rank}"), flight_recorder_dump(job, rank).into())),
            Format::Inspector => files.push(file(".log".to_owned(), inspector_log(job, rank).into())),
            Format::TtMetal => files.push(file(".csv".to_owned(), tt_metal_profile(job, rank).into())),
            Format::Npkit => files.extend([
                file(format!("gpu_events_rank_{rank}_buf_0"), npkit_buffer(job, rank)),
                file(format!("gpu_clock_rate_rank_{rank}"), "1000000".into()),
                file(format!("cpu_clock_period_num_rank_{rank}"), "1".into()),
                file(format!("cpu_clock_period_den_rank_{rank}"), "1000000000".into()),
            ]),
        }
    }
    files
}

/// The hosts' clocks are apart, so that they get corrected.
fn skewed(host: usize, time: i64) -> i64 {
    time + host as i64 * 3 * MS
}

/// The last rank never calls the last all-reduce.
fn flight_recorder_dump(job: &MadeUp, rank: usize) -> String {
    let count = all_reduces(job, rank).count() as u64;
    let called = count - u64::from(rank + 1 == job.now.len());
    let mut dump = dump(&Vec::from_iter((1..=called).map(|seq| ("0", seq, seq < count))));
    dump["pg_config"] = json!({"0": {"ranks": format!("{:?}", Vec::from_iter(0..job.now.len()))}});
    dump.to_string()
}

fn inspector_log(job: &MadeUp, rank: usize) -> String {
    let mut log = String::new();
    for (seq, kernel) in all_reduces(job, rank).enumerate() {
        let micros = (kernel.end - kernel.start) / MICROSECOND;
        let logged = (EPOCH + kernel.end) / MICROSECOND;
        let record = json!({
            "header": {"id": "0xab", "rank": rank, "n_ranks": job.now.len()},
            "metadata": {"hostname": format!("node{}", rank / job.per_host), "pid": rank + 7, "dump_timestamp_us": logged},
            "coll_perf": {"coll": "AllReduce", "coll_sn": seq, "coll_msg_size_bytes": 4000, "coll_exec_time_us": micros},
        });
        log += &format!("{record}\n");
    }
    log
}

fn tt_metal_profile(job: &MadeUp, device: usize) -> String {
    let mut profile = "OP CODE,DEVICE ID,OP TO OP LATENCY [ns],DEVICE KERNEL DURATION [ns]\n".to_owned();
    for kernel in all_reduces(job, device) {
        profile += &format!("Matmul,{device},700,5000\nAllReduceAsync,{device},900,{}\n", kernel.end - kernel.start);
    }
    profile
}

fn npkit_buffer(job: &MadeUp, rank: usize) -> Vec<u8> {
    const SYNC_CPU: u8 = 0x34;
    const SYNC_GPU: u8 = 0x33;
    const ALL_REDUCE_ENTRY: u8 = 1;
    const ALL_REDUCE_EXIT: u8 = 2;
    let mut events = vec![(SYNC_CPU, 0, 0, EPOCH as u64), (SYNC_GPU, 0, 0, 0)];
    for kernel in all_reduces(job, rank) {
        events.push((ALL_REDUCE_ENTRY, 4000, 0, kernel.start as u64));
        events.push((ALL_REDUCE_EXIT, 4000, 0, kernel.end as u64));
    }
    records(&events)
}

struct Outputs {
    report: Value,
    /// Each is a slice as text, and they are sorted.
    slices: Vec<String>,
}

/// The files are named so that they sort as they are listed, except NPKit's, whose names are fixed.
fn outputs_for(files: &[InputFile]) -> Outputs {
    let job = Job::new();
    let mut names = Vec::new();
    for (index, file) in files.iter().enumerate() {
        let name = if file.format == Format::Npkit { file.name.clone() } else { format!("{index:03}x{}", file.name) };
        job.put(&name, &file.content);
        names.push(name);
    }
    let report = succeed(cclscope(["report", "--json"]).args(&names).current_dir(job.capture())).stdout;
    succeed(cclscope(["trace", "-o", "../trace.json"]).args(&names).current_dir(job.capture()));
    let timeline = Timeline::read(&job.path("trace.json"));
    let mut slices = Vec::from_iter(timeline.slices.iter().map(|slice| format!("{slice:?}")));
    slices.sort();
    let mut report: Value = serde_json::from_str(&report).unwrap();
    // This warning names each run by its first file.
    for warning in report["warnings"].as_array_mut().unwrap() {
        if warning.as_str().unwrap().contains("left out, as another run") {
            *warning = "another run".into();
        }
    }
    Outputs { report, slices }
}

/// The order always differs from the first, since the files are reversed before some are moved.
fn assert_order_is_irrelevant(formats: &[Format], seed: u64) {
    let mut job = random_job(2 + seed as usize % 2, 2, seed);
    let mut files = Vec::from_iter(formats.iter().flat_map(|&format| files_of(&job, format)));
    let first = outputs_for(&files);
    files.reverse();
    for index in 2..files.len() {
        files.swap(index, 1 + job.below(index as i64) as usize);
    }
    let second = outputs_for(&files);
    assert!(!first.slices.is_empty() && first.report["collectives"][0].is_object());
    for (key, value) in first.report.as_object().unwrap() {
        assert_eq!(*value, second.report[key], "{key} of {formats:?}");
    }
    assert_eq!(first.slices, second.slices, "{formats:?}");
}

proptest! {
    #![proptest_config(config(3))]

    #[test]
    fn the_order_of_a_formats_files_never_matters(seed: u64) {
        for format in FORMATS {
            assert_order_is_irrelevant(&[format], seed);
        }
    }
}

proptest! {
    #![proptest_config(config(12))]

    #[test]
    fn the_order_of_mixed_files_never_matters(formats in subsequence(&FORMATS, 2..=6), seed: u64) {
        assert_order_is_irrelevant(&formats, seed);
    }
}

/// From a microsecond to five hours, either way, with each order of magnitude as likely.
fn clock_shift() -> impl Strategy<Value = i64> {
    (-5 * HOUR..5 * HOUR, 0..=10u32).prop_map(|(nanos, digits)| nanos / 10i64.pow(digits))
}

/// Lane by lane, in order of their start.
fn durations(timeline: &Timeline) -> Vec<(u64, &str, &str, i64)> {
    // The critical path passes from one clock to another, so its slices follow their alignment.
    let mut slices = Vec::from_iter(timeline.slices.iter().filter(|slice| slice.category != "critical_path"));
    slices.sort_by_key(|slice| (slice.rank, &slice.lane, slice.start, -slice.end));
    slices.iter().map(|slice| (slice.rank, slice.lane.as_str(), slice.name.as_str(), slice.nanos())).collect()
}

fn assert_same_durations(plain: &Job, shifted: &Job) {
    assert_eq!(durations(&plain.timeline()), durations(&shifted.timeline()));
    let before = plain.report();
    let after = shifted.report();
    assert_eq!(before.column("collectives", "latency_us"), after.column("collectives", "latency_us"));
}

proptest! {
    #![proptest_config(config(16))]

    #[test]
    fn shifting_a_hosts_clock_changes_no_duration(seed: u64, shifted_host in 0..3usize, shift in clock_shift()) {
        let job = random_job(3, 2, seed);
        let plain = |_, time| time + 6 * HOUR;
        let shifted = |host, time| plain(host, time) + if host == shifted_host { shift } else { 0 };
        assert_same_durations(&job.captures_with(&plain), &job.captures_with(&shifted));
        assert_same_durations(&job.traces_with(&plain), &job.traces_with(&shifted));
    }
}

/// Something that a process does, after a pause.
#[derive(Clone, Debug)]
struct Action {
    kind: ActionKind,
    pause: i64,
    nanos: i64,
    bytes: u64,
    ends_chunk: bool,
}

#[derive(Clone, Copy, Debug)]
enum ActionKind {
    /// A call on the host, and then its work on a channel.
    Collective {
        op: u32,
        name: &'static str,
    },
    HostSpan {
        name: usize,
    },
    KernelSpan {
        name: usize,
    },
}

const SPAN_NAMES: [&str; 3] = ["forward", "a \"quoted\" name\\", "größe µs"];

fn action() -> impl Strategy<Value = Action> {
    let collectives = vec![
        ActionKind::Collective { op: abi::CCLSCOPE_OP_ALL_REDUCE, name: "all_reduce" },
        ActionKind::Collective { op: abi::CCLSCOPE_OP_ALL_GATHER, name: "all_gather" },
        ActionKind::Collective { op: abi::CCLSCOPE_OP_REDUCE_SCATTER, name: "reduce_scatter" },
    ];
    let kind = prop_oneof![
        select(collectives),
        (0..SPAN_NAMES.len()).prop_map(|name| ActionKind::HostSpan { name }),
        (0..SPAN_NAMES.len()).prop_map(|name| ActionKind::KernelSpan { name }),
    ];
    let fields = (kind, any_magnitude(36), any_magnitude(32), any_magnitude(44), prop::bool::weighted(0.2));
    fields.prop_map(|(kind, pause, nanos, bytes, ends_chunk)| Action {
        kind,
        pause,
        nanos,
        bytes: bytes as u64,
        ends_chunk,
    })
}

/// A positive number of up to so many bits, with each length as likely.
fn any_magnitude(bits: u32) -> impl Strategy<Value = i64> {
    (0..1i64 << bits, 0..=bits).prop_map(|(number, dropped)| (number >> dropped).max(1))
}

/// What a slice must say.
#[derive(Debug, PartialEq, PartialOrd, Eq, Ord)]
struct Expected {
    start: i64,
    end: i64,
    category: String,
    name: String,
    bytes: Option<u64>,
    seq: Option<u64>,
}

impl Expected {
    fn of(slice: &Slice) -> Expected {
        Expected {
            start: slice.start,
            end: slice.end,
            category: slice.category.clone(),
            name: slice.name.clone(),
            bytes: slice.args["bytes"].as_u64(),
            seq: slice.args["seq"].as_u64(),
        }
    }
}

/// Writes one process's capture, and notes the slices that its timeline must have.
struct Scribe {
    chunks: ChunkWriter,
    data: DataChunk,
    bytes: Vec<u8>,
    now: i64,
    calls: u32,
    expected: Vec<Expected>,
}

impl Scribe {
    const THREAD: u32 = 1;

    fn new(started: i64) -> Scribe {
        let process =
            Process { host: "a".to_owned(), started: HostNanos(started), started_wall: EPOCH, ..Process::default() };
        let comm = Comm { handle: 1, id: CommId(7), rank: CommRank(0), size: 1, ..Comm::default() };
        let mut meta = vec![Meta::Process(process), Meta::Comm(comm), Meta::Exit];
        meta.extend(device_with_rings());
        meta.extend((1..).zip(SPAN_NAMES).map(|(key, text)| Meta::Name { key, text: text.to_owned() }));
        let chunks = ChunkWriter::new(1, HostNanos(started));
        Scribe {
            bytes: chunks.meta(&meta),
            chunks,
            data: DataChunk::default(),
            now: started,
            calls: 0,
            expected: Vec::new(),
        }
    }

    fn perform(&mut self, action: &Action) {
        self.now += action.pause;
        match action.kind {
            ActionKind::Collective { op, name } => self.collective(action, Op(op as u8), name),
            ActionKind::HostSpan { name } => {
                self.host(HostEvent::SpanBegin { name: name as u32 + 1 });
                self.elapse(action, &["user"], SPAN_NAMES[name], None);
                self.host(HostEvent::SpanEnd { bytes: action.bytes });
            }
            ActionKind::KernelSpan { name } => {
                // A record has room for 32 bits of a size.
                let action = Action { bytes: action.bytes.min(u32::MAX.into()), ..*action };
                self.record(BLOCK, abi::CCLSCOPE_CODE_SPAN_BEGIN, name as u32 + 1);
                self.elapse(&action, &["user"], SPAN_NAMES[name], None);
                self.record(BLOCK, abi::CCLSCOPE_CODE_SPAN_END, action.bytes as u32);
            }
        }
        if action.ends_chunk {
            self.flush();
        }
    }

    fn collective(&mut self, action: &Action, op: Op, name: &str) {
        let tag = self.calls;
        self.calls += 1;
        let call = Call { comm: 1, op, datatype: 7, seq: tag.into(), bytes: action.bytes, peer: None };
        let work = Work {
            call,
            tag,
            algorithm: 1,
            protocol: 2,
            peer: None,
            registered: false,
            events: EventMask(2),
            detail: Detail::NotChosen,
            shares: vec![Share { first_channel: 0, channels: 1, bytes: Some(action.bytes) }],
        };
        self.host(HostEvent::CallBegin(call));
        self.host(HostEvent::Work(work));
        self.elapse(action, &["call"], name, Some(call.seq));
        self.host(HostEvent::CallEnd);
        self.now += action.pause;
        self.record(WORKS, abi::CCLSCOPE_CODE_WORK_BEGIN, tag);
        self.elapse(action, &["collective", "channel"], name, Some(call.seq));
        self.record(WORKS, abi::CCLSCOPE_CODE_WORK_END, tag);
    }

    /// Lets the action's time pass, and expects a slice of each category for that time.
    fn elapse(&mut self, action: &Action, categories: &[&str], name: &str, seq: Option<u64>) {
        let start = self.now;
        self.now += action.nanos;
        for category in categories {
            let category = category.to_string();
            let bytes = Some(action.bytes);
            self.expected.push(Expected { start, end: self.now, category, name: name.to_owned(), bytes, seq });
        }
    }

    fn host(&mut self, event: HostEvent) {
        self.data.add_host_events(Scribe::THREAD, [(HostNanos(self.now), event)]);
    }

    fn record(&mut self, ring: u32, code: u32, payload: u32) {
        let time = Ticks(self.now as u64 & ((1 << abi::CCLSCOPE_TIME_BITS) - 1));
        self.data.add_records(ring, 0, &[Record { time, code, payload }]);
    }

    fn flush(&mut self) {
        self.bytes.extend(self.chunks.data(&mut self.data, HostNanos(self.now)));
    }
}

/// A timeline's times count from its own start, so only their differences can be compared.
fn since_first(mut slices: Vec<Expected>) -> Vec<Expected> {
    slices.sort();
    let first = slices[0].start;
    slices.into_iter().map(|slice| Expected { start: slice.start - first, end: slice.end - first, ..slice }).collect()
}

proptest! {
    #![proptest_config(config(32))]

    #[test]
    fn any_valid_capture_reads_back_as_written(
        uptime in any_magnitude(54),
        actions in prop::collection::vec(action(), 1..60),
    ) {
        let mut scribe = Scribe::new(uptime);
        for action in &actions {
            scribe.perform(action);
        }
        scribe.flush();
        let job = Job::new();
        job.put("0.ccls", &scribe.bytes);
        let timeline = job.timeline();
        timeline.assert_whole();
        prop_assert_eq!(since_first(timeline.slices.iter().map(Expected::of).collect()), since_first(scribe.expected));
    }
}
