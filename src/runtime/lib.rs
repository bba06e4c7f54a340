//! The runtime: libcclscope.so, inside the job. It learns of a library's work from its probes, whose interface is
//! kernels/cclscope/abi.h, or else from `interpose` and `plugin`.
//!
//! The job's threads only put events in queues. Four threads of ours do the rest, and are apart because each but
//! the first may block: `drain` empties rings and queues, `writer` appends to the capture, `polled` queries events on
//! the job's streams, and `clock` samples the GPUs' clocks.

mod api;
mod clock;
mod comm;
mod comms;
mod control;
mod counter;
mod detail;
mod device;
mod drain;
mod errand;
mod exit;
mod gpu;
mod host_queue;
mod identity;
mod interpose;
mod library;
mod memory;
mod names;
mod os;
mod plugin;
mod polled;
mod preload;
mod recorder;
mod ring;
mod runtime;
mod settings;
mod sightings;
mod spans;
mod stamps;
mod timer;
mod writer;

/// An error is a sentence for the user.
type Result<T, E = String> = std::result::Result<T, E>;
