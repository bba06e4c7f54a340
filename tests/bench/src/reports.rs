//! How fast reports are made, and in how much memory.

use crate::bench::{Bench, size};
use crate::inputs::capture::Planted;
use crate::inputs::{BUSY_PYTORCH, CAPTURE, HUNG_CAPTURE, NSIGHT, nsight};
use crate::job::Shape;
use crate::measure::{Measured, Repeats, best};
use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use serde_json::{Value, json};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Prints the best of five times to load all files in a folder. Neither Python's start nor freeing the result counts.
const JSON_LOAD: &str = "
import json, pathlib, sys, time
def seconds(path):
    with open(path) as file:
        start = time.perf_counter()
        loaded = json.load(file)
        return time.perf_counter() - start
print(min(sum(map(seconds, pathlib.Path(sys.argv[1]).iterdir())) for _ in range(5)))
";

pub fn pytorch(bench: &Bench) -> Result<()> {
    let shape = Shape::new(8, bench.shrunk(200), 1);
    let input = bench.options.traces.clone().map_or_else(|| bench.input(BUSY_PYTORCH, shape), Ok)?;
    let ours = bench.report(&input)?;
    if bench.options.traces.is_none() {
        let found = bench.last_report()?["collectives"].as_array().map_or(0, Vec::len);
        ensure!(found == shape.rounds as usize, "the report has {found} collectives, not {}", shape.rounds);
    }
    println!("The report on {:.0} MB of PyTorch traces: {ours}", size(&input)? / 1e6);
    bench.compare_peers(&input, &ours)
}

pub fn nsight(bench: &Bench) -> Result<()> {
    let shape = Shape::new(8, bench.shrunk(10_000), 2);
    let input = bench.input(NSIGHT, shape)?;
    let ours = bench.report(&input)?;
    let report = bench.last_report()?;
    let collectives = report["collectives"].as_array().context("the report has no collectives")?;
    let found = collectives.iter().filter(|row| row["ranks_seen"] == shape.ranks && row["bytes"].is_u64()).count();
    ensure!(found == shape.rounds as usize, "the report has {found} whole collectives, not {}", shape.rounds);
    println!("The report on {:.0} MB of an Nsight export: {ours}", size(&input)? / 1e6);
    let mut sqlite = Command::new("sqlite3");
    sqlite.arg("-readonly").args(entries(&input)?).arg(".output /dev/null");
    sqlite.args(nsight::TABLES.map(|table| format!("SELECT * FROM {table}")));
    bench.compare("sqlite3, reading the same tables", &mut sqlite, &ours)
}

