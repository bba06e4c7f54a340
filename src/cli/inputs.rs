//! The arguments of every command that reads a job.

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
        let options =
            Options { attempt: self.attempt, npkit_header: self.npkit_header.clone(), selection, recent: None };
        Ok(Inputs::open(&self.inputs, &options)?.with_progress_bar())
    }
}
