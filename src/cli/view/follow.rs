//! Keeps the latest reading of a job, and reads it again when its files change.

use crate::analysis::slowness::Model;
use crate::analysis::{Options, Rules, operations};
use crate::cli::inputs::InputArgs;
use crate::export::{Worded, html};
use crate::model::Job;
use crate::profile::{Inputs, analyse};
use anyhow::Result;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

const INTERVAL: Duration = Duration::from_secs(1);

/// The job as it was at one time.
pub struct Reading {
    pub job: Job,
    pub report: Worded,
    pub page: String,
    warmup: usize,
    /// It is as large as the job, so it is made only when a question needs it.
    model: OnceLock<Model>,
}

impl Reading {
    fn new(inputs: Inputs, options: &Options, version: u64) -> Result<Reading> {
        let job = inputs.job()?;
        let report = Worded { input_names: inputs.names(), ..analyse(&job, options.clone()) };
        let page = html::served_page(&report, html::Live { version });
        Ok(Reading { job, report, page, warmup: options.warmup, model: OnceLock::new() })
    }

    pub fn model(&self) -> &Model {
        self.model
            .get_or_init(|| Model::new(&self.job, &operations::measure(&self.job, self.warmup, &Rules::default())))
    }
}

/// What the page asks for, to learn whether it is up to date.
#[derive(Clone, Default, Serialize)]
pub struct Status {
    version: u64,
    /// Why the files could not be read the last time.
    error: Option<String>,
}

struct State {
    reading: Arc<Reading>,
    status: Status,
    files: Files,
}

pub struct Followed {
    pub inputs: InputArgs,
    options: Options,
    state: Mutex<State>,
}

impl Followed {
    pub fn open(inputs: InputArgs, options: Options) -> Result<Followed> {
        let files = Files::of(inputs.paths());
        let reading = Arc::new(Reading::new(inputs.open()?, &options, 0)?);
        Ok(Followed { inputs, options, state: Mutex::new(State { reading, status: Status::default(), files }) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn latest(&self) -> Arc<Reading> {
        Arc::clone(&self.state().reading)
    }

    pub fn status(&self) -> Status {
        self.state().status.clone()
    }

    pub fn follow(&self) -> ! {
        loop {
            let started = Instant::now();
            self.look();
            // A large job's folder gets as much rest as it took to read.
            std::thread::sleep(INTERVAL.max(started.elapsed()));
        }
    }

    fn look(&self) {
        let files = Files::of(self.inputs.paths());
        if files == self.state().files {
            return;
        }
        let version = self.status().version + 1;
        let reading = self.inputs.open_quietly().and_then(|inputs| Reading::new(inputs, &self.options, version));
        // Freeing the previous reading may take seconds, for which the lock must not be held.
        let _previous = self.latest();
        let mut state = self.state();
        state.files = files;
        match reading {
            Ok(reading) => {
                state.reading = Arc::new(reading);
                state.status = Status { version, error: None };
            }
            Err(error) => state.status.error = Some(format!("{error:#}")),
        }
    }
}

/// The files and folders below the inputs, by their paths without links.
#[derive(Default, PartialEq)]
struct Files(BTreeMap<PathBuf, FileVersion>);

#[derive(PartialEq)]
struct FileVersion {
    bytes: u64,
    modified: Option<SystemTime>,
}

impl Files {
    fn of(paths: &[PathBuf]) -> Files {
        let mut files = Files::default();
        for path in paths {
            files.add(path);
        }
        files
    }

    fn add(&mut self, path: &Path) {
        let (Ok(path), Ok(metadata)) = (path.canonicalize(), path.metadata()) else { return };
        let version = FileVersion { bytes: metadata.len(), modified: metadata.modified().ok() };
        if self.0.insert(path.clone(), version).is_none() && metadata.is_dir() {
            for entry in fs::read_dir(path).into_iter().flatten().flatten() {
                self.add(&entry.path());
            }
        }
    }
}
