//! Every command and every output takes every format.

use crate::harness::{Job, Ran, cclscope, repository, run, succeed};
use crate::import::{dump, inspector_logs, tt_metal_profile};
use crate::made_up::{MS, three_dimensions};
use crate::npkit;
use crate::report::Report;
use crate::tables::read_parquet;
use calamine::Reader;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;

pub fn capture() -> Job {
    let job = Job::new();
    std::os::unix::fs::symlink(repository("tests/captures/v1/nccl"), job.capture()).unwrap();
    job
}

/// Rank 1 is slow.
pub fn pytorch_traces() -> Job {
    three_dimensions([2, 2, 2], 1, |rank, _| if rank == 1 { 9 * MS } else { 3 * MS }).traces()
}

fn npkit_dump() -> Job {
    let events = [(1, 0), (0x23, 500), (0x24, 1900), (0x25, 2000), (0x26, 7998), (2, 8000), (1, 9000), (2, 16000)];
    npkit::dump(512, "2000000", &[0x34, 0x33], &events)
}

/// Rank 0 waits for rank 1, which waits for rank 2.
pub fn flight_recorder_dumps() -> Job {
    let job = Job::new();
    job.put("trace_0", dump(&[("01", 1, true), ("01", 2, false)]).to_string());
    job.put("trace_1", dump(&[("01", 1, true), ("12", 1, false)]).to_string());
    job.put("trace_2", dump(&[]).to_string());
    job
}

fn tt_metal() -> Job {
    let job = Job::new();
    job.put("ops.csv", tt_metal_profile());
    job
}

/// The times that an input has. Without some, a command may rightly refuse it.
#[derive(Clone, Copy, PartialEq)]
enum Times {
    StartsAndEnds,
    /// Its kernels have starts and ends, but its operations only durations.
    Kernels,
    /// There is nothing to put in a trace of kernels.
    Durations,
    /// There is nothing to compare either.
    None,
}

/// An input, and its report as JSON, which every other result is held against.
struct Case {
    job: Job,
    report: Report,
    times: Times,
    /// Without any, a timeline has nothing to draw.
    has_timestamps: bool,
}

impl Case {
    fn check_all(job: Job, times: Times) -> Case {
        Case::check(Case { report: job.report(), job, times, has_timestamps: true })
    }

    fn check_without_timestamps(job: Job, times: Times) -> Case {
        Case::check(Case { report: job.report(), job, times, has_timestamps: false })
    }

    fn check(case: Case) -> Case {
        assert!(!case.report.rows("collectives").is_empty());
        case.check_reports();
        case.check_traces();
        case.check_parquet();
        case.check_diff();
        case.check_watch();
        case.check_timelines();
        case
    }

    fn run(&self, arguments: &str) -> Ran {
        run(cclscope(arguments.split(' ')).current_dir(self.job.path("")))
    }

    #[track_caller]
    fn stdout(&self, arguments: &str) -> String {
        succeed(cclscope(arguments.split(' ')).current_dir(self.job.path(""))).stdout
    }

    fn text(&self, file: &str) -> String {
        fs::read_to_string(self.job.path(file)).unwrap()
    }

    /// How many parts the ranks have in all operations together.
    fn entries(&self) -> usize {
        let seen = ["collectives", "transfers"].map(|table| self.report.numbers(table, "ranks_seen"));
        seen.concat().iter().sum::<f64>() as usize
    }

    fn check_reports(&self) {
        let collectives = self.report.rows("collectives");
        let op = collectives[0]["op"].as_str().unwrap();
        assert!(self.stdout("report capture --table collectives").contains(op));
        let printed = self.stdout("report capture");
        for finding in self.report.rows("findings") {
            assert!(printed.contains(finding["text"].as_str().unwrap()), "{printed}");
        }
        for ending in ["json", "csv", "html", "xlsx", "parquet"] {
            self.stdout(&format!("report capture -o report.{ending}"));
        }
        assert_eq!(serde_json::from_str::<Value>(&self.text("report.json")).unwrap(), self.report.0);
        assert_eq!(self.text("report.csv").lines().count(), 1 + collectives.len());
        assert!(self.text("report.html").contains(op));
        let mut workbook = calamine::open_workbook_auto(self.job.path("report.xlsx")).unwrap();
        assert_eq!(workbook.worksheet_range("collectives").unwrap().height(), 1 + collectives.len());
        assert_eq!(read_parquet(&self.job.path("report.parquet")), collectives);
    }

    fn check_timelines(&self) {
        let timeline = self.job.timeline();
        assert_eq!(json!(Vec::from_iter(timeline.ranks.keys())), self.report.column("ranks", "rank"));
        if self.has_timestamps {
            assert!(timeline.slices.len() >= self.entries());
        } else {
            assert!(timeline.slices.is_empty() && self.text("trace.json").contains("a timeline is empty"));
        }

        self.stdout("trace capture -o trace.json.gz");
        let packed = flate2::read::MultiGzDecoder::new(fs::File::open(self.job.path("trace.json.gz")).unwrap());
        assert_eq!(std::io::read_to_string(packed).unwrap(), self.text("trace.json"));

        self.stdout("trace capture -o trace.pftrace");
        timeline.assert_same_in(&self.job.path("trace.pftrace"));
    }

