//! Lanes: the rows of a timeline, each of which belongs to one rank.

use super::rank::Rank;

/// A sink's number for a lane.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LaneId(pub usize);

#[derive(Clone, Debug)]
pub struct Lane {
    pub rank: Rank,
    pub name: String,
    pub kind: LaneKind,
}

/// Communicators are counted within their process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LaneKind {
    /// For chunks of the capture that are missing.
    Gaps,
    CriticalPath,
    CollectivePath,
    Steps,
    Thread,
    /// Users' spans, as one thread put them on one stream.
    Stream {
        number: u32,
    },
    /// A thread or a stream in another tool's trace.
    Foreign {
        /// Its place among the rank's lanes.
        number: u32,
        /// The tool's own number for it.
        id: Option<u64>,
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
    /// A block of a library's kernels, any of whose threads may have a span open.
    TeamBlock {
        comm: u32,
        block: u32,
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
