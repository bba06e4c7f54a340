//! The Rust API, and Python's `cclscope.load`, whose cases are in tests/programs/load.py.

use crate::formats::{capture, flight_recorder_dumps, pytorch_traces};
use crate::harness::{Job, built, repository, succeed};
use crate::import::inspector_logs;
use crate::made_up::{MS, data_parallel};
use crate::report::assert_near;
use cclscope::{Profile, Verdict};
use std::path::Path;
use std::process::Command;

fn case(folder: &Job, name: &str, inputs: &[Job]) -> Command {
    let mut command = folder.python();
    command.arg("python").arg(repository("tests/programs/load.py")).arg(name).args(inputs.iter().map(Job::capture));
    command
}

#[test]
fn each_table_equals_that_of_the_json_report() {
    let inputs = [capture(), pytorch_traces(), flight_recorder_dumps(), inspector_logs()];
    succeed(&mut case(&Job::new(), "tables", &inputs));
}

#[test]
fn python_takes_a_baseline() {
    succeed(case(&Job::new(), "baseline", &[]).arg(repository("samples/examples/nccl-tests.log")));
}

fn with_slow_rank_2() -> Job {
    data_parallel(4, 2, 12, |rank, _| if rank == 2 { 30 * MS } else { 10 * MS }).traces()
}

#[test]
fn python_asks_what_if_and_gets_the_choices_for_a_wrong_name() {
    succeed(&mut case(&Job::new(), "what_if", &[with_slow_rank_2()]));
}

#[test]
fn rust_asks_what_if_and_gets_the_choices_for_a_wrong_name() {
    let job = with_slow_rank_2();
    let profile = Profile::open([job.capture()]).unwrap();
    assert_eq!(profile.verdict(), Verdict::Findings);
    let fixed = profile.what_if(&["rank=2"], &[]).unwrap();
    assert_eq!(fixed.ranks, [2]);
    assert_near(fixed.gain_pct, 66.0, 2.0);
    assert_near(profile.findings()[0].gain_pct, 66.0, 2.0);
    assert_near(profile.what_if(&["rank=2"], &["compute=0.5"]).unwrap().step_us, 5250.0, 250.0);
    let error = profile.what_if(&["rank=9"], &[]).unwrap_err().to_string();
    assert!(error.ends_with("choose from 0-3"), "{error}");
}

#[test]
fn a_job_without_findings_is_healthy_only_with_enough_steps() {
    let short = data_parallel(4, 2, 2, |_, _| 10 * MS).traces();
    let profile = Profile::open([short.capture()]).unwrap();
    assert_eq!((profile.verdict(), profile.unjudged()[0].check), (Verdict::Unknown, "slowness"));
    let long = data_parallel(4, 2, 12, |_, _| 10 * MS).traces();
    let profile = Profile::open([long.capture()]).unwrap();
    assert_eq!((profile.verdict(), profile.unjudged()), (Verdict::Healthy, &[][..]));
}

#[test]
fn the_exports_equal_the_commands_at_paths_that_are_not_utf8() {
    succeed(&mut case(&Job::new(), "exports", &[pytorch_traces()]));
}

#[test]
fn each_failure_raises_an_error_that_names_its_cause() {
    succeed(&mut case(&Job::new(), "errors", &[pytorch_traces()]));
}

#[test]
fn the_server_is_not_recorded_survives_ctrl_c_threads_and_a_fork_and_ends_with_python() {
    let ran = succeed(case(&Job::new(), "lifetime", &[pytorch_traces()]).env("LD_PRELOAD", built("libcclscope.so")));
    let server: u32 = ran.stdout.trim().parse().unwrap();
    assert!(!Path::new(&format!("/proc/{server}")).exists());
}

#[test]
fn a_training_job_imports_nothing_of_it() {
    let script = "import sys, cclscope; print([name for name in sys.modules if name in \
                  ('cclscope._profile', 'cclscope._server', 'subprocess', 'pyarrow')])";
    assert_eq!(succeed(Job::new().python().args(["python", "-S", "-c", script])).stdout, "[]\n");
}

#[test]
fn the_manuals_session_prints_what_the_manual_shows() {
    let job = Job::new();
    std::os::unix::fs::symlink(repository("tests"), job.path("tests")).unwrap();
    succeed(job.python().args(["python", "-m", "doctest"]).arg(repository("docs/api.md")));
}
