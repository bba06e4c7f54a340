//! One attempt of a job: its processes on one time line, their ranks, and the chunks that are to be replayed.

use super::attempt::attempts;
use super::process::{Process, Timebase, infer_sizes};
use super::ranks::Ranks;
use crate::input::runs::RunList;
use crate::input::scratch::shown;
use crate::input::warnings::{Unreadable, cause_in};
use crate::model::{Interval, LocalTime, Nanos, Selection};
use anyhow::{Result, ensure};
use cclscope_capture::HostNanos;
use cclscope_capture::read::{Chunk, Stream};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::path::PathBuf;

/// So much is replayed on each side of a window, for the spans that reach into it and for clocks that are apart.
const MARGIN: Nanos = 1_000_000_000;
/// In the year 2116. A later start is damage, and sums of times with it could overflow.
const LATEST_ORIGIN: i64 = 1 << 62;

pub struct Recording {
    /// In order of their start.
    pub processes: Vec<Process>,
    pub ranks: Ranks,
    /// When the first process started. No time is before this.
    pub origin: LocalTime,
    /// About the files and the attempts.
    pub warnings: Vec<String>,
    /// The folders that hold only other attempts.
    pub folders_of_other_runs: Vec<PathBuf>,
    /// The indices of the processes, in order of host and pid.
    by_pid: Vec<usize>,
    /// For each process, which of its chunks to replay. None if the process is left out.
    chosen: Vec<Option<Range<usize>>>,
}

/// A run of one process's chunks.
#[derive(Clone, Copy)]
pub struct Excerpt<'a> {
    /// The process's index.
    pub process: usize,
    pub chunks: &'a [Chunk],
}

impl Excerpt<'_> {
    pub fn bytes(self) -> u64 {
        self.chunks.iter().map(|chunk| u64::from(chunk.header.payload_size)).sum()
    }
}

impl Recording {
    /// Attempts count from 1, oldest first. The default is the newest.
    pub fn new(streams: Vec<Stream>, attempt: Option<usize>, mut warnings: Vec<String>) -> Result<Recording> {
        let paths = FxHashMap::from_iter(streams.iter().map(|stream| (stream.id, shown(&stream.path))));
        let mut processes = Vec::with_capacity(streams.len());
        for process in streams.into_par_iter().map(Process::new).collect::<Vec<_>>() {
            match process {
                Ok(process) => processes.push(process),
                Err(warning) => warnings.push(warning),
            }
        }
        ensure!(!processes.is_empty(), Unreadable(warnings.iter().map(|warning| cause_in(warning)).collect()));
        processes.sort_by_cached_key(|process| process.info.started_wall);
        let attempts = attempts(&processes);
        let files_of =
            |attempt: &Vec<usize>| attempt.iter().map(|&index| paths[&processes[index].stream].clone()).collect();
        let choice =
            RunList { runs: attempts.iter().map(files_of).collect(), is_in_order_of_time: true }.choose(attempt)?;
        warnings.extend(choice.warning);
        let mut processes = only(processes, &attempts[choice.run]);
        infer_sizes(&mut processes);
        let origin = LocalTime(processes[0].info.started_wall.clamp(0, LATEST_ORIGIN));
        set_timebases(&mut processes, origin);
        let chosen = processes.iter().map(|process| Some(0..process.chunks.len())).collect();
        let mut by_pid = Vec::from_iter(0..processes.len());
        by_pid.sort_by_key(|&index| host_and_pid(&processes[index]));
        let ranks = Ranks::new(&processes);
        Ok(Recording {
            ranks,
            origin,
            processes,
            by_pid,
            chosen,
            warnings,
            folders_of_other_runs: choice.other_folders,
        })
    }

    /// A name that is the same whenever one host's part of this attempt is read.
    pub fn label(&self) -> String {
        let first = &self.processes[0].info;
        format!("{}.{}", first.host, first.started_wall)
    }

    /// Each communicator, once for each of its ranks.
    pub fn comms(&self) -> impl Iterator<Item = &cclscope_capture::Comm> {
        self.processes.iter().flat_map(|process| process.comms.values())
    }

    /// The process with this pid on the same host.
    pub fn neighbour(&self, process: &Process, pid: u32) -> Option<&Process> {
        let wanted = (process.info.host.as_str(), pid);
        let place = self.by_pid.partition_point(|&index| host_and_pid(&self.processes[index]) < wanted);
        let found = &self.processes[*self.by_pid.get(place)?];
        (host_and_pid(found) == wanted).then_some(found)
    }

