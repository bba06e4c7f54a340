//! Stream capture and replay. The order in which work was captured is one that its dependencies allow, so a graph is
//! a list, and a replay queues that list on one stream.

use crate::event::Event;
use crate::set_if_wanted;
use crate::single_queue::Entry;
use crate::status::{CAPTURE_INVALIDATED, CAPTURE_UNSUPPORTED};
use crate::stream::Stream;
use std::cell::Cell;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

const MODE_GLOBAL: i32 = 0;
const MODE_RELAXED: i32 = 2;

const NOT_CAPTURING: i32 = 0;
const CAPTURING: i32 = 1;
const INVALIDATED: i32 = 2;

/// Queues its work on the stream of a replay.
type Node = Box<dyn Fn(&Stream) + Send>;

pub struct Graph {
    pub id: u64,
    nodes: Mutex<Vec<Node>>,
    /// As `cudaStreamIsCapturing` reports it.
    status: AtomicI32,
    destructors: Mutex<Vec<Destructor>>,
}

/// A "user object": a function and its argument.
pub struct Destructor(extern "C" fn(usize), usize);

#[repr(C)]
pub struct HostNode(extern "C" fn(usize), usize);

/// A capture in progress.
struct Capture {
    graph: Arc<Graph>,
    mode: i32,
    thread: libc::pthread_t,
}

static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());

thread_local! {
    static THREAD_MODE: Cell<i32> = const { Cell::new(MODE_GLOBAL) };
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() }
}

impl Capture {
    fn forbids_unsafe_calls_of_this_thread(&self) -> bool {
        if self.mode == MODE_RELAXED || THREAD_MODE.get() == MODE_RELAXED {
            return false;
        }
        self.thread == this_thread() || (self.mode == MODE_GLOBAL && THREAD_MODE.get() == MODE_GLOBAL)
    }
}

/// For a call that CUDA calls "potentially unsafe", such as a query. It invalidates every capture that forbids it.
pub fn permit_unsafe_call() -> Result<(), i32> {
    let mut outcome = Ok(());
    for capture in CAPTURES.lock().unwrap().iter() {
        if capture.forbids_unsafe_calls_of_this_thread() {
            capture.graph.invalidate();
            outcome = Err(CAPTURE_UNSUPPORTED);
        }
    }
    outcome
}

/// On a GPU this would spoil the job's capture.
pub fn check_allocation() {
    if permit_unsafe_call().is_err() {
        lacks!("memory is allocated during a stream capture, by a thread that is not in the relaxed mode");
    }
}

impl Graph {
    pub fn is_capturing(&self) -> bool {
        self.status.load(Ordering::SeqCst) != NOT_CAPTURING
    }

    /// Makes the end of its capture fail.
    pub fn invalidate(&self) {
        _ = self.status.compare_exchange(CAPTURING, INVALIDATED, Ordering::SeqCst, Ordering::SeqCst);
    }

    pub fn add(&self, node: impl Fn(&Stream) + Send + 'static) {
        self.nodes.lock().unwrap().push(Box::new(node));
    }
}

impl Drop for Destructor {
    fn drop(&mut self) {
        self.0(self.1);
    }
}

fn capture_status(graph: Option<&Graph>) -> i32 {
    graph.map_or(NOT_CAPTURING, |graph| graph.status.load(Ordering::SeqCst))
}

// A graph and its instances are counted references to one `Graph`.
export! {
    fn cudaThreadExchangeStreamCaptureMode(mode: *mut i32) { *mode = THREAD_MODE.replace(*mode) }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut i32) { *mode = THREAD_MODE.replace(*mode) }

    fn cudaStreamBeginCapture(stream: usize, mode: i32) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let graph = Arc::new(Graph { id, nodes: Mutex::default(), status: CAPTURING.into(), destructors: Mutex::default() });
        Stream::get(stream).join(&graph);
        CAPTURES.lock().unwrap().push(Capture { graph, mode, thread: this_thread() });
    }
    fn cudaStreamEndCapture(stream: usize, handle: *mut *const Graph) {
        let graph = Stream::get(stream).capture().unwrap_or_else(|| lacks!("the stream is not being captured"));
        CAPTURES.lock().unwrap().retain(|capture| capture.graph.id != graph.id);
        if graph.status.swap(NOT_CAPTURING, Ordering::SeqCst) == INVALIDATED {
            *handle = std::ptr::null();
            return CAPTURE_INVALIDATED;
        }
        *handle = Arc::into_raw(graph);
    }
    fn cudaStreamIsCapturing(stream: usize, status: *mut i32) { *status = capture_status(Stream::get(stream).capture().as_deref()) }
    fn cuStreamIsCapturing(stream: usize, status: *mut i32) { return cudaStreamIsCapturing(stream, status) }
    fn cudaStreamGetCaptureInfo_v2(
        stream: usize, status: *mut i32, id: *mut u64, handle: *mut *const Graph, _: usize, dependencies: *mut usize,
    ) {
        let graph = Stream::get(stream).capture();
        *status = capture_status(graph.as_deref());
        set_if_wanted(dependencies, 0);
        if let Some(graph) = graph {
            set_if_wanted(id, graph.id);
            set_if_wanted(handle, Arc::as_ptr(&graph));
        }
    }
    fn cudaStreamUpdateCaptureDependencies() {}
    fn cudaGraphAddEventRecordNode(_: usize, graph: &Graph, _: usize, _: usize, event: &Event) { event.record_in_replays(graph) }
    fn cudaGraphAddEventWaitNode(_: usize, graph: &Graph, _: usize, _: usize, event: &Event) { event.hold_up_replays(graph) }
    fn cudaGraphAddHostNode(_: usize, graph: &Graph, _: usize, _: usize, node: &HostNode) {
        let HostNode(function, argument) = *node;
        graph.add(move |stream| stream.push(Entry::Outside, move || function(argument)));
    }
    fn cudaUserObjectCreate(object: *mut *mut Destructor, argument: usize, function: extern "C" fn(usize)) {
        *object = Box::into_raw(Box::new(Destructor(function, argument)));
    }
    fn cudaGraphRetainUserObject(graph: &Graph, object: *mut Destructor) {
        graph.destructors.lock().unwrap().push(*Box::from_raw(object));
    }

    fn cudaGraphInstantiate(instance: *mut *const Graph, graph: *const Graph) {
        Arc::increment_strong_count(graph);
        *instance = graph;
    }
    fn cudaGraphInstantiateWithFlags(instance: *mut *const Graph, graph: *const Graph) { return cudaGraphInstantiate(instance, graph) }
    fn cudaGraphGetNodes(graph: &Graph, nodes: *mut usize, count: *mut usize) {
        if !nodes.is_null() { lacks!("handles of a graph's nodes") }
        *count = graph.nodes.lock().unwrap().len();
    }
    fn cudaGraphLaunch(instance: &Graph, stream: usize) {
        let stream = Stream::get(stream);
        instance.nodes.lock().unwrap().iter().for_each(|node| node(&stream));
    }
    fn cudaGraphDestroy(graph: *const Graph) { Arc::decrement_strong_count(graph) }
    fn cudaGraphExecDestroy(instance: *const Graph) { Arc::decrement_strong_count(instance) }
}
