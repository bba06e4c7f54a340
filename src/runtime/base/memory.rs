//! What happens when the process has run out of memory.
//!
//! Rust aborts when an allocation fails, and a job may well survive a shortage that it has caused itself. So what the
//! C library refuses us comes from a reserve, which lasts until the recording has stopped.
//! build/thread_exit.c deals with the one allocation that the C library makes for us itself.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// Its pages are not touched until they are needed. Half is kept for the job's threads, which can't be put to sleep.
const RESERVE_BYTES: usize = 8 << 20;

struct Reserve(UnsafeCell<[u8; RESERVE_BYTES]>);

// SAFETY: `USED` gives each byte to one caller.
unsafe impl Sync for Reserve {}

static RESERVE: Reserve = Reserve(UnsafeCell::new([0; RESERVE_BYTES]));
static USED: AtomicUsize = AtomicUsize::new(0);
static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub fn has_run_out() -> bool {
    HAS_RUN_OUT.load(Ordering::Relaxed)
}

/// Whether the C library has so many bytes to give. If not, the memory has run out.
pub fn has_room(bytes: usize) -> bool {
    // SAFETY: the block is freed at once. `black_box` keeps the compiler from removing the pair.
    let block = std::hint::black_box(unsafe { libc::malloc(bytes) });
    unsafe { libc::free(block) };
    HAS_RUN_OUT.fetch_or(block.is_null(), Ordering::Relaxed);
    !block.is_null()
}

/// The calling thread is one of the runtime's own.
pub fn claim_thread() {
    IS_OURS.set(true);
}

/// The bytes are zero, since none is ever used again.
#[cold]
fn from_reserve(layout: Layout) -> *mut u8 {
    HAS_RUN_OUT.store(true, Ordering::Relaxed);
    let is_ours = IS_OURS.get();
    let limit = if is_ours { RESERVE_BYTES / 2 } else { RESERVE_BYTES };
    let claim = |used: usize| used.checked_add(layout.size() + layout.align()).filter(|&end| end <= limit);
    match USED.try_update(Ordering::Relaxed, Ordering::Relaxed, claim) {
        Ok(used) => {
            let start = RESERVE.0.get().cast::<u8>().wrapping_add(used);
            start.wrapping_add(start.align_offset(layout.align()))
        }
        // The job needs none of our threads, and would not survive the abort.
        Err(_) if is_ours => loop {
            std::thread::sleep(std::time::Duration::from_secs(3600));
        },
        Err(_) => std::ptr::null_mut(),
    }
}

fn is_in_reserve(block: *mut u8) -> bool {
    (block as usize).wrapping_sub(RESERVE.0.get() as usize) < RESERVE_BYTES
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: a block is the system allocator's, or a part of the reserve that nobody else gets and that is never freed.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { from_reserve(layout) } else { block }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let block = unsafe { System.alloc_zeroed(layout) };
        if block.is_null() { from_reserve(layout) } else { block }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !is_in_reserve(block) {
            unsafe { System.dealloc(block, layout) }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe {
            let mut moved =
                if is_in_reserve(block) { std::ptr::null_mut() } else { System.realloc(block, layout, size) };
            if moved.is_null() {
                moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(block, layout.size().min(size));
                    self.dealloc(block, layout);
                }
            }
            moved
        }
    }
}
