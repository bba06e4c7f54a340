//! The proxy's network transfers. Several are posted ahead on a connection, which serves them in turn. A span runs
//! from when a transfer's turn came, so that its bandwidth is the connection's.

use super::context::{Context, Cutoff};
use super::output::Output;
use crate::model::{Category, Cut, LaneId, LaneKind, LocalTime, Operation, Span};
use cclscope_capture::{CommId, CommRank, Transfer};
use std::collections::{BTreeMap, VecDeque};

/// Whether a transfer is one step, or all the steps of an operation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    Step,
    Operation,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ConnectionId {
    comm: CommId,
    rank: CommRank,
    channel: u32,
    peer: CommRank,
    sends: bool,
    extent: Extent,
}

struct Posted {
    transfer: Transfer,
    time: LocalTime,
}

struct Connection {
    id: ConnectionId,
    lane: Option<LaneId>,
    /// Oldest first.
    posted: VecDeque<Posted>,
    free_since: LocalTime,
}

pub struct Net<'a> {
    context: Context<'a>,
    connections: BTreeMap<ConnectionId, Connection>,
}

impl ConnectionId {
    fn of(transfer: &Transfer, extent: Extent) -> ConnectionId {
        let &Transfer { comm, rank, channel, peer, is_send, .. } = transfer;
        ConnectionId { comm, rank, channel, peer, sends: is_send, extent }
    }

    /// A send's step has its size when it is posted. Any other transfer has it only when it ends.
    fn knows_size_when_posted(self) -> bool {
        self.sends && self.extent == Extent::Step
    }

    fn span_name(self) -> &'static str {
        match self.extent {
            Extent::Step if self.sends => "net send",
            Extent::Step => "net recv",
            Extent::Operation if self.sends => "proxy send",
            Extent::Operation => "proxy recv",
        }
    }

    fn announce_lane(self, context: Context, output: &mut Output) -> LaneId {
        let ConnectionId { channel, sends, .. } = self;
        let rank = context.peer(self.comm, self.rank).global().unwrap_or_else(|| context.rank());
        let comm_name = context.recording.ranks.comm_name(self.comm);
        let direction = if sends { "to" } else { "from" };
        let name = format!("{comm_name} ch{channel} {direction} {}", context.peer(self.comm, self.peer));
        // A proxy that works for another process doesn't have the communicator itself.
        let comm = context.process.handle_of(self.comm, self.rank).unwrap_or(0);
        match self.extent {
            Extent::Step => output.lane(rank, name, LaneKind::Net { comm, channel, sends }),
            Extent::Operation => output.lane(rank, name + " ops", LaneKind::Proxy { comm, channel, sends }),
        }
    }
}

impl Connection {
    fn draw(&mut self, context: Context, posted: Posted, end: LocalTime, cut: Option<Cut>, output: &mut Output) {
        let id = self.id;
        let lane = *self.lane.get_or_insert_with(|| id.announce_lane(context, output));
        let start = posted.time.max(self.free_since);
        self.free_since = end.max(start);
        let Transfer { op, seq, bytes, .. } = posted.transfer;
        let mut span = Span {
            name: id.span_name(),
            category: if id.extent == Extent::Step { Category::Net } else { Category::Proxy },
            start,
            end: self.free_since,
            cut,
            operation: context.numbering.apply(Operation::new(id.comm, id.rank, op, Some(id.peer), seq)),
            bytes: (id.knows_size_when_posted() || cut.is_none()).then_some(bytes),
            peer: Some(context.peer(id.comm, id.peer)),
            queued: Some(start - posted.time),
            ..Span::default()
        };
        output.span(lane, &mut span);
    }

    /// The transfer that this is the end of.
    fn take(&mut self, end: &Transfer) -> Option<Posted> {
        let index = self.posted.iter().position(|Posted { transfer: begin, .. }| {
            begin.op == end.op && begin.seq == end.seq && begin.step == end.step
        })?;
        self.posted.remove(index)
    }
}

impl<'a> Net<'a> {
    pub fn new(context: Context<'a>) -> Net<'a> {
        Net { context, connections: BTreeMap::new() }
    }

    /// A transfer's begin or end.
    pub fn transfer(&mut self, extent: Extent, transfer: &Transfer, time: LocalTime, output: &mut Output) {
        let id = ConnectionId::of(transfer, extent);
        let connection = self.connections.entry(id).or_insert_with(|| Connection {
            id,
            lane: None,
            posted: VecDeque::new(),
            free_since: LocalTime::default(),
        });
        if !transfer.is_end {
            connection.posted.push_back(Posted { transfer: *transfer, time });
        } else if let Some(mut posted) = connection.take(transfer) {
            if !id.knows_size_when_posted() {
                posted.transfer.bytes = transfer.bytes;
            }
            connection.draw(self.context, posted, time, None, output);
        }
    }

    /// On each connection, only the transfer whose turn it was is drawn.
    pub fn cut(&mut self, cutoff: Cutoff, output: &mut Output) {
        for connection in self.connections.values_mut() {
            if let Some(first) = std::mem::take(&mut connection.posted).pop_front() {
                connection.draw(self.context, first, cutoff.until, Some(cutoff.cut), output);
            }
        }
    }
}
