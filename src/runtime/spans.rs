//! Users' spans on the host, and on the streams that their threads give work to.

use crate::gpu::Current;
use crate::runtime::{self, Runtime};
use crate::stamps::{Stamp, Stamps};
use crate::{Result, host_queue, os};
use cclscope_capture::{Backend, HostEvent, abi};
use std::cell::{Cell, RefCell};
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
    static STAMPS: RefCell<Vec<(usize, Stamp)>> = const { RefCell::new(Vec::new()) };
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

/// A stamp on the stream that the span's own work goes to waits for nothing that the job's next work wouldn't. So unlike
/// one around a collective, it is launched even where the GPU has one queue.
pub fn begin_on_stream(runtime: &Runtime, backend: Backend, stream: usize) -> Result<()> {
    let is_wanted = runtime.settings.timing.has_stamps() && runtime.settings.events.has(abi::CCLSCOPE_EVENTS_USER);
    if !is_wanted || is_skipped() || !runtime.control.is_window_open() || !runtime.may_call_driver() {
        return Ok(());
    }
    let device = (!Current::is_undecided(backend)).then(|| runtime.stock_device(backend, None));
    let Some(device) = device.flatten() else { return Ok(()) };
    if device.gpu.is_capturing(stream) {
        return Ok(());
    }
    if !device.has_spans.swap(true, Ordering::Relaxed) {
        Stamps::prepare(runtime, &device);
        runtime.start_using(&device);
    }
    runtime.control.saw_call();
    let Some(stamp) = Stamp::new(runtime, &device, stream, false) else { return Ok(()) };
    host_queue::record(runtime, HostEvent::OnStream { tag: stamp.tag, stream: stream as u64 });
    let _ =
        STAMPS.try_with(|stamps| stamps.borrow_mut().extend(stamp.begin(runtime).map(|stamp| (DEPTH.get(), stamp))));
    Ok(())
}

pub extern "C" fn end_on_stream() {
    runtime::notify(|runtime| {
        let innermost = STAMPS.try_with(|stamps| stamps.borrow_mut().pop_if(|(depth, _)| *depth >= DEPTH.get()));
        match innermost {
            Ok(Some((_, stamp))) if runtime.may_call_driver() && !stamp.is_capturing() => stamp.end(runtime),
            Ok(Some((_, stamp))) => stamp.abandon(runtime),
            _ => {}
        }
    });
}
