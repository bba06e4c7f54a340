//! Follows each slice from its sender to its receiver. A connection is a queue: the sender's nth turn that sends, the
//! proxies' nth transfers and the receiver's nth turn that receives all have the same slice.

use super::Builder;
use super::placed::{Need, PlacedTurn};
use crate::analysis::waits::events::EventId;
use crate::analysis::waits::sites::{Fan, Link, Shape, Site, Stage};
use crate::model::{Group, LocalTime, NetworkStep, Peer, Rank, Time, Track, Transfers};
use std::collections::BTreeMap;

/// NCCL's queues have so many slots. A primitive of two turns takes two slots for each.
const QUEUE_SLOTS: usize = 8;
/// These protocols send a flag with each line of data, so a receiver copies while its sender does.
const FLAGGED_PROTOCOLS: [&str; 2] = ["LL", "LL128"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId {
    pub from: Peer,
    pub to: Peer,
    pub channel: Option<u32>,
}

#[derive(Default)]
struct End {
    /// Indices among the operation's turns.
    turns: Vec<usize>,
    transfers: Vec<NetworkStep>,
    busy_until: Option<LocalTime>,
}

#[derive(Default)]
struct Connection {
    sender: End,
    receiver: End,
    turns_per_primitive: usize,
    is_cut: bool,
}

#[derive(Default)]
pub struct Connections(BTreeMap<ConnectionId, Connection>);

/// The proxies' events for one slice.
#[derive(Clone, Copy)]
struct Carried {
    recv_posted: EventId,
    send_posted: EventId,
    sent: EventId,
    received: EventId,
}

impl Connection {
    /// How many slices the sender may be ahead.
    fn depth(&self) -> usize {
        (QUEUE_SLOTS / self.turns_per_primitive.max(1)).max(1)
    }

    fn has_all_transfers(&self) -> bool {
        [&self.sender, &self.receiver].iter().all(|end| end.transfers.len() == end.turns.len())
    }

    fn has_transfers(&self) -> bool {
        !self.sender.transfers.is_empty() || !self.receiver.transfers.is_empty()
    }

    fn is_whole(&self) -> bool {
        !self.is_cut
            && self.sender.turns.len() == self.receiver.turns.len()
            && (self.has_all_transfers() || !self.has_transfers())
    }
}

impl Connections {
    fn end(&mut self, track: &Track, peer: Peer, sends: bool) -> (&mut End, &mut usize) {
        let own = Peer::Global(track.rank);
        let id = if sends {
            ConnectionId { from: own, to: peer, channel: track.channel }
        } else {
            ConnectionId { from: peer, to: own, channel: track.channel }
        };
        let connection = self.0.entry(id).or_default();
        connection.is_cut |= track.cut.is_some();
        (if sends { &mut connection.sender } else { &mut connection.receiver }, &mut connection.turns_per_primitive)
    }

    /// A rank's groups on a channel must come in order of time.
    pub fn add_group(&mut self, track: &Track, group: &Group, first_turn: usize, is_switch: impl Fn(Peer) -> bool) {
        for (peers, sends) in [(&group.recv_peers, false), (&group.send_peers, true)] {
            for &peer in peers.iter().filter(|&&peer| !is_switch(peer)) {
                let (end, turns_per_primitive) = self.end(track, peer, sends);
                *turns_per_primitive = (*turns_per_primitive).max(group.turns_per_primitive as usize);
                let turns = group.turns.iter().zip(first_turn..);
                let on_this_side = turns.filter(|(turn, _)| if sends { turn.sends } else { turn.receives });
                end.turns.extend(on_this_side.map(|(_, index)| index));
            }
        }
    }

    pub fn add_transfers(&mut self, track: &Track, transfers: &Transfers) {
        let (end, _) = self.end(track, transfers.peer, transfers.sends);
        if end.transfers.is_empty() {
            end.busy_until = transfers.busy_until;
        }
        end.transfers.extend(&transfers.steps);
    }

    pub fn has_transfers(&self, id: ConnectionId) -> bool {
        self.0.get(&id).is_some_and(Connection::has_transfers)
    }
}

impl Builder<'_> {
    /// Tells each turn what it needs.
    pub(super) fn follow(&mut self, connections: &Connections, turns: &mut [PlacedTurn]) {
        for (id, connection) in &connections.0 {
            let link = id.from.global().zip(id.to.global()).map(|(from, to)| Link { from, to });
            match link.filter(|_| connection.is_whole() && self.can_compare_ranks()) {
                Some(link) if connection.has_transfers() => self.follow_network(link, id.channel, connection, turns),
                Some(link) => self.follow_direct(link, connection, turns),
                None => {
                    for &index in connection.sender.turns.iter().chain(&connection.receiver.turns) {
                        turns[index].lacks_records = true;
                    }
                }
            }
        }
    }

    fn keep_latest(&self, known: &mut Option<Need>, need: Need) {
        if known.is_none_or(|known| self.events[need.event].time > self.events[known.event].time) {
            *known = Some(need);
        }
    }

    fn has_flags(&self) -> bool {
        self.method.and_then(|method| method.protocol).is_some_and(|protocol| FLAGGED_PROTOCOLS.contains(&protocol))
    }

    fn follow_direct(&mut self, link: Link, connection: &Connection, turns: &mut [PlacedTurn]) {
        let has_flags = self.has_flags();
        let overlaps = has_flags && !self.is_on_other_host(link.from, link.to);
        for (slice, (&send, &receive)) in connection.sender.turns.iter().zip(&connection.receiver.turns).enumerate() {
            let PlacedTurn { ready, end, turn, .. } = turns[send];
            let of_sender = |event| Need { event, peer: link.from, stage: Stage::Signal };
            // Without a line of data there is no flag to wait for.
            if !has_flags || turn.bytes > 0 {
                self.keep_latest(&mut turns[receive].data, of_sender(if overlaps { ready } else { end }));
            }
            if overlaps && turn.bytes > 0 {
                self.keep_latest(&mut turns[receive].sender_end, of_sender(end));
            }
            if let Some(earlier) = slice.checked_sub(connection.depth()) {
                let event = turns[connection.receiver.turns[earlier]].end;
                self.keep_latest(&mut turns[send].room, Need { event, peer: link.to, stage: Stage::Room });
            }
        }
    }

    fn follow_network(&mut self, link: Link, channel: Option<u32>, connection: &Connection, turns: &mut [PlacedTurn]) {
        let Connection { sender, receiver, .. } = connection;
        let has_flags = self.has_flags();
        let mut carried: Vec<Carried> = Vec::with_capacity(sender.turns.len());
        for (slice, (&send, &receive)) in sender.turns.iter().zip(&receiver.turns).enumerate() {
            let earlier = slice.checked_sub(connection.depth());
            let freed = earlier.map(|earlier| turns[receiver.turns[earlier]].end);
            let events = self.carry(link, channel, connection, &carried, turns[send].end, freed);
            if !has_flags || turns[send].turn.bytes > 0 {
                let need = Need { event: events.received, peer: link.from, stage: Stage::Delivery };
                self.keep_latest(&mut turns[receive].data, need);
            }
            if let Some(earlier) = earlier {
                let need = Need { event: carried[earlier].sent, peer: link.to, stage: Stage::Room };
                self.keep_latest(&mut turns[send].room, need);
            }
            carried.push(events);
        }
    }

    /// A proxy serves a connection's operations in turn, and may still be busy with an earlier one.
    fn add_earlier_operation(&mut self, rank: Rank, channel: Option<u32>, end: &End) -> Option<EventId> {
        let time = self.time(rank, end.busy_until?);
        (time > self.events.interval.start).then(|| self.add(time, None, self.site(Stage::Unknown, rank, channel)))
    }

    /// A proxy that gets its core seldom then posts all that is due at once, so only the first post shows its delay.
    /// The first receives also wait for the host's launch, which is none of the proxy's doing.
    fn add_post(&mut self, time: Time, of_kernel: Option<EventId>, other: Option<EventId>, mut site: Site) -> EventId {
        let after = self.events.latest([of_kernel, other]);
        site.shape.is_follower = after != of_kernel;
        self.add(time, after, site)
    }

    /// Adds the proxies' events for the next slice. The sender's kernel has `written` it, and the receiver's has `freed`
    /// the slot for it.
    fn carry(
        &mut self,
        link: Link,
        channel: Option<u32>,
        connection: &Connection,
        carried: &[Carried],
        written: EventId,
        freed: Option<EventId>,
    ) -> Carried {
        let Link { from, to } = link;
        let send = connection.sender.transfers[carried.len()];
        let receive = connection.receiver.transfers[carried.len()];
        let previous = carried.last();
        let remote = Fan { peers: 1, is_remote: true };

        let time = self.time(to, receive.posted);
        let arrival = Some(self.arrivals[&to]).filter(|&arrival| self.events[arrival].time <= time);
        let turn = previous.map(|previous| previous.recv_posted);
        let turn = turn.or_else(|| self.add_earlier_operation(to, channel, &connection.receiver));
        let mut site = Site { from: Some(from), ..self.site(Stage::Proxy, to, channel) };
        site.shape.incoming = remote;
        // What a proxy posts before its kernel starts is a part of that rank's arrival.
        let recv_posted = match arrival {
            Some(_) => self.add_post(time, freed, self.events.latest([arrival, turn]), site),
            None => self.add(time, None, self.site(Stage::Arrival, to, None)),
        };

        let time = self.time(from, send.posted);
        let turn = previous.map(|previous| previous.send_posted);
        let turn = turn.or_else(|| self.add_earlier_operation(from, channel, &connection.sender));
        // Some networks take a send only once its receive is posted, and the others end it only then.
        let matched_by = |builder: &Builder, time| Some(recv_posted).filter(|&id| builder.events[id].time <= time);
        let mut site = Site { to: Some(to), ..self.site(Stage::Proxy, from, channel) };
        site.shape.outgoing = remote;
        let send_posted = self.add_post(time, Some(written), self.events.latest([turn, matched_by(self, time)]), site);

        // A send ends once it is buffered or once it is acknowledged, so its times are compared apart from the receives'.
        let site = site.with_stage(Stage::Network).with_size(send.bytes);
        let at_receiver = Site { shape: Shape { incoming: remote, ..site.shape }, ..site };
        let time = self.time(to, receive.end);
        let after = self.events.latest([Some(send_posted), Some(recv_posted), previous.map(|last| last.received)]);
        let received = self.add(time, after, at_receiver);

        let time = self.time(from, send.end);
        let after = self.events.latest([Some(send_posted), matched_by(self, time), previous.map(|last| last.sent)]);
        Carried { recv_posted, send_posted, sent: self.add(time, after, site), received }
    }
}
