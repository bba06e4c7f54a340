//! What a replay found beside the spans, in sentences.

use super::process::Process;
use super::recording::Recording;
use super::replay::Tally;
use crate::model::{Rank, Summary};
use cclscope_capture::{Backend, Detail, EventMask};
use std::collections::BTreeMap;

/// A GPU clock that may be off by more is worth a warning.
const NOTABLE_CLOCK_ERROR_NANOS: f64 = 1_000_000.0;

pub fn summarise(recording: &Recording, tally: Tally) -> Summary {
    let mut warnings = recording.warnings.clone();
    warnings.extend(process_warnings(&recording.processes));
    warnings.extend(tally.damage.iter().cloned());
    warnings.extend(count_warnings(&tally));
    if tally.spans == 0 && recording.is_all_chosen() {
        warnings.push(format!("the capture is empty: {}", why_empty(&recording.processes)));
    }
    warnings.extend(tally.clock_errors.iter().filter_map(|(&rank, &error)| clock_warning(rank, error)));
    Summary {
        start: Some(recording.origin),
        lost_events: tally.lost_events,
        silent_ranks: recording.ranks.silent(&recording.processes),
        notes: notes(recording, &tally),
        gpu_clock_errors: tally.clock_errors,
        warnings,
    }
}

/// Each warning once, however many processes it concerns.
pub fn process_warnings(processes: &[Process]) -> Vec<String> {
    let mut concerned: BTreeMap<&str, Vec<&Process>> = BTreeMap::new();
    for process in processes {
        let capped = process.capped.then_some("the oldest events were deleted to keep to CCLSCOPE_MAX_MB");
        let running = (!process.exited).then_some("no normal exit: it was killed, called _exit, or is still running");
        for text in process.warnings.iter().map(String::as_str).chain(capped).chain(running) {
            concerned.entry(text).or_default().push(process);
        }
    }
    let mut warnings = Vec::new();
    for (text, processes) in concerned {
        warnings.push(match processes.len() {
            1 => format!("{}: {text}", processes[0].label()),
            count => format!("{} and {} more: {text}", processes[0].label(), count - 1),
        });
    }
    warnings
}

fn count_warnings(tally: &Tally) -> impl Iterator<Item = String> {
    let too_large = tally.details.get(&Detail::TooLarge).copied().unwrap_or(0);
    let counts = [
        (tally.lost_events, "events that were lost, each marked where it happened"),
        (tally.unknown_events, "events that were skipped, since reading them takes a newer cclscope"),
        (tally.unfinished, "spans that were still open when the capture ended, drawn up to there and marked"),
        (tally.never_started, "operations that were launched and have no record from the GPU"),
        (
            tally.wrong_channel_times,
            "channels left out, since the library gave them a time of zero or another launch's",
        ),
        (
            tally.strange_proxy_operations,
            "proxy operations left out, since the process that they ran for is not in the capture",
        ),
        (too_large, "operations too large for their primitives to be recorded (raise CCLSCOPE_DETAIL_MB)"),
    ];
    counts.into_iter().filter(|&(count, _)| count > 0).map(|(count, text)| format!("{text}: {count}"))
}

fn clock_warning(rank: Rank, error: Option<f64>) -> Option<String> {
    match error {
        None => Some(format!("rank {rank}: its GPU's clock was never sampled, so its spans may be 25 ms late or more")),
        Some(nanos) if nanos > NOTABLE_CLOCK_ERROR_NANOS => Some(format!(
            "rank {rank}: its GPU's spans may be {:.1} ms off, since its clock was seldom sampled (see CCLSCOPE_CLOCK_MS)",
            nanos / 1e6
        )),
        Some(_) => None,
    }
}

fn why_empty(processes: &[Process]) -> String {
    if processes.iter().any(Process::was_paused) {
        return "nothing happened while it was recording (see CCLSCOPE_DELAY, CCLSCOPE_DURATION and `cclscope start`)"
            .to_owned();
    }
    let events = processes.iter().fold(EventMask::default(), |all, process| all.with(process.info.events.0.into()));
    let chosen = if events.0 == 0 { "none".to_owned() } else { events.names().join(",") };
    format!(
        "CCLSCOPE_EVENTS was {chosen}, and no such event happened (net needs ranks on several hosts and probes or the \
         profiler plugin, primitive and phase need a library with probes, and user needs probes of your own)"
    )
}

fn runs_kernels_on_host(process: &Process) -> bool {
    let mut devices = process.rings.values().filter_map(|rings| process.devices.get(&rings.device));
    devices.any(|device| device.backend == Backend::Host)
}

fn notes(recording: &Recording, tally: &Tally) -> Vec<String> {
    let processes = &recording.processes;
    let mut notes: Vec<String> = Vec::new();
    if processes.iter().any(runs_kernels_on_host) {
        notes.push(
            "Kernels ran on the host back end: their blocks were CPU threads, and their times are not a GPU's.".into(),
        );
    }
    if !recording.ranks.from_launcher {
        notes.push("No launcher gave each GPU a rank, so ranks are those of the largest communicator.".into());
    }
    if processes.iter().any(Process::was_paused) {
        notes.push("The recording was paused for a part of the job.".into());
    }
    if let Some(sample @ 2..) = processes.iter().map(|process| process.info.sample).max() {
        notes.push(format!("One operation in {sample} has more than its call recorded."));
    }
    notes.extend(timing_notes(tally));
    if processes.iter().any(|process| !process.captured.is_empty()) {
        notes.push(
            "A graph keeps what it was captured with: if it was being timed then, so is every replay, and otherwise none."
                .into(),
        );
    }
    if processes.iter().any(|process| !process.inferred_sizes.is_empty()) {
        notes.push(
            "The library didn't tell its communicators' sizes, so they are taken from the ranks in the capture.".into(),
        );
    }
    notes.extend(detail_note(tally));
    notes
}

fn timing_notes(tally: &Tally) -> Vec<String> {
    let mut notes = Vec::new();
    if tally.untimed > 0 {
        notes.push(format!(
            "Calls with no GPU time, because of the settings or for a reason that a warning gives: {}.",
            tally.untimed
        ));
    }
    if tally.polled.operations > 0 {
        notes.push(tally.polled.note());
    }
    if tally.bypassed > 0 {
        notes.push(format!(
            "Operations that bypassed the profiler plugin, and so have no algorithm or channels: {}.",
            tally.bypassed
        ));
    }
    notes
}

fn detail_note(tally: &Tally) -> Option<String> {
    const REASONS: [(Detail, &str); 3] = [
        (Detail::NotChosen, "between bursts or left out by the settings"),
        (Detail::NoRoom, "with the rings still full"),
        (Detail::NoProbes, "whose algorithm has no probes"),
    ];
    let mut counted = Vec::new();
    for (reason, words) in REASONS {
        if let Some(count) = tally.details.get(&reason) {
            counted.push(format!("{count} {words}"));
        }
    }
    (!counted.is_empty()).then(|| format!("Operations shown without their primitives: {}.", counted.join(", ")))
}
