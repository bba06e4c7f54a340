//! Clock samples that need no kernel, for a GPU on which we may launch none: a record was written after the drain
//! last looked, and before it saw it. Each sighting is as wide as the drain's period, but of many some are narrow on
//! one side and some on the other. Without records, the times that the profiler plugin passes on serve as glimpses.

use crate::device::Device;
use crate::runtime::Runtime;
use cclscope_capture::stock::{ChannelEdge, StockEvent};
use cclscope_capture::{ClockSample, HostEvent, HostNanos, Ticks, abi};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

const WINDOW_NANOS: i64 = 250_000_000;
/// How far the clocks may drift apart within a window, and how long a record may take to reach the host.
const DRIFT_NANOS: i64 = WINDOW_NANOS / 5000;
const FLIGHT_NANOS: i64 = 50_000;
/// The clock kernel's samples are better, while they keep coming.
const STALE_NANOS: i64 = 2_000_000_000;

/// Two glimpses that agree so closely were both prompt, and the better is taken to be late by twice this at most.
const AGREEMENT_NANOS: i64 = 50_000;

fn needs_samples(device: &Device, now: HostNanos) -> bool {
    device.has_driver() && now.0 - device.last_sampled.load(Ordering::Relaxed) > STALE_NANOS
}

/// By device.
#[derive(Default)]
pub struct Sightings(BTreeMap<u32, Window>);

/// What the sightings so far say about when the clock read `sample.ticks`.
struct Window {
    sample: ClockSample,
    nanos_per_tick: f64,
    opened: HostNanos,
}

impl Window {
    fn add(&mut self, (not_before, first): (HostNanos, Ticks), (not_after, last): (HostNanos, Ticks)) {
        let spare = 64 - abi::CCLSCOPE_TIME_BITS;
        let later = |ticks: Ticks| {
            (((ticks.0.wrapping_sub(self.sample.ticks.0) as i64) << spare >> spare) as f64 * self.nanos_per_tick) as i64
        };
        self.sample.before =
            self.sample.before.max(HostNanos(not_before.0 - later(first) - DRIFT_NANOS - FLIGHT_NANOS));
        self.sample.after = self.sample.after.min(HostNanos(not_after.0 - later(last) + DRIFT_NANOS));
    }
}

impl Sightings {
    /// The first of some new records with a time before it was written, and the last with one after.
    pub fn add(&mut self, device: &Device, first: (HostNanos, Ticks), last: (HostNanos, Ticks)) {
        let (now, meta) = (last.0, &device.meta);
        if needs_samples(device, now) {
            let sample = ClockSample {
                device: meta.id,
                ticks: first.1,
                before: HostNanos(i64::MIN),
                after: HostNanos(i64::MAX),
            };
            let new = || Window { sample, nanos_per_tick: 1e9 / meta.ticks_per_second as f64, opened: now };
            let window = self.0.entry(meta.id).or_insert_with(new);
            if now.0 - window.opened.0 <= WINDOW_NANOS {
                window.add(first, last);
            }
        }
    }

    /// Of the windows that are over, or of `all`. One that contradicts itself saw a writer that was held up.
    pub fn samples(&mut self, all: bool) -> impl Iterator<Item = ClockSample> {
        let now = crate::os::now();
        let over = self.0.extract_if(.., move |_, window| all || now.0 - window.opened.0 > WINDOW_NANOS);
        over.map(|(_, window)| window.sample).filter(|sample| sample.before <= sample.after)
    }
}

/// The library's proxy thread spins on a kernel's times, so most reach us within microseconds. By communicator.
#[derive(Default)]
pub struct Glimpses(BTreeMap<u32, Option<Prompt>>);

/// The glimpse of a window that came soonest after its ticks.
struct Prompt {
    opened: HostNanos,
    first_ticks: Ticks,
    nanos_per_tick: f64,
    sample: ClockSample,
    /// The two shortest, each with the same unknown offset.
    delays: [i64; 2],
}

