//! Folds a replay's spans into entries: each rank's part in each operation.

use super::aborts::Aborts;
use super::kinds::Kinds;
use super::ranks::Ranks;
use crate::model::{
    Category, CommIndex, Cut, Ending, Entry, Interval, JoinKey, Kind, LocalTime, Operation, Peer, Rank, Routing,
    Series, Sink, Span, State, Step, StreamId, StreamWait, StuckIn, ThreadId, intern, op,
};
use cclscope_capture::{CommId, CommRank, Op};
use rustc_hash::FxHashMap;
use std::cmp::Ordering;

/// Sampling stops at one operation in 2 to this power, so that an input whose numbers all collide can't make it loop.
const MOST_HALVINGS: u32 = 32;
/// 2 to the 64 over the golden ratio. Multiplying by it spreads the numbers of any regular pattern evenly.
const SPREADER: u64 = 0x9e37_79b9_7f4a_7c15;

/// The sink's index for each communicator.
pub type CommIndices = FxHashMap<CommId, CommIndex>;

/// One rank's part in one operation.
#[derive(PartialEq, Eq, Hash)]
pub struct Participation {
    key: JoinKey,
    member: CommRank,
    op: Op,
}

impl Participation {
    pub fn of(operation: Operation) -> Participation {
        Participation { key: operation.key(), member: operation.member, op: operation.op }
    }
}

/// Where a call was made.
pub struct CallSite {
    pub thread: ThreadId,
    pub stream: Option<StreamId>,
}

/// What a replay gives beside its spans.
#[derive(Default)]
pub struct Operations {
    entries: Vec<Entry<LocalTime>>,
    steps: Vec<(Rank, Step<LocalTime>)>,
    stream_waits: Vec<(Rank, StreamWait<LocalTime>)>,
    /// How often the entries were halved.
    halvings: u32,
    /// Those of its kinds that were not known before.
    pub new_kinds: Kinds,
}

/// Which operations are kept. The choice depends on their numbers alone, so all ranks make the same one.
#[derive(Clone, Copy)]
pub struct Sampling {
    most_entries: Option<usize>,
    /// One operation in 2 to this power is kept.
    halvings: u32,
}

impl Sampling {
    fn keeps(self, seq: u64) -> bool {
        seq.wrapping_mul(SPREADER).leading_zeros() >= self.halvings
    }

    fn apply(self, entries: &mut Vec<Entry<LocalTime>>) {
        entries.retain(|entry| self.keeps(entry.seq.unwrap_or(0)));
    }

    fn needs_halving(self, entries: usize) -> bool {
        self.most_entries.is_some_and(|most| entries >= most) && self.halvings < MOST_HALVINGS
    }
}

/// One rank's entries of one series.
#[derive(PartialEq, Eq, Hash)]
struct Track {
    series: Series,
    rank: Rank,
    /// A rank that sends to itself is in that operation twice.
    sends: bool,
}

/// Folds the spans of one or more processes.
pub struct Folder<'a> {
    ranks: &'a Ranks,
    comms: &'a CommIndices,
    sampling: Sampling,
    operations: Operations,
    /// The indices of each track's entries, in order of `seq`.
    tracks: FxHashMap<Track, Vec<u32>>,
    /// For the calls whose spans are yet to come.
    call_sites: FxHashMap<Participation, CallSite>,
    /// Those of earlier replays. Most ranks have the same kinds, so this saves an allocation for nearly every entry.
    known_kinds: &'a Kinds,
    aborts: Aborts,
}

