//! What is known about one execution of a call of a library without probes.

use crate::input::capture::replay::context::Cutoff;
use crate::input::capture::replay::polled::PolledInterval;
use crate::model::{Cut, Interval, LaneId, LocalTime};
use cclscope_capture::Call;
use cclscope_capture::hooked::Tokens;
use cclscope_capture::stock::{Engine, Task};

/// From a begin to an end, as far as they were seen.
#[derive(Clone, Copy)]
pub struct Observed {
    pub start: LocalTime,
    pub end: Option<LocalTime>,
    pub cut: Option<Cut>,
}

impl Observed {
    pub fn since(start: LocalTime) -> Observed {
        Observed { start, end: None, cut: None }
    }

    pub fn is_open(self) -> bool {
        self.end.is_none()
    }

    /// The end to draw, which is never before the start.
    pub fn until(self) -> LocalTime {
        self.end.unwrap_or(self.start).max(self.start)
    }

    pub fn cut_if_open(&mut self, cutoff: Cutoff) {
        if self.is_open() {
            self.end = Some(cutoff.until.max(self.start));
            self.cut = Some(cutoff.cut);
        }
    }

    /// The time of both together. It is unfinished if either is.
    pub fn hull(self, other: Observed) -> Observed {
        Observed {
            start: self.start.min(other.start),
            end: Some(self.until().max(other.until())),
            cut: if other.cut == Some(Cut::Unfinished) { other.cut } else { self.cut.or(other.cut) },
        }
    }
}

/// Where a call is to be drawn.
#[derive(Clone, Copy)]
pub struct CallSpan {
    pub lane: LaneId,
    pub interval: Interval<LocalTime>,
}

pub struct Execution {
    pub call: Call,
    /// The call is drawn late, since only its launch tells its algorithm.
    pub call_span: Option<CallSpan>,
    /// The thread has yet to return from the call.
    pub in_call: bool,
    /// Nothing of it ran on the GPU before this.
    pub not_before: Option<LocalTime>,
    pub is_stamped: bool,
    pub stamps: Option<Observed>,
    /// The tags of the polled launches that it is in.
    pub polled_tags: Vec<u32>,
    /// The time of those launches, once it is over.
    pub polled: Option<PolledInterval>,
    /// Other calls were launched with it.
    pub shared: bool,
    pub engine: Option<Engine>,
    pub tasks: Vec<Task>,
    pub tokens: Option<Tokens>,
    pub last_heard: LocalTime,
}

impl Execution {
    pub fn new(call: Call, engine: Option<Engine>) -> Execution {
        Execution {
            call,
            call_span: None,
            in_call: false,
            not_before: None,
            is_stamped: false,
            stamps: None,
            polled_tags: Vec::new(),
            polled: None,
            shared: false,
            engine,
            tasks: Vec::new(),
            tokens: None,
            last_heard: LocalTime::default(),
        }
    }

    pub fn heard_of(&mut self, time: LocalTime) {
        self.last_heard = self.last_heard.max(time);
    }

    /// The tasks whose channels the plugin reports.
    pub fn timed_tasks(&self) -> impl Iterator<Item = &Task> {
        self.tasks.iter().filter(|task| task.tag != 0)
    }

    pub fn is_timed(&self) -> bool {
        self.is_stamped || !self.polled_tags.is_empty() || self.timed_tasks().next().is_some()
    }
}

/// How many channels the plugin reports for a timed task, at least.
pub fn least_channels(task: &Task) -> usize {
    task.channels.max(1).into()
}