    fn check_traces(&self) {
        let ran = self.run("export capture -o traces");
        if matches!(self.times, Times::Durations | Times::None) {
            assert!(ran.code == Some(1) && ran.stderr.contains("no kernel with a start and an end"), "{}", ran.stderr);
            return;
        }
        assert_eq!(ran.code, Some(0), "{}", ran.stderr);
        let again = Report::of(&self.job.path("traces"), &[]);
        assert_eq!(again.column("ranks", "rank"), self.report.column("ranks", "rank"));
        if self.times == Times::StartsAndEnds {
            assert_eq!(again.rows("collectives").len(), self.report.rows("collectives").len());
        }
    }

    fn check_parquet(&self) {
        // The second export replaces the first.
        self.stdout("export capture --parquet -o tables");
        self.stdout("export capture --parquet -o tables");
        let table = |name: &str| read_parquet(&self.job.path("tables").join(name));
        let operations = table("operations");
        assert_eq!(operations.len(), self.entries());
        let identity = |row: &Value| json!([row["comm"], row["seq"], row["op"]]).to_string();
        let exported = BTreeSet::from_iter(operations.iter().filter(|row| row["sender"].is_null()).map(identity));
        assert_eq!(exported, self.report.rows("collectives").iter().map(identity).collect());
        assert_eq!(table("ranks").len(), self.report.rows("ranks").len());
        if self.times == Times::StartsAndEnds {
            assert!(operations.iter().all(|row| row["start_ns"].as_i64().unwrap() <= row["end_ns"].as_i64().unwrap()));
            assert!(table("spans").len() >= operations.len());
        }
    }

    fn check_diff(&self) {
        let ran = self.run("diff report.json capture --json");
        if self.times == Times::None {
            assert!(ran.code == Some(1) && ran.stderr.contains("no timed operation"), "{}", ran.stderr);
        } else {
            assert!(ran.code == Some(0) && ran.stdout.contains("\"worse\": false"), "{}", ran.stderr);
        }
    }

    fn check_watch(&self) {
        let ranks = self.report.rows("ranks").len();
        assert!(self.stdout("watch capture --once --prometheus=job.prom").contains(&format!(": {ranks} ranks")));
        let metrics = self.text("job.prom");
        assert!(metrics.contains(&format!("cclscope_ranks {ranks}\n")), "{metrics}");
        assert!(metrics.contains(&format!("cclscope_findings {}\n", self.report.rows("findings").len())), "{metrics}");
    }
}

#[test]
fn a_capture_goes_through_every_command() {
    Case::check_all(capture(), Times::StartsAndEnds);
}

#[test]
fn pytorch_traces_go_through_every_command() {
    let case = Case::check_all(pytorch_traces(), Times::StartsAndEnds);
    assert!(case.text("job.prom").contains("cclscope_straggler{rank=\"1\",host=\"node0\"} 1"));
}

#[test]
fn an_nsight_export_goes_through_every_command() {
    Case::check_all(crate::nsight::export(), Times::StartsAndEnds);
}

#[test]
fn rocprofs_databases_go_through_every_command() {
    Case::check_all(crate::rocprof::databases(), Times::StartsAndEnds);
}

#[test]
fn jaxs_profiles_go_through_every_command() {
    Case::check_all(crate::jax::two_hosts(), Times::StartsAndEnds);
    Case::check_all(crate::jax::json(), Times::StartsAndEnds);
}

#[test]
fn an_ndtimeline_trace_goes_through_every_command() {
    Case::check_all(crate::ndtimeline::trace(), Times::StartsAndEnds);
}

#[test]
fn an_npkit_dump_goes_through_every_command() {
    Case::check_all(npkit_dump(), Times::StartsAndEnds);
}

#[test]
fn flight_recorder_dumps_go_through_every_command() {
    let case = Case::check_all(flight_recorder_dumps(), Times::None);
    assert!(case.text("job.prom").contains("cclscope_stalled{rank=\"2\"} 1"));
}

#[test]
fn an_inspectors_logs_go_through_every_command() {
    Case::check_all(inspector_logs(), Times::Durations);
}

#[test]
fn nccls_log_goes_through_every_command() {
    Case::check_without_timestamps(crate::logs::log(), Times::None);
}

#[test]
fn the_results_of_nccl_tests_go_through_every_command() {
    Case::check_without_timestamps(crate::nccl_tests::results(), Times::Durations);
}

#[test]
fn a_tt_metal_profile_goes_through_every_command() {
    Case::check_all(tt_metal(), Times::Kernels);
}

#[test]
fn hosts_that_export_their_own_traces_to_one_folder_each_add_a_file() {
    let job = pytorch_traces();
    for ranks in [0..4, 4..8] {
        let traces = ranks.map(|rank| job.capture().join(format!("{rank}.pt.trace.json")));
        succeed(cclscope(["export", "--parquet", "-o"]).arg(job.capture().join("tables")).args(traces));
    }
    assert_eq!(read_parquet(&job.capture().join("tables/ranks")).len(), 8);
    assert_eq!(job.report()["collectives"], pytorch_traces().report()["collectives"]);
}
