//! The time and the memory of a command.

use anyhow::{Result, ensure};
use std::fmt;
use std::io::{Read, Seek};
use std::process::Command;
use std::time::{Duration, Instant};

const MEGABYTES_PER_KIB: f64 = 1024e-6;

pub struct Measured {
    pub seconds: f64,
    /// Of all its threads, in the kernel too.
    pub cpu_seconds: f64,
    /// The most that it had resident.
    pub megabytes: f64,
    /// The same without its mapped files, sampled every 10 ms.
    pub own_megabytes: f64,
    pub printed: String,
}

/// How often a command is run: `least` times, and then up to `most` times while the runs have taken under `seconds`.
#[derive(Clone, Copy)]
pub struct Repeats {
    pub least: u32,
    pub most: u32,
    pub seconds: f64,
}

impl Repeats {
    pub const ONCE: Repeats = Repeats { least: 1, most: 1, seconds: 0.0 };
    pub const USUAL: Repeats = Repeats { least: 2, most: 5, seconds: 5.0 };
}

/// The quickest run, with the least CPU time of any run. `prepare` comes before each run, and is not timed.
pub fn best(command: &mut Command, repeats: Repeats, mut prepare: impl FnMut() -> Result<()>) -> Result<Measured> {
    prepare()?;
    let mut best = once(command)?;
    let mut spent = best.seconds;
    for done in 1..repeats.most {
        if done >= repeats.least && spent >= repeats.seconds {
            break;
        }
        prepare()?;
        let run = once(command)?;
        spent += run.seconds;
        let cpu_seconds = best.cpu_seconds.min(run.cpu_seconds);
        if run.seconds < best.seconds {
            best = run;
        }
        best.cpu_seconds = cpu_seconds;
    }
    Ok(best)
}

fn once(command: &mut Command) -> Result<Measured> {
    let mut output = tempfile::tempfile()?;
    command.stdout(output.try_clone()?).stderr(output.try_clone()?);
    // A child's peak memory starts at its parent's. This write resets ours, which making an input has raised.
    let _ = std::fs::write("/proc/self/clear_refs", "5");
    let started = Instant::now();
    let pid = command.spawn()?.id();
    let watcher = std::thread::spawn(move || peak_anonymous_kib(pid));
    let mut status = 0;
    // SAFETY: the process is our child, and zeroes are a valid `rusage`.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::wait4(pid as i32, &mut status, 0, &mut usage);
        usage
    };
    let seconds = started.elapsed().as_secs_f64();
    let mut printed = String::new();
    output.rewind()?;
    output.read_to_string(&mut printed)?;
    ensure!(status == 0, "{command:?} failed:\n{printed}");
    Ok(Measured {
        seconds,
        cpu_seconds: seconds_in(usage.ru_utime) + seconds_in(usage.ru_stime),
        megabytes: usage.ru_maxrss as f64 * MEGABYTES_PER_KIB,
        own_megabytes: watcher.join().unwrap_or(0) as f64 * MEGABYTES_PER_KIB,
        printed,
    })
}

fn seconds_in(time: libc::timeval) -> f64 {
    time.tv_sec as f64 + time.tv_usec as f64 / 1e6
}

/// Returns when the process has ended.
fn peak_anonymous_kib(pid: u32) -> u64 {
    let mut peak = 0;
    while let Some(kib) = anonymous_kib(pid) {
        peak = peak.max(kib);
        std::thread::sleep(Duration::from_millis(10));
    }
    peak
}

fn anonymous_kib(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    value.trim().strip_suffix(" kB")?.parse().ok()
}

impl fmt::Display for Measured {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{:.3} s ({:.3} s of CPU), {:.0} MB ({:.0} MB without mapped files)",
            self.seconds, self.cpu_seconds, self.megabytes, self.own_megabytes
        )
    }
}
