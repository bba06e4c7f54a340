//! The pending events that one thread has put on one stream, which the stream reaches in order.

use crate::Result;
use crate::record::device::events::Marker;
use crate::record::gpu::Event;
use cclscope_capture::HostNanos;
use std::collections::VecDeque;

pub struct Backlog {
    pub stream: usize,
    thread: usize,
    pub pending: VecDeque<Marker>,
    /// The latest time at which the stream had not reached the oldest of them.
    not_before: HostNanos,
}

impl Backlog {
    pub fn new(first: Marker) -> Backlog {
        Backlog { stream: first.stream, thread: first.thread, pending: [first].into(), not_before: first.not_before }
    }

    pub fn is_for(&self, marker: &Marker) -> bool {
        self.stream == marker.stream && self.thread == marker.thread
    }

    /// How many events the stream has reached. The queries grow with the logarithm of that, and not with the backlog.
    pub fn count_reached(&self, mut is_reached: impl FnMut(Event) -> Result<bool>) -> Result<usize> {
        // All below `reached` are reached, and a query has found that at `limit` pending, unless it is past the end.
        let mut reached = 0;
        let mut limit = self.pending.len();
        let mut stride = 1;
        while reached < limit {
            let is_bounded = limit < self.pending.len();
            let next = if is_bounded { reached.midpoint(limit) } else { (reached + stride).min(limit) - 1 };
            if is_reached(self.pending[next].event)? {
                reached = next + 1;
                stride *= 2;
            } else {
                limit = next;
            }
        }
        Ok(reached)
    }

    /// Takes out the `count` events that were found reached by queries which began at `asked`.
    pub fn take_reached(&mut self, count: usize, asked: HostNanos) -> impl Iterator<Item = Marker> {
        let earlier = self.not_before;
        if count < self.pending.len() {
            self.not_before = asked;
        }
        self.pending.drain(..count).map(move |marker| Marker { not_before: marker.not_before.max(earlier), ..marker })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::device::events::Meaning;

    /// Event `n` was recorded at time `n`.
    fn backlog(events: usize) -> Backlog {
        let marker = |index| Marker {
            event: Event(index),
            meaning: Meaning::Begin(0),
            stream: 0,
            thread: 0,
            not_before: HostNanos(index as i64),
        };
        let mut backlog = Backlog::new(marker(0));
        backlog.pending.extend((1..events).map(marker));
        backlog
    }

    #[test]
    fn the_count_is_exact_and_takes_few_queries() {
        for events in 1..70 {
            for reached in 0..=events {
                let mut queries = 0;
                let count = backlog(events).count_reached(|event| {
                    queries += 1;
                    Ok(event.0 < reached)
                });
                assert_eq!(count, Ok(reached));
                assert!(queries <= 2 * (reached + 1).ilog2() + 1, "{queries} queries for {reached} of {events}");
            }
        }
    }

    #[test]
    fn an_event_is_reached_after_it_was_recorded_and_after_it_was_last_found_pending() {
        let mut backlog = backlog(4);
        let mut take = |count, asked| {
            backlog.take_reached(count, HostNanos(asked)).map(|marker| marker.not_before.0).collect::<Vec<_>>()
        };
        assert_eq!(take(2, 10), [0, 1]);
        assert!(take(0, 20).is_empty());
        assert_eq!(take(2, 30), [20, 20]);
    }
}
