//! What each format implements.

use super::text::{self, Decoded};
use crate::model::{Interval, LocalTime, Progress, Rank, RankInfo, Selection, Shows, Sink, Summary, TIMELINE_START};
use anyhow::Result;
use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A file says what it is within so many bytes of its start, once it is decompressed.
const HEAD_BYTES: u64 = 4 << 20;
/// Most files say it within so many.
const START_BYTES: u64 = 16 << 10;

/// Opens all the files of a format as one input. They are sorted by path. `earlier` describes the inputs of the formats
/// that are before it in the list.
type Open = fn(files: Vec<PathBuf>, options: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>>;

pub struct Format {
    /// For messages, such as `a PyTorch trace`.
    pub name: &'static str,
    /// Whether a file has this format. The first format in the list that says so gets the file.
    pub recognises: fn(&Candidate) -> Result<bool>,
    pub open: Open,
}

/// An error of `Format::recognises`: the file is meant to have that format, and nothing of it can be read. The text says
/// why, such as `it has no whole chunk`.
#[derive(Debug)]
pub struct Unusable(pub &'static str);

impl fmt::Display for Unusable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

/// A file whose format is being looked for. Its bytes are read when a format first asks, and come decompressed, and as
/// UTF-8 if they are text.
pub struct Candidate<'a> {
    pub path: &'a Path,
    start: OnceCell<Decoded>,
    head: OnceCell<Decoded>,
}

impl Candidate<'_> {
    pub fn new(path: &Path) -> Candidate<'_> {
        Candidate { path, start: OnceCell::new(), head: OnceCell::new() }
    }

    /// At least its first `START_BYTES`, if it has so many.
    pub fn start(&self) -> Result<&[u8]> {
        let start = read_once(&self.start, self.path, START_BYTES)?;
        // Damage to the compression is better found now, when the file can still be left out with a warning.
        if start.is_compressed { self.head() } else { Ok(&start.bytes) }
    }

    /// Its first `HEAD_BYTES`.
    pub fn head(&self) -> Result<&[u8]> {
        Ok(&read_once(&self.head, self.path, HEAD_BYTES)?.bytes)
    }

    /// Its first byte that isn't white space. None for our own timelines, which are no input.
    pub fn first_byte(&self) -> Result<Option<u8>> {
        let start = self.start()?;
        if start.starts_with(TIMELINE_START.as_bytes()) {
            return Ok(None);
        }
        match start.trim_ascii_start().first() {
            Some(&first) => Ok(Some(first)),
            None => Ok(self.head()?.trim_ascii_start().first().copied()),
        }
    }

    /// Whether its head contains a text.
    pub fn has(&self, text: &str) -> Result<bool> {
        let finder = memchr::memmem::Finder::new(text);
        Ok(finder.find(self.start()?).is_some() || finder.find(self.head()?).is_some())
    }
}

fn read_once<'a>(cell: &'a OnceCell<Decoded>, path: &Path, limit: u64) -> Result<&'a Decoded> {
    if let Some(decoded) = cell.get() {
        return Ok(decoded);
    }
    // Such a file is still being written, or never was finished, so nothing in it counts.
    let is_partial = path.extension().is_some_and(|extension| extension == "partial");
    let decoded = text::read(path, Some(if is_partial { 0 } else { limit }))?;
    Ok(cell.get_or_init(|| decoded))
}

/// The files of one format. An input holds as little as it can, and reads its files anew for each stream.
pub trait Input: Send + Sync {
    fn describe(&self) -> &Description;

    /// There is at least one sink. Of sinks that write in order, there are at most `Description::most_ordered_sinks`.
    /// A sink's failure comes back as the `io::Error` that it was, with no context, and the input's own names the file.
    fn stream(&self, sinks: &mut [&mut dyn Sink], progress: Progress) -> Result<Summary>;
}

/// What is known of an input before its events are read.
#[derive(Default)]
pub struct Description {
    pub shows: Shows,
    /// All of its ranks, or none if they are known only from its events. These need not be streamed again.
    pub ranks: BTreeMap<Rank, RankInfo>,
    /// The ids of its processes, if it knows them.
    pub pids: BTreeSet<u32>,
    /// For an input that tells a job's attempts apart: a name that is the same whenever one host's part of this attempt
    /// is read.
    pub attempt: Option<String>,
    /// The time of the selected steps, if it knows its steps already.
    pub selected_steps: Option<Interval<LocalTime>>,
    /// Where it begins, if it has left out what is older than `Options::recent` asks for.
    pub recent_window: Option<RecentWindow>,
    /// How many bytes a stream reports as its progress, or 0 if it reports none.
    pub bytes: u64,
    /// It has at least so many spans.
    pub least_spans: u64,
    /// How many sinks that write in order it can keep busy. 0 counts as 1.
    pub most_ordered_sinks: usize,
}

#[derive(Clone, Default)]
pub struct Options {
    /// Which attempt of a job that ran more than once, from 1 for the oldest. The default is the newest.
    pub attempt: Option<usize>,
    /// The npkit_event.h of an NPKit dump from MSCCL++ or a fork.
    pub npkit_header: Option<PathBuf>,
    /// An input may leave out what this doesn't select, but need not.
    pub selection: Selection,
    /// For following a job that is still running.
    pub recent: Option<Recent>,
}

/// Asks for only the latest activity of a job.
#[derive(Clone)]
pub struct Recent {
    pub length: Duration,
    /// The start of an earlier window, which is to stay in view as long as the attempt is the same.
    pub held: Option<RecentWindow>,
}

#[derive(Clone, PartialEq)]
pub struct RecentWindow {
    pub attempt: String,
    pub start: LocalTime,
}
