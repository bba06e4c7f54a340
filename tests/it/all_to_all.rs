//! A group of sends and receives with all peers is one all-to-all, whose time counts once.

use crate::harness::repository;
use crate::made_up::{Kernel, MS, MadeUp};
use crate::report::{Report, assert_near};
use serde_json::json;

const RANKS: usize = 4;
const STEPS: usize = 6;

/// In each step every rank launches, as one kernel of 3 ms, the sends of so many floats that `count` gives for a sender
/// and a receiver, with their receives. An all-reduce of 7 ms follows.
fn exchanging(count: impl Fn(usize, usize) -> Option<u64>) -> Report {
    let all = Vec::from_iter(0..RANKS);
    let mut job = MadeUp::new(RANKS, RANKS, 1);
    for _ in 0..STEPS {
        let start = job.now.iter().max().unwrap() + 10 * MS;
        for (from, to) in all.iter().flat_map(|&from| all.iter().map(move |&to| (from, to))) {
            let Some(count) = count(from, to) else { continue };
            for (rank, name, key, peer) in [(from, "send", "Dst Rank", to), (to, "recv", "Src Rank", from)] {
                let args = json!({
                    "Collective name": name, "In msg nelems": count, key: peer, "dtype": "Float", "Group size": RANKS,
                    "Process Group Name": "0", "Process Group Ranks": format!("{all:?}"),
                });
                job.kernels[rank].push(Kernel {
                    name: "ncclDevKernel_SendRecv".to_owned(),
                    start,
                    end: start + 3 * MS,
                    args,
                });
            }
        }
        job.now.fill(start + 4 * MS);
        job.all_reduce("0", &all, 7 * MS);
    }
    job.traces().report()
}

#[test]
fn pytorchs_all_to_all_takes_three_tenths_of_the_time() {
    let report = Report::of(&repository("tests/cases/capture-torch-all-to-all-share"), &[]);
    assert_eq!(report.column("performance", "op"), json!(["all_reduce", "all_to_all"]));
    assert_eq!(report.column("performance", "count"), json!([21, 21]));
    assert_eq!(report["performance"][1]["bytes"], 1024);
    let totals = report.numbers("performance", "total_us");
    assert_near(totals[1] / (totals[0] + totals[1]), 0.3, 0.05);
    report.assert_says("summary", "all_reduce of 64 KiB");
    assert_eq!(report.rows("transfers").len(), 21 * 16);
}

#[test]
fn it_has_the_size_and_bandwidth_of_nccl_tests_with_or_without_a_copy_to_itself() {
    for has_copy in [true, false] {
        let report = exchanging(|from, to| (has_copy || from != to).then_some(750_000));
        let row = &report["performance"][1];
        assert_eq!(json!([row["op"], row["count"], row["bytes"]]), json!(["all_to_all", STEPS, 12_000_000]));
        assert_near(row["total_us"].clone(), 18_000.0, 1.0);
        assert_near(row["busbw_gbps"].clone(), 3.0, 0.001);
        assert_near(report["ranks"][0]["comm_us"].clone(), 60_000.0, 50.0);
    }
}

#[test]
fn transfers_of_no_bytes_are_a_part_of_it() {
    let report = exchanging(|from, to| Some(if (from, to) == (1, 2) { 0 } else { 1000 }));
    assert_eq!(report.column("performance", "op"), json!(["all_reduce", "all_to_all"]));
}

#[test]
fn a_ring_a_halo_exchange_and_a_gather_are_none() {
    let patterns: [fn(usize, usize) -> bool; 3] =
        [|from, to| to == (from + 1) % RANKS, |from, to| (from + to) % 2 == 1, |_, to| to == 0];
    for has_transfer in patterns {
        let report = exchanging(|from, to| has_transfer(from, to).then_some(1000));
        let operations = report.column("performance", "op").to_string();
        assert!(operations.contains("send_recv") && !operations.contains("all_to_all"), "{operations}");
    }
}
