//! Whether predictions come true, with small parts of the two benchmarks in docs/accuracy.md.

use crate::harness::{Backend, CCLSCOPE, Job, built, cclscope, program, succeed};
use crate::made_up::{MS, MadeUp};
use crate::report::assert_near;
use serde_json::Value;
use std::process::Command;

/// Records the data-parallel job of planted.c, and returns its mean step in microseconds, by its own clock.
fn record_planted(job: &Job, fault: &str) -> f64 {
    const STEPS: &str = "5";
    let ran = succeed(job.preloaded(None).arg(program("planted.c", Backend::Cuda)).args(["data", fault, STEPS]));
    ran.stdout.lines().find_map(|line| line.strip_prefix("step_us ")).unwrap().parse().unwrap()
}

/// The step without the fault of rank 2, in microseconds: by the gain of the only finding, and by `what-if`.
#[track_caller]
fn predicted_steps(job: &Job, kind: &str, cause: &str) -> [f64; 2] {
    let report = job.report();
    report.assert_finds(&[(kind, &[2])]);
    let finding = &report["findings"][0];
    assert_eq!(finding["cause"], cause);
    let step = report["replay"]["measured_step_us"].as_f64().unwrap();
    let asked = succeed(cclscope(["what-if", "--fix", "rank=2", "--json"]).arg(job.capture()));
    let answer: Value = serde_json::from_str(&asked.stdout).unwrap();
    [step * (1.0 - finding["gain_pct"].as_f64().unwrap() / 100.0), answer["step_us"].as_f64().unwrap()]
}

#[test]
fn with_real_nccl_the_step_that_is_predicted_without_a_slow_gpu_comes_true() {
    /// A busy machine delays the two runs unequally. The fault adds five times as much.
    const MOST_ERROR: f64 = 0.15;
    let faulty = Job::new();
    // The jobs mostly sleep, so they can run side by side, under the same load.
    let rerun_step = std::thread::scope(|scope| {
        scope.spawn(|| record_planted(&faulty, "slow-gpu"));
        record_planted(&Job::new(), "none")
    });
    for predicted in predicted_steps(&faulty, "straggler", "slow GPU") {
        assert_near(predicted, rerun_step, MOST_ERROR * rerun_step);
    }
}

/// Each rank's expert works for a millisecond on each token that it receives.
fn experts(tokens: [i64; 4]) -> Job {
    let ranks = [0, 1, 2, 3];
    let mut made_up = MadeUp::new(4, 4, 1);
    for _step in 0..10 {
        made_up.collective("0", &ranks, "all_to_allv", 0, 200_000);
        for rank in ranks {
            let args = &mut made_up.kernels[rank].last_mut().unwrap().args;
            args["In msg nelems"] = (1000 * tokens[rank]).into();
            args["Out msg nelems"] = (1000 * tokens[rank]).into();
            made_up.compute(rank, tokens[rank] * MS);
        }
        made_up.all_reduce("0", &ranks, 200_000);
    }
    made_up.traces()
}

#[test]
fn fixing_a_hot_expert_spreads_its_work_and_saves_none() {
    let balanced_step = experts([40; 4]).report()["replay"]["measured_step_us"].as_f64().unwrap();
    for predicted in predicted_steps(&experts([20, 20, 100, 20]), "imbalance", "more work") {
        assert_near(predicted, balanced_step, 0.03 * balanced_step);
    }
}

/// Gradient buckets run beside the backward pass, which the input doesn't show. Rank 2 takes `percent` of the usual time.
fn overlapped_buckets(percent: i64) -> Job {
    let ranks = [0, 1, 2, 3];
    let mut made_up = MadeUp::new(4, 4, 1);
    for _step in 0..10 {
        let mut computed = made_up.now.clone();
        for (bucket, millis) in (1..).zip([75, 25, 25, 25]) {
            for rank in ranks {
                computed[rank] += millis * MS * if rank == 2 { percent } else { 100 } / 100 + made_up.below(MS / 4);
                made_up.now[rank] = made_up.now[rank].max(computed[rank]);
            }
            made_up.collective("0", &ranks, "allreduce", 1000 * bucket, MS);
        }
    }
    made_up.traces()
}

#[test]
fn a_slow_gpu_is_also_slow_where_its_peers_are_queued_behind_it() {
    let healthy_step = overlapped_buckets(100).report()["replay"]["measured_step_us"].as_f64().unwrap();
    for predicted in predicted_steps(&overlapped_buckets(180), "straggler", "slow GPU or late host") {
        assert_near(predicted, healthy_step, 0.05 * healthy_step);
    }
}

/// The line that the benchmark prints for a seed.
fn judgement(seed: u64) -> String {
    let options = ["--binary", CCLSCOPE, "--seeds", &format!("{seed}..{}", seed + 1), "--verbose"];
    succeed(Command::new(built("accuracy")).args(options)).stdout.lines().next().unwrap().to_owned()
}

#[track_caller]
fn assert_right(seed: u64, job: &str) {
    let judgement = judgement(seed);
    assert!(judgement.starts_with("right ") && judgement.contains(job), "{judgement}");
}

#[test]
fn a_polled_send_that_seems_to_end_before_its_late_receiver_starts_has_waited_for_it() {
    assert_right(5_002_285, "planted garbage-collection [4] 77.7%");
}

#[test]
fn under_fsdp_the_partners_of_a_slow_gpu_and_the_members_of_a_slow_communicator_are_not_blamed() {
    assert_right(3_000_165, "planted slow-gpu [7]");
    assert_right(3_000_978, "planted slow-gpu [23]");
    assert_right(3_000_572, "planted slow-comm [4, 12]");
}

#[test]
fn a_stage_is_not_blamed_for_its_hot_expert_and_its_late_host() {
    assert_right(3_000_883, "hot-expert [13]");
}

#[test]
fn a_late_host_is_found_beside_a_hot_expert_and_jitter_beside_a_slow_host() {
    assert_right(3_003_549, "planted data-loading [4]");
    assert_right(3_000_320, "planted jitter");
}

#[test]
fn a_communicator_that_is_only_a_little_slower_is_a_finding_if_that_costs_much() {
    assert_right(3_000_944, "(8) 5.8% (strength 0.13)");
}

#[test]
fn equal_buckets_of_gradients_are_not_taken_for_steps() {
    assert_right(3_000_691, "step 853 ms | step 85");
}

#[test]
fn a_long_first_step_does_not_make_a_pause_look_cheap() {
    let judgement = judgement(3_000_766);
    assert!(judgement.contains("planted garbage-collection [0] 5.3%") && judgement.contains("verdict unknown"));
}

#[test]
fn a_delay_that_lost_events_hide_from_the_replay_is_no_all_clear() {
    let judgement = judgement(7_001_004);
    assert!(judgement.contains("planted launch-overhead [94] 52.7%") && judgement.contains("verdict unknown"));
}

#[test]
fn the_simulators_first_small_jobs_are_all_judged_rightly() {
    let options = ["--binary", CCLSCOPE, "--seeds", "0..20", "--most-ranks", "8", "--verbose"];
    let printed = succeed(Command::new(built("accuracy")).args(options)).stdout;
    let jobs = Vec::from_iter(printed.lines().filter(|line| line.contains(" seed ")));
    let healthy = jobs.iter().filter(|line| line.contains("planted nothing")).count();
    assert!(healthy > 0 && healthy < jobs.len(), "{printed}");
    assert!(jobs.iter().all(|line| line.starts_with("right ")), "{printed}");
}
