//! Replays the rings of teams: communicators whose kernels number their own operations. abi.h defines the records.

use super::context::{Context, Cutoff};
use super::lanes::CommLanes;
use super::output::Output;
use crate::input::capture::method;
use crate::input::capture::process::Process;
use crate::model::{
    Category, Content, Cut, Interval, Join, LaneId, LaneKind, LocalTime, Nanos, Operation, Peer, Span, op,
};
use cclscope_capture::{Comm, CommRank, Op, Record, abi};
use std::collections::{BTreeMap, VecDeque};

/// In the order of `cclscope_team_span`.
const SPANS: [(&str, Category); 15] = [
    ("wait for peer", Category::Wait),
    ("wait for room", Category::Wait),
    ("wait for signal", Category::Wait),
    ("wait for counter", Category::Wait),
    ("barrier", Category::Primitive),
    ("reduce", Category::Copy),
    ("gather", Category::Copy),
    ("send", Category::Copy),
    ("receive", Category::Primitive),
    ("forward", Category::Primitive),
    ("notify", Category::Primitive),
    ("put", Category::Copy),
    ("flush", Category::Primitive),
    ("quiet", Category::Primitive),
    ("sync", Category::Primitive),
];
/// How the names of those libraries end. FlashInfer has other all-reduces too.
const CUSTOM_ALL_REDUCE: &str = "custom all-reduce";
const KIND_BITS: u32 = 0x3000;
const NAME_BITS: u32 = 0xff;
const NO_BYTES: u32 = u32::MAX;
/// More than a ring of operations holds, so that a span finds its own.
const REMEMBERED_OPERATIONS: usize = 8192;
/// A wait that has missed two reminders is over, and its record is held up by another thread of its warp.
const MOST_SILENCE: Nanos = 3 << abi::CCLSCOPE_TEAM_REMINDER_BITS;
/// More than a block has threads. Only a damaged capture has more.
const MOST_OPEN_WAITS: usize = 1024;

#[derive(Clone, Copy)]
pub struct TeamRing {
    /// The communicator's handle.
    pub comm: u32,
    /// None for the ring of operations.
    pub block: Option<u32>,
}

#[derive(Clone, Copy)]
struct Timed {
    time: LocalTime,
    record: Record,
}

impl Timed {
    fn has(self, flag: u32) -> bool {
        self.record.code & flag != 0
    }

    fn name(self) -> u32 {
        self.record.code & NAME_BITS
    }

    fn bytes(self) -> Option<u64> {
        (self.record.payload != NO_BYTES).then_some(self.record.payload.into())
    }
}

#[derive(Clone, Copy)]
struct BlockSpan {
    block: u32,
    start: Timed,
    stop: Timed,
    cut: Option<Cut>,
}

impl BlockSpan {
    /// By the records' own ticks, since their times move a little as the clock's fit does.
    fn is_same_wait(&self, other: &BlockSpan) -> bool {
        let identity = |span: &BlockSpan| (span.start.record.time, span.start.name(), span.stop.record.code);
        identity(self) == identity(other)
    }
}

#[derive(Default)]
struct Block {
    lane: Option<LaneId>,
    /// Its stop is the next record.
    start: Option<Timed>,
    /// The waits that have said that they go on, each up to its latest reminder.
    open: Vec<BlockSpan>,
    latest: Option<LocalTime>,
}

struct OpenOperation {
    start: Timed,
    detail: Option<Timed>,
    seq: u64,
}

struct KnownOperation {
    seq: u64,
    op: Op,
}

struct Team<'a> {
    comm: &'a Comm,
    /// Python's hooks record the same operations, with more about them.
    is_hooked: bool,
    lanes: CommLanes,
    open: Option<OpenOperation>,
    /// Oldest first.
    known: VecDeque<KnownOperation>,
    latest: Option<LocalTime>,
    blocks: BTreeMap<u32, Block>,
    /// These are drawn at the end of their chunk, by when their operations are known.
    ended: Vec<BlockSpan>,
}

pub struct Teams<'a> {
    context: Context<'a>,
    /// By the communicators' handles.
    teams: BTreeMap<u32, Team<'a>>,
}

