//! Streams. A launch returns before its kernel runs, as NCCL needs: it posts proxy work afterwards.

use crate::graph::Graph;
use crate::single_queue::{Entry, Ticket};
use crate::status::{CAPTURE_UNSUPPORTED, NOT_READY};
use crate::{device, log, memory, ptx};
use std::collections::BTreeMap;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

type Job = Box<dyn FnOnce() + Send>;

/// Set when a stream has come as far as the place where it was made.
#[derive(Clone, Default)]
pub struct Marker(Arc<OnceLock<Instant>>);

impl Marker {
    pub fn set(&self) {
        self.0.get_or_init(Instant::now);
    }

    pub fn wait(&self) {
        self.0.wait();
    }

    pub fn time(&self) -> Option<Instant> {
        self.0.get().copied()
    }
}

pub struct Stream {
    pub device: i32,
    blocking: bool,
    priority: i32,
    /// It starts with the first job, since PyTorch makes dozens of streams that it never uses.
    worker: Mutex<Option<Worker>>,
    graph: Mutex<Weak<Graph>>,
}

/// The thread that does a stream's work.
struct Worker {
    jobs: Sender<Job>,
    /// Set when the newest job has finished.
    idle: Marker,
}

impl Worker {
    fn start() -> Worker {
        let (jobs, queue) = channel::<Job>();
        std::thread::spawn(move || {
            for job in queue {
                job();
            }
        });
        Worker { jobs, idle: Marker::default() }
    }
}

/// Streams that `cudaDeviceSynchronize` and the default stream wait for, by handle.
static STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());
/// Handles up to here name the current device's default stream.
const LAST_SPECIAL_HANDLE: usize = 2;
const FLAG_NON_BLOCKING: u32 = 1;

impl Stream {
    fn new(flags: u32, priority: i32) -> Arc<Stream> {
        let device = device::CURRENT.get();
        device::activate(device);
        let blocking = flags & FLAG_NON_BLOCKING == 0;
        Arc::new(Stream { device, blocking, priority, worker: Mutex::default(), graph: Mutex::default() })
    }

    pub fn get(handle: usize) -> Arc<Stream> {
        let mut streams = STREAMS.lock().unwrap();
        if handle > LAST_SPECIAL_HANDLE {
            return streams.get(&handle).cloned().unwrap_or_else(|| lacks!("{handle:#x} is not a stream"));
        }
        streams.entry(device::CURRENT.get() as usize).or_insert_with(|| Stream::new(0, 0)).clone()
    }

