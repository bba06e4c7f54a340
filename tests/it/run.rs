//! `cclscope run` and `cclscope doctor`.

use crate::harness::{
    Backend, CCLSCOPE, Job, assert_warnings, cclscope, nccl_program, program, repository, run, succeed, tool,
    wait_until,
};
use crate::stock::assert_job;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// The job's program is yet to be added.
fn on_virtual_gpu(job: &Job, options: &[&str]) -> Command {
    let mut command = job.command(Backend::Cuda, None);
    command
        .env_remove("CCLSCOPE_DIR")
        .env_remove("CCLSCOPE_LIB")
        .args([CCLSCOPE, "run", "-o", "capture"])
        .args(options)
        .arg("--");
    command
}

fn shell(job: &Job, script: &str) -> Command {
    let mut command = cclscope(["run", "-o", "capture", "--", "sh", "-c", script]);
    command.current_dir(job.path(""));
    command
}

#[test]
fn it_says_which_library_the_job_used_and_what_this_run_captured() {
    let job = Job::new();
    for _ in 0..2 {
        // The job changes its folder, and its program is started by another.
        let ran = succeed(
            on_virtual_gpu(&job, &[]).args(["sh", "-c", "cd / && \"$0\""]).arg(program("job.c", Backend::Cuda)),
        );
        let [library, captured] = ran.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{}", ran.stderr) };
        assert!(
            library.starts_with("cclscope: the job used NCCL 2.14.3 (/")
                && library.ends_with("through the interposers.")
        );
        assert!(captured.starts_with("cclscope: captured on 2 ranks: 20 calls, 20 timed operations ("), "{captured}");
        assert_eq!(ran.stdout, "");
    }
    let timeline = job.timeline();
    timeline.assert_warns("2 attempts");
    assert_job(&timeline, &["call", "collective"]);
    let ran = succeed(on_virtual_gpu(&job, &["--events", "call"]).arg(program("job.c", Backend::Cuda)));
    assert!(ran.stderr.contains("20 calls, 0 timed operations"), "{}", ran.stderr);
}

#[test]
fn it_says_why_nothing_was_captured() {
    let job = Job::new();
    assert!(
        succeed(&mut shell(&job, "ls"))
            .stderr
            .contains("nothing was captured: no process of the job made an NCCL or RCCL communicator")
    );
    assert!(job.files().is_empty());
    fs::write(job.path("static.c"), "int main(void) { return 0; }").unwrap();
    succeed(Command::new("cc").args(["-static", "static.c", "-o", "static"]).current_dir(job.path("")));
    let ran = succeed(cclscope(["run", "-o", "capture", "./static"]).current_dir(job.path("")));
    assert!(ran.stderr.contains("./static is linked statically"), "{}", ran.stderr);

    // The library has no GPU to make a communicator on.
    let script = "import ctypes; ctypes.CDLL('libnccl.so.2').ncclCommInitAll(ctypes.byref(ctypes.c_void_p()), 1, None)";
    let ran = succeed(on_virtual_gpu(&job, &[]).args(["python3", "-c", script]).env("VGPU_COUNT", "0"));
    assert_eq!(ran.stderr.matches("NCCL 2.14.3 could not make a communicator").count(), 1, "{}", ran.stderr);
}

#[test]
fn it_passes_on_the_exit_status_the_streams_and_what_was_preloaded() {
    let job = Job::new();
    for (script, status) in [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137), ("kill -TERM $$", 143)] {
        assert_eq!(run(&mut shell(&job, script)).code, Some(status), "{script}");
    }
    fs::write(job.path("input"), "given\n").unwrap();
    let ran = succeed(
        shell(&job, "cat; echo $LD_PRELOAD")
            .stdin(fs::File::open(job.path("input")).unwrap())
            .env("LD_PRELOAD", "libm.so.6"),
    );
    assert!(ran.stdout.starts_with("given\n") && ran.stdout.ends_with("libcclscope.so:libm.so.6\n"), "{}", ran.stdout);
}

#[test]
fn it_passes_on_signals() {
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1, libc::SIGKILL] {
        let job = Job::new();
        let script = format!(
            "trap 'exit 42' {signal} 2>/dev/null; echo $$ >pid.new; mv pid.new pid; while :; do sleep 0.01; done"
        );
        let mut command = shell(&job, &script);
        // Tests that run in the background or under nohup inherit an ignored signal, which no shell can trap.
        // SAFETY: signal may be called between fork and exec.
        unsafe { command.pre_exec(move || Ok(_ = libc::signal(signal, libc::SIG_DFL))) };
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        wait_until(|| job.path("pid").exists());
        // SAFETY: the child is ours, and has not been waited for.
        unsafe { libc::kill(child.id() as i32, signal) };
        assert_eq!(child.wait().unwrap().code(), (signal != libc::SIGKILL).then_some(42));
        let status = format!("/proc/{}/status", fs::read_to_string(job.path("pid")).unwrap().trim());
        wait_until(|| fs::read_to_string(&status).map_or(true, |status| status.contains("zombie")));
    }
}

