//! How fast timelines are written.

use crate::bench::{Bench, remove, size};
use crate::inputs::{NPKIT, PROBES, npkit, probes};
use crate::job::Shape;
use crate::measure::Measured;
use anyhow::Result;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

pub fn npkit(bench: &Bench) -> Result<()> {
    let shape = Shape::new(8, bench.shrunk(1000), 1);
    let input = bench.input(NPKIT, shape)?;
    let ours = bench.trace(&input, "npkit.json", npkit::spans(shape))?;
    println!("An NPKit dump of {} spans to JSON: {ours}", npkit::spans(shape));
    compare_with_writing(bench, &ours, &bench.scratch("npkit.json"))?;
    if let Some(script) = &bench.options.npkit_converter {
        let header = bench.scratch("npkit_event.h");
        fs::write(&header, npkit::header())?;
        let mut converter = Command::new("python3");
        converter.arg(script).arg("--npkit_dump_dir").arg(&input);
        converter.arg("--npkit_event_header_path").arg(header).arg("--output_dir").arg(bench.scratch("peer"));
        bench.compare("NPKit's converter", &mut converter, &ours)?;
    }
    bench.compare_peers(&input, &ours)
}

pub fn capture(bench: &Bench) -> Result<()> {
    let shape = Shape::new(16, bench.shrunk(3200), 1);
    let input = bench.input(PROBES, shape)?;
    let spans = probes::spans(shape);
    let json = bench.trace(&input, "trace.json", spans)?;
    let json_bytes = size(&bench.scratch("trace.json"))?;
    println!("A capture of {spans} spans to {:.0} MB of JSON: {json}", json_bytes / 1e6);
    compare_with_writing(bench, &json, &bench.scratch("trace.json"))?;
    let native = bench.trace(&input, "trace.pftrace", spans)?;
    let percent = 100.0 * size(&bench.scratch("trace.pftrace"))? / json_bytes;
    println!("  to .pftrace: {native}, {percent:.1}% of the JSON's size");
    Ok(())
}

pub fn growth(bench: &Bench) -> Result<()> {
    // The larger timeline has 43 GB.
    if !bench.scratch("null.json").exists() {
        std::os::unix::fs::symlink("/dev/null", bench.scratch("null.json"))?;
    }
    let small_shape = Shape::new(16, bench.shrunk(12_400), 1);
    let large_shape = Shape { rounds: 10 * small_shape.rounds, ..small_shape };
    let small = bench.trace(&bench.input(PROBES, small_shape)?, "null.json", probes::spans(small_shape))?;
    let large = bench.trace(&bench.input(PROBES, large_shape)?, "null.json", probes::spans(large_shape))?;
    println!(
        "A timeline of {} spans, to /dev/null: {large}, {:.1} times the CPU time of a tenth",
        probes::spans(large_shape),
        large.cpu_seconds / small.cpu_seconds
    );
    Ok(())
}

/// Prints our time against that of writing as many bytes as `output` has: into the page cache, and through to the disk.
fn compare_with_writing(bench: &Bench, ours: &Measured, output: &Path) -> Result<()> {
    let bytes = size(output)? as usize;
    let ours_synced = ours.seconds + seconds_to_sync(output)?;
    remove(output)?;
    let plain = bench.scratch("plain");
    let mut cached = f64::INFINITY;
    let mut synced = f64::INFINITY;
    for _ in 0..3 {
        let seconds = seconds_to_write(&plain, bytes)?;
        cached = cached.min(seconds);
        synced = synced.min(seconds + seconds_to_sync(&plain)?);
        remove(&plain)?;
    }
    println!(
        "  {:.1} times writing its bytes ({cached:.3} s), {:.1} with fsync ({synced:.2} s)",
        ours.seconds / cached,
        ours_synced / synced
    );
    Ok(())
}

fn seconds_to_write(path: &Path, bytes: usize) -> Result<f64> {
    let block = vec![b'x'; 1 << 18];
    let started = Instant::now();
    let mut file = File::create(path)?;
    for _ in 0..bytes.div_ceil(block.len()) {
        file.write_all(&block)?;
    }
    Ok(started.elapsed().as_secs_f64())
}

fn seconds_to_sync(path: &Path) -> Result<f64> {
    let started = Instant::now();
    File::open(path)?.sync_all()?;
    Ok(started.elapsed().as_secs_f64())
}
