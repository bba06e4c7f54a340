//! NVML: devices with no NVLink that can all reach each other. A handle is the device's index plus one.

use crate::device;
use std::ffi::c_char;

const NOT_SUPPORTED: i32 = 3;
const NOT_FOUND: i32 = 6;

#[unsafe(no_mangle)]
pub extern "C" fn nvmlErrorString(_: i32) -> *const c_char {
    c"not supported by the virtual GPU".as_ptr()
}

export! {
    fn nvmlInit() {}
    fn nvmlInit_v2() {}
    fn nvmlShutdown() {}
    fn nvmlDeviceGetCount_v2(count: *mut i32) { *count = *device::COUNT }
    fn nvmlDeviceGetHandleByIndex(index: u32, handle: *mut usize) { *handle = index as usize + 1 }
    fn nvmlDeviceGetHandleByPciBusId(address: *const c_char, handle: *mut usize) {
        let Some(index) = device::at_bus(address) else { return NOT_FOUND };
        *handle = index as usize + 1;
    }
    fn nvmlDeviceGetIndex(handle: usize, index: *mut u32) { *index = handle as u32 - 1 }
    fn nvmlDeviceGetCudaComputeCapability(_: usize, major: *mut i32, minor: *mut i32) { (*major, *minor) = (8, 0) }
    fn nvmlDeviceGetP2PStatus(_: usize, _: usize, _: i32, status: *mut i32) { *status = 0 }

    // NCCL calls these without asking whether they exist.
    fn nvmlDeviceGetPciInfo_v3() { return NOT_SUPPORTED }
    fn nvmlDeviceGetPciInfoExt() { return NOT_SUPPORTED }
    fn nvmlDeviceGetCurrPcieLinkGeneration() { return NOT_SUPPORTED }
    fn nvmlDeviceGetCurrPcieLinkWidth() { return NOT_SUPPORTED }
    fn nvmlDeviceGetNvLinkCapability() { return NOT_SUPPORTED }
}
