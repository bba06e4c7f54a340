//! Records what a process runs on, how its communicators are connected, and how its hardware fares.
//!
//! Two threads do that, from the first communicator on a GPU. `vendors` calls the vendors' libraries, which need the
//! job's file descriptors. `files` reads sysfs and the library's memory, with descriptors of its own.

mod files;
pub mod gate;
mod layouts;
mod pace;
mod vendors;
mod wiring;

use super::comm::Comm;
use super::descriptor::DescriptorTable;
use crate::base::errand::Errand;
use crate::base::{Base, environment, os};
use cclscope_capture::setup::{Gpu, Setup};
use cclscope_capture::{Meta, known_settings};
use cclscope_node::{ROOT_VARIABLE, Sysfs};
use files::{Files, Request};
use layouts::Layout;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use vendors::NewGpu;
use wiring::Subject;

/// How long the job waits for the last look at its communicators, once. That look takes about a millisecond.
const LAST_LOOK_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Survey {
    state: Mutex<State>,
    /// Asks `files` for a look at the communicators that are about to go.
    last_look: Errand,
    has_timed_out: AtomicBool,
}

#[derive(Default)]
struct State {
    threads: Option<Threads>,
    /// The devices that have their set-up in the capture.
    described: FxHashSet<u32>,
    /// By the communicators' handles.
    subjects: FxHashMap<u32, Arc<Subject>>,
}

struct Threads {
    files: Sender<Request>,
    vendors: Sender<NewGpu>,
}

/// The calling thread's.
fn allowed_cpus() -> Option<Vec<u32>> {
    // SAFETY: the set is plain bits, and has the size that is passed.
    unsafe {
        let mut set = std::mem::zeroed();
        let is_known = libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut set) == 0;
        is_known.then(|| (0..libc::CPU_SETSIZE as u32).filter(|&cpu| libc::CPU_ISSET(cpu as usize, &set)).collect())
    }
}

/// What takes no driver and no file. By now the library has put the settings of its files into the environment.
fn setup_at_hand(comm: &Comm, cpus: Option<&[u32]>) -> Setup {
    let setting = |name: &str| Some((name.to_owned(), known_settings::kept_value(&environment::variable(name)?)));
    let device = &comm.device.meta;
    Setup {
        library: Some(comm.meta.library.clone()).filter(|name| !name.is_empty()),
        settings: known_settings::names().filter_map(setting).collect(),
        has_all_settings: true,
        gpu: Gpu { model: Some(device.name.clone()), bus_id: cclscope_node::bus_id(&device.pci), ..Gpu::default() },
        cpus: cpus.map(cclscope_node::cpu_list),
        ..Setup::default()
    }
}

impl Survey {
    fn start(&'static self, base: &'static Base) -> Option<Threads> {
        let (files, requests) = channel();
        let (vendors, gpus) = channel();
        let sysfs = Sysfs::new(environment::variable(ROOT_VARIABLE));
        let to_files = files.clone();
        gate::hold_forks();
        let read_files = move || {
            DescriptorTable::leave_the_jobs();
            Files::new(base, sysfs).run(&requests, &self.last_look);
        };
        let started = base.spawn("cclscope-survey", read_files).and_then(|()| {
            base.spawn("cclscope-health", move || vendors::run(base, &gpus, &to_files, &self.last_look))
        });
        match started {
            Ok(()) => Some(Threads { files, vendors }),
            Err(cause) => {
                base.warn("survey", format!("the set-up and the hardware's health are not recorded: {cause}"));
                None
            }
        }
    }

    /// A communicator has been opened. The first on each GPU brings the set-up, unless it is a hooked library's: the
    /// set-up names the library that NCCL's settings are for.
    pub fn describe(&'static self, base: &'static Base, comm: &Comm) {
        let settings = &base.settings;
        if comm.meta.hooked || !comm.device.has_driver() || !(settings.setup || settings.health_every.is_some()) {
            return;
        }
        let mut state = os::lock(&self.state);
        let device = comm.device.meta.id;
        if !state.described.insert(device) {
            return;
        }
        // NCCL narrows a thread's CPUs while it makes a communicator, and only the interposers come after that.
        let cpus = allowed_cpus().filter(|_| comm.meta.interposed);
        if settings.setup {
            base.describe(Meta::Setup { device, setup: Box::new(setup_at_hand(comm, cpus.as_deref())) });
        }
        if state.threads.is_none() {
            state.threads = self.start(base);
        }
        if let Some(threads) = &state.threads {
            let _ = threads.vendors.send(NewGpu { device: comm.device.clone(), cpus });
        }
    }

    /// Follows the connections of NCCL's communicator at this address, until `unwatch`.
    pub fn watch(&self, base: &Base, comm: &Comm, address: usize, version: i32) {
        let Some(layout) = Layout::of_release(version).filter(|_| base.settings.setup && comm.meta.size > 1) else {
            return;
        };
        let mut state = os::lock(&self.state);
        let Some(threads) = &state.threads else { return };
        let subject = Arc::new(Subject::new(&comm.meta, address, layout));
        let _ = threads.files.send(Request::Watch(subject.clone()));
        state.subjects.insert(comm.meta.handle, subject);
        self.last_look.wake();
    }

    /// The job is about to destroy the communicator.
    pub fn unwatch(&self, base: &Base, handle: u32) {
        let subject = os::lock(&self.state).subjects.remove(&handle);
        self.take_last_look(base, subject.as_slice());
    }

    /// The process has come to its exit handlers.
    pub fn unwatch_all(&self, base: &Base) {
        // The exit may come from a signal handler, on the thread that has the lock.
        let Ok(mut state) = self.state.try_lock() else { return };
        let subjects = Vec::from_iter(state.subjects.drain().map(|(_, subject)| subject));
        drop(state);
        self.take_last_look(base, &subjects);
    }

    /// NCCL connects at the first call that needs it, which may have been a moment ago.
    fn take_last_look(&self, base: &Base, subjects: &[Arc<Subject>]) {
        let mut is_wanted = false;
        for subject in subjects {
            is_wanted |= subject.ask_for_last_look();
        }
        if is_wanted && base.is_recording() && !self.has_timed_out.load(Ordering::Relaxed) {
            let is_done = self.last_look.ask(Instant::now() + LAST_LOOK_PATIENCE);
            self.has_timed_out.fetch_or(!is_done, Ordering::Relaxed);
        }
        for subject in subjects {
            subject.close();
        }
    }
}
