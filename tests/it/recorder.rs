//! The recorder, on the host back end and as nvcc's PTX through the runtime's CUDA path.

use crate::harness::{Backend, Job, backends, run, succeed};
use serde_json::json;

#[test]
fn sixty_four_blocks_record_nested_spans_at_once() {
    for backend in backends() {
        let job = Job::new();
        succeed(&mut job.probes(backend, "nested 64"));
        let timeline = job.timeline();
        timeline.assert_whole();
        for block in 0..64 {
            let lane: Vec<_> =
                timeline.slices.iter().filter(|slice| slice.lane == format!("stream0 block{block}")).collect();
            let (outer, inner): (Vec<_>, Vec<_>) = lane.into_iter().partition(|slice| slice.name == "outer");
            assert_eq!(outer.iter().map(|slice| slice.number("bytes")).collect::<Vec<_>>(), [5_000_000_000; 2]);
            // Sorted by time, they are in the order in which they were written.
            assert_eq!(
                inner.iter().map(|slice| slice.number("bytes")).collect::<Vec<_>>(),
                (1..=50).chain(1..=50).collect::<Vec<_>>()
            );
            assert!(inner.windows(2).all(|pair| pair[0].end <= pair[1].start));
        }
        let depths = timeline.perfetto("select name, depth, count(*) from slice group by 1, 2 order by 1");
        assert_eq!(depths, json!([["inner", 1, 6400], ["launch", 0, 2], ["outer", 0, 128]]), "{backend:?}");
        assert_eq!(timeline.has_note("CPU threads"), backend == Backend::Host);
    }
}

/// With one hardware queue no clock kernel runs after the start, and the drain's sightings have to do.
#[test]
fn a_drifting_gpu_clock_is_fitted_within_its_bound() {
    for (queues, launches, ppm) in [("8", 1000, "150"), ("1", 6000, "-190")] {
        let job = Job::new();
        succeed(
            job.probes(Backend::Cuda, &format!("drift {launches}"))
                .env("VGPU_DRIFT_PPM", ppm)
                .env("CUDA_DEVICE_MAX_CONNECTIONS", queues),
        );
        let timeline = job.timeline();
        let bound = (timeline.metadata["gpu_clock_errors"][0]["us"].as_f64().unwrap() * 1000.0) as i64;
        assert_eq!(timeline.named("outer").len(), launches);
        for (launch, kernel) in timeline.named("launch").into_iter().zip(timeline.named("outer")) {
            assert!(
                launch.start - bound <= kernel.start && kernel.end <= launch.end + bound,
                "{launch:?} {kernel:?} {bound}"
            );
        }
        let mut reader = cclscope_capture::read::Reader::default();
        reader.add(&job.files()[0]).unwrap();
        let sample = |meta| if let cclscope_capture::Meta::Clock(sample) = meta { Some(sample.after.0) } else { None };
        let sampled: Vec<i64> = reader.finish().0.remove(0).meta.into_iter().filter_map(sample).collect();
        assert!(sampled[sampled.len() - 1] - sampled[0] > launches as i64 * 500_000);
        println!("{queues} queues: the bound is {bound} ns");
    }
}

#[test]
fn a_recorder_can_be_made_and_used_while_a_graph_is_captured() {
    let job = Job::new();
    assert_eq!(succeed(&mut job.probes(Backend::Cuda, "captured 100")).stderr, "");
    let timeline = job.timeline();
    timeline.assert_whole();
    assert_eq!(["outer", "inner"].map(|name| timeline.named(name).len()), [200, 600]);
}

#[test]
fn a_wrapped_ring_counts_exactly_what_it_lost() {
    for (backend, marks) in [(Backend::Host, 3_000_000), (Backend::Cuda, 200_000)] {
        let job = Job::new();
        succeed(&mut job.probes(backend, &format!("flood {marks}")));
        let timeline = job.timeline();
        assert_eq!(timeline.named("mark").len() as u64 + timeline.lost(), marks);
        assert!(timeline.lost() > 0);
        assert!(timeline.of("loss").iter().all(|loss| loss.lane == "stream0 block0"));
        timeline.assert_warns("events that were lost");
        timeline.assert_opens();
    }
}

