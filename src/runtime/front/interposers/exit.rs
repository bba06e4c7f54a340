//! Stands in for `_exit`, through which the children of Python's `multiprocessing` leave without exit handlers.

use crate::base::library;
use crate::front::runtime;
use std::sync::atomic::{AtomicUsize, Ordering};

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
    runtime::flush();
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
