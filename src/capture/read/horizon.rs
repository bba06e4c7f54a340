//! Leaves out the old part of a stream while it is read.

use super::file::Chunk;
use crate::{HostNanos, Meta};
use std::collections::{BTreeMap, VecDeque};

/// So many clock samples from before the horizon are kept to fit the clocks, and as many steps.
const MOST_OLD_ENTRIES: usize = 64;

/// The time from which each stream is needed. Of what is older, a reader keeps the definitions, the latest clock samples
/// and steps, and the chunks that say when the process last had events and was last alive.
pub struct Horizon {
    pub by_stream: BTreeMap<u64, HostNanos>,
    otherwise: HostNanos,
}

impl Horizon {
    pub const END_OF_TIME: HostNanos = HostNanos(i64::MAX);
    pub const EVERYTHING: Horizon = Horizon { by_stream: BTreeMap::new(), otherwise: HostNanos(i64::MIN) };
    pub const ONLY_LATEST: Horizon = Horizon { by_stream: BTreeMap::new(), otherwise: Horizon::END_OF_TIME };

    pub(super) fn of_stream(&self, stream: u64) -> HostNanos {
        self.by_stream.get(&stream).copied().unwrap_or(self.otherwise)
    }
}

/// What is kept from before a stream's horizon.
#[derive(Default)]
pub(super) struct Past {
    last_chunk: Option<Chunk>,
    last_with_events: Option<Chunk>,
    chunks_seen: usize,
    samples: VecDeque<Meta>,
    health: VecDeque<Meta>,
    steps: VecDeque<Meta>,
    steps_on_stream: VecDeque<Meta>,
}

impl Past {
    pub fn add_chunk(&mut self, chunk: Chunk) {
        self.chunks_seen += 1;
        if chunk.header.events > 0 {
            self.last_with_events = Some(chunk);
            self.last_chunk = None;
        } else {
            self.last_chunk = Some(chunk);
        }
    }

    /// Gives the entry back unless it is about a time before the horizon.
    pub fn take_if_old(&mut self, meta: Meta, horizon: HostNanos) -> Option<Meta> {
        let latest = match meta {
            Meta::Clock(sample) if sample.after < horizon => &mut self.samples,
            Meta::Health(ref health) if health.time < horizon => &mut self.health,
            Meta::Step { time, .. } if time < horizon => &mut self.steps,
            Meta::StepOnStream { marked, .. } if marked < horizon => &mut self.steps_on_stream,
            _ => return Some(meta),
        };
        if latest.len() == MOST_OLD_ENTRIES {
            latest.pop_front();
        }
        latest.push_back(meta);
        None
    }

    pub fn has_dropped_chunks(&self) -> bool {
        self.chunks_seen > self.chunks().count()
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.last_with_events.iter().chain(&self.last_chunk)
    }

    pub fn into_meta(self) -> impl Iterator<Item = Meta> {
        self.samples.into_iter().chain(self.health).chain(self.steps).chain(self.steps_on_stream)
    }
}
