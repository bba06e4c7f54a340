//! NPKit's dumps, from NCCL, MSCCL, RCCL and MSCCL++. Like a capture they are replayed, and never held as spans.

mod dump;
mod faults;
mod names;
mod rank;
mod record;
mod replay;

pub use dump::has_name_of_dump_file;

use super::compression::plain_name;
use super::format::{Candidate, Description, Format, Input, Options, Origin, Runs};
use crate::model::{
    CommIndex, CommInfo, Ending, Entry, Interval, Kind, LocalTime, Nanos, Op, Progress, Rank, RankInfo, Series, Shows,
    Sink, Summary,
};
use anyhow::Result;
use dump::{BufferId, Dump, RankDump};
use names::EventNames;
use rank::{RankCollective, RankReplay, WantedSpans};
use rayon::prelude::*;
use record::{RECORD_BYTES, Record};
use replay::TimeSync;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub const FORMAT: Format = Format { name: "an NPKit dump", recognises, open, runs: Runs::ByFile { place, origin } };

/// NPKit takes the host's time from a thread that spins, and counts an NVIDIA GPU's cycles at their nominal rate.
const CLOCK_ERROR_NANOS: Nanos = 20_000;
/// Between two checkpoints a sink gets so many records, which make about half a megabyte of JSON.
const RECORDS_PER_ROUND: usize = 1 << 13;
/// A smaller dump is written by one sink, so that its timeline is the same on every machine.
const LEAST_RECORDS_FOR_SEVERAL_SINKS: usize = 1 << 19;

fn recognises(file: &Candidate) -> Result<bool> {
    if !has_name_of_dump_file(file.path) {
        return Ok(false);
    }
    file.on_disk()?;
    Ok(true)
}

fn place(file: &Candidate) -> Option<String> {
    Some(plain_name(file.path).to_string_lossy().into_owned())
}

/// A buffer starts with the host's time, if it has one. Two runs' dumps count that in the same unit.
fn origin(path: &Path) -> Result<Origin> {
    let mut first = [0; RECORD_BYTES];
    File::open(path)?.read_exact(&mut first)?;
    let record = Record::new(&first);
    let time = record.has_time_since_1970().then_some(LocalTime(record.ticks as i64));
    Ok(Origin { time: time.map(|time| Interval::new(time, time)), ..Origin::default() })
}

fn open(files: Vec<PathBuf>, options: &Options, _: &[&Description]) -> Result<Box<dyn Input>> {
    let dump = Dump::open(&files, options.npkit_header.as_deref())?;
    let is_large = dump.ranks.values().map(RankDump::record_count).sum::<usize>() >= LEAST_RECORDS_FOR_SEVERAL_SINKS;
    let description = Description {
        shows: Shows { every_operation: true, waits_for_device: true, operation_spans: true, ..Shows::LEAST },
        most_ordered_sinks: if is_large { dump.ranks.len().min(rayon::current_num_threads()) } else { 1 },
        ..Description::default()
    };
    Ok(Box::new(NpkitInput { dump, description }))
}

struct NpkitInput {
    dump: Dump,
    description: Description,
}

impl Input for NpkitInput {
    fn describe(&self) -> &Description {
        &self.description
    }

    fn stream(&self, sinks: &mut [&mut dyn Sink], _progress: Progress) -> Result<Summary> {
        let comm = self.announce(&mut *sinks[0]);
        let mut replays = self.replays();
        if WantedSpans::by(&*sinks[0]) == WantedSpans::None {
            replays.par_iter_mut().for_each(|replay| replay.advance(usize::MAX, None));
        } else {
            // On a thread of the pool, a round starts without waking another thread first.
            rayon::scope(|_| replay_in_rounds(&mut replays, sinks))?;
        }
        // Times that are guessed for one rank can't be compared with any other's.
        let mut collectives = replays.iter().flat_map(|replay| &replay.replayed.collectives.all);
        let is_placed = collectives.all(|found| found.is_placed) && self.dump.ranks.values().all(|rank| rank.has_rates);
        let mut numbers = SharedNumbers::default();
        for replay in &replays {
            for found in &replay.replayed.collectives.all {
                let entry = self.entry(replay.rank, comm, found);
                sinks[0].operation(if is_placed { entry } else { self.unplaced(entry, found, &mut numbers) });
            }
        }
        Ok(self.summary(&replays))
    }
}

impl NpkitInput {
    /// A dump doesn't tell its communicators apart, so one stands for all. It has every rank up to the highest.
    fn comm_size(&self) -> u32 {
        self.dump.ranks.keys().next_back().map_or(0, |last| last.0.saturating_add(1))
    }

    fn announce(&self, sink: &mut dyn Sink) -> CommIndex {
        for &rank in self.dump.ranks.keys() {
            let clock = Some(format!("rank {rank}"));
            sink.rank(rank, RankInfo { clock, gpu_error: CLOCK_ERROR_NANOS, ..RankInfo::default() });
        }
        sink.comm(CommInfo {
            name: "unknown".to_owned(),
            size: Some(self.comm_size()),
            members: self.dump.ranks.keys().copied().collect(),
            is_mixed: true,
            ..CommInfo::default()
        })
    }

