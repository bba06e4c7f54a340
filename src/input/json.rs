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
            match self.byte()? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Some(byte),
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
        self.skip_value(DEEPEST)?;
        self.since(start)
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
            b'{' => self.skip_object(levels_left.checked_sub(1)?),
            b'[' => self.skip_array(levels_left.checked_sub(1)?),
            _ => self.skip_word(),
        }
    }

    fn skip_object(&mut self, levels_left: u32) -> Option<()> {
        let mut has_more = self.open(b'{', b'}')?;
        while has_more {
            self.key()?;
            self.skip_value(levels_left)?;
            has_more = self.goes_on(b'}')?;
        }
        Some(())
    }

    fn skip_array(&mut self, levels_left: u32) -> Option<()> {
        let mut has_more = self.open(b'[', b']')?;
        while has_more {
            self.skip_value(levels_left)?;
            has_more = self.goes_on(b']')?;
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
        while self.skip_if(|byte| byte.is_ascii_digit()) {}
        (self.at > start).then_some(())
    }

    #[inline(always)]
    fn skip_rest_of_string(&mut self) -> Option<()> {
        loop {
            self.at += plain_length(self.text.as_bytes().get(self.at..)?);
            let byte = self.byte()?;
            self.at += 1;
            match byte {
                b'"' => return Some(()),
                b'\\' => self.skip_escape()?,
                _ => return None,
            }
        }
    }

    #[cold]
    fn skip_escape(&mut self) -> Option<()> {
        self.has_met_escape = true;
        self.at += match self.text.as_bytes()[self.at..] {
            [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 1,
            [b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => 5,
            _ => return None,
        };
        Some(())
    }
}

/// How many bytes come before the first quote, backslash or control character. It tests eight bytes at a time.
#[inline(always)]
fn plain_length(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    const HIGH_BITS: u64 = ONES << 7;
    let mut length = 0;
    while let Some(chunk) = bytes[length..].first_chunk() {
        let word = u64::from_le_bytes(*chunk);
        // Subtracting from a smaller byte sets its high bit. The borrow may mark later bytes too, but no earlier one.
        let controls = word.wrapping_sub(ONES * u64::from(b' '));
        let quotes = (word ^ (ONES * u64::from(b'"'))).wrapping_sub(ONES);
        let backslashes = (word ^ (ONES * u64::from(b'\\'))).wrapping_sub(ONES);
        let marks = (controls | quotes | backslashes) & !word & HIGH_BITS;
        if marks != 0 {
            return length + marks.trailing_zeros() as usize / 8;
        }
        length += 8;
    }
    length + bytes[length..].iter().take_while(|&&byte| byte >= b' ' && byte != b'"' && byte != b'\\').count()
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
