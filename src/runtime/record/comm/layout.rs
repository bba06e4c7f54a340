//! Which rings a communicator with probes gets, and how large they are.

use crate::base::settings::Settings;
use crate::record::detail::Room;
use cclscope_capture::abi;

/// The rings of all channels but the first share this much.
const CHANNEL_RINGS_BYTES: usize = 2 << 20;
/// Small collectives come fastest, and use the first channel alone.
const FIRST_CHANNEL_RING_BYTES: usize = 512 << 10;
const LARGEST_GROUP_RING_BYTES: usize = 16 << 20;
const MIN_RING_BYTES: usize = abi::CCLSCOPE_MIN_RING_BYTES as usize;
pub const GROUPS: usize = abi::CCLSCOPE_GROUPS as usize;

/// Each channel has a ring for its works. A detailed channel also has one for each group of threads.
pub struct RingLayout {
    pub channels: usize,
    pub detailed_channels: Vec<u32>,
    channel_ring_bytes: usize,
    group_ring_bytes: usize,
}

/// The largest power of two of which `parts` fit in `bytes`.
fn share(bytes: usize, parts: usize) -> usize {
    1 << (bytes / parts.max(1)).max(1).ilog2()
}

impl RingLayout {
    pub fn new(settings: &Settings, channels: usize, wants_detail: bool) -> RingLayout {
        let chosen = (0..channels as u32).filter(|&channel| wants_detail && settings.channels.has(channel));
        let detailed_channels: Vec<u32> = chosen.take(settings.detail_bytes / (GROUPS * MIN_RING_BYTES)).collect();
        let group_rings = GROUPS * detailed_channels.len().max(1);
        RingLayout {
            channels,
            detailed_channels,
            channel_ring_bytes: share(CHANNEL_RINGS_BYTES, channels).clamp(MIN_RING_BYTES, FIRST_CHANNEL_RING_BYTES),
            group_ring_bytes: share(settings.detail_bytes, group_rings).min(LARGEST_GROUP_RING_BYTES),
        }
    }

    /// Those of the channels' rings, and then those of the groups' rings.
    pub fn sizes(&self) -> Vec<usize> {
        let mut sizes = vec![self.channel_ring_bytes; self.channels];
        if let Some(first) = sizes.first_mut() {
            *first = FIRST_CHANNEL_RING_BYTES;
        }
        sizes.extend(std::iter::repeat_n(self.group_ring_bytes, self.detailed_channels.len() * GROUPS));
        sizes
    }

    pub fn room(&self) -> Room {
        let has_rings = (0..self.channels as u32).map(|channel| self.detailed_channels.contains(&channel));
        Room::new(self.group_ring_bytes as u32 / abi::CCLSCOPE_RECORD_BYTES, has_rings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_detail_of_any_number_of_channels_keeps_to_its_budget() {
        let (settings, _) = Settings::new("".into(), |_| None);
        for channels in [0, 1, 3, 64, 1000] {
            let sizes = RingLayout::new(&settings, channels, true).sizes();
            assert!(sizes.iter().all(|&size| size.is_power_of_two() && size >= MIN_RING_BYTES), "{channels}");
            assert!(sizes[channels..].iter().sum::<usize>() <= settings.detail_bytes, "{channels}");
            assert_eq!(RingLayout::new(&settings, channels, false).sizes(), sizes[..channels]);
        }
    }
}