impl<'a> Folder<'a> {
    pub fn new(ranks: &'a Ranks, comms: &'a CommIndices, known_kinds: &'a Kinds, sampling: Sampling) -> Folder<'a> {
        Folder {
            ranks,
            comms,
            sampling,
            operations: Operations::default(),
            tracks: FxHashMap::default(),
            call_sites: FxHashMap::default(),
            known_kinds,
            aborts: Aborts::default(),
        }
    }

    /// The process with this index begins to abort one of its communicators.
    pub fn abort(&mut self, process: usize, time: LocalTime) {
        for rank in self.ranks.all_of(process) {
            self.aborts.add(rank, time);
        }
    }

    pub fn finish(mut self) -> Operations {
        self.aborts.cut_off(&mut self.operations.entries);
        Operations { halvings: self.sampling.halvings, ..self.operations }
    }

    #[inline]
    pub fn span(&mut self, span: &Span) {
        let Some(operation) = &span.operation else { return };
        match span.category {
            Category::Call => self.call(operation, span),
            Category::Collective => self.collective(operation, span),
            Category::Channel => _ = self.change(operation, |kind| *kind.links.get_or_insert(0) += 1),
            Category::Primitive if span.cut == Some(Cut::Unfinished) => self.stuck_primitive(operation, span),
            _ => {}
        }
    }

    pub fn step(&mut self, rank: Rank, step: Step<LocalTime>) {
        self.operations.steps.push((rank, step));
    }

    pub fn stream_wait(&mut self, rank: Rank, wait: StreamWait<LocalTime>) {
        // A sample is for aligning clocks, and is meant to take little memory.
        if self.sampling.most_entries.is_none() {
            self.operations.stream_waits.push((rank, wait));
        }
    }

    pub fn call_begins(&mut self, operation: Operation, site: CallSite) {
        // The stream and the thread that captured a graph are not those of its replays.
        if operation.replay.is_none() {
            self.call_sites.insert(Participation::of(operation), site);
        }
    }

    fn call(&mut self, operation: &Operation, span: &Span) {
        let site = self.call_sites.remove(&Participation::of(*operation));
        let Some(entry) = self.change(operation, |kind| describe(kind, span)) else { return };
        if let Some(site) = site {
            entry.thread = Some(site.thread);
            entry.stream = site.stream;
        }
        // A graph's call was made long before its replay.
        entry.call = operation.replay.is_none().then(|| span.interval());
        if span.cut == Some(Cut::Unfinished) {
            entry.state = State::Pending;
        }
    }

    fn collective(&mut self, operation: &Operation, span: &Span) {
        let Some(entry) = self.change(operation, |kind| describe(kind, span)) else { return };
        entry.errors = span.evidence.errors;
        // A polled span begins at its earliest possible start, and an entry when the poll saw it start.
        entry.gpu = Some(Interval::new((span.start + entry.errors.start()).min(span.end), span.end));
        entry.shared = span.evidence.shared;
        entry.state = if span.cut == Some(Cut::Unfinished) { State::Pending } else { State::Done };
        entry.ending = if span.evidence.end_is_upper_bound {
            Ending::UpperBound
        } else if span.end_is_unsure() {
            Ending::Unsure
        } else {
            Ending::Known
        };
    }

    fn stuck_primitive(&mut self, operation: &Operation, span: &Span) {
        // A primitive that receives is waiting for data, and one that only sends is waiting for room.
        let peers = if span.recv_peers.is_empty() { span.send_peers } else { span.recv_peers };
        let peers = peers.iter().copied().filter_map(Peer::global).collect();
        let stuck_in = Box::new(StuckIn { primitive: span.name.to_owned(), peers });
        self.change(operation, |kind| _ = kind.stuck_in.get_or_insert(stuck_in));
    }

    /// Changes the kind of an operation's entry, which is made if need be. None if the operation is left out.
    fn change(&mut self, operation: &Operation, change: impl FnOnce(&mut Kind)) -> Option<&mut Entry<LocalTime>> {
        if self.sampling.needs_halving(self.operations.entries.len()) {
            self.halve();
        }
        let &Operation { counter, member, op, seq, .. } = operation;
        if !self.sampling.keeps(seq) {
            return None;
        }
        let rank = self.ranks.peer(counter.comm, member).global()?;
        let series = Series { comm: *self.comms.get(&counter.comm)?, pair: counter.pair, op: None };
        let track = self.tracks.entry(Track { series, rank, sends: op == op::SEND }).or_default();
        let Operations { entries, new_kinds, .. } = &mut self.operations;
        let mut share = |kind: Kind| self.known_kinds.get(&kind).unwrap_or_else(|| new_kinds.share(kind));
        match search(track, entries, seq) {
            Ok(place) => {
                let entry = &mut entries[track[place] as usize];
                let mut kind = Kind::clone(&entry.kind);
                change(&mut kind);
                if kind != *entry.kind {
                    entry.kind = share(kind);
                }
                Some(entry)
            }
            Err(place) => {
                let mut kind = Kind { series, op, ..Kind::default() };
                change(&mut kind);
                track.insert(place, entries.len() as u32);
                entries.push(Entry { state: State::Called, ..Entry::new(rank, Some(seq), share(kind)) });
                entries.last_mut()
            }
        }
    }

    fn halve(&mut self) {
        let entries = &mut self.operations.entries;
        self.sampling.halvings += 1;
        self.sampling.apply(entries);
        entries.sort_by_key(|entry| entry.seq);
        self.tracks.clear();
        for (index, entry) in (0..).zip(entries) {
            let track = Track { series: entry.series, rank: entry.rank, sends: entry.sends() };
            self.tracks.entry(track).or_default().push(index);
        }
        self.operations.new_kinds.forget_unused();
    }
}

/// The place of `seq` in a track, or the place where it belongs.
fn search(track: &[u32], entries: &[Entry<LocalTime>], seq: u64) -> Result<usize, usize> {
    let compare = |&index: &u32| entries[index as usize].seq.cmp(&Some(seq));
    // A span nearly always belongs to the track's latest entry, or begins the next one.
    match track.last().map(compare) {
        None | Some(Ordering::Less) => Err(track.len()),
        Some(Ordering::Equal) => Ok(track.len() - 1),
        Some(Ordering::Greater) => track.binary_search_by(compare),
    }
}

/// Adds what the span of a call or of a whole operation says.
fn describe(kind: &mut Kind, span: &Span) {
    kind.bytes = span.bytes;
    if let Some(routing) = span.routing {
        kind.work_bytes = routing.work_bytes(kind.op);
        kind.hides_routing = *routing == Routing::Hidden;
    }
    kind.peer = span.peer.and_then(Peer::global).filter(|_| kind.op.is_p2p());
    if span.category == Category::Call && [op::BROADCAST, op::REDUCE, op::GATHER, op::SCATTER].contains(&kind.op) {
        kind.root = span.peer;
    }
    kind.within = kind.within.or_else(|| span.within.map(intern));
    if let Some(method) = span.method {
        kind.datatype = kind.datatype.or(method.datatype);
        kind.algorithm = kind.algorithm.or(method.algorithm);
        kind.protocol = kind.protocol.or(method.protocol);
    }
}

/// Hands all replays' operations to one sink.
pub struct Handover {
    pub sampling: Sampling,
    /// A sample waits here to the end, since it may have to be halved again.
    sample: Vec<Entry<LocalTime>>,
    /// The sample's entries share their kinds across ranks, which saves memory.
    kinds: Kinds,
}

impl Handover {
    pub fn new(most_entries: Option<usize>) -> Handover {
        Handover { sampling: Sampling { most_entries, halvings: 0 }, sample: Vec::new(), kinds: Kinds::default() }
    }

    pub fn pass_on(&mut self, operations: Operations, sink: &mut dyn Sink) {
        for (rank, step) in operations.steps {
            sink.step(rank, step);
        }
        for (rank, wait) in operations.stream_waits {
            sink.stream_wait(rank, wait);
        }
        if self.sampling.most_entries.is_some() {
            return self.add_to_sample(operations.entries, operations.halvings);
        }
        for entry in operations.entries {
            sink.operation(entry);
        }
    }

    fn add_to_sample(&mut self, mut entries: Vec<Entry<LocalTime>>, halvings: u32) {
        let halvings_before = self.sampling.halvings;
        self.sampling.halvings = halvings.max(halvings_before);
        self.sampling.apply(&mut entries);
        self.sample.extend(entries.into_iter().map(|entry| Entry { kind: self.kinds.share(entry.kind), ..entry }));
        if self.sampling.needs_halving(self.sample.len()) {
            self.sampling.halvings += 1;
        }
        if self.sampling.halvings > halvings_before {
            self.sampling.apply(&mut self.sample);
            self.kinds.forget_unused();
        }
    }

    pub fn finish(self, sink: &mut dyn Sink) {
        for entry in self.sample {
            sink.operation(entry);
        }
    }
}
