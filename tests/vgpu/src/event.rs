//! Events, for the runtime API and the driver API.

use crate::graph::{self, Graph};
use crate::single_queue::Entry;
use crate::status::{CAPTURED_EVENT, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY, SUCCESS};
use crate::stream::{Marker, Stream};
use crate::{device, log};
use std::sync::{Arc, Mutex, Weak};

const FLAG_DISABLE_TIMING: u32 = 2;
const FLAG_RECORD_EXTERNAL: u32 = 1;

/// A clone is the same event, so a graph can keep one that the program has destroyed.
#[derive(Clone)]
pub struct Event {
    device: i32,
    timing: bool,
    records: Arc<Mutex<Records>>,
}

#[derive(Clone, Default)]
struct Records {
    /// Of the latest record outside a capture.
    marker: Option<Marker>,
    /// The capture that the latest record was in, if it was in one.
    captured_in: Option<Weak<Graph>>,
}

impl Records {
    fn open_capture(&self) -> Option<Arc<Graph>> {
        self.captured_in.as_ref()?.upgrade().filter(|graph| graph.is_capturing())
    }
}

impl Event {
    fn records(&self) -> Records {
        self.records.lock().unwrap().clone()
    }

    pub fn record(&self, stream: &Stream) {
        let mut records = self.records.lock().unwrap();
        records.captured_in = stream.capture().as_ref().map(Arc::downgrade);
        if records.captured_in.is_none() {
            let device = self.device;
            let entry = if self.timing { Entry::Blocking } else { Entry::Passing };
            let kind = if self.timing { "timing" } else { "plain" };
            records.marker = Some(stream.queue(entry, Box::new(move || log::write(device, "event", kind))));
        }
    }

    /// Makes the graph record this event in each replay.
    pub fn record_in_replays(&self, graph: &Graph) {
        let event = self.clone();
        graph.add(move |stream| event.record(stream));
    }

    /// Makes each replay of the graph wait for whatever was recorded by then.
    pub fn hold_up_replays(&self, graph: &Graph) {
        let event = self.clone();
        graph.add(move |stream| event.hold_up(stream));
    }

    fn hold_up(&self, stream: &Stream) {
        let records = self.records();
        if let Some(graph) = records.open_capture() {
            stream.join(&graph);
        } else if let Some(marker) = records.marker {
            stream.push(Entry::Outside, move || marker.wait());
        }
    }

    /// What the host may ask about or wait for. Asking at the wrong moment fails, and invalidates the capture.
    fn marker_for_host(&self) -> Result<Option<Marker>, i32> {
        let records = self.records();
        if let Some(graph) = records.open_capture() {
            graph.invalidate();
        }
        if records.captured_in.is_some() {
            return Err(CAPTURED_EVENT);
        }
        graph::permit_unsafe_call()?;
        Ok(records.marker)
    }
}

export! {
    fn cuEventCreate(event: *mut *mut Event, flags: u32) {
        let device = device::CURRENT.get();
        if device < 0 { return INVALID_CONTEXT }
        let timing = flags & FLAG_DISABLE_TIMING == 0;
        *event = Box::into_raw(Box::new(Event { device, timing, records: Arc::default() }));
    }
    fn cuEventDestroy_v2(event: *mut Event) { drop(Box::from_raw(event)) }
    fn cuEventRecord(event: &Event, stream: usize) { return cuEventRecordWithFlags(event, stream, 0) }
    fn cuEventRecordWithFlags(event: &Event, stream: usize, flags: u32) {
        let stream = Stream::get(stream);
        if stream.device != event.device { return INVALID_HANDLE }
        match stream.capture() {
            Some(graph) if flags & FLAG_RECORD_EXTERNAL != 0 => event.record_in_replays(&graph),
            _ => event.record(&stream),
        }
    }
    fn cuEventQuery(event: &Event) {
        return match event.marker_for_host() {
            Ok(Some(marker)) if marker.time().is_none() => NOT_READY,
            Ok(_) => SUCCESS,
            Err(status) => status,
        };
    }
    fn cuEventSynchronize(event: &Event) {
        match event.marker_for_host() {
            Ok(Some(marker)) => marker.wait(),
            Ok(None) => {}
            Err(status) => return status,
        }
    }
    fn cuEventElapsedTime(milliseconds: *mut f32, start: &Event, end: &Event) {
        if !start.timing || !end.timing { return INVALID_HANDLE }
        let (Some(start), Some(end)) = (start.records().marker, end.records().marker) else { return INVALID_HANDLE };
        let (Some(start), Some(end)) = (start.time(), end.time()) else { return NOT_READY };
        *milliseconds = (end - start).as_secs_f32() * 1000.0;
    }
    fn cuStreamWaitEvent(stream: usize, event: &Event, external: u32) {
        let stream = Stream::get(stream);
        match stream.capture() {
            Some(graph) if external != 0 => event.hold_up_replays(&graph),
            _ => event.hold_up(&stream),
        }
    }

    fn cudaEventCreate(event: *mut *mut Event) { return cuEventCreate(event, 0) }
    fn cudaEventCreateWithFlags(event: *mut *mut Event, flags: u32) { return cuEventCreate(event, flags) }
    fn cudaEventDestroy(event: *mut Event) { return cuEventDestroy_v2(event) }
    fn cudaEventRecord(event: &Event, stream: usize) { return cuEventRecord(event, stream) }
    fn cudaEventRecordWithFlags(event: &Event, stream: usize, flags: u32) { return cuEventRecordWithFlags(event, stream, flags) }
    fn cudaEventQuery(event: &Event) { return cuEventQuery(event) }
    fn cudaEventSynchronize(event: &Event) { return cuEventSynchronize(event) }
    fn cudaEventElapsedTime(milliseconds: *mut f32, start: &Event, end: &Event) { return cuEventElapsedTime(milliseconds, start, end) }
    fn cudaStreamWaitEvent(stream: usize, event: &Event, external: u32) { return cuStreamWaitEvent(stream, event, external) }
}
