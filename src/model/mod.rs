//! What every output is made from: ranks, lanes and spans on one clock.
//!
//! A [`Timeline`] never holds its spans. It passes them to a [`Sink`], about in the order in which they ended.

pub mod activity;
pub mod align;
mod attempt;
mod clock;
pub mod collect;
pub mod drawing;
mod family;
pub mod job;
pub mod matching;
mod numbering;
pub mod offset;
mod operation;
mod process;
mod ranks;
mod replay;
pub mod selection;
mod timeline;
pub mod work;

pub use operation::{Key as JoinKey, Method, Operation, bus_factor};
pub use timeline::{Library, Progress, Summary, Timeline};

use cclscope_capture::CommRank;
use std::fmt;

/// Nanoseconds since the timeline's origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub i64);

impl Time {
    fn of_host(host: cclscope_capture::HostNanos, offset: i64) -> Time {
        // The upper limit is 36 years, and keeps sums of times from overflowing.
        Time(host.0.wrapping_add(offset).clamp(0, 1 << 60))
    }
}

/// `round` is a call of the C library's, and this is done for every record.
#[inline(always)]
pub fn nearest(value: f64) -> i64 {
    (value + 0.5f64.copysign(value)) as i64
}

/// A rank in the whole job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub u32);

pub struct RankInfo {
    pub rank: Rank,
    pub host: String,
    /// In words, or None if it used none.
    pub device: Option<String>,
    /// Ranks that agree on this have one clock.
    pub clock: String,
    /// When its process was last known to be alive, if it was recording all the time.
    pub last_alive: Option<Time>,
    pub exited: bool,
    pub tags: Tags,
}

pub type Tags = serde_json::Map<String, serde_json::Value>;

/// Another rank of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Peer {
    Global(Rank),
    /// The capture doesn't have it, so only its place in the communicator is known.
    Absent(CommRank),
}

impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Peer::Global(rank) => write!(formatter, "rank{}", rank.0),
            Peer::Absent(rank) => write!(formatter, "comm rank {}", rank.0),
        }
    }
}

/// Counts lanes from 0, in the order in which a sink is told of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LaneId(pub usize);

pub struct Lane {
    pub rank: Rank,
    pub name: String,
    pub kind: LaneKind,
}

/// Communicators are counted within their process.
#[derive(Clone, Copy)]
pub enum LaneKind {
    /// For chunks of the capture that are missing.
    Gaps,
    Steps,
    Thread,
    /// Users' spans, as one thread put them on one stream.
    Stream {
        number: u32,
    },
    /// A thread or a stream in another tool's trace.
    Foreign {
        number: u32,
    },
    Block {
        stream: u32,
        block: u32,
    },
    Comm {
        comm: u32,
    },
    Channel {
        comm: u32,
        channel: u32,
    },
    Group {
        comm: u32,
        channel: u32,
        group: u32,
    },
    Net {
        comm: u32,
        channel: u32,
        sends: bool,
    },
    Proxy {
        comm: u32,
        channel: u32,
        sends: bool,
    },
}

impl LaneKind {
    /// Whether its spans nest. Otherwise none is part of another, and they may overlap in any way.
    pub fn nests(self) -> bool {
        matches!(
            self,
            LaneKind::Thread
                | LaneKind::Stream { .. }
                | LaneKind::Foreign { .. }
                | LaneKind::Block { .. }
                | LaneKind::Group { .. }
        )
    }
}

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
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PollErrors {
    pub start_us: u32,
    pub end_us: u32,
}

impl PollErrors {
    /// Rounded up, and never 0.
    pub fn micros(nanos: i64) -> u32 {
        u32::try_from(nanos / 1000 + 1).unwrap_or(u32::MAX)
    }

    pub fn any(self) -> bool {
        self != PollErrors::default()
    }

    /// These three are in nanoseconds.
    pub fn start(self) -> i64 {
        i64::from(self.start_us) * 1000
    }

    pub fn end(self) -> i64 {
        i64::from(self.end_us) * 1000
    }

    /// That of the difference of the two times, which are both early or both late.
    pub fn duration(self) -> i64 {
        self.start().max(self.end())
    }
}

/// Whether a duration with this error is good enough to give a rate or to be compared with others: to within a tenth.
pub fn is_precise(nanos: i64, error: i64) -> bool {
    error <= nanos / 10
}

/// For a launch that was both stamped and polled: the polled times less the stamped ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PollCheck {
    pub start_us: i32,
    pub end_us: i32,
    pub errors: PollErrors,
}

/// How far a span of a library without probes can be taken at its word.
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
}

#[derive(Clone, Default)]
pub struct Span<'a> {
    pub name: &'a str,
    pub category: Category,
    pub start: Time,
    pub end: Time,
    pub cut: Option<Cut>,
    pub operation: Option<Operation>,
    pub method: Option<Method>,
    pub bytes: Option<u64>,
    /// The other end of a send or a receive, or the root.
    pub peer: Option<Peer>,
    pub recv_peers: &'a [Peer],
    pub send_peers: &'a [Peer],
    /// How long a network transfer was posted before its connection came to it.
    pub queued: Option<i64>,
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
    /// A JSON object, in place of all the above that would be arguments.
    pub arguments: Option<&'a str>,
}

impl Span<'_> {
    pub fn end_is_unsure(&self) -> bool {
        let Evidence { timed_by, end_is_lower_bound, end_is_upper_bound, .. } = self.evidence;
        end_is_lower_bound || end_is_upper_bound || self.cut == Some(Cut::Lost) || timed_by == Some(TimedBy::Proxy)
    }

    /// In 10^9 bytes a second, for a whole span that moves data.
    pub fn bandwidth(&self) -> Option<f64> {
        let Evidence { shared, errors, .. } = self.evidence;
        let is_exact = !errors.any() || is_precise(self.end.0 - self.start.0, errors.start() + errors.end());
        let has_own_times = !shared && is_exact && !self.end_is_unsure();
        let moves_data = has_own_times
            && !matches!(self.category, Category::Call | Category::Group | Category::Wait | Category::Proxy);
        let bytes =
            self.bytes.filter(|&bytes| moves_data && bytes > 0 && self.cut.is_none() && self.end > self.start)?;
        Some(bytes as f64 / (self.end.0 - self.start.0) as f64)
    }
}

/// Marks the spans that are one operation on different ranks.
#[derive(Clone, Copy)]
pub struct Join {
    pub key: JoinKey,
    /// How many spans have this key, if none is missing.
    pub members: u32,
    pub is_sender: bool,
}

pub trait Sink: Send {
    fn lane(&mut self, id: LaneId, lane: &Lane);
    /// It may change the span, which saves a copy.
    fn span(&mut self, lane: LaneId, span: &mut Span);
    /// Without a use for groups, primitives and phases, their records are passed over.
    fn wants_groups(&self) -> bool {
        true
    }
    /// Called between spans. An error ends the replay.
    fn checkpoint(&mut self) -> std::io::Result<()>;
}
