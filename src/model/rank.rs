//! Ranks, and what an input knows about each.

use super::setup::Setup;
use super::time::{Interval, LocalTime, Nanos};
use cclscope_capture::CommRank;
use serde::{Deserialize, Serialize};
use std::fmt;

/// A rank in the whole job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rank(pub u32);

impl fmt::Display for Rank {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

pub type Tags = serde_json::Map<String, serde_json::Value>;

/// What an input knows about a rank. It may tell of a rank several times, and the first to know a field wins.
#[derive(Clone, Debug, Default)]
pub struct RankInfo<T = LocalTime> {
    pub host: Option<String>,
    /// The id of its process on that host.
    pub pid: Option<u32>,
    /// In words, for people. A GPU's model follows a colon, as in `GPU 2: NVIDIA H200`.
    pub device: Option<String>,
    /// Whether that device is a GPU, be it a virtual one.
    pub has_gpu: bool,
    /// Its kernels ran on CPU threads, so their delays are the scheduler's.
    pub is_emulated: bool,
    /// Ranks that have the same name here share one clock. None if its times can't be compared with other ranks'.
    pub clock: Option<String>,
    /// How far its GPU's times may be from that clock's.
    pub gpu_error: Nanos,
    /// When its process was last known to be alive, if it was recording all the time.
    pub last_alive: Option<T>,
    pub exited: bool,
    /// It aborted a communicator, which ends operations early.
    pub aborted: bool,
    /// The spans that its threads were in when the input ended, each thread's outermost first.
    pub open_spans: Vec<&'static str>,
    /// What it was doing to a communicator when the input ended.
    pub comm_change: Option<CommChange>,
    /// When its first span starts, if the input knows that.
    pub first_span: Option<T>,
    /// The times for which the input has all of its kernels. If there are none, that is from its first kernel to its last.
    pub traced: Vec<Interval<T>>,
    pub tags: Tags,
    pub setup: Setup,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CommChange {
    /// It had been making one for so long. The other members of that are unknown until it is made.
    Making(Nanos),
    Destroying,
}

impl<T> RankInfo<T> {
    pub fn gpu_model(&self) -> Option<&str> {
        self.setup.gpu.model.as_deref().or_else(|| Some(self.device.as_ref()?.split_once(": ")?.1))
    }

    /// Its tags, such as `tp 1 pp 0`.
    pub fn position(&self) -> Option<String> {
        const USUAL_ORDER: [&str; 5] = ["tp", "pp", "dp", "cp", "ep"];
        let mut tags = Vec::from_iter(&self.tags);
        tags.sort_by_key(|(name, _)| USUAL_ORDER.iter().position(|known| known == name).unwrap_or(usize::MAX));
        let mut words = Vec::new();
        for (name, value) in tags {
            match value.as_str() {
                Some(text) => words.push(format!("{name} {text}")),
                None => words.push(format!("{name} {value}")),
            }
        }
        (!words.is_empty()).then(|| words.join(" "))
    }
}

/// Another rank of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Peer {
    Global(Rank),
    /// The input doesn't have this rank, so only its place in the communicator is known.
    Absent(CommRank),
}

impl Peer {
    pub fn global(self) -> Option<Rank> {
        match self {
            Peer::Global(rank) => Some(rank),
            Peer::Absent(_) => None,
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Peer::Global(rank) => write!(formatter, "rank{rank}"),
            Peer::Absent(rank) => write!(formatter, "comm rank {}", rank.0),
        }
    }
}
