//! The public API, over all the other layers.

mod error;
mod inputs;
mod path_choice;
mod report_file;

pub use error::Error;
pub use inputs::Inputs;
pub use path_choice::PathChoice;
pub use report_file::{ReportFormat, save_report};

use crate::analysis::bandwidth::baseline::Baseline;
use crate::analysis::slowness::{Model, Question};
use crate::analysis::table::Table;
use crate::analysis::waits::{self, Limits, OpenedCollective, Which};
use crate::analysis::{self, Report, Rules, TABLES, operations};
use crate::assemble::DetailChoice;
use crate::export::what_if::{self, WordedAnswer};
use crate::export::{Finding, Unchecked, Verdict, WhatIf, Worded, kineto};
use crate::input;
use crate::model::{Job, Nanos};
use anyhow::anyhow;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// How to read and judge a job. These are the flags of `cclscope report`.
///
/// ```
/// let mut options = cclscope::Options::default();
/// options.warmup = 1;
/// let profile = cclscope::Profile::open_with(["tests/captures/v1/nccl"], &options)?;
/// # Ok::<(), cclscope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Which attempt of a job that ran more than once, from 1 for the oldest. The default is the newest.
    pub attempt: Option<usize>,
    /// The npkit_event.h of an NPKit dump from MSCCL++ or a fork.
    pub npkit_header: Option<PathBuf>,
    /// So many of the first operations of each kind and size count neither for performance nor for blame.
    pub warmup: usize,
    /// After how long a wait is a hang. The default is half a second, or twice the job's own long waits.
    pub hang_timeout: Option<Duration>,
    /// A good run to compare the bandwidth with: the output of nccl-tests, or an earlier capture.
    pub baseline: Option<PathBuf>,
}

/// One job, read and analysed.
///
/// The exports read the inputs again, so those must stay in place. Each export replaces its file only once the new one is
/// whole, and none overwrites an input.
pub struct Profile {
    inputs: Inputs,
    job: Job,
    warmup: usize,
    report: Worded,
}

