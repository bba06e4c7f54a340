//! The data that inputs give and analyses read. Nothing here does I/O.
//!
//! An input streams ranks, lanes, spans, operations and stream waits into a [`Sink`]. One sink builds a [`Job`] from
//! them, and others write them out as they come.

mod activity;
mod comm;
pub mod datatype;
mod detail;
mod entry;
mod evidence;
mod job;
mod lane;
pub mod op;
mod operation;
mod rank;
mod routing;
mod selection;
pub mod setup;
mod shows;
mod sink;
mod span;
mod text;
mod time;
pub mod work;

pub use activity::{
    Activity, Launcher, Launches, Operators, Pass, Step, StreamId, StreamWait, Task, ThreadId, UserSpan,
};
pub use cclscope_capture::{CommId, CommRank, Op};
pub use comm::{Comm, CommIndex, CommInfo, Reached};
pub use detail::{
    BlockPhase, Detail, DetailedOperation, Group, NetworkStep, PhaseKind, Track, TrackContent, Transfers, Turn,
    WaitTotal, Waiter,
};
pub use entry::{Ending, Entry, Kind, Series, State, StuckIn};
pub use evidence::{Evidence, PollCheck, PollErrors, TimedBy, is_precise};
pub use job::{InKernels, Instance, Job, LinkId, LinkKind, PhaseTimes, PrimitiveId, RankData, Transferred};
pub use lane::{Lane, LaneId, LaneKind};
pub use operation::{Counter, JoinKey, Method, Operation, Pair};
pub use rank::{CommChange, Peer, Rank, RankInfo, Tags};
pub use routing::Routing;
pub use selection::{Depth, Selection};
pub use shows::Shows;
pub use sink::{Content, Progress, Sink, Summary};
pub use span::{Category, Cut, Join, Span};
pub use text::{REPORT_START, TIMELINE_START, intern, one_line, rank_list};
pub use time::{Correction, Interval, Knot, LocalTime, Nanos, Time, nearest};
