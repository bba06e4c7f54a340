//! The launches that were timed by polled events. Their edges and their calls come from different threads, so in either
//! order.

use crate::model::{Cut, PollErrors, Time};
use cclscope_capture::polled::EdgeKind;
use rustc_hash::FxHashMap;

/// A launch is claimed by its calls within microseconds. One that isn't after so long had calls that weren't recorded.
const CLAIM_PATIENCE_NANOS: i64 = 2_000_000_000;

/// The true time lies between these two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bracket {
    pub earliest: Time,
    pub latest: Time,
}

impl Bracket {
    pub fn micros(self) -> u32 {
        PollErrors::micros(self.latest.0 - self.earliest.0)
    }
}

/// From a launch's earliest possible start to its latest possible end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PolledInterval {
    pub start: Time,
    pub end: Time,
    pub errors: PollErrors,
    pub cut: Option<Cut>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    Queued,
    RunningSince(Time),
    OverAt(Time),
}

#[derive(Default)]
struct Launch {
    begin: Option<Bracket>,
    end: Option<Bracket>,
    /// Why it has no end, and until when it is known to have run.
    cut: Option<(Cut, Time)>,
    /// How many executions are yet to take its times.
    claims: u32,
}

impl Launch {
    fn progress(&self) -> Progress {
        match (self.begin, self.end, self.cut) {
            (_, Some(end), _) => Progress::OverAt(end.latest),
            (_, _, Some((_, until))) => Progress::OverAt(until),
            (Some(begin), ..) => Progress::RunningSince(begin.latest),
            _ => Progress::Queued,
        }
    }

    fn interval(&self) -> Option<PolledInterval> {
        // Without its begin, which was lost, it is still known to be over.
        let begin = self.begin.or(self.end)?;
        let (end, cut) = match (self.end, self.cut) {
            (Some(end), _) => (end.latest, self.begin.is_none().then_some(Cut::Lost)),
            (None, Some((cut, until))) => (until, Some(cut)),
            (None, None) => (begin.latest, Some(Cut::Lost)),
        };
        let errors = PollErrors { start_us: begin.micros(), end_us: self.end.map_or(0, Bracket::micros) };
        Some(PolledInterval { start: begin.earliest, end: end.max(begin.latest), errors, cut })
    }
}

/// By their tags.
#[derive(Default)]
pub struct PolledLaunches(FxHashMap<u32, Launch>);

impl PolledLaunches {
    pub fn claim(&mut self, tag: u32) {
        self.0.entry(tag).or_default().claims += 1;
    }

    pub fn edge(&mut self, tag: u32, kind: EdgeKind, bracket: Bracket) {
        let launch = self.0.entry(tag).or_default();
        match kind {
            EdgeKind::Begin => launch.begin = Some(bracket),
            EdgeKind::End => launch.end = Some(bracket),
            EdgeKind::Abandoned => launch.cut = Some((Cut::Lost, bracket.earliest)),
        }
    }

    /// The launch has failed, or where it ended on its stream is unknown. Its executions have no times.
    pub fn forget(&mut self, tag: u32) {
        self.0.remove(&tag);
    }

    /// None if it was forgotten.
    pub fn progress(&self, tag: u32) -> Option<Progress> {
        self.0.get(&tag).filter(|launch| launch.claims > 0).map(Launch::progress)
    }

    /// Ends those that are running.
    pub fn cut(&mut self, cut: Cut, until: Time) {
        for launch in self.0.values_mut().filter(|launch| matches!(launch.progress(), Progress::RunningSince(_))) {
            launch.cut = Some((cut, until));
        }
    }

    /// Gives up one claim on each, and returns the time from the first one's start to the last one's end.
    pub fn take(&mut self, tags: &[u32]) -> Option<PolledInterval> {
        let mut whole: Option<PolledInterval> = None;
        for tag in tags {
            let Some(launch) = self.0.get_mut(tag).filter(|launch| launch.claims > 0) else { continue };
            whole = match (whole, launch.interval()) {
                (Some(first), Some(last)) => Some(PolledInterval {
                    end: last.end.max(first.end),
                    errors: PollErrors { end_us: last.errors.end_us, ..first.errors },
                    cut: last.cut.or(first.cut),
                    ..first
                }),
                (first, last) => first.or(last),
            };
            launch.claims -= 1;
            if launch.claims == 0 {
                self.0.remove(tag);
            }
        }
        whole
    }

    pub fn forget_unclaimed(&mut self, now: Time) {
        self.0.retain(|_, launch| match launch.progress() {
            Progress::RunningSince(time) | Progress::OverAt(time) => {
                launch.claims > 0 || now.0 - time.0 < CLAIM_PATIENCE_NANOS
            }
            Progress::Queued => true,
        });
    }
}

/// How precise the polled operations are.
#[derive(Default)]
pub struct PollTally {
    pub operations: u64,
    sum_us: u64,
    worst_us: u32,
}

impl PollTally {
    pub fn add(&mut self, errors: PollErrors) {
        let error = errors.start_us.max(errors.end_us);
        self.absorb(&PollTally { operations: 1, sum_us: error.into(), worst_us: error });
    }

    pub fn absorb(&mut self, other: &PollTally) {
        self.operations += other.operations;
        self.sum_us = self.sum_us.saturating_add(other.sum_us);
        self.worst_us = self.worst_us.max(other.worst_us);
    }

    pub fn note(&self) -> String {
        format!(
            "Operations that were timed by polling: {}. Their times are right to within {:.1} ms on average and {:.1} ms at \
             worst, and a shorter delay or latency can't be seen in them.",
            self.operations,
            self.sum_us as f64 / self.operations.max(1) as f64 / 1e3,
            f64::from(self.worst_us) / 1e3
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bracket(earliest_us: i64, latest_us: i64) -> Bracket {
        Bracket { earliest: Time(earliest_us * 1000), latest: Time(latest_us * 1000 - 1) }
    }

    #[test]
    fn a_launch_covers_both_brackets_whether_its_edges_or_its_calls_come_first() {
        let mut launches = PolledLaunches::default();
        launches.claim(1);
        assert_eq!(launches.progress(1), Some(Progress::Queued));
        for tag in [1, 2] {
            launches.edge(tag, EdgeKind::Begin, bracket(10, 30));
            launches.edge(tag, EdgeKind::End, bracket(50, 90));
        }
        launches.claim(2);
        let errors = PollErrors { start_us: 20, end_us: 40 };
        let expected = PolledInterval { start: Time(10_000), end: Time(89_999), errors, cut: None };
        assert_eq!(
            [launches.take(&[1]), launches.take(&[2]), launches.take(&[2])],
            [Some(expected), Some(expected), None]
        );
    }

    #[test]
    fn a_launch_that_runs_at_the_end_is_unfinished_and_one_that_was_abandoned_is_incomplete() {
        let mut launches = PolledLaunches::default();
        for tag in [1, 2] {
            launches.claim(tag);
            launches.edge(tag, EdgeKind::Begin, bracket(10, 30));
        }
        launches.claim(3);
        launches.edge(2, EdgeKind::Abandoned, bracket(12, 13));
        launches.cut(Cut::Unfinished, Time(1 << 30));
        let cuts = [1, 2, 3].map(|tag| launches.take(&[tag]).map(|interval| (interval.cut, interval.end)));
        assert_eq!(cuts, [Some((Some(Cut::Unfinished), Time(1 << 30))), Some((Some(Cut::Lost), Time(29_999))), None]);
    }
}
