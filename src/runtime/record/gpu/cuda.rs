//! CUDA, through the driver's API.

use super::{
    CAPTURE_MODE_RELAXED, Current, EVENT_DISABLE_TIMING, Event, Gpu, NOT_READY, REGISTER_PORTABLE_AND_MAPPED,
    STREAM_NON_BLOCKING, StampArguments,
};
use crate::Result;
use crate::base::{library, os};
use cclscope_capture::{Backend, Device};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

const CLOCK_PTX: &str = concat!(include_str!("../../../../kernels/clock.ptx"), "\0");
const STAMP_PTX: &str = concat!(include_str!("../../../../kernels/stamp.ptx"), "\0");

/// Work on the default stream would spoil another stream's capture.
const ERROR_STREAM_CAPTURE_IMPLICIT: i32 = 906;

/// Only this name is the driver. `libcuda.so` may be the toolkit's stub, which the job would then get as well.
fn find(name: &CStr) -> Result<usize> {
    // SAFETY: the name is a C string, and loading the driver is what any CUDA program does.
    let driver = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) } as usize;
    let found = if driver == 0 {
        Err("there is no CUDA driver (libcuda.so.1)".to_owned())
    } else {
        library::look_up(driver, name).ok_or_else(|| format!("the CUDA driver has no {name:?}"))
    };
    library::clear_error();
    found
}

fn check(function: &CStr, status: i32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(format!("{} failed with CUDA error {status}", function.to_string_lossy())) }
}

macro_rules! call {
    ($function:literal $arguments:tt) => {
        call_driver!(find, $function $arguments).and_then(|status| check($function, status))
    };
}

pub struct Cuda {
    current: Current,
    stream: usize,
    clock: Result<usize>,
    stamp: Result<usize>,
}

fn thread_context() -> Result<usize> {
    let mut context = 0;
    call!(c"cuCtxGetCurrent"(&mut context => *mut usize)).map(|()| context)
}

/// The calling thread's, or 0.
pub fn context() -> Result<usize> {
    call!(c"cuInit"(0 => u32))?;
    thread_context()
}

pub fn current(wanted: Option<u32>) -> Result<Current> {
    let mut context = context()?;
    let mut ordinal = 0;
    if context != 0 {
        call!(c"cuCtxGetDevice"(&mut ordinal => *mut i32))?;
    }
    // A thread that has yet to call CUDA's runtime will get device 0.
    if context == 0 || wanted.is_some_and(|wanted| wanted as i32 != ordinal) {
        ordinal = wanted.unwrap_or(0) as i32;
        call!(c"cuDevicePrimaryCtxRetain"(&mut context => *mut usize, ordinal => i32))?;
    }
    let incarnation = incarnation(context)?;
    Ok(Current { backend: Backend::Cuda, ordinal: ordinal as u32, context, incarnation, has_driver: true })
}

/// Drivers before CUDA 12 have no id for a context.
fn incarnation(context: usize) -> Result<u64> {
    let mut version = 0;
    let mut id = 0;
    call!(c"cuDriverGetVersion"(&mut version => *mut i32))?;
    if version >= 12000 {
        call!(c"cuCtxGetId"(context => usize, &mut id => *mut u64))?;
    }
    Ok(id)
}

/// Runs `body` in our context, with calls that a graph capture in progress would forbid allowed.
fn inside<T>(current: Current, body: impl FnOnce() -> Result<T>) -> Result<T> {
    if incarnation(current.context)? != current.incarnation {
        return Err("the device was reset".to_owned());
    }
    let mut mode = CAPTURE_MODE_RELAXED;
    call!(c"cuThreadExchangeStreamCaptureMode"(&mut mode => *mut i32))?;
    let outcome = call!(c"cuCtxPushCurrent_v2"(current.context => usize)).and_then(|()| {
        let outcome = body();
        call!(c"cuCtxPopCurrent_v2"(&mut 0 => *mut usize)).and(outcome)
    });
    call!(c"cuThreadExchangeStreamCaptureMode"(&mut mode => *mut i32)).and(outcome)
}

/// Asking for the function loads it now. A lazy load could deadlock against a running collective.
fn load(ptx: &str, name: &CStr) -> Result<usize> {
    let mut module = 0;
    let mut kernel = 0;
    call!(c"cuModuleLoadData"(&mut module => *mut usize, ptx.as_ptr() => *const u8))?;
    call!(c"cuModuleGetFunction"(&mut kernel => *mut usize, module => usize, name.as_ptr().cast() => *const u8))?;
    Ok(kernel)
}

