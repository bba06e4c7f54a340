//! Asks a node's drivers about its GPUs and network cards, for the runtime and for `doctor`. It changes nothing on
//! them, and what it can't learn is `None`.

mod network;
mod nvml;
mod rocm;
mod sysfs;

use cclscope_capture::Backend;
use cclscope_capture::health::GpuHealth;
use cclscope_capture::setup::Gpu;
use libloading::os::unix::{Library, RTLD_LAZY};
pub use sysfs::{ROOT_VARIABLE, Sysfs, cpu_list};

#[derive(Clone, Copy, PartialEq)]
pub enum Loading {
    /// Only a library that the process has loaded itself is used.
    Never,
    IfNeeded,
}

/// A vendor's library for managing GPUs. It is never shut down or unloaded, since a job may be using it too.
pub trait Manager {
    fn driver(&self) -> Option<String>;
    fn bus_ids(&self) -> Vec<String>;
    fn gpu(&self, bus_id: &str) -> Gpu;
    fn health(&self, bus_id: &str) -> GpuHealth;
}

pub fn manager(backend: Backend, loading: Loading) -> Option<Box<dyn Manager>> {
    match backend {
        Backend::Cuda => Some(Box::new(nvml::Nvml::open(loading)?)),
        Backend::Hip => Some(Box::new(rocm::RocmSmi::open(loading)?)),
        Backend::Host => None,
    }
}

fn open_library(files: &[&str], loading: Loading) -> Option<Library> {
    let only_loaded = if loading == Loading::Never { libc::RTLD_NOLOAD } else { 0 };
    // SAFETY: these are the vendors' libraries, whose constructors any of their users runs.
    files
        .iter()
        .find_map(|file| unsafe { Library::open(Some(file), RTLD_LAZY | libc::RTLD_NODELETE | only_loaded) }.ok())
}

/// The C string in a buffer, unless it is empty.
fn text_of(buffer: &[u8]) -> Option<String> {
    let text = buffer.split(|&byte| byte == 0).next().filter(|text| !text.is_empty())?;
    Some(String::from_utf8_lossy(text).into_owned())
}

/// A PCI address as Linux spells it. NVML's has a longer domain, and CUDA's has capitals.
pub fn bus_id(address: &str) -> Option<String> {
    let (device, function) = address.split_once('.')?;
    let numbers = device.split(':').chain([function]).map(|part| u32::from_str_radix(part, 16).ok());
    let [domain, bus, device, function] = numbers.collect::<Option<Vec<_>>>()?[..] else { return None };
    Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
}
