//! A device's events for polling. They are used again and never destroyed.

use crate::Result;
use crate::base::os;
use crate::record::gpu::{Event, Gpu};
use cclscope_capture::HostNanos;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

/// A driver lets the host run ahead by about a thousand launches on a stream, so only a stuck poller comes to this.
pub const MOST_EVENTS: usize = 1 << 15;

/// What it means that a stream has reached an event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    /// With the tag of a launch or a span.
    Begin(u32),
    End(u32),
    /// With the time at which the host marked the step.
    Step(HostNanos),
}

/// An event on a stream.
#[derive(Clone, Copy, Debug)]
pub struct Marker {
    pub event: Event,
    pub meaning: Meaning,
    pub stream: usize,
    /// The thread that recorded it.
    pub thread: usize,
    /// The stream had not reached it by then.
    pub not_before: HostNanos,
}

#[derive(Default)]
pub struct EventPool {
    state: Mutex<PoolState>,
    has_failed: AtomicBool,
}

#[derive(Default)]
struct PoolState {
    made: usize,
    spare: Vec<Event>,
    /// Recorded, and not yet taken over by the poller.
    fresh: Vec<Marker>,
}

impl EventPool {
    pub fn any_pending(&self) -> bool {
        let state = os::lock(&self.state);
        state.made > state.spare.len()
    }

    /// Whether a query has failed, after which the device is no longer polled.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    pub fn fail(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }

    /// None if there are too many already. What has a begin always gets its end.
    fn take(&self, gpu: &dyn Gpu, meaning: Meaning) -> Result<Option<Event>> {
        let mut state = os::lock(&self.state);
        if let Some(event) = state.spare.pop() {
            return Ok(Some(event));
        }
        if state.made >= MOST_EVENTS && !matches!(meaning, Meaning::End(_)) {
            return Ok(None);
        }
        drop(state);
        let event = gpu.create_event()?;
        os::lock(&self.state).made += 1;
        Ok(Some(event))
    }

    /// Puts an event on the stream. Returns false if there is none to spare.
    pub fn record(&self, gpu: &dyn Gpu, stream: usize, meaning: Meaning) -> Result<bool> {
        let Some(event) = self.take(gpu, meaning)? else { return Ok(false) };
        let not_before = os::now();
        let recorded = gpu.record_event(event, stream);
        let mut state = os::lock(&self.state);
        match recorded {
            Ok(()) => state.fresh.push(Marker { event, meaning, stream, thread: os::thread_key(), not_before }),
            Err(_) => state.spare.push(event),
        }
        recorded.map(|()| true)
    }

    /// Passes on the markers that were recorded since the last call, in order.
    pub fn take_fresh(&self, mut pass_on: impl FnMut(Marker)) {
        for marker in os::lock(&self.state).fresh.drain(..) {
            pass_on(marker);
        }
    }

    /// The poller is done with these events.
    pub fn give_back(&self, events: impl Iterator<Item = Event>) {
        os::lock(&self.state).spare.extend(events);
    }
}
