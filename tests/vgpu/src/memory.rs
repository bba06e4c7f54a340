//! Device and pinned memory. Each allocation is a memfd, so that another process can open it as an IPC handle.

use crate::device;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Mutex;

struct Allocation {
    size: usize,
    file: File,
    device: i32,
    pinned: bool,
}

static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

/// The allocation around an address.
pub struct Found {
    pub base: usize,
    pub size: usize,
    pub device: i32,
    /// Whether it is the host's memory.
    pub pinned: bool,
    /// Where another process can open it.
    pub path: String,
}

pub fn allocate(size: usize) -> usize {
    crate::graph::check_allocation();
    device::activate(device::CURRENT.get());
    // SAFETY: the name is a C string, and nobody else owns the new descriptor.
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"vgpu".as_ptr(), libc::MFD_CLOEXEC)) };
    file.set_len(size.max(1) as u64).unwrap_or_else(|error| lacks!("can't allocate {size} bytes: {error}"));
    map(file)
}

pub fn allocate_pinned(size: usize) -> usize {
    let base = allocate(size);
    ALLOCATIONS.lock().unwrap().entry(base).and_modify(|allocation| allocation.pinned = true);
    base
}

pub fn open(path: &str) -> Option<usize> {
    File::options().read(true).write(true).open(path).ok().map(map)
}

fn map(file: File) -> usize {
    let size = file.metadata().map_or(0, |metadata| metadata.len() as usize);
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping, at an address that the kernel picks.
    let base = unsafe { libc::mmap(std::ptr::null_mut(), size, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
    if base == libc::MAP_FAILED {
        lacks!("can't map {size} bytes: {}", std::io::Error::last_os_error());
    }
    ALLOCATIONS
        .lock()
        .unwrap()
        .insert(base as usize, Allocation { size, file, device: device::CURRENT.get(), pinned: false });
    base as usize
}

pub fn free(base: usize) {
    if let Some(allocation) = ALLOCATIONS.lock().unwrap().remove(&base) {
        // SAFETY: `map` made exactly this mapping.
        unsafe { libc::munmap(base as *mut _, allocation.size) };
    }
}

pub fn find(address: usize) -> Option<Found> {
    let allocations = ALLOCATIONS.lock().unwrap();
    let (&base, allocation) = allocations.range(..=address).next_back()?;
    (address < base + allocation.size).then(|| Found {
        base,
        size: allocation.size,
        device: allocation.device,
        pinned: allocation.pinned,
        path: format!("/proc/{}/fd/{}", std::process::id(), allocation.file.as_raw_fd()),
    })
}
