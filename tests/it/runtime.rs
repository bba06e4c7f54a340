//! The runtime comes second to the job: these are the ways in which things go wrong around it.

use crate::harness::{Backend, Job, Ran, assert_warnings, backends, built, limit_files, program, run, succeed};
use std::fs;
use std::os::unix::fs::PermissionsExt;

#[track_caller]
fn assert_one_warning(ran: &Ran, words: &str) {
    assert_warnings(ran, 1, words);
}

/// The program ends itself 100 ms after its last event.
#[test]
fn a_killed_job_loses_at_most_its_last_100_ms() {
    for backend in backends() {
        for case in ["kill", "_exit"] {
            let job = Job::new();
            assert_eq!(run(&mut job.probes(backend, case)).code == Some(0), case == "_exit");
            let timeline = job.timeline();
            assert_eq!(["launch", "outer", "inner"].map(|name| timeline.named(name).len()), [20, 20, 200]);
            timeline.assert_warns("no normal exit");
        }
    }
}

#[test]
fn a_forked_child_records_apart_or_not_at_all() {
    let job = Job::new();
    assert_eq!(succeed(job.probes(Backend::Host, "fork").env("RANK", "3")).stderr, "");
    assert_eq!(job.files().len(), 2);
    let timeline = job.timeline();
    timeline.assert_whole();
    let [parent, child] = &timeline.slices[..] else { panic!("{:?}", timeline.slices) };
    assert_eq!((parent.name.as_str(), parent.rank, child.name.as_str(), child.rank), ("parent", 3, "child", 3));
    assert!(parent.lane != child.lane && parent.covers(child));
}

#[test]
fn launchers_give_the_rank_innermost_first() {
    for variables in [
        &["RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"][..],
        &["OMPI_COMM_WORLD_RANK", "SLURM_PROCID"],
        &["PMI_RANK"],
        &["SLURM_PROCID"],
    ] {
        let job = Job::new();
        succeed(job.probes(Backend::Host, "many-calls 1").envs(variables.iter().zip(["17", "1", "2"])));
        assert_eq!(job.timeline().ranks.into_keys().collect::<Vec<_>>(), [17]);
    }
}

#[test]
fn a_folder_that_cannot_be_made_gets_one_warning() {
    let job = Job::new();
    fs::write(job.capture(), "a file").unwrap();
    assert_one_warning(&succeed(&mut job.probes(Backend::Host, "steady 200000")), "can't write to");
    assert_eq!(fs::read_to_string(job.capture()).unwrap(), "a file");
}

#[test]
fn a_full_disk_gets_one_warning_and_the_rest_reads() {
    let job = Job::new();
    let mut command = job.probes(Backend::Host, "steady 1000000");
    assert_one_warning(&succeed(limit_files(&mut command, 1 << 20)), "File too large");
    let timeline = job.timeline();
    assert!(!timeline.named("mark").is_empty());
    timeline.assert_warns("cut or damaged from byte");
}

/// The program ends the stall itself, which it would never come to if it waited.
#[test]
fn a_stalled_file_system_does_not_stall_the_job_and_losses_are_counted() {
    const MARKS: u64 = 40_000_000;
    let job = Job::new();
    fs::write(job.path("stall"), "").unwrap();
    let mut command = job.probes(Backend::Host, &format!("stalled {MARKS}"));
    let ran =
        succeed(command.env("LD_PRELOAD", program("stall.c", Backend::Host)).env("STALL_FILE", job.path("stall")));
    assert_one_warning(&ran, "doesn't keep up");
    // The timeline is too large to read back, and its totals say enough.
    std::os::unix::fs::symlink("/dev/null", job.path("trace.json")).unwrap();
    let said = succeed(&mut job.trace_command()).stdout;
    let number = |after: &str| said.split(after).next().unwrap().rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    let (spans, lost) = (number(" spans"), number(" events lost"));
    // Each loss is a span too.
    assert!(lost > 0 && (MARKS..MARKS + 10_000).contains(&(spans + lost)), "{said}");
}

#[test]
fn a_file_system_that_never_answers_does_not_keep_the_job_from_ending() {
    let job = Job::new();
    fs::write(job.path("stall"), "").unwrap();
    let mut command = job.probes(Backend::Host, "nested 1");
    assert_one_warning(
        &succeed(command.env("LD_PRELOAD", program("stall.c", Backend::Host)).env("STALL_FILE", job.path("stall"))),
        "doesn't answer",
    );
}

