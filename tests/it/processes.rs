//! Which processes of a capture are ranks, and which attempt each belongs to.

use crate::harness::{CCLSCOPE, Job, repository, succeed};
use crate::synthetic::Writer;
use crate::timeline::Timeline;

const SECOND: i64 = 1_000_000_000;

/// How many spans of the workers each rank has.
fn loads_by_rank(method: &str, ranks: &str, variables: &[(&str, &str)]) -> Vec<(u64, usize)> {
    let job = Job::new();
    let mut command = job.python();
    command.arg("python").arg(repository("tests/programs/workers.py")).args([method, ranks]);
    succeed(command.envs(variables.iter().copied()));
    let timeline = job.timeline();
    assert!(!timeline.warnings.iter().any(|warning| warning.contains("attempts")), "{:?}", timeline.warnings);
    let loads = |rank: u64| timeline.named("load").iter().filter(|slice| slice.rank == rank).count();
    timeline.ranks.keys().map(|&rank| (rank, loads(rank))).collect()
}

#[test]
fn workers_belong_to_the_rank_that_started_them() {
    for method in ["fork", "spawn", "forkserver"] {
        assert_eq!(loads_by_rank(method, "1", &[]), [(0, 50)], "{method}");
    }
    assert_eq!(loads_by_rank("fork", "1", &[("RANK", "3")]), [(3, 50)]);
    assert_eq!(loads_by_rank("fork", "2", &[]), [(0, 50), (1, 50)]);
    // Both ranks, and all their workers, inherit one number from a Slurm task.
    assert_eq!(loads_by_rank("fork", "2", &[("SLURM_PROCID", "0")]), [(0, 50), (1, 50)]);
}

#[test]
fn the_forked_workers_of_a_process_that_records_nothing_are_one_rank() {
    assert_eq!(loads_by_rank("fork", "0", &[]), [(0, 50)]);
}

#[test]
fn a_gloo_job_that_restarts_before_its_first_collective_has_two_attempts() {
    let job = Job::new();
    let mut command = job.python();
    command.args([CCLSCOPE, "run", "-o", "capture", "--hooks", "--", "python", "-m", "torch.distributed.run"]);
    command.args(["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]);
    succeed(command.arg(repository("tests/programs/early_restart.py")));
    let calls = |timeline: Timeline| {
        let all_reduces = timeline.of("call").into_iter().filter(|slice| slice.name.starts_with("all_reduce"));
        all_reduces.map(|slice| (slice.rank, slice.number("bytes"))).collect::<Vec<_>>()
    };
    job.timeline().assert_warns("2 attempts");
    assert_eq!(calls(job.timeline()), [(1, 404), (0, 404)]);
    assert_eq!(calls(job.timeline_with(&["--attempt", "1"])), [(0, 400)]);
}

/// With no launcher's count of restarts. The attempts use one id for their communicator, or have none.
#[test]
fn a_rank_that_left_no_trace_in_one_attempt_may_be_the_first_of_the_next() {
    for (has_ranks, has_comm) in [(true, true), (false, true), (true, false)] {
        let job = Job::new();
        // The rank, its start, and the length of its span, which tells the attempt.
        for (rank, start, nanos) in [(0, 0, 100), (1, 10 * SECOND, 200), (0, 11 * SECOND, 200)] {
            let mut writer = Writer::new("a", start, has_ranks.then_some(rank), "", has_comm.then_some((1, rank, 2)));
            writer.span(0, nanos).flush(2 * SECOND).save(&job);
        }
        let spans = |attempt| {
            let timeline = job.timeline_with(&["--attempt", attempt]);
            timeline.slices.iter().map(|slice| (slice.rank, slice.nanos())).collect::<Vec<_>>()
        };
        assert_eq!([spans("1"), spans("2")], [vec![(0, 100)], vec![(1, 200), (0, 200)]], "{has_ranks} {has_comm}");
    }
}
