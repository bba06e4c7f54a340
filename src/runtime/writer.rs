//! The writer thread: the only one that touches the file system, which may stall for minutes.

use crate::control::Orders;
use crate::identity;
use crate::runtime::Runtime;
use cclscope_capture::control::RUN_VARIABLE;
use cclscope_capture::{ChunkWriter, EXTENSION, Meta, Owner, Process, Rings};
use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};

/// With this much waiting for the file system, chunks are dropped. The next one's header counts their events.
const MOST_QUEUED_BYTES: usize = 64 << 20;
/// The size cap is kept by deleting one such part at a time.
const SEGMENTS: u64 = 8;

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
    /// All of a segment's name but its number.
    stem: String,
    capped_notice: Vec<u8>,
    definitions: BTreeMap<Option<u32>, Vec<u8>>,
    /// Since the newest segment began. Their last events may still go into the next.
    retired: Vec<u32>,
    file: Option<File>,
    /// Those that still exist, with their sizes.
    segments: VecDeque<(PathBuf, u64)>,
    next_number: u64,
    /// What the newest segment holds beside the definitions that it began with.
    fresh_bytes: u64,
}

pub fn new(process: &Process, stream: u64, chunks: &ChunkWriter) -> (Writer, Files) {
    let (sender, jobs) = channel();
    let queued_bytes = Arc::<AtomicUsize>::default();
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let word = |text: &str| text.chars().take(64).map(plain).collect::<String>();
    let run = identity::variable(RUN_VARIABLE).map_or(String::new(), |run| format!(".{}", word(&run)));
    let files = Files {
        jobs,
        queued_bytes: queued_bytes.clone(),
        stem: format!("{}.{}.{stream:016x}{run}", word(&process.host), process.pid),
        capped_notice: chunks.meta(&[Meta::Capped]),
        definitions: BTreeMap::new(),
        retired: Vec::new(),
        file: None,
        segments: VecDeque::new(),
        next_number: 0,
        fresh_bytes: 0,
    };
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
    pub fn run(mut self, runtime: &Runtime) {
        let mut orders = Orders::new();
        loop {
            let job = match self.jobs.recv_timeout(orders.poll(runtime)) {
                Ok(job) => job,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let written = match job {
                Job::Definitions(comm, chunk) => {
                    self.write(runtime, &chunk).map(|()| self.definitions.entry(comm).or_default().extend(chunk))
                }
                Job::Retire(comm) => {
                    self.retired.push(comm);
                    continue;
                }
                Job::Chunk(chunk) => self
                    .write(runtime, &chunk)
                    .map(|()| _ = self.queued_bytes.fetch_sub(chunk.len(), Ordering::Relaxed)),
                Job::Answer(done) => Ok(_ = done.send(())),
            };
            if let Err(error) = written {
                return runtime.stop(format!("can't write to {}: {error}", runtime.settings.folder.display()));
            }
        }
    }

    fn write(&mut self, runtime: &Runtime, chunk: &[u8]) -> io::Result<()> {
        let (folder, cap) = (&runtime.settings.folder, runtime.settings.max_bytes);
        if self.fresh_bytes > 0 && self.fresh_bytes + chunk.len() as u64 > cap / SEGMENTS {
            self.file = None;
        }
        let mut bytes = Vec::new();
        if self.file.is_none() {
            fs::create_dir_all(folder)?;
            let path = folder.join(format!("{}.{:04}.{EXTENSION}", self.stem, self.next_number));
            let file = self.file.insert(File::options().append(true).create_new(true).mode(0o600).open(&path)?);
            // Whatever the umask. Some file systems have no modes.
            let _ = file.set_permissions(Permissions::from_mode(runtime.settings.file_mode));
            self.segments.push_back((path, 0));
            (self.next_number, self.fresh_bytes) = (self.next_number + 1, 0);
            bytes.extend(self.definitions.values().flatten());
            self.retired.drain(..).for_each(|comm| _ = self.definitions.remove(&Some(comm)));
        }
        let total = |segments: &VecDeque<(PathBuf, u64)>| segments.iter().map(|(_, size)| size).sum::<u64>();
        while self.segments.len() > 1 && total(&self.segments) + (bytes.len() + chunk.len()) as u64 > cap {
            // The user may have moved it away already.
            let _ = self.segments.pop_front().map(|(path, _)| fs::remove_file(path));
            self.definitions.entry(None).or_default().extend(&self.capped_notice);
            bytes.append(&mut self.capped_notice);
        }
        self.fresh_bytes += chunk.len() as u64;
        if let (Some(file), Some((_, size))) = (&mut self.file, self.segments.back_mut()) {
            *size += (bytes.len() + chunk.len()) as u64;
            file.write_all(&bytes)?;
            file.write_all(chunk)?;
        }
        Ok(())
    }
}
