//! Times a launch or a span on one of the job's streams, by stamps, by polled events or by both.

use super::device::Device;
use super::device::events::Meaning;
use super::recording::Recording;
use super::stamps::Stamp;
use super::{polled, tags};
use crate::base::Base;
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

impl Occasion {
    pub fn outside_graphs(is_in_window: bool) -> Occasion {
        if is_in_window { Occasion::InWindow } else { Occasion::BetweenWindows }
    }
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
    /// None if there is no way to time the work. Nothing is put on the stream yet.
    pub fn new(base: &Base, device: &Arc<Device>, stream: usize, occasion: Occasion) -> Option<Timer> {
        if !base.may_call_driver() {
            return None;
        }
        let stamp = match occasion {
            Occasion::BetweenWindows => None,
            Occasion::InWindow => Stamp::new(device),
            Occasion::InGraph => Stamp::for_graph(base, device),
        };
        let is_polled = occasion != Occasion::InGraph
            && (stamp.is_none() || base.settings.timing.polls_beside_stamps)
            && polled::is_possible(base, device, stream);
        if stamp.is_none() && !is_polled {
            return None;
        }
        Some(Timer {
            stream,
            pid: base.pid,
            device: device.clone(),
            stamp,
            polled: is_polled.then(tags::next_timer_tag),
        })
    }

    /// A span has one tag, so it keeps only the stamps if there are both. Returns that tag.
    pub fn keep_one_tag(&mut self) -> u32 {
        if self.stamp.is_some() {
            self.polled = None;
        }
        self.stamp_tag().or(self.polled).unwrap_or_default()
    }

    /// False in a forked child, for a timer that its parent made.
    pub fn belongs_to(&self, base: &Base) -> bool {
        self.pid == base.pid
    }

    pub fn stamp_tag(&self) -> Option<u32> {
        self.stamp.as_ref().map(Stamp::tag)
    }

    pub fn polled_tag(&self) -> Option<u32> {
        self.polled
    }

    /// Says in the capture that the call is in this launch, and whether others are. It must come before `begin`.
    pub fn announce(&self, base: &Base, call: Call, shared: bool) {
        if let Some(tag) = self.stamp_tag() {
            base.record_stock(StockEvent::Stamped(Stamped { call, tag, shared }));
        }
        if let Some(tag) = self.polled {
            base.record_stock(StockEvent::Polled(Stamped { call, tag, shared }));
        }
    }

    pub fn begin(&mut self, recording: &Recording) {
        let base = &recording.base;
        if let Some(tag) = self.polled
            && !recording.poller.mark(base, &self.device, self.stream, Meaning::Begin(tag))
        {
            drop_tag(base, tag);
            self.polled = None;
        }
        if let Some(stamp) = &self.stamp
            && !stamp.begin(base, &self.device, self.stream)
        {
            drop_tag(base, stamp.tag());
            self.stamp = None;
        }
    }

    pub fn end(self, recording: &Recording) {
        let base = &recording.base;
        if let Some(stamp) = &self.stamp
            && !stamp.end(base, &self.device, self.stream)
        {
            drop_tag(base, stamp.tag());
        }
        if let Some(tag) = self.polled
            && !recording.poller.mark(base, &self.device, self.stream, Meaning::End(tag))
        {
            drop_tag(base, tag);
        }
    }

    /// The same, after the job has had its turn. It may have begun or ended a capture, reset the device, or begun to exit.
    pub fn end_later(self, recording: &Recording) {
        let is_in_graph = self.stamp.as_ref().is_some_and(Stamp::is_in_graph);
        let gpu = &self.device.gpu;
        if recording.base.may_call_driver() && !gpu.was_reset() && gpu.is_capturing(self.stream) == is_in_graph {
            self.end(recording)
        } else {
            self.abandon(&recording.base)
        }
    }

    /// The launch has failed, or we can't tell where on the stream it is.
    pub fn abandon(self, base: &Base) {
        if let Some(tag) = self.stamp_tag() {
            drop_tag(base, tag);
        }
        if let Some(tag) = self.polled {
            drop_tag(base, tag);
        }
    }
}

fn drop_tag(base: &Base, tag: u32) {
    base.record_stock(StockEvent::StampDropped(tag));
}
