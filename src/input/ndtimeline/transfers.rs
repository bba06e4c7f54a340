//! Finds the peers of a pipeline's sends and receives.
//!
//! ndtimeline times Megatron's calls, and some of those transfer nothing: a receive after the last pass, a send before the
//! first, and any that would go past an end of the model. The rest pair up in order.

use super::grid::Grid;
use super::records::Record;
use crate::model::{Nanos, Op, op};

/// The times of a rank's timers agree this closely.
const TOLERANCE: Nanos = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Direction {
    Forward,
    Backward,
}

/// One of the four kinds of transfer.
#[derive(Clone, Copy)]
pub struct Way {
    pub name: &'static str,
    pub direction: Direction,
    pub op: Op,
}

pub const WAYS: [Way; 4] = [
    Way { name: "forward-send", direction: Direction::Forward, op: op::SEND },
    Way { name: "forward-recv", direction: Direction::Forward, op: op::RECV },
    Way { name: "backward-send", direction: Direction::Backward, op: op::SEND },
    Way { name: "backward-recv", direction: Direction::Backward, op: op::RECV },
];

impl Way {
    /// A timer such as `forward-send-backward-recv` covers several ways.
    pub fn is_in(&self, timer: &str) -> bool {
        timer.contains(self.name) || timer == "forward-backward-send-forward-backward-recv"
    }

    fn pass_name(&self) -> &'static str {
        match self.direction {
            Direction::Forward => "forward-compute",
            Direction::Backward => "backward-compute",
        }
    }

    /// The chunk of the model on the other end, if the model has it.
    fn peer_chunk(&self, chunk: u64, chunks: u64) -> Option<u64> {
        let is_later = (self.direction == Direction::Forward) == (self.op == op::SEND);
        let peer = if is_later { chunk.checked_add(1) } else { chunk.checked_sub(1) };
        peer.filter(|&peer| peer < chunks)
    }

    /// Whether a send comes after some pass, or a receive before some pass.
    fn serves_a_pass(&self, record: &Record, passes: &[&Record]) -> bool {
        if self.op == op::SEND {
            passes.first().is_none_or(|first| record.interval.end >= first.interval.end - TOLERANCE)
        } else {
            passes.last().is_none_or(|last| record.interval.start <= last.interval.start + TOLERANCE)
        }
    }
}

pub struct StageTransfer<'a> {
    pub record: &'a Record,
    pub peer_stage: u64,
    /// Counts the step's transfers of this way. The peer has the same number.
    pub number: u64,
}

/// The transfers of one way. `records` are those of one rank in one step, in order of their starts.
pub fn find<'a>(way: Way, records: &'a [Record], grid: &Grid) -> Vec<StageTransfer<'a>> {
    let passes = Vec::from_iter(records.iter().filter(|record| record.name == way.pass_name()));
    let timed = Vec::from_iter(records.iter().filter(|record| way.is_in(record.name)));
    let serving = Vec::from_iter(timed.iter().copied().filter(|record| way.serves_a_pass(record, &passes)));
    // The first stage may have no timer for the receive before its first pass, which transfers nothing.
    let first_pass = usize::from(way.op == op::RECV && serving.len() + 1 == passes.len());
    // The file's own numbers hold even if it has lost a row, but they count each timer apart, and every call.
    let has_own_numbers = grid.chunks == grid.stages
        && serving.len() == timed.len()
        && timed.iter().all(|record| record.name == way.name && record.number.is_some());

    let mut transfers = Vec::new();
    for (pass, record) in (first_pass..).zip(serving) {
        let chunk = passes.get(pass).map_or(record.stage.into(), |pass| chunk_of(pass, grid));
        if let Some(peer_chunk) = way.peer_chunk(chunk, grid.chunks) {
            let number = record.number.filter(|_| has_own_numbers).map_or(transfers.len() as u64, u64::from);
            transfers.push(StageTransfer { record, peer_stage: peer_chunk % grid.stages, number });
        }
    }
    transfers
}

/// Megatron deals the model's chunks out to the stages in turn.
fn chunk_of(pass: &Record, grid: &Grid) -> u64 {
    let dealt = u64::from(pass.chunk_in_stage.unwrap_or(0)) * grid.stages + u64::from(pass.stage);
    pass.chunk_in_model.map_or(dealt, u64::from)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Interval, LocalTime, Rank};

    const MS: Nanos = 1_000_000;

    /// One record each millisecond: `r` and `s` are forward receives and sends, and a digit is a pass of that chunk.
    fn records(stage: u32, pattern: &str) -> Vec<Record> {
        let mut records = Vec::new();
        for (letter, place) in pattern.chars().zip(0..) {
            let name = match letter {
                'r' => "forward-recv",
                's' => "forward-send",
                _ => "forward-compute",
            };
            let interval = Interval::new(LocalTime(place * MS), LocalTime((place + 1) * MS));
            let chunk_in_stage = letter.to_digit(10);
            records.push(Record { rank: Rank(stage), stage, name, interval, chunk_in_stage, ..Record::default() });
        }
        records
    }

    /// The places of the transfers in the pattern.
    fn found(way: Way, records: &[Record], grid: &Grid) -> Vec<i64> {
        find(way, records, grid).iter().map(|transfer| transfer.record.interval.start.0 / MS).collect()
    }

    #[test]
    fn with_virtual_stages_nothing_is_transferred_past_the_ends_of_the_model() {
        let first = records(0, "0sr0sr1sr1sr");
        let last = records(1, "sr0sr0sr1sr1s");
        let grid = Grid::new(&[first.clone(), last.clone()].concat());
        let [send, receive, ..] = WAYS;
        assert_eq!(found(send, &first, &grid), [1, 4, 7, 10]);
        assert_eq!(found(receive, &last, &grid), [1, 4, 7, 10]);
        assert_eq!(found(send, &last, &grid), [3, 6]);
        assert_eq!(found(receive, &first, &grid), [5, 8]);
        assert_eq!(find(send, &last, &grid)[0].peer_stage, 0);
    }
}
