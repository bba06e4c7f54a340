//! What the readers of NPKit, the Inspector and tt-metal make of files that lack a part.

use super::*;

#[test]
fn an_npkit_dump_without_time_syncs_has_durations_and_no_skew() {
    let buffer = |starts: [u64; 3]| {
        records(&starts.map(|start| [(1, 4000, 0, start), (2, 4000, 0, start + 1_000_000)]).concat())
    };
    let found = report(&npkit_ranks(&[buffer([0, 9 << 20, 50 << 20]), buffer([0, 40 << 20, 90 << 20])]), &["."]);
    assert_eq!(found.column("collectives", "ranks_seen"), json!([2, 2, 2]));
    assert_eq!(found.column("collectives", "start_skew_us"), json!([null, null, null]));
    assert_eq!(found.numbers("collectives", "latency_us"), [1000.0; 3]);
    found.assert_finds(&[]);
    found.assert_says("warnings", "before any time-sync record");
}

/// A dump of the Inspector from version 4.3 of its format on, with two all-reduces.
fn inspector_dump(comm: &str, rank: u32, dropped: u64) -> Vec<String> {
    let start = json!({
        "header": {"id": comm, "rank": rank, "n_ranks": 2},
        "metadata": {"hostname": "box", "pid": 100 + rank, "dump_timestamp_us": 1_750_000_000_000_000u64},
        "dump_stats": {"coll_records": 2, "coll_dropped_total": dropped, "p2p_records": 0, "proxy_records": 1},
    });
    let record = |seq: u64, source: &str| {
        json!({"coll_perf": {
            "coll": "AllReduce", "coll_algo": "NVLS_TREE", "coll_proto": "SIMPLE", "coll_sn": seq,
            "coll_msg_size_bytes": 1_000_000, "coll_exec_time_us": 100, "coll_timing_source": source,
        }})
    };
    let proxy = json!({"proxy_trace": {"record_type": "proxy_op"}});
    [start, record(5, "kernel_gpu"), record(6, "collective_cpu"), proxy].map(|line| format!("{line}\n")).to_vec()
}

#[test]
fn an_inspectors_records_take_their_dumps_header_and_its_losses_are_told() {
    let log = |rank| {
        file(&format!("{rank}.log"), [inspector_dump("0xa", rank, 5), inspector_dump("0xb", rank, 0)].concat().concat())
    };
    let found = report(&[log(0), log(1)], &["."]);
    assert_eq!(found.column("collectives", "comm"), json!(["0xa", "0xa", "0xb", "0xb"]));
    assert_eq!(found.column("collectives", "algbw_gbps"), json!([10.0, null, 10.0, null]));
    assert_eq!(found["collectives"][0]["algorithm"], "NVLSTree");
    found.assert_says("warnings", "dropped 10 records");
    found.assert_says("warnings", "no kernel's time in 4 records");
}

#[test]
fn an_inspectors_records_are_left_out_with_their_torn_header() {
    let mut lines = ["0xa", "0xb", "0xc"].map(|comm| inspector_dump(comm, 0, 0)).concat();
    lines[4].replace_range(30.., "\n");
    let found = report(&[file("0.log", lines.concat() + "\0\0\0")], &["."]);
    assert_eq!(found.column("collectives", "comm"), json!(["0xa", "0xa", "0xc", "0xc"]));
    found.assert_says("warnings", "0.log: line 5 is no whole record, and is left out, as are 2 more");
}

#[test]
fn a_tt_metal_profiles_attributes_may_have_other_spaces() {
    let changed = [file("ops.csv", tt_metal_profile().replace("': '", "':\u{a0}'"))];
    assert_eq!(report(&changed, &["."]), report(&tt_metal(0), &["."]));
}

#[test]
fn a_bad_row_of_a_tt_metal_profile_shifts_no_later_operation() {
    let rows = "AllGather,0,1000\nAllGather,1,soon\nAllGather,0,2000\nAllGather,1,2000\n";
    let found = report(&[file("ops.csv", format!("OP CODE,DEVICE ID,DEVICE KERNEL DURATION [ns]\n{rows}"))], &["."]);
    assert_eq!(found.column("collectives", "ranks_seen"), json!([1, 2]));
    found.assert_says("warnings", "ops.csv: row 3");
}
