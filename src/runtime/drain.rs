//! The drain thread: empties the rings and the host's queues into chunks. It never touches a file or a driver.

use crate::comm::Comm;
use crate::counter::{Mark, Scale};
use crate::device::Device;
use crate::errand::Ticket;
use crate::ring::{Region, Ring};
use crate::runtime::Runtime;
use crate::sightings::{Glimpses, Sightings};
use crate::writer::Writer;
use crate::{Result, host_queue, memory, names, os};
use cclscope_capture::polled::Edges;
use cclscope_capture::{ChunkWriter, DataChunk, HostEvent, HostNanos, Meta, Owner, Record, Rings, abi};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

/// For rings that a kernel may fill at any moment, and for any ring that is being written.
const BUSY_PERIOD: Duration = Duration::from_millis(4);
/// Otherwise only the host's queues fill, and a thread wakes the drain before its queue is full.
const CALM_PERIOD: Duration = Duration::from_millis(25);
/// An event is with the writer after about so long.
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
    Polled(Edges),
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
    /// Stamps come no faster than the host launches them, or than graphs run.
    has_only_stamps: bool,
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
            has_only_stamps: true,
            last_pass: None,
        })
    }

    /// Makes the next `count` of them, and returns their writing ends.
    pub fn add_rings(&mut self, runtime: &Runtime, owner: Owner, count: usize) -> Vec<abi::cclscope_ring> {
        self.has_only_stamps &= owner == Owner::Stamps;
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
    polled: Vec<Edges>,
    /// The requests for a flush that the writer has yet to answer.
    flushing: Option<(Ticket, Receiver<()>)>,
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
            polled: Vec::new(),
            flushing: None,
            closed: Vec::new(),
            last_chunk: os::now(),
            last_event: os::now(),
        }
    }

    pub fn run(mut self, runtime: &Runtime, first_mark: Mark) {
        let mut scale = Scale::new(first_mark);
        let (mut run, mut from_rings) = (Vec::new(), DataChunk::default());
        let (mut sightings, mut glimpses) = (Sightings::default(), Glimpses::default());
        runtime.flush.take_on();
        loop {
            if memory::has_run_out() {
                runtime.stop("the process has run out of memory".to_owned());
            }
            // What was asked for before the rings are read is answered after them.
            let asked = if self.flushing.is_some() { None } else { runtime.flush.waiting() };
            let stopped = !runtime.is_recording();
            self.obey();
            self.sources.retain_mut(|source| {
                source.drain(&mut run, &mut from_rings, &mut sightings);
                if source.retired {
                    source.device.release(source.region);
                }
                !source.retired
            });
            self.meta.extend(sightings.samples(asked.is_some()).map(Meta::Clock));
            // A work is planned before its kernel runs. With the queues read after the rings and stored before
            // them, a reader knows every work by the time that it meets its tag.
            self.obey();
            let mut look = |(time, event): &(HostNanos, HostEvent)| glimpses.add(runtime, *time, event);
            self.threads.retain_mut(|thread| thread.drain(runtime, &mut scale, &mut self.data, &mut look));
            self.meta.extend(glimpses.samples(asked.is_some()).map(Meta::Clock));
            self.meta.extend(runtime.control.update(&runtime.settings.timetable));
            let busy = from_rings.size() >= CHUNK_BYTES / 4;
            let is_calm = from_rings.size() == 0 && self.sources.iter().all(|source| source.has_only_stamps);
            self.data.append(&mut from_rings);
            for edges in self.polled.drain(..).filter(|edges| !edges.edges.is_empty()) {
                self.data.add_edges(&edges);
            }
            self.flush(runtime, stopped || asked.is_some());
            if stopped {
                let _ = self.after_writing().recv();
                return runtime.flush.give_up();
            }
            if let Some(ticket) = asked {
                self.flushing = Some((ticket, self.after_writing()));
            }
            let period = if is_calm { CALM_PERIOD } else { BUSY_PERIOD };
            self.rest(runtime, if busy { Duration::ZERO } else { period });
        }
    }

    /// Gets its answer when all that the writer has been given is in the file, or the writer has failed.
    fn after_writing(&self) -> Receiver<()> {
        let (done, answer) = channel();
        self.writer.then(done);
        answer
    }

    /// Sleeps, but answers a request for a flush as soon as the writer has.
    fn rest(&mut self, runtime: &Runtime, period: Duration) {
        match &self.flushing {
            Some((_, answer)) if answer.recv_timeout(period) == Err(RecvTimeoutError::Timeout) => {}
            Some((ticket, _)) => {
                runtime.flush.answer(*ticket);
                self.flushing = None;
            }
            None => std::thread::park_timeout(period),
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
                Command::Polled(mut more) => match self.polled.iter_mut().find(|edges| edges.device == more.device) {
                    Some(edges) => edges.edges.append(&mut more.edges),
                    None => self.polled.push(more),
                },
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
