//! The events in a data chunk. They are stored by position and have no length, so change none, and add new kinds to
//! [`ExtraEvent`] or as a [`Batch::Extra`], which older readers can skip.

use crate::extra::as_bytes;
use crate::polled::{self, Edges};
use crate::stock::StockEvent;
use crate::streams::StreamEvent;
use crate::{Call, CommId, CommRank, EventMask, ExtraEvent, HostNanos, Op, Ticks, abi};
use serde::{Deserialize, Serialize};

/// What a kernel was told to do for a call. Records refer to it by its tag.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub call: Call,
    pub tag: u32,
    pub algorithm: u8,
    pub protocol: u8,
    pub peer: Option<CommRank>,
    pub registered: bool,
    pub events: EventMask,
    pub detail: Detail,
    pub shares: Vec<Share>,
}

/// Whether a work's primitives were recorded, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Detail {
    Recorded,
    /// The settings leave it out: it is between bursts, or on other channels.
    NotChosen,
    /// Earlier works still needed the rings.
    NoRoom,
    /// It has more records than a ring holds.
    TooLarge,
    /// Its algorithm has none.
    NoProbes,
}

/// Neighbouring channels that each have as many bytes of a work.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub first_channel: u32,
    pub channels: u32,
    pub bytes: Option<u64>,
}

/// The begin or the end of a proxy's send or receive. It names its call in full, which may be another process's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub comm: CommId,
    pub rank: CommRank,
    pub op: Op,
    pub seq: u64,
    pub channel: u32,
    pub peer: CommRank,
    pub step: u32,
    pub bytes: u64,
    pub is_send: bool,
    pub is_end: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HostEvent {
    /// So many of the thread's events are missing here.
    Lost(u64),
    CallBegin(Call),
    CallEnd,
    Work(Work),
    Transfer(Transfer),
    SpanBegin {
        name: u32,
    },
    SpanEnd {
        bytes: u64,
    },
    Mark {
        name: u32,
    },
    Stock(StockEvent),
    /// A JSON object, for the thread's innermost span.
    Tags(String),
    /// That span also lies between the two stamps, or the two polled events, with this tag.
    OnStream {
        tag: u32,
        stream: u64,
    },
    /// The thread works for another, whose open spans have these names, and in which its next call is.
    Within(Vec<u32>),
    /// A call of a library without kernels is complete, or will not be heard of again.
    Done {
        call: Call,
        started: HostNanos,
        end: End,
    },
    Extra(ExtraEvent),
}

impl HostEvent {
    /// What it adds to its chunk's count of events.
    pub(crate) fn count(&self) -> u64 {
        if let HostEvent::Lost(lost) = self { *lost } else { 1 }
    }
}

impl From<StreamEvent> for HostEvent {
    fn from(event: StreamEvent) -> HostEvent {
        HostEvent::Extra(ExtraEvent::Stream(event))
    }
}

/// What is known of when such a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    ByNow,
    Now,
    Unknown,
}

/// A ring's record, less its lap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub time: Ticks,
    pub code: u32,
    pub payload: u32,
}

const LONGEST_RECORD: usize = 5 + 10 + 5;

/// Packed records: each is the varints of its code, the change in time (zigzag), and its payload.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Records<'a>(#[serde(serialize_with = "as_bytes")] &'a [u8]);

#[derive(Serialize, Deserialize)]
pub enum Batch<'a> {
    /// Records that followed each other in a ring, after `lost` that were overwritten.
    Ring {
        ring: u32,
        lost: u64,
        #[serde(borrow)]
        records: Records<'a>,
    },
    /// Each event has the nanoseconds since the one before, and the first those since 0.
    Host { thread: u32, events: Vec<(i64, HostEvent)> },
    /// Events of the kinds that came after format 1. They have their length in front, so that a reader can skip a kind
    /// that it doesn't know.
    Extra {
        kind: u32,
        #[serde(serialize_with = "as_bytes")]
        bytes: &'a [u8],
    },
}

impl<'a> Batch<'a> {
    /// The batches in a data chunk's payload. An error is the last item.
    pub fn all(mut payload: &'a [u8]) -> impl Iterator<Item = postcard::Result<Batch<'a>>> {
        std::iter::from_fn(move || {
            let taken = (!payload.is_empty()).then(|| postcard::take_from_bytes(std::mem::take(&mut payload)))?;
            Some(taken.map(|(batch, rest)| {
                payload = rest;
                batch
            }))
        })
    }
}

/// postcard's own is not inlined into the replay.
#[inline(always)]
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let &byte = bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    Some(value)
}

impl Records<'_> {
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Record> {
        let (mut bytes, mut time) = (self.0, 0u64);
        std::iter::from_fn(move || {
            let (code, change, payload) = (varint(&mut bytes)?, varint(&mut bytes)?, varint(&mut bytes)?);
            time = time.wrapping_add(change >> 1 ^ (change & 1).wrapping_neg()) & ((1 << abi::CCLSCOPE_TIME_BITS) - 1);
            Some(Record { time: Ticks(time), code: (code as u16).into(), payload: payload as u32 })
        })
    }
}

/// The payload of a data chunk, as it is filled.
#[derive(Default)]
pub struct DataChunk {
    pub(crate) payload: Vec<u8>,
    /// With those that it reports as lost.
    pub(crate) events: u64,
    packed: Vec<u8>,
}

impl DataChunk {
    pub fn size(&self) -> usize {
        self.payload.len()
    }

    pub fn add_records(&mut self, ring: u32, lost: u64, records: &[Record]) {
        let mut packed = std::mem::take(&mut self.packed);
        packed.resize(packed.len().max(records.len() * LONGEST_RECORD), 0);
        let (mut time, mut size) = (0, 0);
        for record in records {
            let change = record.time.0.wrapping_sub(time) as i64;
            time = record.time.0;
            let room: &mut [u8; LONGEST_RECORD] = packed[size..].first_chunk_mut().expect("each has room");
            let mut used = 0;
            for mut value in [record.code.into(), (change << 1 ^ change >> 63) as u64, record.payload.into()] {
                while value >= 0x80 {
                    room[used] = value as u8 | 0x80;
                    (value, used) = (value >> 7, used + 1);
                }
                room[used] = value as u8;
                used += 1;
            }
            size += used;
        }
        self.add(&Batch::Ring { ring, lost, records: Records(&packed[..size]) }, lost + records.len() as u64);
        self.packed = packed;
    }

    pub fn add_host_events(&mut self, thread: u32, events: impl IntoIterator<Item = (HostNanos, HostEvent)>) {
        let (mut previous, mut count) = (0, 0);
        let relative = events.into_iter().map(|(time, event)| {
            count += event.count();
            (time.0 - std::mem::replace(&mut previous, time.0), event)
        });
        let events: Vec<_> = relative.collect();
        if !events.is_empty() {
            self.add(&Batch::Host { thread, events }, count);
        }
    }

    pub fn add_edges(&mut self, edges: &Edges) {
        self.add(&Batch::Extra { kind: polled::BATCH_KIND, bytes: &edges.encode() }, edges.edges.len() as u64);
    }

    /// Moves all of `later` to the end of this chunk.
    pub fn append(&mut self, later: &mut DataChunk) {
        self.payload.append(&mut later.payload);
        self.events += std::mem::take(&mut later.events);
    }

    fn add(&mut self, batch: &Batch, events: u64) {
        self.payload = postcard::to_extend(batch, std::mem::take(&mut self.payload)).expect("a Vec has room");
        self.events += events;
    }
}
