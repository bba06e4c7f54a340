//! The waits and copies of groups.

use super::Builder;
use super::connections::{ConnectionId, Connections};
use super::placed::{Need, PlacedTurn};
use crate::analysis::waits::events::{Event, Wait};
use crate::analysis::waits::sites::{Fan, Shape, Site, Stage};
use crate::model::{Group, Peer, Rank, Track, TrackContent};

/// One side of a group.
#[derive(Clone, Copy, Default)]
struct Side {
    fan: Fan,
    only_peer: Option<Rank>,
    /// It has a peer that is no rank.
    has_switch: bool,
}

struct PlacedGroup<'a> {
    track: &'a Track,
    group: &'a Group,
    first_turn: usize,
}

impl<'a> Builder<'a> {
    pub(super) fn add_groups(&mut self) {
        let mut groups = Vec::new();
        let mut turns = Vec::new();
        let mut connections = Connections::default();
        for track in self.tracks() {
            match &track.content {
                TrackContent::Group(group) => {
                    let first_turn = turns.len();
                    self.place_turns(track, group, &mut turns);
                    connections.add_group(track, group, first_turn, |peer| self.is_switch(peer));
                    groups.push(PlacedGroup { track, group, first_turn });
                }
                TrackContent::Network(transfers) => connections.add_transfers(track, transfers),
                _ => {}
            }
        }
        self.follow(&connections, &mut turns);
        for PlacedGroup { track, group, first_turn } in groups {
            let rank = track.rank;
            let id = |from, to| ConnectionId { from, to, channel: track.channel };
            let own = Peer::Global(rank);
            let incoming = self.side(rank, &group.recv_peers, |peer| connections.has_transfers(id(peer, own)));
            let outgoing = self.side(rank, &group.send_peers, |peer| connections.has_transfers(id(own, peer)));
            for placed in &turns[first_turn..first_turn + group.turns.len()] {
                let incoming = if placed.turn.receives { incoming } else { Side::default() };
                let outgoing = if placed.turn.sends { outgoing } else { Side::default() };
                self.explain_turn(track, placed, incoming, outgoing);
            }
        }
    }

    /// NVLS and CollNet number their switches after the communicator's ranks.
    fn is_switch(&self, peer: Peer) -> bool {
        matches!(peer, Peer::Absent(number) if self.method.is_some_and(|method| number.0 >= method.ranks))
    }

    fn side(&self, rank: Rank, peers: &[Peer], has_transfers: impl Fn(Peer) -> bool) -> Side {
        let is_remote =
            |&peer: &Peer| has_transfers(peer) || peer.global().is_some_and(|peer| self.is_on_other_host(rank, peer));
        Side {
            fan: Fan { peers: peers.len().try_into().unwrap_or(u8::MAX), is_remote: peers.iter().any(is_remote) },
            only_peer: if let [peer] = peers { peer.global() } else { None },
            has_switch: peers.iter().any(|&peer| self.is_switch(peer)),
        }
    }

    /// The events follow each other on their lane, until `explain_turn` knows better.
    fn place_turns(&mut self, track: &Track, group: &'a Group, turns: &mut Vec<PlacedTurn<'a>>) {
        let correction = &self.job.ranks[&track.rank].correction;
        let shift = self.events.shifts.of(track.rank);
        let time_of = |local| correction.time(local) + shift;
        let site = self.sites.id(self.site(Stage::Kernel, track.rank, track.channel));
        let mut last = self.arrivals[&track.rank];
        if group.turns.is_empty() {
            return;
        }
        // The set-up before the first turn takes longer than the gaps between turns.
        let set_up = self.site(Stage::Kernel, track.rank, track.channel).with_size(u32::MAX);
        last = self.add(time_of(group.turns[0].start), Some(last), set_up);
        for turn in &group.turns {
            let mut append = |time, is_needed: bool| {
                if is_needed || self.events[last].time < time {
                    last = self.events.add(Event { time, after: Some(last), site });
                }
                last
            };
            turns.push(PlacedTurn {
                turn,
                start: append(time_of(turn.start), false),
                ready: append(time_of(turn.ready), true),
                end: append(time_of(turn.end), false),
                data: None,
                room: None,
                sender_end: None,
                lacks_records: false,
            });
        }
        if track.cut.is_some() {
            let until = self.events.stays.iter().find(|stay| stay.rank == track.rank).map(|stay| stay.interval.end);
            let time = until.unwrap_or(self.events[last].time);
            last = self.add(time, Some(last), self.site(Stage::Unknown, track.rank, track.channel));
        }
        self.end_lane(track, last);
    }

