//! The clocks that a rank reads, and the moments at which its poller looks.

use crate::job::Job;
use crate::layout::host_of;
use crate::random::Random;

/// In nanoseconds since 1970.
pub const JOB_STARTED: i64 = 1_790_000_000_000_000_000;
const MOST_DRIFT: f64 = 30e-6;
const LONGEST_UPTIME: f64 = 30.0 * 86_400e9;
/// The poller's thread misses this share of its looks, as on a busy host.
const MISSED_LOOKS: f64 = 0.02;

#[derive(Clone, Copy)]
pub struct Clock {
    at_start: i64,
    drift: f64,
}

impl Clock {
    fn draw(random: &mut Random) -> Clock {
        Clock { at_start: random.uniform(100e9..LONGEST_UPTIME) as i64, drift: random.uniform(-MOST_DRIFT..MOST_DRIFT) }
    }

    pub fn read(self, true_time: f64) -> i64 {
        self.at_start + (true_time * (1.0 + self.drift)) as i64
    }
}

pub struct Clocks {
    pub monotonic: Clock,
    pub wall: Clock,
    pub gpu: Clock,
}

impl Clocks {
    pub fn of_rank(job: &Job, rank: usize) -> Clocks {
        let mut of_host = Random::new(&[job.seed, 1, host_of(rank) as u64]);
        let monotonic = Clock::draw(&mut of_host);
        let wall_error = of_host.uniform(-job.depth.wall_error..job.depth.wall_error);
        Clocks {
            monotonic,
            wall: Clock { at_start: JOB_STARTED + wall_error as i64, ..monotonic },
            gpu: Clock::draw(&mut Random::new(&[job.seed, 2, rank as u64])),
        }
    }
}

/// Two true times, between which a stream reached an event.
pub struct Bracket {
    pub not_before: f64,
    pub not_after: f64,
}

pub struct Poller {
    key: u64,
    interval: f64,
    first_look: f64,
}

impl Poller {
    pub fn new(interval: f64, random: &mut Random) -> Poller {
        Poller { key: random.index(0..usize::MAX) as u64, interval, first_look: random.uniform(-interval..0.0) }
    }

    /// None if the look with this number was missed.
    fn look(&self, number: i64) -> Option<f64> {
        let mut random = Random::new(&[self.key, number as u64]);
        let time = self.first_look + (number as f64 + random.uniform(0.0..0.3)) * self.interval;
        (!random.chance(MISSED_LOOKS)).then_some(time)
    }

    /// What polling tells of an event that the host recorded at one time, and that its stream reached at another.
    pub fn bracket(&self, recorded: f64, reached: f64) -> Bracket {
        let near = ((reached - self.first_look) / self.interval) as i64;
        let before = (i64::MIN..=near).rev().filter_map(|number| self.look(number)).find(|&time| time < reached);
        let after = (near..).filter_map(|number| self.look(number)).find(|&time| time >= reached);
        Bracket { not_before: before.unwrap_or(recorded).max(recorded), not_after: after.unwrap_or(reached) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bracket_holds_the_true_time_and_is_about_one_interval_wide() {
        let mut random = Random::new(&[0]);
        let poller = Poller::new(1e6, &mut random);
        let mut widths = 0.0;
        for _ in 0..1000 {
            let reached = random.uniform(1e9..9e9);
            let bracket = poller.bracket(0.0, reached);
            assert!(bracket.not_before <= reached && reached <= bracket.not_after);
            assert!(poller.bracket(reached - 10.0, reached).not_before >= reached - 10.0);
            widths += bracket.not_after - bracket.not_before;
        }
        assert!((0.95e9..1.15e9).contains(&widths), "{widths}");
    }
}
