//! Turns the plugin's channel events on and off. They are the one costly bit of the mask, since the library's proxy
//! thread spins for as long as a kernel runs, and the one that can do harm. So they are off unless the user asks.
//!
//! The kernel and the proxy each count a channel's works, and the proxy waits for the kernel to write the slot of its
//! count. The counts part for good when a rank sends to itself, when broadcasts are fused, and when graphs and plain
//! calls mix. From then on the times are another work's, and once the bit has been off, the proxy may wait for a slot
//! that is never written: it spins for ever, and the communicator can't be destroyed. The same happens if the bit
//! changes between a send and a receive that run as one work.

use super::Link;
use super::abi::KERNEL_CHANNEL;
use super::context::Context;
use crate::interpose;
use crate::library::Description;
use crate::runtime::Runtime;
use crate::settings::Channels;
use cclscope_capture::Backend;
use cclscope_capture::abi::CCLSCOPE_EVENTS_COLLECTIVE;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering};

/// That of NCCL 2.26.
const FIRST_ABI_WITH_CHANNELS: u8 = 3;
/// Up to NCCL 2.27 all of a channel's transfers share the profiler's proxy connection, whatever their protocols.
const LAST_ABI_WITH_SHARED_CONNECTION: u8 = 4;
/// From NCCL 2.29. The plugin learns of a group's broadcasts too late to take the bit from its other calls.
const FIRST_ABI_WITH_FUSED_BROADCASTS: u8 = 6;
/// From NCCL 2.31 the host counts works only while the bit is on, and the kernel counts all.
const FIRST_ABI_WITH_UNEQUAL_COUNTS: u8 = 7;
const FIRST_RELEASE_WITH_UNEQUAL_COUNTS: i32 = 23100;

/// In `holders`, while the bit is being changed.
const FLIPPING: u32 = 1 << 31;

#[derive(Default)]
pub struct Switch {
    /// Threads that are in a group. The mask is the whole process's, so it changes only while no other thread is.
    holders: AtomicU32,
    /// Threads have been in groups at the same time, so a call may get the bit that another wanted.
    contended: AtomicBool,
    any_out_of_step: AtomicBool,
    /// A graph has the bit, and nothing tells us of later captures in time to keep its counts in step.
    stays_on: AtomicBool,
}

pub fn is_on(mask: &AtomicI32) -> bool {
    mask.load(Ordering::Relaxed) & KERNEL_CHANNEL as i32 != 0
}

/// What channel events are known to do to a job with this library. One that is linked statically may not tell its
/// release, but its version of the plugin's ABI does.
fn known_harm(library: &Description, abi_version: u8) -> Option<&'static str> {
    if library.backend == Backend::Hip {
        Some("they can hang ncclCommDestroy after a small all-gather")
    } else if abi_version <= LAST_ABI_WITH_SHARED_CONNECTION {
        Some("they can fail an uneven all-to-all with ncclInternalError")
    } else if abi_version >= FIRST_ABI_WITH_UNEQUAL_COUNTS || library.version >= FIRST_RELEASE_WITH_UNEQUAL_COUNTS {
        Some("they can crash ncclCommDestroy")
    } else if abi_version >= FIRST_ABI_WITH_FUSED_BROADCASTS && !interpose::is_in_use() {
        Some("they can hang ncclCommDestroy unless cclscope is preloaded and the library is linked dynamically")
    } else {
        None
    }
}

/// Whether a communicator of this library may have channel events. It warns if they were asked for in vain.
pub fn allows_channels(runtime: &Runtime, library: &Description, abi_version: u8) -> bool {
    let choice = runtime.settings.timing.channels;
    if choice == Channels::Off || !runtime.settings.events.has(CCLSCOPE_EVENTS_COLLECTIVE) {
        return false;
    }
    if abi_version < FIRST_ABI_WITH_CHANNELS {
        return false;
    }
    let Some(harm) = known_harm(library, abi_version).filter(|_| choice != Channels::Forced) else { return true };
    let name = &library.name;
    runtime.warn("channels", format!("channel events (CCLSCOPE_TIMING=plugin) are left off, because in {name} {harm}"));
    false
}

pub fn is_used(runtime: &Runtime) -> bool {
    runtime.settings.timing.channels != Channels::Off
}

impl Switch {
    #[inline]
    pub fn hold(&self, runtime: &Runtime) {
        if is_used(runtime) && self.holders.fetch_add(1, Ordering::Acquire) != 0 {
            self.contended.store(true, Ordering::Relaxed);
            while self.holders.load(Ordering::Acquire) & FLIPPING != 0 {
                std::thread::yield_now();
            }
        }
    }

    #[inline]
    pub fn release(&self, runtime: &Runtime) {
        if is_used(runtime) {
            self.holders.fetch_sub(1, Ordering::Release);
        }
    }

    /// `own` is 1 if the calling thread holds the switch. Returns whether the bit is on afterwards.
    fn flip(&self, mask: &AtomicI32, on: bool, own: u32) -> bool {
        if is_on(mask) != on
            && self.holders.compare_exchange(own, own | FLIPPING, Ordering::Acquire, Ordering::Relaxed).is_ok()
        {
            mask.fetch_xor(KERNEL_CHANNEL as i32, Ordering::Relaxed);
            self.holders.fetch_and(!FLIPPING, Ordering::Release);
        }
        is_on(mask)
    }

    /// Whether a call can have the bit with no risk. The launch in which the counts part hangs the destroy too if any
    /// of its calls has the bit, and a group's first call doesn't show what its later ones will be.
    #[inline]
    pub fn is_safe(&self, runtime: &Runtime, may_part_counts: bool) -> bool {
        runtime.settings.timing.channels == Channels::Forced
            || !(may_part_counts || self.contended.load(Ordering::Relaxed))
    }

    /// For a call that the interposers are about to make. Returns whether it will have the bit.
    pub fn steer(&self, link: &Link, wanted: bool) -> bool {
        let is_risky = self.contended.load(Ordering::Relaxed) && self.any_out_of_step.load(Ordering::Relaxed);
        self.flip(link.mask, wanted && link.has_channels && !is_risky, 1)
    }

    /// Between groups, where only the plugin sees the calls: it learns of each too late to change the mask for it.
    /// Returns false if another thread was in the way.
    pub fn follow_window(&self, runtime: &Runtime, context: &Context) -> bool {
        let Context { mask, version, has_channels, .. } = *context;
        let wanted = runtime.is_recording() && runtime.control.is_window_open() && has_channels;
        // Before version 5 nothing tells of a graph.
        let may_start =
            !runtime.control.has_seen_call() || (version >= 5 && !self.any_out_of_step.load(Ordering::Relaxed));
        let may_change = if wanted { may_start } else { !self.stays_on.load(Ordering::Relaxed) };
        !may_change || self.flip(mask, wanted, 0) == wanted
    }

    /// Only the plugin has seen a call go into a graph.
    pub fn captured(&self, with_bit: bool) {
        if with_bit { &self.stays_on } else { &self.any_out_of_step }.store(true, Ordering::Relaxed);
    }

    /// A communicator's counts have parted. `has_other_times` if its operations are timed all the same.
    pub fn out_of_step(&self, runtime: &Runtime, has_other_times: bool) {
        self.any_out_of_step.store(true, Ordering::Relaxed);
        if !has_other_times {
            let text = "a communicator has no more GPU times: the library's own are wrong once it has sent to itself, fused \
                        broadcasts or used graphs. Preload cclscope, and leave CCLSCOPE_POLL_US above 0";
            runtime.warn("out of step", text.to_owned());
        }
    }
}
