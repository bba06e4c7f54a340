//! CUDA's error codes. The runtime and the driver agree on these.

pub const SUCCESS: i32 = 0;
pub const INVALID_VALUE: i32 = 1;
pub const NO_DEVICE: i32 = 100;
pub const INVALID_DEVICE: i32 = 101;
pub const INVALID_CONTEXT: i32 = 201;
pub const INVALID_HANDLE: i32 = 400;
pub const NOT_FOUND: i32 = 500;
pub const NOT_READY: i32 = 600;
pub const CAPTURE_UNSUPPORTED: i32 = 900;
pub const CAPTURE_INVALIDATED: i32 = 901;
pub const CAPTURED_EVENT: i32 = 907;

pub fn describe(status: i32) -> &'static std::ffi::CStr {
    match status {
        SUCCESS => c"no error",
        INVALID_HANDLE => c"invalid resource handle",
        CAPTURE_UNSUPPORTED => c"the call is not permitted during a stream capture",
        CAPTURE_INVALIDATED => c"an earlier error invalidated the stream capture",
        CAPTURED_EVENT => c"the event was last recorded in a stream capture",
        _ => c"an error of the virtual GPU",
    }
}
