//! Stragglers, slow links and hangs: on made-up jobs, with the demo, and with real NCCL.

use crate::harness::{Backend, Job, by_hand, cclscope, run, succeed, wait_until};
use crate::made_up::{MS, MadeUp, data_parallel, three_dimensions};
use crate::report::{Report, assert_near};
use crate::synthetic::Writer;
use cclscope_capture::abi;
use serde_json::json;
use std::path::Path;

/// Uneven stages have findings of their own.
fn without_stages(mut report: Report) -> Report {
    report.0["findings"].as_array_mut().unwrap().retain(|finding| finding["kind"] != "slow_stage");
    report
}

#[test]
fn a_delay_in_a_tensor_parallel_group_is_traced_through_the_pipeline_to_its_root() {
    for (seed, slow) in [(1, 0), (2, 5), (3, 10), (4, 15)] {
        let work = |rank, stage: usize| [10, 12, 9, 14][stage] * MS + if rank == slow { 9 * MS } else { 0 };
        let report = without_stages(three_dimensions([2, 2, 4], seed, work).traces().report());
        report.assert_finds(&[("straggler", &[slow as u64])]);
        report.assert_says("findings", &format!("rank {slow} (node{}, GPU {}: H100)", slow / 4, slow % 4));
        assert_eq!(report["stragglers"][0]["rank"], slow);
        // Others came last too, but only because of it.
        assert!(
            report.rows("stragglers").iter().any(|row| row["rank"] != slow && row["times_last"].as_u64() >= Some(6))
        );
        assert!(report.numbers("stragglers", "own_delay_us")[1..].iter().all(|&own| own < 20_000.0));
    }
}

#[test]
fn a_slow_rank_of_a_pipeline_is_found_by_its_replicas() {
    for slow in [0, 4, 11] {
        let work = |rank, stage: usize| [10, 12, 9, 11][stage] * MS + if rank == slow { 8 * MS } else { 0 };
        without_stages(three_dimensions([1, 3, 4], 1, work).traces().report())
            .assert_finds(&[("straggler", &[slow as u64])]);
    }
}

#[test]
fn a_pipeline_with_uneven_stages_blames_its_heaviest_stage_and_no_machine() {
    for (seed, layout) in (0..).zip([[2, 2, 4], [1, 2, 4], [2, 1, 4], [1, 1, 4], [4, 2, 2]]) {
        for stages in [[30, 10, 10, 10], [10, 10, 10, 30], [10, 250, 8, 12]] {
            let report = three_dimensions(layout, seed, |_, stage| stages[stage] * MS).traces().report();
            let [tp, dp, pp] = layout;
            let heaviest = (0..pp).max_by_key(|&stage| stages[stage]).filter(|&stage| stages[stage] > 10);
            let ranks = heaviest.map(|stage| Vec::from_iter(stage * tp * dp..(stage + 1) * tp * dp));
            assert_eq!(report["findings"][0]["ranks"], json!(ranks));
            assert!(report.rows("findings").iter().all(|finding| finding["kind"] == "slow_stage"));
        }
    }
}

#[test]
fn waits_are_counted_and_one_long_stall_is_enough() {
    let report =
        data_parallel(4, 2, 10, |rank, step| if (rank, step) == (2, 6) { 901 * MS } else { MS }).traces().report();
    report.assert_finds(&[("straggler", &[2])]);
    let late = report["collectives"][6]["start_skew_us"].as_f64().unwrap();
    assert_eq!((late > 900_000.0, &report["collectives"][6]["last_rank"]), (true, &json!(2)));
    assert_near(report["stragglers"][0]["caused_wait_us"].clone(), 3.0 * late, 500.0);
    assert_near(report["collectives"][6]["latency_us"].clone(), 201.5, 2.0);

    let two = data_parallel(8, 4, 30, |rank, _| if rank % 4 == 1 { 20 * MS } else { 10 * MS }).traces().report();
    two.assert_finds(&[("straggler", &[1, 5])]);
    assert!(
        two.rows("stragglers")[..2].iter().all(|row| row["rank"].as_u64().unwrap() % 4 == 1 && row["blamed"] == true)
    );
}

#[test]
fn a_missing_event_or_rank_shifts_no_match_and_blames_nobody() {
    for (has_seq, dropped) in [(true, 9), (false, 9), (false, 1), (false, 39)] {
        let mut made_up = data_parallel(4, 1, 20, |_, _| MS);
        made_up.kernels[1].remove(dropped);
        made_up.kernels.iter_mut().flatten().filter(|_| !has_seq).for_each(|kernel| kernel.args["Seq"] = json!(null));
        let job = made_up.traces();
        let report = job.report();
        let seen: Vec<_> = (0..20).map(|index| if index == dropped / 2 { 3 } else { 4 }).collect();
        assert_eq!(report.column("collectives", "ranks_seen"), json!(seen));
        assert!(report.numbers("collectives", "start_skew_us").iter().all(|&skew| skew < 40.0));
        report.assert_finds(&[]);
        report.assert_says("warnings", "missing from rank 1 (1 in all)");

        std::fs::remove_file(job.capture().join("2.pt.trace.json")).unwrap();
        job.report().assert_finds(&[]);
        job.report().assert_says("warnings", "missing from the input (rank 2)");
    }
    // Rank 4 waits for rank 5 where nothing shows it.
    let job = three_dimensions([2, 2, 2], 1, |rank, _| if rank == 5 { 20 * MS } else { 10 * MS }).traces();
    std::fs::remove_file(job.capture().join("5.pt.trace.json")).unwrap();
    job.report().assert_finds(&[]);
}

