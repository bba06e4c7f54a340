//! The table that sets the calls of the ranks at fault beside those of their peers.

use super::found::Numbered;
use super::history::{called_at, calls_of};
use crate::analysis::figures::micros;
use crate::analysis::table::table;
use crate::model::{Entry, Job, Peer, Rank, State, Time};
use rustc_hash::FxHashSet;

/// The table has so many ranks at fault. Further ones would repeat the picture.
pub const MOST_CULPRITS: usize = 8;
/// It has so many calls of a rank before the one that matters, and after it.
const CALLS_BEFORE: usize = 3;
const CALLS_AFTER: usize = 1;

table! {
    /// Each row is a call near the point where a rank stopped, or disagreed with others. Up to eight ranks at fault are
    /// each followed by one peer, for comparison. A rank that has no calls in the input gets a single row.
    #[table(key = "last_calls", title = "The last calls of the ranks at fault, and of their peers")]
    pub struct LastCallRow {
        /// The rank.
        pub rank: Rank,
        /// `culprit` for a rank at fault, or `peer` for a rank that waits for the culprit or disagrees with it.
        pub role: &'static str,
        /// The rank's host.
        pub host: Option<String>,
        /// The rank's process id.
        pub pid: Option<u32>,
        /// The communicator.
        pub comm: Option<String>,
        /// The operation's sequence number.
        pub seq: Option<u64>,
        /// The kind of operation.
        pub op: Option<&'static str>,
        /// The other end of a send or a receive, or the root of a collective.
        pub peer: Option<Rank>,
        /// The operation's size.
        pub bytes: Option<u64>,
        /// The operation's data type.
        pub dtype: Option<&'static str>,
        /// `done`; `pending`; `called`, if the input doesn't show that the operation ran; or `no calls`.
        pub state: &'static str,
        /// The time of the call, counted from the start of the input.
        pub called_us: Option<f64>,
        /// The innermost source line outside PyTorch that made the call. This needs a Flight Recorder dump with stack
        /// traces.
        pub called_from: Option<&'static str>,
        /// The spans that were still open when the input ended, outermost first. Only a rank's last row has this.
        pub open_spans: Option<String>,
    }
}

/// A rank at fault, and a peer to compare it with.
pub struct Comparison {
    pub culprit: Focus,
    pub peer: Option<Focus>,
}

/// A rank, and the call of it that matters. If it lacks that, its first pending call stands in, or else its last.
#[derive(Clone, Copy)]
pub struct Focus {
    pub rank: Rank,
    pub call: Option<Numbered>,
}

pub fn rows(job: &Job, comparisons: &[Comparison]) -> Vec<LastCallRow> {
    let mut shown = Vec::new();
    for comparison in comparisons {
        shown.push(("culprit", comparison.culprit));
        shown.extend(comparison.peer.map(|peer| ("peer", peer)));
    }
    rows_of(job, shown)
}

/// The same for any ranks, whether a finding names them or not.
pub fn of_ranks(job: &Job, ranks: impl IntoIterator<Item = Rank>) -> Vec<LastCallRow> {
    rows_of(job, ranks.into_iter().map(|rank| ("other", Focus { rank, call: None })).collect())
}

fn rows_of(job: &Job, mut shown: Vec<(&'static str, Focus)>) -> Vec<LastCallRow> {
    let mut seen = FxHashSet::default();
    shown.retain(|(_, focus)| seen.insert(focus.rank));
    if shown.is_empty() {
        return Vec::new();
    }
    let calls = calls_of(job, seen);
    let origin = job.origin();
    let mut rows = Vec::new();
    for (role, focus) in shown {
        let blank = blank_row(job, focus.rank, role);
        let around = around(&calls[&focus.rank], focus.call);
        rows.extend(around.iter().map(|entry| call_row(job, entry, origin, blank.clone())));
        if around.is_empty() {
            rows.push(blank);
        }
        if let (Some(last), Some(data)) = (rows.last_mut(), job.ranks.get(&focus.rank)) {
            last.open_spans = Some(data.info.open_spans.join(", ")).filter(|spans| !spans.is_empty());
        }
    }
    rows
}

fn around<'a, 'e>(calls: &'a [&'e Entry], call: Option<Numbered>) -> &'a [&'e Entry] {
    let place = call.and_then(|call| calls.iter().position(|entry| call.is(entry)));
    let first_pending = || calls.iter().position(|entry| entry.state == State::Pending);
    let place = place.or_else(first_pending).unwrap_or(calls.len().saturating_sub(1));
    &calls[place.saturating_sub(CALLS_BEFORE)..calls.len().min(place + CALLS_AFTER + 1)]
}

fn blank_row(job: &Job, rank: Rank, role: &'static str) -> LastCallRow {
    let info = job.ranks.get(&rank).map(|data| &data.info);
    LastCallRow {
        rank,
        role,
        host: info.and_then(|info| info.host.clone()),
        pid: info.and_then(|info| info.pid),
        comm: None,
        seq: None,
        op: None,
        peer: None,
        bytes: None,
        dtype: None,
        state: "no calls",
        called_us: None,
        called_from: None,
        open_spans: None,
    }
}

fn call_row(job: &Job, entry: &Entry, origin: Time, blank: LastCallRow) -> LastCallRow {
    LastCallRow {
        comm: Some(job.comm(entry.series.comm).name.clone()),
        seq: entry.seq,
        op: Some(entry.op.name()),
        peer: entry.peer.or(entry.root.and_then(Peer::global)),
        bytes: entry.bytes,
        dtype: entry.datatype,
        state: match entry.state {
            State::Done => "done",
            State::Pending => "pending",
            State::Called => "called",
        },
        called_us: called_at(entry).map(|time| micros(time - origin)),
        called_from: entry.called_from,
        ..blank
    }
}
