//! Communicators.

use super::rank::Rank;
use super::setup::Wiring;
use super::shows::Shows;
use std::collections::{BTreeMap, BTreeSet};

/// A communicator's place among the job's. A sink gives it out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommIndex(pub usize);

/// What an input knows about a communicator. It may tell of one several times: members add up, and the first to know
/// another field wins.
#[derive(Clone, Debug, Default)]
pub struct CommInfo {
    /// Tells it from the input's other communicators: an id in hexadecimal, or a process group's name.
    pub name: String,
    /// What its lanes are called, such as `comm2`, if that is not its name.
    pub lane_name: Option<String>,
    /// What the job called it, such as `TENSOR_MODEL_PARALLEL_GROUP`.
    pub description: Option<String>,
    /// The dimension of parallelism that it serves, such as `tp`.
    pub role: Option<String>,
    pub size: Option<u32>,
    /// As far as they are known. Some may be missing from the input.
    pub members: BTreeSet<Rank>,
    /// The input doesn't tell its communicators apart, so this may be several.
    pub is_mixed: bool,
    /// The library's name and version.
    pub library: Option<String>,
    /// How many channels the library gave it for collectives.
    pub channels: Option<u32>,
    /// Those that it has connected, such as `P2P` or `NET/IB`, in alphabetical order. None unless all are known.
    pub transports: Option<Vec<&'static str>>,
    /// The GB/s of the fastest NVLink of its GPUs, as the library's topology states it.
    pub nvlink_gbps: Option<f64>,
    /// It is a run of a benchmark. Each of its durations is a mean over all ranks and many operations.
    pub is_benchmark: bool,
    /// For each member of which the input knows any.
    pub wiring: BTreeMap<Rank, Wiring>,
    /// From an input that has only the latest calls: each member whose last state it shows. Other inputs leave it empty.
    pub reached: BTreeMap<Rank, Reached>,
}

/// How far a rank has come with a communicator's collectives, by their numbers. Their entries may be gone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reached {
    /// The last that it has called, if that is known.
    pub called: Option<u64>,
    /// It has completed all up to this one.
    pub completed: u64,
}

/// A communicator of a job. The fields of its `info` read as its own.
#[derive(Clone, Debug, Default)]
pub struct Comm {
    pub info: CommInfo,
    /// What the input that it came from can show.
    pub shows: Shows,
    /// How many of its members the job has.
    pub members_in_input: usize,
}

impl std::ops::Deref for Comm {
    type Target = CommInfo;

    fn deref(&self) -> &CommInfo {
        &self.info
    }
}
