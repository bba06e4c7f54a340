//! The hardware's state at one time. What is unknown is `None`. A counter runs from its driver's start or its last
//! reset, so only its growth says something about a job.

use crate::HostNanos;
use crate::setup::PcieLink;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Health {
    pub device: u32,
    pub time: HostNanos,
    pub gpu: GpuHealth,
    /// Empty in a sample for which they were not read.
    pub ports: Vec<PortHealth>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuHealth {
    /// That of the multiprocessors.
    pub clock_mhz: Option<u32>,
    pub most_clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub celsius: Option<u32>,
    pub throttling: Option<Throttling>,
    pub pcie: PcieLink,
    /// A counter of the packets that were sent again.
    pub pcie_replays: Option<u64>,
    pub nvlinks_up: Option<u32>,
    /// A counter of replays, recoveries and failed checksums, over all links.
    pub nvlink_errors: Option<u64>,
}

/// Why a GPU's clocks are held down, as NVML's bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Throttling(pub u64);

impl Throttling {
    pub const IDLE: Throttling = Throttling(0x1);
    pub const CLOCK_SETTING: Throttling = Throttling(0x2);
    /// A healthy GPU under full load often reaches its power cap.
    pub const POWER_CAP: Throttling = Throttling(0x4);
    pub const HARDWARE_SLOWDOWN: Throttling = Throttling(0x8);
    pub const SYNC_BOOST: Throttling = Throttling(0x10);
    pub const THERMAL: Throttling = Throttling(0x20);
    pub const HARDWARE_THERMAL: Throttling = Throttling(0x40);
    pub const POWER_BRAKE: Throttling = Throttling(0x80);
    /// The reasons that no healthy GPU has.
    pub const FAULTS: Throttling =
        Throttling(Self::HARDWARE_SLOWDOWN.0 | Self::THERMAL.0 | Self::HARDWARE_THERMAL.0 | Self::POWER_BRAKE.0);

    /// Whether it has any of these reasons.
    pub fn has(self, reasons: Throttling) -> bool {
        self.0 & reasons.0 != 0
    }

    /// Those of its reasons, but for idleness.
    pub fn names(self) -> Vec<&'static str> {
        const NAMES: [(Throttling, &str); 7] = [
            (Throttling::CLOCK_SETTING, "clock setting"),
            (Throttling::POWER_CAP, "power cap"),
            (Throttling::HARDWARE_SLOWDOWN, "hardware slowdown"),
            (Throttling::SYNC_BOOST, "sync boost"),
            (Throttling::THERMAL, "thermal"),
            (Throttling::HARDWARE_THERMAL, "hardware thermal"),
            (Throttling::POWER_BRAKE, "power brake"),
        ];
        NAMES.into_iter().filter(|&(reason, _)| self.has(reason)).map(|(_, name)| name).collect()
    }
}

/// A port belongs to the host, so its counters include other processes' traffic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortHealth {
    /// That of its [`NetworkCard`](crate::setup::NetworkCard).
    pub name: String,
    pub is_up: Option<bool>,
    /// A counter of damaged and discarded packets.
    pub errors: Option<u64>,
    /// A counter of the times that the link went down.
    pub link_downs: Option<u64>,
    /// A counter of waits for the other end: InfiniBand's ticks without credit, or RoCE's congestion notices. A healthy
    /// network under load has some.
    pub pauses: Option<u64>,
}
