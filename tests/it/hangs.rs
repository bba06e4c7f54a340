//! Hangs with a known cause, from stored captures and dumps. `tests/cases/README.md` says what each holds.

use crate::harness::{Job, repository};
use crate::import::inspector_logs;
use crate::made_up::{MS, data_parallel};
use crate::report::Report;
use crate::synthetic::Writer;
use cclscope_capture::{HostEvent, abi};
use serde_json::json;

fn case(name: &str) -> Report {
    let report = Report::of(&repository("tests/cases").join(name), &[]);
    for finding in report.rows("findings") {
        for key in ["cause", "evidence", "advice"] {
            assert!(finding[key].as_str().is_some_and(|text| !text.is_empty()), "{finding}");
        }
    }
    report
}

#[track_caller]
fn assert_stalled(report: &Report, rank: u32, cause: &str) {
    assert_eq!(report["stalled_ranks"], json!([rank]), "{:#}", report["findings"]);
    assert_eq!(report["findings"][0]["cause"], cause);
}

#[test]
fn batches_that_completed_are_no_hang() {
    let report = case("fr-batched-p2p-healthy");
    report.assert_finds(&[]);
    assert_eq!(report.rows("transfers").len(), 2);
}

#[test]
fn sends_are_numbered_for_each_pair() {
    let report = case("fr-p2p-numbers");
    assert_stalled(&report, 1, "stopped calling");
    let whole = report.rows("transfers").iter().filter(|row| row["ranks_seen"] == 2);
    assert_eq!(whole.count(), 6);
}

#[test]
fn a_rank_whose_peers_completed_its_operations_has_lost_its_gpu() {
    assert_stalled(&case("fr-gpu-error"), 1, "lost its GPU");
}

#[test]
fn the_only_rank_without_a_dump_is_stalled() {
    assert_stalled(&case("fr-no-dump-from-culprit"), 2, "wrote no dump");
}

#[test]
fn a_call_that_gloo_timed_out_is_a_hang() {
    case("fr-real-gloo-timeout").assert_finds(&[("stalled", &[2]), ("hang", &[2])]);
}

#[test]
fn another_type_of_the_same_size_is_a_mismatch_and_no_hang() {
    for (name, rank) in [("fr-dtype", 2), ("capture-wrong-dtype", 1)] {
        let report = case(name);
        report.assert_finds(&[("mismatch", &[rank])]);
        assert_eq!(report["findings"][0]["cause"], "passed another type");
    }
}

#[test]
fn an_all_to_alls_totals_must_be_equal() {
    let report = case("fr-alltoall-totals");
    report.assert_finds(&[("mismatch", &[0, 1]), ("hang", &[])]);
    report.assert_says("findings", "they send 16 elements in all and expect 14 elements");
}

#[test]
fn a_rank_that_never_joins_is_stalled() {
    let report = case("capture-never-joins");
    assert_stalled(&report, 2, "never joined");
    assert_eq!(report["hangs"][0]["waiting_ranks"], json!([0, 1, 3]));
}

#[test]
fn ranks_inside_their_first_call_are_not_blamed() {
    let report = case("capture-connecting");
    report.assert_finds(&[]);
    assert_eq!(report["verdict"], "unknown");
}

#[test]
fn only_the_rank_with_another_size_is_stalled() {
    let report = case("capture-wrong-size");
    assert_stalled(&report, 1, "passed another size");
    report.assert_finds(&[("stalled", &[1]), ("mismatch", &[1]), ("hang", &[])]);
}

#[test]
fn another_root_is_a_mismatch() {
    let report = case("capture-wrong-root");
    let mismatch = report.rows("findings").iter().find(|finding| finding["kind"] == "mismatch").unwrap();
    assert_eq!(mismatch["ranks"], json!([1]));
    assert_eq!(mismatch["cause"], "passed another root");
}

#[test]
fn what_the_watchdog_aborted_has_no_latency_and_its_culprit_is_shown_beside_a_peer() {
    let report = case("capture-torch-watchdog");
    assert_stalled(&report, 1, "stopped calling");
    assert_eq!(report["findings"][0]["hosts"], json!(["vm"]));
    let aborted = report.rows("collectives").iter().find(|row| row["seq"] == report["hangs"][0]["seq"]).unwrap();
    assert!(aborted["latency_us"].is_null(), "{aborted}");

    let last_of = |role: &str| report.rows("last_calls").iter().rfind(|row| row["role"] == role).unwrap();
    assert_eq!(json!([last_of("culprit")["rank"], last_of("culprit")["pid"]]), json!([1, 19539]));
    assert_eq!(json!([last_of("peer")["rank"], last_of("peer")["state"]]), json!([0, "pending"]));
}

#[test]
fn hangs_made_on_the_virtual_gpu_have_their_rank_and_cause() {
    for (name, rank, cause) in [
        ("capture-last-never-joins", 3, "never joined"),
        ("capture-dies", 0, "died"),
        ("capture-gpu-stuck", 2, "is stuck on its GPU"),
        ("capture-other-order", 1, "called in another order"),
        ("capture-skips-in-pair", 2, "skipped a call"),
    ] {
        let report = case(name);
        assert_stalled(&report, rank, cause);
    }
}

#[test]
fn an_input_that_could_not_show_a_hang_is_not_healthy() {
    let log = inspector_logs().report();
    log.assert_says("unjudged", "only operations that ended, so it can't show a hang");
    assert_ne!(log["verdict"], "healthy");

    // PyTorch's profiler waits for the GPU before it writes a trace.
    let traces = data_parallel(4, 4, 30, |_, _| MS).traces().report();
    assert_eq!(traces["verdict"], "healthy", "{}", traces["unjudged"]);
}

/// Rank 0 waits in a second all-reduce from 10 ms until `end_ms`, while rank 1 is inside a span.
fn waiting_until(end_ms: i64) -> Report {
    let job = Job::new();
    for rank in 0..2 {
        let mut writer = Writer::new("node0", 0, Some(rank), "", Some((7, rank, 2)));
        writer.all_reduce(0, MS, 2 * MS);
        if rank == 0 {
            writer.plan(abi::CCLSCOPE_OP_ALL_REDUCE, 1, None).records(
                0,
                0,
                &[(10 * MS, abi::CCLSCOPE_CODE_WORK_BEGIN, 1)],
            );
        } else {
            writer.host(1, 3 * MS, HostEvent::SpanBegin { name: 1 });
        }
        writer.flush(end_ms * MS).save(&job);
    }
    job.report()
}

#[test]
fn the_culprits_open_spans_are_shown() {
    let report = waiting_until(3000);
    assert_stalled(&report, 1, "stopped calling");
    report.assert_says("findings", "Its open spans are: span.");
    assert_eq!(report.column("last_calls", "open_spans"), json!(["span", null, null]));
}

#[test]
fn a_wait_that_is_long_but_no_hang_yet_is_no_all_clear() {
    let report = waiting_until(400);
    report.assert_finds(&[]);
    report.assert_says("unjudged", "which is too short to call a hang");
}
