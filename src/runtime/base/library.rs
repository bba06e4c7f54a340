//! The shared objects of the process, as far as we need to know them. Nothing here loads one.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The C library's `dlsym`, or that of whoever stands between. Calling `dlsym` by name would come to this library's own.
pub fn real_dlsym() -> usize {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    const OLDEST: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    if ADDRESS.load(Ordering::Relaxed) == 0 {
        let found = dlsym_of_version(OLDEST).or_else(|| dlsym_of_version(c"GLIBC_2.34"));
        ADDRESS.store(found.unwrap_or(0), Ordering::Relaxed);
    }
    ADDRESS.load(Ordering::Relaxed)
}

fn dlsym_of_version(version: &CStr) -> Option<usize> {
    // SAFETY: the names are C strings.
    let address = unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr()) } as usize;
    (address != 0).then_some(address)
}

/// `handle` is one that `dlsym` takes.
pub fn look_up(handle: usize, name: &CStr) -> Option<usize> {
    // SAFETY: the address is that of `dlsym`, or null.
    let dlsym =
        unsafe { std::mem::transmute::<usize, Option<extern "C" fn(usize, *const c_char) -> usize>>(real_dlsym()) }?;
    // `dlsym` goes by its caller's address, so this must not be a jump.
    Some(std::hint::black_box(dlsym(handle, name.as_ptr()))).filter(|&address| address != 0)
}

/// A handle that keeps an object loaded for good, if it is loaded.
pub fn loaded(name: impl AsRef<OsStr>) -> Option<usize> {
    let name = CString::new(name.as_ref().as_bytes()).ok().filter(|name| !name.is_empty())?;
    // SAFETY: the name is a C string.
    Some(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) } as usize)
        .filter(|&handle| handle != 0)
}

/// Whether the whole process sees this library's symbols.
pub fn is_preloaded() -> bool {
    // SAFETY: a null name is the program.
    let program = unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) } as usize;
    let found = look_up(program, c"cclscope_get_api");
    clear_error();
    found.is_some_and(is_ours)
}

/// Whether an address of code or of a global variable is in this library.
pub fn is_ours(address: usize) -> bool {
    Object::at(address).is_some_and(|object| object.base == own_object().base)
}

/// The job must not find our failed searches in `dlerror`.
pub fn clear_error() {
    // SAFETY: it has no arguments.
    unsafe { libc::dlerror() };
}

/// In the order in which they were loaded.
pub fn all_paths() -> Vec<PathBuf> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> i32 {
        // SAFETY: the loader passes an object's description, and our argument.
        unsafe { (*paths.cast::<Vec<PathBuf>>()).push(path_of((*info).dlpi_name)) };
        0
    }
    let mut paths = Vec::new();
    // SAFETY: `add` gets the vector that it expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths
}

unsafe fn path_of(name: *const c_char) -> PathBuf {
    // SAFETY: it is a C string if it isn't null.
    if name.is_null() { PathBuf::new() } else { OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into() }
}

#[derive(Default)]
pub struct Object {
    pub base: usize,
    pub path: PathBuf,
}

pub fn own_object() -> Object {
    Object::at(own_object as *const () as usize).unwrap_or_default()
}

impl Object {
    /// The one that an address of code or of a global variable is in.
    pub fn at(address: usize) -> Option<Object> {
        // SAFETY: `dladdr` takes any address, and fills `info` if it succeeds.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address as _, &mut info) != 0)
                .then(|| Object { base: info.dli_fbase as usize, path: path_of(info.dli_fname) })
        }
    }

    /// Only a symbol of its own, not one of an object that it needs.
    pub fn symbol(&self, name: &CStr) -> Option<usize> {
        look_up(loaded(&self.path)?, name)
            .filter(|&address| Object::at(address).is_some_and(|object| object.base == self.base))
    }
}
