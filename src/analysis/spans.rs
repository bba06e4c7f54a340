//! The framework's and the user's spans, by name.

use super::figures::{Sample, micros, total};
use super::table::table;
use crate::model::{Job, Nanos};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

table! {
    /// Each row covers the spans that have the same name and were timed in the same place. The rows with the most total
    /// time come first.
    #[table(key = "spans", title = "Spans of the framework's and your own")]
    pub struct SpanRow {
        /// The spans' name.
        pub name: String,
        /// Where the spans were timed: `host`, `stream` or `kernel`.
        pub timed_on: &'static str,
        /// The number of spans, on all ranks.
        pub count: usize,
        /// The spans' total duration.
        pub total_us: f64,
        /// The mean duration.
        pub mean_us: Option<f64>,
        /// The median duration.
        pub p50_us: Option<f64>,
        /// The 99th percentile of the durations.
        pub p99_us: Option<f64>,
        /// The longest duration.
        pub max_us: Option<f64>,
        /// The number of operations that were called inside the spans.
        pub operations: Option<u64>,
        /// The total size of the operations that were called inside the spans.
        pub bytes: Option<u64>,
        /// The mean error bound of the durations on a stream, if any of them was polled.
        pub error_us: Option<f64>,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum TimedOn {
    Host,
    Kernel,
    Stream,
}

/// The spans of one row.
#[derive(Default)]
struct Durations {
    nanos: Vec<Nanos>,
    error: Nanos,
}

/// The operations that were called inside the spans of one name.
#[derive(Clone, Copy, Default)]
struct Inside {
    operations: u64,
    bytes: u64,
}

fn durations(job: &Job) -> FxHashMap<(&str, TimedOn), Durations> {
    let mut all: FxHashMap<(&str, TimedOn), Durations> = FxHashMap::default();
    for span in job.ranks.values().flat_map(|data| &data.user_spans) {
        let place = if span.on_stream { TimedOn::Stream } else { TimedOn::Host };
        let durations = all.entry((span.name, place)).or_default();
        durations.nanos.push(span.interval.nanos());
        durations.error = durations.error.saturating_add(span.error);
    }
    for (name, nanos) in &job.in_kernels.user_spans {
        all.insert((name, TimedOn::Kernel), Durations { nanos: nanos.clone(), error: 0 });
    }
    all
}

/// By the names as an entry has them: there a `/` parts nested spans, and a `|` stands for a `/` in a name.
fn operations_inside(job: &Job) -> FxHashMap<&str, Inside> {
    let mut by_name: FxHashMap<&str, Inside> = FxHashMap::default();
    for entry in &job.entries {
        let Some(within) = entry.within else { continue };
        for name in within.split('/') {
            let inside = by_name.entry(name).or_default();
            inside.operations += 1;
            inside.bytes = inside.bytes.saturating_add(entry.bytes.unwrap_or(0));
        }
    }
    by_name
}

pub fn rows(job: &Job) -> Vec<SpanRow> {
    let inside = operations_inside(job);
    let mut groups = Vec::from_iter(durations(job));
    groups.sort_by_cached_key(|(key, durations)| (Reverse(total(durations.nanos.iter().copied())), *key));
    let mut rows = Vec::new();
    for ((name, place), Durations { nanos, error }) in groups {
        let sample = Sample::from_iter(nanos);
        let inside = inside.get(name.replace('/', "|").as_str()).filter(|_| place != TimedOn::Kernel);
        rows.push(SpanRow {
            name: name.to_owned(),
            timed_on: match place {
                TimedOn::Host => "host",
                TimedOn::Kernel => "kernel",
                TimedOn::Stream => "stream",
            },
            count: sample.count(),
            total_us: micros(sample.sum()),
            mean_us: sample.mean().map(micros),
            p50_us: sample.median().map(micros),
            p99_us: sample.percentile(99).map(micros),
            max_us: sample.max().map(micros),
            operations: inside.map(|inside| inside.operations),
            bytes: inside.map(|inside| inside.bytes),
            error_us: (place == TimedOn::Stream && error > 0).then(|| micros(error / sample.count() as Nanos)),
        });
    }
    rows
}
