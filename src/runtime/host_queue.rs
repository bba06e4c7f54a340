//! Host events. Each thread has a queue to the drain, so that recording one takes no lock.

use crate::counter::Scale;
use crate::drain::Command;
use crate::runtime::{self, Runtime};
use crate::{memory, os};
use cclscope_capture::stock::StockEvent;
use cclscope_capture::{DataChunk, HostEvent, HostNanos, Meta};
use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

const CAPACITY: usize = 1 << 15;
/// A thread wakes the drain after so many events, so that the drain may sleep long while they are rare.
const EVENTS_PER_WAKE: u32 = CAPACITY as u32 / 8;

/// With the counter's reading.
type Stamped = (i64, HostEvent);

struct Producer {
    /// Its address. After a fork, that of the parent's.
    runtime: usize,
    thread_name: String,
    events: rtrb::Producer<Stamped>,
    pushed: u32,
    lost: Arc<AtomicU64>,
}

/// A non-blocking communicator starts a thread for each launch. So beyond so many, a thread takes over the queue and
/// the lane of one of its name that has ended.
const THREADS_WITH_OWN_QUEUES: u32 = 64;

#[derive(Default)]
pub struct Queues {
    made: AtomicU32,
    spare: Mutex<Vec<Producer>>,
}

/// Leaves the queue to a later thread.
struct Own(Option<Producer>);

impl Drop for Own {
    fn drop(&mut self) {
        let Some(producer) = self.0.take() else { return };
        runtime::if_started(|runtime| {
            let queues = &runtime.queues;
            if producer.is_for(runtime) && queues.made.load(Ordering::Relaxed) > THREADS_WITH_OWN_QUEUES {
                let mut spare = os::lock(&queues.spare);
                // Threads that each have another name must not pile queues up.
                if spare.len() >= THREADS_WITH_OWN_QUEUES as usize {
                    spare.remove(0);
                }
                spare.push(producer);
            }
            Ok(())
        });
    }
}

pub struct Consumer {
    thread: u32,
    events: rtrb::Consumer<Stamped>,
    lost: Arc<AtomicU64>,
}

thread_local! {
    static QUEUE: RefCell<Own> = const { RefCell::new(Own(None)) };
}

#[cold]
fn register(runtime: &Runtime, capacity: usize) -> Producer {
    let (thread, thread_name, lost) = (os::thread_id(), os::thread_name(), Arc::<AtomicU64>::default());
    let mut spare = os::lock(&runtime.queues.spare);
    if let Some(index) = spare.iter().position(|producer| producer.thread_name == thread_name) {
        return spare.remove(index);
    }
    drop(spare);
    runtime.queues.made.fetch_add(1, Ordering::Relaxed);
    // The recording stops if there is no room, and the reserve is too small to give each thread a whole queue.
    let capacity = if memory::has_room(capacity * size_of::<Stamped>()) { capacity } else { 1 };
    let (producer, events) = rtrb::RingBuffer::new(capacity);
    runtime.describe(Meta::Thread { id: thread, name: thread_name.clone() });
    runtime.command(Command::Watch(Consumer { thread, events, lost: lost.clone() }));
    Producer { runtime: std::ptr::from_ref(runtime) as usize, thread_name, events: producer, pushed: 0, lost }
}

impl Producer {
    fn is_for(&self, runtime: &Runtime) -> bool {
        self.runtime == std::ptr::from_ref(runtime) as usize
    }

    /// A full queue drops the event, and notes that where it happened.
    #[inline(always)]
    fn push(&mut self, runtime: &Runtime, count: i64, event: HostEvent) {
        self.pushed = self.pushed.wrapping_add(1);
        if self.pushed.is_multiple_of(EVENTS_PER_WAKE) {
            runtime.flush.wake();
        }
        if self.lost.load(Ordering::Relaxed) > 0 {
            if self.events.slots() < 2 {
                self.lost.fetch_add(1, Ordering::Release);
                return;
            }
            let _ = self.events.push((count, HostEvent::Lost(self.lost.swap(0, Ordering::Relaxed))));
        }
        if self.events.push((count, event)).is_err() {
            self.lost.fetch_add(1, Ordering::Release);
        }
    }
}

#[inline(always)]
pub fn record(runtime: &Runtime, event: HostEvent) {
    let count = runtime.counter.read();
    // SAFETY: the cell is this thread's, and lasts until its destructor has run, after which `try_with` fails.
    let queue = QUEUE.try_with(|queue| unsafe { &*std::ptr::from_ref(queue) }).ok();
    match queue.map(RefCell::try_borrow_mut) {
        Some(Ok(mut queue)) => match &mut queue.0 {
            Some(producer) if producer.is_for(runtime) => producer.push(runtime, count, event),
            stale => stale.insert(register(runtime, CAPACITY)).push(runtime, runtime.counter.read(), event),
        },
        // The thread's queue is gone by the time that static destructors run.
        _ => register(runtime, 1).push(runtime, count, event),
    }
}

#[inline(always)]
pub fn record_stock(runtime: &Runtime, event: StockEvent) {
    record(runtime, HostEvent::Stock(event));
}

impl Consumer {
    /// Returns false when the thread has ended.
    pub fn drain(
        &mut self,
        runtime: &Runtime,
        scale: &mut Scale,
        into: &mut DataChunk,
        look: impl FnMut(&(HostNanos, HostEvent)),
    ) -> bool {
        let ended = self.events.is_abandoned();
        std::sync::atomic::fence(Ordering::Acquire);
        // A thread that goes on recording reports its own losses in their place. This is for one that has stopped.
        let idle = ended || self.events.is_empty();
        let lost = if idle { self.lost.swap(0, Ordering::Acquire) } else { 0 };
        let ready = self.events.slots();
        if ready > 0 {
            scale.update(runtime.counter.mark());
        }
        let events = self.events.read_chunk(ready).into_iter().flatten();
        let events = events.map(|(count, event)| (scale.time(count), event)).inspect(look);
        into.add_host_events(self.thread, events.chain((lost > 0).then(|| (os::now(), HostEvent::Lost(lost)))));
        !ended
    }
}
