//! HIP, through the copy of its runtime that the job has loaded.

use super::{Gpu, STREAM_PER_THREAD, StampArguments};
use crate::{Result, library, os};
use cclscope_capture::Device;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Empty if the build found no hipcc.
static CODE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/runtime.hsaco")));

#[repr(align(4096))]
struct Aligned<T: ?Sized>(T);

const ATTRIBUTE_WALL_CLOCK_KHZ: i32 = 10017;
const STREAM_NON_BLOCKING: u32 = 1;
const REGISTER_PORTABLE_AND_MAPPED: u32 = 3;
const CAPTURE_MODE_RELAXED: i32 = 2;

/// `known` keeps the address, since some functions are called for every collective.
fn symbol(name: &CStr, known: &AtomicUsize) -> Result<usize> {
    if known.load(Ordering::Relaxed) == 0 {
        let libraries = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"];
        let found = library::look_up(
            libraries.into_iter().find_map(library::loaded).unwrap_or(libc::RTLD_DEFAULT as usize),
            name,
        );
        library::clear_error();
        known
            .store(found.ok_or_else(|| format!("the job has loaded no HIP runtime with {name:?}"))?, Ordering::Relaxed);
    }
    Ok(known.load(Ordering::Relaxed))
}

/// We share the thread's last error with the job, which must not find ours there.
fn failure(function: &CStr, status: i32) -> String {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    if let Ok(take_error) = symbol(c"hipGetLastError", &KNOWN) {
        // SAFETY: that is its type.
        unsafe { std::mem::transmute::<usize, unsafe extern "C" fn() -> i32>(take_error)() };
    }
    format!("{} failed with HIP error {status}", function.to_string_lossy())
}

/// Calls HIP. Every use gives the types of hip_runtime_api.h, live handles, and pointers to enough memory.
macro_rules! call {
    ($function:literal($($argument:expr => $type:ty),*)) => {
        symbol($function, { static KNOWN: AtomicUsize = AtomicUsize::new(0); &KNOWN }).and_then(|function| {
            // SAFETY: as above.
            match unsafe { std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> i32>(function)($($argument),*) } {
                0 => Ok(()),
                status => Err(failure($function, status)),
            }
        })
    };
}

pub struct Hip {
    ordinal: i32,
    stream: usize,
    /// The clock kernel and the stamp kernel.
    kernels: Result<[usize; 2]>,
}

/// The calling thread's ordinal.
pub fn current() -> Result<u32> {
    let mut ordinal = 0;
    call!(c"hipGetDevice"(&mut ordinal => *mut i32))?;
    Ok(ordinal as u32)
}

/// Runs `body` on our device, with calls that a graph capture in progress would forbid allowed.
fn inside<T>(ordinal: i32, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let (before, mut mode) = (current()? as i32, CAPTURE_MODE_RELAXED);
    call!(c"hipThreadExchangeStreamCaptureMode"(&mut mode => *mut i32))?;
    let outcome = call!(c"hipSetDevice"(ordinal => i32)).and_then(|()| body());
    let outcome = call!(c"hipSetDevice"(before => i32)).and(outcome);
    call!(c"hipThreadExchangeStreamCaptureMode"(&mut mode => *mut i32)).and(outcome)
}

fn load_kernels() -> Result<[usize; 2]> {
    if CODE.0.is_empty() {
        return Err("cclscope was built without hipcc".to_owned());
    }
    let (mut module, mut kernels) = (0, [0; 2]);
    call!(c"hipModuleLoadData"(&mut module => *mut usize, CODE.0.as_ptr() => *const u8))?;
    for (kernel, name) in kernels.iter_mut().zip([c"cclscope_clock", c"cclscope_stamp"]) {
        call!(c"hipModuleGetFunction"(kernel => *mut usize, module => usize, name.as_ptr().cast() => *const u8))?;
    }
    Ok(kernels)
}

impl Hip {
    pub fn open(device: &mut Device) -> Result<Hip> {
        let (ordinal, mut text, mut kilohertz) = (device.ordinal as i32, [0u8; 256], 0);
        call!(c"hipDeviceGetName"(text.as_mut_ptr() => *mut u8, 255 => i32, ordinal => i32))?;
        device.name = os::text_of(&text);
        call!(c"hipDeviceGetPCIBusId"(text.as_mut_ptr() => *mut u8, 255 => i32, ordinal => i32))?;
        device.pci = os::text_of(&text);
        call!(c"hipDeviceGetAttribute"(&mut kilohertz => *mut i32, ATTRIBUTE_WALL_CLOCK_KHZ => i32, ordinal => i32))?;
        device.ticks_per_second =
            u64::try_from(kilohertz).ok().filter(|&rate| rate > 0).ok_or("HIP gives no wall clock rate")? * 1000;
        inside(ordinal, || {
            let mut stream = 0;
            call!(c"hipStreamCreateWithFlags"(&mut stream => *mut usize, STREAM_NON_BLOCKING => u32))?;
            Ok(Hip { ordinal, stream, kernels: load_kernels() })
        })
    }

    /// One thread of it.
    fn launch(&self, kernel: usize, stream: usize, arguments: &mut [*mut c_void]) -> Result<()> {
        let kernel = self.kernels.clone()?[kernel];
        inside(self.ordinal, || {
            call!(c"hipModuleLaunchKernel"(
                kernel => usize, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 0 => u32, stream => usize,
                arguments.as_mut_ptr() => *mut *mut c_void, null_mut() => *mut c_void
            ))
        })
    }
}

impl Gpu for Hip {
    fn pin(&self, address: usize, size: usize) -> Result<u64> {
        inside(self.ordinal, || {
            let mut on_device = 0;
            call!(c"hipHostRegister"(address => usize, size => usize, REGISTER_PORTABLE_AND_MAPPED => u32))?;
            call!(c"hipHostGetDevicePointer"(&mut on_device => *mut u64, address => usize, 0 => u32))?;
            Ok(on_device)
        })
    }

    fn upload(&self, bytes: &[u8]) -> Result<u64> {
        inside(self.ordinal, || {
            let mut address = 0;
            call!(c"hipMalloc"(&mut address => *mut u64, bytes.len() => usize))?;
            call!(c"hipMemcpyHtoDAsync"(address => u64, bytes.as_ptr() => *const u8, bytes.len() => usize, self.stream => usize))?;
            call!(c"hipStreamSynchronize"(self.stream => usize))?;
            Ok(address)
        })
    }

    fn launch_clock(&self, mut cells: u64) -> Result<()> {
        self.launch(0, self.stream, &mut [(&raw mut cells).cast()])
    }

    fn launch_stamp(&self, stream: usize, mut arguments: StampArguments) -> Result<()> {
        self.launch(1, stream, &mut arguments.pointers())
    }

    fn is_capturing(&self, stream: usize) -> bool {
        let mut status = 0;
        stream >= STREAM_PER_THREAD
            && call!(c"hipStreamIsCapturing"(stream => usize, &mut status => *mut i32)).is_ok()
            && status != 0
    }
}
