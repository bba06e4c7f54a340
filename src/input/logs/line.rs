//! Splits a log into lines, and finds NCCL's messages in a line whatever stands before them.

use crate::input::text;
use memchr::memmem::Finder;
use std::borrow::Cow;
use std::io::{self, BufRead};
use std::ops::Range;

/// Of a longer line only the end is kept. A message of NCCL's ends its line, and has a few thousand bytes at most.
const LONGEST_LINE: usize = 64 << 10;
/// Those of a `u32`.
const MOST_DIGITS: usize = 10;
const ESCAPE: u8 = 0x1b;

/// Gives `take` each line without its end, and lastly what follows the last line end. A carriage return ends a line too,
/// since progress bars write nothing else.
pub fn for_each(reader: &mut dyn BufRead, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut carried = Vec::new();
    loop {
        let block = match reader.fill_buf() {
            Ok(block) if !block.is_empty() => block,
            end => {
                take(&carried);
                return end.map(drop);
            }
        };
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', block) {
            if carried.is_empty() {
                take(&block[start..end]);
            } else {
                carried.extend_from_slice(&block[start..end]);
                take(&carried);
                carried.clear();
            }
            start = end + 1;
        }
        carried.extend_from_slice(&block[start..]);
        carried.drain(..carried.len().saturating_sub(LONGEST_LINE));
        let length = block.len();
        reader.consume(length);
    }
}

/// A log that was pasted from a web page or a document has other spaces and dashes than the program printed.
pub fn as_printed(line: &[u8]) -> Cow<'_, [u8]> {
    if line.is_ascii() {
        return line.into();
    }
    text::as_str(line).replace('\u{a0}', " ").replace(['–', '—'], "-").into_bytes().into()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    Info,
    Warn,
}

/// What NCCL prints before a message: `host:pid:tid [device] NCCL INFO `. A warning has its place in the source before `NCCL`.
#[derive(Clone, Debug, PartialEq)]
pub struct Prefix {
    /// Where the host's name is in the line. If other output had no line end, its last word is part of this.
    pub host: Range<usize>,
    pub pid: u32,
    pub thread: u32,
    /// The thread's current device, which need not be the communicator's.
    pub device: Option<u32>,
    pub severity: Severity,
    pub message_start: usize,
}

pub struct PrefixFinder(Finder<'static>);

impl PrefixFinder {
    pub fn new() -> PrefixFinder {
        PrefixFinder(Finder::new(" NCCL "))
    }

    /// The first whole prefix that starts at `from` or later.
    pub fn find(&self, line: &[u8], mut from: usize) -> Option<Prefix> {
        loop {
            let marker = from + self.0.find(&line[from..])?;
            let word_start = marker + self.0.needle().len();
            if let Some(prefix) = prefix_around(line, from..marker, word_start) {
                return Some(prefix);
            }
            from = word_start;
        }
    }
}

/// `before` is the part of the line that may hold the prefix's fields, and the severity is at `word_start`.
fn prefix_around(line: &[u8], before: Range<usize>, word_start: usize) -> Option<Prefix> {
    const WORD_BYTES: usize = "INFO ".len();
    let severity = match line.get(word_start..word_start + WORD_BYTES)? {
        b"INFO " => Severity::Info,
        b"WARN " => Severity::Warn,
        _ => return None,
    };
    let fields = &line[before.clone()];
    let bracket = fields.iter().rposition(|&byte| byte == b'[')?;
    let device = fields[bracket + 1..].split(|&byte| byte == b']').next().and_then(decimal);
    let (rest, thread) = split_last_number(fields[..bracket].strip_suffix(b" ")?)?;
    let (rest, pid) = split_last_number(rest)?;
    let host = before.start + host_start(rest)..before.start + rest.len();
    (!host.is_empty()).then_some(Prefix { host, pid, thread, device, severity, message_start: word_start + WORD_BYTES })
}

/// Splits `rest:123`.
fn split_last_number(text: &[u8]) -> Option<(&[u8], u32)> {
    let mut number = 0u64;
    let mut place = 1;
    for (at, &byte) in text.iter().enumerate().rev().take(MOST_DIGITS + 1) {
        if !byte.is_ascii_digit() {
            return (byte == b':' && place > 1).then_some((&text[..at], number.try_into().ok()?));
        }
        number += u64::from(byte - b'0') * place;
        place *= 10;
    }
    None
}

fn decimal(digits: &[u8]) -> Option<u32> {
    let mut number = 0u32;
    for &digit in digits {
        number = number.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?)?;
    }
    (!digits.is_empty()).then_some(number)
}

/// Where the host's name begins that `text` ends in.
fn host_start(text: &[u8]) -> usize {
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.');
    let mut start = text.iter().rposition(|byte| !is_in_name(byte)).map_or(0, |at| at + 1);
    // A colour code, such as `ESC[1;36m`, ends in characters that a name may have.
    let parameters = text[..start].iter().rev().take_while(|&&byte| byte.is_ascii_digit() || byte == b';').count();
    if text[..start - parameters].ends_with(&[ESCAPE, b'[']) {
        start += text[start..].iter().position(u8::is_ascii_alphabetic).map_or(0, |at| at + 1);
    }
    start + text[start..].iter().take_while(|byte| !byte.is_ascii_alphanumeric()).count()
}

/// The text without its colour codes and other control characters.
pub fn without_colours(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut is_in_code = false;
    for character in text.chars() {
        if is_in_code || character == char::from(ESCAPE) {
            is_in_code = !character.is_ascii_alphabetic();
        } else {
            plain.push(if character.is_control() { ' ' } else { character });
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_is_found_after_each_launchers_prefix() {
        for launcher in [
            "",
            " 3: ",
            "[default0]:",
            "[1,12]<stdout>:",
            "\x1b[36m(Worker pid=7, ip=10.0.0.1)\x1b[0m ",
            "\x1b[1;36m(Worker pid=7)\x1b[0;0m",
            "[pod/train-0/main] 2026-01-02T03:04:05.678Z ",
            "[2026-01-02 03:04:05] ",
            "Loading the NCCL library ...",
        ] {
            let line = format!("{launcher}node-1.a:71:72 [3] misc/socket.cc:50 (open) NCCL WARN text");
            let prefix = PrefixFinder::new().find(line.as_bytes(), 0).unwrap();
            assert_eq!((&line[prefix.host], &line[prefix.message_start..]), ("node-1.a", "text"), "{launcher}");
            assert_eq!((prefix.pid, prefix.thread, prefix.device), (71, 72, Some(3)));
        }
    }

    #[test]
    fn lines_are_whole_across_blocks() {
        let mut lines = Vec::new();
        let mut reader = io::BufReader::with_capacity(3, &b"first\rsecond line\nrest"[..]);
        for_each(&mut reader, |line| lines.push(String::from_utf8(line.to_vec()).unwrap())).unwrap();
        assert_eq!(lines, ["first", "second line", "rest"]);
    }
}
