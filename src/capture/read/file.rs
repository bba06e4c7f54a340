//! Gets the bytes of chunks from their files, while keeping few of them in memory.

use crate::Header;
use memmap2::{Mmap, UncheckedAdvice};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A file that isn't mapped is read in blocks of at least this size. Every process of a replay may hold one.
const BLOCK_BYTES: usize = 16 << 10;
/// A mapped file's pages are given back whenever so many bytes have been passed.
const RELEASE_BYTES: usize = 256 << 10;
/// One page fault may map up to so many bytes around it, some of which may have been given back already.
const FAULT_BYTES: usize = 2 << 20;

pub(super) struct CaptureFile {
    pub path: PathBuf,
    /// As it was when the file was opened. A running job appends to it.
    pub size: usize,
    /// A mapping outlives the file's deletion by a running job's size cap. Without one, the file is opened for each block.
    pub mapping: Option<Mmap>,
}

impl CaptureFile {
    pub fn mapped(path: &Path) -> io::Result<CaptureFile> {
        // SAFETY: the runtime only appends to its files and deletes them, and neither disturbs a mapping.
        let mapping = unsafe { Mmap::map(&File::open(path)?) }?;
        Ok(CaptureFile { path: path.to_owned(), size: mapping.len(), mapping: Some(mapping) })
    }

    pub fn unmapped(path: &Path) -> io::Result<CaptureFile> {
        Ok(CaptureFile { path: path.to_owned(), size: path.metadata()?.len() as usize, mapping: None })
    }

    pub fn is_one_block(&self) -> bool {
        self.size <= BLOCK_BYTES
    }

    /// These pages no longer count as this process's memory, until they are read again. `range` must be within the file.
    fn release(&self, range: Range<usize>) {
        if let Some(mapping) = &self.mapping {
            // SAFETY: the mapping is of a file and is never written to, so its pages come back as they were.
            let _ = unsafe { mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
    }
}

#[derive(Clone)]
pub struct Chunk {
    pub header: Header,
    pub(super) file: Arc<CaptureFile>,
    pub(super) offset: usize,
}

impl Chunk {
    /// A sentence that says that it is damaged.
    pub fn damage(&self) -> String {
        format!("{}: the chunk at byte {} is damaged", self.file.path.display(), self.offset)
    }

    pub(super) fn payload_range(&self) -> Range<usize> {
        let start = self.offset + Header::SIZE;
        start..start + self.header.payload_size as usize
    }
}

/// Reads chunks. It is fastest if they come in the order of their files.
#[derive(Default)]
pub struct Cursor {
    file: Option<Arc<CaptureFile>>,
    /// The offset of `block` in the file, or the offset at which a mapped file was last released.
    start: usize,
    block: Vec<u8>,
}

impl Cursor {
    /// An error is a sentence that names the damage.
    pub fn payload(&mut self, chunk: &Chunk) -> Result<&[u8], String> {
        match self.bytes(&chunk.file, chunk.payload_range()) {
            Ok(payload) if crc32fast::hash(payload) == chunk.header.payload_checksum => Ok(payload),
            Ok(_) => Err(chunk.damage()),
            Err(error) => Err(format!("{}: {error}", chunk.file.path.display())),
        }
    }

    /// `range` must be within the file.
    pub(super) fn bytes(&mut self, file: &Arc<CaptureFile>, range: Range<usize>) -> io::Result<&[u8]> {
        if !self.file.as_ref().is_some_and(|current| Arc::ptr_eq(current, file)) {
            *self = Cursor { file: None, start: range.start, block: Vec::new() };
        }
        let file = self.file.get_or_insert_with(|| file.clone());
        if let Some(mapping) = &file.mapping {
            if range.start > self.start + RELEASE_BYTES {
                file.release(self.start.saturating_sub(FAULT_BYTES)..range.start);
                self.start = range.start;
            }
            return Ok(&mapping[range]);
        }
        if range.start < self.start || range.end > self.start + self.block.len() {
            let mut block = vec![0; range.len().max(BLOCK_BYTES).min(file.size - range.start)];
            File::open(&file.path)?.read_exact_at(&mut block, range.start as u64)?;
            self.block = block;
            self.start = range.start;
        }
        Ok(&self.block[range.start - self.start..][..range.len()])
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            file.release(0..file.size);
        }
    }
}
