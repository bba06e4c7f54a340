//! The time and the memory of a command.

use anyhow::{Result, ensure};
use std::io::{Read, Seek};
use std::process::Command;
use std::time::{Duration, Instant};

#[derive(Clone)]
pub struct Measured {
    pub seconds: f64,
    /// The most that it had resident, and the same without its mapped files.
    pub megabytes: f64,
    pub own_megabytes: f64,
    pub printed: String,
}

fn once(command: &mut Command) -> Result<Measured> {
    let (mut output, mut printed, started) = (tempfile::tempfile()?, String::new(), Instant::now());
    let pid = command.stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?.id();
    let anonymous = move || {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok())
    };
    let watcher = std::thread::spawn(move || {
        std::iter::from_fn(anonymous).inspect(|_| std::thread::sleep(Duration::from_millis(10))).max()
    });
    // SAFETY: it is our child, and both results have room.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed());
        libc::wait4(pid as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    let seconds = started.elapsed().as_secs_f64();
    output.rewind().and_then(|()| output.read_to_string(&mut printed))?;
    ensure!(status == 0, "{command:?} failed:\n{printed}");
    let own = watcher.join().ok().flatten().unwrap_or(0);
    Ok(Measured { seconds, megabytes: usage.ru_maxrss as f64 * 1024e-6, own_megabytes: own as f64 * 1024e-6, printed })
}

/// The best of two to five runs, as many as fit into five seconds. `before` is not timed.
pub fn best(command: &mut Command, mut before: impl FnMut()) -> Result<Measured> {
    let mut runs: Vec<Measured> = Vec::new();
    while runs.len() < 2 || runs.len() < 5 && runs.iter().map(|run| run.seconds).sum::<f64>() < 5.0 {
        before();
        runs.push(once(command)?);
    }
    runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(runs.swap_remove(0))
}

impl std::fmt::Display for Measured {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "{:.2} s, {:.0} MB ({:.0} MB without mapped files)",
            self.seconds, self.megabytes, self.own_megabytes
        )
    }
}
