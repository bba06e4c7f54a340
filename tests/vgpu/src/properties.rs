//! `cudaGetDeviceProperties`. The sizes and limits are an A100's, since PyTorch divides by some of them.

use crate::{device, driver};
use std::ffi::c_char;

/// The start of `cudaDeviceProp`, on which CUDA 11 and 12 agree.
#[repr(C)]
pub struct Common {
    name: [c_char; 256],
    uuid: [u8; 16],
    _luid: [u8; 16],
    memory: usize,
    shared_bytes_per_block: usize,
    registers_per_block: i32,
    warp_size: i32,
    _pitch: usize,
    threads_per_block: i32,
    largest_block: [i32; 3],
    largest_grid: [i32; 3],
    _clock_and_constant_memory: [u8; 12],
    major: i32,
    minor: i32,
    _textures: [u8; 20],
    multiprocessors: i32,
}

/// All of it, in CUDA 12.
#[repr(C)]
pub struct Version12 {
    common: Common,
    _features: [u8; 192],
    pci_bus: i32,
    _memory_system: [u8; 36],
    threads_per_multiprocessor: i32,
    _caches: [u8; 12],
    shared_bytes_per_multiprocessor: usize,
    registers_per_multiprocessor: i32,
    _managed_memory: [u8; 44],
    shared_bytes_per_block_opted_in: usize,
    _host_access: [u8; 8],
    blocks_per_multiprocessor: i32,
    _rest: [u8; 316],
}

const _: () = assert!(size_of::<Version12>() == 1032);
const REGISTERS: i32 = 65536;

export! {
    fn cudaGetDeviceProperties(properties: &mut Common, index: i32) {
        *properties = Common {
            memory: device::MEMORY,
            shared_bytes_per_block: 48 << 10,
            registers_per_block: REGISTERS,
            warp_size: device::WARP_SIZE,
            threads_per_block: 1024,
            largest_block: [1024, 1024, 64],
            largest_grid: [i32::MAX, 65535, 65535],
            major: device::CAPABILITY_MAJOR,
            multiprocessors: device::MULTIPROCESSORS,
            ..std::mem::zeroed()
        };
        device::write_text(properties.name.as_mut_ptr(), 256, device::NAME);
        driver::cuDeviceGetUuid(&mut properties.uuid, index);
    }
    fn cudaGetDeviceProperties_v2(properties: &mut Version12, index: i32) {
        *properties = Version12 {
            pci_bus: device::FIRST_BUS + index,
            threads_per_multiprocessor: 2048,
            shared_bytes_per_multiprocessor: device::SHARED_BYTES_PER_BLOCK as usize,
            registers_per_multiprocessor: REGISTERS,
            shared_bytes_per_block_opted_in: device::SHARED_BYTES_PER_BLOCK as usize,
            blocks_per_multiprocessor: 32,
            ..std::mem::zeroed()
        };
        return cudaGetDeviceProperties(&mut properties.common, index);
    }
}
