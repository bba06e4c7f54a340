//! What NCCL prints with `NCCL_DEBUG`: from a real library, and in the forms of other releases and launchers.

use crate::harness::{Backend, Job, cclscope, program, run, succeed};
use crate::made_up::MadeUp;
use crate::report::Report;
use serde_json::{Value, json};

const FLOAT: u32 = 7;

/// One process with one GPU. Each method returns whole lines, as NCCL 2.27 prints them.
#[derive(Clone, Copy)]
pub struct Process {
    pub host: &'static str,
    pub pid: u32,
    pub gpu: u32,
}

/// A process's part in a communicator.
#[derive(Clone, Copy)]
pub struct Member {
    pub pointer: u64,
    pub rank: u32,
    pub size: u32,
}

impl Process {
    /// Of a job with two GPUs on each of two hosts. As in containers, both hosts have the same pids.
    fn of_rank(rank: u32) -> Process {
        Process { host: ["node-a", "node-b"][rank as usize / 2], pid: 70 + rank % 2, gpu: rank % 2 }
    }

    pub fn info(self, message: &str) -> String {
        let Process { host, pid, gpu } = self;
        format!("{host}:{pid}:{pid} [{gpu}] NCCL INFO {message}\n")
    }

    fn warn(self, message: &str) -> String {
        let Process { host, pid, gpu } = self;
        format!("\n[2026-01-02 03:04:05] {host}:{pid}:{pid} [{gpu}] transport/net_ib.cc:9 NCCL WARN {message}\n")
    }

    pub fn start(self) -> String {
        self.info("cudaDriverVersion 12080") + &self.info("NCCL version 2.27.7+cuda12.8")
    }

    /// `birth` has the fields that name the communicator, and `stage` is `START` or `COMPLETE`.
    fn init_line(self, Member { pointer, rank, size }: Member, birth: &str, stage: &str) -> String {
        let gpu = self.gpu;
        let place = format!("rank {rank} nranks {size} cudaDev {gpu} nvmlDev {gpu} busId {gpu}b000");
        self.info(&format!("ncclCommInitRankConfig comm {pointer:#x} {place} {birth} - Init {stage}"))
    }

    pub fn init(self, member: Member, birth: &str, channels: u32) -> String {
        self.init_line(member, birth, "START")
            + &self.info(&format!("{channels} coll channels, 0 collnet channels, 0 nvls channels, 32 p2p channels"))
            + &self.init_line(member, birth, "COMPLETE")
    }

    pub fn call(self, member: Member, name: &str, count: u64) -> String {
        let Member { pointer, size, .. } = member;
        self.info(&format!(
            "{name}: opCount 0 sendbuff 0x10 recvbuff 0x20 count {count} datatype {FLOAT} op 0 root 0 comm {pointer:#x} \
             [nranks={size}] stream 0x30"
        ))
    }

    pub fn connect(self, member: Member, peer: u32, peer_gpu: u32, route: &str) -> String {
        self.info(&format!("Channel 00/0 : {}[{}] -> {peer}[{peer_gpu}] {route}", member.rank, self.gpu))
    }
}

fn world(rank: u32) -> Member {
    Member { pointer: 0xa00, rank, size: 4 }
}

fn of_host(rank: u32) -> Member {
    Member { pointer: 0xb00, rank: rank % 2, size: 2 }
}

/// Four ranks make a communicator and split it by host. Each connects at its first call.
fn lines_of(rank: u32, id: &str) -> String {
    let process = Process::of_rank(rank);
    let next = (rank + 1) % 4;
    let route = if next / 2 == rank / 2 { "via P2P/CUMEM" } else { "[send] via NET/Socket/0" };
    let choice = |member: Member, words: &str| if member.rank == 0 { process.info(words) } else { String::new() };
    [
        process.start(),
        process.info("NET/IB : No device found."),
        process.init(world(rank), &format!("commId {id}"), 2),
        process.init(of_host(rank), &format!("parent 0xa00 splitCount 1 color {} key 0", rank / 2), 24),
        process.call(world(rank), "AllReduce", 1000),
        process.connect(world(rank), next, next % 2, route),
        choice(world(rank), "AllReduce: 4000 Bytes -> Algo TREE proto LL channel{Lo..Hi}={0..1}"),
        format!("step #1 of rank {rank}: loss 2.5\n"),
        process.call(of_host(rank), "AllGather", 300),
        process.connect(of_host(rank), 1 - rank % 2, 1 - rank % 2, "via P2P/CUMEM"),
        choice(of_host(rank), "AllGather: 1200 Bytes -> Algo RING proto SIMPLE channel{Lo..Hi}={0..3}"),
        process.call(world(rank), "ReduceScatter", 50),
        process.call(world(rank), "AllReduce", 7),
    ]
    .concat()
}

