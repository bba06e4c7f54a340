//! What the analyses make of polled times, on synthetic jobs whose truth is known.

use crate::harness::{Job, cclscope, run, succeed};
use crate::report::assert_near;
use cclscope_capture::polled::{Edge, EdgeKind, Edges};
use cclscope_capture::stock::{Stamped, StockEvent};
use cclscope_capture::*;

const US: i64 = 1000;
const MS: i64 = 1_000_000;

/// A rank whose poller looks at the multiples of `interval` after `phase`, except while it is held up.
struct PolledRank {
    chunks: ChunkWriter,
    bytes: Vec<u8>,
    interval: i64,
    phase: i64,
    is_held_up: bool,
}

impl PolledRank {
    fn new(rank: u32, size: u32, interval: i64) -> PolledRank {
        let process = Process { pid: rank + 1, started_wall: 1 << 60, rank: Some(rank), ..Process::default() };
        let name = "H100".to_owned();
        let device =
            Device { id: 0, backend: Backend::Cuda, ordinal: rank, name, pci: String::new(), ticks_per_second: 1 };
        let comm = Comm { handle: 1, id: CommId(9), rank: CommRank(rank), size, interposed: true, ..Comm::default() };
        let chunks = ChunkWriter::new(rank.into(), HostNanos(0));
        let bytes = chunks.meta(&[Meta::Process(process), Meta::Device(device), Meta::Comm(comm), Meta::Exit]);
        PolledRank { chunks, bytes, interval, phase: interval * i64::from(rank) / i64::from(size), is_held_up: false }
    }

    fn all_reduce(&mut self, seq: u32, start: i64, end: i64) {
        let last_look = |time: i64| time - (time - self.phase).rem_euclid(self.interval);
        let edge = |kind, time: i64| {
            let seen = last_look(if self.is_held_up { end } else { time }) + self.interval;
            let not_before = last_look(if self.is_held_up { start } else { time });
            Edge { tag: seq, kind, not_before: HostNanos(not_before), not_after: HostNanos(seen) }
        };
        let op = Op(abi::CCLSCOPE_OP_ALL_REDUCE as u8);
        let call = Call { comm: 1, op, datatype: 7, seq: seq.into(), bytes: 1 << 20, peer: None };
        let launch = HostEvent::Stock(StockEvent::Polled(Stamped { call, tag: seq, shared: false }));
        let mut data = DataChunk::default();
        data.add_host_events(1, [(HostNanos(start - self.interval), launch)]);
        data.add_edges(&Edges { device: 0, edges: vec![edge(EdgeKind::Begin, start), edge(EdgeKind::End, end)] });
        self.bytes.extend(self.chunks.data(&mut data, HostNanos(end + self.interval)));
    }
}

/// Each step is some compute, in which `delay` holds a rank up, and an all-reduce.
pub struct Training {
    pub steps: u32,
    pub compute: i64,
    pub transfer: i64,
    pub interval: i64,
    /// By step and rank.
    pub delay: fn(u32, u32) -> i64,
    /// Its poller doesn't run while it is in an operation.
    pub starved_rank: Option<u32>,
}

pub const USUAL: Training =
    Training { steps: 200, compute: 10 * MS, transfer: 50 * US, interval: 2 * MS, delay: |_, _| 0, starved_rank: None };

impl Training {
    pub fn capture(&self) -> Job {
        let mut ranks: Vec<_> = (0..4).map(|rank| PolledRank::new(rank, 4, self.interval)).collect();
        let mut now = 10 * MS;
        for step in 0..self.steps {
            let starts = [0, 1, 2, 3].map(|rank| now + self.compute + (self.delay)(step, rank));
            now = starts.iter().max().unwrap() + self.transfer;
            for (number, rank) in (0..).zip(&mut ranks) {
                rank.is_held_up = self.starved_rank == Some(number);
                rank.all_reduce(step, starts[number as usize], now);
            }
            // This keeps the steps from falling into the poller's rhythm.
            now += 37 * US;
        }
        let job = Job::new();
        for (number, rank) in ranks.iter().enumerate() {
            job.put(&format!("{number}.ccls"), &rank.bytes);
        }
        job
    }
}

#[test]
fn ranks_that_arrive_together_have_no_skew_no_latency_and_no_blame() {
    let report = USUAL.capture().report();
    report.assert_finds(&[]);
    assert_eq!(report.rows("collectives").len(), 200);
    for row in report.rows("collectives") {
        assert!(
            ["start_skew_us", "last_rank", "latency_us", "busbw_gbps"].iter().all(|key| row[key].is_null()),
            "{row}"
        );
        assert_eq!(row["error_us"], 2001.0);
    }
    assert!(report.rows("stragglers").is_empty());
    report.assert_says("summary", "200 of 200 operations are too short for polling to measure");
    report.assert_says("notes", "right to within 2.0 ms on average");
}

