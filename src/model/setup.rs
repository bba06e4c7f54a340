//! What ranks run on, how they are connected, and how their hardware fares.
//!
//! A rank's [`Setup`] is in its `RankInfo`, and its [`Wiring`] in each `CommInfo`. Health samples go to `Sink::health`.

use super::time::LocalTime;
use cclscope_capture::CommRank;
pub use cclscope_capture::health::{GpuHealth, PortHealth, Throttling};
pub use cclscope_capture::known_settings;
pub use cclscope_capture::setup::{Gpu, NetworkCard, NetworkKind, Setup};
use std::collections::BTreeSet;

/// How the library has connected one rank of a communicator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wiring {
    /// For collectives.
    pub channels: Option<u32>,
    /// Those that the input shows, which may not be all.
    pub connections: BTreeSet<Connection>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    /// None for a switch, as with NVLS.
    pub peer: Option<CommRank>,
    /// Such as `P2P`, `SHM`, `NVLS`, `NET/Socket` or `NET/IB`.
    pub transport: &'static str,
    /// Whether the network card reaches this rank's GPU memory. None for transports other than the network.
    pub gpu_direct: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HealthSample<T = LocalTime> {
    pub time: T,
    pub gpu: GpuHealth,
    /// Those of the rank's host.
    pub ports: Vec<PortHealth>,
}