#[test]
fn it_makes_the_job_load_the_chosen_library_whatever_the_job_asks_for() {
    let job = Job::new();
    let packaged = tool("nccl/lib/libnccl.so.2");
    fs::copy(&packaged, job.path("chosen.so")).unwrap();
    // Only NCCL is in that folder, which RPATH puts before LD_LIBRARY_PATH.
    let rpath = format!("--disable-new-dtags,-rpath={}", tool("nccl/lib").display());
    let linked = nccl_program("job.c", &["-Xlinker", &rpath]);
    for program in [vec![linked], vec!["python3".into(), repository("tests/programs/job.py"), packaged]] {
        let ran = succeed(on_virtual_gpu(&job, &["--nccl", "chosen.so"]).args(program));
        assert!(
            ran.stderr.contains("chosen.so), recorded") && ran.stderr.matches("the job used").count() == 1,
            "{}",
            ran.stderr
        );
        assert_job(&job.timeline(), &["call", "collective"]);
    }
}

#[test]
fn bad_arguments_are_refused_before_the_job_starts() {
    let job = Job::new();
    fs::write(job.path("text"), "no library").unwrap();
    let (runtime, packaged) = (crate::harness::built("libcclscope.so"), tool("nccl/lib/libnccl.so.2"));
    let stall = program("stall.c", Backend::Host);
    let cases: [(&[&str], _, _); 6] = [
        (&["-o", "out", "--events", "waits"], 2, "a list of call"),
        (&["-o", "out", "--nccl", "missing.so"], 1, "can't read missing.so"),
        (&["-o", "out", "--nccl", "text"], 1, "text is not a shared library"),
        (&["-o", "out", "--nccl", stall.to_str().unwrap()], 1, "is not NCCL or RCCL"),
        (&["-o", "out", "--nccl", runtime.to_str().unwrap()], 1, "is not NCCL or RCCL"),
        // Off the virtual GPU it lacks its CUDA runtime.
        (&["-o", "out", "--nccl", packaged.to_str().unwrap()], 1, "doesn't load: libcudart.so.11.0"),
    ];
    for (options, status, words) in cases {
        let ran = run(cclscope(["run"])
            .args(options)
            .args(["--", "touch", "ran"])
            .current_dir(job.path(""))
            .env_remove("LD_LIBRARY_PATH"));
        assert!(
            ran.code == Some(status) && ran.stderr.contains(words) && !job.path("ran").exists(),
            "{options:?}: {}",
            ran.stderr
        );
    }
}

#[test]
fn a_command_that_cannot_be_run_has_a_shells_status() {
    let job = Job::new();
    fs::write(job.path("text"), "no program").unwrap();
    for (command, status) in [("no-such-program", 127), ("./no-such-program", 127), ("./text", 126), ("/", 126)] {
        let ran = run(cclscope(["run", "-o", "out", "--", command]).current_dir(job.path("")));
        assert_eq!(ran.code, Some(status), "{command}");
        assert_warnings(&ran, 1, &format!("error: can't run {command}: "));
    }
}

#[test]
fn a_job_that_cannot_be_recorded_starts_all_the_same() {
    let job = Job::new();
    fs::write(job.path("text"), "no folder").unwrap();
    // Not even root can write to these.
    for folder in ["text/out", "/proc/self"] {
        let mut command = job.command(Backend::Cuda, None);
        let ran = succeed(command.args([CCLSCOPE, "run", "-o", folder]).arg(program("job.c", Backend::Cuda)));
        for words in
            [format!("warning: can't write to {folder}"), format!("nothing was captured: can't write to {folder}")]
        {
            assert!(ran.stderr.contains(&words), "{}", ran.stderr);
        }
    }

    // The loader would take this runtime's path for two.
    let spaced = job.path("with space");
    fs::create_dir(&spaced).unwrap();
    for name in ["cclscope", "libcclscope.so"] {
        fs::copy(crate::harness::built(name), spaced.join(name)).unwrap();
    }
    let mut command = Command::new(spaced.join("cclscope"));
    let ran = run(command.args(["run", "-o", "out", "sh", "-c", "exit 7"]).current_dir(job.path("")));
    assert_eq!(ran.code, Some(7));
    assert_warnings(&ran, 1, "The job starts all the same, and nothing is recorded");
}

