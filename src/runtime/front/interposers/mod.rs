//! Stands between the job and the public functions of NCCL or RCCL, and a few of HIP and of the C library.
//!
//! `exports` and `dlsym` bring a call to `dispatch`, which records what it asks and runs the library's own function.
//! No lock is held while that runs. A library with probes says more itself, so its calls only pass through.

mod admitted;
mod dispatch;
mod dlsym;
mod exit;
mod exports;
mod function_span;
mod hip;
mod launch;

pub use dispatch::is_in_use;
pub use launch::passing_stream;