    /// Waits for the current device's streams: all of them, or those that the default stream waits for.
    pub fn synchronize_device(non_blocking_too: bool) {
        let mut markers = Vec::new();
        for stream in STREAMS.lock().unwrap().values() {
            if stream.device == device::CURRENT.get() && (stream.blocking || non_blocking_too) {
                markers.extend(stream.unfinished());
            }
        }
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

    /// Queues a job, or adds it to the graph that is being captured.
    pub fn push(&self, entry: Entry, job: impl FnOnce() + Clone + Send + 'static) {
        match self.capture() {
            Some(graph) => graph.add(move |stream| _ = stream.queue(entry, Box::new(job.clone()))),
            None => _ = self.queue(entry, Box::new(job)),
        }
    }

    /// Returns the marker that is set when the job has finished.
    pub fn queue(&self, entry: Entry, job: Job) -> Marker {
        // The ticket is taken under this lock, so that the stream and the single queue agree on the order.
        let mut worker = self.worker.lock().unwrap();
        let worker = worker.get_or_insert_with(Worker::start);
        let ticket = Ticket::take(self.device, entry);
        worker.idle = Marker::default();
        let finished = worker.idle.clone();
        let in_turn = move || {
            ticket.wait_for_turn();
            job();
            finished.set();
        };
        worker.jobs.send(Box::new(in_turn)).unwrap_or_else(|_| lacks!("a stream's thread has died"));
        worker.idle.clone()
    }

    /// The marker of the newest job, unless the stream is idle.
    fn unfinished(&self) -> Option<Marker> {
        if self.capture().is_some() {
            lacks!("a stream is waited for while it is being captured");
        }
        let idle = self.worker.lock().unwrap().as_ref()?.idle.clone();
        idle.time().is_none().then_some(idle)
    }

    fn synchronize(&self) {
        if let Some(marker) = self.unfinished() {
            marker.wait();
        }
    }

    pub fn launch(&self, name: &str, launch: ptx::Launch) {
        let device = self.device;
        self.run_kernel(name, move || launch.run(device));
    }

    pub fn run_kernel(&self, name: &str, kernel: impl Fn() + Send + Sync + 'static) {
        let device = self.device;
        let name = name.to_owned();
        let kernel = Arc::new(kernel);
        self.push(Entry::Blocking, move || {
            log::write(device, "begin", &name);
            kernel();
            log::write(device, "end", &name);
        });
    }

    pub unsafe fn copy(&self, to: usize, from: usize, size: usize) {
        // SAFETY, all three: the caller's buffers hold `size` bytes, and outlive the copy as CUDA requires.
        if memory::find(from).is_none() {
            // CUDA has read a pageable source by the time it returns.
            let staged = unsafe { std::slice::from_raw_parts(from as *const u8, size) }.to_vec();
            return self.push(Entry::Outside, move || unsafe { std::ptr::copy(staged.as_ptr(), to as *mut u8, size) });
        }
        self.push(Entry::Outside, move || unsafe { std::ptr::copy(from as *const u8, to as *mut u8, size) });
        if memory::find(to).is_none() {
            self.synchronize();
        }
    }

    pub unsafe fn fill(&self, to: usize, byte: u8, size: usize) {
        // SAFETY: the caller's buffer holds `size` bytes.
        self.push(Entry::Outside, move || unsafe { std::ptr::write_bytes(to as *mut u8, byte, size) });
    }
}

export! {
    fn cuStreamCreate(handle: *mut usize, flags: u32) { return cuStreamCreateWithPriority(handle, flags, 0) }
    // A priority is kept, and changes nothing.
    fn cuStreamCreateWithPriority(handle: *mut usize, flags: u32, priority: i32) {
        let stream = Stream::new(flags, priority);
        *handle = Arc::as_ptr(&stream) as usize;
        STREAMS.lock().unwrap().insert(*handle, stream);
    }
    fn cuStreamDestroy_v2(stream: usize) { STREAMS.lock().unwrap().remove(&stream); }
    fn cuStreamGetCtx(stream: usize, context: *mut usize) { *context = Stream::get(stream).device as usize + 1 }
    fn cuStreamSynchronize(stream: usize) { Stream::get(stream).synchronize() }
    fn cuStreamQuery(stream: usize) {
        let stream = Stream::get(stream);
        if let Some(graph) = stream.capture() {
            graph.invalidate();
            return CAPTURE_UNSUPPORTED;
        }
        if let Err(status) = crate::graph::permit_unsafe_call() { return status }
        if stream.unfinished().is_some() { return NOT_READY }
    }
    fn cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) {
        crate::set_if_wanted(least, 0);
        crate::set_if_wanted(greatest, -1);
    }

    fn cudaStreamCreate(handle: *mut usize) { return cuStreamCreate(handle, 0) }
    fn cudaStreamCreateWithFlags(handle: *mut usize, flags: u32) { return cuStreamCreate(handle, flags) }
    fn cudaStreamCreateWithPriority(handle: *mut usize, flags: u32, priority: i32) {
        return cuStreamCreateWithPriority(handle, flags, priority);
    }
    fn cudaStreamDestroy(stream: usize) { return cuStreamDestroy_v2(stream) }
    fn cudaStreamSynchronize(stream: usize) { return cuStreamSynchronize(stream) }
    fn cudaStreamQuery(stream: usize) { return cuStreamQuery(stream) }
    fn cudaStreamGetId(stream: usize, id: *mut u64) { *id = stream as u64 }
    fn cudaStreamGetPriority(stream: usize, priority: *mut i32) { *priority = Stream::get(stream).priority }
    fn cudaDeviceGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) { return cuCtxGetStreamPriorityRange(least, greatest) }
    fn cudaLaunchHostFunc(stream: usize, function: extern "C" fn(usize), argument: usize) {
        Stream::get(stream).push(Entry::Outside, move || function(argument));
    }
}
