//! The launches that were timed by polled events. Their edges and their calls come from different threads, so in either
//! order.

use super::context::Cutoff;
use crate::model::{Cut, LocalTime, Nanos, PollErrors};
use cclscope_capture::polled::EdgeKind;
use rustc_hash::FxHashMap;

/// A launch's calls claim it within microseconds. If none has after so long, they weren't recorded.
const CLAIM_PATIENCE: Nanos = 2_000_000_000;

/// The true time lies between these two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bracket {
    pub earliest: LocalTime,
    pub latest: LocalTime,
}

impl Bracket {
    /// Its width.
    pub fn micros(self) -> u32 {
        PollErrors::micros(self.latest - self.earliest)
    }
}

/// From a launch's earliest possible start to its latest possible end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PolledInterval {
    pub start: LocalTime,
    pub end: LocalTime,
    pub errors: PollErrors,
    pub cut: Option<Cut>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LaunchState {
    Queued,
    RunningSince(LocalTime),
    OverAt(LocalTime),
}

impl LaunchState {
    pub fn running_since(self) -> Option<LocalTime> {
        if let LaunchState::RunningSince(start) = self { Some(start) } else { None }
    }
}

impl PolledInterval {
    fn followed_by(self, later: PolledInterval) -> PolledInterval {
        PolledInterval {
            start: self.start,
            end: later.end.max(self.end),
            errors: PollErrors { start_us: self.errors.start_us, end_us: later.errors.end_us },
            cut: later.cut.or(self.cut),
        }
    }
}

#[derive(Default)]
struct PolledLaunch {
    begin: Option<Bracket>,
    end: Option<Bracket>,
    /// Why it has no end, and until when it is known to have run.
    cutoff: Option<Cutoff>,
    /// How many executions are yet to take its times.
    claims: u32,
}

impl PolledLaunch {
    fn state(&self) -> LaunchState {
        if let Some(end) = self.end {
            LaunchState::OverAt(end.latest)
        } else if let Some(cutoff) = self.cutoff {
            LaunchState::OverAt(cutoff.until)
        } else if let Some(begin) = self.begin {
            LaunchState::RunningSince(begin.latest)
        } else {
            LaunchState::Queued
        }
    }

    /// None if it never began.
    fn interval(&self) -> Option<PolledInterval> {
        // If its begin was lost, it is still known to be over.
        let begin = self.begin.or(self.end)?;
        let cutoff = self.cutoff.unwrap_or(Cutoff::LOST);
        let end = self.end.map_or(cutoff.until, |end| end.latest);
        let cut = if self.end.is_some() { self.begin.is_none().then_some(Cut::Lost) } else { Some(cutoff.cut) };
        let errors = PollErrors { start_us: begin.micros(), end_us: self.end.map_or(0, Bracket::micros) };
        Some(PolledInterval { start: begin.earliest, end: end.max(begin.latest), errors, cut })
    }
}

#[derive(Default)]
pub struct PolledLaunches {
    by_tag: FxHashMap<u32, PolledLaunch>,
}

impl PolledLaunches {
    /// One more execution is in this launch.
    pub fn claim(&mut self, tag: u32) {
        self.by_tag.entry(tag).or_default().claims += 1;
    }

    pub fn edge(&mut self, tag: u32, kind: EdgeKind, bracket: Bracket) {
        let launch = self.by_tag.entry(tag).or_default();
        match kind {
            EdgeKind::Begin => launch.begin = Some(bracket),
            EdgeKind::End => launch.end = Some(bracket),
            EdgeKind::Abandoned => launch.cutoff = Some(Cutoff { cut: Cut::Lost, until: bracket.earliest }),
        }
    }

    /// The launch has failed, or where it ended on its stream is unknown. Its executions have no times.
    pub fn forget(&mut self, tag: u32) {
        self.by_tag.remove(&tag);
    }

    /// None if it was forgotten.
    pub fn state(&self, tag: u32) -> Option<LaunchState> {
        self.by_tag.get(&tag).filter(|launch| launch.claims > 0).map(PolledLaunch::state)
    }

