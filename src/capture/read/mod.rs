//! Reads capture files. Opening one looks at headers and metadata only; events stay in the file until asked for.

mod file;
mod horizon;

pub use file::{Chunk, Cursor};
pub use horizon::Horizon;

use crate::chunk::{MAGIC, VERSION};
use crate::{ChunkKind, Header, Meta};
use file::CaptureFile;
use horizon::Past;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Linux allows a process 65,530 mappings by default, and its memory needs some of them.
const MOST_MAPPED: usize = 40_000;
/// Of a job with more files than this, the small ones are not mapped, since a mapping costs more than reading one twice.
const ALWAYS_MAPPED: usize = 1024;
/// After damage, the next header is looked for in so many bytes at a time.
const SEARCH_BYTES: usize = 1 << 20;

/// All that one process wrote.
#[derive(Default)]
pub struct Stream {
    /// As its chunks' headers have it.
    pub id: u64,
    /// The first file that had some of it.
    pub path: PathBuf,
    /// An entry may be there more than once.
    pub meta: Vec<Meta>,
    /// The data chunks, in order.
    pub chunks: Vec<Chunk>,
    /// Chunks from before its horizon were left out.
    pub is_trimmed: bool,
}

/// Whether a file has a whole chunk. A newer version of the format may be an error.
pub fn has_chunk(path: &Path) -> io::Result<bool> {
    let file = File::open(path)?;
    let mut start = [0; Header::SIZE];
    if file.read_exact_at(&mut start, 0).is_ok()
        && let Some(header) = Header::decode(&start)
        && (!is_readable(header) || Header::SIZE as u64 + u64::from(header.payload_size) <= file.metadata()?.len())
    {
        return Ok(true);
    }
    Reader::default().add_since(path, &Horizon::ONLY_LATEST)
}

fn is_readable(header: Header) -> bool {
    (1..=VERSION).contains(&header.version)
}

#[derive(Default)]
pub struct Reader {
    streams: BTreeMap<u64, Stream>,
    warnings: Vec<String>,
    files: usize,
}

impl Reader {
    /// A reader that will be appended to those of so many other files. They share one limit on mappings.
    pub fn after(files: usize) -> Reader {
        Reader { files, ..Reader::default() }
    }

    /// Returns whether the file has any chunk in it.
    pub fn add(&mut self, path: &Path) -> io::Result<bool> {
        self.add_since(path, &Horizon::EVERYTHING)
    }

    /// The same, but it leaves out what is before the horizon.
    pub fn add_since(&mut self, path: &Path, horizon: &Horizon) -> io::Result<bool> {
        self.files += 1;
        let file = self.open(path)?;
        let mut scan = Scan {
            file: Arc::new(file),
            cursor: Cursor::default(),
            horizon,
            found: BTreeMap::new(),
            damage: Vec::new(),
        };
        scan.run()?;
        if scan.found.is_empty() {
            return Ok(false);
        }
        self.warnings.append(&mut scan.damage);
        for (id, found) in scan.found {
            self.add_stream(found.into_stream(id, path));
        }
        Ok(true)
    }

    fn open(&self, path: &Path) -> io::Result<CaptureFile> {
        if self.files > ALWAYS_MAPPED {
            let file = CaptureFile::unmapped(path)?;
            if file.is_one_block() || self.files > MOST_MAPPED {
                return Ok(file);
            }
        }
        CaptureFile::mapped(path)
    }

    fn add_stream(&mut self, mut stream: Stream) {
        match self.streams.entry(stream.id) {
            Entry::Vacant(place) => _ = place.insert(stream),
            Entry::Occupied(place) => {
                let known = place.into_mut();
                known.meta.append(&mut stream.meta);
                known.chunks.append(&mut stream.chunks);
                known.is_trimmed |= stream.is_trimmed;
            }
        }
    }

    /// Adds a sentence to those about damaged places.
    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    /// Takes what another reader has read of later files.
    pub fn append(&mut self, mut later: Reader) {
        for stream in later.streams.into_values() {
            self.add_stream(stream);
        }
        self.warnings.append(&mut later.warnings);
    }

