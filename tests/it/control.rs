//! Choosing what a long job records, and when.

use crate::harness::{Backend, Job, assert_warnings, cclscope, program, run, succeed, wait_until};
use crate::stock::{assert_job, c_job, rows};
use crate::timeline::Timeline;
use std::fs;
use std::time::Duration;

/// Runs the case that has three phases of five all-reduces. `before` each it waits for the test.
pub fn phases(
    job: &Job,
    nccl: Option<&std::path::Path>,
    variables: &[(&str, &str)],
    before: impl Fn(usize),
) -> Timeline {
    let mut child = job.preloaded_case(nccl, "phases", 2).envs(variables.iter().copied()).spawn().unwrap();
    for phase in 0..3 {
        wait_until(|| (0..2).all(|rank| job.path(&format!("phase{phase}-{rank}")).exists()));
        before(phase);
        fs::write(job.path(&format!("phase{phase}")), "").unwrap();
    }
    assert!(child.wait().unwrap().success());
    let timeline = job.timeline();
    timeline.assert_whole();
    timeline
}

#[track_caller]
pub fn assert_phases(timeline: &Timeline, category: &str, phases: &[u64]) {
    let expected: Vec<_> =
        (0..15).filter(|seq| phases.contains(&(seq / 5))).map(|seq| ("all_reduce", seq, 4 + seq / 5 * 4)).collect();
    assert_eq!([0, 1].map(|rank| rows(timeline, rank, category)), [expected.clone(), expected], "{category}");
}

/// Gives the order, and waits until both ranks' captures say that they have turned so many times.
pub fn order(job: &Job, verb: &str, turns: usize) {
    succeed(cclscope([verb]).arg(job.capture()));
    wait_for_turns(job, turns);
}

fn wait_for_turns(job: &Job, turns: usize) {
    // Each entry is written twice.
    let has_turned = |file: &&std::path::PathBuf| {
        String::from_utf8_lossy(&fs::read(file).unwrap()).matches("\"recording\"").count() == 2 * turns
    };
    wait_until(|| job.files().iter().filter(has_turned).count() == 2);
}

#[test]
fn a_running_job_is_stopped_and_started_by_a_command() {
    let job = Job::new();
    // An order from before the job is not for it.
    fs::create_dir(job.capture()).unwrap();
    succeed(cclscope(["stop"]).arg(job.capture()));
    let timeline = phases(&job, None, &[], |phase| match phase {
        0 => std::thread::sleep(Duration::from_millis(600)),
        1 => order(&job, "stop", 1),
        _ => order(&job, "start", 2),
    });
    ["call", "collective"].into_iter().for_each(|category| assert_phases(&timeline, category, &[0, 2]));
    assert!(timeline.has_note("paused"));
}

#[test]
fn a_job_can_wait_for_the_command_and_then_record_for_a_duration() {
    let job = Job::new();
    let timeline =
        phases(&job, None, &[("CCLSCOPE_DELAY", "manual"), ("CCLSCOPE_DURATION", "3")], |phase| match phase {
            0 => {}
            1 => order(&job, "start", 2),
            _ => wait_for_turns(&job, 3),
        });
    assert_phases(&timeline, "collective", &[1]);
}

#[test]
fn a_delay_that_outlasts_the_job_says_why_the_capture_is_empty() {
    let job = Job::new();
    succeed(c_job(&job, None).env("CCLSCOPE_DELAY", "1000"));
    job.timeline().assert_warns("nothing happened while it was recording (see CCLSCOPE_DELAY");
    let job = Job::new();
    let timeline = phases(&job, None, &[("CCLSCOPE_DELAY", "0.5")], |_| wait_for_turns(&job, 2));
    assert_phases(&timeline, "collective", &[0, 1, 2]);
}

#[test]
fn outside_the_windows_and_without_polling_every_call_is_recorded_and_none_is_timed() {
    let job = Job::new();
    let variables = [("CCLSCOPE_FIRST_WINDOW", "3"), ("CCLSCOPE_WINDOW", "0"), ("CCLSCOPE_POLL_US", "0")];
    let timeline = phases(&job, None, &variables, |phase| {
        std::thread::sleep(Duration::from_millis([0, 3200, 0][phase]));
    });
    assert_phases(&timeline, "call", &[0, 1, 2]);
    assert_phases(&timeline, "collective", &[0]);
    assert!(
        timeline.has_note("Calls with no GPU time, because of the settings or for a reason that a warning gives: 20.")
    );
    job.report().assert_says("unjudged", "20 of 30 calls have no GPU time. Calls show a late host, but not");
    // A later window is open all the time here.
    let job = Job::new();
    assert_job(
        &job.whole_timeline(c_job(&job, None).envs([("CCLSCOPE_FIRST_WINDOW", "0"), ("CCLSCOPE_WINDOW", "600")])),
        &["collective"],
    );
}

#[test]
fn a_graph_that_is_captured_outside_a_window_is_said_to_stay_unseen() {
    let job = Job::new();
    let ran = succeed(
        job.preloaded_case(None, "replays", 2).envs([("CCLSCOPE_FIRST_WINDOW", "0"), ("CCLSCOPE_WINDOW", "0")]),
    );
    assert_warnings(&ran, 2, "it keeps what it was captured with");
    let timeline = job.timeline();
    assert_eq!((timeline.of("call").len(), timeline.of("collective").len()), (4, 2));
}

#[test]
fn one_collective_in_n_is_the_same_one_on_every_rank() {
    let job = Job::new();
    let timeline = job.whole_timeline(job.preloaded_case(None, "unsynchronised", 2).env("CCLSCOPE_SAMPLE", "10"));
    let timed = rows(&timeline, 0, "collective");
    assert_eq!(timed, rows(&timeline, 1, "collective"));
    assert!((150..250).contains(&timed.len()), "{}", timed.len());
    // No place in a step of ten calls is left out.
    assert_eq!(timed.iter().map(|row| row.1 % 10).collect::<std::collections::BTreeSet<_>>().len(), 10);
    assert_eq!(timeline.of("call").len(), 4000);
    assert!(timeline.has_note("One operation in 10"));
}

#[test]
fn event_groups_are_chosen_by_name_and_an_empty_capture_says_why() {
    for (events, present, absent) in [("call", "call", "collective"), ("collective", "collective", "call")] {
        let job = Job::new();
        let timeline = job.whole_timeline(c_job(&job, None).env("CCLSCOPE_EVENTS", events));
        assert_eq!([present, absent].map(|category| timeline.of(category).len()), [20, 0]);
    }
    let job = Job::new();
    succeed(c_job(&job, None).env("CCLSCOPE_EVENTS", "net"));
    job.timeline().assert_warns("the capture is empty: CCLSCOPE_EVENTS was net");
}

#[test]
fn a_pause_also_holds_for_a_library_with_probes_and_for_the_users_own() {
    for case in ["many-comms 2", "nested 1"] {
        let job = Job::new();
        succeed(
            job.command(Backend::Host, None)
                .arg(program("probes.cu", Backend::Host))
                .args(case.split(' '))
                .env("CCLSCOPE_DELAY", "manual"),
        );
        assert!(job.timeline().slices.is_empty());
    }
}

#[test]
fn an_order_for_a_folder_that_is_not_there_is_an_error() {
    let job = Job::new();
    let ran = run(cclscope(["stop"]).arg(job.capture()));
    assert!(
        ran.code == Some(1) && ran.stderr.contains("capture: No such file") && !job.capture().exists(),
        "{}",
        ran.stderr
    );
}
