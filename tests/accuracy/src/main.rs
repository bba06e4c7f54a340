//! The benchmark of accuracy, which docs/accuracy.md describes. It shares no code with cclscope's analysis.

mod faults;
mod job;
mod layout;
mod planting;
mod program;
mod random;
mod recording;
mod score;
mod simulation;
mod tables;
mod training;
mod workload;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use faults::FaultKind;
use job::Job;
use planting::Pairing;
use score::{JobScore, Report};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Mutex;

/// Simulates training jobs with planted faults, and scores what `cclscope report` finds in them.
#[derive(Parser)]
struct Options {
    /// The cclscope to score.
    #[arg(long)]
    binary: PathBuf,
    /// The seeds from A up to B, without B; or one seed.
    #[arg(long, value_name = "A..B", value_parser = parse_seeds)]
    seeds: Range<u64>,
    /// Keep each job's input in DIR/SEED, its report in DIR/SEED.json, and its truth in DIR/SEED.txt.
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// How many seeds to work on at once.
    #[arg(long, default_value_t = 1)]
    jobs: usize,
    /// Skip the jobs that have more ranks.
    #[arg(long, value_name = "N")]
    most_ranks: Option<usize>,
    /// Skip the jobs that lack this fault.
    #[arg(long, value_name = "KIND")]
    only: Option<FaultKind>,
    /// Skip the jobs that have a fault.
    #[arg(long, conflicts_with = "only")]
    only_healthy: bool,
    /// Give each faulty job two faults that are scaled one at a time, so that one may hide behind the other.
    #[arg(long)]
    masking: bool,
    /// Also print a line for each job that was judged rightly.
    #[arg(long)]
    verbose: bool,
}

fn parse_seeds(text: &str) -> Result<Range<u64>> {
    if let Some((first, end)) = text.split_once("..") {
        return Ok(first.parse()?..end.parse()?);
    }
    let seed: u64 = text.parse()?;
    Ok(seed..seed.saturating_add(1))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let seeds = Mutex::new(options.seeds.clone());
    let mut scores = Vec::new();
    std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..options.jobs.max(1)).map(|_| scope.spawn(|| score_seeds(&options, &seeds))));
        for worker in workers {
            scores.extend(worker.join().expect("the simulator has panicked")?);
        }
        anyhow::Ok(())
    })?;
    ensure!(!scores.is_empty(), "none of these seeds has such a job");
    scores.sort_by_key(|score| score.seed);
    tables::print(&scores, options.verbose);
    Ok(())
}

/// Takes seeds until none is left.
fn score_seeds(options: &Options, seeds: &Mutex<Range<u64>>) -> Result<Vec<JobScore>> {
    let mut scores = Vec::new();
    for seed in std::iter::from_fn(|| seeds.lock().ok()?.next()) {
        if let Some(job) = chosen_job(options, seed) {
            scores.push(score_job(options, &job).with_context(|| job.to_string())?);
        }
    }
    Ok(scores)
}

fn chosen_job(options: &Options, seed: u64) -> Option<Job> {
    let pairing = if options.masking { Pairing::Masking } else { Pairing::Adding };
    let job = Job::draw(seed, options.most_ranks.unwrap_or(usize::MAX), pairing)?;
    let is_chosen = match options.only {
        Some(kind) => job.planted.iter().any(|planted| planted.fault.kind == kind),
        None => !options.only_healthy || job.planted.is_empty(),
    };
    is_chosen.then_some(job)
}

fn score_job(options: &Options, job: &Job) -> Result<JobScore> {
    let temporary = tempfile::tempdir()?;
    let input = options.keep.as_deref().unwrap_or(temporary.path()).join(job.seed.to_string());
    std::fs::create_dir_all(&input).with_context(|| format!("can't make {}", input.display()))?;
    let outcome = simulation::simulate(&job.program, &job.faults());
    recording::write(job, &outcome, &input)?;
    std::fs::write(
        input.with_extension("txt"),
        format!("{job}\nThe steady step takes {:.0} us.\n", outcome.step / 1e3),
    )?;
    let output = report(&options.binary, &input)?;
    if options.keep.is_some() {
        std::fs::write(input.with_extension("json"), &output.stdout)?;
    }
    let report = if output.status.success() {
        serde_json::from_slice(&output.stdout).context("the report is not the JSON that was expected")?
    } else {
        Report::of_failure(&output)
    };
    Ok(JobScore::new(job, &report, outcome.step))
}

fn report(binary: &Path, input: &Path) -> Result<Output> {
    let output = Command::new(binary).arg("report").arg(input).arg("--json").output();
    output.with_context(|| format!("can't run {}", binary.display()))
}
