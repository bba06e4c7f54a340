//! The arguments of every command that reads a job.

use super::progress;
use crate::input::Options;
use crate::model::Selection;
use crate::profile::Inputs;
use anyhow::Result;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct InputArgs {
    /// Captures, other tools' files (PyTorch, Nsight Systems, rocprofv3, NCCL's logs and more), or folders and archives of them
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Which attempt of a job that ran more than once, from 1 for the oldest [default: the newest]
    #[arg(long, value_name = "N")]
    attempt: Option<usize>,
    /// The npkit_event.h of an NPKit dump from MSCCL++ or a fork
    #[arg(long, value_name = "FILE", alias = "npkit_event_header_path")]
    npkit_header: Option<PathBuf>,
}

impl InputArgs {
    pub fn of(path: &Path) -> InputArgs {
        InputArgs { inputs: vec![path.to_owned()], attempt: None, npkit_header: None }
    }

    pub fn open(&self) -> Result<Inputs> {
        self.open_part(Selection::default())
    }

    pub fn open_part(&self, selection: Selection) -> Result<Inputs> {
        let options = self.options(selection);
        Ok(progress::during("Opening the inputs", || Inputs::open(&self.inputs, &options))?.with_progress_bar())
    }

    /// These arguments, as the user would type them again. Many inputs are only hinted at.
    pub fn as_typed(&self) -> String {
        const MOST_CHARACTERS: usize = 60;
        let mut words = Vec::from_iter(self.inputs.iter().map(|path| path.display().to_string()));
        if let Some(attempt) = self.attempt {
            words.extend(["--attempt".to_owned(), attempt.to_string()]);
        }
        if let Some(header) = &self.npkit_header {
            words.extend(["--npkit-header".to_owned(), header.display().to_string()]);
        }
        let typed = shlex::try_join(words.iter().map(String::as_str)).ok();
        typed.filter(|text| self.inputs.len() == 1 || text.len() <= MOST_CHARACTERS).unwrap_or("INPUT...".to_owned())
    }

    /// Without a progress bar.
    pub fn open_quietly(&self) -> Result<Inputs> {
        Inputs::open(&self.inputs, &self.options(Selection::default()))
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.inputs
    }

    fn options(&self, selection: Selection) -> Options {
        Options { attempt: self.attempt, npkit_header: self.npkit_header.clone(), selection, recent: None }
    }
}
