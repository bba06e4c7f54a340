//! One attempt of a job, ready to be replayed.

mod summary;

pub use summary::Summary;

use super::attempt::attempts;
use super::numbering::{Numbering, Survey};
use super::process::{Process, infer_sizes};
use super::ranks::Ranks;
use super::replay::{Pass, Replay, Tally};
use super::{Peer, RankInfo, Sink, Time};
use anyhow::{Result, ensure};
use cclscope_capture::read::{Chunk, Stream};
use cclscope_capture::{CommId, CommRank};
use rayon::prelude::*;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

/// So much is replayed on each side of a window, for the spans that reach into it and for clocks that are apart.
const MARGIN_NANOS: i64 = 1_000_000_000;

/// Between two checkpoints each sink gets about so many bytes, and runs ahead of the others by so long at most.
const ROUND_BYTES: u64 = 64 << 10;
const ROUND_NANOS: i64 = 100_000_000;
/// Beyond these, the one thread that writes can't keep up.
const MOST_SINKS: usize = 8;

/// It is told how many more bytes were read.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

pub struct Timeline {
    processes: Vec<Process>,
    ranks: Ranks,
    /// By host and clock, from its time to the timeline's. A host's processes share one, so that a step of the wall
    /// clock can't part them.
    offsets: HashMap<(String, String), i64>,
    /// For each process, the chunks to replay. None: nothing of it.
    chosen: Vec<Option<Range<usize>>>,
    warnings: Vec<String>,
}

/// A collective library that the job used.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Library {
    pub name: String,
    /// Or nothing.
    pub path: String,
    /// What recorded it, in words.
    pub through: String,
}

impl Timeline {
    /// Attempts count from 1, oldest first. The default is the newest.
    pub fn new(streams: Vec<Stream>, attempt: Option<usize>, mut warnings: Vec<String>) -> Result<Timeline> {
        let processes =
            streams.into_iter().filter_map(|stream| Process::new(stream).map_err(|why| warnings.push(why)).ok());
        let mut attempts = attempts(processes.collect());
        let count = attempts.len();
        ensure!(count > 0, "nothing can be read: {}", warnings.join("; "));
        let chosen = attempt.unwrap_or(count);
        ensure!((1..=count).contains(&chosen), "there is no attempt {chosen}: the input has {count}");
        if count > 1 && attempt.is_none() {
            warnings.push(format!("the input has {count} attempts, and this is the newest: choose another with --attempt (1 is the oldest)"));
        }
        let mut processes = attempts.swap_remove(chosen - 1).processes;
        infer_sizes(&mut processes);
        let mut offsets = HashMap::new();
        for Process { info, .. } in &processes {
            let own = info.started_wall.wrapping_sub(processes[0].info.started_wall).wrapping_sub(info.started.0);
            offsets.entry((info.host.clone(), info.clock.clone())).or_insert(own);
        }
        let chosen = processes.iter().map(|process| Some(0..process.chunks.len())).collect();
        Ok(Timeline { ranks: Ranks::new(&processes), offsets, processes, chosen, warnings })
    }

    /// From the start of the first of these steps, on any rank, to the end of the last.
    pub fn steps(&self, is_chosen: impl Fn(u64) -> bool) -> Option<(i64, i64)> {
        let of_process = |process: &Process| {
            let (first, last) = (
                process.steps.iter().find(|step| is_chosen(step.1))?,
                process.steps.iter().rposition(|step| is_chosen(step.1))?,
            );
            let end = process.steps.get(last + 1).map_or(process.last_alive(), |&(marked, _)| {
                process.steps_on_stream.get(&marked).map_or(marked, |&(_, not_after)| not_after)
            });
            Some((Time::of_host(first.0, self.offset(process)).0, Time::of_host(end, self.offset(process)).0))
        };
        self.processes.iter().filter_map(of_process).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
    }

    /// When any process last recorded anything.
    pub fn last_event(&self) -> i64 {
        let last = |process: &Process| {
            process
                .chunks
                .iter()
                .rfind(|chunk| chunk.header.events > 0)
                .map(|chunk| Time::of_host(chunk.header.to, self.offset(process)).0)
        };
        self.processes.iter().filter_map(last).max().unwrap_or(0)
    }

