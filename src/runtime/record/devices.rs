//! The devices that the process has used, each opened once.

use super::device::Device;
use super::gpu::Current;
use crate::Result;
use crate::base::{Base, environment, os};
use cclscope_capture::{Backend, Meta};
use std::sync::{Arc, Mutex};

pub struct Devices {
    /// Held while a device is opened. The list has a lock of its own, which is never held for long.
    opening: Mutex<()>,
    list: Mutex<Vec<Arc<Device>>>,
    /// Called after each device is opened, which may have loaded a driver.
    on_open: fn(),
}

impl Devices {
    pub fn new(on_open: fn()) -> Devices {
        Devices { opening: Mutex::default(), list: Mutex::default(), on_open }
    }

    pub fn all(&self) -> Vec<Arc<Device>> {
        self.after(0)
    }

    /// Those that were opened after the first `count`.
    pub fn after(&self, count: usize) -> Vec<Arc<Device>> {
        os::lock(&self.list)[count..].to_vec()
    }

    /// The calling thread's device.
    pub fn current(&self, base: &Base, backend: Backend) -> Result<Arc<Device>> {
        self.open(base, Current::get(backend, None)?)
    }

    /// The device with this ordinal, or the thread's, for what can be recorded without it. A failure is only a warning.
    pub fn optional(&self, base: &Base, backend: Backend, ordinal: Option<u32>) -> Option<Arc<Device>> {
        let opened = Current::get(backend, ordinal).and_then(|current| self.open(base, current));
        opened.map_err(|cause| base.warn("driver", format!("GPU times will be rough or missing: {cause}"))).ok()
    }

    /// Stands for a GPU that `optional` could not open.
    pub fn absent(&self, base: &Base, backend: Backend, ordinal: u32) -> Result<Arc<Device>> {
        self.open(base, Current::absent(backend, ordinal))
    }

    fn find(&self, current: Current) -> Option<Arc<Device>> {
        os::lock(&self.list).iter().find(|device| device.current == current).cloned()
    }

    fn open(&self, base: &Base, current: Current) -> Result<Arc<Device>> {
        if let Some(device) = self.find(current) {
            return Ok(device);
        }
        let _opening = os::lock(&self.opening);
        if let Some(device) = self.find(current) {
            return Ok(device);
        }
        // The variables are read only now, since a job may set them at any time before it first uses a GPU.
        let kernels = base.settings.timing.kernels(current.backend(), environment::variable);
        let id = os::lock(&self.list).len() as u32;
        let device = Arc::new(Device::open(current, id, kernels)?);
        base.describe(Meta::Device(device.meta.clone()));
        os::lock(&self.list).push(device.clone());
        (self.on_open)();
        Ok(device)
    }
}