    fn replays(&self) -> Vec<RankReplay<'_>> {
        let Dump { ranks, names, .. } = &self.dump;
        let of_any_rank = ranks.values().find_map(|dump| first_sync(dump, names));
        let otherwise = TimeSync { gpu_ticks: None, ..of_any_rank.unwrap_or_default() };
        let mut replays = Vec::new();
        for (&rank, dump) in ranks {
            replays.push(RankReplay::new(rank, dump, names, first_sync(dump, names).unwrap_or(otherwise)));
        }
        replays
    }

    fn entry(&self, rank: Rank, comm: CommIndex, found: &RankCollective) -> Entry<LocalTime> {
        let op = found.collective.op;
        let shares = if op.counts_per_rank() { self.comm_size() } else { 1 };
        let kind = Kind {
            series: Series { comm, ..Series::default() },
            op,
            bytes: Some(u64::from(found.bytes) * u64::from(shares)),
            algorithm: Some(found.collective.algorithm),
            ..Kind::default()
        };
        let ending = if found.is_cut { Ending::Unsure } else { Ending::Known };
        Entry { gpu: Some(found.interval), ending, ..Entry::new(rank, None, kind) }
    }

    /// The same entry without a start: it is matched by its number, and keeps the duration that is known.
    fn unplaced(
        &self,
        entry: Entry<LocalTime>,
        found: &RankCollective,
        numbers: &mut SharedNumbers,
    ) -> Entry<LocalTime> {
        let duration = if found.is_placed { found.interval.nanos() } else { found.longest_channel };
        let has_rates = self.dump.ranks[&entry.rank].has_rates;
        let kind = Kind { duration: has_rates.then_some(duration), ..Kind::clone(&entry.kind) };
        Entry { ending: entry.ending, ..Entry::new(entry.rank, Some(numbers.of(found)), kind) }
    }

    fn summary(&self, replays: &[RankReplay]) -> Summary {
        let start = replays.iter().filter_map(|replay| replay.replayed.first_start).min();
        let mut warnings = self.dump.warnings.clone();
        for warning in faults::warnings(&Vec::from_iter(replays.iter().flat_map(|replay| &replay.replayed.buffers))) {
            warnings.add(warning);
        }
        if start.is_none() {
            warnings.add("the NPKit dump is empty: the library was built with none of the events that the job has");
        }
        Summary { start, warnings: warnings.into_vec(), ..Summary::default() }
    }
}

/// Gives the nth collective of a kind and size the same number on every rank.
#[derive(Default)]
struct SharedNumbers(FxHashMap<(Op, u32, usize), u64>);

impl SharedNumbers {
    fn of(&mut self, found: &RankCollective) -> u64 {
        let next = self.0.len() as u64;
        *self.0.entry((found.collective.op, found.bytes, found.ordinal)).or_insert(next)
    }
}

/// A rank's first time sync, or else its first time on the host.
fn first_sync(dump: &RankDump, names: &EventNames) -> Option<TimeSync> {
    dump.buffers.iter().find_map(|(id, file)| {
        let mut records = file.records().iter().map(Record::new);
        let first = records.next()?;
        let host = LocalTime(dump.cpu_tick.times(first.ticks));
        match id {
            BufferId::Cpu { .. } => Some(TimeSync { host, gpu_ticks: None }),
            BufferId::Gpu { .. } if Some(first.id) == names.sync_cpu => {
                Some(TimeSync { host, gpu_ticks: Some(records.next()?.ticks) })
            }
            BufferId::Gpu { .. } => None,
        }
    })
}

/// A sink with the rank that it is being given.
struct Worker<'a, 'dump, 'sink> {
    sink: &'a mut (dyn Sink + 'sink),
    replay: Option<&'a mut RankReplay<'dump>>,
}

/// In each round the sinks work side by side, each on its own rank. Then they take their checkpoints in turn.
fn replay_in_rounds(replays: &mut [RankReplay], sinks: &mut [&mut dyn Sink]) -> io::Result<()> {
    let mut waiting = replays.iter_mut();
    let mut workers = Vec::from_iter(sinks.iter_mut().map(|sink| Worker { sink: &mut **sink, replay: waiting.next() }));
    while workers.iter().any(|worker| worker.replay.is_some()) {
        workers.par_iter_mut().for_each(|Worker { sink, replay }| {
            if let Some(replay) = replay {
                replay.advance(RECORDS_PER_ROUND, Some(&mut **sink));
            }
        });
        for worker in &mut workers {
            worker.sink.checkpoint()?;
            if worker.replay.as_ref().is_some_and(|replay| replay.is_done()) {
                worker.replay = waiting.next();
            }
        }
    }
    Ok(())
}
