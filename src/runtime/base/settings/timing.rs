//! How work on a GPU is timed: `CCLSCOPE_TIMING`, `CCLSCOPE_POLL_US` and `CCLSCOPE_CLOCK_MS`.

use super::catalog;
use super::reader::Reader;
use cclscope_capture::Backend;
use std::time::Duration;

const USUAL_CLOCK_PERIOD_MILLIS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub polling: Polling,
    /// Both time a launch in a window, so that one can be checked against the other.
    pub polls_beside_stamps: bool,
    pub channels: Channels,
    /// These two are None unless the user has chosen.
    stamps: Option<bool>,
    clock_period_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Polling {
    Off,
    /// As often as the budget for CPU time allows.
    Adaptive,
    Every(Duration),
}

/// The profiler plugin's channel events.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channels {
    Off,
    WhereHarmless,
    Forced,
}

/// Which of our kernels may run on a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kernels {
    pub stamps: bool,
    pub clock: ClockKernel,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClockKernel {
    Never,
    /// Only when a communicator or a recorder is made.
    AtFirst,
    EveryMillis(u64),
}

/// The words in `CCLSCOPE_TIMING`.
#[derive(Clone, Copy, Default)]
struct Methods {
    polled: bool,
    stream: bool,
    plugin: bool,
    force_plugin: bool,
}

impl Methods {
    fn parse(text: &str) -> Option<Methods> {
        let mut methods = Methods::default();
        for word in text.split(',') {
            match word.trim().to_ascii_lowercase().as_str() {
                "polled" => methods.polled = true,
                "stream" => methods.stream = true,
                "plugin" => methods.plugin = true,
                "force-plugin" => methods.force_plugin = true,
                _ => return None,
            }
        }
        Some(methods)
    }
}

impl Polling {
    pub fn is_on(self) -> bool {
        self != Polling::Off
    }
}

/// With one hardware queue, a kernel of ours could hold up the job's.
fn has_one_queue(backend: Backend, variable: impl Fn(&str) -> Option<String>) -> bool {
    let is_one = |name| variable(name).is_some_and(|count| count.trim().parse() == Ok(1));
    is_one("CUDA_DEVICE_MAX_CONNECTIONS") || (backend == Backend::Hip && is_one("GPU_MAX_HW_QUEUES"))
}

impl Timing {
    pub(super) fn read(reader: &mut Reader<impl Fn(&str) -> Option<String>>) -> Timing {
        let up_to = |most: u64| move |text: &str| text.parse().ok().filter(|&number| number <= most);
        let chosen = reader.optional(catalog::TIMING, "a list of polled, stream and plugin", Methods::parse);
        let interval = reader.optional(catalog::POLL_US, "a whole number from 0 to 100000", up_to(100_000));
        let clock_period_ms =
            reader.optional(catalog::CLOCK_MS, "a whole number from 0 to 86400000", up_to(86_400_000));
        let methods = chosen.unwrap_or_default();
        Timing {
            polling: match interval {
                None => Polling::Adaptive,
                Some(0) => Polling::Off,
                Some(micros) => Polling::Every(Duration::from_micros(micros)),
            },
            polls_beside_stamps: methods.polled && methods.stream,
            channels: match methods {
                Methods { force_plugin: true, .. } => Channels::Forced,
                Methods { plugin: true, .. } => Channels::WhereHarmless,
                _ => Channels::Off,
            },
            stamps: chosen.map(|methods| methods.stream),
            clock_period_ms,
        }
    }

    /// The user then needs no warning about what goes without stamps.
    pub fn is_chosen(self) -> bool {
        self.stamps.is_some()
    }

    pub fn kernels(self, backend: Backend, variable: impl Fn(&str) -> Option<String>) -> Kernels {
        let one_queue = has_one_queue(backend, variable);
        let stamps = self.stamps.unwrap_or(!one_queue);
        let clock = match self.clock_period_ms {
            Some(0) => ClockKernel::AtFirst,
            Some(period) => ClockKernel::EveryMillis(period),
            None if !one_queue => ClockKernel::EveryMillis(USUAL_CLOCK_PERIOD_MILLIS),
            None if stamps || self.channels != Channels::Off => ClockKernel::AtFirst,
            None => ClockKernel::Never,
        };
        Kernels { stamps, clock }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::settings::tests::read;

    const ONE_QUEUE: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "1");

    fn kernels(backend: Backend, variables: &[(&str, &str)]) -> Kernels {
        let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        read(variables).0.timing.kernels(backend, variable)
    }

    #[test]
    fn one_hardware_queue_turns_all_our_kernels_off_unless_they_are_asked_for() {
        let none = Kernels { stamps: false, clock: ClockKernel::Never };
        let usual = Kernels { stamps: true, clock: ClockKernel::EveryMillis(1000) };
        assert_eq!(kernels(Backend::Cuda, &[]), usual);
        assert_eq!(kernels(Backend::Cuda, &[ONE_QUEUE]), none);
        assert_eq!(kernels(Backend::Hip, &[("GPU_MAX_HW_QUEUES", "1")]), none);
        assert_eq!(kernels(Backend::Cuda, &[("GPU_MAX_HW_QUEUES", "1")]), usual);
        assert_eq!(
            kernels(Backend::Cuda, &[ONE_QUEUE, ("CCLSCOPE_TIMING", "stream")]),
            Kernels { stamps: true, clock: ClockKernel::AtFirst }
        );
        assert_eq!(
            kernels(Backend::Cuda, &[ONE_QUEUE, ("CCLSCOPE_CLOCK_MS", "50")]).clock,
            ClockKernel::EveryMillis(50)
        );
    }

    #[test]
    fn channel_events_are_opt_in_and_polling_is_opt_out() {
        let timing = |value| read(&[("CCLSCOPE_TIMING", value)]).0.timing;
        assert_eq!(
            ["", "stream", "Stream, Plugin", "force-plugin"].map(|value| timing(value).channels),
            [Channels::Off, Channels::Off, Channels::WhereHarmless, Channels::Forced]
        );
        assert_eq!(timing("plugin").polling, Polling::Adaptive);
        assert_eq!(read(&[("CCLSCOPE_POLL_US", "0")]).0.timing.polling, Polling::Off);
    }
}
