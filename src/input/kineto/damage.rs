//! Ways past the damage in a trace. Kineto pastes strings into its JSON without escaping them, and a job that is killed
//! leaves NULs where its last writes should be.

use crate::input::text;

/// The members of a trace that the reader needs, and so looks for after a member that it can't read.
const NEEDED_MEMBERS: [&str; 5] =
    ["\"traceEvents\"", "\"baseTimeNanoseconds\"", "\"distributedInfo\"", "\"deviceProperties\"", "\"host_name\""];
/// An event begins with one of these keys, in whichever order its writer has them.
const FIRST_KEYS: [&str; 6] = ["\"ph\"", "\"name\"", "\"cat\"", "\"args\"", "\"pid\"", "\"ts\""];

/// The same JSON without control characters, without backslashes that escape nothing, and with `null` for numbers that
/// aren't finite. A run of NULs stays: it stands for lost text, and what is around it must not be joined.
pub fn mended(json: &str) -> String {
    let mut bytes = json.as_bytes().to_owned();
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        let next = bytes.get(at + 1).copied();
        match (byte, next) {
            (b'\\', Some(b'"' | b'\\')) => at += 1,
            (b'\\', Some(b'/' | b'b' | b'f' | b'n' | b'r' | b't')) => {}
            (b'\\', Some(b'u')) if bytes[at + 2..].iter().take(4).all(u8::is_ascii_hexdigit) => {}
            (b'\\', _) => bytes[at] = b'/',
            (0, Some(0)) => at += 1,
            (..b' ', _) => bytes[at] = b' ',
            _ => {}
        }
        at += 1;
    }
    text::finite(&text::as_str(&bytes))
}

/// Whether an object starts here, straight after another object in a list.
pub fn follows_object(text: &[u8], brace: usize) -> bool {
    text[..brace].trim_ascii_end().ends_with(b"},")
}

/// Where the first event after `damaged` seems to start.
pub fn next_event(text: &str, damaged: usize) -> Option<usize> {
    let text = text.as_bytes();
    let braces = memchr::memchr_iter(b'{', text.get(damaged + 1..)?).map(|offset| damaged + 1 + offset);
    braces
        .filter(|&at| follows_object(text, at))
        .find(|&at| starts_with_any(text[at + 1..].trim_ascii_start(), &FIRST_KEYS))
}

/// Where the first of the needed members after `damaged` starts.
pub fn next_needed_member(text: &str, damaged: usize) -> Option<usize> {
    let text = text.as_bytes();
    let mut quotes = memchr::memchr_iter(b'"', text.get(damaged..)?).map(|offset| damaged + offset);
    quotes.find(|&at| starts_with_any(&text[at..], &NEEDED_MEMBERS))
}

fn starts_with_any(text: &[u8], words: &[&str]) -> bool {
    words.iter().any(|word| text.starts_with(word.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mending_keeps_valid_escapes_and_runs_of_nuls() {
        assert_eq!(
            mended("[\"a\u{1}\tb\0\\x\\\\x\\u00e9\\users\\\"\", nan]\0\0"),
            "[\"a  b /x\\\\x\\u00e9/users\\\"\", null]\0\0"
        );
    }
}
