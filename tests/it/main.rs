//! The integration tests. They use the product as its users do, and need what `tests/run` sets up and builds.

mod bindings;
mod blame;
mod captures;
mod clocks;
mod control;
mod cost;
mod harness;
mod hip;
mod import;
mod made_up;
mod nccl;
mod npkit;
mod outputs;
mod patch;
mod plugin;
mod preload;
mod recorder;
#[cfg(feature = "reference-data")]
mod reference;
mod releases;
mod report;
mod run;
mod runtime;
mod samples;
mod stock;
mod synthetic;
mod timeline;
mod trace;
