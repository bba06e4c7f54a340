//! Gathers the slices that are one operation on different ranks, and joins them with an arrow.

use super::encoder::{Encoder, Member};
use crate::model::{Join, JoinKey, Nanos};
use rustc_hash::FxHashMap;
use std::slice;

/// With a rank missing, no operation ever has all its members. So many may wait before the older half is joined as it is.
const MOST_WAITING: usize = 1 << 19;
/// An arrival lasts a nanosecond, and starts so long before its receive ends, so that it is inside that.
const ARRIVAL_BEFORE_END: Nanos = 2;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct ArrowKey {
    operation: JoinKey,
    is_path: bool,
}

#[derive(Default)]
pub struct Arrows {
    joins: FxHashMap<ArrowKey, Vec<Member>>,
    waiting: usize,
    last_arrow: u64,
    /// The slices that were added for arrows to end in.
    arrivals: u64,
}

impl Arrows {
    pub fn add(&mut self, join: Join, member: Member, encoder: &mut impl Encoder) {
        let key = ArrowKey { operation: join.key, is_path: join.is_path };
        let members = self.joins.entry(key).or_default();
        members.push(member);
        self.waiting += 1;
        if members.len() >= join.members as usize {
            self.join(key, encoder);
        } else if self.waiting > MOST_WAITING {
            self.join_oldest(self.joins.len().div_ceil(2), encoder);
        }
    }

    /// Returns how many slices it has added.
    pub fn finish(mut self, encoder: &mut impl Encoder) -> u64 {
        self.join_oldest(self.joins.len(), encoder);
        self.arrivals
    }

    /// Arrows run forwards in time: from a send to its receive, or through a collective's ranks as they arrived.
    fn join(&mut self, key: ArrowKey, encoder: &mut impl Encoder) {
        let Some(mut members) = self.joins.remove(&key) else { return };
        self.waiting -= members.len();
        members.sort_by_key(|member| (!member.is_sender, member.start));
        if let [sender @ Member { is_sender: true, .. }, receiver] = &mut members[..]
            && receiver.start <= sender.start
        {
            encoder.join(None, slice::from_ref(receiver));
            let arrival = receiver.end - ARRIVAL_BEFORE_END;
            if arrival <= sender.start {
                // The clocks disagree. An arrow would say that the receiver sent.
                return encoder.join(None, slice::from_ref(sender));
            }
            // Perfetto points an arrow at the slice that began later, so it gets one at the receive's end.
            receiver.start = arrival;
            receiver.held = encoder.arrival(receiver.track, arrival);
            self.arrivals += 1;
        }
        self.last_arrow += 1;
        encoder.join((members.len() > 1).then_some(self.last_arrow), &members);
    }

    fn join_oldest(&mut self, count: usize, encoder: &mut impl Encoder) {
        let mut by_start = Vec::from_iter(self.joins.iter().map(|(&key, members)| (members[0].start, key)));
        by_start.sort_unstable();
        for &(_, key) in &by_start[..count] {
            self.join(key, encoder);
        }
    }
}