impl<'a> Teams<'a> {
    pub fn new(context: Context<'a>) -> Teams<'a> {
        Teams { context, teams: BTreeMap::new() }
    }

    /// `lost` records are missing before `resumed`, which is the time of the first of these.
    pub fn batch(
        &mut self,
        ring: TeamRing,
        lost: u64,
        resumed: LocalTime,
        records: impl Iterator<Item = (LocalTime, Record)>,
        output: &mut Output,
    ) {
        let context = self.context;
        let Some(comm) = context.process.comms.get(&ring.comm) else {
            let missing = lost.saturating_add(records.count() as u64);
            output.tally.lost_events = output.tally.lost_events.saturating_add(missing);
            return;
        };
        let team = self.teams.entry(ring.comm).or_insert_with(|| Team::new(context, comm));
        if lost > 0 {
            team.lose(context, ring.block, lost, resumed, output);
        }
        let records = records.map(|(time, record)| Timed { time, record });
        match ring.block {
            None => {
                for record in records {
                    team.operation_record(context, record, output);
                }
            }
            Some(block) if output.sink.wants(Content::Primitives) => {
                for record in records {
                    team.block_record(block, record);
                }
            }
            Some(_) => {}
        }
    }

    /// At the end of a chunk.
    pub fn settle(&mut self, output: &mut Output) {
        for team in self.teams.values_mut() {
            team.draw_ended(self.context, output);
        }
    }

    pub fn cut(&mut self, cutoff: Cutoff, output: &mut Output) {
        for team in self.teams.values_mut() {
            for block in Vec::from_iter(team.blocks.keys().copied()) {
                team.cut_block(block, cutoff);
            }
            team.draw_ended(self.context, output);
            team.end_operation(self.context, cutoff.until, Some(cutoff.cut), output);
        }
    }
}

/// Whether Python's hooks record the team's library too.
fn has_twin(process: &Process, team: &Comm) -> bool {
    let is_same_library = |other: &str| {
        other.split(' ').next() == team.library.split(' ').next()
            && other.ends_with(CUSTOM_ALL_REDUCE) == team.library.ends_with(CUSTOM_ALL_REDUCE)
    };
    let is_twin = |other: &Comm| other.rank == team.rank && other.size == team.size && is_same_library(&other.library);
    process.comms.values().any(|other| other.hooked && is_twin(other))
}

impl<'a> Team<'a> {
    fn new(context: Context<'a>, comm: &'a Comm) -> Team<'a> {
        Team {
            comm,
            is_hooked: has_twin(context.process, comm),
            lanes: CommLanes::default(),
            open: None,
            known: VecDeque::new(),
            latest: None,
            blocks: BTreeMap::new(),
            ended: Vec::new(),
        }
    }

    /// A kernel counts in 32 bits. This is the nearest whole number that ends in them.
    fn whole_seq(&self, low: u32) -> u64 {
        let Some(latest) = self.known.back() else { return low.into() };
        latest.seq.checked_add_signed((low.wrapping_sub(latest.seq as u32) as i32).into()).unwrap_or(low.into())
    }

    fn operation(&self, op: Op, seq: u64) -> Operation {
        Operation::new(self.comm.id, self.comm.rank, op, None, seq)
    }

    fn operation_record(&mut self, context: Context, timed: Timed, output: &mut Output) {
        match timed.record.code & KIND_BITS {
            abi::CCLSCOPE_TEAM_START => {
                self.end_operation(context, Cutoff::LOST.until, Some(Cut::Lost), output);
                let seq = self.whole_seq(timed.record.payload);
                if self.known.len() == REMEMBERED_OPERATIONS {
                    self.known.pop_front();
                }
                self.known.push_back(KnownOperation { seq, op: Op(timed.name() as u8) });
                self.open = Some(OpenOperation { start: timed, detail: None, seq });
            }
            abi::CCLSCOPE_TEAM_DETAIL => {
                if let Some(open) = &mut self.open {
                    open.detail = Some(timed);
                }
            }
            abi::CCLSCOPE_TEAM_END => self.end_operation(context, timed.time, None, output),
            _ => self.end_operation(context, Cutoff::LOST.until, Some(Cut::Lost), output),
        }
        self.latest = Some(timed.time);
    }

    fn end_operation(&mut self, context: Context, end: LocalTime, cut: Option<Cut>, output: &mut Output) {
        let Some(OpenOperation { start, detail, seq }) = self.open.take() else { return };
        let operation = self.operation(Op(start.name() as u8), seq);
        let is_collective = !start.has(abi::CCLSCOPE_TEAM_PART) && !self.is_hooked;
        let datatype = detail.map_or(u8::MAX, |detail| detail.name() as u8);
        let mut span = Span {
            name: operation.op.name(),
            category: if is_collective { Category::Collective } else { Category::User },
            start: start.time,
            end: end.max(start.time),
            cut,
            operation: Some(operation),
            method: Some(method::describe(self.comm.size, datatype, None)),
            bytes: detail.and_then(Timed::bytes),
            join: is_collective.then(|| Join {
                key: operation.key(),
                members: self.comm.size,
                is_sender: false,
                is_path: false,
            }),
            ..Span::default()
        };
        span.evidence.has_detail = start.has(abi::CCLSCOPE_TEAM_IN_BURST);
        let lane = self.lanes.comm(context, self.comm.handle, output);
        output.span(lane, &mut span);
    }

