//! The profiler plugin's tables, which the library looks up. There is one for each version of the ABI, since
//! the library's adapters for older versions lose data.
//!
//! Every function reports success, since some releases drop the plugin for the whole process after one failure.
#![allow(non_upper_case_globals)]

use super::plugin::abi::{self, Identity};
use super::plugin::{Handle, Introduction, proxy};
use super::{interposers, runtime};
use std::ffi::c_char;
use std::sync::atomic::AtomicI32;

type MaskPlace = Option<&'static AtomicI32>;
/// Version 8 adds an argument to `init` and one to `stopEvent`, which we have no use for.
#[repr(C)]
struct Table<Init> {
    name: &'static c_char,
    init: Init,
    start: unsafe extern "C" fn(u64, Option<&mut u64>, *const u8) -> i32,
    stop: extern "C" fn(u64) -> i32,
    state: unsafe extern "C" fn(u64, u32, *const u8) -> i32,
    finalize: extern "C" fn(u64) -> i32,
}

type InitV1 = extern "C" fn(Option<&mut u64>, MaskPlace) -> i32;
type InitV4 = extern "C" fn(Option<&mut u64>, MaskPlace, usize, u64, i32, u32, u32) -> i32;
type InitV5 = extern "C" fn(Option<&mut u64>, u64, MaskPlace, usize, i32, u32, u32) -> i32;

const fn table<const VERSION: u8, Init>(init: Init) -> Table<Init> {
    // SAFETY: the literal is there for good.
    let name = unsafe { &*c"cclscope".as_ptr() };
    Table { name, init, start: start::<VERSION>, stop: stop::<VERSION>, state: state::<VERSION>, finalize }
}

#[unsafe(no_mangle)]
static ncclProfiler_v1: Table<InitV1> = table::<1, _>(init_v1::<1>);
#[unsafe(no_mangle)]
static ncclProfiler_v2: Table<InitV1> = table::<2, _>(init_v1::<2>);
#[unsafe(no_mangle)]
static ncclProfiler_v3: Table<InitV1> = table::<3, _>(init_v1::<3>);
#[unsafe(no_mangle)]
static ncclProfiler_v4: Table<InitV4> = table::<4, _>(init_v4);
#[unsafe(no_mangle)]
static ncclProfiler_v5: Table<InitV5> = table::<5, _>(init_v5::<5>);
#[unsafe(no_mangle)]
static ncclProfiler_v6: Table<InitV5> = table::<6, _>(init_v5::<6>);
#[unsafe(no_mangle)]
static ncclProfiler_v7: Table<InitV5> = table::<7, _>(init_v5::<7>);
#[unsafe(no_mangle)]
static ncclProfiler_v8: Table<InitV5> = table::<8, _>(init_v5::<8>);

fn init(version: u8, context: Option<&mut u64>, mask: MaskPlace, identity: Option<Identity>) -> i32 {
    if let (Some(context), Some(mask)) = (context, mask) {
        let address = std::ptr::from_mut(context) as usize;
        let introduction = Introduction { version, address, mask, identity, is_alone: !interposers::is_in_use() };
        *context = runtime::with(|runtime| runtime.plugin.open(&runtime.recording, introduction).map(Handle::encode));
    }
    0
}

extern "C" fn init_v1<const VERSION: u8>(context: Option<&mut u64>, mask: MaskPlace) -> i32 {
    init(VERSION, context, mask, None)
}

extern "C" fn init_v4(
    context: Option<&mut u64>,
    mask: MaskPlace,
    _name: usize,
    hash: u64,
    _hosts: i32,
    size: u32,
    rank: u32,
) -> i32 {
    init(4, context, mask, Some(Identity { hash, rank, size }))
}

extern "C" fn init_v5<const VERSION: u8>(
    context: Option<&mut u64>,
    hash: u64,
    mask: MaskPlace,
    _name: usize,
    _hosts: i32,
    size: u32,
    rank: u32,
) -> i32 {
    init(VERSION, context, mask, Some(Identity { hash, rank, size }))
}

unsafe extern "C" fn start<const VERSION: u8>(context: u64, handle: Option<&mut u64>, descriptor: *const u8) -> i32 {
    if let Some(handle) = handle {
        // SAFETY: the library keeps to this version of the ABI.
        *handle = match (Handle::decode(context), unsafe { abi::Event::<VERSION>::new(descriptor) }) {
            (Handle::Context(id), Some(event)) => {
                runtime::if_started(|runtime| Ok(runtime.plugin.start(&runtime.recording, id, event)))
            }
            _ => 0,
        };
    }
    0
}

extern "C" fn stop<const VERSION: u8>(handle: u64) -> i32 {
    runtime::notify(|runtime| runtime.plugin.stop(&runtime.recording, VERSION, handle));
    0
}

unsafe extern "C" fn state<const VERSION: u8>(handle: u64, state: u32, arguments: *const u8) -> i32 {
    // SAFETY: as in `start`.
    let value = || unsafe { abi::state_value::<VERSION>(arguments) }.unwrap_or(0);
    runtime::notify(|runtime| proxy::change_state(runtime.base(), VERSION, handle, state, value));
    0
}

extern "C" fn finalize(context: u64) -> i32 {
    if let Handle::Context(id) = Handle::decode(context) {
        runtime::notify(|runtime| runtime.plugin.close(&runtime.recording, id));
    }
    0
}
