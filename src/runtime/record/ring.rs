//! The reading end of a ring. kernels/cclscope/abi.h has the layout of a record.

use cclscope_capture::{Record, Ticks, abi};
use std::sync::atomic::{AtomicU64, Ordering};

const RECORD_BYTES: u32 = abi::CCLSCOPE_RECORD_BYTES;
const CODE_MASK: u32 = (1 << abi::CCLSCOPE_CODE_BITS) - 1;
/// Stores arrive in any order, so a half may be several laps late. Within so many bytes it is not taken to be ahead.
const MOST_BEHIND: u32 = 1 << 28;

/// Memory that both the host and a device can reach. It is never freed.
#[derive(Clone, Copy)]
pub struct Region {
    pub words: &'static [AtomicU64],
    pub device_address: u64,
}

impl Region {
    pub fn size(&self) -> usize {
        size_of_val(self.words)
    }

    /// Splits off the first `size` bytes.
    pub fn take(&mut self, size: usize) -> Region {
        let (words, rest) = self.words.split_at(size / 8);
        let taken = Region { words, device_address: self.device_address };
        *self = Region { words: rest, device_address: self.device_address + size as u64 };
        taken
    }
}

/// Half of a record. The model checker has atomics of its own.
pub trait Word: 'static {
    fn get(&self) -> u64;
}

impl Word for AtomicU64 {
    fn get(&self) -> u64 {
        self.load(Ordering::Acquire)
    }
}

pub struct Ring<W: Word = AtomicU64> {
    words: &'static [W],
    size: u32,
    /// The writer's cursor when it wrote the record that is to be read next.
    cursor: u32,
}

impl Ring {
    /// Both ends of a ring in zeroed memory, which is aligned to its size. That is a power of two.
    pub fn new(region: Region) -> (Ring, abi::cclscope_ring) {
        let size = region.size() as u32;
        assert!(size.is_power_of_two() && size >= abi::CCLSCOPE_MIN_RING_BYTES);
        assert!(region.device_address.is_multiple_of(size.into()));
        let writer = abi::cclscope_ring { base: region.device_address, cursor: size, mask: size - 1 };
        (Ring { words: region.words, size, cursor: size }, writer)
    }
}

