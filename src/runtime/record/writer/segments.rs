//! A process's files in the capture's folder. Each segment begins with all definitions, so it reads without the others.

use crate::base::settings::Settings;
use crate::record::descriptor::{DescriptorTable, GuardedFile};
use cclscope_capture::{ChunkWriter, DataChunk, EXTENSION, HostNanos, Meta};
use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The size cap is kept by deleting one such part at a time.
const SEGMENTS: u64 = 8;
/// Whether the newest segment still exists is checked this often, since that is work for a file server.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// It is also checked when so much has been written since, all of which is kept in memory until then.
const MOST_UNCHECKED_BYTES: usize = 4 << 20;
/// How often a write is tried in a new segment if the job takes its descriptor or deletes its folder.
const TRIES: u32 = 8;

/// What a process's segments have in common.
pub struct SegmentFamily {
    /// All of a segment's name but its number.
    pub stem: String,
    /// As it was before the first event.
    pub chunks: ChunkWriter,
    pub started: HostNanos,
}

struct Segment {
    path: PathBuf,
    size: u64,
}

impl Segment {
    fn is_gone(&self) -> bool {
        self.path.metadata().is_err_and(|error| is_about_deletion(&error))
    }
}

fn is_about_deletion(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle)
}

pub struct Segments<'a> {
    family: SegmentFamily,
    settings: &'a Settings,
    table: DescriptorTable,
    tell_user: &'a dyn Fn(String),
    /// By the communicator that they are about, if any.
    definitions: BTreeMap<Option<u32>, Vec<u8>>,
    /// Since the newest segment began. Their last events may still go into the next.
    retired: Vec<u32>,
    file: Option<GuardedFile>,
    /// Those that still exist, oldest first.
    kept: VecDeque<Segment>,
    next_number: u64,
    /// What the newest segment holds beside the definitions that it began with.
    fresh_bytes: u64,
    /// What was written since the newest segment was last seen to exist.
    unchecked: Vec<u8>,
    checked_at: Instant,
    was_capped: bool,
    was_deleted: bool,
}

impl<'a> Segments<'a> {
    pub fn new(
        family: SegmentFamily,
        settings: &'a Settings,
        table: DescriptorTable,
        tell_user: &'a dyn Fn(String),
    ) -> Segments<'a> {
        Segments {
            family,
            settings,
            table,
            tell_user,
            definitions: BTreeMap::new(),
            retired: Vec::new(),
            file: None,
            kept: VecDeque::new(),
            next_number: 0,
            fresh_bytes: 0,
            unchecked: Vec::new(),
            checked_at: Instant::now(),
            was_capped: false,
            was_deleted: false,
        }
    }

    /// Writes a chunk that later segments need too.
    pub fn define(&mut self, comm: Option<u32>, chunk: &[u8]) -> io::Result<()> {
        self.write(chunk)?;
        self.definitions.entry(comm).or_default().extend(chunk);
        Ok(())
    }

    /// Later segments need no definitions about this communicator.
    pub fn retire(&mut self, comm: u32) {
        self.retired.push(comm);
    }

    pub fn write(&mut self, chunk: &[u8]) -> io::Result<()> {
        if self.fresh_bytes > 0 && self.fresh_bytes + chunk.len() as u64 > self.settings.max_bytes / SEGMENTS {
            self.check()?;
            self.file = None;
        }
        let mut outcome = self.append(chunk);
        for _ in 1..TRIES {
            match outcome {
                Err(error) if error.raw_os_error() == Some(libc::EBADF) || is_about_deletion(&error) => {
                    self.file = None;
                    outcome = self.check().and_then(|()| self.append(chunk));
                }
                _ => break,
            }
        }
        outcome?;
        self.unchecked.extend(chunk);
        if self.unchecked.len() >= MOST_UNCHECKED_BYTES || self.checked_at.elapsed() >= CHECK_PERIOD {
            self.check()?;
        }
        Ok(())
    }

    /// If the newest segment was deleted, goes on in a new one, which gets all that was written since the last check.
    pub fn check(&mut self) -> io::Result<()> {
        self.checked_at = Instant::now();
        if self.kept.back().is_some_and(Segment::is_gone) {
            self.file = None;
            self.kept.retain(|segment| !segment.is_gone());
            self.announce_deletion();
            // An empty chunk from before the first event, after which a reader counts what is missing.
            let mut bytes = self.family.chunks.clone().data(&mut DataChunk::default(), self.family.started);
            bytes.extend(&self.unchecked);
            self.append(&bytes)?;
        }
        self.unchecked.clear();
        Ok(())
    }

    fn announce_deletion(&mut self) {
        if std::mem::replace(&mut self.was_deleted, true) {
            return;
        }
        let text = format!(
            "the capture's files in {} were deleted or moved while the job ran: recording goes on in new files, which lack the earlier events",
            self.settings.folder.display()
        );
        let notice = self.family.chunks.meta(&[Meta::Warning { text: text.clone() }]);
        self.definitions.entry(None).or_default().extend(notice);
        (self.tell_user)(text);
    }

    /// To the newest segment, or to a new one if that is closed.
    fn append(&mut self, chunk: &[u8]) -> io::Result<()> {
        let mut preamble = if self.file.is_none() { self.begin_segment()? } else { Vec::new() };
        if self.make_room((preamble.len() + chunk.len()) as u64) && !self.was_capped {
            self.was_capped = true;
            let notice = self.family.chunks.meta(&[Meta::Capped]);
            self.definitions.entry(None).or_default().extend(&notice);
            preamble.extend(notice);
        }
        self.fresh_bytes += chunk.len() as u64;
        if let (Some(file), Some(segment)) = (&mut self.file, self.kept.back_mut()) {
            segment.size += (preamble.len() + chunk.len()) as u64;
            if !preamble.is_empty() {
                file.append(&preamble)?;
            }
            file.append(chunk)?;
        }
        Ok(())
    }

    /// Returns the definitions that it must begin with.
    fn begin_segment(&mut self) -> io::Result<Vec<u8>> {
        let folder = &self.settings.folder;
        let path = folder.join(format!("{}.{:04}.{EXTENSION}", self.family.stem, self.next_number));
        self.next_number += 1;
        fs::create_dir_all(folder)?;
        self.file = Some(GuardedFile::create(&path, self.settings.file_mode, self.table)?);
        self.kept.push_back(Segment { path, size: 0 });
        self.fresh_bytes = 0;
        let definitions = self.definitions.values().flatten().copied().collect();
        for comm in self.retired.drain(..) {
            self.definitions.remove(&Some(comm));
        }
        Ok(definitions)
    }

    /// Deletes the oldest segments until so many more bytes fit under the cap. Returns whether it deleted any.
    fn make_room(&mut self, bytes: u64) -> bool {
        let count = self.kept.len();
        while self.kept.len() > 1
            && self.kept.iter().map(|segment| segment.size).sum::<u64>() + bytes > self.settings.max_bytes
            && let Some(oldest) = self.kept.pop_front()
        {
            // The user may have moved it away already.
            let _ = fs::remove_file(oldest.path);
        }
        self.kept.len() < count
    }
}
