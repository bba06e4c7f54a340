//! The real runtime's drain, on rings that this process fills as a kernel would.

use anyhow::{Context, Result};
use cclscope_capture::abi;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const BLOCKS: u32 = 16;
/// For each ring at a time: half of what it holds.
const BURST: u64 = 1 << 15;

/// The time that one of the runtime's threads has run.
fn seconds_of(name: &str) -> Option<f64> {
    let mut threads = std::fs::read_dir("/proc/self/task").ok()?.flatten().map(|entry| entry.path());
    let thread =
        threads.find(|thread| std::fs::read_to_string(thread.join("comm")).is_ok_and(|own| own.trim() == name))?;
    Some(std::fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()? / 1e9)
}

/// `CCLSCOPE_DIR` is set. Prints the records, and the seconds of the drain and of the writer.
pub fn fill(runtime: &Path, rounds: u64) -> Result<()> {
    // SAFETY: the library keeps to abi.h, and so do these writes. It stays loaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(runtime)?));
        let api = library.get::<extern "C" fn(u32) -> &'static abi::cclscope_api>("cclscope_get_api")?(
            abi::CCLSCOPE_ABI_VERSION,
        );
        let (mut recorder, mut now) = (abi::cclscope_recorder::default(), std::mem::zeroed());
        api.recorder.context("the runtime has no recorder")?(
            abi::CCLSCOPE_BACKEND_HOST,
            std::ptr::null_mut(),
            BLOCKS,
            &mut recorder,
        );
        for round in 0..rounds {
            libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now);
            for ring in std::slice::from_raw_parts_mut(recorder.rings, BLOCKS as usize) {
                let mut time = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
                for index in 0..BURST {
                    time += 32 * crate::inputs::noise(round, index, 30) as u64;
                    let (code, payload) = if index % 2 == 0 {
                        (abi::CCLSCOPE_CODE_SPAN_BEGIN, 0x9e37_79b9)
                    } else {
                        (abi::CCLSCOPE_CODE_SPAN_END, 1 << 19)
                    };
                    let (slot, lap) = (
                        &*((ring.base | u64::from(ring.cursor & ring.mask)) as *const [AtomicU64; 2]),
                        u64::from(ring.cursor & !ring.mask) << 32,
                    );
                    slot[0].store(lap | time & ((1 << abi::CCLSCOPE_TIME_BITS) - 1), Ordering::Release);
                    slot[1].store(lap | u64::from(code) << 32 | payload, Ordering::Release);
                    ring.cursor = ring.cursor.wrapping_add(abi::CCLSCOPE_RECORD_BYTES);
                }
            }
            std::thread::sleep(Duration::from_millis(40));
        }
    }
    let [drain, writer] = ["cclscope-drain", "cclscope-write"].map(|name| seconds_of(name).unwrap_or(f64::NAN));
    println!("{} {drain} {writer}", rounds * BURST * u64::from(BLOCKS));
    Ok(())
}
