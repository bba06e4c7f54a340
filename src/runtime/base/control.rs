//! When to record: the delay, the duration and the user's orders, and the windows in which a library without probes
//! has its operations timed precisely. The drain looks at the clock, so that the job's threads only read flags.

use super::os;
use super::settings::Timetable;
use cclscope_capture::Meta;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering};

/// A job that marks no steps is taken to have begun its work after so many calls.
const CALLS_OF_START_UP: u32 = 100;
/// The first window's start until the job's first call. The window stays open while it waits for that.
const NOT_YET: i64 = i64::MAX;

pub struct Control {
    timetable: Timetable,
    on: AtomicBool,
    window: AtomicBool,
    /// When the first window last began anew.
    first_window_from: AtomicI64,
    /// It counts up to `CALLS_OF_START_UP`.
    calls: AtomicU32,
    has_seen_step: AtomicBool,
    has_seen_graph: AtomicBool,
    /// When the latest recording began or will begin. None while it waits for an order.
    from: Mutex<Option<i64>>,
    largest_comm: AtomicU32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Paused,
    BetweenWindows,
    InWindow,
}

/// `now` and `wall` are the same moment, on the monotonic clock and on the wall clock.
fn phase(timetable: &Timetable, from: Option<i64>, first_window_from: i64, now: i64, wall: i64) -> Phase {
    let Some(from) = from.filter(|&from| (0..timetable.duration).contains(&(now - from))) else {
        return Phase::Paused;
    };
    let is_in_first = now.saturating_sub(from.max(first_window_from).min(now)) < timetable.first_window;
    // The wall clock opens later windows, so that they are the same on all ranks and for all communicators.
    let is_in_later = wall.rem_euclid(timetable.window_every) < timetable.window;
    if is_in_first || is_in_later { Phase::InWindow } else { Phase::BetweenWindows }
}

impl Control {
    pub fn new(timetable: Timetable) -> Control {
        let now = os::now().0;
        let from = timetable.delay.map(|delay| now.saturating_add(delay));
        let phase = phase(&timetable, from, NOT_YET, now, os::wall());
        Control {
            timetable,
            on: (phase != Phase::Paused).into(),
            window: (phase == Phase::InWindow).into(),
            first_window_from: NOT_YET.into(),
            calls: 0.into(),
            has_seen_step: false.into(),
            has_seen_graph: false.into(),
            from: Mutex::new(from),
            largest_comm: 0.into(),
        }
    }

    /// False while the recording is paused.
    pub fn is_on(&self) -> bool {
        self.on.load(Ordering::Relaxed)
    }

    pub fn is_window_open(&self) -> bool {
        self.window.load(Ordering::Relaxed)
    }

    /// Setting a job up may take many minutes, with a few calls on the way. So the first window begins anew at the first
    /// step and at the first graph. It begins at the first call too, for a job that has neither.
    fn begin_first_window(&self) {
        self.first_window_from.store(os::now().0, Ordering::Relaxed);
        if self.timetable.first_window > 0 && self.is_on() {
            self.window.store(true, Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn saw_call(&self) {
        if self.calls.load(Ordering::Relaxed) < CALLS_OF_START_UP {
            let count = self.calls.fetch_add(1, Ordering::Relaxed) + 1;
            if (count == 1 || count == CALLS_OF_START_UP) && !self.has_seen_step.load(Ordering::Relaxed) {
                self.begin_first_window();
            }
        }
    }

    /// A job may have spans on streams and no calls, and its first window must end too.
    pub fn saw_span(&self) {
        if self.first_window_from.load(Ordering::Relaxed) == NOT_YET {
            self.begin_first_window();
        }
    }

    pub fn saw_step(&self) {
        if !self.has_seen_step.swap(true, Ordering::Relaxed) {
            self.begin_first_window();
        }
    }

    pub fn saw_graph(&self) {
        if !self.has_seen_graph.swap(true, Ordering::Relaxed) {
            self.begin_first_window();
        }
    }

    pub fn has_seen_call(&self) -> bool {
        self.calls.load(Ordering::Relaxed) > 0
    }

    pub fn saw_comm(&self, size: u32) {
        self.largest_comm.fetch_max(size, Ordering::Relaxed);
    }

    /// The most ranks that any of the process's communicators has had.
    pub fn largest_comm(&self) -> u32 {
        self.largest_comm.load(Ordering::Relaxed)
    }

    /// Obeys the user: None pauses the recording, and a time starts a new one. It takes effect at the next `update`.
    pub fn record_from(&self, from: Option<i64>) {
        *os::lock(&self.from) = from;
    }

    /// Follows the clock. Returns the capture's entry about it if the recording was paused or resumed.
    pub fn update(&self) -> Option<Meta> {
        let from = *os::lock(&self.from);
        let time = os::now();
        let phase = phase(&self.timetable, from, self.first_window_from.load(Ordering::Relaxed), time.0, os::wall());
        self.window.store(phase == Phase::InWindow, Ordering::Relaxed);
        let on = phase != Phase::Paused;
        (self.on.swap(on, Ordering::Relaxed) != on).then_some(Meta::Recording { time, on })
    }
}

#[cfg(test)]
mod tests {
    use super::Phase::*;
    use super::*;

    const TIMETABLE: Timetable =
        Timetable { delay: Some(0), duration: 5000, first_window: 120, window: 5, window_every: 600 };

    #[test]
    fn the_first_window_waits_for_the_first_call_and_later_ones_follow_the_wall_clock() {
        let is_open = |first_call, now| phase(&TIMETABLE, Some(100), first_call, now, now + 50) == InWindow;
        assert!(is_open(NOT_YET, 400));
        let windows: Vec<_> = (300..1200).filter(|&now| is_open(300, now)).collect();
        assert_eq!(windows, (300..420).chain(550..555).chain(1150..1155).collect::<Vec<_>>());
    }

    #[test]
    fn a_recording_lasts_from_its_start_for_its_duration_and_opens_a_window() {
        let at = |from, now| phase(&TIMETABLE, from, 0, now, 100);
        assert_eq!(
            [999, 1000, 1120, 5999, 6000].map(|now| at(Some(1000), now)),
            [Paused, InWindow, BetweenWindows, BetweenWindows, Paused]
        );
        assert_eq!(at(None, 1000), Paused);
    }
}
