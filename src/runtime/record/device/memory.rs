//! Host memory that a device can write to. Freeing it can deadlock against a collective, so it is used again instead.

use crate::Result;
use crate::base::os;
use crate::record::gpu::Gpu;
use crate::record::ring::Region;
use cclscope_capture::Backend;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

pub struct PinnedMemory {
    backend: Backend,
    spare: Mutex<Vec<Region>>,
}

pub struct Allocation {
    pub whole: Region,
    /// In the order of the sizes that were asked for.
    pub pieces: Vec<Region>,
}

/// The bytes before the first address on the device that has this alignment.
fn padding(region: &Region, align: usize) -> usize {
    region.device_address.wrapping_neg() as usize % align
}

/// Whether the region has room for so many aligned bytes, and would not be mostly wasted on them.
fn fits(region: &Region, size: usize, align: usize) -> bool {
    (size + padding(region, align)..=2 * size).contains(&region.size())
}

/// The largest piece goes first, so that each is aligned to its size.
fn split(whole: Region, sizes: &[usize], align: usize) -> Vec<Region> {
    let mut rest = whole;
    rest.take(padding(&whole, align));
    let mut largest_first: Vec<usize> = (0..sizes.len()).collect();
    largest_first.sort_by_key(|&index| std::cmp::Reverse(sizes[index]));
    let mut pieces = vec![whole; sizes.len()];
    for index in largest_first {
        pieces[index] = rest.take(sizes[index]);
    }
    pieces
}

impl PinnedMemory {
    pub fn new(backend: Backend) -> PinnedMemory {
        PinnedMemory { backend, spare: Mutex::default() }
    }

    pub fn allocate(&self, gpu: &dyn Gpu, sizes: &[usize]) -> Result<Allocation> {
        let size = sizes.iter().sum();
        let align = sizes.iter().copied().max().unwrap_or(1);
        let mut whole = match self.reuse(size, align) {
            Some(region) => region,
            None => self.pin(gpu, size, align)?,
        };
        if !fits(&whole, size, align) {
            // This device doesn't see the memory at the host's address.
            self.release(whole);
            whole = self.pin(gpu, size + align, align)?;
        }
        Ok(Allocation { whole, pieces: split(whole, sizes, align) })
    }

    fn reuse(&self, size: usize, align: usize) -> Option<Region> {
        let mut spare = os::lock(&self.spare);
        let index = spare.iter().position(|region| fits(region, size, align))?;
        let region = spare.swap_remove(index);
        drop(spare);
        for word in region.words {
            word.store(0, Ordering::Relaxed);
        }
        Some(region)
    }

    /// The pages are ours rather than the driver's, so that they stay readable if the job resets the device.
    pub fn pin(&self, gpu: &dyn Gpu, size: usize, align: usize) -> Result<Region> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping, which is zeroed, and is unmapped only if nobody has got it.
        unsafe {
            let mapping = libc::mmap(std::ptr::null_mut(), size + align, access, flags, -1, 0);
            if mapping == libc::MAP_FAILED {
                return Err(format!("can't allocate {size} bytes: {}", std::io::Error::last_os_error()));
            }
            if self.backend != Backend::Host {
                // Copy-on-write after a fork would part our pages from the GPU's.
                libc::madvise(mapping, size + align, libc::MADV_DONTFORK);
            }
            let start = (mapping as usize).next_multiple_of(align);
            // A driver pins whole pages, and may refuse a part of one. The mapping ends with a whole page too.
            let pinned = gpu.pin(start, size.next_multiple_of(os::page_bytes()));
            let device_address = pinned.inspect_err(|_| _ = libc::munmap(mapping, size + align))?;
            Ok(Region { words: std::slice::from_raw_parts(start as *const AtomicU64, size / 8), device_address })
        }
    }

    pub fn release(&self, whole: Region) {
        os::lock(&self.spare).push(whole);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::gpu::Driverless;

    #[test]
    fn pieces_are_aligned_and_released_memory_comes_back_zeroed() {
        let memory = PinnedMemory::new(Backend::Host);
        let sizes = [4096, 16384, 8192];
        let first = memory.allocate(&Driverless, &sizes).unwrap();
        for (piece, size) in first.pieces.iter().zip(sizes) {
            assert_eq!(piece.size(), size);
            assert!(piece.device_address.is_multiple_of(size as u64));
        }
        first.pieces[0].words[0].store(1, Ordering::Relaxed);
        memory.release(first.whole);
        assert_ne!(memory.allocate(&Driverless, &[4096]).unwrap().whole.device_address, first.whole.device_address);
        let again = memory.allocate(&Driverless, &sizes).unwrap();
        assert_eq!(again.whole.device_address, first.whole.device_address);
        assert_eq!(again.pieces[0].words[0].load(Ordering::Relaxed), 0);
    }
}
