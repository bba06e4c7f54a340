//! The `CCLSCOPE_*` variables. `catalog.rs` declares and describes them.

mod catalog;
mod reader;
mod spelling;
mod timing;

pub use spelling::complaint_about_name;
pub use timing::{Channels, ClockKernel, Kernels, Polling, Timing};

use catalog::Setting;
use cclscope_capture::{EventMask, Numbers};
use reader::{FOR_EVER, Reader};
use std::path::PathBuf;
use std::time::Duration;

pub struct Settings {
    pub folder: PathBuf,
    pub events: EventMask,
    /// Of every `burst_every` calls of a kind, the first `burst` are recorded in detail.
    pub burst: u64,
    pub burst_every: u64,
    pub comms: Numbers,
    pub channels: Numbers,
    /// For each communicator.
    pub detail_bytes: usize,
    pub max_bytes: u64,
    pub file_mode: u32,
    /// One operation in so many has more than its call recorded.
    pub sample: u64,
    pub timing: Timing,
    pub timetable: Timetable,
    pub setup: bool,
    /// None: the hardware's health is not sampled.
    pub health_every: Option<Duration>,
}

/// In nanoseconds. `i64::MAX` is for ever.
#[derive(Clone, Copy)]
pub struct Timetable {
    /// None: until the user says so.
    pub delay: Option<i64>,
    pub duration: i64,
    pub first_window: i64,
    pub window: i64,
    pub window_every: i64,
}

impl Timetable {
    fn read(reader: &mut Reader<impl Fn(&str) -> Option<String>>) -> Timetable {
        let duration = reader.seconds(catalog::DURATION, Some("always"));
        // Whoever limits the recording wants all of it timed.
        let default = if duration == FOR_EVER { catalog::FIRST_WINDOW.default } else { "always" };
        let first_window = Setting { default, ..catalog::FIRST_WINDOW };
        Timetable {
            delay: Some(reader.seconds(catalog::DELAY, Some("manual"))).filter(|&delay| delay != FOR_EVER),
            duration,
            first_window: reader.seconds(first_window, Some("always")),
            window: reader.seconds(catalog::WINDOW, None),
            window_every: reader.seconds(catalog::WINDOW_EVERY, None).max(1),
        }
    }
}

impl Settings {
    /// A bad value gets its default, and a complaint.
    pub fn new(folder: PathBuf, variable: impl Fn(&str) -> Option<String>) -> (Settings, Vec<String>) {
        let mut reader = Reader { variable, complaints: Vec::new() };
        let settings = Settings {
            folder,
            events: reader.get(catalog::EVENTS, &EventMask::syntax(), EventMask::parse),
            burst: reader.number(catalog::BURST, 0..=1 << 40),
            burst_every: reader.number(catalog::BURST_EVERY, 1..=1 << 40),
            comms: reader.selection(catalog::COMMS),
            channels: reader.selection(catalog::CHANNELS),
            detail_bytes: (reader.number(catalog::DETAIL_MB, 1..=4096) as usize) << 20,
            max_bytes: reader.number(catalog::MAX_MB, 1..=1 << 30) << 20,
            file_mode: reader.get(catalog::FILE_MODE, "a mode such as 640", |text| {
                u32::from_str_radix(text, 8).ok().filter(|mode| mode & !0o066 == 0o600)
            }),
            sample: reader.number(catalog::SAMPLE, 1..=1 << 40),
            timing: Timing::read(&mut reader),
            timetable: Timetable::read(&mut reader),
            setup: reader.get(catalog::SETUP, "on or off", |text| match &text.to_ascii_lowercase()[..] {
                "on" | "1" => Some(true),
                "off" | "0" => Some(false),
                _ => None,
            }),
            health_every: Some(reader.seconds(catalog::HEALTH_EVERY, Some("off")))
                .filter(|nanos| ![0, FOR_EVER].contains(nanos))
                .map(|nanos| Duration::from_nanos(nanos as u64)),
        };
        (settings, reader.complaints)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn read(variables: &[(&str, &str)]) -> (Settings, Vec<String>) {
        Settings::new(PathBuf::new(), |name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn an_event_group_brings_those_that_it_needs() {
        let names = |text| read(&[("CCLSCOPE_EVENTS", text)]).0.events.names();
        assert_eq!(names("Phase, user"), ["collective", "primitive", "phase", "user"]);
        assert_eq!(names("net"), ["net"]);
        assert_eq!(names("").len(), EventMask::GROUPS.len());
        assert!(names("none").is_empty());
    }

    #[test]
    fn a_bad_value_is_named_and_gets_the_default() {
        let (settings, complaints) =
            read(&[("CCLSCOPE_BURST_EVERY", "0"), ("CCLSCOPE_CHANNELS", "3-1"), ("CCLSCOPE_COMMS", "1, 4-5")]);
        assert_eq!(settings.burst_every, 1009);
        assert!(settings.channels.has(63));
        assert_eq!((0..7).filter(|&comm| settings.comms.has(comm)).collect::<Vec<_>>(), [1, 4, 5]);
        assert_eq!(complaints.len(), 2);
        assert_eq!(complaints[1], "CCLSCOPE_CHANNELS=\"3-1\" is not a list such as 0,4-7; using all");
    }

    #[test]
    fn times_are_seconds_or_their_word() {
        let (settings, complaints) =
            read(&[("CCLSCOPE_DELAY", "Manual"), ("CCLSCOPE_DURATION", "1.5"), ("CCLSCOPE_WINDOW", "nan")]);
        let Timetable { delay, duration, first_window, window, .. } = settings.timetable;
        assert_eq!((delay, duration, first_window, window), (None, 1_500_000_000, i64::MAX, 5_000_000_000));
        assert_eq!(complaints, ["CCLSCOPE_WINDOW=\"nan\" is not a number of seconds; using 5"]);
    }
}
