//! The C API. Pointers are valid or null, as kernels/cclscope/abi.h says; handles are looked up, never trusted.

use crate::runtime::{self, Runtime};
use crate::{Result, comm, comms, exit, host_queue, names, spans};
use cclscope_capture::{
    self as capture, Backend, CommId, CommRank, End, EventMask, HostEvent, HostNanos, Op, Transfer, abi,
};
use std::ffi::{CStr, c_char, c_void};

static API: abi::cclscope_api = abi::cclscope_api {
    size: size_of::<abi::cclscope_api>() as u64,
    name: Some(name),
    recorder: Some(recorder),
    host_begin: Some(spans::begin),
    host_end: Some(spans::end),
    host_mark: Some(spans::mark),
    comm_open: Some(comm_open),
    comm_close: Some(comm_close),
    call_begin: Some(call_begin),
    call_end: Some(call_end),
    work: Some(work),
    transfer: Some(transfer),
    call_done: Some(call_done),
    span_tags: Some(span_tags),
    stream_begin: Some(stream_begin),
    stream_end: Some(spans::end_on_stream),
    step: Some(step),
    rank_tags: Some(rank_tags),
    role: Some(role),
    warn: Some(warn),
    step_on_stream: Some(step_on_stream),
    flush: Some(exit::flush),
};

#[unsafe(no_mangle)]
extern "C" fn cclscope_get_api(version: u32) -> Option<&'static abi::cclscope_api> {
    (version == abi::CCLSCOPE_ABI_VERSION).then_some(&API)
}

fn backend(number: u32) -> Result<Backend> {
    match number {
        abi::CCLSCOPE_BACKEND_HOST => Ok(Backend::Host),
        abi::CCLSCOPE_BACKEND_CUDA => Ok(Backend::Cuda),
        abi::CCLSCOPE_BACKEND_HIP => Ok(Backend::Hip),
        _ => Err(format!("there is no back end {number}")),
    }
}

unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: it is a C string if it isn't null.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned() }
}

/// Runs `body` on what `pointer` points to, if it does.
unsafe fn with_argument<A, T: Default>(pointer: *const A, body: impl FnOnce(&'static Runtime, &A) -> Result<T>) -> T {
    // SAFETY: it is valid if it isn't null.
    unsafe { pointer.as_ref() }.map(|argument| runtime::with(|runtime| body(runtime, argument))).unwrap_or_default()
}

unsafe fn answer<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: it is valid if it isn't null.
        unsafe { pointer.write(value) };
    }
}

unsafe extern "C" fn name(key: u32, name: *const c_char) {
    // SAFETY: here and below, the caller keeps to abi.h.
    names::add(key, &unsafe { text(name) });
}

unsafe extern "C" fn recorder(number: u32, stream: *mut c_void, blocks: u32, recorder: *mut abi::cclscope_recorder) {
    unsafe { answer(recorder, runtime::with(|runtime| runtime.recorder(backend(number)?, stream as usize, blocks))) };
}

unsafe extern "C" fn span_tags(tags: *const c_char) {
    spans::tags(unsafe { text(tags) });
}

extern "C" fn stream_begin(number: u32, stream: *mut c_void) {
    runtime::with(|runtime| spans::begin_on_stream(runtime, backend(number)?, stream as usize));
}

extern "C" fn step(number: u64) {
    runtime::with(|runtime| Ok(spans::step(runtime, number)));
}

extern "C" fn step_on_stream(number: u64, backend_number: u32, stream: *mut c_void) {
    runtime::with(|runtime| spans::step_on_stream(runtime, number, backend(backend_number)?, stream as usize));
}

unsafe extern "C" fn rank_tags(tags: *const c_char) {
    runtime::with(|runtime| {
        runtime.tag_rank(unsafe { text(tags) });
        Ok(())
    });
}

extern "C" fn role(key: u32) {
    spans::ROLE.set(key);
}

unsafe extern "C" fn warn(words: *const c_char) {
    runtime::with(|runtime| {
        runtime.tell(unsafe { text(words) });
        Ok(())
    });
}