#[test]
fn sends_and_receives_that_make_no_pipeline_hide_no_straggler() {
    let (mut made_up, all) = (MadeUp::new(6, 2, 1), Vec::from_iter(0..6));
    for _ in 0..10 {
        (0..6).for_each(|rank| made_up.compute(rank, if rank == 4 { 15 * MS } else { 10 * MS }));
        made_up.all_reduce("0", &all, 100_000);
        (0..12).for_each(|index| made_up.transfer("0", &all, index % 6, (index + 1 + index / 6) % 6, 20_000));
    }
    made_up.traces().report().assert_finds(&[("straggler", &[4])]);
}

#[test]
fn a_slow_link_and_a_slow_communicator_are_named() {
    let (mut made_up, all) = (MadeUp::new(8, 2, 1), Vec::from_iter(0..8));
    for _ in 0..10 {
        (0..8).for_each(|from| {
            made_up.transfer("ring", &all, from, (from + 2) % 8, if from == 3 { 900_000 } else { 100_000 })
        });
        (0..4).for_each(|host| {
            made_up.all_reduce(&format!("tp{host}"), &all[2 * host..][..2], if host == 0 { 900_000 } else { 100_000 })
        });
    }
    let report = made_up.traces().report();
    report.assert_finds(&[("slow_link", &[3, 5]), ("slow_comm", &[0, 1])]);
    report.assert_says("findings", "between rank 3 (node1, GPU 1: H100) and rank 5 (node2, GPU 1: H100)");
    assert_near(report["links"][3]["gbps"].clone(), 4000.0 / 901_500.0, 1e-4);
    assert_eq!((report.rows("links").len(), report.rows("transfers").len()), (8, 80));
}

/// A rank that ends `done` all-reduces, and then is in `pending` until 5 s.
fn stops(job: &Job, rank: u32, size: u32, done: u32, pending: Option<u32>) {
    let mut writer = Writer::new(&format!("node{}", rank / 8), 0, Some(rank), "", Some((7, rank, size)));
    (0..done).for_each(|seq| _ = writer.all_reduce(seq, i64::from(seq) * MS, i64::from(seq) * MS + 500_000));
    if let Some(op) = pending {
        writer.plan(op, done, None).records(0, 0, &[(i64::from(done) * MS, abi::CCLSCOPE_CODE_WORK_BEGIN, done)]);
    }
    writer.flush(5000 * MS).save(job);
}

#[test]
fn when_thirty_ranks_stop_and_two_go_on_the_thirty_are_named() {
    let job = Job::new();
    (0..32).for_each(|rank| stops(&job, rank, 32, 641, (rank % 16 == 3).then_some(abi::CCLSCOPE_OP_ALL_REDUCE)));
    let (report, thirty) = (job.report(), json!((0..32).filter(|rank| rank % 16 != 3).collect::<Vec<_>>()));
    let hang = &report["hangs"][0];
    assert_eq!(
        (&hang["seq"], &hang["op"], &hang["waiting_ranks"]),
        (&json!(641), &json!("all_reduce"), &json!([3, 19]))
    );
    assert_eq!((&hang["missing_ranks"], &report["stalled_ranks"], report.rows("hangs").len()), (&thirty, &thirty, 1));
    assert_eq!(Report::of(&job.capture(), &["--hang-timeout", "10"])["hangs"], json!([]));
}

#[test]
fn a_rank_that_calls_another_operation_is_named() {
    let job = Job::new();
    (0..4).for_each(|rank| {
        stops(&job, rank, 4, 3, Some(if rank == 2 { abi::CCLSCOPE_OP_BROADCAST } else { abi::CCLSCOPE_OP_ALL_REDUCE }))
    });
    let report = job.report();
    report.assert_finds(&[("stalled", &[2]), ("mismatch", &[2]), ("hang", &[])]);
    report
        .assert_says("findings", "rank 2 called broadcast of 4000 bytes; rank 0, 1, 3 called all_reduce of 4000 bytes");
}

#[test]
fn a_rank_that_is_not_in_the_input_is_not_called_stalled() {
    let job = Job::new();
    (0..3).for_each(|rank| stops(&job, rank, 4, 3, Some(abi::CCLSCOPE_OP_ALL_REDUCE)));
    job.report().assert_finds(&[("hang", &[])]);
    job.report().assert_says("warnings", "1 of the 4 ranks");
}

