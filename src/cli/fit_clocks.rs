//! `cclscope fit-clocks`: the Spark job gathers what the operations say about the clocks, and this places them as `report` does.

use crate::model::align::{Edges, place};
use anyhow::{Context, Result};
use std::io;

/// Reads lines of `[clock, clock, observation]`, and prints each clock's correction and error.
pub fn run() -> Result<()> {
    let mut edges = Edges::new();
    for line in serde_json::Deserializer::from_reader(io::stdin().lock()).into_iter() {
        let (a, b, observation): (u16, u16, _) = line.context("can't read the observations")?;
        edges.entry((a.into(), b.into())).or_default().push(observation);
    }
    let clocks = place(&edges, edges.keys().map(|&(a, b)| a.max(b) + 1).max().unwrap_or(1));
    let clocks: Vec<_> = clocks.iter().map(|clock| (&clock.correction.0, clock.error)).collect();
    super::print_data(|out| Ok(serde_json::to_writer(out, &clocks)?))
}
