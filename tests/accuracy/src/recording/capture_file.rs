//! Puts a rank's events into the chunks of its file, in the order in which the runtime would drain them.

use super::clocks::Clocks;
use crate::random::Random;
use cclscope_capture::polled::{Edge, Edges};
use cclscope_capture::{ChunkWriter, ClockSample, DataChunk, HostEvent, HostNanos, Meta, Record, Ticks};

pub const THREAD: u32 = 1;
pub const STAMP_RING: u32 = 0;
pub const DEVICE: u32 = 0;
const CHUNK_NANOS: f64 = 250e6;
const CHUNKS_PER_CLOCK_SAMPLE: usize = 4;

/// Things that each come with the true time at which the runtime learns of them.
pub struct Queue<T>(Vec<(f64, T)>);

impl<T> Default for Queue<T> {
    fn default() -> Queue<T> {
        Queue(Vec::new())
    }
}

impl<T> Queue<T> {
    pub fn push(&mut self, time: f64, item: T) {
        self.0.push((time, item));
    }

    /// One list for each chunk.
    fn into_chunks(mut self, chunks: usize) -> impl Iterator<Item = Vec<T>> {
        self.0.sort_by(|one, other| one.0.total_cmp(&other.0));
        let mut lists = Vec::from_iter((0..chunks).map(|_| Vec::new()));
        for (time, item) in self.0 {
            lists[(time / CHUNK_NANOS) as usize].push(item);
        }
        lists.into_iter()
    }
}

#[derive(Default)]
pub struct Events {
    pub metadata: Queue<Meta>,
    pub host: Queue<(HostNanos, HostEvent)>,
    pub stamps: Queue<Record>,
    pub edges: Queue<Edge>,
}

/// What goes missing from a chunk.
#[derive(Clone, Copy, PartialEq)]
enum Missing {
    Chunk,
    /// The thread's queue was full.
    HostEvents,
    /// The ring was overwritten.
    Stamps,
}

/// A rank loses events once, in the first chunk from this time on that has any.
pub struct Loss {
    time: f64,
    missing: Missing,
}

impl Loss {
    pub fn draw(time: f64, random: &mut Random) -> Loss {
        Loss { time, missing: random.weighted(&[(Missing::Chunk, 2), (Missing::HostEvents, 2), (Missing::Stamps, 1)]) }
    }
}

pub struct CaptureFile<'a> {
    clocks: &'a Clocks,
    writer: ChunkWriter,
    bytes: Vec<u8>,
}

impl CaptureFile<'_> {
    pub fn new(stream: u64, clocks: &Clocks) -> CaptureFile<'_> {
        CaptureFile {
            clocks,
            writer: ChunkWriter::new(stream, HostNanos(clocks.monotonic.read(0.0))),
            bytes: Vec::new(),
        }
    }

    pub fn describe(&mut self, entries: &[Meta]) {
        if !entries.is_empty() {
            self.bytes.extend(self.writer.meta(entries));
        }
    }

    /// Returns the whole file of a process whose events are over at `end`.
    pub fn finish(mut self, events: Events, end: f64, mut loss: Option<Loss>, random: &mut Random) -> Vec<u8> {
        // The poller may see the last events in the chunk after the end.
        let chunks = (end / CHUNK_NANOS) as usize + 2;
        let mut metadata = events.metadata.into_chunks(chunks);
        let mut stamps = events.stamps.into_chunks(chunks);
        let mut edges = events.edges.into_chunks(chunks);
        for (number, host) in events.host.into_chunks(chunks).enumerate() {
            let start = number as f64 * CHUNK_NANOS;
            if number.is_multiple_of(CHUNKS_PER_CLOCK_SAMPLE) {
                self.sample_clock(start + 1e6, random);
            }
            self.describe(&metadata.next().unwrap_or_default());
            let missing =
                loss.take_if(|loss| loss.time < start + CHUNK_NANOS && !host.is_empty()).map(|loss| loss.missing);
            let mut data =
                data_chunk(host, stamps.next().unwrap_or_default(), edges.next().unwrap_or_default(), missing);
            let chunk = self.writer.data(&mut data, HostNanos(self.clocks.monotonic.read(start + CHUNK_NANOS)));
            if missing != Some(Missing::Chunk) {
                self.bytes.extend(chunk);
            }
        }
        self.sample_clock(chunks as f64 * CHUNK_NANOS, random);
        self.describe(&[Meta::Exit]);
        self.bytes
    }

    fn sample_clock(&mut self, time: f64, random: &mut Random) {
        self.describe(&[Meta::Clock(ClockSample {
            device: DEVICE,
            ticks: Ticks(self.clocks.gpu.read(time) as u64),
            before: HostNanos(self.clocks.monotonic.read(time - random.uniform(500.0..4000.0))),
            after: HostNanos(self.clocks.monotonic.read(time + random.uniform(500.0..4000.0))),
        })]);
    }
}

fn data_chunk(
    mut host: Vec<(HostNanos, HostEvent)>,
    stamps: Vec<Record>,
    edges: Vec<Edge>,
    missing: Option<Missing>,
) -> DataChunk {
    if missing == Some(Missing::HostEvents) {
        let lost = host.split_off(host.len() / 2);
        host.push((lost[lost.len() - 1].0, HostEvent::Lost(lost.len() as u64)));
    }
    let mut data = DataChunk::default();
    data.add_host_events(THREAD, host);
    if !stamps.is_empty() {
        let lost = if missing == Some(Missing::Stamps) { stamps.len() / 2 } else { 0 };
        data.add_records(STAMP_RING, lost as u64, &stamps[lost..]);
    }
    if !edges.is_empty() {
        data.add_edges(&Edges { device: DEVICE, edges });
    }
    data
}
