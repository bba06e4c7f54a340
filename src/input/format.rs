//! What each format implements.

use super::compression::{self, Use};
use super::footprint::Footprint;
use super::scratch::Scratch;
use super::text::{self, Decoded};
use crate::model::{Interval, LocalTime, Progress, Rank, RankInfo, Selection, Shows, Sink, Summary, TIMELINE_START};
use anyhow::Result;
use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, ErrorKind};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A file says what it is within so many bytes of its start, once it is decompressed.
const HEAD_BYTES: u64 = 4 << 20;
/// Most files say it within so many.
const START_BYTES: u64 = 16 << 10;

/// Opens the files of a format as one input. They are sorted by path, are of one run, and have no copies among them.
/// `earlier` describes the inputs of the formats that are before it in the list.
///
/// The members of an archive come as files in a scratch folder, under their own names. Warnings, notes and errors may
/// name any path with `display()`, and the user sees the archive and the member. A file may be compressed, unless
/// `recognises` has called `Candidate::on_disk`, so `text::read`, `text::map` or `text::stream` must read it.
type Open = fn(files: Vec<PathBuf>, options: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>>;

pub struct Format {
    /// For messages, such as `a PyTorch trace`.
    pub name: &'static str,
    /// Whether a file has this format. The first format in the list that says so gets the file.
    pub recognises: fn(&Candidate) -> Result<bool>,
    pub open: Open,
    pub runs: Runs,
}

/// How the files of two runs in one tree are told apart.
pub enum Runs {
    /// `open` gets the files of all runs, and keeps them apart itself.
    ByReader,
    /// `open` gets the files of one run. Two files that differ and hold the same place are of different runs, and so are
    /// their folders. The user is told which runs there are, and chooses with `--attempt`.
    ByFile {
        /// The part of a run that the file holds, such as its rank, from its name or its start. This is asked of every
        /// file, so it must be cheap. Files with different places are never taken for copies of each other.
        place: fn(&Candidate) -> Option<String>,
        /// This is asked only if there are several files, and a place is unknown or is held twice. So it may read the
        /// whole file. An error counts as `Origin::default()`.
        origin: fn(&Path) -> Result<Origin>,
    },
}

/// What a file says about the run that wrote it. A format leaves out what it doesn't know.
#[derive(Clone, Default)]
pub struct Origin {
    /// Further places that the file holds, such as each of its ranks.
    pub places: Vec<String>,
    /// Such as the host and the pid. One process may hold its place in several files of a folder, as when it is profiled
    /// twice.
    pub process: Option<String>,
    /// The numbers of its steps. Pids repeat in containers, so a process's files in different folders are of one run
    /// only if they have different steps.
    pub steps: Option<RangeInclusive<u64>>,
    /// Names that only one run has, such as the hashes of NCCL's communicators. Files that these don't link, directly or
    /// through other files, are of different runs unless their times overlap.
    pub ids: Vec<String>,
    /// From its first event to its last, on the wall clock. It says which run is the newest.
    pub time: Option<Interval<LocalTime>>,
    /// For a format that has no wall clock.
    pub uptime: Option<Uptime>,
}

/// When and where a process communicated. The processes of one run that share a host do so at the same time.
#[derive(Clone)]
pub struct Uptime {
    pub host: String,
    /// On that host's own clock.
    pub time: Interval<LocalTime>,
    pub gpus: BTreeSet<u32>,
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
    scratch: &'a Scratch,
    start: OnceCell<Decoded>,
    head: OnceCell<Decoded>,
    decompressed: OnceCell<Decompressed>,
}

/// A compressed file's bytes, as a file in the scratch folder.
pub struct Decompressed {
    pub path: PathBuf,
    pub is_cut: bool,
}

impl<'a> Candidate<'a> {
    pub fn new(path: &'a Path, scratch: &'a Scratch) -> Candidate<'a> {
        Candidate { path, scratch, start: OnceCell::new(), head: OnceCell::new(), decompressed: OnceCell::new() }
    }

    pub fn is_compressed(&self) -> Result<bool> {
        Ok(read_once(&self.start, self.path, START_BYTES)?.is_compressed)
    }

    /// An uncompressed file with its bytes and its name, for a format that is read in place, such as SQLite. Once this
    /// has been called, `Format::open` gets that file. It may decompress all of the file, so look at `start` first.
    pub fn on_disk(&self) -> Result<&Path> {
        if !self.is_compressed()? {
            return Ok(self.path);
        }
        if let Some(decompressed) = self.decompressed.get() {
            return Ok(&decompressed.path);
        }
        let path = self.scratch.place_for(self.path)?;
        let is_cut = match io::copy(&mut compression::open(self.path, Use::Kept)?.reader, &mut File::create(&path)?) {
            Ok(_) => false,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => true,
            Err(error) => return Err(error.into()),
        };
        Ok(&self.decompressed.get_or_init(|| Decompressed { path, is_cut }).path)
    }

    /// For a file that another program must convert: `write` makes a file at the path that it is given, and
    /// `Format::open` gets that file in place of this one.
    pub fn convert(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let path = self.scratch.place_for(self.path)?;
        write(&path)?;
        self.decompressed.get_or_init(|| Decompressed { path, is_cut: false });
        Ok(())
    }

    /// What `on_disk` or `convert` has made, if anything.
    pub fn into_decompressed(self) -> Option<Decompressed> {
        self.decompressed.into_inner()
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

    /// Whether it is text that contains one of these texts, however far from its start. This may read all of the file, so
    /// a format that asks belongs at the end of the list.
    pub fn has_anywhere(&self, texts: &[&str]) -> Result<bool> {
        let head = self.head()?;
        if contains_any(head, texts) {
            return Ok(true);
        }
        // A checkpoint or a data set may be huge, and has a NUL near its start.
        if head.is_empty() || self.start()?.iter().take(START_BYTES as usize).any(|&byte| byte == 0) {
            return Ok(false);
        }
        match stream_contains_any(&mut text::stream(self.path)?, texts) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
            outcome => Ok(outcome?),
        }
    }
}