    fn explain_turn(&mut self, track: &Track, placed: &PlacedTurn, incoming: Side, outgoing: Side) {
        let mut site = self.site(Stage::Copy, track.rank, track.channel).with_size(placed.turn.bytes);
        site.from = incoming.only_peer;
        site.to = outgoing.only_peer;
        site.shape = Shape {
            primitive: Some(placed.turn.primitive),
            incoming: incoming.fan,
            outgoing: outgoing.fan,
            ..site.shape
        };

        let has_no_peer = incoming.fan.peers == 0 && outgoing.fan.peers == 0;
        if placed.lacks_records {
            self.explain_blind_wait(placed, site.with_stage(Stage::Unknown));
        } else if has_no_peer || incoming.has_switch || outgoing.has_switch {
            self.explain_blind_wait(placed, site.with_stage(Stage::UnnamedPeer));
        } else {
            self.explain_wait(placed, site);
        }
        if placed.end == placed.ready {
            return;
        }
        match placed.sender_end.filter(|need| self.events[need.event].time > self.events[placed.ready].time) {
            Some(Need { event, peer, .. }) => {
                let shape = Shape { is_follower: true, ..site.shape };
                self.set_cause(placed.end, Some(event), Site { from: Some(peer), shape, ..site });
            }
            None => self.set_cause(placed.end, Some(placed.ready), site),
        }
    }

    fn explain_wait(&mut self, placed: &PlacedTurn, site: Site) {
        let PlacedTurn { start, ready, data, room, .. } = *placed;
        let latest = data.into_iter().chain(room).max_by_key(|need| self.events[need.event].time);
        let Some(need) = latest.filter(|need| self.events[need.event].time > self.events[start].time) else {
            self.set_cause(ready, Some(start), site.with_stage(Stage::Poll));
            let peer = data.or(room).map(|need| need.peer).or(site.from).or(site.to);
            return self.add_wait(placed, peer, false);
        };
        let is_for_room = need.stage == Stage::Room;
        let site = if is_for_room {
            Site { from: None, to: Some(need.peer), ..site }
        } else {
            Site { from: Some(need.peer), to: None, ..site }
        };
        self.set_cause(ready, Some(need.event), site.with_stage(need.stage));
        self.add_wait(placed, Some(need.peer), is_for_room);
    }

    fn add_wait(&mut self, placed: &PlacedTurn, peer: Option<Rank>, is_for_room: bool) {
        let nanos = (self.events[placed.ready].time - self.events[placed.start].time).max(0);
        self.events.waits.push(Wait { start: placed.start, end: placed.ready, nanos, peer, is_for_room });
    }

    /// What ended the wait is unknown. If a rank arrived during it, it is taken to have waited for that.
    fn explain_blind_wait(&mut self, placed: &PlacedTurn, site: Site) {
        let PlacedTurn { start, ready, .. } = *placed;
        let after = self.events.latest([self.last_arrival_by(self.events[ready].time), Some(start)]);
        let is_one_way = site.shape.incoming.peers == 0 || site.shape.outgoing.peers == 0;
        let peer = site.from.xor(site.to).filter(|_| is_one_way).or(site.from.filter(|_| site.from == site.to));
        self.set_cause(ready, after, Site { from: peer, to: None, ..site });
        self.add_wait(placed, peer, false);
    }
}
