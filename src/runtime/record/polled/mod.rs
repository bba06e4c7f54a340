//! Times work on the job's streams without a kernel: an event without the timing flag goes before it and after it, and
//! a thread of ours queries the oldest ones. Such events don't hold up a GPU that has one hardware queue.
//!
//! A stream reached an event after the event was recorded and after the last query that found it pending, and before
//! the first query that didn't. A late query only widens that bracket. The thread is apart from the drain, because a
//! query may block on the driver's lock.

mod backlog;
mod pace;
mod watch;

use super::device::Device;
use super::device::events::{MOST_EVENTS, Meaning};
use super::devices::Devices;
use super::gpu::HipGuard;
use crate::Result;
use crate::base::errand::Errand;
use crate::base::{Base, os};
use cclscope_capture::polled::Edges;
use pace::Pace;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};
use watch::DeviceWatch;

/// After so long with no event the thread sleeps until it is roused. Until then it keeps looking, because rousing it
/// is a system call on the job's thread.
const IDLE_BEFORE_PARKING: Duration = Duration::from_secs(1);
/// How long a thread of the job waits for the poller, which may be stuck in the driver.
const PATIENCE: Duration = Duration::from_millis(200);

pub struct Poller {
    pub hip: HipGuard,
    look: Errand,
    has_thread: AtomicBool,
    is_parked: AtomicBool,
    /// The streams that the job is about to destroy.
    doomed: Mutex<Vec<usize>>,
    to_drain: Sender<Edges>,
}

pub fn is_possible(base: &Base, device: &Device, stream: usize) -> bool {
    base.settings.timing.polling.is_on() && !device.events.has_failed() && device.gpu.can_poll(stream)
}

fn any_pending(devices: &Devices) -> bool {
    devices.all().iter().any(|device| device.events.any_pending())
}

impl Poller {
    pub fn new(to_drain: Sender<Edges>) -> Poller {
        Poller {
            hip: HipGuard::default(),
            look: Errand::default(),
            has_thread: AtomicBool::new(false),
            is_parked: AtomicBool::new(false),
            doomed: Mutex::default(),
            to_drain,
        }
    }

    /// Starts the thread, unless it runs already.
    pub fn start(&'static self, base: &'static Base, devices: &'static Devices) -> Result<()> {
        if self.has_thread.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let spawned = base.spawn("cclscope-poll", move || self.run(base, devices));
        self.has_thread.store(spawned.is_ok(), Ordering::Relaxed);
        spawned
    }

    /// Puts an event on a stream that is not being captured. Returns whether it did.
    pub fn mark(&self, base: &Base, device: &Device, stream: usize, meaning: Meaning) -> bool {
        match device.events.record(&*device.gpu, stream, meaning) {
            Ok(true) => {
                if self.is_parked.load(Ordering::Relaxed) {
                    self.look.wake();
                }
                return true;
            }
            Ok(false) => {
                base.warn("events", format!("{MOST_EVENTS} events are pending, so some operations are not timed"))
            }
            // The job may have given a bad stream, which says nothing about its others.
            Err(cause) => {
                base.warn("event", format!("an operation on GPU {} is not timed: {cause}", device.meta.ordinal))
            }
        }
        false
    }

    /// Waits until what the GPUs have done by now was seen. It is safe in a signal handler.
    pub fn catch_up(&self) {
        if self.has_thread.load(Ordering::Relaxed) {
            self.look.ask(Instant::now() + PATIENCE);
        }
    }

    /// The device's last user is leaving, and its events are about to be reached if they ever are.
    pub fn wait_for_events(&self, device: &Device) {
        let deadline = Instant::now() + PATIENCE;
        while device.events.any_pending() && Instant::now() < deadline {
            self.look.ask(deadline);
        }
    }

    /// The device has no more users, so the job may reset it. Returns once the poller has let go of its events.
    pub fn release(&self, device: &Device) {
        if device.events.any_pending() {
            self.catch_up();
        }
    }

    /// Returns once the poller has had its last look at the stream's events.
    pub fn forget_stream(&self, devices: &Devices, stream: usize) {
        if any_pending(devices) {
            os::lock(&self.doomed).push(stream);
            self.catch_up();
        }
    }

    fn run(&self, base: &Base, devices: &Devices) {
        self.look.take_on();
        let mut watches: Vec<DeviceWatch> = Vec::new();
        let mut pace = Pace::new(base.settings.timing.polling);
        let mut last_busy = Instant::now();
        while base.may_call_driver() {
            let ticket = self.look.waiting();
            let doomed = std::mem::take(&mut *os::lock(&self.doomed));
            watches.extend(devices.after(watches.len()).into_iter().map(DeviceWatch::new));
            for watch in &mut watches {
                if watch.look(base, &self.hip, &doomed) {
                    watch.report(base, &self.to_drain);
                    last_busy = Instant::now();
                }
            }
            if let Some(ticket) = ticket {
                self.look.answer(ticket);
            }
            if last_busy.elapsed() < IDLE_BEFORE_PARKING {
                std::thread::park_timeout(pace.next());
            } else {
                self.park(devices);
            }
        }
        self.look.give_up();
    }

    /// The pool's lock orders this against a new event: either it is seen here, or its thread sees the flag.
    fn park(&self, devices: &Devices) {
        self.is_parked.store(true, Ordering::Relaxed);
        if !any_pending(devices) {
            std::thread::park();
        }
        self.is_parked.store(false, Ordering::Relaxed);
    }
}
