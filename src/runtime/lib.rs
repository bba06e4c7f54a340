//! The runtime: libcclscope.so, inside the job. It has three layers, and each imports only those before it:
//!
//! - `base`: the settings, the warnings, and the queues in which the job's threads put their events.
//! - `record`: devices, rings, communicators and timers, and the threads that bring their events into the capture.
//! - `front`: all that the job calls, which is the C API, the profiler plugin and the interposers.

mod base;
mod front;
mod record;

/// An error is a sentence for the user.
type Result<T, E = String> = std::result::Result<T, E>;
