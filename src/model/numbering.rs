//! The one place where a call's number becomes an operation's `seq`.
//!
//! The runtime numbers calls. A call that is captured in a graph is no operation, and each of its replays is one, which
//! takes the next `seq` when it runs. The order comes from all ranks together, so that they agree whatever one has lost.

use super::operation::{Key, Series};
use super::{Category, Lane, LaneId, Operation, Sink, Span, Time};
use rustc_hash::FxHashMap;

/// Empty, it changes nothing.
#[derive(Default)]
pub struct Numbering {
    series: FxHashMap<Series, Renumbered>,
}

#[derive(Default)]
struct Renumbered {
    /// The numbers of the calls that were captured, in order.
    captured: Vec<u64>,
    /// For each replay in order of execution, how many plain calls came before it.
    plain_before: Vec<u64>,
    /// By the captured call and the replay: its index in that.
    replays: FxHashMap<(u64, u32), usize>,
}

impl Renumbered {
    /// Counts the calls that weren't captured.
    fn plain_index(&self, call: u64) -> u64 {
        call - self.captured.partition_point(|&captured| captured < call) as u64
    }
}

impl Numbering {
    /// `operation` has its call's number. What belongs to a captured call as such goes with its first replay, and is
    /// of no operation if that isn't there.
    pub fn apply(&self, operation: Operation) -> Option<Operation> {
        let Some(series) = self.series.get(&operation.series) else { return Some(operation) };
        if series.captured.binary_search(&operation.seq).is_err() {
            let index = series.plain_index(operation.seq);
            let replays = series.plain_before.partition_point(|&plain| plain <= index);
            return Some(Operation { seq: index.saturating_add(replays as u64), ..operation });
        }
        let replay = operation.replay.unwrap_or(0);
        let index = *series.replays.get(&(operation.seq, replay))?;
        Some(Operation {
            seq: series.plain_before[index].saturating_add(index as u64),
            replay: Some(replay),
            ..operation
        })
    }
}

/// Finds the order of execution, in a replay with the calls' own numbers.
pub struct Survey {
    numbering: Numbering,
    /// On the first rank.
    starts: FxHashMap<Key, Time>,
    /// Likewise. An operation that has no GPU time on any rank is placed by its call.
    calls: FxHashMap<Key, Time>,
}

impl Survey {
    /// None if no call was captured, so that there is nothing to find.
    pub fn new(captured: impl Iterator<Item = Operation>) -> Option<Survey> {
        let mut numbering = Numbering::default();
        captured.for_each(|call| numbering.series.entry(call.series).or_default().captured.push(call.seq));
        for series in numbering.series.values_mut() {
            series.captured.sort_unstable();
            series.captured.dedup();
        }
        (!numbering.series.is_empty()).then(|| Survey {
            numbering,
            starts: FxHashMap::default(),
            calls: FxHashMap::default(),
        })
    }

    pub fn finish(mut self) -> Numbering {
        self.calls.extend(self.starts);
        let mut executions: Vec<_> =
            self.calls.into_iter().map(|(key, start)| (key.series, start, key.seq, key.replay)).collect();
        executions.sort_unstable();
        for executions in executions.chunk_by(|a, b| a.0 == b.0) {
            let series = self.numbering.series.entry(executions[0].0).or_default();
            let mut plain = 0;
            for &(_, _, call, replay) in executions {
                match replay {
                    None => plain = series.plain_index(call).saturating_add(1).max(plain),
                    Some(replay) => {
                        series.replays.insert((call, replay), series.plain_before.len());
                        series.plain_before.push(plain);
                    }
                }
            }
        }
        self.numbering
    }
}

impl Sink for Survey {
    fn lane(&mut self, _: LaneId, _: &Lane) {}

    fn span(&mut self, _: LaneId, span: &mut Span) {
        let Some(operation) = span.operation else { return };
        let Some(series) = self.numbering.series.get(&operation.series) else { return };
        let is_capture = operation.replay.is_none() && series.captured.binary_search(&operation.seq).is_ok();
        let times = match span.category {
            Category::Collective => &mut self.starts,
            Category::Call if !is_capture => &mut self.calls,
            _ => return,
        };
        let start = times.entry(operation.key()).or_insert(span.start);
        *start = span.start.min(*start);
    }

    fn checkpoint(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
