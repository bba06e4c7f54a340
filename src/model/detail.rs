//! What happened inside the operations that were recorded in detail. A job keeps a sample of them, of bounded size.

use super::operation::{JoinKey, Method};
use super::rank::{Peer, Rank};
use super::span::Cut;
use super::time::{Interval, LocalTime, Nanos};
use cclscope_capture::Op;
use std::collections::BTreeMap;

/// All times are on the ranks' own clocks, also in a job that is aligned.
#[derive(Debug, Default)]
pub struct Detail {
    /// In order of their keys.
    pub operations: Vec<DetailedOperation>,
    /// The input has more than these.
    pub is_thinned: bool,
    /// The waits that belong to no operation.
    pub lone_waits: BTreeMap<Waiter, WaitTotal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Waiter {
    pub rank: Rank,
    /// None if it is unknown, or one of several.
    pub peer: Option<Rank>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WaitTotal {
    pub count: usize,
    pub nanos: Nanos,
}

#[derive(Debug)]
pub struct DetailedOperation {
    pub key: JoinKey,
    /// In order of channel, rank and start.
    pub tracks: Vec<Track>,
}

/// One lane's part in one operation.
#[derive(Debug)]
pub struct Track {
    pub rank: Rank,
    pub channel: Option<u32>,
    pub op: Op,
    pub interval: Interval<LocalTime>,
    pub cut: Option<Cut>,
    pub content: TrackContent,
}

#[derive(Debug)]
pub enum TrackContent {
    /// The operation on this rank, over all its channels.
    Whole {
        bytes: Option<u64>,
        method: Option<Method>,
    },
    Channel,
    Group(Group),
    Network(Transfers),
    /// A block that signals its peers, with no queue between them.
    Block(Vec<BlockPhase>),
}

/// Threads that exchange slices with fixed peers, in order, through a queue for each.
#[derive(Debug)]
pub struct Group {
    pub number: u32,
    pub recv_peers: Box<[Peer]>,
    pub send_peers: Box<[Peer]>,
    /// The most turns that one of its primitives takes.
    pub turns_per_primitive: u32,
    pub turns: Vec<Turn>,
}

/// A group waits from `start` until `ready`, and then moves one slice until `end`.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub primitive: &'static str,
    pub start: LocalTime,
    pub ready: LocalTime,
    pub end: LocalTime,
    pub bytes: u32,
    pub receives: bool,
    pub sends: bool,
}

/// A proxy's transfers on one connection.
#[derive(Debug)]
pub struct Transfers {
    pub peer: Peer,
    pub sends: bool,
    /// When the connection's last transfer of an earlier operation ended, if that was recorded.
    pub busy_until: Option<LocalTime>,
    pub steps: Vec<NetworkStep>,
}

#[derive(Clone, Copy, Debug)]
pub struct NetworkStep {
    pub posted: LocalTime,
    pub end: LocalTime,
    pub bytes: u32,
}

#[derive(Debug)]
pub struct BlockPhase {
    pub name: &'static str,
    pub kind: PhaseKind,
    pub interval: Interval<LocalTime>,
    pub bytes: u32,
    /// Those that it waits for, or sends to.
    pub peers: Box<[Peer]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PhaseKind {
    Wait,
    WaitForRoom,
    Copy,
    /// It may hold waits and copies.
    Primitive,
}

impl PhaseKind {
    pub fn is_wait(self) -> bool {
        matches!(self, PhaseKind::Wait | PhaseKind::WaitForRoom)
    }
}

impl Track {
    /// Whether it has waits and copies.
    pub fn has_phases(&self) -> bool {
        match &self.content {
            TrackContent::Group(group) => !group.turns.is_empty(),
            TrackContent::Block(phases) => !phases.is_empty(),
            _ => false,
        }
    }
}