fn contains_any(bytes: &[u8], texts: &[&str]) -> bool {
    texts.iter().any(|text| memchr::memmem::find(bytes, text.as_bytes()).is_some())
}

fn stream_contains_any(reader: &mut dyn BufRead, texts: &[&str]) -> io::Result<bool> {
    let longest = texts.iter().map(|text| text.len()).max().unwrap_or(0);
    let mut window = Vec::new();
    loop {
        let block = reader.fill_buf()?;
        let length = block.len();
        window.extend_from_slice(block);
        reader.consume(length);
        if length == 0 || contains_any(&window, texts) {
            return Ok(length > 0);
        }
        // A text may lie across two blocks.
        window.drain(..window.len().saturating_sub(longest));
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

    /// Like `stream`, for a job with several inputs. It streams nothing unless `admit` returns true.
    fn stream_if(&self, admit: Admit, sinks: &mut [&mut dyn Sink], progress: Progress) -> Result<Summary> {
        let description = self.describe();
        let mut footprint = Footprint::of_ranks(description.ranks.values());
        footprint.time = description.time;
        if admit(footprint) { self.stream(sinks, progress) } else { Ok(Summary::default()) }
    }
}

/// Says whether an input is of the same run as the job's earlier inputs.
pub type Admit<'a> = &'a dyn Fn(Footprint) -> bool;

/// What is known of an input before its events are read.
#[derive(Default)]
pub struct Description {
    pub shows: Shows,
    /// All of its ranks, or none if they are known only from its events. These need not be streamed again.
    pub ranks: BTreeMap<Rank, RankInfo>,
    /// The ids of its processes, if it knows them.
    pub pids: BTreeSet<u32>,
    /// From its first event to its last, if it knows that already.
    pub time: Option<Interval<LocalTime>>,
    /// For an input that tells a job's attempts apart: a name that is the same whenever one host's part of this attempt
    /// is read.
    pub attempt: Option<String>,
    /// For such an input: the folders that hold only other attempts, as absolute paths.
    pub folders_of_other_runs: Vec<PathBuf>,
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
    /// The job began before that.
    pub has_earlier: bool,
}
