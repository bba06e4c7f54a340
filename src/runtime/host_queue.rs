//! Host events. Each thread has a queue to the drain, so that recording one takes no lock.

use crate::drain::Command;
use crate::os;
use crate::runtime::Runtime;
use cclscope_capture::stock::StockEvent;
use cclscope_capture::{DataChunk, HostEvent, HostNanos, Meta};
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const CAPACITY: usize = 1 << 15;

type Stamped = (HostNanos, HostEvent);

struct Producer {
    /// After a fork, that of the parent.
    runtime: *const Runtime,
    events: rtrb::Producer<Stamped>,
    lost: Arc<AtomicU64>,
}

pub struct Consumer {
    thread: u32,
    events: rtrb::Consumer<Stamped>,
    lost: Arc<AtomicU64>,
}

thread_local! {
    static QUEUE: RefCell<Option<Producer>> = const { RefCell::new(None) };
}

fn register(runtime: &Runtime, capacity: usize) -> Producer {
    let (producer, events) = rtrb::RingBuffer::new(capacity);
    let (thread, lost) = (os::thread_id(), Arc::<AtomicU64>::default());
    runtime.describe(Meta::Thread { id: thread, name: os::thread_name() });
    runtime.command(Command::Watch(Consumer { thread, events, lost: lost.clone() }));
    Producer { runtime, events: producer, lost }
}

impl Producer {
    /// A full queue drops the event, and notes that where it happened.
    fn push(&mut self, event: HostEvent) {
        let time = os::now();
        if self.lost.load(Ordering::Relaxed) > 0 {
            if self.events.slots() < 2 {
                self.lost.fetch_add(1, Ordering::Release);
                return;
            }
            let _ = self.events.push((time, HostEvent::Lost(self.lost.swap(0, Ordering::Relaxed))));
        }
        if self.events.push((time, event)).is_err() {
            self.lost.fetch_add(1, Ordering::Release);
        }
    }
}

pub fn record(runtime: &Runtime, event: HostEvent) {
    let mut event = Some(event);
    let _ = QUEUE.try_with(|queue| {
        let Ok(mut queue) = queue.try_borrow_mut() else { return };
        queue.take_if(|producer| !std::ptr::eq(producer.runtime, runtime));
        let producer = queue.get_or_insert_with(|| register(runtime, CAPACITY));
        event.take().into_iter().for_each(|event| producer.push(event));
    });
    // The thread's queue is gone by the time that static destructors run.
    if let Some(event) = event {
        register(runtime, 1).push(event);
    }
}

#[inline]
pub fn record_stock(runtime: &Runtime, event: StockEvent) {
    record(runtime, HostEvent::Stock(event));
}

impl Consumer {
    /// Returns false when the thread has ended.
    pub fn drain(&mut self, into: &mut DataChunk, look: impl FnMut(&Stamped)) -> bool {
        let ended = self.events.is_abandoned();
        std::sync::atomic::fence(Ordering::Acquire);
        // A thread that goes on recording reports its own losses in their place. This is for one that has stopped.
        let idle = ended || self.events.is_empty();
        let lost = if idle { self.lost.swap(0, Ordering::Acquire) } else { 0 };
        let ready = self.events.slots();
        let events = self.events.read_chunk(ready).into_iter().flatten().inspect(look);
        into.add_host_events(self.thread, events.chain((lost > 0).then(|| (os::now(), HostEvent::Lost(lost)))));
        !ended
    }
}
