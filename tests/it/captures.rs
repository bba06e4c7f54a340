//! Captures of each format version, which every later release must read whole. Never write these files again.

use crate::harness::{Job, cclscope, repository, succeed};
use crate::timeline::Timeline;

/// Each with its slices, their bytes, the nanoseconds of those that the host timed, and its lost events.
const CAPTURES: [(&str, usize, u64, i64, u64); 9] = [
    ("v1/nccl", 116, 31_981_568, 278_678_099, 0),
    ("v1/own-probes", 82, 1_572_864, 1_596_624, 0),
    ("v1/graph", 12, 4_000, 406_577, 0),
    ("v1/loss", 1025, 0, 0, 3976),
    ("v1/stock", 118, 212000, 4300438525, 0),
    ("v1/stock-graph", 212, 163200, 3621626516, 0),
    ("v1/python", 82, 29600, 627259927, 0),
    ("v1/gloo", 270, 10464, 333105750, 0),
    ("v2/polled", 21, 32, 798462859, 0),
];

#[test]
fn every_released_format_reads_whole() {
    for (name, slices, bytes, host_nanos, lost) in CAPTURES {
        let job = Job::new();
        succeed(cclscope(["trace", name, "-o"]).arg(job.path("trace.json")).current_dir(repository("tests/captures")));
        let timeline = Timeline::read(&job.path("trace.json"));
        let on_host = ["call", "user", "net"].into_iter().flat_map(|category| timeline.of(category));
        assert_eq!(timeline.slices.len() - timeline.of("arrival").len(), slices, "{name}");
        assert_eq!(
            timeline.slices.iter().filter_map(|slice| slice.args["bytes"].as_u64()).sum::<u64>(),
            bytes,
            "{name}"
        );
        assert_eq!((on_host.map(|slice| slice.nanos()).sum::<i64>(), timeline.lost()), (host_nanos, lost), "{name}");
    }
}
