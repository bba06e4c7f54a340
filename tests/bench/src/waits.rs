//! The matrix of waits and the path through a collective, against the timeline of the same capture.

use crate::bench::{Bench, size};
use crate::inputs::kernels::{Fault, Simulation};
use crate::measure::{Measured, Repeats, best};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::path::Path;

const SLOW_LINK: Fault = Fault::Link { from: 7, to: 8 };
/// The first capture fits the sample whole, which is the worst case for the time. The second is far larger.
const OPERATIONS: [u32; 2] = [32, 640];

pub fn run(bench: &Bench) -> Result<()> {
    for operations in OPERATIONS.map(|operations| bench.shrunk(operations).max(8)) {
        let simulation = Simulation {
            ranks: 32,
            channels: 4,
            rounds: 2,
            operations,
            faults: vec![SLOW_LINK],
            ..Simulation::default()
        };
        let input =
            bench.folder(&format!("kernels-{operations}"), |folder| Ok(simulation.write(folder).map(drop)?))?;
        compare(bench, &input, &simulation)?;
    }
    Ok(())
}

fn ask(bench: &Bench, input: &Path, options: &[&str]) -> Result<(Measured, Value)> {
    let measured = best(
        bench.cclscope().args(["waits", "--json"]).arg(input).args(options),
        bench.repeats(Repeats::USUAL),
        || Ok(()),
    )?;
    let answer = serde_json::from_str(&measured.printed)?;
    Ok((measured, answer))
}

fn compare(bench: &Bench, input: &Path, simulation: &Simulation) -> Result<()> {
    let trace = bench.convert(&["trace", "--no-critical-path"], input, "trace.json", Repeats::USUAL)?;
    let (before, _) = trace.printed.split_once(" spans on ").context("trace should say how many spans it wrote")?;
    let spans = before.rsplit(' ').next().unwrap_or_default();
    println!(
        "{} all-reduces on {} ranks, {spans} spans, {:.0} MB",
        simulation.operations,
        simulation.ranks,
        size(input)? / 1e6
    );
    println!("  trace: {trace}");

    let (matrix, answer) = ask(bench, input, &[])?;
    let named =
        Vec::from_iter(answer["findings"].as_array().into_iter().flatten().map(|it| json!([it["cause"], it["ranks"]])));
    ensure!(named == [json!(["slow link", [7, 8]])], "the slow link should be named, and not {named:?}");
    let (path, answer) = ask(bench, input, &["--path-of", "5"])?;
    ensure!(answer["path"]["unknown_us"] == 0.0, "the path should be known: {}", answer["path"]);
    for (name, measured) in [("waits", matrix), ("waits --path-of", path)] {
        println!(
            "  {name}: {measured}: {:.2} times the time of trace, and {:.2} times its CPU time",
            measured.seconds / trace.seconds,
            measured.cpu_seconds / trace.cpu_seconds
        );
    }
    Ok(())
}
