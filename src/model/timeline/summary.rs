//! What a replay found beside the spans, in sentences.

use super::Timeline;
use crate::model::Rank;
use crate::model::process::Process;
use crate::model::replay::Tally;
use cclscope_capture::{Detail, EventMask};
use std::collections::BTreeMap;

/// A GPU clock that may be off by more is worth a warning.
const NOTABLE_CLOCK_ERROR_NANOS: f64 = 1_000_000.0;

#[derive(Default)]
pub struct Summary {
    pub lost_events: u64,
    /// For each rank with a GPU: how far its times may be from its host's, in nanoseconds, if that is known.
    pub clock_errors: BTreeMap<Rank, Option<f64>>,
    /// How to read the timeline.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Timeline {
    pub(super) fn summarise(&self, tally: Tally) -> Summary {
        let mut warnings = self.warnings.clone();
        warnings.extend(self.process_warnings());
        warnings.extend(tally.damage.iter().cloned());
        let mut warn = |count: u64, text: &str| warnings.extend((count > 0).then(|| format!("{text}: {count}")));
        warn(tally.lost_events, "events that were lost, each marked where it happened");
        warn(tally.unknown_events, "events that were skipped, since reading them takes a newer cclscope");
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
            (tally.untimed > 0, format!("Calls with no GPU time, because of the settings or for a reason that a warning gives: {}.", tally.untimed)),
            (tally.polled.operations > 0, tally.polled.note()),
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
