//! The waits and copies of blocks that signal each other. No queue says which copy a wait is for, so it is taken to be
//! the awaited peer's latest. A block's threads may wait for several peers at once.

use super::Builder;
use crate::analysis::waits::events::{EventId, Wait};
use crate::analysis::waits::sites::{Fan, Site, Stage};
use crate::model::{BlockPhase, PhaseKind, Rank, Time, Track, TrackContent, Waiter};
use rustc_hash::FxHashMap;

/// Who may be waiting for a copy.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Audience {
    Rank(Rank),
    /// The copy names no peer. The same block on the other ranks comes first, and then any.
    Block(Option<u32>),
    Any,
}

struct PlacedWait<'a> {
    phase: &'a BlockPhase,
    site: Site,
    start: EventId,
    end: EventId,
}

#[derive(Default)]
struct Placed<'a> {
    /// The ends of each rank's copies.
    copies: FxHashMap<(Rank, Audience), Vec<EventId>>,
    waits: Vec<PlacedWait<'a>>,
}

/// In order of their start, and without the primitives that hold other phases.
fn innermost(phases: &[BlockPhase]) -> Vec<&BlockPhase> {
    let is_primitive = |phase: &BlockPhase| phase.kind == PhaseKind::Primitive;
    let mut sorted = Vec::from_iter(phases);
    sorted.sort_by_key(|phase| (phase.interval.start, !is_primitive(phase)));
    let holds_next =
        |index: usize| sorted.get(index + 1).is_some_and(|next| next.interval.start < sorted[index].interval.end);
    (0..sorted.len())
        .filter(|&index| !(is_primitive(sorted[index]) && holds_next(index)))
        .map(|index| sorted[index])
        .collect()
}

impl<'a> Builder<'a> {
    pub(super) fn add_blocks(&mut self) {
        let mut placed = Placed::default();
        for track in self.tracks() {
            if let TrackContent::Block(phases) = &track.content {
                self.place_phases(track, phases, &mut placed);
            }
        }
        for ends in placed.copies.values_mut() {
            ends.sort_by_key(|&end| self.events[end].time);
        }
        placed.waits.sort_by_key(|wait| self.events[wait.start].time);
        // All blocks wait for the same peer at once, and that time counts once.
        let mut counted_until: FxHashMap<Waiter, Time> = FxHashMap::default();
        for wait in &placed.waits {
            let peer = self.explain_signal(wait, &placed);
            let PlacedWait { start, end, phase, site } = *wait;
            let until = counted_until.entry(Waiter { rank: site.rank, peer }).or_insert(self.events[start].time);
            let nanos = self.events[end].time - self.events[start].time.max(*until);
            if nanos > 0 {
                *until = self.events[end].time;
                self.events.waits.push(Wait {
                    start,
                    end,
                    nanos,
                    peer,
                    is_for_room: phase.kind == PhaseKind::WaitForRoom,
                });
            }
        }
    }

    fn place_phases(&mut self, track: &Track, phases: &'a [BlockPhase], placed: &mut Placed<'a>) {
        let rank = track.rank;
        let between = self.site(Stage::Kernel, rank, track.channel);
        // In order of time.
        let mut ends = vec![self.arrivals[&rank]];
        for phase in innermost(phases) {
            let mut site = between;
            site.shape.primitive = Some(phase.name);
            let time = self.time(rank, phase.interval.start);
            let ended = ends.partition_point(|&end| self.events[end].time <= time);
            let start = self.add(time, Some(ends[ended.saturating_sub(1)]), site);

            let peers = Vec::from_iter(phase.peers.iter().filter_map(|peer| peer.global()));
            site = site.with_stage(Stage::Copy).with_size(phase.bytes);
            if !phase.kind.is_wait() {
                site.to = if let [peer] = peers[..] { Some(peer) } else { None };
                site.shape.outgoing = self.fan(rank, &peers);
            }
            let time = self.time(rank, phase.interval.end);
            let end = self.add(time, Some(start), site);
            ends.insert(ends.partition_point(|&other| self.events[other].time <= time), end);
            if phase.kind.is_wait() {
                placed.waits.push(PlacedWait { phase, site, start, end });
                continue;
            }
            let unnamed =
                [Audience::Block(track.channel), Audience::Any].into_iter().filter(|_| phase.peers.is_empty());
            for audience in peers.into_iter().map(Audience::Rank).chain(unnamed) {
                placed.copies.entry((rank, audience)).or_default().push(end);
            }
        }
        let after_phases = if track.cut.is_some() { between.with_stage(Stage::Unknown) } else { between };
        let end = self.add(self.time(rank, track.interval.end), ends.last().copied(), after_phases);
        self.end_lane(track, end);
    }

    fn fan(&self, rank: Rank, peers: &[Rank]) -> Fan {
        let is_remote = peers.iter().any(|&peer| self.is_on_other_host(rank, peer));
        Fan { peers: peers.len().try_into().unwrap_or(u8::MAX), is_remote }
    }

    /// The last thing that a peer did for the waiter by then. None if the peer has no records of the operation.
    fn last_act(&self, peer: Rank, waiter: &Site, until: Time, placed: &Placed) -> Option<EventId> {
        let audiences = [Audience::Rank(waiter.rank), Audience::Block(waiter.channel), Audience::Any];
        let ends = audiences.iter().find_map(|&audience| placed.copies.get(&(peer, audience)));
        let ends = ends.map_or(&[][..], Vec::as_slice);
        let done = ends.partition_point(|&end| self.events[end].time <= until);
        ends[..done].last().or(self.arrivals.get(&peer)).copied()
    }

    /// Returns the peer that it waited for.
    fn explain_signal(&mut self, wait: &PlacedWait, placed: &Placed) -> Option<Rank> {
        let PlacedWait { phase, mut site, start, end } = *wait;
        let until = self.events[end].time + self.events.clock_error;
        let act_of = |peer: Rank| Some((peer, self.last_act(peer, &site, until, placed)?));
        let others = phase.peers.iter().filter(|peer| peer.global() != Some(site.rank));
        let acts: Option<Vec<_>> = others.map(|peer| act_of(peer.global()?)).collect();
        let latest = acts.iter().flatten().copied().max_by_key(|&(_, act)| self.events[act].time);
        let Some((peer, act)) = latest.filter(|_| self.can_compare_ranks()) else {
            let stage = if phase.peers.is_empty() { Stage::UnnamedPeer } else { Stage::Unknown };
            site.from = if let [peer] = phase.peers[..] { peer.global() } else { None };
            let after = self.events.latest([self.last_arrival_by(self.events[end].time), Some(start)]);
            self.set_cause(end, after, site.with_stage(stage));
            return site.from;
        };
        site.from = Some(peer);
        site.shape.incoming = self.fan(site.rank, &[peer]);
        // A wait that had to poll twice leaves a span, so it did wait for its peer, whenever that peer acted.
        let stage = if phase.kind == PhaseKind::WaitForRoom { Stage::Room } else { Stage::Signal };
        self.set_cause(end, self.events.latest([Some(act), Some(start)]), site.with_stage(stage));
        Some(peer)
    }
}
