//! The critical path, summed over the ranks. The table may be cut, and these sums are of all its rows.

use crate::analysis::slowness::critical_path::{PathKind, PathRow};
use crate::model::Rank;
use serde::Serialize;
use std::collections::BTreeMap;

/// The page shows so many parts, and the sum of the others.
const MOST_PARTS: usize = 10;

#[derive(Serialize)]
pub struct PathSummary<'a> {
    pub kinds: Vec<KindTime>,
    /// The longest first.
    parts: Vec<NamedPart<'a>>,
    other_parts: usize,
}

#[derive(Serialize)]
pub struct KindTime {
    pub kind: &'static str,
    pub time: f64,
}

#[derive(Serialize)]
struct NamedPart<'a> {
    kind: &'static str,
    name: &'a str,
    time: f64,
    /// How many ranks have it on the path, and which has the most of it.
    ranks: usize,
    top_rank: Rank,
    top_time: f64,
    inferred: bool,
}

impl PathSummary<'_> {
    /// `rows` have the longest first.
    pub fn new(rows: &[PathRow]) -> PathSummary<'_> {
        let mut by_name: BTreeMap<(&str, &str), NamedPart> = BTreeMap::new();
        for row in rows {
            let part = by_name.entry((row.kind, &row.name)).or_insert(NamedPart {
                kind: row.kind,
                name: &row.name,
                time: 0.0,
                ranks: 0,
                top_rank: row.rank,
                top_time: row.time_us,
                inferred: false,
            });
            part.time += row.time_us;
            part.ranks += 1;
            part.inferred |= row.inferred;
        }
        let mut parts = Vec::from_iter(by_name.into_values());
        let time_of = |kind| parts.iter().filter(|part| part.kind == kind).map(|part| part.time).sum();
        let kinds = PathKind::ALL.map(|kind| KindTime { kind: kind.name(), time: time_of(kind.name()) });
        parts.sort_by(|a, b| b.time.total_cmp(&a.time));
        let other_parts = parts.len().saturating_sub(MOST_PARTS);
        parts.truncate(MOST_PARTS);
        PathSummary { kinds: kinds.into_iter().filter(|kind| kind.time > 0.0).collect(), parts, other_parts }
    }
}
