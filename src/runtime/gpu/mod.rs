//! The little that we ask of a GPU's driver. Nothing here synchronises a device or frees memory, and all of it is
//! allowed while the job captures a graph.

mod cuda;
mod hip;

use crate::Result;
use cclscope_capture::{Backend, Device};

/// One context on one GPU.
pub trait Gpu: Send + Sync {
    /// Pins host memory for good, and returns its address on the device.
    fn pin(&self, address: usize, size: usize) -> Result<u64>;
    /// Puts bytes in device memory for good, and returns their address.
    fn upload(&self, bytes: &[u8]) -> Result<u64>;
    /// Queues the clock kernel on our own stream, and doesn't wait for it.
    fn launch_clock(&self, cells: u64) -> Result<()>;
}

/// The calling thread's device. It is equal to an earlier one only if what was made there still exists.
#[derive(Clone, Copy, PartialEq)]
pub struct Current {
    backend: Backend,
    ordinal: u32,
    context: usize,
    /// Changes when a device is reset.
    incarnation: u64,
}

impl Current {
    pub fn get(backend: Backend) -> Result<Current> {
        match backend {
            Backend::Host => Ok(Current { backend, ordinal: 0, context: 0, incarnation: 0 }),
            Backend::Cuda => cuda::current(),
            Backend::Hip => hip::current(),
        }
    }

    pub fn open(self, id: u32) -> Result<(Box<dyn Gpu>, Device)> {
        let (name, pci) = ("CPU threads".to_owned(), String::new());
        let mut device =
            Device { id, backend: self.backend, ordinal: self.ordinal, name, pci, ticks_per_second: 1_000_000_000 };
        let gpu: Box<dyn Gpu> = match self.backend {
            Backend::Host => Box::new(Threads),
            Backend::Cuda => Box::new(cuda::Cuda::open(self, &mut device)?),
            Backend::Hip => Box::new(hip::Hip::open(&mut device)?),
        };
        Ok((gpu, device))
    }
}

/// The host back end.
struct Threads;

impl Gpu for Threads {
    fn pin(&self, address: usize, _: usize) -> Result<u64> {
        Ok(address as u64)
    }

    fn upload(&self, bytes: &[u8]) -> Result<u64> {
        let aligned: Vec<u128> = bytes.as_chunks().0.iter().map(|&chunk| u128::from_ne_bytes(chunk)).collect();
        Ok(aligned.leak().as_mut_ptr() as u64)
    }

    fn launch_clock(&self, _: u64) -> Result<()> {
        Err("the host back end has the host's clock".to_owned())
    }
}
