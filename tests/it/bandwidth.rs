//! Expected bandwidth, the findings that come of it, and the tuner's file.

use crate::harness::{Backend, Job, built, by_hand, cclscope, first_stock_nccl, repository, run, succeed};
use crate::logs::{Member, Process, job_with};
use crate::made_up::{MS, MadeUp};
use crate::report::{Report, assert_near};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;

const H100: &str = "NVIDIA H100 80GB HBM3";
const MIB: u64 = 1 << 20;
const ALL_EIGHT: [u64; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// A run of all_reduce_perf.
struct Run<'a> {
    hosts: &'a [&'static str],
    per_host: u32,
    gpu: &'a str,
}

const ONE_HOST: Run = Run { hosts: &["a"], per_host: 8, gpu: H100 };
const TWO_HOSTS: Run = Run { hosts: &["a", "b"], per_host: 1, gpu: H100 };

impl Run<'_> {
    fn ranks(&self) -> u32 {
        self.hosts.len() as u32 * self.per_host
    }

    fn process(&self, rank: u32) -> Process {
        Process { host: self.hosts[(rank / self.per_host) as usize], pid: 100 + rank, gpu: rank % self.per_host }
    }

    /// `rows` has sizes with their bus bandwidths, and `log` is what NCCL printed.
    fn output(&self, rows: &[(u64, f64)], log: &str) -> String {
        let mut text = "# Collective test starting: all_reduce_perf\n# Using devices\n".to_owned();
        for rank in 0..self.ranks() {
            let Process { host, pid, gpu } = self.process(rank);
            text +=
                &format!("#  Rank {rank:2} Group  0 Pid {pid} on {host} device {gpu} [0000:{gpu}b:00] {}\n", self.gpu);
        }
        text += log;
        text += "#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n";
        for &(bytes, busbw) in rows {
            let algbw = busbw * f64::from(self.ranks()) / f64::from(2 * (self.ranks() - 1));
            let half = format!("{:.2} {algbw:.2} {busbw:.2} 0", bytes as f64 / algbw / 1e3);
            text += &format!("  {bytes} {} float sum -1 {half} {half}\n", bytes / 4);
        }
        text + "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 1\n"
    }

    fn at(&self, busbw: f64) -> String {
        self.output(&[(512 * MIB, busbw)], "")
    }

    /// Each rank prints its `messages`, and connects to the next by `route`.
    fn log(&self, channels: u32, route: &str, messages: impl Fn(u32) -> Vec<&'static str>) -> String {
        let mut text = String::new();
        for rank in 0..self.ranks() {
            let process = self.process(rank);
            let member = Member { pointer: 0xa00, rank, size: self.ranks() };
            let next = (rank + 1) % self.ranks();
            text += &process.start();
            text.extend(messages(rank).into_iter().map(|message| process.info(message)));
            text += &process.init(member, "commId 0x77", channels);
            text += &process.connect(member, next, self.process(next).gpu, route);
        }
        text
    }
}

fn causes(report: &Report) -> Value {
    report.rows("findings").iter().map(|each| json!([each["kind"], each["cause"]])).collect()
}

#[test]
fn known_hardware_has_an_expected_bandwidth_and_a_run_far_below_it_is_found() {
    let healthy = job_with(ONE_HOST.at(445.0)).report();
    healthy.assert_finds(&[]);
    assert_near(healthy["performance"][0]["expected_busbw_gbps"].clone(), 445.0, 0.25 * 445.0);
    assert_eq!(healthy.column("performance", "expected_from"), json!(["model"]));

    let slow = job_with(ONE_HOST.at(40.0)).report();
    slow.assert_finds(&[("below_expected", &ALL_EIGHT)]);
    assert_eq!(slow.column("findings", "gain_pct"), json!([null]));
}

#[test]
fn unknown_links_and_virtual_gpus_are_not_guessed_at() {
    let gpus = ["NVIDIA H100", "NVIDIA H100 PCIe", "NVIDIA H200 NVL", "NVIDIA GH200 480GB", "H200 virtual GPU"];
    for run in gpus.map(|gpu| Run { gpu, ..ONE_HOST }).into_iter().chain([TWO_HOSTS]) {
        let report = job_with(run.at(1.0)).report();
        report.assert_finds(&[]);
        assert_eq!(report.column("performance", "expected_busbw_gbps"), json!([null]), "{}", run.gpu);
        report.assert_says("notes", "is not judged");
    }
    // A board of four GPUs without a switch gives a pair a third of the links.
    job_with(Run { per_host: 2, ..ONE_HOST }.at(100.0)).report().assert_finds(&[]);
}