    /// The streams, and a sentence for each damaged place.
    pub fn finish(self) -> (Vec<Stream>, Vec<String>) {
        let mut streams: Vec<Stream> = self.streams.into_values().collect();
        for stream in &mut streams {
            stream.chunks.sort_by_key(|chunk| (chunk.header.events_before, chunk.header.to));
            // The same file may have been copied twice.
            stream.chunks.dedup_by_key(|chunk| chunk.header);
        }
        (streams, self.warnings)
    }
}

/// What one file has of one stream.
#[derive(Default)]
struct Found {
    past: Past,
    meta: Vec<Meta>,
    chunks: Vec<Chunk>,
}

impl Found {
    fn into_stream(mut self, id: u64, path: &Path) -> Stream {
        let is_trimmed = self.past.has_dropped_chunks();
        self.chunks.splice(..0, self.past.chunks().cloned());
        self.meta.splice(..0, self.past.into_meta());
        // A job may have 100,000 streams.
        self.chunks.shrink_to_fit();
        self.meta.shrink_to_fit();
        Stream { id, path: path.to_owned(), meta: self.meta, chunks: self.chunks, is_trimmed }
    }
}

/// Goes through the chunks of one file.
struct Scan<'a> {
    file: Arc<CaptureFile>,
    cursor: Cursor,
    horizon: &'a Horizon,
    /// By the stream's id.
    found: BTreeMap<u64, Found>,
    damage: Vec<String>,
}

impl Scan<'_> {
    fn run(&mut self) -> io::Result<()> {
        let mut offset = 0;
        while offset < self.file.size {
            offset = match self.whole_chunk_at(offset)? {
                Some(chunk) => {
                    let end = chunk.payload_range().end;
                    self.add(chunk);
                    end
                }
                None => self.skip_damage(offset)?,
            };
        }
        Ok(())
    }

    /// So many bytes, or fewer at the file's end.
    fn bytes_at(&mut self, offset: usize, most: usize) -> io::Result<&[u8]> {
        self.cursor.bytes(&self.file, offset..self.file.size.min(offset + most))
    }

    fn whole_chunk_at(&mut self, offset: usize) -> io::Result<Option<Chunk>> {
        let Some(header) = Header::decode(self.bytes_at(offset, Header::SIZE)?) else { return Ok(None) };
        if !is_readable(header) {
            let version = header.version;
            let cause =
                format!("it has format version {version}, and this cclscope reads 1 to {VERSION}: use a newer one");
            return Err(io::Error::other(cause));
        }
        let chunk = Chunk { header, file: self.file.clone(), offset };
        Ok((chunk.payload_range().end <= self.file.size).then_some(chunk))
    }

    fn add(&mut self, chunk: Chunk) {
        let horizon = self.horizon.of_stream(chunk.header.stream);
        let found = self.found.entry(chunk.header.stream).or_default();
        if chunk.header.kind != ChunkKind::Data as u16 {
            match decode_meta(&chunk, &mut self.cursor) {
                Ok(all) => found.meta.extend(all.into_iter().filter_map(|meta| found.past.take_if_old(meta, horizon))),
                Err(damage) => self.damage.push(damage),
            }
        } else if chunk.header.to < horizon {
            found.past.add_chunk(chunk);
        } else {
            found.chunks.push(chunk);
        }
    }

    /// Returns the offset of the next header, or the file's size.
    fn skip_damage(&mut self, offset: usize) -> io::Result<usize> {
        let next = self.find_header(offset + 1)?;
        let path = self.file.path.display();
        self.damage.push(match next {
            Some(next) => format!("{path}: bytes {offset} to {next} are damaged"),
            None => format!("{path}: cut or damaged from byte {offset} on"),
        });
        Ok(next.unwrap_or(self.file.size))
    }

    fn find_header(&mut self, from: usize) -> io::Result<Option<usize>> {
        for start in (from..self.file.size).step_by(SEARCH_BYTES) {
            // The blocks overlap, since a header may lie across the border.
            let block = self.bytes_at(start, SEARCH_BYTES + Header::SIZE)?;
            if let Some(at) =
                memchr::memmem::find_iter(block, &MAGIC).find(|&at| Header::decode(&block[at..]).is_some())
            {
                return Ok(Some(start + at));
            }
        }
        Ok(None)
    }
}

