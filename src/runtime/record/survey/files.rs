//! The thread that reads sysfs, and the communicators' connections.

use super::pace::Pace;
use super::wiring::{Follower, Memory, Subject};
use crate::base::Base;
use crate::base::errand::Errand;
use cclscope_capture::health::{GpuHealth, Health, PortHealth};
use cclscope_capture::setup::Setup;
use cclscope_capture::{Backend, HostNanos, Meta};
use cclscope_node::Sysfs;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

/// The time between looks at the connections doubles from the first of these to the second. Most are made at once.
const FIRST_LOOK_PERIOD: Duration = Duration::from_millis(50);
const LAST_LOOK_PERIOD: Duration = Duration::from_secs(60);

pub enum Request {
    Watch(Arc<Subject>),
    Describe {
        device: u32,
        backend: Backend,
        bus_id: String,
        cpus: Option<Vec<u32>>,
    },
    /// Adds what sysfs has, and records them.
    Complete(Vec<Sample>),
}

pub struct Sample {
    pub device: u32,
    pub bus_id: String,
    pub time: HostNanos,
    pub health: GpuHealth,
}

pub struct Files<'a> {
    base: &'a Base,
    sysfs: Sysfs,
    followers: Vec<Follower>,
    look_period: Duration,
    next_look: Instant,
    look_pace: Pace,
    /// While it rests, samples go without what sysfs has.
    sysfs_pace: Pace,
}

impl<'a> Files<'a> {
    pub fn new(base: &'a Base, sysfs: Sysfs) -> Files<'a> {
        Files {
            base,
            sysfs,
            followers: Vec::new(),
            look_period: FIRST_LOOK_PERIOD,
            next_look: Instant::now(),
            look_pace: Pace::new(),
            sysfs_pace: Pace::new(),
        }
    }

    /// Whoever sends a request wakes `last_look`.
    pub fn run(mut self, requests: &Receiver<Request>, last_look: &Errand) {
        last_look.take_on();
        while self.base.is_recording() {
            let asked = last_look.waiting();
            for request in requests.try_iter() {
                self.serve(request);
            }
            self.followers.retain(|follower| !follower.subject.is_closed());
            if let Some(ticket) = asked {
                self.look(Subject::wants_last_look);
                last_look.answer(ticket);
            }
            if Instant::now() >= self.next_look {
                self.look(|_| true);
                self.next_look = Instant::now() + self.look_pace.rest().max(self.look_period);
                self.look_period = (2 * self.look_period).min(LAST_LOOK_PERIOD);
            }
            std::thread::park_timeout(self.next_look.saturating_duration_since(Instant::now()));
        }
        last_look.give_up();
    }

    fn serve(&mut self, request: Request) {
        match request {
            Request::Watch(subject) => {
                self.followers.push(Follower::new(subject));
                self.look_period = FIRST_LOOK_PERIOD;
                self.next_look = Instant::now() + self.look_pace.rest();
            }
            Request::Describe { device, backend, bus_id, cpus } => {
                let mut setup = Box::new(Setup {
                    driver: self.sysfs.driver(backend),
                    network_cards: self.sysfs.network_cards(),
                    numa_nodes: cpus.and_then(|cpus| self.sysfs.numa_nodes(&cpus)),
                    ..Setup::default()
                });
                self.sysfs.complete_gpu(&bus_id, &mut setup.gpu);
                self.base.describe(Meta::Setup { device, setup });
            }
            Request::Complete(samples) => self.record(samples),
        }
    }

    fn record(&mut self, mut samples: Vec<Sample>) {
        let mut ports: Vec<PortHealth> = Vec::new();
        if self.sysfs_pace.rest().is_zero() {
            self.sysfs_pace.count(|| {
                ports = self.sysfs.port_health();
                for sample in &mut samples {
                    self.sysfs.complete_health(&sample.bus_id, &mut sample.health);
                }
            });
        }
        for Sample { device, time, health, .. } in samples {
            if health != GpuHealth::default() || !ports.is_empty() {
                self.base.describe(Meta::Health(Box::new(Health { device, time, gpu: health, ports: ports.clone() })));
            }
        }
    }

    fn look(&mut self, is_chosen: fn(&Subject) -> bool) {
        let mut chosen = self.followers.iter_mut().filter(|follower| is_chosen(&follower.subject)).peekable();
        let Some(memory) = chosen.peek().and_then(|_| Memory::open()) else { return };
        for follower in chosen {
            self.look_pace.count(|| follower.look(self.base, &memory));
        }
    }
}
