//! Timestamps that can't be right. CUPTI and ROCTracer give 0 for a time that they failed to take, and now and then an
//! end that is seconds late.

use super::event::{Class, TraceSpan};
use crate::model::{LocalTime, Nanos};
use rustc_hash::FxHashMap;

const MILLISECOND: Nanos = 1_000_000;
const MINUTE: Nanos = 60_000 * MILLISECOND;
/// Nobody keeps PyTorch's profiler on for so long.
const LONGEST_TRACE: Nanos = 24 * 60 * MINUTE;
/// A trace may really start at 0, but then its other spans follow sooner than this.
const LONGEST_SILENCE_AFTER_ZERO: Nanos = MINUTE;
/// Programmatic dependent launch lets a stream's kernels overlap, but by microseconds. A kernel's end is wrong if it is
/// so long after the ends of the next two kernels, or so long after that of the next one.
const PAST_TWO_KERNELS: Nanos = MILLISECOND / 2;
const PAST_ONE_KERNEL: Nanos = 100 * MILLISECOND;

/// Leaves out the spans that are far from all others, and returns how many they were. `spans` are in order of their start,
/// and `zero` is the time that a timestamp of 0 stands for.
pub fn remove_strays(spans: &mut Vec<&mut TraceSpan>, zero: LocalTime) -> usize {
    let count = spans.len();
    let at_zero = spans.partition_point(|span| span.interval.start <= zero);
    if spans.get(at_zero).is_some_and(|next| next.interval.start - zero > LONGEST_SILENCE_AFTER_ZERO) {
        spans.drain(..at_zero);
    }
    if let Some(middle) = spans.get(spans.len() / 2).map(|span| span.interval.start) {
        spans.retain(|span| (span.interval.start - middle).abs() <= LONGEST_TRACE);
    }
    count - spans.len()
}

/// Ends each kernel that covers later kernels of its stream where the next one starts. Returns how many did.
pub fn shorten_overlong_kernels(spans: &mut [&mut TraceSpan]) -> usize {
    let mut streams: FxHashMap<_, Vec<&mut TraceSpan>> = FxHashMap::default();
    for span in spans.iter_mut().filter(|span| span.class == Class::Kernel && !span.thread.is_empty()) {
        streams.entry((span.process, span.thread)).or_default().push(span);
    }
    let mut count = 0;
    for kernels in streams.values_mut() {
        for index in 0..kernels.len() {
            if is_overlong(kernels[index], &kernels[index + 1..]) {
                kernels[index].interval.end = kernels[index + 1].interval.start;
                kernels[index].is_shortened = true;
                count += 1;
            }
        }
    }
    count
}

fn is_overlong(kernel: &TraceSpan, later: &[&mut TraceSpan]) -> bool {
    let outlasts = |index: usize, margin: Nanos| {
        later.get(index).is_some_and(|other| {
            // ROCTracer puts the parallel branches of one graph on one stream.
            let is_of_same_graph = kernel.correlation.is_some() && kernel.correlation == other.correlation;
            let margin = if is_of_same_graph { PAST_ONE_KERNEL } else { margin };
            kernel.interval.end - other.interval.end > margin
        })
    };
    outlasts(0, PAST_ONE_KERNEL) || outlasts(1, PAST_TWO_KERNELS)
}
