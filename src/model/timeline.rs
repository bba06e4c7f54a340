//! One attempt of a job, ready to be replayed.

use super::attempt::attempts;
use super::numbering::{Numbering, Survey};
use super::process::Process;
use super::ranks::Ranks;
use super::replay::{Output, Replay, Tally};
use super::{RankInfo, Sink};
use anyhow::{Result, ensure};
use cclscope_capture::read::Stream;
use cclscope_capture::{Detail, EventMask};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};

/// A GPU clock that may be off by more is worth a warning.
const NOTABLE_CLOCK_ERROR_NANOS: f64 = 1_000_000.0;

pub struct Timeline {
    processes: Vec<Process>,
    ranks: Ranks,
    warnings: Vec<String>,
}

/// What a replay found beside the spans.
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
        let processes = attempts.swap_remove(chosen - 1).processes;
        Ok(Timeline { ranks: Ranks::new(&processes), processes, warnings })
    }

    pub fn ranks(&self) -> Vec<RankInfo> {
        self.ranks.describe(&self.processes)
    }

    /// Time 0, in nanoseconds since 1970.
    pub fn origin(&self) -> i64 {
        self.processes[0].info.started_wall
    }

    fn survey(&self) -> Option<Survey> {
        Survey::new(
            self.processes
                .iter()
                .flat_map(|process| process.graph_works.values().filter_map(|work| process.operation(&work.call))),
        )
    }

    /// The bytes that a replay reads. A capture with graphs is read twice.
    pub fn size(&self) -> u64 {
        let chunks = self.processes.iter().flat_map(|process| &process.chunks);
        chunks.map(|chunk| u64::from(chunk.header.payload_size)).sum::<u64>() << u8::from(self.survey().is_some())
    }

    pub fn replay(&self, sink: &mut dyn Sink, mut progress: impl FnMut(u64)) -> std::io::Result<Summary> {
        let mut numbering = Numbering::default();
        if let Some(mut survey) = self.survey() {
            self.pass(&numbering, &mut survey, &mut progress)?;
            numbering = survey.finish();
        }
        Ok(self.summarise(self.pass(&numbering, sink, &mut progress)?))
    }

    /// Takes the processes' chunks in order of time, so that a sink need keep little to match ranks up.
    fn pass(
        &self,
        numbering: &Numbering,
        sink: &mut dyn Sink,
        progress: &mut dyn FnMut(u64),
    ) -> std::io::Result<Tally> {
        // A host's processes share one offset, so that a step of the wall clock can't part them.
        let mut offsets = HashMap::new();
        let mut replays: Vec<Replay> = Vec::new();
        for (index, process) in self.processes.iter().enumerate() {
            let own = process.info.started_wall.wrapping_sub(self.origin()).wrapping_sub(process.info.started.0);
            let offset = *offsets.entry((&process.info.host, &process.info.clock)).or_insert(own);
            replays.push(Replay::new(index, process, &self.ranks, numbering, offset));
        }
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
        let without = |reason| tally.details.get(&reason).copied().unwrap_or(0);
        warn(
            without(Detail::TooLarge),
            "operations too large for their primitives to be recorded (raise CCLSCOPE_DETAIL_MB)",
        );
        if tally.spans == 0 {
            let events =
                self.processes.iter().fold(EventMask::default(), |all, process| all.with(process.info.events.0.into()));
            let chosen = if events.0 == 0 { "none".to_owned() } else { events.names().join(",") };
            warnings.push(format!(
                "the capture is empty: CCLSCOPE_EVENTS was {chosen}, and no such event happened (net needs ranks on several \
                 hosts, user needs probes of your own, and the others need a call of an instrumented library)"
            ));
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

    /// Each once, however many processes it concerns.
    fn process_warnings(&self) -> Vec<String> {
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
        let hosts: BTreeSet<&str> = self.processes.iter().map(|process| process.info.host.as_str()).collect();
        let mut notes = vec![match hosts.len() {
            1 => "Hosts are placed by their wall clocks. Here there is one, so all ranks share a clock.".to_owned(),
            count => format!(
                "The {count} hosts are placed by their wall clocks, so times on different hosts are as far apart as those."
            ),
        }];
        if self
            .processes
            .iter()
            .flat_map(|process| process.devices.values())
            .any(|device| device.backend == cclscope_capture::Backend::Host)
        {
            notes.push(
                "Kernels ran on the host back end: their blocks were CPU threads, and their times are not a GPU's."
                    .to_owned(),
            );
        }
        if !self.ranks.from_launcher {
            notes.push("No launcher gave each GPU a rank, so ranks are those of the largest communicator.".to_owned());
        }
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
