//! Writes the capture's end when the process leaves.

use super::clock::{self, Round};
use super::recording::Recording;
use super::survey::gate;
use crate::base::Base;
use cclscope_capture::Meta;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// How long the job waits for a stalled file system, once, and for a clock sample that is inside the driver.
const FILE_PATIENCE: Duration = Duration::from_secs(2);
const DRIVER_PATIENCE: Duration = Duration::from_millis(200);
const CHECK_PERIOD: Duration = Duration::from_micros(100);

/// In an exit handler. Recording goes on afterwards, for the handlers that run after ours.
pub fn finish(recording: &Recording) {
    if !recording.base.is_exiting() {
        recording.survey.unwatch_all(&recording.base);
        leave_drivers(recording);
        recording.base.describe(Meta::Exit);
    }
    write_out(&recording.base);
}

/// Puts all that has happened so far into the file. It is safe in a signal handler.
pub fn flush(recording: &Recording) {
    recording.poller.catch_up();
    write_out(&recording.base);
}

fn leave_drivers(recording: &Recording) {
    recording.poller.catch_up();
    recording.base.begin_exit();
    // The poller ends without another query.
    recording.poller.catch_up();
    gate::wait_until_empty();
    let deadline = Instant::now() + DRIVER_PATIENCE;
    for device in recording.devices.all() {
        while device.sampler.try_lock().is_err() && Instant::now() < deadline {
            std::thread::sleep(CHECK_PERIOD);
        }
        // This picks up an answer that has come, and launches nothing.
        clock::sample(&recording.base, &device, Round::IfDue);
    }
}

/// It takes no lock and allocates nothing.
fn write_out(base: &Base) {
    const TIMED_OUT: &str = "cclscope: the capture's file system doesn't answer, so the capture lacks its end\n";
    // It holds a pid, so that a forked child does wait for its own files.
    static TIMED_OUT_IN: AtomicU32 = AtomicU32::new(0);
    if TIMED_OUT_IN.load(Ordering::Relaxed) != base.pid && !base.flush.ask(Instant::now() + FILE_PATIENCE) {
        TIMED_OUT_IN.store(base.pid, Ordering::Relaxed);
        // SAFETY: the pointer and the length are those of the text.
        unsafe { libc::write(libc::STDERR_FILENO, TIMED_OUT.as_ptr().cast(), TIMED_OUT.len()) };
    }
}
