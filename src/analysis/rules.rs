//! Every threshold of the analyses, with its reason. docs/report.md states them for users.

use crate::model::{Nanos, RankInfo};

const MICROSECOND: Nanos = 1_000;
const MILLISECOND: Nanos = 1_000_000;
const SECOND: Nanos = 1_000_000_000;

/// A threshold that is laxer for an emulated rank, whose threads the scheduler holds up.
#[derive(Clone, Copy, Debug)]
pub struct ByDevice<T> {
    pub real: T,
    pub emulated: T,
}

impl<T: Copy> ByDevice<T> {
    pub fn of<Time>(self, rank: &RankInfo<Time>) -> T {
        if rank.is_emulated { self.emulated } else { self.real }
    }
}

/// The thresholds. A field that ends in `_parts` is the divisor of a fraction: 4 stands for a quarter.
#[derive(Clone, Debug)]
pub struct Rules {
    /// The time from a send's start to its receive's end spans two clocks. It counts only if it is this many times the
    /// error between them.
    pub transfer_clock_margin: i64,
    /// Of short operations, polling measures only the outliers, which must not pass for the usual. So polled latencies
    /// count only if this percentage of them is known.
    pub polled_known_percent: usize,

    /// A wait is put down to this many causes at most, which bounds the work of following it further.
    pub most_causes: usize,
    /// Ranks came together if they are less than this part of the lateness apart. All of a slow host's ranks are late
    /// together, and none of them would stand out alone.
    pub together_parts: i64,

    /// A straggler's own lateness takes this share of the time. Less is not worth a user's attention.
    pub straggler_share: ByDevice<f64>,
    /// It is also this many times the median of its peers, or else the whole job is jittery.
    pub straggler_ratio: i64,
    /// Lateness up to this doesn't count. An emulated rank loses whole time slices to the scheduler.
    pub ignored_lateness: ByDevice<Nanos>,
    /// By chance each rank is the last now and then. To be late this often is not chance.
    pub late_times: usize,
    /// Nor is it chance to be late in `most_late_percent` of the collectives, and at least this often.
    pub least_late_times: usize,
    pub most_late_percent: usize,
    /// Lateness of this length is not noise, whether it comes at once or in all.
    pub stall: Nanos,
    /// Ranks are still setting up before their first operation, so a stall there must be longer.
    pub first_stall: Nanos,
    /// Where ranks differ in their work, a stall must be this many times the usual lateness.
    pub stall_ratio: i64,
    /// With fewer operations, a series has no usual lateness to compare with.
    pub least_for_usual_lateness: usize,
    /// A rank's delays have reached a communicator if they explain more than this share of a wait there.
    pub reach_share: f64,

    /// A rank has turned slow only if it has been so for this long. A shorter stretch may be a checkpoint or an
    /// evaluation.
    pub onset_duration: Nanos,
    /// Fewer delays since the onset may be chance.
    pub onset_delays: usize,
    /// Each half of the time since the onset has this many of them, so that a burst that has passed doesn't count.
    pub onset_delays_per_half: usize,
    /// The ranks must wait this many times as much as before. Otherwise a job in which another rank is late each time
    /// has only had a run of the same one.
    pub onset_rise: f64,
    /// With fewer operations before the onset, nothing says how much the ranks waited then.
    pub onset_operations_before: usize,

    /// A shorter wait is no hang.
    pub hang_wait: Nanos,
    /// Nor is a wait that is less than `hang_ratio` times this percentile of the job's own times, since some jobs wait
    /// for long as a matter of course.
    pub hang_percentile: usize,
    pub hang_ratio: i64,
    /// With fewer times, that percentile says nothing.
    pub hang_least_times: usize,
    /// An abort or a peer's exit cuts a wait short, so such a wait needs only this part of the time of a hang.
    pub cut_wait_parts: i64,
    /// Ranks whose records end within this time of the first to end have died together.
    pub died_together: Nanos,
    /// They are the cause of a hang if they are at most this percentage of its ranks. Otherwise the job was just ended.
    pub died_first_percent: usize,

    /// With fewer transfers, a link's median time may be chance.
    pub link_transfers: usize,
    /// The median of fewer links may be the slow one.
    pub link_peers: usize,
    /// A slow link takes this many times as long as the median of its kind.
    pub link_ratio: ByDevice<f64>,
    /// It also adds this much to each transfer, since small transfers take as long on any link.
    pub link_added: Nanos,

    /// With fewer timed operations, a communicator's median latency may be chance.
    pub comm_operations: usize,
    /// The median of fewer communicators may be the slow one.
    pub comm_peers: usize,
    /// A slow communicator takes this many times as long as the median of its shape.
    pub comm_ratio: i64,
    /// The slow operations are at least this part of its time, or else they don't matter.
    pub comm_time_parts: i64,

    /// A slow stage takes this many times as long as the median of the others. Stages are never quite even.
    pub stage_ratio: ByDevice<f64>,
    /// The difference is this many times the error of polled spans, since both stages have that error.
    pub stage_error_margin: i64,
    /// One slow step may be chance.
    pub stage_steps: usize,

    /// If more than this percentage of the operations could not be measured, the rest don't stand for the job, and the
    /// summary says so.
    pub unmeasured_percent: usize,
    /// Without a finding, the summary still names a rank if waiting is more than this part of the time in operations,
    /// and that rank causes more than `suspect_share` of it. The user would ask who it is.
    pub suspect_wait_parts: i64,
    pub suspect_share: f64,
}

impl Default for Rules {
    fn default() -> Rules {
        Rules {
            transfer_clock_margin: 10,
            polled_known_percent: 90,

            most_causes: 4,
            together_parts: 4,

            straggler_share: ByDevice { real: 0.05, emulated: 0.2 },
            straggler_ratio: 4,
            ignored_lateness: ByDevice { real: 0, emulated: 12 * MILLISECOND },
            late_times: 20,
            least_late_times: 3,
            most_late_percent: 50,
            stall: 200 * MILLISECOND,
            first_stall: SECOND,
            stall_ratio: 10,
            least_for_usual_lateness: 3,
            reach_share: 0.2,

            onset_duration: 10 * SECOND,
            onset_delays: 5,
            onset_delays_per_half: 2,
            onset_rise: 2.0,
            onset_operations_before: 5,

            hang_wait: 500 * MILLISECOND,
            hang_percentile: 99,
            hang_ratio: 2,
            hang_least_times: 10,
            cut_wait_parts: 2,
            died_together: 250 * MILLISECOND,
            died_first_percent: 50,

            link_transfers: 8,
            link_peers: 3,
            link_ratio: ByDevice { real: 2.0, emulated: 20.0 },
            link_added: 10 * MICROSECOND,

            comm_operations: 5,
            comm_peers: 3,
            comm_ratio: 2,
            comm_time_parts: 10,

            stage_ratio: ByDevice { real: 1.3, emulated: 3.0 },
            stage_error_margin: 2,
            stage_steps: 2,

            unmeasured_percent: 50,
            suspect_wait_parts: 2,
            suspect_share: 0.7,
        }
    }
}
