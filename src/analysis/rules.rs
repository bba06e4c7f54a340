//! Every threshold of the analyses, with its reason. The pages on slowness, hangs and bandwidth state them for users.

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

    /// With fewer steps, what a rank does in each may be chance.
    pub least_steps: usize,
    /// A finding's fix saves this share of the step. Less is not worth a user's attention, and is within the replay's
    /// error. The scheduler holds an emulated rank up by much more.
    pub least_gain: ByDevice<f64>,
    /// A fault that others hide needs this many times that gain, once they are fixed. The replay is then further from
    /// what was measured.
    pub hidden_gain_ratio: f64,
    /// Behind a rank that is this many times as late, a late host on rank 0 is no finding. Rank 0 often waits for its GPU
    /// to log the loss, so only its peers can hide their data loading in the wait.
    pub later_than_logger: f64,
    /// Every job loses some time to the noise in its ranks' work. It is a finding from this share of the step.
    pub least_noise_gain: f64,
    /// Nearly every job has some exposed communication and some idle time. They are findings from this share of the step.
    pub least_common_gain: f64,
    /// A job is called healthy only if a fault that costs this share of the step would have been found.
    pub unseen_cost: f64,
    /// Nor is it if more than this share of its operations or work couldn't be checked.
    pub unchecked_share: f64,
    /// Nor is it if steps that were found without marks are less than this share of its time.
    pub judged_share: f64,
    /// A delay that is estimated at this share of the step may really reach `unseen_cost`, so it can't be ignored.
    pub costly: f64,
    /// A replay that misses the measured step by more than this share gives no estimates.
    pub replay_error: f64,

    /// A communicator is slow under this share of the model's bandwidth, which is twice the model's error below it.
    pub below_model: f64,
    /// And under this share of a baseline's. A job's operations run somewhat slower than a benchmark's.
    pub below_baseline: ByDevice<f64>,
    /// Its slow sizes must take this share of the time of all that were judged.
    pub slow_time: f64,
    /// A job's size is judged from so many transfers, since the first may make connections.
    pub least_transfers: usize,
    /// A message is large if the model gives it this share of the peak. The model's latencies are too rough for less.
    pub large_message: f64,
    /// A message that reaches this share of the peak gains little from growing.
    pub near_peak: f64,
    /// Small operations are worth joining if a step has so many of one size.
    pub small_per_step: f64,
    /// A run of nccl-tests is slow under this share of the runs on other hosts. Healthy ones differ by a few percent.
    pub below_runs: f64,
    /// Runs are compared from this size on. Below it, the number of switches on the way decides.
    pub least_run_bytes: u64,
    /// A GPU is held down under this share of its peers' clock. Healthy ones at their power cap differ by less.
    pub low_clock: f64,
    /// A tuner's choice saves at least this share of the time, and so many standard errors.
    pub least_tuning_gain: f64,
    pub tuning_deviations: f64,
    /// The standard error of a single run of a benchmark is taken as this share of its time.
    pub single_run_error: f64,

    /// A rank's excess over its peers counts from this share of the step. A pipeline can multiply it on its way.
    pub least_excess: f64,
    /// A steady excess up to this doesn't count, nor does one in a single step up to `ignored_lapse`. An emulated rank
    /// loses whole time slices to the scheduler.
    pub ignored_lateness: ByDevice<Nanos>,
    pub ignored_lapse: ByDevice<Nanos>,
    /// A steady excess is so many standard errors. Among ten thousand healthy ranks, none reaches that.
    pub steady_deviations: f64,
    /// One that lasts for only a part of the input must be more, since there are many parts to choose from.
    pub episode_deviations: f64,
    /// In all but this share of its steps, it is at least `steady_parts` of its median.
    pub steady_exceptions: f64,
    pub steady_parts: f64,
    /// In an input with too few steps, a rank must be late at so many places, and at this share of all.
    pub late_places: usize,
    pub late_places_share: f64,

    /// An excess in a single step is a lapse from so many standard deviations. A job of many ranks needs more, so that
    /// noise makes a lapse in less than `lapse_rate` of its steps.
    pub lapse_deviations: f64,
    pub lapse_rate: f64,
    /// A rank is blamed for its lapses if the chance that any rank has so many is below this.
    pub lapse_chance: f64,
    /// Only the lapses that are at least this part of its own count for that chance.
    pub alike_lapse_parts: f64,
    /// If no other rank has a lapse of this part of its own, it is enough that they add up to `stall`.
    pub lone_lapse_parts: f64,
    pub stall: Nanos,
    /// If no more than this share of the ranks has lapses in `least_steps` steps, they don't count for each other's chance.
    pub pausing_ranks: f64,
    /// Lapses of changing ranks are jitter if this share of the steps has one.
    pub frequent_steps: f64,

    /// A step is long if it takes this many times the median.
    pub long_step: f64,
    /// Long steps may be checkpoints if they are less than this share of all, in an input of so many steps or more.
    pub rare_steps: f64,
    pub steps_for_checkpoint: usize,
    /// With so many operations on a rank, the input may have a checkpoint however few steps were found.
    pub operations_for_checkpoint: usize,

    /// A host is slow if this share of its ranks is late. Noise may hide the others.
    pub late_on_host: f64,
    /// A rank of a slow host has a fault of its own if it is this many times as late.
    pub later_than_host: f64,
    /// Ranks are equally late if the lesser excess is this share of the greater.
    pub equally_late: f64,
    /// A rank is given more work if its operations are this many times the size of its peers'.
    pub more_load: f64,
    /// Beside such a rank, another is late only with this many times the excess of an even share of the work.
    pub later_than_even: f64,
    /// Work is uneven, and not jittery, from this correlation with the sizes or between the passes.
    pub work_correlation: f64,

    /// A slow stage has this share more work than the median of the others. Stages are never quite even.
    pub stage_excess: ByDevice<f64>,
    /// With too few steps, it must have this share more.
    pub evident_stage_excess: f64,

    /// A slow communicator or link takes this many times as long as the median of those like it.
    pub route_ratio: ByDevice<f64>,
    /// This is enough for one that is `costly`, as in a job that mostly communicates.
    pub costly_route_ratio: ByDevice<f64>,
    /// With fewer transfers, its median time may be chance.
    pub route_transfers: usize,

    /// Two runs without marks repeat the same step if neither launches more than this many times the other's operations
    /// in it. A period that was taken for a step by mistake is half of it at most.
    pub same_period_ratio: f64,
    /// A rank or a phase is named for the difference between two runs' steps from this share of it.
    pub explained_share: f64,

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
    /// Ranks that wait in the making of a communicator for this long are held up by one that has not joined. Processes
    /// start seconds apart.
    pub joining_wait: Nanos,
    /// With all ranks there, a communicator and its first operation take up to this long to make their connections.
    pub connecting_wait: Nanos,
    /// Ranks that are away are blamed only if they are at most this part of the job, or are one. Otherwise the input is
    /// more likely a partial copy.
    pub absent_parts: usize,
    /// An idle process says that it lives after at most this part of the time for which it has been idle, and at least
    /// every `longest_heartbeat`.
    pub heartbeat_parts: i64,
    pub longest_heartbeat: Nanos,
    /// A rank has died first only if the others outlive it by this much more than a heartbeat.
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

    /// A wait is followed across ranks only if their clocks' error is at most this part of the operation's time, or if its
    /// own transfers bound the clocks.
    pub path_clock_parts: i64,
    /// The usual time of a stage in a kernel or a proxy is this percentile of the medians of the sites like it. One slow
    /// rank of a small tree touches more than half of them.
    pub usual_site_percentile: usize,
    /// With fewer durations, a site's median may be chance.
    pub site_durations: usize,
    /// A single duration is a delay, which waits are charged to, from this many times the usual.
    pub delay_ratio: i64,
    /// A primitive may take this many times as long as another of its size, for each of its peers. It reads and writes up to
    /// twice as much as a plain send.
    pub primitive_ratio: i64,
    /// A slow site takes this many times the usual, and so much longer. Sites that share an adapter differ by less.
    pub site_ratio: ByDevice<f64>,
    pub site_added: ByDevice<Nanos>,
    /// A fault is named only if this share of the work that it would slow down is slow. One channel of two is half.
    pub slow_sites_share: f64,
    /// A fault explains other stages near it up to this many times its own duration.
    pub side_effect_ratio: i64,
    /// It is named if it is this share of its communicators' critical paths.
    pub least_path_share: f64,
    /// If more of the critical paths is at sites that only one rank has, a fault may hide there, and nothing is called healthy.
    pub most_peerless_share: f64,
    /// A rank is late if it typically comes so long after the others, and that is this share of its collectives' time.
    pub late_added: ByDevice<Nanos>,
    pub least_late_share: f64,

    /// If more than this percentage of the operations could not be measured, the rest don't stand for the job, and the
    /// summary says so.
    pub unmeasured_percent: usize,
}