    /// Ends the launches that are running.
    pub fn cut(&mut self, cutoff: Cutoff) {
        for launch in self.by_tag.values_mut().filter(|launch| launch.state().running_since().is_some()) {
            launch.cutoff = Some(cutoff);
        }
    }

    /// Gives up one claim on each launch, and returns the time from the first one's start to the last one's end.
    pub fn take(&mut self, tags: &[u32]) -> Option<PolledInterval> {
        let mut whole: Option<PolledInterval> = None;
        for tag in tags {
            let Some(launch) = self.by_tag.get_mut(tag).filter(|launch| launch.claims > 0) else { continue };
            if let Some(interval) = launch.interval() {
                whole = Some(whole.map_or(interval, |earlier| earlier.followed_by(interval)));
            }
            launch.claims -= 1;
            if launch.claims == 0 {
                self.by_tag.remove(tag);
            }
        }
        whole
    }

    pub fn forget_unclaimed(&mut self, now: LocalTime) {
        self.by_tag.retain(|_, launch| match launch.state() {
            LaunchState::RunningSince(time) | LaunchState::OverAt(time) => {
                launch.claims > 0 || now - time < CLAIM_PATIENCE
            }
            LaunchState::Queued => true,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bracket(earliest_us: i64, latest_us: i64) -> Bracket {
        Bracket { earliest: LocalTime(earliest_us * 1000), latest: LocalTime(latest_us * 1000 - 1) }
    }

    #[test]
    fn a_launch_covers_both_brackets_whether_its_edges_or_its_calls_come_first() {
        let mut launches = PolledLaunches::default();
        launches.claim(1);
        assert_eq!(launches.state(1), Some(LaunchState::Queued));
        for tag in [1, 2] {
            launches.edge(tag, EdgeKind::Begin, bracket(10, 30));
            launches.edge(tag, EdgeKind::End, bracket(50, 90));
        }
        launches.claim(2);
        let errors = PollErrors { start_us: 20, end_us: 40 };
        let expected = PolledInterval { start: LocalTime(10_000), end: LocalTime(89_999), errors, cut: None };
        assert_eq!(
            [launches.take(&[1]), launches.take(&[2]), launches.take(&[2])],
            [Some(expected), Some(expected), None]
        );
    }

    #[test]
    fn an_operation_in_two_launches_spans_both_and_a_shared_launch_serves_each_of_its_operations() {
        let mut launches = PolledLaunches::default();
        for (tag, start) in [(1, 0), (2, 100)] {
            launches.claim(tag);
            launches.edge(tag, EdgeKind::Begin, bracket(start, start + 10));
            launches.edge(tag, EdgeKind::End, bracket(start + 20, start + 50));
        }
        launches.claim(2);
        let both = launches.take(&[1, 2]).unwrap();
        assert_eq!((both.start, both.end), (LocalTime(0), LocalTime(149_999)));
        assert_eq!(launches.take(&[2]).unwrap().start, LocalTime(100_000));
    }

    #[test]
    fn only_a_launch_that_no_call_claims_is_forgotten() {
        let mut launches = PolledLaunches::default();
        launches.claim(1);
        for tag in [1, 2] {
            launches.edge(tag, EdgeKind::End, bracket(10, 30));
        }
        launches.forget_unclaimed(LocalTime(2 * CLAIM_PATIENCE));
        assert_eq!(Vec::from_iter(launches.by_tag.keys()), [&1]);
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
        launches.cut(Cutoff { cut: Cut::Unfinished, until: LocalTime(1 << 30) });
        let cuts = [1, 2, 3].map(|tag| launches.take(&[tag]).map(|interval| (interval.cut, interval.end)));
        assert_eq!(
            cuts,
            [Some((Some(Cut::Unfinished), LocalTime(1 << 30))), Some((Some(Cut::Lost), LocalTime(29_999))), None]
        );
    }
}
