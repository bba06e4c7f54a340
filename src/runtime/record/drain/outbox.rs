//! What the drain has gathered, and when that goes to the writer as a chunk.

use crate::base::{Base, names, os};
use crate::record::writer::Writer;
use cclscope_capture::{ChunkWriter, DataChunk, HostNanos, Meta};
use std::sync::mpsc::{Receiver, channel};

pub const CHUNK_BYTES: usize = 256 << 10;
/// An event is with the writer after about so long.
const FLUSH_NANOS: i64 = 20_000_000;
/// An idle process says that it is alive, so that a hang has a length: often at first, then this seldom.
const LONGEST_SILENCE_NANOS: i64 = 5_000_000_000;

pub struct Outbox {
    pub meta: Vec<Meta>,
    pub data: DataChunk,
    /// The communicators whose end the writer is told of after the next data chunk.
    pub closed_comms: Vec<u32>,
    writer: Writer,
    chunks: ChunkWriter,
    names_written: usize,
    last_chunk: HostNanos,
    last_event: HostNanos,
}

/// The time from one data chunk to the next, in a process that has had no event for so long.
fn chunk_period(idle_nanos: i64) -> i64 {
    (idle_nanos / 4).clamp(FLUSH_NANOS, LONGEST_SILENCE_NANOS)
}

impl Outbox {
    pub fn new(writer: Writer, chunks: ChunkWriter) -> Outbox {
        Outbox {
            meta: Vec::new(),
            data: DataChunk::default(),
            closed_comms: Vec::new(),
            writer,
            chunks,
            names_written: 0,
            last_chunk: os::now(),
            last_event: os::now(),
        }
    }

    /// Hands the metadata to the writer, and the data too if it is due or `at_once` says so.
    pub fn flush(&mut self, base: &Base, at_once: bool) {
        let now = os::now();
        if self.data.size() > 0 {
            self.last_event = now;
        }
        let is_old = now.0 - self.last_chunk.0 >= chunk_period(now.0 - self.last_event.0);
        let data_is_due = at_once || is_old || self.data.size() >= CHUNK_BYTES;
        if data_is_due || !self.meta.is_empty() {
            self.add_new_names();
            self.writer.describe(&self.chunks, std::mem::take(&mut self.meta));
        }
        if data_is_due {
            self.last_chunk = now;
            if !self.writer.append(self.chunks.data(&mut self.data, now), at_once) {
                base.warn("stall", "the capture's file system doesn't keep up: dropping events, and counting them");
            }
            for comm in self.closed_comms.drain(..) {
                self.writer.retire(comm);
            }
        }
    }

    fn add_new_names(&mut self) {
        let written = self.names_written;
        for name in names::all().take_while(|name| name.number > written) {
            self.meta.push(Meta::Name { key: name.key, text: name.text.clone() });
            self.names_written += 1;
        }
    }

    /// Gets its answer when all that the writer has been given is in the file, or the writer has failed.
    pub fn after_writing(&self) -> Receiver<()> {
        let (done, answer) = channel();
        self.writer.then(done);
        answer
    }
}
