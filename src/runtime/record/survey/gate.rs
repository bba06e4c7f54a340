//! Keeps `fork` and `exit` away while our thread is inside a vendor's library. A forked child would inherit that
//! library's locks as taken, and `exit` would destroy its objects under the call.

use crate::base::{Base, os};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// A call takes milliseconds. One that takes longer than this is stuck in the driver, and nobody waits for it again.
const PATIENCE: Duration = Duration::from_secs(1);
const CHECK_PERIOD: Duration = Duration::from_micros(100);
const NOBODY: usize = 0;

/// The key of the thread that is inside.
static INSIDE: AtomicUsize = AtomicUsize::new(NOBODY);
static IS_STUCK: AtomicBool = AtomicBool::new(false);
/// Those that have begun and not returned.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Opens the gate when it is dropped, be it by a panic.
struct Visit;

impl Drop for Visit {
    fn drop(&mut self) {
        INSIDE.store(NOBODY, SeqCst);
        IS_STUCK.store(false, SeqCst);
    }
}

/// Runs `body` when no fork is under way. None once the process exits.
pub fn inside<T>(base: &Base, body: impl FnOnce() -> T) -> Option<T> {
    loop {
        INSIDE.store(os::thread_key(), SeqCst);
        let visit = Visit;
        if !base.may_call_driver() {
            return None;
        }
        if FORKS.load(SeqCst) == 0 {
            return Some(body());
        }
        drop(visit);
        std::thread::sleep(10 * CHECK_PERIOD);
    }
}

/// The caller has begun a fork or the exit, so nobody enters anew. It takes no lock and allocates nothing.
pub extern "C" fn wait_until_empty() {
    let deadline = Instant::now() + PATIENCE;
    // The library itself may fork.
    while ![NOBODY, os::thread_key()].contains(&INSIDE.load(SeqCst)) && !IS_STUCK.load(SeqCst) {
        if Instant::now() >= deadline {
            IS_STUCK.store(true, SeqCst);
        }
        std::thread::sleep(CHECK_PERIOD);
    }
}

extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    wait_until_empty();
}

extern "C" fn in_parent() {
    // A fork that was under way when the handlers were registered has not been counted.
    let _ = FORKS.try_update(SeqCst, SeqCst, |forks| forks.checked_sub(1));
}

extern "C" fn in_child() {
    FORKS.store(0, SeqCst);
    drop(Visit);
}

/// Call it before the first `inside`. Forked children inherit it.
pub fn hold_forks() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, SeqCst) {
        // SAFETY: the handlers are plain functions in a library that is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
}
