//! Times a launch or a span on one of the job's streams, by stamps, by polled events or by both.

use crate::device::Device;
use crate::host_queue;
use crate::polled::{self, Meaning};
use crate::runtime::Runtime;
use crate::stamps::{self, Stamp};
use cclscope_capture::Call;
use cclscope_capture::stock::{Stamped, StockEvent};
use std::sync::Arc;

/// When the work is given to its stream, which decides how it can be timed.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    BetweenWindows,
    InWindow,
    /// An event in a graph can't be queried.
    InGraph,
}

pub struct Timer {
    pub stream: usize,
    pid: u32,
    device: Arc<Device>,
    stamp: Option<Stamp>,
    /// The tag of its polled events.
    polled: Option<u32>,
}

impl Timer {
    /// None if there is no way to time it. Nothing is put on the stream yet.
    pub fn new(runtime: &Runtime, device: &Arc<Device>, stream: usize, occasion: Occasion) -> Option<Timer> {
        if !runtime.may_call_driver() {
            return None;
        }
        let stamp = match occasion {
            Occasion::BetweenWindows => None,
            _ => Stamp::new(runtime, device, occasion == Occasion::InGraph),
        };
        let is_polled = occasion != Occasion::InGraph
            && (stamp.is_none() || runtime.settings.timing.polls_beside_stamps)
            && polled::is_possible(runtime, device, stream);
        let polled = is_polled.then(stamps::next_tag);
        (stamp.is_some() || is_polled).then(|| Timer {
            stream,
            pid: runtime.pid,
            device: device.clone(),
            stamp,
            polled,
        })
    }

    /// For a span, which has one tag: the stamps alone, if there are both.
    pub fn with_one_tag(mut self) -> (Timer, u32) {
        self.polled = self.polled.filter(|_| self.stamp.is_none());
        let tag = self.stamp_tag().or(self.polled).unwrap_or_default();
        (self, tag)
    }

    /// False in a forked child, for one that its parent made.
    pub fn belongs_to(&self, runtime: &Runtime) -> bool {
        self.pid == runtime.pid
    }

    pub fn stamp_tag(&self) -> Option<u32> {
        self.stamp.as_ref().map(Stamp::tag)
    }

    pub fn polled_tag(&self) -> Option<u32> {
        self.polled
    }

    /// Says in the capture that the call is in this launch. It must come before `begin`.
    pub fn announce(&self, runtime: &Runtime, call: Call, shared: bool) {
        if let Some(tag) = self.stamp_tag() {
            host_queue::record_stock(runtime, StockEvent::Stamped(Stamped { call, tag, shared }));
        }
        if let Some(tag) = self.polled {
            host_queue::record_stock(runtime, StockEvent::Polled(Stamped { call, tag, shared }));
        }
    }

    pub fn begin(&mut self, runtime: &Runtime) {
        if let Some(tag) =
            self.polled.take_if(|tag| !polled::mark(runtime, &self.device, self.stream, Meaning::Begin(*tag)))
        {
            drop_tag(runtime, tag);
        }
        if let Some(stamp) = self.stamp.take_if(|stamp| !stamp.begin(runtime, &self.device, self.stream)) {
            drop_tag(runtime, stamp.tag());
        }
    }

    pub fn end(self, runtime: &Runtime) {
        if let Some(stamp) = self.stamp.filter(|stamp| !stamp.end(runtime, &self.device, self.stream)) {
            drop_tag(runtime, stamp.tag());
        }
        if let Some(tag) =
            self.polled.filter(|&tag| !polled::mark(runtime, &self.device, self.stream, Meaning::End(tag)))
        {
            drop_tag(runtime, tag);
        }
    }

    /// The same, after the job has had its turn. It may have begun or ended a capture, reset the device, or begun to exit.
    pub fn end_later(self, runtime: &Runtime) {
        let is_in_graph = self.stamp.as_ref().is_some_and(Stamp::is_in_graph);
        let gpu = &self.device.gpu;
        if runtime.may_call_driver() && !gpu.was_reset() && gpu.is_capturing(self.stream) == is_in_graph {
            self.end(runtime)
        } else {
            self.abandon(runtime)
        }
    }

    /// The launch has failed, or we can't tell where on the stream it is.
    pub fn abandon(self, runtime: &Runtime) {
        for tag in self.stamp_tag().into_iter().chain(self.polled) {
            drop_tag(runtime, tag);
        }
    }
}

fn drop_tag(runtime: &Runtime, tag: u32) {
    host_queue::record_stock(runtime, StockEvent::StampDropped(tag));
}
