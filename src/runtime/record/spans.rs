//! Users' spans and steps, on the host, and on the streams that their threads give work to.

use super::device::Device;
use super::device::events::Meaning;
use super::gpu::Current;
use super::recording::Recording;
use super::timer::{Occasion, Timer};
use super::{polled, scope};
use crate::Result;
use crate::base::{Base, os};
use cclscope_capture::{Backend, HostEvent, HostNanos, Meta, abi};
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering;

struct SpanTimer {
    /// How many spans the thread had open, with this one.
    depth: usize,
    timer: Timer,
}

thread_local! {
    /// A bit for each open span of the thread's, innermost lowest: set if the recording was paused when it began.
    static SKIPPED: Cell<u128> = const { Cell::new(0) };
    static TIMERS: RefCell<Vec<SpanTimer>> = const { RefCell::new(Vec::new()) };
}

fn is_innermost_skipped() -> bool {
    SKIPPED.get() & 1 != 0
}

/// The thread's spans must be followed even when there is no recording, so this is apart from recording the event.
pub fn enter(name: u32, is_skipped: bool) {
    SKIPPED.set(SKIPPED.get() << 1 | u128::from(is_skipped));
    scope::enter_span(name);
}

pub fn leave() {
    SKIPPED.set(SKIPPED.get() >> 1);
    scope::leave_span();
}

/// Records a span's begin or a mark. Returns whether it was skipped because the recording is paused.
#[inline]
pub fn record_unless_paused(base: &Base, event: HostEvent) -> bool {
    let is_paused = !base.control.is_on();
    if !is_paused && base.wants(abi::CCLSCOPE_EVENTS_USER) {
        base.record(event);
    }
    is_paused
}

/// Records the tags or the end of the thread's innermost span, if its begin was recorded.
#[inline]
pub fn record_for_innermost(base: &Base, event: HostEvent) {
    if !is_innermost_skipped() && base.wants(abi::CCLSCOPE_EVENTS_USER) {
        base.record(event);
    }
}

/// The calling thread's device, ready to time work on the stream. None if there is none, or the stream is being captured.
fn device_for(recording: &'static Recording, backend: Backend, stream: usize) -> Result<Option<Arc<Device>>> {
    if !recording.base.may_call_driver() || Current::is_undecided(backend) {
        return Ok(None);
    }
    let Some(device) = recording.devices.optional(&recording.base, backend, None) else { return Ok(None) };
    if device.gpu.is_capturing(stream) {
        return Ok(None);
    }
    if !device.has_spans.swap(true, Ordering::Relaxed) {
        recording.prepare_timers(&device)?;
        recording.start_using(&device);
    }
    Ok(Some(device))
}

/// Times the thread's innermost span on a stream too.
pub fn begin_on_stream(recording: &'static Recording, backend: Backend, stream: usize) -> Result<()> {
    let base = &recording.base;
    if is_innermost_skipped() || !base.wants(abi::CCLSCOPE_EVENTS_USER) {
        return Ok(());
    }
    let Some(device) = device_for(recording, backend, stream)? else { return Ok(()) };
    base.control.saw_span();
    let occasion = Occasion::outside_graphs(base.control.is_window_open());
    let Some(mut timer) = Timer::new(base, &device, stream, occasion) else { return Ok(()) };
    base.record(HostEvent::OnStream { tag: timer.keep_one_tag(), stream: stream as u64 });
    timer.begin(recording);
    let _ = TIMERS.try_with(|timers| timers.borrow_mut().push(SpanTimer { depth: scope::depth(), timer }));
    Ok(())
}

pub fn end_on_stream(recording: &Recording) {
    let innermost = TIMERS.try_with(|timers| timers.borrow_mut().pop_if(|open| open.depth >= scope::depth()));
    // After a fork the thread still has its parent's timers, whose driver must not be called.
    if let Ok(Some(SpanTimer { timer, .. })) = innermost
        && timer.belongs_to(&recording.base)
    {
        timer.end_later(recording);
    }
}

/// Returns the time of the step's mark, unless the recording is paused.
pub fn step(base: &Base, number: u64) -> Option<HostNanos> {
    base.control.saw_step();
    let time = base.control.is_on().then(os::now)?;
    base.describe(Meta::Step { number, time });
    Some(time)
}

pub fn step_on_stream(recording: &'static Recording, number: u64, backend: Backend, stream: usize) -> Result<()> {
    let base = &recording.base;
    if let Some(marked) = step(base, number)
        && let Some(device) = device_for(recording, backend, stream)?
        && polled::is_possible(base, &device, stream)
    {
        recording.poller.mark(base, &device, stream, Meaning::Step(marked));
    }
    Ok(())
}
