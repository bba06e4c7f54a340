//! Who waits for whom, and the critical path through a collective: on simulated kernels, on stored captures of NCCL, and
//! by hand on NCCL itself.

#[path = "../bench/src/inputs/kernels.rs"]
mod kernels;

use crate::harness::{Backend, Job, by_hand, cclscope, program, repository, run, succeed};
use crate::report::{Report, assert_near};
use kernels::{COMM, Fault, LATE_NANOS, Simulation, Truth};
use serde_json::{Value, json};
use std::path::Path;

const KINDS: [&str; 7] = ["late", "wait", "network", "proxy", "copy", "other", "unknown"];
/// The hosts' clocks are fitted to their traffic, which may stretch a rank's times, and shift them against another's.
const MOST_DRIFT: f64 = 0.001;
const MOST_CLOCK_ERROR: f64 = 0.02;

fn waits(input: &Path, options: &[&str]) -> Report {
    Report(
        serde_json::from_str(&succeed(cclscope([Path::new("waits"), input]).arg("--json").args(options)).stdout)
            .unwrap(),
    )
}

fn simulate(simulation: &Simulation) -> (Job, Truth) {
    let job = Job::new();
    let truth = simulation.write(&job.capture()).unwrap();
    (job, truth)
}

fn with(faults: &[Fault], ranks_per_host: u32) -> Simulation {
    Simulation { faults: faults.to_vec(), ranks_per_host, ..Simulation::default() }
}

