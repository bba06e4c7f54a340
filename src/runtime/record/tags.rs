//! A tag is the number by which records and polled events name their work, launch or span.

use std::sync::atomic::{AtomicU32, Ordering};

/// The tags of what goes into a graph have this bit, so that they are never used again.
pub const GRAPH_TAG: u32 = 1 << 31;

pub fn is_in_graph(tag: u32) -> bool {
    tag & GRAPH_TAG != 0
}

/// For stamps and polled events outside graphs.
pub fn next_timer_tag() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed) % GRAPH_TAG
}

/// For stamps in graphs.
pub fn next_graph_timer_tag() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed) | GRAPH_TAG
}

/// Gives out the tags of one communicator's works.
#[derive(Default)]
pub struct WorkTags {
    next: u32,
    next_in_graph: u32,
}

impl WorkTags {
    pub fn take(&mut self, in_graph: bool) -> u32 {
        let next = if in_graph { &mut self.next_in_graph } else { &mut self.next };
        let number = *next;
        *next = (number + 1) % GRAPH_TAG;
        if in_graph { number | GRAPH_TAG } else { number }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_tags_wrap_without_meeting_those_of_graphs() {
        let mut tags = WorkTags { next: GRAPH_TAG - 1, next_in_graph: 0 };
        assert_eq!([false, true, false].map(|in_graph| tags.take(in_graph)), [GRAPH_TAG - 1, GRAPH_TAG, 0]);
    }
}
