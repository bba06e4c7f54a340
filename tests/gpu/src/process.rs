//! Runs a command until a deadline, and leaves none of its processes behind to hold the GPU.

use anyhow::{Context, Result, bail};
use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A process that is stuck in the driver may never die.
const KILL_PATIENCE: Duration = Duration::from_secs(3);
/// How much of a failed command's errors is shown. A traceback ends with its cause.
const SHOWN_LINES: usize = 20;

/// Launchers start their workers in sessions of their own. After this call, orphaned ones become our children.
pub fn adopt_orphans() {
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
}

fn parent_of(pid: libc::pid_t) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

fn children() -> Vec<libc::pid_t> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| parent_of(pid) == Some(std::process::id())).collect()
}

/// The children of each killed child become ours, and are killed in the next round.
fn kill_descendants() {
    let deadline = Instant::now() + KILL_PATIENCE;
    loop {
        let children = children();
        if children.is_empty() || Instant::now() > deadline {
            return;
        }
        for pid in children {
            // SAFETY: the process is our child, so its id can't have been reused, and the status may be null.
            unsafe {
                libc::kill(pid, libc::SIGKILL);
                libc::waitpid(pid, std::ptr::null_mut(), libc::WNOHANG);
            }
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn text_of(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn last_lines(text: &str) -> String {
    let lines: Vec<&str> = text.lines().collect();
    lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n")
}

/// Returns what the command printed.
pub fn run(command: &mut Command, deadline: Instant) -> Result<String> {
    // A pipe would stay open for as long as any descendant lives.
    let stdout = tempfile::tempfile()?;
    let stderr = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let mut child = command.spawn().with_context(|| format!("can't run {shown}"))?;
    let mut status = child.try_wait()?;
    while status.is_none() && Instant::now() < deadline {
        std::thread::sleep(POLL_INTERVAL);
        status = child.try_wait()?;
    }
    kill_descendants();
    match status {
        Some(status) if status.success() => text_of(stdout),
        Some(status) => bail!("{shown}: {status}\n{}", last_lines(&text_of(stderr)?)),
        None => bail!("{shown} was killed at the step's time limit\n{}", last_lines(&text_of(stderr)?)),
    }
}