    /// From the start of the first selected step, on any rank, to the end of the last.
    pub fn time_of_steps(&self, selection: &Selection) -> Option<Interval<LocalTime>> {
        self.processes.iter().filter_map(|process| process.time_of_steps(selection)).reduce(Interval::hull)
    }

    /// When any process last recorded anything.
    pub fn last_event(&self) -> LocalTime {
        self.processes.iter().filter_map(Process::last_event).max().unwrap_or(self.origin)
    }

    /// Leaves out the processes that have none of the selected ranks, and the chunks that have nothing of this time.
    pub fn narrow(&mut self, selection: &Selection, window: Interval<LocalTime>) {
        let from = LocalTime(window.start.0.saturating_sub(MARGIN));
        let to = LocalTime(window.end.0.saturating_add(MARGIN));
        for (index, process) in self.processes.iter().enumerate() {
            let count = process.chunks.len();
            // The last chunk is always kept, since it says that an idle process is alive.
            let first = process.chunks_before(from).min(count.saturating_sub(1));
            let end = (process.chunks_before(to) + 1).clamp(first, count);
            let is_selected = self.ranks.all_of(index).any(|rank| selection.has_rank(rank));
            self.chosen[index] = is_selected.then_some(first..end);
        }
    }

    /// Leaves out the steps that the host was done with before `start`, but for the last of them. A stream may be a step
    /// behind its host.
    pub fn forget_steps_before(&mut self, start: LocalTime) {
        for process in &mut self.processes {
            let earlier = process.steps.partition_point(|mark| process.time(mark.time) < start);
            process.steps.drain(..earlier.saturating_sub(2));
        }
    }

    /// For each process's stream, the time from which `narrow` needs its chunks if the window begins at `start`.
    pub fn needed_since(&self, start: LocalTime) -> impl Iterator<Item = (u64, HostNanos)> {
        let from = LocalTime(start.0.saturating_sub(MARGIN));
        self.processes.iter().map(move |process| (process.stream, process.timebase.host_time(from)))
    }

    /// The chunks to replay.
    pub fn chosen(&self) -> impl Iterator<Item = Excerpt<'_>> {
        self.chosen.iter().enumerate().filter_map(|(process, range)| {
            Some(Excerpt { process, chunks: &self.processes[process].chunks[range.clone()?] })
        })
    }

    /// All the chunks, chosen or not.
    pub fn whole(&self) -> impl Iterator<Item = Excerpt<'_>> {
        self.processes.iter().enumerate().map(|(index, process)| Excerpt { process: index, chunks: &process.chunks })
    }

    pub fn is_all_chosen(&self) -> bool {
        let mut choices = self.chosen.iter().zip(&self.processes);
        choices.all(|(chosen, process)| !process.is_trimmed && *chosen == Some(0..process.chunks.len()))
    }

    /// How many events the chosen chunks have, as their headers count them.
    pub fn events(&self) -> u64 {
        let chunks = self.chosen().flat_map(|excerpt| excerpt.chunks);
        chunks.fold(0, |sum, chunk| sum.saturating_add(chunk.header.events))
    }
}

fn host_and_pid(process: &Process) -> (&str, u32) {
    (&process.info.host, process.info.pid)
}

fn only(processes: Vec<Process>, indices: &[usize]) -> Vec<Process> {
    let mut is_chosen = vec![false; processes.len()];
    for &index in indices {
        is_chosen[index] = true;
    }
    processes.into_iter().zip(is_chosen).filter_map(|(process, is_chosen)| is_chosen.then_some(process)).collect()
}

/// The processes that share a monotonic clock all get the timebase of the first of them, so that a step of their host's
/// wall clock can't part them.
fn set_timebases(processes: &mut [Process], origin: LocalTime) {
    let first_started = processes[0].info.started_wall;
    let mut offsets = FxHashMap::default();
    for Process { info, timebase, .. } in processes {
        let own_offset = info.started_wall.wrapping_sub(first_started).wrapping_sub(info.started.0);
        let offset = *offsets.entry((&info.host, &info.clock)).or_insert(own_offset);
        *timebase = Timebase { origin, offset };
    }
}
