//! What an input streams into.

use super::activity::{Operators, Step, StreamWait};
use super::comm::{CommIndex, CommInfo};
use super::entry::Entry;
use super::lane::{Lane, LaneId};
use super::rank::{Rank, RankInfo};
use super::setup::HealthSample;
use super::span::Span;
use super::time::LocalTime;
use std::collections::{BTreeMap, BTreeSet};
use std::io;

/// The parts of an input that cost time to read. An input may skip those that its sinks don't want, and a sink ignores
/// what it gets unasked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    /// For [`Sink::operation`], [`Sink::step`] and [`Sink::stream_wait`].
    Operations,
    /// For [`Sink::operators`].
    Operators,
    /// The spans that analyses measure: kernels, copies, network transfers and the user's spans.
    MeasuredSpans,
    /// Groups, primitives, waits and copies inside kernels.
    Primitives,
    /// All other spans, such as other tools' host events, and the arguments of all spans.
    DrawnSpans,
}

/// Takes what an input holds. All times are on each rank's own clock.
///
/// An input gets one sink or several, so that it can work on all cores. It tells the first sink of ranks and
/// communicators, and may give everything else to any of them. All want the same.
pub trait Sink: Send {
    fn wants(&self, content: Content) -> bool;

    /// With a limit, a sample of about so many entries is enough, if it has the same operations on all ranks.
    fn most_entries(&self) -> Option<usize> {
        None
    }

    /// Whether it writes spans out as they come. Then all lanes of a rank must go to one sink, and the spans of one
    /// operation must come at about the same time on all ranks.
    fn writes_in_order(&self) -> bool {
        false
    }

    fn rank(&mut self, _rank: Rank, _info: RankInfo) {}

    /// Returns the index that the communicator's entries must have, whichever sink gets them.
    fn comm(&mut self, _info: CommInfo) -> CommIndex {
        CommIndex::default()
    }

    /// Returns the id by which this sink knows the lane.
    fn lane(&mut self, lane: Lane) -> LaneId;

    /// A span that is inside another comes before it, or else the lane's spans come in order of their start.
    fn span(&mut self, lane: LaneId, span: &Span);

    fn operation(&mut self, _entry: Entry<LocalTime>) {}

    fn step(&mut self, _rank: Rank, _step: Step<LocalTime>) {}

    fn stream_wait(&mut self, _rank: Rank, _wait: StreamWait<LocalTime>) {}

    fn health(&mut self, _rank: Rank, _sample: HealthSample) {}

    fn operators(&mut self, _operators: Operators) {}

    /// Lets the sink write what it has, so call it every few thousand spans. Sinks that write in order must take
    /// their checkpoints in turn, never side by side: then the same input gives the same bytes. An error ends the stream.
    fn checkpoint(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Is told how many more bytes of the input were read.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// What an input found beside what it streamed.
#[derive(Debug, Default)]
pub struct Summary {
    /// No span is before this, on any rank's clock. An input gives either this or each rank's `first_span`.
    pub start: Option<LocalTime>,
    pub lost_events: u64,
    /// The ranks that belong to the job and left no file at all, not even a damaged one.
    pub silent_ranks: BTreeSet<Rank>,
    /// For each rank whose GPU has a clock of its own: how many nanoseconds its times may be from its host's, if known.
    pub gpu_clock_errors: BTreeMap<Rank, Option<f64>>,
    /// How to read the results.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Summary {
    pub fn absorb(&mut self, other: Summary) {
        self.start = self.start.into_iter().chain(other.start).min();
        self.lost_events = self.lost_events.saturating_add(other.lost_events);
        self.silent_ranks.extend(other.silent_ranks);
        self.gpu_clock_errors.extend(other.gpu_clock_errors);
        self.notes.extend(other.notes);
        self.warnings.extend(other.warnings);
    }
}
