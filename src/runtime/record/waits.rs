//! The waits between streams, as a framework tells of them. Nothing here calls a driver.
//!
//! They are recorded only in windows, since a job may queue thousands of events in a step. Each record of an event gets
//! a new number, so a wait can never be tied to an older record than the one that the job meant.

use crate::base::Base;
use crate::base::host_queue::CallEvent;
use cclscope_capture::abi;
use cclscope_capture::streams::{GpuEvent, GpuStream, StreamEvent};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

/// A framework makes calls for work on the caller's stream. It may put them on a stream of its own, which it first has
/// wait for the caller's.
#[derive(Clone, Copy)]
struct Handover {
    caller: GpuStream,
    /// The other stream that the latest call was on.
    taken_by: Option<GpuStream>,
}

thread_local! {
    static HANDOVER: Cell<Option<Handover>> = const { Cell::new(None) };
}

fn are_recorded(base: &Base) -> bool {
    base.control.is_window_open() && base.wants(abi::CCLSCOPE_EVENTS_CALL) && base.is_recording()
}

/// The job has recorded an event on the stream. None if the capture is not to have it.
pub fn record_event(base: &Base, stream: GpuStream) -> Option<GpuEvent> {
    // The counter outlives a fork, so that a child never takes its parent's event for one of its own.
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if !are_recorded(base) {
        return None;
    }
    let event = GpuEvent(NEXT.fetch_add(1, Ordering::Relaxed));
    base.record(StreamEvent::Record { event, stream }.into());
    Some(event)
}

pub fn wait_for_event(base: &Base, stream: GpuStream, event: GpuEvent) {
    if are_recorded(base) {
        base.record(StreamEvent::Wait { stream, event }.into());
    }
}

/// Returns whether the thread's calls are followed from now on, until `end_handover`.
pub fn begin_handover(base: &Base, caller: GpuStream) -> bool {
    let is_followed = are_recorded(base);
    HANDOVER.set(is_followed.then_some(Handover { caller, taken_by: None }));
    is_followed
}

/// Returns the event that stands for the end of the calls, if they went on another stream than the caller's.
pub fn end_handover(base: &Base) -> Option<GpuEvent> {
    record_event(base, HANDOVER.take()?.taken_by?)
}

/// Records the begin of a call, with its stream if that is known.
#[inline(always)]
pub fn record_call(base: &Base, event: CallEvent, stream: Option<GpuStream>) {
    if base.control.is_window_open()
        && let Some(stream) = stream
        && let Some(handover) = HANDOVER.get()
    {
        hand_over(base, handover, stream);
    }
    base.record_call(event, stream);
}

#[cold]
fn hand_over(base: &Base, handover: Handover, stream: GpuStream) {
    if stream == handover.caller || Some(stream) == handover.taken_by {
        return;
    }
    if let Some(event) = record_event(base, handover.caller) {
        wait_for_event(base, stream, event);
    }
    HANDOVER.set(Some(Handover { taken_by: Some(stream), ..handover }));
}