unsafe extern "C" fn comm_open(info: *const abi::cclscope_comm_info, channels: *mut abi::cclscope_channel) -> u32 {
    unsafe {
        with_argument(info, |runtime, info| {
            let channels = if channels.is_null() {
                &mut []
            } else {
                std::slice::from_raw_parts_mut(channels, info.channels as usize)
            };
            let is_on_gpu = info.backend != abi::CCLSCOPE_BACKEND_HOST;
            let (library, path) = (text(info.library), is_on_gpu.then(|| runtime.plugin.yield_to_probes()).flatten());
            if path.is_some() || ["NCCL ", "RCCL ", "MSCCL "].iter().any(|name| library.starts_with(name)) {
                runtime.watchlist.found_probes();
            }
            let device = runtime.device(backend(info.backend)?)?;
            let (handle, id, rank, path) =
                (comms::claim_handle(), CommId(info.id), CommRank(info.rank), path.unwrap_or_default());
            let meta = capture::Comm { handle, id, rank, size: info.size, library, path, ..Default::default() };
            runtime.start_using(&runtime.comms.open(runtime, meta, device, channels)?.device);
            Ok(handle)
        })
    }
}

extern "C" fn comm_close(comm: u32) {
    runtime::with(|runtime| {
        if let Some(comm) = runtime.comms.close(runtime, comm) {
            runtime.stop_using(&comm.device);
        }
        Ok(())
    });
}

unsafe extern "C" fn call_begin(comm: u32, info: *const abi::cclscope_call_info, call: *mut abi::cclscope_call) {
    let begin = |runtime: &Runtime, info: &_| {
        Ok(runtime.comms.get(comm).map(|comm| comm.begin_call(runtime, info)).unwrap_or_default())
    };
    unsafe { answer(call, with_argument(info, begin)) };
}

unsafe extern "C" fn call_end(call: *const abi::cclscope_call) {
    let end = |runtime: &Runtime, call: &abi::cclscope_call| {
        if EventMask(call.events).has(abi::CCLSCOPE_EVENTS_CALL) {
            host_queue::record(runtime, HostEvent::CallEnd);
        }
        Ok(())
    };
    unsafe { with_argument(call, end) };
}

unsafe extern "C" fn work(call: *const abi::cclscope_call, info: *const abi::cclscope_work_info) -> u64 {
    unsafe {
        let Some(info) = info.as_ref().filter(|info| !info.parts.is_null()) else { return 0 };
        let parts = std::slice::from_raw_parts(info.parts, info.part_count as usize);
        with_argument(call, |runtime, call| {
            Ok(runtime.comms.get(call.comm).map_or(0, |comm| comm.plan_work(runtime, call, info, parts)))
        })
    }
}

unsafe extern "C" fn transfer(call: *const abi::cclscope_call, transfer: *const abi::cclscope_transfer) {
    let Some(&abi::cclscope_transfer { bytes, channel, peer, step, is_send, is_end }) = (unsafe { transfer.as_ref() })
    else {
        return;
    };
    let record = |runtime: &Runtime, call: &abi::cclscope_call| {
        let (comm, rank, op, peer) = (CommId(call.comm_id), CommRank(call.rank), Op(call.op), CommRank(peer));
        let (is_send, is_end) = (is_send != 0, is_end != 0);
        host_queue::record(
            runtime,
            HostEvent::Transfer(Transfer {
                comm,
                rank,
                op,
                seq: call.seq,
                channel,
                peer,
                step,
                bytes,
                is_send,
                is_end,
            }),
        );
        Ok(())
    };
    unsafe { with_argument(call, record) };
}

unsafe extern "C" fn call_done(call: *const abi::cclscope_call, started: u64, end: u32) {
    let end = [End::ByNow, End::Now].get(end as usize).copied().unwrap_or(End::Unknown);
    let record = |runtime: &Runtime, call: &abi::cclscope_call| {
        if EventMask(call.events).has(abi::CCLSCOPE_EVENTS_COLLECTIVE) {
            host_queue::record(
                runtime,
                HostEvent::Done { call: comm::stored(call), started: HostNanos(started as i64), end },
            );
        }
        Ok(())
    };
    unsafe { with_argument(call, record) };
}
