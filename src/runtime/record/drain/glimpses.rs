//! Clock samples from the GPU times that the profiler plugin passes on, for a GPU with no kernel or record of ours.
//! The library's proxy thread spins on those times, so most reach us within microseconds.

use super::sightings::{INTERVAL_NANOS, needs_samples};
use crate::base::os;
use crate::record::comms::Comms;
use cclscope_capture::stock::{ChannelEdge, StockEvent};
use cclscope_capture::{ClockSample, HostEvent, HostNanos, Ticks};
use std::collections::BTreeMap;

/// Two glimpses that agree so closely were both prompt, and the better is taken to be late by twice this at most.
const AGREEMENT_NANOS: i64 = 50_000;

/// By communicator. None for one whose device needs no samples.
#[derive(Default)]
pub struct Glimpses(BTreeMap<u32, Option<Promptest>>);

/// The glimpse of an interval that came soonest after its ticks.
struct Promptest {
    opened: HostNanos,
    first_ticks: Ticks,
    nanos_per_tick: f64,
    sample: ClockSample,
    // Both delays have the same unknown offset.
    shortest_delay: i64,
    second_delay: i64,
}

impl Promptest {
    fn new(device: u32, ticks_per_second: u64, seen: HostNanos, ticks: Ticks) -> Promptest {
        Promptest {
            opened: seen,
            first_ticks: ticks,
            nanos_per_tick: 1e9 / ticks_per_second as f64,
            sample: ClockSample { device, ticks, before: seen, after: seen },
            shortest_delay: i64::MAX,
            second_delay: i64::MAX,
        }
    }

    fn add(&mut self, seen: HostNanos, ticks: Ticks) {
        let elapsed = (ticks.0.wrapping_sub(self.first_ticks.0) as i64 as f64 * self.nanos_per_tick) as i64;
        let delay = (seen.0 - self.opened.0).saturating_sub(elapsed);
        if delay < self.shortest_delay {
            self.second_delay = self.shortest_delay;
            self.shortest_delay = delay;
            let before = HostNanos(seen.0 - 2 * AGREEMENT_NANOS);
            self.sample = ClockSample { ticks, before, after: seen, ..self.sample };
        } else if ticks != self.sample.ticks {
            self.second_delay = self.second_delay.min(delay);
        }
    }

    fn sample(&self) -> Option<ClockSample> {
        (self.second_delay.saturating_sub(self.shortest_delay) < AGREEMENT_NANOS).then_some(self.sample)
    }
}

impl Glimpses {
    /// It ignores an event that has no GPU time.
    pub fn add(&mut self, comms: &Comms, seen: HostNanos, event: &HostEvent) {
        let &HostEvent::Stock(StockEvent::Channel(ChannelEdge { comm, ticks: Some(ticks @ Ticks(1..)), .. })) = event
        else {
            return;
        };
        let promptest = self.0.entry(comm).or_insert_with(|| {
            let device = &comms.get(comm)?.device;
            needs_samples(device, seen)
                .then(|| Promptest::new(device.meta.id, device.meta.ticks_per_second, seen, ticks))
        });
        if let Some(promptest) = promptest {
            promptest.add(seen, ticks);
        }
    }

    /// Of the intervals that are over, or of `all`.
    pub fn samples(&mut self, all: bool) -> impl Iterator<Item = ClockSample> {
        let now = os::now();
        let over = self.0.extract_if(.., move |_, promptest| {
            all || promptest.as_ref().is_none_or(|promptest| now.0 - promptest.opened.0 > INTERVAL_NANOS)
        });
        over.filter_map(|(_, promptest)| promptest?.sample())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_promptest_glimpse_is_a_sample_once_another_agrees_with_it() {
        let mut promptest = Promptest::new(0, 100_000_000, HostNanos(0), Ticks(7));
        let mut glimpse = |at: i64, late: i64| {
            promptest.add(HostNanos(at + late), Ticks(7 + at as u64 / 10));
            promptest.sample().map(|sample| (sample.ticks.0, sample.after.0))
        };
        assert_eq!([glimpse(0, 4_000_000), glimpse(5_000_000, 3000), glimpse(6_000_000, 900_000)], [None; 3]);
        assert_eq!(glimpse(7_000_000, 9000), Some((500_007, 5_003_000)));
    }
}
