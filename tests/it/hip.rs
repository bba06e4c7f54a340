//! The runtime's HIP side, on stand-ins for HIP and RCCL.

use crate::harness::{Backend, Job, assert_warnings, built, repository, succeed};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hip");
    std::fs::create_dir_all(&folder).unwrap();
    let parts: [(_, _, &[_]); 5] = [
        ("runtime.cc", "libamdhip64.so.6", &["-shared"]),
        ("rccl.cc", "librccl.so.1", &["-shared", "-l:libamdhip64.so.6"]),
        ("job.cc", "job", &["-l:librccl.so.1", "-l:libamdhip64.so.6"]),
        ("opened.cc", "opened", &["-l:libamdhip64.so.6"]),
        ("captures.cc", "captures", &["-l:librccl.so.1", "-l:libamdhip64.so.6"]),
    ];
    for (source, output, flags) in parts {
        let mut command = Command::new("c++");
        command
            .current_dir(&folder)
            .arg(repository("tests/programs/hip").join(source))
            .arg("-I")
            .arg(repository("kernels"));
        command.args([
            "-D__HIP_PLATFORM_AMD__",
            "-I/opt/rocm/include",
            "-fPIC",
            "-pthread",
            "-L.",
            "-Wl,-rpath,$ORIGIN",
        ]);
        succeed(command.args(flags).args(["-ldl", "-o", output]));
    }
    folder
});

fn command(job: &Job, program: &str) -> Command {
    let mut command = job.command(Backend::Host, None);
    command.arg("env").arg(format!("LD_PRELOAD={}", built("libcclscope.so").display())).arg(PROGRAMS.join(program));
    command
}

#[test]
fn ticks_of_stamps_the_plugin_and_probes_become_the_hosts_time() {
    let with_channels = [("WITH_PLUGIN", "1"), ("CCLSCOPE_TIMING", "stream,force-plugin")];
    let cases = [(&[][..], "stream"), (&with_channels, "plugin"), (&[("CCLSCOPE_TIMING", "polled")], "polled")];
    for (variables, timed_by) in cases {
        let job = Job::new();
        let timeline = job.whole_timeline(command(&job, "job").envs(variables.iter().copied()));
        let collectives = timeline.of("collective");
        assert_eq!(collectives.iter().map(|slice| slice.number("bytes")).collect::<Vec<_>>(), [40, 80, 120]);
        assert!(collectives.iter().all(|slice| slice.args["timed_by"] == timed_by), "{collectives:?}");
        let on_gpu = [collectives, timeline.named("mine")].concat();
        assert_eq!((on_gpu.len(), timeline.named("step").len()), (4, 4));
        for ((slice, step), millis) in on_gpu.into_iter().zip(timeline.named("step")).zip([10, 20, 30, 40]) {
            let error = slice.args["end_error_us"].as_i64().unwrap_or(0) * 1000;
            assert!(step.start <= slice.start && slice.end - error <= step.end, "{slice:?} {step:?}");
            assert!(slice.nanos() > millis * 900_000, "{slice:?}");
        }
        job.report().assert_says("ranks", "Stand-in MI");
    }
}

/// It needs no virtual GPU, so tests/aarch64 runs it too: the runtime's `dlsym` is assembly for each CPU.
#[test]
fn a_job_that_opens_the_library_itself_is_recorded() {
    let job = Job::new();
    let timeline = job.whole_timeline(&mut command(&job, "opened"));
    assert_eq!(Vec::from_iter(timeline.of("collective").iter().map(|slice| slice.number("bytes"))), [12]);
}

#[test]
fn the_job_goes_on_if_no_memory_can_be_pinned() {
    let job = Job::new();
    let ran = succeed(command(&job, "job").env("HIP_PINS_NOTHING", "1"));
    assert_warnings(&ran, 2, "hipHostRegister failed with HIP error 2");
}

#[test]
fn polling_spoils_no_capture_and_touches_no_destroyed_stream() {
    let job = Job::new();
    let ran = succeed(command(&job, "captures").env("GPU_MAX_HW_QUEUES", "1").env("CCLSCOPE_POLL_US", "100"));
    assert_eq!(ran.stderr, "");
    let timeline = job.timeline();
    let names: Vec<_> = timeline.of("collective").iter().map(|slice| slice.name.as_str()).collect();
    assert_eq!(names, [&["all_reduce"; 21][..], &["all_reduce (incomplete)"]].concat());
}

#[test]
fn channel_events_are_refused_on_rccl() {
    let job = Job::new();
    let ran = succeed(command(&job, "job").envs([("WITH_PLUGIN", "1"), ("CCLSCOPE_TIMING", "stream,plugin")]));
    assert_warnings(&ran, 1, "are left off, because in RCCL 2.27.7 they can hang ncclCommDestroy");
    let timeline = job.timeline();
    assert_eq!((timeline.of("channel").len(), timeline.of("collective").len()), (0, 3));
}
