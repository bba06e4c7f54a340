//! The critical path in the timeline.

use crate::harness::{Job, cclscope, repository, succeed};
use crate::made_up::{MS, data_parallel};
use crate::timeline::{Slice, Timeline};

/// Rank 1 is slow in the first six steps, and rank 2 in the others. The second host's clock is ahead.
fn changing_straggler() -> Job {
    let work = |rank, step: usize| if rank == 1 + step / 6 { 30 * MS } else { 10 * MS };
    data_parallel(4, 2, 12, work).captures_with(&|host, time| time + 7 * MS * host as i64)
}

fn long_work(timeline: &Timeline) -> Vec<&Slice> {
    timeline.of("critical_path").into_iter().filter(|slice| slice.nanos() > 29 * MS).collect()
}

/// Each stretch of work ends where its rank's next operation starts.
#[track_caller]
fn assert_leads_up_to_operations(timeline: &Timeline) {
    for work in long_work(timeline) {
        assert!(
            timeline.of_rank(work.rank, "collective").iter().any(|next| (next.start - work.end).abs() <= 2),
            "{work:?}"
        );
    }
}

#[test]
fn it_runs_without_a_gap_through_the_ranks_that_are_slow_in_both_formats() {
    let job = changing_straggler();
    let timeline = job.timeline();
    let names = Vec::from_iter(long_work(&timeline).iter().map(|slice| slice.name.as_str()));
    assert_eq!(names, [&["rank 1: compute"; 5][..], &["rank 2: compute"; 6]].concat());
    let path = timeline.of("critical_path");
    assert!(path.windows(2).all(|pair| (pair[1].start - pair[0].end).abs() <= 2));
    assert!(path.iter().all(|slice| slice.lane == "critical path" && slice.args["rank"] == slice.rank));
    assert_leads_up_to_operations(&timeline);
    succeed(cclscope(["trace", "-o"]).arg(job.path("trace.pftrace")).arg(job.capture()));
    timeline.assert_same_in(&job.path("trace.pftrace"));
}

#[test]
fn it_adds_no_process_and_changes_no_other_slice() {
    let job = changing_straggler();
    let with = job.timeline();
    let without = job.timeline_with(&["--no-critical-path"]);
    let others = Vec::from_iter(with.slices.iter().filter(|slice| slice.category != "critical_path"));
    assert_eq!(format!("{others:?}"), format!("{:?}", without.slices));
    assert_eq!((with.ranks, with.arrows), (without.ranks, without.arrows));
}

#[test]
fn a_part_of_the_timeline_shows_its_part_of_the_whole_jobs_path_if_asked() {
    let job = changing_straggler();
    assert!(job.timeline_with(&["--ranks=2-3"]).of("critical_path").is_empty());
    let part = job.timeline_with(&["--ranks=2-3", "--critical-path"]);
    assert_eq!(long_work(&part).len(), 6);
    assert_leads_up_to_operations(&part);
}

#[test]
fn a_late_host_is_told_from_compute() {
    let job = Job::new();
    succeed(cclscope(["trace", "-o"]).arg(job.path("trace.json")).arg(repository("tests/cases/capture-late")));
    let timeline = Timeline::read(&job.path("trace.json"));
    assert_eq!(timeline.named("rank 2: host").iter().filter(|slice| slice.nanos() > 1100 * MS).count(), 8);
}

#[test]
fn a_healthy_job_has_it_only_if_asked() {
    let job = data_parallel(2, 2, 8, |_, _| MS).traces();
    assert!(job.timeline().of("critical_path").is_empty());
    let asked = job.timeline_with(&["--critical-path"]);
    assert_eq!(asked.of("critical_path").iter().filter(|slice| slice.args["kind"] == "transfer").count(), 8);
}

#[test]
fn a_large_input_has_it_only_if_asked() {
    let job = data_parallel(2, 2, 8, |rank, _| (1 + rank as i64) * MS).traces();
    assert!(!job.timeline().of("critical_path").is_empty());
    let padded = std::fs::read_to_string(&job.files()[0]).unwrap() + &" ".repeat(64 << 20);
    std::fs::write(&job.files()[0], padded).unwrap();
    let timeline = job.timeline();
    assert!(timeline.of("critical_path").is_empty() && timeline.has_note("--critical-path draws it"));
    assert!(!job.timeline_with(&["--critical-path"]).of("critical_path").is_empty());
}
