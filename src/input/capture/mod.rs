//! Our own capture as an input.
//!
//! Opening it reads headers and metadata, picks one attempt of the job, and chooses the chunks that are asked for. A
//! stream then replays each process's chunks into spans, and folds those into operations.

mod aborts;
mod attempt;
mod clock;
mod family;
mod files;
mod kinds;
mod method;
mod numbering;
mod operations;
mod process;
mod ranks;
mod recording;
mod replay;
mod setup;
mod stream;
mod summary;

pub use method::{ALGORITHMS, PROTOCOLS, is_spelt, method_named};

use super::format::{Description, Format, Input, Options, Recent, RecentWindow, Runs};
use crate::model::{Content, Interval, LocalTime, Nanos, Progress, Selection, Shows, Sink, Summary};
use anyhow::{Result, anyhow};
use cclscope_capture::read::Horizon;
use recording::Recording;
use std::collections::BTreeSet;
use std::path::PathBuf;

pub const FORMAT: Format = Format {
    name: "a cclscope capture",
    recognises: files::recognises,
    open: |files, options, _| Ok(Box::new(Capture::open(files, options)?)),
    runs: Runs::ByReader,
};

const SHOWS: Shows = Shows {
    every_operation: true,
    pending_operations: true,
    lifetimes: true,
    untimed_calls: true,
    operation_spans: true,
    ..Shows::LEAST
};

/// A span takes two events at most: its begin and its end.
const MOST_EVENTS_PER_SPAN: u64 = 2;

pub struct Capture {
    recording: Recording,
    description: Description,
    /// The time that is asked for.
    window: Interval<LocalTime>,
}

/// A collective library that the job used.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Library {
    pub name: String,
    /// Empty if it is unknown.
    pub path: String,
    /// What recorded it, in words.
    pub through: String,
}

impl Capture {
    pub fn open(mut files: Vec<PathBuf>, options: &Options) -> Result<Capture> {
        let mut horizon = Horizon::EVERYTHING;
        if let Some(recent) = &options.recent {
            files.retain(|file| !files::is_older_than(file, recent.length));
            horizon = find_horizon(&files, options.attempt, recent)?;
        }
        let (streams, damage) = files::read(&files, &horizon);
        let mut recording = Recording::new(streams, options.attempt, damage)?;

        let selection = &options.selection;
        let selected_steps = selection.steps.as_ref().and_then(|_| recording.time_of_steps(selection));
        let mut window = selected_time(selection, selected_steps, recording.origin)?;
        let recent_window = options.recent.as_ref().map(|recent| recent_window(&recording, recent));
        if let Some(recent) = &recent_window {
            window.start = window.start.max(recent.start);
            recording.forget_steps_before(recent.start);
        }
        recording.narrow(selection, window);

        let mut ranks = recording.ranks.describe(&recording.processes);
        setup::add_to_ranks(&recording, &mut ranks);
        let description = Description {
            shows: SHOWS,
            ranks,
            pids: recording.processes.iter().map(|process| process.info.pid).collect(),
            time: Some(Interval::new(recording.origin, recording.last_event().max(recording.origin))),
            attempt: Some(recording.label()),
            folders_of_other_runs: recording.folders_of_other_runs.clone(),
            selected_steps,
            recent_window,
            bytes: stream::bytes_to_read(&recording),
            least_spans: recording.events() / MOST_EVENTS_PER_SPAN,
            most_ordered_sinks: stream::most_ordered_sinks(&recording),
        };
        Ok(Capture { recording, description, window })
    }

    /// Each communicator, once for each of its ranks.
    pub fn comms(&self) -> impl Iterator<Item = &cclscope_capture::Comm> {
        self.recording.comms()
    }

    pub fn libraries(&self) -> BTreeSet<Library> {
        self.comms().map(Library::of).collect()
    }

    /// How many events a stream replays.
    pub fn events(&self) -> u64 {
        self.recording.events()
    }

    /// What the job's processes told the user themselves.
    pub fn runtime_warnings(&self) -> BTreeSet<&str> {
        self.recording.processes.iter().flat_map(|process| &process.warnings).map(String::as_str).collect()
    }

    /// The warnings about its processes, which take no replay.
    pub fn process_warnings(&self) -> Vec<String> {
        summary::process_warnings(&self.recording.processes)
    }
}

impl Input for Capture {
    fn describe(&self) -> &Description {
        &self.description
    }

    fn stream(&self, sinks: &mut [&mut dyn Sink], progress: Progress) -> Result<Summary> {
        if sinks[0].wants(Content::Operations) {
            setup::stream_health(&self.recording, self.window, sinks[0]);
        }
        Ok(stream::run(&self.recording, sinks, progress)?)
    }
}

impl Library {
    fn of(comm: &cclscope_capture::Comm) -> Library {
        let through = match comm.plugin {
            Some(version) if comm.interposed => format!("the interposers and the profiler plugin (v{version})"),
            Some(version) => format!("the profiler plugin (v{version})"),
            None if comm.interposed => "the interposers".to_owned(),
            None if comm.hooked || comm.library.starts_with("torch") => "the Python hooks".to_owned(),
            None => "its probes".to_owned(),
        };
        Library { name: comm.library.clone(), path: comm.path.clone(), through }
    }
}

fn selected_time(
    selection: &Selection,
    steps: Option<Interval<LocalTime>>,
    origin: LocalTime,
) -> Result<Interval<LocalTime>> {
    let steps = steps.map(|steps| Interval::new(steps.start - origin, steps.end - origin));
    let window = selection.window(steps).map_err(|message| anyhow!(message))?;
    let start = LocalTime(origin.0.saturating_add(window.start));
    let end = LocalTime(origin.0.saturating_add(window.end));
    Ok(Interval::new(start, end))
}

/// Reads just enough to see where the recent window begins, so that the next reading need keep nothing older. That way
/// the memory follows the window, and not the job's age.
fn find_horizon(files: &[PathBuf], attempt: Option<usize>, recent: &Recent) -> Result<Horizon> {
    let (streams, damage) = files::read(files, &Horizon::ONLY_LATEST);
    // No more is needed of other attempts. A process that starts in the meantime is read whole.
    let mut horizon = Horizon::EVERYTHING;
    horizon.by_stream.extend(streams.iter().map(|stream| (stream.id, Horizon::END_OF_TIME)));
    let recording = Recording::new(streams, attempt, damage)?;
    horizon.by_stream.extend(recording.needed_since(recent_window(&recording, recent).start));
    Ok(horizon)
}

fn recent_window(recording: &Recording, recent: &Recent) -> RecentWindow {
    let attempt = recording.label();
    if let Some(held) = recent.held.as_ref().filter(|held| held.attempt == attempt) {
        return held.clone();
    }
    let length = Nanos::try_from(recent.length.as_nanos()).unwrap_or(Nanos::MAX);
    let start = recording.last_event() - length;
    RecentWindow { attempt, start, has_earlier: recording.origin < start }
}
