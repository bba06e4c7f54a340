//! Which works are recorded down to their primitives. One can fill a ring faster than any drain, so a work gets
//! detail only if all that it can write fits beside what is yet to be drained.

use super::tags;
use crate::base::settings::Settings;
use cclscope_capture::{Call, CommRank, Detail, Op, abi};
use rustc_hash::FxHashMap;

/// A kernel's works on a channel end in order, but for those of one batch.
const LARGEST_BATCH: u32 = 1024;

/// Picks bursts of calls. It counts calls by kind, so that a rare call or a new size is seen too. It goes by nothing
/// but those counts, so all ranks pick the same calls.
#[derive(Default)]
pub struct Bursts(FxHashMap<CallKind, u64>);

#[derive(PartialEq, Eq, Hash)]
struct CallKind {
    op: Op,
    /// Equal for the sizes from one power of two up to the next.
    size_class: u32,
    peer: Option<CommRank>,
}

impl Bursts {
    #[inline]
    pub fn includes(&mut self, call: &Call, settings: &Settings) -> bool {
        let peer = call.peer.filter(|_| call.op.is_p2p());
        let count = self.0.entry(CallKind { op: call.op, size_class: call.bytes.leading_zeros(), peer }).or_default();
        let is_in_burst = *count < settings.burst;
        *count = if *count + 1 < settings.burst_every { *count + 1 } else { 0 };
        is_in_burst
    }
}

/// Whether a work was planned well before another that has ended. Tags outside graphs wrap after 31 bits.
fn is_long_before(booked: u32, ended: u32) -> bool {
    let distance = (ended.wrapping_sub(booked) << 1) as i32 >> 1;
    !tags::is_in_graph(booked) && !tags::is_in_graph(ended) && distance > LARGEST_BATCH as i32
}

/// The room in the rings of a communicator's groups.
pub struct Room {
    capacity: u32,
    /// None for a channel without such rings.
    channels: Vec<Option<Vec<Booking>>>,
}

struct Booking {
    tag: u32,
    records: u32,
}

impl Room {
    pub fn new(capacity: u32, has_rings: impl Iterator<Item = bool>) -> Room {
        Room { capacity, channels: has_rings.map(|has| has.then(Vec::new)).collect() }
    }

    /// Books room on all of a work's channels that have rings, or on none.
    pub fn book(&mut self, tag: u32, parts: &[abi::cclscope_part]) -> Detail {
        let mut verdict = Detail::NotChosen;
        for part in parts {
            let Some(Some(bookings)) = self.channels.get(part.channel as usize) else { continue };
            // A graph may never be launched, so graphs get half of the room at most.
            let limit = if tags::is_in_graph(tag) { self.capacity / 2 } else { self.capacity };
            match part.records {
                0 => return Detail::NoProbes,
                records if records > limit => return Detail::TooLarge,
                records if records + bookings.iter().map(|booking| booking.records).sum::<u32>() > limit => {
                    return Detail::NoRoom;
                }
                _ => verdict = Detail::Recorded,
            }
        }
        for part in parts {
            if let Some(Some(bookings)) = self.channels.get_mut(part.channel as usize) {
                bookings.push(Booking { tag, records: part.records });
            }
        }
        verdict
    }

    /// The work has ended, and its records are drained. So are those of much older works, whose end was lost or
    /// which were never launched.
    pub fn release(&mut self, channel: u32, tag: u32) {
        if let Some(Some(bookings)) = self.channels.get_mut(channel as usize) {
            bookings.retain(|booking| booking.tag != tag && !is_long_before(booking.tag, tag));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::tags::GRAPH_TAG;

    #[test]
    fn each_kind_of_call_has_bursts_of_its_own() {
        let settings = Settings { burst: 2, burst_every: 3, ..Settings::new("".into(), |_| None).0 };
        let mut bursts = Bursts::default();
        let mut includes =
            |bytes| bursts.includes(&Call { comm: 1, op: Op(0), datatype: 0, seq: 0, bytes, peer: None }, &settings);
        assert_eq!([8, 9, 64, 15, 8].map(&mut includes), [true, true, true, false, true]);
    }

    fn parts(records: &[u32]) -> Vec<abi::cclscope_part> {
        records.iter().zip(0..).map(|(&records, channel)| abi::cclscope_part { bytes: 0, channel, records }).collect()
    }

    #[test]
    fn a_work_is_booked_whole_or_not_at_all() {
        let mut room = Room::new(100, [true, true, false].into_iter());
        assert_eq!(room.book(0, &parts(&[10, 101])), Detail::TooLarge);
        assert_eq!(room.book(1, &parts(&[0, 0])), Detail::NoProbes);
        assert_eq!(room.book(2, &parts(&[10, 60, 5000])), Detail::Recorded);
        assert_eq!(room.book(3, &parts(&[90, 41])), Detail::NoRoom);
        assert_eq!(room.book(4, &parts(&[90, 40])), Detail::Recorded);
        room.release(1, 2);
        assert_eq!(room.book(5, &parts(&[1, 60])), Detail::NoRoom);
        room.release(0, 2);
        assert_eq!(room.book(6, &parts(&[10, 60])), Detail::Recorded);
    }

    #[test]
    fn room_comes_back_without_an_end_but_not_from_a_graph() {
        let mut room = Room::new(100, [true].into_iter());
        assert_eq!(room.book(GRAPH_TAG, &parts(&[40])), Detail::Recorded);
        assert_eq!(room.book(GRAPH_TAG + 1, &parts(&[11])), Detail::NoRoom);
        assert_eq!(room.book(GRAPH_TAG - 1, &parts(&[60])), Detail::Recorded);
        room.release(0, 10);
        assert_eq!(room.book(11, &parts(&[1])), Detail::NoRoom);
        room.release(0, 2000);
        assert_eq!(room.book(2001, &parts(&[61])), Detail::NoRoom);
        assert_eq!(room.book(2002, &parts(&[60])), Detail::Recorded);
    }
}
