//! A model of `CUDA_DEVICE_MAX_CONNECTIONS=1`, under which all streams of a device share one hardware queue.
//!
//! It follows public reports (pytorch#143890, TransformerEngine#1353), and no measurement of ours. Entries are issued
//! in the order in which the host queued them. An entry that can't be issued until its stream's earlier work has
//! finished holds up every later entry, on any stream. Kernels that were issued overlap.

use crate::stream::Marker;
use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

static ENABLED: LazyLock<bool> =
    LazyLock::new(|| std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").is_ok_and(|count| count.trim() == "1"));

/// For each device, the marker that is set when its newest blocking entry has been issued.
static NEWEST: Mutex<BTreeMap<i32, Marker>> = Mutex::new(BTreeMap::new());

/// How a piece of a stream's work takes part in the queue.
#[derive(Clone, Copy, PartialEq)]
pub enum Entry {
    /// A kernel, or an event with the timing flag. It waits at the head of the queue for its stream's earlier work.
    Blocking,
    /// An event without the timing flag. Earlier entries can hold it up, but it holds up nothing.
    Passing,
    /// A copy, a host function or a wait for an event. Only the order of its own stream applies.
    Outside,
}

/// A place in the queue.
#[derive(Default)]
pub struct Ticket {
    previous: Option<Marker>,
    issued: Option<Marker>,
}

impl Ticket {
    pub fn take(device: i32, entry: Entry) -> Ticket {
        if !*ENABLED || entry == Entry::Outside {
            return Ticket::default();
        }
        let mut newest = NEWEST.lock().unwrap();
        if entry == Entry::Passing {
            return Ticket { previous: newest.get(&device).cloned(), issued: None };
        }
        let issued = Marker::default();
        Ticket { previous: newest.insert(device, issued.clone()), issued: Some(issued) }
    }

    /// The stream's thread calls this when the stream's earlier work has finished.
    pub fn wait_for_turn(self) {
        if let Some(previous) = self.previous {
            previous.wait();
        }
        if let Some(issued) = self.issued {
            issued.set();
        }
    }
}
