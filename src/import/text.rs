//! Files as users keep them: compressed, with a byte-order mark, or in UTF-16.

use anyhow::{Context, Result};
use flate2::read::MultiGzDecoder;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use std::path::Path;

pub struct Content {
    pub bytes: Vec<u8>,
    /// It is compressed, and ends early.
    pub is_cut: bool,
}

/// A compressed file may grow by this factor, and by this much more. Real ones grow by 10 to 60 times, and deflate allows 1,032.
pub const MOST_GROWTH: u64 = 200;
pub const FREE_GROWTH: u64 = 64 << 20;

fn inflate(file: BufReader<File>, limit: u64, bytes: &mut Vec<u8>) -> io::Result<usize> {
    let mut decoder = MultiGzDecoder::new(file);
    while decoder.by_ref().take((limit - bytes.len() as u64).min(4 << 20)).read_to_end(bytes)? > 0 {
        // A pipe can't say how far it has been read.
        if decoder.get_mut().stream_position().is_ok_and(|read| bytes.len() as u64 > read * MOST_GROWTH + FREE_GROWTH) {
            return Err(io::Error::other(format!(
                "it grows by over {MOST_GROWTH} times as it is decompressed: if it is real, gunzip it first"
            )));
        }
    }
    Ok(bytes.len())
}

/// With a `limit`, only so many bytes from its start.
pub fn read(path: &Path, limit: Option<u64>) -> Result<Content> {
    let mut file = BufReader::new(File::open(path)?);
    let (mut bytes, limit) = (Vec::new(), limit.unwrap_or(u64::MAX));
    bytes
        .try_reserve_exact(file.get_ref().metadata()?.len().min(limit) as usize + 1)
        .context("it doesn't fit into memory")?;
    let outcome = match file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        true => inflate(file, limit, &mut bytes),
        false => file.take(limit).read_to_end(&mut bytes),
    };
    let is_cut = matches!(&outcome, Err(error) if error.kind() == ErrorKind::UnexpectedEof);
    if !is_cut {
        outcome?;
    }
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes[2..].as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
            .into_bytes()
    };
    let bytes = match bytes[..] {
        [0xef, 0xbb, 0xbf, ..] => bytes.split_off(3),
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => bytes,
    };
    Ok(Content { bytes, is_cut })
}

/// JSON with null for what C and Python print for numbers that aren't finite.
pub fn finite(json: &str) -> String {
    let (mut mended, mut rest) = (String::with_capacity(json.len()), json);
    while let Some(first) = rest.bytes().next() {
        let (mut is_escaped, is_word) = (false, |c: char| c.is_ascii_alphabetic() || c == '-');
        let closes = |byte: u8| {
            let closes = !is_escaped && byte == b'"';
            is_escaped = !is_escaped && byte == b'\\';
            closes
        };
        let length = match first {
            b'"' => rest.bytes().skip(1).position(closes).map(|at| at + 2),
            _ => rest.find(|c| c == '"' || is_word(c) != is_word(first.into())),
        };
        let (piece, later) = rest.split_at(length.unwrap_or(rest.len()));
        let is_odd =
            ["nan", "inf", "infinity"].iter().any(|word| piece.trim_start_matches('-').eq_ignore_ascii_case(word));
        mended.push_str(if is_odd { "null" } else { piece });
        rest = later;
    }
    mended
}

/// The number after `rank` or `worker` in a file's name, or else the one that it ends in.
pub fn rank_in_name(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let after = |word: &str| {
        let rest = name
            .match_indices(word)
            .map(|(at, _)| name[at + word.len()..].trim_start_matches(['-', '_', ' ', '=', '.']));
        { rest }.find_map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok())
    };
    let last = || {
        name.split('.')
            .next()?
            .rsplit(|c: char| !c.is_ascii_digit())
            .next()
            .filter(|digits| digits.len() <= 5)?
            .parse()
            .ok()
    };
    after("rank").or_else(|| after("worker")).or_else(last)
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

    #[test]
    fn a_rank_is_found_in_the_usual_names() {
        let names = [
            "sampled_rank-1.json.gz",
            "worker7_step_12.1694.pt.trace.json",
            "ranks_Rank_12.json",
            "_dump_14",
            "trace3.json",
            "node_1234567.17.json",
            "trace.json",
        ];
        assert_eq!(
            names.map(|name| rank_in_name(Path::new(name))),
            [Some(1), Some(7), Some(12), Some(14), Some(3), None, None]
        );
    }
}
