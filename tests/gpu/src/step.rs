//! What each step of the check works with: it runs jobs, with and without recording, until its deadline.

use crate::machine::Machine;
use crate::trace::Trace;
use crate::{Args, process};
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

/// A further round is begun only if the time left is so many times that of the last.
const ROUND_MARGIN: f64 = 1.5;
const MOST_ROUNDS: usize = 3;

/// What a step found, or why it could not be made.
pub enum Outcome {
    Passed(String),
    Skipped(String),
}

pub struct Step<'a> {
    pub machine: &'a Machine,
    pub args: &'a Args,
    pub deadline: Instant,
}

pub struct Recorded {
    pub printed: String,
    pub trace: Trace,
}

/// The job's result is its last line. Libraries may print before it.
pub fn last_line(printed: &str) -> &str {
    printed.lines().last().unwrap_or_default().trim()
}

pub fn preload(job: &mut Command, library: &Path) -> Result<()> {
    job.env("LD_PRELOAD", library.canonicalize().with_context(|| format!("can't find {}", library.display()))?);
    Ok(())
}

impl Step<'_> {
    /// Returns what the job printed.
    pub fn run(&self, job: &mut Command) -> Result<String> {
        process::run(job, self.deadline)
    }

    /// For a job with probes of its own.
    pub fn record(&self, job: &mut Command) -> Result<Recorded> {
        let folder = tempfile::tempdir()?;
        job.env("CCLSCOPE_DIR", folder.path()).env("CCLSCOPE_LIB", self.machine.file("libcclscope.so"));
        self.run_and_read(job, folder.path())
    }

    /// Runs an unchanged job under `cclscope run`, and makes it load `nccl` if that is given.
    pub fn profile(&self, job: &Command, nccl: Option<&Path>) -> Result<Recorded> {
        let folder = tempfile::tempdir()?;
        self.run_and_read(&mut self.under_cclscope(job, nccl, folder.path()), folder.path())
    }

    pub fn under_cclscope(&self, job: &Command, nccl: Option<&Path>, capture: &Path) -> Command {
        let mut wrapped = Command::new(self.machine.file("cclscope"));
        wrapped.args(["run", "-o"]).arg(capture);
        if let Some(nccl) = nccl {
            wrapped.arg("--nccl").arg(nccl);
        }
        wrapped.arg("--").arg(job.get_program()).args(job.get_args());
        for (name, value) in job.get_envs() {
            match value {
                Some(value) => wrapped.env(name, value),
                None => wrapped.env_remove(name),
            };
        }
        wrapped
    }

    fn run_and_read(&self, job: &mut Command, capture: &Path) -> Result<Recorded> {
        let printed = self.run(job)?;
        let file = capture.join("trace.json");
        self.run(Command::new(self.machine.file("cclscope")).arg("trace").arg(capture).arg("-o").arg(&file))?;
        let trace = Trace::read(&file)?;
        ensure!(trace.is_whole(), "events were lost: {}", trace.warnings());
        Ok(Recorded { printed, trace })
    }

    /// Measures at least once, and again while there is time. Variants that take turns in a round share any drift.
    pub fn in_rounds<T>(&self, mut round: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
        let mut results = Vec::new();
        loop {
            let start = Instant::now();
            results.push(round()?);
            let has_time = Instant::now() + start.elapsed().mul_f64(ROUND_MARGIN) < self.deadline;
            if self.args.quick || results.len() == MOST_ROUNDS || !has_time {
                return Ok(results);
            }
        }
    }
}