    /// Leaves out the processes and the chunks that have nothing of these ranks and this time.
    pub fn narrow(&mut self, has_rank: impl Fn(u32) -> bool, (from, to): (i64, i64)) {
        for (index, process) in self.processes.iter().enumerate() {
            let offset = self.offset(process);
            let before =
                |time: i64| process.chunks.partition_point(|chunk| Time::of_host(chunk.header.to, offset).0 < time);
            // An idle process's last chunk says that it lives.
            let first = before(from.saturating_sub(MARGIN_NANOS)).min(process.chunks.len().saturating_sub(1));
            let last = (before(to.saturating_add(MARGIN_NANOS)) + 1).clamp(first, process.chunks.len());
            self.chosen[index] = self.ranks.all_of(index).any(|rank| has_rank(rank.0)).then_some(first..last);
        }
    }

    fn chunks(&self, index: usize) -> Option<&[Chunk]> {
        self.chosen[index].clone().map(|range| &self.processes[index].chunks[range])
    }

    pub fn has_process(&self, pid: u32) -> bool {
        self.processes.iter().any(|process| process.info.pid == pid)
    }

    /// Equal for two readings of one host's part of one attempt.
    pub fn label(&self) -> String {
        format!("{}.{}", self.processes[0].info.host, self.processes[0].info.started_wall)
    }

    fn offset(&self, process: &Process) -> i64 {
        self.offsets[&(process.info.host.clone(), process.info.clock.clone())]
    }

    /// Once for each of its ranks.
    pub fn comms(&self) -> impl Iterator<Item = &cclscope_capture::Comm> {
        self.processes.iter().flat_map(|process| process.comms.values())
    }

    /// With what the job has said that they are for.
    pub fn roles(&self) -> impl Iterator<Item = (CommId, &str)> {
        self.processes
            .iter()
            .flat_map(|process| process.comms.values().filter_map(|comm| Some((comm.id, process.role(comm.handle)?))))
    }

    /// As lanes call it.
    pub fn comm_name(&self, comm: CommId) -> String {
        self.ranks.comm_name(comm)
    }

    pub fn peer(&self, comm: CommId, rank: CommRank) -> Peer {
        self.ranks.peer(comm, rank)
    }

    pub fn ranks(&self) -> Vec<RankInfo> {
        self.ranks.describe(&self.processes, |process, host| Time::of_host(host, self.offset(process)))
    }

    pub fn libraries(&self) -> BTreeSet<Library> {
        let describe = |comm: &cclscope_capture::Comm| {
            let through = match (comm.interposed, comm.plugin) {
                (false, None) if comm.library.starts_with("torch") => "the Python hooks".to_owned(),
                (false, None) => "its probes".to_owned(),
                (true, None) => "the interposers".to_owned(),
                (false, Some(version)) => format!("the profiler plugin (v{version})"),
                (true, Some(version)) => format!("the interposers and the profiler plugin (v{version})"),
            };
            Library { name: comm.library.clone(), path: comm.path.clone(), through }
        };
        self.comms().map(describe).collect()
    }

    /// In the chunks to replay, as their headers count them.
    pub fn events(&self) -> u64 {
        (0..self.processes.len())
            .filter_map(|index| self.chunks(index))
            .flatten()
            .fold(0, |sum, chunk| sum.saturating_add(chunk.header.events))
    }

    /// What the job's processes told the user themselves.
    pub fn runtime_warnings(&self) -> BTreeSet<&str> {
        self.processes.iter().flat_map(|process| &process.warnings).map(String::as_str).collect()
    }

    /// Time 0, in nanoseconds since 1970.
    pub fn origin(&self) -> i64 {
        self.processes[0].info.started_wall.clamp(0, 1 << 62)
    }

    fn survey(&self) -> Option<Survey> {
        Survey::new(
            self.processes.iter().flat_map(|process| process.graph_calls().filter_map(|call| process.operation(call))),
        )
    }

    /// The bytes that a replay reads. A capture with graphs is first read whole, to number their replays.
    pub fn size(&self) -> u64 {
        let size = |chunks: &[Chunk]| chunks.iter().map(|chunk| u64::from(chunk.header.payload_size)).sum::<u64>();
        let whole = self.survey().map_or(0, |_| self.processes.iter().map(|process| size(&process.chunks)).sum());
        whole + (0..self.processes.len()).filter_map(|index| self.chunks(index)).map(size).sum::<u64>()
    }

