//! The interposers, under the packaged NCCL 2.14.3 on the virtual GPU. No program here knows of cclscope.

use crate::harness::{Backend, Job, assert_warnings, built, nccl_program, program, repository, run, succeed, tool};
use crate::stock::{self, assert_job, c_job, rows};
use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

const BOTH: &[&str] = &["call", "collective"];

fn python_job(job: &Job, library: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = job.preloaded(None);
    command.arg("python3").arg(repository("tests/programs/job.py")).arg(library);
    command
}

#[test]
fn each_call_of_a_c_program_appears_once_for_each_rank() {
    for sockets in [false, true] {
        let job = Job::new();
        let timeline = job.whole_timeline(c_job(&job, None).envs(sockets.then_some(("AS_HOSTS", "1"))));
        assert_job(&timeline, BOTH);
        assert_eq!(timeline.arrows, 10);
        assert_eq!(["comm init", "group end", "comm destroy"].map(|name| timeline.named(name).len()), [2; 3]);
        let bound =
            timeline.metadata["gpu_clock_errors"].as_array().unwrap().iter().map(|rank| rank["us"].as_f64().unwrap());
        let bound = (bound.fold(0.0, f64::max) * 1000.0) as i64;
        // No all-reduce starts before its call, or ends before the other rank's.
        for (own, other) in [(0, 1), (1, 0)] {
            let last = |rank, category| *timeline.of_rank(rank, category).last().unwrap();
            let collective = last(own, "collective");
            assert!(
                last(own, "call").start - bound < collective.start
                    && last(other, "call").start - bound < collective.end
            );
            assert_eq!([&collective.args["timed_by"], &collective.args["dtype"]], ["stream", "float32"]);
        }
        timeline.assert_opens();
    }
}

#[test]
fn each_call_of_a_python_job_that_opens_the_library_appears_once_for_each_rank() {
    let job = Job::new();
    assert_job(&job.whole_timeline(&mut python_job(&job, "libnccl.so.2")), BOTH);
}

#[test]
fn a_job_that_is_killed_has_all_its_calls() {
    for in_python in [false, true] {
        let job = Job::new();
        let mut command = if in_python { python_job(&job, "libnccl.so.2") } else { c_job(&job, None) };
        assert_ne!(run(command.arg("kill")).code, Some(0));
        let timeline = job.timeline();
        assert_job(&timeline, BOTH);
        timeline.assert_warns("no normal exit");
    }
}

/// As PyTorch has it: the library comes with a module, and is not in the process's global scope.
#[test]
fn a_module_that_is_linked_against_the_library_is_recorded() {
    let (job, module) = (Job::new(), nccl_program("job.c", &["-shared", "-Xcompiler", "-fPIC"]));
    let mut command = job.preloaded(None);
    command.args(["python3", "-c", "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).main(1, None))"]).arg(module);
    assert_job(&job.whole_timeline(&mut command), BOTH);
}

#[test]
fn a_job_that_looks_for_a_function_is_told_the_truth() {
    let job = Job::new();
    let script = "import ctypes
has = lambda library: [hasattr(library, name) for name in ('ncclAllReduce', 'ncclAlltoAll', 'malloc')]
print(has(ctypes.CDLL(None)), has(ctypes.CDLL('libnccl.so.2', ctypes.RTLD_GLOBAL)), has(ctypes.CDLL(None)))";
    let ran = succeed(job.preloaded(None).args(["python3", "-c", script]));
    assert_eq!(ran.stdout, "[False, False, True] [True, False, True] [True, False, True]\n");
    assert!(!job.capture().exists());
}

#[test]
fn a_job_with_two_libraries_calls_the_one_that_it_asked() {
    let job = Job::new();
    fs::copy(tool("nccl/lib/libnccl.so.2"), job.path("other.so")).unwrap();
    let mut command = job.preloaded(None);
    let script = "import ctypes, runpy, sys; ctypes.CDLL('libnccl.so.2').ncclAllReduce; sys.argv.pop(0); runpy.run_path(sys.argv[0])";
    command.args(["python3", "-c", script]).arg(repository("tests/programs/job.py")).arg(job.path("other.so"));
    assert_job(&job.whole_timeline(&mut command), BOTH);
    assert!(String::from_utf8_lossy(&fs::read(&job.files()[0]).unwrap()).contains("other.so"));
}

macro_rules! scenarios {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            stock::$name(None);
        }
    )*};
}

