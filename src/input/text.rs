//! Files as users keep them: compressed, with a byte-order mark, or in UTF-16.

use super::compression::{self, Compression, Contents, Use};
use anyhow::{Context, Result};
use encoding_rs::{Encoding, UTF_8};
use memmap2::{Mmap, MmapOptions};
use std::borrow::Cow;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, ErrorKind, Read};
use std::path::Path;

/// A smaller file is read and not mapped: a job may have many thousands of files, and a process only so many mappings.
pub const LEAST_MAPPED_BYTES: u64 = 1 << 16;
/// A stream is read in blocks of this size.
const BLOCK_BYTES: usize = 256 << 10;

/// A file's bytes: decompressed, and as UTF-8 if the file is text.
pub struct Decoded {
    pub bytes: FileBytes,
    pub is_compressed: bool,
    /// The file is compressed, and ends early.
    pub is_cut: bool,
}

pub enum FileBytes {
    Read(Vec<u8>),
    Mapped(Mmap),
}

impl std::ops::Deref for FileBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            FileBytes::Read(bytes) => bytes,
            FileBytes::Mapped(map) => map,
        }
    }
}

/// Like [`read`], and faster for a large file. The file must be one that its tool writes once and never shortens.
pub fn map(path: &Path) -> Result<Decoded> {
    let file = File::open(path)?;
    if file.metadata()?.len() >= LEAST_MAPPED_BYTES
        // SAFETY: the caller knows that the file doesn't change.
        && let Ok(map) = unsafe { MmapOptions::new().populate().map(&file) }
        // It needs no decoding: no byte-order mark starts with an ASCII character.
        && map.first().is_some_and(u8::is_ascii)
        && Compression::of(&map).is_none()
    {
        return Ok(Decoded { bytes: FileBytes::Mapped(map), is_compressed: false, is_cut: false });
    }
    read(path, None)
}

/// With a `limit`, reads only so many bytes from the file's start.
pub fn read(path: &Path, limit: Option<u64>) -> Result<Decoded> {
    let Contents { reader, is_compressed, size } = compression::open(path, Use::Kept)?;
    let limit = limit.unwrap_or(u64::MAX);
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size.min(limit) as usize + 1).context("it doesn't fit into memory")?;
    let is_cut = match reader.take(limit).read_to_end(&mut bytes) {
        Ok(_) => false,
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => true,
        Err(error) => return Err(error.into()),
    };
    Ok(Decoded { bytes: FileBytes::Read(into_utf8(bytes)), is_compressed, is_cut })
}

/// The bytes that [`read`] gives, a block at a time, for files that may be larger than the memory. Only a file in UTF-16
/// is held whole. A compressed file that is cut short ends in an error of the kind `UnexpectedEof`.
pub fn stream(path: &Path) -> Result<Box<dyn BufRead + Send>> {
    let mut reader = BufReader::with_capacity(BLOCK_BYTES, compression::open(path, Use::Streamed)?.reader);
    match Encoding::for_bom(reader.fill_buf()?) {
        Some((encoding, mark_length)) if encoding == UTF_8 => reader.consume(mark_length),
        Some(_) => return Ok(Box::new(Cursor::new(read(path, None)?.bytes.to_vec()))),
        None => {}
    }
    Ok(Box::new(reader))
}

/// Follows a byte-order mark, and drops it. A file without one may be binary, and stays as it is.
fn into_utf8(bytes: Vec<u8>) -> Vec<u8> {
    let Some((encoding, _)) = Encoding::for_bom(&bytes) else { return bytes };
    // A file that is cut short may end in half a character.
    encoding.decode(&bytes).0.trim_end_matches(char::REPLACEMENT_CHARACTER).into()
}

/// Like `String::from_utf8_lossy`, and several times as fast.
pub fn as_str(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode_without_bom_handling(bytes).0
}

/// The same JSON with `null` in place of what C and Python print for numbers that aren't finite.
pub fn finite(json: &str) -> String {
    let mut mended = String::with_capacity(json.len());
    let mut rest = json;
    while !rest.is_empty() {
        let (token, later) = rest.split_at(token_length(rest).unwrap_or(rest.len()));
        let unsigned = token.trim_start_matches('-');
        let is_not_finite = ["nan", "inf", "infinity"].iter().any(|word| unsigned.eq_ignore_ascii_case(word));
        mended.push_str(if is_not_finite { "null" } else { token });
        rest = later;
    }
    mended
}

/// The length of the string, the bare word or the run of other characters that `json` starts with. None if that goes
/// on to the end.
fn token_length(json: &str) -> Option<usize> {
    let bytes = json.as_bytes();
    if bytes[0] != b'"' {
        return bytes.iter().position(|&byte| byte == b'"' || is_in_word(byte) != is_in_word(bytes[0]));
    }
    let mut at = 1;
    loop {
        match bytes.get(at)? {
            b'"' => return Some(at + 1),
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'-'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bare_words_become_null() {
        assert_eq!(
            finite(r#"{"nan\" inf": [-inf, NaN,1e-5, true], "é": -Infinity, "cut"#),
            r#"{"nan\" inf": [null, null,1e-5, true], "é": null, "cut"#
        );
    }
}
