//! A job as the analyses see it: each rank's part in each operation, whatever it was read from. Times are nanoseconds
//! since 1970, on the rank's own clock until the job is aligned.

use super::activity::{Event, Launcher, Launches, OwnSpan};
use super::{PollErrors, Tags};
use cclscope_capture::{Op, abi};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

/// An operation that the input doesn't name.
pub const UNKNOWN_OP: Op = Op(u8::MAX);

/// A start and an end.
pub type Interval = (i64, i64);

/// The kinds of input, from the one that says most about an operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    #[default]
    Capture,
    PyTorch,
    Npkit,
    Inspector,
    TtMetal,
    FlightRecorder,
}

impl Source {
    /// Otherwise its operations are among its own spans.
    pub fn draws_operations(self) -> bool {
        !matches!(self, Source::Capture | Source::Npkit)
    }
}

#[derive(Default)]
pub struct Job {
    pub ranks: BTreeMap<u32, RankData>,
    pub comms: Vec<Comm>,
    pub entries: Vec<Entry>,
    /// Nanoseconds of each wait and each copy, by primitive and channel.
    pub phases: BTreeMap<(String, u32), [Vec<i64>; 2]>,
    pub links: BTreeMap<LinkId, Link>,
    /// Nanoseconds of the user's spans in kernels, by name.
    pub kernel_spans: BTreeMap<String, Vec<i64>>,
    /// From PyTorch's traces: the kernels' time by the innermost operator, and by the outermost whose work is known.
    pub launchers: BTreeMap<Launcher, Launches>,
    pub operators: BTreeMap<Launcher, Launches>,
    comm_indices: FxHashMap<(Source, String), usize>,
    /// The first time of the spans that are drawn and not kept here.
    pub earliest: Option<i64>,
    pub lost_events: u64,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Default)]
pub struct RankData {
    pub host: Option<String>,
    pub device: Option<String>,
    /// Ranks that agree on this have one clock. It is empty if the input has no times to compare.
    pub clock: String,
    /// How far its GPU's times may be from that clock's.
    pub gpu_error: i64,
    /// The same against the other ranks, once aligned. None if nothing bounds it.
    pub clock_error: Option<i64>,
    /// Its kernels ran on CPU threads, whose delays are the scheduler's.
    pub on_cpu: bool,
    /// When it was last known to be alive, if its record goes on to its end.
    pub last_alive: Option<i64>,
    pub aborted: bool,
    pub exited: bool,
    /// Nanoseconds that its kernels' groups waited for a peer, and moved data.
    pub phases: Option<[i64; 2]>,
    /// The spans of foreign inputs.
    pub events: Vec<Event>,
    /// The times for which those have all its kernels. None is as one, from the first kernel to the last.
    pub traced: Vec<Interval>,
    pub tags: Tags,
    pub steps: Vec<(u64, Interval)>,
    /// The user's spans on the host and on streams.
    pub spans: Vec<OwnSpan>,
}

#[derive(Default)]
pub struct Comm {
    pub source: Source,
    pub name: String,
    pub description: Option<String>,
    /// The dimension of parallelism that it serves, such as `tp`.
    pub role: Option<String>,
    pub size: Option<u32>,
    /// Global ranks, as far as they are known.
    pub members: BTreeSet<u32>,
    /// The input doesn't tell its communicators apart, so this may be several.
    pub is_mixed: bool,
}

/// The operations that are numbered together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Series {
    /// An index into the job's.
    pub comm: usize,
    /// The sender and the receiver.
    pub pair: Option<(u32, u32)>,
    /// For a source that counts each operation apart.
    pub op: Option<Op>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Done,
    /// It was called, and the input doesn't say what came of it.
    Called,
    /// It had not ended when the input did.
    Pending,
}

/// One rank's part in one operation. A job may have ten million, so what many have in common is in a shared `Kind`,
/// whose fields read as the entry's own.
#[derive(Clone)]
pub struct Entry {
    pub rank: u32,
    /// The source's. Without one it is matched by order.
    pub seq: Option<u64>,
    pub state: State,
    pub call: Option<Interval>,
    pub gpu: Option<Interval>,
    /// By how much each of those two times may be late. They are when a poll saw them, so that durations are right on
    /// average.
    pub errors: PollErrors,
    pub shared: bool,
    /// Its end is only a bound.
    pub end_is_unsure: bool,
    /// It is an upper one, which still bounds the clocks.
    pub end_is_late: bool,
    pub kind: Arc<Kind>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Kind {
    pub series: Series,
    pub op: Op,
    pub bytes: Option<u64>,
    pub datatype: Option<&'static str>,
    pub algorithm: Option<&'static str>,
    pub protocol: Option<&'static str>,
    /// Of a send or a receive.
    pub peer: Option<u32>,
    /// Links or channels.
    pub links: Option<u32>,
    /// The user's spans that it was called in.
    pub within: Option<&'static str>,
    /// For a source that has no start to compare with other ranks'.
    pub duration: Option<i64>,
    /// Since the rank's kernel before it ended, if the source says.
    pub gap: Option<i64>,
    /// Where its kernel stands: the primitive, and the peers that it waits for.
    pub stuck_in: Option<Box<(String, Vec<u32>)>>,
}

impl std::ops::Deref for Entry {
    type Target = Kind;

