//! When to record: the delay, the duration and the user's orders, and the windows in which a library without probes
//! has its operations timed precisely. The drain looks at the clock, so that the job's threads only read flags.

use crate::os;
use crate::runtime::Runtime;
use crate::settings::Timetable;
use cclscope_capture::Meta;
use cclscope_capture::control::{FILE_NAME, Order};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering};
use std::time::Duration;

const SHORTEST_POLL_MILLIS: u64 = 250;
/// A job that marks no steps is taken to have begun its work after so many calls.
const CALLS_OF_START_UP: u32 = 100;

pub struct Control {
    on: AtomicBool,
    window: AtomicBool,
    /// When the first window last began anew. `i64::MAX` until the first call.
    first_window_from: AtomicI64,
    /// It counts up to `CALLS_OF_START_UP`.
    calls: AtomicU32,
    has_seen_step: AtomicBool,
    has_seen_graph: AtomicBool,
    /// When the latest recording began or will begin. None: it waits for an order.
    from: Mutex<Option<i64>>,
    largest_comm: AtomicU32,
}

/// Whether to record at `now`, and whether a window is open. `wall` is the same moment on the wall clock.
fn state(timetable: &Timetable, from: Option<i64>, first_window_from: i64, now: i64, wall: i64) -> (bool, bool) {
    let Some(from) = from.filter(|&from| (0..timetable.duration).contains(&(now - from))) else {
        return (false, false);
    };
    // The wall clock opens later windows, so that they are the same on all ranks and for all communicators.
    let later = wall.rem_euclid(timetable.window_every) < timetable.window;
    (true, later || now.saturating_sub(from.max(first_window_from).min(now)) < timetable.first_window)
}

impl Control {
    pub fn new(timetable: &Timetable) -> Control {
        let now = os::now().0;
        let from = timetable.delay.map(|delay| now.saturating_add(delay));
        let (on, window) = state(timetable, from, i64::MAX, now, os::wall());
        Control {
            on: on.into(),
            window: window.into(),
            first_window_from: i64::MAX.into(),
            calls: 0.into(),
            has_seen_step: false.into(),
            has_seen_graph: false.into(),
            from: Mutex::new(from),
            largest_comm: 0.into(),
        }
    }

    pub fn is_on(&self) -> bool {
        self.on.load(Ordering::Relaxed)
    }

    pub fn is_window_open(&self) -> bool {
        self.window.load(Ordering::Relaxed)
    }

    /// Setting a job up may take many minutes, with a few calls on the way. So the first window begins anew at the first
    /// step and at the first graph. It begins at the first call too, for a job that has neither.
    fn begin_first_window(&self, timetable: &Timetable) {
        self.first_window_from.store(os::now().0, Ordering::Relaxed);
        if timetable.first_window > 0 && self.is_on() {
            self.window.store(true, Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn saw_call(&self, timetable: &Timetable) {
        if self.calls.load(Ordering::Relaxed) < CALLS_OF_START_UP {
            let count = self.calls.fetch_add(1, Ordering::Relaxed) + 1;
            if (count == 1 || count == CALLS_OF_START_UP) && !self.has_seen_step.load(Ordering::Relaxed) {
                self.begin_first_window(timetable);
            }
        }
    }

    /// A job may have spans on streams and no calls, and its first window must end too.
    pub fn saw_span(&self, timetable: &Timetable) {
        if self.first_window_from.load(Ordering::Relaxed) == i64::MAX {
            self.begin_first_window(timetable);
        }
    }

    pub fn saw_step(&self, timetable: &Timetable) {
        if !self.has_seen_step.swap(true, Ordering::Relaxed) {
            self.begin_first_window(timetable);
        }
    }

    pub fn saw_graph(&self, timetable: &Timetable) {
        if !self.has_seen_graph.swap(true, Ordering::Relaxed) {
            self.begin_first_window(timetable);
        }
    }

    pub fn has_seen_call(&self) -> bool {
        self.calls.load(Ordering::Relaxed) > 0
    }

    pub fn saw_comm(&self, size: u32) {
        self.largest_comm.fetch_max(size, Ordering::Relaxed);
    }

    /// Returns what the capture has to say, if the recording was paused or resumed.
    pub fn update(&self, timetable: &Timetable) -> Option<Meta> {
        let (from, time) = (*os::lock(&self.from), os::now());
        let (on, window) = state(timetable, from, self.first_window_from.load(Ordering::Relaxed), time.0, os::wall());
        self.window.store(window, Ordering::Relaxed);
        (self.on.swap(on, Ordering::Relaxed) != on).then_some(Meta::Recording { time, on })
    }
}

/// Looks for orders in the capture's folder.
pub struct Orders {
    /// When the latest that was obeyed was given.
    latest: i64,
    next_look: i64,
}

impl Orders {
    pub fn new() -> Orders {
        Orders { latest: crate::preload::loaded_at(), next_look: i64::MIN }
    }

    /// Looks if it is time to, and returns how long it is until the next time.
    pub fn poll(&mut self, runtime: &Runtime) -> Duration {
        let now = os::now().0;
        if now >= self.next_look {
            if let Some(order) = read(runtime).filter(|order| order.given > self.latest) {
                self.latest = order.given;
                *os::lock(&runtime.control.from) = order.record.then_some(now);
            }
            // All ranks together look 1,000 times a second at most, and at the same moments.
            let ranks = u64::from(runtime.control.largest_comm.load(Ordering::Relaxed));
            let period =
                (ranks.div_ceil(SHORTEST_POLL_MILLIS).next_power_of_two() * SHORTEST_POLL_MILLIS) as i64 * 1_000_000;
            self.next_look = now + period - os::wall().rem_euclid(period);
        }
        Duration::from_nanos((self.next_look - now) as u64)
    }
}

fn read(runtime: &Runtime) -> Option<Order> {
    let path = runtime.settings.folder.join(FILE_NAME);
    let mut text = String::new();
    std::fs::File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .ok()?
        .take(64)
        .read_to_string(&mut text)
        .ok()?;
    Order::decode(&text)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMETABLE: Timetable =
        Timetable { delay: Some(0), duration: 5000, first_window: 120, window: 5, window_every: 600 };

    #[test]
    fn the_first_window_waits_for_the_first_call_and_later_ones_follow_the_wall_clock() {
        let open = |first_call, now| state(&TIMETABLE, Some(100), first_call, now, now + 50).1;
        assert!(open(i64::MAX, 400));
        let windows: Vec<_> = (300..1200).filter(|&now| open(300, now)).collect();
        assert_eq!(windows, (300..420).chain(550..555).chain(1150..1155).collect::<Vec<_>>());
    }

    #[test]
    fn a_recording_lasts_from_its_start_for_its_duration_and_opens_a_window() {
        let at = |from, now| state(&TIMETABLE, from, 0, now, 100);
        assert_eq!(
            [999, 1000, 1120, 5999, 6000].map(|now| at(Some(1000), now)),
            [(false, false), (true, true), (true, false), (true, false), (false, false)]
        );
        assert_eq!(at(None, 1000), (false, false));
    }
}
