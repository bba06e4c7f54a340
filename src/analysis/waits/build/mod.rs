//! Makes an operation's events from its tracks. This file has the ranks and channels, and its neighbours what is inside.

mod blocks;
mod clocks;
mod connections;
mod placed;
mod turns;

use super::events::{Event, EventId, Events, Obstacle, Shifts, Stay};
use super::sites::{Fan, Recipe, Shape, Site, Sites, Stage};
use crate::analysis::rules::Rules;
use crate::model::{Cut, DetailedOperation, Interval, Job, LocalTime, Method, Rank, Time, Track, TrackContent, op};
use clocks::Clocks;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

struct Builder<'a> {
    job: &'a Job,
    operation: &'a DetailedOperation,
    method: Option<Method>,
    recipe: u32,
    sites: &'a mut Sites,
    events: Events,
    arrivals: FxHashMap<Rank, EventId>,
    /// The same events, in order of time.
    arrivals_by_time: Vec<EventId>,
    /// The last event of each rank's groups or block on each channel.
    lane_ends: BTreeMap<(Rank, Option<u32>), EventId>,
}

pub fn method_of(operation: &DetailedOperation) -> Option<Method> {
    operation.tracks.iter().find_map(|track| match track.content {
        TrackContent::Whole { method, .. } => method,
        _ => None,
    })
}

pub fn events(job: &Job, operation: &DetailedOperation, sites: &mut Sites, rules: &Rules) -> Events {
    let ranks = operation.tracks.iter().map(|track| track.rank).filter(|rank| job.ranks.contains_key(rank));
    let clocks = clocks::of(job, operation, &ranks.collect());
    let shifts = clocks.shifts.clone().unwrap_or_default();
    let stays = stays(job, operation, &shifts);
    let Some(interval) = stays.iter().map(|stay| stay.interval).reduce(Interval::hull) else {
        return Events { obstacle: Some(Obstacle::Lost), ..Events::default() };
    };
    let obstacle = obstacle(operation, interval, &clocks, rules);
    let clock_error = clocks.error.unwrap_or(0);
    let events = Events { stays, interval, clock_error, shifts, obstacle, ..Events::default() };
    if obstacle == Some(Obstacle::Unfinished) {
        return events;
    }
    let method = method_of(operation);
    let recipe = sites.recipe(Recipe {
        op: if operation.key.counter.pair.is_some() { op::SEND } else { operation.tracks[0].op },
        ranks: method.map(|method| method.ranks),
        algorithm: method.and_then(|method| method.algorithm),
        protocol: method.and_then(|method| method.protocol),
    });
    let mut builder = Builder {
        job,
        operation,
        method,
        recipe,
        sites,
        events,
        arrivals: FxHashMap::default(),
        arrivals_by_time: Vec::new(),
        lane_ends: BTreeMap::new(),
    };
    builder.add_arrivals();
    builder.add_groups();
    builder.add_blocks();
    builder.add_ends();
    builder.finish()
}

/// A proxy may post its receives before the kernel starts, so the network doesn't count.
fn stays(job: &Job, operation: &DetailedOperation, shifts: &Shifts) -> Vec<Stay> {
    let mut by_rank: BTreeMap<Rank, Interval> = BTreeMap::new();
    for track in operation.tracks.iter().filter(|track| !matches!(track.content, TrackContent::Network(_))) {
        let Some(data) = job.ranks.get(&track.rank) else { continue };
        let interval = shifts.apply(track.rank, data.correction.interval(track.interval));
        by_rank.entry(track.rank).and_modify(|known| *known = known.hull(interval)).or_insert(interval);
    }
    by_rank.into_iter().map(|(rank, interval)| Stay { rank, interval }).collect()
}

fn obstacle(operation: &DetailedOperation, interval: Interval, clocks: &Clocks, rules: &Rules) -> Option<Obstacle> {
    let has_lost_end = |track: &Track| track.cut.is_some() && matches!(track.content, TrackContent::Whole { .. });
    if operation.tracks.iter().any(|track| track.cut == Some(Cut::Unfinished)) {
        Some(Obstacle::Unfinished)
    } else if clocks.shifts.is_none()
        && clocks.error.is_none_or(|error| error > interval.nanos() / rules.path_clock_parts)
    {
        Some(Obstacle::Clocks(clocks.error))
    } else {
        operation.tracks.iter().any(has_lost_end).then_some(Obstacle::Lost)
    }
}

