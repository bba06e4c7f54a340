//! What happens around each of the library's public functions.

use super::admitted::Request;
use super::function_span::in_span;
use super::launch;
use crate::base::{environment, os};
use crate::front::watchlist::{Creation, INVALID_USAGE, Library, SUCCESS, Status, Symbol};
use crate::front::{preload, runtime};
use cclscope_capture::Meta;
use cclscope_capture::stock::Function;
use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// What the job has asked of the library. A communicator is its address.
pub enum Entry {
    Operation(Request),
    Create(Function, Creation),
    Close(Function, usize),
    GroupStart,
    GroupEnd(launch::GroupEnd),
    /// With the place for the communicator's state.
    Poll(usize, *const Status),
}

thread_local! {
    /// The library that this thread is in. Its calls of its own public functions come to us too.
    static INSIDE: Cell<Option<&'static Library>> = const { Cell::new(None) };
    static GROUP_DEPTH: Cell<u32> = const { Cell::new(0) };
}

static HAS_SEEN_CREATION: AtomicBool = AtomicBool::new(false);
/// That of the communicators which the process has begun to make.
static LARGEST_SIZE: AtomicU32 = AtomicU32::new(0);

/// Whether the job's calls come through here. If not, the profiler plugin is alone.
pub fn is_in_use() -> bool {
    HAS_SEEN_CREATION.load(Ordering::Relaxed)
}

/// The library that the thread was in before. It is put back when this is dropped.
struct Outer(Option<&'static Library>);

impl Drop for Outer {
    fn drop(&mut self) {
        INSIDE.set(self.0);
    }
}

/// `call` calls the function at an address with the job's arguments.
pub fn forward(slot: usize, symbol: Symbol, entry: Entry, call: &dyn Fn(usize) -> Status) -> Status {
    let library = if slot == Library::LINKED_SLOT { library_for(&entry) } else { Library::in_slot(slot) };
    let Some(real) = library.function(symbol) else {
        os::tell_user(&format!("the job calls {:?}, which no library that it has loaded has", symbol.name));
        return INVALID_USAGE;
    };
    dispatch(library, entry, || call(real))
}

/// The linker also brings us a library's calls of its own functions, and those must stay in that library.
fn library_for(entry: &Entry) -> &'static Library {
    let own = INSIDE.get().or_else(|| match *entry {
        Entry::Poll(comm, _) if Library::any_opened() => {
            runtime::if_started(|runtime| Ok(runtime.watchlist.library_of(comm)))
        }
        _ => None,
    });
    own.unwrap_or(Library::in_slot(Library::LINKED_SLOT))
}

fn dispatch(library: &'static Library, entry: Entry, real: impl FnOnce() -> Status) -> Status {
    let outer = Outer(INSIDE.replace(Some(library)));
    if outer.0.is_some() {
        return real();
    }
    match entry {
        Entry::Operation(request) => launch::operation(library, &request, GROUP_DEPTH.get() > 0, real),
        Entry::Create(function, creation) => create(library, function, creation, real),
        Entry::Close(function, comm) => close(function, comm, real),
        Entry::GroupStart => start_group(real),
        Entry::GroupEnd(end) => end_group(end, real),
        Entry::Poll(comm, state) => poll(library, comm, state, real),
    }
}

fn create(library: &'static Library, function: Function, creation: Creation, real: impl FnOnce() -> Status) -> Status {
    preload::join_plugins(library.description());
    if environment::variable("CCLSCOPE_DIR").is_none() {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| os::tell_user("not recording: the library is preloaded, but CCLSCOPE_DIR is not set"));
    }
    HAS_SEEN_CREATION.store(true, Ordering::Relaxed);
    let base = runtime::with(|runtime| Ok(Some(runtime.base())));
    // If the call never returns, this is all that tells which ranks it waits for.
    if base.is_some() && LARGEST_SIZE.fetch_max(creation.size, Ordering::Relaxed) < creation.size {
        runtime::notify(|runtime| runtime.base().describe(Meta::Joining { size: creation.size }));
    }
    let status = in_span(function, base, real);
    let in_group = GROUP_DEPTH.get() > 0;
    runtime::with(|runtime| runtime.watchlist.created(runtime.parts(), library, creation, status, in_group));
    status
}

fn close(function: Function, comm: usize, real: impl FnOnce() -> Status) -> Status {
    // It is forgotten before the call, after which another communicator may have the address.
    let Some(watched) = runtime::if_started(|runtime| Ok(runtime.watchlist.forget(runtime.base(), comm))) else {
        return real();
    };
    runtime::notify(|runtime| runtime.recording.survey.unwatch(runtime.base(), watched.comm.meta.handle));
    let status = in_span(function, runtime::existing().map(|runtime| runtime.base()), real);
    runtime::notify(|runtime| watched.close(&runtime.recording));
    status
}

fn start_group(real: impl FnOnce() -> Status) -> Status {
    let status = real();
    if status == SUCCESS {
        GROUP_DEPTH.set(GROUP_DEPTH.get() + 1);
    }
    status
}

fn end_group(end: launch::GroupEnd, real: impl FnOnce() -> Status) -> Status {
    let depth = GROUP_DEPTH.replace(GROUP_DEPTH.get().saturating_sub(1));
    if depth != 1 {
        return real();
    }
    let status = launch::group_end(end, real);
    runtime::if_started(|runtime| runtime.watchlist.group_ended(runtime.parts(), status));
    status
}

fn poll(library: &'static Library, comm: usize, state: *const Status, real: impl FnOnce() -> Status) -> Status {
    let status = real();
    // SAFETY: the library has just written to it.
    if status == SUCCESS && unsafe { state.as_ref() } == Some(&SUCCESS) {
        runtime::if_started(|runtime| runtime.watchlist.found_ready(runtime.parts(), library, comm));
    }
    status
}
