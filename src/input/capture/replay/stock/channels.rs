//! The begins and ends that the profiler plugin reports for each task on each channel.

use super::execution::Observed;
use crate::input::capture::process::CommTag;
use crate::input::capture::replay::context::Cutoff;
use crate::input::capture::replay::lanes::ChannelId;
use crate::model::{LocalTime, Nanos};
use cclscope_capture::stock::{ChannelEdge, Task};
use rustc_hash::{FxHashMap, FxHashSet};

/// Where a channel's time comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum ChannelClock {
    /// The kernel read the GPU's clock, which may be `error` from the host's. None if nothing bounds that.
    Gpu { error: Option<Nanos> },
    /// It is when the library's proxy thread noticed.
    Proxy,
}

pub struct ChannelTime {
    pub time: LocalTime,
    pub clock: ChannelClock,
}

/// A task on one channel.
pub struct ChannelRun {
    pub channel: u8,
    pub observed: Observed,
    pub clock: ChannelClock,
    /// The library gave a time of zero, or one that is known to be another launch's.
    pub is_blank: bool,
}

impl ChannelRun {
    pub fn is_timed_by_gpu(&self) -> bool {
        self.clock != ChannelClock::Proxy
    }
}

pub struct TaskRun {
    pub task: Task,
    pub run: ChannelRun,
}

/// What has been reported about one task.
#[derive(Default)]
pub struct Reported {
    pub runs: Vec<ChannelRun>,
    pub last_heard: LocalTime,
}

/// The run that was last closed on a channel.
#[derive(Clone, Copy)]
struct ClosedRun {
    launch: u32,
    tag: u32,
    /// None if the library gave no time.
    start: Option<LocalTime>,
}

#[derive(Default)]
pub struct Channels {
    reported: FxHashMap<CommTag, Reported>,
    last_closed: FxHashMap<ChannelId, ClosedRun>,
    /// The communicators for which the library reads the times of other launches.
    out_of_step: FxHashSet<u32>,
}

fn tag_of(task: &Task) -> CommTag {
    CommTag { comm: task.call.comm, tag: task.tag }
}

impl Channels {
    /// `time` is None if the library's time is zero. `heard` is when the plugin was told.
    pub fn edge(&mut self, edge: ChannelEdge, time: Option<ChannelTime>, heard: LocalTime) {
        let reported = self.reported.entry(CommTag { comm: edge.comm, tag: edge.tag }).or_default();
        reported.last_heard = heard;
        let is_blank = time.is_none();
        let ChannelTime { time, clock } = time.unwrap_or(ChannelTime { time: heard, clock: ChannelClock::Proxy });
        let runs = &mut reported.runs;
        if !edge.is_end {
            runs.push(ChannelRun { channel: edge.channel, observed: Observed::since(time), clock, is_blank });
        } else if let Some(run) = runs.iter_mut().find(|run| run.channel == edge.channel && run.observed.is_open()) {
            run.observed.end = Some(time);
            run.is_blank |= is_blank;
        }
    }

    pub fn of_task(&self, task: &Task) -> Option<&Reported> {
        self.reported.get(&tag_of(task))
    }

    pub fn cut(&mut self, cutoff: Cutoff) {
        for run in self.reported.values_mut().flat_map(|reported| &mut reported.runs) {
            run.observed.cut_if_open(cutoff);
        }
    }

    /// Takes the runs of each of the tasks in turn.
    pub fn take(&mut self, tasks: &[Task]) -> Vec<TaskRun> {
        let mut runs = Vec::new();
        for &task in tasks {
            if let Some(reported) = self.reported.remove(&tag_of(&task)) {
                runs.extend(reported.runs.into_iter().map(|run| TaskRun { task, run }));
            }
        }
        runs
    }

    /// Marks the runs whose times are another launch's.
    ///
    /// The library's proxy thread and its kernels may lose step, and then never find it again. The runtime can't always
    /// know that. It shows when two launches in a row get the same time, or none at all.
    pub fn blank_out_of_step(&mut self, runs: &mut [TaskRun]) {
        let has_no_time = runs.iter().all(|each| each.run.is_blank);
        for TaskRun { task, run } in runs.iter_mut().filter(|each| each.run.is_timed_by_gpu() || has_no_time) {
            let comm = task.call.comm;
            let start = (!has_no_time).then_some(run.observed.start);
            let channel = ChannelId { comm, channel: run.channel.into() };
            let before = self.last_closed.insert(channel, ClosedRun { launch: task.launch, tag: task.tag, start });
            if let Some(before) = before.filter(|before| before.launch != task.launch) {
                if before.start == start {
                    self.out_of_step.insert(comm);
                }
                // The thread may also read a slot between the kernel's two stores, and get the time of its last use.
                run.is_blank |= before.tag < task.tag && start < before.start;
            }
            run.is_blank |= self.out_of_step.contains(&comm);
        }
    }
}
