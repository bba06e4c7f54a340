//! Perfetto's own format: protocol buffers, with a packet for each slice's begin and one for its end.

use super::arguments::{self, Arguments};
use super::encoder::{Encoder, Member, Share, Slice, Track};
use super::protobuf::Message;
use crate::model::{Nanos, Operation, Peer};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value};
use std::io::{self, Write};

// The numbers of the fields in perfetto_trace.proto, with a module for each message.
mod trace {
    pub const PACKET: u64 = 1;
}
mod packet {
    pub const CHROME_EVENTS: u64 = 5;
    pub const TIMESTAMP: u64 = 8;
    pub const SEQUENCE_ID: u64 = 10;
    pub const TRACK_EVENT: u64 = 11;
    pub const INTERNED_DATA: u64 = 12;
    pub const SEQUENCE_FLAGS: u64 = 13;
    pub const COMPRESSED_PACKETS: u64 = 50;
    pub const TRACK_DESCRIPTOR: u64 = 60;
}
mod event {
    pub const CATEGORY_IID: u64 = 3;
    pub const ANNOTATION: u64 = 4;
    pub const TYPE: u64 = 9;
    pub const NAME_IID: u64 = 10;
    pub const TRACK_UUID: u64 = 11;
    pub const FLOW_ID: u64 = 47;
}
mod annotation {
    pub const NAME_IID: u64 = 1;
    pub const BOOL: u64 = 2;
    pub const UINT: u64 = 3;
    pub const INT: u64 = 4;
    pub const DOUBLE: u64 = 5;
    pub const STRING: u64 = 6;
    pub const JSON: u64 = 9;
    pub const ARRAY_ITEM: u64 = 12;
}
mod interned {
    pub const IID: u64 = 1;
    pub const NAME: u64 = 2;
}
mod descriptor {
    pub const UUID: u64 = 1;
    pub const PROCESS: u64 = 3;
    pub const THREAD: u64 = 4;
    // These are in the process's or the thread's own descriptor.
    pub const PID: u64 = 1;
    pub const TID: u64 = 2;
    pub const THREAD_NAME: u64 = 5;
    pub const PROCESS_NAME: u64 = 6;
}
mod chrome_events {
    pub const METADATA: u64 = 2;
    // These are in the metadata.
    pub const NAME: u64 = 1;
    pub const STRING: u64 = 2;
}

const SLICE_BEGIN: u64 = 1;
const SLICE_END: u64 = 2;
/// All packets are in one sequence, so that they share its interned names.
const THE_SEQUENCE: u64 = 1;
/// The sequence flag which says that the interned names start afresh.
const STATE_CLEARED: u64 = 1;
/// Beyond so many, a table's names are interned again each time.
const MOST_INTERNED: usize = 1 << 16;
/// The last bits of a fraction are noise, and would not compress.
const DROPPED_BITS: u32 = 32;

/// The tables of interned names, by their fields in `InternedData`.
#[derive(Clone, Copy)]
enum Names {
    Categories = 1,
    Events = 2,
    Annotations = 3,
}

#[inline(always)]
fn add_packet(out: &mut Message, fill: impl FnOnce(&mut Message) -> &mut Message) {
    out.inner(trace::PACKET, |packet| fill(packet.number(packet::SEQUENCE_ID, THE_SEQUENCE)));
}

fn add_event(out: &mut Message, time: Nanos, event: &Message) {
    add_packet(out, |packet| packet.number(packet::TIMESTAMP, time as u64).bytes(packet::TRACK_EVENT, &event.0));
}

fn add_end(out: &mut Message, track: Track, time: Nanos) {
    add_packet(out, |packet| {
        packet.number(packet::TIMESTAMP, time as u64);
        packet.inner(packet::TRACK_EVENT, |end| {
            end.number(event::TYPE, SLICE_END).number(event::TRACK_UUID, thread_uuid(track))
        })
    });
}

/// Threads have the odd ids, and processes the even ones.
fn thread_uuid(track: Track) -> u64 {
    2 * u64::from(track.number) + 1
}

