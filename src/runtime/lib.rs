//! The runtime: libcclscope.so, inside the job. kernels/cclscope/abi.h is its interface.
//!
//! The job's threads only put events in queues. Three threads of ours do the rest, and are apart because each of
//! the last two may block: `drain` empties rings and queues, `writer` appends to the capture, and `clock` calls the
//! GPU's driver.

mod api;
mod clock;
mod comm;
mod detail;
mod device;
mod drain;
mod gpu;
mod host_queue;
mod identity;
mod names;
mod os;
mod recorder;
mod ring;
mod runtime;
mod settings;
mod sightings;
mod writer;

/// An error is a sentence for the user.
type Result<T, E = String> = std::result::Result<T, E>;
