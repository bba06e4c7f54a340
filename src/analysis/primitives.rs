//! The time inside the kernels, by primitive and channel.

use super::figures::{Sample, micros, percent};
use super::table::table;
use crate::model::Job;

table! {
    /// Each row is one primitive on one channel. Only operations that were recorded in detail are counted.
    #[table(key = "primitives", title = "Inside the kernels: waiting for a peer, and moving data")]
    pub struct PrimitiveRow {
        /// The primitive's name in the library.
        pub primitive: String,
        /// The channel.
        pub channel: u32,
        /// The number of times that the primitive waited for a peer.
        pub waits: usize,
        /// The total time spent waiting.
        pub wait_us: f64,
        /// The median wait.
        pub wait_p50_us: Option<f64>,
        /// The 99th percentile of the waits.
        pub wait_p99_us: Option<f64>,
        /// The number of times that the primitive moved data.
        pub copies: usize,
        /// The total time spent moving data.
        pub copy_us: f64,
        /// The median duration of a copy.
        pub copy_p50_us: Option<f64>,
        /// The 99th percentile of the copies' durations.
        pub copy_p99_us: Option<f64>,
        /// The time spent waiting, as a share of the time spent waiting or moving data.
        pub wait_pct: Option<f64>,
    }
}

pub fn rows(job: &Job) -> Vec<PrimitiveRow> {
    let mut rows = Vec::new();
    for (primitive, phases) in &job.in_kernels.phases {
        let waits = Sample::from_iter(phases.wait.iter().copied());
        let copies = Sample::from_iter(phases.copy.iter().copied());
        rows.push(PrimitiveRow {
            primitive: primitive.name.clone(),
            channel: primitive.channel,
            waits: waits.count(),
            wait_us: micros(waits.sum()),
            wait_p50_us: waits.median().map(micros),
            wait_p99_us: waits.percentile(99).map(micros),
            copies: copies.count(),
            copy_us: micros(copies.sum()),
            copy_p50_us: copies.median().map(micros),
            copy_p99_us: copies.percentile(99).map(micros),
            wait_pct: percent(waits.sum() as f64, waits.sum() as f64 + copies.sum() as f64),
        });
    }
    rows
}
