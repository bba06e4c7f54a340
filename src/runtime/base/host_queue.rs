//! Host events. Each thread has a queue to the drain, so that recording an event takes no lock.

use super::call_streams::CallStreams;
use super::counter::{Counter, Scale};
use super::errand::Errand;
use super::{memory, os};
use cclscope_capture::stock::{StockEvent, Task};
use cclscope_capture::streams::GpuStream;
use cclscope_capture::{Call, HostEvent, HostNanos};
use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

const CAPACITY: usize = 1 << 15;
/// A thread wakes the drain after so many events, so that the drain may sleep long while events are rare.
const EVENTS_PER_WAKE: u32 = CAPACITY as u32 / 8;
/// A non-blocking communicator starts a thread for each launch. So after this many threads, a new thread reuses the
/// queue and the lane of an exited thread with the same name.
const THREADS_WITH_OWN_QUEUES: u32 = 64;

/// The event that tells of a new call.
pub enum CallEvent {
    Begin(Call),
    /// A task that stands for its call.
    Task(Task),
}

impl From<CallEvent> for HostEvent {
    #[inline(always)]
    fn from(event: CallEvent) -> HostEvent {
        match event {
            CallEvent::Begin(call) => HostEvent::CallBegin(call),
            CallEvent::Task(task) => HostEvent::Stock(StockEvent::Task(task)),
        }
    }
}

/// The communicator of the new call that the event tells of, if it does.
fn comm_of_new_call(event: &HostEvent) -> Option<u32> {
    match event {
        HostEvent::CallBegin(call)
        | HostEvent::Stock(StockEvent::Task(Task { call, stands_for_call: true, replay: None, .. })) => Some(call.comm),
        _ => None,
    }
}

pub enum Queued {
    Event(HostEvent),
    /// A call and its stream are one entry, so that no loss can part them.
    CallOn(CallEvent, GpuStream),
}

struct Entry {
    /// The counter's reading.
    count: i64,
    event: Queued,
}

/// A thread's end of its queue.
struct Producer {
    thread_name: String,
    entries: rtrb::Producer<Entry>,
    pushed: u32,
    /// The events that were dropped and are yet to be reported.
    lost: Arc<AtomicU64>,
}

/// The drain's end of a thread's queue.
pub struct Consumer {
    pub thread: u32,
    pub thread_name: String,
    streams: CallStreams,
    entries: rtrb::Consumer<Entry>,
    lost: Arc<AtomicU64>,
}

fn queue(thread: u32, thread_name: String, capacity: usize) -> (Producer, Consumer) {
    let (producer, consumer) = rtrb::RingBuffer::new(capacity);
    let lost = Arc::<AtomicU64>::default();
    (
        Producer { thread_name: thread_name.clone(), entries: producer, pushed: 0, lost: lost.clone() },
        Consumer { thread, thread_name, streams: CallStreams::default(), entries: consumer, lost },
    )
}

/// The queues of a process's exited threads.
struct Spares {
    pid: u32,
    queues_made: AtomicU32,
    producers: Mutex<Vec<Producer>>,
}

impl Spares {
    fn take(&self, thread_name: &str) -> Option<Producer> {
        let mut producers = os::lock(&self.producers);
        let index = producers.iter().position(|producer| producer.thread_name == thread_name)?;
        Some(producers.remove(index))
    }

    fn put(&self, producer: Producer) {
        // In a forked child these are the parent's spares, whose lock may be held for good.
        if self.queues_made.load(Ordering::Relaxed) <= THREADS_WITH_OWN_QUEUES || self.pid != std::process::id() {
            return;
        }
        let mut producers = os::lock(&self.producers);
        // Threads that each have another name must not pile queues up.
        if producers.len() >= THREADS_WITH_OWN_QUEUES as usize {
            producers.remove(0);
        }
        producers.push(producer);
    }
}

struct Lease {
    producer: Producer,
    /// Where it goes when the thread exits. After a fork, these are the parent's.
    spares: Arc<Spares>,
}

/// Leaves the queue to a later thread when it is dropped.
struct ThreadQueue(Option<Lease>);

impl Drop for ThreadQueue {
    fn drop(&mut self) {
        if let Some(lease) = self.0.take() {
            lease.spares.put(lease.producer);
        }
    }
}

thread_local! {
    static QUEUE: RefCell<ThreadQueue> = const { RefCell::new(ThreadQueue(None)) };
}

pub struct Queues {
    pub counter: Counter,
    spares: Arc<Spares>,
    new_queues: Sender<Consumer>,
}

impl Queues {
    pub fn new(new_queues: Sender<Consumer>) -> Queues {
        let spares = Spares { pid: std::process::id(), queues_made: 0.into(), producers: Mutex::default() };
        Queues { counter: Counter::new(), spares: Arc::new(spares), new_queues }
    }

    #[inline(always)]
    pub fn push(&self, event: Queued, drain: &Errand) {
        let count = self.counter.read();
        // SAFETY: the cell is this thread's, and lasts until its destructor has run, after which `try_with` fails.
        let queue = QUEUE.try_with(|queue| unsafe { &*std::ptr::from_ref(queue) }).ok();
        match queue.map(RefCell::try_borrow_mut) {
            Some(Ok(mut queue)) => match &mut queue.0 {
                Some(lease) if Arc::ptr_eq(&lease.spares, &self.spares) => lease.producer.push(count, event, drain),
                stale => {
                    let lease = stale.insert(Lease { producer: self.register(CAPACITY), spares: self.spares.clone() });
                    // Making the queue took long, and is no part of what the event measures.
                    lease.producer.push(self.counter.read(), event, drain);
                }
            },
            // The thread's queue is gone by the time that static destructors run.
            _ => self.register(1).push(count, event, drain),
        }
    }

