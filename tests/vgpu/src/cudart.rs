//! The CUDA runtime API, for versions 11 and 12.

use crate::ptx::{Arguments, Function, Launch, Program, Shape};
use crate::status::{self, INVALID_DEVICE, INVALID_VALUE, NO_DEVICE};
use crate::stream::Stream;
use crate::{device, driver, fatbin, memory, torch};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Mutex;

const MEMORY_TYPE_HOST: i32 = 1;
const MEMORY_TYPE_DEVICE: i32 = 2;

/// Each kernel's program and name, by the address of its stub on the host.
static KERNELS: Mutex<BTreeMap<usize, (&'static Program, String)>> = Mutex::new(BTreeMap::new());
/// The same for each variable, by the address of its shadow on the host. A process's devices share one copy.
static VARIABLES: Mutex<BTreeMap<usize, (&'static Program, String)>> = Mutex::new(BTreeMap::new());

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Dim3([u32; 3]);

thread_local! {
    /// What `<<<grid, block, shared, stream>>>` said.
    static CONFIGURATION: Cell<(Dim3, Dim3, usize, usize)> = Cell::default();
}

#[repr(C)]
pub struct LaunchConfig {
    grid: Dim3,
    block: Dim3,
    shared_bytes: usize,
    stream: usize,
}

/// The start of `cudaFuncAttributes`.
#[repr(C)]
#[derive(Default)]
pub struct FunctionAttributes {
    shared_constant_and_local_bytes: [usize; 3],
    threads_per_block: i32,
    registers: i32,
    ptx_version: i32,
    binary_version: i32,
}

#[repr(C)]
pub struct PointerAttributes {
    kind: i32,
    device: i32,
    device_address: usize,
}

fn kernel(stub: usize) -> &'static Function {
    let found = KERNELS.lock().unwrap().get(&stub).cloned();
    let (program, name) = found.unwrap_or_else(|| lacks!("{stub:#x} is not a registered kernel"));
    program.kernel(&name)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn __cudaRegisterFatBinary(wrapper: &'static fatbin::Wrapper) -> &'static Program {
    Program::from_fatbin(wrapper)
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaGetErrorString(status: i32) -> *const c_char {
    status::describe(status).as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaGetErrorName(status: i32) -> *const c_char {
    if status == status::SUCCESS { c"cudaSuccess" } else { c"cudaErrorVgpu" }.as_ptr()
}

export! {
    fn __cudaRegisterFatBinaryEnd() {}
    fn __cudaUnregisterFatBinary() {}
    fn __cudaRegisterVar(program: &'static Program, shadow: usize, _: usize, name: *const c_char) {
        VARIABLES.lock().unwrap().insert(shadow, (program, CStr::from_ptr(name).to_string_lossy().into_owned()));
    }
    fn cudaGetSymbolAddress(address: *mut usize, shadow: usize) {
        let found = VARIABLES.lock().unwrap().get(&shadow).cloned();
        let Some(found) = found.and_then(|(program, name)| program.variable(&name)) else { return INVALID_VALUE };
        *address = found;
    }
    fn __cudaInitModule() {}
    fn __cudaRegisterFunction(program: &'static Program, stub: usize, _: usize, name: *const c_char) {
        KERNELS.lock().unwrap().insert(stub, (program, CStr::from_ptr(name).to_string_lossy().into_owned()));
    }
    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared_bytes: usize, stream: usize) {
        CONFIGURATION.set((grid, block, shared_bytes, stream));
    }
    fn __cudaPopCallConfiguration(grid: *mut Dim3, block: *mut Dim3, shared_bytes: *mut usize, stream: *mut usize) {
        (*grid, *block, *shared_bytes, *stream) = CONFIGURATION.get();
    }
    fn cudaLaunchKernel(stub: usize, grid: Dim3, block: Dim3, each: *const *const u8, shared_bytes: usize, stream: usize) {
        if let Some(kernel) = torch::Kernel::find(stub) {
            kernel.launch(grid.0, each, &Stream::get(stream));
            return status::SUCCESS;
        }
        let shape = Shape::new(grid.0, block.0, shared_bytes);
        let kernel = kernel(stub);
        Stream::get(stream).launch(kernel.name, Launch::new(kernel, shape, Arguments::Each(each)));
    }
    fn cudaLaunchKernelExC(config: &LaunchConfig, stub: usize, each: *const *const u8) {
        return cudaLaunchKernel(stub, config.grid, config.block, each, config.shared_bytes, config.stream);
    }
    fn cudaGetFuncBySymbol(function: *mut &'static Function, stub: usize) { *function = kernel(stub) }
    fn cudaFuncGetAttributes(attributes: *mut FunctionAttributes) {
        let version = device::CAPABILITY_MAJOR * 10;
        *attributes = FunctionAttributes { threads_per_block: 1024, ptx_version: version, binary_version: version, ..Default::default() };
    }
    fn cudaFuncSetAttribute() {}
    fn cudaGetDriverEntryPoint(name: *const c_char, function: *mut *mut c_void, _: u64, missing: *mut i32) {
        *function = driver::entry_point(name);
        if !missing.is_null() { *missing = (*function).is_null().into() }
    }
    fn cudaGetDriverEntryPointByVersion(name: *const c_char, function: *mut *mut c_void, _: u32, flags: u64, missing: *mut i32) {
        return cudaGetDriverEntryPoint(name, function, flags, missing);
    }
    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: *mut i32) { *blocks = 1 }

    fn cudaGetLastError() {}
    fn cudaPeekAtLastError() {}
    fn cudaDriverGetVersion(version: *mut i32) { *version = device::VERSION }
    fn cudaRuntimeGetVersion(version: *mut i32) { *version = device::VERSION }

    fn cudaGetDeviceCount(count: *mut i32) {
        *count = *device::COUNT;
        if *count == 0 { return NO_DEVICE }
    }
    fn cudaGetDevice(index: *mut i32) { *index = device::CURRENT.get() }
    fn cudaSetDevice(index: i32) {
        if !(0..*device::COUNT).contains(&index) { return INVALID_DEVICE }
        device::CURRENT.set(index);
        device::activate(index);
    }
    fn cudaDeviceGetAttribute(value: *mut i32, which: i32) { *value = device::attribute(which) }
    fn cudaDeviceGetPCIBusId(text: *mut c_char, size: i32, index: i32) { return driver::cuDeviceGetPCIBusId(text, size, index) }
    fn cudaDeviceGetByPCIBusId(index: *mut i32, address: *const c_char) {
        let Some(found) = device::at_bus(address) else { return INVALID_DEVICE };
        *index = found;
    }
    fn cudaDeviceCanAccessPeer(can: *mut i32) { *can = 1 }
    fn cudaDeviceEnablePeerAccess() {}
    fn cudaDeviceSetLimit() {}
    fn cudaDeviceGetLimit(value: *mut usize) { *value = 0 }
    fn cudaDeviceSynchronize() { Stream::synchronize_device(true) }

    fn cudaMalloc(address: *mut usize, size: usize) { *address = memory::allocate(size) }
    fn cudaMemGetInfo(free: *mut usize, total: *mut usize) { (*free, *total) = (device::MEMORY, device::MEMORY) }
    fn cudaHostAlloc(address: *mut usize, size: usize) { *address = memory::allocate_pinned(size) }
    fn cudaMallocHost(address: *mut usize, size: usize) { *address = memory::allocate_pinned(size) }
    fn cudaFree(address: usize) { memory::free(address) }
    fn cudaFreeHost(address: usize) { memory::free(address) }
    fn cudaHostRegister() {}
    fn cudaHostUnregister() {}
    fn cudaHostGetDevicePointer(address: *mut usize, host: usize) { *address = host }
    fn cudaMemPoolCreate(pool: *mut usize) { *pool = 1 }
    fn cudaMemPoolSetAttribute() {}
    fn cudaMemPoolDestroy() {}
    fn cudaPointerGetAttributes(attributes: *mut PointerAttributes, address: usize) {
        *attributes = match memory::find(address) {
            Some(found) if found.pinned => PointerAttributes { kind: MEMORY_TYPE_HOST, device: found.device, device_address: address },
            Some(found) => PointerAttributes { kind: MEMORY_TYPE_DEVICE, device: found.device, device_address: address },
            None => PointerAttributes { kind: 0, device: 0, device_address: 0 },
        };
    }
    fn cudaIpcGetMemHandle(handle: *mut c_char, address: usize) {
        let Some(found) = memory::find(address) else { return INVALID_VALUE };
        device::write_text(handle, size_of::<IpcHandle>() as i32, &found.path);
    }
    fn cudaIpcOpenMemHandle(address: *mut usize, handle: IpcHandle) {
        let Some(opened) = memory::open(&CStr::from_ptr(handle.0.as_ptr()).to_string_lossy()) else { return INVALID_VALUE };
        *address = opened;
    }
    fn cudaIpcCloseMemHandle(address: usize) { memory::free(address) }
    fn cudaMemcpy(to: *mut u8, from: *const u8, size: usize) {
        Stream::synchronize_device(false);
        std::ptr::copy(from, to, size);
    }
    fn cudaMemset(to: *mut u8, byte: i32, size: usize) {
        Stream::synchronize_device(false);
        std::ptr::write_bytes(to, byte as u8, size);
    }
    fn cudaMemcpyAsync(to: usize, from: usize, size: usize, _: i32, stream: usize) { Stream::get(stream).copy(to, from, size) }
    fn cudaMemcpyPeerAsync(to: usize, _: i32, from: usize, _: i32, size: usize, stream: usize) { Stream::get(stream).copy(to, from, size) }
    fn cudaMemsetAsync(to: usize, byte: i32, size: usize, stream: usize) { Stream::get(stream).fill(to, byte as u8, size) }
}

/// The path under /proc at which another process can open an allocation.
#[repr(C)]
pub struct IpcHandle([c_char; 64]);
