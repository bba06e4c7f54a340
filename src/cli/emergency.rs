//! Ends the command with a message and exit status 1 where it would otherwise abort: when memory runs out, and when a
//! mapped input shrinks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};

const OUT_OF_MEMORY: &str = "cclscope: error: the input doesn't fit into memory. Raise the limit on memory (see `ulimit -v` \
                             and `ulimit -d`), or name fewer files\n";
const INPUT_SHRANK: &str =
    "cclscope: error: an input file was cut short or became unreadable while it was being read\n";
/// What the standard library and rayon panic with when there is no memory for a thread's stack.
const THREAD_FAILURES: [&str; 4] = [
    "failed to spawn thread",
    "ThreadPoolBuildError",
    "alternative stack",
    "The global thread pool has not been initialized",
];

/// The system's allocator, but for what happens when it fails.
pub struct Allocator;

// SAFETY: each call is passed on as it is, and its result is returned unless the process ends.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        or_exit(unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        or_exit(unsafe { System.realloc(memory, layout, size) })
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        unsafe { System.dealloc(memory, layout) }
    }
}

#[inline]
fn or_exit(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        exit_with(OUT_OF_MEMORY);
    }
    memory
}

/// It allocates nothing, and may be called in a signal handler. Unfinished outputs have no name yet, and the scratch
/// folder has a process that removes it.
#[cold]
fn exit_with(message: &str) -> ! {
    static IS_EXITING: AtomicBool = AtomicBool::new(false);
    // SAFETY: these calls are safe in a signal handler, and the message outlives them.
    unsafe {
        while IS_EXITING.swap(true, Ordering::Relaxed) {
            libc::pause();
        }
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::_exit(1)
    }
}

extern "C" fn on_bus_error(_signal: libc::c_int) {
    exit_with(INPUT_SHRANK)
}

/// Only for commands that read inputs: `cclscope run` leaves its signals as the job is to inherit them.
pub fn prepare() {
    // SAFETY: the handler only writes a message and ends the process.
    unsafe { libc::signal(libc::SIGBUS, on_bus_error as extern "C" fn(libc::c_int) as libc::sighandler_t) };
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let message = panic.payload_as_str().unwrap_or_default();
        if THREAD_FAILURES.iter().any(|words| message.contains(words)) {
            exit_with(OUT_OF_MEMORY);
        }
        usual_hook(panic);
    }));
}
