//! Jobs whose launcher passes on only some variables, and jobs that have a profiler plugin of their own.

use crate::harness::{Backend, CCLSCOPE, Job, built, by_hand, program, repository, succeed};
use crate::synthetic::Writer;
use std::fs;
use std::path::Path;
use std::process::Command;

/// `cclscope run` on the virtual GPU. The job is yet to be added.
fn run_command(job: &Job, nccl: Option<&Path>) -> Command {
    let mut command = job.command(Backend::Cuda, nccl);
    command.env_remove("CCLSCOPE_DIR").env_remove("CCLSCOPE_LIB");
    command.args([CCLSCOPE, "run", "-o", "capture"]).arg("--");
    command
}

fn forwarding(job: &Job, nccl: Option<&Path>) -> Command {
    let mut command = run_command(job, nccl);
    command.arg("python3").arg(repository("tests/programs/forwarding_launcher.py"));
    command
}

/// The worker is the recorded callbacks of NCCL 2.30.7, given to the plugin that its variables name.
#[test]
fn a_worker_with_only_nccls_variables_records_through_the_plugin() {
    let job = Job::new();
    let mut command = forwarding(&job, None);
    command.env("CCLSCOPE_FILE_MODE", "640").args(["sh", "-c", "\"$0\" \"$NCCL_PROFILER_PLUGIN\" \"$1\""]);
    command.arg(program("replay.cc", Backend::Host));
    let ran = succeed(command.arg(repository("tests/plugin/recorded/nccl-2.30.7.0")));
    assert!(ran.stderr.contains("recorded through the profiler plugin"), "{}", ran.stderr);
    assert!(ran.stderr.contains("ranks are missing: this run recorded 1 of a communicator's 2"), "{}", ran.stderr);
    assert_eq!(job.timeline().of("call").iter().filter(|slice| slice.name == "all_reduce").count(), 2);
    let mode = std::os::unix::fs::MetadataExt::mode(&job.files()[0].metadata().unwrap());
    assert_eq!(mode & 0o777, 0o640);
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn real_workers_with_only_nccls_variables_record_through_the_plugin() {
    for nccl in std::env::split_paths(&by_hand("CCLSCOPE_TEST_NCCL_STOCK")) {
        let job = Job::new();
        let ran = succeed(forwarding(&job, Some(&nccl)).arg(program("job.c", Backend::Cuda)));
        assert!(ran.stderr.contains("captured on 2 ranks") && !ran.stderr.contains("are missing"), "{}", ran.stderr);
        assert_eq!(job.timeline().of("call").iter().filter(|slice| slice.name == "all_reduce").count(), 4);
    }
}

#[test]
fn a_preloaded_process_whose_folder_variable_was_removed_does_not_record() {
    let job = Job::new();
    let mut command = run_command(&job, None);
    let ran = succeed(command.args(["env", "-u", "CCLSCOPE_DIR"]).arg(program("job.c", Backend::Cuda)));
    assert!(ran.stderr.contains("nothing was captured") && job.files().is_empty(), "{}", ran.stderr);
}

#[test]
fn rays_job_gets_the_variables_beside_those_that_it_has() {
    const CONFIG: &str = "RAY_JOB_CONFIG_JSON_ENV_VAR";
    let job = Job::new();
    let with = |earlier: &str| {
        let mut command = job.command(Backend::Host, None);
        command.envs([(CONFIG, earlier), ("CCLSCOPE_SAMPLE", "2"), ("CCLSCOPE_HOST", "driver")]);
        succeed(command.args([CCLSCOPE, "run", "-o", "capture", "--hooks", "--ray", "--", "printenv", CONFIG]))
    };
    let ran = with(r#"{"runtime_env": {"env_vars": {"PYTHONPATH": "theirs", "A": "b"}}, "metadata": {"job": "1"}}"#);
    let config: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    let variables = &config["runtime_env"]["env_vars"];
    assert_eq!([&config["metadata"]["job"], &variables["A"], &variables["CCLSCOPE_SAMPLE"]], ["1", "b", "2"]);
    assert_eq!(variables["CCLSCOPE_DIR"], job.capture().to_str().unwrap());
    assert_eq!(variables["LD_PRELOAD"], format!("{}:${{LD_PRELOAD}}", built("libcclscope.so").display()));
    assert!(variables["PYTHONPATH"].as_str().unwrap().ends_with("/_autoload:theirs"), "{variables}");
    assert!(variables["CCLSCOPE_HOST"].is_null());

    let ran = with("[1]");
    assert!(ran.stdout == "[1]\n" && ran.stderr.contains("Ray cluster are not recorded"), "{}", ran.stderr);
}

#[test]
fn run_says_how_many_ranks_are_missing() {
    let job = Job::new();
    for rank in [0, 2, 3] {
        let mut writer = Writer::new("a", 0, Some(rank), "", Some((1, rank, 8)));
        fs::write(job.path(&format!("rank{rank}")), &writer.all_reduce(0, 10, 20).flush(30).bytes).unwrap();
    }
    let script = "for file in rank?; do cp $file capture/$file.$CCLSCOPE_RUN.ccls; done";
    let ran = succeed(run_command(&job, None).args(["sh", "-c", script]));
    assert!(ran.stderr.contains("ranks are missing: this run recorded 3 of a communicator's 8"), "{}", ran.stderr);
}

/// What NCCL_PROFILER_PLUGIN is when a library of that version reads it, and then in a child process.
fn plugins_seen(job: &Job, version: &str, chosen: Option<&str>) -> Vec<String> {
    let script = "import ctypes, os, sys
library = ctypes.CDLL(sys.argv[1])
for _ in range(2): library.ncclCommInitAll(None, 0, None)
os.system('echo $NCCL_PROFILER_PLUGIN')";
    fs::copy(program("plugin_list.c", Backend::Host), job.path("libnccl.so.2")).unwrap();
    let mut command = job.command(Backend::Host, None);
    command.env("HOME", job.path("")).env("VERSION", version).envs(chosen.map(|name| ("NCCL_PROFILER_PLUGIN", name)));
    command.args([CCLSCOPE, "run", "-o", "capture", "python3", "-c", script]).arg(job.path("libnccl.so.2"));
    succeed(&mut command).stdout.lines().map(str::to_owned).collect()
}

#[test]
fn the_list_of_plugins_is_joined_only_where_the_users_plugin_keeps_working() {
    let job = Job::new();
    let joined = format!("theirs, {}", built("libcclscope.so").display());
    assert_eq!(plugins_seen(&job, "23206", Some("theirs")), [&joined, &joined, "theirs"]);
    for (version, chosen) in [("23203", "theirs"), ("23102", "theirs"), ("23207", "one,two"), ("23207", "NONE")] {
        assert_eq!(plugins_seen(&job, version, Some(chosen)), [chosen; 3]);
    }
    fs::write(job.path(".nccl.conf"), "NCCL_PROFILER_PLUGIN=theirs\n").unwrap();
    assert_eq!(plugins_seen(&job, "23207", None), [&joined, &joined, "theirs"]);
    assert_eq!(plugins_seen(&job, "23102", None), ["unset", "unset", ""]);
}
