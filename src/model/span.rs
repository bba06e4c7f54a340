//! Spans: what happened on a lane between two times.

use super::activity::Activity;
use super::evidence::{Evidence, TimedBy, is_precise};
use super::operation::{JoinKey, Method, Operation};
use super::rank::Peer;
use super::routing::Routing;
use super::time::{Interval, LocalTime, Nanos};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Category {
    /// A call of the library, on the host.
    Call,
    /// A call of it that is no operation: making or ending a communicator, or ending a group.
    Library,
    /// A collective, send or receive on one rank's GPU, from its first channel's start to its last one's end.
    Collective,
    Channel,
    Group,
    Primitive,
    Wait,
    Copy,
    Net,
    /// All the network transfers of an operation on one connection.
    Proxy,
    /// In another tool's trace: what ran on a GPU, and on the host.
    Kernel,
    Host,
    #[default]
    User,
    Step,
    Loss,
    /// A part of the job's critical path. No input has these.
    CriticalPath,
    /// Likewise, of the critical path through one collective.
    CollectivePath,
}

impl Category {
    pub fn name(self) -> &'static str {
        match self {
            Category::Call => "call",
            Category::Library => "library",
            Category::Collective => "collective",
            Category::Channel => "channel",
            Category::Group => "group",
            Category::Primitive => "primitive",
            Category::Wait => "wait",
            Category::Copy => "copy",
            Category::Net => "net",
            Category::Proxy => "proxy",
            Category::Kernel => "kernel",
            Category::Host => "host",
            Category::User => "user",
            Category::Step => "step",
            Category::Loss => "loss",
            Category::CriticalPath => "critical_path",
            Category::CollectivePath => "collective_path",
        }
    }
}

/// Why a span's end is not its true one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    /// It was still going on when the capture ended: a hang, a crash, or a job that is still running.
    Unfinished,
    /// Records of it were lost, or are outside the selection.
    Lost,
}

impl Cut {
    pub fn name(self) -> &'static str {
        if self == Cut::Lost { "incomplete" } else { "unfinished" }
    }
}

#[derive(Clone, Default)]
pub struct Span<'a> {
    pub name: &'a str,
    pub category: Category,
    pub start: LocalTime,
    pub end: LocalTime,
    pub cut: Option<Cut>,
    /// For a kernel or a copy, in an input that has them all.
    pub activity: Option<Activity>,
    /// When the host made the call that launched that kernel or copy.
    pub launched_at: Option<LocalTime>,
    pub operation: Option<Operation>,
    pub method: Option<Method>,
    pub bytes: Option<u64>,
    /// For a dispatch or a combine of a hooked library.
    pub routing: Option<&'a Routing>,
    /// The other end of a send or a receive, or the root.
    pub peer: Option<Peer>,
    pub recv_peers: &'a [Peer],
    pub send_peers: &'a [Peer],
    /// How long a network transfer was posted before its connection came to it.
    pub queued: Option<Nanos>,
    /// For a loss, if the number is known.
    pub lost_events: Option<u64>,
    /// What an NPKit event has in its spare bytes.
    pub reserved: Option<u32>,
    /// The names of the user's spans that an operation was called in, outermost first, with slashes between them.
    pub within: Option<&'a str>,
    pub step: Option<u64>,
    /// A JSON object.
    pub tags: Option<&'a str>,
    /// The span around it begins at the same time, and is yet to come.
    pub starts_with_outer: bool,
    pub join: Option<Join>,
    pub evidence: Evidence,
    /// Another tool's arguments, as a JSON object. A timeline shows them in place of the fields above.
    pub arguments: Option<&'a str>,
}

impl Span<'_> {
    #[inline]
    pub fn interval(&self) -> Interval<LocalTime> {
        Interval::new(self.start, self.end)
    }

    #[inline]
    pub fn end_is_unsure(&self) -> bool {
        let Evidence { timed_by, end_is_lower_bound, end_is_upper_bound, .. } = self.evidence;
        end_is_lower_bound || end_is_upper_bound || self.cut == Some(Cut::Lost) || timed_by == Some(TimedBy::Proxy)
    }

    /// In 10^9 bytes a second, for a whole span that moves data. `nanos` is its duration on the job's clock.
    #[inline(always)]
    pub fn bandwidth(&self, nanos: Nanos) -> Option<f64> {
        let bytes = self.bytes.filter(|&bytes| bytes > 0 && self.routing != Some(&Routing::Hidden))?;
        let moves_data = !matches!(self.category, Category::Call | Category::Group | Category::Wait | Category::Proxy);
        let errors = self.evidence.errors;
        let is_exact = !errors.any() || is_precise(nanos, errors.start() + errors.end());
        let has_own_times = is_exact && !self.evidence.shared && !self.end_is_unsure() && self.cut.is_none();
        (moves_data && has_own_times && nanos > 0).then(|| bytes as f64 / nanos as f64)
    }
}

/// Marks the spans that are one operation on different ranks.
#[derive(Clone, Copy)]
pub struct Join {
    pub key: JoinKey,
    /// How many spans have this key, if none is missing.
    pub members: u32,
    pub is_sender: bool,
    /// The spans are the parts of that operation's critical path.
    pub is_path: bool,
}
