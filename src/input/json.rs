//! A fast scanner for JSON, which finds where values start and end and builds nothing.
//!
//! The scanner gives None for whatever is cut short, malformed or unusually deep. Its caller can then ask `serde_json`,
//! which says what is wrong.

use super::words;
use serde_json::Value;
use std::borrow::Cow;

/// As deep as `serde_json` goes.
const DEEPEST: u32 = 127;

/// The text of one value, which is known to be valid JSON. The default stands for a value that is missing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Raw<'a>(pub &'a str);

impl<'a> Raw<'a> {
    /// An object's keys, as they are written, and its values. Any other value has none.
    pub fn members(self) -> impl Iterator<Item = (&'a str, Raw<'a>)> {
        let mut scanner = Scanner::new(self.0, 0);
        let mut has_more = scanner.open(b'{', b'}') == Some(true);
        std::iter::from_fn(move || {
            let key = has_more.then(|| scanner.key())??;
            let value = scanner.value()?;
            has_more = scanner.goes_on(b'}')?;
            Some((key, value))
        })
    }

    /// An array's items. Any other value has none.
    pub fn items(self) -> impl Iterator<Item = Raw<'a>> {
        let mut scanner = Scanner::new(self.0, 0);
        let mut has_more = scanner.open(b'[', b']') == Some(true);
        std::iter::from_fn(move || {
            let value = has_more.then(|| scanner.value())??;
            has_more = scanner.goes_on(b']')?;
            Some(value)
        })
    }

    pub fn member(self, key: &str) -> Option<Raw<'a>> {
        self.members().find(|member| member.0 == key).map(|(_, value)| value)
    }

    /// What is between a string's quotes, as it is written. Any other value stays as it is.
    #[inline]
    pub fn unquoted(self) -> &'a str {
        self.0.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(self.0)
    }

    /// A string's text, or another value as compact JSON. None for null.
    pub fn text(self) -> Option<Cow<'a, str>> {
        if self.0.starts_with('"') && !self.0.contains('\\') {
            return Some(self.unquoted().into());
        }
        match serde_json::from_str(self.0).ok()? {
            Value::Null => None,
            Value::String(text) => Some(text.into()),
            other => Some(other.to_string().into()),
        }
    }

    /// As [`words::whole`].
    #[inline]
    pub fn whole(self) -> Option<u64> {
        self.0.parse().ok().or_else(|| words::whole(&serde_json::from_str(self.0).ok()?))
    }
}