    fn deref(&self) -> &Kind {
        &self.kind
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    /// What was timed.
    pub kind: &'static str,
    pub from: u32,
    pub to: u32,
    pub channel: Option<u32>,
}

/// The bytes and nanoseconds of each transfer.
pub type Link = Vec<(u64, i64)>;

/// No rank ends it before every rank has started it.
pub fn synchronises(op: Op) -> bool {
    matches!(op.0.into(), abi::CCLSCOPE_OP_ALL_REDUCE | abi::CCLSCOPE_OP_ALL_GATHER | abi::CCLSCOPE_OP_REDUCE_SCATTER)
}

/// Whether no rank can be through with it long before another begins.
pub fn waits_for_all(op: Op) -> bool {
    synchronises(op) || op.is(abi::CCLSCOPE_OP_ALL_TO_ALL)
}

/// A word from an input. There are few, and they are needed to the end.
pub fn word(text: &str) -> &'static str {
    static WORDS: LazyLock<Mutex<FxHashSet<&str>>> = LazyLock::new(Mutex::default);
    let mut words = WORDS.lock().unwrap_or_else(PoisonError::into_inner);
    let word = words.get(text).copied().unwrap_or_else(|| String::leak(text.to_owned()));
    words.insert(word);
    word
}

/// Whether all ranks call it with the same size.
pub fn has_one_size(op: Op) -> bool {
    op != UNKNOWN_OP
        && !matches!(op.0.into(), abi::CCLSCOPE_OP_ALL_TO_ALL | abi::CCLSCOPE_OP_GATHER | abi::CCLSCOPE_OP_SCATTER)
}

impl Entry {
    pub fn new(rank: u32, seq: Option<u64>, kind: impl Into<Arc<Kind>>) -> Entry {
        let (state, kind) = (State::Done, kind.into());
        Entry {
            rank,
            seq,
            state,
            call: None,
            gpu: None,
            errors: PollErrors::default(),
            shared: false,
            end_is_unsure: false,
            end_is_late: false,
            kind,
        }
    }

    /// On the GPU, if it ended and its end is known.
    pub fn nanos(&self) -> Option<i64> {
        let nanos = self.gpu.map(|(start, end)| end - start).or(self.duration);
        nanos.filter(|_| self.state == State::Done && !self.end_is_unsure)
    }

    pub fn start(&self) -> Option<i64> {
        self.gpu.map(|(start, _)| start)
    }

    pub fn earliest_start(&self) -> Option<i64> {
        self.start().map(|start| start - self.errors.start())
    }

    /// The most that `nanos` may really be.
    pub fn longest(&self) -> Option<i64> {
        self.nanos().map(|nanos| nanos.saturating_add(self.errors.start()))
    }

    pub fn sends(&self) -> bool {
        self.op.is(abi::CCLSCOPE_OP_SEND)
    }
}

impl RankData {
    /// Its tags, such as `tp 1 pp 0`.
    pub fn position(&self) -> Option<String> {
        let mut tags = Vec::from_iter(&self.tags);
        tags.sort_by_key(|(name, _)| {
            ["tp", "pp", "dp", "cp", "ep"].iter().position(|known| known == name).unwrap_or(usize::MAX)
        });
        let words = |(name, value): &(&String, &serde_json::Value)| {
            format!("{name} {}", value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        };
        (!tags.is_empty()).then(|| tags.iter().map(words).collect::<Vec<_>>().join(" "))
    }
}

impl Job {
    /// The index of the communicator of this name, which is made if need be.
    pub fn comm(&mut self, source: Source, name: &str) -> usize {
        *self.comm_indices.entry((source, name.to_owned())).or_insert_with(|| {
            self.comms.push(Comm { source, name: name.to_owned(), ..Comm::default() });
            self.comms.len() - 1
        })
    }

    pub fn members_in_input(&self, comm: &Comm) -> usize {
        comm.members.iter().filter(|rank| self.ranks.contains_key(rank)).count()
    }

    /// As findings name it.
    pub fn describe(&self, rank: u32) -> String {
        let known = self.ranks.get(&rank).into_iter().flat_map(|data| [&data.host, &data.device]).flatten();
        let position = self.ranks.get(&rank).and_then(RankData::position);
        let place = position.into_iter().chain(known.cloned()).collect::<Vec<_>>().join(", ");
        if place.is_empty() { format!("rank {rank}") } else { format!("rank {rank} ({place})") }
    }

    /// How far two ranks' times may be from each other's. None if nothing bounds that.
    pub fn clock_error_between(&self, a: u32, b: u32) -> Option<i64> {
        let (a, b) = (&self.ranks[&a], &self.ranks[&b]);
        if a.clock == b.clock { Some(a.gpu_error + b.gpu_error) } else { Some(a.clock_error? + b.clock_error?) }
    }

    pub fn warn(&mut self, text: String) {
        if !self.warnings.contains(&text) {
            self.warnings.push(text);
        }
    }
}

/// Such as `0-3, 7`. A long list is cut.
pub fn rank_list(ranks: impl IntoIterator<Item = u32>) -> String {
    let ranks: Vec<u32> = ranks.into_iter().collect();
    let runs: Vec<String> = ranks
        .chunk_by(|a, b| a.wrapping_add(1) == *b)
        .map(|run| {
            if run.len() > 2 {
                format!("{}-{}", run[0], run[run.len() - 1])
            } else {
                run.iter().map(u32::to_string).collect::<Vec<_>>().join(", ")
            }
        })
        .collect();
    if runs.len() > 12 {
        format!("{} and more, {} in all", runs[..12].join(", "), ranks.len())
    } else {
        runs.join(", ")
    }
}
