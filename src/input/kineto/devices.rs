//! Which GPUs of a trace are ranks. One process may drive several, or only touch a GPU that is another rank's.

use super::collectives::KernelNames;
use super::event::{Class, TraceSpan};
use super::parse::About;
use crate::input::json::Raw;
use std::borrow::Cow;
use std::collections::BTreeMap;

/// What ran on one GPU.
#[derive(Default)]
pub struct GpuSpans<'a> {
    /// In order of their start.
    pub spans: Vec<&'a TraceSpan<'a>>,
    pub kernels: usize,
    communicates: bool,
}

#[derive(Default)]
pub struct Gpus<'a> {
    /// In order of their numbers.
    pub ranks: Vec<GpuSpans<'a>>,
    pub others: Vec<GpuSpans<'a>>,
}

/// `is_one_rank` says that the trace calls itself one rank of a job. That rank's GPU is the one that communicates, or else
/// the busiest.
pub fn split<'a>(spans: &[&'a TraceSpan<'a>], is_one_rank: bool, names: &mut KernelNames<'a>) -> Gpus<'a> {
    let mut by_number: BTreeMap<(usize, &str), GpuSpans> = BTreeMap::new();
    for &span in spans.iter().filter(|span| span.class.is_on_gpu()) {
        let gpu = by_number.entry((span.process.len(), span.process)).or_default();
        gpu.spans.push(span);
        if span.class == Class::Kernel {
            gpu.kernels += 1;
            gpu.communicates = gpu.communicates || names.communication(&span.name).is_some();
        }
    }
    let any_communicates = by_number.values().any(|gpu| gpu.communicates);
    let busiest = by_number.iter().max_by_key(|(_, gpu)| (gpu.kernels, gpu.spans.len())).map(|(&number, _)| number);
    let mut gpus = Gpus::default();
    let mut without_kernels = Vec::new();
    for (number, gpu) in by_number {
        let is_busiest = Some(number) == busiest;
        if gpu.kernels == 0 && !is_busiest {
            without_kernels.extend(gpu.spans);
        } else if !is_one_rank || gpu.communicates || (is_busiest && !any_communicates) {
            gpus.ranks.push(gpu);
        } else {
            gpus.others.push(gpu);
        }
    }
    // A copy between two GPUs may be listed under either.
    if let Some(first) = gpus.ranks.first_mut().filter(|_| !without_kernels.is_empty()) {
        first.spans.append(&mut without_kernels);
        first.spans.sort_by_key(|span| span.interval.start);
    }
    gpus
}

impl GpuSpans<'_> {
    /// Such as `GPU 0: NVIDIA H100`.
    pub fn name(&self, about: &About) -> Option<String> {
        let class = if self.kernels > 0 { Class::Kernel } else { Class::Memory };
        let id = self.spans.iter().copied().filter(|span| span.class == class).find_map(device_id)?;
        Some(match device_model(about, id) {
            Some(model) => format!("GPU {id}: {model}"),
            None => format!("GPU {id}"),
        })
    }
}

fn device_id(kernel: &TraceSpan) -> Option<i64> {
    let given = kernel.arguments.member("device").and_then(Raw::whole);
    given.map(|id| id as i64).or(kernel.process.parse().ok())
}

fn device_model<'a>(about: &About<'a>, id: i64) -> Option<Cow<'a, str>> {
    let mut devices = about.get("deviceProperties")?.items();
    let device = devices.find(|device| device.member("id").is_some_and(|own| own.0.parse() == Ok(id)))?;
    device.member("name")?.text()
}
