//! The C API. Pointers are valid or null, as kernels/cclscope/abi.h says; handles are looked up, never trusted.

use super::interposers;
use super::runtime::{self, Runtime};
use super::teams;
use crate::Result;
use crate::base::host_queue::CallEvent;
use crate::base::names;
use crate::record::comm::{Numbered, rank_of};
use crate::record::{comms, hooked, scope, spans, waits};
use cclscope_capture::hooked::Tokens;
use cclscope_capture::streams::{GpuEvent, GpuStream};
use cclscope_capture::{
    self as capture, Backend, Call, CommId, CommRank, End, EventMask, HostEvent, HostNanos, Op, Transfer, abi,
};
use std::ffi::{CStr, c_char, c_void};

/// How the names begin of the libraries whose functions the interposers stand in for.
const INTERPOSED_LIBRARIES: [&str; 3] = ["NCCL ", "RCCL ", "MSCCL "];

static API: abi::cclscope_api = abi::cclscope_api {
    size: size_of::<abi::cclscope_api>() as u64,
    name: Some(name),
    recorder: Some(recorder),
    host_begin: Some(host_begin),
    host_end: Some(host_end),
    host_mark: Some(host_mark),
    comm_open: Some(comm_open),
    comm_close: Some(comm_close),
    call_begin: Some(call_begin),
    call_end: Some(call_end),
    work: Some(work),
    transfer: Some(transfer),
    call_done: Some(call_done),
    span_tags: Some(span_tags),
    stream_begin: Some(stream_begin),
    stream_end: Some(stream_end),
    step: Some(step),
    rank_tags: Some(rank_tags),
    role: Some(role),
    warn: Some(warn),
    step_on_stream: Some(step_on_stream),
    flush: Some(runtime::flush),
    event_record: Some(event_record),
    event_wait: Some(event_wait),
    handover_begin: Some(handover_begin),
    handover_end: Some(handover_end),
    hooked_open: Some(hooked_open),
    hooked_begin: Some(hooked_begin),
    hooked_end: Some(hooked_end),
    team_open: Some(team_open),
    team_publish: Some(teams::publish),
    team_anchor: Some(teams::anchor),
    team_anchor_modules: Some(teams::anchor_modules),
    nccl_comm_id: Some(teams::nccl_comm_id),
};

#[unsafe(no_mangle)]
extern "C" fn cclscope_get_api(version: u32) -> Option<&'static abi::cclscope_api> {
    (version == abi::CCLSCOPE_ABI_VERSION).then_some(&API)
}

fn backend_of(number: u32) -> Result<Backend> {
    match number {
        abi::CCLSCOPE_BACKEND_HOST => Ok(Backend::Host),
        abi::CCLSCOPE_BACKEND_CUDA => Ok(Backend::Cuda),
        abi::CCLSCOPE_BACKEND_HIP => Ok(Backend::Hip),
        _ => Err(format!("there is no back end {number}")),
    }
}

fn numbered(call: &abi::cclscope_call) -> Numbered {
    let abi::cclscope_call { comm, op, datatype, seq, bytes, peer, events, .. } = *call;
    Numbered { call: Call { comm, op: Op(op), datatype, seq, bytes, peer: rank_of(peer) }, events: EventMask(events) }
}

unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: it is a C string if it isn't null.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned() }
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

unsafe extern "C" fn recorder(backend: u32, stream: *mut c_void, blocks: u32, recorder: *mut abi::cclscope_recorder) {
    let rings = runtime::with(|runtime| runtime.recording.recorder(backend_of(backend)?, stream as usize, blocks));
    unsafe { answer(recorder, rings) };
}

extern "C" fn host_begin(name: u32) {
    let is_skipped = runtime::with_base(|base| spans::record_unless_paused(base, HostEvent::SpanBegin { name }));
    spans::enter(name, is_skipped);
}

extern "C" fn host_end(bytes: u64) {
    runtime::with_base(|base| spans::record_for_innermost(base, HostEvent::SpanEnd { bytes }));
    spans::leave();
}

extern "C" fn host_mark(name: u32) {
    runtime::with_base(|base| spans::record_unless_paused(base, HostEvent::Mark { name }));
}

unsafe extern "C" fn span_tags(tags: *const c_char) {
    runtime::with_base(|base| spans::record_for_innermost(base, HostEvent::Tags(unsafe { text(tags) })));
}

extern "C" fn stream_begin(backend: u32, stream: *mut c_void) {
    runtime::with(|runtime| spans::begin_on_stream(&runtime.recording, backend_of(backend)?, stream as usize));
}

extern "C" fn stream_end() {
    runtime::notify(|runtime| spans::end_on_stream(&runtime.recording));
}

