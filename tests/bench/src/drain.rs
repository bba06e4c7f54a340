//! The real runtime's drain, on rings that a child process fills as a kernel would.

use crate::bench::{Bench, built, remove, size};
use crate::noise::below;
use anyhow::{Context, Result, ensure};
use cclscope_capture::abi;
use serde_json::{Value, json};
use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const BLOCKS: u32 = 16;
/// So many records go into each ring at a time, which is half of what it holds.
const BURST: u64 = 1 << 15;

fn bursts(bench: &Bench) -> u64 {
    bench.shrunk(64).into()
}

pub fn run(bench: &Bench) -> Result<()> {
    let capture = bench.scratch("drain");
    remove(&capture)?;
    let mut job = Command::new(std::env::current_exe()?);
    let output =
        job.arg("fill").arg(format!("--shrink={}", bench.options.shrink)).env("CCLSCOPE_DIR", &capture).output()?;
    let seconds: Value =
        serde_json::from_slice(&output.stdout).with_context(|| format!("the job failed: {output:?}"))?;
    let drain = seconds["drain"].as_f64().unwrap_or(f64::NAN);
    let writer = seconds["writer"].as_f64().unwrap_or(f64::NAN);

    let records = bursts(bench) * BURST * u64::from(BLOCKS);
    bench.report(&capture)?;
    let report = bench.last_report()?;
    let spans = &report["spans"][0]["count"];
    let lost = &report["lost_events"];
    ensure!(*spans == records / 2 || *lost != 0, "{records} records made {spans} spans");
    let millions = records as f64 / 1e6;
    println!(
        "The drain, {records} records, {lost} lost: {:.0} million a second of its thread's time, {:.0} with the writer's, {:.1} bytes each",
        millions / drain,
        millions / (drain + writer),
        size(&capture)? / records as f64
    );
    Ok(())
}

/// The job, for which `CCLSCOPE_DIR` is set. It prints how long the drain and the writer have run.
pub fn fill(bench: &Bench) -> Result<()> {
    let rings = open_rings()?;
    for burst in 0..bursts(bench) {
        let now = monotonic_nanos();
        for ring in rings.iter_mut() {
            write_burst(ring, burst, now);
        }
        std::thread::sleep(Duration::from_millis(40));
    }
    println!("{}", json!({"drain": thread_seconds("cclscope-drain"), "writer": thread_seconds("cclscope-write")}));
    Ok(())
}

fn open_rings() -> Result<&'static mut [abi::cclscope_ring]> {
    // SAFETY: the library keeps to abi.h, and stays loaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(built("libcclscope.so")?)?));
        let get_api = library.get::<extern "C" fn(u32) -> &'static abi::cclscope_api>("cclscope_get_api")?;
        let get_recorder = get_api(abi::CCLSCOPE_ABI_VERSION).recorder.context("the runtime has no recorder")?;
        let mut recorder = abi::cclscope_recorder::default();
        get_recorder(abi::CCLSCOPE_BACKEND_HOST, std::ptr::null_mut(), BLOCKS, &mut recorder);
        ensure!(!recorder.rings.is_null(), "the runtime is not recording");
        Ok(std::slice::from_raw_parts_mut(recorder.rings, BLOCKS as usize))
    }
}

fn write_burst(ring: &mut abi::cclscope_ring, burst: u64, mut time: u64) {
    const NAME: u32 = 0x9e37_79b9;
    const BYTES: u32 = 1 << 19;
    for span in 0..BURST / 2 {
        time += 32 * below(30, &[burst, 2 * span]);
        write_record(ring, time, abi::CCLSCOPE_CODE_SPAN_BEGIN, NAME);
        time += 32 * below(30, &[burst, 2 * span + 1]);
        write_record(ring, time, abi::CCLSCOPE_CODE_SPAN_END, BYTES);
    }
}

fn write_record(ring: &mut abi::cclscope_ring, time: u64, code: u32, payload: u32) {
    // SAFETY: as abi.h says, the base and the masked cursor give a slot of the ring.
    let slot = unsafe { &*((ring.base | u64::from(ring.cursor & ring.mask)) as *const [AtomicU64; 2]) };
    let lap = u64::from(ring.cursor & !ring.mask) << 32;
    slot[0].store(lap | time & ((1 << abi::CCLSCOPE_TIME_BITS) - 1), Ordering::Release);
    slot[1].store(lap | u64::from(code) << 32 | u64::from(payload), Ordering::Release);
    ring.cursor = ring.cursor.wrapping_add(abi::CCLSCOPE_RECORD_BYTES);
}

fn monotonic_nanos() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` has room for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// How long this process's thread of that name has run.
fn thread_seconds(name: &str) -> Option<f64> {
    let mut threads = fs::read_dir("/proc/self/task").ok()?.flatten().map(|entry| entry.path());
    let thread = threads.find(|thread| fs::read_to_string(thread.join("comm")).is_ok_and(|own| own.trim() == name))?;
    let statistics = fs::read_to_string(thread.join("schedstat")).ok()?;
    let nanos: f64 = statistics.split(' ').next()?.parse().ok()?;
    Some(nanos / 1e9)
}