impl Prompt {
    fn add(&mut self, seen: HostNanos, ticks: Ticks) {
        let elapsed = (ticks.0.wrapping_sub(self.first_ticks.0) as i64 as f64 * self.nanos_per_tick) as i64;
        let delay = (seen.0 - self.opened.0).saturating_sub(elapsed);
        if delay < self.delays[0] {
            self.delays = [delay, self.delays[0]];
            self.sample =
                ClockSample { ticks, before: HostNanos(seen.0 - 2 * AGREEMENT_NANOS), after: seen, ..self.sample };
        } else if ticks != self.sample.ticks {
            self.delays[1] = self.delays[1].min(delay);
        }
    }

    fn sample(&self) -> Option<ClockSample> {
        (self.delays[1].saturating_sub(self.delays[0]) < AGREEMENT_NANOS).then_some(self.sample)
    }
}

impl Glimpses {
    pub fn add(&mut self, runtime: &Runtime, seen: HostNanos, event: &HostEvent) {
        let &HostEvent::Stock(StockEvent::Channel(ChannelEdge { comm, ticks: Some(ticks @ Ticks(1..)), .. })) = event
        else {
            return;
        };
        let new = || {
            let device =
                runtime.comms.get(comm).map(|comm| comm.device.clone()).filter(|device| needs_samples(device, seen))?;
            let sample = ClockSample { device: device.meta.id, ticks, before: seen, after: seen };
            let nanos_per_tick = 1e9 / device.meta.ticks_per_second as f64;
            Some(Prompt { opened: seen, first_ticks: ticks, nanos_per_tick, sample, delays: [i64::MAX; 2] })
        };
        self.0.entry(comm).or_insert_with(new).iter_mut().for_each(|prompt| prompt.add(seen, ticks));
    }

    /// Of the windows that are over, or of `all`.
    pub fn samples(&mut self, all: bool) -> impl Iterator<Item = ClockSample> {
        let now = crate::os::now();
        let is_over = move |_: &u32, prompt: &mut Option<Prompt>| {
            all || prompt.as_ref().is_none_or(|prompt| now.0 - prompt.opened.0 > WINDOW_NANOS)
        };
        self.0.extract_if(.., is_over).filter_map(|(_, prompt)| prompt?.sample())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_promptest_glimpse_is_a_sample_once_another_agrees_with_it() {
        let sample = ClockSample { device: 0, ticks: Ticks(0), before: HostNanos(0), after: HostNanos(0) };
        let mut prompt =
            Prompt { opened: HostNanos(0), first_ticks: Ticks(7), nanos_per_tick: 10.0, sample, delays: [i64::MAX; 2] };
        let mut glimpse = |at: i64, late: i64| {
            prompt.add(HostNanos(at + late), Ticks(7 + at as u64 / 10));
            prompt.sample().map(|sample| (sample.ticks.0, sample.after.0))
        };
        assert_eq!([glimpse(0, 4_000_000), glimpse(5_000_000, 3000), glimpse(6_000_000, 900_000)], [None; 3]);
        assert_eq!(glimpse(7_000_000, 9000), Some((500_007, 5_003_000)));
    }

    #[test]
    fn many_wide_sightings_make_a_narrow_bracket_that_holds() {
        // A record every 70 us for a window, on a clock that is 150 ppm fast and wraps on the way.
        let ticks = |host: i64| {
            Ticks((host + host * 150 / 1_000_000 - 100_000_000) as u64 & ((1 << abi::CCLSCOPE_TIME_BITS) - 1))
        };
        let sample =
            ClockSample { device: 0, ticks: ticks(70_000), before: HostNanos(i64::MIN), after: HostNanos(i64::MAX) };
        let mut window = Window { sample, nanos_per_tick: 1.0, opened: HostNanos(0) };
        for looked in (0..WINDOW_NANOS - 4_000_000).step_by(4_000_000) {
            let saw = looked + 4_000_000;
            window.add(
                (HostNanos(looked), ticks((looked / 70_000 + 1) * 70_000)),
                (HostNanos(saw), ticks(saw / 70_000 * 70_000)),
            );
        }
        let ClockSample { before, after, .. } = window.sample;
        assert!(before.0 <= 70_000 && 70_000 <= after.0 && after.0 - before.0 < 200_000, "{before:?} {after:?}");
    }
}
