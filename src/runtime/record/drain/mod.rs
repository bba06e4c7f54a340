//! The drain thread: empties the rings and the host's queues into chunks. It never touches a file or a driver.

mod glimpses;
mod outbox;
mod sightings;

use super::comms::Comms;
use super::source::{Source, SourceChange};
use super::writer::Writer;
use crate::base::counter::Scale;
use crate::base::errand::Ticket;
use crate::base::host_queue::Consumer;
use crate::base::{Base, memory, os};
use cclscope_capture::polled::Edges;
use cclscope_capture::{ChunkWriter, DataChunk, HostEvent, HostNanos, Meta, Record};
use glimpses::Glimpses;
use outbox::{CHUNK_BYTES, Outbox};
use sightings::{Sighting, Sightings};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

/// For rings that a kernel may fill at any moment, and for any ring that is being written.
const BUSY_PERIOD: Duration = Duration::from_millis(4);
/// Otherwise only the host's queues fill, and a thread wakes the drain before its queue is full.
const CALM_PERIOD: Duration = Duration::from_millis(25);
/// After a pass in which the rings gave so much, the next one follows at once.
const FLOOD_BYTES: usize = CHUNK_BYTES / 4;

/// What the other threads send to the drain.
pub struct Inbox {
    pub metadata: Receiver<Meta>,
    pub queues: Receiver<Consumer>,
    pub sources: Receiver<SourceChange>,
    pub edges: Receiver<Edges>,
}

struct DrainedSource {
    source: Source,
    /// It gets one more pass.
    is_retired: bool,
    /// When the last pass over its rings began.
    last_pass: Option<HostNanos>,
}

/// Requests for a flush that the writer has yet to answer.
struct PendingFlush {
    ticket: Ticket,
    answer: Receiver<()>,
}

pub struct Drain<'a> {
    base: &'a Base,
    comms: &'a Comms,
    inbox: Inbox,
    outbox: Outbox,
    sources: Vec<DrainedSource>,
    queues: Vec<Consumer>,
    scale: Scale,
    sightings: Sightings,
    glimpses: Glimpses,
    /// What the rings have given in this pass.
    from_rings: DataChunk,
    /// By device.
    polled: Vec<Edges>,
    pending_flush: Option<PendingFlush>,
    // These two only save allocations.
    records: Vec<Record>,
    events: Vec<(HostNanos, HostEvent)>,
}

impl<'a> Drain<'a> {
    pub fn new(base: &'a Base, comms: &'a Comms, inbox: Inbox, writer: Writer, chunks: ChunkWriter) -> Drain<'a> {
        Drain {
            base,
            comms,
            inbox,
            outbox: Outbox::new(writer, chunks),
            sources: Vec::new(),
            queues: Vec::new(),
            scale: Scale::new(base.queues.counter),
            sightings: Sightings::default(),
            glimpses: Glimpses::default(),
            from_rings: DataChunk::default(),
            polled: Vec::new(),
            pending_flush: None,
            records: Vec::new(),
            events: Vec::new(),
        }
    }

    pub fn run(mut self) {
        let base = self.base;
        base.flush.take_on();
        loop {
            if memory::has_run_out() {
                base.stop("the process has run out of memory".to_owned());
            }
            // What was asked for before the rings are read is answered after them.
            let asked = if self.pending_flush.is_some() { None } else { base.flush.waiting() };
            let has_stopped = !base.is_recording();
            let pause = self.pass(asked.is_some());
            self.outbox.flush(base, has_stopped || asked.is_some());
            if has_stopped {
                let _ = self.outbox.after_writing().recv();
                return base.flush.give_up();
            }
            if let Some(ticket) = asked {
                self.pending_flush = Some(PendingFlush { ticket, answer: self.outbox.after_writing() });
            }
            self.rest(pause);
        }
    }

    /// Moves all that has been recorded to the outbox. Returns how long to rest afterwards.
    fn pass(&mut self, is_flushing: bool) -> Duration {
        self.read_inbox();
        self.drain_rings();
        self.outbox.meta.extend(self.sightings.samples(is_flushing).map(Meta::Clock));
        // A work is planned before its kernel runs. With the queues read after the rings and stored before them, a
        // reader knows every work by the time that it meets its tag.
        self.read_inbox();
        self.drain_queues();
        self.outbox.meta.extend(self.glimpses.samples(is_flushing).map(Meta::Clock));
        self.outbox.meta.extend(self.base.control.update());
        let pause = self.pause();
        self.outbox.data.append(&mut self.from_rings);
        for edges in self.polled.drain(..).filter(|edges| !edges.edges.is_empty()) {
            self.outbox.data.add_edges(&edges);
        }
        pause
    }

    fn pause(&self) -> Duration {
        match self.from_rings.size() {
            FLOOD_BYTES.. => Duration::ZERO,
            0 if self.sources.iter().all(|drained| drained.source.has_only_stamps) => CALM_PERIOD,
            _ => BUSY_PERIOD,
        }
    }

    fn read_inbox(&mut self) {
        for change in self.inbox.sources.try_iter() {
            match change {
                SourceChange::Add(source) => {
                    self.sources.push(DrainedSource { source, is_retired: false, last_pass: None });
                }
                SourceChange::Retire(comm) => {
                    for drained in &mut self.sources {
                        drained.is_retired |= drained.source.belongs_to(comm);
                    }
                    self.outbox.closed_comms.push(comm);
                }
            }
        }
        for mut more in self.inbox.edges.try_iter() {
            match self.polled.iter_mut().find(|edges| edges.device == more.device) {
                Some(edges) => edges.edges.append(&mut more.edges),
                None => self.polled.push(more),
            }
        }
        // The metadata is read after the sources and the edges, so that it has all that was said before them.
        self.outbox.meta.extend(self.inbox.metadata.try_iter());
        for queue in self.inbox.queues.try_iter() {
            self.outbox.meta.push(Meta::Thread { id: queue.thread, name: queue.thread_name.clone() });
            self.queues.push(queue);
        }
    }

    fn drain_rings(&mut self) {
        for drained in &mut self.sources {
            let last_pass = drained.last_pass.replace(os::now());
            drained.source.drain(&mut self.records, self.base.control.is_on(), |run| {
                if run.lost == 0
                    && run.is_prompt
                    && let Some(sighting) = last_pass.and_then(|last_pass| Sighting::new(last_pass, run.records))
                {
                    self.sightings.add(run.device, sighting);
                }
                self.from_rings.add_records(run.ring, run.lost, run.records);
            });
        }
        for drained in self.sources.extract_if(.., |drained| drained.is_retired) {
            drained.source.release();
        }
    }

    fn drain_queues(&mut self) {
        self.queues.retain_mut(|queue| {
            let is_alive = queue.drain(&mut self.scale, &mut self.events);
            for (time, event) in &self.events {
                self.glimpses.add(self.comms, *time, event);
            }
            self.outbox.data.add_host_events(queue.thread, self.events.drain(..));
            is_alive
        });
    }

    /// Sleeps, but answers a request for a flush as soon as the writer has.
    fn rest(&mut self, pause: Duration) {
        let Some(pending) = &self.pending_flush else { return std::thread::park_timeout(pause) };
        if pending.answer.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
            self.base.flush.answer(pending.ticket);
            self.pending_flush = None;
        }
    }
}
