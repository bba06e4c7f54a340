//! The thread that asks the vendors' libraries, and sets the pace of health samples. It loads no library.

use super::files::{Request, Sample};
use super::gate;
use super::pace::Pace;
use crate::base::errand::Errand;
use crate::base::{Base, library, os};
use crate::record::device::Device;
use cclscope_capture::setup::Setup;
use cclscope_capture::{Backend, Meta};
use cclscope_node::{Loading, Manager};
use std::ffi::CStr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

const IDLE_SLEEP: Duration = Duration::from_secs(3600);

pub struct NewGpu {
    pub device: Arc<Device>,
    pub cpus: Option<Vec<u32>>,
}

struct KnownGpu {
    device: Arc<Device>,
    bus_id: String,
    manager: Option<Rc<dyn Manager>>,
}

/// A loaded library whose file's name has this start.
fn loaded_like(start: &str) -> Option<usize> {
    let has_start = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start));
    library::loaded(library::all_paths().into_iter().find(has_start)?)
}

/// What a function gives that only writes a constant.
fn version(handle: Option<usize>, function: &CStr) -> Option<i32> {
    let function = library::look_up(handle?, function)?;
    let mut version = 0;
    // SAFETY: the callers' functions have this type.
    let status = unsafe { std::mem::transmute::<usize, extern "C" fn(&mut i32) -> i32>(function)(&mut version) };
    (status == 0 && version > 0).then_some(version)
}

fn versions(backend: Backend) -> Setup {
    let cuda = |version: i32| format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    let hip = |version: i32| format!("HIP {}.{}", version / 10_000_000, version / 100_000 % 100);
    if backend == Backend::Hip {
        return Setup {
            runtime: version(loaded_like("libamdhip64"), c"hipRuntimeGetVersion").map(hip),
            ..Setup::default()
        };
    }
    Setup {
        driver_api: version(library::loaded("libcuda.so.1"), c"cuDriverGetVersion").map(cuda),
        runtime: version(loaded_like("libcudart"), c"cudaRuntimeGetVersion").map(cuda),
        ..Setup::default()
    }
}

struct Vendors<'a> {
    base: &'a Base,
    files: &'a Sender<Request>,
    wake_files: &'a Errand,
    gpus: Vec<KnownGpu>,
}

impl Vendors<'_> {
    fn send(&self, request: Request) {
        let _ = self.files.send(request);
        self.wake_files.wake();
    }

    fn manager(&self, backend: Backend) -> Option<Rc<dyn Manager>> {
        let of_vendor = self.gpus.iter().filter(|gpu| gpu.device.meta.backend == backend);
        let known = of_vendor.filter_map(|gpu| gpu.manager.clone()).next();
        known.or_else(|| gate::inside(self.base, || cclscope_node::manager(backend, Loading::Never))?.map(Rc::from))
    }

    fn add(&mut self, new: NewGpu) {
        let NewGpu { device, cpus } = new;
        let backend = device.meta.backend;
        let Some(bus_id) = cclscope_node::bus_id(&device.meta.pci) else { return };
        let manager = self.manager(backend);
        let ask = || {
            let mut setup = versions(backend);
            if let Some(manager) = &manager {
                setup.driver = manager.driver();
                setup.gpu = manager.gpu(&bus_id);
            }
            Box::new(setup)
        };
        if self.base.settings.setup
            && let Some(setup) = gate::inside(self.base, ask)
        {
            let device = device.meta.id;
            self.base.describe(Meta::Setup { device, setup });
            self.send(Request::Describe { device, backend, bus_id: bus_id.clone(), cpus });
        }
        self.gpus.push(KnownGpu { device, bus_id, manager });
    }

    fn sample(&self) {
        if !self.base.control.is_on() {
            return;
        }
        let mut samples = Vec::new();
        for gpu in &self.gpus {
            let ask = || gpu.manager.as_ref().map(|manager| manager.health(&gpu.bus_id)).unwrap_or_default();
            let Some(health) = gate::inside(self.base, ask) else { return };
            samples.push(Sample { device: gpu.device.meta.id, bus_id: gpu.bus_id.clone(), time: os::now(), health });
        }
        if !samples.is_empty() {
            self.send(Request::Complete(samples));
        }
    }
}

pub fn run(base: &Base, new_gpus: &Receiver<NewGpu>, files: &Sender<Request>, wake_files: &Errand) {
    let mut vendors = Vendors { base, files, wake_files, gpus: Vec::new() };
    let mut pace = Pace::new();
    let mut next_sample = Instant::now() + IDLE_SLEEP;
    while base.may_call_driver() {
        match new_gpus.recv_timeout(next_sample.saturating_duration_since(Instant::now())) {
            Ok(new) => {
                vendors.add(new);
                next_sample = Instant::now();
            }
            Err(RecvTimeoutError::Timeout) => {
                if base.settings.health_every.is_some() {
                    pace.count(|| vendors.sample());
                }
                next_sample = Instant::now() + base.settings.health_every.unwrap_or(IDLE_SLEEP).max(pace.rest());
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
