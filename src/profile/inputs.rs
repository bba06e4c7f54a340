//! A job's opened inputs, and all that is made by streaming them. The commands use this where they need no report.

use super::path_choice::PathChoice;
use crate::assemble::{self, DetailChoice};
use crate::export::parquet;
use crate::export::timeline::{Filter, Timeline, TimelineFormat, WrittenTimeline};
use crate::input::{self, Description, Input, RecentWindow, Scratch};
use crate::model::{Job, LocalTime, Progress, Selection, Sink, Summary};
use anyhow::{Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A smaller input is done before a progress bar could be read.
const LONG_WORK_BYTES: u64 = 2 << 20;
/// Up to these sizes, reading an input once more and whole takes about a second.
const MOST_SMALL_FILE_BYTES: u64 = 64 << 20;
const MOST_SMALL_SPANS: u64 = 100_000;

pub struct Inputs {
    /// As the user gave them.
    paths: Vec<PathBuf>,
    inputs: Vec<Box<dyn Input>>,
    /// About the files that are left out.
    warnings: Vec<String>,
    scratch: Arc<Scratch>,
    file_bytes: u64,
    selection: Selection,
    shows_progress: bool,
}

impl Inputs {
    pub fn open(paths: &[PathBuf], options: &input::Options) -> Result<Inputs> {
        ensure!(!paths.is_empty(), "no input was given");
        let input::Opened { inputs, warnings, scratch, file_bytes } = input::open(paths, options)?;
        Ok(Inputs {
            paths: paths.to_vec(),
            inputs,
            warnings,
            scratch,
            file_bytes,
            selection: options.selection.clone(),
            shows_progress: false,
        })
    }

    /// Long work then shows a bar on the terminal.
    pub fn with_progress_bar(self) -> Inputs {
        Inputs { shows_progress: true, ..self }
    }

    /// Removes what was unpacked, after which the inputs can't be read again. Dropping them does that too.
    pub fn remove_scratch(&self) {
        self.scratch.remove();
    }

    /// The last part of the first few paths. A page is sent to others, who need not learn the rest.
    pub fn names(&self) -> String {
        const MOST_NAMES: usize = 3;
        let names = Vec::from_iter(self.paths.iter().take(MOST_NAMES).map(|path| Inputs::name_of(path))).join(", ");
        if self.paths.len() > MOST_NAMES {
            format!("{names} and {} more", self.paths.len() - MOST_NAMES)
        } else {
            names
        }
    }

    pub fn name_of(path: &Path) -> String {
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        absolute.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
    }

    fn descriptions(&self) -> impl Iterator<Item = &Description> {
        self.inputs.iter().map(|input| input.describe())
    }

    /// Where the inputs begin, if older activity was left out.
    pub fn recent_window(&self) -> Option<&RecentWindow> {
        self.descriptions().find_map(|description| description.recent_window.as_ref())
    }

    pub fn least_spans(&self) -> u64 {
        self.descriptions().map(|description| description.least_spans).fold(0, u64::saturating_add)
    }

    pub fn is_small(&self) -> bool {
        self.file_bytes <= MOST_SMALL_FILE_BYTES && self.least_spans() <= MOST_SMALL_SPANS
    }

    fn with_progress<T>(&self, work: impl FnOnce(Progress) -> T) -> T {
        let bytes = self.descriptions().map(|description| description.bytes).sum();
        let mut bar = ProgressBar::hidden();
        if self.shows_progress && bytes >= LONG_WORK_BYTES {
            let style = ProgressStyle::with_template("Reading {wide_bar} {percent:>3}%, {eta} left");
            bar = ProgressBar::new(bytes).with_style(style.expect("the template is valid"));
        }
        let outcome = work(&|bytes| bar.inc(bytes));
        bar.finish_and_clear();
        outcome
    }

    /// The job with each rank's times on its own clock.
    pub fn local_job(&self) -> Result<Job<LocalTime>> {
        self.with_progress(|progress| assemble::gather(&self.inputs, self.warnings.clone(), &self.selection, progress))
    }

    pub fn job(&self) -> Result<Job> {
        Ok(assemble::align(self.local_job()?))
    }

    /// A job that has the chosen operations in detail, and little else.
    pub fn detail(&self, choice: DetailChoice) -> Result<Job> {
        let local =
            self.with_progress(|progress| assemble::detail(&self.inputs, self.warnings.clone(), choice, progress));
        Ok(assemble::align(local?))
    }

    /// Streams one input after another.
    pub fn stream(&self, sinks: &mut [&mut dyn Sink]) -> Result<Summary> {
        let mut all = Summary { warnings: self.warnings.clone(), ..Summary::default() };
        self.with_progress(|progress| {
            for input in &self.inputs {
                all.absorb(input.stream(sinks, progress)?);
            }
            Ok(all)
        })
    }

    pub fn write_timeline(&self, path: &Path, critical_path: &PathChoice) -> Result<WrittenTimeline> {
        let format = TimelineFormat::of(path).map_err(|cause| anyhow!("can't write {}: {cause}", path.display()))?;
        self.protect(path)?;
        let outline = self.with_progress(|progress| assemble::outline(&self.inputs, &self.selection, progress))?;
        let job = assemble::align(outline);
        let known_steps = self.descriptions().find_map(|description| description.selected_steps);
        // All lanes of a rank must go to one sink, and several inputs would each deal the ranks out in its own way.
        let sinks = match &self.inputs[..] {
            [input] => input.describe().most_ordered_sinks.max(1),
            _ => 1,
        };
        let timeline = Timeline { job: &job, filter: Filter::new(&job, self.selection.clone(), known_steps)?, sinks };
        timeline.write(path, format, |sinks| {
            let mut summary = self.stream(sinks)?;
            match critical_path {
                PathChoice::Drawn(of_job, of_collectives) => {
                    of_job.stream(sinks[0])?;
                    of_collectives.stream(sinks[0])?;
                }
                PathChoice::TooLarge => summary.notes.push(
                    "The critical path is left out, since finding it takes the memory of a report. --critical-path draws it."
                        .to_owned(),
                ),
                PathChoice::LeftOut => {}
            }
            Ok(summary)
        })
    }

    /// `job` is what `local_job` gave.
    pub fn write_parquet(&self, job: &Job<LocalTime>, folder: &Path) -> Result<parquet::Written> {
        let attempt = self.descriptions().find_map(|description| description.attempt.as_deref());
        let mut export = parquet::Export::new(job, folder, attempt)?;
        self.stream(&mut [&mut export])?;
        export.finish()
    }

    /// Fails if writing to that path would destroy an input.
    pub fn protect(&self, output: &Path) -> Result<()> {
        let Some(target) = output.canonicalize().ok().filter(|target| target.is_file()) else { return Ok(()) };
        let is_among =
            self.paths.iter().filter_map(|path| path.canonicalize().ok()).any(|path| target.starts_with(path));
        ensure!(
            !is_among || !input::is_input(&target),
            "{} is one of the inputs, and would be overwritten. Choose another name for the output",
            output.display()
        );
        Ok(())
    }
}
