//! `cclscope diff` on steps: how much longer they became, and what accounts for that.

use crate::harness::{Job, cclscope, repository, run};
use crate::made_up::{MS, MadeUp, data_parallel};
use crate::report::{Report, assert_near};
use serde_json::json;
use std::path::{Path, PathBuf};

#[track_caller]
fn diff(a: &Path, b: &Path, verdict: &str) -> Report {
    let ran = run(cclscope(["diff", "--json"]).args([a, b]));
    let diff = Report(serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{}", ran.stderr)));
    assert_eq!(diff["step"]["verdict"], verdict, "{}", diff["summary"]);
    assert_eq!(ran.code, Some(if diff["worse"] == true { 3 } else { 0 }));
    diff
}

/// Four ranks that work for so many milliseconds, by rank and step.
fn working(work_ms: impl Fn(usize, usize) -> i64) -> Job {
    data_parallel(4, 2, 13, |rank, step| work_ms(rank, step) * MS).traces()
}

fn saved(job: &Job, report: &Report) -> PathBuf {
    std::fs::write(job.path("saved.json"), report.0.to_string()).unwrap();
    job.path("saved.json")
}

#[test]
fn a_late_host_is_named_with_its_rank_and_its_phase() {
    let [healthy, late] = ["healthy", "late"].map(|name| repository(&format!("tests/cases/capture-{name}")));
    let worse = diff(&healthy, &late, "slower");
    assert_eq!(
        json!([worse["worse"], worse["culprit"]["ranks"], worse["phases"][0]["kind"]]),
        json!([true, [2], "host"])
    );
    assert_near(worse["step"]["change_us"].clone(), 1e6, 1e4);
    assert_near(worse["culprit"]["share_pct"].clone(), 100.0, 3.0);
    let said = run(cclscope(["diff"]).args([&healthy, &late])).stdout;
    assert!(said.contains("Rank 2 accounts for") && said.contains("host (before all_reduce) is"), "{said}");
    assert_eq!(diff(&late, &healthy, "faster")["culprit"]["ranks"], json!([2]));
}

#[test]
fn what_slows_all_ranks_alike_is_put_down_to_its_kernel_and_to_no_rank() {
    // Rank 1 is slow in both runs.
    let [before, after] = [10, 15].map(|usual| working(|rank, _| if rank == 1 { 2 * usual } else { usual }));
    let found = diff(&before.capture(), &after.capture(), "slower");
    assert!(found["worse"] == true && found["culprit"].is_null() && found.rows("new_findings").is_empty());
    assert_eq!(json!([found["phases"][0]["kind"], found["phases"][0]["name"]]), json!(["compute", "gemm"]));
    assert_near(found["phases"][0]["share_pct"].clone(), 100.0, 2.0);
}

#[test]
fn a_slower_transfer_is_put_down_to_its_operation() {
    let [before, after] = [2, 6].map(|transfer_ms| {
        let mut job = MadeUp::new(2, 2, 1);
        for _ in 0..12 {
            job.compute(0, 10 * MS);
            job.compute(1, 10 * MS);
            job.all_reduce("0", &[0, 1], transfer_ms * MS);
        }
        job.traces()
    });
    diff(&before.capture(), &after.capture(), "slower")
        .assert_says("summary", "transfer (all_reduce) is 4.0 ms longer");
}

#[test]
fn a_change_within_the_noise_is_no_regression_and_no_all_clear() {
    let steady = working(|_, _| 20);
    let noisy = working(|_, step| [10, 36, 12, 38][step % 4]);
    let found = diff(&steady.capture(), &noisy.capture(), "unknown");
    assert!(found["step"]["change_pct"].as_f64() > Some(10.0) && found["worse"] == false);
    assert_eq!(diff(&steady.capture(), &working(|_, _| 21).capture(), "same")["worse"], false);
}

#[test]
fn a_fault_that_begins_late_does_not_hide_in_its_own_noise() {
    let turning = working(|rank, step| if rank == 3 && step >= 9 { 60 } else { 20 });
    let found = diff(&working(|_, _| 20).capture(), &turning.capture(), "slower");
    assert_eq!(found["culprit"]["ranks"], json!([3]));
}

#[test]
fn a_saved_report_gives_the_same_answer_as_its_input() {
    let [before, after] = [10, 30].map(|slow| working(|rank, _| if rank == 2 { slow } else { 10 }));
    let of_inputs = diff(&before.capture(), &after.capture(), "slower");
    assert_eq!(diff(&saved(&before, &before.report()), &saved(&after, &after.report()), "slower"), of_inputs);
}

#[test]
fn a_report_of_the_first_release_is_compared_by_its_marked_steps() {
    let job = working(|_, _| 10);
    let saved_early = |step_us: &[f64]| {
        let folder = Job::new();
        let mut report = job.report();
        let keys = report.0.as_object_mut().unwrap();
        keys.retain(|key, _| !["verdict", "unjudged", "replay", "what_if", "critical_path"].contains(&key.as_str()));
        keys["steps"] = step_us.iter().map(|micros| json!({"mean_us": micros, "typical": *micros < 1e6})).collect();
        (saved(&folder, &report), folder)
    };
    let (before, _folder) = saved_early(&[5e6, 100.0, 101.0, 99.0]);
    let (after, _folder) = saved_early(&[2e6, 150.0, 151.0, 149.0]);
    let found = diff(&before, &after, "slower");
    assert_near(found["step"]["change_pct"].clone(), 50.0, 0.01);
    found.assert_says("summary", "phases can't be compared");
    let without_marks = diff(&before, &job.capture(), "unknown");
    without_marks.assert_says("summary", "A is a report of an older release");
    assert_eq!(without_marks["operations"][0]["verdict"], "same");
}

#[test]
fn unmarked_steps_of_other_operations_are_not_compared() {
    let mut longer = MadeUp::new(4, 2, 1);
    for index in 0..48 {
        (0..4).for_each(|rank| longer.compute(rank, 10 * MS));
        longer.collective("0", &[0, 1, 2, 3], "allreduce", if index % 4 == 3 { 5000 } else { 1000 }, 200_000);
    }
    let found = diff(&working(|_, _| 10).capture(), &longer.traces().capture(), "unknown");
    found.assert_says("summary", "the runs repeat different operations");
}
