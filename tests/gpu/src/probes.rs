//! The steps that run the samples with probes in their own kernels.

use crate::step::{Outcome, Step};
use anyhow::{Context, Result, ensure};

pub fn device_name(step: &Step) -> Result<String> {
    let trace = step.record(&mut step.machine.sample("own_probes")?)?.trace;
    Ok(trace.first_rank().to_owned())
}

pub fn recorder(step: &Step) -> Result<Outcome> {
    let own = step.record(&mut step.machine.sample("own_probes")?)?.trace;
    let ring = step.record(&mut step.machine.sample("ring_allreduce")?)?.trace;
    let counts = [
        own.named("smooth").count(),
        own.named("write back").count(),
        ring.of("collective").count(),
        ring.of("copy").count(),
    ];
    ensure!(counts == [8, 24, 32, 448], "the samples left {counts:?} spans, not [8, 24, 32, 448]");
    Ok(Outcome::Passed("every span is there".to_owned()))
}

/// A kernel's span must lie within that of the host around its launch, as far as the reported bound says.
pub fn clock(step: &Step) -> Result<Outcome> {
    let trace = step.record(&mut step.machine.sample("probe_cost")?)?.trace;
    let bound = trace.clock_error_us().context("the GPU's clock was not sampled")?;
    let launches = trace.times("launch and wait");
    let kernels = trace.times("spin");
    ensure!(
        !kernels.is_empty() && launches.len() == kernels.len(),
        "{} launches and {} kernels",
        launches.len(),
        kernels.len()
    );
    let mut margin = f64::INFINITY;
    for (launch, kernel) in launches.iter().zip(&kernels) {
        margin = margin.min(kernel.start - launch.start).min(launch.end - kernel.end);
    }
    ensure!(margin >= -bound, "a kernel lies {:.1} us outside its launch, and the bound is {bound:.1} us", -margin);
    Ok(Outcome::Passed(format!("bound {bound:.1} us; every kernel is inside its launch, by {margin:.1} us at least")))
}

pub fn cost(step: &Step) -> Result<Outcome> {
    let off = step.run(&mut step.machine.sample("probe_cost")?)?;
    let on = step.record(&mut step.machine.sample("probe_cost")?)?.printed;
    Ok(Outcome::Passed(format!("probes on: {}; off: {}", on.trim(), off.trim())))
}