#[test]
fn a_baseline_comes_first_and_is_used_only_where_it_fits() {
    let against = |baseline: String, own: String| {
        let job = job_with(own);
        fs::write(job.path("good.log"), baseline).unwrap();
        Report::of(&job.capture(), &["--baseline", job.path("good.log").to_str().unwrap()])
    };
    let good = || TWO_HOSTS.output(&[(256 * MIB, 48.0), (1024 * MIB, 48.0)], "");
    let slow = against(good(), TWO_HOSTS.at(30.0));
    slow.assert_finds(&[("below_expected", &[0, 1])]);
    assert_near(slow["performance"][0]["expected_busbw_gbps"].clone(), 48.0, 0.01);
    against(good(), TWO_HOSTS.at(44.0)).assert_finds(&[]);
    assert_eq!(
        against(ONE_HOST.at(400.0), ONE_HOST.at(390.0)).column("performance", "expected_from"),
        json!(["baseline"])
    );
    for other in [ONE_HOST.at(445.0), Run { gpu: "virtual GPU", ..TWO_HOSTS }.at(1.0)] {
        let report = against(good(), other);
        report.assert_finds(&[]);
        report.assert_says("notes", "The baseline is not used");
    }

    let untimed = job_with(TWO_HOSTS.log(2, "via P2P/IPC", |_| Vec::new()));
    let ran = run(cclscope(["report"]).arg(untimed.capture()).arg("--baseline").arg(untimed.capture()));
    assert!(ran.stderr.contains("a baseline needs operations"), "{}", ran.stderr);
}

#[test]
fn a_slow_transport_is_named_with_the_setting_that_chose_it() {
    const CARD: &str = "NET/IB: [0] mlx5_0:uverbs0:1/IB provider=Mlx5 speed=400000 context=0x1";
    let report = |run: &Run, busbw, channels, route, message: &'static str| {
        job_with(run.output(&[(512 * MIB, busbw)], &run.log(channels, route, |_| vec![message]))).report()
    };
    let found = |cause: &str| json!([["slow_transport", cause]]);
    assert_eq!(causes(&report(&TWO_HOSTS, 3.0, 2, "[send] via NET/Socket/0", CARD)), found("sockets"));
    assert_eq!(causes(&report(&TWO_HOSTS, 3.0, 2, "[send] via NET/Socket/0", "NET/IB : No device found.")), json!([]));
    assert_eq!(causes(&report(&TWO_HOSTS, 20.0, 2, "[send] via NET/IB/0", CARD)), found("no GPUDirect"));
    assert_eq!(causes(&report(&TWO_HOSTS, 46.0, 2, "[send] via NET/IB/0", CARD)), json!([]));
    assert_eq!(causes(&report(&TWO_HOSTS, 46.0, 2, "[send] via NET/IB/0/GDRDMA", CARD)), json!([]));
    let shared = report(&ONE_HOST, 12.0, 2, "via SHM/direct/direct", "NCCL_P2P_DISABLE set by environment to 1.");
    assert_eq!(causes(&shared), found("no P2P"));
    shared.assert_says("findings", "Run without NCCL_P2P_DISABLE=1.");
    let narrow = report(&ONE_HOST, 40.0, 2, "via P2P/CUMEM", "NCCL_TOKEN set by environment to hunter2");
    assert_eq!(causes(&narrow), found("few channels"));
    narrow.assert_says("findings", "2 channels");
    assert!(!narrow.0.to_string().contains("hunter2"));
}

#[test]
fn one_rank_with_another_setting_is_named() {
    let with = |message: &'static str| {
        let log = ONE_HOST.log(24, "via P2P/CUMEM", |rank| Vec::from_iter((rank == 5).then_some(message)));
        job_with(log).report()
    };
    let odd = with("NCCL_BUFFSIZE set by environment to 65536.");
    odd.assert_finds(&[("setup_differs", &[5])]);
    odd.assert_says("findings", "NCCL_BUFFSIZE is 65536");
    // A host's devices may have other names, and only a rank that uses the network reads its settings.
    with("NCCL_SOCKET_IFNAME set by environment to eth1").assert_finds(&[]);
    with("NCCL_IB_TIMEOUT set by environment to 22.").assert_finds(&[]);
}

