//! The runtime: libcclscope.so, inside the job. It learns of a library's work from its probes, whose interface is
//! kernels/cclscope/abi.h, or else from `interpose` and `plugin`.
//!
//! The job's threads only put events in queues. Three threads of ours do the rest, and are apart because each of
//! the last two may block: `drain` empties rings and queues, `writer` appends to the capture, and `clock` calls the
//! GPU's driver.

mod api;
mod clock;
mod comm;
mod comms;
mod control;
mod counter;
mod detail;
mod device;
mod drain;
mod gpu;
mod host_queue;
mod identity;
mod interpose;
mod library;
mod names;
mod os;
mod plugin;
mod preload;
mod recorder;
mod ring;
mod runtime;
mod settings;
mod sightings;
mod spans;
mod stamps;
mod writer;

/// An error is a sentence for the user.
type Result<T, E = String> = std::result::Result<T, E>;