/// Each folder of real traces is a job, and gets a report of its own.
pub fn json_load(bench: &Bench) -> Result<()> {
    let data = std::env::var_os("CCLSCOPE_TEST_DATA").context("CCLSCOPE_TEST_DATA must name the reference data")?;
    let mut our_total = 0.0;
    let mut python_total = 0.0;
    for job in entries(&Path::new(&data).join("kineto"))? {
        let name = job.file_name().unwrap_or_default().to_string_lossy();
        let input = bench.folder(&format!("real-{name}"), |folder| decompress(&job, folder))?;
        let ours = bench.report(&input)?;
        let printed =
            best(Command::new("python3").args(["-c", JSON_LOAD]).arg(&input), Repeats::ONCE, || Ok(()))?.printed;
        let python: f64 = printed.trim().parse()?;
        let megabytes = size(&input)? / 1e6;
        println!("{name}, {megabytes:.1} MB: {ours}, {:.1} times as fast as json.load", python / ours.seconds);
        our_total += ours.seconds;
        python_total += python;
    }
    let ratio = python_total / our_total;
    println!("All real traces: {our_total:.3} s, {ratio:.1} times as fast as json.load ({python_total:.3} s)");
    Ok(())
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(folder).with_context(|| format!("can't read {}", folder.display()))?;
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn decompress(from: &Path, to: &Path) -> Result<()> {
    for path in entries(from)?.iter().filter(|path| path.extension().is_some_and(|extension| extension == "gz")) {
        let mut plain = File::create(to.join(path.file_stem().unwrap_or_default()))?;
        std::io::copy(&mut MultiGzDecoder::new(File::open(path)?), &mut plain)?;
    }
    Ok(())
}

pub fn ranks(bench: &Bench) -> Result<()> {
    let rounds = bench.shrunk(1000).max(100);
    let large_shape = Shape::new(bench.shrunk_ranks(10_240), rounds, 1);
    let small = find_faults(bench, Shape::new(bench.shrunk_ranks(1024), rounds, 1))?;
    let large = find_faults(bench, large_shape)?;
    println!("  {:.1} times the CPU time of the one before", large.cpu_seconds / small.cpu_seconds);
    Ok(())
}

/// The page of a job with a hang, a straggler and a slow link, in headless Chromium.
pub fn page(bench: &Bench) -> Result<()> {
    let shape = Shape::new(bench.shrunk_ranks(10_240), bench.shrunk(1000).max(100), 1);
    let headline = bench.convert(&["report"], &bench.input(HUNG_CAPTURE, shape)?, "report.html", Repeats::ONCE)?;
    let page = bench.scratch("report.html");
    println!(
        "{}: the page has {:.2} MB, and its headline {} characters",
        shape.name(),
        size(&page)? / 1e6,
        headline.printed.len()
    );

    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let tools = std::env::var_os("CCLSCOPE_TEST_TOOLS").map_or_else(|| repository.join(".tools"), PathBuf::from);
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", tools.join("playwright")).arg(repository.join("tests/browser/timing.py")).arg(&page);
    let output = python.output().context("can't run python3")?;
    ensure!(output.status.success(), "Chromium failed: {}", String::from_utf8_lossy(&output.stderr));
    let times: Value = serde_json::from_slice(&output.stdout)?;
    for (kind, label) in [("clock", "by the clock"), ("cpu", "by the page's CPU time")] {
        let millis = |key: &str| times[kind][key].as_f64().context("the browser gave no time");
        println!(
            "  {label}, the first screen takes {:.0} ms, and a selection {:.0} ms at the median and {:.0} ms at most",
            millis("first_screen")?,
            millis("median_selection")?,
            millis("slowest_selection")?
        );
    }
    Ok(())
}

pub fn most_ranks(bench: &Bench) -> Result<()> {
    find_faults(bench, Shape::new(bench.shrunk_ranks(102_400), 100, 1))?;
    Ok(())
}

/// Times the report on a job with planted faults, and checks that it finds those and no others.
fn find_faults(bench: &Bench, shape: Shape) -> Result<Measured> {
    let ours = bench.report(&bench.input(HUNG_CAPTURE, shape)?)?;
    let report = bench.last_report()?;
    let findings = report["findings"].as_array().context("the report has no findings")?;
    let found: Value = findings.iter().map(|finding| json!([finding["kind"], finding["ranks"]])).collect();
    let Planted { straggler, slow_sender, missing } = Planted::of(shape);
    let planted = json!([
        ["stalled", [missing]],
        ["hang", [missing]],
        ["straggler", [straggler]],
        ["slow_link", [slow_sender, slow_sender + 1]]
    ]);
    ensure!(found == planted, "the report finds {found}, not {planted}");
    println!(
        "The report on {} ranks finds the hang, the straggler and the slow link in {} collectives each: {ours}",
        shape.ranks, shape.rounds
    );
    Ok(ours)
}

/// The young job has run for about two minutes, so both have filled the window.
pub fn watch(bench: &Bench) -> Result<()> {
    let window = 30.0 / f64::from(bench.options.shrink);
    let young_rounds = bench.shrunk(20_000);
    let young = look_once(bench, young_rounds, window)?;
    let old = look_once(bench, 10 * young_rounds, window)?;
    println!(
        "  at ten times the age: {:.2} times the memory, {:.2} without mapped files, and {:.1} times the CPU time",
        old.megabytes / young.megabytes,
        old.own_megabytes / young.own_megabytes,
        old.cpu_seconds / young.cpu_seconds
    );
    Ok(())
}

fn look_once(bench: &Bench, rounds: u32, window: f64) -> Result<Measured> {
    let shape = Shape::new(16, rounds, 3);
    let mut watch = bench.cclscope();
    watch.arg("watch").arg(bench.input(CAPTURE, shape)?).arg("--once").arg(format!("--window={window}"));
    let ours = best(&mut watch, bench.repeats(Repeats::USUAL), || Ok(()))?;
    println!("watch, with a window of {window} s, on {} ranks after {rounds} collectives: {ours}", shape.ranks);
    Ok(ours)
}
