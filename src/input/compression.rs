//! Decompresses gzip and zstd as they are read, within a limit on their growth.

use flate2::bufread::MultiGzDecoder;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

/// A compressed file may grow by this factor, and by `FREE_GROWTH` bytes more. Real traces grow by 10 to 60 times, and
/// deflate allows 1,032.
pub const MOST_GROWTH: u64 = 200;
pub const FREE_GROWTH: u64 = 64 << 20;
/// The same for bytes that are not kept. NCCL's log repeats its lines in every step, and zstd shrinks that by thousands
/// of times.
const FREE_STREAMED_GROWTH: u64 = 1 << 30;
/// `zstd --long` can use a window of up to 2 GiB, which the library refuses by default.
const LARGEST_WINDOW_LOG: u32 = 31;
const EXTENSIONS: [&str; 4] = ["gz", "gzip", "zst", "zstd"];

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    /// The compression of a file that starts with these bytes.
    pub fn of(start: &[u8]) -> Option<Compression> {
        match start {
            [0x1f, 0x8b, 8, ..] => Some(Compression::Gzip),
            // pzstd starts with a frame that is to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Compression::Zstd),
            _ => None,
        }
    }
}

/// A file's name without `.gz` or `.zst`.
pub fn plain_name(path: &Path) -> &OsStr {
    let is_compressed =
        path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)));
    if is_compressed { path.file_stem() } else { path.file_name() }.unwrap_or_default()
}

/// What becomes of the decompressed bytes.
#[derive(Clone, Copy)]
pub enum Use {
    /// In memory or on the disk.
    Kept,
    /// They only pass through a reader.
    Streamed,
}

impl Use {
    fn free_growth(self) -> u64 {
        match self {
            Use::Kept => FREE_GROWTH,
            Use::Streamed => FREE_STREAMED_GROWTH,
        }
    }

    /// How many bytes may come out of so many compressed bytes.
    pub fn most_bytes_from(self, compressed: u64) -> u64 {
        compressed.saturating_mul(MOST_GROWTH).saturating_add(self.free_growth())
    }
}

/// The name of a way of packing files that cclscope doesn't read, if a file that starts with these bytes has one.
pub fn unsupported_packing(start: &[u8]) -> Option<&'static str> {
    match start {
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some("xz"),
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => Some("bzip2"),
        [0x04, 0x22, 0x4d, 0x18, ..] => Some("LZ4"),
        [b'7', b'z', 0xbc, 0xaf, ..] => Some("7-Zip"),
        [b'R', b'a', b'r', b'!', 0x1a, 7, ..] => Some("RAR"),
        _ => None,
    }
}

pub fn too_much_growth() -> io::Error {
    let message = format!("it grows by over {MOST_GROWTH} times as it is decompressed: if it is real, unpack it first");
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

/// A file's bytes, decompressed if need be. A compressed file that is cut short ends in `ErrorKind::UnexpectedEof`.
pub struct Contents {
    pub reader: Box<dyn Read + Send>,
    pub is_compressed: bool,
    /// Of the file on the disk.
    pub size: u64,
}

pub fn open(path: &Path, usage: Use) -> io::Result<Contents> {
    let mut file = BufReader::new(File::open(path)?);
    let size = file.get_ref().metadata()?.len();
    let Some(compression) = Compression::of(file.fill_buf()?) else {
        return Ok(Contents { reader: Box::new(file), is_compressed: false, size });
    };
    let source = file.get_ref().try_clone()?;
    let decoder: Box<dyn Read + Send> = match compression {
        Compression::Gzip => Box::new(MultiGzDecoder::new(file)),
        Compression::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(LARGEST_WINDOW_LOG)?;
            Box::new(decoder)
        }
    };
    let reader = Box::new(GrowthGuard { decoder, source, usage, produced: 0, allowed: usage.free_growth() });
    Ok(Contents { reader, is_compressed: true, size })
}

/// Compares what has come out with what has gone in so far, so that a large bomb is refused as soon as a small one.
struct GrowthGuard {
    decoder: Box<dyn Read + Send>,
    /// It shares its position with the file that the decoder reads.
    source: File,
    usage: Use,
    produced: u64,
    allowed: u64,
}

impl Read for GrowthGuard {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.produced > self.allowed {
            // A pipe can't say how far it has been read.
            self.allowed = self.source.stream_position().map_or(u64::MAX, |read| self.usage.most_bytes_from(read));
            if self.produced > self.allowed {
                return Err(too_much_growth());
            }
        }
        let most = buffer.len().min(FREE_GROWTH as usize);
        let count = self.decoder.read(&mut buffer[..most])?;
        self.produced += count as u64;
        Ok(count)
    }
}
