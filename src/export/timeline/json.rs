//! The Trace Event Format's JSON. Slices are most of it, so they don't go through serde.

use super::arguments::{self, Arguments};
use super::encoder::{Encoder, Member, Share, Slice, Track};
use crate::model::{Category, Nanos, Operation, Peer};
use serde_json::{Value, json};

/// With the first process's name, this makes `model::TIMELINE_START`.
const FIRST_LINE: &str = "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n";
/// The names that come most often, those of primitives and phases, fit into an opening of this size.
const OPENING_BYTES: usize = 80;

#[derive(Default)]
pub struct Json {
    text: Vec<u8>,
    has_begun: bool,
    /// For each track, its events' text from the comma before `pid` to the colon after `ts`.
    places: Vec<Padded<48>>,
    last_operation: Option<Described>,
    /// For each category, that of its last slice.
    openings: Vec<Opening>,
}

/// A slice's text up to the end of its name, which the next slice of its category is likely to have too.
#[derive(Default)]
struct Opening {
    name: String,
    text: Option<Padded<OPENING_BYTES>>,
}

/// An operation and the text of its arguments, which its next span is likely to have too.
struct Described {
    operation: Operation,
    text: Padded<112>,
}

/// Text that is copied with its padding, since a copy of a fixed size is a few instructions and any other is a call.
struct Padded<const SIZE: usize> {
    bytes: [u8; SIZE],
    length: usize,
}

impl<const SIZE: usize> Padded<SIZE> {
    fn new(text: &[u8]) -> Padded<SIZE> {
        let mut bytes = [0; SIZE];
        bytes[..text.len()].copy_from_slice(text);
        Padded { bytes, length: text.len() }
    }

    #[inline(always)]
    fn append_to(&self, text: &mut Vec<u8>) {
        let end = text.len() + self.length;
        append(text, [&self.bytes]);
        text.truncate(end);
    }
}

