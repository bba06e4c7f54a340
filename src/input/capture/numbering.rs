//! The one place where a call's number becomes an operation's `seq`.
//!
//! The runtime numbers calls. A call that is captured in a graph is no operation, and each of its replays is one, which
//! takes the next `seq` when it runs. The order comes from all ranks together, so that they agree whatever one has lost.

use crate::model::{Category, Content, Counter, JoinKey, Lane, LaneId, LocalTime, Operation, Sink, Span};
use rustc_hash::FxHashMap;

/// The default changes no number.
#[derive(Default)]
pub struct Numbering {
    /// The counters that have captured calls.
    counters: FxHashMap<Counter, Renumbered>,
}

/// One execution of a captured call.
#[derive(PartialEq, Eq, Hash)]
struct GraphReplay {
    call: u64,
    replay: u32,
}

/// A plain call is one that wasn't captured.
#[derive(Default)]
struct Renumbered {
    /// The numbers of the calls that were captured, in order.
    captured: Vec<u64>,
    /// For each replay in order of execution, how many plain calls came before it.
    plain_before: Vec<u64>,
    /// Each replay's place in the order of execution.
    places: FxHashMap<GraphReplay, usize>,
}

impl Renumbered {
    fn is_captured(&self, call: u64) -> bool {
        self.captured.binary_search(&call).is_ok()
    }

    /// How many plain calls came before this call.
    fn plain_index(&self, call: u64) -> u64 {
        call - self.captured.partition_point(|&captured| captured < call) as u64
    }

    fn seq_of_plain(&self, call: u64) -> u64 {
        let index = self.plain_index(call);
        let replays_before = self.plain_before.partition_point(|&plain| plain <= index);
        index.saturating_add(replays_before as u64)
    }

    fn seq_of_replay(&self, replay: GraphReplay) -> Option<u64> {
        let place = *self.places.get(&replay)?;
        Some(self.plain_before[place].saturating_add(place as u64))
    }
}

impl Numbering {
    /// `operation` has its call's number. What belongs to a captured call as such goes with its first replay, and is
    /// of no operation if that isn't there.
    #[inline]
    pub fn apply(&self, operation: Operation) -> Option<Operation> {
        let Some(renumbered) = self.counters.get(&operation.counter) else { return Some(operation) };
        let call = operation.seq;
        if !renumbered.is_captured(call) {
            return Some(Operation { seq: renumbered.seq_of_plain(call), ..operation });
        }
        let replay = operation.replay.unwrap_or(0);
        let seq = renumbered.seq_of_replay(GraphReplay { call, replay })?;
        Some(Operation { seq, replay: Some(replay), ..operation })
    }
}

/// Finds the order of execution, from spans that have their calls' own numbers.
#[derive(Default)]
pub struct Survey {
    numbering: Numbering,
    /// When each operation first started on any rank's GPU.
    starts: FxHashMap<JoinKey, LocalTime>,
    /// When it was first called. That places an operation that has no GPU time on any rank.
    calls: FxHashMap<JoinKey, LocalTime>,
}

impl Survey {
    /// None if no call was captured, so that there is nothing to find.
    pub fn new(captured: impl Iterator<Item = Operation>) -> Option<Survey> {
        let mut numbering = Numbering::default();
        for call in captured {
            numbering.counters.entry(call.counter).or_default().captured.push(call.seq);
        }
        for renumbered in numbering.counters.values_mut() {
            renumbered.captured.sort_unstable();
            renumbered.captured.dedup();
        }
        (!numbering.counters.is_empty()).then(|| Survey { numbering, ..Survey::default() })
    }

    pub fn finish(self) -> Numbering {
        let Survey { mut numbering, starts, calls: mut times } = self;
        times.extend(starts);
        let mut executions = Vec::from_iter(times);
        executions.sort_unstable_by_key(|&(key, time)| (key.counter, time, key.seq, key.replay));
        let keys = Vec::from_iter(executions.into_iter().map(|(key, _)| key));
        for of_counter in keys.chunk_by(|a, b| a.counter == b.counter) {
            let renumbered = numbering.counters.entry(of_counter[0].counter).or_default();
            let mut plain = 0;
            for key in of_counter {
                if let Some(replay) = key.replay {
                    renumbered.places.insert(GraphReplay { call: key.seq, replay }, renumbered.plain_before.len());
                    renumbered.plain_before.push(plain);
                } else {
                    plain = renumbered.plain_index(key.seq).saturating_add(1).max(plain);
                }
            }
        }
        numbering
    }
}

impl Sink for Survey {
    fn wants(&self, content: Content) -> bool {
        content == Content::DrawnSpans
    }

    fn lane(&mut self, _: Lane) -> LaneId {
        LaneId(0)
    }

    fn span(&mut self, _: LaneId, span: &Span) {
        let Some(operation) = span.operation else { return };
        let Some(renumbered) = self.numbering.counters.get(&operation.counter) else { return };
        let is_capture = operation.replay.is_none() && renumbered.is_captured(operation.seq);
        let times = match span.category {
            Category::Collective => &mut self.starts,
            Category::Call if !is_capture => &mut self.calls,
            _ => return,
        };
        let first = times.entry(operation.key()).or_insert(span.start);
        *first = span.start.min(*first);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CommId, CommRank, op};

    fn operation(call: u64, replay: Option<u32>) -> Operation {
        Operation { replay, ..Operation::new(CommId(1), CommRank(0), op::ALL_REDUCE, None, call) }
    }

    /// Call 1 is captured. Each of the spans starts at the time that stands with it.
    fn numbering(spans: &[(Category, Operation, i64)]) -> Numbering {
        let mut survey = Survey::new([operation(1, None)].into_iter()).unwrap();
        for &(category, operation, start) in spans {
            let span = Span { category, operation: Some(operation), start: LocalTime(start), ..Span::default() };
            survey.span(LaneId(0), &span);
        }
        survey.finish()
    }

    fn seq(numbering: &Numbering, call: u64, replay: Option<u32>) -> Option<u64> {
        numbering.apply(operation(call, replay)).map(|operation| operation.seq)
    }

    #[test]
    fn replays_and_plain_calls_are_numbered_in_the_order_in_which_they_ran() {
        let numbering = numbering(&[
            (Category::Collective, operation(1, Some(1)), 40),
            (Category::Collective, operation(0, None), 10),
            (Category::Collective, operation(1, Some(0)), 20),
            // It was called before the first replay ran, and ran after it.
            (Category::Call, operation(2, None), 15),
            (Category::Collective, operation(2, None), 30),
            // It has no GPU time.
            (Category::Call, operation(3, None), 50),
        ]);
        let executions = [(0, None), (1, Some(0)), (2, None), (1, Some(1)), (3, None)];
        assert_eq!(executions.map(|(call, replay)| seq(&numbering, call, replay)), [0, 1, 2, 3, 4].map(Some));
        assert_eq!(seq(&numbering, 1, None), Some(1));
    }

    #[test]
    fn a_captured_call_that_never_ran_takes_no_number() {
        let numbering = numbering(&[(Category::Call, operation(1, None), 10)]);
        assert_eq!([0, 1, 2].map(|call| seq(&numbering, call, None)), [Some(0), None, Some(1)]);
    }
}