impl<'a> Builder<'a> {
    /// Those of the ranks that take part.
    fn tracks(&self) -> Vec<&'a Track> {
        self.operation.tracks.iter().filter(|track| self.arrivals.contains_key(&track.rank)).collect()
    }

    fn can_compare_ranks(&self) -> bool {
        !matches!(self.events.obstacle, Some(Obstacle::Clocks(_)))
    }

    fn time(&self, rank: Rank, local: LocalTime) -> Time {
        self.job.ranks[&rank].correction.time(local) + self.events.shifts.of(rank)
    }

    fn site(&self, stage: Stage, rank: Rank, channel: Option<u32>) -> Site {
        let shape = Shape {
            stage,
            recipe: self.recipe,
            primitive: None,
            incoming: Fan::default(),
            outgoing: Fan::default(),
            is_follower: false,
            magnitude: 0,
        };
        Site { comm: self.operation.key.counter.comm, rank, channel, from: None, to: None, shape }
    }

    fn add(&mut self, time: Time, after: Option<EventId>, site: Site) -> EventId {
        let site = self.sites.id(site);
        self.events.add(Event { time, after, site })
    }

    fn set_cause(&mut self, id: EventId, after: Option<EventId>, site: Site) {
        let event = &mut self.events.all[id.index()];
        event.after = after;
        event.site = self.sites.id(site);
    }

    fn is_on_other_host(&self, rank: Rank, peer: Rank) -> bool {
        let host = |rank: Rank| self.job.ranks.get(&rank).map(|data| &data.info.host);
        host(rank) != host(peer)
    }

    /// Of the ranks that had arrived by then, the last one's arrival.
    fn last_arrival_by(&self, time: Time) -> Option<EventId> {
        let arrived = self.arrivals_by_time.partition_point(|&id| self.events[id].time <= time);
        self.arrivals_by_time[..arrived].last().copied().filter(|_| self.can_compare_ranks())
    }

    fn end_lane(&mut self, track: &Track, end: EventId) {
        let known = self.lane_ends.entry((track.rank, track.channel)).or_insert(end);
        if self.events[end].time > self.events[*known].time {
            *known = end;
        }
    }

    fn add_arrivals(&mut self) {
        for Stay { rank, interval } in self.events.stays.clone() {
            let arrival = self.add(interval.start, None, self.site(Stage::Arrival, rank, None));
            self.arrivals.insert(rank, arrival);
            self.arrivals_by_time.push(arrival);
        }
        self.arrivals_by_time.sort_by_key(|&id| self.events[id].time);
    }

    /// An end with no records before it. It can't have come before the last arrival, whatever happened since.
    fn add_unexplained(&mut self, time: Time, rank: Rank, channel: Option<u32>) -> EventId {
        let after = self.events.latest([Some(self.arrivals[&rank]), self.last_arrival_by(time)]);
        self.add(time, after, self.site(Stage::Unknown, rank, channel))
    }

    fn add_ends(&mut self) {
        let tracks = self.tracks();
        for track in tracks.iter().filter(|track| matches!(track.content, TrackContent::Channel)) {
            let time = self.time(track.rank, track.interval.end);
            let end = match self.lane_ends.get(&(track.rank, track.channel)).copied() {
                Some(inside) => self.add(time, Some(inside), self.site(Stage::Kernel, track.rank, track.channel)),
                None => self.add_unexplained(time, track.rank, track.channel),
            };
            self.end_lane(track, end);
        }
        let Some(Stay { rank, interval }) = self.events.stays.iter().copied().max_by_key(|stay| stay.interval.end)
        else {
            return;
        };
        let lanes = self.lane_ends.range((rank, None)..=(rank, Some(u32::MAX)));
        // Blocks have no spans of channels, which would show that all of them were recorded.
        let has_blocks =
            tracks.iter().any(|track| track.rank == rank && matches!(track.content, TrackContent::Block(_)));
        self.events.last = Some(match self.events.latest(lanes.map(|(_, &end)| Some(end))) {
            Some(end) if self.events[end].time >= interval.end => end,
            Some(end) if has_blocks => self.add(interval.end, Some(end), self.site(Stage::Kernel, rank, None)),
            _ => self.add_unexplained(interval.end, rank, None),
        });
    }

    fn finish(mut self) -> Events {
        for id in self.events.cut_circles() {
            let site = self.sites.get(self.events[id].site).with_stage(Stage::Unknown);
            self.set_cause(id, None, site);
        }
        for event in &self.events.all {
            self.sites.add_duration(event.site, self.events.duration(event), self.events.clock_error);
        }
        self.events
    }
}
