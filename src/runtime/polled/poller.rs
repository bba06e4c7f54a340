//! The poller's thread. It is apart from the drain, because a query may block on the driver's lock.

use super::lane::Lane;
use super::pace::Pace;
use super::{Marker, Meaning};
use crate::device::Device;
use crate::drain::Command;
use crate::errand::Errand;
use crate::gpu::HipGuard;
use crate::runtime::Runtime;
use crate::{Result, os};
use cclscope_capture::polled::{Edge, EdgeKind, Edges};
use cclscope_capture::{Backend, HostNanos, Meta};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// After so long with no event the thread sleeps until it is roused. Until then it keeps looking, because rousing it
/// is a system call on the job's thread.
const IDLE_BEFORE_PARKING: Duration = Duration::from_secs(1);
/// How long a thread of the job waits for the poller, which may be stuck in the driver.
const PATIENCE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Poller {
    look: Errand,
    is_parked: AtomicBool,
    /// The streams that the job is about to destroy.
    doomed: Mutex<Vec<usize>>,
    pub hip: HipGuard,
}

/// What the thread knows of one device.
struct Watch {
    device: Arc<Device>,
    lanes: Vec<Lane>,
    /// The markers that this look is done with, each with the time by which it was reached, if it was.
    settled: Vec<(Marker, Option<HostNanos>)>,
}

fn any_pending(runtime: &Runtime) -> bool {
    runtime.devices().iter().any(|device| device.events.any_pending())
}

impl Poller {
    /// After an event was recorded.
    #[inline]
    pub(super) fn rouse(&self) {
        if self.is_parked.load(Ordering::Relaxed) {
            self.look.wake();
        }
    }

    /// Waits until what the GPUs have done by now was seen. It is safe in a signal handler.
    pub fn catch_up(&self) {
        self.look.ask(Instant::now() + PATIENCE);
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
    pub fn forget_stream(&self, runtime: &Runtime, stream: usize) {
        if any_pending(runtime) {
            os::lock(&self.doomed).push(stream);
            self.catch_up();
        }
    }

    pub fn run(&self, runtime: &Runtime) {
        self.look.take_on();
        let mut watches: Vec<Watch> = Vec::new();
        let mut pace = Pace::new(runtime.settings.timing.polling);
        let mut last_busy = Instant::now();
        while runtime.may_call_driver() {
            let ticket = self.look.waiting();
            let doomed = std::mem::take(&mut *os::lock(&self.doomed));
            watches.extend(runtime.devices_from(watches.len()).into_iter().map(Watch::new));
            for watch in &mut watches {
                if watch.look(runtime, &doomed) {
                    last_busy = Instant::now();
                }
            }
            if let Some(ticket) = ticket {
                self.look.answer(ticket);
            }
            if last_busy.elapsed() < IDLE_BEFORE_PARKING {
                std::thread::park_timeout(pace.next());
            } else {
                self.park(runtime);
            }
        }
        self.look.give_up();
    }

    /// The pool's lock orders this against a new event: either it is seen here, or its thread sees the flag.
    fn park(&self, runtime: &Runtime) {
        self.is_parked.store(true, Ordering::Relaxed);
        if !any_pending(runtime) {
            std::thread::park();
        }
        self.is_parked.store(false, Ordering::Relaxed);
    }
}

impl Watch {
    fn new(device: Arc<Device>) -> Watch {
        Watch { device, lanes: Vec::new(), settled: Vec::new() }
    }

    /// Returns whether any event was pending.
    fn look(&mut self, runtime: &Runtime, doomed: &[usize]) -> bool {
        self.take_fresh();
        if self.lanes.is_empty() {
            return false;
        }
        let device = self.device.clone();
        let is_in_use = device.users.load(Ordering::Relaxed) > 0 && !device.events.has_failed.load(Ordering::Relaxed);
        if !is_in_use {
            self.abandon(|_| true);
        } else if let Err(cause) = device.gpu.with_queries(&mut || self.query(runtime)) {
            device.events.fail(runtime, &device, &cause);
            self.abandon(|_| true);
        }
        self.abandon(|lane| doomed.contains(&lane.stream));
        self.lanes.retain(|lane| !lane.pending.is_empty());
        self.report(runtime);
        true
    }

    fn take_fresh(&mut self) {
        for marker in os::lock(&self.device.events.pool).fresh.drain(..) {
            match self.lanes.iter_mut().find(|lane| lane.stream == marker.stream && lane.thread == marker.thread) {
                Some(lane) => lane.pending.push_back(marker),
                None => self.lanes.push(Lane::new(marker)),
            }
        }
    }

    fn query(&mut self, runtime: &Runtime) -> Result<()> {
        let guard = match self.device.meta.backend {
            Backend::Hip => match runtime.poller.hip.hold() {
                None => return Ok(()),
                held => held,
            },
            _ => None,
        };
        for lane in &mut self.lanes {
            match guard.as_ref().map_or(Ok(true), |streams| streams.may_query(lane.stream)) {
                Ok(true) => {
                    let asked = os::now();
                    let count = lane.count_reached(|event| self.device.gpu.is_reached(event))?;
                    let answered = Some(os::now());
                    self.settled.extend(lane.take_reached(count, asked).map(|marker| (marker, answered)));
                }
                Ok(false) => {}
                Err(_) => self.settled.extend(lane.pending.drain(..).map(|marker| (marker, None))),
            }
        }
        Ok(())
    }

    fn abandon(&mut self, is_chosen: impl Fn(&Lane) -> bool) {
        for lane in self.lanes.iter_mut().filter(|lane| is_chosen(lane)) {
            self.settled.extend(lane.pending.drain(..).map(|marker| (marker, None)));
        }
    }

    /// Hands the settled markers to the drain, and their events back to the job's threads.
    fn report(&mut self, runtime: &Runtime) {
        if self.settled.is_empty() {
            return;
        }
        let mut edges = Vec::with_capacity(self.settled.len());
        for &(Marker { meaning, not_before, .. }, reached) in &self.settled {
            match (meaning, reached) {
                (Meaning::Begin(tag), Some(not_after)) => {
                    edges.push(Edge { tag, kind: EdgeKind::Begin, not_before, not_after })
                }
                (Meaning::End(tag), Some(not_after)) => {
                    edges.push(Edge { tag, kind: EdgeKind::End, not_before, not_after })
                }
                (Meaning::Begin(tag) | Meaning::End(tag), None) => {
                    edges.push(Edge { tag, kind: EdgeKind::Abandoned, not_before, not_after: not_before })
                }
                (Meaning::Step(marked), Some(not_after)) => {
                    runtime.describe(Meta::StepOnStream { marked, not_before, not_after })
                }
                (Meaning::Step(_), None) => {}
            }
        }
        runtime.command(Command::Polled(Edges { device: self.device.meta.id, edges }));
        os::lock(&self.device.events.pool).spare.extend(self.settled.drain(..).map(|(marker, _)| marker.event));
    }
}
