//! Gives calls the numbers by which they match across ranks, where the dumps' own numbers don't.
//!
//! `p2p_seq_id` counts a rank's sends and receives with all its peers together, so the two ends of a transfer have
//! different numbers. The nth send to a peer matches that peer's nth receive. Once a ring has wrapped, n is unknown, and
//! the ends are taken to have completed equally many.

use super::calls::Call;

/// One rank's calls of one series, in order.
pub struct Track<'a> {
    pub calls: Vec<&'a mut Call>,
    /// It starts with the rank's first call of the series, and lacks none.
    pub is_whole: bool,
}

impl Track<'_> {
    /// Numbers the calls from 1. Coalesced collectives keep sharing a number.
    fn count_from_one(&mut self) {
        let mut count = 0;
        let mut last_seq = None;
        for call in &mut self.calls {
            if call.op.is_p2p() || last_seq != Some(call.seq) {
                count += 1;
            }
            last_seq = Some(call.seq);
            call.seq = count;
        }
    }

    /// The number of the last call before the first that is pending.
    fn completed(&self) -> u64 {
        self.calls.iter().take_while(|call| !call.outcome.is_pending()).last().map_or(0, |call| call.seq)
    }
}

/// Returns whether the numbers are a guess.
pub fn renumber(tracks: &mut [Track]) -> bool {
    for track in tracks.iter_mut() {
        track.count_from_one();
    }
    if tracks.iter().all(|track| track.is_whole) {
        return false;
    }
    let most_completed = tracks.iter().map(Track::completed).max().unwrap_or(0);
    for track in tracks {
        let lacking = most_completed - track.completed();
        for call in &mut track.calls {
            call.seq += lacking;
            call.number_is_guessed = true;
        }
    }
    true
}
