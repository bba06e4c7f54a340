//! Numbers a communicator's calls, and samples them. Both depend on nothing but the calls so far, so all ranks agree.

use cclscope_capture::{Call, CommRank, Op};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Sequences {
    next_collective: u64,
    /// The sends to each peer are counted apart, and so are the receives from it.
    next_transfer: FxHashMap<(Op, CommRank), u64>,
}

impl Sequences {
    fn next(&mut self, op: Op, peer: Option<CommRank>) -> &mut u64 {
        match peer.filter(|_| op.is_p2p()) {
            Some(peer) => self.next_transfer.entry((op, peer)).or_default(),
            None => &mut self.next_collective,
        }
    }

    #[inline(always)]
    pub fn take(&mut self, op: Op, peer: Option<CommRank>) -> u64 {
        let next = self.next(op, peer);
        *next += 1;
        *next - 1
    }

    /// The call's number goes to the next call instead.
    pub fn give_back(&mut self, call: &Call) {
        *self.next(call.op, call.peer) = call.seq;
    }
}

/// One round of the SplitMix64 hash.
fn mix(word: u64, factor: u64) -> u64 {
    (word ^ word >> 31).wrapping_mul(factor)
}

/// It goes by a hash, which can't fall into step with the job's own rhythm.
#[inline(always)]
pub fn is_sampled(seq: u64, one_in: u64) -> bool {
    one_in == 1 || mix(mix(mix(seq + 1, 0x9e37_79b9_7f4a_7c15), 0xbf58_476d_1ce4_e5b9), 1).is_multiple_of(one_in)
}

#[cfg(test)]
mod tests {
    use super::*;
    use cclscope_capture::abi;

    const BROADCAST: Op = Op(abi::CCLSCOPE_OP_BROADCAST as u8);
    const SEND: Op = Op(abi::CCLSCOPE_OP_SEND as u8);
    const RECV: Op = Op(abi::CCLSCOPE_OP_RECV as u8);

    #[test]
    fn collectives_share_a_sequence_and_each_direction_and_peer_has_its_own() {
        let mut sequences = Sequences::default();
        let calls = [(BROADCAST, 0), (SEND, 1), (BROADCAST, 1), (SEND, 2), (RECV, 1), (SEND, 1)];
        assert_eq!(calls.map(|(op, peer)| sequences.take(op, Some(CommRank(peer)))), [0, 0, 1, 0, 0, 1]);
        sequences.give_back(&Call { comm: 1, op: SEND, datatype: 0, seq: 1, bytes: 0, peer: Some(CommRank(1)) });
        assert_eq!(calls.map(|(op, peer)| sequences.take(op, Some(CommRank(peer)))), [2, 1, 3, 1, 1, 2]);
    }

    #[test]
    fn sampling_favours_no_place_in_a_step_of_its_own_length() {
        for place in 0..8 {
            let sampled = (0..1000).filter(|step| is_sampled(step * 8 + place, 8)).count();
            assert!((90..160).contains(&sampled), "{place}: {sampled}");
        }
    }
}
