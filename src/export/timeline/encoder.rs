//! What a timeline's format implements. All times here are nanoseconds since the timeline's origin.

use crate::model::{Nanos, Span};
use serde_json::Value;

/// One of several encoders that work side by side, each on ranks of its own.
#[derive(Clone, Copy, Default)]
pub struct Share {
    pub index: u64,
    pub count: u64,
}

impl Share {
    /// Turns a number that is unique in this share into one that is unique in the file.
    pub fn unique(self, own: u64) -> u64 {
        own * self.count + self.index
    }
}

/// A thread of the timeline.
#[derive(Clone, Copy)]
pub struct Track {
    /// From 0 in its share.
    pub index: u32,
    /// Unique in the file.
    pub number: u32,
    pub pid: u32,
    pub tid: u32,
}

/// A span at its place on the timeline.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    pub track: Track,
    pub start: Nanos,
    pub end: Nanos,
    pub span: &'a Span<'a>,
}

/// A slice that an arrow may start or end in.
pub struct Member {
    pub track: Track,
    pub start: Nanos,
    pub end: Nanos,
    pub is_sender: bool,
    /// What its encoder can't write before the arrow is known.
    pub held: Box<[u8]>,
}

pub trait Encoder: Send {
    /// The first share begins the file.
    fn new(share: Share) -> Self;
    /// What it has encoded, for the caller to take.
    fn bytes(&mut self) -> &mut Vec<u8>;
    fn process(&mut self, pid: u32, name: &str);
    fn thread(&mut self, track: Track, name: &str);
    fn slice(&mut self, slice: Slice);
    /// A slice that an arrow may touch. Returns the part of it that has to wait for `join`.
    fn member(&mut self, slice: Slice) -> Box<[u8]>;
    /// Likewise for a slice of one nanosecond. This and `join` also get the tracks of other shares.
    fn arrival(&mut self, track: Track, time: Nanos) -> Box<[u8]>;
    /// Without an `arrow`, it only writes what the members hold.
    fn join(&mut self, arrow: Option<u64>, members: &[Member]);
    /// Writes what is still waiting for a span that never came.
    fn end_share(&mut self) {}
    fn end_file(&mut self, metadata: &Value);
}