extern "C" fn step(number: u64) {
    runtime::with_base(|base| spans::step(base, number));
}

extern "C" fn step_on_stream(number: u64, backend: u32, stream: *mut c_void) {
    runtime::with(|runtime| spans::step_on_stream(&runtime.recording, number, backend_of(backend)?, stream as usize));
}

unsafe extern "C" fn rank_tags(tags: *const c_char) {
    runtime::with(|runtime| {
        runtime.recording.tag_rank(unsafe { text(tags) });
        Ok(())
    });
}

extern "C" fn role(key: u32) {
    scope::ROLE.set(key);
}

unsafe extern "C" fn warn(words: *const c_char) {
    runtime::with_base(|base| base.tell(unsafe { text(words) }));
}

unsafe extern "C" fn comm_open(info: *const abi::cclscope_comm_info, channels: *mut abi::cclscope_channel) -> u32 {
    let Some(info) = (unsafe { info.as_ref() }) else { return 0 };
    let channels = if channels.is_null() {
        &mut []
    } else {
        unsafe { std::slice::from_raw_parts_mut(channels, info.channels as usize) }
    };
    runtime::with(|runtime| open_comm(runtime, info, unsafe { text(info.library) }, channels))
}

fn new_comm(info: &abi::cclscope_comm_info, library: String) -> capture::Comm {
    capture::Comm {
        handle: comms::claim_handle(),
        id: CommId(info.id),
        rank: CommRank(info.rank),
        size: info.size,
        library,
        ..Default::default()
    }
}

fn open_comm(
    runtime: &'static Runtime,
    info: &abi::cclscope_comm_info,
    library: String,
    channels: &mut [abi::cclscope_channel],
) -> Result<u32> {
    let recording = &runtime.recording;
    let path = if info.backend == abi::CCLSCOPE_BACKEND_HOST { None } else { runtime.plugin.yield_to_probes() };
    if path.is_some() || INTERPOSED_LIBRARIES.iter().any(|name| library.starts_with(name)) {
        runtime.watchlist.found_probes();
    }
    let device = recording.devices.current(&recording.base, backend_of(info.backend)?)?;
    let meta = capture::Comm { path: path.unwrap_or_default(), ..new_comm(info, library) };
    let comm = recording.open_comm(meta, device, channels)?;
    recording.start_using(&comm.device);
    Ok(comm.meta.handle)
}

unsafe extern "C" fn team_open(info: *const abi::cclscope_comm_info) -> u64 {
    let Some(info) = (unsafe { info.as_ref() }) else { return 0 };
    runtime::with(|runtime| {
        let recording = &runtime.recording;
        let device = recording.devices.current(&recording.base, backend_of(info.backend)?)?;
        recording.open_team(new_comm(info, unsafe { text(info.library) }), device, info.channels as usize)
    })
}

extern "C" fn comm_close(comm: u32) {
    runtime::with(|runtime| {
        if let Some(comm) = runtime.recording.close_comm(comm) {
            runtime.recording.stop_using(&comm.device);
        }
        Ok(())
    });
}

unsafe extern "C" fn call_begin(comm: u32, info: *const abi::cclscope_call_info, call: *mut abi::cclscope_call) {
    let begun = unsafe { info.as_ref() }.and_then(|info| runtime::with(|runtime| Ok(begin_call(runtime, comm, info))));
    unsafe { answer(call, begun.unwrap_or_default()) };
}

fn begin_call(runtime: &Runtime, handle: u32, info: &abi::cclscope_call_info) -> Option<abi::cclscope_call> {
    let comm = runtime.recording.comms.get(handle)?;
    if comm.device.has_driver() {
        hooked::note_other_call();
    }
    let op = Op(info.op as u8);
    let bytes = comm.bytes(op, info.count, info.element_size);
    let Numbered { call, events } = comm.number(runtime.base(), op, info.datatype as u8, bytes, rank_of(info.peer));
    if events.has(abi::CCLSCOPE_EVENTS_CALL) {
        let stream = interposers::passing_stream().map(|handle| comm.device.stream(handle));
        waits::record_call(runtime.base(), CallEvent::Begin(call), stream);
    }
    Some(abi::cclscope_call {
        comm_id: comm.meta.id.0,
        seq: call.seq,
        bytes,
        comm: handle,
        rank: comm.meta.rank.0,
        peer: info.peer,
        op: op.0,
        datatype: call.datatype,
        events: events.0,
        reserved: 0,
    })
}

unsafe extern "C" fn call_end(call: *const abi::cclscope_call) {
    let Some(call) = (unsafe { call.as_ref() }) else { return };
    runtime::with_base(|base| {
        if EventMask(call.events).has(abi::CCLSCOPE_EVENTS_CALL) {
            base.record(HostEvent::CallEnd);
        }
    });
}

