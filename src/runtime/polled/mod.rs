//! Times work on the job's streams without a kernel: an event without the timing flag goes before it and after it, and
//! a thread of ours queries the oldest ones. Such events don't hold up a GPU that has one hardware queue.
//!
//! A stream reached an event after the event was recorded and after the last query that found it pending, and before
//! the first query that didn't. A late query only widens that bracket.

mod lane;
mod pace;
mod poller;

pub use poller::Poller;

use crate::device::Device;
use crate::gpu::Event;
use crate::runtime::Runtime;
use crate::{Result, os};
use cclscope_capture::HostNanos;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

/// A driver lets the host run ahead by about a thousand launches on a stream, so only a stuck poller comes to this.
const MOST_EVENTS: usize = 1 << 15;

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
struct Marker {
    event: Event,
    meaning: Meaning,
    stream: usize,
    /// The thread that recorded it.
    thread: usize,
    /// The stream had not reached it by then.
    not_before: HostNanos,
}

/// A device's events. They are used again and never destroyed.
#[derive(Default)]
pub struct Events {
    pool: Mutex<Pool>,
    has_failed: AtomicBool,
}

#[derive(Default)]
struct Pool {
    made: usize,
    spare: Vec<Event>,
    /// Recorded, and not yet taken over by the poller.
    fresh: Vec<Marker>,
}

impl Events {
    fn any_pending(&self) -> bool {
        let pool = os::lock(&self.pool);
        pool.made > pool.spare.len()
    }

    fn fail(&self, runtime: &Runtime, device: &Device, cause: &str) {
        self.has_failed.store(true, Ordering::Relaxed);
        let ordinal = device.meta.ordinal;
        runtime.warn("polling", format!("operations on GPU {ordinal} have no more times outside the windows: {cause}"));
    }

    /// None if there are too many already. What has a begin always gets its end.
    fn take(&self, device: &Device, meaning: Meaning) -> Result<Option<Event>> {
        let mut pool = os::lock(&self.pool);
        if let Some(event) = pool.spare.pop() {
            return Ok(Some(event));
        }
        if pool.made >= MOST_EVENTS && !matches!(meaning, Meaning::End(_)) {
            return Ok(None);
        }
        drop(pool);
        let event = device.gpu.create_event()?;
        os::lock(&self.pool).made += 1;
        Ok(Some(event))
    }

    /// Returns false if there is no event to spare.
    fn record(&self, device: &Device, stream: usize, meaning: Meaning) -> Result<bool> {
        let Some(event) = self.take(device, meaning)? else { return Ok(false) };
        let not_before = os::now();
        let recorded = device.gpu.record_event(event, stream);
        let mut pool = os::lock(&self.pool);
        match recorded {
            Ok(()) => pool.fresh.push(Marker { event, meaning, stream, thread: os::thread_key(), not_before }),
            Err(_) => pool.spare.push(event),
        }
        recorded.map(|()| true)
    }
}

pub fn is_possible(runtime: &Runtime, device: &Device, stream: usize) -> bool {
    runtime.settings.timing.polling.is_on()
        && !device.events.has_failed.load(Ordering::Relaxed)
        && device.gpu.can_poll(stream)
}

/// Puts an event on a stream that is not being captured. Returns whether it did.
pub fn mark(runtime: &Runtime, device: &Device, stream: usize, meaning: Meaning) -> bool {
    match device.events.record(device, stream, meaning) {
        Ok(true) => {
            runtime.poller.rouse();
            return true;
        }
        Ok(false) => {
            runtime.warn("events", format!("{MOST_EVENTS} events are pending, so some operations are not timed"))
        }
        // The job may have given a bad stream, which says nothing about its others.
        Err(cause) => {
            runtime.warn("event", format!("an operation on GPU {} is not timed: {cause}", device.meta.ordinal))
        }
    }
    false
}
