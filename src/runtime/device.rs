//! A device that we record on: its pinned memory, and its counters for works from graphs.

use crate::gpu::{Current, Gpu};
use crate::polled::Events;
use crate::ring::Region;
use crate::runtime::Runtime;
use crate::settings::{ClockKernel, Kernels};
use crate::stamps::Stamps;
use crate::{Result, clock, os};
use cclscope_capture::Backend;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

/// 2 MiB, the least that a driver sets aside anyway. A work takes one for each of its channels.
const REPLAY_COUNTERS: u32 = 1 << 19;
/// More than a library has channels.
const FIRST_REPLAY_COUNTER: u32 = 1024;

pub struct Device {
    pub current: Current,
    pub meta: cclscope_capture::Device,
    pub gpu: Box<dyn Gpu>,
    pub kernels: Kernels,
    pub events: Events,
    /// None where no clock kernel may run, and once sampling has failed.
    pub sampler: Mutex<Option<clock::Sampler>>,
    /// When the clock kernel last gave a sample, or 0.
    pub last_sampled: AtomicI64,
    /// Communicators and recorders. Without any, the job may be about to reset the device, and we leave it alone.
    pub users: AtomicU32,
    /// Users' spans have been timed on it, and are one of its users for good.
    pub has_spans: AtomicBool,
    /// None inside if they could not be set up.
    pub stamps: OnceLock<Option<Stamps>>,
    /// Freeing pinned memory can deadlock against a collective, so it is used again instead.
    spare: Mutex<Vec<Region>>,
    replay_counters: Mutex<Option<u64>>,
    next_replay_counter: AtomicU32,
}

impl Device {
    pub fn open(current: Current, id: u32, kernels: Kernels) -> Result<Device> {
        let (gpu, meta) = current.open(id)?;
        let device = Device {
            current,
            meta,
            gpu,
            kernels,
            events: Events::default(),
            sampler: Mutex::new(None),
            last_sampled: AtomicI64::new(0),
            users: AtomicU32::new(0),
            has_spans: AtomicBool::new(false),
            stamps: OnceLock::new(),
            spare: Mutex::default(),
            replay_counters: Mutex::new(None),
            next_replay_counter: AtomicU32::new(FIRST_REPLAY_COUNTER),
        };
        if device.has_driver() && kernels.clock != ClockKernel::Never {
            *os::lock(&device.sampler) = Some(clock::Sampler::new(device.pin(4096, 4096)?));
        }
        Ok(device)
    }

    pub fn has_driver(&self) -> bool {
        self.current.has_driver()
    }

    /// Zeroed memory in pieces of these sizes, which are powers of two. On the device each is aligned to its size.
    /// The whole comes first, for `release`.
    pub fn allocate(&self, sizes: &[usize]) -> Result<(Region, Vec<Region>)> {
        let (size, align) = (sizes.iter().sum(), sizes.iter().copied().max().unwrap_or(1));
        let skip = |region: &Region| region.device_address.wrapping_neg() as usize % align;
        let fits = |region: &Region| (size + skip(region)..=2 * size).contains(&region.size());
        let mut spare = os::lock(&self.spare);
        let reused = spare.iter().position(fits).map(|index| spare.swap_remove(index));
        drop(spare);
        reused.iter().flat_map(|region| region.words).for_each(|word| word.store(0, Ordering::Relaxed));
        let mut whole = reused.map_or_else(|| self.pin(size, align), Ok)?;
        if !fits(&whole) {
            // This device doesn't see the memory at the host's address.
            self.release(whole);
            whole = self.pin(size + align, align)?;
        }
        let (mut rest, mut pieces) = (whole, vec![whole; sizes.len()]);
        rest.take(skip(&whole));
        let mut largest_first: Vec<usize> = (0..sizes.len()).collect();
        largest_first.sort_by_key(|&index| std::cmp::Reverse(sizes[index]));
        largest_first.into_iter().for_each(|index| pieces[index] = rest.take(sizes[index]));
        Ok((whole, pieces))
    }

    /// The pages are ours rather than the driver's, so that they stay readable if the job resets the device.
    fn pin(&self, size: usize, align: usize) -> Result<Region> {
        // SAFETY: a new anonymous mapping, which is zeroed, and is unmapped only if nobody has got it.
        unsafe {
            let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let mapping = libc::mmap(std::ptr::null_mut(), size + align, access, flags, -1, 0);
            if mapping == libc::MAP_FAILED {
                return Err(format!("can't allocate {size} bytes: {}", std::io::Error::last_os_error()));
            }
            if self.meta.backend != Backend::Host {
                // Copy-on-write after a fork would part our pages from the GPU's.
                libc::madvise(mapping, size + align, libc::MADV_DONTFORK);
            }
            let start = (mapping as usize).next_multiple_of(align);
            let device_address = self.gpu.pin(start, size).inspect_err(|_| _ = libc::munmap(mapping, size + align))?;
            Ok(Region { words: std::slice::from_raw_parts(start as *const AtomicU64, size / 8), device_address })
        }
    }

    /// No kernel may write to it any more.
    pub fn release(&self, region: Region) {
        os::lock(&self.spare).push(region);
    }

    /// Their address on the device.
    pub fn replay_counters(&self) -> Result<u64> {
        let mut address = os::lock(&self.replay_counters);
        if address.is_none() {
            *address = Some(self.gpu.upload(&vec![0; REPLAY_COUNTERS as usize * 4])?);
        }
        Ok(address.unwrap_or_default())
    }

    /// Sets counters aside for the channels from `first` to `last`, and returns what channel 0's index would be.
    pub fn claim_replay_counters(&self, runtime: &Runtime, first: u32, last: u32) -> Option<u32> {
        let claim = |next: u32| Some(next + (last - first + 1)).filter(|&end| end <= REPLAY_COUNTERS);
        let start = self.next_replay_counter.try_update(Ordering::Relaxed, Ordering::Relaxed, claim);
        let text = "graphs hold too many collectives: those captured from now on have no GPU times";
        let start = start.map_err(|_| runtime.warn("graphs", text.to_owned())).ok()?;
        start.checked_sub(first).filter(|&index| index > 0)
    }
}
