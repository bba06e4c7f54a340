//! One attempt of a job, ready to be replayed.

use super::attempt::attempts;
use super::numbering::{Numbering, Survey};
use super::process::{Process, infer_sizes};
use super::ranks::Ranks;
use super::replay::{Output, Replay, Tally};
use super::{Peer, RankInfo, Sink, Time};
use anyhow::{Result, ensure};
use cclscope_capture::read::{Chunk, Stream};
use cclscope_capture::{CommId, CommRank, Detail, EventMask};
use rayon::prelude::*;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};
use std::ops::Range;

/// A GPU clock that may be off by more is worth a warning.
const NOTABLE_CLOCK_ERROR_NANOS: f64 = 1_000_000.0;

/// So much is replayed on each side of a window, for the spans that reach into it and for clocks that are apart.
const MARGIN_NANOS: i64 = 1_000_000_000;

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

/// What a replay found beside the spans.
#[derive(Default)]
pub struct Summary {
    pub lost_events: u64,
    /// For each rank with a GPU: how far its times may be from its host's, in nanoseconds, if that is known.
    pub clock_errors: BTreeMap<super::Rank, Option<f64>>,
    /// How to read the timeline.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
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
            let end = process.steps.get(last + 1).map_or(process.last_alive(), |next| next.0);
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
        self.pass(&Numbering::default(), whole, &mut survey, progress).map(|_| survey.finish())
    }

    fn chosen_chunks(&self) -> impl Iterator<Item = (usize, &[Chunk])> {
        (0..self.processes.len()).filter_map(|index| Some((index, self.chunks(index)?)))
    }

    pub fn replay(&self, sink: &mut dyn Sink, progress: Progress) -> std::io::Result<Summary> {
        Ok(self.summarise(self.pass(&self.numbering(progress)?, self.chosen_chunks(), sink, progress)?))
    }

    /// Each process into a sink of its own, side by side. `absorb` gets the sinks in order, a few at a time.
    pub fn replay_apart<S: Sink + Send>(
        &self,
        new: impl Fn() -> S + Sync,
        mut absorb: impl FnMut(S),
        progress: Progress,
    ) -> std::io::Result<Summary> {
        let (numbering, mut tally) = (self.numbering(progress)?, Tally::default());
        let replay = |&(index, chunks): &(usize, &[Chunk])| {
            let mut sink = new();
            let tally = self.pass(&numbering, [(index, chunks)].into_iter(), &mut sink, progress)?;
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

    /// Takes the processes' chunks in order of time, so that a sink need keep little to match ranks up.
    fn pass<'a>(
        &'a self,
        numbering: &Numbering,
        chunks: impl Iterator<Item = (usize, &'a [Chunk])>,
        sink: &mut dyn Sink,
        progress: Progress,
    ) -> std::io::Result<Tally> {
        let replay = |(index, chunks)| {
            Replay::new(index, &self.processes, &self.ranks, numbering, self.offset(&self.processes[index]), chunks)
        };
        let mut replays = Vec::from_iter(chunks.map(replay));
        let mut output = Output::new(sink);
        let next = |index: usize, replay: &Replay| replay.next_time().map(|time| Reverse((time, index)));
        let mut queue: BinaryHeap<_> =
            replays.iter().enumerate().filter_map(|(index, replay)| next(index, replay)).collect();
        while let Some(Reverse((_, index))) = queue.pop() {
            progress(replays[index].step(&mut output));
            output.sink.checkpoint()?;
            queue.extend(next(index, &replays[index]));
        }
        replays.into_iter().for_each(|replay| replay.finish(&mut output));
        Ok(output.tally)
    }

    fn summarise(&self, tally: Tally) -> Summary {
        let mut warnings = self.warnings.clone();
        warnings.extend(self.process_warnings());
        warnings.extend(tally.damage.iter().cloned());
        let mut warn = |count: u64, text: &str| warnings.extend((count > 0).then(|| format!("{text}: {count}")));
        warn(tally.lost_events, "events that were lost, each marked where it happened");
        warn(tally.unfinished, "spans that were still open when the capture ended, drawn up to there and marked");
        warn(tally.never_started, "operations that were launched and have no record from the GPU");
        warn(
            tally.wrong_channel_times,
            "channels left out, since the library gave them a time of zero or another launch's",
        );
        warn(
            tally.strange_proxy_operations,
            "proxy operations left out, since the process that they ran for is not in the capture",
        );
        let without = |reason| tally.details.get(&reason).copied().unwrap_or(0);
        warn(
            without(Detail::TooLarge),
            "operations too large for their primitives to be recorded (raise CCLSCOPE_DETAIL_MB)",
        );
        if tally.spans == 0
            && self.chosen.iter().zip(&self.processes).all(|(chosen, process)| *chosen == Some(0..process.chunks.len()))
        {
            warnings.push(format!("the capture is empty: {}", self.why_empty()));
        }
        for (rank, error) in &tally.clock_errors {
            match error {
                None => warnings.push(format!("rank {}: its GPU's clock was never sampled, so its spans may be 25 ms late or more", rank.0)),
                Some(nanos) if *nanos > NOTABLE_CLOCK_ERROR_NANOS => warnings.push(format!(
                    "rank {}: its GPU's spans may be {:.1} ms off, since its clock was seldom sampled (see CCLSCOPE_CLOCK_MS)",
                    rank.0,
                    nanos / 1e6
                )),
                Some(_) => {}
            }
        }
        let notes = self.notes(&tally);
        Summary { lost_events: tally.lost_events, clock_errors: tally.clock_errors, notes, warnings }
    }

    fn why_empty(&self) -> String {
        if self.processes.iter().any(|process| process.was_paused) {
            return "nothing happened while it was recording (see CCLSCOPE_DELAY, CCLSCOPE_DURATION and `cclscope start`)".to_owned();
        }
        let events =
            self.processes.iter().fold(EventMask::default(), |all, process| all.with(process.info.events.0.into()));
        let chosen = if events.0 == 0 { "none".to_owned() } else { events.names().join(",") };
        format!(
            "CCLSCOPE_EVENTS was {chosen}, and no such event happened (net needs ranks on several hosts and probes or the \
             profiler plugin, primitive and phase need a library with probes, and user needs probes of your own)"
        )
    }

    /// Each once, however many processes it concerns.
    pub fn process_warnings(&self) -> Vec<String> {
        let mut concerned: BTreeMap<&str, Vec<&Process>> = BTreeMap::new();
        for process in &self.processes {
            let capped = process.capped.then_some("the oldest events were deleted to keep to CCLSCOPE_MAX_MB");
            let running =
                (!process.exited).then_some("no normal exit: it was killed, called _exit, or is still running");
            for text in process.warnings.iter().map(String::as_str).chain(capped).chain(running) {
                concerned.entry(text).or_default().push(process);
            }
        }
        let sentence = |(text, processes): (&str, Vec<&Process>)| match processes.len() {
            1 => format!("{}: {text}", processes[0].label()),
            count => format!("{} and {} more: {text}", processes[0].label(), count - 1),
        };
        concerned.into_iter().map(sentence).collect()
    }

    fn notes(&self, tally: &Tally) -> Vec<String> {
        let mut notes = Vec::new();
        let is_host = |process: &Process, device| {
            process.devices.get(&device).is_some_and(|device| device.backend == cclscope_capture::Backend::Host)
        };
        if self.processes.iter().any(|process| process.rings.values().any(|rings| is_host(process, rings.device))) {
            notes.push(
                "Kernels ran on the host back end: their blocks were CPU threads, and their times are not a GPU's."
                    .to_owned(),
            );
        }
        if !self.ranks.from_launcher {
            notes.push("No launcher gave each GPU a rank, so ranks are those of the largest communicator.".to_owned());
        }
        let any = |holds: fn(&Process) -> bool| self.processes.iter().any(holds);
        let sample = self.processes.iter().map(|process| process.info.sample).max().unwrap_or(1);
        let further = [
            (any(|process| process.was_paused), "The recording was paused for a part of the job.".to_owned()),
            (sample > 1, format!("One operation in {sample} has more than its call recorded.")),
            (tally.untimed > 0, format!("Calls with no GPU time, being outside the windows or left out by the settings: {}.", tally.untimed)),
            (tally.bypassed > 0, format!("Operations that bypassed the profiler plugin, and so have no algorithm or channels: {}.", tally.bypassed)),
            (
                any(|process| !process.captured.is_empty()),
                "A graph keeps what it was captured with: if it was being timed then, so is every replay, and otherwise none.".to_owned(),
            ),
            (
                any(|process| !process.inferred_sizes.is_empty()),
                "The library didn't tell its communicators' sizes, so they are taken from the ranks in the capture.".to_owned(),
            ),
        ];
        notes.extend(further.into_iter().filter_map(|(holds, note)| holds.then_some(note)));
        let reasons = [
            (Detail::NotChosen, "between bursts or left out by the settings"),
            (Detail::NoRoom, "with the rings still full"),
            (Detail::NoProbes, "whose algorithm has no probes"),
        ];
        let counted =
            reasons.into_iter().filter_map(|(reason, words)| Some(format!("{} {words}", tally.details.get(&reason)?)));
        let counted: Vec<String> = counted.collect();
        if !counted.is_empty() {
            notes.push(format!("Operations shown without their primitives: {}.", counted.join(", ")));
        }
        notes
    }
}
