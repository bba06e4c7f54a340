//! One module for each output format.

pub mod trace_json;