#[test]
fn names_stay_text() {
    for backend in backends() {
        let job = Job::new();
        succeed(&mut job.probes(backend, "names"));
        let expected =
            json!([["\"quoted\" \\ </script>\n\u{fffd}\u{1b}[31m"], ["=1+1"], [&"0123456789".repeat(7)[..64]]]);
        assert_eq!(job.timeline().perfetto("select name from slice order by ts"), expected);
    }
}

#[test]
fn a_hang_shows_where_it_stopped() {
    for backend in backends() {
        let job = Job::new();
        assert_ne!(run(&mut job.probes(backend, "hang")).code, Some(0));
        let timeline = job.timeline();
        let rows = timeline.perfetto("select name, depth, extract_arg(arg_set_id, 'args.cut') from slice order by 1");
        let cut = "unfinished";
        let expected = json!([
            ["done", 1, null],
            ["launch (unfinished)", 0, cut],
            ["outer (unfinished)", 0, cut],
            ["stuck (unfinished)", 1, cut]
        ]);
        assert_eq!(rows, expected);
        assert!(timeline.named("stuck (unfinished)")[0].nanos() > 100_000_000);
        timeline.assert_warns("no normal exit");
    }
}

#[test]
fn a_work_from_a_graph_is_an_instance_each_time_that_it_runs() {
    for backend in backends() {
        let job = Job::new();
        succeed(&mut job.probes(backend, "graph 100"));
        let timeline = job.timeline();
        timeline.assert_whole();
        let instances: Vec<_> = timeline
            .of("collective")
            .iter()
            .map(|slice| (slice.number("seq"), slice.args["replay"].as_u64()))
            .collect();
        let replays = (0..100).map(|replay| (1 + replay, Some(replay)));
        assert_eq!(instances, [(0, None)].into_iter().chain(replays).chain([(101, None)]).collect::<Vec<_>>());
        let numbers =
            |category| timeline.of(category).iter().map(|slice| slice.args["seq"].as_u64()).collect::<Vec<_>>();
        assert_eq!(numbers("group"), [Some(0), Some(1), Some(101)]);
        // The third call is in a graph that never ran.
        assert_eq!(numbers("call"), [Some(0), Some(1), None, Some(101)]);
    }
}

#[test]
fn two_gpus_of_one_process_are_two_ranks() {
    let job = Job::new();
    succeed(job.probes(Backend::Cuda, "two-devices").env("RANK", "5"));
    let timeline = job.timeline();
    timeline.assert_whole();
    for rank in 0..2 {
        assert!(timeline.ranks[&rank].contains(&format!("GPU {rank}: cclscope virtual GPU")));
        assert_eq!(timeline.of_rank(rank, "collective").len(), 1);
    }
}

#[test]
fn the_mask_is_chosen_when_the_job_starts() {
    let categories = |events: &str| {
        let job = Job::new();
        succeed(job.probes(Backend::Cuda, "many-calls 1").env("CCLSCOPE_EVENTS", events));
        let timeline = job.timeline();
        let mut found: Vec<_> = timeline.slices.iter().map(|slice| slice.category.clone()).collect();
        found.sort();
        timeline.assert_opens();
        (found.join(" "), timeline)
    };
    assert_eq!(categories("all").0, "call channel collective group");
    assert_eq!(categories("collective").0, "channel collective");
    assert_eq!(categories("call").0, "call");
    let (found, timeline) = categories("net,user");
    assert_eq!(found, "");
    timeline.assert_warns("the capture is empty: CCLSCOPE_EVENTS was net,user");
}

#[test]
fn detail_comes_in_bursts() {
    let job = Job::new();
    succeed(job.probes(Backend::Host, "many-calls 25").env("CCLSCOPE_BURST", "2").env("CCLSCOPE_BURST_EVERY", "10"));
    let timeline = job.timeline();
    assert_eq!(timeline.of("collective").len(), 25);
    assert_eq!(
        timeline.of("group").iter().map(|slice| slice.number("seq")).collect::<Vec<_>>(),
        [0, 1, 10, 11, 20, 21]
    );
    assert!(timeline.has_note("19 between bursts"));
}

#[test]
fn without_a_folder_nothing_is_loaded_or_written() {
    for backend in backends() {
        let job = Job::new();
        let ran = succeed(job.probes(backend, "nested 2").env_remove("CCLSCOPE_DIR").env("CCLSCOPE_LIB", "/nowhere"));
        assert_eq!((ran.stderr.as_str(), std::fs::read_dir(job.path("")).unwrap().count()), ("", 0));
    }
}
