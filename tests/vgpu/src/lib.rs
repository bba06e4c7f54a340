//! The virtual GPU: stand-ins for the CUDA runtime, the CUDA driver and NVML, over a PTX interpreter.
//! PyTorch's kernels and cuBLAS's matrix products are done on the host, in `torch`.
//!
//! Device memory is host memory and a stream is a thread. It proves logic, never speed. Whatever it lacks ends
//! the process with a message: a function that isn't exported fails in the loader, and the rest calls [`lacks!`].
//!
//! Every exported function has CUDA's contract, which is what its `unsafe` relies on: pointers are valid, and
//! handles came from here.
#![allow(non_snake_case, clippy::missing_safety_doc)]

/// Ends the process, naming what the virtual GPU can't do.
macro_rules! lacks {
    ($($message:tt)*) => {{
        eprintln!("vgpu: {}", format_args!($($message)*));
        std::process::abort()
    }};
}

/// Exports C functions that return a status, which is success unless the body returns another.
macro_rules! export {
    ($(fn $name:ident($($arg:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unreachable_code, clippy::too_many_arguments)]
        pub unsafe extern "C" fn $name($($arg: $type),*) -> i32 {
            // SAFETY: the caller keeps CUDA's contract.
            unsafe { $body };
            0
        }
    )*};
}

mod cudart;
mod device;
mod driver;
mod event;
mod fatbin;
mod graph;
mod log;
mod memory;
mod nvml;
mod properties;
mod ptx;
mod single_queue;
mod status;
mod stream;
mod torch;

/// Writes a result that the caller may decline by passing null.
unsafe fn set_if_wanted<T>(place: *mut T, value: T) {
    if !place.is_null() {
        // SAFETY: CUDA's contract has it valid if it isn't null.
        unsafe { place.write(value) };
    }
}
