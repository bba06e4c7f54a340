//! The proxy's network transfers. Several are posted ahead on a connection, which serves them in turn: a span runs
//! from when a transfer's turn came, so that its bandwidth is the connection's.

use super::{Context, Output};
use crate::model::{Category, Cut, LaneId, LaneKind, Operation, Peer, Span, Time};
use cclscope_capture::{CommId, CommRank, Transfer};
use std::collections::{BTreeMap, VecDeque};

/// Whether a transfer is one step, or all the steps of an operation.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    #[default]
    Step,
    Operation,
}

/// The communicator, the rank, the channel, the peer, and whether it sends.
type ConnectionId = (CommId, CommRank, u32, CommRank, bool, Level);

#[derive(Default)]
struct Connection {
    level: Level,
    lane: Option<LaneId>,
    posted: VecDeque<(Transfer, Time)>,
    free_since: Time,
}

pub struct Net<'a> {
    context: Context<'a>,
    connections: BTreeMap<ConnectionId, Connection>,
}

impl Connection {
    fn emit(
        &mut self,
        context: Context,
        (transfer, posted): (Transfer, Time),
        end: Time,
        cut: Option<Cut>,
        output: &mut Output,
    ) {
        let peer = context.ranks.peer(transfer.comm, transfer.peer);
        let lane = *self.lane.get_or_insert_with(|| {
            let rank = match context.ranks.peer(transfer.comm, transfer.rank) {
                Peer::Global(rank) => rank,
                Peer::Absent(_) => context.ranks.of_process(context.index),
            };
            let (comm, way) = (context.ranks.comm_name(transfer.comm), if transfer.is_send { "to" } else { "from" });
            let handle =
                context.process.comms.values().find(|comm| (comm.id, comm.rank) == (transfer.comm, transfer.rank));
            let name = format!("{comm} ch{} {way} {peer}", transfer.channel);
            let (comm, channel, sends) = (handle.map_or(0, |comm| comm.handle), transfer.channel, transfer.is_send);
            match self.level {
                Level::Step => output.lane(rank, name, LaneKind::Net { comm, channel, sends }),
                Level::Operation => output.lane(rank, name + " ops", LaneKind::Proxy { comm, channel, sends }),
            }
        });
        let start = posted.max(self.free_since);
        self.free_since = end.max(start);
        let (names, category) = match self.level {
            Level::Step => (["net recv", "net send"], Category::Net),
            Level::Operation => (["proxy recv", "proxy send"], Category::Proxy),
        };
        let mut span = Span {
            name: names[usize::from(transfer.is_send)],
            category,
            start,
            end: self.free_since,
            cut,
            operation: context.numbering.apply(Operation::new(
                transfer.comm,
                transfer.rank,
                transfer.op,
                Some(transfer.peer),
                transfer.seq,
            )),
            bytes: ((transfer.is_send && self.level == Level::Step) || cut.is_none()).then_some(transfer.bytes),
            peer: Some(peer),
            queued: Some(start.0 - posted.0),
            ..Span::default()
        };
        output.span(lane, &mut span);
    }
}

impl<'a> Net<'a> {
    pub fn new(context: Context<'a>) -> Net<'a> {
        Net { context, connections: BTreeMap::new() }
    }

    pub fn transfer(&mut self, level: Level, transfer: &Transfer, time: Time, output: &mut Output) {
        let connection = self
            .connections
            .entry((transfer.comm, transfer.rank, transfer.channel, transfer.peer, transfer.is_send, level))
            .or_insert_with(|| Connection { level, ..Connection::default() });
        if !transfer.is_end {
            return connection.posted.push_back((*transfer, time));
        }
        let is_its = |(begin, _): &(Transfer, Time)| {
            (begin.op, begin.seq, begin.step) == (transfer.op, transfer.seq, transfer.step)
        };
        if let Some((begin, posted)) =
            connection.posted.iter().position(is_its).and_then(|index| connection.posted.remove(index))
        {
            connection.emit(
                self.context,
                (if begin.is_send && level == Level::Step { begin } else { *transfer }, posted),
                time,
                None,
                output,
            );
        }
    }

    /// Only the transfer whose turn it was is drawn.
    pub fn cut(&mut self, cut: Cut, until: Time, output: &mut Output) {
        for connection in self.connections.values_mut() {
            if let Some(first) = std::mem::take(&mut connection.posted).pop_front() {
                connection.emit(self.context, first, until, Some(cut), output);
            }
        }
    }
}
