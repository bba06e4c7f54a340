//! An [`Input`] made from a plain function, for formats whose files are parsed into memory and then streamed.

use super::footprint::Footprint;
use super::format::{Admit, Description, Input};
use super::loose::LooseSpans;
use super::marked::Marks;
use super::text;
use super::warnings::{Unreadable, Warnings, cant_read, left_out};
use crate::model::{
    Activity, CommIndex, CommInfo, Content, Entry, Interval, LocalTime, Operators, Progress, Rank, RankInfo, Shows,
    Sink, Step, StreamWait, Summary,
};
use anyhow::{Error, Result};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Each input numbers its lanes from a multiple of this, so that a timeline doesn't mix the lanes of two tools.
const LANE_NUMBERS_PER_INPUT: u32 = 1000;

/// The costly parts that a stream needs. A reader may leave out the others.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub operators: bool,
    pub drawn_spans: bool,
}

/// What the files of one format hold.
#[derive(Default)]
pub struct Parsed {
    pub ranks: BTreeMap<Rank, ParsedRank>,
    pub comms: Comms,
    /// Their communicators' indices are those of `comms`.
    pub entries: Vec<Entry<LocalTime>>,
    pub operators: Operators,
    pub warnings: Warnings,
    pub notes: Vec<String>,
    /// As `Summary` has them.
    pub silent_ranks: BTreeSet<Rank>,
    /// For each file that `leave_out` was given, its name and the cause.
    pub unreadable: Vec<String>,
    /// Its times are not on the wall clock, so it can't be read together with another tool's files.
    pub has_own_clock: bool,
}

#[derive(Default)]
pub struct ParsedRank {
    /// Its `first_span` need only be set by a reader that leaves spans out.
    pub info: RankInfo,
    pub spans: LooseSpans,
    pub marks: Marks,
    pub steps: Vec<Step<LocalTime>>,
    pub stream_waits: Vec<StreamWait<LocalTime>>,
}

/// An input's communicators, in the order in which it first names them.
#[derive(Default)]
pub struct Comms {
    all: Vec<CommInfo>,
    by_name: FxHashMap<String, CommIndex>,
}

impl Comms {
    /// The communicator of this name, which is made if need be.
    pub fn named(&mut self, name: &str) -> CommIndex {
        if let Some(&index) = self.by_name.get(name) {
            return index;
        }
        let index = CommIndex(self.all.len());
        self.all.push(CommInfo { name: name.to_owned(), ..CommInfo::default() });
        self.by_name.insert(name.to_owned(), index);
        index
    }

    pub fn iter(&self) -> impl Iterator<Item = &CommInfo> {
        self.all.iter()
    }
}

impl std::ops::Index<CommIndex> for Comms {
    type Output = CommInfo;

    fn index(&self, index: CommIndex) -> &CommInfo {
        &self.all[index.0]
    }
}

impl std::ops::IndexMut<CommIndex> for Comms {
    fn index_mut(&mut self, index: CommIndex) -> &mut CommInfo {
        &mut self.all[index.0]
    }
}

impl Parsed {
    pub fn rank(&mut self, rank: Rank) -> &mut ParsedRank {
        self.ranks.entry(rank).or_default()
    }

    /// Reports a file that can't be read, after which the reader goes on with the next. The user gets a warning with the
    /// file's name and the cause, or an error if no input of the job has any rank.
    ///
    /// A reader that can keep a part of a damaged file does so, and adds to `warnings` instead.
    pub fn leave_out(&mut self, path: &Path, cause: Error) {
        self.unreadable.push(format!("{}: {cause:#}", cant_read(path)));
    }

    /// Gives `parse` each file's path and bytes in turn, and leaves out each file for which that fails. So `parse` should
    /// add nothing until it knows that it will succeed.
    pub fn read_each(&mut self, files: &[PathBuf], mut parse: impl FnMut(&mut Parsed, &Path, &[u8]) -> Result<()>) {
        for path in files {
            match text::read(path, None).and_then(|file| parse(self, path, &file.bytes).map(|()| file.is_cut)) {
                Ok(true) => self.warnings.add(format!("{}: its compressed data is cut short", path.display())),
                Ok(false) => {}
                Err(cause) => self.leave_out(path, cause),
            }
        }
    }