scenarios!(
    communicators_are_apart,
    two_gpus_in_one_process_and_one_rank_are_timed,
    two_thousand_all_reduces_all_appear,
    calls_in_a_group_keep_their_sizes_and_share_their_time,
    the_leaves_of_a_tree_wait_for_a_late_root,
    a_non_blocking_communicator_has_the_times_of_its_kernels,
    every_send_of_an_all_to_all_meets_its_receive,
    a_graph_that_is_replayed_100_times_is_100_instances,
    a_refused_call_takes_no_number,
    a_hang_and_an_abort_leave_a_capture_that_shows_them
);

#[test]
fn a_hundred_communicators_are_made_and_destroyed() {
    let job = Job::new();
    let timeline = job.whole_timeline(&mut job.preloaded_case(None, "many-comms", 1));
    let seen = timeline.of("collective");
    assert_eq!(
        seen.iter().map(|slice| slice.number("bytes")).collect::<Vec<_>>(),
        (1..=100).map(|count| 4 * count).collect::<Vec<_>>()
    );
    assert_eq!(seen.iter().map(|slice| slice.args["comm"].to_string()).collect::<BTreeSet<_>>().len(), 100);
}

#[test]
fn a_job_that_forks_stays_right_and_its_children_write_nothing() {
    let job = Job::new();
    let timeline = job.whole_timeline(&mut job.preloaded_case(None, "fork", 2));
    assert_eq!(rows(&timeline, 1, "collective"), [("all_reduce", 0, 4), ("all_reduce", 1, 8)]);
    assert_eq!(job.files().len(), 2);
}

/// The job checks its results, and each of its two processes warns once.
#[test]
fn the_job_stays_right_whatever_goes_wrong_around_it() {
    let job = Job::new();
    fs::write(job.capture(), "a file").unwrap();
    assert_warnings(&succeed(&mut c_job(&job, None)), 2, "can't write to");

    let job = Job::new();
    fs::write(job.path("stall"), "").unwrap();
    let preload =
        format!("LD_PRELOAD={}:{}", built("libcclscope.so").display(), program("stall.c", Backend::Host).display());
    let mut command = job.preloaded(None);
    command.arg(preload).arg(program("job.c", Backend::Cuda)).env("STALL_FILE", job.path("stall"));
    assert_warnings(&succeed(&mut command), 2, "doesn't answer");

    let job = Job::new();
    assert_warnings(&succeed(c_job(&job, None).env("CCLSCOPE_SAMPLE", "often")), 2, "CCLSCOPE_SAMPLE=\"often\"");
    assert_job(&job.timeline(), BOTH);

    let job = Job::new();
    assert_warnings(&succeed(c_job(&job, None).env_remove("CCLSCOPE_DIR")), 2, "CCLSCOPE_DIR is not set");
}

#[test]
fn the_job_stays_right_when_the_disk_is_full() {
    let job = Job::new();
    let preload =
        format!("LD_PRELOAD={}:{}", built("libcclscope.so").display(), program("stall.c", Backend::Host).display());
    let mut command = job.preloaded(None);
    command.arg(preload).arg(program("job.c", Backend::Cuda)).env("FULL_AFTER", "3000");
    assert_warnings(&succeed(&mut command), 2, "No space left on device");
    job.timeline().assert_warns("no normal exit");
}

#[test]
fn preloading_names_the_plugin_unless_the_user_has_chosen_another() {
    let job = Job::new();
    let plugin = |variables: &[(&str, &std::path::Path)]| {
        let mut command = job.command(Backend::Host, None);
        command.env("HOME", job.path("")).envs(variables.iter().copied()).arg("env");
        command.arg(format!("LD_PRELOAD={}", built("libcclscope.so").display()));
        succeed(command.args(["bash", "-c", "echo -n $NCCL_PROFILER_PLUGIN"])).stdout
    };
    assert_eq!(plugin(&[]), built("libcclscope.so").to_str().unwrap());
    assert_eq!(plugin(&[("NCCL_PROFILER_PLUGIN", "theirs".as_ref())]), "theirs");
    fs::write(job.path("libnccl-profiler.so"), "").unwrap();
    assert_eq!(plugin(&[("LD_LIBRARY_PATH", &job.path(""))]), "");
    fs::write(job.path(".nccl.conf"), "NCCL_DEBUG=WARN\nNCCL_PROFILER_PLUGIN=theirs\n").unwrap();
    assert_eq!(plugin(&[]), "");
}
