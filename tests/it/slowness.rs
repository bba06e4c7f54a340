//! The verdict, the findings on slowness and `what-if`: on stored captures with a planted cause, and on made-up jobs.

use crate::harness::{cclscope, repository, run, succeed};
use crate::made_up::{MS, MadeUp, data_parallel, three_dimensions};
use crate::report::{Report, assert_near};
use serde_json::{Value, json};
use std::path::Path;

fn case(name: &str) -> Report {
    Report::of(&repository(&format!("tests/cases/{name}")), &[])
}

fn what_if(input: &Path, options: &[&str]) -> Value {
    serde_json::from_str(&succeed(cclscope(["what-if", "--json"]).arg(input).args(options)).stdout).unwrap()
}

#[test]
fn each_stored_case_has_its_planted_cause_and_no_other() {
    let cases: [(&str, &str, &[u64], &str); 10] = [
        ("capture-late", "straggler", &[2], "late host"),
        ("capture-between-windows", "straggler", &[2], "late host"),
        ("capture-late-first-call", "straggler", &[2], "late host"),
        ("capture-tp-then-dp", "straggler", &[3], "late host"),
        ("capture-hot-expert", "imbalance", &[1], "more work"),
        ("capture-slow-stage", "slow_stage", &[2], "heavy stage"),
        ("capture-rotating", "jitter", &[], "late host"),
        ("capture-torch-slow-before-all-to-all", "straggler", &[2], "late host"),
        ("trace-side-stream", "straggler", &[2], "slow GPU"),
        ("trace-slow-rank-in-pipeline", "straggler", &[0], "slow GPU"),
    ];
    for (name, kind, ranks, cause) in cases {
        let report = case(name);
        report.assert_finds(&[(kind, ranks)]);
        let finding = &report["findings"][0];
        assert_eq!((&report["verdict"], &finding["cause"]), (&json!("findings"), &json!(cause)), "{name}");
        assert!(
            finding["gain_pct"].as_f64() > Some(30.0) && finding["evidence"] != "" && finding["advice"] != "",
            "{name}"
        );
    }
}

#[test]
fn the_gain_is_that_of_the_healthy_run_and_a_delay_counts_once() {
    let healthy = case("capture-healthy");
    assert_eq!((&healthy["verdict"], &healthy["unjudged"]), (&json!("healthy"), &json!([])));
    let healthy_step = healthy["replay"]["measured_step_us"].as_f64().unwrap();
    let late = case("capture-late");
    assert_near(late["findings"][0]["gain_pct"].clone(), 83.0, 1.0);
    assert_near(late["what_if"][0]["step_us"].clone(), healthy_step, 0.05 * healthy_step);
    assert_eq!(json!([late["critical_path"][0]["kind"], late["critical_path"][0]["rank"]]), json!(["host", 2]));
    assert_near(late.numbers("critical_path", "percent").iter().sum::<f64>(), 100.0, 0.01);
    assert_near(case("capture-rotating")["findings"][0]["gain_pct"].clone(), 83.0, 1.5);
    assert_near(case("capture-tp-then-dp")["stragglers"][0]["own_delay_us"].clone(), 8e6, 0.1e6);
    case("capture-torch-first-call").assert_finds(&[]);
}

#[test]
fn the_microbatches_of_a_short_window_give_no_all_clear() {
    for window in ["3", "6"] {
        let mut watch = cclscope(["watch", "--once", "--window", window]);
        let text = succeed(watch.arg(repository("tests/cases/capture-slow-stage"))).stdout;
        assert!(text.contains("that is no all-clear") || text.contains("Pipeline stage 2"), "{text}");
    }
}

#[test]
fn a_finding_fails_the_command_only_on_request() {
    let status = |name: &str, options: &[&str]| {
        run(cclscope(["report"]).arg(repository(&format!("tests/cases/{name}"))).args(options)).code
    };
    assert_eq!(status("capture-late", &[]), Some(0));
    assert_eq!(status("capture-late", &["--fail-on-finding"]), Some(3));
    assert_eq!(status("capture-healthy", &["--fail-on-finding"]), Some(0));
}