/// The ranks' lines in turn, each as `launcher` passes it on.
fn mixed(id: &str, launcher: impl Fn(u32, &str) -> String) -> String {
    let texts = Vec::from_iter((0..4).map(|rank| lines_of(rank, id)));
    let mut lines = Vec::new();
    for (rank, text) in (0..).zip(&texts) {
        lines.extend(text.lines().enumerate().map(|(place, line)| (place, launcher(rank, line))));
    }
    lines.sort_by_key(|(place, _)| *place);
    lines.into_iter().map(|(_, line)| line + "\n").collect()
}

fn plain(id: &str) -> String {
    mixed(id, |_, line| line.to_owned())
}

pub fn job_with(text: impl AsRef<[u8]>) -> Job {
    let job = Job::new();
    job.put("job.out", text);
    job
}

pub fn log() -> Job {
    job_with(plain("0xc1"))
}

/// Each row as an array of these columns.
pub fn columns(report: &Report, table: &str, names: &[&str]) -> Value {
    report.rows(table).iter().map(|row| Value::from_iter(names.iter().map(|name| row[name].clone()))).collect()
}

#[track_caller]
pub fn assert_no_all_clear(report: &Report) {
    let summary = format!("{} {}", report["summary"], report["unjudged"]);
    let clears = ["to blame", "no communication"].iter().any(|words| summary.contains(words));
    assert!(!clears && report["verdict"] != "healthy", "{summary}");
}

fn setups(report: &Report) -> Value {
    columns(report, "communicators", &["comm", "ranks", "channels", "transports"])
}

#[test]
fn a_log_gives_communicators_hosts_transports_and_calls() {
    let report = log().report();
    assert_eq!(
        setups(&report),
        json!([
            ["0xc1", [0, 1, 2, 3], 2, ["NET/Socket", "P2P"]],
            ["0xc1/1:0", [0, 1], 24, ["P2P"]],
            ["0xc1/1:1", [2, 3], 24, ["P2P"]]
        ])
    );
    assert_eq!(report["communicators"][0]["library"], "NCCL 2.27.7");
    assert_eq!(
        columns(&report, "ranks", &["host", "device"]),
        json!([["node-a", "GPU 0"], ["node-a", "GPU 1"], ["node-b", "GPU 0"], ["node-b", "GPU 1"]])
    );
    assert_eq!(
        columns(&report, "collectives", &["comm", "op", "bytes", "algorithm", "protocol", "ranks_seen", "latency_us"]),
        json!([
            ["0xc1", "all_reduce", 4000, "Tree", "LL", 4, null],
            ["0xc1", "reduce_scatter", 800, null, null, 4, null],
            ["0xc1", "all_reduce", 28, null, null, 4, null],
            ["0xc1/1:0", "all_gather", 2400, "Ring", "Simple", 2, null],
            ["0xc1/1:1", "all_gather", 2400, "Ring", "Simple", 2, null]
        ])
    );
    assert_eq!(report["warnings"], json!([]));
    report.assert_finds(&[]);
    report.assert_says("notes", "has no times");
    assert_no_all_clear(&report);
    assert!(succeed(cclscope(["report"]).arg(log().capture())).stdout.contains("NET/Socket, P2P"));
}

