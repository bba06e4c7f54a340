//! Keeps our queries of HIP events from harming the job.
//!
//! From ROCm 6.3, `hipEventQuery` looks at the stream on which the event was recorded. If that stream has since begun a
//! capture, the query invalidates the capture, and if it was destroyed, the query reads freed memory. So the runtime
//! stands in for the functions that begin a capture or destroy a stream, and they take turns with the queries.
#![allow(non_snake_case)]

use super::hip;
use crate::runtime;
use crate::{library, os};
use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard};

/// `hipErrorNotSupported`.
const NOT_SUPPORTED: i32 = 801;

#[derive(Default)]
pub struct HipGuard(Mutex<Streams>);

#[derive(Default)]
pub struct Streams {
    /// Those on which a capture began, and may still be going on.
    capturing: Vec<usize>,
}

impl HipGuard {
    /// No capture begins and no stream is destroyed while this is held. None during a capture, which any stream may
    /// join at any moment.
    pub fn hold(&self) -> Option<MutexGuard<'_, Streams>> {
        let mut streams = os::lock(&self.0);
        streams.capturing.retain(|&stream| hip::is_capturing(stream) == Ok(true));
        streams.capturing.is_empty().then_some(streams)
    }
}

impl Streams {
    /// Whether the stream's events may be queried now, or an error if they never may. It also covers a job whose calls
    /// don't come through the functions below, except for the moment between this check and the query.
    pub fn may_query(&self, stream: usize) -> crate::Result<bool> {
        hip::is_capturing(stream).map(|is_capturing| !is_capturing)
    }
}

/// The function that the job would have called without us.
fn real(name: &CStr) -> Option<usize> {
    let next = library::look_up(libc::RTLD_NEXT as usize, name);
    library::clear_error();
    let is_ours =
        |address| library::Object::at(address).is_some_and(|object| object.base == library::own_object().base);
    next.or_else(|| hip::find(name).ok()).filter(|&address| !is_ours(address))
}

fn begin_capture(stream: usize, real: impl FnOnce() -> i32) -> i32 {
    let Some(runtime) = runtime::if_started(|runtime| Ok(Some(runtime))) else { return real() };
    let mut streams = os::lock(&runtime.poller.hip.0);
    let status = real();
    if status == 0 && !streams.capturing.contains(&stream) {
        streams.capturing.push(stream);
    }
    status
}

fn destroy(stream: usize, real: impl FnOnce() -> i32) -> i32 {
    runtime::notify(|runtime| runtime.poller.forget_stream(runtime, stream));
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
