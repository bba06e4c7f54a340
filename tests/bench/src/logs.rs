//! How fast NCCL's logs are read on one core, and in how much memory.

use crate::bench::{Bench, size};
use crate::inputs::logs::write_with_other_lines;
use crate::job::{Job, Shape};
use crate::measure::{Repeats, best};
use anyhow::{Result, ensure};

const RANKS: u32 = 64;

/// What a log is made of.
struct Mix {
    rounds: u32,
    /// For each call.
    other_lines: u32,
}

/// The first two have the same calls, so they should take the same memory. The last is nothing but calls.
const MIXES: [Mix; 3] = [
    Mix { rounds: 1000, other_lines: 10 },
    Mix { rounds: 1000, other_lines: 100 },
    Mix { rounds: 25_000, other_lines: 0 },
];

pub fn run(bench: &Bench) -> Result<()> {
    println!("{:>9} {:>9} {:>7} {:>10} {:>10}", "calls", "file MB", "MB/s", "memory MB", "of file");
    for mix in MIXES {
        let shape = Shape::new(RANKS, bench.shrunk(mix.rounds), 3);
        let name = format!("logs-{}-{}others", shape.name(), mix.other_lines);
        let input =
            bench.folder(&name, |folder| write_with_other_lines(&Job::simulate(shape), folder, mix.other_lines))?;

        let mut report = bench.cclscope();
        report.env("RAYON_NUM_THREADS", "1").arg("report").arg(&input);
        let measured = best(&mut report, bench.repeats(Repeats::USUAL), || Ok(()))?;
        let calls = u64::from(shape.ranks * shape.rounds);
        let megabytes = size(&input)? / 1e6;
        println!(
            "{calls:9} {megabytes:9.0} {:7.0} {:10.0} {:9.0}%",
            megabytes / measured.cpu_seconds,
            measured.megabytes,
            100.0 * measured.megabytes / megabytes
        );

        bench.convert(&["report"], &input, "report.json", Repeats::ONCE)?;
        let report = bench.last_report()?;
        let collectives = report["collectives"].as_array().into_iter().flatten();
        let found: u64 = collectives.filter_map(|row| row["ranks_seen"].as_u64()).sum();
        ensure!(found == calls, "the report has {found} calls, not {calls}");
        bench.discard_inputs()?;
    }
    Ok(())
}