impl Profile {
    /// Reads files, and all the inputs in folders, as one job.
    pub fn open(inputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Profile, Error> {
        Profile::open_with(inputs, &Options::default())
    }

    /// Like [`Profile::open`], with options.
    pub fn open_with(inputs: impl IntoIterator<Item = impl AsRef<Path>>, options: &Options) -> Result<Profile, Error> {
        let paths = Vec::from_iter(inputs.into_iter().map(|path| path.as_ref().to_owned()));
        let reading = input::Options {
            attempt: options.attempt,
            npkit_header: options.npkit_header.clone(),
            ..input::Options::default()
        };
        let hang_timeout = options.hang_timeout.map(|timeout| timeout.as_nanos().try_into().unwrap_or(Nanos::MAX));
        let inputs = Inputs::open(&paths, &reading).map_err(Error::new)?;
        let job = inputs.job().map_err(Error::new)?;
        let baseline = read_baseline(options.baseline.as_deref(), options.warmup, None).map_err(Error::new)?;
        let report = analyse(&job, analysis::Options { warmup: options.warmup, hang_timeout, baseline });
        let report = Worded { input_names: inputs.names(), ..report };
        Ok(Profile { inputs, job, warmup: options.warmup, report })
    }

    /// Whether the job has findings, is healthy, or could not be judged.
    pub fn verdict(&self) -> Verdict {
        self.report.verdict()
    }

    /// The checks that could not run on this input.
    pub fn unjudged(&self) -> &[Unchecked] {
        &self.report.unjudged
    }

    /// Replays the job with all these changes at once. They are the values of `cclscope what-if`'s `--fix`, such as
    /// `rank=2`, and of its `--scale`, such as `all_reduce=0.5`. An error lists the choices for a name that doesn't exist.
    pub fn what_if(&self, fixes: &[&str], scales: &[&str]) -> Result<WhatIf, Error> {
        let owned = |texts: &[&str]| texts.iter().map(|&text| text.to_owned()).collect();
        let answer = ask(&self.job, self.warmup, &Question { fixes: owned(fixes), scales: owned(scales) });
        let best = answer.map_err(Error::new)?.best.filter(|_| !fixes.is_empty() || !scales.is_empty());
        best.ok_or_else(|| Error::new(anyhow!("give something to fix or to scale")))
    }

    /// The parts of the critical path through the collective with that number, as the table `path_parts`. `comm` is an
    /// id, a name such as `comm2` or a role, and is needed if several communicators have the number. It reads the inputs
    /// again.
    pub fn path_of(&self, seq: u64, comm: Option<&str>) -> Result<Table, Error> {
        let job = self.inputs.detail(DetailChoice::Numbered(seq)).map_err(Error::new)?;
        let opened = open_collective(&job, &Which { comm: comm.map(str::to_owned), seq }, Limits::WHOLE_PATH);
        Ok(Table::new(opened.map_err(Error::new)?.parts))
    }

    /// What is wrong with the job: hangs first, and then the largest gain. [`Profile::verdict`] says whether an empty
    /// list is an all-clear.
    pub fn findings(&self) -> &[Finding] {
        &self.report.findings
    }

    /// Where the time goes, in sentences.
    pub fn summary(&self) -> &[String] {
        &self.report.summary
    }

    /// What is missing from the input or damaged in it, and so may make the results incomplete.
    pub fn warnings(&self) -> &[String] {
        &self.report.warnings
    }

    /// How to read the results.
    pub fn notes(&self) -> &[String] {
        &self.report.notes
    }

    /// All of the report's tables, also those that have no rows for this input.
    pub fn tables(&self) -> &[Table] {
        &self.report.tables
    }

    /// The table with that key, such as `collectives`. An error lists the keys.
    pub fn table(&self, key: &str) -> Result<&Table, Error> {
        let found = self.tables().iter().find(|table| table.key() == key);
        found.ok_or_else(|| Error::new(anyhow!("there is no table {key:?}: choose one of {}", TABLES.join(", "))))
    }

    /// Writes the report as `.html`, `.xlsx` or `.json`, or its `collectives` as `.csv` or `.parquet`.
    pub fn write_report(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.inputs.protect(path.as_ref()).map_err(Error::new)?;
        save_report(&self.report, path.as_ref(), None).map_err(Error::new)
    }

    /// Writes all ranks on one timeline, for Perfetto: `.json`, `.json.gz` or `.pftrace`. It shows the critical path
    /// of a job that has a finding of slowness.
    pub fn write_timeline(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.inputs.write_timeline(path.as_ref(), &PathChoice::if_slow(&self.job)).map(drop).map_err(Error::new)
    }

    /// Writes a PyTorch trace for each rank into a folder, for HTA and TraceLens.
    pub fn write_traces(&self, folder: impl AsRef<Path>) -> Result<(), Error> {
        kineto::write_all(&self.job, folder.as_ref()).map(drop).map_err(Error::new)
    }

    /// Writes the operations and spans into a folder as Parquet, on each host's own clock, for DuckDB and Spark.
    pub fn write_parquet(&self, folder: impl AsRef<Path>) -> Result<(), Error> {
        let job = self.inputs.local_job().map_err(Error::new)?;
        self.inputs.write_parquet(&job, folder.as_ref()).map(drop).map_err(Error::new)
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = formatter.debug_struct("Profile");
        fields.field("ranks", &self.job.ranks.len()).field("findings", &self.findings().len()).finish_non_exhaustive()
    }
}

/// Replays a job with the changes that a user asks about.
pub fn ask(job: &Job, warmup: usize, question: &Question) -> anyhow::Result<WordedAnswer> {
    let rules = &Rules::default();
    let model = Model::new(job, &operations::measure(job, warmup, rules));
    let answer = model.what_if(job, question, rules).map_err(|refusal| anyhow!(what_if::refusal(&refusal)))?;
    Ok(WordedAnswer::new(job, answer))
}

/// `job` is what [`Inputs::detail`] gives for the collective's number.
pub fn open_collective(job: &Job, which: &Which, limits: Limits) -> anyhow::Result<OpenedCollective> {
    let opened = waits::open(job, which, limits, &Rules::default());
    opened.map_err(|refusal| anyhow!(crate::export::waits::refusal(which, &refusal)))
}

/// Without a path it is empty. `output` is a file that will be written, and so must not be one of the baseline's.
pub fn read_baseline(path: Option<&Path>, warmup: usize, output: Option<&Path>) -> anyhow::Result<Baseline> {
    let Some(path) = path else { return Ok(Baseline::default()) };
    let inputs = Inputs::open(&[path.to_owned()], &input::Options::default())?;
    if let Some(output) = output {
        inputs.protect(output)?;
    }
    let baseline = Baseline::new(&inputs.job()?, warmup);
    anyhow::ensure!(
        !baseline.is_empty(),
        "{}: a baseline needs operations with their sizes and the times of all ranks",
        path.display()
    );
    Ok(baseline)
}

/// Runs every analysis, and words the results.
pub fn analyse(job: &Job, options: analysis::Options) -> Worded {
    Worded::new(Report::new(job, options), job)
}