#[test]
fn host_events_that_come_too_fast_are_counted() {
    let job = Job::new();
    succeed(&mut job.probes(Backend::Host, "flood-host 1000000"));
    let timeline = job.timeline();
    assert_eq!(timeline.named("mark").len() as u64 + timeline.lost(), 1_000_000);
}

#[test]
fn threads_that_come_and_go_share_their_queues_and_lanes() {
    let job = Job::new();
    let timeline = job.whole_timeline(&mut job.probes(Backend::Host, "many-threads 5000"));
    let lanes: std::collections::HashSet<_> = timeline.slices.iter().map(|slice| &slice.lane).collect();
    assert_eq!((timeline.slices.len(), lanes.len()), (5000, 65));
}

#[test]
fn the_size_cap_keeps_the_newest_events() {
    let job = Job::new();
    succeed(job.probes(Backend::Host, "steady 2000000").env("CCLSCOPE_MAX_MB", "2"));
    let sizes: Vec<_> = job.files().iter().map(|file| fs::metadata(file).unwrap().len()).collect();
    assert!((1 << 20..=2 << 20).contains(&sizes.iter().sum::<u64>()), "{sizes:?}");
    let timeline = job.timeline();
    assert!((10_000..1_000_000).contains(&timeline.named("mark").len()));
    timeline.assert_warns("CCLSCOPE_MAX_MB");
    assert!(!timeline.warnings.iter().any(|warning| warning.contains("no normal exit")));
    assert!(timeline.slices.iter().all(|slice| slice.lane == "stream0 block0"));
}

#[test]
fn communicators_that_are_gone_do_not_fill_the_size_cap() {
    let job = Job::new();
    succeed(
        job.probes(Backend::Host, "brief-comms 3000").env("CCLSCOPE_MAX_MB", "1").env("CCLSCOPE_EVENTS", "collective"),
    );
    assert!(job.files().iter().map(|file| fs::metadata(file).unwrap().len()).sum::<u64>() <= 1 << 20);
    let timeline = job.timeline();
    assert!((100..3000).contains(&timeline.of("collective").len()) && timeline.lost() == 0);
}

#[test]
fn a_missing_driver_or_runtime_gets_one_warning() {
    let job = Job::new();
    // A machine that has the driver is told that it has no GPU.
    let ran = succeed(job.probes(Backend::Host, "no-driver 1").env("CUDA_VISIBLE_DEVICES", ""));
    assert_one_warning(&ran, "CUDA");
    job.timeline().assert_warns("recording has stopped");
    assert_one_warning(&succeed(&mut job.probes(Backend::Host, "no-driver 2")), "no HIP runtime");
    assert_one_warning(
        &succeed(job.probes(Backend::Host, "nested 1").env("CCLSCOPE_LIB", "/no/such.so")),
        "/no/such.so",
    );
}

#[test]
fn a_bad_setting_gets_one_warning_and_its_default() {
    let job = Job::new();
    assert_one_warning(
        &succeed(job.probes(Backend::Host, "nested 1").env("CCLSCOPE_EVENTS", "waits")),
        "CCLSCOPE_EVENTS=\"waits\"",
    );
    assert_eq!(job.timeline().named("outer").len(), 2);
}

#[test]
fn communicators_come_and_go_in_the_same_memory() {
    let job = Job::new();
    // Other arenas of malloc would pass for growth.
    let grown_mib: i64 = succeed(job.probes(Backend::Host, "many-comms 100").env("MALLOC_ARENA_MAX", "1"))
        .stdout
        .trim()
        .parse()
        .unwrap();
    // Each one's rings are 8.5 MiB.
    assert!(grown_mib < 100, "{grown_mib}");
    let timeline = job.timeline();
    timeline.assert_whole();
    let comms: std::collections::HashSet<_> =
        timeline.of("collective").iter().map(|slice| slice.args["comm"].to_string()).collect();
    assert_eq!((comms.len(), timeline.of("group").len()), (100, 100));
}

#[test]
fn a_process_that_records_nothing_is_left_alone() {
    let job = Job::new();
    let ran = succeed(
        job.command(Backend::Host, None).args(["ls", "/proc/self/task"]).env("LD_PRELOAD", built("libcclscope.so")),
    );
    assert_eq!((ran.stdout.lines().count(), ran.stderr.as_str(), job.capture().exists()), (1, "", false));
}

#[test]
fn a_capture_is_its_owners_alone() {
    let job = Job::new();
    succeed(&mut job.probes(Backend::Host, "nested 1"));
    assert_eq!(fs::metadata(&job.files()[0]).unwrap().permissions().mode() & 0o777, 0o600);
}