fn process_uuid(pid: u32) -> u64 {
    2 * u64::from(pid) + 2
}

/// Writes whole packets as one compressed packet.
pub fn compress(packets: &[u8], out: &mut dyn Write) -> io::Result<()> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(packets)?;
    let compressed = encoder.finish()?;
    let mut message = Message::default();
    message.inner(trace::PACKET, |packet| packet.bytes(packet::COMPRESSED_PACKETS, compressed));
    out.write_all(&message.0)
}

/// The packets of a slice that starts together with the one around it. Perfetto nests such slices in the order of the
/// file, and an inner span comes before its outer one, so these wait for that.
struct Waiting {
    start: Nanos,
    packets: Message,
}

#[derive(Default)]
pub struct Perfetto {
    share: Share,
    out: Message,
    /// The fields of the begin that is being made.
    begin: Message,
    /// For each of `Names`.
    interned: [FxHashMap<Box<str>, u64>; 3],
    last_id: u64,
    /// For each track.
    waiting: Vec<Vec<Waiting>>,
}

impl Perfetto {
    fn intern(&mut self, names: Names, name: &str) -> u64 {
        let known = &mut self.interned[names as usize - 1];
        if let Some(&id) = known.get(name) {
            return id;
        }
        self.last_id += 1;
        let id = self.share.unique(self.last_id);
        add_packet(&mut self.out, |packet| {
            packet.inner(packet::INTERNED_DATA, |data| {
                data.inner(names as u64, |entry| entry.number(interned::IID, id).bytes(interned::NAME, name))
            })
        });
        if known.len() < MOST_INTERNED {
            known.insert(name.into(), id);
        }
        id
    }

    #[inline(always)]
    fn annotate(&mut self, key: &str, value: impl FnOnce(&mut Message) -> &mut Message) {
        let key = self.intern(Names::Annotations, key);
        self.begin.inner(event::ANNOTATION, |annotation| value(annotation.number(annotation::NAME_IID, key)));
    }

    fn start_begin(&mut self, track: Track, category: &str, name: &str) {
        let category = self.intern(Names::Categories, category);
        let name = self.intern(Names::Events, name);
        self.begin.0.clear();
        self.begin.number(event::TYPE, SLICE_BEGIN).number(event::TRACK_UUID, thread_uuid(track));
        self.begin.number(event::CATEGORY_IID, category).number(event::NAME_IID, name);
    }

    fn make_begin(&mut self, slice: Slice) {
        self.start_begin(slice.track, slice.span.category.name(), &arguments::name(slice.span));
        match slice.span.arguments {
            Some(object) => self.annotate_from_json(object),
            None => arguments::describe(slice, self),
        }
    }

    fn annotate_from_json(&mut self, object: &str) {
        for (key, value) in serde_json::from_str::<Map<String, Value>>(object).unwrap_or_default() {
            self.annotate(&key, |field| match (&value, value.as_i64()) {
                (Value::String(text), _) => field.bytes(annotation::STRING, text),
                (_, Some(number)) => field.number(annotation::INT, number as u64),
                _ => field.bytes(annotation::JSON, value.to_string()),
            });
        }
    }
}

impl Arguments for Perfetto {
    fn operation(&mut self, operation: Operation) {
        arguments::identity(operation, self);
    }

    fn number(&mut self, key: &'static str, number: u64) {
        self.annotate(key, |field| field.number(annotation::UINT, number));
    }

    fn text(&mut self, key: &'static str, text: &str) {
        self.annotate(key, |field| field.bytes(annotation::STRING, text));
    }

    fn flag(&mut self, key: &'static str) {
        self.annotate(key, |field| field.number(annotation::BOOL, 1));
    }

    fn fraction(&mut self, key: &'static str, value: f64) {
        let rounded = (value.to_bits() + (1 << (DROPPED_BITS - 1))) >> DROPPED_BITS << DROPPED_BITS;
        self.annotate(key, |field| field.fixed(annotation::DOUBLE, rounded));
    }

