//! One clock for all hosts.

use crate::harness::Job;
use crate::made_up::{MS, MadeUp, data_parallel, three_dimensions};
use crate::report::assert_near;
use crate::timeline::Timeline;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Four hosts of two ranks, for about four seconds.
fn traffic() -> MadeUp {
    let (mut job, all) = (MadeUp::new(8, 2, 5), Vec::from_iter(0..8));
    for _ in 0..80 {
        for rank in 0..8 {
            let nanos = 20 * MS + job.below(20 * MS);
            job.compute(rank, nanos);
        }
        (0..8).for_each(|from| job.transfer("0", &all, from, (from + 3) % 8, 8000));
        job.all_reduce("0", &all, 60_000);
    }
    job
}

/// For each rank, the most nanoseconds by which an operation's end is off, on rank 0's clock.
fn errors(truth: &MadeUp, timeline: &Timeline, first_clock: impl Fn(i64) -> i64) -> Vec<i64> {
    let origin =
        timeline.metadata["origin_unix_ns"].as_str().unwrap().parse::<i64>().unwrap() - crate::synthetic::EPOCH;
    let of_rank = |(rank, kernels): (u64, &Vec<crate::made_up::Kernel>)| {
        let (found, ends) =
            (timeline.of_rank(rank, "collective"), kernels.iter().filter(|kernel| kernel.name != "gemm"));
        assert_eq!(found.len(), ends.clone().count());
        ends.zip(found).map(|(kernel, slice)| (origin + slice.end - first_clock(kernel.end)).abs()).max().unwrap()
    };
    (0..).zip(&truth.kernels).map(of_rank).collect()
}

fn bounds(timeline: &Timeline) -> Vec<f64> {
    timeline.metadata["clock_errors"].as_array().unwrap().iter().map(|row| row["us"].as_f64().unwrap() * 1e3).collect()
}

#[test]
fn hosts_5_ms_apart_that_drift_by_50_ppm_are_aligned() {
    let (truth, clock) = (traffic(), |host: usize, time: i64| time + [0, 1, -1, 2][host] * (5 * MS + time / 20_000));
    for job in [truth.captures_with(&clock), truth.traces_with(&|host, time| 10 * MS + clock(host, time))] {
        let timeline = job.timeline();
        for (send, receive) in (0..8).flat_map(|from| {
            let of =
                |rank, name| timeline.of_rank(rank, "collective").into_iter().filter(move |slice| slice.name == name);
            of(from, "send").zip(of((from + 3) % 8, "recv"))
        }) {
            assert!(send.start < receive.end && (send.end - receive.end).abs() < 6000, "{send:?} {receive:?}");
        }
        assert_eq!(timeline.arrows, 80 * (8 + 7));
        assert!(timeline.has_note("were corrected") && bounds(&timeline).iter().all(|&bound| bound < 100_000.0));
        timeline.assert_opens();
        job.report().assert_finds(&[]);
        assert_near(
            job.report().mean("collectives", "start_skew_us"),
            truth.traces().report().mean("collectives", "start_skew_us"),
            2.0,
        );
    }
}

#[test]
fn clocks_that_agree_are_left_alone() {
    let truth = traffic();
    let timeline = truth.traces().timeline();
    assert_eq!(errors(&truth, &timeline, |time| time), [0; 8]);
    assert!(timeline.has_note("left alone"));
}

#[test]
fn a_wall_clock_that_is_stepped_does_no_harm() {
    let truth = data_parallel(4, 1, 60, |_, _| 10 * MS);
    for step in [400 * MS, 3 * MS, -3 * MS] {
        let job = truth.traces_with(&|host, time| time + if host == 2 && time > 305 * MS { step } else { 0 });
        assert!(errors(&truth, &job.timeline(), |time| time).iter().all(|&error| error < 5000));
        job.report().assert_finds(&[]);
    }
}

#[test]
fn contradictions_are_reported_and_durations_still_blame() {
    let truth = data_parallel(4, 1, 30, |rank, _| if rank == 1 { 12 * MS } else { 10 * MS });
    let mut jumpy = data_parallel(4, 1, 30, |rank, _| if rank == 1 { 12 * MS } else { 10 * MS });
    for (index, kernel) in jumpy.kernels[3].iter_mut().enumerate() {
        let shift = [0, 9 * MS][index / 2 % 2];
        (kernel.start, kernel.end) = (kernel.start + shift, kernel.end + shift);
    }
    let report = jumpy.traces().report();
    report.assert_says("warnings", "rank 3 contradict each other");
    assert!(report["ranks"][3]["clock_error_us"].is_null());
    [report, truth.traces().report()].iter().for_each(|report| report.assert_finds(&[("straggler", &[1])]));
}

#[test]
fn empty_collectives_bound_nothing() {
    let mut truth = MadeUp::new(2, 1, 1);
    (0..10).for_each(|_| truth.collective("0", &[0, 1], "allreduce", 0, 5000));
    let job: Job = truth.traces_with(&|host, time| time + host as i64 * MS);
    assert!(job.report()["ranks"][1]["clock_error_us"].is_null() && !job.timeline().has_note("were corrected"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    /// Without the communicator of all ranks, the last stage's host meets the first only through the others.
    #[test]
    fn the_true_offset_is_within_the_reported_bound(
        seed in 0..1000u64,
        clocks in prop::array::uniform3((0..10_000 * MS, -100..100i64, prop::sample::select(vec![1, 1000, 1_000_000]))),
        has_world in any::<bool>(),
    ) {
        let mut truth = three_dimensions([2, 2, 3], seed, |_, stage| (3 + stage as i64) * MS);
        truth.kernels.iter_mut().for_each(|kernels| kernels.retain(|kernel| has_world || kernel.args["Process Group Name"] != "world"));
        let clock = |host: usize, time: i64| time + clocks[host].0 / clocks[host].2 + time * clocks[host].1 / 1_000_000;
        let timeline = truth.traces_with(&clock).timeline();
        for (error, bound) in errors(&truth, &timeline, |time| clock(0, time)).into_iter().zip(bounds(&timeline)) {
            prop_assert!(error as f64 <= bound + 2.0 && error < 40_000, "{error} against {bound}");
        }
    }
}
