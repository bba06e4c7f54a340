//! Reads what a GPU job's communication did, and says what makes the job slow or stuck.
//!
//! A [`Profile`] opens any input that the `cclscope` command takes: its own captures, PyTorch's traces, and the dumps
//! and logs of other tools. It gives the report's findings and tables, and writes every export.
//!
//! ```
//! use cclscope::Profile;
//!
//! let profile = Profile::open(["tests/captures/v1/nccl"])?;
//! for finding in profile.findings() {
//!     println!("{}: {}", finding.kind, finding.text);
//! }
//!
//! let collectives = profile.table("collectives")?;
//! let latencies: Vec<f64> = collectives.rows().filter_map(|row| row.get("latency_us")?.number()).collect();
//! assert_eq!(latencies.len(), collectives.len());
//! assert!(latencies.iter().all(|&micros| micros > 0.0));
//!
//! let folder = tempfile::tempdir()?;
//! profile.write_timeline(folder.path().join("trace.json"))?;
//! profile.write_report(folder.path().join("report.html"))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! What runs inside the job is another crate, which is built as `libcclscope.so`.

#![warn(missing_docs)]

mod analysis;
mod assemble;
mod cli;
mod export;
mod graph;
mod host;
mod input;
mod model;
mod patch;
mod profile;
mod serve;
mod spark;

pub use analysis::table::{Cell, Column, ColumnType, Row, Table};
/// The command's allocator. It is public only for `main.rs`, and is no part of the API.
#[doc(hidden)]
pub use cli::Allocator;
/// The whole `cclscope` command. It is public only for `main.rs`, and is no part of the API.
#[doc(hidden)]
pub use cli::main as run_command;
pub use export::{Finding, Unchecked, Verdict, WhatIf};
pub use profile::{Error, Options, Profile};

/// Runs the manual's example as a test.
#[cfg(doctest)]
#[doc = include_str!("../docs/api.md")]
struct ApiPage;
