//! NPKit's records, and the ticks in which they count time.

use crate::model::{LocalTime, Nanos, nearest};

pub const RECORD_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub struct Record {
    pub id: u8,
    pub bytes: u32,
    /// Three spare bytes. The proxy puts a transfer's slot there.
    pub reserved: u32,
    pub ticks: u64,
}

impl Record {
    /// Whether its ticks are nanoseconds from between 2006 and 2043, as a host's clock gives them.
    pub fn has_time_since_1970(self) -> bool {
        self.ticks >> 60 == 1
    }

    #[inline(always)]
    pub fn new(bytes: &[u8; RECORD_BYTES]) -> Record {
        let word = u128::from_le_bytes(*bytes);
        Record {
            id: word as u8,
            bytes: (word >> 8) as u32,
            reserved: (word >> 40) as u32 & 0xff_ffff,
            ticks: (word >> 64) as u64,
        }
    }
}

/// The nanoseconds of one tick of a clock.
#[derive(Clone, Copy)]
pub enum Tick {
    /// This is kept out of a double, which would round a time since 1970.
    Whole(Nanos),
    Fractional(f64),
}

impl Tick {
    pub fn from_nanos(nanos: f64) -> Tick {
        if nanos as Nanos as f64 == nanos { Tick::Whole(nanos as Nanos) } else { Tick::Fractional(nanos) }
    }

    #[inline(always)]
    pub fn times(self, ticks: u64) -> Nanos {
        // A difference of ticks may be negative.
        let ticks = ticks as i64;
        let nanos = match self {
            Tick::Whole(each) => ticks.saturating_mul(each),
            Tick::Fractional(each) => nearest(ticks as f64 * each),
        };
        nanos.clamp(-LocalTime::LATEST.0, LocalTime::LATEST.0)
    }
}