#[test]
fn pairwise_runs_give_the_slow_pairs_and_their_common_host() {
    const HOSTS: [&str; 5] = ["a", "b", "c", "d", "e"];
    let cluster = |is_slow: fn(&[&str]) -> bool| {
        let job = Job::new();
        for (place, first) in HOSTS.into_iter().enumerate() {
            for &second in &HOSTS[place + 1..] {
                let hosts = &[first, second];
                let busbw = if is_slow(hosts) { 24.0 } else { 48.0 - place as f64 };
                job.put(&format!("{first}-{second}.log"), Run { hosts, ..TWO_HOSTS }.at(busbw));
            }
        }
        job.report()
    };
    let healthy = cluster(|_| false);
    healthy.assert_finds(&[]);
    assert_eq!(healthy["performance"][0]["expected_from"], "peers");
    let slow = cluster(|hosts| hosts.contains(&"c") || hosts == ["a", "e"]);
    assert_eq!(causes(&slow), json!([["slow_link", "slow host"], ["slow_link", "slow pair"]]));
    assert_eq!(slow.column("findings", "hosts"), json!([["c"], ["a", "e"]]));
    let two = cluster(|hosts| hosts.contains(&"b") || hosts.contains(&"d"));
    assert_eq!(two.column("findings", "hosts"), json!([["b", "d"]]));
}

#[test]
fn a_throttled_gpu_is_the_cause_of_its_straggler() {
    let report = Report::of(&repository("tests/cases/capture-throttled"), &[]);
    report.assert_finds(&[("straggler", &[1]), ("gpu_health", &[1]), ("setup_differs", &[1])]);
    report.assert_says("findings", "Its clock was 705 MHz, against 1410 MHz on its peers");
    assert_eq!(gain_of(&report, "gpu_health"), gain_of(&report, "straggler"));
}

/// Eight H100s compute for 10 ms in each step, and then call so many all-reduces.
fn training(calls: usize, bytes: u64, nanos: i64, ranks_in_input: usize) -> Report {
    let all = Vec::from_iter(0..8);
    let mut made_up = MadeUp::new(8, 8, 1);
    for _ in 0..8 {
        all.iter().for_each(|&rank| made_up.compute(rank, 10 * MS));
        for _ in 0..calls {
            made_up.collective("0", &all, "allreduce", bytes / 4, nanos);
        }
        made_up.collective("0", &all, "broadcast", 1, 10_000);
    }
    let job = Job::new();
    for rank in 0..ranks_in_input {
        let mut trace = made_up.trace(rank, &|_, time| time);
        trace["deviceProperties"][0]["name"] = json!(H100);
        job.put(&format!("{rank}.pt.trace.json"), trace.to_string());
    }
    job.report()
}

fn gain_of(report: &Report, kind: &str) -> Option<f64> {
    let found = report.rows("findings").iter().find(|each| each["kind"] == kind)?;
    Some(found["gain_pct"].as_f64().unwrap())
}

#[test]
fn a_jobs_shortfall_has_its_gain_from_the_replay_and_a_wait_is_none() {
    // The transfer takes 10 ms where 2.3 would do, in a step of 20.3.
    assert_near(gain_of(&training(1, 512 * MIB, 10 * MS, 8), "below_expected"), 38.0, 3.0);
    assert_eq!(gain_of(&training(1, 512 * MIB, 2_200_000, 8), "below_expected"), None);
    assert_eq!(gain_of(&training(1, 512 * MIB, 10 * MS, 7), "below_expected"), None);
}

#[test]
fn many_small_messages_get_the_size_that_would_do() {
    let report = training(250, MIB / 16, 20_000, 8);
    assert_near(gain_of(&report, "small_messages"), 30.0, 5.0);
    report.assert_says("findings", "128 MiB would reach");
    assert_eq!(gain_of(&training(10, MIB / 16, 20_000, 8), "small_messages"), None);
}

fn rows_of(file: &str) -> Vec<&str> {
    file.lines().filter(|line| !line.starts_with('#')).collect()
}

