//! Decompresses gzip and zstd as they are read, within a limit on their growth.

use flate2::bufread::MultiGzDecoder;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

/// A compressed file may grow by this factor, and by `FREE_GROWTH` bytes more. Real files grow by 10 to 60 times, and
/// deflate allows 1,032.
pub const MOST_GROWTH: u64 = 200;
pub const FREE_GROWTH: u64 = 64 << 20;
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

/// How many bytes may come out of so many compressed bytes.
pub fn most_bytes_from(compressed: u64) -> u64 {
    compressed.saturating_mul(MOST_GROWTH).saturating_add(FREE_GROWTH)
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

pub fn open(path: &Path) -> io::Result<Contents> {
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
    let reader = Box::new(GrowthGuard { decoder, source, produced: 0, allowed: FREE_GROWTH });
    Ok(Contents { reader, is_compressed: true, size })
}

/// Compares what has come out with what has gone in so far, so that a large bomb is refused as soon as a small one.
struct GrowthGuard {
    decoder: Box<dyn Read + Send>,
    /// It shares its position with the file that the decoder reads.
    source: File,
    produced: u64,
    allowed: u64,
}

impl Read for GrowthGuard {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.produced > self.allowed {
            // A pipe can't say how far it has been read.
            self.allowed = self.source.stream_position().map_or(u64::MAX, most_bytes_from);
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
