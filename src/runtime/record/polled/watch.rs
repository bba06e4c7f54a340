//! What the poller's thread knows of one device.

use super::backlog::Backlog;
use crate::Result;
use crate::base::{Base, os};
use crate::record::device::Device;
use crate::record::device::events::{Marker, Meaning};
use crate::record::gpu::HipGuard;
use cclscope_capture::polled::{Edge, EdgeKind, Edges};
use cclscope_capture::{Backend, HostNanos, Meta};
use std::sync::Arc;
use std::sync::mpsc::Sender;

pub struct DeviceWatch {
    device: Arc<Device>,
    backlogs: Vec<Backlog>,
    settled: Vec<Settled>,
}

/// A marker that the poller is done with.
struct Settled {
    marker: Marker,
    /// None if it was abandoned.
    reached_by: Option<HostNanos>,
}

impl Settled {
    fn abandoned(marker: Marker) -> Settled {
        Settled { marker, reached_by: None }
    }

    fn edge(&self, tag: u32, kind: EdgeKind) -> Edge {
        let not_before = self.marker.not_before;
        match self.reached_by {
            Some(not_after) => Edge { tag, kind, not_before, not_after },
            None => Edge { tag, kind: EdgeKind::Abandoned, not_before, not_after: not_before },
        }
    }
}

impl DeviceWatch {
    pub fn new(device: Arc<Device>) -> DeviceWatch {
        DeviceWatch { device, backlogs: Vec::new(), settled: Vec::new() }
    }

    /// Queries the pending events, and then abandons those on `doomed` streams. Returns whether any was pending.
    pub fn look(&mut self, base: &Base, hip: &HipGuard, doomed: &[usize]) -> bool {
        self.take_fresh();
        if self.backlogs.is_empty() {
            return false;
        }
        let device = self.device.clone();
        if !device.is_in_use() || device.events.has_failed() {
            self.abandon(|_| true);
        } else if let Err(cause) = device.gpu.with_queries(&mut || self.query(hip)) {
            device.events.fail();
            let ordinal = device.meta.ordinal;
            base.warn(
                "polling",
                format!("operations on GPU {ordinal} have no more times outside the windows: {cause}"),
            );
            self.abandon(|_| true);
        }
        self.abandon(|backlog| doomed.contains(&backlog.stream));
        self.backlogs.retain(|backlog| !backlog.pending.is_empty());
        true
    }

    fn take_fresh(&mut self) {
        self.device.events.take_fresh(|marker| {
            match self.backlogs.iter_mut().find(|backlog| backlog.is_for(&marker)) {
                Some(backlog) => backlog.pending.push_back(marker),
                None => self.backlogs.push(Backlog::new(marker)),
            }
        });
    }

    fn query(&mut self, hip: &HipGuard) -> Result<()> {
        let turn = match self.device.meta.backend {
            Backend::Hip => match hip.hold() {
                None => return Ok(()),
                turn => turn,
            },
            _ => None,
        };
        for backlog in &mut self.backlogs {
            match turn.as_ref().map_or(Ok(true), |turn| turn.may_query(backlog.stream)) {
                Ok(true) => {
                    let asked = os::now();
                    let count = backlog.count_reached(|event| self.device.gpu.is_reached(event))?;
                    let reached_by = Some(os::now());
                    self.settled
                        .extend(backlog.take_reached(count, asked).map(|marker| Settled { marker, reached_by }));
                }
                Ok(false) => {}
                Err(_) => self.settled.extend(backlog.pending.drain(..).map(Settled::abandoned)),
            }
        }
        Ok(())
    }

    fn abandon(&mut self, is_chosen: impl Fn(&Backlog) -> bool) {
        for backlog in self.backlogs.iter_mut().filter(|backlog| is_chosen(backlog)) {
            self.settled.extend(backlog.pending.drain(..).map(Settled::abandoned));
        }
    }

    /// Hands the settled markers to the drain, and their events back to the job's threads.
    pub fn report(&mut self, base: &Base, to_drain: &Sender<Edges>) {
        if self.settled.is_empty() {
            return;
        }
        let mut edges = Vec::with_capacity(self.settled.len());
        for settled in &self.settled {
            match settled.marker.meaning {
                Meaning::Begin(tag) => edges.push(settled.edge(tag, EdgeKind::Begin)),
                Meaning::End(tag) => edges.push(settled.edge(tag, EdgeKind::End)),
                Meaning::Step(marked) => {
                    if let Some(not_after) = settled.reached_by {
                        base.describe(Meta::StepOnStream { marked, not_before: settled.marker.not_before, not_after });
                    }
                }
            }
        }
        // Sending fails only when the recording has stopped.
        let _ = to_drain.send(Edges { device: self.device.meta.id, edges });
        self.device.events.give_back(self.settled.drain(..).map(|settled| settled.marker.event));
    }
}
