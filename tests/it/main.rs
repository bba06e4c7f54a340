//! The integration tests. They use the product as its users do, and need what `tests/run` sets up and builds.

mod bindings;
mod blame;
mod captures;
mod clocks;
mod control;
mod cost;
mod faults;
mod frameworks;
mod fuzz;
mod harness;
mod hip;
mod import;
mod install;
mod large;
mod made_up;
mod manual;
mod nccl;
mod npkit;
mod outputs;
mod patch;
mod plugin;
mod preload;
mod python;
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
mod vgpu;
