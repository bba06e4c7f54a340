//! How a span's times were taken, and how far they can be trusted.

use super::time::Nanos;
use serde::{Deserialize, Serialize};

/// Where the GPU times of a library without probes come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimedBy {
    /// Kernels of ours before and after the launch.
    Stream,
    /// Events before and after the launch, which a thread of ours polled.
    Polled,
    /// The kernel's first threads, through the profiler plugin.
    Plugin,
    /// The library's proxy thread, when it noticed.
    Proxy,
    /// The job, when it had waited for a library without kernels.
    Host,
}

/// How far polled times may be from the true ones. The default is for times that weren't polled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PollErrors {
    pub start_us: u32,
    pub end_us: u32,
}

impl PollErrors {
    /// An error in microseconds: rounded up, and never 0.
    pub fn micros(nanos: Nanos) -> u32 {
        u32::try_from(nanos / 1000 + 1).unwrap_or(u32::MAX)
    }

    pub fn any(self) -> bool {
        self != PollErrors::default()
    }

    pub fn start(self) -> Nanos {
        i64::from(self.start_us) * 1000
    }

    pub fn end(self) -> Nanos {
        i64::from(self.end_us) * 1000
    }

    /// The error of the difference of the two times, which are both early or both late.
    pub fn duration(self) -> Nanos {
        self.start().max(self.end())
    }
}

/// Whether a duration with this error is good enough to give a rate or to be compared with others: to within a tenth.
pub fn is_precise(nanos: Nanos, error: Nanos) -> bool {
    error <= nanos / 10
}

/// For a launch that was both stamped and polled: the polled times less the stamped ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PollCheck {
    pub start_us: i32,
    pub end_us: i32,
    pub errors: PollErrors,
}

/// How far a span can be taken at its word.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Evidence {
    pub timed_by: Option<TimedBy>,
    /// A polled operation is drawn from its earliest possible start to its latest possible end, so that no effect comes
    /// before its cause. Spans and steps have their earliest possible times, which are exact on an idle stream.
    pub errors: PollErrors,
    pub check: Option<PollCheck>,
    /// Its times are those of a launch that had other operations too.
    pub shared: bool,
    pub end_is_lower_bound: bool,
    pub end_is_upper_bound: bool,
    /// It is known from its call alone: the profiler plugin never reported it.
    pub bypassed_plugin: bool,
    /// For a collective or a channel: a burst chose it, so its waits and copies may be among the spans.
    pub has_detail: bool,
}
