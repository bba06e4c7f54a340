//! The profiler plugin under real releases of NCCL, which must be built by hand.

use super::*;

/// The releases that have channel events, and in which those do no harm to the jobs of these tests.
fn has_testable_channels(minor: u32) -> bool {
    (26..=30).contains(&minor)
}

fn channel_timing(minor: u32) -> (&'static str, &'static str) {
    ("CCLSCOPE_TIMING", if has_testable_channels(minor) { "stream,force-plugin" } else { "stream" })
}

/// Runs `test` with each stock library that was built by hand, and its minor version.
fn with_each_release(test: impl Fn(Option<&Path>, u32)) {
    let paths = by_hand("CCLSCOPE_TEST_NCCL_STOCK");
    for path in std::env::split_paths(&paths) {
        println!("{}", path.display());
        let name = path.canonicalize().unwrap().file_name().unwrap().to_string_lossy().into_owned();
        test(Some(&path), name.strip_prefix("libnccl.so.2.").unwrap().split('.').next().unwrap().parse().unwrap());
    }
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn under_real_releases_each_call_is_one_collective_with_its_channels_and_network_steps() {
    with_each_release(|nccl, minor| {
        let job = Job::new();
        let timeline = job.whole_timeline(c_job(&job, nccl).envs([("AS_HOSTS", "1"), channel_timing(minor)]));
        assert_job(&timeline, &["call", "collective"]);
        assert_network(&timeline);
        assert_eq!(timeline.arrows, 10);
        for slice in timeline.of("collective") {
            let bypassed = minor >= 29 && slice.name == "broadcast";
            assert_eq!(slice.args["bypassed_plugin"] == true, bypassed);
            assert_eq!(slice.args["algorithm"] == "Ring", !bypassed && slice.args["peer"].is_null());
            let is_its = |channel: &&&crate::timeline::Slice| {
                channel.name == slice.name && channel.args["seq"] == slice.args["seq"]
            };
            let channels = timeline.of_rank(slice.rank, "channel");
            let channels: Vec<_> = channels.iter().filter(is_its).collect();
            assert_eq!(channels.is_empty(), !has_testable_channels(minor) || bypassed, "{slice:?}");
            assert!(minor == 26 || channels.iter().all(|channel| slice.covers(channel)), "{slice:?}");
        }
        timeline.assert_opens();
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn under_real_releases_the_plugin_alone_records_too() {
    with_each_release(|nccl, minor| {
        let plugin_only = |job: &Job, program: PathBuf| {
            let mut command = job.command(Backend::Cuda, nccl);
            command.env("NCCL_PROFILER_PLUGIN", built("libcclscope.so")).arg(program);
            command
        };
        let job = Job::new();
        let ran = succeed(plugin_only(&job, program("job.c", Backend::Cuda)).env("AS_HOSTS", "1"));
        assert_warnings(&ran, if minor < 28 { 2 } else { 0 }, "operations have no GPU times");
        let timeline = job.timeline();
        assert_job(&timeline, &["call"]);
        assert_network(&timeline);
        let is_timed = |row: &(&str, u64, u64)| minor == 28 || (minor > 28 && row.0 != "broadcast");
        assert_eq!(rows(&timeline, 1, "collective"), job_rows(1).into_iter().filter(is_timed).collect::<Vec<_>>());
        assert_polled_and_causal(&timeline);
        if has_testable_channels(minor) {
            let job = Job::new();
            let mut command = plugin_only(&job, program("nccl_cases.cc", Backend::Cuda));
            succeed(command.args(["replays", "2"]).envs([channel_timing(minor)]));
            // Now and then the proxy thread reads a slot that the virtual GPU has half written, which is reported.
            let numbers: BTreeSet<_> =
                job.timeline().of("collective").iter().map(|slice| slice.number("seq")).collect();
            assert_eq!(numbers, (0..=100).collect());
        }
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn under_real_releases_the_scenarios_hold() {
    with_each_release(|nccl, minor| {
        stock::communicators_are_apart(nccl);
        stock::two_gpus_in_one_process_and_one_rank_are_timed(nccl);
        stock::two_thousand_all_reduces_all_appear(nccl);
        stock::calls_in_a_group_keep_their_sizes_and_share_their_time(nccl);
        stock::the_leaves_of_a_tree_wait_for_a_late_root(nccl);
        stock::a_non_blocking_communicator_has_the_times_of_its_kernels(nccl);
        stock::a_graph_that_is_replayed_100_times_is_100_instances(nccl);
        stock::a_refused_call_takes_no_number(nccl);
        stock::a_hang_and_an_abort_leave_a_capture_that_shows_them(nccl);
        let (_job, timeline) = stock::every_send_of_an_all_to_all_meets_its_receive(nccl);
        // Of the transfers that its proxy serves together, 2.27 reports only the first.
        let reported = if minor == 27 { 1 << 20 } else { 3 << 20 };
        assert_eq!(["net send", "net recv"].map(|name| bytes(&timeline.named(name))), [reported; 2]);
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn under_real_releases_splits_and_graphs_among_plain_calls_keep_their_numbers() {
    with_each_release(|nccl, _| {
        let job = Job::new();
        let timeline = job.whole_timeline(&mut job.preloaded_case(nccl, "split", 4));
        let of_size = |size| timeline.of("collective").into_iter().filter(move |slice| slice.number("bytes") == size);
        let comms = [400, 404, 1024]
            .map(|size| of_size(size).map(|slice| slice.args["comm"].to_string()).collect::<BTreeSet<_>>());
        assert!(comms.iter().all(|ids| ids.len() == 1) && comms.iter().collect::<BTreeSet<_>>().len() == 3);
        assert_eq!(
            (of_size(404).map(|slice| slice.rank).collect::<BTreeSet<_>>(), timeline.arrows),
            ([1, 3].into(), 5)
        );

        let job = Job::new();
        let timeline = job.whole_timeline(&mut job.preloaded_case(nccl, "graph", 2));
        let size = |seq| [(0, 400), (51, 600)].into_iter().find(|plain| plain.0 == seq).map_or(800, |plain| plain.1);
        let expected: Vec<_> = ["all_reduce", "recv", "send"]
            .into_iter()
            .flat_map(|name| (0..102).map(move |seq| (name, seq, size(seq))))
            .collect();
        assert_eq!([0, 1].map(|rank| rows(&timeline, rank, "collective")), [expected.clone(), expected]);
    });
}

/// A plugin that turned channel events on again after a rank has sent to itself would hang `ncclCommDestroy`.
#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn under_real_releases_channel_events_come_and_go_only_where_that_is_safe() {
    with_each_release(|nccl, minor| {
        let with_channels = |timeline: &Timeline| {
            timeline.of_rank(0, "channel").iter().map(|slice| slice.number("seq")).collect::<Vec<_>>()
        };
        let job = Job::new();
        let timeline = job.whole_timeline(job.preloaded_case(nccl, "to-itself", 2).envs([channel_timing(minor)]));
        assert_eq!(timeline.of_rank(0, "collective").len(), 8);
        assert_eq!(with_channels(&timeline), if has_testable_channels(minor) { vec![0, 1] } else { vec![] });

        let job = Job::new();
        let timeline = phases(&job, nccl, &[channel_timing(minor)], |phase| {
            ["stop", "start"].get(phase.wrapping_sub(1)).into_iter().for_each(|verb| order(&job, verb, phase))
        });
        assert_phases(&timeline, "collective", &[0, 2]);
        assert_eq!(
            with_channels(&timeline),
            (0..5).chain(10..15).filter(|_| has_testable_channels(minor)).collect::<Vec<_>>()
        );
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn under_real_releases_another_plugin_is_left_in_place() {
    with_each_release(|nccl, _| {
        let job = Job::new();
        let mut command = c_job(&job, nccl);
        command
            .env("AS_HOSTS", "1")
            .env("TAP_FILE", job.path("tap"))
            .env("TAP_NO_CHANNELS", "1")
            .env("NCCL_PROFILER_PLUGIN", program("tap.c", Backend::Host));
        assert_warnings(&succeed(&mut command), 2, "is left in place, so the capture has no algorithms");
        assert_job(&job.timeline(), &["call", "collective"]);
        assert!(fs::read_to_string(job.path("tap.1")).unwrap().lines().count() > 100);
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn under_real_releases_one_hardware_queue_is_polled_with_and_without_channel_events() {
    with_each_release(|nccl, minor| {
        for timing in ["", "plugin"] {
            let job = Job::new();
            let mut command = job.preloaded_case(nccl, "late-root", 2);
            let ran = succeed(command.envs([ONE_QUEUE, ("NCCL_ALGO", "Tree"), ("CCLSCOPE_TIMING", timing)]));
            let is_refused = timing == "plugin" && (matches!(minor, 26 | 27) || minor >= 31);
            assert_warnings(&ran, if is_refused { 2 } else { 0 }, "are left off");
            let timeline = job.timeline();
            assert_eq!(timeline.of("collective").len(), 4);
            assert_eq!(timeline.of("channel").is_empty(), timing.is_empty() || is_refused || minor < 26);
            assert_polled_and_causal(&timeline);
        }
    });
}

#[test]
#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]
fn under_real_releases_broadcasts_that_are_fused_on_each_of_two_communicators_end_their_channel_events() {
    with_each_release(|nccl, minor| {
        let job = Job::new();
        succeed(job.preloaded_case(nccl, "interleaved-broadcasts", 2).env("CCLSCOPE_TIMING", "stream,plugin"));
        let timeline = job.timeline();
        assert_eq!(timeline.of_rank(0, "collective").len(), 12);
        // If they went on, the destroy would hang once a window had closed and opened again.
        let goes_on = timeline.of("channel").iter().any(|slice| slice.number("seq") > 2);
        assert_eq!(goes_on, minor == 28);
        assert!(timeline.of("channel").iter().all(|slice| slice.name == "all_reduce"));
    });
}
