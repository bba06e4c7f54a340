//! The process's one runtime, which starts on first use. No failure or panic gets past the functions that lend it.

use super::plugin::Plugin;
use super::watchlist::{RuntimeParts, Watchlist};
use crate::Result;
use crate::base::{Base, environment, memory, os};
use crate::record::{Recording, exit};
use std::ffi::OsString;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

/// About what the runtime allocates to start.
const START_BYTES: usize = 1 << 20;

/// Null before the first use, and again in a forked child, which has none of our threads and starts afresh.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(std::ptr::null_mut());

pub struct Runtime {
    pub recording: Recording,
    pub plugin: Plugin,
    pub watchlist: Watchlist,
}

impl Runtime {
    #[inline(always)]
    pub fn base(&self) -> &Base {
        &self.recording.base
    }

    pub fn parts(&'static self) -> RuntimeParts {
        RuntimeParts { recording: &self.recording, plugin: &self.plugin }
    }
}

/// Runs `body` unless the recording has stopped. A failure or a panic stops it, and the caller gets a zeroed result.
pub fn with<T: Default>(body: impl FnOnce(&'static Runtime) -> Result<T>) -> T {
    match existing().or_else(start_if_possible) {
        Some(runtime) if runtime.base().is_recording() => runtime.base().guard(|| body(runtime)).unwrap_or_default(),
        _ => T::default(),
    }
}

/// As `with`, for what can't fail.
#[inline(always)]
pub fn with_base<T: Default>(body: impl FnOnce(&Base) -> T) -> T {
    with(|runtime| Ok(body(runtime.base())))
}

/// As `with`, for what must be seen through even if the recording has stopped. It never starts a recording.
#[inline(always)]
pub fn if_started<T: Default>(body: impl FnOnce(&'static Runtime) -> Result<T>) -> T {
    existing().and_then(|runtime| runtime.base().guard(|| body(runtime))).unwrap_or_default()
}

/// As `if_started`, for what can't fail.
#[inline(always)]
pub fn notify(body: impl FnOnce(&'static Runtime)) {
    if_started(|runtime| {
        body(runtime);
        Ok(())
    });
}

#[inline(always)]
pub fn existing() -> Option<&'static Runtime> {
    // SAFETY: only leaked runtimes are stored.
    unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
}

/// Puts all that has happened into the file. It is safe in a signal handler, and in a child of `vfork`, which sees its
/// parent's runtime.
pub extern "C" fn flush() {
    if let Some(runtime) = existing().filter(|runtime| runtime.base().pid == std::process::id()) {
        exit::flush(&runtime.recording);
    }
}

#[cold]
fn start_if_possible() -> Option<&'static Runtime> {
    let folder = environment::capture_folder()?;
    if !memory::has_run_out() && memory::has_room(START_BYTES) {
        return catch_unwind(|| start(folder)).ok()?;
    }
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    if !HAS_TOLD.swap(true, Ordering::Relaxed) {
        os::tell_user("not recording: the process has run out of memory");
    }
    None
}

fn start(folder: OsString) -> Option<&'static Runtime> {
    // The job may change its working folder.
    let folder = std::path::absolute(&folder).unwrap_or_else(|_| folder.into());
    let (recording, startup) = Recording::new(folder, register_exit_handler);
    let runtime: &'static Runtime =
        Box::leak(Box::new(Runtime { recording, plugin: Plugin::new(), watchlist: Watchlist::default() }));
    // SAFETY: the handler is a plain function in a library that is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
    let this = std::ptr::from_ref(runtime).cast_mut();
    if RUNTIME.compare_exchange(std::ptr::null_mut(), this, Ordering::AcqRel, Ordering::Acquire).is_err() {
        return existing();
    }
    register_exit_handler();
    if runtime.base().guard(|| runtime.recording.start(startup)).is_none() {
        runtime.base().flush.give_up();
    }
    Some(runtime)
}

extern "C" fn in_forked_child() {
    RUNTIME.store(std::ptr::null_mut(), Ordering::Release);
}

/// Handlers run newest first. So this is called again after a driver was loaded, to run before that driver's.
fn register_exit_handler() {
    // SAFETY: the handler is a plain function in a library that is never unloaded.
    unsafe { libc::atexit(at_exit) };
}

extern "C" fn at_exit() {
    notify(|runtime| exit::finish(&runtime.recording));
}
