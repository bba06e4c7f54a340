//! How often the poller looks. Waking a thread costs ten times more on some machines than on others, so by default the
//! interval follows what a look is measured to cost.

use crate::base::os;
use crate::base::settings::Polling;
use std::time::Duration;

/// The poller's part of the runtime's budget, which is 1% of a core.
const CPU_SHARE: f64 = 0.003;
/// A query takes the driver's lock, which the job's launches need too.
const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_millis(20);
/// The cost is averaged over so many looks.
const LOOKS_PER_MEASUREMENT: u32 = 64;

pub struct Pace {
    interval: Duration,
    is_fixed: bool,
    looks: u32,
    cpu_before: Duration,
}

fn affordable(cost_of_a_look: Duration) -> Duration {
    cost_of_a_look.div_f64(CPU_SHARE).clamp(SHORTEST, LONGEST)
}

impl Pace {
    pub fn new(polling: Polling) -> Pace {
        let fixed = if let Polling::Every(interval) = polling { Some(interval) } else { None };
        Pace { interval: fixed.unwrap_or(SHORTEST), is_fixed: fixed.is_some(), looks: 0, cpu_before: os::thread_cpu() }
    }

    /// After a look: how long to sleep.
    pub fn next(&mut self) -> Duration {
        self.looks = (self.looks + 1) % LOOKS_PER_MEASUREMENT;
        if self.looks == 0 && !self.is_fixed {
            let cpu = os::thread_cpu();
            self.interval = affordable(cpu.saturating_sub(self.cpu_before) / LOOKS_PER_MEASUREMENT);
            self.cpu_before = cpu;
        }
        self.interval
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_keeps_to_the_budget_within_its_limits() {
        let millis = |cost| affordable(Duration::from_micros(cost)).as_secs_f64() * 1e3;
        assert_eq!([0, 15, 1000].map(|cost| millis(cost).round()), [1.0, 5.0, 20.0]);
    }
}
