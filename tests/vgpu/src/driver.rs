//! The CUDA driver API. A context is its device's index plus one.

use crate::ptx::{Arguments, Function, Launch, Program, Shape};
use crate::status::{self, INVALID_DEVICE, INVALID_VALUE, NO_DEVICE, NOT_FOUND};
use crate::stream::Stream;
use crate::{device, memory};
use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

static REGISTERED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The devices that were current before each `cuCtxPushCurrent`.
    static PUSHED: RefCell<Vec<i32>> = const { RefCell::new(Vec::new()) };
}

#[repr(C)]
pub struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
}

/// Looks a driver function up by its name without a version, as `cuGetProcAddress` does. Null if there is none.
pub unsafe fn entry_point(name: *const c_char) -> *mut c_void {
    // SAFETY: `name` is a C string, and `tests/vgpu/run` makes libcuda.so.1 this very library.
    unsafe {
        let this = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        let second = libc::dlsym(this, [CStr::from_ptr(name).to_bytes(), b"_v2\0"].concat().as_ptr().cast());
        if second.is_null() { libc::dlsym(this, name) } else { second }
    }
}

export! {
    fn cuInit(_: u32) { if *device::COUNT == 0 { return NO_DEVICE } }
    fn cuDriverGetVersion(version: *mut i32) { *version = device::VERSION }
    fn cuGetProcAddress(name: *const c_char, function: *mut *mut c_void) {
        *function = entry_point(name);
        if (*function).is_null() { return NOT_FOUND }
    }
    fn cuGetErrorString(code: i32, text: *mut *const c_char) { *text = status::describe(code).as_ptr() }
    fn cuGetErrorName(_: i32, text: *mut *const c_char) { *text = c"CUDA_ERROR_VGPU".as_ptr() }

    fn cuDeviceGetCount(count: *mut i32) { *count = *device::COUNT }
    fn cuDeviceGet(device: *mut i32, index: i32) {
        if !(0..*device::COUNT).contains(&index) { return INVALID_DEVICE }
        *device = index;
    }
    fn cuDeviceGetAttribute(value: *mut i32, which: i32, _: i32) { *value = device::attribute(which) }
    fn cuDeviceGetName(name: *mut c_char, size: i32, _: i32) { device::write_text(name, size, device::NAME) }
    fn cuDeviceGetPCIBusId(text: *mut c_char, size: i32, index: i32) {
        device::write_text(text, size, &format!("0000:{:02x}:00.0", device::FIRST_BUS + index));
    }
    fn cuDeviceGetUuid(uuid: *mut [u8; 16], index: i32) { *uuid = [index as u8 + 1; 16] }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, index: i32) {
        device::activate(index);
        *context = index as usize + 1;
    }
    fn cuDevicePrimaryCtxGetState(index: i32, flags: *mut u32, active: *mut i32) {
        *flags = 0;
        *active = device::is_active(index).into();
    }
    fn cuCtxGetCurrent(context: *mut usize) { *context = (device::CURRENT.get() + 1) as usize }
    fn cuCtxSetCurrent(context: usize) { device::CURRENT.set(context as i32 - 1) }
    fn cuCtxPushCurrent_v2(context: usize) {
        PUSHED.with_borrow_mut(|pushed| pushed.push(device::CURRENT.replace(context as i32 - 1)));
    }
    fn cuCtxPopCurrent_v2(popped: *mut usize) {
        crate::set_if_wanted(popped, (device::CURRENT.get() + 1) as usize);
        device::CURRENT.set(PUSHED.with_borrow_mut(Vec::pop).unwrap_or_else(|| lacks!("no context was pushed")));
    }
    fn cuCtxGetDevice(index: *mut i32) { *index = device::CURRENT.get() }
    fn cuCtxGetId(context: usize, id: *mut u64) { *id = context as u64 }

    fn cuMemAlloc_v2(address: *mut usize, size: usize) { *address = memory::allocate(size) }
    fn cuMemHostRegister_v2(_: usize, size: usize, _: u32) {
        crate::graph::check_allocation();
        REGISTERED.fetch_add(size, Ordering::Relaxed);
    }
    // Not CUDA's: how much was pinned through that function, which NCCL doesn't use.
    fn vgpuRegisteredBytes(size: *mut usize) { *size = REGISTERED.load(Ordering::Relaxed) }
    fn cuMemHostGetDevicePointer_v2(address: *mut usize, host: usize, _: u32) { *address = host }
    fn cuMemGetAllocationGranularity(size: *mut usize) { *size = 2 << 20 }
    fn cuMemGetAddressRange_v2(base: *mut usize, size: *mut usize, address: usize) {
        let Some(found) = memory::find(address) else { return NOT_FOUND };
        if !base.is_null() { *base = found.base }
        if !size.is_null() { *size = found.size }
    }
    // Only the device's ordinal, which is taken to be the thread's.
    fn cuPointerGetAttribute(index: *mut i32, _: i32, address: usize) {
        if memory::find(address).is_none() { return INVALID_VALUE }
        return cuCtxGetDevice(index);
    }
    fn cuMemRetainAllocationHandle() { return INVALID_VALUE }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, size: usize, stream: usize) { Stream::get(stream).copy(to, from, size) }

    fn cuModuleLoadData(module: *mut &'static Program, text: *const c_char) {
        *module = Program::from_text(CStr::from_ptr(text).to_string_lossy().into_owned());
    }
    // The file is PTX.
    fn cuModuleLoad(module: *mut &'static Program, path: *const c_char) {
        let Ok(text) = std::fs::read_to_string(&*CStr::from_ptr(path).to_string_lossy()) else { return NOT_FOUND };
        *module = Program::from_text(text);
    }
    // Only for a variable that holds an address.
    fn cuModuleGetGlobal_v2(address: *mut usize, size: *mut usize, module: &'static Program, name: *const c_char) {
        let Some(found) = module.variable(&CStr::from_ptr(name).to_string_lossy()) else { return NOT_FOUND };
        *address = found;
        crate::set_if_wanted(size, size_of::<usize>());
    }
    fn cuModuleGetFunction(function: *mut &'static Function, module: &'static Program, name: *const c_char) {
        *function = module.kernel(&CStr::from_ptr(name).to_string_lossy());
    }
    fn cuLaunchKernel(
        function: &'static Function, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: usize, each: *const *const u8, extra: *const usize,
    ) {
        let config = LaunchConfig { grid: [grid_x, grid_y, grid_z], block: [block_x, block_y, block_z], shared_bytes, stream };
        return cuLaunchKernelEx(&config, function, each, extra);
    }
    fn cuLaunchKernelEx(config: &LaunchConfig, function: &'static Function, each: *const *const u8, extra: *const usize) {
        // `extra` is {BUFFER_POINTER, address, BUFFER_SIZE, address of the size, END}.
        let arguments = match extra.is_null() {
            true => Arguments::Each(each),
            false => Arguments::Packed(std::slice::from_raw_parts(*extra.add(1) as _, *(*extra.add(3) as *const usize))),
        };
        let shape = Shape::new(config.grid, config.block, config.shared_bytes as usize);
        Stream::get(config.stream).launch(function.name, Launch::new(function, shape, arguments));
    }
}
