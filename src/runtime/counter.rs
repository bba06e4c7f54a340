//! The time of a host event. Reading the CPU's counter takes less than half as long as reading the clock, so a thread
//! of the job reads that, and the drain turns it into the clock's time.

use crate::os;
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

    /// The counter and the clock at one moment: the narrowest of a few tries, in case the thread is descheduled.
    pub fn mark(self) -> Mark {
        let bracket = |_| (self.read(), os::now(), self.read());
        let (before, time, after) =
            [0; 3].map(bracket).into_iter().min_by_key(|(before, _, after)| after - before).unwrap_or_default();
        Mark { count: if self.is_the_cpus { before.midpoint(after) } else { time.0 }, time }
    }
}

#[derive(Clone, Copy)]
pub struct Mark {
    count: i64,
    time: HostNanos,
}

/// Turns counts into times, by the line through two recent marks.
pub struct Scale {
    marks: [Mark; 2],
    latest: Mark,
    nanos_per_count: f64,
}

impl Scale {
    /// The older mark is kept so old at least, so that the line is good a little beyond both.
    const BASE_NANOS: i64 = 100_000_000;

    pub fn new(first: Mark) -> Scale {
        Scale { marks: [first; 2], latest: first, nanos_per_count: 1.0 }
    }

    pub fn update(&mut self, latest: Mark) {
        if latest.time.0 - self.marks[1].time.0 >= Scale::BASE_NANOS {
            self.marks = [self.marks[1], latest];
        }
        let counts = latest.count - self.marks[0].count;
        if counts > 0 {
            self.nanos_per_count = (latest.time.0 - self.marks[0].time.0) as f64 / counts as f64;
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
        let mut scale = Scale::new(mark(0));
        for pass in 1..500 {
            let now = pass * 12_000_000;
            scale.update(mark(now));
            let error = (scale.time(now - 6_000_000).0 - time(now - 6_000_000)).abs();
            assert!(error <= if (250..305).contains(&pass) { 1000 } else { 1 }, "{pass}: {error}");
        }
    }
}
