//! One operation as events on all its ranks. Each event names the one that let it happen: the latest of those that it
//! needed. Following these back from the end gives the critical path, and from a wait's end, that wait's origin.

use super::sites::SiteId;
use crate::model::{Interval, Nanos, Rank, Time};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventId(u32);

impl EventId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy)]
pub struct Event {
    pub time: Time,
    /// Without one, the time since the operation's first start is spent at its site.
    pub after: Option<EventId>,
    /// Where the time since that event was spent.
    pub site: SiteId,
}

/// The site of its `end` has its rank, channel and primitive.
#[derive(Clone, Copy)]
pub struct Wait {
    pub start: EventId,
    pub end: EventId,
    /// How much of it counts.
    pub nanos: Nanos,
    pub peer: Option<Rank>,
    pub is_for_room: bool,
}

/// A rank's time in the operation.
#[derive(Clone, Copy)]
pub struct Stay {
    pub rank: Rank,
    pub interval: Interval,
}

/// Why an operation has no critical path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    Unfinished,
    /// Its start or its end on some rank is lost.
    Lost,
    /// The error of its ranks' clocks is too large for its duration. None if nothing bounds that error.
    Clocks(Option<Nanos>),
}

/// What each rank's times add to the job's, within one operation.
#[derive(Clone, Debug, Default)]
pub struct Shifts(pub BTreeMap<Rank, Nanos>);

impl Shifts {
    pub fn of(&self, rank: Rank) -> Nanos {
        self.0.get(&rank).copied().unwrap_or(0)
    }

    pub fn apply(&self, rank: Rank, interval: Interval) -> Interval {
        Interval::new(interval.start + self.of(rank), interval.end + self.of(rank))
    }
}

#[derive(Default)]
pub struct Events {
    pub all: Vec<Event>,
    pub waits: Vec<Wait>,
    /// In order of rank.
    pub stays: Vec<Stay>,
    /// From the first rank's start to the last rank's end.
    pub interval: Interval,
    pub last: Option<EventId>,
    pub clock_error: Nanos,
    pub shifts: Shifts,
    pub obstacle: Option<Obstacle>,
}

/// A part of the critical path.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub site: SiteId,
    pub interval: Interval,
}

impl std::ops::Index<EventId> for Events {
    type Output = Event;

    fn index(&self, id: EventId) -> &Event {
        &self.all[id.index()]
    }
}

impl Events {
    pub fn add(&mut self, event: Event) -> EventId {
        self.all.push(event);
        EventId(self.all.len() as u32 - 1)
    }

    pub fn latest(&self, ids: impl IntoIterator<Item = Option<EventId>>) -> Option<EventId> {
        ids.into_iter().flatten().max_by_key(|&id| self[id].time)
    }

    /// The time that an event's site took. A probe may fire after the peer has seen the data, so it may be none.
    pub fn duration(&self, event: &Event) -> Nanos {
        (event.time - event.after.map_or(self.interval.start, |after| self[after].time)).max(0)
    }

    /// Clock errors and damaged records can make events wait for each other. Each such circle is cut at one event.
    pub fn cut_circles(&mut self) -> Vec<EventId> {
        const UNSEEN: usize = usize::MAX;
        let mut first_seen_from = vec![UNSEEN; self.all.len()];
        let mut cut = Vec::new();
        for start in 0..self.all.len() {
            let mut next = Some(EventId(start as u32));
            while let Some(id) = next.filter(|id| first_seen_from[id.index()] == UNSEEN) {
                first_seen_from[id.index()] = start;
                next = self[id].after;
                if next.is_some_and(|after| first_seen_from[after.index()] == start) {
                    self.all[id.index()].after = None;
                    cut.push(id);
                }
            }
        }
        cut
    }

    /// Each event comes after the one that it waited for.
    pub fn in_causal_order(&self) -> Vec<EventId> {
        let mut is_listed = vec![false; self.all.len()];
        let mut order = Vec::with_capacity(self.all.len());
        for start in 0..self.all.len() {
            let chain_start = order.len();
            let mut next = Some(EventId(start as u32));
            while let Some(id) = next.filter(|id| !is_listed[id.index()]) {
                is_listed[id.index()] = true;
                order.push(id);
                next = self[id].after;
            }
            order[chain_start..].reverse();
        }
        order
    }

    /// In order of time. The stretches cover the operation's interval, without gaps or overlaps.
    pub fn critical_path(&self) -> Vec<Stretch> {
        let mut path = Vec::new();
        let mut end = self.interval.end;
        let mut next = self.last.filter(|_| self.obstacle.is_none());
        while let Some(id) = next {
            let Event { after, site, .. } = self[id];
            let start = after.map_or(self.interval.start, |after| self[after].time).clamp(self.interval.start, end);
            if start < end {
                path.push(Stretch { site, interval: Interval::new(start, end) });
            }
            end = start;
            next = after;
        }
        path.reverse();
        path
    }
}
