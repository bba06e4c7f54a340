//! How long a healthy job's work takes, and how fast its links are. Durations are in nanoseconds.

use crate::layout::{Layout, count_hosts};
use crate::random::Random;

/// Bytes per nanosecond, as over NVLink.
const HOST_BANDWIDTH: f64 = 200.0;
/// Bytes per nanosecond, as over InfiniBand.
const NETWORK_BANDWIDTH: f64 = 40.0;
/// What an operation takes with no data.
const LATENCY: f64 = 20e3;
pub const BACKWARD_PER_FORWARD: f64 = 2.0;

pub struct Workload {
    /// A rank's compute in one step.
    pub step_compute: f64,
    /// The forward pass of half a layer, which is its attention or its feed-forward network.
    pub block: f64,
    pub optimizer: f64,
    pub loading: f64,
    /// The host's time to launch a piece of compute, as a share of the GPU's time to run it.
    pub launch_share: f64,
    pub tensor_transfer: f64,
    pub expert_transfer: f64,
    pub pipeline_transfer: f64,
    /// One layer's gradients or weights.
    pub layer_transfer: f64,
    /// The standard deviations of the three kinds of duration, as shares.
    pub compute_noise: f64,
    pub transfer_noise: f64,
    pub host_noise: f64,
}

impl Workload {
    pub fn draw(layout: &Layout, random: &mut Random) -> Workload {
        let step_compute = random.log_uniform(250e6..2500e6);
        let layer_passes = (layout.microbatches * layout.layers) as f64;
        let block = step_compute / (2.0 * layer_passes * (1.0 + BACKWARD_PER_FORWARD));
        Workload {
            step_compute,
            block,
            optimizer: step_compute * random.uniform(0.01..0.06),
            loading: step_compute * random.uniform(0.002..0.02),
            launch_share: random.uniform(0.05..0.35),
            tensor_transfer: block * random.uniform(0.08..0.4),
            expert_transfer: block * random.uniform(0.1..0.5),
            pipeline_transfer: block * random.uniform(0.03..0.3),
            layer_transfer: step_compute / layer_passes * random.uniform(0.08..0.45),
            compute_noise: random.uniform(0.003..0.012),
            transfer_noise: random.uniform(0.01..0.05),
            host_noise: random.uniform(0.04..0.15),
        }
    }
}

fn bandwidth(ranks: &[usize]) -> f64 {
    if count_hosts(ranks) == 1 { HOST_BANDWIDTH } else { NETWORK_BANDWIDTH }
}

/// `bytes` is what each of the ranks must send.
pub fn transfer_time(bytes: f64, ranks: &[usize]) -> f64 {
    LATENCY + bytes / bandwidth(ranks)
}

/// A size that takes about so long among these ranks, and that any group divides into whole elements.
pub fn bytes_taking(nanos: f64, ranks: &[usize]) -> u64 {
    const UNIT: u64 = 4096;
    ((nanos * bandwidth(ranks)) as u64).next_multiple_of(UNIT)
}