    fn block_record(&mut self, index: u32, timed: Timed) {
        let block = self.blocks.entry(index).or_default();
        block.latest = block.latest.max(Some(timed.time));
        if timed.record.code == abi::CCLSCOPE_TEAM_PAUSED {
            return self.cut_block(index, Cutoff::LOST);
        }
        if !timed.has(abi::CCLSCOPE_TEAM_STOP) {
            block.start = Some(timed);
            return;
        }
        // After a loss, a stop may come without its start.
        let Some(start) = block.start.take() else { return };
        let span = BlockSpan { block: index, start, stop: timed, cut: None };
        block.open.retain(|open| !open.is_same_wait(&span));
        if !start.has(abi::CCLSCOPE_TEAM_GOES_ON) {
            self.ended.push(span);
        } else if block.open.len() < MOST_OPEN_WAITS {
            block.open.push(span);
        }
    }

    fn cut_block(&mut self, index: u32, cutoff: Cutoff) {
        let block = self.blocks.entry(index).or_default();
        block.start = None;
        for mut wait in block.open.drain(..) {
            let goes_on = cutoff.cut == Cut::Unfinished && cutoff.until - wait.stop.time < MOST_SILENCE;
            wait.cut = Some(if goes_on { Cut::Unfinished } else { Cut::Lost });
            if goes_on {
                wait.stop.time = wait.stop.time.max(cutoff.until);
            }
            self.ended.push(wait);
        }
    }

    fn lose(&mut self, context: Context, block: Option<u32>, count: u64, resumed: LocalTime, output: &mut Output) {
        let (lane, latest) = match block {
            Some(index) => {
                self.cut_block(index, Cutoff::LOST);
                (self.block_lane(context, index, output), self.blocks[&index].latest)
            }
            None => {
                self.end_operation(context, Cutoff::LOST.until, Some(Cut::Lost), output);
                (self.lanes.comm(context, self.comm.handle, output), self.latest)
            }
        };
        output.loss(lane, Interval::new(latest.map_or(resumed, |latest| latest.min(resumed)), resumed), count);
    }

    fn block_lane(&mut self, context: Context, block: u32, output: &mut Output) -> LaneId {
        let comm = self.comm;
        *self.blocks.entry(block).or_default().lane.get_or_insert_with(|| {
            let name = format!("{} block{block}", context.comm_name(comm.handle));
            output.lane(context.device_rank(comm.device), name, LaneKind::TeamBlock { comm: comm.handle, block })
        })
    }

    fn operation_of(&self, start: Timed) -> Option<Operation> {
        if start.has(abi::CCLSCOPE_TEAM_IN_BARRIER) {
            return Some(self.operation(op::BARRIER, start.record.payload.into()));
        }
        let seq = start.has(abi::CCLSCOPE_TEAM_IN_OPERATION).then(|| self.whole_seq(start.record.payload))?;
        let known = self.known.binary_search_by_key(&seq, |known| known.seq);
        Some(self.operation(known.map_or(op::UNKNOWN, |index| self.known[index].op), seq))
    }

    fn draw_ended(&mut self, context: Context, output: &mut Output) {
        let mut ended = std::mem::take(&mut self.ended);
        // A timeline gives each span the first row that is free.
        ended.sort_by_key(|span| span.start.time);
        for span in ended {
            self.draw(context, span, output);
        }
    }

    fn draw(&mut self, context: Context, ended: BlockSpan, output: &mut Output) {
        let BlockSpan { block, start, stop, cut } = ended;
        let Some(&(name, category)) = SPANS.get(start.name() as usize) else {
            output.tally.unknown_events = output.tally.unknown_events.saturating_add(2);
            return;
        };
        let peer_rank = (stop.record.code & (abi::CCLSCOPE_TEAM_STOP - 1)).checked_sub(1);
        let peer: Option<Peer> = peer_rank.map(|rank| context.peer(self.comm.id, CommRank(rank)));
        let receives = category == Category::Wait && start.name() != abi::CCLSCOPE_SPAN_WAIT_FOR_ROOM;
        let mut span = Span {
            name,
            category,
            start: start.time,
            end: stop.time.max(start.time),
            cut,
            operation: self.operation_of(start),
            bytes: stop.bytes(),
            peer,
            recv_peers: if receives { peer.as_slice() } else { &[] },
            send_peers: if receives { &[] } else { peer.as_slice() },
            ..Span::default()
        };
        let lane = self.block_lane(context, block, output);
        output.span(lane, &mut span);
    }
}
