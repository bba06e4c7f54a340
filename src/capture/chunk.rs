//! The frame around each chunk.

use crate::{DataChunk, HostNanos, Meta};

pub(crate) const MAGIC: [u8; 4] = *b"CCLS";
pub(crate) const VERSION: u16 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChunkKind {
    Meta = 1,
    Data = 2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub version: u16,
    pub kind: u16,
    pub payload_size: u32,
    /// Tells processes apart, whatever their files are called.
    pub stream: u64,
    /// The chunk holds what was drained between these times.
    pub from: HostNanos,
    pub to: HostNanos,
    /// The events in the stream's earlier chunks. A gap here counts what is missing.
    pub events_before: u64,
    pub events: u64,
    pub payload_checksum: u32,
}

impl Header {
    pub const SIZE: usize = 60;

    fn encode(&self) -> Vec<u8> {
        let mut bytes = [
            &MAGIC[..],
            &self.version.to_le_bytes(),
            &self.kind.to_le_bytes(),
            &self.payload_size.to_le_bytes(),
            &self.stream.to_le_bytes(),
            &self.from.0.to_le_bytes(),
            &self.to.0.to_le_bytes(),
            &self.events_before.to_le_bytes(),
            &self.events.to_le_bytes(),
            &self.payload_checksum.to_le_bytes(),
        ]
        .concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// The header at the start of `bytes`, if there is a whole and undamaged one.
    pub fn decode(bytes: &[u8]) -> Option<Header> {
        let (fields, checksum) = bytes.get(..Header::SIZE)?.split_last_chunk()?;
        if crc32fast::hash(fields) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let mut rest = fields.strip_prefix(&MAGIC)?;
        let mut next =
            |size: usize| Some(rest.split_off(..size)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)));
        Some(Header {
            version: next(2)? as u16,
            kind: next(2)? as u16,
            payload_size: next(4)? as u32,
            stream: next(8)?,
            from: HostNanos(next(8)? as i64),
            to: HostNanos(next(8)? as i64),
            events_before: next(8)?,
            events: next(8)?,
            payload_checksum: next(4)? as u32,
        })
    }
}

/// Frames one stream's chunks.
#[derive(Clone)]
pub struct ChunkWriter {
    stream: u64,
    drained_until: HostNanos,
    events: u64,
}

impl ChunkWriter {
    pub fn new(stream: u64, started: HostNanos) -> ChunkWriter {
        ChunkWriter { stream, drained_until: started, events: 0 }
    }

    pub fn meta(&self, entries: &[Meta]) -> Vec<u8> {
        self.frame(ChunkKind::Meta, self.drained_until, 0, &serde_json::to_vec(entries).expect("metadata is JSON"))
    }

    /// Empties `data`. A chunk with nothing in it says that the process was still alive.
    pub fn data(&mut self, data: &mut DataChunk, now: HostNanos) -> Vec<u8> {
        let chunk = self.frame(ChunkKind::Data, now, data.events, &data.payload);
        self.drained_until = now;
        self.events += std::mem::take(&mut data.events);
        data.payload.clear();
        chunk
    }

    fn frame(&self, kind: ChunkKind, to: HostNanos, events: u64, payload: &[u8]) -> Vec<u8> {
        let header = Header {
            version: VERSION,
            kind: kind as u16,
            payload_size: payload.len() as u32,
            stream: self.stream,
            from: self.drained_until,
            to,
            events_before: self.events,
            events,
            payload_checksum: crc32fast::hash(payload),
        };
        let mut chunk = header.encode();
        chunk.extend_from_slice(payload);
        chunk
    }
}
