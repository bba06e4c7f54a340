//! The arguments of every command that reads a job.

use crate::load::{Loaded, Request, load};
use crate::model::Timeline;
use crate::model::collect::Depth;
use crate::model::selection::Selection;
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(clap::Args)]
pub struct Inputs {
    /// Captures, PyTorch traces, NPKit or Flight Recorder dumps, Inspector logs or tt-metal profiles, or folders with them
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Which attempt of a job that ran more than once, from 1 for the oldest [default: the newest]
    #[arg(long, value_name = "N")]
    attempt: Option<usize>,
    /// The npkit_event.h of an NPKit dump from MSCCL++ or a fork
    #[arg(long, value_name = "FILE", alias = "npkit_event_header_path")]
    npkit_header: Option<PathBuf>,
}

impl Inputs {
    pub fn of(path: &Path) -> Inputs {
        Inputs { inputs: vec![path.to_owned()], attempt: None, npkit_header: None }
    }

    pub fn load(&self, depth: Depth) -> Result<Loaded> {
        self.load_part(Selection::default(), depth)
    }

    pub fn load_part(&self, selection: Selection, depth: Depth) -> Result<Loaded> {
        load(
            &self.inputs,
            &Request { attempt: self.attempt, npkit_header: self.npkit_header.as_deref(), selection },
            depth,
        )
    }

    /// The captures alone, on their hosts' own clocks.
    pub fn timeline(&self) -> Result<Timeline> {
        self.recent_timeline(None)
    }

    /// The same, but with `last` it may lack what is older than that.
    pub fn recent_timeline(&self, last: Option<Duration>) -> Result<Timeline> {
        let found = crate::input::find_recent(&self.inputs, last)?;
        ensure!(!found.streams.is_empty(), "the input has no capture of cclscope's own");
        Timeline::new(found.streams, self.attempt, found.warnings)
    }

    /// Fails if writing there would destroy an input.
    pub fn protect(&self, output: &Path) -> Result<()> {
        let Some(target) = output.canonicalize().ok().filter(|target| target.is_file()) else { return Ok(()) };
        let is_among =
            self.inputs.iter().filter_map(|input| input.canonicalize().ok()).any(|input| target.starts_with(input));
        ensure!(
            !is_among || !crate::import::detect(&target).is_ok_and(|format| format.is_some()),
            "{} is one of the inputs, and would be overwritten",
            output.display()
        );
        Ok(())
    }
}
