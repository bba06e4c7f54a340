//! What a stream says about itself, as JSON. A new field needs a default, so that older captures still read.

use crate::health::Health;
use crate::setup::{Setup, Wiring};
use crate::stock::Captured;
use crate::{CommId, CommRank, EventMask, HostNanos, Ticks, Work};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Meta {
    Process(Process),
    Device(Device),
    Comm(Comm),
    Rings(Rings),
    Thread {
        id: u32,
        name: String,
    },
    Name {
        key: u32,
        text: String,
    },
    /// A work that may run at any later time, so that it has to outlive the segment in which it was planned.
    GraphWork(Work),
    Captured(Captured),
    Clock(ClockSample),
    /// A training step begins.
    Step {
        number: u64,
        time: HostNanos,
    },
    /// When the step's stream had done the work that came before the step's mark. `marked` is that `Step`'s time.
    StepOnStream {
        marked: HostNanos,
        not_before: HostNanos,
        not_after: HostNanos,
    },
    /// A JSON object that says what the process is in the job.
    RankTags {
        tags: String,
    },
    /// What a communicator is for, as the key of a name.
    Role {
        comm: u32,
        name: u32,
    },
    /// The process begins to make a communicator of so many ranks, which is more than any before had.
    Joining {
        size: u32,
    },
    /// A part of what is known about a device and its process. The first to know a field wins.
    Setup {
        device: u32,
        setup: Box<Setup>,
    },
    Wiring(Wiring),
    Health(Box<Health>),
    /// The settings or the user paused or resumed the recording.
    Recording {
        time: HostNanos,
        on: bool,
    },
    /// What the runtime told the user.
    Warning {
        text: String,
    },
    /// Older segments were deleted to keep to the size cap.
    Capped,
    /// The process came to its exit handlers.
    Exit,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub cclscope: String,
    pub host: String,
    pub pid: u32,
    pub program: String,
    /// Processes of a host that agree on this share their monotonic clock.
    pub clock: String,
    pub started: HostNanos,
    /// The wall clock at `started`, in nanoseconds since 1970.
    pub started_wall: i64,
    /// The global rank that the launcher gave it.
    pub rank: Option<u32>,
    /// The launcher's name for this attempt of this job, or nothing.
    pub attempt: String,
    pub events: EventMask,
    /// One operation in so many has more than its call recorded. 0 is as 1.
    #[serde(default)]
    pub sample: u64,
    /// The process itself, its parent and so on, as far as they could be read.
    #[serde(default)]
    pub lineage: Vec<Relative>,
    /// How often the torchrun agent on its host had restarted its workers.
    #[serde(default)]
    pub restart: Option<u32>,
}

/// A process or one of its ancestors.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relative {
    pub pid: u32,
    /// In the kernel's ticks since the boot. It tells processes with the same pid apart.
    pub started_tick: u64,
    /// It was forked, and has run no other program since.
    pub forked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    Host,
    Cuda,
    Hip,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// Within the stream.
    pub id: u32,
    pub backend: Backend,
    /// As the process numbers its GPUs.
    pub ordinal: u32,
    pub name: String,
    pub pci: String,
    pub ticks_per_second: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Comm {
    /// Within the stream, in order of creation.
    pub handle: u32,
    pub id: CommId,
    pub rank: CommRank,
    /// 0 if the library didn't say. The bytes of its calls are then those of one rank.
    pub size: u32,
    pub device: u32,
    /// Its name and version.
    pub library: String,
    /// Its file, or nothing.
    #[serde(default)]
    pub path: String,
    /// Whether the interposers see its calls.
    #[serde(default)]
    pub interposed: bool,
    /// The version of the profiler plugin's ABI that the library uses for it.
    #[serde(default)]
    pub plugin: Option<u8>,
    /// Hooks around the library's Python classes tell of its calls.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hooked: bool,
}

impl Comm {
    /// Otherwise the library has probes, or hooks.
    pub fn is_stock(&self) -> bool {
        self.interposed || self.plugin.is_some()
    }
}

/// The rings with ids from `first` on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rings {
    pub first: u32,
    pub count: u32,
    pub device: u32,
    pub owner: Owner,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    /// One for each channel.
    Channels { comm: u32 },
    /// One for each group.
    Groups { comm: u32, channel: u32 },
    /// One for each block of users' kernels. Streams are numbered in order of first use.
    Blocks { stream: u32 },
    /// One for the stamps on all of a device's streams.
    Stamps,
    /// One for the operations of a communicator whose kernels number them.
    TeamOperations { comm: u32 },
    /// One for each block of those kernels.
    TeamBlocks { comm: u32 },
}

/// The device's clock read `ticks` at some time from `before` to `after`. Only a record's bits of it count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClockSample {
    pub device: u32,
    pub ticks: Ticks,
    pub before: HostNanos,
    pub after: HostNanos,
}
