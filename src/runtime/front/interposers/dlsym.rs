//! A job that opens the library itself asks `dlsym` for its functions, and the linker never brings it to ours. So this
//! library has a `dlsym` too.

use super::exports::{NAMES, wrapper};
use crate::base::environment;
use crate::base::library::{self, Object};
use crate::front::teams;
use crate::front::watchlist::{Library, linked};
use std::ffi::{CStr, c_char};

/// Returned in two registers.
#[repr(C)]
struct Route {
    /// The function to jump to with the same arguments, or 0 if `answer` is the answer.
    onward: usize,
    answer: usize,
}

/// The real `dlsym` finds the scope of `RTLD_NEXT` and `RTLD_DEFAULT` by its return address, so it is jumped to.
#[cfg(all(target_arch = "x86_64", not(test)))]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym() {
    std::arch::naked_asm!(
        "push rdi; push rsi; push rax",
        "call {route}",
        "pop rsi; pop rsi; pop rdi",
        "test rax, rax; jz 2f",
        "jmp rax",
        "2: mov rax, rdx; ret",
        route = sym route,
    )
}

#[cfg(all(target_arch = "aarch64", not(test)))]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym() {
    std::arch::naked_asm!(
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "bl {route}",
        "mov x16, x0",
        "mov x17, x1",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "cbz x16, 2f",
        "br x16",
        "2: mov x0, x17",
        "ret",
        route = sym route,
    )
}

/// Allocators call `dlsym` while they start, so for other names this allocates nothing.
#[cfg_attr(test, allow(dead_code))]
unsafe extern "C" fn route(handle: usize, name: *const c_char) -> Route {
    // SAFETY: `dlsym`'s caller passes a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    let answer_for = |name: &CStr| match is_nccls(name) {
        true => std::panic::catch_unwind(|| answer(handle, name)).ok().flatten(),
        false => teams::stand_in(handle, name),
    };
    match name.filter(|_| handle != libc::RTLD_NEXT as usize).and_then(answer_for) {
        Some(answer) => Route { onward: 0, answer },
        None => Route { onward: library::real_dlsym(), answer: 0 },
    }
}

fn is_nccls(name: &CStr) -> bool {
    name.to_bytes().starts_with(b"nccl") || name.to_bytes().starts_with(b"pnccl")
}

/// None leaves the question to the real function.
fn answer(handle: usize, name: &CStr) -> Option<usize> {
    let symbol = NAMES.iter().position(|known| *known == name);
    let found = library::look_up(handle, name).and_then(Object::at)?;
    if found.base == library::own_object().base {
        // A job that asks whether a function exists must not be told yes because of ours. The last search sets `dlerror`.
        let is_missing = symbol.is_some() && linked(name).is_none();
        return is_missing.then(|| library::look_up(libc::RTLD_NEXT as usize, name).unwrap_or(0));
    }
    environment::variable("CCLSCOPE_DIR").filter(|_| handle != libc::RTLD_DEFAULT as usize)?;
    found.symbol(c"ncclCommInitRank")?;
    // `cclscope run --nccl` has loaded its library already, and the job may have opened another by its path.
    let chosen = environment::variable("CCLSCOPE_NCCL").and_then(library::loaded);
    let Some(address) = library::look_up(chosen.unwrap_or(handle), name) else { return Some(0) };
    let wrapped = symbol.and_then(|symbol| Some(wrapper(symbol, Library::slot_of(&Object::at(address)?)?)));
    library::clear_error();
    Some(wrapped.unwrap_or(address))
}