    fn peers(&mut self, key: &'static str, peers: &[Peer]) {
        self.annotate(key, |field| {
            for peer in peers {
                field.inner(annotation::ARRAY_ITEM, |item| match peer {
                    Peer::Global(rank) => item.number(annotation::UINT, rank.0.into()),
                    Peer::Absent(_) => item.bytes(annotation::STRING, peer.to_string()),
                });
            }
            field
        });
    }

    fn json(&mut self, key: &'static str, json: &str) {
        self.annotate(key, |field| field.bytes(annotation::JSON, json));
    }
}

impl Encoder for Perfetto {
    fn new(share: Share) -> Perfetto {
        let mut encoder = Perfetto { share, ..Perfetto::default() };
        if share.index == 0 {
            add_packet(&mut encoder.out, |packet| packet.number(packet::SEQUENCE_FLAGS, STATE_CLEARED));
        }
        encoder
    }

    fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.out.0
    }

    fn process(&mut self, pid: u32, name: &str) {
        let mut track = Message::default();
        track.number(descriptor::UUID, process_uuid(pid));
        track.inner(descriptor::PROCESS, |process| {
            process.number(descriptor::PID, pid.into()).bytes(descriptor::PROCESS_NAME, name)
        });
        add_packet(&mut self.out, |packet| packet.bytes(packet::TRACK_DESCRIPTOR, track.0));
    }

    fn thread(&mut self, place: Track, name: &str) {
        let mut track = Message::default();
        track.number(descriptor::UUID, thread_uuid(place));
        track.inner(descriptor::THREAD, |thread| {
            thread.number(descriptor::PID, place.pid.into()).number(descriptor::TID, place.tid.into());
            thread.bytes(descriptor::THREAD_NAME, name)
        });
        add_packet(&mut self.out, |packet| packet.bytes(packet::TRACK_DESCRIPTOR, track.0));
        self.waiting.push(Vec::new());
    }

    fn slice(&mut self, slice: Slice) {
        let Slice { track, start, end, span } = slice;
        self.make_begin(slice);
        let mut held = Message::default();
        let packets = if span.starts_with_outer { &mut held } else { &mut self.out };
        add_event(packets, start, &self.begin);
        let waiting = &mut self.waiting[track.index as usize];
        let first_inner = waiting.iter().rposition(|other| other.start < start).map_or(0, |before| before + 1);
        for inner in waiting.drain(first_inner..) {
            packets.0.extend(inner.packets.0);
        }
        // An end must not wait, since the next begin may have its time. Only that of an instant stays with its begin.
        add_end(if end == start { packets } else { &mut self.out }, track, end);
        if span.starts_with_outer {
            waiting.push(Waiting { start, packets: held });
        }
    }

    fn member(&mut self, slice: Slice) -> Box<[u8]> {
        self.make_begin(slice);
        if slice.end > slice.start {
            add_end(&mut self.out, slice.track, slice.end);
        }
        self.begin.0[..].into()
    }

    fn arrival(&mut self, track: Track, time: Nanos) -> Box<[u8]> {
        self.start_begin(track, "arrival", "received");
        add_end(&mut self.out, track, time + 1);
        self.begin.0[..].into()
    }

    fn join(&mut self, arrow: Option<u64>, members: &[Member]) {
        for member in members {
            member.held[..].clone_into(&mut self.begin.0);
            if let Some(arrow) = arrow {
                self.begin.fixed(event::FLOW_ID, arrow);
            }
            add_event(&mut self.out, member.start, &self.begin);
            if member.end == member.start {
                add_end(&mut self.out, member.track, member.end);
            }
        }
    }

    fn end_share(&mut self) {
        for waiting in self.waiting.drain(..).flatten() {
            self.out.0.extend(waiting.packets.0);
        }
    }

    fn end_file(&mut self, metadata: &Value) {
        let mut events = Message::default();
        events.inner(chrome_events::METADATA, |entry| {
            entry.bytes(chrome_events::NAME, "cclscope").bytes(chrome_events::STRING, metadata.to_string())
        });
        add_packet(&mut self.out, |packet| packet.bytes(packet::CHROME_EVENTS, events.0));
    }
}
