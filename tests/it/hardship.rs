//! The runtime in a job that runs out of memory, leaves in an unusual way, or has a wrong environment.

use crate::harness::{Backend, Job, assert_warnings, built, program, succeed};
use crate::stock::{assert_job, c_job};
use std::fs;
use std::process::Command;

fn hardship(job: &Job, case: &str) -> Command {
    let mut command = job.command(Backend::Host, None);
    command.arg("env").arg(format!("LD_PRELOAD={}", built("libcclscope.so").display()));
    command.arg(program("hardship.cc", Backend::Host)).arg(case);
    command
}

#[test]
fn a_job_that_has_used_up_its_memory_goes_on_and_is_told_once() {
    for case in ["no-large-blocks", "no-blocks", "no-blocks-at-first"] {
        let job = Job::new();
        // With one arena, no thread has memory of its own left.
        let ran = succeed(hardship(&job, case).env("MALLOC_ARENA_MAX", "1"));
        assert_eq!(ran.stdout, "survived\n", "{case}");
        assert_warnings(&ran, 1, "the process has run out of memory");
        if case != "no-blocks-at-first" {
            job.timeline().assert_warns("run out of memory");
        }
    }
}

#[test]
fn children_that_leave_through_exit_at_once_keep_their_spans_and_their_status() {
    let job = Job::new();
    assert_eq!(succeed(&mut hardship(&job, "brief-children")).stderr, "");
    assert_eq!(job.timeline().named("work").len(), 102);
}

#[test]
fn the_exit_waits_for_a_stalled_file_system_only_once() {
    let job = Job::new();
    fs::write(job.path("stall"), "").unwrap();
    let mut command = job.command(Backend::Host, None);
    let preload = format!("{}:{}", built("libcclscope.so").display(), program("stall.c", Backend::Host).display());
    command.env("STALL_FILE", job.path("stall")).arg("env").arg(format!("LD_PRELOAD={preload}"));
    let ran = succeed(command.arg(program("hardship.cc", Backend::Host)).arg("two-exit-handlers"));
    assert_warnings(&ran, 1, "doesn't answer");
    // A second wait would take its whole 2 s.
    assert!(ran.stdout.trim().parse::<f64>().unwrap() < 2.0, "{}", ran.stdout);
}

#[test]
fn the_toolkits_stub_of_the_driver_is_not_taken_for_the_driver() {
    let job = Job::new();
    let stubs = job.path("stubs");
    fs::create_dir(&stubs).unwrap();
    fs::copy(program("stub_driver.c", Backend::Host), stubs.join("libcuda.so")).unwrap();
    let mut command = job.preloaded(None);
    command.args(["sh", "-c", r#"LD_LIBRARY_PATH=$0:$LD_LIBRARY_PATH exec "$1""#]);
    command.arg(stubs).arg(program("job.c", Backend::Cuda));
    assert_job(&job.whole_timeline(&mut command), &["call", "collective"]);
}

#[test]
fn a_misspelt_variable_gets_a_warning_with_the_right_name() {
    let job = Job::new();
    let ran = succeed(c_job(&job, None).env("CCLSCOPE_FIRST_WINDOWS", "0"));
    assert_warnings(
        &ran,
        2,
        "CCLSCOPE_FIRST_WINDOWS is not a setting, and is ignored: did you mean CCLSCOPE_FIRST_WINDOW?",
    );
    job.timeline().assert_warns("CCLSCOPE_FIRST_WINDOWS");
}
