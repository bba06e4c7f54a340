//! The orders that `cclscope start` and `cclscope stop` leave in the capture's folder.

use super::control::Control;
use super::os;
use cclscope_capture::control::{FILE_NAME, Order};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

const SHORTEST_PERIOD_MILLIS: u64 = 250;
/// More than an order takes.
const MOST_BYTES: u64 = 64;

/// In nanoseconds since 1970.
static LOADED_AT: AtomicI64 = AtomicI64::new(0);

/// The library has just been loaded. Earlier orders were meant for another job.
pub fn ignore_earlier() {
    LOADED_AT.store(os::wall(), Ordering::Relaxed);
}

pub struct Orders {
    path: PathBuf,
    /// When the order that was obeyed last was given.
    latest: i64,
    next_look: i64,
}

/// In nanoseconds. All ranks together look 1,000 times a second at most.
fn period(ranks: u32) -> i64 {
    let millis = u64::from(ranks).div_ceil(SHORTEST_PERIOD_MILLIS).next_power_of_two() * SHORTEST_PERIOD_MILLIS;
    millis as i64 * 1_000_000
}

impl Orders {
    pub fn new(folder: &Path) -> Orders {
        Orders { path: folder.join(FILE_NAME), latest: LOADED_AT.load(Ordering::Relaxed), next_look: i64::MIN }
    }

    /// Looks for an order if it is time to, and returns how long it is until the next look.
    pub fn poll(&mut self, control: &Control) -> Duration {
        let now = os::now().0;
        if now >= self.next_look {
            if let Some(order) = self.read().filter(|order| order.given > self.latest) {
                self.latest = order.given;
                control.record_from(order.record.then_some(now));
            }
            // The wall clock makes all ranks look at the same moments.
            let period = period(control.largest_comm());
            self.next_look = now + period - os::wall().rem_euclid(period);
        }
        Duration::from_nanos((self.next_look - now) as u64)
    }

    fn read(&self) -> Option<Order> {
        let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path).ok()?;
        let mut text = String::new();
        file.take(MOST_BYTES).read_to_string(&mut text).ok()?;
        Order::decode(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn larger_jobs_look_less_often() {
        assert_eq!([0, 250, 251, 10_000].map(|ranks| period(ranks) / 1_000_000), [250, 250, 500, 16_000]);
    }
}
