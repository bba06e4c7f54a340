//! Writes the capture's end when the process leaves: through its exit handlers, or through `_exit`, as the children of
//! Python's `multiprocessing` do.

use crate::runtime::{self, Runtime};
use crate::{clock, library};
use cclscope_capture::Meta;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// How long the job waits for a stalled file system, once, and for a clock sample that is inside the driver.
const FILE_PATIENCE: Duration = Duration::from_secs(2);
const DRIVER_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Exit {
    /// The driver is being taken down.
    has_begun: AtomicBool,
    has_timed_out: AtomicBool,
}

impl Exit {
    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::SeqCst)
    }
}

/// Handlers run newest first. So this is called again after a driver was loaded, to run before that driver's.
pub fn register() {
    // SAFETY: the handler is a plain function in a library that is never unloaded.
    unsafe { libc::atexit(at_exit) };
}

/// Recording goes on, for the handlers that run after ours.
extern "C" fn at_exit() {
    runtime::notify(|runtime| {
        if !runtime.exit.has_begun() {
            leave_drivers(runtime);
            runtime.describe(Meta::Exit);
        }
        write_out(runtime);
    });
}

fn leave_drivers(runtime: &Runtime) {
    runtime.catch_up_with_gpus();
    runtime.exit.has_begun.store(true, Ordering::SeqCst);
    // The poller ends without another query.
    runtime.catch_up_with_gpus();
    let deadline = Instant::now() + DRIVER_PATIENCE;
    for device in runtime.devices() {
        while device.sampler.try_lock().is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(100));
        }
        // It picks up an answer that has come, and launches nothing.
        clock::sample(runtime, &device, false);
    }
}

/// It takes no lock and allocates nothing.
fn write_out(runtime: &Runtime) {
    const TIMED_OUT: &str = "cclscope: the capture's file system doesn't answer, so the capture lacks its end\n";
    if !runtime.exit.has_timed_out.load(Ordering::Relaxed) && !runtime.flush.ask(Instant::now() + FILE_PATIENCE) {
        runtime.exit.has_timed_out.store(true, Ordering::Relaxed);
        // SAFETY: the pointer and the length are those of the text.
        unsafe { libc::write(libc::STDERR_FILENO, TIMED_OUT.as_ptr().cast(), TIMED_OUT.len()) };
    }
}

/// It is safe in a signal handler, and in a child of `vfork`, which sees its parent's runtime.
pub extern "C" fn flush() {
    if let Some(runtime) = runtime::existing().filter(|runtime| runtime.pid == std::process::id()) {
        runtime.catch_up_with_gpus();
        write_out(runtime);
    }
}

/// The `_exit` that the job would have called without us. It is looked up early, since `dlsym` takes a lock.
static NEXT_EXIT: AtomicUsize = AtomicUsize::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = find_next_exit;

extern "C" fn find_next_exit() {
    NEXT_EXIT.store(library::look_up(libc::RTLD_NEXT as usize, c"_exit").unwrap_or(0), Ordering::Relaxed);
    library::clear_error();
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn _exit(status: i32) -> ! {
    flush();
    // SAFETY: the address is that of an `_exit`, or null. The system call is all that the C library's makes.
    unsafe {
        if let Some(next) =
            std::mem::transmute::<usize, Option<extern "C" fn(i32) -> !>>(NEXT_EXIT.load(Ordering::Relaxed))
        {
            next(status)
        }
        loop {
            libc::syscall(libc::SYS_exit_group, status);
        }
    }
}
