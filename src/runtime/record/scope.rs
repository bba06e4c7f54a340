//! What a framework has said about the calls that a thread makes: the spans that they are in, and their role.

use crate::base::{Base, os};
use cclscope_capture::HostEvent;
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

/// How PyTorch names the threads that run a backward pass for the main thread.
const AUTOGRAD_NAME: &str = "pt_autograd";

/// The names of the main thread's outermost open spans, and how many spans it has open.
static MAIN_SPANS: [AtomicU32; 8] = [const { AtomicU32::new(0) }; 8];
static MAIN_DEPTH: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
enum ThreadKind {
    Main,
    Autograd,
    Other,
}

thread_local! {
    static KIND: Cell<Option<ThreadKind>> = const { Cell::new(None) };
    /// How many spans the thread has open.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// The key of the name of what the communicators that the thread calls are for, or 0.
    pub static ROLE: Cell<u32> = const { Cell::new(0) };
}

#[cold]
fn find_kind() -> ThreadKind {
    let kind = if os::thread_id() == std::process::id() {
        ThreadKind::Main
    } else if os::thread_name().starts_with(AUTOGRAD_NAME) {
        ThreadKind::Autograd
    } else {
        ThreadKind::Other
    };
    KIND.set(Some(kind));
    kind
}

fn kind() -> ThreadKind {
    KIND.get().unwrap_or_else(find_kind)
}

pub fn depth() -> usize {
    DEPTH.get()
}

pub fn enter_span(name: u32) {
    let depth = DEPTH.replace(DEPTH.get() + 1);
    if kind() == ThreadKind::Main {
        if let Some(slot) = MAIN_SPANS.get(depth) {
            slot.store(name, Ordering::Relaxed);
        }
        MAIN_DEPTH.store(depth + 1, Ordering::Release);
    }
}

pub fn leave_span() {
    DEPTH.set(DEPTH.get().saturating_sub(1));
    if KIND.get() == Some(ThreadKind::Main) {
        MAIN_DEPTH.store(DEPTH.get(), Ordering::Release);
    }
}

/// Before a call of a library is recorded: a call of an autograd thread is in the main thread's spans.
#[inline]
pub fn record_borrowed_spans(base: &Base) {
    let depth = MAIN_DEPTH.load(Ordering::Acquire);
    if depth > 0 && kind() == ThreadKind::Autograd {
        let names = MAIN_SPANS.iter().take(depth).map(|name| name.load(Ordering::Relaxed));
        base.record(HostEvent::Within(names.collect()));
    }
}