#[test]
fn the_demo_tells_of_a_slow_job_and_its_fix() {
    let job = Job::new();
    let story = succeed(cclscope(["demo"]).current_dir(job.path(""))).stdout;
    for words in ["This job is synthetic", "held up by rank 2", "Predicted without fault:", "Measured without fault:"] {
        assert!(story.contains(words) && !story.contains("unknown"), "{story}");
    }
    Report::of(&job.path("cclscope-demo/slow"), &[]).assert_finds(&[("straggler", &[2])]);
}

#[test]
fn the_demo_names_a_late_rank_and_one_that_skips_and_else_nobody() {
    let demo = |options: &[&str]| {
        let job = Job::new();
        let ran = succeed(cclscope([Path::new("demo"), Path::new("-o"), &job.path("")]).args(options));
        let page = std::fs::read_to_string(job.path("report.html")).unwrap();
        assert_eq!([ran.stdout.contains("No finding"), page.contains("No finding")], [options.is_empty(); 2]);
        // With the timeline and the page beside the capture.
        Report::of(&job.path(""), &[])
    };
    let healthy = demo(&[]);
    healthy.assert_finds(&[]);
    assert_eq!(healthy.column("collectives", "ranks_seen"), json!(vec![4; 8]));
    assert_eq!(healthy.numbers("primitives", "waits").iter().sum::<f64>(), 8.0 * 4.0 * 2.0 * 7.0);
    assert_eq!(healthy.column("links", "to"), json!([1, 1, 2, 2, 3, 3, 0, 0]));
    assert_eq!(healthy.column("ranks", "compute_us"), json!(vec![(); 4]));
    healthy.assert_says("notes", "torch.profiler");

    demo(&["--delay-rank", "2"]).assert_finds(&[("straggler", &[2])]);
    let skipped = demo(&["--skip-rank", "1"]);
    skipped.assert_finds(&[("stalled", &[1]), ("hang", &[1])]);
    skipped.assert_says("hangs", "rank 2 waits in recvReduceSend for rank 1");
}

/// `nccl` is the packaged library by default.
fn real_jobs(nccl: Option<&Path>) -> Report {
    let report = |case, ranks, variables: &[(&str, &str)]| {
        let job = Job::new();
        succeed(job.preloaded_case(nccl, case, ranks).envs(variables.iter().copied()));
        job.report()
    };
    let healthy = report("steps", 3, &[]);
    healthy.assert_finds(&[]);
    assert_eq!(healthy.column("collectives", "ranks_seen"), json!(vec![3; 12]));
    report("steps", 3, &[("LATE_RANK", "1")]).assert_finds(&[("straggler", &[1])]);
    let late_root = report("late-root", 3, &[("NCCL_ALGO", "Tree")]);
    late_root.assert_finds(&[("straggler", &[0])]);
    assert!(late_root["stragglers"][0]["caused_wait_us"].as_f64() > Some(3e6));
    assert_eq!(report("abort", 2, &[])["stalled_ranks"], json!([1]));
    // Without GPU times, the calls still show it.
    assert_eq!(report("hang", 2, &[("CCLSCOPE_EVENTS", "call")])["stalled_ranks"], json!([1]));

    let job = Job::new();
    let mut running =
        job.preloaded_case(nccl, "steps", 3).envs([("SKIPPING_RANK", "2"), ("CCLSCOPE_BURST", "12")]).spawn().unwrap();
    let hangs = || run(&mut cclscope([Path::new("report"), &job.capture()])).stdout.contains("because of rank 2");
    wait_until(hangs);
    let hung = job.report();
    assert!(running.try_wait().unwrap().is_none());
    std::fs::write(job.path("end"), "").unwrap();
    running.wait().unwrap();
    assert_eq!(
        (&hung["stalled_ranks"], &hung["hangs"][0]["waiting_ranks"], &hung["hangs"][0]["seq"]),
        (&json!([2]), &json!([0, 1]), &json!(11))
    );
    hung.assert_says("findings", "GPU 2");
    hung
}

#[test]
fn with_real_nccl_a_late_rank_and_one_that_skips_are_named_and_else_nobody() {
    assert!(real_jobs(None)["hangs"][0]["stuck_in"].is_null());
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL"]
fn with_probes_a_hang_has_its_primitive_and_its_peer() {
    let nccl = by_hand("CCLSCOPE_TEST_NCCL");
    real_jobs(Some(&nccl)).assert_says("hangs", "for rank 2");
    let job = Job::new();
    let mut sweep = job.command(Backend::Cuda, Some(&nccl));
    succeed(sweep.arg(crate::harness::built("samples/nccl_sweep-cuda")).args([
        "--ranks=4",
        "--as-hosts",
        "--max=300000",
        "--iterations=3",
    ]));
    let report = job.report();
    report.assert_finds(&[]);
    assert!(report.rows("links").iter().any(|link| link["kind"] == "network") && !report.rows("primitives").is_empty());
}
