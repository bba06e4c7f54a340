//! Reads capture files. Opening one looks at headers and metadata only; events stay in the file until asked for.

use crate::chunk::{MAGIC, VERSION};
use crate::{ChunkKind, Header, Meta};
use memmap2::{Mmap, UncheckedAdvice};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Linux allows a process 65,530 mappings by default, and its memory needs some of them.
const MOST_MAPPED: usize = 40_000;

struct Mapped {
    path: PathBuf,
    /// Without them, the file is opened for each chunk.
    bytes: Option<Arc<Mmap>>,
}

#[derive(Clone)]
pub struct Chunk {
    pub header: Header,
    file: Arc<Mapped>,
    offset: usize,
}

impl Chunk {
    /// An error names the damage.
    pub fn payload(&self) -> Result<Cow<'_, [u8]>, String> {
        let (start, size) = (self.offset + Header::SIZE, self.header.payload_size as usize);
        let payload = match &self.file.bytes {
            Some(bytes) => Cow::from(&bytes[start..][..size]),
            None => {
                let mut bytes = vec![0; size];
                let read = File::open(&self.file.path).and_then(|file| file.read_exact_at(&mut bytes, start as u64));
                read.map(|()| bytes.into()).map_err(|error| format!("{}: {error}", self.file.path.display()))?
            }
        };
        (crc32fast::hash(&payload) == self.header.payload_checksum).then_some(payload).ok_or_else(|| self.damage())
    }

    pub fn is_in_file_of(&self, other: &Chunk) -> bool {
        Arc::ptr_eq(&self.file, &other.file)
    }

    /// Its pages no longer count as this process's memory, until they are read again.
    pub fn release_file(&self) {
        // SAFETY: the mapping is of a file and is never written to, so its pages come back as they were.
        let _ = self.file.bytes.as_ref().map(|bytes| unsafe { bytes.unchecked_advise(UncheckedAdvice::DontNeed) });
    }

    pub fn damage(&self) -> String {
        format!("{}: the chunk at byte {} is damaged", self.file.path.display(), self.offset)
    }
}

/// All that one process wrote.
#[derive(Default)]
pub struct Stream {
    /// The first file that had some of it.
    pub path: PathBuf,
    /// An entry may be there more than once.
    pub meta: Vec<Meta>,
    /// The data chunks, in order.
    pub chunks: Vec<Chunk>,
}

/// Whether a file has a whole chunk, or one of a version that can't be read.
pub fn has_chunk(path: &Path) -> io::Result<bool> {
    let file = File::open(path)?;
    let mut start = [0; Header::SIZE];
    if file.read_exact_at(&mut start, 0).is_ok()
        && let Some(header) = Header::decode(&start)
        && Header::SIZE as u64 + u64::from(header.payload_size) <= file.metadata()?.len()
    {
        return Ok(true);
    }
    Reader::default().add(path)
}

#[derive(Default)]
pub struct Reader {
    streams: BTreeMap<u64, Stream>,
    damage: Vec<String>,
    files: usize,
}

impl Reader {
    /// Returns whether the file has any chunk in it.
    pub fn add(&mut self, path: &Path) -> io::Result<bool> {
        // SAFETY: the runtime only appends to its files and deletes them, and neither disturbs a mapping.
        let mapping = Arc::new(unsafe { Mmap::map(&File::open(path)?) }?);
        self.files += 1;
        let file =
            Arc::new(Mapped { path: path.to_owned(), bytes: (self.files <= MOST_MAPPED).then(|| mapping.clone()) });
        let bytes = &mapping[..];
        let (mut offset, mut any) = (0, false);
        let mut damage = Vec::new();
        while offset < bytes.len() {
            let header = Header::decode(&bytes[offset..]);
            if let Some(Header { version, .. }) = header
                && !(1..=VERSION).contains(&version)
            {
                let cause =
                    format!("it has format version {version}, and this cclscope reads 1 to {VERSION}: use a newer one");
                return Err(io::Error::other(cause));
            }
            let end = header.map(|header| offset + Header::SIZE + header.payload_size as usize);
            if let (Some(header), Some(end)) = (header, end.filter(|&end| end <= bytes.len())) {
                any = true;
                damage.extend(self.add_chunk(Chunk { header, file: file.clone(), offset }).err());
                offset = end;
                continue;
            }
            let candidates = memchr::memmem::find_iter(&bytes[offset + 1..], &MAGIC).map(|at| offset + 1 + at);
            let next = { candidates }.find(|&at| Header::decode(&bytes[at..]).is_some());
            damage.push(match next {
                Some(next) => format!("{}: bytes {offset} to {next} are damaged", path.display()),
                None => format!("{}: cut or damaged from byte {offset} on", path.display()),
            });
            offset = next.unwrap_or(bytes.len());
        }
        if any {
            self.damage.append(&mut damage);
        }
        Ok(any)
    }

    fn add_chunk(&mut self, chunk: Chunk) -> Result<(), String> {
        let new = || Stream { path: chunk.file.path.clone(), ..Stream::default() };
        let stream = self.streams.entry(chunk.header.stream).or_insert_with(new);
        if chunk.header.kind == ChunkKind::Data as u16 {
            stream.chunks.push(chunk);
        } else {
            stream.meta.extend(serde_json::from_slice::<Vec<Meta>>(&chunk.payload()?).map_err(|_| chunk.damage())?);
        }
        Ok(())
    }

    /// The streams, and a sentence for each damaged place.
    pub fn finish(self) -> (Vec<Stream>, Vec<String>) {
        let mut streams: Vec<Stream> = self.streams.into_values().collect();
        for stream in &mut streams {
            stream.chunks.sort_by_key(|chunk| (chunk.header.events_before, chunk.header.to));
            // The same file may have been copied twice.
            stream.chunks.dedup_by_key(|chunk| chunk.header);
        }
        (streams, self.damage)
    }
}
