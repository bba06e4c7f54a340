//! The drain thread: empties the rings and the host's queues into chunks. It never touches a file or a driver.

use crate::comm::Comm;
use crate::counter::{Mark, Scale};
use crate::device::Device;
use crate::ring::{Region, Ring};
use crate::runtime::Runtime;
use crate::sightings::{Glimpses, Sightings};
use crate::writer::Writer;
use crate::{Result, host_queue, names, os};
use cclscope_capture::{ChunkWriter, DataChunk, HostEvent, HostNanos, Meta, Owner, Record, Rings, abi};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

const PERIOD: Duration = Duration::from_millis(4);
/// An event is with the writer within this and `PERIOD`.
const FLUSH_NANOS: i64 = 20_000_000;
const CHUNK_BYTES: usize = 256 << 10;
/// An idle process says that it is alive, so that a hang has a length: often at first, then this seldom.
const LONGEST_SILENCE_NANOS: i64 = 5_000_000_000;

pub enum Command {
    Describe(Meta),
    Watch(host_queue::Consumer),
    Add(Source),
    /// No kernel of the communicator with this handle runs any more.
    Retire(u32),
    /// Answers when all that has been recorded is in the file.
    Flush(Sender<()>),
}

/// The rings in one region.
pub struct Source {
    device: Arc<Device>,
    region: Region,
    unused: std::vec::IntoIter<Region>,
    /// With their ids, and for a channel's ring the channel.
    rings: Vec<(u32, Option<u32>, Ring)>,
    comm: Option<Arc<Comm>>,
    /// The channels and tags of the works that were seen to end in the last pass.
    ended: Vec<(u32, u32)>,
    retired: bool,
    /// When the last pass over the rings began.
    last_pass: Option<HostNanos>,
}

impl Source {
    /// With the memory for rings of these sizes.
    pub fn new(device: Arc<Device>, sizes: &[usize], comm: Option<Arc<Comm>>) -> Result<Source> {
        let (region, pieces) = device.allocate(sizes)?;
        Ok(Source {
            device,
            region,
            unused: pieces.into_iter(),
            rings: Vec::new(),
            comm,
            ended: Vec::new(),
            retired: false,
            last_pass: None,
        })
    }

    /// Makes the next `count` of them, and returns their writing ends.
    pub fn add_rings(&mut self, runtime: &Runtime, owner: Owner, count: usize) -> Vec<abi::cclscope_ring> {
        let first = runtime.claim_ring_ids(count as u32);
        runtime.describe(Meta::Rings(Rings { first, count: count as u32, device: self.device.meta.id, owner }));
        let add = |(piece, index)| {
            let (ring, writer) = Ring::new(piece);
            self.rings.push((first + index, matches!(owner, Owner::Channels { .. }).then_some(index), ring));
            writer
        };
        self.unused.by_ref().take(count).zip(0..).map(add).collect()
    }

    fn drain(&mut self, run: &mut Vec<Record>, into: &mut DataChunk, sightings: &mut Sightings) {
        let not_before = self.last_pass.replace(os::now());
        // A work's last detail may arrive just after its end, so its room is given back a pass later.
        let drained = std::mem::take(&mut self.ended);
        for (id, channel, ring) in &mut self.rings {
            ring.drain(run, |lost, records| {
                if let (0, Some(not_before), Some(first), Some(last)) =
                    (lost, not_before, records.first(), records.last())
                {
                    sightings.add(&self.device, (not_before, first.time), (os::now(), last.time));
                }
                into.add_records(*id, lost, records);
                if let Some(channel) = *channel {
                    let ends = records.iter().filter(|record| record.code == abi::CCLSCOPE_CODE_WORK_END);
                    self.ended.extend(ends.map(|record| (channel, record.payload)));
                }
            });
        }
        if let Some(comm) = self.comm.as_ref().filter(|_| !drained.is_empty()) {
            let mut room = os::lock(&comm.room);
            drained.into_iter().for_each(|(channel, tag)| room.release(channel, tag));
        }
    }
}

