//! Streams and events. A launch returns before its kernel runs, as NCCL needs: it posts proxy work afterwards.

use crate::graph::Graph;
use crate::{device, memory, ptx};
use std::collections::BTreeMap;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

type Job = Box<dyn FnOnce() + Send>;

/// Set when a stream has come as far as the place where it was made.
pub type Marker = Arc<OnceLock<Instant>>;

pub struct Stream {
    jobs: Sender<Job>,
    device: i32,
    blocking: bool,
    graph: Mutex<Weak<Graph>>,
}

/// Streams that `cudaDeviceSynchronize` and the default stream wait for, by handle.
static STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());
/// Handles up to here name the current device's default stream.
const LAST_SPECIAL_HANDLE: usize = 2;

impl Stream {
    fn start(blocking: bool) -> Arc<Stream> {
        let (jobs, queue) = channel::<Job>();
        std::thread::spawn(move || queue.into_iter().for_each(|job| job()));
        Arc::new(Stream { jobs, device: device::CURRENT.get(), blocking, graph: Mutex::default() })
    }

    pub fn create(flags: u32) -> usize {
        let stream = Stream::start(flags & 1 == 0);
        let handle = Arc::as_ptr(&stream) as usize;
        STREAMS.lock().unwrap().insert(handle, stream);
        handle
    }

    pub fn destroy(handle: usize) {
        STREAMS.lock().unwrap().remove(&handle);
    }

    pub fn get(handle: usize) -> Arc<Stream> {
        let mut streams = STREAMS.lock().unwrap();
        if handle > LAST_SPECIAL_HANDLE {
            return streams.get(&handle).cloned().unwrap_or_else(|| lacks!("{handle:#x} is not a stream"));
        }
        streams.entry(device::CURRENT.get() as usize).or_insert_with(|| Stream::start(true)).clone()
    }

    /// Waits for the current device's streams: all of them, or those that the default stream waits for.
    pub fn synchronize_device(non_blocking_too: bool) {
        let wanted =
            |stream: &&Arc<Stream>| stream.device == device::CURRENT.get() && (stream.blocking || non_blocking_too);
        let markers: Vec<Marker> =
            STREAMS.lock().unwrap().values().filter(wanted).map(|stream| stream.mark()).collect();
        for marker in markers {
            marker.wait();
        }
    }

    /// The graph that its work goes into, while that is being captured.
    pub fn capture(&self) -> Option<Arc<Graph>> {
        self.graph.lock().unwrap().upgrade().filter(|graph| graph.is_capturing())
    }

    pub fn join(&self, graph: &Arc<Graph>) {
        *self.graph.lock().unwrap() = Arc::downgrade(graph);
    }

    pub fn push(&self, job: impl FnOnce() + Clone + Send + 'static) {
        match self.capture() {
            Some(graph) => graph.add(move |stream| stream.queue(Box::new(job.clone()))),
            None => self.queue(Box::new(job)),
        }
    }

    fn queue(&self, job: Job) {
        self.jobs.send(job).unwrap_or_else(|_| lacks!("a stream's thread has died"));
    }

    pub fn mark(&self) -> Marker {
        if self.capture().is_some() {
            lacks!("a stream is waited for while it is being captured");
        }
        let marker = Marker::default();
        let reached = marker.clone();
        self.push(move || _ = reached.set(Instant::now()));
        marker
    }

    pub fn launch(&self, launch: ptx::Launch) {
        let (launch, device) = (Arc::new(launch), self.device);
        self.push(move || launch.run(device));
    }

    pub unsafe fn copy(&self, to: usize, from: usize, size: usize) {
        // SAFETY, all three: the caller's buffers hold `size` bytes, and outlive the copy as CUDA requires.
        if memory::find(from).is_none() {
            // CUDA has read a pageable source by the time it returns.
            let staged = unsafe { std::slice::from_raw_parts(from as *const u8, size) }.to_vec();
            return self.push(move || unsafe { std::ptr::copy(staged.as_ptr(), to as *mut u8, size) });
        }
        self.push(move || unsafe { std::ptr::copy(from as *const u8, to as *mut u8, size) });
        if memory::find(to).is_none() {
            self.mark().wait();
        }
    }

    pub unsafe fn fill(&self, to: usize, byte: u8, size: usize) {
        // SAFETY: the caller's buffer holds `size` bytes.
        self.push(move || unsafe { std::ptr::write_bytes(to as *mut u8, byte, size) });
    }
}

#[derive(Default)]
pub struct Event {
    /// Of the latest record outside a capture.
    marker: Mutex<Option<Marker>>,
    /// The capture that the latest record was in.
    graph: Mutex<Weak<Graph>>,
}

impl Event {
    pub fn marker(&self) -> Option<Marker> {
        self.marker.lock().unwrap().clone()
    }

    pub fn record(&self, stream: &Stream) {
        let graph = stream.capture();
        *self.graph.lock().unwrap() = graph.as_ref().map(Arc::downgrade).unwrap_or_default();
        if graph.is_none() {
            *self.marker.lock().unwrap() = Some(stream.mark());
        }
    }

    /// An `external` wait in a graph is for whatever was recorded by the time of each replay.
    pub fn hold_up(&'static self, stream: &Stream, external: bool) {
        let recorded_in = self.graph.lock().unwrap().upgrade().filter(|graph| graph.is_capturing());
        match (stream.capture().filter(|_| external), recorded_in) {
            (Some(graph), _) => graph.add(move |stream| self.hold_up(stream, false)),
            (_, Some(graph)) => stream.join(&graph),
            _ => self.marker().into_iter().for_each(|marker| stream.push(move || _ = marker.wait())),
        }
    }
}
