//! The order of a job's work on its GPU streams: the stream of each call, and the waits between streams.
//!
//! These are events of the thread that made the call or queued the wait, so they stand in order with its calls.

use serde::{Deserialize, Serialize};

/// The `kind` of the [`ExtraEvent`](crate::ExtraEvent) that holds a [`StreamEvent`].
pub(crate) const EVENT_KIND: u32 = 1;

/// A CUDA or HIP stream of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GpuStream {
    /// Its GPU, as [`Device::ordinal`](crate::Device::ordinal). The default streams of all GPUs have the same handle.
    pub ordinal: u32,
    /// As the job passes it, and as [`HostEvent::OnStream`](crate::HostEvent::OnStream) has it.
    pub handle: u64,
}

impl GpuStream {
    /// The handle that stands for a different stream in each thread.
    pub const PER_THREAD: u64 = 2;
}

/// Names a CUDA or HIP event within the process. An event may be recorded any number of times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GpuEvent(pub u64);

/// Stored by position. A reader skips a variant that it doesn't know, and fields that were added after the last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum StreamEvent {
    /// The thread's calls on this communicator are made on this stream from now on, or on an unknown one.
    ///
    /// It comes before a `CallBegin`, or a `Task` that stands for a call and is no replay. It is written when the stream
    /// changes, and again before a call that comes over a second after it. So a reader that starts late, or has to
    /// forget the streams because chunks are missing, lacks them for a second at most.
    CallsOn { comm: u32, stream: Option<GpuStream> },
    /// The event stands for all the work that has been queued on the stream so far.
    Record { event: GpuEvent, stream: GpuStream },
    /// Work that is queued on the stream from now on waits for the event's latest `Record`, which may be another
    /// thread's, or missing from the capture.
    Wait { stream: GpuStream, event: GpuEvent },
}
