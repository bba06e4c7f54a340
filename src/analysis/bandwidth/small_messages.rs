//! Finds jobs that spend their steps on the latency of many small operations.

use super::expected::Expectations;
use super::gains::{Gains, SpeedUp};
use super::shape::middle;
use crate::analysis::diagnosis::Workload;
use crate::analysis::performance::Group;
use crate::analysis::rules::Rules;
use crate::analysis::slowness::problems::Gain;
use crate::model::{CommIndex, op};

/// The rest is of those small operations that take the most time.
#[derive(Clone, Debug, PartialEq)]
pub struct SmallMessages {
    pub gain: Gain,
    pub comm: CommIndex,
    pub workload: Workload,
    pub per_step: f64,
    pub bus_gbps: f64,
    /// The least power of two that comes near the peak, and what it reaches.
    pub enough_bytes: u64,
    pub enough_gbps: f64,
}

pub fn find(gains: &Gains, groups: &[Group], expectations: &Expectations, rules: &Rules) -> Option<SmallMessages> {
    let steps = gains.slowness.replayed.map(|replayed| replayed.steps).filter(|&steps| steps >= rules.least_steps)?;
    let mut speed_ups = Vec::new();
    let mut costliest = None;
    for (group, own) in groups.iter().zip(&expectations.groups) {
        let first = group.first();
        let comm = first.series().comm;
        let per_step = own.times.len() as f64 / steps as f64;
        let (Some(hardware), Some(bytes), Some(nanos)) =
            (expectations.hardware[comm.0], first.bytes, middle(&own.times))
        else {
            continue;
        };
        let share = |bytes| hardware.share_of_peak(first.op, bytes).unwrap_or(1.0);
        if !op::synchronises(first.op) || per_step < rules.small_per_step || share(bytes) >= rules.large_message {
            continue;
        }
        let enough_bytes = (0..u64::BITS).map(|bit| 1 << bit).find(|&bytes| share(bytes) >= rules.near_peak)?;
        // No more than a step's operations can be joined.
        let joined = enough_bytes.min(bytes.saturating_mul(per_step as u64));
        // Time beyond the model's has another cause, which joining would not remove.
        let explained = (hardware.nanos(first.op, bytes)? / nanos).min(1.0);
        speed_ups.push(SpeedUp { group, factor: 1.0 - explained * (1.0 - share(bytes) / share(joined)) });
        costliest.get_or_insert(SmallMessages {
            gain: Gain { before: 0.0, after: 0.0 },
            comm,
            workload: group.workload(),
            per_step,
            bus_gbps: own.bus_bytes / nanos,
            enough_bytes,
            enough_gbps: share(enough_bytes) * hardware.peak_gbps(first.op)?,
        });
    }
    let gain = gains.of(&speed_ups).filter(|gain| gain.share() >= rules.least_common_gain)?;
    Some(SmallMessages { gain, ..costliest? })
}
