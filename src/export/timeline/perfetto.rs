//! Perfetto's own format: protocol buffers, with a packet for each slice's begin and one for its end. The numbers of the
//! fields are those of its perfetto_trace.proto.

use super::arguments::{self, Arguments};
use super::{Format, Member, Part, Track};
use crate::model::{Operation, Peer, Span, Time};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use rustc_hash::FxHashMap;
use serde_json::Value;
use std::io::{self, Write};

const BEGIN: u64 = 1;
const END: u64 = 2;
/// The tables of interned names.
const CATEGORIES: usize = 1;
const NAMES: usize = 2;
const KEYS: usize = 3;
/// Beyond so many, a table's names are interned again each time.
const MOST_INTERNED: usize = 1 << 16;

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    #[inline(always)]
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    #[inline(always)]
    fn number(&mut self, field: u64, value: u64) -> &mut Message {
        self.varint(field << 3);
        self.varint(value);
        self
    }

    fn fixed(&mut self, field: u64, value: u64) -> &mut Message {
        self.varint(field << 3 | 1);
        self.0.extend(value.to_le_bytes());
        self
    }

    fn bytes(&mut self, field: u64, bytes: impl AsRef<[u8]>) -> &mut Message {
        self.varint(field << 3 | 2);
        self.varint(bytes.as_ref().len() as u64);
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    #[inline(always)]
    fn inner(&mut self, field: u64, fill: impl FnOnce(&mut Message) -> &mut Message) -> &mut Message {
        self.varint(field << 3 | 2);
        self.0.push(0);
        let start = self.0.len();
        let size = fill(self).0.len() - start;
        if size < 0x80 {
            self.0[start - 1] = size as u8;
        } else {
            let mut length = Message::default();
            length.varint(size as u64);
            self.0.splice(start - 1..start, length.0);
        }
        self
    }

    #[inline(always)]
    fn packet(&mut self, fill: impl FnOnce(&mut Message) -> &mut Message) {
        self.inner(1, |packet| fill(packet.number(10, 1)));
    }

    fn event(&mut self, time: Time, fields: &[u8]) {
        self.packet(|packet| packet.number(8, time.0 as u64).bytes(11, fields));
    }

    fn end(&mut self, track: Track, time: Time) {
        self.packet(|packet| {
            packet.number(8, time.0 as u64).inner(11, |event| event.number(9, END).number(11, uuid(track)))
        });
    }
}

/// Those of processes are even.
fn uuid(track: Track) -> u64 {
    2 * u64::from(track.number) + 1
}

/// Writes whole packets as one compressed packet.
pub fn compress(packets: &[u8], out: &mut dyn Write) -> io::Result<()> {
    let (mut encoder, mut message) = (ZlibEncoder::new(Vec::new(), Compression::fast()), Message::default());
    encoder.write_all(packets)?;
    let compressed = encoder.finish()?;
    out.write_all(&message.inner(1, |packet| packet.bytes(50, compressed)).0)
}

#[derive(Default)]
pub struct Perfetto {
    out: Message,
    /// The fields of the begin that is being made.
    event: Message,
    interned: [FxHashMap<Box<str>, u64>; 4],
    last_id: u64,
    part: Part,
    /// Perfetto nests slices that begin together in the order of the file, and an inner span comes before its outer one.
    /// So for each track: the packets that wait for the span around them, with their time.
    waiting: Vec<Vec<(Time, Message)>>,
}

impl Perfetto {
    fn intern(&mut self, table: usize, name: &str) -> u64 {
        if let Some(&id) = self.interned[table].get(name) {
            return id;
        }
        self.last_id += 1;
        let id = self.part.number(self.last_id);
        self.out.packet(|packet| {
            packet.inner(12, |data| data.inner(table as u64, |entry| entry.number(1, id).bytes(2, name)))
        });
        if self.interned[table].len() < MOST_INTERNED {
            self.interned[table].insert(name.into(), id);
        }
        id
    }

    #[inline(always)]
    fn annotate(&mut self, key: &str, value: impl FnOnce(&mut Message) -> &mut Message) {
        let key = self.intern(KEYS, key);
        self.event.inner(4, |annotation| value(annotation.number(1, key)));
    }

    fn begin(&mut self, track: Track, category: &str, name: &str) {
        let (category, name) = (self.intern(CATEGORIES, category), self.intern(NAMES, name));
        self.event.0.clear();
        self.event.number(9, BEGIN).number(11, uuid(track)).number(3, category).number(10, name);
    }