pub struct Drain {
    commands: Receiver<Command>,
    writer: Writer,
    chunks: ChunkWriter,
    sources: Vec<Source>,
    threads: Vec<host_queue::Consumer>,
    meta: Vec<Meta>,
    names_written: usize,
    data: DataChunk,
    waiting: Vec<Sender<()>>,
    /// The communicators that the writer is yet to be told the end of.
    closed: Vec<u32>,
    last_chunk: HostNanos,
    last_event: HostNanos,
}

impl Drain {
    pub fn new(commands: Receiver<Command>, writer: Writer, chunks: ChunkWriter) -> Drain {
        Drain {
            commands,
            writer,
            chunks,
            sources: Vec::new(),
            threads: Vec::new(),
            meta: Vec::new(),
            names_written: 0,
            data: DataChunk::default(),
            waiting: Vec::new(),
            closed: Vec::new(),
            last_chunk: os::now(),
            last_event: os::now(),
        }
    }

    pub fn run(mut self, runtime: &Runtime, first_mark: Mark) {
        let mut scale = Scale::new(first_mark);
        let (mut run, mut from_rings) = (Vec::new(), DataChunk::default());
        let (mut sightings, mut glimpses) = (Sightings::default(), Glimpses::default());
        loop {
            // What was asked for before the rings are read is answered after them.
            self.obey();
            let (waiting, stopped) = (std::mem::take(&mut self.waiting), !runtime.is_recording());
            self.sources.retain_mut(|source| {
                source.drain(&mut run, &mut from_rings, &mut sightings);
                if source.retired {
                    source.device.release(source.region);
                }
                !source.retired
            });
            self.meta.extend(sightings.samples(!waiting.is_empty()).map(Meta::Clock));
            // A work is planned before its kernel runs. With the queues read after the rings and stored before
            // them, a reader knows every work by the time that it meets its tag.
            self.obey();
            let mut look = |(time, event): &(HostNanos, HostEvent)| glimpses.add(runtime, *time, event);
            self.threads.retain_mut(|thread| thread.drain(runtime, &mut scale, &mut self.data, &mut look));
            self.meta.extend(glimpses.samples(!waiting.is_empty()).map(Meta::Clock));
            self.meta.extend(runtime.control.update(&runtime.settings.timetable));
            let busy = from_rings.size() >= CHUNK_BYTES / 4;
            self.data.append(&mut from_rings);
            self.flush(runtime, stopped || !waiting.is_empty());
            waiting.into_iter().for_each(|done| self.writer.then(done));
            if stopped {
                return;
            }
            if !busy {
                std::thread::sleep(PERIOD);
            }
        }
    }

    fn obey(&mut self) {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Describe(meta) => self.meta.push(meta),
                Command::Watch(thread) => self.threads.push(thread),
                Command::Add(source) => self.sources.push(source),
                Command::Retire(handle) => {
                    let is_its =
                        |source: &&mut Source| source.comm.as_ref().is_some_and(|comm| comm.meta.handle == handle);
                    self.sources.iter_mut().filter(is_its).for_each(|source| source.retired = true);
                    self.closed.push(handle);
                }
                Command::Flush(done) => self.waiting.push(done),
            }
        }
    }

    fn flush(&mut self, runtime: &Runtime, at_once: bool) {
        let now = os::now();
        let age = now.0 - self.last_chunk.0;
        if self.data.size() > 0 {
            self.last_event = now;
        }
        let patience = ((now.0 - self.last_event.0) / 4).clamp(FLUSH_NANOS, LONGEST_SILENCE_NANOS);
        let data_is_due = at_once || age >= patience || self.data.size() >= CHUNK_BYTES;
        if data_is_due || !self.meta.is_empty() {
            let new_names = names::all().take_while(|name| name.number > self.names_written).collect::<Vec<_>>();
            self.names_written += new_names.len();
            self.meta.extend(new_names.iter().map(|name| Meta::Name { key: name.key, text: name.text.clone() }));
            self.writer.describe(&self.chunks, std::mem::take(&mut self.meta));
        }
        if data_is_due {
            self.last_chunk = now;
            if !self.writer.append(self.chunks.data(&mut self.data, now), at_once) {
                runtime.warn(
                    "stall",
                    "the capture's file system doesn't keep up: dropping events, and counting them".to_owned(),
                );
            }
            self.closed.drain(..).for_each(|comm| self.writer.retire(comm));
        }
    }
}
