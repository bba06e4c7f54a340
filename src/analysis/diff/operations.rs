//! Two runs' operations, side by side.

use super::Change;
use super::saved::{OperationKey, SavedReport};
use crate::analysis::figures::rounded;
use crate::analysis::table::table;
use std::collections::{BTreeMap, BTreeSet};

/// A change is a share of at least this many microseconds, so that one from a latency of 0 is a number.
const LEAST_LATENCY_US: f64 = 1e-3;

table! {
    /// Each row covers the operations with the same kind, size, data type and number of ranks, in the runs A and B.
    #[table(key = "operations", title = "Median latency in A and in B")]
    pub struct DiffRow {
        /// The kind of operation.
        pub op: String,
        /// The operation's size.
        pub bytes: Option<u64>,
        /// The data type.
        pub dtype: Option<String>,
        /// The communicator's size.
        pub ranks: Option<u32>,
        /// The number of operations that were timed in A.
        pub count_a: u64,
        /// The number of operations that were timed in B.
        pub count_b: u64,
        /// The median latency in A. If there are several communicators, it is the mean of their medians.
        pub p50_a_us: Option<f64>,
        /// The median latency in B, computed in the same way.
        pub p50_b_us: Option<f64>,
        /// How much longer the median latency is in B than in A.
        pub change_pct: Option<f64>,
        /// `slower`, `faster`, `same`, `only in A`, `only in B`, or `unknown` if the change is within the error of
        /// polled times.
        pub verdict: &'static str,
    }
}

/// One run's operations of one key.
#[derive(Clone, Copy, Default)]
struct Side {
    timed: u64,
    /// The sum of the medians, each taken once for each of its operations.
    weighted_us: f64,
    /// How far polling may have put a median off.
    error_us: f64,
}

impl Side {
    fn median_us(self) -> Option<f64> {
        (self.timed > 0).then(|| self.weighted_us / self.timed as f64)
    }
}

/// It has only the keys of which some operation was timed.
fn sides(report: &SavedReport) -> BTreeMap<&OperationKey, Side> {
    let mut sides: BTreeMap<&OperationKey, Side> = BTreeMap::new();
    for row in &report.performance {
        let side = sides.entry(&row.key).or_default();
        side.error_us = side.error_us.max(row.error_us.unwrap_or(0.0));
        if let Some(median) = row.p50_us {
            side.timed = side.timed.saturating_add(row.timed);
            side.weighted_us += median * row.timed as f64;
        }
    }
    sides.retain(|_, side| side.timed > 0);
    sides
}

fn change(a: Side, b: Side, threshold_percent: f64) -> Change {
    let Some(percent) = change_percent(a, b) else {
        return if a.timed > 0 { Change::OnlyInA } else { Change::OnlyInB };
    };
    let medians = a.median_us().zip(b.median_us());
    if percent.abs() <= threshold_percent {
        Change::Same
    } else if medians.is_some_and(|(before, after)| (after - before).abs() < a.error_us + b.error_us) {
        Change::Unknown
    } else if percent > 0.0 {
        Change::Slower
    } else {
        Change::Faster
    }
}

fn change_percent(a: Side, b: Side) -> Option<f64> {
    let before = a.median_us()?;
    let after = b.median_us()?;
    if before == after { Some(0.0) } else { rounded(100.0 * (after - before) / before.max(LEAST_LATENCY_US)) }
}

#[derive(Default)]
pub struct OperationsDiff {
    pub rows: Vec<DiffRow>,
    /// How many rows both runs have, and how many of those are slower in B.
    pub compared: usize,
    pub slower: usize,
}

pub fn compare(a: &SavedReport, b: &SavedReport, threshold_percent: f64) -> OperationsDiff {
    let mut diff = OperationsDiff::default();
    let sides_a = sides(a);
    let sides_b = sides(b);
    for key in BTreeSet::from_iter(sides_a.keys().chain(sides_b.keys())) {
        let a = sides_a.get(key).copied().unwrap_or_default();
        let b = sides_b.get(key).copied().unwrap_or_default();
        let change = change(a, b, threshold_percent);
        let change_pct = change_percent(a, b);
        diff.compared += usize::from(change_pct.is_some());
        diff.slower += usize::from(change == Change::Slower);
        diff.rows.push(DiffRow {
            op: key.op.clone(),
            bytes: key.bytes,
            dtype: key.dtype.clone(),
            ranks: key.ranks,
            count_a: a.timed,
            count_b: b.timed,
            p50_a_us: a.median_us().and_then(rounded),
            p50_b_us: b.median_us().and_then(rounded),
            change_pct,
            verdict: change.name(),
        });
    }
    diff
}