    fn footprint(&self) -> Footprint {
        let mut footprint = Footprint::of_ranks(self.ranks.values().map(|rank| &rank.info));
        let of_spans = self.ranks.values().flat_map(|rank| rank.spans.iter()).map(|span| span.interval);
        let of_operations = self.entries.iter().filter_map(|entry| entry.gpu.or(entry.call));
        footprint.time = of_spans.chain(of_operations).reduce(Interval::hull);
        let computes = |rank: &ParsedRank| rank.spans.iter().any(|span| span.activity == Some(Activity::Compute));
        footprint.profiled_ranks =
            self.ranks.iter().filter(|(_, rank)| computes(rank)).map(|(&rank, _)| rank).collect();
        footprint.has_own_clock = self.has_own_clock;
        footprint
    }

    fn stream(mut self, first_lane_number: u32, sink: &mut dyn Sink) -> io::Result<Summary> {
        for (&rank, parsed) in &mut self.ranks {
            let mut info = std::mem::take(&mut parsed.info);
            info.first_span = info.first_span.or_else(|| parsed.spans.iter().map(|span| span.interval.start).min());
            sink.rank(rank, info);
        }
        let sinks_indices = Vec::from_iter(self.comms.all.into_iter().map(|comm| sink.comm(comm)));
        for mut entry in self.entries {
            let series = &mut Arc::make_mut(&mut entry.kind).series;
            series.comm = sinks_indices[series.comm.0];
            sink.operation(entry);
        }
        sink.operators(self.operators);
        for (rank, parsed) in self.ranks {
            for step in parsed.steps {
                sink.step(rank, step);
            }
            for wait in parsed.stream_waits {
                sink.stream_wait(rank, wait);
            }
            parsed.marks.stream(rank, sink)?;
            parsed.spans.stream(rank, first_lane_number, sink)?;
        }
        let mut warnings = Vec::from_iter(self.unreadable.iter().map(|cause| left_out(cause)));
        warnings.extend(self.warnings.into_vec());
        Ok(Summary { warnings, notes: self.notes, silent_ranks: self.silent_ranks, ..Summary::default() })
    }
}

struct ParsedInput<Parse> {
    description: Description,
    first_lane_number: u32,
    parse: Parse,
}

impl<Parse: Fn(Wanted) -> Result<Parsed>> ParsedInput<Parse> {
    fn parse_for(&self, sink: &dyn Sink) -> Result<Parsed> {
        let wanted = Wanted { operators: sink.wants(Content::Operators), drawn_spans: sink.wants(Content::DrawnSpans) };
        let parsed = (self.parse)(wanted).map_err(|cause| Unreadable(vec![format!("{cause:#}")]))?;
        if parsed.ranks.is_empty() && !parsed.unreadable.is_empty() {
            return Err(Unreadable(parsed.unreadable).into());
        }
        Ok(parsed)
    }
}

impl<Parse: Fn(Wanted) -> Result<Parsed> + Send + Sync> Input for ParsedInput<Parse> {
    fn describe(&self) -> &Description {
        &self.description
    }

    fn stream(&self, sinks: &mut [&mut dyn Sink], _progress: Progress) -> Result<Summary> {
        Ok(self.parse_for(&*sinks[0])?.stream(self.first_lane_number, &mut *sinks[0])?)
    }

    fn stream_if(&self, admit: Admit, sinks: &mut [&mut dyn Sink], _progress: Progress) -> Result<Summary> {
        let parsed = self.parse_for(&*sinks[0])?;
        if !parsed.ranks.is_empty() && !admit(parsed.footprint()) {
            return Ok(Summary::default());
        }
        Ok(parsed.stream(self.first_lane_number, &mut *sinks[0])?)
    }
}

/// An input that calls `parse` for each stream.
pub fn input(
    shows: Shows,
    earlier: &[&Description],
    parse: impl Fn(Wanted) -> Result<Parsed> + Send + Sync + 'static,
) -> Box<dyn Input> {
    // An input that draws its own operations has its own kinds of lane too.
    let earlier_of_this_kind = earlier.iter().filter(|input| !input.shows.operation_spans).count();
    Box::new(ParsedInput {
        description: Description { shows, ..Description::default() },
        first_lane_number: earlier_of_this_kind as u32 * LANE_NUMBERS_PER_INPUT,
        parse,
    })
}