unsafe extern "C" fn work(call: *const abi::cclscope_call, info: *const abi::cclscope_work_info) -> u64 {
    let Some(call) = (unsafe { call.as_ref() }) else { return 0 };
    let Some(info) = unsafe { info.as_ref() }.filter(|info| !info.parts.is_null()) else { return 0 };
    let parts = unsafe { std::slice::from_raw_parts(info.parts, info.part_count as usize) };
    runtime::with(|runtime| {
        let comm = runtime.recording.comms.get(call.comm);
        Ok(comm.and_then(|comm| comm.plan_work(runtime.base(), numbered(call), info, parts)).unwrap_or(0))
    })
}

unsafe extern "C" fn transfer(call: *const abi::cclscope_call, transfer: *const abi::cclscope_transfer) {
    let Some(call) = (unsafe { call.as_ref() }) else { return };
    let Some(transfer) = (unsafe { transfer.as_ref() }) else { return };
    let transfer = Transfer {
        comm: CommId(call.comm_id),
        rank: CommRank(call.rank),
        op: Op(call.op),
        seq: call.seq,
        channel: transfer.channel,
        peer: CommRank(transfer.peer),
        step: transfer.step,
        bytes: transfer.bytes,
        is_send: transfer.is_send != 0,
        is_end: transfer.is_end != 0,
    };
    runtime::with_base(|base| base.record(HostEvent::Transfer(transfer)));
}

unsafe extern "C" fn call_done(call: *const abi::cclscope_call, started: u64, end: u32) {
    let Some(Numbered { call, events }) = unsafe { call.as_ref() }.map(numbered) else { return };
    let end = match end {
        0 => End::ByNow,
        1 => End::Now,
        _ => End::Unknown,
    };
    runtime::with_base(|base| {
        if events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE) {
            base.record(HostEvent::Done { call, started: HostNanos(started as i64), end });
        }
    });
}

fn gpu_stream(ordinal: u32, handle: *mut c_void) -> GpuStream {
    GpuStream { ordinal, handle: handle as u64 }
}

// A wait is no reason to start a recording.

extern "C" fn event_record(device: u32, stream: *mut c_void) -> u64 {
    let event = runtime::if_started(|runtime| Ok(waits::record_event(runtime.base(), gpu_stream(device, stream))));
    event.map_or(0, |event| event.0)
}

extern "C" fn event_wait(device: u32, stream: *mut c_void, event: u64) {
    if event != 0 {
        runtime::notify(|runtime| waits::wait_for_event(runtime.base(), gpu_stream(device, stream), GpuEvent(event)));
    }
}

extern "C" fn handover_begin(device: u32, stream: *mut c_void) -> u32 {
    runtime::if_started(|runtime| Ok(waits::begin_handover(runtime.base(), gpu_stream(device, stream)))).into()
}

extern "C" fn handover_end() -> u64 {
    runtime::if_started(|runtime| Ok(waits::end_handover(runtime.base()))).map_or(0, |event| event.0)
}

unsafe extern "C" fn hooked_open(info: *const abi::cclscope_comm_info, device: u32) -> u32 {
    let Some(info) = (unsafe { info.as_ref() }) else { return 0 };
    runtime::with(|runtime| {
        let meta = capture::Comm { hooked: true, ..new_comm(info, unsafe { text(info.library) }) };
        hooked::open(&runtime.recording, meta, backend_of(info.backend)?, device)
    })
}

extern "C" fn hooked_begin(comm: u32, op: u32, datatype: u32, bytes: u64, stream: *mut c_void, is_timed: u32) {
    let request = hooked::Request {
        op: Op(op as u8),
        datatype: datatype as u8,
        bytes,
        stream: stream as usize,
        is_timed: is_timed != 0,
    };
    runtime::with(|runtime| {
        if let Some(comm) = runtime.recording.comms.get(comm) {
            hooked::begin(&runtime.recording, comm, request);
        }
        Ok(())
    });
}

fn stored_tokens(tokens: &abi::cclscope_tokens) -> Tokens {
    let abi::cclscope_tokens { token_bytes, own, received, for_experts, busiest_expert, for_busiest_expert } = *tokens;
    Tokens { token_bytes, own, received, for_experts, busiest_expert, for_busiest_expert }
}

unsafe extern "C" fn hooked_end(outcome: u32, bytes: u64, tokens: *const abi::cclscope_tokens) {
    let tokens = unsafe { tokens.as_ref() }.map(stored_tokens);
    runtime::notify(|runtime| hooked::end(&runtime.recording, hooked::Reply { outcome, bytes, tokens }));
}
