//! Turns the plugin's channel events on and off. They are the one costly bit of the mask, since the library's proxy
//! thread spins for as long as a kernel runs, and the one that can do harm. So they are off unless the user asks.
//!
//! The kernel and the proxy each count a channel's works, and the proxy waits for the kernel to write the slot of its
//! count. The counts part for good when a rank sends to itself, when broadcasts are fused, and when graphs and plain
//! calls mix. From then on the times are another work's, and once the bit has been off, the proxy may wait for a slot
//! that is never written: it spins for ever, and the communicator can't be destroyed. The same happens if the bit
//! changes between a send and a receive that run as one work.

use super::abi::{self, KERNEL_CHANNEL};
use crate::base::Base;
use crate::base::settings::Channels;
use crate::front::description::Description;
use cclscope_capture::Backend;
use cclscope_capture::abi::CCLSCOPE_EVENTS_COLLECTIVE;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering};

/// Up to NCCL 2.27 all of a channel's transfers share the profiler's proxy connection, whatever their protocols.
const LAST_ABI_WITH_SHARED_CONNECTION: u8 = 4;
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

/// The library's mask of events, as one communicator has it. "The bit" is that of the channel events.
#[derive(Clone, Copy)]
pub struct Mask {
    bits: &'static AtomicI32,
    /// Of the ABI.
    pub version: u8,
    /// Whether the communicator may have channel events.
    pub has_channels: bool,
}

impl Mask {
    pub fn new(bits: &'static AtomicI32, version: u8, has_channels: bool) -> Mask {
        Mask { bits, version, has_channels }
    }

    /// Whether the bit is on.
    pub fn is_on(self) -> bool {
        self.bits.load(Ordering::Relaxed) & KERNEL_CHANNEL as i32 != 0
    }

    pub fn add(self, events: u64) {
        self.bits.fetch_or(events as i32, Ordering::Relaxed);
    }

    pub fn clear(self) {
        self.bits.store(0, Ordering::Relaxed);
    }
}

/// Who asks for the bit to change. The values are the holders that the switch has if no other thread is in a group.
#[derive(Clone, Copy)]
enum Asker {
    BetweenGroups = 0,
    InGroup = 1,
}

/// What channel events are known to do to a job with this library. One that is linked statically may not tell its
/// release, but its version of the plugin's ABI does.
fn known_harm(library: &Description, abi_version: u8, is_alone: bool) -> Option<&'static str> {
    if library.backend == Backend::Hip {
        Some("they can hang ncclCommDestroy after a small all-gather")
    } else if abi_version <= LAST_ABI_WITH_SHARED_CONNECTION {
        Some("they can fail an uneven all-to-all with ncclInternalError")
    } else if abi_version >= FIRST_ABI_WITH_UNEQUAL_COUNTS || library.version >= FIRST_RELEASE_WITH_UNEQUAL_COUNTS {
        Some("they can crash ncclCommDestroy")
    } else if abi_version >= abi::FIRST_WITH_FUSED_BROADCASTS && is_alone {
        // The plugin learns of a group's broadcasts too late to take the bit from its other calls.
        Some("they can hang ncclCommDestroy unless cclscope is preloaded and the library is linked dynamically")
    } else {
        None
    }
}

/// Whether a communicator of this library may have channel events. It warns if they were asked for in vain.
pub fn allows_channels(base: &Base, library: &Description, abi_version: u8, is_alone: bool) -> bool {
    let choice = base.settings.timing.channels;
    if choice == Channels::Off || !base.wants(CCLSCOPE_EVENTS_COLLECTIVE) {
        return false;
    }
    if abi_version < abi::FIRST_WITH_CHANNELS {
        return false;
    }
    let Some(harm) = known_harm(library, abi_version, is_alone).filter(|_| choice != Channels::Forced) else {
        return true;
    };
    let name = &library.name;
    base.warn("channels", format!("channel events (CCLSCOPE_TIMING=plugin) are left off, because in {name} {harm}"));
    false
}

pub fn is_used(base: &Base) -> bool {
    base.settings.timing.channels != Channels::Off
}

impl Switch {
    #[inline]
    pub fn hold(&self, base: &Base) {
        if is_used(base) && self.holders.fetch_add(1, Ordering::Acquire) != 0 {
            self.contended.store(true, Ordering::Relaxed);
            while self.holders.load(Ordering::Acquire) & FLIPPING != 0 {
                std::thread::yield_now();
            }
        }
    }

