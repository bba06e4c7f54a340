//! The writer thread: the only one that touches the capture's file system, which may stall for minutes.

mod segments;

use super::descriptor::DescriptorTable;
use crate::base::orders::Orders;
use crate::base::{Base, environment, os};
use cclscope_capture::control::RUN_VARIABLE;
use cclscope_capture::{ChunkWriter, Meta, Owner, Process, Rings};
use segments::{SegmentFamily, Segments};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};

/// With this much waiting for the file system, chunks are dropped. The next one's header counts their events.
const MOST_QUEUED_BYTES: usize = 64 << 20;
/// The host's name and the run's must fit in a file's name together.
const LONGEST_WORD: usize = 64;

enum WriteRequest {
    /// A chunk that later segments need too, with the communicator that it is about.
    Definitions(Option<u32>, Vec<u8>),
    /// That communicator is gone.
    Retire(u32),
    Chunk(Vec<u8>),
    Answer(Sender<()>),
}

/// The drain's end.
pub struct Writer {
    requests: Sender<WriteRequest>,
    queued_bytes: Arc<AtomicUsize>,
}

/// The thread's end.
pub struct Files {
    requests: Receiver<WriteRequest>,
    queued_bytes: Arc<AtomicUsize>,
    family: SegmentFamily,
}

/// What the writing thread has to say. It has no stderr, so another thread says it.
enum Message {
    Warning(String),
    Failure(String),
}

/// Text as a part of a file's name.
fn plain_word(text: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    text.chars().take(LONGEST_WORD).map(plain).collect()
}

pub fn new(process: &Process, stream: u64, chunks: &ChunkWriter) -> (Writer, Files) {
    let (sender, requests) = channel();
    let queued_bytes = Arc::<AtomicUsize>::default();
    let run = environment::variable(RUN_VARIABLE).map_or(String::new(), |run| format!(".{}", plain_word(&run)));
    let stem = format!("{}.{}.{stream:016x}{run}", plain_word(&process.host), process.pid);
    let family = SegmentFamily { stem, chunks: chunks.clone(), started: process.started };
    let files = Files { requests, queued_bytes: queued_bytes.clone(), family };
    (Writer { requests: sender, queued_bytes }, files)
}

fn comm_of(meta: &Meta) -> Option<u32> {
    match meta {
        Meta::Comm(comm) => Some(comm.handle),
        Meta::Rings(Rings { owner: Owner::Channels { comm } | Owner::Groups { comm, .. }, .. })
        | Meta::Role { comm, .. } => Some(*comm),
        Meta::Wiring(wiring) => Some(wiring.comm),
        Meta::GraphWork(work) => Some(work.call.comm),
        Meta::Captured(captured) => Some(captured.call.comm),
        _ => None,
    }
}

impl Writer {
    pub fn retire(&self, comm: u32) {
        let _ = self.requests.send(WriteRequest::Retire(comm));
    }

    pub fn describe(&self, chunks: &ChunkWriter, meta: Vec<Meta>) {
        let (samples, definitions): (Vec<_>, Vec<_>) = meta.into_iter().partition(|meta| {
            matches!(meta, Meta::Clock(_) | Meta::Health(_) | Meta::Step { .. } | Meta::StepOnStream { .. })
        });
        for same in definitions.chunk_by(|a, b| comm_of(a) == comm_of(b)) {
            // Twice, so that damage to one chunk can't make the others meaningless.
            let _ = self.requests.send(WriteRequest::Definitions(comm_of(&same[0]), chunks.meta(same).repeat(2)));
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
            let _ = self.requests.send(WriteRequest::Chunk(chunk));
        }
        has_room
    }

    /// Answers when all that was queued before is written.
    pub fn then(&self, done: Sender<()>) {
        let _ = self.requests.send(WriteRequest::Answer(done));
    }
}

impl Files {
    /// Starts the thread that writes, and stays to print its messages on the job's stderr.
    pub fn run(self, base: &'static Base) {
        let (messages, inbox) = channel();
        if let Err(error) = os::spawn("cclscope-write", move || self.write_apart(base, &messages)) {
            return base.stop(format!("can't start a thread: {error}"));
        }
        // SAFETY: the name is a C string.
        unsafe { libc::prctl(libc::PR_SET_NAME, c"cclscope-warn".as_ptr()) };
        for (message, printed) in inbox {
            match message {
                Message::Warning(text) => os::tell_user(&text),
                Message::Failure(cause) => base.stop(cause),
            }
            let _ = printed.send(());
        }
    }

    fn write_apart(self, base: &Base, messages: &Sender<(Message, Sender<()>)>) {
        // It waits for each message to be printed, since the job exits as soon as its last chunk has an answer.
        let say = |message| {
            let (printed, answer) = channel();
            let _ = messages.send((message, printed));
            let _ = answer.recv();
        };
        let warn = |text| say(Message::Warning(text));
        let mut segments = Segments::new(self.family, &base.settings, DescriptorTable::leave_the_jobs(), &warn);
        let mut unanswered = None;
        let serve = || serve(base, &self.requests, &self.queued_bytes, &mut segments, &mut unanswered);
        let cause = match catch_unwind(AssertUnwindSafe(serve)) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => format!("can't write to {}: {error}", base.settings.folder.display()),
            Err(_) => "internal error in the writer".to_owned(),
        };
        say(Message::Failure(cause));
    }
}

/// `unanswered` outlives a failure, so that whoever waits for that answer does so until the failure is printed.
fn serve(
    base: &Base,
    requests: &Receiver<WriteRequest>,
    queued_bytes: &AtomicUsize,
    segments: &mut Segments,
    unanswered: &mut Option<Sender<()>>,
) -> io::Result<()> {
    let mut orders = Orders::new(&base.settings.folder);
    loop {
        match requests.recv_timeout(orders.poll(&base.control)) {
            Ok(WriteRequest::Definitions(comm, chunk)) => segments.define(comm, &chunk)?,
            Ok(WriteRequest::Retire(comm)) => segments.retire(comm),
            Ok(WriteRequest::Chunk(chunk)) => {
                segments.write(&chunk)?;
                queued_bytes.fetch_sub(chunk.len(), Ordering::Relaxed);
            }
            Ok(WriteRequest::Answer(done)) => {
                let done = unanswered.insert(done);
                segments.check()?;
                let _ = done.send(());
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
