//! Stands between the job and the public functions of NCCL or RCCL.
//!
//! `exports` and `dlsym` bring a call here, and `real` finds the function that it was meant for. No lock is held while
//! that runs. A library with probes says more itself, so its calls only pass through.

mod comms;
mod dlsym;
mod exports;
mod launch;
mod real;

pub use comms::Watchlist;

use crate::runtime::{self, Runtime};
use crate::{host_queue, identity, os};
use cclscope_capture::abi;
use cclscope_capture::stock::{Function, StockEvent};
use comms::Creation;
use launch::Request;
use real::Library;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

/// `ncclResult_t`.
type Status = i32;
const SUCCESS: Status = 0;
const INVALID_USAGE: Status = 5;
/// A non-blocking communicator's work goes on in another thread.
const IN_PROGRESS: Status = 7;

/// What the job has asked of the library. A communicator is its address.
enum Entry {
    Operation(Request),
    Create(Function, Creation),
    Close(Function, usize),
    GroupStart,
    /// False for one that only pretends to launch.
    GroupEnd(bool),
    Poll(usize, *const Status),
}

thread_local! {
    /// The library that this thread is in. Its calls of its own public functions come to us too.
    static INSIDE: Cell<Option<&'static Library>> = const { Cell::new(None) };
    static GROUP_DEPTH: Cell<u32> = const { Cell::new(0) };
}

static HAS_SEEN_CREATION: AtomicBool = AtomicBool::new(false);

/// Whether the job's calls come through here. If not, the profiler plugin is alone.
pub fn is_in_use() -> bool {
    HAS_SEEN_CREATION.load(Ordering::Relaxed)
}

/// Puts back what the thread was inside of before.
struct Leave(Option<&'static Library>);

impl Drop for Leave {
    fn drop(&mut self) {
        INSIDE.set(self.0);
    }
}

fn dispatch(library: &'static Library, entry: Entry, real: impl FnOnce() -> Status) -> Status {
    let outer = Leave(INSIDE.replace(Some(library)));
    if outer.0.is_some() {
        return real();
    }
    let depth = GROUP_DEPTH.get();
    match entry {
        Entry::Operation(request) => launch::operation(library, &request, depth > 0, real),
        Entry::Create(function, creation) => {
            crate::preload::join_plugins(library.description());
            if identity::variable("CCLSCOPE_DIR").is_none() {
                static ONCE: std::sync::Once = std::sync::Once::new();
                ONCE.call_once(|| {
                    os::tell_user("not recording: the library is preloaded, but CCLSCOPE_DIR is not set")
                });
            }
            HAS_SEEN_CREATION.store(true, Ordering::Relaxed);
            let status = timed(function, runtime::with(|runtime| Ok(Some(runtime))), real);
            runtime::with(|runtime| creation.returned(runtime, library, status, depth > 0));
            status
        }
        Entry::Close(function, comm) => {
            // Before the call, after which another communicator may have the address.
            let watched =
                runtime::if_started(|runtime| Ok(runtime.watchlist.forget(runtime, comm).map(|comm| (runtime, comm))));
            let status = timed(function, watched.as_ref().map(|(runtime, _)| *runtime), real);
            watched.into_iter().for_each(|(_, comm)| runtime::notify(|runtime| comm.close(runtime)));
            status
        }
        Entry::GroupStart => {
            let status = real();
            GROUP_DEPTH.set(depth + u32::from(status == SUCCESS));
            status
        }
        Entry::GroupEnd(launches) => {
            GROUP_DEPTH.set(depth.saturating_sub(1));
            if depth != 1 {
                return real();
            }
            let status = launch::group_end(launches, real);
            runtime::if_started(|runtime| comms::group_ended(runtime, status));
            status
        }
        Entry::Poll(comm, state) => {
            let status = real();
            // SAFETY: the library has just written to it.
            if let Some(&state) = unsafe { state.as_ref() }.filter(|&&state| status == SUCCESS && state != IN_PROGRESS)
            {
                runtime::if_started(|runtime| runtime.watchlist.polled(runtime, library, comm, state == SUCCESS));
            }
            status
        }
    }
}

/// Runs `real` in a span of the thread's, if there is a runtime that wants one.
fn timed(function: Function, runtime: Option<&Runtime>, real: impl FnOnce() -> Status) -> Status {
    let wanted = runtime
        .is_some_and(|runtime| runtime.control.is_on() && runtime.settings.events.has(abi::CCLSCOPE_EVENTS_CALL));
    let record = |event| {
        if wanted && runtime.is_some_and(Runtime::is_recording) {
            runtime::notify(|runtime| host_queue::record_stock(runtime, event));
        }
    };
    record(StockEvent::FunctionBegin(function));
    let status = real();
    record(StockEvent::FunctionEnd);
    status
}
