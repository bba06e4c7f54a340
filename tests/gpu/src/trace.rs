//! A timeline, as `cclscope trace` writes it.

use anyhow::Result;
use serde_json::Value;
use std::path::Path;

pub struct Trace(Value);

/// In microseconds.
#[derive(Clone, Copy)]
pub struct Interval {
    pub start: f64,
    pub end: f64,
    /// How far a polled start or end may be off. It is 0 for other times.
    pub error: f64,
}

fn interval(event: &Value) -> Option<Interval> {
    let start = event["ts"].as_f64()?;
    let error = |key: &str| event["args"][key].as_f64().unwrap_or(0.0);
    Some(Interval {
        start,
        end: start + event["dur"].as_f64()?,
        error: error("start_error_us").max(error("end_error_us")),
    })
}

impl Trace {
    pub fn read(path: &Path) -> Result<Trace> {
        Ok(Trace(serde_json::from_slice(&std::fs::read(path)?)?))
    }

    pub fn is_whole(&self) -> bool {
        self.0["metadata"]["lost_events"] == 0
    }

    pub fn warnings(&self) -> String {
        self.0["metadata"]["warnings"].to_string()
    }

    fn with<'a>(&'a self, key: &'a str, value: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0["traceEvents"].as_array().into_iter().flatten().filter(move |event| event[key] == value)
    }

    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Value> {
        self.with("name", name)
    }

    pub fn of<'a>(&'a self, category: &'a str) -> impl Iterator<Item = &'a Value> {
        self.with("cat", category)
    }

    pub fn all_reduces<'a>(&'a self, category: &'a str) -> impl Iterator<Item = &'a Value> {
        self.of(category).filter(|event| event["name"] == "all_reduce")
    }

    /// A rank's spans of this name on its GPU's streams.
    pub fn on_stream(&self, name: &str, rank: u32) -> Vec<Interval> {
        let is_stream =
            |lane: &&Value| lane["args"]["name"].as_str().is_some_and(|name| name.starts_with("GPU stream"));
        let lanes = self.named("thread_name").filter(|lane| lane["pid"] == rank).filter(is_stream);
        let threads: Vec<&Value> = lanes.map(|lane| &lane["tid"]).collect();
        let own = self.named(name).filter(|event| event["pid"] == rank && threads.contains(&&event["tid"]));
        own.filter_map(interval).collect()
    }

    pub fn bytes(&self, category: &str) -> u64 {
        self.of(category).filter_map(|event| event["args"]["bytes"].as_u64()).sum()
    }

    pub fn times(&self, name: &str) -> Vec<Interval> {
        self.named(name).filter_map(interval).collect()
    }

    /// Such as `GPU 0: NVIDIA H100`, among other words.
    pub fn first_rank(&self) -> &str {
        self.named("process_name").find_map(|event| event["args"]["name"].as_str()).unwrap_or_default()
    }

    /// The largest bound on the error of a GPU's clock.
    pub fn clock_error_us(&self) -> Option<f64> {
        let errors = self.0["metadata"]["gpu_clock_errors"].as_array()?;
        errors.iter().filter_map(|error| error["us"].as_f64()).reduce(f64::max)
    }
}
