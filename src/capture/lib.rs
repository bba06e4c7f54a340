//! The capture: what the runtime writes, and everything else reads. docs/capture-format.md describes the bytes.
//!
//! A process writes one stream of chunks. A chunk holds either [`Meta`] entries, which say what things are, or
//! [`Batch`]es of events.

#[allow(non_camel_case_types, missing_docs)]
#[rustfmt::skip]
#[path = "../../kernels/abi.rs"]
pub mod abi;
mod call;
mod chunk;
mod contents;
pub mod control;
mod events;
mod extra;
pub mod health;
pub mod hooked;
pub mod known_settings;
mod meta;
mod numbers;
pub mod polled;
#[cfg(feature = "read")]
pub mod read;
#[cfg(all(test, feature = "read"))]
mod round_trip;
pub mod setup;
pub mod stock;
pub mod streams;
mod units;

pub use call::Call;
pub use chunk::{ChunkKind, ChunkWriter, Header};
pub use contents::{Contents, Unread};
pub use events::{Batch, DataChunk, Detail, End, HostEvent, Record, Records, Share, Transfer, Work};
pub use extra::ExtraEvent;
pub use meta::{Backend, ClockSample, Comm, Device, Meta, Owner, Process, Relative, Rings};
pub use numbers::Numbers;
pub use units::{CommId, CommRank, EventMask, HostNanos, Op, Ticks};

pub const EXTENSION: &str = "ccls";
