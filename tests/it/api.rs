//! Python's `cclscope.load`. The cases are in tests/programs/load.py.

use crate::formats::{capture, flight_recorder_dumps, pytorch_traces};
use crate::harness::{Job, built, repository, succeed};
use crate::import::inspector_logs;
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