#[test]
fn a_delay_above_the_bound_is_blamed_and_never_overstated() {
    let report = Training { delay: |_, rank| i64::from(rank == 2) * 8 * MS, ..USUAL }.capture().report();
    report.assert_finds(&[("straggler", &[2])]);
    assert!(report.numbers("collectives", "start_skew_us").iter().all(|skew| (3990.0..=8000.0).contains(skew)));
}

#[test]
fn a_rank_whose_poller_is_held_up_is_not_blamed_with_the_late_one() {
    let delay = |_, rank| i64::from(rank == 2) * 80 * MS;
    Training { delay, starved_rank: Some(0), ..USUAL }.capture().report().assert_finds(&[("straggler", &[2])]);
    Training { transfer: 80 * MS, starved_rank: Some(0), ..USUAL }.capture().report().assert_finds(&[]);
}

#[test]
fn a_long_operation_has_its_latency_and_bandwidth_and_a_short_ones_outliers_give_none() {
    let report = Training { transfer: 100 * MS, ..USUAL }.capture().report();
    assert_near(report["performance"][0]["mean_us"].clone(), 100_000.0, 2001.0);
    assert_near(report["performance"][0]["algbw_gbps"].clone(), 0.0105, 0.0003);
    // Only some of these span two looks on all ranks.
    let report = Training { transfer: 3900 * US, ..USUAL }.capture().report();
    assert!(report.rows("collectives").iter().any(|row| row["latency_us"].is_number()));
    assert!(report["performance"][0]["mean_us"].is_null() && report["performance"][0]["busbw_gbps"].is_null());
}

#[test]
fn a_change_within_the_bounds_is_no_regression() {
    let exit_status = |before: i64, after: i64| {
        let [a, b] = [before, after].map(|transfer| Training { transfer, compute: 200 * MS, ..USUAL }.capture());
        run(cclscope(["diff"]).args([a.capture(), b.capture()])).code
    };
    assert_eq!([exit_status(7 * MS, 9 * MS), exit_status(7 * MS, 20 * MS)], [Some(0), Some(3)]);
}

#[test]
fn a_rank_that_has_turned_slow_is_named_however_long_the_job_was_healthy() {
    // After an hour, each of the last 15 steps of a second takes a tenth longer.
    let delay = |step, rank| i64::from(step >= 3600 && rank == 1) * 100 * MS;
    let job = Training { steps: 3615, compute: 1000 * MS, delay, ..USUAL }.capture();
    let report = job.report();
    report.assert_finds(&[("straggler", &[1])]);
    assert_eq!(report["findings"][0]["first_step"], 3600);
    let said = succeed(cclscope(["watch", "--once"]).arg(job.capture())).stdout;
    assert!(said.contains("held up by rank 1 "), "{said}");
}

#[test]
fn a_batch_of_an_unknown_kind_is_skipped_and_the_rest_of_its_chunk_is_kept() {
    let job = Job::new();
    let mut rank = PolledRank::new(0, 1, MS);
    let start = rank.bytes.len();
    rank.all_reduce(0, 10 * MS, 20 * MS);
    let mut chunk = rank.bytes.split_off(start);
    // The third kind of batch, with a kind of 99 and two bytes.
    chunk.splice(Header::SIZE..Header::SIZE, [2, 99, 2, 0xff, 0xff]);
    let size = (chunk.len() - Header::SIZE) as u32;
    chunk[8..12].copy_from_slice(&size.to_le_bytes());
    for (checked, place) in [(Header::SIZE..chunk.len(), 52..56), (0..56, 56..60)] {
        let checksum = crc32fast::hash(&chunk[checked]);
        chunk[place].copy_from_slice(&checksum.to_le_bytes());
    }
    job.put("0.ccls", [rank.bytes, chunk].concat());
    let timeline = job.timeline();
    timeline.assert_whole();
    assert_eq!(timeline.of("collective").len(), 1);
}

#[test]
fn watch_reads_only_the_newest_segments_of_an_old_job() {
    let job = USUAL.capture();
    let mut last_written = std::time::SystemTime::UNIX_EPOCH;
    // The oldest segment is the only one that tells of a fifth rank.
    let mut fifth = PolledRank::new(4, 5, MS);
    fifth.all_reduce(0, 10 * MS, 20 * MS);
    let nothing = ChunkWriter::new(0, HostNanos(0)).meta(&[]);
    for (segment, content) in [&fifth.bytes, &nothing, &nothing].into_iter().enumerate() {
        let name = format!("host.1.0.{segment:04}.ccls");
        job.put(&name, content);
        last_written += std::time::Duration::from_secs(3600);
        std::fs::File::open(job.capture().join(name)).unwrap().set_modified(last_written).unwrap();
    }
    let reads_the_oldest = |window| {
        succeed(cclscope(["watch", "--once", "--window", window]).arg(job.capture())).stdout.contains(": 5 ranks")
    };
    assert_eq!(["60", "7200"].map(reads_the_oldest), [false, true]);
}
