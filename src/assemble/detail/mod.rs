//! Turns the spans inside operations into tracks, and hands those to the job's sample.

mod store;

pub use store::{DetailChoice, Store};

use crate::model::{
    BlockPhase, Category, Group, JoinKey, Lane, LaneId, LaneKind, LocalTime, NetworkStep, Operation, PhaseKind, Rank,
    Span, Track, TrackContent, Transfers, Turn, WaitTotal, Waiter, intern,
};
use rustc_hash::{FxHashMap, FxHashSet};

/// The store's lock is taken once for so many tracks.
const BATCH: usize = 64;
/// A track that never ends must not take all memory. No ring holds so many records of one operation.
const LONGEST_TRACK: usize = 1 << 19;

struct OpenLane {
    rank: Rank,
    kind: LaneKind,
    /// The operation of the lane's last span, and whether the store wanted it.
    current: Option<(JoinKey, bool)>,
    /// For a connection or a block.
    track: Option<Track>,
    /// For a connection.
    last_end: Option<LocalTime>,
    /// For a group. Those from `named_turns` on wait for their primitive, which comes after them.
    turns: Vec<Turn>,
    named_turns: usize,
    turns_per_primitive: usize,
}

/// One sink's share of the work.
pub struct Collector<'a> {
    store: &'a Store,
    lanes: Vec<OpenLane>,
    finished: Vec<(JoinKey, Track)>,
    lone_waits: FxHashMap<Waiter, WaitTotal>,
    /// `intern` takes a lock.
    names: FxHashSet<&'static str>,
}

fn small_size(span: &Span) -> u32 {
    span.bytes.map_or(0, |bytes| bytes.try_into().unwrap_or(u32::MAX))
}

