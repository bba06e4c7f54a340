//! The integration tests. They use the product as its users do, and need what `tests/run` sets up and builds.

mod bindings;
mod captures;
mod control;
mod cost;
mod harness;
mod nccl;
mod patch;
mod plugin;
mod preload;
mod recorder;
mod run;
mod runtime;
mod samples;
mod stock;
mod synthetic;
mod timeline;
mod trace;
