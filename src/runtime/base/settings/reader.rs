//! Parses variables. A bad value gets its default, and a complaint.

use cclscope_capture::Numbers;
use std::ops::RangeInclusive;

/// A time in nanoseconds that has no end.
pub const FOR_EVER: i64 = i64::MAX;

/// Seconds as nanoseconds. `endless` is the word for no end.
fn seconds(text: &str, endless: Option<&str>) -> Option<i64> {
    if endless.is_some_and(|word| text.eq_ignore_ascii_case(word)) {
        return Some(FOR_EVER);
    }
    text.parse().ok().filter(|seconds| (0.0..=1e9).contains(seconds)).map(|seconds: f64| (seconds * 1e9) as i64)
}

/// Reads variables, and notes the bad ones.
pub struct Reader<F> {
    pub variable: F,
    pub complaints: Vec<String>,
}

impl<F: Fn(&str) -> Option<String>> Reader<F> {
    pub fn get<T>(&mut self, name: &str, default: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> T {
        let given = (self.variable)(name).filter(|text| !text.trim().is_empty());
        let parsed = given.and_then(|text| {
            let value = parse(text.trim());
            if value.is_none() {
                self.complaints.push(format!("{name}={text:?} is not {expected}; using {default}"));
            }
            value
        });
        parsed.or_else(|| parse(default)).expect("defaults are valid")
    }

    /// For a variable whose default, which `default` puts in words, depends on the job.
    pub fn optional<T>(
        &mut self,
        name: &str,
        default: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        self.get(name, default, expected, |text| {
            if text.eq_ignore_ascii_case(default) { Some(None) } else { parse(text).map(Some) }
        })
    }

    pub fn number(&mut self, name: &str, default: u64, range: RangeInclusive<u64>) -> u64 {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.get(name, &default.to_string(), &expected, |text| {
            text.parse().ok().filter(|number| range.contains(number))
        })
    }

    pub fn seconds(&mut self, name: &str, default: &str, endless: Option<&str>) -> i64 {
        let expected = format!("a number of seconds{}", endless.map_or(String::new(), |word| format!(" or {word}")));
        self.get(name, default, &expected, |text| seconds(text, endless))
    }

    pub fn selection(&mut self, name: &str) -> Numbers {
        self.get(name, "all", "a list such as 0,4-7", Numbers::parse)
    }
}
