//! The integration tests. They use the product as its users do, and need what `tests/run` sets up and builds.

mod bindings;
mod captures;
mod cost;
mod harness;
mod nccl;
mod patch;
mod recorder;
mod runtime;
mod samples;
mod synthetic;
mod timeline;
mod trace;