#[test]
fn a_slow_host_is_one_finding_and_a_lesser_fault_behind_it_is_another() {
    let work = |rank, _| match rank {
        4..8 => 30 * MS,
        13 => 20 * MS,
        _ => 10 * MS,
    };
    let job = data_parallel(16, 4, 12, work).traces();
    let report = job.report();
    report.assert_finds(&[("straggler", &[4, 5, 6, 7]), ("straggler", &[13])]);
    assert_eq!(report["findings"][0]["hosts"], json!(["node1"]));
    assert_near(report["findings"][0]["gain_pct"].clone(), 33.0, 2.0);
    assert_near(report["findings"][1]["gain_pct"].clone(), 0.0, 0.1);
    assert_near(what_if(&job.capture(), &["--fix", "rank=4"])["gain_pct"].clone(), 0.0, 1.0);
    assert_near(
        what_if(&job.capture(), &["--fix", "host=node1", "--fix", "rank=13"])["step_us"].clone(),
        10_500.0,
        200.0,
    );
}

/// Each rank loads a batch for 20 ms, and rank 2 takes 200 ms from `first_slow_step` on. Only `logger` waits for its GPU first.
fn job_whose_hosts_run_ahead(logger: usize, first_slow_step: usize) -> Report {
    let mut job = MadeUp::new(4, 4, 1);
    for step in 0..24 {
        for rank in 0..4 {
            job.now[rank] += match rank {
                2 if step >= first_slow_step => 200 * MS,
                _ if rank == logger || step <= first_slow_step => 20 * MS,
                _ => 0,
            };
            job.compute(rank, 150 * MS);
        }
        job.all_reduce("0", &[0, 1, 2, 3], MS);
    }
    job.traces().report()
}

#[test]
fn a_rank_that_cannot_load_its_batch_during_a_wait_is_not_late() {
    let with_healthy_steps = job_whose_hosts_run_ahead(3, 12);
    with_healthy_steps.assert_finds(&[("straggler", &[2])]);
    assert_near(with_healthy_steps["what_if"][0]["step_us"].clone(), 175_000.0, 3_000.0);
    job_whose_hosts_run_ahead(0, 0).assert_finds(&[("straggler", &[2])]);
}

#[test]
fn a_fault_in_the_middle_has_its_first_and_its_last_step() {
    let work = |rank, step| if rank == 1 && (10..20).contains(&step) { 20 * MS } else { 10 * MS };
    let report = data_parallel(4, 4, 30, work).traces().report();
    report.assert_finds(&[("straggler", &[1])]);
    let finding = &report["findings"][0];
    assert_eq!(json!([finding["first_step"], finding["last_step"]]), json!([10, 19]));
    assert_near(finding["gain_pct"].clone(), 49.0, 2.0);
}

