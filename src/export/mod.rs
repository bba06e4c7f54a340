//! One module for each output format, and the wording that the report's formats share.

mod cells;
pub mod csv;
pub mod diff;
pub mod errors;
pub mod file;
pub mod html;
pub mod json;
pub mod kineto;
pub mod overview;
pub mod parquet;
mod pipe;
pub mod prometheus;
#[cfg(test)]
mod reference;
pub mod story;
mod summary;
pub mod terminal;
pub mod timeline;
pub mod tuner;
mod units;
pub mod waits;
pub mod what_if;
mod worded;
mod wording;
pub mod xlsx;

pub use what_if::WhatIf;
pub use worded::{Verdict, Worded};
pub use wording::{Finding, Unchecked};
