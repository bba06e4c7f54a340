//! A report's formats, `diff` and `export`.

use crate::harness::{Job, cclscope, run, succeed};
use crate::made_up::{MS, MadeUp, data_parallel};
use crate::report::{Report, assert_near};
use calamine::{Data, Reader};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

const HOSTILE: &str = "=1+1\"\\</script><img src=x onerror=alert(1)>\u{1b}[2J";

/// It has a straggler, and hostile names with a byte that isn't UTF-8.
fn job() -> Job {
    let (mut made_up, job, all) = (MadeUp::new(4, 2, 1), Job::new(), [0, 1, 2, 3]);
    for step in 0..12 {
        (0..4).for_each(|rank| made_up.compute(rank, if rank == 1 { 9 * MS } else { 5 * MS }));
        made_up.collective(HOSTILE, &all, "allreduce", 1000 << (step % 4 * 4), 100_000 << (step % 4));
        made_up.transfer("pp", &all, step % 4, (step + 1) % 4, 50_000);
    }
    for rank in 0..4 {
        made_up.kernels[rank].retain(|kernel| rank < 2 || kernel.args["Process Group Name"] != "pp");
        made_up.kernels[rank].retain(|kernel| {
            kernel.args["Process Group Name"] != "pp" || kernel.args["Seq"].as_u64().unwrap() % 4 == 1
        });
        let text = made_up
            .trace(rank, &|_, time| time)
            .to_string()
            .replace("node", &format!("{}~", json!(HOSTILE).to_string().trim_matches('"')));
        job.put(
            &format!("{rank}.json"),
            text.bytes().map(|byte| if byte == b'~' { 0xff } else { byte }).collect::<Vec<_>>(),
        );
    }
    job
}

fn written(job: &Job, name: &str, options: &[&str]) -> PathBuf {
    succeed(cclscope([Path::new("report"), &job.capture(), Path::new("-o"), &job.path(name)]).args(options));
    job.path(name)
}

#[test]
fn the_json_has_the_keys_of_the_contract_and_names_stay_text() {
    let job = job();
    let report = job.report();
    for (table, keys) in [
        ("ranks", "rank host span_us compute_us comm_us exposed_comm_us idle_us overlap_pct clock_error_us"),
        ("collectives", "comm seq op bytes ranks_seen latency_us start_skew_us last_rank algbw_gbps busbw_gbps"),
        ("stragglers", "rank times_last caused_wait_us"),
    ] {
        keys.split(' ').for_each(|key| assert!(!report[table][0][key].is_null(), "{key}"));
    }
    assert_eq!(
        json!([report["hangs"], report["stalled_ranks"], report["lost_events"], report["warnings"]]),
        json!([[], [], 0, []])
    );
    assert_eq!(report["ranks"][0]["host"], format!("{HOSTILE}\u{fffd}0"));
    assert_eq!(
        serde_json::from_slice::<Value>(&std::fs::read(written(&job, "r.json", &[])).unwrap()).unwrap(),
        report.0
    );
    assert_eq!(job.timeline().perfetto("select count(*) from process where name glob '*</script>*'"), json!([[4]]));

    let text = succeed(&mut cclscope([Path::new("report"), &job.capture()])).stdout;
    assert!(
        text.contains("busbw_gbps")
            && text.contains("\\u{1b}[2J")
            && !text.contains(['\u{1b}'])
            && !text.contains("NaN")
    );
    let whole = succeed(cclscope([Path::new("report"), &job.capture()]).args(["--table", "collectives"])).stdout;
    assert_eq!(whole.matches("all_reduce").count(), 12);
}

#[test]
fn the_csv_has_the_same_numbers_and_no_formula() {
    let job = job();
    let read = |options| {
        csv::Reader::from_path(written(&job, "r.csv", options))
            .unwrap()
            .deserialize()
            .map(Result::unwrap)
            .collect::<Vec<std::collections::HashMap<String, String>>>()
    };
    let rows = read(&[]);
    assert_eq!(
        rows.iter().map(|row| row["busbw_gbps"].parse().unwrap()).collect::<Vec<f64>>(),
        job.report().numbers("collectives", "busbw_gbps")
    );
    assert_eq!(
        (rows[0]["comm"].clone(), rows[0]["algorithm"].as_str()),
        (format!("'{HOSTILE}").replace('\u{1b}', "\\u{1b}"), "")
    );
    assert_eq!(read(&["--table", "ranks"]).len(), 4);
}

