//! Gathers the slices that are one operation on different ranks, and joins them.

use super::{Format, Track};
use crate::model::{Join, JoinKey, Time};
use rustc_hash::FxHashMap;

/// With a rank missing, no operation ever has all its members. So many may wait before the older half is joined as it is.
const MOST_WAITING: usize = 1 << 19;

/// A slice that an arrow starts or ends in.
pub struct Member {
    pub track: Track,
    pub start: Time,
    pub end: Time,
    pub is_sender: bool,
    pub held: Box<[u8]>,
}

#[derive(Default)]
pub struct Arrows {
    joins: FxHashMap<JoinKey, Vec<Member>>,
    waiting: usize,
    next_arrow: u64,
    /// The slices that were added for arrows to end in.
    arrivals: u64,
}

impl Arrows {
    pub fn add(&mut self, join: Join, member: Member, format: &mut impl Format) {
        let members = self.joins.entry(join.key).or_default();
        members.push(member);
        self.waiting += 1;
        if members.len() >= join.members as usize {
            self.joins.remove(&join.key).into_iter().for_each(|members| self.join(members, format));
        } else if self.waiting > MOST_WAITING {
            self.join_oldest(self.joins.len().div_ceil(2), format);
        }
    }

    /// Returns how many slices it has added.
    pub fn finish(mut self, format: &mut impl Format) -> u64 {
        self.join_oldest(self.joins.len(), format);
        self.arrivals
    }

    /// Arrows run forwards in time: from a send to its receive, or through a collective's ranks as they arrived.
    fn join(&mut self, mut members: Vec<Member>, format: &mut impl Format) {
        self.waiting -= members.len();
        members.sort_by_key(|member| (!member.is_sender, member.start));
        if let [sender @ Member { is_sender: true, .. }, receiver] = &mut members[..]
            && receiver.start <= sender.start
        {
            format.join(None, std::slice::from_ref(receiver));
            let start = Time(receiver.end.0 - 2);
            if start <= sender.start {
                // The clocks disagree. An arrow would say that the receiver sent.
                return format.join(None, std::slice::from_ref(sender));
            }
            // Perfetto points an arrow at the slice that began later, so it gets one at the receive's end.
            (receiver.start, receiver.held) = (start, format.arrival(receiver.track, start));
            self.arrivals += 1;
        }
        format.join((members.len() > 1).then_some(self.next_arrow + 1), &members);
        self.next_arrow += 1;
    }

    fn join_oldest(&mut self, count: usize, format: &mut impl Format) {
        let mut keys: Vec<(Time, JoinKey)> = self.joins.iter().map(|(key, members)| (members[0].start, *key)).collect();
        keys.sort_unstable();
        for (_, key) in &keys[..count] {
            self.joins.remove(key).into_iter().for_each(|members| self.join(members, format));
        }
    }
}