impl Default for Rules {
    fn default() -> Rules {
        Rules {
            transfer_clock_margin: 10,
            polled_known_percent: 90,

            least_steps: 3,
            least_gain: ByDevice { real: 0.02, emulated: 0.15 },
            hidden_gain_ratio: 2.0,
            later_than_logger: 3.0,
            least_noise_gain: 0.1,
            least_common_gain: 0.2,
            unseen_cost: 0.05,
            unchecked_share: 0.2,
            judged_share: 0.5,
            costly: 0.04,
            replay_error: 0.05,
            below_model: 0.5,
            below_baseline: ByDevice { real: 0.75, emulated: 0.05 },
            slow_time: 0.25,
            least_transfers: 3,
            large_message: 0.5,
            near_peak: 0.8,
            small_per_step: 8.0,
            below_runs: 0.8,
            least_run_bytes: 1 << 20,
            low_clock: 0.85,
            least_tuning_gain: 0.05,
            tuning_deviations: 3.0,
            single_run_error: 0.025,

            least_excess: 0.01,
            ignored_lateness: ByDevice { real: 0, emulated: 12 * MILLISECOND },
            ignored_lapse: ByDevice { real: 0, emulated: 100 * MILLISECOND },
            steady_deviations: 5.0,
            episode_deviations: 7.0,
            steady_exceptions: 0.25,
            steady_parts: 3.0,
            late_places: 20,
            late_places_share: 0.8,

            lapse_deviations: 4.0,
            lapse_rate: 0.03,
            lapse_chance: 0.01,
            alike_lapse_parts: 1.5,
            lone_lapse_parts: 3.0,
            stall: 200 * MILLISECOND,
            pausing_ranks: 0.15,
            frequent_steps: 0.3,

            long_step: 1.2,
            rare_steps: 0.15,
            steps_for_checkpoint: 6,
            operations_for_checkpoint: 60,

            late_on_host: 0.75,
            later_than_host: 1.5,
            equally_late: 0.85,
            more_load: 1.08,
            later_than_even: 1.5,
            work_correlation: 0.8,

            stage_excess: ByDevice { real: 0.025, emulated: 0.5 },
            evident_stage_excess: 0.3,

            route_ratio: ByDevice { real: 1.2, emulated: 20.0 },
            costly_route_ratio: ByDevice { real: 1.1, emulated: 20.0 },
            route_transfers: 5,

            same_period_ratio: 1.25,
            explained_share: 0.25,

            hang_wait: 500 * MILLISECOND,
            hang_percentile: 99,
            hang_ratio: 2,
            hang_least_times: 10,
            cut_wait_parts: 2,
            joining_wait: 5 * SECOND,
            connecting_wait: 60 * SECOND,
            absent_parts: 4,
            heartbeat_parts: 2,
            longest_heartbeat: 5 * SECOND,
            died_together: 250 * MILLISECOND,
            died_first_percent: 50,

            link_transfers: 8,
            link_peers: 3,
            link_ratio: ByDevice { real: 2.0, emulated: 20.0 },
            link_added: 10 * MICROSECOND,

            path_clock_parts: 4,
            usual_site_percentile: 25,
            site_durations: 3,
            delay_ratio: 2,
            primitive_ratio: 2,
            site_ratio: ByDevice { real: 3.0, emulated: 8.0 },
            site_added: ByDevice { real: 10 * MICROSECOND, emulated: 60 * MILLISECOND },
            slow_sites_share: 0.65,
            side_effect_ratio: 10,
            least_path_share: 0.05,
            most_peerless_share: 0.5,
            late_added: ByDevice { real: 50 * MICROSECOND, emulated: 100 * MILLISECOND },
            least_late_share: 0.25,

            unmeasured_percent: 50,
        }
    }
}