#[test]
fn a_real_librarys_log_has_its_calls_and_the_transport_that_it_used() {
    let cases = [("", "P2P"), ("NCCL_P2P_DISABLE", "SHM"), ("AS_HOSTS", "NET/Socket")];
    for (variable, transport) in cases {
        let job = Job::new();
        let mut command = job.command(Backend::Cuda, None);
        command.arg(program("job.c", Backend::Cuda)).env_remove("CCLSCOPE_LIB");
        command.envs([("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "ALL"), ("NCCL_MAX_NCHANNELS", "1")]);
        if !variable.is_empty() {
            command.env(variable, "1");
        }
        std::fs::create_dir(job.capture()).unwrap();
        succeed(command.env("NCCL_DEBUG_FILE", job.capture().join("nccl.%h.%p.log")));

        let report = job.report();
        assert_eq!(
            columns(&report, "communicators", &["ranks", "library", "channels", "transports"]),
            json!([[[0, 1], "NCCL 2.14.3", 1, [transport]]])
        );
        assert_eq!(report.column("collectives", "bytes"), json!([400, 1600, 2400, 1600, 2000, 200, 3200]));
        assert_eq!(
            columns(&report, "transfers", &["from", "to", "bytes"]),
            json!([[0, 1, 2400], [0, 1, 2800], [1, 0, 2400]])
        );
        report.assert_finds(&[]);
    }
}

#[test]
fn launchers_prefixes_and_a_file_for_each_rank_change_nothing() {
    let expected = log().report();
    let launchers: [fn(u32, &str) -> String; 8] = [
        |rank, line| format!("[default{rank}]:{line}"),
        |rank, line| format!("{rank:2}: {line}"),
        |rank, line| format!("[1,{rank}]<stdout>:{line}"),
        |rank, line| format!("\x1b[36m(RayTrainWorker pid={rank}, ip=10.0.0.1)\x1b[0m {line}"),
        |rank, line| format!("[pod/train-{rank}/main] 2026-01-02T03:04:05.678901234Z {line}"),
        |_, line| line.replace(" - ", " – ").replace(" rank ", "\u{a0}rank\u{a0}"),
        |_, line| format!("[2026-01-02 03:04:05] {line}\r"),
        |_, line| format!("\r 10%|#         | 1/10 [00:01<00:09, 1.00it/s]{line}"),
    ];
    for launcher in launchers {
        assert_eq!(job_with(mixed("0xc1", launcher)).report(), expected, "{}", launcher(0, ""));
    }
    let job = Job::new();
    for rank in 0..4 {
        job.put(&format!("{rank}/stdout.log"), lines_of(rank, "0xc1"));
    }
    assert_eq!(job.report(), expected);
}

#[test]
fn a_log_is_found_after_megabytes_of_other_output() {
    let other = format!("{}\n", "Loading shards. ".repeat(4000)).repeat(80);
    assert_eq!(job_with(other + &plain("0xc1")).report(), log().report());
}

#[test]
fn a_torn_line_costs_its_call_and_is_no_mismatch() {
    let call = Process::of_rank(1).call(world(1), "ReduceScatter", 50);
    for length in (10..call.find("[nranks").unwrap()).step_by(12) {
        // Another process's line comes between the two pieces.
        let other = Process::of_rank(2).info("Connected all rings");
        let torn = format!("{}{other}{}", &call[..length], &call[length..]);
        let report = job_with(plain("0xc1").replace(&call, &torn)).report();
        report.assert_finds(&[]);
        report.assert_says("warnings", "torn");
        assert_eq!(report.column("ranks", "host"), json!(["node-a", "node-a", "node-b", "node-b"]), "{torn}");
        assert_eq!(report.column("collectives", "bytes"), json!([4000, 800, 28, 2400, 2400]), "{torn}");
    }
}

/// As the C library writes to a pipe or a file. The blocks of the ranks come in a random order.
fn in_blocks(texts: &[String], random: &mut MadeUp) -> Vec<u8> {
    let mut blocks = Vec::from_iter(texts.iter().map(|text| text.as_bytes().chunks(4096).peekable()));
    let mut shared = Vec::new();
    while !blocks.is_empty() {
        let rank = random.below(blocks.len() as i64) as usize;
        shared.extend(blocks[rank].next().unwrap());
        blocks.retain_mut(|blocks| blocks.peek().is_some());
    }
    shared
}

#[test]
fn blocks_that_tear_lines_make_up_no_rank_communicator_or_size() {
    const CALLS: u64 = 600;
    for seed in 1..=8 {
        let mut random = MadeUp::new(0, 1, seed);
        let mut texts = Vec::new();
        for rank in 0..4 {
            let process = Process { pid: 41000 + rank, ..Process::of_rank(rank) };
            // Forked processes have the same addresses.
            let offset = if seed % 2 == 0 { random.below(1 << 30) as u64 } else { 0 };
            let member = Member { pointer: 0x55d5_0000_0000 + offset, ..world(rank) };
            let start = process.start() + &process.info(&"-".repeat(random.below(900) as usize));
            let calls = (0..CALLS).map(|call| process.call(member, "AllReduce", 1000 + call % 2 * 234_567));
            texts.push(start + &process.init(member, "commId 0xc1", 2) + &calls.collect::<String>());
        }
        let report = job_with(in_blocks(&texts, &mut random)).report();
        assert_eq!(setups(&report), json!([["0xc1", [0, 1, 2, 3], 2, null]]), "{seed}");
        assert_eq!(report.column("ranks", "host"), json!(["node-a", "node-a", "node-b", "node-b"]), "{seed}");
        assert_eq!(report.column("performance", "bytes"), json!([4000, 942_268]), "{seed}");
        assert!((CALLS * 9 / 10..=CALLS).contains(&(report.rows("collectives").len() as u64)), "{seed}");
        report.assert_finds(&[]);
        report.assert_says("warnings", "torn");
    }
}

#[test]
fn a_rank_that_makes_another_call_is_a_mismatch() {
    let call = |count| Process::of_rank(3).call(world(3), "ReduceScatter", count);
    job_with(plain("0xc1").replace(&call(50), &call(60))).report().assert_finds(&[("mismatch", &[3])]);
}

#[test]
fn a_rank_whose_lines_end_early_is_named_and_not_blamed() {
    let last = Process::of_rank(3).call(world(3), "AllReduce", 7);
    let report = job_with(plain("0xc1").replace(&last, "")).report();
    report.assert_finds(&[]);
    report.assert_says("warnings", "the log has 2 collectives of rank 3, and up to 3 of the others");
}

#[test]
fn a_communicator_that_was_never_finished_is_named() {
    let process = Process::of_rank(2);
    let started = process.init_line(Member { pointer: 0xd00, rank: 2, size: 4 }, "commId 0xc2", "START");
    let report = job_with(plain("0xc1") + &started).report();
    report.assert_says("warnings", "rank 2 began to make communicator 0xc2");
}

#[test]
fn a_restarted_job_is_another_run_though_its_pids_are_the_same() {
    let folder = Job::new();
    folder.put("1.out", plain("0xc1"));
    folder.put("2.out", plain("0xc2"));
    for job in [job_with(plain("0xc1") + &plain("0xc2")), folder] {
        let last = job.report();
        assert_eq!(last.column("communicators", "comm"), json!(["0xc2", "0xc2/1:0", "0xc2/1:1"]));
        last.assert_says("warnings", "the logs hold 2 runs");
        assert_eq!(Report::of(&job.capture(), &["--attempt", "1"])["collectives"], log().report()["collectives"]);
        let ran = run(cclscope(["report", "--attempt", "3"]).arg(job.capture()));
        assert!(ran.code == Some(1) && ran.stderr.contains("there is no attempt 3"), "{}", ran.stderr);
    }
}

#[test]
fn jobs_on_other_gpus_of_one_host_are_other_runs() {
    let lines = |gpu: u32| {
        let process = Process { host: "node-a", pid: 70 + gpu, gpu };
        process.start() + &process.init(of_host(gpu), &format!("commId 0xc{}", gpu / 2), 2)
    };
    let in_folders = Job::new();
    for gpu in 0..4 {
        in_folders.put(&format!("job{}/nccl.{gpu}.log", gpu / 2), lines(gpu));
    }
    for job in [in_folders, job_with((0..4).map(lines).collect::<String>())] {
        let report = job.report();
        assert_eq!(columns(&report, "communicators", &["comm", "ranks"]), json!([["0xc1", [0, 1]]]));
        report.assert_says("warnings", "the logs hold 2 runs");
    }
}

#[test]
fn a_log_beside_a_capture_adds_only_its_setup() {
    let job = Job::new();
    let mut command = job.preloaded(None);
    command.arg(program("job.c", Backend::Cuda)).envs([("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "ALL")]);
    succeed(command.env("NCCL_MAX_NCHANNELS", "1").env("NCCL_DEBUG_FILE", job.path("nccl.%p.log")));
    let alone = job.report();
    let both = Report::of(&job.path(""), &[]);
    assert_eq!(both["collectives"], alone["collectives"]);
    assert_eq!(columns(&both, "communicators", &["channels", "transports"]), json!([[1, ["P2P"]]]));
    assert_eq!(both["warnings"], alone["warnings"]);
}

#[test]
fn a_line_that_ray_held_back_starts_no_run() {
    let late = Process::of_rank(1).info("cudaDriverVersion 12080\x1b[32m [repeated 3x across cluster]\x1b[0m");
    let last = Process::of_rank(1).call(world(1), "AllReduce", 7);
    let report = job_with(plain("0xc1").replace(&last, &(late + &last))).report();
    assert_eq!(report["collectives"], log().report()["collectives"]);
    assert_eq!(report.rows("warnings").len(), 1);
    report.assert_says("warnings", "RAY_DEDUP_LOGS=0");
}

#[test]
fn warnings_are_grouped_and_name_the_first_rank() {
    let warn =
        |rank| Process::of_rank(rank).warn(&format!("NET/IB: Got completion from peer 10.0.0.{rank} with status=12"));
    let report = job_with(plain("0xc1") + &warn(2) + &warn(0) + &warn(0)).report();
    assert_eq!(
        report["warnings"],
        json!(["NCCL warned 3 times in 2 processes on node-a, node-b, first in rank 2 (node-b, pid 70): NET/IB: Got \
                completion from peer 10.0.0.2 with status=12"])
    );
    job_with(warn(2)).report().assert_says("warnings", "NCCL warned in pid 70 on node-b: NET/IB");
}

#[test]
fn the_jobs_environment_reaches_no_output() {
    let process = Process::of_rank(0);
    let exposed = [
        "+ export HF_TOKEN=hunter2\n".to_owned(),
        process.info("WANDB_API_KEY set by environment to hunter2"),
        process.warn("Try NCCL_P2P_DISABLE=1. Connect faiHF_TOKEN=hunter2"),
    ];
    let report = job_with(plain("0xc1") + &exposed.concat()).report();
    report.assert_says("warnings", "Try NCCL_P2P_DISABLE=1");
    assert!(!report.0.to_string().contains("hunter2"), "{}", report["warnings"]);
}

#[test]
fn connections_without_calls_go_to_the_communicator_that_they_fit() {
    let lines = plain("0xc1");
    let kept = lines.lines().filter(|line| !line.contains("opCount") && !line.contains("Bytes"));
    let report = job_with(kept.map(|line| format!("{line}\n")).collect::<String>()).report();
    assert_eq!(setups(&report), setups(&log().report()));
    report.assert_says("notes", "NCCL_DEBUG_SUBSYS=INIT,COLL,TUNING");
    assert_no_all_clear(&report);
}

#[test]
fn a_connection_that_fits_two_communicators_leaves_both_unknown() {
    let mut text = String::new();
    for rank in 0..2 {
        let process = Process::of_rank(rank);
        text += &process.init(of_host(rank), "commId 0xc1", 2);
        text += &process.init(Member { pointer: 0xd00, ..of_host(rank) }, "commId 0xc2", 2);
        text += &process.connect(of_host(rank), 1 - rank, 1 - rank, "via SHM/direct/direct");
    }
    let report = job_with(text).report();
    assert_eq!(report.column("communicators", "transports"), json!([null, null]));
    report.assert_says("warnings", "the transports of 0xc1, 0xc2 are unknown. They are among SHM");
}

#[test]
fn a_communicator_that_one_rank_has_connected_is_connected_on_all() {
    let mut text = String::new();
    for rank in 0..4 {
        let process = Process::of_rank(rank);
        text += &process.init(world(rank), "commId 0xc1", 2);
        text += &process.init(of_host(rank), &format!("commId 0xd{}", rank / 2), 2);
    }
    // The first fits the host's communicator too.
    text += &Process::of_rank(0).connect(world(0), 1, 1, "via P2P/CUMEM");
    text += &Process::of_rank(1).connect(world(1), 2, 0, "[send] via NET/Socket/0");
    let report = job_with(text).report();
    assert_eq!(report.column("communicators", "transports"), json!([["NET/Socket", "P2P"], null, null]));
}

#[test]
fn rccls_forms_are_read() {
    let mut text = String::new();
    for rank in 0..2 {
        let process = Process::of_rank(rank);
        let peer = 1 - rank;
        let init =
            format!("ncclCommInitRank comm 0xb00 rank {rank} nranks 2 cudaDev {rank} nvmlDev {rank} busId c{rank}000");
        text += &process.info("RCCL version : 2.20.5-HEAD:1a2b3c4");
        text += &process.info(&format!("{init} commId 0xc1 - Init START"));
        text += &process
            .info(&format!("Channel 00/0 : {rank}[c{rank}000] -> {peer}[c{peer}000] via P2P/IPC comm 0xb00 nRanks 02"));
        text += &process.info(&format!("{init} commId 0xc1 localSize 200 used 4096 bytes on core 3 - Init COMPLETE"));
        let call = process.call(of_host(rank), "mscclFuncAllReduce", 8).replace(" count", " acc (nil) count");
        text += &call.replace('\n', &format!(" task 0 globalrank {rank}\n"));
    }
    let report = job_with(text).report();
    assert_eq!(columns(&report, "communicators", &["library", "transports"]), json!([["RCCL 2.20.5", ["P2P"]]]));
    assert_eq!(columns(&report, "collectives", &["op", "bytes", "ranks_seen"]), json!([["all_reduce", 32, 2]]));
}
