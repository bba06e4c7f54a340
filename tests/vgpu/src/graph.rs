//! Stream capture and replay. The order in which work was captured is one that its dependencies allow, so a graph is
//! a list, and a replay queues that list on one stream.

use crate::stream::{Event, Stream};
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

const MODE_GLOBAL: i32 = 0;
const MODE_RELAXED: i32 = 2;

/// Queues its work on the stream of a replay.
type Node = Box<dyn Fn(&Stream) + Send>;

pub struct Graph {
    pub id: u64,
    nodes: Mutex<Vec<Node>>,
    /// While it is being captured.
    mode: Mutex<Option<i32>>,
    destructors: Mutex<Vec<Destructor>>,
}

/// A "user object": a function and its argument.
pub struct Destructor(extern "C" fn(usize), usize);

#[repr(C)]
pub struct HostNode(extern "C" fn(usize), usize);

/// Captures in progress that forbid other threads to allocate.
static GLOBAL_CAPTURES: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static THREAD_MODE: Cell<i32> = const { Cell::new(MODE_GLOBAL) };
}

/// On a GPU this would spoil the job's capture.
pub fn check_allocation() {
    if GLOBAL_CAPTURES.load(Ordering::SeqCst) > 0 && THREAD_MODE.get() != MODE_RELAXED {
        lacks!("memory is allocated during a stream capture, by a thread that is not in the relaxed mode");
    }
}

impl Graph {
    pub fn is_capturing(&self) -> bool {
        self.mode.lock().unwrap().is_some()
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

unsafe fn set_if_wanted<T>(place: *mut T, value: T) {
    if !place.is_null() {
        // SAFETY: CUDA's contract has it valid if it isn't null.
        unsafe { place.write(value) };
    }
}

// A graph and its instances are counted references to one `Graph`.
export! {
    fn cudaThreadExchangeStreamCaptureMode(mode: *mut i32) { *mode = THREAD_MODE.replace(*mode) }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut i32) { *mode = THREAD_MODE.replace(*mode) }

    fn cudaStreamBeginCapture(stream: usize, mode: i32) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let graph = Arc::new(Graph { id, nodes: Mutex::default(), mode: Mutex::new(Some(mode)), destructors: Mutex::default() });
        GLOBAL_CAPTURES.fetch_add((mode == MODE_GLOBAL).into(), Ordering::SeqCst);
        Stream::get(stream).join(&graph);
        std::mem::forget(graph);
    }
    fn cudaStreamEndCapture(stream: usize, handle: *mut *const Graph) {
        let graph = Stream::get(stream).capture().unwrap_or_else(|| lacks!("the stream is not being captured"));
        GLOBAL_CAPTURES.fetch_sub((graph.mode.lock().unwrap().take() == Some(MODE_GLOBAL)).into(), Ordering::SeqCst);
        *handle = Arc::as_ptr(&graph);
    }
    fn cudaStreamIsCapturing(stream: usize, status: *mut i32) { *status = Stream::get(stream).capture().is_some().into() }
    fn cuStreamIsCapturing(stream: usize, status: *mut i32) { return cudaStreamIsCapturing(stream, status) }
    fn cudaStreamGetCaptureInfo_v2(
        stream: usize, status: *mut i32, id: *mut u64, handle: *mut *const Graph, _: usize, dependencies: *mut usize,
    ) {
        let graph = Stream::get(stream).capture();
        *status = graph.is_some().into();
        set_if_wanted(dependencies, 0);
        if let Some(graph) = graph {
            set_if_wanted(id, graph.id);
            set_if_wanted(handle, Arc::as_ptr(&graph));
        }
    }
    fn cudaStreamUpdateCaptureDependencies() {}
    fn cudaGraphAddEventRecordNode(_: usize, graph: &Graph, _: usize, _: usize, event: &'static Event) {
        graph.add(move |stream| event.record(stream));
    }
    fn cudaGraphAddEventWaitNode(_: usize, graph: &Graph, _: usize, _: usize, event: &'static Event) {
        graph.add(move |stream| event.hold_up(stream, false));
    }
    fn cudaGraphAddHostNode(_: usize, graph: &Graph, _: usize, _: usize, node: &HostNode) {
        let HostNode(function, argument) = *node;
        graph.add(move |stream| stream.push(move || function(argument)));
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
    fn cudaGraphLaunch(instance: &Graph, stream: usize) {
        let stream = Stream::get(stream);
        instance.nodes.lock().unwrap().iter().for_each(|node| node(&stream));
    }
    fn cudaGraphDestroy(graph: *const Graph) { Arc::decrement_strong_count(graph) }
    fn cudaGraphExecDestroy(instance: *const Graph) { Arc::decrement_strong_count(instance) }
}
