//! Keeps a kind of the survey's work within its share of a core.

use crate::base::os;
use std::time::Duration;

/// Work takes one part in so many of the time, which is 0.05% of a core.
const TIME_PER_WORK: i64 = 2000;
/// It may run ahead of that by so much CPU time, so that a short job is surveyed too.
const CREDIT_NANOS: i64 = 100_000_000;

pub struct Pace {
    /// The host's time at which all work so far is paid for.
    paid_at: i64,
}

impl Pace {
    pub fn new() -> Pace {
        Pace { paid_at: os::now().0 }
    }

    pub fn count<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let before = os::thread_cpu();
        let result = work();
        let nanos = os::thread_cpu().saturating_sub(before).as_nanos() as i64;
        self.paid_at = self.paid_at.max(os::now().0) + nanos * TIME_PER_WORK;
        result
    }

    /// The time until more may be done.
    pub fn rest(&self) -> Duration {
        Duration::from_nanos((self.paid_at - CREDIT_NANOS * TIME_PER_WORK - os::now().0).max(0) as u64)
    }
}
