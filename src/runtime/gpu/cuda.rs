//! CUDA, through the driver's API.

use super::{Current, Gpu, STREAM_PER_THREAD, StampArguments};
use crate::{Result, os};
use cclscope_capture::{Backend, Device};
use cudarc::driver::sys;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

const CLOCK_PTX: &str = concat!(include_str!("../../../kernels/clock.ptx"), "\0");
const STAMP_PTX: &str = concat!(include_str!("../../../kernels/stamp.ptx"), "\0");

/// Calls the driver. Every use passes live handles, and pointers to memory of the size that the call expects.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: as above. The status is read as a number, since a newer driver has more than cudarc's enum.
        match unsafe { sys::$function($($argument),*) } as u32 {
            0 => Ok(()),
            status => Err(format!("{} failed with CUDA error {status}", stringify!($function))),
        }
    };
}

pub struct Cuda {
    current: Current,
    stream: usize,
    clock: Result<usize>,
    stamp: Result<usize>,
}

/// The calling thread's, or null.
pub fn context() -> Result<sys::CUcontext> {
    static HAS_DRIVER: AtomicBool = AtomicBool::new(false);
    // cudarc panics if it has no driver to call.
    // SAFETY: loading the driver is what any CUDA program does.
    if !HAS_DRIVER.load(Ordering::Relaxed) && !unsafe { sys::is_culib_present() } {
        return Err("there is no CUDA driver (libcuda.so.1)".to_owned());
    }
    HAS_DRIVER.store(true, Ordering::Relaxed);
    call!(cuInit(0))?;
    let mut context = null_mut();
    call!(cuCtxGetCurrent(&mut context)).map(|()| context)
}

pub fn current(wanted: Option<u32>) -> Result<Current> {
    let (mut context, mut ordinal) = (context()?, 0);
    if !context.is_null() {
        call!(cuCtxGetDevice(&mut ordinal))?;
    }
    // A thread that has yet to call CUDA's runtime will get device 0.
    if context.is_null() || wanted.is_some_and(|wanted| wanted as i32 != ordinal) {
        ordinal = wanted.unwrap_or(0) as i32;
        call!(cuDevicePrimaryCtxRetain(&mut context, ordinal))?;
    }
    Ok(Current {
        backend: Backend::Cuda,
        ordinal: ordinal as u32,
        context: context as usize,
        incarnation: incarnation(context as usize)?,
        has_driver: true,
    })
}

/// Drivers before CUDA 12 have no id for a context.
fn incarnation(context: usize) -> Result<u64> {
    let (mut version, mut id) = (0, 0);
    call!(cuDriverGetVersion(&mut version))?;
    if version >= 12000 {
        call!(cuCtxGetId(context as _, &mut id))?;
    }
    Ok(id)
}

/// Runs `body` in our context, with calls that a graph capture in progress would forbid allowed.
fn inside<T>(current: Current, body: impl FnOnce() -> Result<T>) -> Result<T> {
    if incarnation(current.context)? != current.incarnation {
        return Err("the device was reset".to_owned());
    }
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
    let outcome = call!(cuCtxPushCurrent_v2(current.context as _)).and_then(|()| {
        let outcome = body();
        call!(cuCtxPopCurrent_v2(&mut null_mut())).and(outcome)
    });
    call!(cuThreadExchangeStreamCaptureMode(&mut mode)).and(outcome)
}

/// Asking for the function loads it now. A lazy load could deadlock against a running collective.
fn load(ptx: &str, name: &CStr) -> Result<usize> {
    let (mut module, mut kernel) = (null_mut(), null_mut());
    call!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
    call!(cuModuleGetFunction(&mut kernel, module, name.as_ptr())).map(|()| kernel as usize)
}

impl Cuda {
    pub fn open(current: Current, device: &mut Device) -> Result<Cuda> {
        let mut text = [0u8; 256];
        call!(cuDeviceGetName(text.as_mut_ptr().cast(), 255, current.ordinal as i32))?;
        device.name = os::text_of(&text);
        call!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 255, current.ordinal as i32))?;
        device.pci = os::text_of(&text);
        inside(current, || {
            let mut stream = null_mut();
            call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            let (clock, stamp) = (load(CLOCK_PTX, c"cclscope_clock"), load(STAMP_PTX, c"cclscope_stamp"));
            Ok(Cuda { current, stream: stream as usize, clock, stamp })
        })
    }

    /// One thread of it.
    fn launch(&self, kernel: &Result<usize>, stream: usize, arguments: &mut [*mut c_void]) -> Result<()> {
        let kernel = kernel.clone()?;
        inside(self.current, || {
            call!(cuLaunchKernel(kernel as _, 1, 1, 1, 1, 1, 1, 0, stream as _, arguments.as_mut_ptr(), null_mut()))
        })
    }
}

impl Gpu for Cuda {
    fn pin(&self, address: usize, size: usize) -> Result<u64> {
        inside(self.current, || {
            let mut on_device = 0;
            call!(cuMemHostRegister_v2(
                address as _,
                size,
                sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP
            ))?;
            call!(cuMemHostGetDevicePointer_v2(&mut on_device, address as _, 0))?;
            Ok(on_device)
        })
    }

    fn upload(&self, bytes: &[u8]) -> Result<u64> {
        inside(self.current, || {
            let mut address = 0;
            call!(cuMemAlloc_v2(&mut address, bytes.len()))?;
            call!(cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream as _))?;
            call!(cuStreamSynchronize(self.stream as _))?;
            Ok(address)
        })
    }

    fn launch_clock(&self, mut cells: u64) -> Result<()> {
        self.launch(&self.clock, self.stream, &mut [(&raw mut cells).cast()])
    }

    fn launch_stamp(&self, stream: usize, mut arguments: StampArguments) -> Result<()> {
        self.launch(&self.stamp, stream, &mut arguments.pointers())
    }

    fn is_capturing(&self, stream: usize) -> bool {
        let mut status = 0u32;
        stream >= STREAM_PER_THREAD
            && call!(cuStreamIsCapturing(stream as _, (&raw mut status).cast())).is_ok()
            && status != 0
    }
}
