//! The writer thread: the only one that touches the file system, which may stall for minutes.

mod descriptor;
mod segments;

use crate::control::Orders;
use crate::runtime::Runtime;
use crate::{identity, os};
use cclscope_capture::control::RUN_VARIABLE;
use cclscope_capture::{ChunkWriter, Meta, Owner, Process, Rings};
use descriptor::Table;
use segments::{Segments, Stream};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};

/// With this much waiting for the file system, chunks are dropped. The next one's header counts their events.
const MOST_QUEUED_BYTES: usize = 64 << 20;

enum Job {
    /// A chunk that later segments need too, with the communicator that it is about.
    Definitions(Option<u32>, Vec<u8>),
    /// That communicator is gone.
    Retire(u32),
    Chunk(Vec<u8>),
    Answer(Sender<()>),
}

/// The drain's end.
pub struct Writer {
    jobs: Sender<Job>,
    queued_bytes: Arc<AtomicUsize>,
}

/// The thread's end.
pub struct Files {
    jobs: Receiver<Job>,
    queued_bytes: Arc<AtomicUsize>,
    stream: Stream,
}

/// What the writing thread has to say. It has no stderr, so another thread says it.
enum Message {
    Warning(String),
    Failure(String),
}

pub fn new(process: &Process, stream: u64, chunks: &ChunkWriter) -> (Writer, Files) {
    let (sender, jobs) = channel();
    let queued_bytes = Arc::<AtomicUsize>::default();
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let word = |text: &str| text.chars().take(64).map(plain).collect::<String>();
    let run = identity::variable(RUN_VARIABLE).map_or(String::new(), |run| format!(".{}", word(&run)));
    let stem = format!("{}.{}.{stream:016x}{run}", word(&process.host), process.pid);
    let stream = Stream { stem, chunks: chunks.clone(), started: process.started };
    let files = Files { jobs, queued_bytes: queued_bytes.clone(), stream };
    (Writer { jobs: sender, queued_bytes }, files)
}

fn comm_of(meta: &Meta) -> Option<u32> {
    match meta {
        Meta::Comm(comm) => Some(comm.handle),
        Meta::Rings(Rings { owner: Owner::Channels { comm } | Owner::Groups { comm, .. }, .. })
        | Meta::Role { comm, .. } => Some(*comm),
        Meta::GraphWork(work) => Some(work.call.comm),
        Meta::Captured(captured) => Some(captured.call.comm),
        _ => None,
    }
}

impl Writer {
    pub fn retire(&self, comm: u32) {
        let _ = self.jobs.send(Job::Retire(comm));
    }

    pub fn describe(&self, chunks: &ChunkWriter, meta: Vec<Meta>) {
        let (samples, definitions): (Vec<_>, Vec<_>) = meta
            .into_iter()
            .partition(|meta| matches!(meta, Meta::Clock(_) | Meta::Step { .. } | Meta::StepOnStream { .. }));
        for same in definitions.chunk_by(|a, b| comm_of(a) == comm_of(b)) {
            // Twice, so that damage to one chunk can't make the others meaningless.
            let _ = self.jobs.send(Job::Definitions(comm_of(&same[0]), chunks.meta(same).repeat(2)));
        }
        if !samples.is_empty() {
            self.append(chunks.meta(&samples), false);
        }
    }

    /// Returns false if the chunk was dropped.
    pub fn append(&self, chunk: Vec<u8>, even_if_full: bool) -> bool {
        let has_room = even_if_full || self.queued_bytes.load(Ordering::Relaxed) < MOST_QUEUED_BYTES;
        if has_room {
            self.queued_bytes.fetch_add(chunk.len(), Ordering::Relaxed);
            let _ = self.jobs.send(Job::Chunk(chunk));
        }
        has_room
    }

    /// Answers when all that was queued before is written.
    pub fn then(&self, done: Sender<()>) {
        let _ = self.jobs.send(Job::Answer(done));
    }
}

impl Files {
    /// Starts the thread that writes, and stays to print its messages on the job's stderr.
    pub fn run(self, runtime: &'static Runtime) {
        let (messages, inbox) = channel();
        if let Err(error) = os::spawn("cclscope-write", move || self.write_apart(runtime, &messages)) {
            return runtime.stop(format!("can't start a thread: {error}"));
        }
        // SAFETY: the name is a C string.
        unsafe { libc::prctl(libc::PR_SET_NAME, c"cclscope-warn".as_ptr()) };
        for (message, printed) in inbox {
            match message {
                Message::Warning(text) => os::tell_user(&text),
                Message::Failure(cause) => runtime.stop(cause),
            }
            let _ = printed.send(());
        }
    }

    fn write_apart(self, runtime: &Runtime, messages: &Sender<(Message, Sender<()>)>) {
        // It waits for each message to be printed, since the job exits as soon as its last chunk has an answer.
        let say = |message| {
            let (printed, answer) = channel();
            let _ = messages.send((message, printed));
            let _ = answer.recv();
        };
        let warn = |text| say(Message::Warning(text));
        let mut segments = Segments::new(self.stream, &runtime.settings, Table::leave_the_jobs(), &warn);
        let mut unanswered = None;
        let serve = || serve(runtime, &self.jobs, &self.queued_bytes, &mut segments, &mut unanswered);
        let cause = match catch_unwind(AssertUnwindSafe(serve)) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => format!("can't write to {}: {error}", runtime.settings.folder.display()),
            Err(_) => "internal error in the writer".to_owned(),
        };
        say(Message::Failure(cause));
    }
}

/// `unanswered` outlives a failure, so that whoever waits for that answer does so until the failure is printed.
fn serve(
    runtime: &Runtime,
    jobs: &Receiver<Job>,
    queued_bytes: &AtomicUsize,
    segments: &mut Segments,
    unanswered: &mut Option<Sender<()>>,
) -> io::Result<()> {
    let mut orders = Orders::new();
    loop {
        match jobs.recv_timeout(orders.poll(runtime)) {
            Ok(Job::Definitions(comm, chunk)) => segments.define(comm, &chunk)?,
            Ok(Job::Retire(comm)) => segments.retire(comm),
            Ok(Job::Chunk(chunk)) => {
                segments.write(&chunk)?;
                queued_bytes.fetch_sub(chunk.len(), Ordering::Relaxed);
            }
            Ok(Job::Answer(done)) => {
                let done = unanswered.insert(done);
                segments.check()?;
                let _ = done.send(());
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