fn interned(names: &mut FxHashSet<&'static str>, name: &str) -> &'static str {
    names.get(name).copied().unwrap_or_else(|| {
        let new = intern(name);
        names.insert(new);
        new
    })
}

/// The number of a block whose waits and copies have their own peers.
fn block_of(kind: LaneKind) -> Option<u32> {
    match kind {
        LaneKind::Block { block, .. } | LaneKind::TeamBlock { block, .. } => Some(block),
        _ => None,
    }
}

impl OpenLane {
    fn new_track(&self, operation: &Operation, span: &Span, content: TrackContent) -> Track {
        let channel = match self.kind {
            LaneKind::Channel { channel, .. } | LaneKind::Group { channel, .. } | LaneKind::Net { channel, .. } => {
                Some(channel)
            }
            other => block_of(other),
        };
        Track { rank: self.rank, channel, op: operation.op, interval: span.interval(), cut: span.cut, content }
    }

    fn add_wait(&mut self, span: &Span) {
        if self.turns.len() < LONGEST_TRACK {
            self.turns.push(Turn {
                primitive: "",
                start: span.start,
                ready: span.end,
                end: span.end,
                bytes: small_size(span),
                receives: !span.recv_peers.is_empty(),
                sends: !span.send_peers.is_empty(),
            });
        }
    }

    fn add_copy(&mut self, span: &Span) {
        if self.turns.len() == self.named_turns {
            self.add_wait(&Span { end: span.start, ..span.clone() });
        }
        if let Some(turn) = self.turns.last_mut() {
            turn.end = span.end;
        }
    }

    fn name_turns(&mut self, primitive: &'static str) {
        let turns = &mut self.turns[self.named_turns..];
        self.turns_per_primitive = self.turns_per_primitive.max(turns.len());
        for turn in turns {
            turn.primitive = primitive;
        }
        self.named_turns = self.turns.len();
    }

    fn take_group(&mut self, number: u32, span: &Span) -> Group {
        let group = Group {
            number,
            recv_peers: span.recv_peers.into(),
            send_peers: span.send_peers.into(),
            turns_per_primitive: self.turns_per_primitive as u32,
            turns: self.turns.clone(),
        };
        self.forget_turns();
        group
    }

    fn forget_turns(&mut self) {
        self.turns.clear();
        self.named_turns = 0;
        self.turns_per_primitive = 0;
    }

    /// The open track, grown to hold the span.
    fn grown(&mut self, operation: &Operation, span: &Span, empty: TrackContent) -> &mut TrackContent {
        let new = self.new_track(operation, span, empty);
        let track = self.track.get_or_insert(new);
        track.interval = track.interval.hull(span.interval());
        track.cut = track.cut.or(span.cut);
        &mut track.content
    }

    fn add_transfer(&mut self, operation: &Operation, sends: bool, span: &Span) {
        let Some(peer) = span.peer else { return };
        let empty = TrackContent::Network(Transfers { peer, sends, busy_until: self.last_end, steps: Vec::new() });
        if let TrackContent::Network(Transfers { steps, .. }) = self.grown(operation, span, empty)
            && steps.len() < LONGEST_TRACK
        {
            let posted = span.start - span.queued.unwrap_or(0);
            steps.push(NetworkStep { posted, end: span.end, bytes: small_size(span) });
        }
    }

    fn add_to_block(&mut self, operation: &Operation, name: &'static str, span: &Span) {
        let kind = match span.category {
            Category::Wait if span.recv_peers.is_empty() && !span.send_peers.is_empty() => Some(PhaseKind::WaitForRoom),
            Category::Wait => Some(PhaseKind::Wait),
            Category::Copy => Some(PhaseKind::Copy),
            Category::Primitive => Some(PhaseKind::Primitive),
            _ => None,
        };
        if let TrackContent::Block(phases) = self.grown(operation, span, TrackContent::Block(Vec::new()))
            && let Some(kind) = kind
            && phases.len() < LONGEST_TRACK
        {
            let peers = if kind == PhaseKind::Wait { span.recv_peers } else { span.send_peers }.into();
            phases.push(BlockPhase { name, kind, interval: span.interval(), bytes: small_size(span), peers });
        }
    }

    fn close(&mut self) -> Option<(JoinKey, Track)> {
        self.forget_turns();
        Some((self.current?.0, self.track.take()?))
    }
}

impl<'a> Collector<'a> {
    pub fn new(store: &'a Store) -> Collector<'a> {
        Collector {
            store,
            lanes: Vec::new(),
            finished: Vec::new(),
            lone_waits: FxHashMap::default(),
            names: FxHashSet::default(),
        }
    }

    /// Lanes are numbered in the order in which they come.
    pub fn lane(&mut self, lane: &Lane) {
        self.lanes.push(OpenLane {
            rank: lane.rank,
            kind: lane.kind,
            current: None,
            track: None,
            last_end: None,
            turns: Vec::new(),
            named_turns: 0,
            turns_per_primitive: 0,
        });
    }

    pub fn span(&mut self, id: LaneId, span: &Span) {
        let is_wanted = match self.lanes[id.0].kind {
            LaneKind::Group { .. } | LaneKind::Net { .. } => true,
            LaneKind::Comm { .. } | LaneKind::Channel { .. } => {
                span.evidence.has_detail || self.store.choice != DetailChoice::Sample
            }
            other => block_of(other).is_some(),
        };
        if !is_wanted {
            return;
        }
        match &span.operation {
            Some(operation) if self.turn_to(id, operation.key()) => self.add(id, operation, span),
            None if span.category == Category::Wait && span.cut.is_none() => self.add_lone_wait(id, span),
            _ => {}
        }
        self.lanes[id.0].last_end = Some(span.end);
        if self.finished.len() >= BATCH {
            self.store.add(self.finished.drain(..));
        }
    }

    /// Makes this the lane's current operation, and returns whether the store wants it.
    fn turn_to(&mut self, id: LaneId, key: JoinKey) -> bool {
        let lane = &mut self.lanes[id.0];
        if let Some((current, is_wanted)) = lane.current
            && current == key
        {
            return is_wanted;
        }
        self.finished.extend(lane.close());
        lane.current.insert((key, self.store.may_keep(&key))).1
    }

    fn add(&mut self, id: LaneId, operation: &Operation, span: &Span) {
        let lane = &mut self.lanes[id.0];
        let content = match (lane.kind, span.category) {
            (LaneKind::Group { .. }, Category::Wait) => return lane.add_wait(span),
            (LaneKind::Group { .. }, Category::Copy) => return lane.add_copy(span),
            (LaneKind::Group { .. }, Category::Primitive) => {
                return lane.name_turns(interned(&mut self.names, span.name));
            }
            (LaneKind::Net { sends, .. }, Category::Net) => return lane.add_transfer(operation, sends, span),
            (kind, _) if block_of(kind).is_some() => {
                return lane.add_to_block(operation, interned(&mut self.names, span.name), span);
            }
            (LaneKind::Group { group, .. }, Category::Group) => TrackContent::Group(lane.take_group(group, span)),
            (_, Category::Channel) => TrackContent::Channel,
            (_, Category::Collective) => TrackContent::Whole { bytes: span.bytes, method: span.method },
            _ => return,
        };
        self.finished.push((operation.key(), lane.new_track(operation, span, content)));
    }

    fn add_lone_wait(&mut self, id: LaneId, span: &Span) {
        let peer = match (span.recv_peers, span.send_peers) {
            ([peer], []) | ([], [peer]) => peer.global(),
            _ => None,
        };
        let total = self.lone_waits.entry(Waiter { rank: self.lanes[id.0].rank, peer }).or_default();
        total.count += 1;
        total.nanos = total.nanos.saturating_add(span.interval().nanos());
    }

    pub fn finish(mut self) {
        self.finished.extend(self.lanes.iter_mut().filter_map(OpenLane::close));
        self.store.add(self.finished.into_iter());
        self.store.add_lone_waits(self.lone_waits.into_iter());
    }
}