/// Each finding's cause and ranks.
fn named(report: &Report) -> Value {
    report.rows("findings").iter().map(|each| json!([each["cause"], each["ranks"]])).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn sum(report: &Report, column: &str, is_wanted: impl Fn(&Value) -> bool) -> f64 {
    report.rows("waits").iter().filter(|row| is_wanted(row)).map(|row| number(&row[column])).sum()
}

fn split_time(path: &Value) -> f64 {
    KINDS.iter().map(|kind| number(&path[format!("{kind}_us")])).sum()
}

#[test]
fn each_simulated_fault_is_named_and_a_healthy_job_has_none() {
    let everyone = json!([0, 1, 2, 3, 4, 5, 6, 7]);
    let mut wrong = Vec::new();
    let shapes = [(false, false), (false, true), (true, false), (true, true)];
    for ((is_tree, is_ll), ranks_per_host) in shapes.into_iter().flat_map(|shape| [(shape, 1), (shape, 8)]) {
        // Rank 3's parent in the tree is rank 1.
        let to = if is_tree { 1 } else { 4 };
        let mut cases = vec![
            (vec![], json!([])),
            (vec![Fault::Link { from: 3, to }], json!([["slow link", [3.min(to), 3.max(to)]]])),
            (vec![Fault::Late(5)], json!([["late rank", [5]]])),
        ];
        // The next test has the other case.
        if !(is_tree && is_ll) || ranks_per_host == 1 {
            cases.push((vec![Fault::Gpu(2)], json!([["slow rank", [2]]])));
        }
        if ranks_per_host == 1 {
            cases.push((vec![Fault::Channel(1)], json!([["slow channel", everyone]])));
            cases.push((vec![Fault::Proxy(2)], json!([["slow proxy", [2]]])));
        }
        if is_tree && ranks_per_host == 1 {
            cases.push((vec![Fault::Sender(1)], json!([["slow sender", [1]]])));
            cases.push((vec![Fault::Receiver(1)], json!([["slow receiver", [1]]])));
            cases.push((vec![Fault::Sender(1), Fault::Receiver(1)], json!([["slow adapter", [1]]])));
        }
        for ((faults, expected), seed) in cases.iter().flat_map(|case| (1..=3).map(move |seed| (case, seed))) {
            let (job, _) = simulate(&Simulation { is_tree, is_ll, seed, ..with(faults, ranks_per_host) });
            let answer = waits(&job.capture(), &[]);
            if named(&answer) != *expected || answer["verdict"] == "unknown" {
                let case = format!("{faults:?}, tree {is_tree}, LL {is_ll}, {ranks_per_host} to a host, seed {seed}");
                wrong.push(format!("{case}: {} {}", answer["verdict"], named(&answer)));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_slow_link_says_so_if_a_slow_gpu_would_look_the_same() {
    const DOUBT: &str = "a slow GPU there would look the same";
    let evidence = |simulation: Simulation| {
        let answer = waits(&simulate(&simulation).0.capture(), &[]);
        assert_eq!(named(&answer)[0][0], "slow link");
        answer["findings"][0]["evidence"].to_string()
    };
    // Its copies down the tree run at the pace of those that it sent up.
    let hidden = evidence(Simulation { is_tree: true, is_ll: true, ..with(&[Fault::Gpu(2)], 8) });
    assert!(hidden.contains("copy of rank 2") && hidden.contains(DOUBT), "{hidden}");
    assert!(!evidence(Simulation { is_tree: true, ..with(&[Fault::Link { from: 2, to: 0 }], 8) }).contains(DOUBT));
}

#[test]
fn two_faults_are_both_named_although_one_hides_the_other() {
    let (job, _) = simulate(&with(&[Fault::Link { from: 1, to: 2 }, Fault::Gpu(6)], 1));
    assert_eq!(named(&job.report()), json!([["slow link", [1, 2]], ["slow rank", [6]]]));
}

#[test]
fn the_matrix_has_all_waits_and_charges_each_once() {
    let (job, truth) = simulate(&with(&[Fault::Link { from: 3, to: 4 }], 4));
    let report = job.report();
    for (rank, nanos) in truth.waited_nanos {
        let waited = nanos as f64 / 1e3;
        assert_near(sum(&report, "wait_us", |row| row["rank"] == rank), waited, MOST_DRIFT * waited);
        assert_near(sum(&report, "charged_us", |row| row["rank"] == rank), waited, MOST_DRIFT * waited);
    }
}

#[test]
fn a_rank_far_from_a_slow_link_waits_for_its_neighbour_and_charges_the_links_sender() {
    let (job, _) = simulate(&with(&[Fault::Link { from: 3, to: 4 }], 1));
    let report = job.report();
    let cell = |column, peer: u32| sum(&report, column, |row| row["rank"] == 7 && row["peer"] == peer);
    let waited = sum(&report, "wait_us", |row| row["rank"] == 7);
    assert!(cell("wait_us", 6) > 0.95 * waited && cell("wait_us", 3) == 0.0);
    assert!(cell("charged_us", 3) > 0.8 * waited, "{:#}", report["waits"]);
    assert_near(cell("passed_on_us", 6), cell("charged_us", 3), 0.05 * waited);
    let origin = &report["wait_origins"][0];
    assert_eq!(json!([origin["cause"], origin["rank"], origin["peer"]]), json!(["slow link", 3, 4]));
}

#[test]
fn a_paths_parts_follow_each_other_and_add_up_to_the_collectives_time() {
    for (fault, kind) in
        [(Fault::Late(5), "late"), (Fault::Link { from: 3, to: 4 }, "network"), (Fault::Gpu(3), "copy")]
    {
        let (job, truth) = simulate(&with(&[fault], 1));
        let answer = waits(&job.capture(), &["--path-of", "comm0:4"]);
        let time = truth.operation_nanos[4] as f64 / 1e3;
        assert_near(split_time(&answer["path"]), time, MOST_CLOCK_ERROR * time);
        assert!(number(&answer["path"][format!("{kind}_us")]) > 0.5 * time, "{fault:?}: {}", answer["path"]);
        let mut reached = 0.0;
        for part in answer.rows("path_parts") {
            assert_near(part["start_us"].clone(), reached, 0.01);
            reached += number(&part["time_us"]);
        }
        assert_near(answer["path"]["time_us"].clone(), reached, 0.01);
        if kind == "late" {
            assert_eq!(answer["path_parts"][0]["rank"], 5);
            assert_near(answer["path"]["late_us"].clone(), LATE_NANOS as f64 / 1e3, 1000.0);
        }
    }
}

#[test]
fn a_stragglers_evidence_leads_from_the_step_to_a_wait() {
    let (job, _) = simulate(&with(&[Fault::Late(5)], 8));
    let report = job.report();
    report.assert_finds(&[("straggler", &[5])]);
    let origin = &report["wait_origins"][0];
    assert_eq!(json!([origin["cause"], origin["rank"], origin["step"]]), json!(["late rank", 5, origin["seq"]]));
    report.assert_says("findings", &format!("step {0}, all_reduce {0}, channel ", origin["seq"]));
    report.assert_says("findings", &format!("where rank {} waited ", origin["waiter"]));
    report.assert_says("findings", &format!("--path-of {COMM}:{}", origin["seq"]));
}

#[test]
fn a_rank_without_detail_makes_its_part_unknown_and_gives_no_all_clear() {
    let (job, _) = simulate(&Simulation { skipping_rank: Some(2), ..with(&[Fault::Gpu(2)], 8) });
    let answer = waits(&job.capture(), &[]);
    assert_eq!((&answer["verdict"], named(&answer)), (&json!("unknown"), json!([])));
    assert_eq!(answer["wait_origins"][0]["cause"], "unknown");
    for path in answer.rows("collective_paths") {
        assert!(number(&path["unknown_us"]) > 0.5 * number(&path["time_us"]), "{path}");
    }
}

#[test]
fn hosts_whose_clocks_differ_give_the_same_culprit_and_state_their_error() {
    let (job, _) = simulate(&Simulation { clock_step: Some(7_000_000), ..with(&[Fault::Link { from: 3, to: 4 }], 2) });
    let answer = waits(&job.capture(), &[]);
    assert_eq!(named(&answer), json!([["slow link", [3, 4]]]), "{:#}", answer.0);
    let path = &answer["collective_paths"][0];
    assert!(number(&path["clock_error_us"]) > 1.0 && number(&path["network_us"]) > 0.5 * number(&path["time_us"]));
    let (job, _) = simulate(&Simulation { clock_step: Some(7_000_000), ..with(&[], 2) });
    assert_eq!(named(&waits(&job.capture(), &[])), json!([]));
}

#[test]
fn the_timeline_has_a_flow_through_the_parts_of_the_path() {
    let (job, _) = simulate(&Simulation { operations: 3, rounds: 1, ..with(&[], 4) });
    let plain = job.timeline();
    let timeline = job.timeline_with(&["--path-of", "1"]);
    let answer = waits(&job.capture(), &["--path-of", "1"]);
    let drawn = timeline.of("collective_path");
    let parts = answer.rows("path_parts").iter().map(|part| json!([part["rank"], part["kind"]]));
    assert_eq!(Value::from_iter(drawn.iter().map(|slice| json!([slice.rank, slice.name]))), Value::from_iter(parts));
    assert!(drawn.windows(2).all(|pair| pair[0].end == pair[1].start));
    assert_eq!(timeline.arrows, plain.arrows + drawn.len() - 1);
    timeline.assert_opens();
}

#[test]
fn the_api_gives_the_commands_path_and_a_wrong_number_gets_an_error() {
    let (job, _) = simulate(&Simulation { operations: 3, rounds: 1, ..with(&[], 4) });
    let answer = waits(&job.capture(), &["--path-of", "2"]);
    let profile = cclscope::Profile::open([job.capture()]).unwrap();
    let parts = profile.path_of(2, None).unwrap();
    let times = Vec::from_iter(parts.rows().filter_map(|row| row.get("time_us")?.number()));
    assert_eq!(times, answer.numbers("path_parts", "time_us"));
    let script = "import cclscope; print(cclscope.load('capture').path_of(2, comm='comm0').num_rows)";
    assert_eq!(succeed(job.python().args(["python", "-c", script])).stdout.trim(), times.len().to_string());

    assert!(profile.path_of(3, None).unwrap_err().to_string().contains("no collective 3"));
    let refused = run(cclscope([Path::new("waits"), &job.capture()]).args(["--path-of", "tp:2"]));
    assert!(refused.stderr.contains(&format!("choose from {COMM}:2")), "{}", refused.stderr);
}

#[test]
fn an_input_without_probes_says_how_to_record_waits() {
    let input = repository("tests/captures/v1/stock");
    assert_eq!(waits(&input, &[])["verdict"], "unknown");
    assert!(succeed(&mut cclscope([Path::new("waits"), &input])).stdout.contains("cclscope patch"));
}

/// What tests/programs/planted_waits.c plants, and what must be named.
fn planted_in_nccl() -> [(&'static str, Value); 7] {
    [
        ("none", json!([])),
        ("slow-link", json!([["slow link", [1, 2]]])),
        ("slow-socket", json!([["slow channel", [1, 2]]])),
        ("slow-channel", json!([["slow channel", [0, 1, 2, 3]]])),
        ("slow-proxy", json!([["slow proxy", [2]]])),
        ("slow-rank", json!([["slow rank", [2]]])),
        ("late-rank", json!([["late rank", [2]]])),
    ]
}

/// The time of each collective is taken from the timeline.
fn check_nccl(capture: &Path, expected: &Value) {
    let answer = waits(capture, &[]);
    assert_eq!(named(&answer), *expected, "{}", capture.display());
    assert_ne!(answer["verdict"], "unknown");
    let job = Job::new();
    succeed(&mut cclscope([Path::new("trace"), capture, Path::new("-o"), &job.path("trace.json")]));
    let timeline = crate::timeline::Timeline::read(&job.path("trace.json"));
    assert!(!answer.rows("collective_paths").is_empty());
    for path in answer.rows("collective_paths") {
        let slices =
            Vec::from_iter(timeline.of("collective").into_iter().filter(|slice| slice.args["seq"] == path["seq"]));
        let nanos =
            slices.iter().map(|slice| slice.end).max().unwrap() - slices.iter().map(|slice| slice.start).min().unwrap();
        assert_near(split_time(path), nanos as f64 / 1e3, 0.01);
        assert_eq!(path["unknown_us"], 0.0);
    }
}

#[test]
fn the_faults_in_stored_captures_of_nccl_are_named() {
    let mut checked = 0;
    for (fault, expected) in planted_in_nccl() {
        for folder in std::fs::read_dir(repository("tests/captures/waits")).unwrap().map(|entry| entry.unwrap().path())
        {
            if folder.to_string_lossy().ends_with(&format!("{fault}.tar.gz")) {
                check_nccl(&folder, &expected);
                checked += 1;
            }
        }
    }
    assert_eq!(checked, planted_in_nccl().len());
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn faults_that_are_planted_in_nccl_are_told_apart_for_each_algorithm_and_protocol() {
    for algorithm in ["Ring", "Tree"] {
        for protocol in ["Simple", "LL", "LL128"] {
            for (fault, expected) in planted_in_nccl() {
                let job = Job::new();
                let mut command = job.command(Backend::Cuda, Some(&by_hand("CCLSCOPE_TEST_NCCL")));
                command.envs([("NCCL_ALGO", algorithm), ("NCCL_PROTO", protocol), ("AS_HOSTS", "1")]);
                succeed(command.arg(program("planted_waits.c", Backend::Cuda)).args([fault, "8", "32768"]));
                check_nccl(&job.capture(), &expected);
            }
        }
    }
}
