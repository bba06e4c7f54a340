//! Two runs' operations, side by side.

use super::table::{Table, rounded, row};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};

/// What is needed of a report's JSON.
#[derive(Deserialize)]
pub struct Run {
    performance: Vec<Row>,
    pub hangs: Vec<serde_json::Value>,
}

#[derive(Deserialize)]
struct Row {
    #[serde(flatten)]
    kind: Kind,
    timed: u64,
    p50_us: Option<f64>,
    #[serde(default)]
    error_us: Option<f64>,
}

/// Communicators have other names in another run, and another algorithm may be the very change.
#[derive(Clone, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    op: String,
    bytes: Option<u64>,
    dtype: Option<String>,
    ranks: Option<u32>,
}

pub struct Diff {
    pub table: Table,
    pub compared: usize,
    pub slower: usize,
}

impl Run {
    /// How far polling may have put each kind's time off.
    fn errors(&self) -> BTreeMap<&Kind, f64> {
        let mut errors = BTreeMap::new();
        for row in &self.performance {
            let worst: &mut f64 = errors.entry(&row.kind).or_default();
            *worst = worst.max(row.error_us.unwrap_or(0.0));
        }
        errors
    }

    /// How many of each kind were timed, and the mean of their medians.
    fn times(&self) -> BTreeMap<&Kind, (u64, f64)> {
        let mut sums: BTreeMap<&Kind, (u64, f64)> = BTreeMap::new();
        for (row, median) in
            self.performance.iter().filter(|row| row.timed > 0).filter_map(|row| Some((row, row.p50_us?)))
        {
            let sum = sums.entry(&row.kind).or_default();
            *sum = (sum.0.saturating_add(row.timed), sum.1 + median * row.timed as f64);
        }
        sums.into_iter().map(|(kind, (count, sum))| (kind, (count, sum / count as f64))).collect()
    }
}

/// `threshold` is in percent.
pub fn compare(a: &Run, b: &Run, threshold: f64) -> Diff {
    let table = Table::new(
        "operations",
        "Median latency in A and in B",
        "op bytes dtype ranks count_a count_b p50_a_us p50_b_us change_pct verdict",
    );
    let errors = [a.errors(), b.errors()];
    let (mut diff, a, b) = (Diff { table, compared: 0, slower: 0 }, a.times(), b.times());
    for kind in a.keys().chain(b.keys()).collect::<BTreeSet<_>>() {
        let (before, after) = (a.get(kind), b.get(kind));
        let change = before.zip(after).and_then(|(before, after)| {
            if before.1 == after.1 { Some(0.0) } else { rounded(100.0 * (after.1 - before.1) / before.1.max(1e-3)) }
        });
        let error: f64 = errors.iter().filter_map(|errors| errors.get(kind)).sum();
        let is_within_error = before.zip(after).is_some_and(|(before, after)| (after.1 - before.1).abs() < error);
        let verdict = match change {
            None if before.is_some() => "only in A",
            None => "only in B",
            Some(change) if change.abs() > threshold && is_within_error => "unknown",
            Some(change) if change > threshold => "slower",
            Some(change) if change < -threshold => "faster",
            Some(_) => "same",
        };
        diff.compared += usize::from(change.is_some());
        diff.slower += usize::from(verdict == "slower");
        let (counts, medians) = (
            [before, after].map(|side| side.map_or(0, |side| side.0)),
            [before, after].map(|side| rounded(side.map(|side| side.1))),
        );
        row!(
            diff.table, kind.op, kind.bytes, kind.dtype, kind.ranks, counts[0], counts[1], medians[0], medians[1],
            change, verdict
        );
    }
    diff
}