#[test]
fn a_checkpoint_is_nobodys_fault_and_too_little_data_is_no_all_clear() {
    let verdict = |steps, work: fn(usize, usize) -> i64| {
        let report = data_parallel(4, 4, steps, work).traces().report();
        report.assert_finds(&[]);
        format!("{} {}", report["verdict"], report["unjudged"])
    };
    assert_eq!(verdict(20, |_, _| 10 * MS), r#""healthy" []"#);
    assert_eq!(
        verdict(20, |rank, step| if step == 7 { (50 + 10 * rank as i64) * MS } else { 10 * MS }),
        r#""healthy" []"#
    );
    let saved_by_one = verdict(20, |rank, step| if (rank, step) == (0, 7) { 900 * MS } else { 10 * MS });
    assert!(saved_by_one.starts_with(r#""unknown""#) && saved_by_one.contains("checkpoint"), "{saved_by_one}");
    let short = verdict(2, |_, _| 10 * MS);
    assert!(short.starts_with(r#""unknown""#) && short.contains("Record 10 steps"), "{short}");
}

/// Two pairs, which meet in a barrier that the capture lacks, and then in an all-reduce of all ranks.
#[test]
fn a_wait_in_a_barrier_that_was_not_recorded_is_no_work() {
    let mut made_up = MadeUp::new(4, 4, 1);
    let all = [0, 1, 2, 3];
    for _ in 0..10 {
        for rank in all {
            made_up.compute(rank, if rank == 3 { 30 * MS } else { 10 * MS });
        }
        made_up.all_reduce("low", &all[..2], 100_000);
        made_up.all_reduce("high", &all[2..], 100_000);
        made_up.now = vec![made_up.now.iter().max().unwrap() + MS; 4];
        made_up.all_reduce("all", &all, 100_000);
    }
    for kernels in &mut made_up.kernels {
        kernels.retain(|kernel| kernel.name != "gemm");
    }
    let report = made_up.traces().report();
    report.assert_finds(&[("straggler", &[3])]);
    assert_near(report["findings"][0]["gain_pct"].clone(), 64.0, 2.0);
}

#[test]
fn communication_without_overlap_and_an_idle_gpu_slow_all_ranks_alike() {
    let job = |idle: i64, transfer: i64| {
        let mut made_up = MadeUp::new(4, 4, 1);
        for _ in 0..10 {
            for rank in 0..4 {
                made_up.now[rank] += idle;
                made_up.compute(rank, 10 * MS);
            }
            made_up.all_reduce("0", &[0, 1, 2, 3], transfer);
        }
        made_up.traces().report()
    };
    let exposed = job(0, 10 * MS);
    exposed.assert_finds(&[("exposed_comm", &[])]);
    assert_eq!(exposed["findings"][0]["cause"], "on the compute stream");
    assert_near(exposed["findings"][0]["gain_pct"].clone(), 49.0, 2.0);
    let idle = job(30 * MS, 100_000);
    idle.assert_finds(&[("host_bound", &[])]);
    assert_near(idle["findings"][0]["gain_pct"].clone(), 74.0, 2.0);
}

#[test]
fn what_if_scales_by_name_and_lists_the_choices_for_a_wrong_one() {
    let job = data_parallel(4, 2, 10, |_, _| 10 * MS).traces();
    let step = |options: &[&str]| what_if(&job.capture(), options)["step_us"].as_f64().unwrap();
    let measured = step(&["--scale", "compute=1"]);
    assert_near(measured - step(&["--scale", "all_reduce=0.5"]), 100.0, 3.0);
    assert_near(step(&["--scale", "gemm=2"]), 2.0 * measured - 200.0, 10.0);
    for (options, words) in [
        (["--fix", "host=node9"], "choose from node0, node1"),
        (["--fix", "rank=4"], "choose from 0-3"),
        (["--fix", "stage=1"], "the input shows none"),
        (["--fix", "gpu=1"], "give rank=R"),
        (["--scale", "gem m=2"], "choose from compute, host, transfer, all_reduce"),
        (["--scale", "gemm=-1"], "a factor from 0 to 1000"),
    ] {
        let ran = run(cclscope(["what-if"]).arg(job.capture()).args(options));
        assert!(ran.code == Some(1) && ran.stderr.contains(words), "{}", ran.stderr);
    }
}

#[test]
fn a_heavy_stage_is_fixed_by_its_number() {
    let job = three_dimensions([2, 2, 4], 1, |_, stage| if stage == 2 { 30 * MS } else { 10 * MS }).traces();
    let even = three_dimensions([2, 2, 4], 1, |_, _| 10 * MS).traces().report();
    let even_step = even["replay"]["measured_step_us"].as_f64().unwrap();
    job.report().assert_finds(&[("slow_stage", &[8, 9, 10, 11])]);
    assert_near(what_if(&job.capture(), &["--fix", "stage=2"])["step_us"].clone(), even_step, 0.02 * even_step);
}

#[test]
fn fixing_all_ranks_of_a_stage_gains_as_much_as_fixing_its_straggler() {
    let job = three_dimensions([2, 2, 4], 1, |rank, _| if rank == 9 { 30 * MS } else { 10 * MS }).traces();
    let step = |fix: &str| what_if(&job.capture(), &["--fix", fix])["step_us"].as_f64().unwrap();
    assert_near(step("rank=8-11"), step("rank=9"), 0.02 * step("rank=9"));
}

/// The expected figures are those of ByteDance's own replay.
#[cfg(feature = "reference-data")]
#[test]
fn two_production_jobs_have_their_known_slowdowns_and_causes() {
    for (name, step, slowdown, kind) in [("ST", 2.1727e6, 1.1787, "slow_stage"), ("SE", 9.0666e6, 1.5374, "imbalance")]
    {
        let report = Report::of(&crate::reference::data(&format!("ndtimeline/{name}/trace-{name}.parquet")), &[]);
        let replayed = report["replay"]["replayed_step_us"].as_f64().unwrap();
        assert_near(replayed, step, 0.02 * step);
        assert_near(replayed / report["replay"]["ideal_step_us"].as_f64().unwrap(), slowdown, 0.03 * slowdown);
        assert_eq!(report["findings"][0]["kind"], kind);
        assert!(report.rows("findings").iter().all(|finding| finding["kind"] != "straggler"));
    }
}
