//! Stands in for HIP's functions that begin a capture or destroy a stream. `HipGuard` says why.
#![allow(non_snake_case)]

use crate::base::library;
use crate::front::runtime;
use crate::record::gpu::hip;
use std::ffi::CStr;

/// `hipErrorNotSupported`.
const NOT_SUPPORTED: i32 = 801;

/// The function that the job would have called without us.
fn real(name: &CStr) -> Option<usize> {
    let next = library::look_up(libc::RTLD_NEXT as usize, name);
    library::clear_error();
    next.or_else(|| hip::find(name).ok()).filter(|&address| !library::is_ours(address))
}

fn begin_capture(stream: usize, real: impl FnOnce() -> i32) -> i32 {
    match runtime::existing() {
        Some(runtime) => runtime.recording.poller.hip.begin_capture(stream, real),
        None => real(),
    }
}

fn destroy(stream: usize, real: impl FnOnce() -> i32) -> i32 {
    runtime::notify(|runtime| runtime.recording.poller.forget_stream(&runtime.recording.devices, stream));
    real()
}

macro_rules! stand_in {
    ($($around:ident: fn $name:ident($stream:ident $(, $argument:ident: $type:ty)*) = $symbol:literal;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($stream: usize $(, $argument: $type)*) -> i32 {
            let Some(function) = real($symbol) else { return NOT_SUPPORTED };
            // SAFETY: the job gives these arguments to a function of this type.
            $around($stream, || unsafe {
                std::mem::transmute::<usize, unsafe extern "C" fn(usize $(, $type)*) -> i32>(function)($stream $(, $argument)*)
            })
        }
    )*};
}

stand_in! {
    begin_capture: fn hipStreamBeginCapture(stream, mode: i32) = c"hipStreamBeginCapture";
    begin_capture: fn hipStreamBeginCapture_spt(stream, mode: i32) = c"hipStreamBeginCapture_spt";
    begin_capture: fn hipStreamBeginCaptureToGraph(stream, graph: usize, nodes: usize, edges: usize, count: usize, mode: i32)
        = c"hipStreamBeginCaptureToGraph";
    destroy: fn hipStreamDestroy(stream) = c"hipStreamDestroy";
}
