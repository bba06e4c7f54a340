//! Times cclscope on large inputs, and checks its answers against their truth. docs/benchmarks.md has the figures.

mod drain;
mod inputs;
mod measure;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use measure::{Measured, best};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    Npkit,
    Capture,
    Pytorch,
    Drain,
    Growth,
    Ranks,
    /// What `drain` runs as its job.
    #[value(hide = true)]
    Fill,
}

#[derive(Parser)]
struct Args {
    #[arg(required = true)]
    cases: Vec<Case>,
    /// A shell command to time on the same input, for npkit and pytorch. It gets the input and a folder as $1 and $2
    #[arg(long, value_name = "COMMAND")]
    peer: Vec<String>,
    /// Real traces, in place of made-up ones
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,
    /// Make the inputs so many times smaller
    #[arg(long, default_value_t = 1)]
    shrink: u32,
    /// Keep the inputs and outputs here
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
}

struct Bench {
    args: Args,
    folder: PathBuf,
    build: PathBuf,
}

fn size(path: &Path) -> Result<f64> {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| size(&entry?.path())).sum(),
        Err(_) => Ok(fs::metadata(path)?.len() as f64),
    }
}

impl Bench {
    fn input(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder.join(name);
        let _ = fs::remove_dir_all(&folder);
        Ok(fs::create_dir_all(&folder).map(|()| folder)?)
    }

    fn ours(&self, verb: &str, input: &Path, output: &str) -> Result<Measured> {
        let output = self.folder.join(output);
        // Dropping an old file's pages is no part of the work.
        let remove = || _ = output.is_file().then(|| fs::remove_file(&output));
        best(Command::new(self.build.join("cclscope")).arg(verb).arg(input).arg("-o").arg(&output), remove)
    }

    fn trace(&self, input: &Path, output: &str, spans: u64) -> Result<Measured> {
        let measured = self.ours("trace", input, output)?;
        ensure!(
            measured.printed.contains(&format!(": {spans} spans on")) && measured.printed.contains(", 0 events lost"),
            "not {spans} spans: {}",
            measured.printed
        );
        Ok(measured)
    }

    fn report(&self, input: &Path) -> Result<(Measured, Value)> {
        Ok((
            self.ours("report", input, "report.json")?,
            serde_json::from_slice(&fs::read(self.folder.join("report.json"))?)?,
        ))
    }

    fn peers(&self, input: &Path, ours: &Measured) -> Result<()> {
        for peer in &self.args.peer {
            let theirs = best(Command::new("sh").args(["-c", peer, "sh"]).arg(input).arg(self.input("peer")?), || ())?;
            let (time, memory) = (theirs.seconds / ours.seconds, theirs.megabytes / ours.megabytes);
            println!(
                "  {:.2} s, {:.0} MB: {time:.1} times our time and {memory:.1} times our memory: {peer}",
                theirs.seconds, theirs.megabytes
            );
        }
        Ok(())
    }

    /// Our time against that of writing as many bytes as our file has: into the page cache, and through to the disk.
    fn against_writing(&self, ours: &Measured, output: &str) -> Result<String> {
        let (output, plain) = (self.folder.join(output), self.folder.join("plain"));
        let settle = |path: &Path| -> Result<f64> {
            let started = Instant::now();
            File::open(path)?.sync_all()?;
            let seconds = started.elapsed().as_secs_f64();
            Ok(fs::remove_file(path).map(|()| seconds)?)
        };
        let (blocks, ours_synced) = ((size(&output)? / 262_144.0).ceil() as usize, ours.seconds + settle(&output)?);
        let (mut cached, mut synced) = (f64::INFINITY, f64::INFINITY);
        for _ in 0..3 {
            let (started, mut file, block) = (Instant::now(), File::create(&plain)?, vec![b'x'; 1 << 18]);
            (0..blocks).try_for_each(|_| file.write_all(&block))?;
            let seconds = started.elapsed().as_secs_f64();
            (cached, synced) = (cached.min(seconds), synced.min(seconds + settle(&plain)?));
        }
        Ok(format!(
            "{:.1} times writing its bytes ({cached:.2} s), {:.1} with fsync ({synced:.2} s)",
            ours.seconds / cached,
            ours_synced / synced
        ))
    }

    fn npkit(&self) -> Result<()> {
        let (input, launches) = (self.input("npkit")?, 1024 / u64::from(self.args.shrink));
        let ours = self.trace(&input, "npkit.json", inputs::npkit(&input, launches)?)?;
        println!("NPKit, {} events: {ours}, {}", launches * 2048, self.against_writing(&ours, "npkit.json")?);
        self.peers(&input, &ours)
    }