#[test]
fn a_tuners_file_has_only_the_choices_that_beat_the_noise() {
    let job = Job::new();
    let sweep = |name: &str, busbw: [f64; 3]| {
        job.put(name, ONE_HOST.output(&Vec::from_iter([MIB, 4 * MIB, 16 * MIB].into_iter().zip(busbw)), ""));
    };
    sweep("default.log", [50.0, 100.0, 200.0]);
    sweep("tree-ll128.log", [70.0, 130.0, 100.0]);
    sweep("NVLSTree_Simple.log", [10.0, 150.0, 208.0]);
    sweep("other.log", [500.0; 3]);
    let tune = |sweeps: &[&str]| {
        succeed(cclscope(["tune", "--default", "default.log"]).args(sweeps).current_dir(job.capture()))
    };
    let ran = tune(&["tree-ll128.log", "NVLSTree_Simple.log", "other.log"]);
    let expected = ["allreduce,1048576,2097152,tree,ll128,0,1,8", "allreduce,2097153,8388608,nvls_tree,simple,0,1,8"];
    assert_eq!(rows_of(&ran.stdout), expected);
    assert!(ran.stderr.contains("other.log: left out") && ran.stderr.contains("one channel"), "{}", ran.stderr);

    sweep("ring-ll.log", [53.0, 97.0, 210.0]);
    let ran = tune(&["ring-ll.log"]);
    assert!(rows_of(&ran.stdout).is_empty() && ran.stderr.contains("Use no tuner"), "{}", ran.stderr);
}

#[test]
fn cpu_threads_are_not_compared_with_hardware() {
    let report = Report::of(&repository("tests/cases/capture-healthy"), &[]);
    assert_eq!(report["verdict"], "healthy");
    assert!(report.rows("performance").iter().all(|row| row["expected_from"] != "model"));
}

/// The variable names the library built from NCCL's plugins/tuner/example.
#[test]
#[ignore = "needs CCLSCOPE_TEST_TUNER"]
fn nccl_makes_the_choices_of_the_tuners_file() {
    let job = Job::new();
    let choices = |settings: &[(&str, std::path::PathBuf)]| {
        let mut command = job.command(Backend::Cuda, Some(&first_stock_nccl()));
        command.arg(built("samples/nccl_sweep-cuda")).envs(settings.iter().cloned());
        command.args([
            "--ranks=2",
            "--iterations=0",
            "--ops=all_reduce",
            "--min=1048576",
            "--max=4194304",
            "--factor=4",
        ]);
        let log = succeed(command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "TUNING")).stdout;
        let lines = log.lines().filter_map(|line| Some(line.split_once("AllReduce: ")?.1.to_owned()));
        BTreeSet::from_iter(lines.filter(|line| line.contains("Bytes -> Algo")))
    };
    let pair = Run { per_host: 2, ..ONE_HOST };
    for (name, small, large) in
        [("default.log", 50.0, 100.0), ("tree-ll.log", 70.0, 90.0), ("tree-simple.log", 40.0, 140.0)]
    {
        fs::write(job.path(name), pair.output(&[(MIB, small), (4 * MIB, large)], "")).unwrap();
    }
    let tune = ["tune", "--default", "default.log", "tree-ll.log", "tree-simple.log", "-o", "tuner.conf"];
    succeed(cclscope(tune).current_dir(job.path("")));
    let tuned = choices(&[
        ("NCCL_TUNER_PLUGIN", by_hand("CCLSCOPE_TEST_TUNER")),
        ("NCCL_TUNER_CONFIG_FILE", job.path("tuner.conf")),
    ]);
    let untuned = choices(&[]);
    for choice in ["1048576 Bytes -> Algo TREE proto LL ", "4194304 Bytes -> Algo TREE proto SIMPLE "] {
        assert!(tuned.iter().any(|line| line.starts_with(choice) && !line.ends_with("{0..0}")), "{tuned:?}");
        assert!(!untuned.iter().any(|line| line.starts_with(choice)), "{untuned:?}");
    }
}

#[cfg(feature = "reference-data")]
#[test]
fn the_run_with_a_wrong_topology_is_flagged_and_the_healthy_ones_are_not() {
    let report = |path: &str| Report::of(&crate::reference::data(path), &[]);
    let faulty = report("nccl-debug/nccl-fault.log");
    assert_eq!(causes(&faulty), json!([["slow_transport", "few channels"]]));
    faulty.assert_says("findings", "2 channels");
    for healthy in ["nccl-debug/nccl.log", "nccl-tests"] {
        let report = report(healthy);
        report.assert_finds(&[]);
        let is_large = |row: &&Value| row["bytes"].as_u64() >= Some(512 * MIB) && !row["expected_from"].is_null();
        for row in report.rows("performance").iter().filter(is_large) {
            let measured = row["busbw_gbps"].as_f64().unwrap();
            assert_near(row["expected_busbw_gbps"].clone(), measured, 0.25 * measured);
        }
    }
}