    #[cold]
    fn register(&self, capacity: usize) -> Producer {
        let thread_name = os::thread_name();
        if let Some(spare) = self.spares.take(&thread_name) {
            return spare;
        }
        self.spares.queues_made.fetch_add(1, Ordering::Relaxed);
        // The recording stops if there is no room, and the reserve is too small to give each thread a whole queue.
        let capacity = if memory::has_room(capacity * size_of::<Entry>()) { capacity } else { 1 };
        let (producer, consumer) = queue(os::thread_id(), thread_name, capacity);
        // Sending fails only when the recording has stopped.
        let _ = self.new_queues.send(consumer);
        producer
    }
}

impl Producer {
    /// A full queue drops the event, and notes the loss where it happened.
    #[inline(always)]
    fn push(&mut self, count: i64, event: Queued, drain: &Errand) {
        self.pushed = self.pushed.wrapping_add(1);
        if self.pushed.is_multiple_of(EVENTS_PER_WAKE) {
            drain.wake();
        }
        if self.lost.load(Ordering::Relaxed) > 0 {
            if self.entries.slots() < 2 {
                self.lost.fetch_add(1, Ordering::Release);
                return;
            }
            let _ = self
                .entries
                .push(Entry { count, event: Queued::Event(HostEvent::Lost(self.lost.swap(0, Ordering::Relaxed))) });
        }
        if self.entries.push(Entry { count, event }).is_err() {
            self.lost.fetch_add(1, Ordering::Release);
        }
    }
}

/// Adds the event to `into`, after one about its stream if that is due.
fn unpack(time: HostNanos, queued: Queued, streams: &mut CallStreams, into: &mut Vec<(HostNanos, HostEvent)>) {
    let (event, stream) = match queued {
        Queued::Event(event) => (event, None),
        Queued::CallOn(event, stream) => (event.into(), Some(stream)),
    };
    if let Some(comm) = comm_of_new_call(&event)
        && let Some(calls_on) = streams.before_call(time, comm, stream)
    {
        into.push((time, calls_on.into()));
    }
    into.push((time, event));
}

impl Consumer {
    /// Moves the queued events to `into`. Returns false if the thread has exited, so that no more will come.
    pub fn drain(&mut self, scale: &mut Scale, into: &mut Vec<(HostNanos, HostEvent)>) -> bool {
        let has_exited = self.entries.is_abandoned();
        std::sync::atomic::fence(Ordering::Acquire);
        // A thread that goes on recording reports its own losses in their place. This is for one that has stopped.
        let is_idle = has_exited || self.entries.is_empty();
        let lost = if is_idle { self.lost.swap(0, Ordering::Acquire) } else { 0 };
        let ready = self.entries.slots();
        if ready > 0
            && let Ok(entries) = self.entries.read_chunk(ready)
        {
            scale.update();
            for entry in entries {
                unpack(scale.time(entry.count), entry.event, &mut self.streams, into);
            }
        }
        if lost > 0 {
            into.push((os::now(), HostEvent::Lost(lost)));
        }
        !has_exited
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use HostEvent::{Lost, Mark};

    fn push_marks(producer: &mut Producer, names: std::ops::Range<u32>) {
        for name in names {
            producer.push(0, Queued::Event(Mark { name }), &Errand::default());
        }
    }

    fn drained(consumer: &mut Consumer) -> Vec<HostEvent> {
        let mut events = Vec::new();
        consumer.drain(&mut Scale::new(Counter::new()), &mut events);
        events.into_iter().map(|(_, event)| event).collect()
    }

    #[test]
    fn a_loss_is_reported_once_and_where_it_happened() {
        let (mut producer, mut consumer) = queue(1, String::new(), 2);
        push_marks(&mut producer, 0..5);
        assert_eq!(drained(&mut consumer), [Mark { name: 0 }, Mark { name: 1 }]);
        push_marks(&mut producer, 5..7);
        assert_eq!(drained(&mut consumer), [Lost(3), Mark { name: 5 }]);
        assert_eq!(drained(&mut consumer), [Lost(1)]);
        assert_eq!(drained(&mut consumer), []);
    }

    #[test]
    fn a_thread_that_has_exited_gives_its_events_and_its_losses_in_one_pass() {
        let (mut producer, mut consumer) = queue(1, String::new(), 1);
        push_marks(&mut producer, 0..3);
        drop(producer);
        assert_eq!(drained(&mut consumer), [Mark { name: 0 }, Lost(2)]);
    }

    #[test]
    fn queues_are_reused_only_after_many_threads_and_only_by_name() {
        let spares = Spares { pid: std::process::id(), queues_made: 1.into(), producers: Mutex::default() };
        spares.put(queue(1, "early".to_owned(), 1).0);
        spares.queues_made.store(THREADS_WITH_OWN_QUEUES + 1, Ordering::Relaxed);
        spares.put(queue(2, "late".to_owned(), 1).0);
        assert_eq!(["early", "late", "late"].map(|name| spares.take(name).is_some()), [false, true, false]);
    }
}