    fn describe(&mut self, track: Track, span: &Span) {
        self.begin(track, span.category.name(), &arguments::name(span));
        let Some(arguments) = span.arguments else { return arguments::describe(span, self) };
        for (key, value) in serde_json::from_str::<serde_json::Map<_, _>>(arguments).unwrap_or_default() {
            self.annotate(&key, |annotation| match (&value, value.as_i64()) {
                (Value::String(text), _) => annotation.bytes(6, text),
                (_, Some(number)) => annotation.number(4, number as u64),
                _ => annotation.bytes(9, value.to_string()),
            });
        }
    }
}

impl Arguments for Perfetto {
    fn operation(&mut self, operation: Operation) {
        arguments::identity(operation, self);
    }

    fn number(&mut self, key: &'static str, number: u64) {
        self.annotate(key, |annotation| annotation.number(3, number));
    }

    fn text(&mut self, key: &'static str, text: &str) {
        self.annotate(key, |annotation| annotation.bytes(6, text));
    }

    fn flag(&mut self, key: &'static str) {
        self.annotate(key, |annotation| annotation.number(2, 1));
    }

    /// Its last bits are noise, and would not compress.
    fn fraction(&mut self, key: &'static str, value: f64) {
        self.annotate(key, |annotation| annotation.fixed(5, (value.to_bits() + (1 << 31)) >> 32 << 32));
    }

    fn peers(&mut self, key: &'static str, peers: &[Peer]) {
        self.annotate(key, |annotation| {
            peers.iter().fold(annotation, |annotation, peer| {
                annotation.inner(12, |item| match peer {
                    Peer::Global(rank) => item.number(3, rank.0.into()),
                    Peer::Absent(_) => item.bytes(6, peer.to_string()),
                })
            })
        });
    }

    fn json(&mut self, key: &'static str, json: &str) {
        self.annotate(key, |annotation| annotation.bytes(9, json));
    }
}

impl Format for Perfetto {
    fn new(part: Part) -> Perfetto {
        let mut format = Perfetto { part, ..Perfetto::default() };
        if part.index == 0 {
            // The sequence of interned names starts afresh.
            format.out.packet(|packet| packet.number(13, 1));
        }
        format
    }

    fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.out.0
    }

    fn process(&mut self, pid: u32, name: &str) {
        self.out.packet(|packet| {
            packet.inner(60, |track| {
                track.number(1, 2 * u64::from(pid) + 2).inner(3, |process| process.number(1, pid.into()).bytes(6, name))
            })
        });
    }

    fn thread(&mut self, track @ Track { pid, tid, .. }: Track, name: &str) {
        let uuid = uuid(track);
        self.out.packet(|packet| {
            packet.inner(60, |track| {
                track
                    .number(1, uuid)
                    .inner(4, |thread| thread.number(1, pid.into()).number(2, tid.into()).bytes(5, name))
            })
        });
        self.waiting.push(Vec::new());
    }

    fn slice(&mut self, track: Track, span: &Span) {
        self.describe(track, span);
        let (waiting, mut own) = (&mut self.waiting[track.index as usize], Message::default());
        let packets = if span.starts_with_outer { &mut own } else { &mut self.out };
        packets.event(span.start, &self.event.0);
        let inner = waiting.iter().rposition(|(start, _)| *start < span.start).map_or(0, |before| before + 1);
        waiting.drain(inner..).for_each(|(_, held)| packets.0.extend(held.0));
        // An end must not wait: the next begin may have its time.
        if span.end == span.start { packets } else { &mut self.out }.end(track, span.end);
        waiting.extend(span.starts_with_outer.then_some((span.start, own)));
    }

    fn member(&mut self, track: Track, span: &Span) -> Box<[u8]> {
        self.describe(track, span);
        if span.end > span.start {
            self.out.end(track, span.end);
        }
        self.event.0[..].into()
    }

    fn arrival(&mut self, track: Track, time: Time) -> Box<[u8]> {
        self.begin(track, "arrival", "received");
        self.out.end(track, Time(time.0 + 1));
        self.event.0[..].into()
    }

    fn join(&mut self, arrow: Option<u64>, members: &[Member]) {
        for member in members {
            member.held[..].clone_into(&mut self.event.0);
            arrow.into_iter().for_each(|arrow| _ = self.event.fixed(47, arrow));
            self.out.event(member.start, &self.event.0);
            if member.end == member.start {
                self.out.end(member.track, member.end);
            }
        }
    }

    fn end_part(&mut self) {
        self.waiting.drain(..).flatten().for_each(|(_, held)| self.out.0.extend(held.0));
    }

    fn finish(&mut self, about: &Value) {
        self.out.packet(|packet| {
            packet.inner(5, |bundle| bundle.inner(2, |entry| entry.bytes(1, "cclscope").bytes(2, about.to_string())))
        });
    }
}
