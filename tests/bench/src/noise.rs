//! Seeded irregularity. A number depends only on its key, so the ranks of a job can be written one after another.

/// A number from 0 to `limit - 1` that is always the same for the same key.
pub fn below(limit: u64, key: &[u64]) -> u64 {
    key.iter().fold(0, |state, word| mix(state ^ word)) % limit.max(1)
}

/// The same, for a time.
pub fn nanos_below(limit: i64, key: &[u64]) -> i64 {
    below(limit as u64, key) as i64
}

/// One step of SplitMix64.
fn mix(state: u64) -> u64 {
    let mut word = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