impl<W: Word> Ring<W> {
    /// Passes on the new records as runs, each with the number that were overwritten just before it. That number is
    /// exact as long as the writer is less than 250 million records ahead.
    pub fn drain(&mut self, run: &mut Vec<Record>, mut pass_on: impl FnMut(u64, &[Record])) {
        run.clear();
        let lap_bits = !(self.size - 1);
        let mut lost = 0;
        // A writer that keeps pace with us must not keep us from the other rings.
        for _ in 0..2 * self.size / RECORD_BYTES {
            let slot = (self.cursor & (self.size - 1)) as usize / 8;
            let halves = [&self.words[slot], &self.words[slot + 1]].map(W::get);
            // How far each half is ahead of the record that we want, in bytes.
            let leads = halves.map(|half| ((half >> 32) as u32 & lap_bits).wrapping_sub(self.cursor & lap_bits));
            if leads == [0, 0] {
                let time = Ticks(halves[0] & ((1 << abi::CCLSCOPE_TIME_BITS) - 1));
                run.push(Record { time, code: (halves[1] >> 32) as u32 & CODE_MASK, payload: halves[1] as u32 });
                self.cursor = self.cursor.wrapping_add(RECORD_BYTES);
                continue;
            }
            let is_ahead = |lead: &u32| (1..(2 * self.size).max(MOST_BEHIND).wrapping_neg()).contains(lead);
            // With no half ahead, the record is yet to come, or half of it is.
            let Some(lead) = leads.into_iter().filter(is_ahead).max() else { break };
            if !run.is_empty() {
                pass_on(std::mem::take(&mut lost), run);
                run.clear();
            }
            // The oldest record that may have survived is in the next slot, one lap behind this one.
            let skipped = lead - self.size + RECORD_BYTES;
            self.cursor = self.cursor.wrapping_add(skipped);
            lost += u64::from(skipped / RECORD_BYTES);
        }
        if lost > 0 || !run.is_empty() {
            pass_on(lost, run);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Writes record `n` with `n` in both halves, so that a torn one shows.
    struct Writer {
        words: &'static [AtomicU64],
        state: abi::cclscope_ring,
        count: u64,
    }

    impl Writer {
        fn half(&self, half: usize) {
            let lap = u64::from(self.state.cursor & !self.state.mask) << 32;
            let slot = (self.state.cursor & self.state.mask) as usize / 8;
            self.words[slot + half].store(lap | u64::from(self.count as u32), Ordering::Release);
        }

        fn skip(&mut self, records: u64) {
            self.count += records;
            self.state.cursor = self.state.cursor.wrapping_add((records as u32).wrapping_mul(RECORD_BYTES));
        }

        fn write(&mut self, records: u64) {
            // All but the last lap would be overwritten anyway.
            let written = records.min(self.words.len() as u64 / 2);
            self.skip(records - written);
            for _ in 0..written {
                self.half(0);
                self.half(1);
                self.skip(1);
            }
        }
    }

    fn ring(records: usize) -> (Ring, Writer) {
        let words = (0..2 * records).map(|_| AtomicU64::new(0)).collect::<Vec<_>>().leak();
        let (ring, state) = Ring::new(Region { words, device_address: 0 });
        (ring, Writer { words, state, count: 0 })
    }

    /// Checks that every record is whole and is the one that the losses say it is. Returns how many were lost.
    fn drain(ring: &mut Ring<impl Word>, next: &mut u64) -> u64 {
        let mut all_lost = 0;
        ring.drain(&mut Vec::new(), |lost, records| {
            all_lost += lost;
            *next += lost;
            for record in records {
                assert_eq!((record.time.0 as u32, record.payload), (*next as u32, *next as u32));
                *next += 1;
            }
        });
        all_lost
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn losses_are_exact_and_no_record_is_torn(
            size in prop::sample::select(vec![1024u64, 4096]),
            bursts in prop::collection::vec((prop_oneof![0..3000u64, 0..20_000u64, 0..250_000_000u64], 0..3usize), 1..12),
        ) {
            let (mut ring, mut writer) = ring(size as usize);
            let mut next = 0;
            for (records, half) in bursts {
                writer.write(records);
                // One half of a further record has arrived, or neither.
                if half < 2 {
                    writer.half(half);
                }
                let unread = writer.count - next;
                let lost = drain(&mut ring, &mut next);
                prop_assert_eq!(lost, (unread + u64::from(half < 2)).saturating_sub(size));
                prop_assert_eq!(next, writer.count);
                writer.write(1);
            }
        }
    }

    impl Word for loom::sync::atomic::AtomicU64 {
        fn get(&self) -> u64 {
            self.load(Ordering::Acquire)
        }
    }

    /// A ring of two records, whose writer's stores arrive in any order, as a GPU's may.
    #[test]
    fn no_schedule_tears_a_record_or_miscounts_a_loss() {
        const SIZE: u32 = 2 * RECORD_BYTES;
        for (count, passes) in [(3, 2), (5, 1)] {
            loom::model(move || {
                let words: &'static [_] = Vec::from_iter((0..4).map(|_| loom::sync::atomic::AtomicU64::new(0))).leak();
                let (mut ring, mut next) = (Ring { words, size: SIZE, cursor: SIZE }, 0);
                let reading = loom::thread::spawn(move || {
                    (0..passes).for_each(|_| _ = drain(&mut ring, &mut next));
                    (ring, next)
                });
                for (number, half) in (0..count).flat_map(|number| [(number, 0), (number, 1)]) {
                    let cursor = SIZE + number * RECORD_BYTES;
                    let word = u64::from(cursor / SIZE * SIZE) << 32 | u64::from(number);
                    words[(cursor % SIZE) as usize / 8 + half].store(word, Ordering::Relaxed);
                }
                let (mut ring, mut next) = reading.join().unwrap();
                (0..2).for_each(|_| _ = drain(&mut ring, &mut next));
                assert_eq!(next, u64::from(count));
            });
        }
    }

    #[test]
    fn a_racing_writer_is_accounted_for_in_full() {
        let (mut ring, mut writer) = ring(1024);
        let writing = std::thread::spawn(move || (0..20_000).for_each(|_| writer.write(100)));
        let mut next = 0;
        while !writing.is_finished() {
            drain(&mut ring, &mut next);
        }
        drain(&mut ring, &mut next);
        assert_eq!(next, 2_000_000);
    }
}