    #[inline]
    pub fn release(&self, base: &Base) {
        if is_used(base) {
            self.holders.fetch_sub(1, Ordering::Release);
        }
    }

    /// Returns whether the bit is on afterwards.
    fn flip(&self, mask: Mask, on: bool, asker: Asker) -> bool {
        let own = asker as u32;
        if mask.is_on() != on
            && self.holders.compare_exchange(own, own | FLIPPING, Ordering::Acquire, Ordering::Relaxed).is_ok()
        {
            mask.bits.fetch_xor(KERNEL_CHANNEL as i32, Ordering::Relaxed);
            self.holders.fetch_and(!FLIPPING, Ordering::Release);
        }
        mask.is_on()
    }

    /// Whether a call can have the bit with no risk. The launch in which the counts part hangs the destroy too if any
    /// of its calls has the bit, and a group's first call doesn't show what its later ones will be.
    #[inline]
    pub fn is_safe(&self, base: &Base, may_part_counts: bool) -> bool {
        base.settings.timing.channels == Channels::Forced
            || !(may_part_counts || self.contended.load(Ordering::Relaxed))
    }

    /// For a call that the interposers are about to make. Returns whether it will have the bit.
    pub fn steer(&self, mask: Mask, wanted: bool) -> bool {
        let is_risky = self.contended.load(Ordering::Relaxed) && self.any_out_of_step.load(Ordering::Relaxed);
        self.flip(mask, wanted && mask.has_channels && !is_risky, Asker::InGroup)
    }

    /// Between groups, where only the plugin sees the calls: it learns of each too late to change the mask for it.
    /// Returns false if another thread was in the way.
    pub fn follow_window(&self, base: &Base, mask: Mask) -> bool {
        let wanted = base.is_recording() && base.control.is_window_open() && mask.has_channels;
        // Before version 5 nothing tells of a graph.
        let may_start = !base.control.has_seen_call()
            || (mask.version >= abi::FIRST_WITH_CALLS && !self.any_out_of_step.load(Ordering::Relaxed));
        let may_change = if wanted { may_start } else { !self.stays_on.load(Ordering::Relaxed) };
        !may_change || self.flip(mask, wanted, Asker::BetweenGroups) == wanted
    }

    /// Only the plugin has seen a call go into a graph.
    pub fn captured(&self, mask: Mask) {
        let flag = if mask.is_on() { &self.stays_on } else { &self.any_out_of_step };
        flag.store(true, Ordering::Relaxed);
    }

    /// A communicator's counts have parted. `has_other_times` if its operations are timed all the same.
    pub fn out_of_step(&self, base: &Base, has_other_times: bool) {
        self.any_out_of_step.store(true, Ordering::Relaxed);
        if !has_other_times {
            let text = "a communicator has no more GPU times: the library's own are wrong once it has sent to itself, fused \
                        broadcasts or used graphs. Preload cclscope, and leave CCLSCOPE_POLL_US above 0";
            base.warn("out of step", text);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::settings::Settings;
    use std::sync::mpsc::channel;

    fn base() -> Base {
        let (settings, _) = Settings::new("".into(), |name| (name == "CCLSCOPE_TIMING").then(|| "plugin".to_owned()));
        Base::new(settings, channel().0, channel().0)
    }

    fn mask() -> Mask {
        Mask::new(Box::leak(Box::default()), abi::FIRST_WITH_CALLS, true)
    }

    #[test]
    fn the_bit_changes_only_while_no_other_thread_is_in_a_group() {
        let base = base();
        let switch = Switch::default();
        let mask = mask();
        switch.hold(&base);
        assert!(switch.steer(mask, true) && switch.is_safe(&base, false));
        switch.hold(&base);
        assert!(switch.steer(mask, false), "the bit stays on");
        assert!(!switch.is_safe(&base, false));
        switch.release(&base);
        assert!(!switch.steer(mask, false));
    }

    #[test]
    fn a_graph_that_was_captured_with_the_bit_keeps_it_on() {
        let base = base();
        let switch = Switch::default();
        let mask = mask();
        assert!(switch.follow_window(&base, mask) && mask.is_on());
        switch.captured(mask);
        base.control.record_from(None);
        base.control.update();
        assert!(switch.follow_window(&base, mask) && mask.is_on());
        assert!(Switch::default().follow_window(&base, mask) && !mask.is_on());
    }
}
