//! What all benchmarks share: their options, their inputs, and the ways to run cclscope.

use crate::inputs::Format;
use crate::job::{Job, RANKS_PER_HOST, Shape};
use crate::measure::{Measured, Repeats, best};
use anyhow::{Result, ensure};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

#[derive(clap::Args)]
pub struct Options {
    /// The cclscope to measure [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Keep the inputs in this folder, and use those that are there already
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Make the inputs so many times smaller
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub shrink: u32,
    /// Run each command once, and not for the best of several runs
    #[arg(long)]
    pub once: bool,
    /// For `scaling`: only the rows whose name, such as pytorch/ranks/report, has this text
    #[arg(long, value_name = "TEXT")]
    pub only: Vec<String>,
    /// For `npkit`: the npkit_trace_generator.py in NPKit's nccl_samples
    #[arg(long, value_name = "FILE")]
    pub npkit_converter: Option<PathBuf>,
    /// For `npkit` and `pytorch`: a shell command to time on the same input. It gets the input and a folder as $1 and $2
    #[arg(long, value_name = "COMMAND")]
    pub peer: Vec<String>,
    /// For `pytorch`: real traces, in place of synthetic ones
    #[arg(long, value_name = "DIR")]
    pub traces: Option<PathBuf>,
}

pub struct Bench {
    pub options: Options,
    binary: PathBuf,
    /// It holds the outputs, and the inputs that are not kept.
    scratch: TempDir,
}

/// A file that the same build has made.
pub fn built(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

/// The bytes of a file, or of all files in a folder.
pub fn size(path: &Path) -> Result<f64> {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| size(&entry?.path())).sum(),
        Err(_) => Ok(fs::metadata(path)?.len() as f64),
    }
}

/// Removes an earlier run's output, since dropping its pages is no part of the work. A link to a device stays.
pub fn remove(output: &Path) -> Result<()> {
    if output.is_dir() {
        fs::remove_dir_all(output)?;
    } else if output.is_file() {
        fs::remove_file(output)?;
    }
    Ok(())
}

impl Bench {
    pub fn new(options: Options) -> Result<Bench> {
        let binary = options.binary.clone().map_or_else(|| built("cclscope"), Ok)?;
        Ok(Bench { options, binary, scratch: tempfile::tempdir()? })
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn shrunk(&self, count: u32) -> u32 {
        count.div_ceil(self.options.shrink)
    }

    /// It stays whole hosts, and at least two.
    pub fn shrunk_ranks(&self, ranks: u32) -> u32 {
        self.shrunk(ranks).next_multiple_of(RANKS_PER_HOST).max(2 * RANKS_PER_HOST)
    }

    pub fn repeats(&self, wanted: Repeats) -> Repeats {
        if self.options.once { Repeats::ONCE } else { wanted }
    }

    /// The folder of an input, which `fill` makes unless it is there. It gets its name only once it is whole.
    pub fn folder(&self, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let parent = self.options.keep.clone().unwrap_or_else(|| self.scratch("inputs"));
        let folder = parent.join(name);
        if !folder.exists() {
            fs::create_dir_all(&parent)?;
            let partial = tempfile::tempdir_in(&parent)?;
            fill(partial.path())?;
            fs::rename(partial.path(), &folder)?;
        }
        Ok(folder)
    }

    pub fn input(&self, format: Format, shape: Shape) -> Result<PathBuf> {
        let name = format!("{}-{}", format.name, shape.name());
        self.folder(&name, |folder| (format.write)(&Job::simulate(shape), folder))
    }

    /// Frees the disk of the inputs that are not kept.
    pub fn discard_inputs(&self) -> Result<()> {
        remove(&self.scratch("inputs"))
    }

    pub fn cclscope(&self) -> Command {
        Command::new(&self.binary)
    }

    /// Runs a command that takes an input and writes `output` in the scratch folder.
    pub fn convert(&self, command: &[&str], input: &Path, output: &str, repeats: Repeats) -> Result<Measured> {
        let output = self.scratch(output);
        best(self.cclscope().args(command).arg(input).arg("-o").arg(&output), self.repeats(repeats), || remove(&output))
    }

    /// Also checks that the timeline has so many spans.
    pub fn trace(&self, input: &Path, output: &str, spans: u64) -> Result<Measured> {
        let measured = self.convert(&["trace", "--no-critical-path"], input, output, Repeats::USUAL)?;
        let printed = &measured.printed;
        let is_whole = printed.contains(&format!(": {spans} spans on")) && printed.contains(", 0 events lost");
        ensure!(is_whole, "the timeline should have {spans} spans: {printed}");
        Ok(measured)
    }

    pub fn report(&self, input: &Path) -> Result<Measured> {
        self.convert(&["report"], input, "report.json", Repeats::USUAL)
    }

    /// What `report` has last written.
    pub fn last_report(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(self.scratch("report.json"))?)?)
    }

    /// Times another tool, which writes into the folder `peer`, and prints how it compares.
    pub fn compare(&self, name: &str, peer: &mut Command, ours: &Measured) -> Result<()> {
        let output = self.scratch("peer");
        let empty_output = || {
            remove(&output)?;
            Ok(fs::create_dir(&output)?)
        };
        let theirs = best(peer, self.repeats(Repeats::USUAL), empty_output)?;
        println!(
            "  {:.2} s, {:.0} MB: {:.1} times our time, {:.1} times our CPU time and {:.1} times our memory: {name}",
            theirs.seconds,
            theirs.megabytes,
            theirs.seconds / ours.seconds,
            theirs.cpu_seconds / ours.cpu_seconds,
            theirs.megabytes / ours.megabytes
        );
        Ok(())
    }

    /// Times the commands of `--peer`.
    pub fn compare_peers(&self, input: &Path, ours: &Measured) -> Result<()> {
        for peer in &self.options.peer {
            self.compare(peer, Command::new("sh").args(["-c", peer, "sh"]).arg(input).arg(self.scratch("peer")), ours)?;
        }
        Ok(())
    }
}
