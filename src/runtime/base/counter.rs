//! The time of a host event. Reading the CPU's counter takes less than half as long as reading the clock, so a thread
//! of the job reads that, and the drain turns it into the clock's time.

use super::os;
use cclscope_capture::HostNanos;

#[derive(Clone, Copy)]
pub struct Counter {
    /// The kernel bases its clock on the counter only if that has a constant rate, and is the same on all cores.
    is_the_cpus: bool,
}

impl Counter {
    pub fn new() -> Counter {
        let source = std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource");
        Counter { is_the_cpus: source.is_ok_and(|source| matches!(source.trim(), "tsc" | "arch_sys_counter")) }
    }

    #[inline(always)]
    pub fn read(self) -> i64 {
        if !self.is_the_cpus {
            return os::now().0;
        }
        // SAFETY, both: the C library's clock uses the same instruction.
        #[cfg(target_arch = "x86_64")]
        return unsafe { std::arch::x86_64::_rdtsc() } as i64;
        #[cfg(target_arch = "aarch64")]
        return unsafe {
            let count: i64;
            std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack));
            count
        };
    }

    /// The counter and the clock at one moment.
    fn mark(self) -> Mark {
        let reading = os::bracket(|| self.read(), os::now);
        let count = if self.is_the_cpus { reading.before.midpoint(reading.after) } else { reading.value.0 };
        Mark { count, time: reading.value }
    }
}

#[derive(Clone, Copy)]
struct Mark {
    count: i64,
    time: HostNanos,
}

/// Turns counts into times, by the line through the latest mark and an older one.
pub struct Scale {
    counter: Counter,
    older: Mark,
    /// It becomes the older one once it is old enough.
    next_older: Mark,
    latest: Mark,
    nanos_per_count: f64,
}

impl Scale {
    /// The older mark is kept so old at least, so that the line is good a little beyond both.
    const BASE_NANOS: i64 = 100_000_000;

    pub fn new(counter: Counter) -> Scale {
        Scale::from_mark(counter, counter.mark())
    }

    fn from_mark(counter: Counter, first: Mark) -> Scale {
        Scale { counter, older: first, next_older: first, latest: first, nanos_per_count: 1.0 }
    }

    /// Makes the line good for the counts that were read up to now.
    pub fn update(&mut self) {
        self.add_mark(self.counter.mark());
    }

    fn add_mark(&mut self, latest: Mark) {
        if latest.time.0 - self.next_older.time.0 >= Scale::BASE_NANOS {
            self.older = self.next_older;
            self.next_older = latest;
        }
        let counts = latest.count - self.older.count;
        if counts > 0 {
            self.nanos_per_count = (latest.time.0 - self.older.time.0) as f64 / counts as f64;
        }
        self.latest = latest;
    }

    pub fn time(&self, count: i64) -> HostNanos {
        HostNanos(self.latest.time.0 + ((count - self.latest.count) as f64 * self.nanos_per_count).round() as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_become_times_also_after_the_clocks_rate_was_adjusted() {
        // Three counts to a nanosecond, and from the first second on the clock is slewed by 500 ppm.
        let time = |count: i64| count / 3 + (count / 3 - 1_000_000_000).max(0) / 2000;
        let mark = |count| Mark { count, time: HostNanos(time(count)) };
        let mut scale = Scale::from_mark(Counter::new(), mark(0));
        for pass in 1..500 {
            let now = pass * 12_000_000;
            scale.add_mark(mark(now));
            let error = (scale.time(now - 6_000_000).0 - time(now - 6_000_000)).abs();
            assert!(error <= if (250..305).contains(&pass) { 1000 } else { 1 }, "{pass}: {error}");
        }
    }
}
