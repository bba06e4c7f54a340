//! Brings events from the GPUs and from the job's threads into the capture. [`Recording`] holds all the parts.
//!
//! The job's threads only put events in queues. Four threads of ours do the rest, and are apart because each but
//! the first may block: `drain` empties rings and queues, `writer` appends to the capture, `polled` queries events on
//! the job's streams, and `clock` samples the GPUs' clocks. `survey` has two more, for the set-up and the hardware's health.

mod clock;
pub mod comm;
pub mod comms;
mod descriptor;
mod detail;
pub mod device;
mod devices;
mod drain;
pub mod exit;
pub mod gpu;
pub mod hooked;
mod polled;
mod recorder;
mod recording;
mod ring;
pub mod scope;
mod source;
pub mod spans;
mod stamps;
mod survey;
mod tags;
pub mod teams;
pub mod timer;
pub mod waits;
mod writer;

pub use recording::Recording;
