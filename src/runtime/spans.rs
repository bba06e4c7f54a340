//! Users' spans and steps, on the host, and on the streams that their threads give work to.

use crate::device::Device;
use crate::gpu::Current;
use crate::polled::{self, Meaning};
use crate::runtime::{self, Runtime};
use crate::timer::{Occasion, Timer};
use crate::{Result, host_queue, os};
use cclscope_capture::{Backend, HostEvent, HostNanos, Meta, abi};
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

/// How PyTorch calls the threads that run a backward pass for the main one.
const HELPER_NAME: &str = "pt_autograd";

/// The names of the main thread's outermost open spans, and how many spans it has open.
static MAIN_SPANS: [AtomicU32; 8] = [const { AtomicU32::new(0) }; 8];
static MAIN_DEPTH: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Unknown,
    Main,
    Helper,
    Other,
}

thread_local! {
    /// A bit for each open span of the thread's, innermost lowest: set if the recording was paused when it began.
    static SKIPPED: Cell<u128> = const { Cell::new(0) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static PART: Cell<Part> = const { Cell::new(Part::Unknown) };
    /// Each with the depth of its span.
    static TIMERS: RefCell<Vec<(usize, Timer)>> = const { RefCell::new(Vec::new()) };
    /// The key of what the communicators that it calls are for, or 0.
    pub static ROLE: Cell<u32> = const { Cell::new(0) };
}

fn part() -> Part {
    if PART.get() == Part::Unknown {
        let other = if os::thread_name().starts_with(HELPER_NAME) { Part::Helper } else { Part::Other };
        PART.set(if os::thread_id() == std::process::id() { Part::Main } else { other });
    }
    PART.get()
}

/// Returns whether the event was left out for a pause. `paused` overrides what the runtime says of that.
fn record(event: HostEvent, paused: Option<bool>) -> bool {
    runtime::with(|runtime| {
        let paused = paused.unwrap_or(!runtime.control.is_on());
        if !paused && runtime.settings.events.has(abi::CCLSCOPE_EVENTS_USER) {
            host_queue::record(runtime, event);
        }
        Ok(paused)
    })
}

fn is_skipped() -> bool {
    SKIPPED.get() & 1 != 0
}

pub extern "C" fn begin(name: u32) {
    SKIPPED.set(SKIPPED.get() << 1 | u128::from(record(HostEvent::SpanBegin { name }, None)));
    let depth = DEPTH.replace(DEPTH.get() + 1);
    if part() == Part::Main {
        MAIN_SPANS.get(depth).into_iter().for_each(|slot| slot.store(name, Ordering::Relaxed));
        MAIN_DEPTH.store(depth + 1, Ordering::Release);
    }
}

pub extern "C" fn end(bytes: u64) {
    record(HostEvent::SpanEnd { bytes }, Some(is_skipped()));
    SKIPPED.set(SKIPPED.get() >> 1);
    DEPTH.set(DEPTH.get().saturating_sub(1));
    if PART.get() == Part::Main {
        MAIN_DEPTH.store(DEPTH.get(), Ordering::Release);
    }
}

pub extern "C" fn mark(name: u32) {
    record(HostEvent::Mark { name }, None);
}

pub fn tags(tags: String) {
    record(HostEvent::Tags(tags), Some(is_skipped()));
}

/// Before a call of a library is recorded.
#[inline]
pub fn note_scope(runtime: &Runtime) {
    let depth = MAIN_DEPTH.load(Ordering::Acquire);
    if depth > 0 && part() == Part::Helper {
        let names = MAIN_SPANS.iter().take(depth).map(|name| name.load(Ordering::Relaxed));
        host_queue::record(runtime, HostEvent::Within(names.collect()));
    }
}

/// The calling thread's device, ready to time work on the stream. None if there is none, or the stream is being captured.
fn device_for(runtime: &Runtime, backend: Backend, stream: usize) -> Result<Option<Arc<Device>>> {
    if !runtime.may_call_driver() || Current::is_undecided(backend) {
        return Ok(None);
    }
    let Some(device) = runtime.stock_device(backend, None) else { return Ok(None) };
    if device.gpu.is_capturing(stream) {
        return Ok(None);
    }
    if !device.has_spans.swap(true, Ordering::Relaxed) {
        runtime.prepare_timers(&device)?;
        runtime.start_using(&device);
    }
    Ok(Some(device))
}

pub fn begin_on_stream(runtime: &Runtime, backend: Backend, stream: usize) -> Result<()> {
    if is_skipped() || !runtime.settings.events.has(abi::CCLSCOPE_EVENTS_USER) {
        return Ok(());
    }
    let Some(device) = device_for(runtime, backend, stream)? else { return Ok(()) };
    runtime.control.saw_span(&runtime.settings.timetable);
    let occasion = if runtime.control.is_window_open() { Occasion::InWindow } else { Occasion::BetweenWindows };
    let Some((mut timer, tag)) = Timer::new(runtime, &device, stream, occasion).map(Timer::with_one_tag) else {
        return Ok(());
    };
    host_queue::record(runtime, HostEvent::OnStream { tag, stream: stream as u64 });
    timer.begin(runtime);
    let _ = TIMERS.try_with(|timers| timers.borrow_mut().push((DEPTH.get(), timer)));
    Ok(())
}

pub extern "C" fn end_on_stream() {
    runtime::notify(|runtime| {
        let innermost = TIMERS.try_with(|timers| timers.borrow_mut().pop_if(|(depth, _)| *depth >= DEPTH.get()));
        // After a fork the thread still has its parent's timers, whose driver must not be called.
        if let Ok(Some((_, timer))) = innermost
            && timer.belongs_to(runtime)
        {
            timer.end_later(runtime);
        }
    });
}

/// Returns the time of the step's mark, unless the recording is paused.
pub fn step(runtime: &Runtime, number: u64) -> Option<HostNanos> {
    runtime.control.saw_step(&runtime.settings.timetable);
    let time = runtime.control.is_on().then(os::now)?;
    runtime.describe(Meta::Step { number, time });
    Some(time)
}

pub fn step_on_stream(runtime: &Runtime, number: u64, backend: Backend, stream: usize) -> Result<()> {
    if let Some(marked) = step(runtime, number)
        && let Some(device) = device_for(runtime, backend, stream)?
        && polled::is_possible(runtime, &device, stream)
    {
        polled::mark(runtime, &device, stream, Meaning::Step(marked));
    }
    Ok(())
}