/// An error is a sentence that names the damage.
fn decode_meta(chunk: &Chunk, cursor: &mut Cursor) -> Result<Vec<Meta>, String> {
    serde_json::from_slice(cursor.payload(chunk)?).map_err(|_| chunk.damage())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ChunkWriter, DataChunk, HostEvent, HostNanos};

    /// A stream with a step and a chunk at each time from 1 to 1000, and events until `last_event`.
    fn stream_bytes(last_event: i64) -> Vec<u8> {
        let mut writer = ChunkWriter::new(7, HostNanos(0));
        let mut bytes = writer.meta(&[Meta::Name { key: 1, text: "mark".to_owned() }]);
        for time in 1..=1000 {
            let mut data = DataChunk::default();
            data.add_host_events(1, (time <= last_event).then_some((HostNanos(time), HostEvent::Mark { name: 1 })));
            bytes.extend(writer.meta(&[Meta::Step { number: time as u64, time: HostNanos(time) }]));
            bytes.extend(writer.data(&mut data, HostNanos(time)));
        }
        bytes
    }

    fn read(mut reader: Reader, bytes: &[u8], horizon: &Horizon) -> (Stream, Vec<String>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        assert!(reader.add_since(file.path(), horizon).unwrap());
        let (mut streams, damage) = reader.finish();
        let mut cursor = Cursor::default();
        assert!(streams[0].chunks.iter().all(|chunk| cursor.payload(chunk).is_ok()));
        (streams.remove(0), damage)
    }

    fn times(stream: &Stream) -> Vec<i64> {
        stream.chunks.iter().map(|chunk| chunk.header.to.0).collect()
    }

    #[test]
    fn a_file_reads_the_same_mapped_or_not_and_after_a_long_damaged_stretch() {
        let bytes = [vec![0; SEARCH_BYTES - 10], stream_bytes(1000)].concat();
        for reader in [Reader::default(), Reader::after(MOST_MAPPED)] {
            let (stream, damage) = read(reader, &bytes, &Horizon::EVERYTHING);
            assert_eq!(times(&stream), Vec::from_iter(1..=1000));
            assert_eq!(stream.meta.len(), 1001);
            assert!(!stream.is_trimmed);
            assert!(matches!(&damage[..], [only] if only.ends_with("bytes 0 to 1048566 are damaged")), "{damage:?}");
        }
    }

    #[test]
    fn of_many_files_only_the_large_ones_are_mapped_and_only_so_many() {
        let is_mapped = |files, size| {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().set_len(size).unwrap();
            Reader::after(files).open(file.path()).unwrap().mapping.is_some()
        };
        assert!(is_mapped(ALWAYS_MAPPED, 100));
        assert!(!is_mapped(ALWAYS_MAPPED + 1, 100));
        assert!(is_mapped(MOST_MAPPED, 100_000));
        assert!(!is_mapped(MOST_MAPPED + 1, 100_000));
    }

    #[test]
    fn of_what_is_before_the_horizon_only_definitions_and_the_latest_are_kept() {
        let mut horizon = Horizon::EVERYTHING;
        horizon.by_stream.insert(7, HostNanos(999));
        let (stream, _) = read(Reader::default(), &stream_bytes(500), &horizon);
        assert_eq!(times(&stream), [500, 998, 999, 1000]);
        assert!(stream.is_trimmed);
        assert!(stream.meta.len() < 100);
        assert!(stream.meta.contains(&Meta::Name { key: 1, text: "mark".to_owned() }));
        assert!(stream.meta.contains(&Meta::Step { number: 998, time: HostNanos(998) }));
    }
}