#[test]
fn the_workbook_opens_in_another_reader_with_numbers_as_numbers() {
    let job = job();
    let mut book: calamine::Xlsx<_> = calamine::open_workbook(written(&job, "r.xlsx", &[])).unwrap();
    assert_eq!(
        book.sheet_names(),
        [
            "summary",
            "what_if",
            "critical_path",
            "performance",
            "stragglers",
            "ranks",
            "links",
            "gpu_timeline",
            "collectives",
            "transfers",
            "communicators"
        ]
    );
    let sheet = book.worksheet_range("collectives").unwrap();
    let column = sheet.headers().unwrap().iter().position(|name| name == "latency_us").unwrap();
    let expected: Vec<_> = job.report().numbers("collectives", "latency_us").into_iter().map(Data::Float).collect();
    assert_eq!(sheet.rows().skip(1).map(|row| row[column].clone()).collect::<Vec<_>>(), expected);
    assert!(
        matches!(&sheet[(1, 0)], Data::String(name) if name.starts_with("=1+1"))
            && book.worksheet_formula("collectives").unwrap().is_empty()
    );
}

#[test]
fn diff_fails_a_run_that_is_slower_than_the_threshold() {
    let run_of = |nanos, count| {
        let mut made_up = MadeUp::new(2, 2, 1);
        (0..5).for_each(|_| made_up.collective(&format!("group{nanos}"), &[0, 1], "allreduce", count, nanos));
        made_up.traces()
    };
    let (fast, slow, other) = (run_of(MS, 1000), run_of(MS * 13 / 10, 1000), run_of(MS, 5));
    let diff = |a: &Path, b: &Path, options: &[&str]| run(cclscope([Path::new("diff"), a, b]).args(options));
    let worse = diff(&written(&fast, "saved.json", &[]), &slow.capture(), &["--json"]);
    assert_eq!(worse.code, Some(3));
    assert_near(
        serde_json::from_str::<Value>(&worse.stdout).unwrap()["operations"][0]["change_pct"].clone(),
        30.0,
        0.5,
    );
    assert_eq!(diff(&fast.capture(), &slow.capture(), &["--threshold", "35"]).code, Some(0));
    let better = diff(&slow.capture(), &fast.capture(), &[]);
    assert!(better.code == Some(0) && better.stdout.contains("faster"));
    let apart = diff(&fast.capture(), &other.capture(), &[]);
    assert!(apart.code == Some(1) && apart.stderr.contains("in common"));
    assert_eq!(diff(&fast.capture(), &slow.capture(), &["--threshold", "nan"]).code, Some(2));
}

#[test]
fn an_export_has_what_hta_and_tracelens_need_and_reads_back() {
    let job = data_parallel(4, 2, 6, |rank, _| (1 + rank as i64) * MS).captures_with(&|_, time| time);
    let export = || run(&mut cclscope([Path::new("export"), &job.capture(), Path::new("-o"), &job.path("out")]));
    assert_eq!([export().code, export().code], [Some(0); 2]);
    let text = std::fs::read_to_string(job.path("out/rank3_trace.json")).unwrap();
    assert!(text.contains("\"rank\": 3"));
    let trace: Value = serde_json::from_str(&text).unwrap();
    let kernel = trace["traceEvents"].as_array().unwrap().last().unwrap();
    let values =
        ["Seq", "Collective name", "dtype", "In msg nelems", "Process Group Ranks", "Group size", "correlation"]
            .map(|key| &kernel["args"][key]);
    assert_eq!(
        (json!(values), kernel["ts"].is_u64()),
        (json!([5, "allreduce", "Float", 1000, "[0, 1, 2, 3]", 4, 6]), true)
    );
    let (before, after) = (job.report(), Report::of(&job.path("out"), &[]));
    ["comm", "seq", "op", "bytes", "last_rank"]
        .iter()
        .for_each(|key| assert_eq!(before.column("collectives", key), after.column("collectives", key)));
    assert_near(after.mean("collectives", "latency_us"), before.mean("collectives", "latency_us"), 1.0);

    std::fs::write(job.path("out/rank1_trace.json"), "PyTorch's own").unwrap();
    assert!(export().stderr.contains("rank1_trace.json is there already"));
}