#[derive(Clone, Copy)]
pub struct Scanner<'a> {
    text: &'a str,
    /// The offset of the next byte.
    pub at: usize,
    /// Some string so far has an escape, and so doesn't read as it is written.
    pub has_met_escape: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str, at: usize) -> Scanner<'a> {
        Scanner { text, at, has_met_escape: false }
    }

    #[inline(always)]
    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    /// Skips white space, and returns the byte after it.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            let byte = self.byte()?;
            // Most calls end at this test.
            if byte > b' ' {
                return Some(byte);
            }
            if !matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                return Some(byte);
            }
            self.at += 1;
            if byte == b'\n' {
                self.skip_until(Word::not_spaces);
            }
        }
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.at += 1)
    }

    /// Enters an object or an array, and returns whether it holds anything. An empty one is passed.
    #[inline(always)]
    pub fn open(&mut self, opening: u8, closing: u8) -> Option<bool> {
        self.expect(opening)?;
        Some(self.expect(closing).is_none())
    }

    /// Passes the comma or the bracket after a value, and returns whether it was a comma.
    #[inline(always)]
    pub fn goes_on(&mut self, closing: u8) -> Option<bool> {
        let byte = self.peek()?;
        self.at += 1;
        (byte == b',' || byte == closing).then_some(byte == b',')
    }

    /// Passes a member's key and its colon. Returns the key as it is written.
    #[inline(always)]
    pub fn key(&mut self) -> Option<&'a str> {
        self.expect(b'"')?;
        let start = self.at;
        self.skip_rest_of_string()?;
        let key = self.text.get(start..self.at - 1)?;
        self.expect(b':')?;
        Some(key)
    }

    #[inline(always)]
    pub fn value(&mut self) -> Option<Raw<'a>> {
        self.peek()?;
        let start = self.at;
        self.skip()?;
        self.since(start)
    }

    /// Passes a value that isn't needed.
    #[inline(always)]
    pub fn skip(&mut self) -> Option<()> {
        self.skip_value(DEEPEST)
    }

    /// The value that began at `start`, and has just been passed.
    #[inline(always)]
    pub fn since(&self, start: usize) -> Option<Raw<'a>> {
        self.text.get(start..self.at).map(Raw)
    }

    #[inline(always)]
    fn skip_value(&mut self, levels_left: u32) -> Option<()> {
        match self.peek()? {
            b'"' => {
                self.at += 1;
                self.skip_rest_of_string()
            }
            b'0'..=b'9' | b'-' => self.skip_number(),
            _ => self.skip_out_of_line(levels_left),
        }
    }

    /// A copy of the scanner goes into the call, so that the scanner itself can stay in registers.
    #[inline(always)]
    fn skip_out_of_line(&mut self, levels_left: u32) -> Option<()> {
        let mut inner = *self;
        inner.skip_compound(levels_left)?;
        *self = inner;
        Some(())
    }

    /// Passes an object, an array, `true`, `false` or `null`.
    #[inline(never)]
    fn skip_compound(&mut self, levels_left: u32) -> Option<()> {
        let opening = self.byte()?;
        let closing = match opening {
            b'{' => b'}',
            b'[' => b']',
            _ => return self.skip_word(),
        };
        let mut has_more = self.open(opening, closing)?;
        while has_more {
            if opening == b'{' {
                self.key()?;
            }
            self.skip_value(levels_left.checked_sub(1)?)?;
            has_more = self.goes_on(closing)?;
        }
        Some(())
    }

    fn skip_word(&mut self) -> Option<()> {
        let rest = &self.text.as_bytes()[self.at..];
        self.at += ["true", "false", "null"].iter().find(|word| rest.starts_with(word.as_bytes()))?.len();
        Some(())
    }

    #[inline(always)]
    fn skip_number(&mut self) -> Option<()> {
        self.skip_if(|byte| byte == b'-');
        if !self.skip_if(|byte| byte == b'0') {
            self.skip_digits()?;
        }
        if self.skip_if(|byte| byte == b'.') {
            self.skip_digits()?;
        }
        if self.skip_if(|byte| byte == b'e' || byte == b'E') {
            self.skip_if(|byte| byte == b'+' || byte == b'-');
            self.skip_digits()?;
        }
        Some(())
    }

    #[inline(always)]
    fn skip_if(&mut self, is_wanted: impl Fn(u8) -> bool) -> bool {
        let matches = self.byte().is_some_and(is_wanted);
        if matches {
            self.at += 1;
        }
        matches
    }

    /// There must be at least one digit.
    #[inline(always)]
    fn skip_digits(&mut self) -> Option<()> {
        let start = self.at;
        self.skip_until(Word::not_digits);
        (self.at > start).then_some(())
    }

    #[inline(always)]
    fn skip_rest_of_string(&mut self) -> Option<()> {
        loop {
            self.skip_until(Word::special_in_string);
            let byte = self.byte()?;
            self.at += 1;
            match byte {
                b'"' => return Some(()),
                b'\\' => self.skip_escape()?,
                _ => return None,
            }
        }
    }

    /// Skips to the first byte that `marks` marks, or to the end of the text. It must mark a NUL.
    #[inline(always)]
    fn skip_until(&mut self, marks: impl Fn(Word) -> u64) {
        loop {
            let marked = marks(Word::at(self.text.as_bytes(), self.at));
            if marked != 0 {
                self.at += marked.trailing_zeros() as usize / 8;
                return;
            }
            self.at += size_of::<Word>();
        }
    }

    #[inline(always)]
    fn skip_escape(&mut self) -> Option<()> {
        self.has_met_escape = true;
        self.at += escape_length(&self.text.as_bytes()[self.at..])?;
        Some(())
    }
}

