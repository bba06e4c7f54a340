//! tests/gpu, the check for real GPUs, on one virtual GPU.

use crate::harness::{Backend, Job, Ran, built, by_hand, repository, run, succeed};
use std::path::Path;
use std::process::Command;

fn bundled() -> Job {
    let job = Job::new();
    succeed(Command::new(repository("tests/gpu/bundle")).arg(job.path("bundle")).env("CCLSCOPE_TEST_BUILD", built("")));
    job
}

fn check(mut on_virtual_gpu: Command, options: &[&str]) -> Ran {
    run(on_virtual_gpu.args(["bundle/run", "--quick"]).args(options).env("VGPU_COUNT", "1"))
}

#[track_caller]
fn assert_prints(ran: &Ran, code: i32, expected: &[&str]) {
    assert_eq!(ran.code, Some(code), "{}\n{}", ran.stdout, ran.stderr);
    for words in expected {
        assert!(ran.stdout.contains(words), "{words:?} is not in:\n{}", ran.stdout);
    }
}

#[test]
fn the_steps_without_pytorch_pass_and_say_that_they_are_emulated() {
    let job = bundled();
    let ran = check(
        job.command(Backend::Cuda, None),
        &["--only=recorder,clock,probe-cost,nccl,stock,hardware,polled,slowdown,protocols"],
    );
    let expected = [
        "not a GPU's",
        "emulated): probes on",
        "every call timed",
        "within their bound",
        "as in the library's log",
        "7 passed, 0 failed, 2 skipped",
    ];
    assert_prints(&ran, 0, &expected);
}

#[test]
fn one_connection_overlaps_with_the_defaults_and_not_with_stamps() {
    let job = bundled();
    let ran = check(job.torch(None), &["--only=overlap,pipeline,jax"]);
    assert_prints(&ran, 0, &["ok overlap", "as the control: 0", "ok pipeline", "skipped jax: python3 has no JAX"]);
}

#[test]
fn ddps_slowdown_is_measured() {
    let job = bundled();
    let ran = check(job.torch(None), &["--only=ddp,ddp-alone"]);
    assert_prints(&ran, 0, &["% with the defaults", "% with stamps", "not measured with probes", "2 passed"]);
}

#[test]
fn a_step_that_fails_or_hangs_stops_no_other_and_leaves_no_process() {
    let job = bundled();
    let hangs = "#!/bin/sh\nsetsid sleep 600 &\necho $! >orphan\nsleep 600\n";
    std::fs::write(job.path("bundle/samples/probe_cost-cuda"), hangs).unwrap();
    std::fs::write(job.path("bundle/samples/own_probes-cuda"), "#!/bin/sh\necho broken >&2\nexit 3\n").unwrap();
    let ran = check(job.command(Backend::Cuda, None), &["--only=recorder,clock,nccl,stock", "--seconds=60"]);
    assert_prints(&ran, 1, &["broken", "killed at the step's time limit", "ok nccl", "2 passed, 2 failed"]);
    let orphan = std::fs::read_to_string(job.path("orphan")).unwrap();
    assert!(!Path::new("/proc").join(orphan.trim()).exists());
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn a_patched_nccl_is_measured() {
    let (job, nccl) = (bundled(), by_hand("CCLSCOPE_TEST_NCCL"));
    let ran = check(job.torch(None), &["--only=nccl,ddp,slowdown", &format!("--nccl={}", nccl.display())]);
    assert_prints(&ran, 0, &["primitives with none lost", "% with probes", "all in detail", "3 passed"]);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn a_patched_nccl_is_timed_with_each_protocol() {
    let (job, nccl) = (bundled(), by_hand("CCLSCOPE_TEST_NCCL"));
    let ran = check(job.command(Backend::Cuda, None), &["--only=protocols", &format!("--nccl={}", nccl.display())]);
    assert_prints(&ran, 0, &["Simple against", "LL against", "LL128 against", "detail off", "1 passed"]);
}