#[test]
fn the_doctor_is_not_misled_by_the_toolkits_stubs() {
    let job = Job::new();
    fs::create_dir(job.path("stubs")).unwrap();
    // Every function of the toolkit's stub returns CUDA_ERROR_STUB_LIBRARY.
    fs::write(job.path("stub.c"), "int cuDriverGetVersion(void) { return 34; } int cuInit(void) { return 34; }")
        .unwrap();
    succeed(Command::new("cc").args(["-shared", "stub.c", "-o", "stubs/libcuda.so"]).current_dir(job.path("")));
    let script = format!("LD_LIBRARY_PATH=stubs:$LD_LIBRARY_PATH {CCLSCOPE} doctor");
    let doctor = || succeed(job.command(Backend::Cuda, None).args(["sh", "-c", &script])).stdout;
    assert!(doctor().contains("GPU 3: cclscope virtual GPU"));
    // Many container images have this link.
    std::os::unix::fs::symlink("libcuda.so", job.path("stubs/libcuda.so.1")).unwrap();
    assert!(doctor().contains("Driver: none, libcuda.so.1 is a stub"));
}

#[test]
fn the_doctor_names_the_library_the_driver_the_gpus_and_the_depth() {
    let job = Job::new();
    let doctor = |variables: &[(&str, &str)]| {
        succeed(job.command(Backend::Cuda, None).args([CCLSCOPE, "doctor"]).envs(variables.iter().copied())).stdout
    };
    let said = doctor(&[]);
    for words in [
        "Library: NCCL 2.14.3, /",
        "(found by the loader)",
        "Depth: stock, through the interposers:",
        "Driver: CUDA 12.9",
        "GPU 3: cclscope virtual GPU",
        "polled events time every operation outside a graph. Stamps add precision",
    ] {
        assert!(said.contains(words), "{words:?} is not in {said}");
    }
    for (variable, words) in [
        (
            ("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
            "outside a graph. With CUDA_DEVICE_MAX_CONNECTIONS=1 there are no stamps",
        ),
        (("CCLSCOPE_TIMING", "polled"), "there are no stamps"),
        (("CCLSCOPE_POLL_US", "0"), "calls between windows have no GPU time"),
        (("CCLSCOPE_TIMING", "stream,force-plugin"), "can fail, hang or crash a job"),
    ] {
        assert!(doctor(&[variable]).contains(words), "{variable:?}");
    }
    assert!(doctor(&[("VGPU_COUNT", "0")]).contains("No GPU: cuInit fails with error 100."));

    let packages = job.path("packages/nvidia/nccl/lib");
    fs::create_dir_all(&packages).unwrap();
    std::os::unix::fs::symlink(tool("nccl/lib/libnccl.so.2"), packages.join("libnccl.so.2")).unwrap();
    let said = succeed(cclscope(["doctor"]).env("PYTHONPATH", job.path("packages"))).stdout;
    assert!(said.contains("packages/nvidia/nccl/lib/libnccl.so.2 (among python3's packages"), "{said}");
}

#[test]
fn the_doctor_says_what_each_release_does_with_channels_and_with_another_plugin() {
    let job = Job::new();
    for (banner, channels, plugin) in [
        ("NCCL version 2.27.7", "Channels need NCCL 2.28 to 2.30", "theirs is left in place"),
        ("NCCL version 2.30.7", "CCLSCOPE_TIMING=stream,plugin adds channels", "theirs is left in place"),
        ("RCCL version 2.30.4", "Channels need NCCL 2.28 to 2.30", "theirs is left in place"),
        ("NCCL version 2.32.7", "Channels need NCCL 2.28 to 2.30", "the library loads both"),
    ] {
        // The doctor only reads a library's file.
        fs::write(job.path("banner.c"), format!("const char* ncclGetUniqueId(void) {{ return \"{banner}\"; }}"))
            .unwrap();
        succeed(Command::new("cc").args(["-shared", "-fPIC", "banner.c", "-o", "banner.so"]).current_dir(job.path("")));
        let mut doctor = cclscope(["doctor", "--nccl", "banner.so"]);
        let said = succeed(doctor.current_dir(job.path("")).env("NCCL_PROFILER_PLUGIN", "theirs")).stdout;
        assert!(said.contains(channels) && said.contains(plugin), "{said}");
    }
}
