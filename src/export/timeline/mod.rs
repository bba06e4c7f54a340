//! A timeline for Perfetto: a process for each rank, a thread for each lane, and arrows between the ranks.
//!
//! The spans are never held. They are corrected, filtered and encoded as the inputs stream them.

mod arguments;
mod arrows;
mod collective_paths;
mod critical_path;
mod encoder;
mod filter;
mod json;
mod layout;
mod operations;
mod perfetto;
mod protobuf;

pub use collective_paths::DrawnCollectives;
pub use critical_path::DrawnPath;
pub use filter::Filter;

use super::file::Replacement;
use super::pipe::{Compression, Pipe};
use crate::model::{Job, Sink, Summary};
use anyhow::Result;
use encoder::{Encoder, Share};
use layout::{Layout, SharedFile};
use serde_json::{Value, json};
use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub enum TimelineFormat {
    Json,
    GzippedJson,
    Perfetto,
}

impl TimelineFormat {
    /// An error is for the user.
    pub fn of(path: &Path) -> Result<TimelineFormat, &'static str> {
        let name = path.as_os_str().as_encoded_bytes();
        if name.ends_with(b".json") {
            Ok(TimelineFormat::Json)
        } else if name.ends_with(b".json.gz") {
            Ok(TimelineFormat::GzippedJson)
        } else if name.ends_with(b".pftrace") {
            Ok(TimelineFormat::Perfetto)
        } else {
            Err("it must end in .json, .json.gz or .pftrace")
        }
    }
}

/// A timeline that is ready to be written.
pub struct Timeline<'a> {
    pub job: &'a Job,
    pub filter: Filter,
    /// How many sinks encode it side by side, each for ranks of its own.
    pub sinks: usize,
}

pub struct WrittenTimeline {
    pub ranks: usize,
    pub slices: u64,
    pub summary: Summary,
}

impl Timeline<'_> {
    /// `stream` gives the sinks all the inputs' spans.
    pub fn write(
        &self,
        path: &Path,
        format: TimelineFormat,
        stream: impl FnOnce(&mut [&mut dyn Sink]) -> Result<Summary>,
    ) -> Result<WrittenTimeline> {
        let file = Replacement::new(path)?;
        match format {
            TimelineFormat::Json => self.encode::<json::Json>(Pipe::new(file, Compression::None), stream),
            TimelineFormat::GzippedJson => self.encode::<json::Json>(Pipe::new(file, Compression::Gzip), stream),
            TimelineFormat::Perfetto => {
                self.encode::<perfetto::Perfetto>(Pipe::new(file, Compression::EachBuffer(perfetto::compress)), stream)
            }
        }
    }

    fn encode<E: Encoder>(
        &self,
        pipe: Pipe,
        stream: impl FnOnce(&mut [&mut dyn Sink]) -> Result<Summary>,
    ) -> Result<WrittenTimeline> {
        let file = SharedFile::new(pipe);
        let count = self.sinks as u64;
        let new_layout = |index| Layout::<E>::new(&file, Share { index, count }, self.job, &self.filter);
        let mut layouts = Vec::from_iter((0..count).map(new_layout));
        layouts[0].begin_file()?;

        let mut summary = stream(&mut Vec::from_iter(layouts.iter_mut().map(|layout| layout as &mut dyn Sink)))?;
        operations::draw(self.job, &mut layouts[0])?;
        add_new_lines(&mut summary.warnings, &self.job.warnings);
        add_new_lines(&mut summary.notes, &self.job.notes);

        let mut slices = 0;
        for layout in &mut layouts {
            slices += layout.end_share()?;
        }
        slices += layouts[0].join_waiting_arrows();
        layouts[0].end_file(&self.metadata(slices, &summary))?;
        drop(layouts);
        file.finish()?;
        Ok(WrittenTimeline { ranks: self.job.ranks.len(), slices, summary })
    }

    fn metadata(&self, slices: u64, summary: &Summary) -> Value {
        let mut gpu_clock_errors = Vec::new();
        for (rank, nanos) in &summary.gpu_clock_errors {
            gpu_clock_errors.push(json!({"rank": rank, "us": nanos.map(|nanos| nanos.ceil() / 1e3)}));
        }
        let mut clock_errors = Vec::new();
        for (rank, data) in &self.job.ranks {
            clock_errors.push(json!({"rank": rank, "us": data.clock_error.map(|nanos| nanos as f64 / 1e3)}));
        }
        json!({
            "cclscope": env!("CARGO_PKG_VERSION"),
            // As text, since a double would round it.
            "origin_unix_ns": self.filter.origin.0.to_string(),
            "slices": slices,
            "lost_events": summary.lost_events,
            "gpu_clock_errors": gpu_clock_errors,
            "clock_errors": clock_errors,
            "notes": summary.notes,
            "warnings": summary.warnings,
        })
    }
}

fn add_new_lines(known: &mut Vec<String>, more: &[String]) {
    for line in more {
        if !known.contains(line) {
            known.push(line.clone());
        }
    }
}