/// Like `extend_from_slice` for each part. That is not reliably inlined, and then calls `memcpy` even for a constant.
#[inline(always)]
fn append<const COUNT: usize>(text: &mut Vec<u8>, parts: [&[u8]; COUNT]) {
    let mut added = 0;
    for part in &parts {
        added += part.len();
    }
    if text.capacity() - text.len() < added {
        make_room(text, added);
    }
    let start = text.as_mut_ptr();
    let mut length = text.len();
    for part in &parts {
        // SAFETY: the text has room for all the parts, and none of them lies in it.
        unsafe { start.add(length).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        length += part.len();
    }
    // SAFETY: all bytes up to there have been written.
    unsafe { text.set_len(length) };
}

#[cold]
fn make_room(text: &mut Vec<u8>, bytes: usize) {
    text.reserve(bytes);
}

/// The three digits of each number below 1,000, after a point.
static THOUSANDTHS: [[u8; 4]; 1000] = {
    let mut table = [[0; 4]; 1000];
    let mut number = 0;
    while number < table.len() {
        table[number] =
            [b'.', b'0' + (number / 100) as u8, b'0' + (number / 10 % 10) as u8, b'0' + (number % 10) as u8];
        number += 1;
    }
    table
};

impl Json {
    #[inline(always)]
    fn raw(&mut self, text: &str) -> &mut Json {
        append(&mut self.text, [text.as_bytes()]);
        self
    }

    fn event(&mut self, event: &Value) {
        let before = if self.has_begun { ",\n" } else { FIRST_LINE };
        self.has_begun = true;
        self.raw(before).raw(&event.to_string());
    }

    #[inline(always)]
    fn whole(&mut self, number: u64) -> &mut Json {
        if let Some(&digits) = THOUSANDTHS.get(number as usize) {
            let length = 1 + usize::from(number >= 10) + usize::from(number >= 100);
            let bytes = (u32::from_le_bytes(digits) >> (8 * (digits.len() - length))).to_le_bytes();
            Padded { bytes, length }.append_to(&mut self.text);
            return self;
        }
        if number >= 100_000_000 {
            return self.raw(itoa::Buffer::new().format(number));
        }
        // This makes eight digits at once, the first in the lowest byte. Each step divides all the parts of one word by
        // multiplying: two parts of four digits, then four of two digits.
        let fours = (number / 10_000) | ((number % 10_000) << 32);
        let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
        let twos = hundreds | ((fours - 100 * hundreds) << 16);
        let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
        let digits = tens | ((twos - 10 * tens) << 8);
        let zeros = (digits.trailing_zeros() / 8).min(7);
        let bytes = ((digits | 0x3030_3030_3030_3030) >> (8 * zeros)).to_le_bytes();
        Padded { bytes, length: 8 - zeros as usize }.append_to(&mut self.text);
        self
    }

    #[inline(always)]
    fn string(&mut self, text: &str) -> &mut Json {
        if text.bytes().fold(true, |plain, byte| plain & (byte >= b' ') & (byte != b'"') & (byte != b'\\')) {
            append(&mut self.text, [b"\"", text.as_bytes(), b"\""]);
            return self;
        }
        serde_json::to_writer(&mut self.text, text).expect("a Vec has room");
        self
    }

    /// Nanoseconds as microseconds, with every digit.
    #[inline(always)]
    fn thousandths(&mut self, value: u64) -> &mut Json {
        self.whole(value / 1000);
        append(&mut self.text, [&THOUSANDTHS[(value % 1000) as usize]]);
        self
    }

    #[inline(always)]
    fn opening(&mut self, category: Category, name: &str) {
        match self.openings.get(category as usize) {
            Some(Opening { name: last_name, text: Some(text) }) if last_name == name => text.append_to(&mut self.text),
            _ => self.new_opening(category, name),
        }
    }

    fn new_opening(&mut self, category: Category, name: &str) {
        let start = self.text.len();
        self.raw(",\n{\"ph\":\"X\",\"cat\":\"").raw(category.name()).raw("\",\"name\":").string(name);
        if self.text.len() - start <= OPENING_BYTES {
            self.openings.resize_with(self.openings.len().max(category as usize + 1), Opening::default);
            let opening = &mut self.openings[category as usize];
            name.clone_into(&mut opening.name);
            opening.text = Some(Padded::new(&self.text[start..]));
        }
    }

    #[inline(always)]
    fn place(&mut self, track: Track, time: Nanos) -> &mut Json {
        self.places[track.index as usize].append_to(&mut self.text);
        self.thousandths(time as u64)
    }

    /// The same for a track of any share.
    fn any_place(&mut self, track: Track, time: Nanos) -> &mut Json {
        self.key("pid").whole(track.pid.into()).key("tid").whole(track.tid.into()).key("ts").thousandths(time as u64)
    }

    /// Every member has a comma before it, and `slice` makes the first one's a brace.
    #[inline(always)]
    fn key(&mut self, key: &str) -> &mut Json {
        append(&mut self.text, [b",\"", key.as_bytes(), b"\":"]);
        self
    }
}

impl Arguments for Json {
    #[inline(always)]
    fn operation(&mut self, operation: Operation) {
        if let Some(last) = self.last_operation.as_ref().filter(|last| last.operation == operation) {
            return last.text.append_to(&mut self.text);
        }
        let start = self.text.len();
        arguments::identity(operation, self);
        self.last_operation = Some(Described { operation, text: Padded::new(&self.text[start..]) });
    }

    #[inline(always)]
    fn number(&mut self, key: &'static str, number: u64) {
        self.key(key).whole(number);
    }

    #[inline(always)]
    fn text(&mut self, key: &'static str, text: &str) {
        self.key(key).string(text);
    }

    fn flag(&mut self, key: &'static str) {
        self.key(key).raw("true");
    }

    /// To three decimals, or three digits if it is small.
    #[inline(always)]
    fn fraction(&mut self, key: &'static str, signed: f64) {
        self.key(key);
        if signed < 0.0 {
            self.raw("-");
        }
        let mut value = signed.abs();
        let mut exponent = 0;
        while value > 0.0 && value < 0.1 {
            value *= 10.0;
            exponent += 1;
        }
        self.thousandths((value * 1000.0 + 0.5) as u64);
        if exponent > 0 {
            self.raw("e-").whole(exponent);
        }
    }

    #[inline(always)]
    fn peers(&mut self, key: &'static str, peers: &[Peer]) {
        self.key(key);
        for (index, peer) in peers.iter().enumerate() {
            append(&mut self.text, [&[if index == 0 { b'[' } else { b',' }]]);
            match peer {
                Peer::Global(rank) => self.whole(rank.0.into()),
                Peer::Absent(_) => self.string(&peer.to_string()),
            };
        }
        self.raw("]");
    }

    fn json(&mut self, key: &'static str, json: &str) {
        self.key(key).raw(json);
    }
}

impl Encoder for Json {
    fn new(share: Share) -> Json {
        Json { has_begun: share.index > 0, ..Json::default() }
    }

    fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.text
    }

    fn process(&mut self, pid: u32, name: &str) {
        self.event(&json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));
        self.event(&json!({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}));
    }

    fn thread(&mut self, Track { pid, tid, .. }: Track, name: &str) {
        self.event(&json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}));
        self.places.push(Padded::new(format!(",\"pid\":{pid},\"tid\":{tid},\"ts\":").as_bytes()));
    }

    #[inline(always)]
    fn slice(&mut self, slice: Slice) {
        let Slice { track, start, end, span } = slice;
        self.opening(span.category, &arguments::name(span));
        self.place(track, start).key("dur").thousandths((end - start) as u64).key("args");
        if let Some(arguments) = span.arguments {
            self.raw(arguments).raw("}");
            return;
        }
        let first_argument = self.text.len();
        arguments::describe(slice, self);
        match self.text.get_mut(first_argument) {
            Some(comma) => *comma = b'{',
            None => self.text.push(b'{'),
        }
        self.raw("}}");
    }

    fn member(&mut self, slice: Slice) -> Box<[u8]> {
        self.slice(slice);
        Box::default()
    }

    fn arrival(&mut self, track: Track, time: Nanos) -> Box<[u8]> {
        self.raw(",\n{\"ph\":\"X\",\"cat\":\"arrival\",\"name\":\"received\"")
            .any_place(track, time)
            .raw(",\"dur\":0.001,\"args\":{}}");
        Box::default()
    }

    fn join(&mut self, arrow: Option<u64>, members: &[Member]) {
        let Some(arrow) = arrow else { return };
        for (index, member) in members.iter().enumerate() {
            let phase = if index == 0 {
                "s"
            } else if index + 1 < members.len() {
                "t"
            } else {
                "f"
            };
            self.raw(",\n{\"ph\":\"")
                .raw(phase)
                .raw("\",\"bp\":\"e\",\"cat\":\"flow\",\"name\":\"operation\",\"id\":")
                .whole(arrow);
            self.any_place(member.track, member.start).raw("}");
        }
    }

    fn end_file(&mut self, metadata: &Value) {
        let before = if self.has_begun { "" } else { "{\"traceEvents\":[" };
        self.raw(&format!("{before}\n],\"metadata\":{metadata}}}\n"));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_number_has_its_digits() {
        for number in (0..200_000).chain((0..100_000_000).step_by(9973)).chain([99_999_999, 100_000_000, u64::MAX]) {
            assert_eq!(super::Json::default().whole(number).text, number.to_string().as_bytes());
        }
    }
}
