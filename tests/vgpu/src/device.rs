//! The devices: how many, what they claim to be, and their clocks.

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

pub const VERSION: i32 = 12090;
pub const NAME: &str = "cclscope virtual GPU";
/// What each device claims to have. Nothing enforces it.
pub const MEMORY: usize = 16 << 30;
pub const WARP_SIZE: i32 = 32;
pub const MULTIPROCESSORS: i32 = 108;
pub const CAPABILITY_MAJOR: i32 = 8;
/// The most that a kernel can opt in to.
pub const SHARED_BYTES_PER_BLOCK: i32 = 166_912;
/// Device `n` sits on this PCI bus plus `n`, where no real device is likely to be.
pub const FIRST_BUS: i32 = 0xe0;

pub static COUNT: LazyLock<i32> = LazyLock::new(|| setting("VGPU_COUNT", 4));
static DRIFT_PPM: LazyLock<i32> = LazyLock::new(|| setting("VGPU_DRIFT_PPM", 20));

thread_local! {
    pub static CURRENT: Cell<i32> = const { Cell::new(0) };
}

/// One bit for each device that has a primary context. A test can see from it that a rank touched another rank's GPU.
static ACTIVE: AtomicU64 = AtomicU64::new(0);

pub fn activate(device: i32) {
    ACTIVE.fetch_or(1u64.unbounded_shl(device as u32), Ordering::Relaxed);
}

pub fn is_active(device: i32) -> bool {
    ACTIVE.load(Ordering::Relaxed).unbounded_shr(device as u32) & 1 != 0
}

pub fn setting(name: &str, default: i32) -> i32 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| lacks!("{name} is not a number")))
}

/// Answers as an A100 would, with every optional feature off. `which` is a `cudaDeviceAttr`.
pub fn attribute(which: i32) -> i32 {
    match which {
        5 => i32::MAX, // The widest grid.
        10 => WARP_SIZE,
        16 => MULTIPROCESSORS,
        75 => CAPABILITY_MAJOR,
        97 => SHARED_BYTES_PER_BLOCK,
        _ => 0,
    }
}

/// `%globaltimer`. Each device has an epoch of its own and drifts, so that a missing clock fit shows.
pub fn timer(device: i32) -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a valid timespec.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    let host = now.tv_sec * 1_000_000_000 + now.tv_nsec;
    (1_700_000_000_000_000_000 + i64::from(device) * 7_000_000_000 + host + host / 1000 * i64::from(*DRIFT_PPM) / 1000)
        as u64
}

/// Copies `text` into a C buffer of `size` bytes.
pub unsafe fn write_text(buffer: *mut c_char, size: i32, text: &str) {
    // SAFETY: the caller's buffer holds `size` bytes, and the format reads `text.len()` bytes at most.
    unsafe { libc::snprintf(buffer, size as usize, c"%.*s".as_ptr(), text.len() as i32, text.as_ptr()) };
}

/// The device at a PCI address such as `0000:e1:00.0`.
pub unsafe fn at_bus(address: *const c_char) -> Option<i32> {
    // SAFETY: the caller passes a C string.
    let address = unsafe { std::ffi::CStr::from_ptr(address) }.to_str().ok()?;
    let device = i32::from_str_radix(address.split(':').nth(1)?, 16).ok()? - FIRST_BUS;
    (0..*COUNT).contains(&device).then_some(device)
}
