//! The little that we ask of a GPU's driver. Nothing here synchronises a device or frees memory, and all of it is
//! allowed while the job captures a graph.

/// Calls a function of a driver, which `$find` looks up once, and gives its status.
macro_rules! call_driver {
    ($find:ident, $function:literal($($argument:expr => $type:ty),*)) => {{
        static ADDRESS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        super::address_of($function, $find, &ADDRESS).map(|function| {
            // SAFETY: every use gives the types of the driver's header, live handles, and pointers to enough memory.
            unsafe { std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> i32>(function)($($argument),*) }
        })
    }};
}

mod cuda;
pub mod hip;
mod hip_guard;

pub use hip_guard::HipGuard;

use crate::Result;
use cclscope_capture::streams::GpuStream;
use cclscope_capture::{Backend, Device};
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

const NO_DRIVER: &str = "it has no driver";

/// `cudaStreamPerThread` and `hipStreamPerThread`. Lower handles are the default stream, which is never captured.
pub const STREAM_PER_THREAD: usize = GpuStream::PER_THREAD as usize;

// These have the same values in CUDA and in HIP.
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const REGISTER_PORTABLE_AND_MAPPED: u32 = 3;
const CAPTURE_MODE_RELAXED: i32 = 2;
const NOT_READY: i32 = 600;

/// An event without the timing flag.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event(pub usize);

/// `known` keeps the address, since some functions are called for every collective.
#[inline]
fn address_of(name: &CStr, find: fn(&CStr) -> Result<usize>, known: &AtomicUsize) -> Result<usize> {
    if known.load(Ordering::Relaxed) == 0 {
        known.store(find(name)?, Ordering::Relaxed);
    }
    Ok(known.load(Ordering::Relaxed))
}

/// Those of kernels/stamp.ptx.
#[derive(Clone, Copy)]
pub struct StampArguments {
    pub base: u64,
    pub cursor: u64,
    pub counter: u64,
    pub mask: u32,
    pub code: u32,
    pub tag: u32,
}

fn pointer_to<T>(argument: &mut T) -> *mut c_void {
    std::ptr::from_mut(argument).cast()
}

impl StampArguments {
    fn pointers(&mut self) -> [*mut c_void; 6] {
        let StampArguments { base, cursor, counter, mask, code, tag } = self;
        [pointer_to(base), pointer_to(cursor), pointer_to(counter), pointer_to(mask), pointer_to(code), pointer_to(tag)]
    }
}

/// One context on one GPU.
pub trait Gpu: Send + Sync {
    /// Pins host memory for good, and returns its address on the device.
    fn pin(&self, address: usize, size: usize) -> Result<u64>;
    /// Puts bytes in device memory for good, and returns their address.
    fn upload(&self, bytes: &[u8]) -> Result<u64>;
    /// Copies bytes to the device, on our own stream.
    fn write(&self, _address: u64, _bytes: &[u8]) -> Result<()> {
        Err(NO_DRIVER.to_owned())
    }
    /// The address of a variable of this size in a module of the job's, if it has one.
    fn variable(&self, _module: usize, _name: &CStr, _size: usize) -> Option<u64> {
        None
    }
    /// Queues the clock kernel on our own stream, and doesn't wait for it.
    fn launch_clock(&self, _cells: u64) -> Result<()> {
        Err(NO_DRIVER.to_owned())
    }
    /// The same for the stamp kernel, on a stream of the job's.
    fn launch_stamp(&self, _stream: usize, _: StampArguments) -> Result<()> {
        Err(NO_DRIVER.to_owned())
    }
    /// Whether work on a stream of the job's goes into a graph.
    fn is_capturing(&self, _stream: usize) -> bool {
        false
    }
    /// Whether all that was made on it is gone, our events and the job's streams too.
    fn was_reset(&self) -> bool {
        false
    }
    /// Whether our thread may query an event that the job's thread records on this stream.
    fn can_poll(&self, _stream: usize) -> bool {
        false
    }
    fn create_event(&self) -> Result<Event> {
        Err(NO_DRIVER.to_owned())
    }
    fn record_event(&self, _: Event, _stream: usize) -> Result<()> {
        Err(NO_DRIVER.to_owned())
    }
    /// Runs `body` where it may call `is_reached`. Only the poller's thread does.
    fn with_queries(&self, _body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        Err(NO_DRIVER.to_owned())
    }
    /// Whether the event's stream has done all that came before it.
    fn is_reached(&self, _: Event) -> Result<bool> {
        Err(NO_DRIVER.to_owned())
    }
}

/// The calling thread's device. It is equal to an earlier one only if what was made there still exists.
#[derive(Clone, Copy, PartialEq)]
pub struct Current {
    backend: Backend,
    ordinal: u32,
    context: usize,
    /// Changes when a device is reset.
    incarnation: u64,
    has_driver: bool,
}

impl Current {
    /// With an `ordinal`, that device even if it isn't the thread's.
    pub fn get(backend: Backend, ordinal: Option<u32>) -> Result<Current> {
        match backend {
            Backend::Host => Ok(Current::absent(backend, 0)),
            Backend::Cuda => cuda::current(ordinal),
            Backend::Hip => {
                Ok(Current { has_driver: true, ..Current::absent(backend, ordinal.map_or_else(hip::current, Ok)?) })
            }
        }
    }

    /// The calling thread has yet to use a GPU, so that `get` would make a context on the first.
    pub fn is_undecided(backend: Backend) -> bool {
        backend == Backend::Cuda && cuda::context().is_ok_and(|context| context == 0)
    }

    /// One that no driver is called for.
    pub fn absent(backend: Backend, ordinal: u32) -> Current {
        Current { backend, ordinal, context: 0, incarnation: 0, has_driver: false }
    }

    pub fn backend(self) -> Backend {
        self.backend
    }

    pub fn has_driver(self) -> bool {
        self.has_driver
    }

    pub fn open(self, id: u32) -> Result<(Box<dyn Gpu>, Device)> {
        let mut device = Device {
            id,
            backend: self.backend,
            ordinal: self.ordinal,
            name: "CPU threads".to_owned(),
            pci: String::new(),
            ticks_per_second: 1_000_000_000,
        };
        let gpu: Box<dyn Gpu> = match self.backend {
            Backend::Host => Box::new(Driverless),
            _ if !self.has_driver => {
                device.name = "unknown".to_owned();
                if self.backend == Backend::Hip {
                    // Only the driver knows how fast an AMD GPU's clock runs.
                    device.ticks_per_second = 0;
                }
                Box::new(Driverless)
            }
            Backend::Cuda => Box::new(cuda::Cuda::open(self, &mut device)?),
            Backend::Hip => Box::new(hip::Hip::open(&mut device)?),
        };
        Ok((gpu, device))
    }
}

/// The host back end, and any device without a driver.
pub struct Driverless;

impl Gpu for Driverless {
    fn pin(&self, address: usize, _: usize) -> Result<u64> {
        Ok(address as u64)
    }

    fn upload(&self, bytes: &[u8]) -> Result<u64> {
        let aligned: Vec<u128> = bytes.as_chunks().0.iter().map(|&chunk| u128::from_ne_bytes(chunk)).collect();
        Ok(aligned.leak().as_mut_ptr() as u64)
    }
}