impl Cuda {
    pub fn open(current: Current, device: &mut Device) -> Result<Cuda> {
        let mut text = [0u8; 256];
        let ordinal = current.ordinal as i32;
        call!(c"cuDeviceGetName"(text.as_mut_ptr() => *mut u8, 255 => i32, ordinal => i32))?;
        device.name = os::text_of(&text);
        call!(c"cuDeviceGetPCIBusId"(text.as_mut_ptr() => *mut u8, 255 => i32, ordinal => i32))?;
        device.pci = os::text_of(&text);
        inside(current, || {
            let mut stream = 0;
            call!(c"cuStreamCreate"(&mut stream => *mut usize, STREAM_NON_BLOCKING => u32))?;
            let clock = load(CLOCK_PTX, c"cclscope_clock");
            Ok(Cuda { current, stream, clock, stamp: load(STAMP_PTX, c"cclscope_stamp") })
        })
    }

    /// Launches one thread of the kernel.
    fn launch(&self, kernel: &Result<usize>, stream: usize, arguments: &mut [*mut c_void]) -> Result<()> {
        let kernel = kernel.clone()?;
        inside(self.current, || {
            call!(c"cuLaunchKernel"(
                kernel => usize, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 1 => u32, 0 => u32, stream => usize,
                arguments.as_mut_ptr() => *mut *mut c_void, null_mut() => *mut c_void
            ))
        })
    }
}

impl Gpu for Cuda {
    fn pin(&self, address: usize, size: usize) -> Result<u64> {
        inside(self.current, || {
            let mut on_device = 0;
            call!(c"cuMemHostRegister_v2"(address => usize, size => usize, REGISTER_PORTABLE_AND_MAPPED => u32))?;
            call!(c"cuMemHostGetDevicePointer_v2"(&mut on_device => *mut u64, address => usize, 0 => u32))?;
            Ok(on_device)
        })
    }

    fn upload(&self, bytes: &[u8]) -> Result<u64> {
        let mut address = 0;
        inside(self.current, || call!(c"cuMemAlloc_v2"(&mut address => *mut u64, bytes.len() => usize)))?;
        self.write(address, bytes).map(|()| address)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        inside(self.current, || {
            call!(c"cuMemcpyHtoDAsync_v2"(
                address => u64, bytes.as_ptr() => *const u8, bytes.len() => usize, self.stream => usize
            ))?;
            call!(c"cuStreamSynchronize"(self.stream => usize))
        })
    }

    fn variable(&self, module: usize, name: &CStr, size: usize) -> Option<u64> {
        let mut address = 0;
        let mut found_size = 0;
        let outcome = inside(self.current, || {
            call!(c"cuModuleGetGlobal_v2"(
                &mut address => *mut u64, &mut found_size => *mut usize, module => usize, name.as_ptr().cast() => *const u8
            ))
        });
        (outcome.is_ok() && found_size == size).then_some(address)
    }

    fn launch_clock(&self, mut cells: u64) -> Result<()> {
        self.launch(&self.clock, self.stream, &mut [(&raw mut cells).cast()])
    }

    fn launch_stamp(&self, stream: usize, mut arguments: StampArguments) -> Result<()> {
        self.launch(&self.stamp, stream, &mut arguments.pointers())
    }

    fn is_capturing(&self, stream: usize) -> bool {
        let mut capture = 0;
        match call_driver!(find, c"cuStreamIsCapturing"(stream => usize, &mut capture => *mut u32)) {
            Ok(0) => capture != 0,
            status => status == Ok(ERROR_STREAM_CAPTURE_IMPLICIT),
        }
    }

    fn was_reset(&self) -> bool {
        incarnation(self.current.context) != Ok(self.current.incarnation)
    }

    fn can_poll(&self, _: usize) -> bool {
        true
    }

    fn create_event(&self) -> Result<Event> {
        inside(self.current, || {
            let mut event = 0;
            call!(c"cuEventCreate"(&mut event => *mut usize, EVENT_DISABLE_TIMING => u32))?;
            Ok(Event(event))
        })
    }

    fn record_event(&self, event: Event, stream: usize) -> Result<()> {
        let record = || call!(c"cuEventRecord"(event.0 => usize, stream => usize));
        // The job's thread is nearly always in the context already, and no capture forbids this call.
        if thread_context()? == self.current.context { record() } else { inside(self.current, record) }
    }

    fn with_queries(&self, body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        inside(self.current, body)
    }

    fn is_reached(&self, event: Event) -> Result<bool> {
        match call_driver!(find, c"cuEventQuery"(event.0 => usize))? {
            NOT_READY => Ok(false),
            status => check(c"cuEventQuery", status).map(|()| true),
        }
    }
}