    fn numbering(&self, progress: Progress) -> std::io::Result<Numbering> {
        let Some(mut survey) = self.survey() else { return Ok(Numbering::default()) };
        let whole = self.processes.iter().map(|process| &process.chunks[..]).enumerate();
        self.start(&Numbering::default(), whole, &mut survey).run(progress)?;
        Ok(survey.finish())
    }

    fn chosen_chunks(&self) -> impl Iterator<Item = (usize, &[Chunk])> {
        (0..self.processes.len()).filter_map(|index| Some((index, self.chunks(index)?)))
    }

    pub fn replay(&self, sink: &mut dyn Sink, progress: Progress) -> std::io::Result<Summary> {
        Ok(self.summarise(self.start(&self.numbering(progress)?, self.chosen_chunks(), sink).run(progress)?))
    }

    /// Each process into a sink of its own, side by side. `absorb` gets the sinks in order, a few at a time.
    pub fn replay_apart<S: Sink>(
        &self,
        new: impl Fn() -> S + Sync,
        mut absorb: impl FnMut(S),
        progress: Progress,
    ) -> std::io::Result<Summary> {
        let (numbering, mut tally) = (self.numbering(progress)?, Tally::default());
        let replay = |&(index, chunks): &(usize, &[Chunk])| {
            let mut sink = new();
            let tally = self.start(&numbering, [(index, chunks)], &mut sink).run(progress)?;
            chunks.chunk_by(Chunk::is_in_file_of).for_each(|same| same[0].release_file());
            Ok((sink, tally))
        };
        for batch in Vec::from_iter(self.chosen_chunks()).chunks(8 * rayon::current_num_threads()) {
            for (sink, own) in batch.par_iter().map(replay).collect::<std::io::Result<Vec<_>>>()? {
                absorb(sink);
                tally.absorb(own);
            }
        }
        Ok(self.summarise(tally))
    }

    /// How many sinks `replay_together` can keep busy. A rank's lanes must all go to one.
    pub fn most_sinks(&self) -> usize {
        let has_own_rank = |(index, _)| self.ranks.all_of(index).nth(1).is_none();
        let is_worth_it = self.size() >= 8 * ROUND_BYTES && self.chosen_chunks().all(has_own_rank);
        if is_worth_it { rayon::current_num_threads().min(self.chosen_chunks().count()).min(MOST_SINKS) } else { 1 }
    }

    /// The ranks are dealt out to the sinks, which go through the time side by side. Their checkpoints take turns.
    pub fn replay_together<S: Sink>(&self, sinks: &mut [S], progress: Progress) -> std::io::Result<Summary> {
        let (numbering, count) = (self.numbering(progress)?, sinks.len());
        let ranks = BTreeSet::from_iter(self.chosen_chunks().map(|(index, _)| self.ranks.of_process(index)));
        let shares = HashMap::<_, _>::from_iter(ranks.into_iter().zip((0..count).cycle()));
        let own = |share| {
            self.chosen_chunks()
                .filter(|(index, _)| shares[&self.ranks.of_process(*index)] == share)
                .collect::<Vec<_>>()
        };
        let mut passes =
            Vec::from_iter(sinks.iter_mut().enumerate().map(|(share, sink)| self.start(&numbering, own(share), sink)));
        // On one of the pool's threads, which saves two hand-overs in each round.
        rayon::scope(|_| -> std::io::Result<()> {
            while let Some(earliest) = passes.iter().filter_map(Pass::next_time).min() {
                let until = Time(earliest.0 + ROUND_NANOS);
                progress(passes.par_iter_mut().map(|pass| pass.advance(until, ROUND_BYTES)).sum());
                passes.iter_mut().try_for_each(Pass::checkpoint)?;
            }
            Ok(())
        })?;
        let mut tally = Tally::default();
        passes.into_iter().try_for_each(|pass| pass.finish().map(|own| tally.absorb(own)))?;
        Ok(self.summarise(tally))
    }

    fn start<'a>(
        &'a self,
        numbering: &'a Numbering,
        chunks: impl IntoIterator<Item = (usize, &'a [Chunk])>,
        sink: &'a mut dyn Sink,
    ) -> Pass<'a> {
        let replay = |(index, chunks)| {
            Replay::new(index, &self.processes, &self.ranks, numbering, self.offset(&self.processes[index]), chunks)
        };
        Pass::new(chunks.into_iter().map(replay).collect(), sink)
    }
}
