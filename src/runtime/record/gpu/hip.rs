//! HIP, through the copy of its runtime that the job has loaded.

use super::{
    CAPTURE_MODE_RELAXED, EVENT_DISABLE_TIMING, Event, Gpu, NOT_READY, REGISTER_PORTABLE_AND_MAPPED,
    STREAM_NON_BLOCKING, STREAM_PER_THREAD, StampArguments,
};
use crate::Result;
use crate::base::{library, os};
use cclscope_capture::Device;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

/// Empty if the build found no hipcc.
static CODE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/runtime.hsaco")));

#[repr(align(4096))]
struct Aligned<T: ?Sized>(T);

const ATTRIBUTE_WALL_CLOCK_KHZ: i32 = 10017;

pub fn find(name: &CStr) -> Result<usize> {
    let libraries = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"];
    let runtime = libraries.into_iter().find_map(library::loaded);
    let found = library::look_up(runtime.unwrap_or(libc::RTLD_DEFAULT as usize), name);
    library::clear_error();
    found.ok_or_else(|| format!("the job has loaded no HIP runtime with {name:?}"))
}

fn check(function: &CStr, status: i32) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // We share the thread's last error with the job, which must not find ours there.
    let _ = call_driver!(find, c"hipGetLastError"());
    Err(format!("{} failed with HIP error {status}", function.to_string_lossy()))
}

macro_rules! call {
    ($function:literal $arguments:tt) => {
        call_driver!(find, $function $arguments).and_then(|status| check($function, status))
    };
}

/// An error if the stream no longer exists.
pub fn is_capturing(stream: usize) -> Result<bool> {
    let mut status = 0;
    if stream >= STREAM_PER_THREAD {
        call!(c"hipStreamIsCapturing"(stream => usize, &mut status => *mut i32))?;
    }
    Ok(status != 0)
}

/// HIP deals the streams of each priority out to a few hardware queues. One of the usual priority would move the job's
/// later streams to other queues than they have without us.
fn create_low_priority_stream() -> Result<usize> {
    let mut lowest = 0;
    let mut stream = 0;
    call!(c"hipDeviceGetStreamPriorityRange"(&mut lowest => *mut i32, &mut 0 => *mut i32))?;
    call!(c"hipStreamCreateWithPriority"(&mut stream => *mut usize, STREAM_NON_BLOCKING => u32, lowest => i32))?;
    Ok(stream)
}

pub struct Hip {
    ordinal: i32,
    stream: usize,
    functions: Result<Functions>,
}

/// The handles of our kernels.
#[derive(Clone, Copy)]
struct Functions {
    clock: usize,
    stamp: usize,
}

/// The calling thread's ordinal.
pub fn current() -> Result<u32> {
    let mut ordinal = 0;
    call!(c"hipGetDevice"(&mut ordinal => *mut i32))?;
    Ok(ordinal as u32)
}

/// Runs `body` on our device, with calls that a graph capture in progress would forbid allowed.
fn inside<T>(ordinal: i32, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let before = current()? as i32;
    let mut mode = CAPTURE_MODE_RELAXED;
    call!(c"hipThreadExchangeStreamCaptureMode"(&mut mode => *mut i32))?;
    let outcome = call!(c"hipSetDevice"(ordinal => i32)).and_then(|()| body());
    let outcome = call!(c"hipSetDevice"(before => i32)).and(outcome);
    call!(c"hipThreadExchangeStreamCaptureMode"(&mut mode => *mut i32)).and(outcome)
}

fn function_in(module: usize, name: &CStr) -> Result<usize> {
    let mut function = 0;
    call!(c"hipModuleGetFunction"(&mut function => *mut usize, module => usize, name.as_ptr().cast() => *const u8))?;
    Ok(function)
}

fn load_kernels() -> Result<Functions> {
    if CODE.0.is_empty() {
        return Err("cclscope was built without hipcc".to_owned());
    }
    let mut module = 0;
    call!(c"hipModuleLoadData"(&mut module => *mut usize, CODE.0.as_ptr() => *const u8))?;
    Ok(Functions { clock: function_in(module, c"cclscope_clock")?, stamp: function_in(module, c"cclscope_stamp")? })
}

impl Hip {
    pub fn open(device: &mut Device) -> Result<Hip> {
        let ordinal = device.ordinal as i32;
        let mut text = [0u8; 256];
        let mut kilohertz = 0;
        call!(c"hipDeviceGetName"(text.as_mut_ptr() => *mut u8, 255 => i32, ordinal => i32))?;
        device.name = os::text_of(&text);
        call!(c"hipDeviceGetPCIBusId"(text.as_mut_ptr() => *mut u8, 255 => i32, ordinal => i32))?;
        device.pci = os::text_of(&text);
        call!(c"hipDeviceGetAttribute"(&mut kilohertz => *mut i32, ATTRIBUTE_WALL_CLOCK_KHZ => i32, ordinal => i32))?;
        device.ticks_per_second =
            u64::try_from(kilohertz).ok().filter(|&rate| rate > 0).ok_or("HIP gives no wall clock rate")? * 1000;
        inside(ordinal, || Ok(Hip { ordinal, stream: create_low_priority_stream()?, functions: load_kernels() }))
    }

    /// Launches one thread of the kernel.
    fn launch(&self, kernel: usize, stream: usize, arguments: &mut [*mut c_void]) -> Result<()> {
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
        self.launch(self.functions.clone()?.clock, self.stream, &mut [(&raw mut cells).cast()])
    }

    fn launch_stamp(&self, stream: usize, mut arguments: StampArguments) -> Result<()> {
        self.launch(self.functions.clone()?.stamp, stream, &mut arguments.pointers())
    }

    fn is_capturing(&self, stream: usize) -> bool {
        is_capturing(stream) == Ok(true)
    }

    /// `HipGuard` can't see what becomes of a stream that belongs to one thread.
    fn can_poll(&self, stream: usize) -> bool {
        stream != STREAM_PER_THREAD
    }

    fn create_event(&self) -> Result<Event> {
        inside(self.ordinal, || {
            let mut event = 0;
            call!(c"hipEventCreateWithFlags"(&mut event => *mut usize, EVENT_DISABLE_TIMING => u32))?;
            Ok(Event(event))
        })
    }

    fn record_event(&self, event: Event, stream: usize) -> Result<()> {
        let record = || call!(c"hipEventRecord"(event.0 => usize, stream => usize));
        if current()? as i32 == self.ordinal { record() } else { inside(self.ordinal, record) }
    }

    fn with_queries(&self, body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        inside(self.ordinal, body)
    }

    fn is_reached(&self, event: Event) -> Result<bool> {
        match call_driver!(find, c"hipEventQuery"(event.0 => usize))? {
            NOT_READY => Ok(false),
            status => check(c"hipEventQuery", status).map(|()| true),
        }
    }
}
