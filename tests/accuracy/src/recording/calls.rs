//! The calls of NCCL's API that make up a rank's part in an operation.

use crate::job::Job;
use crate::program::{Operation, Pattern};
use crate::random::Random;
use crate::simulation::Outcome;

/// Routing gives each pair of ranks so many more or fewer tokens, as a standard deviation.
const ROUTING_NOISE: f64 = 0.02;
/// The size of one token's activations.
const TOKEN_BYTES: u64 = 512;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Direction {
    Send,
    Receive,
}

pub struct Message {
    pub direction: Direction,
    /// Its place in the communicator.
    pub peer: usize,
    pub bytes: u64,
}

/// The sends and receives that the rank makes in one group. A collective has none.
pub fn messages(job: &Job, outcome: &Outcome, operation: &Operation, rank: usize, step: usize) -> Vec<Message> {
    let group = &job.program.groups[operation.link.group];
    let place = group.place_of(rank);
    let routed = |from: usize, expert: usize| {
        // A dispatch and the combine after it move the same tokens.
        let key = [job.seed, operation.link.group as u64, operation.seq / 2, from as u64, expert as u64];
        let tokens = outcome.slowdowns.of_rank(group.members[expert], step).tokens;
        let bytes =
            operation.bytes as f64 / group.members.len() as f64 * tokens * Random::new(&key).noise(ROUTING_NOISE);
        (bytes as u64).next_multiple_of(TOKEN_BYTES)
    };
    match operation.pattern {
        Pattern::AllReduce | Pattern::AllGather | Pattern::ReduceScatter => Vec::new(),
        Pattern::Dispatch => all_to_all(place, group.members.len(), routed),
        Pattern::Combine => all_to_all(place, group.members.len(), |expert, to| routed(to, expert)),
        Pattern::Forward | Pattern::Backward | Pattern::BothWays => between_stages(operation, place),
    }
}

/// As in PyTorch, a rank also sends to itself. `bytes` takes the places of the sender and the receiver.
fn all_to_all(place: usize, size: usize, bytes: impl Fn(usize, usize) -> u64) -> Vec<Message> {
    let mut messages = Vec::new();
    for peer in 0..size {
        messages.push(Message { direction: Direction::Send, peer, bytes: bytes(place, peer) });
        messages.push(Message { direction: Direction::Receive, peer, bytes: bytes(peer, place) });
    }
    messages
}

fn between_stages(operation: &Operation, place: usize) -> Vec<Message> {
    let is_earlier = operation.link.first_of_pair == Some(place);
    let directions: &[Direction] = match operation.pattern {
        Pattern::BothWays => &[Direction::Send, Direction::Receive],
        pattern if (pattern == Pattern::Forward) == is_earlier => &[Direction::Send],
        _ => &[Direction::Receive],
    };
    let peer = if is_earlier { place + 1 } else { place - 1 };
    directions.iter().map(|&direction| Message { direction, peer, bytes: operation.bytes }).collect()
}