    fn capture(&self) -> Result<()> {
        let (input, calls) = (self.input("capture")?, 3200 / self.args.shrink);
        let spans = inputs::probes(&input, calls)?;
        let (json, native) = (self.trace(&input, "trace.json", spans)?, self.trace(&input, "trace.pftrace", spans)?);
        let (bytes, smaller) = (size(&self.folder.join("trace.json"))?, size(&self.folder.join("trace.pftrace"))?);
        println!(
            "A capture of {spans} spans to {:.0} MB of JSON: {json}, {}",
            bytes / 1e6,
            self.against_writing(&json, "trace.json")?
        );
        println!("  to .pftrace: {native}, {:.1}% of the JSON's size", 100.0 * smaller / bytes);
        Ok(())
    }

    fn pytorch(&self) -> Result<()> {
        let input = self.args.traces.clone().map_or_else(|| self.input("pytorch"), Ok)?;
        let planted = self
            .args
            .traces
            .is_none()
            .then(|| inputs::pytorch(&input, (14 / u64::from(self.args.shrink)).max(1)))
            .transpose()?;
        let (ours, report) = self.report(&input)?;
        let found = report["collectives"].as_array().map(|rows| rows.len() as u64);
        ensure!(planted.is_none() || found == planted, "{found:?} collectives, not {planted:?}");
        println!("The report on {:.0} MB of PyTorch traces: {ours}", size(&input)? / 1e6);
        self.peers(&input, &ours)
    }

    fn drain(&self) -> Result<()> {
        let (capture, mut job) = (self.input("drain")?, Command::new(std::env::current_exe()?));
        let output =
            job.args(["fill", "--shrink", &self.args.shrink.to_string()]).env("CCLSCOPE_DIR", &capture).output()?;
        let printed: Vec<f64> =
            String::from_utf8_lossy(&output.stdout).split_whitespace().flat_map(str::parse).collect();
        let [records, drain, writer] =
            printed[..].try_into().ok().with_context(|| format!("the job failed: {output:?}"))?;
        let report = self.report(&capture)?.1;
        let (count, lost) = (&report["spans"][0]["count"], &report["lost_events"]);
        ensure!(*count == records as u64 / 2 || *lost != 0, "{records} records made {count} spans");
        let rate = |seconds: f64| records / seconds / 1e6;
        println!(
            "The drain, {records} records, {lost} lost: {:.0} million a second of its thread's time, {:.0} with the writer's, {:.1} bytes each",
            rate(drain),
            rate(drain + writer),
            size(&capture)? / records
        );
        Ok(())
    }

    fn growth(&self) -> Result<()> {
        // The larger is 43 GB.
        let _ = std::os::unix::fs::symlink("/dev/null", self.folder.join("null.json"));
        let [small, large] = [12_400, 124_000].map(|calls| {
            let input = self.input("growth")?;
            self.trace(&input, "null.json", inputs::probes(&input, calls / self.args.shrink)?)
        });
        let (small, large) = (small?, large?);
        println!(
            "A timeline of {} records, to /dev/null: {large}, {:.1} times that of a tenth",
            124_000 / self.args.shrink * 16 * 101,
            large.seconds / small.seconds
        );
        Ok(())
    }

    fn ranks(&self) -> Result<()> {
        let mut before = None;
        for ranks in [1024, 10_240].map(|ranks| (ranks / self.args.shrink).max(16) / 2 * 2) {
            let input = self.input("ranks")?;
            let inputs::Planted { straggler, slow_sender, missing } =
                inputs::cluster(&input, ranks, if self.args.shrink > 1 { 100 } else { 1000 })?;
            let (ours, report) = self.report(&input)?;
            let found: Value = report["findings"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|each| json!([each["kind"], each["ranks"]]))
                .collect();
            let planted = json!([
                ["stalled", [missing]],
                ["hang", [missing]],
                ["straggler", [straggler]],
                ["slow_link", [slow_sender, slow_sender + 1]]
            ]);
            ensure!(found == planted, "it finds {found}, not {planted}");
            let growth = before
                .replace(ours.seconds)
                .map_or(String::new(), |before| format!(", {:.1} times the one before", ours.seconds / before));
            println!("The report on {ranks} ranks finds the hang, the straggler and the slow link: {ours}{growth}");
        }
        let text = self.ours("report", &self.folder.join("ranks"), "report.html")?.printed;
        println!(
            "  its page has {:.2} MB, and its headline {} characters",
            size(&self.folder.join("report.html"))? / 1e6,
            text.len()
        );
        Ok(())
    }
}

fn main() -> Result<()> {
    let (args, temporary, build) = (Args::parse(), tempfile::tempdir()?, std::env::current_exe()?.with_file_name(""));
    let bench = Bench { folder: args.keep.clone().unwrap_or(temporary.path().to_owned()), args, build };
    fs::create_dir_all(&bench.folder)?;
    bench.args.cases.iter().try_for_each(|case| match case {
        Case::Npkit => bench.npkit(),
        Case::Capture => bench.capture(),
        Case::Pytorch => bench.pytorch(),
        Case::Drain => bench.drain(),
        Case::Growth => bench.growth(),
        Case::Ranks => bench.ranks(),
        Case::Fill => drain::fill(&bench.build.join("libcclscope.so"), (64 / u64::from(bench.args.shrink)).max(1)),
    })
}
