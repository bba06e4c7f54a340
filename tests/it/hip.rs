//! The runtime's HIP side, on stand-ins for HIP and RCCL.

use crate::harness::{Backend, Job, assert_warnings, built, repository, succeed};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hip");
    std::fs::create_dir_all(&folder).unwrap();
    let parts: [(_, _, &[_]); 3] = [
        ("runtime.cc", "libamdhip64.so.6", &["-shared"]),
        ("rccl.cc", "librccl.so.1", &["-shared", "-l:libamdhip64.so.6"]),
        ("job.cc", "job", &["-l:librccl.so.1", "-l:libamdhip64.so.6"]),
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
    folder.join("job")
});

fn command(job: &Job) -> Command {
    let mut command = job.command(Backend::Host, None);
    command.arg("env").arg(format!("LD_PRELOAD={}", built("libcclscope.so").display())).arg(&*PROGRAM);
    command
}

#[test]
fn ticks_of_stamps_the_plugin_and_probes_become_the_hosts_time() {
    for (variable, timed_by) in [(None, "stream"), (Some(("WITH_PLUGIN", "1")), "plugin")] {
        let job = Job::new();
        let timeline = job.whole_timeline(command(&job).envs(variable));
        let collectives = timeline.of("collective");
        assert_eq!(collectives.iter().map(|slice| slice.number("bytes")).collect::<Vec<_>>(), [40, 80, 120]);
        assert!(collectives.iter().all(|slice| slice.args["timed_by"] == timed_by), "{collectives:?}");
        let on_gpu = [collectives, timeline.named("mine")].concat();
        assert_eq!((on_gpu.len(), timeline.named("step").len()), (4, 4));
        for ((slice, step), millis) in on_gpu.into_iter().zip(timeline.named("step")).zip([10, 20, 30, 40]) {
            assert!(step.covers(slice) && slice.nanos() > millis * 900_000, "{slice:?} {step:?}");
        }
        job.report().assert_says("ranks", "Stand-in MI");
    }
}

#[test]
fn the_job_goes_on_if_no_memory_can_be_pinned() {
    let job = Job::new();
    let ran = succeed(command(&job).env("HIP_PINS_NOTHING", "1"));
    assert_warnings(&ran, 2, "hipHostRegister failed with HIP error 2");
}
