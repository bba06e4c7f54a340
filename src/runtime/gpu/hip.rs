//! HIP, through the copy of its runtime that the job has loaded.

use super::{Current, Gpu};
use crate::{Result, os};
use cclscope_capture::{Backend, Device};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

/// Empty if the build found no hipcc.
static CLOCK_CODE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/clock.hsaco")));

#[repr(align(4096))]
struct Aligned<T: ?Sized>(T);

const ATTRIBUTE_WALL_CLOCK_KHZ: i32 = 10017;
const STREAM_NON_BLOCKING: u32 = 1;
const REGISTER_PORTABLE_AND_MAPPED: u32 = 3;
const CAPTURE_MODE_RELAXED: i32 = 2;

fn symbol(name: &CStr) -> Result<*mut c_void> {
    let libraries = [c"libamdhip64.so.7", c"libamdhip64.so.6", c"libamdhip64.so.5", c"libamdhip64.so"];
    // SAFETY: all names are C strings, and nothing new is loaded.
    let found = unsafe {
        let loaded = libraries.into_iter().map(|name| libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD));
        libc::dlsym({ loaded }.find(|library| !library.is_null()).unwrap_or(libc::RTLD_DEFAULT), name.as_ptr())
    };
    (!found.is_null()).then_some(found).ok_or_else(|| format!("the job has loaded no HIP runtime with {name:?}"))
}

/// Calls HIP. Every use gives the types of hip_runtime_api.h, live handles, and pointers to enough memory.
macro_rules! call {
    ($function:literal($($argument:expr => $type:ty),*)) => {
        symbol($function).and_then(|function| {
            // SAFETY: as above.
            match unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> i32>(function)($($argument),*) } {
                0 => Ok(()),
                status => Err(format!("{} failed with HIP error {status}", $function.to_string_lossy())),
            }
        })
    };
}

pub struct Hip {
    ordinal: i32,
    stream: usize,
    clock: Result<usize>,
}

pub fn current() -> Result<Current> {
    let mut ordinal = 0;
    call!(c"hipGetDevice"(&mut ordinal => *mut i32))?;
    Ok(Current { backend: Backend::Hip, ordinal: ordinal as u32, context: 0, incarnation: 0 })
}

/// Runs `body` on our device, with calls that a graph capture in progress would forbid allowed.
fn inside<T>(ordinal: i32, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let (before, mut mode) = (current()?.ordinal as i32, CAPTURE_MODE_RELAXED);
    call!(c"hipThreadExchangeStreamCaptureMode"(&mut mode => *mut i32))?;
    let outcome = call!(c"hipSetDevice"(ordinal => i32)).and_then(|()| body());
    let outcome = call!(c"hipSetDevice"(before => i32)).and(outcome);
    call!(c"hipThreadExchangeStreamCaptureMode"(&mut mode => *mut i32)).and(outcome)
}

fn load_clock() -> Result<usize> {
    if CLOCK_CODE.0.is_empty() {
        return Err("cclscope was built without hipcc".to_owned());
    }
    let (mut module, mut clock) = (0, 0);
    call!(c"hipModuleLoadData"(&mut module => *mut usize, CLOCK_CODE.0.as_ptr() => *const u8))?;
    call!(c"hipModuleGetFunction"(&mut clock => *mut usize, module => usize, c"cclscope_clock".as_ptr().cast() => *const u8))?;
    Ok(clock)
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
            let clock = load_clock();
            if clock.is_err() {
                // We share the thread's last error with the job, which must not find ours there.
                let _ = call!(c"hipGetLastError"());
            }
            Ok(Hip { ordinal, stream, clock })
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
        let clock = self.clock.clone()?;
        let mut arguments = [&raw mut cells];
        inside(self.ordinal, || {
            call!(c"hipModuleLaunchKernel"(
                clock => usize, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 0 => u32, self.stream => usize,
                arguments.as_mut_ptr() => *mut *mut u64, null_mut() => *mut c_void
            ))
        })
    }
}