/// For the bytes after a backslash.
#[cold]
fn escape_length(bytes: &[u8]) -> Option<usize> {
    match *bytes {
        [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => Some(1),
        [b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => Some(5),
        _ => None,
    }
}

/// Eight bytes that are tested at once, with the first in the lowest bits. A test marks the first byte that meets it by
/// setting some of that byte's bits. A carry may mark later bytes wrongly, but never an earlier one.
#[derive(Clone, Copy)]
struct Word(u64);

const fn eight_times(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

const HIGH_BITS: u64 = eight_times(0x80);

impl Word {
    /// NULs stand for the bytes after the end.
    #[inline(always)]
    fn at(bytes: &[u8], at: usize) -> Word {
        match bytes.get(at..).and_then(<[u8]>::first_chunk) {
            Some(chunk) => Word(u64::from_le_bytes(*chunk)),
            None => Word::at_end(bytes, at),
        }
    }

    #[cold]
    fn at_end(bytes: &[u8], at: usize) -> Word {
        Word(bytes.iter().skip(at).rfold(0, |word, &byte| word << 8 | u64::from(byte)))
    }

    #[inline(always)]
    fn not_spaces(self) -> u64 {
        self.0 ^ eight_times(b' ')
    }

    #[inline(always)]
    fn not_digits(self) -> u64 {
        let values = self.0 ^ eight_times(b'0');
        (values.wrapping_add(eight_times(0x80 - 10)) | values) & HIGH_BITS
    }

    /// Quotes, backslashes and control characters. Subtracting from a smaller byte sets its high bit.
    #[inline(always)]
    fn special_in_string(self) -> u64 {
        let controls = self.0.wrapping_sub(eight_times(b' '));
        let quotes = (self.0 ^ eight_times(b'"')).wrapping_sub(eight_times(1));
        let backslashes = (self.0 ^ eight_times(b'\\')).wrapping_sub(eight_times(1));
        (controls | quotes | backslashes) & !self.0 & HIGH_BITS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"{"a long key, é": [0, -1.5e+3, 10, {}, []], "b": {"c": "\"\u00e9\\"},
        "d": [true, false, null]}"#;

    fn is_whole_value(text: &str) -> bool {
        let mut scanner = Scanner::new(text, 0);
        scanner.value().is_some() && scanner.peek().is_none()
    }

    #[test]
    fn it_accepts_what_serde_accepts_when_any_character_is_changed_or_the_text_is_cut() {
        assert!(is_whole_value(SAMPLE));
        for (at, old) in SAMPLE.char_indices() {
            assert!(!is_whole_value(&SAMPLE[..at]));
            for new in ["", " ", "\n", "\0", "\"", "\\", ",", ":", "0", "-", ".", "e", "x", "é", "[", "]", "{", "}"] {
                let text = format!("{}{new}{}", &SAMPLE[..at], &SAMPLE[at + old.len_utf8()..]);
                let is_valid = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
                assert_eq!(is_whole_value(&text), is_valid, "{text}");
            }
        }
    }

    #[test]
    fn deep_nesting_is_turned_down_without_overflowing_the_stack() {
        assert!(!is_whole_value(&format!("{}{}", "[".repeat(100_000), "]".repeat(100_000))));
    }

    #[test]
    fn members_and_items_are_found() {
        let object = Raw(SAMPLE);
        assert_eq!(Vec::from_iter(object.members().map(|(key, _)| key)), ["a long key, é", "b", "d"]);
        let numbers = object.member("a long key, é").unwrap().items().map(Raw::whole);
        assert_eq!(Vec::from_iter(numbers), [Some(0), None, Some(10), None, None]);
        assert_eq!(object.member("b").unwrap().member("c").unwrap().text().unwrap(), "\"é\\");
        assert_eq!(object.items().count() + Raw::default().members().count(), 0);
    }
}
